"""The `bench` command."""

from datetime import timedelta
from typing import Annotated, Literal

from typer import Option

from longtail.common.terminal import say, show, show_json, show_table
from longtail.launch.commands.options import AsJson, Cache, CacheGb, Data, Overrides, Preset, RecipeName, with_cache_gb
from longtail.trainer.job import Job


def bench(
    recipe: RecipeName,
    data: Data,
    overrides: Overrides = None,
    preset: Preset = None,
    cache: Cache = None,
    cache_gb: CacheGb = None,
    only: Annotated[Literal["loader", "model"] | None, Option(help="Measure this alone.")] = None,
    seconds: Annotated[float, Option(min=0, help="For each measurement.")] = 5,
    processes: Annotated[
        int | None, Option(min=1, help="Measure one of this many on this machine. Default: one for each GPU.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the loader, the model and both together, and estimate the run's length."""
    import torch

    from longtail.common.machine import usable_cores
    from longtail.data_prep.storage.staging import open_job_set
    from longtail.trainer.workflow.bench import bench_recipe

    processes = processes or max(1, torch.cuda.device_count())
    torch.set_num_threads(min(torch.get_num_threads(), max(1, usable_cores() // processes)))
    checked, manifest = Job(recipe, data, preset, cache, with_cache_gb(overrides, cache_gb)).checked(
        processes=processes
    )
    which = "one process" if processes == 1 else f"one of {processes} processes"
    say(f"Measuring {checked.config.recipe} with preset {checked.config.preset} on {which}.")
    found = bench_recipe(
        checked, open_job_set(data, cache, manifest, checked.config.cache_gb), only, seconds, processes
    )
    if as_json:
        show_json(found)
        return
    rates = {part: found[f"{part.replace(' ', '_')}_images_per_s"] for part in ("loader", "model", "end to end")}
    show_table(
        [f"stage {found['stage']}", "images/s"], [(part, f"{rate:,.0f}") for part, rate in rates.items() if rate]
    )
    if found["limit"]:
        show("\n".join([f"The {found['limit']} is the limit.", *(f"  {advice}" for advice in found["advice"])]))
        length = timedelta(seconds=round(found["estimated_seconds"]))
        show(f"The whole run would take about {length} (h:mm:ss){f' on {processes} processes' * (processes > 1)}.")


COMMANDS = {"bench": bench}
