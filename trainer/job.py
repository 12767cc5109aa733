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

from longtail.data_prep.errors import UserError
from longtail.data_prep.terminal import say, show
from longtail.trainer.step.stopping import Stopped, StopRequests

if TYPE_CHECKING:
    from longtail.data_prep.manifest import Manifest
    from longtail.data_prep.shard_set import ShardSet
    from longtail.trainer.config.resolve import Recipe
    from longtail.trainer.step.distributed import Cluster

# Set by a batch script: where to copy the set if there is room.
SCRATCH_VARIABLE = "LONGTAIL_SCRATCH"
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
        from longtail.trainer.config.resolve import load_recipe

        return load_recipe(self.recipe, manifest, self.preset, self.overrides)

    def checked(self, processes: int) -> tuple["Recipe", "Manifest"]:
        """All that can be refused before any process is launched or any data is copied."""
        manifest = checked_manifest(self.data)
        from longtail.trainer.config.checks import check_division

        recipe = self.load_recipe(manifest)
        check_division(recipe.config, recipe.stages, processes)
        return recipe, manifest


def checked_manifest(data: str) -> "Manifest":
    """The set's manifest, once it is seen that no file of a local set is missing or cut short."""
    from longtail.data_prep.shard_set import ShardSet
    from longtail.data_prep.staging import fetch_manifest, is_url

    if is_url(data):
        return fetch_manifest(data)
    shard_set = ShardSet(data)
    for split in shard_set.manifest.splits:
        shard_set.split(split)
    return shard_set.manifest


def open_job_set(data: str, cache: Path | None) -> "ShardSet":
    from longtail.data_prep.staging import open_set

    if cache is None and (scratch := os.environ.get(SCRATCH_VARIABLE)):
        return open_set(data, Path(scratch), only_if_room=True)
    return open_set(data, cache)


def lost_peer(error: Exception) -> bool:
    """Whether this is only the echo of another process's end."""
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("by peer", "Broken pipe"))


@contextmanager
def as_member() -> Iterator[tuple["Cluster", StopRequests]]:
    """Join the launched processes. A stop ends the block quietly, and a mistake is told once."""
    try:
        with StopRequests().listening() as stop:
            from longtail.trainer.step.distributed import Cluster

            cluster = Cluster()
            with suppress(Stopped):
                yield cluster, stop
            cluster.close()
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
    with as_member() as (cluster, stop):
        from longtail.trainer.result.results import show_scores
        from longtail.trainer.step.engine import run_recipe

        recipe = job.load_recipe(checked_manifest(job.data))
        results = run_recipe(recipe, open_job_set(job.data, job.cache), out, cluster, stop)
        if cluster.is_main:
            show_scores(results)
            show(f"Report: {out / 'report.html'}\nTry it: longtail predict {shlex.quote(str(out))} PHOTO...")
