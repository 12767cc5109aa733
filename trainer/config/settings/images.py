"""How images are prepared for a network."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from longtail.trainer.config.settings.base import Proportion, Strict

MAX_MAGNITUDE = 30


class Augment(Strict):
    """Random changes to a training image, in the order in which they are made. docs/images.md describes each."""

    crop: Literal["resized", "pad", "affine"] = "resized"
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    padding: NonNegativeInt = 4
    # Of `crop: affine`, each the most that is drawn, either way:
    zoom: tuple[PositiveFloat, PositiveFloat] = (0.85, 1.4)  # the least and the most
    shift: Proportion = 0.1  # of the side
    shear: Proportion = 0.15
    stretch: Proportion = 0.12  # the log of the aspect
    mirror: bool = True
    vertical_flip: bool = False
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0  # degrees, either way
    autoaugment: Literal["cifar", "imagenet"] | None = None
    randaugment_ops: NonNegativeInt = 0
    randaugment_magnitude: Annotated[int, Field(ge=0, le=MAX_MAGNITUDE)] = 9
    randaugment_deviation: NonNegativeFloat = 0.0
    jitter: Proportion = 0.0
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0  # of the colour wheel, either way
    jitter_probability: Proportion = 1.0
    # One linear change of colour for each image, each the most that is drawn, either way:
    saturation: NonNegativeFloat = 0.0  # the log of its factor
    contrast: NonNegativeFloat = 0.0  # likewise
    brightness: Proportion = 0.0  # of white, added to all channels
    tint: Proportion = 0.0  # likewise, to each channel by itself
    greyscale: Proportion = 0.0  # probability
    cutout: Proportion = 0.0  # of the side
    cutout_fill: Literal["grey", "black"] = "grey"


class Preprocessing(Strict):
    """How an image becomes a network's square input. It is stored with the model. docs/images.md describes each key."""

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
