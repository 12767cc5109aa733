"""Using a trained model from Python."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, digest, local_path
from longtail.common.machine import usable_cores
from longtail.common.text import clipped
from longtail.data_prep.dataset.manifest import Reject
from longtail.data_prep.images.circumstances import with_exif
from longtail.data_prep.images.decode import BadImage, regular_pixels
from longtail.data_prep.images.identity import image_id
from longtail.data_prep.images.perceptual_hash import signature_of
from longtail.trainer.config.settings.user_code import Code
from longtail.trainer.data.views import evaluation_view
from longtail.trainer.distributed.devices import use_cuda
from longtail.trainer.distributed.precision import faster_half_type
from longtail.trainer.evaluation.checklist import Checklist
from longtail.trainer.evaluation.context import open_context
from longtail.trainer.evaluation.priors import PriorChoice, choose_prior
from longtail.trainer.evaluation.readout import Readout, answering
from longtail.trainer.inference.exported_network import is_export, is_onnx
from longtail.trainer.inference.inputs import Images, Input, StoredImage, check_count, named_inputs
from longtail.trainer.inference.loading import load_to_predict
from longtail.trainer.inference.pooled_outputs import pooled_outputs
from longtail.trainer.inference.streaming import (
    Decoded,
    Outputs,
    batch_size_for,
    decode_in_threads,
    feature_store_for,
    stream_outputs,
)
from longtail.trainer.model.checksums import tensors_checksum
from longtail.trainer.model.user_backbone import allow_code

COLUMNS = ("path", "label", "probability", "prior", "unfamiliar")
NOT_FINITE = "the model's output for it is not finite"


class _PredictionFields(NamedTuple):
    path: str
    label: str
    probability: float
    prior: str


class Prediction(_PredictionFields):
    """One predicted class for one image. It unpacks as `path, label, probability, prior`.

    Attributes:
        path: The image's file. An image in memory is named by its position in the call, as `<image 0>`.
        label: The class's name.
        probability: From 0 to 1, under `prior`.
        prior: The class prior assumed: `balanced`, `train`, `other`, `unknown`, or the name of the user's prior.
        unfamiliar: Whether the image is unlike the training images. None if the model cannot tell.
        rank: If a `confidence` was set, the taxonomic rank of `label`, such as `genus`. It is `none` if no rank reaches
            the confidence; `label` is then empty, and `probability` is that of the likeliest class.
    """

    unfamiliar: bool | None
    rank: str | None

    def __new__(
        cls,
        path: str,
        label: str,
        probability: float,
        prior: str,
        unfamiliar: bool | None = None,
        rank: str | None = None,
    ) -> Self:
        prediction = super().__new__(cls, path, label, probability, prior)
        prediction.unfamiliar, prediction.rank = unfamiliar, rank
        return prediction

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | {"unfamiliar": self.unfamiliar} | ({"rank": self.rank} if self.rank else {})

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**(self._asdict() | changes))

    def __repr__(self) -> str:
        return f"Prediction({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"


class Predictor:
    """A trained model, ready to classify images. It is safe to use from several threads, and after a fork.

    Each image is preprocessed as it would be by `shard` and `eval`. Its prediction does not depend on the other images
    in the batch.

    Args:
        run: A finished run or its folder, or a model in safetensors, ONNX or pt2. Opening a pt2 file can run code in
            it, so give only one that you trust.
        prior: The class distribution to assume: "balanced", "train", the path of a table of class names and counts or
            shares, or a dictionary of them. By default, the distribution that the model has learnt.
        device: Such as "cpu" or "cuda:1". By default a GPU if there is one.
        code: The Python files, classes, functions or modules that define the model's backbone or head, if you wrote
            them. Files are executed.
        precision: "fp32" matches `eval` and exported models. "half" runs the backbone in 16 bits where that is faster.
            It pads every batch to full size, so use it only for many images at a time.
        taxonomy: A table with a row for each class and a column for each higher rank, such as genus or family. By
            default, the taxonomy stored in the model.
        confidence: Predict the most specific taxonomic rank whose probability reaches this, or nothing if none does.
        only: The path of a checklist of species or higher taxa, or a list of their names. No other class is predicted.
        context: A file from `longtail.context`. It is applied with the place and date in each photo's EXIF data.

    Attributes:
        columns: The columns of an output file, each an attribute of `Prediction`.
        classes: The names of the classes that the model can predict.
        prior: The name of the prior that the probabilities assume.
        expects_crops: Whether the model was trained on crops. `longtail.predict` can cut them from frames.
        tells_unfamiliar: Whether the model can flag images that are unlike its training images.

    Raises:
        UserError: The model or the prior cannot be read, the model needs code that was not given, or `prior` is given
            but the model's own prior is unknown.
    """

    def __init__(
        self,
        run: AnyPath,
        prior: PriorChoice = None,
        device: str | None = None,
        code: Iterable[Code] = (),
        precision: str = "fp32",
        taxonomy: AnyPath | None = None,
        confidence: float | None = None,
        only: Checklist | None = None,
        context: AnyPath | None = None,
    ) -> None:
        if precision not in ("fp32", "half"):
            raise UserError(f"precision must be 'fp32' or 'half', not {precision!r}.")
        if "OMP_NUM_THREADS" not in os.environ:  # By default torch uses every core, even beyond a container's quota.
            torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        _use_one_thread_after_forks()
        file = local_path(run, "The run")
        self.is_export = is_export(file)
        if self.is_export and (code or precision != "fp32" or (is_onnx(file) and device not in (None, "cpu"))):
            raise UserError(
                f"{file} holds a finished graph, on which --code and --precision would have no effect. An ONNX file "
                "also runs only on the CPU here. Leave those options out, or give the run's folder."
            )
        self.device = _usable_device(device or ("cuda" if not is_onnx(file) and use_cuda() else "cpu"))
        allow_code(code)
        self.network, metadata, familiarity = load_to_predict(file, self.device)
        self.metadata, self.classes = answering(metadata, taxonomy, confidence, only), metadata.output_classes
        self.readout = Readout(self.metadata, choose_prior(prior, self.metadata)).to(self.device)
        self.prior = self.readout.prior_name
        self.context = None if context is None else open_context(context, self.metadata)
        self.expects_crops = self.metadata.decoding.box_margin is not None
        self.tells_unfamiliar = familiarity is not None
        self._answers = self.readout.answers() if self.metadata.confidence else []
        self.columns: tuple[str, ...] = (*COLUMNS, "rank") if self._answers else COLUMNS
        self.precision, self.network.autocast = precision, None
        if precision == "half":
            self.network.autocast = faster_half_type(self.device, self.network.architecture.model)
        self._familiarity = familiarity

    def predict(self, paths: Images, top_k: int = 1, pool: bool = False) -> list[Prediction]:
        """Return the likeliest classes of each image.

        Args:
            paths: An image, or any iterable of them. Each is a path, a file's bytes, a PIL image, or a uint8 array of
                height × width × 3 in RGB order. A folder stands for every image below it.
            top_k: How many classes to give for each image.
            pool: Give one prediction for all the images together, such as the photos of one observation. Its `path` is
                that of the first image.

        Returns:
            `top_k` rows for each image, in the order of the images, the likeliest class first.

        Raises:
            UserError: An image cannot be read.
        """
        inputs = list(named_inputs(paths)) if pool else []
        answers = self.answers(inputs, top_k, group_sizes=[len(inputs)]) if pool else self.stream(paths, top_k)
        return [prediction for answer in answers for prediction in _raise_if_rejected(answer)]

    def stream(self, paths: Images, top_k: int = 1) -> Iterator[list[Prediction] | Reject]:
        """Predict any number of images, holding one batch at a time. A bad image does not raise an error.

        Yields:
            For each image in turn, its `top_k` rows, or a `Reject` with its `source` and the `reason`.
        """
        return self.answers(named_inputs(paths), top_k)

    def embed(self, images: Images) -> np.ndarray:
        """Return the backbone's features, as a float32 array of images × width.

        Args:
            images: As for `predict`.

        Raises:
            UserError: An image cannot be read.
        """
        self.check_has_features()
        rows = [np.empty((0, self.network.backbone.width), np.float32)]
        for outputs in self.outputs(named_inputs(images), signed=False):
            for reject in outputs.rejects.values():
                _raise_if_rejected(reject)
            rows.append(outputs.features.cpu().numpy())
        return np.concatenate(rows[1:] or rows)

    def check_has_features(self) -> None:
        if self.is_export:
            raise UserError(
                "An ONNX or pt2 file gives no features. Give the run's folder, or an export in safetensors."
            )

    def check_top_k(self, top_k: int) -> None:
        check_count(top_k, "top_k")
        if top_k > 1 and self._answers:
            raise UserError("With --confidence each image gets one answer. Leave out --top-k.")

    def identity(self) -> dict[str, str]:
        """Return hashes of everything that affects the predictions. An output file resumes only if they match."""
        metadata = self.metadata
        identity = {
            "model": tensors_checksum(self.network.state_dict(), metadata.classes),
            "prior": tensors_checksum({"shift": self.readout.shift}, self.prior),
            "precision": self.precision,
        }
        # Settings at their defaults are left out, so that adding one does not invalidate existing files.
        used = metadata.model_dump(
            include={"temperature", "taxonomy", "confidence", "checklist"}, exclude_defaults=True
        )
        if self.context:
            identity["context"] = self.context.checksum
        return identity | {name: digest(value) for name, value in used.items()}

    def outputs(self, inputs: Iterable[Input], bulk: bool = False, signed: bool = True) -> Iterator[Outputs]:
        """Yield the features and logits of one batch at a time.

        Args:
            bulk: Decode upcoming batches while the model runs, and use the on-disk feature cache.
            signed: Also compute each image's perceptual hash.
        """
        decode = partial(self._decode_or_reject, signed=signed)
        with (
            feature_store_for(self.network) if bulk and not self.is_export else nullcontext() as store,
            closing(decode_in_threads(decode, inputs, batch_size_for(self.network), prefetch=bulk)) as images,
        ):
            yield from stream_outputs(self.network, images, self._familiarity, store)

    def answers(
        self, inputs: Iterable[Input], top_k: int, bulk: bool = False, group_sizes: Iterable[int] | None = None
    ) -> Iterator[list[Prediction] | Reject]:
        """Like `stream`, but for `Input` objects. `bulk` turns on prefetching and the on-disk feature cache.

        With `group_sizes`, consecutive inputs are split into groups of these sizes, and each group gets one prediction.
        """
        self.check_top_k(top_k)
        held: list[list[Prediction] | Reject] = []
        batches = self.outputs(inputs, bulk, signed=False)
        for outputs in batches if group_sizes is None else pooled_outputs(batches, group_sizes):
            # Yield one batch late, so that the caller writes the previous batch while the GPU computes this one.
            yield from held
            ranked, count = self._ranked(outputs, top_k), len(outputs.images) + len(outputs.rejects)
            held = [outputs.rejects.get(at) or next(ranked) for at in range(count)]
            if not bulk:
                yield from held
                held = []
        yield from held

    def _ranked(self, outputs: Outputs, top_k: int) -> Iterator[list[Prediction] | Reject]:
        circumstances = [image.circumstances for image in outputs.images]
        names, logits = (
            outputs.names,
            self.readout(outputs.logits, self.context.terms(circumstances) if self.context else None),
        )
        flags = [None] * len(names) if outputs.unfamiliar is None else outputs.unfamiliar.tolist()
        if self._answers:
            best, probabilities = (column[:, None] for column in self.readout.answer(logits.softmax(1)))
        else:
            # Rank by logits, because tiny probabilities all round to 0.
            best = logits.topk(min(top_k, self.readout.possible_classes)).indices
            probabilities = logits.softmax(1).gather(1, best)
        rows = best.tolist(), probabilities.tolist(), logits.isfinite().all(1).tolist()
        for name, flag, labels, values, is_finite in zip(names, flags, *rows, strict=True):
            answers = (self._answers[at] if self._answers else (self.classes[at], None) for at in labels)
            ranked = zip(answers, values, strict=True)
            predictions = [Prediction(name, label, value, self.prior, flag, rank) for (label, rank), value in ranked]
            yield predictions if is_finite else Reject(source=name, reason=NOT_FINITE)

    def _decode(self, image: Input, signed: bool = False) -> Decoded:
        metadata, architecture = self.metadata, self.metadata.architecture
        file_id, circumstances = 0, image.circumstances
        if isinstance(image.image, StoredImage):
            pixels, content = image.image.pixels(), image.image.content
        else:
            data = image.file_bytes()
            regular, pixels = regular_pixels(
                data, metadata.short_side, metadata.white_level, metadata.decoding, image.box
            )
            content, file_id = regular.content, image_id(data) if signed else 0
            if self.context:  # Read the EXIF data from the original input, since re-encoding a PIL image drops it.
                circumstances = with_exif(circumstances, image.image if isinstance(image.image, Image.Image) else data)
        view = evaluation_view(pixels, architecture.image_size, architecture.preprocessing)
        return Decoded(
            image.name, view, content, signature_of(pixels).tobytes() if signed else b"", file_id, circumstances
        )

    def _decode_or_reject(self, image: Input, signed: bool) -> Decoded | Reject:
        try:
            return self._decode(image, signed)
        except BadImage as reason:
            return Reject(source=image.name, reason=str(reason))


@cache
def _use_one_thread_after_forks() -> None:
    """OpenMP's threads do not survive a fork, and a child that used them would wait for ever."""
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def _usable_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UserError(f"device={name!r} cannot be used: {clipped(str(error), 200)}") from None


def _raise_if_rejected(answer: Any) -> Any:
    if isinstance(answer, Reject):
        raise UserError(f"{answer.source}: {answer.reason}")
    return answer
