"""The images that `eval` scores: splits of a shard set, or labelled images that are sharded temporarily."""

import signal
import sys
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from longtail.common.errors import UserError, suggest
from longtail.common.terminal import say
from longtail.common.urls import is_url
from longtail.data_prep.dataset.shard_set import ShardSet, groups_of
from longtail.data_prep.images.circumstances import UNKNOWN_CIRCUMSTANCES, Circumstances, with_exif
from longtail.data_prep.sharding.job import ShardOptions, build_set
from longtail.data_prep.sources.catalog import CatalogEntry, Origin, ReadOptions, split_name
from longtail.data_prep.sources.reading import is_shard_set, read_sources
from longtail.data_prep.sources.tables.group_columns import group_kind
from longtail.data_prep.storage.staging import DataSource
from longtail.trainer.checkpoint.stored_holdout import split_as_in
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.evaluation.context import NOT_IN_A_SET
from longtail.trainer.evaluation.pooling import Groups
from longtail.trainer.evaluation.selection import TrainedImages
from longtail.trainer.model.metadata import ModelMetadata

ALL = "all"


@dataclass(frozen=True)
class EvalData:
    """The images to score. `longtail.evaluate` describes the options."""

    source: DataSource
    reading: ReadOptions
    split: str | None = None
    skip_bad: bool = False
    are_crops: bool = False  # True if --boxes was given, with a file or as "none".


class ScoredImages(NamedTuple):
    shard_set: ShardSet
    splits: list[str]
    about: Settings  # These are the keys of the result that say which images were scored.
    groups: Groups
    circumstances: Sequence[Circumstances] = ()  # Each image's place, date and site. Read only with --context.


def open_images(
    run: Path, data: EvalData, metadata: ModelMetadata, trained: TrainedImages
) -> AbstractContextManager[ScoredImages]:
    # Do not report this option as unused. `--pool` has its own error for groups that do not exist.
    data.reading.used.add("group_column")
    location = data.source.location
    is_stored = is_url(location) or is_shard_set(Path(location))
    return _stored_set(run, data, trained) if is_stored else _temporary_set(data, metadata)


@contextmanager
def _stored_set(run: Path, data: EvalData, trained: TrainedImages) -> Iterator[ScoredImages]:
    unused = data.reading.unused()
    if data.reading.box_file:
        unused.append("--boxes")
    if data.skip_bad:
        unused.append("--skip-bad")
    if data.reading.context:
        raise UserError(NOT_IN_A_SET)
    if unused:
        raise UserError(f"{unused[0]} would have no effect on a shard set. Leave it out.")
    shard_set = data.source.open(splits=())
    manifest, wanted = shard_set.manifest, data.split
    if wanted is None and manifest.automatic_holdout and manifest.splits.keys() == {"train", "val"}:
        # If the model was not trained on this data set, score all of its images, not just the automatic val split.
        is_new_set = trained.complete and trained.among(shard_set, "train").mean() < 0.5
        # If the model's run chose its own val split, an export does not record which images that was. Score all images
        # then: leaving out the training images leaves exactly that split.
        has_other_holdout = not len(trained.signatures) and trained.among(shard_set, "val").any()
        if is_new_set or has_other_holdout:
            wanted = ALL
    splits, about = _choose_splits({name: split.images for name, split in manifest.splits.items()}, wanted)
    if splits in (["train"], ["val"]):
        shard_set = split_as_in(run, shard_set, trained)
        splits, about = _choose_splits(
            {name: split.images for name, split in shard_set.manifest.splits.items()}, wanted
        )
    yield ScoredImages(shard_set, splits, about, groups_of(list(map(shard_set.split, splits))))


@contextmanager
def _temporary_set(data: EvalData, metadata: ModelMetadata) -> Iterator[ScoredImages]:
    """Shard loose images into a temporary set, with the same settings as the model's training data.

    The model then sees the same pixels as it does in `predict`.
    """
    if data.source.cache:
        raise UserError(f"--cache copies a shard set, and {data.source.location} is none. Leave it out.")
    metadata.check_crops(data.are_crops)
    with _temporary_folder() as temporary:
        out = temporary / "set"
        data.reading.known_classes.update(metadata.classes)
        catalog = read_sources([data.source.location], out, data.reading, say)
        sizes = Counter(entry.split or ALL for entry in catalog.entries)
        splits, about = _choose_splits(dict(sizes) or {ALL: 0}, data.split)
        # All images go into one split. If it is named "test", a published test set is scored in full, even if it
        # contains some of the model's training images.
        name = "test" if about["split"] in ("val", "test") else "scored"
        chosen = {entry.source: entry for entry in catalog.entries if (entry.split or ALL) in splits}
        entries = [entry._replace(split=None, ids=()) for entry in catalog.entries if (entry.split or ALL) in splits]
        options = ShardOptions(
            split=name,
            short_side=metadata.short_side,
            white_level=metadata.white_level,
            decoding=metadata.decoding.model_copy(update={"box_margin": metadata.decoding.box_margin or 0}),
            skip_bad=data.skip_bad,
            keep_case=True,
        )
        manifest = build_set(replace(catalog, entries=entries), out, options)
        shard_set = ShardSet(out)
        # Otherwise the splits that were not requested would be reported as missing from the published data set.
        shard_set.manifest.differences = []
        by_row = list(map(chosen.get, shard_set.split(name).each_source()))
        groups, circumstances = (
            _groups(by_row, data.reading.group_column),
            _circumstances(by_row) if data.reading.context else (),
        )
        yield ScoredImages(shard_set, [name], about | {"unreadable": len(manifest.rejected)}, groups, circumstances)


def _circumstances(entries: list[CatalogEntry | None]) -> list[Circumstances]:
    """Return each image's place, date and site from the label file, with gaps filled from its EXIF data."""
    found = [entry.circumstances if entry else UNKNOWN_CIRCUMSTANCES for entry in entries]
    by_origin: dict[Origin, dict[int, str]] = defaultdict(dict)
    for row, entry in enumerate(entries):
        if entry:
            by_origin[entry.origin][row] = entry.source
    for item in (item for origin, sources in by_origin.items() for item in origin.items(sources)):
        found[item.position] = with_exif(found[item.position], item.load())
    return found


def _groups(entries: list[CatalogEntry | None], column: str | None) -> Groups:
    """Return each image's group number, for each kind of group.

    The temporary set does not store groups, since hashing their ids would need the user's secret key.
    """
    groups: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(entries), np.uint64))
    numbers: dict[str | int, int] = {}
    for row, entry in enumerate(entries):
        for kind, value, is_sure in entry.ids if entry else ():
            # Name the kind of group after `column` as the user typed it, which may be a column number and not its
            # title.
            if is_sure:
                groups[group_kind(column) if column else kind][row] = numbers.setdefault(value, len(numbers) + 1)
    return dict(groups)


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    """Create a temporary folder that is also removed on SIGTERM and SIGHUP, which normally skip Python's clean-up."""

    def leave(number: int, frame: object) -> None:
        handle_with(signal.SIG_IGN)  # A second signal must not interrupt the removal.
        sys.exit(128 + number)

    def handle_with(handler: Callable[[int, object], None] | signal.Handlers) -> None:
        for number in fatal:
            signal.signal(number, handler)

    may_handle = threading.current_thread() is threading.main_thread()
    fatal = [
        each for each in (signal.SIGTERM, signal.SIGHUP) if may_handle and signal.getsignal(each) == signal.SIG_DFL
    ]
    with ExitStack() as stack:
        stack.callback(handle_with, signal.SIG_DFL)
        handle_with(leave)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="longtail-eval-"))
        stack.callback(handle_with, signal.SIG_IGN)
        yield Path(folder)


def _choose_splits(sizes: dict[str, int], wanted: str | None) -> tuple[list[str], Settings]:
    """Choose which of the splits in `sizes` to score. Return their names, and the `split` and `other_splits` keys."""
    wanted = split_name(str(wanted)) if wanted else next((name for name in ("test", "val") if name in sizes), ALL)
    if wanted != ALL and wanted not in sizes:
        raise UserError(f"--data has no '{wanted}' split. {suggest(wanted, sizes)}")
    splits = list(sizes) if wanted == ALL else [wanted]
    others = {name: images for name, images in sizes.items() if name not in splits}
    return splits, {"split": splits[0] if len(splits) == 1 else ALL, "other_splits": others}
