"""Every key of a recipe."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from longtail.data_prep.errors import UserError, suggest
from longtail.data_prep.groups import HEAD_FROM, TAIL_UP_TO

Share = Annotated[float, Field(ge=0, le=1)]
Settings = dict[str, Any]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Schedule(Strict):
    decay: Literal["step", "cosine"] = "cosine"
    length: PositiveInt
    milestones: list[PositiveInt] = []
    factor: PositiveFloat = 0.1
    warmup: NonNegativeInt = 0


class Optimizer(Strict):
    kind: Literal["sgd", "adamw"] = "sgd"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    nesterov: bool = True
    weight_decay: Annotated[float, Field(ge=0)] = 5e-4
    backbone_rate: PositiveFloat = 1.0  # times the stage's rate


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


class Groups(Strict):
    head_from: PositiveInt = HEAD_FROM
    tail_up_to: PositiveInt = TAIL_UP_TO


class StageConfig(Strict):
    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,49}$")]
    action: Settings | None = None
    start: str = "previous"
    epochs: PositiveInt | None = None
    continues: bool = False
    head: Settings | None = None
    freeze: Literal["nothing", "backbone", "all-but-norms"] = "nothing"
    update_bn: bool = True
    cache_features: bool = False
    task: Settings = {"name": "classes"}
    sampler: Settings = {"name": "instance"}
    generated: str | None = None
    mixing: Settings = {"name": "none"}
    loss: Settings = {"name": "ce"}
    distill: Settings | None = None
    lr: PositiveFloat | None = None
    # What differs from the run's own:
    schedule: Settings = {}
    optimizer: Settings = {}
    augment: Settings = {}


class Execution(Strict):
    """What does not define the result, and so may change when a run continues."""

    description: str = ""
    accumulate: PositiveInt = 1
    workers: NonNegativeInt | None = None
    checkpoint_steps: PositiveInt | None = None
    checkpoint_minutes: PositiveFloat = 10
    val_every: PositiveInt = 1
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    compile: bool = False
    cuda_graphs: bool = False
    fused_optimizer: bool = False
    overlap_copies: bool = False
    gpu_decode: bool = False


class Config(Execution):
    recipe: str
    preset: str
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    model: str
    pretrained: bool | str = False
    norm: Literal["batch", "group"] = "batch"
    sync_bn: bool | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    image_size: Annotated[int, Field(ge=4, le=4096)]
    batch_size: PositiveInt
    epochs: Annotated[int, Field(ge=1, le=100_000)]
    lr: PositiveFloat
    schedule: Schedule
    optimizer: Optimizer = Optimizer()
    augment: Augment = Augment()
    preprocessing: Preprocessing = Preprocessing()
    groups: Groups = Groups()
    stages: Annotated[list[StageConfig], Field(min_length=1)]


Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], values: Settings, where: str = "") -> Model:
    """`model` made from `values`, or one message about the first key that is wrong."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    *parents, last = fault["loc"] or ("",)
    key = ".".join(str(part) for part in (where, *parents, last) if part != "")
    if fault["type"] == "extra_forbidden":
        for parent in parents:
            if isinstance(parent, str):
                model = model.model_fields[parent].annotation  # type: ignore[assignment]
        raise UserError(f"Unknown key '{key}'. {suggest(str(last), model.model_fields) or 'It takes no settings.'}")
    if fault["type"] == "missing":
        raise UserError(f"The key '{key}' is needed.")
    raise UserError(
        f"Bad value for '{key}': {str(fault['input'])[:100]}. {fault['msg'].removeprefix('Value error, ')}."
    )
