"""The module that ONNX and pt2 exports are traced from."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longtail.trainer.evaluation.ood import Familiarity
from longtail.trainer.evaluation.readout import NEVER, Readout
from longtail.trainer.model.network import Network


class _FromNormalised(Network):
    def normalised(self, pixels: Tensor) -> Tensor:
        return pixels


class ExportedModel(nn.Module):
    """Takes normalised images, and returns a calibrated logit for every class id and an `unfamiliar` flag.

    If a confidence threshold is set, it also returns each image's prediction, as an index into `Readout.answers()`, and
    that prediction's probability.
    """

    columns: Tensor

    def __init__(self, network: Network, readout: Readout, familiarity: Familiarity | None) -> None:
        super().__init__()
        self.network = _FromNormalised(network.architecture, network.backbone, network.head)
        self.readout, self.familiarity, metadata = readout, familiarity, readout.metadata
        ids = torch.from_numpy(metadata.output_ids)
        # By default a class reads the extra column that `forward` appends, which holds NEVER.
        columns = torch.full([len(metadata.classes)], len(ids))
        columns[ids] = torch.arange(len(ids))
        self.register_buffer("columns", columns)

    @property
    def output_names(self) -> list[str]:
        flags = ["unfamiliar"] if self.familiarity else []
        return ["logits", *flags, *(["answer", "probability"] if self.readout.metadata.confidence else [])]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        output = self.network(images)
        logits = self.readout(output.logits)
        outputs = [F.pad(logits, (0, 1), value=NEVER).index_select(1, self.columns)]
        if self.familiarity:
            pixels = (images - self.network.shift[:, None, None]) / self.network.gain[:, None, None]
            outputs.append(self.familiarity(output.features, pixels))
        if self.readout.metadata.confidence:
            outputs += self.readout.answer(logits.softmax(1))
        return dict(zip(self.output_names, outputs, strict=True))
