"""Reading users' per-class tables (prior weights, or a taxonomy), and matching their rows to a model's classes."""

import math
import re
from collections.abc import Sequence
from itertools import compress
from numbers import Real
from pathlib import Path

from longtail.common.errors import UserError, suggest
from longtail.common.terminal import say
from longtail.common.text import fold_name, quoted
from longtail.data_prep.dataset.taxonomy import Taxonomy
from longtail.data_prep.sources.tables.per_class import matching_classes, read_per_class_table
from longtail.data_prep.sources.tables.table import Table
from longtail.data_prep.sources.tables.taxonomy import read_taxonomy_table

TOTALS = ("total", "grand total", "sum")
_AMOUNT_TITLES = ("count", "counts", "share", "weight", "prior", "percent")
_AMOUNT_TITLE = re.compile(r"count|share|weight|prior|percent|%|freq|images|photos|probab|proportion|^n$", re.I)
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,'’\s]*(e[-+]?\d+)?\s*%?", re.I)
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def read_taxonomy(file: Path, all_classes: Sequence[str], train_counts: Sequence[int]) -> Taxonomy:
    """Read the taxonomy of a model's classes. A class without training images needs no row."""
    lineages, reading = read_taxonomy_table(file, list(compress(all_classes, train_counts)))
    say(f"Taxonomy: {reading}")
    return lineages.taxonomy(all_classes).of_trained(train_counts)


def read_weights(file: Path, classes: Sequence[str]) -> dict[str, float]:
    """Read the count or share of each class in `file`. Percentages are converted to fractions."""
    table, class_column, names, matches = read_per_class_table(file, classes, _AMOUNT_TITLES)
    column = _amount_column(table, class_column)
    is_percent = re.search("%|percent", table.titles[column], re.I)
    rows = zip(names, table.columns[column], matches, strict=True)
    cells = [(name, cell) for name, cell, labels in rows if labels or fold_name(name) not in TOTALS]
    # "1.500" could mean 1500 or 1.5. It is read as 1.5 only if another cell, such as 0.25, has a clear decimal point.
    has_decimals = any("." in cell and not _THOUSANDS_OR_DECIMALS.fullmatch(cell) for _, cell in cells)
    amounts = []
    for name, cell in cells:
        where = f"{file}: {quoted(name)} has {quoted(cell)}"
        if _THOUSANDS_OR_DECIMALS.fullmatch(cell) and ("," in cell or not has_decimals):
            raise UserError(f"{where}, which may have thousands or decimals. Write it like 1500 or 1.5.")
        try:
            number = float(re.sub(r"[\s'’%]", "", cell).replace(",", "."))
        except ValueError:
            raise UserError(f"{where} where a count or share belongs. Write it like 1500, 0.25 or 25%.") from None
        amounts.append((name, number / 100 if is_percent or "%" in cell else number))
    return weights_by_class(str(file), amounts, classes)


def weights_by_class(where: str, amounts: Sequence[tuple[str, object]], classes: Sequence[str]) -> dict[str, float]:
    """Validate (class name, amount) pairs, and return them keyed by the model's spelling of each class name.

    `where` names their source in error messages.
    """
    weights: dict[str, float] = {}
    matches = matching_classes([str(given) for given, _ in amounts], classes)
    for (given, amount), labels in zip(amounts, matches, strict=True):
        if not isinstance(amount, Real) or not 0 <= float(amount) < math.inf:
            raise UserError(f"{where}: '{given}' has {amount!r}, but a count or share is a number from 0 up.")
        names = [classes[label] for label in labels]
        if len(names) > 1:
            raise UserError(f"{where}: '{given}' could be '{names[0]}' or '{names[1]}'. Spell it as one of them.")
        if not names and amount:
            hint = suggest(str(given), classes)
            raise UserError(f"{where}: the model has no class '{given}'. {hint if len(hint) < 300 else ''}")
        if names and names[0] in weights:
            raise UserError(f"{where} names '{names[0]}' twice. Keep one row for each class.")
        weights |= dict.fromkeys(names, float(amount))
    if not 0 < sum(weights.values()) < math.inf:
        raise UserError(f"{where} gives no class a share above zero.")
    return weights


def _amount_column(table: Table, class_column: int) -> int:
    others = (at for at in range(len(table.columns)) if at != class_column)
    columns = [at for at in others if any(map(_NUMBER.fullmatch, table.columns[at]))]
    if not columns:
        raise UserError(f"{table.name} needs a column of counts or shares beside the class names.")
    titled = [at for at in columns if _AMOUNT_TITLE.search(table.titles[at])]
    # Counts are preferred to shares, because shares have often been rounded.
    for candidates in (columns, titled, table.titled("count", "counts", among=titled)):
        if len(candidates) == 1:
            return candidates[0]
    raise UserError(f"{table.name} has {len(columns)} columns of numbers. Put the header 'count' above the one to use.")
