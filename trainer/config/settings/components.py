"""The parts that a stage is made of, and the one registry of their names."""

from collections import defaultdict
from collections.abc import Callable
from typing import ClassVar, TypeVar

from longtail.common.errors import UserError, suggest
from longtail.trainer.config.settings import user_code
from longtail.trainer.config.settings.base import Settings, Strict, validated


class Component(Strict):
    """A loss, sampler, head and so on. Its fields are its settings in a recipe, checked like any other."""

    # Whether it acts on the schedule's length, so that `compare` must not share epochs between runs of two lengths.
    follows_progress: ClassVar[bool] = False
    # Whether a user's part may be replayed by `cuda_graphs`, which runs its Python once and then only its kernels.
    is_replayable: ClassVar[bool] = False
    name: str = ""


AnyComponent = TypeVar("AnyComponent", bound=Component)
_registry: dict[type, dict[str, type]] = defaultdict(dict)


def register(*names: str) -> Callable[[type[AnyComponent]], type[AnyComponent]]:
    """Give a built-in part its names in a recipe. Its kind is the base class that derives from `Component`."""

    def add(part: type[AnyComponent]) -> type[AnyComponent]:
        kind = next(base for base in part.__mro__ if Component in base.__bases__)
        _registry[kind].update(dict.fromkeys(names, part))
        return part

    return add


def registered(kind: type[AnyComponent]) -> dict[str, type[AnyComponent]]:
    return _registry[kind]


def build_component(kind: type[AnyComponent], settings: Settings, where: str) -> AnyComponent:
    name, known = str(settings.get("name", "")), registered(kind)
    if user_code.is_user_code(name):
        part = user_code.find(name, any_version=True)
        if not (isinstance(part, type) and issubclass(part, kind)):
            raise UserError(f"{where}: {user_code.short_name(name)} is not a subclass of {kind.__name__}.")
        return validated(part, settings, where)
    if name not in known:
        raise UserError(f"{where}: there is no {kind.__name__.lower()} '{name}'. {suggest(name, known)}")
    return validated(known[name], settings, where)
