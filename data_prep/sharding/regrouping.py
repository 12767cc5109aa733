"""Rewriting the workers' tars, so that each final tar holds images of one split and of many classes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from longtail.common.files import file_sha256, is_remote
from longtail.common.terminal import progress
from longtail.data_prep.dataset.manifest import WORK_FOLDER
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.data_prep.images.decode import RegularImage
from longtail.data_prep.sharding.chunks import NewTars, Tar
from longtail.data_prep.sharding.commit import check_work_file
from longtail.data_prep.sharding.placement import Placement
from longtail.data_prep.sharding.reused_tars import take_over
from longtail.data_prep.splits.image_table import LEFT_OUT
from longtail.data_prep.storage.buckets import map_over, on_disk

# The images of this many tars are shuffled together. For a set in a bucket, they are all downloaded first.
TARS_MIXED_TOGETHER = 32
MIXING_THREADS, MIXING_THREADS_FOR_A_BUCKET = 8, 2
# A split's tars are shuffled if they hold fewer distinct classes than this fraction of what shuffled tars would hold.
MIX_BELOW = 0.75
_IMAGE_FIELDS = ["content", "height", "width", "encoding"]


def tars_by_split(tars: list[Tar], placement: Placement, work: Path, threads: int, mix: bool) -> list[Tar]:
    """Return tars in the folder `work` that each hold one split. Tars that need no change are not rewritten.

    A source archive can only be read in its stored order, which is often sorted by class. With `mix`, such images are
    shuffled across tars, because a streaming loader such as WebDataset can only shuffle within a small buffer.
    """
    splits, largest = placement.splits, max(len(tar.index) for tar in tars)
    to_mix = _groups_to_mix([tar for tar in tars if mix and _is_new(tar, work)], placement)
    taken = {id(tar) for group in to_mix for tar in group}
    others = _groups([tar for tar in tars if id(tar) not in taken], placement, largest / 2)

    def counted(pieces: list[Tar]) -> list[Tar]:
        advance(sum(len(piece.index) for piece in pieces))
        return pieces

    def divided(numbered: tuple[int, list[Tar]]) -> list[Tar]:
        number, group = numbered
        first, own = group[0], set(splits[group[0].positions])
        if not _stays_whole(first, placement):
            return counted(_rewritten(group, placement, work / f"group-{number:06d}"))
        if _is_new(first, work):
            return counted([replace(first, split=own.pop())])
        take_over(first, path := work / f"old-{number:06d}.tar")
        return counted([replace(first, split=own.pop(), path=path)])

    def mixed(number: int) -> list[Tar]:
        return counted(_mixed(to_mix[number], placement, work / f"mixed-{number:06d}", largest))

    mixing_threads = MIXING_THREADS_FOR_A_BUCKET if is_remote(work) else min(threads, MIXING_THREADS)
    with progress("Putting the splits together", int((splits != LEFT_OUT).sum())) as advance:
        pieces = map_over(work, divided, enumerate(others), threads)
        with ThreadPoolExecutor(mixing_threads) as pool:
            pieces += pool.map(mixed, range(len(to_mix)))
    return list(chain.from_iterable(pieces))


def _is_new(tar: Tar, work: Path) -> bool:
    return str(tar.path.parent) == str(work)


def _stays_whole(tar: Tar, placement: Placement) -> bool:
    return len(set(placement.splits[tar.positions])) == 1 and not placement.is_changed[tar.positions].any()


def _groups(tars: list[Tar], placement: Placement, enough: float) -> list[list[Tar]]:
    """Divide `tars` into batches that are each rewritten together, so that the output has no tiny tars.

    A batch is closed once it keeps `enough` images. A tar that needs no rewriting is a batch of its own.
    """
    groups: list[list[Tar]] = []
    filling: list[Tar] = []
    held = 0
    for tar in tars:
        own = placement.splits[tar.positions]
        if _stays_whole(tar, placement):
            if own[0] != LEFT_OUT:
                groups.append([tar])
            continue
        if not filling or held >= enough:
            filling, held = [], 0
            groups.append(filling)
        filling.append(tar)
        held += int((own != LEFT_OUT).sum())
    return groups


def _groups_to_mix(tars: list[Tar], placement: Placement) -> list[list[Tar]]:
    """Return batches of tars whose images should be shuffled together, for each split that is sorted by class.

    Each batch takes every n-th tar of its split, so that it covers the whole range of classes.
    """
    by_split = defaultdict(list)
    for tar in tars:
        by_split[tar.split].append(tar)
    groups = []
    for own in by_split.values():
        if _is_ordered_by_class(own, placement):
            count = math.ceil(len(own) / TARS_MIXED_TOGETHER)
            groups += [own[first::count] for first in range(count)]
    return groups


def _is_ordered_by_class(tars: list[Tar], placement: Placement) -> bool:
    labels = np.concatenate([placement.labels[tar.positions] for tar in tars]).astype(np.int64)
    numbers = np.repeat(np.arange(len(tars)), [len(tar.index) for tar in tars])
    shuffled = np.random.RandomState(0).permutation(labels)
    held, held_if_shuffled = (len(np.unique(order * len(tars) + numbers)) for order in (labels, shuffled))
    return held < MIX_BELOW * held_if_shuffled


def _rewritten(group: list[Tar], placement: Placement, stem: Path) -> list[Tar]:
    """Copy the images of these tars into one new tar for each split."""
    with ExitStack() as stack:
        new = NewTars(stem, stack)
        for tar in group:
            with _opened(tar) as images:
                for row in np.flatnonzero(placement.splits[tar.positions] != LEFT_OUT).tolist():
                    _copy(tar, images, row, placement, new)
    return new.finished()


def _mixed(group: list[Tar], placement: Placement, stem: Path, most_images: int) -> list[Tar]:
    """Copy the images of these tars, in a random order, into new tars that hold one split each."""
    places = np.array([(number, row) for number, tar in enumerate(group) for row in range(len(tar.index))])
    splits = np.concatenate([placement.splits[tar.positions] for tar in group])
    order, written = np.random.RandomState(0).permutation(len(places)), []
    with ExitStack() as sources:
        images = [sources.enter_context(_opened(tar)) for tar in group]
        for split in sorted(set(splits) - {LEFT_OUT}):
            own = places[order[splits[order] == split]]
            for piece, chosen in enumerate(np.array_split(own, math.ceil(len(own) / most_images))):
                with ExitStack() as stack:
                    new = NewTars(stem.with_name(f"{stem.name}-{piece:03d}"), stack)
                    for number, row in chosen.tolist():
                        _copy(group[number], images[number], row, placement, new)
                written += new.finished()
    return written


@contextmanager
def _opened(tar: Tar) -> Iterator[ImageStore]:
    with on_disk(tar.path) as path:
        if tar.path.parent.name == WORK_FOLDER:
            check_work_file(tar.path, file_sha256(path), tar.file)
        yield ImageStore([path], tar.index)


def _copy(tar: Tar, images: ImageStore, row: int, placement: Placement, new: NewTars) -> None:
    """Add one image of `tar` to the new tars, with its final split, label and name."""
    position = int(tar.positions[row])
    content, height, width, encoding = tar.index[_IMAGE_FIELDS][row].item()
    image = RegularImage(images.read(row), encoding, height, width, content)
    label, name = int(placement.labels[position]), placement.names[position]
    new.add(placement.splits[position], position, image, label, name, tar.facts[row])
