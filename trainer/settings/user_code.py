"""A user's own parts and backbones: `FILE.py:NAME` in a recipe, or objects given from Python.

A file runs only when the user names it. A name that is stored in a model is looked up among those, and runs nothing.
"""

import importlib.util
import inspect
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError, suggest
from longtail.common.files import digest, file_sha256

OBJECT_PREFIX = "python:"
LIBRARIES = ("builtins", "abc", "pydantic", "torch", "longtail")
Code = str | os.PathLike[str] | Any  # a Python file, or a class, function or module of the user's


@dataclass(frozen=True)
class UserFile:
    names: dict[str, Any]
    checksum: str
    imports: dict[str, str]  # the checksum of each module that it imported from its own folder


_files: dict[Path, UserFile] = {}
_objects: dict[str, tuple[Any, str]] = {}  # each with its checksum


def file_of(name: str) -> Path | None:
    """The file of a name written as `FILE.py:NAME`."""
    file, colon, _ = name.rpartition(".py:")
    return Path(f"{file}.py") if colon else None


def is_user_code(name: str) -> bool:
    return name.startswith(OBJECT_PREFIX) or file_of(name) is not None


def run_file(file: Path) -> None:
    """Run a file that the user has named. It may import the modules beside it."""
    if not file.is_file():
        raise UserError(f"{file} does not exist.")
    file = file.absolute()
    spec = importlib.util.spec_from_loader(f"longtail_plugin_{digest(str(file))}", loader=None)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    module.__file__ = str(file)
    loaded_before = set(sys.modules)
    sys.path.insert(0, str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    finally:
        sys.path.remove(str(file.parent))
        imports = _unload_neighbours(file.parent, sys.modules.keys() - loaded_before)
    _files.pop(file, None)  # the newest stands last
    _files[file] = UserFile(vars(module), file_sha256(file), imports)


def add_object(value: Any, checksum: str | None = None, name: str | None = None) -> str:
    """Make a class or function known, and return its name for a recipe."""
    function = value.func if isinstance(value, partial) else value
    name = OBJECT_PREFIX + (name or getattr(function, "__name__", type(function).__name__))
    _objects[name] = value, checksum or digest(_source(value))
    return name


def find(name: str) -> Any:
    """The object of that name, among the code that the user has named."""
    if name in _objects:
        return _objects[name][0]
    attribute = name.rpartition(":")[2]
    file = file_of(name)
    if file is None:  # a class from a notebook may since have moved into a file, and the other way round
        homes = [found for found in _files.values() if attribute in found.names]
    else:
        homes = [found for path, found in _files.items() if path.name == file.name]
        homes = [_files[file]] if file in _files else homes
    if not homes and OBJECT_PREFIX + attribute in _objects:
        return _objects[OBJECT_PREFIX + attribute][0]
    if not homes:
        where = file.name if file else "FILE.py"
        raise UserError(
            f"This needs your own code, {attribute}{f' from {file}' if file else ''}, which runs only when you name "
            f"it. Add --code {where} to the command (code=[{where}] in a recipe, code=[{attribute}] in Python)."
        )
    if attribute not in homes[-1].names:
        raise UserError(f"{file} has no '{attribute}'. {suggest(attribute, homes[-1].names)}")
    return homes[-1].names[attribute]


def checksums(name: str) -> dict[str, str]:
    """Of the file or object behind a name."""
    if (file := file_of(name)) and file in _files:
        return {str(file): _files[file].checksum}
    return {name: _objects[name][1]} if name in _objects else {}


def imported_checksums(name: str) -> dict[str, str]:
    file = file_of(name)
    return _files[file].imports if file in _files else {}


def _unload_neighbours(folder: Path, new_modules: Iterable[str]) -> dict[str, str]:
    """Another project's file may import its own modules under the same names."""
    found = {}
    for name in sorted(new_modules):
        file, top = vars(sys.modules[name] or object).get("__file__"), name.partition(".")[0]
        if file and (Path(file) == folder / f"{top}.py" or Path(file).is_relative_to(folder / top)):
            found[name] = file_sha256(Path(file))
            del sys.modules[name]
    return found


def _source(value: Any) -> list[str]:
    """Function by function, since a notebook keeps no source for a class as a whole."""
    if isinstance(value, partial):
        return [*_source(value.func), repr(value.args), repr(value.keywords)]
    if isinstance(value, property):
        return _source(value.fget)
    if isinstance(value, type):
        own = [base for base in value.__mro__ if base.__module__.partition(".")[0] not in LIBRARIES]
        return [line for base in own for _, member in sorted(vars(base).items()) for line in _method_source(member)]
    with suppress(OSError, TypeError):  # typed at Python's own prompt
        return [inspect.getsource(value)]
    return []


def _method_source(member: Any) -> list[str]:
    member = getattr(member, "__func__", member)
    return _source(member) if inspect.isfunction(member) or isinstance(member, property) else []
