"""Where a recipe's time goes on this machine: the loader alone, the model alone, and both."""

from longtail.common.errors import UserError
from longtail.common.machine import usable_cores
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.config.recipe.stages import TrainingStage
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.engine.session import Session
from longtail.trainer.workflow.failures import explaining_failures
from longtail.trainer.workflow.timing import StageBench, trial_session

FORWARD_SHARE = 1 / 3  # of a training step's time, for estimating evaluation


def bench_recipe(recipe: Recipe, shard_set: ShardSet, only: str | None, seconds: float, processes: int = 1) -> Settings:
    """The three rates of the recipe's longest stage, for one of `processes` that would share this machine.

    It gets that process's part of the batch and of the cores. The estimate leaves out the exchange of gradients.
    """
    group, config = ProcessGroup(), recipe.config
    group.check(config)
    spare_cores = max(1, usable_cores() // processes - 1)
    workers = min(group.workers(config), spare_cores) if config.workers is None else config.workers
    share = {"workers": workers, "batch_size": config.batch_size // processes}
    with trial_session(recipe, shard_set, group, **share) as session:
        benches = [StageBench(session, stage, seconds) for stage in recipe.stages if isinstance(stage, TrainingStage)]
        if not benches:
            raise UserError("This recipe has no stage that trains.")
        main = max(benches, key=lambda bench: bench.stage.epochs)
        with explaining_failures(recipe, processes):
            loader = main.loader() if only != "model" else None
            model = main.model() if only != "loader" else None
            rates = {} if only else {bench.stage.name: bench.end_to_end() for bench in benches}
    limit = None if loader is None or model is None else "loader" if loader < model else "model"
    return {
        "stage": main.stage.name,
        "device": group.device.type,
        "processes": processes,
        "workers": workers,
        "loader_images_per_s": loader,
        "model_images_per_s": model,
        "end_to_end_images_per_s": rates.get(main.stage.name),
        "limit": limit,
        "estimated_seconds": sum(_images(session, bench) / rates[bench.stage.name] for bench in benches) / processes
        if rates
        else None,
        "advice": _advice(session, limit, spare_cores) if limit else [],
    }


def _images(session: Session, bench: StageBench) -> float:
    """A stage's work, in training images."""
    splits, stage = session.data.shard_set.manifest.splits, bench.stage
    if stage.cache_features:
        return sum(split.images for split in splits.values())
    watched = splits["val"].images / session.config.val_every if "val" in splits else 0
    evaluated = stage.epochs * watched + splits[session.data.shard_set.scored_split].images
    return stage.epochs * bench.plan.steps_per_epoch * session.config.batch_size + FORWARD_SHARE * evaluated


def _advice(session: Session, limit: str, spare_cores: int) -> list[str]:
    config, on_gpu = session.config, session.group.device.type == "cuda"
    if limit == "loader":
        short_side = round(config.image_size * 10 / 7)
        options = {
            f"Use more cores: workers={spare_cores}.": session.group.workers(config) < spare_cores,
            f"Shard again with --short-side {short_side}.": not 0 < session.data.train.record.short_side <= short_side,
            "If the set is on a network file system, copy it with --cache DIR.": True,
            "Load faster for evaluation: preprocessing.resizer=torch.": config.preprocessing.resizer != "torch",
            "Decode on the GPU: gpu_decode=true.": on_gpu
            and not config.gpu_decode
            and config.augment.crop == "resized",
        }
    else:
        options = {
            "Use a GPU.": not on_gpu,
            "Try cuda_graphs=true fused_optimizer=true.": on_gpu and not config.cuda_graphs,
            "Try compile=true.": on_gpu and not config.compile,
            "Use more GPUs, with --processes N.": on_gpu,
            "Use a smaller model or image_size, or the linear-probe recipe.": True,
        }
    return [advice for advice, applies in options.items() if applies]
