"""A training command as the user gave it, and the function that each rank runs for it."""

import json
import os
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.storage.staging import checked_manifest, open_job_set
from longtail.trainer.distributed.launchers import SRUN_VARIABLE, launcher_overrides, unused_batch_sizes
from longtail.trainer.distributed.stopping import Stopped, StopRequests

if TYPE_CHECKING:
    from longtail.data_prep.dataset.manifest import Manifest
    from longtail.trainer.checkpoint.results_file import Results
    from longtail.trainer.config.recipe.resolve import Recipe
    from longtail.trainer.distributed.group import ProcessGroup


@dataclass(frozen=True)
class Job:
    """The arguments of a command that takes a recipe, such as `train`, `bench` or `submit`.

    Attributes:
        overrides: Settings from a command line, as KEY=VALUE.
        values: Further settings from Python, already parsed.
        fork: The run or checkpoint that a new run continues from.
    """

    recipe: str
    data: str
    preset: str | None = None
    cache: Path | None = None
    overrides: tuple[str, ...] = ()
    values: dict[str, Any] = field(default_factory=dict)
    fork: Path | None = None

    def without(self, *keys: str) -> "Job":
        """Return the job without its overrides of these keys."""
        overrides = tuple(word for word in self.overrides if word.partition("=")[0].strip() not in keys)
        return replace(self, overrides=overrides, values={k: v for k, v in self.values.items() if k not in keys})

    def arguments(self) -> list[str]:
        """Return the command-line arguments that reproduce this job in another process."""
        options = {"data": self.data, "preset": self.preset, "cache": self.cache, "fork": self.fork}
        flags = [f"--{name}={value}" for name, value in options.items() if value]
        return [self.recipe, *self.overrides, *as_overrides(self.values), *flags]

    def load_recipe(self, manifest: "Manifest", run_dir: Path | None = None) -> "Recipe":
        """Resolve the recipe for a data set.

        A resumed or forked run defaults to the preset that it was started with.
        """
        from longtail.trainer.config.recipe.resolve import load_recipe
        from longtail.trainer.workflow.prepare import settled_run

        run_dir = run_dir and settled_run(run_dir, self.fork)
        recipe = load_recipe(self.recipe, manifest, self.preset, self.overrides, self.values, run_dir=run_dir)
        return replace(recipe, fork=self.fork)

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
    from longtail.trainer.recovery import printing_recovery
    from longtail.trainer.train import run_recipe

    group, results = ProcessGroup(), None
    _check_same_run(out, group)
    with suppress(Stopped):
        manifest = agreed_manifest(job.data, job.cache, group, stop)
        job = _as_launched(job, group)
        recipe = job.load_recipe(manifest, out)
        with watched_run(recipe, out, group, stop):
            shard_set = staged_set(job.data, job.cache, manifest, group, stop, recipe.config.cache_gb)
            with printing_recovery(job, recipe, manifest, out, group):
                results = run_recipe(recipe, shard_set, out, group, stop)
    group.close()
    return results


def _as_launched(job: Job, group: "ProcessGroup") -> Job:
    """Add the launcher's options to the job as overrides, except for settings that the command sets itself."""
    from longtail.trainer.config.recipe.documents import parse_override

    given = {*job.values, *(parse_override(override)[0] for override in job.overrides)}
    added = [override for override in launcher_overrides() if parse_override(override)[0] not in given]
    if group.is_main:
        for override in launcher_overrides():
            say(f"The launcher asks for {override}" + ("." if override in added else ", which this command overrides."))
        if unused := unused_batch_sizes():
            say(f"The run's batch_size is used, and not the DeepSpeed file's {' and '.join(unused)}.")
    return replace(job, overrides=(*added, *job.overrides))


def _check_same_run(out: Path, group: "ProcessGroup") -> None:
    if SRUN_VARIABLE in os.environ and len(set(group.gather(out))) > 1:
        raise UserError(
            "srun's tasks train one run together, but they were given different folders as --out. To train a run in "
            "each task, add --processes 1."
        )


def watched_run(
    recipe: "Recipe", folder: Path, group: "ProcessGroup", stop: StopRequests
) -> AbstractContextManager[None]:
    """Return a context in which a hang ends the run. Collective: call on all ranks."""
    from longtail.trainer.tracking.log import say_from_any_rank

    return group.watched(recipe.config.hang_minutes, partial(say_from_any_rank, folder), stop.is_listening)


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
    """Open the data set on every rank, copying it to local disk if needed. All raise `Stopped` if any is stopped."""
    shard_set = None
    with suppress(Stopped), group.watchdog.long_work():
        shard_set = stop.interruptible(lambda: open_job_set(data, cache, manifest, cache_gb))
    if any(group.gather(shard_set is None or stop.pending(group.is_main))):
        if group.is_main:
            say("Stopped before training. The same command continues.")
        raise Stopped
    assert shard_set is not None
    return shard_set
