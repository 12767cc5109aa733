"""Reads a taxonomy: a table that gives the genus, family or other coarser ranks of each class."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from longtail.common.errors import UserError
from longtail.common.text import clean_name, fold_name, quoted, some, without_apostrophe
from longtail.data_prep.dataset.taxonomy import Lineages, Rank, Taxonomy
from longtail.data_prep.sources.classes import as_integer
from longtail.data_prep.sources.missing_values import missing_values_among
from longtail.data_prep.sources.split_names import word_set, words_of
from longtail.data_prep.sources.tables.per_class import PerClassTable, near_matches, read_per_class_table
from longtail.data_prep.sources.tables.table import Table, title_key

# The Linnaean ranks, from the finest to the coarsest.
_LINNAEAN_RANKS = [
    prefix + rank
    for rank in ("species", "genus", "tribe", "family", "order", "class", "phylum", "kingdom")
    for prefix in ("infra", "sub", "", "super")
]
# A column with one of these words in its title is an attribute of a class. It is never used as a taxonomic rank, even
# if its values happen to form a hierarchy.
_ATTRIBUTE_WORDS = word_set(
    "status rank level epithet author authors authority authorship source note notes remark remarks comment comments "
    "description common vernacular synonym synonyms count images photos year date iucn native invasive extinct"
)
_ATTRIBUTE_VALUES = word_set("accepted doubtful synonym valid invalid true false yes no")
_UNKNOWN_TAXA = frozenset(("none", "unknown", "unassigned", "not assigned", "unclassified", "incertae sedis"))
# A few taxa in a real taxonomy seem to have two parents because they share a name: Prunella is both a bird genus and a
# plant genus. This is the largest fraction of rows that may be affected.
_MAX_SHARE_OF_HOMONYMS = 0.05

Ancestry = tuple[str, ...]  # The keys of a taxon's ancestors, coarsest first. An unknown ancestor is "".


class TaxonomyTable(NamedTuple):
    lineages: Lineages
    reading: str  # A message that says which columns were used, and why the others were not.


class _Column(NamedTuple):
    title: str
    cells: list[str]  # A missing value is "".
    keys: list[str]  # The cells normalised for comparison: case-folded, with no trailing full stop.


def read_taxonomy_table(source: Path | Table, classes: Sequence[str], needs_every_class: bool = True) -> TaxonomyTable:
    """Read the higher taxa (genus, family and so on) of each of `classes` from a taxonomy table.

    With `needs_every_class`, a class that has no row is an error, unless it is itself a higher taxon in the table, such
    as the genus `Quercus sp.`
    """
    found = read_per_class_table(source, classes, _LINNAEAN_RANKS)
    file, written, rows_of_class = found.table.name, found.table.titles, _rows_of_classes(found, classes)
    titles = [title or f"column {at + 1}" for at, title in enumerate(written)]
    titles = [f"{title} (column {at + 1})" if title in titles[:at] else title for at, title in enumerate(titles)]
    columns = [_column(title, cells) for title, cells in zip(titles, found.table.columns, strict=True)]
    others = [column for at, column in enumerate(columns) if at != found.column and any(column.cells)]
    hierarchy, unused = _find_hierarchy(file, others, columns[found.column])

    for name, rows in rows_of_class.items():
        if any(len({column.keys[row] for row in rows}) > 1 for column in hierarchy):
            raise UserError(f"{file} has two different rows for {quoted(name)}. Keep one.")
    listed, first_rows = list(rows_of_class), [rows[0] for rows in rows_of_class.values()]
    ranks = [_rank(column, hierarchy[at + 1 :][::-1], first_rows, listed) for at, column in enumerate(hierarchy)]
    # If the file is a JSON object keyed by class name, the JSON reader has titled that column `path`.
    class_title = "class" if written[found.column] in ("", "path") else titles[found.column]
    lineages = Lineages.of(Taxonomy(class_title=class_title, ranks=ranks), listed)
    if needs_every_class and (missing := [name for name in classes if lineages.find(name) is None]):
        spare = (name for name, labels in zip(found.names, found.matches, strict=True) if not labels)
        advice = near_matches(missing, spare) or "Add them; a rank that is not known may stay empty."
        raise UserError(
            f"{file} has no row for {len(missing):,} of the classes: {some(map(quoted, missing))}. {advice}"
        )

    grouping = [rank.title for rank in lineages.taxonomy(classes).grouping_ranks(len(classes))]
    unused |= {title: "groups no classes or all" for title in lineages.titles if title not in grouping}
    not_used = ", ".join(f"{title} ({reason})" for title, reason in unused.items())
    not_used = f" Not used: {not_used}." if unused else ""
    if not grouping:
        raise UserError(f"{file} has no coarser rank, which must group some of the classes but not all.{not_used}")
    reading = f"classes in {quoted(titles[found.column])}; coarser ranks: {', '.join(grouping)}."
    if not any(written):
        reading += " The file has no header."
    return TaxonomyTable(lineages, reading + not_used)


def _rows_of_classes(found: PerClassTable, classes: Sequence[str]) -> dict[str, list[int]]:
    """Map each class name to its row numbers in the table. Classes that have no row are left out."""
    rows = defaultdict(list)
    for row, labels in enumerate(found.matches):
        if len(labels) == 1:
            rows[classes[labels[0]]].append(row)
    return {name: rows[name] for name in classes if name in rows}


def _column(title: str, cells: Sequence[str]) -> _Column:
    names = {cell: clean_name(cell) for cell in set(cells)}
    missing = missing_values_among(set(names.values()))
    for cell, name in names.items():
        if name in missing or name.lower() in _UNKNOWN_TAXA:
            names[cell] = ""
        else:
            names[cell] = "NA" if name == "'NA" else without_apostrophe(name)
    keys = {cell: fold_name(name).rstrip(".") for cell, name in names.items()}
    return _Column(title, [names[cell] for cell in cells], [keys[cell] for cell in cells])


def _find_hierarchy(file: str, columns: list[_Column], names: _Column) -> tuple[list[_Column], dict[str, str]]:
    """Return the columns that are taxonomic ranks, finest first, and a reason for rejecting each other column.

    A standard rank such as genus or family is always accepted. Any other column must form a hierarchy with the rest:
    each of its values has one parent in every coarser rank, and each value of a finer rank has one parent in it.
    """
    unused: dict[str, str] = {}
    linnaean: list[tuple[int, _Column]] = []
    candidates = []
    titles = {_rank_title(column) for column in columns}
    has_genus = any(_linnaean_rank(column, names, titles) == "genus" for column in columns)
    for column in columns:
        values = set(column.keys) - {""}
        if _is_epithet(column, names, has_genus):
            unused[column.title] = "an epithet"
        elif _ATTRIBUTE_WORDS.intersection(words_of(column.title)) or values <= _ATTRIBUTE_VALUES:
            unused[column.title] = "an attribute, not a rank"
        elif rank := _linnaean_rank(column, names, titles):
            linnaean.append((_LINNAEAN_RANKS.index(rank), column))
        elif len(set(zip(names.keys, column.keys, strict=True))) - column.keys.count("") <= len(values):
            unused[column.title] = "groups no classes or all"
        else:
            candidates.append(column)
    hierarchy = [column for _, column in sorted(linnaean, key=lambda pair: pair[0])]
    # Qualify each taxon with its ancestors, so that two taxa with the same name count as different below.
    compared = [_with_ancestors(column, hierarchy[at + 1 :]) for at, column in enumerate(hierarchy)]
    nested = [column for column in candidates if all(_nest(column, rank) for rank in compared)]
    nested = _without_crossing_columns(file, nested)
    # Handle text columns before numeric columns, so that `genus_id` is dropped as a duplicate of `genus`.
    for column in sorted(candidates, key=_is_numeric):
        finer = [rank for rank in compared if _lies_within(rank, column)]
        if column not in nested:
            unused[column.title] = "does not nest with the ranks"
        elif _is_numeric(column) and any(_lies_within(column, rank) for rank in finer):
            unused[column.title] = "repeats a rank"
        else:
            hierarchy.insert(len(finer), column)
            compared.insert(len(finer), column)
    return hierarchy, unused


def _with_ancestors(column: _Column, ancestors: list[_Column]) -> _Column:
    rows = zip(column.keys, *(ancestor.keys for ancestor in ancestors), strict=True)
    return column._replace(keys=["/".join(row) if row[0] else "" for row in rows])


def _without_crossing_columns(file: str, columns: list[_Column]) -> list[_Column]:
    """Drop the columns that do not form a hierarchy with the others. Raise if it is unclear which one to drop."""
    crossing = [
        (one, other) for one, other in combinations(range(len(columns)), 2) if not _nest(columns[one], columns[other])
    ]
    dropped = set()
    while crossing:
        counts = Counter(at for pair in crossing for at in pair)
        worst = {at for at, count in counts.items() if count == max(counts.values())}
        pair = next((pair for pair in crossing if worst.issuperset(pair)), None)
        if pair and len(worst) == len(counts):
            first, second = (quoted(columns[at].title) for at in pair)
            raise UserError(
                f"{file}: {first} and {second} cut across each other, so they are not both ranks of one taxonomy. "
                "Delete the one that is not a rank, or give the ranks their usual titles, such as genus and family."
            )
        dropped |= worst
        crossing = [pair for pair in crossing if worst.isdisjoint(pair)]
    return [column for at, column in enumerate(columns) if at not in dropped]


def _rank_title(column: _Column) -> str:
    """Return the column's title as a plain rank name. `taxon_family_name` and `Family` both give `family`."""
    return re.sub("^taxon|name$", "", title_key(column.title))


def _linnaean_rank(column: _Column, names: _Column, titles: set[str]) -> str | None:
    """The Linnaean rank that the column holds, judged by its title or else by its values."""
    title = _rank_title(column)
    if _is_numeric(column):
        return None
    # Treat `class` as the biological rank only if other biological ranks are present. In other datasets, a `class` may
    # be finer than a `family`.
    if title in _LINNAEAN_RANKS and (title != "class" or titles & {"genus", "order", "phylum", "kingdom"}):
        return title
    pairs = [(key, name) for key, name in zip(column.keys, names.keys, strict=True) if key]
    if "genus" not in titles and all(name.startswith(f"{key} ") for key, name in pairs):
        return "genus" if all(re.match("[A-Z][a-z]+ [a-z]", name) for name in filter(None, names.cells)) else None
    if "family" not in titles and all(key.endswith(("idae", "aceae")) for key, _ in pairs):
        return "family"
    return None


def _is_epithet(column: _Column, names: _Column, has_genus: bool) -> bool:
    """Whether the column holds the second word of scientific names, such as `vulgaris`."""
    pairs = [(key, name) for key, name in zip(column.keys, names.keys, strict=True) if key]
    is_second_word = 2 * sum(name.split()[1:2] == [key] for key, name in pairs) > len(pairs)
    if _rank_title(column) == "species":
        return is_second_word or (has_genus and all(cell.islower() for cell in filter(None, column.cells)))
    return is_second_word and has_genus and _rank_title(column) not in _LINNAEAN_RANKS


def _is_numeric(column: _Column) -> bool:
    return all(as_integer(key) is not None for key in set(column.keys) - {""})


def _nest(one: _Column, other: _Column) -> bool:
    return _lies_within(one, other) or _lies_within(other, one)


def _lies_within(finer: _Column, coarser: _Column) -> bool:
    """Return whether nearly every value of `finer` appears with only one value of `coarser`.

    Values that occur in just one row are no evidence either way, and are not counted.
    """
    pairs = Counter(pair for pair in zip(finer.keys, coarser.keys, strict=True) if all(pair))
    parents = Counter(value for value, _ in pairs)
    rows_of_homonyms = sum(rows for (value, _), rows in pairs.items() if parents[value] > 1)
    rows_that_repeat = sum(rows for (value, _), rows in pairs.items() if parents[value] > 1 or rows > 1)
    return rows_of_homonyms <= _MAX_SHARE_OF_HOMONYMS * rows_that_repeat


def _rank(column: _Column, ancestors: list[_Column], rows: list[int], classes: Sequence[str]) -> Rank:
    """Group the classes by their taxon in `column`. Same-named taxa with different `ancestors` are kept separate."""
    lineages = [tuple(ancestor.keys[row] for ancestor in ancestors) for row in rows]
    by_name = defaultdict(list)
    for row, lineage in zip(rows, lineages, strict=True):
        by_name[column.keys[row]].append(lineage)
    completed = {key: _complete_lineages(own) for key, own in by_name.items() if key}
    spellings = {key: cell for ancestor in ancestors for key, cell in zip(ancestor.keys, ancestor.cells, strict=True)}

    positions: dict[object, int] = {}
    names: list[str] = []
    parents = []
    for class_name, row, lineage in zip(classes, rows, lineages, strict=True):
        key = column.keys[row]
        taxon = (key, completed[key][lineage]) if key else class_name
        if taxon not in positions:
            positions[taxon] = len(names)
            name = column.cells[row] or class_name
            if key and len(homonyms := set(completed[key].values())) > 1:
                telling = _distinguishing_ancestors(completed[key][lineage], homonyms)
                name += f" ({', '.join(spellings[ancestor] or 'unknown' for ancestor in telling)})"
            names.append(name)
        parents.append(positions[taxon])
    return Rank(title=column.title, names=names, parents=parents)


def _complete_lineages(lineages: list[Ancestry]) -> dict[Ancestry, Ancestry]:
    """Fill in the unknown ancestors in `lineages`, which are the ancestor lists of taxa that have the same name.

    Returns a map from each lineage to its completed form. Gaps are filled only if exactly one other lineage fits.
    """
    taxa: list[list[str]] = []
    taxon_of = {}
    for lineage in sorted(dict.fromkeys(lineages), key=lambda lineage: lineage.count("")):
        fitting = [t for t in taxa if all(a == b or not (a and b) for a, b in zip(t, lineage, strict=True))]
        if len(fitting) == 1:
            taxon = fitting[0]
            taxon[:] = [known or other for known, other in zip(taxon, lineage, strict=True)]
        else:
            taxa.append(taxon := list(lineage))
        taxon_of[lineage] = taxon
    return {lineage: tuple(taxon) for lineage, taxon in taxon_of.items()}


def _distinguishing_ancestors(lineage: Ancestry, homonyms: set[Ancestry]) -> list[str]:
    """Return the coarsest ancestors in `lineage` that distinguish this taxon from other taxa with the same name."""
    ancestors, others = [], homonyms - {lineage}
    for at, ancestor in enumerate(lineage):
        alike = {other for other in others if other[at] == ancestor}
        if alike != others:
            ancestors.append(ancestor)
        others = alike
    return ancestors
