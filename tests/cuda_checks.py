"""Checks of the device path, as plain functions, since `make gpu-check` runs without pytest.

Without a GPU the same checks run on the CPU, less the options that need CUDA.
"""

import sys
import tempfile
import traceback
from pathlib import Path

import torch
from safetensors.torch import load_file

from longtail.data_prep.sharding.job import ShardOptions, build_set
from longtail.data_prep.sources.detect import read_source
from longtail.trainer.engine import job as jobs
from longtail.trainer.result.predictor import Predictor
from longtail.trainer.run.results import read_results
from tests.samples import class_folders, photo_size

ON_GPU = torch.cuda.is_available()
BASE = ("model=cifar_resnet8", "image_size=32", "batch_size=8", "lr=0.002", "epochs=2")


class Checks:
    def __init__(self, folder):
        self.folder, self.data = folder, folder / "set"
        source = class_folders(folder / "source", suffix="jpg", size=photo_size)
        build_set(read_source(str(source), None, self.data), self.data, ShardOptions())

    def train(self, recipe, *overrides):
        out = self.folder / "-".join((recipe, *overrides))
        jobs.train(jobs.Job(recipe, str(self.data), overrides=(*BASE, *overrides)), out)
        return out

    def agree(self, recipe, *options, tolerance=2e-3):
        plain, changed = (
            load_file(self.train(recipe, "precision=fp32", *more) / "model.safetensors") for more in ((), options)
        )
        torch.testing.assert_close(plain, changed, rtol=0, atol=tolerance)

    def check_recipes_run_in_mixed_precision(self):
        for recipe in ("bag-of-tricks", "graded-distillation", "strong", "seql") if ON_GPU else ("strong",):
            found = read_results(self.train(recipe, "epochs=1"))
            assert (found["device"], found["precision"] != "fp32") == ("cuda" if ON_GPU else "cpu", ON_GPU)

    def check_predict_agrees_with_evaluation(self):
        run = self.train("drw", "precision=fp32")
        rows = Predictor(run).predict(self.folder / "source" / "test")
        right = sum(row.label == Path(row.path).parent.name for row in rows)
        assert right == sum(row["correct"] for row in read_results(run)["per_class"])

    def check_fused_optimizer(self):
        self.agree("drw", "fused_optimizer=true")

    def check_overlapped_copies(self):
        self.agree("drw", "overlap_copies=true", "workers=2")

    def check_decoding_on_the_device(self):
        self.agree("drw", "gpu_decode=true", tolerance=0.05)

    def gpu_check_fp16(self):
        assert read_results(self.train("drw", "precision=fp16"))["precision"] == "fp16"

    def gpu_check_cuda_graphs(self):
        for recipe in ("ldam-drw", "remix", "graded-distillation"):
            self.agree(recipe, "cuda_graphs=true", "fused_optimizer=true")

    def gpu_check_compile(self):
        self.agree("drw", "compile=true")


def run_checks():
    """Each check's name, with None if it passed and otherwise its traceback."""
    torch.backends.cudnn.allow_tf32, before = False, torch.backends.cudnn.allow_tf32
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(Path(folder))
        for name in vars(Checks):
            if name.startswith(("check_", "gpu_check_") if ON_GPU else "check_"):
                try:
                    outcomes[name] = getattr(checks, name)()
                except Exception:
                    outcomes[name] = traceback.format_exc()
    torch.backends.cudnn.allow_tf32 = before
    return outcomes


if __name__ == "__main__":
    failures = [failure for failure in run_checks().values() if failure]
    sys.exit("\n".join(failures) or 0)
