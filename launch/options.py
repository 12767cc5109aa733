"""The types, limits and command-line spelling of options, shared by the Python API and the commands."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from inspect import signature
from numbers import Integral, Real
from types import UnionType
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from longtail.common.errors import UserError
from longtail.common.urls import is_url
from longtail.data_prep.storage.staging import DataSource

P = ParamSpec("P")
R = TypeVar("R")

# A command-line flag is normally its Python keyword with dashes for underscores. These are the exceptions.
FLAGS = {
    "as_csv": ["--csv"],
    "as_json": ["--json"],
    "cpus_per_node": ["--cpus-per-node", "--cpus"],
    "deepspeed_config": ["--deepspeed-config", "--deepspeed_config"],
    "listing": ["--list"],
    "local_rank": ["--local-rank", "--local_rank"],
    "memory": ["--memory", "--mem"],
    "show_all": ["--all"],
}


@dataclass(frozen=True)
class Range:
    """The inclusive limits of a numeric option, which is annotated as `Annotated[int, Range(1)]`."""

    lowest: float
    highest: float | None = None

    def __contains__(self, value: float) -> bool:
        return self.lowest <= value and (self.highest is None or value <= self.highest)

    def __str__(self) -> str:
        return f"{self.lowest} or more" if self.highest is None else f"from {self.lowest} to {self.highest}"


Count = Annotated[int, Range(1)]
Probability = Annotated[float, Range(0, 1)]
Gigabytes = Annotated[float, Range(0)]
ZeroStage = Annotated[int, Range(1, 2)]


def flags(name: str) -> list[str]:
    """Return the ways to spell the keyword `name` on the command line."""
    return FLAGS.get(name, [f"--{name.replace('_', '-')}"])


def as_arguments(options: Mapping[str, Any]) -> list[str]:
    """Spell keyword arguments as command-line options. A list repeats its option, and None leaves it out."""
    arguments = []
    for name, value in options.items():
        values = value if isinstance(value, list | tuple) else [value]
        arguments += [f"{flags(name)[0]}={each}" for each in values if each is not None]
    return arguments


def union_members(annotation: Any) -> Iterator[Any]:
    """Yield each member of a union annotation, or the annotation itself if it is not a union."""
    if get_origin(annotation) in (Union, UnionType):
        yield from get_args(annotation)
    else:
        yield annotation


def check_options(function: Callable[..., Any], values: Mapping[str, Any]) -> None:
    """Raise `UserError` for any of `values` that is outside its parameter's `Literal` choices or `Range`."""
    for name, parameter in signature(function).parameters.items():
        members = list(union_members(parameter.annotation))
        if name not in values or (values[name] is None and type(None) in members):
            continue
        for member in members:
            _check_value(name, values[name], member)


def _check_value(name: str, value: Any, annotation: Any) -> None:
    if get_origin(annotation) is Literal and value not in get_args(annotation):
        raise UserError(f"{name} must be {' or '.join(map(repr, get_args(annotation)))}, not {value!r}.")
    if get_origin(annotation) is Annotated:
        kind, limits = get_args(annotation)
        number_type, noun = (Integral, "a whole number") if kind is int else (Real, "a number")
        if not isinstance(value, number_type) or value not in limits:
            raise UserError(f"{name} must be {noun}, {limits}, not {value!r}.")


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function so that `check_options` runs on its keyword arguments."""

    @wraps(function)
    def checking(*arguments: P.args, **keywords: P.kwargs) -> R:
        check_options(function, keywords)
        return function(*arguments, **keywords)

    return checking


def with_cache_gb(overrides: Sequence[str], cache_gb: float | None) -> tuple[str, ...]:
    """Append `--cache-gb` to a recipe's overrides, since that option is shorthand for the setting `cache_gb`."""
    if cache_gb is None:
        return tuple(overrides)
    return (*overrides, f"cache_gb={cache_gb:.9f}")


def check_cache_limit(source: DataSource) -> None:
    """Reject `--cache-gb` if the data set will not be copied, since the limit would silently have no effect."""
    if source.cache_gb is not None and source.cache is None and not is_url(source.location):
        raise UserError(
            f"--cache-gb limits a local copy, and {source.location} is read where it lies. "
            "Leave it out, or add --cache FOLDER to copy a shard set."
        )
