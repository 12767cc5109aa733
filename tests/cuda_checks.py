"""Checks of the device path, as plain methods, since `make gpu-check` runs without pytest.

They run with torch's own settings, TF32 among them, as users do. Without a GPU they run on the CPU, or are skipped.
"""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import longtail
from longtail.data_prep.sharding.job import ShardOptions, build_set
from longtail.data_prep.sources.reading import read_source
from longtail.trainer.checkpoint.results_file import read_results
from longtail.trainer.inference.predictor import Predictor
from tests.samples import class_folders, photo_size

GPUS = torch.cuda.device_count()
BASE = ("model=cifar_resnet8", "image_size=32", "batch_size=8", "lr=0.002", "epochs=2")
WEIGHTS_APART = 2e-3


class Skipped(Exception):
    """This machine lacks what a check needs."""


def need(available, what):
    if not available:
        raise Skipped(f"needs {what}")


def assert_agree(first, second, tolerance=WEIGHTS_APART):
    torch.testing.assert_close(
        *(load_file(run / "model.safetensors") for run in (first, second)), rtol=0, atol=tolerance
    )


class Checks:
    def __init__(self, folder):
        self.folder, self.data = folder, folder / "set"
        source = class_folders(folder / "source", suffix="jpg", size=photo_size)
        build_set(read_source(str(source), None, self.data), self.data, ShardOptions())

    def train(self, recipe, *overrides):
        out = self.folder / "-".join((recipe, *overrides))
        longtail.train(recipe, *BASE, *overrides, data=self.data, out=out, processes=1)
        return out

    def agree(self, recipe, *options, tolerance=WEIGHTS_APART):
        assert_agree(self.train(recipe, "precision=fp32"), self.train(recipe, "precision=fp32", *options), tolerance)

    def agree_when_launched(self, processes, backend, *options, zero=None):
        """Train on launched processes, and compare with this process alone."""
        options = ("precision=fp32", *options)
        out = self.folder / "-".join((str(processes), backend, *options))
        if processes > 1 or zero:
            start = ["longtail.launch.cli", "train", f"--processes={processes}", *([f"--zero={zero}"] if zero else [])]
        else:  # `train` would use no launcher for one process, and so no NCCL
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                port = probe.getsockname()[1]
            start = [
                "torch.distributed.run",
                "--master-addr=127.0.0.1",
                f"--master-port={port}",
                "-m",
                "longtail.trainer",
            ]
        command = [sys.executable, "-m", *start, "drw", *BASE, *options, f"--data={self.data}", f"--out={out}"]
        answer = subprocess.run(command, capture_output=True, text=True, env={"OMP_NUM_THREADS": "1"} | os.environ)
        assert answer.returncode == 0, answer.stderr[-3000:]
        found = read_results(out)
        assert (found["world_size"], found["backend"], found["device"]) == (
            processes,
            backend,
            "cuda" if GPUS else "cpu",
        )
        assert_agree(self.train("drw", *options), out)

    def check_recipes_run_in_mixed_precision(self):
        for recipe in ("bag-of-tricks", "graded-distillation", "strong", "seql") if GPUS else ("strong",):
            found = read_results(self.train(recipe, "epochs=1"))
            assert (found["device"], found["precision"] != "fp32") == ("cuda" if GPUS else "cpu", bool(GPUS))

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

    def check_fp16(self):
        need(GPUS, "a GPU")
        for fused in ("false", "true"):
            run = self.train("drw", "precision=fp16", f"fused_optimizer={fused}")
            assert read_results(run)["precision"] == "fp16"
            assert all(weights.float().abs().max() < 1e4 for weights in load_file(run / "model.safetensors").values())

    def check_cuda_graphs(self):
        need(GPUS, "a GPU")
        for recipe in ("ldam-drw", "remix", "graded-distillation"):
            self.agree(recipe, "cuda_graphs=true", "fused_optimizer=true")

    def check_launched_processes(self):
        """NCCL on two GPUs, or on the only one. Gloo on two CPU processes."""
        processes = 1 if GPUS == 1 else 2
        self.agree_when_launched(processes, "ddp" if processes > 1 else "single", "norm=group")

    def check_synchronised_batch_norm(self):
        need(GPUS > 1, "two GPUs")
        self.agree_when_launched(2, "ddp", "sync_bn=true")

    def check_zero(self):
        need(importlib.util.find_spec("deepspeed"), "the deepspeed extra")
        for stage, optimizer in ((1, ()), (2, ("optimizer.kind=adamw", "lr=0.0001", "fused_optimizer=true"))):
            self.agree_when_launched(
                1 if GPUS == 1 else 2, f"deepspeed-zero{stage}", "norm=group", *optimizer, zero=stage
            )

    def check_compile(self):
        need(GPUS, "a GPU")
        self.agree("drw", "compile=true")


CHECKS = [name for name in vars(Checks) if name.startswith("check_")]
