"""The correctness checks. Each trains briefly with an optimisation turned on, and compares with a plain run.

They compare the change in the weights during training, not the weights themselves. Over a few small steps, rounding
(even in TF32) alters that change by a few per cent, while an error in the gradient alters it in proportion to the
error.
"""

from collections import defaultdict
from collections.abc import Generator
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export.passes import move_to_device_pass

import longtail
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.launch.check.results import CheckFailed
from longtail.launch.check.workbench import Workbench
from longtail.trainer.config.recipe.stages import TrainingStage
from longtail.trainer.distributed.precision import half_type
from longtail.trainer.engine.trainer import Trainer
from longtail.trainer.model.files import Tensors, restore_network
from longtail.trainer.model.network import Network
from longtail.trainer.plan.plan import Step

SMALL_SET, PRESET = "small", "photos"
COUNTS, BATCH_SIZE = (64, 32, 16, 8, 5, 3), 16  # An epoch has 8 steps, so a CUDA graph is replayed 5 times.
TINY_RUN = ("model=cifar_resnet8", "image_size=32", "lr=0.002", "schedule.warmup=0")
TOLERANCE, HALF_PRECISION_TOLERANCE = 0.1, 0.25  # For comparison, halving the gradients gives an error of 0.5.
# Out of 255. The GPU's decoder and resizer round differently from the CPU's, while a wrong crop differs by over 20.
PIXEL_TOLERANCE = 6
LOGIT_TOLERANCE = 0.01
# The initial fp16 loss scale. The default is far larger, and would skip steps until gradients stop overflowing.
LOSS_SCALE = 256.0


def gradients(bench: Workbench) -> None:
    _against_plain_loop(bench, "float32")


def half_precision(bench: Workbench) -> None:
    if half_type(bench.group.device) == torch.bfloat16:
        _against_plain_loop(bench, "bf16", "precision=bf16", tolerance=HALF_PRECISION_TOLERANCE)
    if bench.group.device.type == "cuda":
        _against_plain_loop(bench, "fp16", "precision=fp16", tolerance=HALF_PRECISION_TOLERANCE)


def fused_optimizer(bench: Workbench) -> None:
    _against_plain_loop(bench, "SGD", "fused_optimizer=true")


def overlap_copies(bench: Workbench) -> None:
    _against_plain_loop(bench, "float32", "overlap_copies=true", "workers=2")


def compiled(bench: Workbench) -> None:
    _against_plain_loop(bench, "float32", "compile=true")


def on_ranks(bench: Workbench) -> None:
    _against_plain_loop(bench, f"{bench.group.backend} on {bench.group.size} rank(s)", "sync_bn=true")


def cuda_graphs(bench: Workbench) -> None:
    """Check CUDA graphs on recipes whose loss weights, mixing or teacher outputs change from step to step."""
    for recipe in ("ldam-drw", "remix", "graded-distillation"):
        plain, graphed = (
            TinyRun(bench, recipe, "epochs=2", f"cuda_graphs={choice}").movement_in_training()
            for choice in ("false", "true")
        )
        _compare(bench, recipe, graphed, plain, TOLERANCE)


def gpu_decode(bench: Workbench) -> None:
    batches = []
    for choice in ("false", "true"):
        run = TinyRun(bench, "ce", f"gpu_decode={choice}")
        with closing(run.batches()) as loaded:
            batches.append(next(loaded)[1][0].float().cpu())
    difference = float((batches[0] - batches[1]).abs().mean())
    bench.note("mean difference of a pixel, of 255", difference)
    if not difference <= PIXEL_TOLERANCE:
        raise CheckFailed(f"The images differ from the CPU's by {difference:.0f}, and may by {PIXEL_TOLERANCE}.")


def whole_runs(bench: Workbench) -> None:
    """Train both papers' recipes with the default settings, and use the last model in each way."""
    shard_set, device = _small_set(bench), bench.group.device
    for recipe in ("bag-of-tricks", "graded-distillation"):
        settings = (*TINY_RUN, "epochs=1", f"batch_size={BATCH_SIZE}")
        with bench.group.watchdog.long_work():
            run = longtail.train(recipe, *settings, data=shard_set, out=bench.new_folder(), processes=1)
        bench.note(recipe, f"finished on {run.results['device']} in {run.results['precision']}")

    rows = longtail.Predictor(run).predict(bench.photos_of(SMALL_SET) / "val")
    predicted = sum(row.label == Path(row.path).parent.name for row in rows)
    scored = sum(row["correct"] for row in run.results["per_class"])
    if abs(predicted - scored) > 1:  # Allow a difference of one, since rounding may flip a nearly tied prediction.
        raise CheckFailed(f"`predict` gets {predicted} images right, and the run's own scoring {scored}.")

    longtail.export(run, format="pt2", out=run.folder / "model.pt2")
    exported = torch.export.load(run.folder / "model.pt2")
    images = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    on_cpu = exported.module()(images)["logits"]
    on_device = move_to_device_pass(exported, device).module()(images.to(device))["logits"]
    error = _relative_error(on_device.cpu(), on_cpu)
    bench.note("pt2 export, relative error", error)
    if not error <= LOGIT_TOLERANCE:
        raise CheckFailed(f"A pt2 export's logits on {device} differ from those on the CPU by {error:.1%}.")


def _batch_size(bench: Workbench) -> int:
    return bench.group.size * max(2, -(-BATCH_SIZE // bench.group.size))


def _small_set(bench: Workbench) -> ShardSet:
    factor = -(-_batch_size(bench) // BATCH_SIZE)
    name = SMALL_SET if factor == 1 else f"{SMALL_SET}-{factor}"
    return bench.generated_set(name, [factor * count for count in COUNTS], short_side=72)


def _against_plain_loop(bench: Workbench, title: str, *overrides: str, tolerance: float = TOLERANCE) -> None:
    found = TinyRun(bench, "ce", *overrides).movement_in_training()
    _compare(bench, title, found, TinyRun(bench, "ce").movement_in_plain_loop(), tolerance)


class TinyRun:
    """A tiny network on a small generated set. It can be trained by longtail, or by a plain loop to compare with."""

    def __init__(self, bench: Workbench, recipe: str, *overrides: str) -> None:
        shard_set, settings = _small_set(bench), (*TINY_RUN, "precision=fp32", "epochs=1", "workers=0")
        loaded = bench.recipe(recipe, shard_set, PRESET, *settings, f"batch_size={_batch_size(bench)}", *overrides)
        self.session = bench.session(loaded, shard_set)

    def movement_in_training(self) -> Tensors:
        """Train each stage with the real trainer, and return the change in the weights."""
        movement: Tensors = {}
        for stage in self.session.recipe.stages:
            assert isinstance(stage, TrainingStage)
            trainer = Trainer(self.session, stage, None)
            before, scaler = _weights(trainer.network), trainer.updater.replica.scaler
            scaler.load_state_dict(scaler.state_dict() | {"scale": LOSS_SCALE})
            trainer.run()
            movement |= _movement(stage, before, trainer.network)
            checkpoint = trainer.checkpoint()
            checkpoint.progress.scores = {}  # This marks the stage as ended, so that later ones can start from it.
            self.session.group.on_main(partial(self.session.checkpoints.save, stage.name, checkpoint))
        return movement

    def movement_in_plain_loop(self) -> Tensors:
        """Train the same network on the same batches with textbook PyTorch, on the CPU in float64."""
        stage = self.session.recipe.stages[0]
        assert isinstance(stage, TrainingStage)
        start, settings = self.session.networks.starting_network(stage), stage.optimizer
        before = _weights(start)
        network = restore_network(start.architecture, before).double().train()
        optimizer = torch.optim.SGD(
            network.parameters(), stage.lr, settings.momentum, weight_decay=settings.weight_decay, nesterov=True
        )
        for step, (images,) in self.batches():
            optimizer.param_groups[0]["lr"] = step.lr
            optimizer.zero_grad()
            F.cross_entropy(network(images.cpu()).logits, torch.from_numpy(step.labels).long()).backward()
            optimizer.step()
        return _movement(stage, before, network)

    def batches(self) -> Generator[tuple[Step, list[Tensor]]]:
        """Yield the first stage's steps, each with the images of all ranks."""
        stage = self.session.recipe.stages[0]
        assert isinstance(stage, TrainingStage)
        steps = stage.plan(self.session.data.pool(), self.session.config).steps()
        return self.session.data.loader("train").views(steps, slice(0, self.session.config.batch_size), stage.views)


def _weights(network: Network) -> Tensors:
    return {name: value.cpu().double().clone() for name, value in network.state_dict().items()}


def _movement(stage: TrainingStage, before: Tensors, network: Network) -> Tensors:
    """Return the change in each weight matrix or filter. 1-D parameters of one kind, such as biases, are joined."""
    kinds = defaultdict(list)
    for name, value in _weights(network).items():
        kind = name if value.ndim > 1 else f"every {name.rpartition('.')[2]}"
        kinds[f"{kind} of stage {stage.name}"].append((value - before[name]).flatten())
    return {kind: torch.cat(changes) for kind, changes in kinds.items()}


def _compare(bench: Workbench, title: str, found: Tensors, expected: Tensors, tolerance: float) -> None:
    errors = [(_relative_error(found[name], expected[name]), name) for name in expected]
    error, name = max(bench.group.gather(max(errors)))
    bench.note(f"{title}, largest relative error", error)
    if error > tolerance:
        raise CheckFailed(
            f"With {title}, the change of {name} is {error:.0%} away from the plain path's. "
            f"Rounding explains up to {tolerance:.0%}."
        )


def _relative_error(found: Tensor, expected: Tensor) -> float:
    error = (found - expected).norm() / expected.norm().clamp_min(1e-12)
    return float(error.nan_to_num(nan=1e9, posinf=1e9))
