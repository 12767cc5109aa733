"""The schema of a recipe.

Before you change a default, add a migration that writes the old default into runs saved earlier.
"""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from longtail.data_prep.dataset.class_groups import HEAD_FROM, TAIL_UP_TO
from longtail.trainer.config.settings.base import Proportion, Settings, Strict
from longtail.trainer.config.settings.images import Augment, Preprocessing

MAX_EPOCHS = 100_000
MAX_LAYERS = 8
ImageSize = Annotated[int, Field(ge=4, le=4096)]
Epochs = Annotated[int, Field(ge=1, le=MAX_EPOCHS)]
Speedup = Literal["auto"] | bool


class Schedule(Strict):
    decay: Literal["step", "cosine", "linear"] = "cosine"
    length: Epochs
    milestones: list[PositiveInt] = []
    factor: PositiveFloat = 0.1
    warmup: NonNegativeInt = 0
    hold: NonNegativeInt = 0  # the epoch at which a cosine or linear decay begins
    min_warmup_steps: NonNegativeInt = 0  # a lower limit on the warm-up in steps, for small data sets
    warmup_from: Proportion = 1 / 3  # the fraction of the learning rate at which a step schedule's warm-up begins


class ParameterGroup(Strict):
    """Optimiser settings for the parameters whose names match a shell pattern, such as `backbone.*.norm1.*`."""

    match: str
    trained: bool | None = None
    rate: PositiveFloat | None = None  # a multiple of the stage's learning rate
    weight_decay: Annotated[float, Field(ge=0)] | None = None


class OptimizerSettings(Strict):
    kind: str = "sgd"
    options: Settings = {}  # the settings that only this kind of optimiser has
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    nesterov: bool = True
    weight_decay: Annotated[float, Field(ge=0)] = 5e-4
    backbone_rate: PositiveFloat = 1.0  # a multiple of the stage's learning rate
    adapter_rate: PositiveFloat | None = None  # the adapters' multiple of the learning rate; defaults to backbone_rate
    decay_norms: bool = True  # whether weight decay also applies to biases and normalisation scales
    groups: list[ParameterGroup] = []  # if several groups match a parameter, the last one wins
    clip_norm: PositiveFloat | None = None
    sam: PositiveFloat | None = None  # the radius of sharpness-aware minimisation
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None


class ClassGroups(Strict):
    head_from: PositiveInt = HEAD_FROM
    tail_up_to: PositiveInt = TAIL_UP_TO


class StageConfig(Strict):
    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,49}$")]
    action: Settings | None = None
    start: str = "previous"
    epochs: Epochs | None = None
    continues: bool = False
    head: Settings | None = None
    freeze: Literal["nothing", "first-layers", "backbone", "all-but-norms", "all-but-adapters"] = "nothing"
    update_bn: bool = True
    cache_features: bool = False
    drop_patches: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the fraction of a vision transformer's patches to drop
    task: Settings = {"name": "classes"}
    sampler: Settings = {"name": "instance"}
    generated: str | None = None
    mixing: Settings = {"name": "none"}
    loss: Settings = {"name": "ce"}
    distill: Settings | None = None
    augmentation: Settings | None = None  # a user-defined augmentation, applied after `augment`
    callback: Settings | None = None
    lr: PositiveFloat | None = None
    # These override the run's settings for this stage.
    image_size: ImageSize | None = None
    schedule: Settings = {}
    optimizer: Settings = {}
    augment: Settings = {}
    views: list[Settings] = []  # further augmented views of each image, each given as overrides of `augment`


class Execution(Strict):
    """Settings that control how a run is executed. They may change when a stopped run is resumed."""

    code: list[str] = []  # Python files that define the custom components of a teacher or starting model
    accumulate: PositiveInt = 1
    workers: NonNegativeInt | None = None
    # The most disk space for a node's local copy of the data set. By default it is whatever fits.
    cache_gb: NonNegativeFloat | None = None
    decoded_cache_gb: Literal["auto"] | NonNegativeFloat = "auto"  # the size of a node's cache of decoded images
    checkpoint_steps: PositiveInt | None = None
    checkpoint_minutes: PositiveFloat = 10
    # how long a run may make no progress before it counts as hung; 0 for no limit
    hang_minutes: Annotated[float, Field(ge=0, le=300)] = 15
    val_every: PositiveInt = 1
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    # With `auto`, a long stage on a GPU tries the speed-up, and keeps it if it is right and faster.
    compile: Speedup = "auto"
    fused_optimizer: Speedup = "auto"
    overlap_copies: Speedup = "auto"
    cuda_graphs: bool = False
    gpu_decode: bool = False


class Reporting(Strict):
    """Settings that name a run or affect how it is scored, but not its weights."""

    recipe: str
    preset: str
    description: str = ""
    groups: ClassGroups = ClassGroups()
    scored_split: str | None = None  # the split for the final scores; by default test if there is one, else val
    taxonomy: str | None = None  # a table of each class's genus, family and so on, which are scored too


class Config(Execution, Reporting):
    """All settings of a run. Those declared in this class determine the trained weights."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    model: str
    model_options: Settings = {}  # keyword arguments for the function that builds the backbone
    # The number of backbone layers whose pooled outputs are concatenated to form the features.
    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS)] = 1
    network: Settings = {"name": "plain"}
    pretrained: bool | str = False
    start: str | None = None
    refit: bool = False
    # Whether to choose an automatically made `val` split again, so that images with similar pretrained features are
    # either all in `train` or all in `val`.
    redraw_holdout: bool = True
    norm: Literal["batch", "group"] = "batch"
    sync_bn: bool | None = None
    precision: Literal["auto", "half", "fp32", "bf16", "fp16"] = "auto"
    image_size: ImageSize
    batch_size: PositiveInt
    epochs: Epochs
    epoch_images: PositiveInt | None = None  # if set, longer epochs are cut off after this many images
    lr: PositiveFloat
    schedule: Schedule
    optimizer: OptimizerSettings = OptimizerSettings()
    augment: Augment = Augment()
    preprocessing: Preprocessing = Preprocessing()
    stages: Annotated[list[StageConfig], Field(min_length=1)]
