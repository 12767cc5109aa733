"""A study is the plan of a comparison: each recipe, with each variant of its settings, for each seed."""

import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.urls import is_url, without_secrets
from longtail.trainer.config.recipe.documents import locate, parse_yaml, read_document
from longtail.trainer.config.settings.base import Settings, Strict, validated

MAX_RUNS = 2000
MAX_SET_NAME = 60


class Variant(Strict):
    title: str
    recipe: str
    overrides: tuple[str, ...] = ()


class TableRow(Strict):
    title: str | None = None
    recipe: str
    set: Settings = {}


class StudyTable(Strict):
    description: str = ""
    rows: list[TableRow]
    missing: list[str] = []


class Study(Strict):
    version: int = 1
    variants: list[Variant]
    seeds: int
    preset: str | None
    missing: list[str]
    sets: list[str] = []  # The names of the data sets. Empty if the comparison has only one.

    def on_sets(self, names: list[str]) -> "Study":
        _check_size(len(self.variants) * self.seeds * len(names))
        return self.model_copy(update={"sets": names})

    def folder_names(self) -> list[str]:
        names: list[str] = []
        for variant in self.variants:
            name = _folder_name(variant.title)[:60] or "run"
            names.append(f"{name}-{len(names) + 1}" if name.casefold() in map(str.casefold, names) else name)
        return names


def plan_study(words: Sequence[str], table: str | None, vary: Sequence[str], seeds: int, preset: str | None) -> Study:
    """Build a study. `words` holds the command line's recipes and KEY=VALUE settings, in any order."""
    recipes, overrides = split_words(words)
    variants = [Variant(title=Path(name).stem, recipe=name) for name in dict.fromkeys(recipes)]
    missing = []
    if table:
        file = locate("table", table)
        listed = validated(StudyTable, read_document(file), str(file))
        missing = listed.missing
        for row in listed.rows:
            own = tuple(f"{key}={json.dumps(value)}" for key, value in row.set.items())
            recipe = str(locate("recipe", row.recipe, file.parent))
            variants.append(Variant(title=row.title or row.recipe, recipe=recipe, overrides=own))
    if not variants:
        raise UserError("Name the recipes to compare, or a list of them with --table.")
    for variant in variants:
        locate("recipe", variant.recipe)

    axes = [_axis(argument) for argument in vary]
    combinations = list(itertools.islice(itertools.product(*axes), MAX_RUNS + 1))
    _check_size(len(variants) * len(combinations) * seeds)
    varied = [
        Variant(
            title=" ".join([variant.title, *(label for label, _ in combination)]),
            recipe=variant.recipe,
            overrides=(*variant.overrides, *overrides, *(setting for _, setting in combination)),
        )
        for variant in variants
        for combination in combinations
    ]
    return Study(variants=varied, seeds=seeds, preset=preset, missing=missing)


def set_names(data: Sequence[str]) -> list[str]:
    """Name each set by the end of its path or URL, with as many parent folders as make the name unique."""
    wholes = [without_secrets(place) if is_url(place) else os.path.abspath(place) for place in data]  # noqa: PTH100
    paths = [[name for part in whole.split("/") if (name := _folder_name(part))] for whole in wholes]
    names = []
    for at, parts in enumerate(paths):
        for length in range(1, len(parts) + 1):
            endings = ["-".join(other[-length:])[-MAX_SET_NAME:] for other in paths]
            if [ending.casefold() for ending in endings].count(endings[at].casefold()) == 1:
                names.append(endings[at])
                break
        else:
            raise UserError(f"--data {wholes[at]} is given twice, or has a name too like another's. Give each once.")
    return names


def split_words(words: Sequence[str]) -> tuple[list[str], list[str]]:
    # Use os.path.isfile, because Path.is_file raises an error for a word that is too long to be a file name.
    overrides = [word for word in words if "=" in word and not os.path.isfile(word)]  # noqa: PTH113
    return [word for word in words if word not in overrides], overrides


def _folder_name(title: str) -> str:
    return re.sub(r"[^\w.=-]+", "-", title).strip(".-")


def _check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise UserError(f"That is more than the limit of {MAX_RUNS:,} runs in one comparison.")


def _axis(argument: str) -> list[tuple[str, str]]:
    """Parse KEY=A,B,C into a label and a setting for each value."""
    key, _, values = argument.partition("=")
    if not (key and values):
        raise UserError(f"Expected --vary KEY=A,B,C but found '{argument}'.")
    short = key.rpartition(".")[2]
    return [(f"{short}={value}", f"{key}={json.dumps(value)}") for value in parse_yaml(f"[{values}]", f"--vary {key}")]
