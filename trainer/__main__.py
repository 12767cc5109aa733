"""`accelerate launch -m longtail.trainer RECIPE --data SET --out RUN`"""

from longtail import runs
from longtail.common.files import local_path
from longtail.launch.app import new_app, run_app
from longtail.launch.commands.generate import Call, command
from longtail.launch.commands.output import show_finished
from longtail.launch.commands.training import RECIPE_ARGUMENTS, job_of
from longtail.launch.signals import as_member, is_main_process
from longtail.trainer.job import run_job

app = new_app()


@app.command()
@command(runs.train, arguments=RECIPE_ARGUMENTS, without=["processes", "zero", "stop"])
def train(call: Call, *, quiet: bool = False) -> None:
    """Train a recipe, as one of the ranks that `accelerate launch` started.

    Args:
        quiet: Do not print the results, because the command that launched this one prints them.
    """
    out = local_path(call["out"])
    with as_member() as stop:
        results = run_job(job_of(call), out, stop)
    if results and is_main_process() and not quiet:
        show_finished(out)


if __name__ == "__main__":
    run_app(app)
