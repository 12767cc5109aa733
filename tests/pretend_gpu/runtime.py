"""`torch.cuda` for the pretend device: streams, graphs, pinned memory, and autograd's question to the driver."""

import ctypes
import os
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.pretend_gpu.device import EveryOperation, GpuTensor, record

# The position of hasPrimaryContext among the virtual methods of at::CUDAHooksInterface, by torch's release.
PRIMARY_CONTEXT_SLOT = {"2.14": 4}
RELEASE = ".".join(torch.__version__.split(".")[:2])
IS_KNOWN_BUILD = sys.platform == "linux" and torch.version.cuda is not None and RELEASE in PRIMARY_CONTEXT_SLOT
_kept_alive = []


class Stream:
    def __init__(self, *_):
        pass

    def wait_stream(self, other):
        pass


class Graph:
    """Replays the captured operations into the same memory, with Python's scalars as they were."""

    def replay(self):
        if self.is_computed:  # unlike on a GPU, capturing has run it
            self.is_computed = False
            return
        with torch.no_grad(), _disable_current_modes():
            for operation, args, kwargs, result in self.tape:
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new and "empty" not in str(operation):
                        old.copy_(new)


@contextmanager
def capture(graph, **_):
    record.tape = graph.tape = []
    graph.is_computed = True
    try:
        yield
    finally:
        record.tape = None


def pin_memory(tensor, *_):
    pinned = tensor.clone()
    record.pinned.add(pinned.data_ptr())
    return pinned


@contextmanager
def pretend_gpu():
    import accelerate  # noqa: F401 (these look for CUDA when imported)
    import timm

    def nothing(*_, **__):
        pass

    stand_ins = {
        **dict.fromkeys(["_lazy_init", "synchronize", "empty_cache", "manual_seed"], nothing),
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda *_: "Pretend GPU",
        "get_device_capability": lambda *_: (9, 0),
        "get_device_properties": lambda *_: SimpleNamespace(total_memory=80e9),
        "is_bf16_supported": lambda **_: True,
        "is_current_stream_capturing": lambda: False,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": lambda stream: nullcontext(),
        "CUDAGraph": Graph,
        "graph": capture,
    }
    for name, stand_in in stand_ins.items():
        setattr(torch.cuda, name, stand_in)
    torch.accelerator.is_available = lambda: False  # or DataLoader starts its pinning thread
    torch.Tensor.pin_memory = pin_memory
    for module in (optimizer, _foreach_utils):
        module._foreach_supported_types.append(GpuTensor)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cuda"
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    _claim_a_primary_context()
    torch.backends.cudnn.enabled = False
    timm.layers.set_fused_attn(False)
    with torch.autograd.set_multithreading_enabled(False), EveryOperation():
        yield


def _claim_a_primary_context():
    """Autograd asks the driver this from C++, so the answer goes into a copy of the CUDA hooks' virtual table."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    get_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, header, word = get_hooks(), 2, ctypes.sizeof(ctypes.c_void_p)
    table = (ctypes.c_void_p * 128).from_buffer_copy(ctypes.string_at(hooks[0] - header * word, 128 * word))
    yes = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda *_: True)
    table[header + PRIMARY_CONTEXT_SLOT[RELEASE]] = ctypes.cast(yes, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + header * word
    _kept_alive.extend([table, yes])
