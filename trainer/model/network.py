"""A backbone and a head, from pixels to logits."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longtail.trainer.config.settings.base import Settings, Strict
from longtail.trainer.config.settings.components import build_component
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.model.backbones import Backbone, build_backbone
from longtail.trainer.model.branches import forks
from longtail.trainer.model.heads import Classifier, Head, Output
from longtail.trainer.model.layers import with_layers
from longtail.trainer.model.normalising import gain_and_shift, normalised
from longtail.trainer.model.structures import Structure

# the place where BBN mixes: after an image and its partner have each passed through their own branch
BRANCHES = "branches"
LARGEST_UNFUSED_SIDE = 256  # above this image size, unfused attention takes too much memory for its attention maps


class Architecture(Strict):
    model: str
    model_options: Settings = {}
    layers: int = 1
    network: Settings = {"name": "plain"}
    norm: str
    image_size: int
    preprocessing: Preprocessing
    head: Settings
    outputs: int


class Blend(NamedTuple):
    """Applies a mixing function, such as mixup, to the activations at `place`. Rows 2i and 2i+1 are mixed."""

    place: str
    mix: Callable[[Tensor, Tensor, Tensor], Tensor]
    choices: Tensor
    is_mutual: bool = True  # if true, each row of a pair is mixed with the other; if false, the pair becomes one row

    def __call__(self, values: Tensor) -> Tensor:
        if self.is_mutual:
            return self.mix(values, values.unflatten(0, (-1, 2)).flip(1).flatten(0, 1), self.choices)
        return self.mix(values[0::2], values[1::2], self.choices)


class StageBlender:
    """A forward hook for manifold mixup, which does nothing while `blend` is None.

    It stays registered, because a compiled backbone does not notice when hooks are added or removed.
    """

    blend: Blend | None = None

    def __call__(self, module: nn.Module, inputs: object, result: Tensor) -> Tensor:
        return self.blend(result) if self.blend else result


class Network(nn.Module):
    gain: Tensor
    shift: Tensor

    def __init__(self, architecture: Architecture, backbone: Backbone, head: Classifier) -> None:
        super().__init__()
        self.architecture, self.backbone, self.head = architecture, backbone, head
        self.autocast: torch.dtype | None = None
        # The backbone runs compiled only in this mode, so that validation needs no graphs of its own.
        self.compiled_mode: Literal["train", "eval"] | None = None
        self._blenders: dict[str, StageBlender] = {}
        self._forks = forks(backbone)
        self._attentions: list[Any] = [module for module in backbone.modules() if getattr(module, "fused_attn", False)]
        gain, shift = gain_and_shift(architecture.preprocessing)
        self.register_buffer("gain", gain, persistent=False)
        self.register_buffer("shift", shift, persistent=False)

    @classmethod
    def untrained(cls, architecture: Architecture) -> "Network":
        backbone = build_backbone(
            architecture.model, architecture.norm, architecture.image_size, **architecture.model_options
        )
        backbone = with_layers(backbone, architecture.layers, architecture.image_size)
        backbone = build_component(Structure, architecture.network, "network").build(backbone)
        head = build_component(Head, architecture.head, "head").build(backbone, architecture.outputs, None)
        return cls(architecture, backbone, head)

    def normalised(self, pixels: Tensor) -> Tensor:
        """Normalise pixel values in 0 to 255 by the mean and standard deviation.

        This is done here and not in the loader, so that a teacher with other statistics can use the student's batch.
        """
        return normalised(pixels, self.gain, self.shift)

    def teach(self, pixels: Tensor, blend: Blend | None = None) -> Output:
        """Run as a teacher: resize the student's batch to this network's image size, and call `forward`."""
        size = self.architecture.image_size
        if pixels.shape[-1] != size:
            images = pixels.to(self.gain.dtype, memory_format=torch.channels_last)
            pixels = F.interpolate(images, (size, size), mode="bilinear", antialias=True)
        return self(pixels, blend)

    def forward(self, inputs: Tensor, blend: Blend | None = None) -> Output:
        """Classify images (4-D), several crops per image to average over (5-D), or precomputed features (2-D)."""
        if inputs.ndim == 5:
            crops, by_image = self(inputs.flatten(0, 1)), (-1, inputs.shape[1])
            logits, features = (values.unflatten(0, by_image).mean(1) for values in (crops.logits, crops.features))
            return crops._replace(logits=logits, features=features, heads=crops.heads.unflatten(1, by_image).mean(2))
        if inputs.ndim == 2:
            return self.head(inputs, inputs[:, :, None, None])

        def at(place: str, values: Tensor) -> Tensor:
            return blend(values) if blend and blend.place == place else values

        with self._backbone_precision(inputs), ExitStack() as stack:
            if blend and blend.place.startswith("stage"):
                blender = self._blender(blend.place)
                blender.blend = blend
                stack.callback(setattr, blender, "blend", None)
            images = at("input", self.normalised(inputs))
            if blend and blend.place == BRANCHES:
                features = blend(self._features_by_branch(images))
                feature_map = features[:, :, None, None]
            else:
                feature_map = self._feature_map(images)
                features = at("features", self.backbone.pool(feature_map)).to(self.gain.dtype)
        if self.head.reads_map and self.backbone.pools_by_mean:
            output = self.head(features, at("features", feature_map).to(features.dtype))
        else:
            output = self.head(features, features[:, :, None, None])
        # A user's head may return its own features for the loss, but evaluation needs the backbone's features.
        if not self.training:
            output = output._replace(features=features)
        if blend and blend.place == "logits":
            return output._replace(
                logits=blend(output.logits), heads=torch.stack([blend(head) for head in output.heads])
            )
        return output

    def features(self, pixels: Tensor) -> Tensor:
        """Return the backbone's pooled features (images × width), without running the head."""
        with self._backbone_precision(pixels):
            return self.backbone.pool(self.backbone(self.normalised(pixels))).to(self.gain.dtype)

    def _feature_map(self, images: Tensor) -> Tensor:
        if self.compiled_mode == ("train" if self.training else "eval"):
            return _compiled_call()(self.backbone, images)
        return self.backbone(images)

    def _backbone_precision(self, pixels: Tensor) -> AbstractContextManager[object]:
        """Return the autocast context for the backbone. The head and the loss run outside it, in float32.

        Autocast's weight cache is turned off, because it does not work with CUDA graphs.
        """
        # On a CPU in bf16, torch's fused attention takes two to six times as long as two plain matrix multiplications.
        is_slower = self.autocast is not None and pixels.is_cpu and pixels.shape[-1] <= LARGEST_UNFUSED_SIDE
        for attention in self._attentions:
            attention.fused_attn = not is_slower
        return (
            torch.autocast(pixels.device.type, self.autocast, cache_enabled=False) if self.autocast else nullcontext()
        )

    def _features_by_branch(self, images: Tensor) -> Tensor:
        """Run even rows through branch 0 and odd rows through branch 1, and return the features in row order.

        Each branch gets a separate forward pass, so batch norm computes separate statistics for each.
        """
        features = []
        for branch in range(2):
            with self._forks[0].only(branch):
                own = images[branch::2].contiguous(memory_format=torch.channels_last)
                features.append(self.backbone.pool(self._feature_map(own)))
        return torch.stack(features, dim=1).flatten(0, 1).to(self.gain.dtype)

    def _blender(self, place: str) -> StageBlender:
        if place not in self._blenders:
            self._blenders[place] = StageBlender()
            stage = self.backbone.net.get_submodule(self.backbone.stage_names[int(place.removeprefix("stage")) - 1])
            stage.register_forward_hook(self._blenders[place])
        return self._blenders[place]

    def adapter_parameter_names(self) -> set[str]:
        return build_component(Structure, self.architecture.network, "network").adapter_parameters(self)

    def start_training(self, update_bn: bool) -> None:
        self.train()
        for module in self.backbone.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.train(update_bn)


@cache
def _compiled_call() -> Callable[[Backbone, Tensor], Tensor]:
    """Return a compiled function that runs a backbone. Copies of one backbone share its graph."""

    def call(backbone: Backbone, images: Tensor) -> Tensor:
        return backbone(images)

    # With `fallback_random`, dropout draws the same masks as in eager mode, so that the two can be compared.
    return torch.compile(call, dynamic=False, options={"fallback_random": True})


@contextmanager
def exact_float32(network: Network) -> Iterator[None]:
    """Turn off autocast, and the TF32 arithmetic that cuDNN uses for convolutions by default."""
    backends: Any = torch.backends
    operations = (
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    )
    with ExitStack() as restore:
        restore.callback(setattr, network, "autocast", network.autocast)
        for operation in operations:
            restore.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # Torch also has legacy TF32 flags, and reading such a flag raises an error if it disagrees with
        # `fp32_precision`. So set the legacy flags too, unless they already disagree, to keep them readable for other
        # code.
        with suppress(RuntimeError):
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        network.autocast = None
        for operation in operations:
            operation.fp32_precision = "ieee"
        yield
