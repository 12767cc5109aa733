"""Which columns give the splits, and which tie rows into groups."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from longtail.common.errors import UserError
from longtail.data_prep.sources.catalog import SPLIT_NAMES, split_name
from longtail.data_prep.sources.classes import clean_name, is_missing_mark
from longtail.data_prep.sources.label_files import as_integer
from longtail.data_prep.sources.options import NONE, ReadOptions
from longtail.data_prep.sources.tables import Table, title_key
from longtail.data_prep.sources.wording import quoted, some
from longtail.data_prep.sources.words import other_words, split_in, word_set, words_of

BOOLEANS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "t"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n", "f"), False),
}
_GROUP_WORDS = word_set(
    "group sequence seq burst lesion patient observation obs occurrence specimen individual subject participant "
    "video clip track event encounter session study series slide case exam"
)
_GROUP_TITLES = frozenset(
    word + end
    for word in _GROUP_WORDS
    for end in ("", "id", "uuid", "uid", "no", "nr", "number", "name", "key", "code")
) | {f"id{word}" for word in _GROUP_WORDS}
_PLACE_WORDS = word_set("location site station camera deployment hospital photographer user device plot farm")
_OTHER_SPLITS = word_set("dev eval evaluation holdout heldout query gallery")
_MOST_SPLITS = 20


class Found(NamedTuple):
    values: Sequence[str | None]
    columns: list[int]
    described: str


def nothing(table: Table) -> Found:
    return Found([None] * len(table), [], "")


def find_splits(table: Table, free: list[int], options: ReadOptions) -> Found:
    options.used.add("split_column")
    if options.split_column == NONE:
        return nothing(table)
    if options.split_column is not None:
        columns = [table.named_by("split", options.split_column)]
    else:
        free = [at for at in free if any(table.columns[at])]
        columns = table.titled("split", among=free) or table.titled("subset", among=free)
        columns = columns or [at for at in free if _holds_split_words(table, at)]
        if not columns:
            flags = [at for at in free if _is_flag(table, at)]
            found = _from_flags(table, flags) if flags else nothing(table)
            if 2 * found.values.count("val") > len(table):
                raise UserError(
                    f"{table.name}: {table.shown(flags[0])} would put most images in val. If it marks a split, pass "
                    f"{table.option('split', flags[0])}; if it marks sound images, --split-column {NONE}."
                )
            return found
    if _is_flag(table, columns[0]):
        return _from_flags(table, columns[:1])
    first, *others = (_from_words(table, column) for column in columns)
    if any(other.values != first.values for other in others):
        raise table.ambiguity("split", columns)
    return first


def check_no_split_is_missed(table: Table, unused: Sequence[int]) -> None:
    """A column of `train` and one or two unknown words most likely keeps some images out of training."""
    for column in unused:
        values = sorted(set(table.columns[column]))
        if 1 < len(values) <= 4 and any(map(_is_split_word, values)):
            raise UserError(
                f"{table.name}: {table.shown(column)} holds {some(map(quoted, values))}, and may give the splits. "
                f"Write train, val and test there, or pass --split-column {NONE}."
            )


def _holds_split_words(table: Table, column: int) -> bool:
    values = set(table.columns[column]) - {""}
    if len(values) > _MOST_SPLITS or title_key(table.titles[column]) in ("label", "labels", "class", "category"):
        return False
    splits = [split for value in values if "/" not in value and (split := split_in(value))]
    splits += [value for value in values if "train" in splits and title_key(value) in _OTHER_SPLITS]
    if len(set(splits)) > 1:
        return 2 * len(splits) >= len(values)
    return set(splits) <= {"val", "test"} and all(map(_is_split_word, values))


def _is_split_word(value: str) -> bool:
    """Without `train` beside it, `valid` more likely says that a row is sound."""
    return value.lower() in SPLIT_NAMES and value.lower() != "valid"


def _from_words(table: Table, column: int) -> Found:
    cells = table.columns[column]
    values = list(dict.fromkeys(cells))
    if all(not value or value.lower() in BOOLEANS or as_integer(value) is not None for value in values):
        raise UserError(
            f"{table.name}: {table.shown(column)} holds {some(map(quoted, values))}, which do not say which images "
            f"are for training. Write train, val and test there, or pass --split-column {NONE}."
        )
    # `seg_test` means test. But `test_hard` is a split of its own beside `test`, or where splits have plain names.
    plain = {SPLIT_NAMES.get(value.lower()) for value in values}
    are_names = "train" in plain and column in table.titled("split", "subset")
    splits = {}
    for value in values:
        try:
            if not value or is_missing_mark(value):
                raise UserError(f"{table.shown(column)} has no split. Fill it in or delete the row.")
            split = split_in(value)
            is_own = are_names or (split in plain and other_words(value))
            splits[value] = split if split and not is_own else split_name(value)
        except UserError as error:
            raise UserError(f"{table.name}, {table.place(cells.index(value))}: {error}") from None
    return Found([splits[cell] for cell in cells], [column], table.described(column))


def _is_flag(table: Table, column: int) -> bool:
    """A column of booleans with a title such as `is_valid`."""
    title = table.titles[column]
    if not split_in(title) or set(other_words(title)) - {"is", "in", "for", "use", "used", "as", "flag", "sample"}:
        return False
    return all(not cell or cell.lower() in BOOLEANS for cell in set(table.columns[column]))


def _from_flags(table: Table, columns: list[int]) -> Found:
    flagged = {at: split_in(table.titles[at]) for at in columns}
    otherwise = "test" if "train" in flagged.values() and "test" not in flagged.values() else "train"
    values: list[str | None] = []
    for row in range(len(table)):
        splits = [split for at, split in flagged.items() if BOOLEANS.get(table.columns[at][row].lower())]
        if len(splits) > 1 or (not splits and {"train", "test"} <= set(flagged.values())):
            raise UserError(f"{table.name}, {table.place(row)}: mark exactly one of {some(map(table.shown, columns))}.")
        values.append(splits[0] if splits else otherwise)
    meanings = ", ".join(f"{split} where {table.shown(at)} is true" for at, split in flagged.items())
    return Found(values, columns, f"{meanings}, otherwise {otherwise}")


def is_group_title(title: str) -> bool:
    return title_key(title) in _GROUP_TITLES


def find_groups(table: Table, free: list[int], labels: Sequence[str], options: ReadOptions) -> Found:
    options.used.add("group_column")
    if options.group_column == NONE:
        return nothing(table)
    if options.group_column is not None:
        columns = [table.named_by("group", options.group_column)]
    else:
        columns = table.titled("group", "groupid", among=free) or [
            at for at in free if is_group_title(table.titles[at]) and _ties_rows(table, at, labels)
        ]
    if not columns:
        return nothing(table)
    values = _joined([_group_values(table.columns[at]) for at in columns])
    return Found(values, columns, f"{some(map(table.described, columns))} ({len(set(values) - {None}):,} groups)")


def possible_groups(table: Table, unused: Sequence[int]) -> list[int]:
    """Columns that may tie images together, such as a camera's site, but whose title leaves it open."""

    def may_be(column: int) -> bool:
        words = words_of(table.titles[column])
        is_id = words[-1:] == ["id"] and title_key(table.titles[column]) not in ("id", "imageid", "annotationid")
        return is_id or is_group_title(table.titles[column]) or bool(_PLACE_WORDS.intersection(words))

    return [at for at in unused if may_be(at) and 1 < len(set(table.columns[at])) < len(table)]


def _ties_rows(table: Table, column: int, labels: Sequence[str]) -> bool:
    """Not if nothing repeats, if each class is one group, or if a bare title such as `study` has but a few values."""
    values = _group_values(table.columns[column])
    sizes = Counter(filter(None, values))
    if max(sizes.values(), default=0) < 2:
        return False
    is_label = len(sizes) == len(set(labels)) == len(set(zip(values, labels, strict=True)))
    is_bare = title_key(table.titles[column]) in _GROUP_WORDS
    return not is_label and len(sizes) >= (max(3, min(20, len(table) / 10)) if is_bare else 2)


def _group_values(cells: Sequence[str]) -> list[str | None]:
    def group(cell: str) -> str | None:
        number = as_integer(cell)
        if is_missing_mark(cell) or number == -1 or cell.lower() in ("none", "unknown"):
            return None
        return str(number) if number is not None else clean_name(cell).casefold() or None

    groups = {cell: group(cell) for cell in set(cells)}
    return [groups[cell] for cell in cells]


def _joined(columns: list[list[str | None]]) -> Sequence[str | None]:
    """One group for all the rows that any of the columns tie together."""
    if len(columns) == 1:
        return columns[0]
    parent: dict[str, str] = {}

    def root(key: str) -> str:
        while parent.setdefault(key, key) != key:
            parent[key] = parent[parent[key]]
            key = parent[key]
        return key

    rows = [[f"{at}:{value}" for at, value in enumerate(row) if value] for row in zip(*columns, strict=True)]
    for keys in rows:
        for key in keys[1:]:
            first, second = sorted((root(keys[0]), root(key)))
            parent[second] = first
    return [root(keys[0]) if keys else None for keys in rows]
