"""`longtail predict`: any number of images through a model, with each row written as soon as it is known."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from longtail.common.errors import UserError
from longtail.common.terminal import progress, say
from longtail.common.work_shard import WorkShard
from longtail.data_prep.dataset.manifest import Reject
from longtail.trainer.inference.bulk.image_queue import ImageQueue
from longtail.trainer.inference.bulk.predict_output import PredictionOutput
from longtail.trainer.inference.bulk.predict_sources import ImageRef, ImageSource
from longtail.trainer.inference.bulk.prediction_file import OF_A_SET, PredictionFile
from longtail.trainer.inference.bulk.printed_rows import printed_csv, printed_json, printed_table
from longtail.trainer.inference.predictor import Prediction, Predictor

NAMED_AT_THE_END = 100  # further bad images are named as they come
BULK_FROM = 1000  # images. Fewer are not worth half precision, or launching processes for what a join has left
Precision = Literal["auto", "fp32", "half"]


@dataclass
class Predicting:
    """One command's work. Images that get no row end it with a `UserError` that names them."""

    predictor: Predictor
    source: ImageSource
    top_k: int = 1
    precision: Precision = "auto"
    _failures: int = field(default=0, init=False)
    _last_words: list[str] = field(default_factory=list, init=False)

    def print_rows(self, style: Literal["table", "csv", "json"]) -> None:
        with closing(ImageQueue(self.source.entries(None), None)) as queue:
            printers = {
                "table": printed_table(queue.widest_name, self.predictor),
                "csv": printed_csv(self.predictor.columns),
                "json": printed_json(),
            }
            # Rows on a terminal show the progress themselves, and a bar would garble them.
            with (
                printers[style] as write,
                closing(self._answers(queue, len(queue), not sys.stdout.isatty())) as answers,
            ):
                for answer in filter(None, answers):
                    write(answer)
        self._raise_failures()

    def write_whole(self, path: Path, run_parts: Callable[[], None] | None = None) -> None:
        """Join any parts, and add the rows that are still lacking. `run_parts` has other processes do most of those."""
        out = self.output(path)
        with ExitStack() as stack:
            queue = stack.enter_context(closing(ImageQueue(self._entries(out, None), out.whole.cell_of)))
            total = len(queue)
            stack.enter_context(out.whole.continued(queue))
            out.join_parts(queue)
            if len(queue) < total:
                say(f"{path} has {total - len(queue):,} of the {total:,} images already.")
            if run_parts and len(queue) >= min(total, BULK_FROM):
                run_parts()
                out.join_parts(queue)
            self._write(out.whole, queue, total)
            out.finish()
        say(f"{path} has the rows of {total - self._failures:,} of the {total:,} images. Prior: {self.predictor.prior}")
        self._raise_failures()

    def write_part(self, path: Path, share: WorkShard) -> None:
        """A bad image is no failure here, so that a scheduler goes on to the join, which tries it again."""
        out = self.output(path)
        part = out.part(share)
        with closing(ImageQueue(self._entries(out, share), part.cell_of)) as queue:
            total = len(queue)
            with part.continued(queue):
                out.whole.tick_off(queue)
                self._write(part, queue, total, title=f"Part {share}")
        say(f"Part {share} of {path} has {total - self._failures:,} of its {total:,} images.")

    def output(self, path: Path) -> PredictionOutput:
        predictor = self.predictor
        settings = predictor.identity() | {"top_k": min(self.top_k, predictor.readout.possible_classes)}
        return PredictionOutput(path, predictor.columns, settings | ({OF_A_SET: "set"} if self.source.is_set else {}))

    def _entries(self, out: PredictionOutput, share: WorkShard | None) -> Iterator[ImageRef]:
        for entry in self.source.entries(share):
            yield entry._replace(name=out.name_of(entry.name)) if entry.version is None else entry

    def _write(self, file: PredictionFile, queue: ImageQueue, total: int, title: str = "Predicting") -> None:
        with closing(self._answers(queue, total, True, title)) as answers:
            for answer, record in zip(answers, queue.records(), strict=True):
                if answer:
                    file.write(answer, record)

    def _answers(
        self, queue: ImageQueue, total: int, shows_progress: bool, title: str = "Predicting"
    ) -> Generator[Sequence[Prediction]]:
        """The rows of each image in the queue. A bad one has none."""
        predictor, left = self.predictor, len(queue)
        if not left:
            return
        if not predictor.tells_unfamiliar:
            say("This model cannot tell which images are unfamiliar. One that is trained again can.")
        # By the images of all parts, so that they agree.
        is_bulk = self.precision == "auto" and self.source.total >= BULK_FROM
        predictor.set_precision("half" if is_bulk or self.precision == "half" else "fp32")
        if is_bulk and predictor.network.autocast:
            say("The backbone runs in half precision, for speed. --precision fp32 gives exactly what eval scores.")
        with (
            closing(self.source.inputs(queue)) as inputs,
            progress(title, total, total - left, shows_progress) as advance,
        ):
            for answer in predictor.answers(inputs, self.top_k, bulk=True):
                yield self._rejected(answer) if isinstance(answer, Reject) else answer
                advance(1)

    def _rejected(self, image: Reject) -> tuple[()]:
        self._failures += 1
        if self._failures <= NAMED_AT_THE_END:
            self._last_words.append(f"  {image.source}: {image.reason}")
        else:
            say(f"{image.source}: {image.reason}")
        return ()

    def _raise_failures(self) -> None:
        if failures := self._failures:
            others = [f"  and the {failures - NAMED_AT_THE_END:,} named above."] if failures > NAMED_AT_THE_END else []
            raise UserError("\n".join([f"{failures:,} of the images got no prediction:", *self._last_words, *others]))
