"""Train image classifiers on long-tailed data.

    photos = longtail.shard("photos", out="my-set")
    run = longtail.train("finetune", data=photos, out="my-run")
    longtail.Predictor(run).predict("new-photos")

Each name is imported when it is first used, so `import longtail` does not load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longtail.common.errors import UserError as UserError
    from longtail.contexts import context as context
    from longtail.models import audit as audit
    from longtail.models import export as export
    from longtail.models import suggest as suggest
    from longtail.predictions import embed as embed
    from longtail.predictions import predict as predict
    from longtail.reports import report as report
    from longtail.reports import status as status
    from longtail.runs import Run as Run
    from longtail.runs import compare as compare
    from longtail.runs import train as train
    from longtail.scores import evaluate as evaluate
    from longtail.sets import shard as shard
    from longtail.trainer.data.user_augmentation import Augmentation as Augmentation
    from longtail.trainer.inference.predictor import Predictor as Predictor
    from longtail.trainer.objective.distillation import Distillation as Distillation
    from longtail.trainer.objective.losses import Loss as Loss
    from longtail.trainer.objective.mixing import Mixing as Mixing
    from longtail.trainer.optim.callbacks import Callback as Callback
    from longtail.trainer.optim.optimizers import Optimizer as Optimizer
    from longtail.trainer.plan.samplers import Sampler as Sampler
    from longtail.trainer.posthoc.action import Action as Action
    from longtail.trainer.standalone.criterion import criterion as criterion
    from longtail.trainer.standalone.dataset import ShardDataset as ShardDataset
    from longtail.trainer.standalone.loader import data_loader as data_loader
    from longtail.trainer.standalone.sampler import ClassAwareSampler as ClassAwareSampler

_HOMES = {
    "Action": "trainer.posthoc.action",
    "Augmentation": "trainer.data.user_augmentation",
    "Callback": "trainer.optim.callbacks",
    "ClassAwareSampler": "trainer.standalone.sampler",
    "Distillation": "trainer.objective.distillation",
    "Loss": "trainer.objective.losses",
    "Mixing": "trainer.objective.mixing",
    "Optimizer": "trainer.optim.optimizers",
    "Predictor": "trainer.inference.predictor",
    "Run": "runs",
    "Sampler": "trainer.plan.samplers",
    "ShardDataset": "trainer.standalone.dataset",
    "UserError": "common.errors",
    "audit": "models",
    "compare": "runs",
    "context": "contexts",
    "criterion": "trainer.standalone.criterion",
    "data_loader": "trainer.standalone.loader",
    "embed": "predictions",
    "evaluate": "scores",
    "export": "models",
    "predict": "predictions",
    "report": "reports",
    "shard": "sets",
    "status": "reports",
    "suggest": "models",
    "train": "runs",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("longtail")
    if name not in _HOMES:
        raise AttributeError(f"module 'longtail' has no attribute '{name}'")
    return getattr(importlib.import_module(f"longtail.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
