"""The `bench` command."""

from datetime import timedelta
from typing import Annotated, Any, Literal

from longtail import runs
from longtail.common.terminal import say, show, show_json, show_table
from longtail.launch.commands.generate import Call, command
from longtail.launch.commands.training import RECIPE_ARGUMENTS, job_of
from longtail.launch.options import Count, Range


@command(runs.train, arguments=RECIPE_ARGUMENTS, without=["out", "zero", "stop"])
def bench(
    train: Call,
    *,
    only: Literal["loader", "model"] | None = None,
    seconds: Annotated[float, Range(0)] = 5,
    processes: Count | None = None,
    as_json: bool = False,
) -> None:
    """Measure the speed of the loader, the model and both together, and estimate the run's length.

    Args:
        only: Measure only the loader, or only the model.
        seconds: How long each measurement takes.
        processes: Measure one rank as if this many shared the machine. Default: one for each GPU.
    """
    import torch

    from longtail.common.machine import usable_cores
    from longtail.data_prep.storage.staging import DataSource
    from longtail.trainer.workflow.bench import bench_recipe

    processes = processes or max(1, torch.cuda.device_count())
    torch.set_num_threads(min(torch.get_num_threads(), max(1, usable_cores() // processes)))
    recipe, manifest = job_of(train).checked(processes=processes)
    which = "one process" if processes == 1 else f"one of {processes} processes"
    say(f"Measuring {recipe.config.recipe} with preset {recipe.config.preset} on {which}.")
    shard_set = DataSource.of(train["data"], train["cache"], recipe.config.cache_gb).open_for_training(manifest)
    found = bench_recipe(recipe, shard_set, only, seconds, processes)
    if as_json:
        show_json(found)
    else:
        _show_measurements(found, processes)


def _show_measurements(found: dict[str, Any], processes: int) -> None:
    rates = {name: found[f"{name.replace(' ', '_')}_images_per_s"] for name in ("loader", "model", "end to end")}
    rows = [(name, f"{rate:,.0f}") for name, rate in rates.items() if rate]
    show_table([f"stage {found['stage']}", "images/s"], rows)
    if found["limit"]:
        show("\n".join([f"The {found['limit']} is the limit.", *(f"  {advice}" for advice in found["advice"])]))
        length = timedelta(seconds=round(found["estimated_seconds"]))
        where = f" on {processes} processes" if processes > 1 else ""
        show(f"The whole run would take about {length} (h:mm:ss){where}.")
