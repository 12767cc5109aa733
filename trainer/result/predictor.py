"""Using a trained model from Python."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.common.machine import usable_cores
from longtail.common.terminal import progress
from longtail.data_prep.images import BadImage, decode, read_image_file, regularise
from longtail.data_prep.manifest import Reject
from longtail.data_prep.sources.folders import ImageWalk
from longtail.trainer.evaluation.priors import PRIORS, Prior, logit_shift, prior_name
from longtail.trainer.load.views import centre_view
from longtail.trainer.model.files import load_model

BATCH_SIZE = 32
Paths = Iterable[Path | str] | Path | str


class Prediction(NamedTuple):
    path: str
    label: str
    probability: float
    prior: str


class Predictor:
    """The model of a finished run, or an exported safetensors file."""

    def __init__(self, run: Path | str, prior: Prior | None = None, device: str | None = None) -> None:
        if prior not in (None, *PRIORS):
            raise UserError(f"The prior must be 'balanced' or 'train', not '{prior}'.")
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        network, self.metadata = load_model(Path(run))
        self.network = network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.classes = self.metadata.output_classes
        self.prior = prior or prior_name(self.metadata)
        self._shift = torch.from_numpy(logit_shift(self.metadata, prior)).to(self.device)

    def predict(self, paths: Paths, top_k: int = 1) -> list[Prediction]:
        """The `top_k` likeliest classes of each image, in order. A folder stands for every image below it."""
        predictions, rejected = self.predict_all(paths, top_k)
        if rejected:
            raise UserError(f"{rejected[0].source}: {rejected[0].reason}")
        return predictions

    def predict_all(self, paths: Paths, top_k: int = 1) -> tuple[list[Prediction], list[Reject]]:
        """As `predict`, but an unreadable image is returned, not raised."""
        files = list(_image_files(paths))
        top_k = min(top_k, int(np.count_nonzero(self.metadata.train_counts)))
        predictions, rejected = [], []
        with ThreadPoolExecutor(usable_cores()) as pool, progress("Predicting", len(files)) as advance:
            for start in range(0, len(files), BATCH_SIZE):
                batch = files[start : start + BATCH_SIZE]
                views = list(pool.map(self._view_or_reject, batch))
                rejected += [view for view in views if isinstance(view, Reject)]
                sound = [(file, view) for file, view in zip(batch, views, strict=True) if not isinstance(view, Reject)]
                if sound:
                    best = self.probabilities(np.stack([view for _, view in sound])).topk(top_k)
                    for (file, _), values, labels in zip(
                        sound, best.values.tolist(), best.indices.tolist(), strict=True
                    ):
                        ranked = zip(labels, values, strict=True)
                        predictions += [
                            Prediction(str(file), self.classes[y], value, self.prior) for y, value in ranked
                        ]
                advance(len(batch))
        return predictions, rejected

    def view(self, data: bytes) -> np.ndarray:
        """An image file's bytes as the model sees them: exactly what sharding and then evaluation would give."""
        pixels, architecture = decode(regularise(data, self.metadata.short_side).data), self.metadata.architecture
        return centre_view(pixels, architecture.image_size, architecture.preprocessing)

    @torch.no_grad()
    def probabilities(self, views: np.ndarray) -> torch.Tensor:
        """For each of a stack of views, the probability of each of `classes`."""
        logits = self.network(torch.from_numpy(views).to(self.device).permute(0, 3, 1, 2)).logits
        return (logits + self._shift).softmax(1).cpu()

    def _view_or_reject(self, file: Path) -> np.ndarray | Reject:
        try:
            return self.view(read_image_file(file))
        except BadImage as reason:
            return Reject(source=str(file), reason=str(reason))


def _image_files(paths: Paths) -> Iterator[Path]:
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        files = list(ImageWalk().images(path)) if path.is_dir() else [path]
        if not files:
            raise UserError(f"{path} holds no images.")
        yield from files
