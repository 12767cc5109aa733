"""The steps that time the reference iNaturalist job. They use random weights, which are as fast as trained ones."""

import time
from dataclasses import replace

import longtail
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.launch.check.workbench import Workbench
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.config.recipe.stages import TrainingStage
from longtail.trainer.engine.speedups import LEAST_GAIN
from longtail.trainer.posthoc.cam import CamGeneration
from longtail.trainer.workflow.bench import bench_recipe
from longtail.trainer.workflow.stage_runner import StageRunner
from longtail.trainer.workflow.timing import StageBench

PRESET, MAIN_RECIPE = "inat2018", "mixup"
WORTHWHILE = 1.05  # A smaller gain may be noise.
EFFICIENT = 0.7  # a GPU is used efficiently if it reaches this fraction of its best throughput
ALL_RANKS_RATE = "images/s on all ranks"
FEW_CLASSES = (64, 32, *[4] * 14)


def main_job(bench: Workbench) -> None:
    shard_set = bench.timed_set
    train = shard_set.split("train")
    bench.note("set", f"{len(train):,} images of {len(shard_set.classes):,} classes")
    # Turn the decoded cache off. A small generated set would fit in it entirely, which a real data set may not.
    recipe = _recipe(bench, MAIN_RECIPE, shard_set, "decoded_cache_gb=0")
    config = recipe.config
    bench.note("job", f"{config.model} at {config.image_size} px, batch {config.batch_size}")
    with bench.group.watchdog.long_work():
        found = bench_recipe(recipe, shard_set, None, bench.scale.seconds)
    bench.note("loader workers", found["workers"])
    for part in ("loader", "model", "end_to_end"):
        bench.note(f"{part.replace('_', ' ')}, images/s", found[f"{part}_images_per_s"])
    bench.note("validation, images/s", _stage_bench(bench, recipe, shard_set).inference(float32=False))
    if found["limit"] == "loader":
        _advise(bench, " ".join(["Decoding is slower than the model, wherever the cache misses.", *found["advice"]]))


def batch_sizes(bench: Workbench) -> None:
    """Time one GPU at the per-GPU batch sizes that it would get as the job is spread over more GPUs."""
    rates = {}
    for size in bench.scale.batch_sizes:
        rates[size] = _main_job_rate(bench, f"batch_size={size}")
        bench.note(f"batch {size}, images/s", rates[size])
    # With two images the GPU has almost nothing to do, so this is the time that the host takes to launch a step.
    bench.note("host's time for a step, ms", 2000 / _main_job_rate(bench, "batch_size=2"))
    best = max(rates.values())
    smallest = min(size for size, rate in rates.items() if rate >= EFFICIENT * best)
    if smallest > min(rates):
        share = rates[min(rates)] / best
        _advise(bench, f"Give each rank at least {smallest} images. With {min(rates)} it has {share:.0%} of its speed.")
    if isinstance(together := bench.outcome_of("scaling").figures.get(ALL_RANKS_RATE), float):
        bench.note("all ranks against one", together / best)


def scaling(bench: Workbench) -> None:
    ranks = bench.group.size
    each = max(2, round(bench.scale.batch_sizes[0] / ranks))
    bench.note("images for each rank", each)
    bench.note(ALL_RANKS_RATE, _main_job_rate(bench, f"batch_size={each * ranks}"))


def options(bench: Workbench) -> None:
    """Time loading and training together with each option whose check has passed."""
    variants = {
        "fused-optimizer": "fused_optimizer=true",
        "overlap-copies": "overlap_copies=true",
        "gpu-decode": "gpu_decode=true",
        "half-precision": "precision=fp16",
        "compile": "compile=true",
    }

    def timed(title: str, *settings: str) -> float:
        stage = _stage_bench(bench, _recipe(bench, MAIN_RECIPE, bench.timed_set, *settings), bench.timed_set)
        rate = stage.end_to_end()
        bench.note(f"{title}, images/s", rate)
        bench.note(f"{title}, seconds to start", stage.warm_up_seconds)
        return rate

    plain = timed("plain")
    for check, setting in variants.items():
        is_possible = bench.group.device.type == "cuda" or setting != "precision=fp16"
        if is_possible and bench.outcome_of(check).status == "passed":
            _advise_if_faster(bench, setting, timed(setting, setting) / plain, "the main job")


def auto(bench: Workbench) -> None:
    """Time the main job with the speed-ups that a long run chooses for itself, and record its reasons."""
    settings = [f"{name}=auto" for name in LEAST_GAIN]
    # A generated set is small, so it needs many epochs to count as a long run.
    recipe = _recipe(bench, MAIN_RECIPE, bench.timed_set, *settings, "epochs=5000")
    stage = _stage_bench(bench, recipe, bench.timed_set)
    for name, choice in stage.speedups.items():
        bench.note(name, f"{'on' if choice['on'] else 'off'}: {choice['reason']}")
    bench.note("images/s", stage.end_to_end())
    bench.note("seconds to start", stage.warm_up_seconds)


def other_recipes(bench: Workbench) -> None:
    shard_set, scale = bench.timed_set, bench.scale
    recipes = {
        "graded-distillation's student": _recipe(bench, "graded-distillation", shard_set),
        "sprint, with Muon": _recipe(bench, "sprint", shard_set),
        "finetune, batch 32": _recipe(bench, "finetune", shard_set, f"model={scale.transformer}", "batch_size=32"),
    }
    for title, recipe in recipes.items():
        bench.note(f"{title}, images/s", _stage_bench(bench, recipe, shard_set).model())


def small_images(bench: Workbench) -> None:
    """Time `sprint` on images of CIFAR's size, where launching kernels is the limit."""
    batch_size = min(128, bench.scale.batch_sizes[0])
    shard_set = bench.generated_set("thumbnails", [2 * batch_size] * 10, short_side=24)
    settings = (f"model={bench.scale.small_network}", f"batch_size={batch_size}")

    def timed(choice: str) -> float:
        recipe = bench.recipe("sprint", shard_set, "cifar", *settings, choice)
        rate = _stage_bench(bench, recipe, shard_set).end_to_end()
        bench.note(f"{choice}, images/s", rate)
        return rate

    plain = timed("cuda_graphs=false")
    if bench.outcome_of("cuda-graphs").status == "passed":
        _advise_if_faster(bench, "cuda_graphs=true", timed("cuda_graphs=true") / plain, "a small network")


def cam(bench: Workbench) -> None:
    shard_set = _few_classes(bench)
    recipe = _recipe(bench, "bag-of-tricks", shard_set, "batch_size=32")
    stage = next(stage for stage in recipe.stages if isinstance(stage.components.get("action"), CamGeneration))
    session, started = bench.session(recipe, shard_set), time.perf_counter()
    StageRunner(session, scores_stages=False).run(replace(stage, parent=None))
    bench.note("new images/s", len(session.data.generated(stage).store()) / (time.perf_counter() - started))


def predict(bench: Workbench) -> None:
    shard_set, run = bench.long_tailed_set(), bench.new_folder()
    settings = (*_sizes(bench), "batch_size=32", "epochs=1")
    with bench.group.watchdog.long_work():
        longtail.train("ce", *settings, data=_few_classes(bench), out=run, preset=PRESET, processes=1)
        started = time.perf_counter()
        longtail.predict(run, shard_set, split="train", out=run / "timed.csv", processes=1)
    bench.note("images/s, with loading the model", len(shard_set.split("train")) / (time.perf_counter() - started))


def _few_classes(bench: Workbench) -> ShardSet:
    return bench.generated_set("few-classes", FEW_CLASSES, bench.scale.photo_side)


def _sizes(bench: Workbench) -> tuple[str, ...]:
    scale = bench.scale
    return f"model={scale.model}", f"image_size={scale.image_size}", f"batch_size={scale.batch_sizes[0]}"


def _recipe(bench: Workbench, name: str, shard_set: ShardSet, *overrides: str) -> Recipe:
    return bench.recipe(name, shard_set, PRESET, *_sizes(bench), *overrides)


def _stage_bench(bench: Workbench, recipe: Recipe, shard_set: ShardSet) -> StageBench:
    """Prepare to time the recipe's last stage."""
    stage = recipe.stages[-1]
    assert isinstance(stage, TrainingStage)
    return StageBench(bench.session(recipe, shard_set), stage, bench.scale.seconds)


def _main_job_rate(bench: Workbench, *overrides: str) -> float:
    return _stage_bench(bench, _recipe(bench, MAIN_RECIPE, bench.timed_set, *overrides), bench.timed_set).model()


def _advise(bench: Workbench, change: str) -> None:
    # On a CPU only a miniature network is timed, which says nothing about a real job's speed.
    if bench.group.device.type == "cuda":
        bench.advise(change)


def _advise_if_faster(bench: Workbench, setting: str, gain: float, job: str) -> None:
    if gain >= WORTHWHILE:
        _advise(bench, f"{setting} makes {job} {gain:.2f} times as fast here.")
