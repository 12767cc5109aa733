"""`accelerate launch -m longtail.trainer RECIPE --data SET --out RUN`, or the same under another launcher."""

from pathlib import Path

from longtail import runs
from longtail.common.errors import UserError
from longtail.common.files import local_path
from longtail.launch.app import new_app, run_app
from longtail.launch.commands.generate import Call, command
from longtail.launch.commands.output import show_finished
from longtail.launch.commands.training import RECIPE_ARGUMENTS, job_of
from longtail.launch.signals import as_member, is_main_process
from longtail.trainer.distributed.launchers import adopt_launcher, request_deepspeed
from longtail.trainer.job import run_job

app = new_app()


@app.command()
@command(runs.train, arguments=RECIPE_ARGUMENTS, without=["processes", "dry_run", "stop"])
def train(call: Call, *, quiet: bool = False, deepspeed_config: Path | None = None, local_rank: int = 0) -> None:
    """Train a recipe, as one of the ranks that Accelerate, torchrun, DeepSpeed's launcher or srun started.

    Args:
        quiet: Do not print the results, because the command that launched this one prints them.
        deepspeed_config: Use DeepSpeed with this JSON file.
        local_rank: DeepSpeed's launcher passes this. It is ignored, since the launcher also sets LOCAL_RANK.
    """
    out = local_path(call["out"])
    adopt_launcher()
    if call["zero"] and deepspeed_config:
        raise UserError("Give --zero or --deepspeed-config, not both. The file has a ZeRO stage of its own.")
    if call["zero"] or deepspeed_config:
        request_deepspeed(call["zero"], deepspeed_config)
    with as_member() as stop:
        results = run_job(job_of(call), out, stop)
    if results and is_main_process() and not quiet:
        show_finished(out)


if __name__ == "__main__":
    run_app(app)
