"""What every command that takes a RECIPE has in common, and running as one process of a group."""

import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from longtail.common.errors import UserError
from longtail.common.terminal import say, show
from longtail.data_prep.staging import checked_manifest, open_job_set
from longtail.trainer.distributed.stopping import Stopped, StopRequests

if TYPE_CHECKING:
    from longtail.data_prep.manifest import Manifest
    from longtail.trainer.distributed.group import ProcessGroup
    from longtail.trainer.recipe.resolve import Recipe

SECONDS_FOR_RANK_0 = 10


@dataclass(frozen=True)
class Job:
    recipe: str
    data: str
    preset: str | None = None
    cache: Path | None = None
    overrides: tuple[str, ...] = ()

    def arguments(self) -> list[str]:
        """This job on a command line."""
        options = {"data": self.data, "preset": self.preset, "cache": self.cache}
        return [self.recipe, *self.overrides, *(f"--{name}={value}" for name, value in options.items() if value)]

    def load_recipe(self, manifest: "Manifest") -> "Recipe":
        from longtail.trainer.recipe.resolve import load_recipe

        return load_recipe(self.recipe, manifest, self.preset, self.overrides)

    def checked(self, processes: int) -> tuple["Recipe", "Manifest"]:
        """All that can be refused before any process is launched or any data is copied."""
        manifest = checked_manifest(self.data)
        from longtail.trainer.recipe.checks import check_division

        recipe = self.load_recipe(manifest)
        check_division(recipe.config, recipe.stages, processes)
        return recipe, manifest


def lost_peer(error: Exception) -> bool:
    """Whether this is only the echo of another process's end."""
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("by peer", "Broken pipe"))


@contextmanager
def as_member() -> Iterator[tuple["ProcessGroup", StopRequests]]:
    """Join the launched processes. A stop ends the block quietly, and a mistake is told once."""
    try:
        with StopRequests().listening() as stop:
            from longtail.trainer.distributed.group import ProcessGroup

            group = ProcessGroup()
            with suppress(Stopped):
                yield group, stop
            group.close()
    except (UserError, OSError):
        if os.environ.get("RANK", "0") != "0":
            time.sleep(SECONDS_FOR_RANK_0)  # if rank 0 has the same to say, the launcher ends this process first
        raise
    except RuntimeError as error:
        if not lost_peer(error):
            raise
        say("error: Another process of this run has ended. The same command continues from the last checkpoint.")
        sys.exit(1)


def train(job: Job, out: Path) -> None:
    with as_member() as (group, stop):
        from longtail.trainer.engine.engine import run_recipe
        from longtail.trainer.run.results import show_scores

        recipe = job.load_recipe(checked_manifest(job.data))
        results = run_recipe(recipe, open_job_set(job.data, job.cache), out, group, stop)
        if group.is_main:
            show_scores(results)
            show(f"Report: {out / 'report.html'}\nTry it: longtail predict {shlex.quote(str(out))} PHOTO...")
