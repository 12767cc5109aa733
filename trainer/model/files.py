"""Reading and writing models and checkpoints: safetensors with a versioned, checksummed JSON header."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.files import atomic_path, file_sha256
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.model.checksums import tensors_checksum
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.migrations import VERSION, migrated_description
from longtail.trainer.model.network import Architecture, Network

EXTRAS_PREFIX = "longtail/"
TRAINED_HEAD_PREFIX = "trained_head/"  # among the extras
MODEL = "model.safetensors"
Tensors = dict[str, Tensor]


class DamagedFile(UserError):
    pass


def write_tensors(path: Path, tensors: Tensors, description: Settings) -> None:
    copies, header = _prepare_for_saving(tensors, description)
    with atomic_path(path) as temporary:
        mode = temporary.stat().st_mode
        try:
            safetensors.torch.save_file(copies, temporary, header)
        except safetensors.SafetensorError as error:  # The disk may be full, for example.
            raise OSError(errno.EIO, str(error)) from None
        temporary.chmod(mode)  # Safetensors makes the file readable only by its owner.


def _prepare_for_saving(tensors: Tensors, description: Settings) -> tuple[Tensors, dict[str, str]]:
    """Return contiguous copies of the tensors, and the header. Safetensors refuses shared or strided tensors."""
    layout = torch.contiguous_format
    copies = {name: tensor.detach().to("cpu", copy=True, memory_format=layout) for name, tensor in tensors.items()}
    header = {"version": VERSION, "checksum": tensors_checksum(copies, description), "description": description}
    return copies, {"longtail": json.dumps(header)}


@contextmanager
def _open_with_header(path: Path) -> Iterator[tuple[Any, Settings]]:
    """Open the file and parse its header, without reading any tensor."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file, json.loads((file.metadata() or {})["longtail"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        if path.suffix.lower() in (".onnx", ".pt2"):
            raise DamagedFile(
                f"{path} is an export for another runtime. Give the run's folder, or an export in safetensors."
            ) from None
        raise DamagedFile(f"{path} is damaged, or was not written by longtail.") from None


def read_tensors(path: Path) -> tuple[Tensors, Settings]:
    with _open_with_header(path) as (file, header):
        description = migrated_description(header, path)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dictionary)
        if tensors_checksum(tensors, header["description"]) != header["checksum"]:
            raise ValueError
    return tensors, description


def is_whole(path: Path) -> bool:
    try:
        read_tensors(path)
    except (DamagedFile, FileNotFoundError):
        return False
    return True


def model_file(run: Path) -> Path:
    """Return the model file in a run's folder, or the path itself if it is a file."""
    if run.is_file():
        return run
    if (run / MODEL).is_file():
        return run / MODEL
    if not run.exists():
        raise UserError(f"{run} does not exist. Give the folder of a finished run.")
    raise UserError(f"{run} has no {MODEL}. If the run is unfinished, its command continues it.")


def is_saved_model(path: Path) -> bool:
    """Return whether this is a run's folder or a longtail model, rather than another library's weights."""
    try:
        with _open_with_header(model_file(path)):
            return True
    except DamagedFile:
        return path.is_dir()


def weights_checksum(file: Path) -> str:
    """Return a checksum of a weights file. A longtail model has one in its header, which is verified on loading."""
    if not is_saved_model(file):
        return file_sha256(file)
    with _open_with_header(file) as (_, header):
        return str(header["checksum"])


class StoredModel(NamedTuple):
    metadata: ModelMetadata
    weights: Tensors
    extras: Tensors  # These tensors describe the model, but are not weights.

    def network(self) -> Network:
        return restore_network(self.metadata.architecture, self.weights)

    def trained_head(self) -> tuple[Settings, Tensors]:
        """Return the head's settings and weights as they were trained, before it was folded into a linear layer."""
        own = self.metadata.trained_head
        tensors, prefix = (self.extras, TRAINED_HEAD_PREFIX) if own else (self.weights, "head.")
        weights = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
        return own or self.metadata.architecture.head, weights


def model_bytes(network: Network, metadata: ModelMetadata, extras: Tensors | None = None) -> bytes:
    return safetensors.torch.save(
        *_prepare_for_saving(_model_tensors(network, extras), metadata.model_dump(mode="json"))
    )


def save_model(path: Path, network: Network, metadata: ModelMetadata, extras: Tensors | None = None) -> None:
    write_tensors(path, _model_tensors(network, extras), metadata.model_dump(mode="json"))


def _model_tensors(network: Network, extras: Tensors | None) -> Tensors:
    return network.state_dict() | {EXTRAS_PREFIX + name: value for name, value in (extras or {}).items()}


def read_model(run: Path) -> StoredModel:
    tensors, description = read_tensors(model_file(run))
    names = [name for name in tensors if name.startswith(EXTRAS_PREFIX)]
    extras = {name.removeprefix(EXTRAS_PREFIX): tensors.pop(name) for name in names}
    return StoredModel(_metadata(description, run), tensors, extras)


def read_extras(run: Path) -> Tensors:
    """Read a model's extras without its weights, and therefore without verifying the file's checksum."""
    with _open_with_header(model_file(run)) as (file, _):
        names = [name for name in file.keys() if name.startswith(EXTRAS_PREFIX)]  # noqa: SIM118 (not a dictionary)
        return {name.removeprefix(EXTRAS_PREFIX): file.get_tensor(name).clone() for name in names}


def read_metadata(run: Path) -> ModelMetadata:
    """Read a model's metadata without reading its tensors."""
    with _open_with_header(file := model_file(run)) as (_, header):
        return _metadata(migrated_description(header, file), run)


def _metadata(description: Settings, run: Path) -> ModelMetadata:
    if "classes" not in description:
        raise UserError(f"{run} is a checkpoint, not a model. Give the run's folder.")
    return ModelMetadata.model_validate(description)


def load_model(run: Path) -> tuple[Network, ModelMetadata]:
    stored = read_model(run)
    return stored.network(), stored.metadata


def restore_network(architecture: Architecture, tensors: Tensors) -> Network:
    network = Network.untrained(architecture)
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[5:])[:300]
        raise UserError(f"The stored weights do not fit {architecture.model} as it is built now: {cause}") from None
    return network.eval()
