"""`longtail bench` times a recipe's loader alone, its model alone, and both together."""

from longtail.common.errors import UserError
from longtail.common.machine import usable_cores
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.config.recipe.stages import TrainingStage
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.engine.run_time import Rates, estimate_cost
from longtail.trainer.workflow.failures import explaining_failures
from longtail.trainer.workflow.timing import StageBench, measure_rates, trial_session


def bench_recipe(recipe: Recipe, shard_set: ShardSet, only: str | None, seconds: float, processes: int = 1) -> Settings:
    """Time the recipe's longest stage as one of `processes` ranks on this machine, and estimate the run's duration.

    This process uses one rank's share of the batch and of the cores. The estimate ignores the gradient all-reduce.
    """
    group, config = ProcessGroup(), recipe.config
    group.check(config)
    stages = [stage for stage in recipe.stages if isinstance(stage, TrainingStage)]
    if not stages:
        raise UserError("This recipe has no stage that trains.")
    longest = max(stages, key=lambda stage: stage.epochs)
    spare_cores = max(1, usable_cores() // processes - 1)
    workers = min(group.workers(config), spare_cores) if config.workers is None else config.workers
    one_rank = {"workers": workers, "batch_size": config.batch_size // processes}
    end_to_end = estimate = limit = None
    with trial_session(recipe, shard_set, group, **one_rank) as session, explaining_failures(recipe, processes):
        bench = StageBench(session, longest, seconds)
        loader = bench.loader() if only != "model" else None
        model = bench.model() if only != "loader" else None
        if loader and model:
            limit = "loader" if loader < model else "model"
            end_to_end = bench.end_to_end() if longest.cache_features else None
            del bench  # Free its network before `measure_rates` builds new networks.
            rates = measure_rates(recipe, shard_set, group, seconds, **one_rank)
            end_to_end = end_to_end or rates.training[longest.name]
            cost = estimate_cost(recipe, shard_set, _on_all_ranks(rates, processes))
            estimate = cost.seconds(config.epochs, int(recipe.counts.sum()))
    return {
        "stage": longest.name,
        "device": group.device.type,
        "processes": processes,
        "workers": workers,
        "loader_images_per_s": loader,
        "model_images_per_s": model,
        "end_to_end_images_per_s": end_to_end,
        "limit": limit,
        "estimated_seconds": estimate,
        "advice": _advice(limit, session.config, group, shard_set, spare_cores) if limit else [],
    }


def _on_all_ranks(rates: Rates, ranks: int) -> Rates:
    training = {stage: ranks * rate for stage, rate in rates.training.items()}
    return Rates(training, ranks * rates.inference, ranks * rates.float32_inference, rates.start_up_seconds)


def _advice(limit: str, config: Config, group: ProcessGroup, shard_set: ShardSet, spare_cores: int) -> list[str]:
    on_gpu, stored_side = group.device.type == "cuda", shard_set.split("train").record.short_side
    if limit == "loader":
        short_side = round(config.image_size * 10 / 7)
        options = {
            f"Use more cores: workers={spare_cores}.": group.workers(config) < spare_cores,
            f"Shard again with --short-side {short_side}.": not 0 < stored_side <= short_side,
            "If the set is on a network file system, copy it with --cache DIR.": True,
            "Load faster for evaluation: preprocessing.resizer=torch.": config.preprocessing.resizer != "torch",
            "Decode on the GPU: gpu_decode=true.": on_gpu and not config.gpu_decode and config.augment.draws_box,
        }
    else:
        options = {
            "Use a GPU.": not on_gpu,
            "Try cuda_graphs=true fused_optimizer=true.": on_gpu and not config.cuda_graphs,
            "Try compile=auto.": on_gpu and config.compile is False,
            "Use more GPUs, with --processes N.": on_gpu,
            "Use a smaller model or image_size, or the linear-probe recipe.": True,
        }
    return [advice for advice, applies in options.items() if applies]
