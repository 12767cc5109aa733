"""Tracing a model to ONNX, and writing the file whatever its size."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from longtail.common.errors import UserError, require_extra
from longtail.common.files import atomic_writer, write_new
from longtail.common.terminal import say
from longtail.trainer.export.exported_model import ExportedModel

if TYPE_CHECKING:
    from onnxscript import ir

OPSET, IR_VERSION = 18, 8  # The exporter's default versions are higher, and older runtimes cannot load them.
LARGEST_FILE = 2**31 - 2**24  # A protobuf message holds 2 GiB, and this leaves some room for the graph.
# Smaller tensors (in bytes) are never moved to the external weights file, since runtimes expect constants such as
# shapes inside the graph.
SMALLEST_OUTSIDE = 1024
ALIGNMENT = 1 << 16  # This alignment lets a runtime map each tensor into memory.


def onnx_model(module: ExportedModel, example: Tensor, about: dict[str, Any]) -> "ir.Model":
    """Trace the module, and store each entry of `about` as JSON in the model's metadata."""
    require_extra("onnxscript", "onnx")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program = torch.onnx.export(
        module,
        (example,),
        input_names=["images"],
        output_names=module.output_names,
        dynamic_shapes={"images": {0: "batch"}},
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    program.model.ir_version = IR_VERSION
    for node in program.model.graph:
        node.metadata_props.clear()  # These hold stack traces, with paths on the exporting machine.
    program.model.metadata_props.update({key: json.dumps(value) for key, value in about.items()})
    return program.model


def fits_one_file(model: "ir.Model") -> bool:
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)
    return size + sum(map(len, model.metadata_props.values())) <= LARGEST_FILE


def write_onnx(out: Path, model: "ir.Model") -> None:
    """Write a new ONNX file. If the weights do not fit in it, they go to `OUT.data` beside it."""
    from onnxscript import ir

    if fits_one_file(model):
        write_new(out, ir.to_proto(model).SerializeToString())
        return
    _move_weights(model, weights := out.with_name(f"{out.name}.data"))
    try:
        write_new(out, ir.to_proto(model).SerializeToString())
    except BaseException:
        weights.unlink()
        raise
    say(f"One ONNX file holds at most 2 GiB, so the weights are in {weights}. Keep that beside it, under that name.")


def _move_weights(model: "ir.Model", path: Path) -> None:
    """Move the weights to an external file. ONNX's own functions for this overwrite files and are not atomic."""
    from onnxscript import ir

    if path.exists():
        raise UserError(
            f"This model's weights need a file of their own, and {path} exists already. Give another --out."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_writer(path, new=True) as file:
        for name, value in model.graph.initializers.items():
            if (tensor := value.const_value) is not None and tensor.nbytes >= SMALLEST_OUTSIDE:
                file.write(bytes(-file.tell() % ALIGNMENT))
                value.const_value = ir.ExternalTensor(
                    path.name, file.tell(), tensor.nbytes, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name
                )
                file.write(tensor.tobytes())
