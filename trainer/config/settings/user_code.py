"""User-defined components and backbones: `FILE.py:NAME` in a recipe, or objects passed from Python.

A Python file is executed only when the user names it. When a saved model refers to user code, the name is looked up
among the code that the user has already supplied, so loading a model never executes a file.
"""

import importlib.util
import inspect
import os
import sys
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError, suggest
from longtail.common.files import digest, file_sha256

OBJECT_PREFIX = "python:"
LIBRARIES = ("builtins", "abc", "pydantic", "torch", "torchvision", "timm", "longtail")
Code = str | os.PathLike[str] | Any  # a Python file, or a user's class, function or module


@dataclass(frozen=True)
class UserFile:
    names: dict[str, Any]
    checksum: str
    imports: dict[str, str]  # the checksum of each module that it imported from its own folder


_files: dict[Path, UserFile] = {}
_objects = OrderedDict[str, Any]()  # Keyed by `python:NAME#CHECKSUM`, since a notebook may define the same name twice.
# Objects that the user has supplied to replace the code that a saved model refers to, keyed by NAME.
_stand_ins: dict[str, Any] = {}


def file_of(name: str) -> Path | None:
    """Return the file in a name of the form `FILE.py:NAME`, or None for any other name."""
    file, colon, _ = name.rpartition(".py:")
    return Path(f"{file}.py") if colon else None


def is_user_code(name: str) -> bool:
    return name.startswith(OBJECT_PREFIX) or file_of(name) is not None


def run_file(file: Path) -> None:
    """Execute a Python file that the user has named. It may import other modules from its own folder."""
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
    _files.pop(file, None)  # so that the newest entry goes last
    _files[file] = UserFile(vars(module), file_sha256(file), imports)


def add_object(value: Any, contents: Any = None, name: str | None = None) -> str:
    """Register a class or function, and return the name by which a recipe refers to it.

    The name ends with a checksum of the source code, or of `contents` if they are given.
    """
    function = value.func if isinstance(value, partial) else value
    name = name or getattr(function, "__name__", type(function).__name__)
    full_name = f"{OBJECT_PREFIX}{name}#{digest(contents or source_of(value))}"
    _objects[full_name] = value
    # Move the entry to the end, since the last one is taken as the newest. Deleting and re-adding it would briefly hide
    # it from other threads.
    _objects.move_to_end(full_name)
    return full_name


def allow_stand_in(name: str) -> None:
    """Let this object replace any object of the same name that a saved model refers to, even if its source differs."""
    _stand_ins[short_name(name)] = find(name)


def short_name(name: str) -> str:
    return name.rpartition(":")[2].partition("#")[0]


def find(name: str, any_version: bool = False) -> Any:
    """Look up a user's class or function by name, among the files and objects that the user has supplied."""
    attribute, file = short_name(name), file_of(name)
    versions = [value for known, value in list(_objects.items()) if any_version and short_name(known) == attribute]
    if name in _objects:
        return _objects[name]
    if file is None:  # A class that was defined in a notebook may since have moved into a file.
        homes = [found for found in _files.values() if attribute in found.names]
    else:
        homes = (
            [_files[file]] if file in _files else [found for path, found in _files.items() if path.name == file.name]
        )
    if attribute in _stand_ins and file not in _files:
        return _stand_ins[attribute]
    if versions and not homes:
        return versions[-1]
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
    """Return the checksum of the file or object that `name` refers to."""
    if (file := file_of(name)) and file in _files:
        return {str(file): _files[file].checksum}
    return {name: name.rpartition("#")[2]} if name in _objects else {}


def imported_checksums(name: str) -> dict[str, str]:
    file = file_of(name)
    return _files[file].imports if file in _files else {}


def _unload_neighbours(folder: Path, new_modules: Iterable[str]) -> dict[str, str]:
    """Unload the modules that a user's file imported from its folder, and return their checksums.

    They are unloaded because a file in another folder may later import different modules with the same names.
    """
    found = {}
    for name in sorted(new_modules):
        file, top = vars(sys.modules[name] or object).get("__file__"), name.partition(".")[0]
        if file and (Path(file) == folder / f"{top}.py" or Path(file).is_relative_to(folder / top)):
            found[name] = file_sha256(Path(file))
            del sys.modules[name]
    return found


def source_of(value: Any) -> list[str]:
    """Return the source code of `value` as a list. A class is read method by method, as notebooks require."""
    if isinstance(value, partial):
        return [*source_of(value.func), repr(value.args), repr(value.keywords)]
    if isinstance(value, property):
        return source_of(value.fget)
    if isinstance(value, type):
        own = [base for base in value.__mro__ if base.__module__.partition(".")[0] not in LIBRARIES]
        return [line for base in own for _, member in sorted(vars(base).items()) for line in _method_source(member)]
    cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    bound = [*cells, *(getattr(value, "__defaults__", None) or ())]
    # Include the simple values that the function captured, such as a loop variable.
    lines = [repr(item) for item in bound if isinstance(item, int | float | str)]
    with suppress(OSError, TypeError):  # functions typed at the interactive prompt have no source
        lines.append(inspect.getsource(value))
    return lines


def _method_source(member: Any) -> list[str]:
    member = getattr(member, "__func__", member)
    return source_of(member) if inspect.isfunction(member) or isinstance(member, property) else []
