"""The loader on the pretend GPU."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.settings.images import Augment, Preprocessing
from longtail.trainer.data.augment import augmented
from longtail.trainer.data.loader import Loader
from tests.helpers import need
from tests.pretend_gpu.device import record
from tests.pretend_gpu.rehearsal import rehearse
from tests.pretend_gpu.runtime import IS_KNOWN_BUILD
from tests.trainer.data.test_loader import EVERYTHING, steps_over, viewed

MOST_KERNELS = 150


class KernelCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.count += not operation.is_view and getattr(result, "is_cuda", False)
        return result


def randaugment_launches_few_kernels():
    images = torch.zeros((128, 8, 8, 3), dtype=torch.uint8, device="cuda")
    with KernelCount() as kernels:
        augmented(images, Augment(randaugment_ops=2), np.random.default_rng(0), 128, slice(None))
    assert 50 < kernels.count <= MOST_KERNELS, kernels.count


def loads_the_cpus_pixels_without_waiting(folder, size, options):
    steps, augments = steps_over(*[range(40)] * 2), [Augment(crop=crop, **EVERYTHING) for crop in ("resized", "pad")]
    loader = Loader(ShardSet(folder).split("train"), size, Preprocessing(), torch.device("cuda"), **options)
    batches = loader.views(steps, slice(None), augments)
    next(batches)  # small images are moved to the device
    record.waits.clear()
    ((_, views),) = batches
    assert not record.waits, record.waits
    assert torch.equal(torch.stack(views).cpu(), viewed(folder, steps[1:], augments, size=size)[0])


def test_the_loader_keeps_the_device_busy(tiny_set, photo_set):
    need(IS_KNOWN_BUILD, "a CUDA build of torch that the pretend GPU knows")
    tasks = {
        "RandAugment": (randaugment_launches_few_kernels,),
        "resident": (loads_the_cpus_pixels_without_waiting, tiny_set, 16, {}),
        "workers": (loads_the_cpus_pixels_without_waiting, photo_set, 66, {"workers": 1, "overlap_copies": True}),
    }
    faults = [fault for faults in rehearse(tasks).values() for fault in faults]
    assert not faults, "\n".join(faults)
