"""Tensors that claim to be on the GPU, and the rules that a GPU would hold their operations to."""

import traceback
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
# Their results' values or shapes are needed on the host.
WAITING = {
    *(aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.bincount),
}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


@dataclass
class Record:
    waits: list[str] = field(default_factory=list)
    pinned: set[int] = field(default_factory=set)  # addresses of page-locked memory
    operations: int = 0  # those that have run on the device, not counting views
    tape: list | None = None  # the operations of a CUDA graph that is being captured


record = Record()


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=torch.device("cuda", 0), **layout)
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})

    # With these two, Module.to swaps parameters in place.
    def __tensor_flatten__(self):
        return ["values_on_cpu"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return GpuTensor(inner["values_on_cpu"])

    def __repr__(self):
        return f"GpuTensor({self.values_on_cpu})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, **_):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def record_stream(self, stream):
        pass


class EveryOperation(TorchDispatchMode):
    """Also catches operations without a GpuTensor among their inputs, such as torch.zeros(device="cuda")."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


def dispatch(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    device, kind = kwargs.get("device"), operation.overloadpacket
    if not any(map(_is_on_gpu, tensors)) and (device is None or device.type != "cuda"):
        return operation(*args, **kwargs)
    stays_on_gpu = _is_on_gpu(args[0]) if kind is aten.copy_ else device is None or device.type == "cuda"
    _check(operation, args, kwargs, tensors, stays_on_gpu)

    cpu_args, cpu_kwargs = tree_map_only(GpuTensor, lambda tensor: tensor.values_on_cpu, (args, kwargs))
    if device is not None:
        cpu_kwargs["device"] = torch.device("cpu")
    # Only CUDA has a softmax from half precision to float32.
    if kind in (aten._softmax, aten._log_softmax) and args[2]:
        cpu_args = (cpu_args[0].float(), args[1], False)
    if kind in (aten._softmax_backward_data, aten._log_softmax_backward_data) and args[3] != args[0].dtype:
        return GpuTensor(operation(*cpu_args[:3], args[0].dtype).to(args[3]))
    result = operation(*cpu_args, **cpu_kwargs)
    record.operations += not operation.is_view
    if record.tape is not None and not operation.is_view:
        record.tape.append((operation, cpu_args, cpu_kwargs, result))
    if not stays_on_gpu:
        return result
    result = tree_map_only(torch.Tensor, GpuTensor, result)
    if operation._schema.is_mutable:
        return return_and_correct_aliasing(operation, args, kwargs, result) if operation._schema.returns else None
    return result


def _check(operation, args, kwargs, tensors, stays_on_gpu):
    kind = operation.overloadpacket
    if kind in (aten._to_copy, aten.copy_):
        source = args[1] if kind is aten.copy_ else args[0]
        is_non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        if _is_on_gpu(source) and not stays_on_gpu:
            _wait("a copy to the host")
        elif not _is_on_gpu(source) and not (is_non_blocking and source.data_ptr() in record.pinned):
            _wait("a blocking copy to the device")
    elif kind in INDEXING and _is_on_gpu(args[0]):
        sets_one_value = len(args) > 2 and args[2].numel() == 1
        for index in (index for index in args[1] if index is not None):
            if not _is_on_gpu(index):
                _wait("an index on the CPU")
            elif index.dtype == torch.bool and not sets_one_value:
                _wait("a mask as an index")
    else:
        takes_cpu_scalars = "_fused_" not in str(operation)
        if any(not _is_on_gpu(one) and one.numel() and (one.ndim or not takes_cpu_scalars) for one in tensors):
            raise RuntimeError(f"Expected all tensors on the same device, but found cuda:0 and cpu in {operation}")
    if kind in WAITING:
        _wait(kind.__name__)


def _wait(cause):
    frames = [frame for frame in traceback.extract_stack() if "/trainer/" in frame.filename]
    place = f"{frames[-1].filename.rpartition('/trainer/')[2]}:{frames[-1].lineno}" if frames else "?"
    if record.tape is not None:
        raise RuntimeError(f"{cause} while a graph is captured, at {place}")
    record.waits.append(f"{cause} at {place}")


def _is_on_gpu(tensor):
    return isinstance(tensor, GpuTensor)
