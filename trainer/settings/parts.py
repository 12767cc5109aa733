"""The parts that a stage is made of, built by name or from a user's own file."""

import importlib.util
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from longtail.common.errors import UserError, suggest
from longtail.common.files import digest
from longtail.trainer.settings.base import Settings, Strict, validated


class Part(Strict):
    """A loss, sampler, head and so on. Its fields are its settings in a recipe."""

    name: str = ""


AnyPart = TypeVar("AnyPart", bound=Part)


def plugin_file(name: str) -> Path | None:
    """The file of a part named `FILE.py:CLASS`."""
    file, colon, _ = name.rpartition(".py:")
    return Path(f"{file}.py") if colon else None


def build_part(base: type[AnyPart], known: Mapping[str, type[AnyPart]], settings: Settings, where: str) -> AnyPart:
    name = str(settings.get("name", ""))
    if file := plugin_file(name):
        if not file.is_file():
            raise UserError(f"{where}: {file} does not exist.")
        found = vars(_import(file, file.read_bytes()))
        known = {key: value for key, value in found.items() if isinstance(value, type) and issubclass(value, base)}
        name = name.rpartition(":")[2]
    if name not in known:
        raise UserError(f"{where}: there is no {base.__name__.lower()} '{name}'. {suggest(name, known)}")
    return validated(known[name], settings, where)


@cache
def _import(file: Path, source: bytes) -> ModuleType:
    spec = importlib.util.spec_from_loader(f"longtail_plugin_{digest(str(file))}", loader=None)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    module.__file__ = str(file)
    exec(compile(source, file, "exec"), vars(module))
    return module
