"""The long part of sharding: every image made regular and written to a tar, in chunks that outlast a kill."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from longtail.data_prep.files import digest, file_sha256, read_json, write_json
from longtail.data_prep.images import BadImage, RegularImage, regularise
from longtail.data_prep.manifest import INDEX_ROW, StoredFile
from longtail.data_prep.sharding.tar_writer import TarWriter, tar_writer
from longtail.data_prep.sources.catalog import Entry, Item, Origin
from longtail.data_prep.terminal import progress

CHUNK_IMAGES = 1000
CHUNK_BYTES_HELD = 200 << 20
IMAGES_PER_TASK = 8


@dataclass
class Part:
    """A tar of one split. `positions` are the places of its images among the entries."""

    split: str
    file: StoredFile
    positions: np.ndarray
    index: np.ndarray


def stored_file(path: Path) -> StoredFile:
    return StoredFile(name=path.name, bytes=path.stat().st_size, sha256=file_sha256(path))


class ChunkWriter:
    def __init__(
        self, entries: Sequence[Entry], stamps: Sequence[str], short_side: int, work: Path, workers: int
    ) -> None:
        self.entries, self.stamps, self.short_side, self.work, self.workers = entries, stamps, short_side, work, workers

    def write_all(self) -> tuple[list[Part], dict[int, str]]:
        """The tars, and the reason for each position that could not be read."""
        parts = []
        bad: dict[int, str] = {}
        # Threads are enough, since decoders release the interpreter, and a kill leaves none behind.
        with ThreadPoolExecutor(self.workers) as pool, progress("Sharding", len(self.entries)) as advance:
            for number, chunk in enumerate(self._chunks()):
                journal = self.work / f"chunk-{number:06d}.json"
                signature = digest([self.short_side, [self._identity(item.position) for item in chunk]])
                record = read_json(journal) if journal.exists() else None
                if record and record["signature"] == signature:
                    advance(len(chunk))
                else:
                    journal.unlink(missing_ok=True)
                    record = self._write(number, chunk, pool, advance) | {"signature": signature}
                    write_json(journal, record)
                bad |= dict(record["bad"])
                for tar in record["tars"]:
                    index = np.array([tuple(row) for row in tar["index"]], INDEX_ROW)
                    parts.append(Part(tar["split"], StoredFile(**tar["file"]), np.array(tar["positions"]), index))
        return parts, bad

    def _identity(self, position: int) -> tuple[object, ...]:
        entry = self.entries[position]
        return position, entry.source, entry.label, entry.split, self.stamps[position]

    def _chunks(self) -> Iterator[list[Item]]:
        # Shuffled within a split where the origin allows, so that streaming the tars gives mixed classes.
        order = np.random.RandomState(0).permutation(len(self.entries)).tolist()
        order.sort(key=lambda position: self.entries[position].split or "train")
        by_origin: dict[Origin, dict[int, str]] = defaultdict(dict)
        for position in order:
            by_origin[self.entries[position].origin][position] = self.entries[position].source
        chunk: list[Item] = []
        held = 0
        for origin, sources in by_origin.items():
            for item in origin.items(sources):
                chunk.append(item)
                held += item.bytes_held
                if len(chunk) == CHUNK_IMAGES or held >= CHUNK_BYTES_HELD:
                    yield chunk
                    chunk, held = [], 0
        if chunk:
            yield chunk

    def _write(self, number: int, chunk: list[Item], pool: ThreadPoolExecutor, advance: Callable[[int], None]) -> dict:
        writers: dict[str, TarWriter] = {}
        positions, bad = defaultdict(list), []
        with ExitStack() as stack:
            for item, image in zip(chunk, self._regular_images(chunk, pool), strict=True):
                advance(1)
                if isinstance(image, str):
                    bad.append((item.position, image))
                    continue
                entry = self.entries[item.position]
                split = entry.split or "train"
                if split not in writers:
                    writers[split] = stack.enter_context(tar_writer(self._tar(number, split)))
                writers[split].add(item.position, image, int(entry.label), entry.source)
                positions[split].append(item.position)
        tars = [
            {
                "split": split,
                "file": stored_file(self._tar(number, split)).model_dump(),
                "positions": positions[split],
                "index": writer.index.tolist(),
            }
            for split, writer in writers.items()
        ]
        return {"tars": tars, "bad": bad}

    def _tar(self, number: int, split: str) -> Path:
        return self.work / f"chunk-{number:06d}-{split}.tar"

    def _regular_images(self, chunk: list[Item], pool: ThreadPoolExecutor) -> Iterator[RegularImage | str]:
        convert = partial(_regular_or_reason, short_side=self.short_side)
        if self.workers == 1:
            yield from map(convert, chunk)
            return
        running: deque[Future[list[RegularImage | str]]] = deque()  # bounded, so that a slow disk fills no memory
        for start in range(0, len(chunk), IMAGES_PER_TASK):
            running.append(pool.submit(list, map(convert, chunk[start : start + IMAGES_PER_TASK])))
            if len(running) > 2 * self.workers:
                yield from running.popleft().result()
        for task in running:
            yield from task.result()


def _regular_or_reason(item: Item, short_side: int) -> RegularImage | str:
    try:
        return regularise(item.load(), short_side)
    except BadImage as reason:
        return str(reason)
