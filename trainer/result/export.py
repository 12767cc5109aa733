"""A run's model as one plain classifier, in safetensors or ONNX."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from longtail.common.errors import UserError, require_extra
from longtail.common.files import write_atomically
from longtail.trainer.evaluation.priors import Prior, distribution, logit_shift, prior_name
from longtail.trainer.model.files import ModelMetadata, load_model, save_model
from longtail.trainer.model.heads import Linear, LinearClassifier
from longtail.trainer.model.network import Network

NEVER = -1e4  # the logit of a class without training images; still finite in half precision


def export_run(run: Path, file_format: str, out: Path, prior: Prior | None = None) -> str:
    """Returns the name of the prior that the file assumes."""
    if out.exists():
        raise UserError(f"{out} exists already. Give a new file as --out.")
    network, metadata = plain_classifier(*load_model(run), prior)
    out.parent.mkdir(parents=True, exist_ok=True)
    if file_format == "onnx":
        write_atomically(out, _onnx(network, metadata))
    else:
        save_model(out, network, metadata)
    return prior_name(metadata)


@torch.no_grad()
def plain_classifier(network: Network, metadata: ModelMetadata, prior: Prior | None) -> tuple[Network, ModelMetadata]:
    """Any head as one linear layer with the prior in its bias, and an output for every class id."""
    weight, bias = network.head.folded()
    ids, unit_features = torch.from_numpy(metadata.output_ids), network.head.unit_features
    head = LinearClassifier(weight.shape[1], len(metadata.classes), unit_features)
    head.weight.zero_()[ids] = weight
    head.bias.fill_(NEVER)[ids] = bias + torch.from_numpy(logit_shift(metadata, prior))
    settings = Linear(name="linear", unit_features=unit_features).model_dump()
    architecture = metadata.architecture.model_copy(update={"head": settings, "outputs": len(metadata.classes)})
    assumed = distribution(metadata, prior) if prior else np.array(metadata.prior)
    metadata = metadata.model_copy(update={"architecture": architecture, "prior": assumed.tolist()})
    return Network(architecture, network.backbone, head).eval(), metadata


class _FromNormalised(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        backbone = self.network.backbone
        return self.network(backbone.pool(backbone(images))).logits


def _onnx(network: Network, metadata: ModelMetadata) -> bytes:
    require_extra("onnxscript", "onnx")
    size = metadata.architecture.image_size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _FromNormalised(network).eval(),
            (torch.zeros(2, 3, size, size),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes={"images": {0: "batch"}},
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the exporting machine
    preprocessing = metadata.architecture.preprocessing.model_dump() | {"image_size": size}
    preprocessing["resize_short_side"] = int(size / preprocessing["crop_fraction"])
    for key, value in (
        ("classes", metadata.classes),
        ("preprocessing", preprocessing),
        ("prior", prior_name(metadata)),
    ):
        model.metadata_props.add(key=key, value=json.dumps(value))
    return model.SerializeToString()
