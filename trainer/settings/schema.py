"""Every key of a recipe."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from longtail.data_prep.groups import HEAD_FROM, TAIL_UP_TO
from longtail.trainer.settings.base import Settings, Strict
from longtail.trainer.settings.images import Augment, Preprocessing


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
