"""Running an exported ONNX or pt2 file behind the interface of a `Network`."""

import base64
import io
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from longtail.common.errors import UserError, require_extra
from longtail.common.files import file_sha256
from longtail.common.machine import usable_cores
from longtail.trainer.config.settings.base import Settings, validated
from longtail.trainer.evaluation.ood import Familiarity
from longtail.trainer.model.files import Tensors
from longtail.trainer.model.heads import Classifier, Output
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.migrations import VERSION, migrated_description
from longtail.trainer.model.network import Blend, Network

SCORING = "longtail"  # `eval` and `predict` read this key of the file's metadata.
PT2_METADATA = "longtail.json"


def scoring_entry(metadata: ModelMetadata, extras: Tensors) -> Settings:
    """Return the metadata that longtail needs to run an export, which must apply `metadata`'s temperature and prior.

    The architecture is replaced by a placeholder, because it may name the user's files.
    """
    built_in = {"model": "onnx", "model_options": {}, "network": {"name": "plain"}, "head": {"name": "linear"}}
    description = metadata.model_copy(update={"trained_head": None}).model_dump(mode="json", exclude={"classes"})
    description["architecture"] |= built_in | {"outputs": len(metadata.classes)}
    encoded = base64.b64encode(safetensors.torch.save(extras)).decode()
    return {SCORING: {"version": VERSION, "description": description, "extras": encoded}}


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def is_export(path: Path) -> bool:
    """Return whether `path` is a file for another runtime, which holds a whole graph."""
    return path.suffix.lower() in (".onnx", ".pt2") and path.is_file()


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
    """A dummy head that returns the graph's logits unchanged, so that `MappedHead` has a head to wrap."""

    def forward(self, features: Tensor, feature_map: Tensor) -> Output:
        return Output(features, features[:, :0], features[None])


class _OnnxGraph:
    def __init__(self, file: Path) -> None:
        # A session's threads do not survive a fork, so each process opens its own. The parent's is never freed in a
        # child, since that would wait for those threads.
        self._session_of = cache(lambda process: inference_session(file))
        session = self._session_of(os.getpid())
        self.about = {
            key: json.loads(text)
            for key, text in session.get_modelmeta().custom_metadata_map.items()
            if key in (SCORING, "classes")
        }
        self.outputs = [output.name for output in session.get_outputs()]

    def __call__(self, images: Tensor) -> Tensors:
        values = self._session_of(os.getpid()).run(self.outputs, {"images": images.cpu().numpy()})
        return {
            name: torch.from_numpy(value).to(images.device) for name, value in zip(self.outputs, values, strict=True)
        }


class _Pt2Graph:
    def __init__(self, file: Path, device: torch.device) -> None:
        entries = {PT2_METADATA: ""}
        try:
            program = torch.export.load(io.BytesIO(file.read_bytes()), extra_files=entries)
        except Exception as error:  # Torch raises many types of error for a damaged file.
            raise UserError(f"Torch cannot open {file}: {str(error).partition(chr(10))[0][:300]}") from None
        self.about, self.outputs = json.loads(entries[PT2_METADATA] or "{}"), program.call_spec.out_spec.context
        self._module = program.module().to(device)

    def __call__(self, images: Tensor) -> Tensors:
        return self._module(images)


class ExportedNetwork(Network):
    """A network that runs an ONNX file on the CPU, or a pt2 file on `device`.

    An export gives no features. Their place in the `Output` holds its `unfamiliar` flag, if it has one.
    """

    def __init__(self, file: Path, device: torch.device) -> None:
        graph = _OnnxGraph(file) if is_onnx(file) else _Pt2Graph(file, device)
        if SCORING not in graph.about:
            raise UserError(
                f"{file} lacks what longtail needs to know of its model. Export it again with this release."
            )
        header = graph.about[SCORING]
        header["description"]["classes"] = graph.about["classes"]
        metadata = validated(ModelMetadata, migrated_description(header, file))
        backbone: Any = nn.Module()
        backbone.width = int("unfamiliar" in graph.outputs)
        super().__init__(metadata.architecture, backbone, _Logits())
        self.metadata, self._graph = metadata, graph
        self.extras = safetensors.torch.load(base64.b64decode(header["extras"])) if "extras" in header else {}
        # This stands for the weights in the checksum that decides whether an output file may be continued.
        files = filter(Path.exists, (file, file.with_name(f"{file.name}.data")))
        self.register_buffer("checksum", torch.tensor(list("".join(map(file_sha256, files)).encode())))
        self.to(device)

    def forward(self, inputs: Tensor, blend: Blend | None = None) -> Output:
        if inputs.ndim == 5:
            return super().forward(inputs)
        outputs = self._graph(self.normalised(inputs).contiguous())
        output = self.head(outputs["logits"], outputs["logits"])
        return output._replace(features=outputs["unfamiliar"][:, None].float()) if self.backbone.width else output


class ExportedFlag(Familiarity):
    """Reads the `unfamiliar` flag that an `ExportedNetwork` has computed."""

    def forward(self, features: Tensor, pixels: Tensor) -> Tensor:
        return features[:, 0] > 0
