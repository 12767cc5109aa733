"""Exporting a run's model as a self-contained classifier, in safetensors, ONNX, PyTorch's pt2 or timm's format."""

import io
import json
import warnings
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from longtail.common.errors import UserError, suggest
from longtail.common.files import AnyPath, check_new, write_new
from longtail.common.terminal import say
from longtail.trainer.data.views import describe_preprocessing
from longtail.trainer.evaluation.checklist import Checklist
from longtail.trainer.evaluation.ood import Familiarity
from longtail.trainer.evaluation.priors import PriorChoice, choose_prior
from longtail.trainer.evaluation.readout import NEVER, Readout, answering
from longtail.trainer.evaluation.selection import TrainedImages
from longtail.trainer.export.exported_model import ExportedModel
from longtail.trainer.export.int8_export import calibration_sample, write_int8
from longtail.trainer.export.onnx_file import onnx_model, write_onnx
from longtail.trainer.export.timm_folder import check_fits_timm, write_timm_folder
from longtail.trainer.inference.exported_network import PT2_METADATA, scoring_entry
from longtail.trainer.inference.loading import open_model
from longtail.trainer.inference.migrations import misses_noise, without_single_images
from longtail.trainer.model.files import model_bytes
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.network import Network
from longtail.trainer.model.surgery import folded, with_linear_head

Format = Literal["onnx", "safetensors", "pt2", "timm"]


def export_run(
    run: Path,
    file_format: Format,
    out: Path,
    choice: PriorChoice = None,
    taxonomy: AnyPath | None = None,
    confidence: float | None = None,
    data: str | None = None,
    omit_hashes: bool = False,
    only: Checklist | None = None,
) -> str:
    """Write the exported model, and return the name of the class prior that its probabilities assume.

    For ONNX, `data` asks for an int8 file and names the set that calibrates it. For timm, it is the run's own set.
    """
    if file_format not in get_args(Format):
        raise UserError(f"There is no format '{file_format}'. {suggest(str(file_format), get_args(Format))}")
    check_new(out)
    stored = open_model(run)
    metadata, network = answering(stored.metadata, taxonomy, confidence, only), stored.network()
    readout, familiarity = Readout(metadata, choose_prior(choice, metadata)), Familiarity.stored_in(stored.extras)
    if familiarity:
        familiarity = without_single_images(familiarity, metadata.train_counts)
    trained = TrainedImages.of_model(run, stored.extras)
    recorded = TrainedImages() if omit_hashes else trained
    if file_format == "safetensors":
        extras = recorded.for_export() | (familiarity.state_dict() if familiarity else {})
        write_new(out, model_bytes(*_with_readout_built_in(network, readout), extras))
    elif file_format == "timm":
        check_fits_timm(network, metadata)
        write_timm_folder(out, *_with_readout_built_in(network, readout), readout.prior_name, run, data)
    else:
        own = familiarity.quantised() if familiarity and file_format == "onnx" else familiarity
        module = ExportedModel(folded(network) or network, readout, own).eval().requires_grad_(False)
        size = metadata.architecture.image_size
        preprocessing = describe_preprocessing(size, metadata.architecture.preprocessing)
        about: dict[str, Any] = {
            "classes": metadata.classes,
            "preprocessing": preprocessing,
            "prior": readout.prior_name,
        }
        if metadata.decoding.box_margin is not None:
            about["box_margin"] = metadata.decoding.box_margin
        if metadata.confidence:
            about |= {"confidence": metadata.confidence, "answers": [answer._asdict() for answer in readout.answers()]}
        example = torch.zeros(2, 3, size, size)
        sample = calibration_sample(network, data, run, trained) if data else None
        with warnings.catch_warnings(action="ignore"):
            if file_format == "pt2":
                write_new(out, _pt2(module, example, about | scoring_entry(readout.metadata, {})))
            else:
                # Add the calibration images only to an existing record of training images. If the model has no record,
                # it must stay that way, so that `eval` still refuses to score its training splits.
                if sample and not recorded.is_empty:
                    recorded |= sample.images
                model = onnx_model(module, example, about | scoring_entry(readout.metadata, recorded.for_export()))
                if sample:
                    write_int8(out, model, sample, run)
                else:
                    write_onnx(out, model)
        if familiarity is None:
            say("This model cannot tell which images are unfamiliar, so the file has no such output.")
        elif misses_noise(familiarity, network):
            say("This model's `unfamiliar` misses even noise, so ignore that output. One that is trained again works.")
    return readout.prior_name


@torch.no_grad()
def _with_readout_built_in(trained: Network, readout: Readout) -> tuple[Network, ModelMetadata]:
    """Return the model with a single linear head that has an output for every class id.

    The temperature and the prior are built into that head's weights.
    """
    metadata, network = readout.metadata, folded(trained)
    if network is None:
        raise UserError("This model's head is not one linear layer, as this format needs. Use --format pt2 or onnx.")
    own_weight, own_bias = readout.after(*network.head.folded())
    ids, classes = torch.from_numpy(metadata.output_ids), len(metadata.classes)
    weight, bias = torch.zeros(classes, own_weight.shape[1]), torch.full([classes], NEVER)
    weight[ids], bias[ids] = own_weight, own_bias
    network = with_linear_head(network, weight, bias)
    metadata = metadata.model_copy(update={"architecture": network.architecture, "trained_head": None})
    return network, metadata


def _pt2(module: ExportedModel, example: Tensor, about: dict[str, Any]) -> bytes:
    program = torch.export.export(module, (example,), dynamic_shapes={"images": {0: torch.export.Dim.DYNAMIC}})
    for part in program.graph_module.modules():
        for node in list(part.graph.nodes) if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It contains paths on the exporting machine.
            # Such a node asserts that a tensor is on the CPU, and would fail after `.cuda()`.
            if node.target is torch.ops.aten._assert_tensor_metadata.default:
                node.graph.erase_node(node)
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={PT2_METADATA: json.dumps(about)})
    return file.getvalue()
