"""Components, the interchangeable pieces of a stage, and the registry of their names."""

from collections import defaultdict
from collections.abc import Callable
from typing import ClassVar, TypeVar

from longtail.common.errors import UserError, suggest
from longtail.trainer.config.settings import user_code
from longtail.trainer.config.settings.base import Settings, Strict, validated


class Component(Strict):
    """The base class of losses, samplers, heads and so on. Its fields are the settings that a recipe can give it."""

    # True if the component's behaviour depends on the total number of epochs. `compare` then cannot reuse the early
    # epochs of one run for a run of a different length.
    follows_progress: ClassVar[bool] = False
    # Set to True in a user's component that is safe with `cuda_graphs`, which runs its Python code once and then
    # replays the kernels.
    is_replayable: ClassVar[bool] = False
    name: str = ""


AnyComponent = TypeVar("AnyComponent", bound=Component)
_registry: dict[type, dict[str, type]] = defaultdict(dict)


def register(*names: str) -> Callable[[type[AnyComponent]], type[AnyComponent]]:
    """Return a class decorator that registers a built-in component under the names that recipes use."""

    def add(component: type[AnyComponent]) -> type[AnyComponent]:
        kind = next(base for base in component.__mro__ if Component in base.__bases__)
        _registry[kind].update(dict.fromkeys(names, component))
        return component

    return add


def registered(kind: type[AnyComponent]) -> dict[str, type[AnyComponent]]:
    """Return the built-in components of one kind, such as `Loss`, by name."""
    return _registry[kind]


def build_component(kind: type[AnyComponent], settings: Settings, where: str) -> AnyComponent:
    """Build the built-in or user-defined component that `settings` names. `where` is its key, for error messages."""
    name, known = str(settings.get("name", "")), registered(kind)
    if user_code.is_user_code(name):
        component = user_code.find(name, any_version=True)
        if not (isinstance(component, type) and issubclass(component, kind)):
            raise UserError(f"{where}: {user_code.short_name(name)} is not a subclass of {kind.__name__}.")
        return validated(component, settings, where)
    if name not in known:
        raise UserError(f"{where}: there is no {kind.__name__.lower()} '{name}'. {suggest(name, known)}")
    return validated(known[name], settings, where)
