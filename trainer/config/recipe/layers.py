"""Merging layers of settings (presets, recipes and overrides), and rescaling stages when `epochs` or `lr` changes.

A stage's length or learning rate is given either as a percentage of the run's `epochs` or `lr`, or as a plain number.
Plain numbers are rescaled too: if a later layer doubles the run's `epochs` or `lr`, the stage's number doubles.
"""

import copy
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError, suggest
from longtail.trainer.config.recipe.shorthands import SHORTHANDS
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.user_code import OBJECT_PREFIX, file_of
from longtail.trainer.model.repositories import FOLDER

COMPONENT_KEYS = ("action", "head", "task", "sampler", "mixing", "loss", "distill", "augmentation", "callback")
SWITCH_WITHOUT_MILESTONES = 2 / 3
MAY_BE_ZERO = ("warmup", "hold")


def apply_layer(settings: Settings, layer: Settings, folder: Path) -> None:
    """Merge `layer` into `settings` in place. Its keys may be dotted, and its paths are relative to `folder`."""
    for key, slots in (("epochs", _length_slots), ("lr", _lr_slots)):
        if key in layer and key in settings:
            ratio = _positive(layer[key], key) / _positive(settings[key], key)
            for holder, slot, _ in slots(settings):
                if _is_number(holder[slot]):
                    holder[slot] *= ratio
    if layer.get("model", settings.get("model")) != settings.get("model"):
        settings.pop("model_options", None)  # those options belonged to the previous model
    for dotted, value in copy.deepcopy(layer).items():
        key, value = _nested(dotted, value)
        if key == "stages":
            _merge_stages(settings, value, folder)
        elif key in ("pretrained", "start", "taxonomy") and isinstance(value, str):
            settings[key] = _absolute(value, folder)
        elif key in SHORTHANDS and value is not None:
            settings[key] = _absolute(str(value), folder)
        elif key == "start" and value is not None:
            raise UserError(f"start must be a finished run or a model's file, not {value}. Write it as ./{value}.")
        elif key == "code":
            names = map(str, value if isinstance(value, list) else [value])
            settings[key] = [name if name.startswith(OBJECT_PREFIX) else _absolute(name, folder) for name in names]
        elif key == "model" and file_of(str(value)):
            settings[key] = _absolute(value, folder)
        elif key == "model" and str(value).startswith(FOLDER):
            settings[key] = FOLDER + _absolute(value.removeprefix(FOLDER), folder)
        elif key == "optimizer":
            _merge_optimizer(settings, value, folder)
        elif key == "network":
            _merge_component(settings, key, _component(value, folder, []))
        else:
            _merge(settings, key, value)


def resolve_lengths(settings: Settings) -> None:
    """Convert the percentages in `settings` into epochs, image sizes and learning rates, in place."""
    for holder, slot, key in _lr_slots(settings):
        holder[slot] = float(f"{_amount(holder[slot], _positive(settings['lr'], 'lr'), key):.12g}")
    for stage in settings["stages"]:
        if isinstance(share := stage.get("image_size"), str):
            whole = _positive(settings.get("image_size"), "image_size")
            stage["image_size"] = _nearest(_amount(share, whole, f"stages.{stage['name']}.image_size"))
    slots = list(_length_slots(settings))
    for holder, slot, key in slots:
        if slot != "epochs" or holder[slot] not in ("before-decay", "after-decay"):
            holder[slot] = _amount(holder[slot], _positive(settings["epochs"], "epochs"), key)

    # Round the epoch at which each stage ends, instead of the stage's length. A stage that ends at a learning-rate
    # milestone then still ends there after rounding.
    schedule, exact_end, end = settings["schedule"], 0.0, 0
    for stage in settings["stages"]:
        if stage.get("action"):
            continue
        if not stage.get("continues"):
            schedule, exact_end, end = settings["schedule"] | stage.get("schedule", {}), 0.0, 0
        milestones = schedule.get("milestones") if schedule.get("decay") == "step" else None
        switch = min(milestones) if milestones else SWITCH_WITHOUT_MILESTONES * schedule["length"]
        named = {None: schedule["length"], "before-decay": switch, "after-decay": schedule["length"] - switch}
        length = stage.get("epochs")
        exact_end += named.get(length, length)
        stage["epochs"] = max(1, _nearest(exact_end) - end)
        end += stage["epochs"]
    for holder, slot, _ in slots:
        if slot != "epochs":
            holder[slot] = max(0 if slot in MAY_BE_ZERO else 1, _nearest(holder[slot]))


def limit_weight_decay(settings: Settings, images: int) -> None:
    """Cap decoupled weight decay according to `optimizer.min_decay_epochs`.

    Decay alone shrinks the weights by a factor of e in 1 / (lr × weight_decay) steps. The cap makes that take at least
    `min_decay_epochs` epochs. The best such timescale is roughly constant in epochs, so a larger data set needs less
    weight decay (Wang and Aitchison 2024).
    """
    if isinstance(optimizer := settings.get("optimizer"), dict) and "min_decay_epochs" in optimizer:
        epochs = _positive(optimizer.pop("min_decay_epochs"), "optimizer.min_decay_epochs")
        steps = epochs * images / _positive(settings.get("batch_size"), "batch_size")
        limit = float(f"{1 / (steps * _positive(settings['lr'], 'lr')):.2g}")
        optimizer["weight_decay"] = min(_positive(optimizer.get("weight_decay"), "optimizer.weight_decay"), limit)


def take_minutes(settings: Settings, overrides: Settings) -> float | None:
    """Remove the time limit `minutes` from `settings`, and return it.

    Returns None if `overrides` sets `epochs` or `epoch_images`, since that replaces a recipe file's time limit.
    """
    minutes = settings.pop("minutes", None)
    if lengths := [key for key in ("epochs", "epoch_images") if key in overrides]:
        if overrides.get("minutes") is not None:
            raise UserError(f"minutes chooses the run's length. Give it or {lengths[0]}, not both.")
        return None
    return None if minutes is None else _positive(minutes, "minutes")


def _nested(dotted: str, value: Any) -> tuple[str, Any]:
    key, *inner = dotted.split(".")
    for name in reversed(inner):
        value = {name: value}
    return key, value


def _merge(holder: Settings, key: str, value: Any) -> None:
    if isinstance(value, dict) and isinstance(holder.get(key), dict):
        for inner, item in value.items():
            _merge(holder[key], inner, item)
    else:
        holder[key] = value


def _merge_stages(settings: Settings, value: Any, folder: Path) -> None:
    """Merge a layer's value for `stages` into `settings`.

    A list replaces all stages. A mapping edits the stages that its keys select: by name, by position, or `*` for every
    training stage.
    """
    if isinstance(value, list):
        settings["stages"] = [{"name": f"stage{position + 1}"} for position in range(len(value))]
        value = {str(position): stage for position, stage in enumerate(value)}
    if not isinstance(value, dict):
        raise UserError("'stages' must be a list of stages, or changes to them by name.")
    stages = settings.get("stages", [])
    for which, changes in value.items():
        if which == "*":
            chosen = [stage for stage in stages if not stage.get("action")]
        else:
            chosen = [stage for position, stage in enumerate(stages) if which in (stage["name"], str(position))]
        if not chosen:
            raise UserError(
                f"stages.{which}: there is no such stage. {suggest(which, (str(s['name']) for s in stages))}"
            )
        if not isinstance(changes, dict):
            raise UserError(f"stages.{which} must hold keys and values, such as stages.{which}.loss=focal.")
        for stage in chosen:
            for dotted, change in copy.deepcopy(changes).items():
                key, change = _nested(dotted, change)
                if key in COMPONENT_KEYS:
                    _merge_component(stage, key, _component(change, folder, stages))
                elif key == "optimizer":
                    _merge_optimizer(stage, change, folder)
                else:
                    _merge(stage, key, change)


def _merge_component(holder: Settings, key: str, change: Any) -> None:
    before = holder.get(key)
    if isinstance(change, dict) and isinstance(before, dict) and change.get("name") not in (None, before.get("name")):
        # A different component has different settings, so drop the old ones. Only the teacher carries over.
        holder[key] = {name: value for name, value in before.items() if name == "teacher"}
    _merge(holder, key, change)


def _merge_optimizer(holder: Settings, change: Any, folder: Path) -> None:
    # An optimiser instance passed from Python arrives as a dictionary of its name and fields. Split that into `kind`
    # and `options`.
    if isinstance(change, dict) and isinstance(change.get("kind"), dict):
        options = change["kind"]
        change |= {"kind": options.pop("name", None), "options": options}
    if isinstance(change, dict) and "kind" in change:
        if file_of(str(change["kind"])):
            change["kind"] = _absolute(change["kind"], folder)
        if isinstance(before := holder.get("optimizer"), dict) and before.get("kind") != change["kind"]:
            before.pop("options", None)  # those options belonged to the previous optimiser
    if isinstance(change, dict) and "weight_decay" in change and isinstance(holder.get("optimizer"), dict):
        holder["optimizer"].pop("min_decay_epochs", None)  # an explicit weight decay is not capped
    _merge(holder, "optimizer", change)


def _absolute(path: str, folder: Path) -> str:
    return str((folder / Path(path).expanduser()).resolve())


def _component(value: Any, folder: Path, stages: list[Settings]) -> Any:
    component = {"name": value} if isinstance(value, str) else value
    if isinstance(component, dict):
        if file_of(str(component.get("name"))):
            component["name"] = str(folder.resolve() / component["name"])
        if "teacher" in component and all(component["teacher"] != stage["name"] for stage in stages):
            component["teacher"] = _absolute(str(component["teacher"]), folder)
    return component


# where a value is stored: its dictionary or list, its key there, and a name for error messages
Slot = tuple[Any, Any, str]


def _length_slots(settings: Settings) -> Iterator[Slot]:
    owners = {"": settings} | {f"stages.{stage['name']}.": stage for stage in settings.get("stages", [])}
    for prefix, owner in owners.items():
        if prefix and owner.get("epochs") is not None:
            yield owner, "epochs", f"{prefix}epochs"
        schedule = owner.get("schedule", {})
        if not isinstance(schedule, dict) or not isinstance(milestones := schedule.get("milestones", []), list):
            raise UserError(f"{prefix}schedule must hold keys and values, and its milestones a list such as [60,80].")
        yield from (
            (schedule, key, f"{prefix}schedule.{key}") for key in ("length", "warmup", "hold") if key in schedule
        )
        yield from ((milestones, at, f"{prefix}schedule.milestones") for at in range(len(milestones)))


def _lr_slots(settings: Settings) -> Iterator[Slot]:
    for stage in settings.get("stages", []):
        if stage.get("lr") is not None:
            if isinstance(stage["lr"], str) and not stage["lr"].endswith("%"):
                stage["lr"] = _positive(stage["lr"], f"stages.{stage['name']}.lr")  # YAML reads 1e-3 as text
            yield stage, "lr", f"stages.{stage['name']}.lr"


def _amount(value: Any, whole: float, key: str) -> float:
    if isinstance(value, str) and value.endswith("%"):
        return _positive(value[:-1], key) / 100 * whole
    return 0 if value == 0 and key.endswith(MAY_BE_ZERO) else _positive(value, key)


def _positive(value: Any, key: str) -> float:
    try:
        if not isinstance(value, bool) and 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise UserError(f"Bad value for '{key}': {value}. It must be a number above 0.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _nearest(epochs: float) -> int:
    return math.floor(epochs + 0.5 + 1e-9)
