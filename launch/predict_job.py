"""A `predict` command: checking its options, and doing it in this process or in one for each device."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path, read_json
from longtail.common.work_shard import WorkShard, parse_work_shard
from longtail.launch.app import new_app, run_app
from longtail.trainer.config.settings.user_code import Code
from longtail.trainer.distributed.devices import use_cuda
from longtail.trainer.evaluation.priors import PriorChoice
from longtail.trainer.inference.bulk.predict_files import Precision, Predicting
from longtail.trainer.inference.bulk.predict_output import check_out
from longtail.trainer.inference.bulk.predict_sources import SetImages, open_source
from longtail.trainer.inference.inputs import check_count
from longtail.trainer.inference.predictor import Predictor


@dataclass(frozen=True)
class PredictJob:
    """See `longtail.predict`."""

    run: AnyPath
    paths: Sequence[str]
    listing: AnyPath | None
    split: str | None
    top_k: int
    prior: PriorChoice
    taxonomy: AnyPath | None
    confidence: float | None
    precision: Precision
    code: Sequence[Code]
    out: AnyPath | None = None
    part: str | None = None

    def print_rows(self, style: Literal["table", "csv", "json"]) -> None:
        self._predicting().print_rows(style)

    def write(self, processes: int | str | None, device: str | None = None) -> None:
        from longtail.launch.local import process_count

        out, share = local_path(self.out), parse_work_shard(self.part)
        check_out(out)
        count = 1 if device else process_count(processes)
        argument = self._as_argument() if count > 1 else ""
        predicting = self._predicting(device)
        if share and count > 1:
            predicting.output(out)  # a mistake is told once, not by each process
            _launch(argument, count)
        elif share:
            predicting.write_part(out, share)
        else:
            predicting.write_whole(out, (lambda: _launch(argument, count)) if count > 1 else None)

    def _predicting(self, device: str | None = None) -> Predicting:
        check_count(self.top_k, "top_k")
        if self.precision not in get_args(Precision):
            raise UserError(f"precision must be 'auto', 'fp32' or 'half', not {self.precision!r}.")
        if not self.paths and not self.listing:
            raise UserError("Give images, folders of them or a shard set, or --list FILE.")
        predictor = Predictor(self.run, self.prior, device, self.code, "fp32", self.taxonomy, self.confidence)
        predictor.check_top_k(self.top_k)
        source = open_source(self.paths, local_path(self.listing, "--list") if self.listing else None, self.split)
        if isinstance(source, SetImages):
            predictor.metadata.check_white_level(source.shard_set.manifest.white_level, Path(self.run))
        return Predicting(predictor, source, self.top_k, self.precision)

    def _as_argument(self) -> str:
        if self.listing and not Path(self.listing).is_file():
            raise UserError(f"Each of several processes reads --list, and {self.listing} is no file. Save it as one.")
        try:
            return json.dumps(vars(self), default=os.fspath)
        except TypeError:
            raise UserError("Other processes cannot see objects from Python. Give code and prior as files.") from None


def _launch(argument: str, count: int) -> None:
    from longtail.launch.local import launch

    # In a file, since a shell's pattern may have given more paths than one argument holds.
    with tempfile.NamedTemporaryFile("w", prefix="longtail-", suffix=".json") as file:
        file.write(argument)
        file.flush()
        if launch(__name__, [file.name], count):
            raise UserError("Not every process finished. The same command continues.")


def _work(file: Path) -> None:
    """What each launched process runs: its share of the command's own."""
    job, rank, size = PredictJob(**read_json(file)), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    outer = parse_work_shard(job.part) or WorkShard(0, 1)
    own = WorkShard(outer.number * size + rank, outer.count * size)
    replace(job, part=str(own)).write(None, f"cuda:{rank}" if use_cuda() else "cpu")


if __name__ == "__main__":
    app = new_app()
    app.command("predict")(_work)
    run_app(app)
