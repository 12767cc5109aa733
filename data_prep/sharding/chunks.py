"""The long part of sharding: every image made regular and written to a tar, in chunks that outlast a kill."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from longtail.common.files import digest, read_json, write_json
from longtail.common.terminal import progress
from longtail.data_prep.images import BadImage, regularise
from longtail.data_prep.manifest import INDEX_ROW, StoredFile
from longtail.data_prep.sharding.tar_writer import TarWriter, tar_writer
from longtail.data_prep.sharding.workers import Workers
from longtail.data_prep.sources.catalog import Entry, Item, Origin

# A worker writes a chunk by itself. Their size follows the source alone, so any number of workers writes the same.
CHUNKS_WANTED = 64
FEWEST_IMAGES, MOST_IMAGES = 16, 1000
MOST_BYTES_HELD = 100 << 20


@dataclass
class Part:
    """A tar of one split. `positions` are the places of its images among the entries."""

    split: str
    file: StoredFile
    positions: np.ndarray
    index: np.ndarray


class Sample(NamedTuple):
    position: int
    source: str
    label: int
    split: str
    load: Callable[[], bytes]


def write_chunks(
    entries: Sequence[Entry], stamps: Sequence[str], short_side: int, work: Path, worker_count: int
) -> tuple[list[Part], dict[int, str]]:
    """The tars, and the reason for each position that could not be read."""
    journals = []
    with Workers(worker_count) as workers, progress("Sharding", len(entries)) as advance:
        for number, items in enumerate(_chunks(entries)):
            samples = [_sample(item, entries[item.position]) for item in items]
            signature = digest([short_side, [(*sample[:-1], stamps[sample.position]) for sample in samples]])
            journals.append(journal := work / f"chunk-{number:06d}.json")
            if journal.exists() and read_json(journal)["signature"] == signature:
                advance(len(samples))
                continue
            journal.unlink(missing_ok=True)
            task = partial(_write_chunk, samples, short_side, journal, signature)
            workers.start(task, sum(item.bytes_held for item in items), advance)
        workers.finish(advance)

    parts = []
    bad: dict[int, str] = {}
    for record in map(read_json, journals):
        bad |= dict(record["bad"])
        for tar in record["tars"]:
            index = np.array([tuple(row) for row in tar["index"]], INDEX_ROW)
            parts.append(Part(tar["split"], StoredFile(**tar["file"]), np.array(tar["positions"]), index))
    return parts, bad


def _sample(item: Item, entry: Entry) -> Sample:
    return Sample(item.position, entry.source, int(entry.label), entry.split or "train", item.load)


def _chunks(entries: Sequence[Entry]) -> Iterator[list[Item]]:
    size = min(MOST_IMAGES, max(FEWEST_IMAGES, len(entries) // CHUNKS_WANTED))
    # Shuffled within a split where the origin allows, so that streaming the tars gives mixed classes.
    order = np.random.RandomState(0).permutation(len(entries)).tolist()
    order.sort(key=lambda position: entries[position].split or "train")
    by_origin: dict[Origin, dict[int, str]] = defaultdict(dict)
    for position in order:
        by_origin[entries[position].origin][position] = entries[position].source
    chunk: list[Item] = []
    held = 0
    for origin, sources in by_origin.items():
        for item in origin.items(sources):
            chunk.append(item)
            held += item.bytes_held
            if len(chunk) == size or held >= MOST_BYTES_HELD:
                yield chunk
                chunk, held = [], 0
    if chunk:
        yield chunk


def _write_chunk(samples: list[Sample], short_side: int, journal: Path, signature: str) -> int:
    """A tar for each split in the chunk, and then the journal that vouches for them."""
    writers: dict[str, TarWriter] = {}
    positions, bad = defaultdict(list), []
    with ExitStack() as stack:
        for position, source, label, split, load in samples:
            try:
                image = regularise(load(), short_side)
            except BadImage as reason:
                bad.append((position, str(reason)))
                continue
            if split not in writers:
                writers[split] = stack.enter_context(tar_writer(journal.with_name(f"{journal.stem}-{split}.tar")))
            writers[split].add(position, image, label, source)
            positions[split].append(position)
    tars = [
        {
            "split": split,
            "file": writer.stored_file.model_dump(),
            "positions": positions[split],
            "index": writer.index.tolist(),
        }
        for split, writer in writers.items()
    ]
    write_json(journal, {"signature": signature, "tars": tars, "bad": bad})
    return len(samples)
