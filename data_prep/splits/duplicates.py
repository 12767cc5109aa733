"""Finding identical images that appear in two splits of a shard set, or with two different labels."""

import json
from pathlib import Path

import numpy as np

from longtail.data_prep.dataset.manifest import Duplicate, Manifest

SOURCES_SHOWN = 10


def find_duplicates(manifest: Manifest, folders: dict[str, Path]) -> list[Duplicate]:
    """Return the set's duplicates. `folders` gives the folder that holds each split's files."""
    names = list(manifest.splits)
    indices = [_loaded(folders[name] / split.index.name) for name, split in manifest.splits.items()]
    index = np.concatenate(indices)
    splits = np.repeat(np.arange(len(names)), [len(part) for part in indices])
    order = np.argsort(index["content"], kind="stable")
    _, starts, sizes = np.unique(index["content"][order], return_index=True, return_counts=True)
    lines: list[str] = []
    duplicates = []
    for start, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True):
        rows = order[start : start + size]
        faults = [("in different splits", splits[rows]), ("under different labels", index["label"][rows])]
        if reason := " and ".join(fault for fault, values in faults if values.min() != values.max()):
            lines = lines or [
                line
                for name, split in manifest.splits.items()
                for line in (folders[name] / split.sources.name).read_text().splitlines()
            ]
            sources = [
                f"{json.loads(lines[row])} ({names[splits[row]]}, {manifest.classes[index['label'][row]]})"
                for row in rows[:SOURCES_SHOWN]
            ]
            duplicates.append(Duplicate(reason=reason, copies=int(size), sources=sources))
    return duplicates


def _loaded(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return np.load(file)
