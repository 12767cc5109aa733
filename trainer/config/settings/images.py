"""The settings for augmenting and preprocessing images."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from longtail.trainer.config.settings.base import Proportion, Strict

MAX_MAGNITUDE = 30


class Augment(Strict):
    """The random changes to a training image, in the order in which they apply. See docs/images.md."""

    crop: Literal["resized", "window", "pad", "affine"] = "resized"
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    padding: NonNegativeInt = 4
    # The ranges for `crop: affine`. `shift`, `shear` and `stretch` are drawn uniformly from [-value, value].
    zoom: tuple[PositiveFloat, PositiveFloat] = (0.85, 1.4)  # the smallest and the largest factor
    shift: Proportion = 0.1  # as a fraction of the side
    shear: Proportion = 0.15
    stretch: Proportion = 0.12  # the logarithm of the change in aspect ratio
    mirror: bool = True
    vertical_flip: bool = False
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0  # in degrees, clockwise or anticlockwise
    autoaugment: Literal["cifar", "imagenet"] | None = None
    randaugment_ops: NonNegativeInt = 0
    randaugment_magnitude: Annotated[int, Field(ge=0, le=MAX_MAGNITUDE)] = 9
    randaugment_deviation: NonNegativeFloat = 0.0
    jitter: Proportion = 0.0
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0  # as a fraction of the colour wheel, in either direction
    jitter_probability: Proportion = 1.0
    # The ranges of a linear colour transform. Each amount is drawn uniformly from [-value, value].
    saturation: NonNegativeFloat = 0.0  # the logarithm of the factor
    contrast: NonNegativeFloat = 0.0  # the logarithm of the factor
    brightness: Proportion = 0.0  # an offset added to all three channels, as a fraction of 255
    tint: Proportion = 0.0  # a separate offset for each channel, as a fraction of 255
    greyscale: Proportion = 0.0  # the probability of converting an image to grey
    cutout: Proportion = 0.0  # the side of the blanked square, as a fraction of the image's side
    cutout_fill: Literal["grey", "black"] = "grey"

    @property
    def draws_box(self) -> bool:
        """Whether the crop is a random box of the stored image. Other kinds start from evaluation's centre crop."""
        return self.crop in ("resized", "window")


class Preprocessing(Strict):
    """How an image becomes the network's square input. These settings are stored with the model. See docs/images.md."""

    fit: Literal["crop", "pad", "squash"] = "crop"
    crop_fraction: Annotated[float, Field(gt=0, le=1)] = 0.875
    five_crops: bool = False
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    resizer: Literal["pillow", "torch"] = "pillow"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)

    @property
    def mean_colour(self) -> tuple[int, ...]:
        """The colour that normalises to zero."""
        return tuple(min(255, max(0, round(255 * share))) for share in self.mean)

    @model_validator(mode="after")
    def _five_crops_need_cropping(self) -> Self:
        if self.five_crops and self.fit != "crop":
            raise ValueError(f"five_crops needs fit=crop, since fit={self.fit} shows the whole image at once")
        return self
