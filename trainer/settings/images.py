"""How images are prepared for a network."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from longtail.trainer.settings.base import Share, Strict


class Augment(Strict):
    crop: Literal["resized", "pad"] = "resized"
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    padding: NonNegativeInt = 4
    mirror: bool = True
    jitter: Share = 0.0
    randaugment_ops: NonNegativeInt = 0
    randaugment_magnitude: Annotated[int, Field(ge=0, le=30)] = 9
    cutout: Share = 0.0  # of the side


class Preprocessing(Strict):
    crop_fraction: Annotated[float, Field(gt=0, le=1)] = 0.875
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
