"""Training images that a run generates, as in CAM-based sampling. They are stored as tars in the run's folder."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.common.files import atomic_writer, read_json, write_json
from longtail.data_prep.dataset.manifest import INDEX_ROW
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.data_prep.images.decode import RegularImage
from longtail.data_prep.sharding.tar_writer import tar_writer

COMPLETE = "parts.json"
IMAGES_PER_PART = 512


class GeneratedImages:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, part: int) -> bool:
        return self._path(part, "npy").exists()

    def write(self, part: int, images: Iterable[tuple[RegularImage, int, str]]) -> None:
        """Write one tar of (image, class id, source) samples. Its index is written last, and marks it as complete."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with tar_writer(self._path(part, "tar")) as writer:
            for key, (image, label, source) in enumerate(images):
                writer.add(key, image, label, source)
        index = writer.index
        index["shard"] = part
        with atomic_writer(self._path(part, "npy")) as file:
            np.save(file, index)

    def complete(self, parts: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / COMPLETE, {"parts": parts})

    def store(self) -> ImageStore:
        if not (self.folder / COMPLETE).exists():
            raise UserError(
                f"{self.folder} is gone. Delete checkpoints/*-{self.folder.name}.end.safetensors to make it again."
            )
        parts = range(read_json(self.folder / COMPLETE)["parts"])
        index = np.concatenate([np.empty(0, INDEX_ROW), *(np.load(self._path(part, "npy")) for part in parts)])
        return ImageStore([self._path(part, "tar") for part in parts], index)

    def _path(self, part: int, suffix: str) -> Path:
        return self.folder / f"part-{part:06d}.{suffix}"
