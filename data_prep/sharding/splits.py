"""From written chunks to the files of finished splits."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from longtail.common.files import atomic_writer, file_sha256, write_atomically
from longtail.data_prep.images import RegularImage
from longtail.data_prep.manifest import Manifest, SplitRecord, StoredFile
from longtail.data_prep.shard_set import ImageStore
from longtail.data_prep.sharding.beton import write_beton
from longtail.data_prep.sharding.chunks import Part
from longtail.data_prep.sharding.selection import choose_holdout
from longtail.data_prep.sharding.tar_writer import tar_writer
from longtail.data_prep.sources.catalog import Entry


def stored_file(path: Path) -> StoredFile:
    return StoredFile(name=path.name, bytes=path.stat().st_size, sha256=file_sha256(path))


def hold_out(parts: list[Part], entries: Sequence[Entry], share: float, work: Path) -> list[Part]:
    """Copy the parts into train and val. Only now is it known which images are sound and which are identical."""
    index = np.concatenate([part.index for part in parts])
    positions = np.concatenate([part.positions for part in parts])
    groups = [entries[position].group for position in positions]
    is_held = np.zeros(len(entries), bool)
    is_held[positions] = choose_holdout(index["label"].tolist(), index["content"].tolist(), groups, share)

    divided = []
    for part in parts:
        images = ImageStore([work / part.file.name], part.index)
        for split, wanted in (("train", ~is_held[part.positions]), ("val", is_held[part.positions])):
            if not wanted.any():
                continue
            path = work / f"{split}-of-{part.file.name}"
            with tar_writer(path) as writer:
                for row in np.flatnonzero(wanted).tolist():
                    _, _, content, _, _, label, height, width, encoding = part.index[row].item()
                    image = RegularImage(images.read(row), encoding, height, width, content)
                    writer.add(part.positions[row], image, label, entries[part.positions[row]].source)
            divided.append(Part(split, writer.stored_file, part.positions[wanted], writer.index))
    return divided


def finish_split(
    name: str, parts: list[Part], entries: Sequence[Entry], manifest: Manifest, work: Path, short_side: int, job: str
) -> tuple[SplitRecord, dict[str, str]]:
    """The split's record, and for each of its files the name it has in `work`."""
    for number, part in enumerate(parts):
        part.index["shard"] = number
    positions = np.concatenate([part.positions for part in parts])
    # The index is in the entries' order, so neither the plan nor the fingerprint depends on how images are stored.
    index = np.concatenate([part.index for part in parts])[np.argsort(positions)]
    if manifest.storage == "ffcv":
        beton = work / f"{name}.beton"
        index = write_beton(ImageStore([work / part.file.name for part in parts], index), beton)
        shards, work_names = [stored_file(beton)], {}
    else:
        shards = [part.file.model_copy(update={"name": f"{name}-{i:06d}.tar"}) for i, part in enumerate(parts)]
        work_names = {shard.name: part.file.name for shard, part in zip(shards, parts, strict=True)}

    index_path, sources_path = work / f"{name}.index.npy", work / f"{name}.sources.jsonl"
    with atomic_writer(index_path) as file:
        np.save(file, index)
    write_atomically(sources_path, "".join(json.dumps(entries[at].source) + "\n" for at in np.sort(positions)))
    counts = np.bincount(index["label"], minlength=len(manifest.classes))
    names = json.dumps([manifest.classes[label] for label in np.flatnonzero(counts)]).encode()
    record = SplitRecord(
        images=len(index),
        counts=counts.tolist(),
        fingerprint=hashlib.sha256(names + index["label"].tobytes() + index["content"].tobytes()).hexdigest()[:16],
        longest_side=int(max(index["height"].max(), index["width"].max())),
        short_side=short_side,
        job=job,
        index=stored_file(index_path),
        sources=stored_file(sources_path),
        shards=shards,
    )
    return record, {file.name: work_names.get(file.name, file.name) for file in record.files}
