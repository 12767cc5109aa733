"""The slow step of sharding: worker processes convert the images and write them to tars.

The images are divided into *chunks*. When a worker has finished a chunk's tars, it writes a small *journal* file. A
restarted job, or the job that joins the `--part` jobs, skips every chunk that has a journal.
"""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from longtail.common.files import digest, read_json
from longtail.common.prefetch import prefetch_map
from longtail.common.terminal import progress
from longtail.common.work_shard import WorkShard
from longtail.data_prep.dataset.manifest import INDEX_ROW, JPEG, PNG, Decoding, StoredFile
from longtail.data_prep.dataset.migrations import VERSION
from longtail.data_prep.images.bit_depth import white_level_for
from longtail.data_prep.images.boxes import Box
from longtail.data_prep.images.decode import BadImage, PassingFailure, RegularImage, reads_heic, regularise
from longtail.data_prep.images.identity import image_id
from longtail.data_prep.images.metadata import JPEG_START
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES
from longtail.data_prep.sharding.bucket_commit import another_writer
from longtail.data_prep.sharding.tar_writer import TarWriter, tar_writer
from longtail.data_prep.sharding.workers import Workers
from longtail.data_prep.sources.catalog import CatalogEntry, Item, Origin, Stored
from longtail.data_prep.splits.image_table import UNDECIDED
from longtail.data_prep.storage.buckets import REQUESTS_AT_ONCE, file_sizes, map_over, save

# The chunk size depends only on the source, so the output is identical for any number of workers or `--part` jobs.
CHUNKS_WANTED = 64
FEWEST_IMAGES, MOST_IMAGES = 16, 1000
MOST_BYTES_HELD = 100 << 20
_JOURNAL = re.compile(r"chunk-(\d+)\.json")

# Extra data about each image that is needed while sharding. Only `id` and `signature` are stored in the finished set.
FACTS = np.dtype(
    [
        ("id", "<u8"),
        ("signature", "u1", SIGNATURE_BYTES),
        ("camera", "<u8"),  # A hash of the camera's model and serial number, or 0 if EXIF gives no time.
        ("second", "<i8"),
        ("peak", "<i8"),  # The brightest value, for an image of more than 8 bits. Otherwise -1.
        ("has_more", "?"),  # True if the file has further pages or frames.
    ]
)


@dataclass
class Tar:
    """A tar whose images belong to one split. `positions` are their indices among the job's entries."""

    split: str
    path: Path
    file: StoredFile
    positions: np.ndarray
    index: np.ndarray
    facts: np.ndarray


class NewTars:
    """Writes one tar for each split that receives an image. The tars are complete once `stack` has closed."""

    def __init__(self, stem: Path, stack: ExitStack) -> None:
        self._stem, self._stack = stem, stack
        self._writers: dict[str, TarWriter] = {}
        self._positions: dict[str, list[int]] = defaultdict(list)
        self._facts: dict[str, list[Any]] = defaultdict(list)

    def add(self, split: str, position: int, image: RegularImage, label: int, source: str, facts: Any) -> None:
        if split not in self._writers:
            self._writers[split] = self._stack.enter_context(tar_writer(self._path(split)))
        self._writers[split].add(position, image, label, source)
        self._positions[split].append(position)
        self._facts[split].append(facts)

    def finished(self) -> list[Tar]:
        tars = []
        for split, writer in self._writers.items():
            positions, facts = np.array(self._positions[split]), np.array(self._facts[split], FACTS)
            tars.append(Tar(split, self._path(split), writer.stored_file, positions, writer.index, facts))
        return tars

    def _path(self, split: str) -> Path:
        return self._stem.with_name(f"{self._stem.name}-{split}.tar")


@dataclass
class Written:
    """The tars that were written for one or more chunks, and the images that failed."""

    tars: list[Tar]
    bad: dict[int, str]  # Why each unusable image was rejected, keyed by its index among the job's entries.
    not_read: dict[int, str]  # Like `bad`, but for transient failures such as I/O errors.
    white_level: int | None
    inputs: str = ""  # For a single chunk, a hash of its images and settings.

    @property
    def peak(self) -> int:
        return max((int(tar.facts["peak"].max()) for tar in self.tars), default=-1)


class Conversion(NamedTuple):
    """The image conversion settings, which are the same for every image of a job. `regularise` describes them."""

    short_side: int
    white_level: int | None
    decoding: Decoding


class Sample(NamedTuple):
    """One image of a chunk, with what its worker needs to know about it."""

    item: Item
    source: str
    label: int
    split: str
    stamp: str
    box: Box | None


@dataclass
class Chunks:
    """Converts the `entries` at the indices `positions` in resumable chunks, and writes tars to the folder `work`."""

    entries: Sequence[CatalogEntry]
    positions: np.ndarray
    stamp_at: Callable[[int], str]
    conversion: Conversion
    work: Path
    worker_count: int

    def write_all(self) -> Written:
        """Write every chunk.

        Chunks with images of more than 8 bits are written twice. The first pass finds the brightest value in the whole
        set, and the second scales those images accordingly.
        """
        written = self.write(WorkShard(0, 1))
        if self.conversion.white_level is None and written.peak >= 0 and not written.not_read:
            return self.write(WorkShard(0, 1), white_level_for(written.peak))
        return written

    def write(self, share: WorkShard, white_level: int | None = None) -> Written:
        """Write the chunks that belong to `share`, one `--part` of the job. Skip chunks that are already finished."""
        settings = [VERSION, repr(self.conversion), reads_heic()]
        conversion = self.conversion._replace(white_level=white_level) if white_level else self.conversion
        title = "Scaling to 8 bits" if white_level else "Sharding"
        sizes = file_sizes(self.work)
        begun = [int(match[1]) for match in map(_JOURNAL.fullmatch, sizes) if match]
        earlier = self._read_journals(list(filter(share.takes, begun)))
        chunks: dict[int, Written | None] = {}
        started: dict[int, str] = {}  # The input hash of each chunk that this call writes, by chunk number.
        may_shrink = conversion.short_side > 0 and len(self.positions) > 0
        workers = Workers(self.worker_count, needs_torch=may_shrink and conversion.decoding.resizer == "torch")
        with workers, progress(title, len(self.positions) // share.count) as advance:
            for number, items in enumerate(self._items()):
                if not share.takes(number):
                    continue
                samples = list(map(self._sample, items))
                inputs = digest([settings, [(sample.item.position, *sample[1:]) for sample in samples]])
                chunks[number] = chunk = earlier.pop(number, None)
                if chunk and chunk.inputs == inputs and _still_holds(chunk, samples, conversion, sizes):
                    advance(len(samples))
                    continue
                if chunk:
                    self._journal(number).unlink(missing_ok=True)
                chunks[number], started[number] = None, inputs
                task = partial(_write_chunk, samples, conversion, self._journal(number), inputs)
                workers.start(task, sum(item.bytes_held for item in items), advance)
            workers.finish(advance)
        new = self._read_journals(list(started))
        if any(new[number].inputs != inputs for number, inputs in started.items()):
            raise another_writer(self.work.parent)
        written = Written([], {}, {}, conversion.white_level)
        for chunk in (chunk or new[number] for number, chunk in chunks.items()):
            written.tars += chunk.tars
            written.bad |= chunk.bad
            written.not_read |= chunk.not_read
        return written

    def _journal(self, number: int) -> Path:
        return self.work / f"chunk-{number:06d}.json"

    def _read_journals(self, numbers: list[int]) -> dict[int, Written]:
        return dict(zip(numbers, map_over(self.work, _read_journal, map(self._journal, numbers)), strict=True))

    def _sample(self, item: Item) -> Sample:
        entry = self.entries[item.position]
        return Sample(
            item, entry.source, int(entry.label), entry.split or UNDECIDED, self.stamp_at(item.position), entry.box
        )

    def _items(self) -> Iterator[list[Item]]:
        """Yield the items of each chunk."""
        entries = self.entries
        size = min(MOST_IMAGES, max(FEWEST_IMAGES, len(entries) // CHUNKS_WANTED))
        # Images are shuffled within a split, if their origin allows it, so that each tar has a mix of classes.
        order = np.random.RandomState(0).permutation(self.positions).tolist()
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


def _still_holds(chunk: Written, samples: list[Sample], conversion: Conversion, sizes: dict[str, int]) -> bool:
    """Return whether a chunk that an earlier run wrote is still valid and can be reused.

    `sizes` maps the name of each file in the work folder to its size.
    """
    if chunk.not_read or any(sizes.get(tar.file.name) != tar.file.bytes for tar in chunk.tars):
        return False
    if chunk.peak >= 0 and conversion.white_level not in (None, chunk.white_level):
        return False
    # If a rejected image has no stamp (size and modification time), only reading it again shows whether the user has
    # repaired it.
    for item, *_, box in (sample for sample in samples if sample.item.position in chunk.bad and not sample.stamp):
        with suppress(BadImage):
            _regular(item.load(), item.stored, conversion, box)
            return False
    return True


def _read_journal(journal: Path) -> Written:
    record = read_json(journal)
    chunk = Written([], dict(record["bad"]), dict(record["not_read"]), record["white_level"], record["inputs"])
    for tar in record["tars"]:
        file = StoredFile(**tar["file"])
        index = np.frombuffer(base64.b64decode(tar["index"]), INDEX_ROW)
        facts = np.frombuffer(base64.b64decode(tar["facts"]), FACTS)
        chunk.tars.append(Tar(tar["split"], journal.parent / file.name, file, np.array(tar["positions"]), index, facts))
    return chunk


def _write_chunk(samples: list[Sample], conversion: Conversion, journal: Path, inputs: str) -> int:
    """Write a tar for each split in the chunk, and then the journal that marks the chunk as finished."""
    record: dict[str, Any] = {"inputs": inputs, "white_level": conversion.white_level, "bad": [], "not_read": []}
    with ExitStack() as stack:
        new = NewTars(journal.with_suffix(""), stack)
        loads = stack.enter_context(closing(_loads([sample.item for sample in samples])))
        for (item, source, label, split, _, box), load in zip(samples, loads, strict=True):
            try:
                data = load()
                image = _regular(data, item.stored, conversion, box)
            except (BadImage, MemoryError) as error:
                may_pass = isinstance(error, PassingFailure | MemoryError)
                record["not_read" if may_pass else "bad"].append((item.position, str(error) or "out of memory"))
                continue
            number = item.stored.image_id if item.stored else image_id(data)
            new.add(split, item.position, image, label, source, _facts(image, box.toggle_id(number) if box else number))
    record["tars"] = [
        {
            "split": tar.split,
            "file": tar.file.model_dump(),
            "positions": tar.positions.tolist(),
            "index": base64.b64encode(tar.index.tobytes()).decode(),
            "facts": base64.b64encode(tar.facts.tobytes()).decode(),
        }
        for tar in new.finished()
    ]
    save(journal, json.dumps(record))
    return len(samples)


def _loads(items: list[Item]) -> Generator[Callable[[], bytes], None, None]:
    """Yield a function that returns each item's bytes. Remote items are prefetched while earlier ones are decoded."""
    # Load the first item before starting threads, so that they do not each create their own storage client.
    yield items[0].load
    if any(item.is_remote for item in items):
        yield from prefetch_map(_loaded, items[1:], REQUESTS_AT_ONCE)
    else:
        yield from (item.load for item in items[1:])


def _loaded(item: Item) -> Callable[[], bytes]:
    """Load `item` immediately, and return a function that returns its bytes or raises its loading error."""
    outcome: Future[bytes] = Future()
    try:
        outcome.set_result(item.load())
    except (BadImage, MemoryError) as error:
        outcome.set_exception(error)
    return outcome.result


def _regular(data: bytes, stored: Stored | None, conversion: Conversion, box: Box | None) -> RegularImage:
    # An image from an existing shard set is copied unchanged, unless it must be shrunk. An image without a signature
    # comes from a format 1 set and may still contain metadata, so it is converted again.
    if stored and stored.signature and not 0 < conversion.short_side < min(stored.height, stored.width):
        encoding = JPEG if data.startswith(JPEG_START) else PNG
        return RegularImage(data, encoding, stored.height, stored.width, stored.content, stored.signature)
    return regularise(data, *conversion, box)


def _facts(image: RegularImage, number: int) -> tuple:
    peak = -1 if image.peak is None else image.peak
    signature = np.frombuffer(image.signature, np.uint8)
    return number, signature, *(image.shot or (0, 0)), peak, image.has_more
