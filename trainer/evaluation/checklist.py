"""`--only`: limiting a model's answers to a checklist of species or higher taxa."""

import os
from collections import defaultdict
from collections.abc import Collection
from itertools import zip_longest
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path
from longtail.common.terminal import say
from longtail.common.text import counted, quoted, some
from longtail.data_prep.dataset.taxonomy import spelling_key, taxon_key
from longtail.data_prep.sources.tables.per_class import CLASS_TITLES, SpeciesIndex, near_matches
from longtail.data_prep.sources.tables.table import read_rows, title_key
from longtail.trainer.model.metadata import ModelMetadata

Checklist = AnyPath | Collection[str]
_TITLES = (*CLASS_TITLES, "taxon", "taxonname", "speciesname", "commonname")
_MOST_TITLE_ROWS = 10


def listed_classes(checklist: Checklist, metadata: ModelMetadata) -> list[bool]:
    """Return, for each class id, whether the checklist names the class or one of its higher taxa.

    Names that the model does not know are counted and skipped, since a regional list has many such species.
    """
    index = _ModelNames(metadata)
    if isinstance(checklist, str | os.PathLike):
        where, names = f"The checklist {checklist}", _read_names(local_path(checklist, "--only"), index)
    else:
        where, names = "The checklist", list(map(str, checklist))
    matches = {name: index.classes_of(name) for name in names}
    is_listed = np.zeros(len(metadata.classes), bool)
    is_listed[[label for labels in matches.values() for label in labels]] = True
    is_listed &= np.array(metadata.checklist or metadata.train_counts, bool)

    unknown = [name for name, labels in matches.items() if not labels]
    advice = "" if metadata.taxonomy else " A genus or family is known only with a --taxonomy."
    if not is_listed.any():
        similar = near_matches(metadata.trained_classes, unknown)
        raise UserError(f"{where} names none of the classes that the model can predict. {similar}{advice}")
    line = f"{where} allows {is_listed.sum():,} of the model's {len(metadata.trained_classes):,} classes."
    if unknown:
        line += f" Passed over {counted(len(unknown), 'name')} that it lacks: {some(map(quoted, unknown), 3)}.{advice}"
    say(line)
    return is_listed.tolist()


class _ModelNames:
    """Looks up the classes of a model by their own names, and by the names of their higher taxa."""

    def __init__(self, metadata: ModelMetadata) -> None:
        self._ids, self._species = np.flatnonzero(metadata.train_counts), SpeciesIndex(metadata.trained_classes)
        self._taxa: dict[str, list[int]] = defaultdict(list)
        for rank in metadata.taxonomy.ranks if metadata.taxonomy else ():
            # Two taxa can share a name. Plain `Morus` then matches both of them, and `Morus (Plantae)` matches only
            # one.
            keys = [{spelling_key(name), taxon_key(name)} for name in rank.names]
            for label in self._ids.tolist():
                for key in keys[rank.parents[label]]:
                    self._taxa[key].append(label)

    def species(self, name: str) -> list[int]:
        return self._ids[self._species.find(name)].tolist()

    def classes_of(self, name: str) -> list[int]:
        return self.species(name) or self._taxa.get(spelling_key(name)) or self._taxa.get(taxon_key(name), [])


def _read_names(file: Path, index: _ModelNames) -> list[str]:
    """Read a checklist with one name per line. For a table, read the column with the most specific names."""
    rows = [row for row in read_rows(file) if not row[0].startswith("#")]
    if len(rows) == 1:
        return list(filter(None, rows[0]))
    titled: list[int] = []
    for at, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if any(map(index.classes_of, row)):
            break
        if titled := [column for column, cell in enumerate(row) if title_key(cell) in _TITLES]:
            # If there is also a species column, a column titled `class` holds the taxonomic rank, not the names.
            titled = [column for column in titled if title_key(row[column]) != "class"] or titled
            rows = rows[at + 1 :]
            break
    columns = [list(filter(None, dict.fromkeys(cells))) for cells in zip_longest(*rows, fillvalue="")]

    def fitness(column: int) -> tuple[int, bool, int]:
        # Prefer a column of species, because a column of genera would also allow species that the table does not list.
        names = columns[column]
        species, taxa = (sum(bool(find(name)) for name in names) for find in (index.species, index.classes_of))
        return species, column in titled, taxa

    return columns[max(range(len(columns)), key=fitness)] if columns else []
