"""A training command as the user gave it, and the function that each rank runs for it."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longtail.common.terminal import say
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.storage.staging import checked_manifest, open_job_set
from longtail.trainer.distributed.stopping import Stopped, StopRequests

if TYPE_CHECKING:
    from longtail.data_prep.dataset.manifest import Manifest
    from longtail.trainer.checkpoint.results_file import Results
    from longtail.trainer.config.recipe.resolve import Recipe
    from longtail.trainer.distributed.group import ProcessGroup


@dataclass(frozen=True)
class Job:
    """The arguments of a command that takes a RECIPE.

    Attributes:
        overrides: Settings from a command line, as KEY=VALUE.
        values: Further settings from Python, already parsed.
    """

    recipe: str
    data: str
    preset: str | None = None
    cache: Path | None = None
    overrides: tuple[str, ...] = ()
    values: dict[str, Any] = field(default_factory=dict)

    def arguments(self) -> list[str]:
        """Return the command-line arguments that give this job to another process."""
        options = {"data": self.data, "preset": self.preset, "cache": self.cache}
        flags = [f"--{name}={value}" for name, value in options.items() if value]
        return [self.recipe, *self.overrides, *as_overrides(self.values), *flags]

    def load_recipe(self, manifest: "Manifest", run_dir: Path | None = None) -> "Recipe":
        """Resolve the recipe for a set. A run that has begun in `run_dir` keeps its default preset."""
        from longtail.trainer.config.recipe.resolve import load_recipe

        return load_recipe(self.recipe, manifest, self.preset, self.overrides, self.values, run_dir=run_dir)

    def checked(self, processes: int) -> tuple["Recipe", "Manifest"]:
        """Load the recipe and the manifest without copying any images, and check that the ranks can split a batch."""
        manifest = checked_manifest(self.data, self.cache)
        from longtail.trainer.config.recipe.checks import check_division

        recipe = self.load_recipe(manifest)
        check_division(recipe.config, recipe.stages, processes)
        return recipe, manifest


def as_overrides(values: dict[str, Any]) -> list[str]:
    """Format settings as KEY=VALUE, for another process or a stored comparison."""
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]


def run_job(job: Job, out: Path, stop: StopRequests) -> "Results | None":
    """Join the process group, open the set and train. Return the results, or None if the run was stopped."""
    stop.watch(out)
    from longtail.trainer.distributed.group import ProcessGroup
    from longtail.trainer.train import run_recipe

    group, results = ProcessGroup(), None
    with suppress(Stopped):
        manifest = agreed_manifest(job.data, job.cache, group, stop)
        recipe = job.load_recipe(manifest, out)
        shard_set = staged_set(job.data, job.cache, manifest, group, stop, recipe.config.cache_gb)
        results = run_recipe(recipe, shard_set, out, group, stop)
    group.close()
    return results


def agreed_manifest(data: str, cache: Path | None, group: "ProcessGroup", stop: StopRequests) -> "Manifest":
    """Fetch the manifest on rank 0, so that all ranks use one version of the set. Collective: call on all ranks."""
    return group.on_main(lambda: stop.interruptible(lambda: checked_manifest(data, cache)))


def staged_set(
    data: str,
    cache: Path | None,
    manifest: "Manifest",
    group: "ProcessGroup",
    stop: StopRequests,
    cache_gb: float | None = None,
) -> ShardSet:
    """Open the set on every rank, copying it if needed. All ranks raise `Stopped` if any is asked to stop."""
    shard_set = None
    with suppress(Stopped):
        shard_set = stop.interruptible(lambda: open_job_set(data, cache, manifest, cache_gb))
    if any(group.gather(shard_set is None or stop.pending(group.is_main))):
        if group.is_main:
            say("Stopped before training. The same command continues.")
        raise Stopped
    assert shard_set is not None
    return shard_set
