"""Dealing a comparison's runs out to several workers, so that no two train the same epoch."""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.common.files import digest, locked
from longtail.data_prep.splits.graphs import components
from longtail.trainer.compare.folder import PlannedRun
from longtail.trainer.compare.shared_prefix import epoch_keys
from longtail.trainer.distributed.stopping import SECONDS_BETWEEN_LOOKS, Stopped, StopRequests


def families(runs: Sequence[PlannedRun]) -> list[list[PlannedRun]]:
    """The runs that can train, in groups that have no epoch in common. Each can be left to a job of its own."""
    first_with: dict[str, int] = {}
    links = []
    for at, run in enumerate(runs):
        if run.recipe:
            keys = epoch_keys(run.recipe, str(run.column))
            firsts = (keys[stage.name][0] for stage in run.recipe.stages if stage.epochs)
            links += [(at, first_with.setdefault(key, at)) for key in firsts]
    found: dict[int, list[PlannedRun]] = {}
    for run, number in zip(runs, components(len(runs), np.array(links, np.int64).reshape(-1, 2)), strict=True):
        if run.recipe:
            found.setdefault(number, []).append(run)
    return list(found.values())


def claimed_runs(
    runs: Sequence[PlannedRun], claims: Path, awaited: Callable[[PlannedRun], Iterable[Path]], stop: StopRequests
) -> Generator[PlannedRun]:
    """The runs that this worker gets, of those that all on this machine take from. Each is held until the next.

    Args:
        claims: A local folder that the workers have in common, empty when the first begins.
        awaited: The shared checkpoints that a run passes and that are not there yet. Whoever begins the run is to
            write them, and other runs that pass them wait until they are there, or until that worker has ended its run.
    """
    left = list(runs)
    while left:
        for run in left:
            mark = claims / digest(str(run.folder.absolute()))
            with ExitStack() as held:
                if not mark.exists() and not _hold_all(awaited(run), claims, held):
                    continue
                left.remove(run)
                if _is_first_to_make(mark):
                    yield run
                break
        else:
            if stop.pending(look_for_files=True):
                raise Stopped
            time.sleep(SECONDS_BETWEEN_LOOKS)


def _hold_all(checkpoints: Iterable[Path], claims: Path, held: ExitStack) -> bool:
    names = sorted(digest(str(checkpoint.absolute())) for checkpoint in checkpoints)
    with suppress(UserError):
        for name in names:
            held.enter_context(locked(claims / name, "taken"))
        return True
    return False


def _is_first_to_make(file: Path) -> bool:
    with suppress(FileExistsError):
        file.touch(exist_ok=False)
        return True
    return False
