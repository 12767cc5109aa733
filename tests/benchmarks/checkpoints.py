"""What saving costs in memory, how often `start=` reads its source, and the size of `finetune`'s checkpoints.

    python -m tests.benchmarks.checkpoints

The backbone is `finetune`'s own, with random weights, so nothing is downloaded. It needs Linux.
"""

import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import torch

import longtail
from longtail.trainer.checkpoint.manager import Checkpoint
from longtail.trainer.model import files
from tests import samples
from tests.helpers import stopping_after

MOST_MEMORY = 1.2  # times the file
MOST_SIZE = 0.1  # of a checkpoint with every weight


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def saving(folder):
    shape, layout = (256, 256, 4, 4), torch.channels_last
    tensors = {f"layer{number}": torch.empty(shape, memory_format=layout).fill_(number) for number in range(64)}
    before = peak_memory()
    files.write_tensors(folder / "large.safetensors", tensors, {})
    size = (folder / "large.safetensors").stat().st_size
    ratio = (peak_memory() - before) / size
    print(f"Saving {size / 2**20:.0f} MiB takes {ratio:.2f} times that in further memory.")
    assert ratio <= MOST_MEMORY


def tuning(folder):
    data = longtail.shard(samples.class_folders(folder / "photos"), out=folder / "set", workers=1)
    settings = {"data": data, "image_size": 28, "batch_size": 8, "epochs": 1}
    with stopping_after(1):
        longtail.train("finetune", out=folder / "first", pretrained=False, **settings)
    (within,) = (folder / "first" / "checkpoints").glob("*.000000001.safetensors")
    Checkpoint.load(within).save(folder / "whole.safetensors")
    size, whole = within.stat().st_size, (folder / "whole.safetensors").stat().st_size
    print(f"A checkpoint within finetune's stage has {size / 1e6:.1f} MB, and {whole / 1e6:.1f} MB with every weight.")
    assert size < MOST_SIZE * whole

    first = longtail.train("finetune", out=folder / "first", pretrained=False, **settings).folder
    with mock.patch.object(files, "read_tensors", wraps=files.read_tensors) as read:
        longtail.train("finetune", out=folder / "second", start=first, **settings)
    reads = read.call_args_list.count(mock.call(first / files.MODEL))
    print(f"start= reads its source's weights {reads} time(s).")
    assert reads == 1


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = os.environ["XDG_CONFIG_HOME"] = folder
        saving(Path(folder))
        tuning(Path(folder))


if __name__ == "__main__":
    main()
