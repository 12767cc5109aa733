"""Finds a table's label column, and parses each of its cells into zero, one or several class names."""

import posixpath
import re
import sys
import unicodedata
from collections.abc import Collection, Sequence
from itertools import compress
from typing import NamedTuple

from longtail.common.text import clean_name, quoted, some, without_apostrophe
from longtail.data_prep.sources.catalog import ReadOptions
from longtail.data_prep.sources.classes import as_integer
from longtail.data_prep.sources.missing_values import is_missing_mark, means_no_label, missing_values_among
from longtail.data_prep.sources.split_names import is_filler, split_in, word_set, words_of
from longtail.data_prep.sources.tables.group_columns import is_group_title, is_place_title
from longtail.data_prep.sources.tables.path_columns import is_row_number
from longtail.data_prep.sources.tables.split_columns import BOOLEANS
from longtail.data_prep.sources.tables.table import BY_QUERY, SEVERAL, NoLabels, Table, UnclearLabels, title_key

_PLAIN_TITLES = ("labels", "class", "classname", "category", "species", "scientificname")
_SPECIES_TITLES = ("species", "scientificname", "speciesname", "taxonname", "binomial")
RANK_TITLES = ("kingdom", "phylum", "class", "order", "family", "genus")
_LABEL_WORDS = word_set(
    "label labels class classes category categories species target targets taxon breed diagnosis dx cls"
)
# A column with one of these words in its title is metadata about the image or the labelling, and not the label.
_OTHER_WORDS = word_set(
    "width height size x xmin xmax ymin ymax bbox box roi area date time timestamp datetime year month created updated "
    "latitude longitude lat lon url license licence author photographer annotator annotation by user rights note notes "
    "comment comments caption description confidence score probability count num predicted prediction guess source "
    "fold kfold index unnamed age sex weight frame hash mask iconic min max center lead"
)
_MEASURED = re.compile(r"[-+]?[0-9]*[.,][0-9]*[1-9][0-9]*")
_DOUBTFUL_NAMES = ("none", "unknown", "unlabeled", "unlabelled", "missing", "tbd", "-1")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([ ,.'][0-9]{3})+")
_EXPONENT = re.compile(r"[0-9](\.[0-9]+)?[eE]\+0?[0-9]")
_FRACTION = re.compile(r"[-+]?[0-9]*\.[0-9]+")
_NUMBERS_IN_A_BOX = 4
_LIST = re.compile(r"\[\s*(['\"0-9].*)?\]")


class Labels(NamedTuple):
    cells: Sequence[str]
    columns: list[int]  # This is empty if the labels are the names of the images' folders.
    described: str
    is_titled: bool = True


def mentions_label(title: str) -> bool:
    words = set(words_of(title))
    return title_key(title) in _SPECIES_TITLES or bool(words & _LABEL_WORDS and not words & _OTHER_WORDS)


def find_labels(table: Table, free: list[int], images: Sequence[str | None], options: ReadOptions) -> Labels:
    """Find each row's label. `free` lists the columns that are not already used for paths or splits.

    These are tried in order: the column named by --label-column, a column with a title such as `label` or `species`,
    one-hot columns, the only remaining column, and the name of each image's folder.
    """
    options.used.add("label_column")
    chosen = table.named_by("label", options.label_column) if options.label_column else table.roles.get("label")
    if chosen is not None:
        return _single_column(table, [chosen])
    free = [at for at in free if table.titles[at] or table.example(at)]
    free = [at for at in free if not is_row_number(table, at)] or free
    if titled := table.titled("label", among=free) or _usual_label_columns(table, free):
        return _check_epithets(table, _single_column(table, titled))
    titled = [at for at in free if _is_label_title(table.titles[at], table.is_nested)]
    if (labels := _one_hot(table, free)) and set(titled) <= set(labels.columns):
        return labels
    if titled:
        return _single_column(table, titled)

    by_folder = folder_labels(images)
    names = set(by_folder.cells) - {"."}
    are_classes = len(names) > 1 and not any(map(is_filler, names)) and not all(map(split_in, names))
    # Skip columns of JSON objects, because their fields have already been expanded into separate columns.
    free = [at for at in free if not table.example(at).startswith("{")]
    possible = [at for at in free if _may_be_label(table, at)]
    only = possible if len(free) == 1 else []
    if not any(table.titles):
        only = free if len(free) == 1 else _untitled_candidates(table, possible, free)
        if rivals := _rival_id_columns(table, only, possible, by_folder if are_classes else None):
            raise table.ambiguity("label", rivals)
    if len(only) == 1 and not (are_classes and is_place_title(table.titles[only[0]])):
        return _single_column(table, only)._replace(is_titled=False)
    # Fall back to the folder names as labels only if no column is a plausible label. Columns of unique ids, and
    # untitled numeric columns such as box coordinates, are not plausible.
    rivals = [at for at in possible if (table.titles[at] or _is_text(table, at)) and _repeats(table, at)]
    if len(free) > 1 and rivals:
        likely = {at: (not _LABEL_WORDS.isdisjoint(table.words(at)), at in rivals, _is_text(table, at)) for at in free}
        free.sort(key=lambda at: (len(set(table.sample(at))) > 1, likely[at]), reverse=True)
        raise table.ambiguity("label", free)
    if are_classes:
        return by_folder
    raise NoLabels(f"{table.name} has no column of labels:{table.listed()}Name one with --label-column. {BY_QUERY}")


def folder_labels(images: Sequence[str | None]) -> Labels:
    folders = [sys.intern(posixpath.basename(posixpath.dirname(image or "")) or ".") for image in images]
    return Labels(folders, [], "the folder that each image lies in", is_titled=False)


def _is_label_title(title: str, is_nested: bool) -> bool:
    """Return whether a column title clearly means "label".

    `dx` and `class_name` do. `dx_type` and `Finding Labels` do not, because they contain other words too.
    """
    own = title.rpartition(".")[2] if is_nested else title
    is_whole = set(words_of(own)) <= _LABEL_WORDS | {"id", "name"} or title_key(own) in _SPECIES_TITLES
    is_joined = title_key(own) in ("classid", "categoryid", "labelid", *_PLAIN_TITLES)
    return (is_joined or (is_whole and mentions_label(own))) and _OTHER_WORDS.isdisjoint(words_of(title))


def _single_column(table: Table, columns: list[int]) -> Labels:
    """Pick one of the candidate label `columns`, preferring class names to numeric ids.

    Raises if the columns do not divide the rows into the same classes.
    """
    if not (filled := [at for at in columns if table.example(at)]):
        raise UnclearLabels(
            f"{table.name}: {table.described(columns[0])} is empty, so no image has a label. The columns are:"
            f"{table.listed()}Fill it in, or name another with --label-column. {BY_QUERY}"
        )
    if not all(table.divides(filled[0], at) and table.divides(at, filled[0]) for at in filled[1:]):
        raise table.ambiguity("label", filled)
    column = min(filled, key=lambda at: (not _is_text(table, at), at not in table.titled(*_PLAIN_TITLES[:-1])))
    return Labels(table.columns[column], [column], table.described(column))


def _usual_label_columns(table: Table, free: list[int]) -> list[int]:
    """Return the columns with a common label title, such as `class`, `category` or `species`.

    If the table is a biological taxonomy, `class` is a rank (such as Aves), so the species column is returned.
    """
    titled = table.titled(*_PLAIN_TITLES, among=free)
    for column in table.titled("class", among=titled):
        species = table.titled(*_SPECIES_TITLES, among=free)
        is_taxonomy = bool(set(table.titled(*RANK_TITLES)) - set(table.titled("class")))
        if species and (is_taxonomy or table.divides(species[0], column)):
            return species
        names = (at for at in free if _may_be_label(table, at) and _is_text(table, at) and _repeats(table, at))
        if is_taxonomy and (
            finer := [at for at in names if table.divides(at, column) and not table.divides(column, at)]
        ):
            raise table.ambiguity("label", [*finer, column])
    return titled


def _check_epithets(table: Table, labels: Labels) -> Labels:
    """Raise if the `species` column omits the genus, and that would merge different species.

    For example, `americana` is both a marten (Martes americana) and a coot (Fulica americana).
    """
    for genus, species in zip(table.titled("genus"), table.titled("species", among=labels.columns), strict=False):
        if " " not in table.example(species) and table.example(genus) and not table.divides(species, genus):
            raise UnclearLabels(
                f"{table.name}: one value of {table.shown(species)} stands under several genera, which would merge. "
                f"To name the classes by {table.shown(genus)} and {table.shown(species)}, give --query the label "
                f"genus || ' ' || species (see docs/label-files.md). "
                f"To merge them, pass {table.option('label', species)}."
            )
    return labels


def _one_hot(table: Table, free: list[int]) -> Labels | None:
    """Read one-hot labels: a column for each class, where most rows mark exactly one. Return None for other tables."""
    marks = BOOLEANS | {"": False, "x": True}
    values = {at: {cell.lower() for cell in table.few_values(at, len(marks))} for at in free if table.titles[at]}
    columns = [at for at, own in values.items() if own and own <= marks.keys()]
    if sum(values[at] != {""} for at in columns) < 2:
        return None
    titles, rows = [table.titles[at] for at in columns], zip(*(table.columns[at] for at in columns), strict=True)
    cells = [sys.intern(SEVERAL.join(compress(titles, (marks[cell.lower()] for cell in row)))) for row in rows]
    described = f"a column for each class: {some(map(table.shown, columns))}"
    if 4 * sum(bool(cell) and SEVERAL not in cell for cell in cells) < 3 * len(cells):
        if len(columns) == len(free):
            raise UnclearLabels(
                f"{table.name} has {described}. But many rows mark none or several, and longtail learns one label "
                "for each image. Name one column with --label-column, or choose rows with --query."
            )
        return None
    return Labels(cells, columns, described)


def _may_be_label(table: Table, column: int) -> bool:
    is_other = _OTHER_WORDS.intersection(table.words(column)) or is_group_title(table.titles[column])
    return not is_other and not any(map(_MEASURED.fullmatch, table.sample(column)))


def _untitled_candidates(table: Table, possible: list[int], free: list[int]) -> list[int]:
    """Return the columns that may be the label in a table without a header.

    If the first free column is the only text column, it is the label, and the numbers after it are probably a bounding
    box. Otherwise the candidates are all text columns, plus the integer columns whose values cover most of the range
    from 0 to their maximum, as class ids do.
    """
    names = [at for at in possible if _is_text(table, at)]
    if names == free[:1]:
        return names
    ids = {at: {as_integer(cell) or 0 for cell in set(table.columns[at])} for at in possible if at not in names}
    return names + [at for at, own in ids.items() if max(own) / 2 < len(own) < len(table) and len(own) > 1]


def _rival_id_columns(table: Table, dense: list[int], possible: list[int], by_folder: Labels | None) -> list[int]:
    """In a table without a header, return the integer columns that could each be the class id, if there are several.

    `dense` lists the columns whose values cover most of their range, as class ids do. A column with sparse values
    counts only if the table has exactly two numeric columns, because otherwise it is probably an image size or a box
    coordinate. `by_folder` holds the labels that the images' folder names would give.
    """
    if any(_is_text(table, at) for at in possible):
        return []
    varying = [at for at in possible if len(set(table.columns[at])) > 1]
    repeating = [at for at in varying if 2 * len(set(table.columns[at])) <= len(table)]
    rivals = sorted({*dense, *repeating}) if len(varying) == 2 else dense
    if by_folder and len(dense) != 1:
        folders = by_folder.cells
        pairs = [len(set(zip(folders, table.columns[at], strict=True))) for at in dense]
        agree = [
            count == len(set(folders)) == len(set(table.columns[at])) for count, at in zip(pairs, dense, strict=True)
        ]
        if not dense or len(possible) >= _NUMBERS_IN_A_BOX or any(agree):
            return []
    return rivals if len(rivals) > 1 else []


def _repeats(table: Table, column: int) -> bool:
    return len(set(table.columns[column])) <= max(9, 0.9 * len(table))


def _is_text(table: Table, column: int) -> bool:
    return as_integer(table.example(column)) is None


def classes_in(cells: Collection[str], known: Collection[str] = ()) -> dict[str, tuple[str, ...]]:
    """Map each distinct label cell to the class names in it. A cell may hold zero, one or several names.

    A cell that is in `known` is always one class name, even if it looks like a missing value (`NA`) or a list (`a;b`).
    """
    plain = _plain_numbers(cells)
    names = {cell: [cell] if cell in known else _names(without_apostrophe(plain.get(cell, cell))) for cell in cells}
    single = {own[0] for own in names.values() if len(own) == 1}
    missing = missing_values_among({name for own in names.values() for name in own}, known)
    has_fractions = any(_FRACTION.fullmatch(name) and as_integer(name) is None for name in single)
    # `1.0` is the class `1`. Leading zeros are kept, since the codes `0101` and `101` may be two classes.
    shortest: dict[str, str] = {}
    for name in sorted(single, key=lambda name: (len(name), name)):
        if as_integer(name) is not None:
            digits = name.partition(".")[0]
            shortest.setdefault(digits, name if has_fractions else digits)

    def classes(name: str) -> list[str]:
        if name in known:
            return [name]
        if name in missing:
            return []
        # As in a spreadsheet, a leading apostrophe makes `'NA` the literal name `NA`.
        if name.startswith("'") and means_no_label(name[1:]):
            return [name[1:] or name]
        if as_integer(name) is not None:
            return [shortest.get(name.partition(".")[0], name)]
        for separators, enough in (("[;|]", any), (",", all)):
            parts = [part.strip() for part in re.split(separators, name) if part.strip()]
            if len(parts) > 1 and enough(part in single for part in parts):
                return parts
        return [name]

    return {cell: tuple(dict.fromkeys(c for name in own for c in classes(name))) for cell, own in names.items()}


def notes_on_doubtful_classes(classes: Collection[str]) -> list[str]:
    """Return notes for the user about suspicious class names, such as `unknown`, or `cat dog` beside `cat` and `dog`.

    Such names are still kept as classes, because a dataset may really have `tiger shark`, `tiger` and `shark`.
    """
    notes = []
    compounds = sorted(name for name in classes if " " in name and all(word in classes for word in name.split()))
    if compounds:
        names = some(map(quoted, compounds), 3)
        notes.append(f"{names} is made of other classes' names, and taken as a class: an image has one label.")
    if doubtful := sorted(name for name in classes if name.lower() in _DOUBTFUL_NAMES):
        notes.append(f"{some(map(quoted, doubtful))} is taken as a class. If it marks images with no label, empty it.")
    return notes


def _plain_numbers(cells: Collection[str]) -> dict[str, str]:
    """Undo a spreadsheet's formatting of whole numbers, such as `1 001`, `1,001` or `1.001E+03`.

    Returns the plain spelling of each cell, or an empty dict if some label is not a number.
    """
    numbers = [unicodedata.normalize("NFKC", cell) for cell in cells]
    # `1.000` is read as one thousand only if some other label is a plain number of three or more digits.
    has_bare = any(number.isdecimal() and len(number) > 2 for number in numbers)
    plain = {}
    for cell, number in zip(cells, numbers, strict=True):
        if _GROUPED.fullmatch(number) and (has_bare or "." not in number):
            plain[cell] = re.sub("[^0-9]", "", number)
        elif _EXPONENT.fullmatch(number) and float(number).is_integer():
            plain[cell] = str(int(float(number)))
        elif as_integer(number.replace(",", ".")) is not None and not ("," in number and "0" in numbers):
            plain[cell] = number.replace(",", ".")
        elif cell and not is_missing_mark(cell):
            return {}
    return plain


def _names(cell: str) -> list[str]:
    if _LIST.fullmatch(cell):  # This is how pandas writes a list.
        return [name for part in cell[1:-1].split(",") if (name := clean_name(part.strip(" '\"")))]
    return [name for part in cell.split(SEVERAL) if (name := clean_name(part))]
