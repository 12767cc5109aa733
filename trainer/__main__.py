"""`accelerate launch -m longtail.trainer RECIPE --data SET --out RUN`"""

from longtail.launch.app import new_app, run_app
from longtail.launch.commands.options import Cache, Data, Overrides, Preset, RecipeName, RunOut
from longtail.trainer.engine import job as jobs

app = new_app()


@app.command()
def train(
    recipe: RecipeName, data: Data, out: RunOut, overrides: Overrides = None, preset: Preset = None, cache: Cache = None
) -> None:
    """Train a recipe, as one of the processes that `accelerate launch` started."""
    jobs.train(jobs.Job(recipe, data, preset, cache, tuple(overrides or ())), out)


if __name__ == "__main__":
    run_app(app)
