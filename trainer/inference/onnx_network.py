"""Running an exported ONNX file with ONNX Runtime, behind the interface of a `Network`."""

import base64
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from longtail.common.errors import UserError, require_extra
from longtail.common.machine import usable_cores
from longtail.trainer.config.settings.base import Settings, validated
from longtail.trainer.model.files import Tensors
from longtail.trainer.model.heads import Classifier, Output
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.migrations import VERSION, migrated_description
from longtail.trainer.model.network import Blend, Network

SCORING = "longtail"  # `eval` reads this key of the file's metadata.


def scoring_entry(metadata: ModelMetadata, extras: Tensors) -> Settings:
    """Return the ONNX metadata that `eval` needs. The graph must already apply `metadata`'s temperature and prior.

    The architecture is replaced by a placeholder, because it may name the user's files.
    """
    built_in = {"model": "onnx", "model_options": {}, "network": {"name": "plain"}, "head": {"name": "linear"}}
    description = metadata.model_copy(update={"trained_head": None}).model_dump(mode="json", exclude={"classes"})
    description["architecture"] |= built_in | {"outputs": len(metadata.classes)}
    encoded = base64.b64encode(safetensors.torch.save(extras)).decode()
    return {SCORING: {"version": VERSION, "description": description, "extras": encoded}}


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def inference_session(model: Path, threads: int | None = None) -> Any:
    require_extra("onnxruntime", "onnx")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or usable_cores(), 3
    # Idle threads must not spin, because image decoding needs the cores between batches.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        raise UserError(f"ONNX Runtime cannot open {model}: {str(error).partition(chr(10))[0][:300]}") from None


class _Logits(Classifier):
    """A dummy head that returns ONNX Runtime's logits unchanged, so that `MappedHead` has a head to wrap."""

    def forward(self, features: Tensor, feature_map: Tensor) -> Output:
        return Output(features, features[:, :0], features[None])


class OnnxNetwork(Network):
    """A network that runs an ONNX file on the CPU. It returns logits, but no features."""

    def __init__(self, file: Path) -> None:
        session = inference_session(file)
        entries = session.get_modelmeta().custom_metadata_map
        if SCORING not in entries:
            raise UserError(f"{file} lacks what eval needs to know of its model. Export it again with this longtail.")
        header = json.loads(entries[SCORING])
        header["description"]["classes"] = json.loads(entries["classes"])
        metadata = validated(ModelMetadata, migrated_description(header, file))
        super().__init__(metadata.architecture, nn.Module(), _Logits())  # type: ignore[arg-type]
        self.metadata, self._session = metadata, session
        self.extras = safetensors.torch.load(base64.b64decode(header["extras"])) if "extras" in header else {}

    def forward(self, inputs: Tensor, blend: Blend | None = None) -> Output:
        if inputs.ndim == 5:
            return super().forward(inputs)
        (values,) = self._session.run(["logits"], {"images": self.normalised(inputs).contiguous().cpu().numpy()})
        logits = torch.from_numpy(values).to(inputs.device)
        return self.head(logits, logits)
