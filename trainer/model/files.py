"""Reading and writing models and checkpoints: safetensors with a versioned, checksummed JSON header."""

import errno
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import safetensors.torch
import torch
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.files import atomic_path, file_sha256
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.model.checkpoint_layout import (
    AVERAGE,
    HOOKS,
    WEIGHTS,
    checkpoint_files,
    with_prefix,
    without_prefix,
)
from longtail.trainer.model.checksums import tensors_checksum
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.migrations import VERSION, migrated_description
from longtail.trainer.model.network import Architecture, Network

EXTRAS = "longtail"  # This prefixes the tensors that describe a model, but are not its weights.
# the prefix of the extra tensors that hold a head's weights from before it was folded
TRAINED_HEAD_PREFIX = "trained_head/"
MODEL = "model.safetensors"
Tensors = dict[str, Tensor]
Result = TypeVar("Result")


class DamagedFile(UserError):
    pass


class NotAModel(UserError):
    """The file is undamaged but cannot be used as a model, for example a checkpoint without class names."""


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


def checkpoint_weights(path: Path, tensors: Tensors, description: Settings, averaged: bool) -> Tensors:
    """Return the network's weights from a checkpoint. Frozen weights that it omits are read from its base file.

    With `averaged` they are the moving-average weights, if the stage kept an average.
    """
    weights = without_prefix(tensors, WEIGHTS)
    if frozen := description.get("frozen"):
        if not (base_file := path.with_name(frozen["file"])).is_file():
            raise DamagedFile(f"{path} reads its frozen weights from {frozen['file']}, which must lie beside it.")
        base = checkpoint_weights(base_file, *read_tensors(base_file), averaged=True)
        borrowed = {name: base[name] for name in frozen["names"] if name in base}
        # The parent stage was retrained after this checkpoint was saved.
        if tensors_checksum(borrowed) != frozen["checksum"]:
            raise DamagedFile(f"{path} was not made from the weights that {frozen['file']} now holds.")
        weights |= borrowed
    return weights | without_prefix(without_prefix(tensors, HOOKS), AVERAGE) if averaged else weights


def model_file(run: Path) -> Path:
    """Return a finished run's model file, an unfinished run's latest checkpoint, or the path itself if it is a file."""
    return _model_files(run)[0]


def _model_files(run: Path) -> list[Path]:
    """Return the files that can be loaded as the model of `run`, in order of preference."""
    if run.is_file():
        return [run]
    # List the checkpoints before looking for the model file. A live run deletes checkpoints after writing its model, so
    # the opposite order could miss both.
    checkpoints = checkpoint_files(run)
    if (run / MODEL).is_file():
        return [run / MODEL]
    if not run.exists():
        raise UserError(f"{run} does not exist. Give a run's folder, a checkpoint or a model's file.")
    if not checkpoints:
        raise UserError(
            f"{run} has no {MODEL} and no checkpoint. A run saves its first after checkpoint_minutes, or when it stops."
        )
    return checkpoints


def read_latest(
    run: Path, read: Callable[[Path], Result], files: Callable[[Path], list[Path]] = _model_files
) -> Result:
    """Return `read(file)` for the first usable one of the run's `files`. It is safe while the run is training."""
    while True:
        errors: list[UserError] = []
        for file in files(run):
            try:
                return read(file)
            except (UserError, OSError, RuntimeError) as error:
                if not os.path.lexists(file):  # A live run has just deleted this checkpoint, so list the files again.
                    break
                if not isinstance(error, DamagedFile | NotAModel):
                    raise
                errors.append(error)
        else:
            raise errors[0]


def is_checkpoint(run: Path) -> bool:
    """Return whether `run` is a checkpoint, or a run that has only checkpoints so far."""
    return "progress" in read_latest(run, read_description)


def read_description(file: Path) -> Settings:
    """Read a file's description without its tensors, and therefore without verifying its checksum."""
    with _open_with_header(file) as (_, header):
        return migrated_description(header, file)


def is_saved_model(path: Path) -> bool:
    """Return whether `path` is a run's folder or a longtail model file, rather than another library's weights."""
    try:
        read_latest(path, read_description)
    except DamagedFile:
        return path.is_dir()
    return True


def weights_checksum(file: Path) -> str:
    """Return a checksum of a weights file. For a longtail model, this is the checksum stored in its header."""
    if not is_saved_model(file):
        return file_sha256(file)
    with _open_with_header(file) as (_, header):
        return str(header["checksum"])


class StoredModel(NamedTuple):
    metadata: ModelMetadata
    weights: Tensors
    extras: Tensors  # further tensors that are stored with the model, but are not network weights

    def network(self) -> Network:
        return restore_network(self.metadata.architecture, self.weights)

    def trained_head(self) -> tuple[Settings, Tensors]:
        """Return the head's settings and weights from before it was converted (folded) into one linear layer."""
        own = self.metadata.trained_head
        tensors, prefix = (self.extras, TRAINED_HEAD_PREFIX) if own else (self.weights, "head.")
        weights = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
        return own or self.metadata.architecture.head, weights


def model_bytes(network: Network, metadata: ModelMetadata, extras: Tensors | None = None) -> bytes:
    return safetensors.torch.save(
        *_prepare_for_saving(with_extras(network.state_dict(), extras or {}), metadata.model_dump(mode="json"))
    )


def save_model(path: Path, network: Network, metadata: ModelMetadata, extras: Tensors | None = None) -> None:
    write_model(path, StoredModel(metadata, network.state_dict(), extras or {}))


def write_model(path: Path, model: StoredModel) -> None:
    write_tensors(path, with_extras(model.weights, model.extras), model.metadata.model_dump(mode="json"))


def with_extras(tensors: Tensors, extras: Tensors) -> Tensors:
    return tensors | with_prefix(EXTRAS, extras)


def read_model(run: Path) -> StoredModel:
    """Read and verify the model of a finished or unfinished run, a checkpoint, or a model's file."""

    def read(file: Path) -> StoredModel:
        tensors, description = read_tensors(file)
        metadata, extras = _metadata(description, file), without_prefix(tensors, EXTRAS)
        if "progress" in description:
            return StoredModel(metadata, checkpoint_weights(file, tensors, description, averaged=True), extras)
        weights = {name: value for name, value in tensors.items() if not name.startswith(f"{EXTRAS}/")}
        return StoredModel(metadata, weights, extras)

    return read_latest(run, read)


def read_extras(run: Path) -> Tensors:
    """Read only a model's extra (non-weight) tensors. The checksum covers the whole file, so it is not verified."""

    def read(path: Path) -> Tensors:
        with _open_with_header(path) as (file, _):
            names = [name for name in file.keys() if name.startswith(f"{EXTRAS}/")]  # noqa: SIM118 (not a dictionary)
            return without_prefix({name: file.get_tensor(name).clone() for name in names}, EXTRAS)

    return read_latest(run, read)


def read_metadata(run: Path) -> ModelMetadata:
    """Read a model's metadata without reading its tensors."""
    return read_latest(run, lambda file: _metadata(read_description(file), file))


def _metadata(description: Settings, file: Path) -> ModelMetadata:
    if "classes" in description:
        return ModelMetadata.model_validate(description)
    if "progress" not in description:
        raise NotAModel(f"{file} is neither a model nor a checkpoint. Give the run's folder.")
    if description["metadata"] is None:
        raise NotAModel(
            f"{file} names no classes: its stage learns another task, or a release before 0.4 saved it. "
            "Continue the run, and use a later checkpoint."
        )
    return ModelMetadata.model_validate(description["metadata"])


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
