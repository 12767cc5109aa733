"""A run's model as one plain classifier, in safetensors or ONNX."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from longtail.data_prep.errors import UserError, require_extra
from longtail.data_prep.files import write_atomically
from longtail.trainer.model.files import Card, load_model, save_model
from longtail.trainer.model.heads import Linear, LinearClassifier
from longtail.trainer.model.network import Network
from longtail.trainer.result.priors import Prior, distribution, logit_shift, prior_name

NEVER = -1e4  # the logit of a class without training images; still finite in half precision


def export_run(run: Path, file_format: str, out: Path, prior: Prior | None = None) -> str:
    """Returns the name of the prior that the file assumes."""
    if out.exists():
        raise UserError(f"{out} exists already. Give a new file as --out.")
    network, card = plain_classifier(*load_model(run), prior)
    out.parent.mkdir(parents=True, exist_ok=True)
    if file_format == "onnx":
        write_atomically(out, _onnx(network, card))
    else:
        save_model(out, network, card)
    return prior_name(card)


@torch.no_grad()
def plain_classifier(network: Network, card: Card, prior: Prior | None) -> tuple[Network, Card]:
    """Any head as one linear layer with the prior in its bias, and an output for every class id."""
    weight, bias = network.head.folded()
    ids, unit_features = torch.from_numpy(card.output_ids), network.head.unit_features
    head = LinearClassifier(weight.shape[1], len(card.classes), unit_features)
    head.weight.zero_()[ids] = weight
    head.bias.fill_(NEVER)[ids] = bias + torch.from_numpy(logit_shift(card, prior))
    settings = Linear(name="linear", unit_features=unit_features).model_dump()
    architecture = card.architecture.model_copy(update={"head": settings, "outputs": len(card.classes)})
    assumed = distribution(card, prior) if prior else np.array(card.prior)
    card = card.model_copy(update={"architecture": architecture, "prior": assumed.tolist()})
    return Network(architecture, network.backbone, head).eval(), card


class _FromNormalised(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        backbone = self.network.backbone
        return self.network(backbone.pool(backbone(images))).logits


def _onnx(network: Network, card: Card) -> bytes:
    require_extra("onnxscript", "onnx")
    size = card.architecture.image_size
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
    preprocessing = card.architecture.preprocessing.model_dump() | {"image_size": size}
    preprocessing["resize_short_side"] = int(size / preprocessing["crop_fraction"])
    for key, value in (("classes", card.classes), ("preprocessing", preprocessing), ("prior", prior_name(card))):
        model.metadata_props.add(key=key, value=json.dumps(value))
    return model.SerializeToString()
