"""Writing the index files of finished splits, and naming their tars."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from longtail.common.files import file_sha256
from longtail.data_prep.dataset.manifest import WORK_FOLDER, Manifest, SplitRecord, StoredFile
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.data_prep.sharding.chunks import Tar
from longtail.data_prep.sharding.commit import check_replaceable
from longtail.data_prep.sharding.ffcv_writer import write_beton
from longtail.data_prep.sharding.placement import Placement
from longtail.data_prep.storage.buckets import saving


def stored_file(path: Path) -> StoredFile:
    return StoredFile(name=path.name, bytes=path.stat().st_size, sha256=file_sha256(path))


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
    """Write one split's index files.

    Returns the fields of its `SplitRecord`, and a map from each tar's final name to its current name in `work`.
    """
    positions = np.concatenate([tar.positions for tar in tars])
    index = np.concatenate([tar.index for tar in tars])
    index["shard"] = np.repeat(np.arange(len(tars)), [len(tar.index) for tar in tars])
    # Sort the index in catalog order. Training batches and the fingerprint then do not depend on which tar an image is
    # in.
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
