"""Turning the chunks' tars into the files of finished splits."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from longtail.common.files import file_sha256
from longtail.common.terminal import progress
from longtail.data_prep.dataset.manifest import WORK_FOLDER, Manifest, SplitRecord, StoredFile
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.data_prep.images.decode import RegularImage
from longtail.data_prep.sharding.chunks import NewTars, Tar
from longtail.data_prep.sharding.commit import check_replaceable, check_work_file
from longtail.data_prep.sharding.ffcv_writer import write_beton
from longtail.data_prep.sharding.placement import Placement
from longtail.data_prep.sharding.reused_tars import take_over
from longtail.data_prep.splits.image_table import LEFT_OUT
from longtail.data_prep.storage.buckets import map_over, on_disk, saving

_IMAGE_FIELDS = ["content", "height", "width", "encoding"]


def stored_file(path: Path) -> StoredFile:
    return StoredFile(name=path.name, bytes=path.stat().st_size, sha256=file_sha256(path))


def tars_by_split(tars: list[Tar], placement: Placement, work: Path, threads: int) -> list[Tar]:
    """Return tars in `work` that hold one split each. Only a tar that is divided or changed is rewritten."""
    splits = placement.splits

    def divided(numbered: tuple[int, list[Tar]]) -> list[Tar]:
        number, group = numbered
        first, own = group[0], set(splits[group[0].positions])
        if not _stays_whole(first, placement):
            pieces = _rewritten(group, placement, work / f"group-{number:06d}")
        elif str(first.path.parent) == str(work):
            pieces = [replace(first, split=own.pop())]
        else:
            take_over(first, path := work / f"old-{number:06d}.tar")
            pieces = [replace(first, split=own.pop(), path=path)]
        advance(sum(len(piece.index) for piece in pieces))
        return pieces

    with progress("Putting the splits together", int((splits != LEFT_OUT).sum())) as advance:
        return list(chain.from_iterable(map_over(work, divided, enumerate(_groups(tars, placement)), threads)))


def _stays_whole(tar: Tar, placement: Placement) -> bool:
    return len(set(placement.splits[tar.positions])) == 1 and not placement.is_changed[tar.positions].any()


def _groups(tars: list[Tar], placement: Placement) -> list[list[Tar]]:
    """Group the tars that are rewritten together, so that those which lose most of their images leave no tiny tars."""
    enough = max(len(tar.index) for tar in tars) / 2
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


def _rewritten(group: list[Tar], placement: Placement, stem: Path) -> list[Tar]:
    """Copy the images of these tars into one new tar for each split, with their final labels and names."""
    with ExitStack() as stack:
        new = NewTars(stem, stack)
        for tar in group:
            with on_disk(tar.path) as path:
                if tar.path.parent.name == WORK_FOLDER:
                    check_work_file(tar.path, file_sha256(path), tar.file)
                images = ImageStore([path], tar.index)
                for row, position in enumerate(tar.positions.tolist()):
                    if (split := placement.splits[position]) != LEFT_OUT:
                        content, height, width, encoding = tar.index[_IMAGE_FIELDS][row].item()
                        image = RegularImage(images.read(row), encoding, height, width, content)
                        label, name = int(placement.labels[position]), placement.names[position]
                        new.add(split, position, image, label, name, tar.facts[row])
    return new.finished()


def finish_splits(
    tars: list[Tar],
    placement: Placement,
    manifest: Manifest,
    out: Path,
    short_side: int,
    job: str,
) -> dict[str, str]:
    """Write each split's index files and add the split to the manifest.

    Returns a map from each file's final name to its name in the work folder.
    """
    moves: dict[str, str] = {}
    for split in manifest.splits.values():
        split.counts += [0] * (len(manifest.classes) - len(split.counts))
    for name in sorted({tar.split for tar in tars}, key=lambda name: (name != "train", name != "val", name)):
        own, is_new = [tar for tar in tars if tar.split == name], name not in manifest.splits
        fields, work_names = _write_split(name, own, placement, manifest, out / WORK_FOLDER)
        manifest.splits[name] = SplitRecord(**fields, short_side=short_side, job=job)
        if is_new:
            check_replaceable(out, manifest, name)
        moves |= {file.name: work_names.get(file.name, file.name) for file in manifest.splits[name].files}
    return moves


def _write_split(
    name: str,
    tars: list[Tar],
    placement: Placement,
    manifest: Manifest,
    work: Path,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Write one split's index files. Return the fields of its record, and its tars' names in `work` by their final
    names.
    """
    positions = np.concatenate([tar.positions for tar in tars])
    index = np.concatenate([tar.index for tar in tars])
    index["shard"] = np.repeat(np.arange(len(tars)), [len(tar.index) for tar in tars])
    # The index follows the entries' order, so neither training batches nor the fingerprint depend on the tars' layout.
    order = np.argsort(positions)
    index, facts = index[order], np.concatenate([tar.facts for tar in tars])[order]
    if manifest.storage == "ffcv":
        beton = work / f"{name}.beton"
        index = write_beton(ImageStore([tar.path for tar in tars], index), beton)
        shards, work_names = [stored_file(beton)], {}
    else:
        shards = [tar.file.model_copy(update={"name": f"{name}-{i:06d}.tar"}) for i, tar in enumerate(tars)]
        work_names = {shard.name: tar.path.name for shard, tar in zip(shards, tars, strict=True)}

    sources = map(json.dumps, placement.names[positions[order]])
    groups = {kind: own for kind, column in placement.groups.items() if (own := column[positions[order]]).any()}
    counts = np.bincount(index["label"], minlength=len(manifest.classes))
    names = json.dumps([manifest.classes[label] for label in np.flatnonzero(counts)]).encode()
    fields = {
        "images": len(index),
        "counts": counts.tolist(),
        "fingerprint": hashlib.sha256(names + index["label"].tobytes() + index["content"].tobytes()).hexdigest()[:16],
        "longest_side": int(max(index["height"].max(), index["width"].max())),
        "index": _saved(index, work / f"{name}.index.npy"),
        "sources": _saved(sources, work / f"{name}.sources.jsonl"),
        "shards": shards,
        "signatures": _saved(facts["signature"], work / f"{name}.signatures.npy"),
        "ids": _saved(placement.ids[positions[order]], work / f"{name}.ids.npy"),
        "groups": _saved(np.column_stack(list(groups.values())), work / f"{name}.groups.npy") if groups else None,
        "group_kinds": list(groups),
    }
    return fields, work_names


def _saved(content: np.ndarray | Iterable[str], path: Path) -> StoredFile:
    """Save an array, or lines of text, and return the file's record."""
    with saving(path) as temporary:
        with temporary.open("wb") as file:
            if isinstance(content, np.ndarray):
                np.save(file, np.ascontiguousarray(content))
            else:
                file.writelines(f"{line}\n".encode() for line in content)
        size, checksum = temporary.stat().st_size, file_sha256(temporary)
    return StoredFile(name=path.name, bytes=size, sha256=checksum)
