"""An ONNX model's backbone in int8, by ONNX Runtime's static quantisation. The head stays in float32."""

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
from longtail.trainer.inference.onnx_network import inference_session

Batches = Sequence[np.ndarray]  # of normalised images
NARROWEST = 32  # a thinner matrix, such as an adapter's, saves nothing
AFTER_BACKBONE = ("network.head.", "familiarity.", "readout.")  # prefixes of weights' names
HEAD_WEIGHT = "network.head.weight"
PERCENTILE = 99.99
RECTIFIERS = ("Relu", "Clip")
BETWEEN_CONVOLUTIONS = ("Conv", "Add", "MaxPool", *RECTIFIERS)
# The first convolutions stay in float32 while they hold fewer weights than both. In a MobileNet, rounding those few
# does far more harm than rounding all the rest.
FIRST_WEIGHTS, FIRST_SHARE = 60_000, 0.025
COARSEST_STEP = 0.4  # of int8's grid, as a share of the median channel's standard deviation


class _Reader(quantization.CalibrationDataReader):
    """Gives one batch for each range, so that the calibrator holds the activations of no more."""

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
    """`model` is changed too. `folder` is for temporary files."""
    products, trunk = list(_products(model)), _after_the_first(model, _convolutional_trunk(model))
    trunk = _with_even_channels(model, trunk, batches[0], folder)
    if not (nodes := [*products, *trunk]):
        raise UserError("This backbone has no layer that int8 would make smaller. Export it without --int8.")
    _move_outliers_to_weights(model, products, batches, folder)
    onnx.save(model, source := folder / "smoothed.onnx")
    # A convolutional network gains from clipping its rare peaks. A transformer's carry meaning.
    method = quantization.CalibrationMethod.MinMax if products else quantization.CalibrationMethod.Percentile
    options = {"CalibPercentile": PERCENTILE, "CalibTensorRangeSymmetric": False, "CalibStridedMinMax": 1}
    with _silenced():
        quantization.quantize_static(
            source,
            file := folder / "quantised.onnx",
            _Reader(batches),
            nodes_to_quantize=[node.name for node in nodes],
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            per_channel=True,
            # Without VNNI, x86 adds two products of a uint8 activation and an int8 weight in 16 bits, with saturation.
            # Weights within ±64 keep that sum within 2 × 255 × 64 = 32,640.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=method,
            extra_options=options | {"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
    _cancel_mean_error(result := onnx.load(file), model, batches, folder)
    return result


@contextmanager
def _silenced() -> Iterator[None]:
    """The quantiser prints its progress, and advises a preprocessing that torch's exporter has done."""
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _values(model: onnx.ModelProto, names: list[str], batches: Batches, folder: Path) -> Iterator[list[np.ndarray]]:
    """These tensors of the graph, for each batch."""
    outputs, own = model.graph.output, len(model.graph.output)
    outputs.extend([helper.make_empty_tensor_value_info(name) for name in set(names) - {one.name for one in outputs}])
    onnx.save(model, probe := folder / "probe.onnx")
    del outputs[own:]
    session = inference_session(probe)
    return (session.run(names, {"images": images}) for images in batches)


def _cancel_mean_error(model: onnx.ModelProto, exact: onnx.ModelProto, batches: Batches, folder: Path) -> None:
    """Rounded weights shift every image's logits alike, and that part of the error can be taken off."""
    nodes = model.graph.node
    at = next((at for at, node in enumerate(nodes) if HEAD_WEIGHT in node.input), None)
    if at is None:  # a user's head that is no linear layer
        return
    (logits,) = nodes[at].output

    def mean_logits(of: onnx.ModelProto) -> np.ndarray:
        return np.concatenate([values for (values,) in _values(of, [logits], batches, folder)]).mean(0)

    model.graph.initializer.append(numpy_helper.from_array(mean_logits(exact) - mean_logits(model), "mean_error"))
    nodes[at].output[0] = "shifted_logits"
    nodes.insert(at + 1, helper.make_node("Add", ["shifted_logits", "mean_error"], [logits]))


def _products(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The backbone's linear layers."""
    shapes = {weight.name: weight.dims for weight in model.graph.initializer}
    for node in model.graph.node:
        shape = shapes.get(node.input[1], ()) if node.op_type == "MatMul" else ()
        if len(shape) == 2 and min(shape) >= NARROWEST and not node.input[1].startswith(AFTER_BACKBONE):
            yield node


def _convolutional_trunk(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The convolutions, and what joins them without leaving int8."""
    trunk, outputs = [], set[str]()
    for node in model.graph.node:
        if node.op_type == "Conv" or (node.op_type in BETWEEN_CONVOLUTIONS and outputs.issuperset(_data(node))):
            trunk.append(node)
            outputs.update(node.output)
    return trunk if len(trunk) > 1 else []  # a transformer's patch embedding is small, and sensitive


def _after_the_first(model: onnx.ModelProto, trunk: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    sizes = {weight.name: math.prod(weight.dims) for weight in model.graph.initializer}
    weights = [sizes.get(node.input[1], 0) if node.op_type == "Conv" else 0 for node in trunk]
    return trunk[np.searchsorted(np.cumsum(weights), min(FIRST_WEIGHTS, FIRST_SHARE * sum(weights))) :]


def _with_even_channels(
    model: onnx.ModelProto, trunk: list[onnx.NodeProto], images: np.ndarray, folder: Path
) -> list[onnx.NodeProto]:
    """Leave out the nodes around a map with a few huge channels, since all its channels would share one grid."""
    rectified = {node.input[0] for node in trunk if node.op_type in RECTIFIERS}  # mostly zeros, which are exact
    names = [node.output[0] for node in trunk if node.op_type in ("Conv", "Add") and node.output[0] not in rectified]
    if not names:
        return trunk
    (values,) = _values(model, names, [images], folder)
    uneven = {name for name, maps in zip(names, values, strict=True) if _is_uneven(maps)}
    return [node for node in trunk if uneven.isdisjoint((*node.input, *node.output))]


def _is_uneven(maps: np.ndarray) -> bool:
    if maps.ndim != 4 or maps[0, 0].size == 1:  # pooled features, of which a batch has too few to tell
        return False
    low, high = np.percentile(maps, [(100 - PERCENTILE) / 2, (100 + PERCENTILE) / 2])
    return (high - low) / 255 > COARSEST_STEP * np.median(maps.std((0, 2, 3)))


def _data(node: onnx.NodeProto) -> Sequence[str]:
    return node.input if node.op_type == "Add" else node.input[:1]


def _move_outliers_to_weights(
    model: onnx.ModelProto, products: list[onnx.NodeProto], batches: Batches, folder: Path
) -> None:
    """SmoothQuant (Xiao et al. 2023). A transformer has a few huge channels, beside which the rest would round to 0."""
    graph, inputs = model.graph, list(dict.fromkeys(node.input[0] for node in products))
    if not inputs:
        return
    peaks = dict.fromkeys(inputs, np.float32(1e-5))
    for batch in _values(model, inputs, batches, folder):
        for name, values in zip(inputs, batch, strict=True):
            peaks[name] = np.maximum(peaks[name], np.abs(values).reshape(-1, values.shape[-1]).max(0))
    weights = {weight.name: weight for weight in graph.initializer}
    for node in products:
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
