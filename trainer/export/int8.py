"""Quantising an ONNX model's backbone to int8 with ONNX Runtime. The head stays in float32."""

import io
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from longtail.common.errors import UserError
from longtail.trainer.inference.exported_network import inference_session

Batches = Sequence[np.ndarray]  # Each batch holds normalised images.
NARROWEST = 32  # Quantising a narrower matrix, such as an adapter's, saves nothing.
AFTER_BACKBONE = ("network.head.", "familiarity.", "readout.")  # Weights with these prefixes stay in float32.
HEAD_WEIGHT = "network.head.weight"
PERCENTILE = 99.99
RECTIFIERS = ("Relu", "Clip")
BETWEEN_CONVOLUTIONS = ("Conv", "Add", "MaxPool", *RECTIFIERS)
# The first convolutions stay in float32, as long as they total at most FIRST_WEIGHTS weights and FIRST_SHARE of all
# convolution weights. In a MobileNet, quantising these few layers does far more harm than quantising all the rest.
FIRST_WEIGHTS, FIRST_SHARE = 60_000, 0.025
# A feature map is quantised only if one int8 step is at most this fraction of the median channel's standard deviation.
COARSEST_STEP = 0.4


class _CalibrationReader(quantization.CalibrationDataReader):
    """Feeds ONNX Runtime's calibrator one batch at a time, so that only one batch's activations are in memory."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self.set_range(0, len(batches))

    def __len__(self) -> int:
        return len(self._batches)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._inputs = ({"images": images} for images in self._batches[start_index:end_index])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def quantised(model: onnx.ModelProto, batches: Batches, folder: Path) -> onnx.ModelProto:
    """Return the quantised model. This also modifies `model`, and writes temporary files in `folder`."""
    linear_layers, trunk = list(_linear_layers(model)), _without_first_convolutions(model, _convolutional_trunk(model))
    trunk = _without_outlier_channels(model, trunk, batches[0], folder)
    if not (nodes := [*linear_layers, *trunk]):
        raise UserError("This backbone has no layer that int8 would make smaller. Export it without --int8.")
    _move_outliers_to_weights(model, linear_layers, batches, folder)
    onnx.save(model, source := folder / "smoothed.onnx")
    # Clipping rare peaks helps a convolutional network, but a transformer needs its outliers.
    method = quantization.CalibrationMethod.MinMax if linear_layers else quantization.CalibrationMethod.Percentile
    options = {"CalibPercentile": PERCENTILE, "CalibTensorRangeSymmetric": False, "CalibStridedMinMax": 1}
    with _silenced():
        quantization.quantize_static(
            source,
            file := folder / "quantised.onnx",
            _CalibrationReader(batches),
            nodes_to_quantize=[node.name for node in nodes],
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            per_channel=True,
            # Without VNNI instructions, x86 sums pairs of uint8 × int8 products in 16 bits, which can saturate.
            # Limiting the weights to ±64 keeps that sum at most 2 × 255 × 64 = 32,640.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=method,
            extra_options=options | {"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
    _correct_bias(result := onnx.load(file), model, batches, folder)
    return result


@contextmanager
def _silenced() -> Iterator[None]:
    """Hide the quantiser's progress output, and its advice to preprocess the model. Torch's exporter has done that."""
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _tensor_values(
    model: onnx.ModelProto, names: list[str], batches: Batches, folder: Path
) -> Iterator[list[np.ndarray]]:
    """Run the model on each batch, and yield the values of the named tensors."""
    outputs, own = model.graph.output, len(model.graph.output)
    outputs.extend([helper.make_empty_tensor_value_info(name) for name in set(names) - {one.name for one in outputs}])
    onnx.save(model, probe := folder / "probe.onnx")
    del outputs[own:]
    session = inference_session(probe)
    return (session.run(names, {"images": images}) for images in batches)


def _correct_bias(model: onnx.ModelProto, exact: onnx.ModelProto, batches: Batches, folder: Path) -> None:
    """Bias correction: measure the mean error that quantisation adds to the logits, and subtract it."""
    nodes = model.graph.node
    at = next((at for at, node in enumerate(nodes) if HEAD_WEIGHT in node.input), None)
    if at is None:  # A user-defined head may have no linear layer to correct.
        return
    (logits,) = nodes[at].output

    def mean_logits(of: onnx.ModelProto) -> np.ndarray:
        return np.concatenate([values for (values,) in _tensor_values(of, [logits], batches, folder)]).mean(0)

    model.graph.initializer.append(numpy_helper.from_array(mean_logits(exact) - mean_logits(model), "mean_error"))
    nodes[at].output[0] = "shifted_logits"
    nodes.insert(at + 1, helper.make_node("Add", ["shifted_logits", "mean_error"], [logits]))


def _linear_layers(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield the backbone's linear layers that are wide enough to quantise."""
    shapes = {weight.name: weight.dims for weight in model.graph.initializer}
    for node in model.graph.node:
        shape = shapes.get(node.input[1], ()) if node.op_type == "MatMul" else ()
        if len(shape) == 2 and min(shape) >= NARROWEST and not node.input[1].startswith(AFTER_BACKBONE):
            yield node


def _convolutional_trunk(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the convolutions, and the operations between them that can also run in int8."""
    trunk, outputs = [], set[str]()
    for node in model.graph.node:
        if node.op_type == "Conv" or (
            node.op_type in BETWEEN_CONVOLUTIONS and outputs.issuperset(_activation_inputs(node))
        ):
            trunk.append(node)
            outputs.update(node.output)
    # If there is only one convolution, it is a transformer's patch embedding. That is small and sensitive to
    # quantisation, so it stays in float32.
    return trunk if len(trunk) > 1 else []


def _without_first_convolutions(model: onnx.ModelProto, trunk: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    sizes = {weight.name: math.prod(weight.dims) for weight in model.graph.initializer}
    weights = [sizes.get(node.input[1], 0) if node.op_type == "Conv" else 0 for node in trunk]
    return trunk[np.searchsorted(np.cumsum(weights), min(FIRST_WEIGHTS, FIRST_SHARE * sum(weights))) :]


def _without_outlier_channels(
    model: onnx.ModelProto, trunk: list[onnx.NodeProto], images: np.ndarray, folder: Path
) -> list[onnx.NodeProto]:
    """Return `trunk` without the nodes that read or write a feature map with outlier channels.

    All channels of a map share one int8 scale, so an outlier channel would leave the others with too few levels.
    """
    # Skip the maps that go into a ReLU or Clip. Their output is mostly zeros, which quantise exactly.
    rectified = {node.input[0] for node in trunk if node.op_type in RECTIFIERS}
    names = [node.output[0] for node in trunk if node.op_type in ("Conv", "Add") and node.output[0] not in rectified]
    if not names:
        return trunk
    (values,) = _tensor_values(model, names, [images], folder)
    uneven = {name for name, maps in zip(names, values, strict=True) if _has_outlier_channels(maps)}
    return [node for node in trunk if uneven.isdisjoint((*node.input, *node.output))]


def _has_outlier_channels(maps: np.ndarray) -> bool:
    if maps.ndim != 4 or maps[0, 0].size == 1:  # A pooled 1 × 1 map gives too few values in one batch to estimate from.
        return False
    low, high = np.percentile(maps, [(100 - PERCENTILE) / 2, (100 + PERCENTILE) / 2])
    return (high - low) / 255 > COARSEST_STEP * np.median(maps.std((0, 2, 3)))


def _activation_inputs(node: onnx.NodeProto) -> Sequence[str]:
    return node.input if node.op_type == "Add" else node.input[:1]


def _move_outliers_to_weights(
    model: onnx.ModelProto, linear_layers: list[onnx.NodeProto], batches: Batches, folder: Path
) -> None:
    """Apply SmoothQuant (Xiao et al. 2023). Without it, a few outlier channels make all the others round to 0."""
    graph, inputs = model.graph, list(dict.fromkeys(node.input[0] for node in linear_layers))
    if not inputs:
        return
    peaks = dict.fromkeys(inputs, np.float32(1e-5))
    for batch in _tensor_values(model, inputs, batches, folder):
        for name, values in zip(inputs, batch, strict=True):
            peaks[name] = np.maximum(peaks[name], np.abs(values).reshape(-1, values.shape[-1]).max(0))
    weights = {weight.name: weight for weight in graph.initializer}
    for node in linear_layers:
        weight, name = numpy_helper.to_array(weights[node.input[1]]), f"{node.name}_smoothed"
        factors = np.sqrt(peaks[node.input[0]] / np.abs(weight).max(1).clip(1e-5))
        graph.initializer.append(numpy_helper.from_array(weight * factors[:, None], f"{name}_weight"))
        graph.initializer.append(numpy_helper.from_array(1 / factors, f"{name}_by"))
        scaling = helper.make_node("Mul", [node.input[0], f"{name}_by"], [name], name)
        node.input[:] = name, f"{name}_weight"
        graph.node.insert(list(graph.node).index(node), scaling)
    used = {name for node in graph.node for name in node.input}
    for weight in (weight for name, weight in weights.items() if name not in used):
        graph.initializer.remove(weight)
