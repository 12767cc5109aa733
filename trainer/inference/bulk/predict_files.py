"""Runs any number of images through a model, and prints the predictions or writes them to a file."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import tee
from pathlib import Path
from typing import Any, ClassVar

from longtail.common.errors import UserError
from longtail.common.terminal import progress, say
from longtail.common.work_shard import WorkShard
from longtail.data_prep.dataset.manifest import Reject
from longtail.trainer.evaluation.readout import NO_ANSWER
from longtail.trainer.inference.bulk.chunks import StoredRows
from longtail.trainer.inference.bulk.predict_output import PredictionOutput
from longtail.trainer.inference.bulk.predict_sources import ImageList, ImageRef
from longtail.trainer.inference.bulk.printed_rows import NO_BOX, Row, Style, cells, row_printer
from longtail.trainer.inference.inputs import Input
from longtail.trainer.inference.predictor import Prediction, Predictor

FAILURES_IN_SUMMARY = 100  # The failures kept for the final summary. Any more are printed at once, to limit memory.
# When resuming a file, worker processes are started only if at least this many images remain.
FEWEST_FOR_WORKERS = 1000


@dataclass
class BulkPrediction:
    """One `predict` command. If any images cannot be predicted, it ends with a `UserError` that lists them."""

    activity: ClassVar[str] = "Predicting"
    predictor: Predictor
    images: ImageList
    top_k: int = 1
    _failure_count: int = field(default=0, init=False)
    _failure_lines: list[str] = field(default_factory=list, init=False)

    @property
    def columns(self) -> tuple[str, ...]:
        source = self.images.source
        return (
            "group" if source.pooled_by else "path",
            *self.predictor.columns[1:],
            *(["box"] if source.has_boxes else []),
        )

    @property
    def _unit(self) -> str:
        return "groups" if self.images.source.pooled_by else "images"

    @property
    def _remark(self) -> str:
        return f" Prior: {self.predictor.prior}"

    def print_rows(self, style: Style) -> None:
        total = len(self.images)
        # If the predictions are printed to a terminal, hide the progress bar, which would garble them.
        answers = self._answers(self.images, self.activity, total, total, shows_progress=not sys.stdout.isatty())
        with row_printer(style, self.columns, self.images, self.predictor) as write, closing(answers):
            for answer in filter(None, answers):
                write(answer)
        self._raise_failures()

    def write_whole(self, path: Path, run_workers: Callable[[], None] | None = None) -> None:
        """Predict the images whose predictions are missing or out of date, and merge all predictions into `path`.

        Args:
            run_workers: Runs the prediction in worker processes. This process then predicts any images they missed.
        """
        output = self.output(path)
        with output.opened() as (rows, total):
            with output.locked(shared=True):
                pending = rows.find_pending()
            if pending < total:
                say(f"{path} has {total - pending:,} of the {total:,} {self._unit} already.")
            if run_workers and pending >= min(total, FEWEST_FOR_WORKERS):
                run_workers()
            with output.locked(shared=False):
                if run_workers:
                    pending = rows.find_pending()
                self._write_chunks(output, rows, self.activity, total, pending)
                output.join(rows)
        done = total - self._failure_count
        say(f"{path} has the rows of {done:,} of the {total:,} {self._unit}.{self._remark}")
        self._raise_failures()

    def write_work_shard(self, path: Path, work_shard: WorkShard) -> None:
        """Predict one `--part I/N` of the images into chunk files.

        An unreadable image does not raise an error here, so that SLURM still starts the job that merges the parts.
        """
        output = self.output(path)
        with output.locked(shared=True), output.opened(work_shard) as (rows, total):
            self._write_chunks(output, rows, f"Part {work_shard}", total, rows.find_pending())
        say(f"Part {work_shard} of {path} has {total - self._failure_count:,} of its {total:,} {self._unit}.")

    def _model_settings(self) -> dict[str, Any]:
        return self.predictor.identity() | {"top_k": min(self.top_k, self.predictor.readout.possible_classes)}

    def _settings(self) -> dict[str, Any]:
        """Return everything that affects an image's rows. A file is continued only with the same settings."""
        settings = self._model_settings()
        if self.images.source.is_set:
            settings["kind_of_source"] = "set"
        if self.images.source.has_boxes:
            settings["choice_of_boxes"] = True
        if self.images.source.pooled_by:
            settings["pool"] = self.images.source.pooled_by
        return settings

    def output(self, path: Path) -> PredictionOutput:
        return PredictionOutput(path, self.columns, self._settings(), self.images)

    def _write_chunks(self, output: PredictionOutput, rows: StoredRows, title: str, total: int, pending: int) -> None:
        if not pending:
            return
        listed, ahead = tee(rows.pending())
        answers = self._answers((image.ref for image in ahead), title, total, pending)
        with output.chunk_writer() as write, closing(answers):
            for answer, image in zip(answers, listed, strict=True):
                write(image.position, image.key, image.stamp, list(map(cells, answer)))

    def _answers(
        self, images: Iterable[ImageRef], title: str, total: int, pending: int, shows_progress: bool = True
    ) -> Generator[Sequence[Row]]:
        """Yield the output rows of each image or group of images. The list is empty if the prediction failed."""
        if "unfamiliar" in self.columns and not self.predictor.tells_unfamiliar:
            say("This model cannot tell which images are unfamiliar. One that is trained again can.")
        source, (images, ahead) = self.images.source, tee(images)
        sizes = None
        if source.pooled_by:
            images, groups = tee(images)
            sizes = filter(None, (len(source.box_cells(group)) for group in groups))
        with (
            closing(source.inputs(ahead)) as inputs,
            progress(title, total, total - pending, shows_progress) as advance,
        ):
            answers = self._answer_all(inputs, sizes)
            for image in images:
                boxes = source.box_cells(image)
                boxes = [f"{len(boxes)} pooled"] if source.pooled_by and boxes else boxes
                yield self._rows(image.name, dict(zip(boxes, answers, strict=False)))
                advance(1)
            next(answers, None)  # Exhaust the generator, so that the predictor closes the feature cache.
        if self.predictor.context:
            say(self.predictor.context.describe_use())

    def _answer_all(self, inputs: Iterable[Input], group_sizes: Iterable[int] | None) -> Iterator[Any]:
        return self.predictor.answers(inputs, self.top_k, bulk=True, group_sizes=group_sizes)

    def _rows(self, name: str, by_box: dict[str, list[Prediction] | Reject]) -> list[Row]:
        """Return the output rows of an image or a group. If it has no bounding box, one row says so."""
        rows = []
        for box, answer in by_box.items():
            if isinstance(answer, Reject):
                self._record_failure(answer)
                return []
            rows += [prediction._asdict() | {"box": box} for prediction in answer]
        empty = {"label": "", "prior": self.predictor.prior, "rank": NO_ANSWER.rank, "box": NO_BOX}
        return [{self.columns[0]: name} | {key: row.get(key) for key in self.columns[1:]} for row in rows or [empty]]

    def _record_failure(self, image: Reject) -> None:
        self._failure_count += 1
        if self._failure_count <= FAILURES_IN_SUMMARY:
            self._failure_lines.append(f"  {image.source}: {image.reason}")
        else:
            say(f"{image.source}: {image.reason}")

    def _raise_failures(self) -> None:
        if not self._failure_count:
            return
        lines = [f"{self._failure_count:,} of the {self._unit} got no prediction:", *self._failure_lines]
        if self._failure_count > FAILURES_IN_SUMMARY:
            lines.append(f"  and the {self._failure_count - FAILURES_IN_SUMMARY:,} named above.")
        raise UserError("\n".join(lines))
