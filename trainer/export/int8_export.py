"""`export --int8`: calibrating on a set, and measuring the result beside the float model."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from longtail.common.errors import UserError, require_extra
from longtail.common.files import write_new
from longtail.common.terminal import say, show_table
from longtail.data_prep.sources.catalog import ReadOptions
from longtail.data_prep.storage.staging import DataSource
from longtail.trainer.checkpoint.stored_holdout import split_as_in
from longtail.trainer.evaluation.selection import TrainedImages
from longtail.trainer.export.onnx_file import fits_one_file
from longtail.trainer.inference.eval_data import EvalData
from longtail.trainer.inference.evaluate import evaluate_run
from longtail.trainer.inference.exported_network import inference_session
from longtail.trainer.inference.loading import sampled_centres
from longtail.trainer.model.network import Network
from longtail.trainer.report.formatting import interval_text, percent

if TYPE_CHECKING:
    from onnxscript import ir

CALIBRATION_IMAGES = 96
TIMED_SECONDS = 0.5
HEADER = ("model", "MB", "ms an image", "top-1", "balanced", "95% interval")


class CalibrationSample(NamedTuple):
    """The images used to calibrate the int8 ranges. They influence the model, so they must not be scored."""

    source: DataSource
    batches: list[np.ndarray]
    images: TrainedImages


def calibration_sample(network: Network, data: str, run: Path, trained: TrainedImages) -> CalibrationSample:
    """Sample normalised images evenly from all classes of the train split, using the train/val division of `run`."""
    source = DataSource(data)
    shard_set = source.open(splits=())
    if "train" not in shard_set:
        raise UserError(f"--int8 calibrates on a set's train split, and {data} has none.")
    train = split_as_in(run, shard_set, trained).split("train")
    rows, centres = sampled_centres(network, train, CALIBRATION_IMAGES)
    batches = [network.normalised(pixels).contiguous().numpy() for pixels in centres]
    return CalibrationSample(source, batches, TrainedImages.of_rows(train, rows))


def write_int8(out: Path, model: "ir.Model", sample: CalibrationSample, run: Path) -> None:
    """Write the quantised model, and print its size, speed and accuracy beside those of the float32 model."""
    require_extra("onnxruntime", "onnx")
    from onnxscript import ir

    from longtail.trainer.export.int8 import quantised

    if not fits_one_file(model):
        raise UserError("--int8 takes models of up to 2 GiB, and this one is larger. Train a student of it first.")
    with tempfile.TemporaryDirectory(prefix="longtail-int8-") as name:
        files = {kind: Path(name) / f"{kind}.onnx" for kind in ("float32", "int8")}
        proto = ir.to_proto(model)
        files["float32"].write_bytes(proto.SerializeToString())
        files["int8"].write_bytes(content := quantised(proto, sample.batches, Path(name)).SerializeToString())
        data = EvalData(sample.source, ReadOptions(keep_case=True))
        scores = {
            kind: evaluate_run(run, data, onnx_file=file, also_trained=sample.images) for kind, file in files.items()
        }
        rows = [
            (
                kind,
                f"{file.stat().st_size / 1e6:.1f}",
                f"{1e3 * seconds_an_image(file, sample.batches[0][:1]):.2f}",
                percent(scores[kind]["top1"]),
                percent(scores[kind]["balanced_top1"]),
                interval_text(scores[kind]["intervals"].get("balanced_top1")),
            )
            for kind, file in files.items()
        ]
    write_new(out, content)
    show_table(HEADER, rows)
    say(f"Scored on {scores['int8']['images']:,} {scores['int8']['split']} images. Timed one at a time, on one thread.")
    say("The file is for ONNX Runtime on a CPU. For a GPU or TensorRT, export without --int8.")


def seconds_an_image(file: Path, image: np.ndarray) -> float:
    session, times = inference_session(file, threads=1), list[float]()
    while len(times) < 3 or sum(times) < TIMED_SECONDS:
        started = time.perf_counter()
        session.run(None, {"images": image})
        times.append(time.perf_counter() - started)
    return statistics.median(times)
