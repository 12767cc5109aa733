"""`accelerate launch -m longtail.trainer RECIPE --data SET --out RUN`"""

from longtail.common.files import local_path
from longtail.launch.app import new_app, run_app
from longtail.launch.commands.options import (
    Cache,
    CacheGb,
    Data,
    Overrides,
    Preset,
    Quiet,
    RecipeName,
    RunOut,
    with_cache_gb,
)
from longtail.launch.commands.output import show_finished
from longtail.launch.signals import as_member, is_main_process
from longtail.trainer.job import Job, run_job

app = new_app()


@app.command()
def train(
    recipe: RecipeName,
    data: Data,
    out: RunOut,
    overrides: Overrides = None,
    preset: Preset = None,
    cache: Cache = None,
    cache_gb: CacheGb = None,
    quiet: Quiet = False,
) -> None:
    """Train a recipe, as one of the processes that `accelerate launch` started."""
    with as_member() as stop:
        results = run_job(Job(recipe, data, preset, cache, with_cache_gb(overrides, cache_gb)), local_path(out), stop)
    if results and is_main_process() and not quiet:
        show_finished(out)


if __name__ == "__main__":
    run_app(app)
