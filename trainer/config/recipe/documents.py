"""Reading recipe files, preset files and KEY=VALUE overrides into plain dictionaries."""

import os
from pathlib import Path
from typing import Any

import yaml

import longtail.configs
from longtail.common.errors import UserError, suggest
from longtail.trainer.config.settings.base import Settings

CONFIGS = Path(longtail.configs.__file__).parent
MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 100_000  # counted with YAML aliases expanded, since they can make a small file huge
CHARACTERS_PER_VALUE = 100
FROZEN = "frozen"  # The key under which `submitted.yaml` holds its copies of the recipe and preset files.
Documents = list[tuple[Path, Settings]]


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        pending, values = [node], 0
        while pending:
            item = pending.pop()
            if isinstance(item, yaml.MappingNode):
                _check_keys(item)
                pending += (part for pair in item.value for part in pair)
            elif isinstance(item, yaml.SequenceNode):
                pending += item.value
            values += len(item.value) // CHARACTERS_PER_VALUE if isinstance(item, yaml.ScalarNode) else len(item.value)
            if values > MAX_VALUES:
                raise yaml.MarkedYAMLError(problem=f"it holds more than the limit of {MAX_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def _check_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key must be plain text", problem_mark=key.start_mark)
        if key.value in seen:
            raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
        seen.add(key.value)


def parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{where} is not valid YAML: {error}") from None


def built_in(kind: str) -> dict[str, Path]:
    """Return the built-in files of one kind (recipe, preset or table), by name."""
    return {file.stem: file for file in sorted((CONFIGS / f"{kind}s").glob("*.yaml"), key=lambda file: file.stem)}


def locate(kind: str, name: str, beside: Path = Path()) -> Path:
    known = built_in(kind)
    if name.lower() in known:
        return known[name.lower()]
    if (beside / name).is_file():
        return beside / name
    if name.lower().endswith((".yaml", ".yml")) or os.sep in name:
        raise UserError(f"The {kind} file {beside / name} does not exist.")
    raise UserError(f"There is no {kind} '{name}'. {suggest(name, known)}")


def read_document(file: Path) -> Settings:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{file} is over the limit of 1 MiB for a recipe.")
    document = parse_yaml(file.read_bytes(), str(file))
    if not isinstance(document, dict):
        raise UserError(f"{file} must hold keys and values, such as 'extends: drw'.")
    return document


def lineage(kind: str, name: str) -> Documents:
    """Read a recipe or preset file and the chain of files that it `extends`. Return them with the base file first."""
    chain: Documents = []
    file = locate(kind, name)
    while True:
        if any(file.samefile(seen) for seen, _ in chain):
            raise UserError(f"{file} extends itself.")
        document = read_document(file)
        if FROZEN in document:
            return _thawed(kind, file, document[FROZEN]) + chain
        chain.insert(0, (file, document))
        if "extends" not in document:
            return chain
        file = locate(kind, str(document.pop("extends")), file.parent)


def _thawed(kind: str, file: Path, copies: Any) -> Documents:
    """Return the recipe or preset files that were copied into a frozen recipe (`submitted.yaml`).

    If the frozen recipe also holds a preset, the returned recipe is set to use that preset.
    """
    try:
        chain = [(Path(copy["file"]), dict(copy["settings"])) for copy in copies[kind]]
        if kind == "recipe" and "preset" in copies:
            chain[-1][1]["preset"] = str(file.absolute())
    except (LookupError, TypeError, ValueError):
        raise UserError(f"{file} holds no {kind} that `longtail submit` froze.") from None
    return chain


def parse_override(argument: str) -> tuple[str, Any]:
    key, equals, text = argument.partition("=")
    if not (equals and key):
        raise UserError(f"Expected KEY=VALUE, such as epochs=20, but found '{argument}'.")
    return key.strip(), parse_yaml(text, f"The value of {key}")


def flattened(value: Any, prefix: str = "") -> Settings:
    """Flatten nested settings into one dictionary with dotted keys. Stages are keyed by their names."""
    if prefix == "stages." and isinstance(value, list):
        value = {stage.get("name", f"stage{number}"): stage for number, stage in enumerate(value, 1)}
    if not isinstance(value, dict):
        return {prefix.removesuffix("."): value}
    return {key: leaf for name, item in value.items() for key, leaf in flattened(item, f"{prefix}{name}.").items()}


def recipe_descriptions() -> dict[str, str]:
    return {name: read_document(file)["description"] for name, file in built_in("recipe").items()}
