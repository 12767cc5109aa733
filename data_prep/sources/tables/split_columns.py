"""Finds the columns that give each row's split."""

from collections.abc import Sequence
from operator import indexOf

from longtail.common.errors import UserError
from longtail.common.text import quoted, some
from longtail.data_prep.sources.catalog import NONE, SPLIT_NAMES, ReadOptions, split_name
from longtail.data_prep.sources.classes import as_integer
from longtail.data_prep.sources.missing_values import is_missing_mark
from longtail.data_prep.sources.split_names import ends_in_split, other_words, split_in, split_names_among, word_set
from longtail.data_prep.sources.tables.table import Found, Table, title_key

BOOLEANS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "t"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n", "f"), False),
}
_OTHER_SPLITS = word_set("dev eval evaluation holdout heldout query gallery")
_SPLIT_TITLE_WORDS = word_set("split partition holdout heldout")
_FREE_TEXT_WORDS = word_set("note notes comment comments caption description author photographer annotator user")
_MOST_SPLITS = 20


def find_splits(table: Table, free: list[int], options: ReadOptions) -> Found:
    """Read each row's split from the column that --split-column names.

    Without that option, look among the `free` (not yet assigned) columns for one that holds splits.
    """
    options.used.add("split_column")
    if options.split_column == NONE:
        return table.nothing()
    if options.split_column is not None:
        columns = [table.named_by("split", options.split_column)]
    else:
        free = [at for at in free if any(table.columns[at])]
        columns = table.titled("split", among=free) or table.titled("subset", among=free)
        columns = columns or [at for at in free if _holds_split_words(table, at)]
        if not columns:
            # A column such as `is_valid` marks the validation split only if at most half of its rows are true.
            # Otherwise it probably means that the row passed some check.
            flags = [at for at in free if _is_flag(table, at)]
            marked = {at: sum(BOOLEANS.get(cell.lower(), 0) for cell in table.columns[at]) for at in flags}
            flags = [at for at in marked if "valid" not in table.words(at) or 2 * marked[at] <= len(table)]
            return _from_flags(table, flags) if flags else table.nothing()
    if _is_flag(table, columns[0]):
        return _from_flags(table, columns[:1])
    first, *others = (_from_words(table, column) for column in columns)
    if any(other.values != first.values for other in others):
        raise table.ambiguity("split", columns)
    return first


def may_hold_splits(table: Table, column: int) -> bool:
    """Return whether the column seems to hold splits, even if they are too unclear to be read automatically."""
    if not table.example(column):
        return False
    if table.titled("split", "subset", among=[column]) or _holds_split_words(table, column) or _is_flag(table, column):
        return True
    values = sorted(table.few_values(column, 4))
    return len(values) > 1 and _may_give_splits(table, column, values)


def check_no_split_is_missed(table: Table, unused: Sequence[int]) -> None:
    """Raise if one of the `unused` columns seems to hold splits. Ignoring it could put test images in `train`."""
    for column in unused:
        values = sorted(table.few_values(column, 4))
        if len(values) > 1 and _may_give_splits(table, column, values):
            raise _unclear_splits_error(table, column, values, "and may give the splits")


def _unclear_splits_error(table: Table, column: int, values: list[str], problem: str) -> UserError:
    remedy = f"Turn them into train, val and test with --query, or pass --split-column {NONE}."
    return UserError(f"{table.name}: {table.shown(column)} holds {some(map(quoted, values))}, {problem}. {remedy}")


def _may_give_splits(table: Table, column: int, values: list[str]) -> bool:
    # A column titled `cv_split` with values 0 and 1 may hold splits. Columns titled `three_partition_label` or
    # `soil_partition` do not.
    title = set(other_words(table.titles[column]))
    mentioned = _SPLIT_TITLE_WORDS.intersection(table.words(column))
    if mentioned and (title <= mentioned or (_are_codes(values) and "partition" not in title)):
        return True
    if _FREE_TEXT_WORDS.intersection(table.words(column)):
        return False
    words = [value for value in values if _is_split_word(value)]
    if {"train", "test"} <= set(map(split_in, values)) or any(split_in(word) != "train" for word in words):
        return True
    # If the value `train` appears in less than half of the rows, it probably means the vehicle and not the split.
    return 2 * sum(map(table.columns[column].count, words)) >= len(table)


def _holds_split_words(table: Table, column: int) -> bool:
    values = table.few_values(column, _MOST_SPLITS) - {""}
    if not values or title_key(table.titles[column]) in ("label", "labels", "class", "category"):
        return False
    mentions = {value: split for value in values if "/" not in value and (split := split_in(value))}
    # Values such as `train_lab`.
    are_codes = len(mentions) == len(values) and not any(" " in value for value in values)
    if not (are_codes or split_names_among(mentions) or all(map(ends_in_split, mentions))):
        return False
    splits = [*mentions.values()]
    splits += [value for value in values if "train" in splits and title_key(value) in _OTHER_SPLITS]
    if len(set(splits)) > 1:
        return 2 * len(splits) >= len(values)
    is_free_text = _FREE_TEXT_WORDS.intersection(table.words(column))
    return not is_free_text and set(splits) <= {"val", "test"} and all(map(_is_split_word, values))


def _are_codes(values: Sequence[str]) -> bool:
    return all(not value or value.lower() in BOOLEANS or as_integer(value) is not None for value in values)


def _is_split_word(value: str) -> bool:
    """Return whether `value` is a split name. `valid` is excluded, since it may mean that a row passed a check."""
    return value.lower() in SPLIT_NAMES and value.lower() != "valid"


def _from_words(table: Table, column: int) -> Found:
    cells = table.columns[column]
    values = list(dict.fromkeys(cells))
    if _are_codes(values):
        raise _unclear_splits_error(table, column, values, "which do not say which images are for training")
    # A value such as `seg_test` normally means the split `test`. It becomes a separate split of its own name in two
    # cases: if the column also has a plain `test`, or if the column is titled `split` and has a plain `train`.
    plain = {SPLIT_NAMES.get(value.lower()) for value in values}
    are_names = "train" in plain and column in table.titled("split", "subset")
    marks_only_scored = "train" not in plain and all(map(_is_split_word, filter(None, values)))
    marks_only_scored &= 2 * cells.count("") >= len(cells)
    splits: dict[str, str | None] = {}
    for value in values:
        try:
            if not value and (marks_only_scored or table.splits_optional):
                splits[value] = "train" if "val" in plain and marks_only_scored else None
                continue
            if not value or is_missing_mark(value):
                raise UserError(f"{table.shown(column)} has no split. Fill it in, or choose rows with --query.")
            split = split_in(value)
            is_own = are_names or (split in plain and other_words(value))
            splits[value] = split if split and not is_own else split_name(value)
        except UserError as error:
            raise UserError(f"{table.name}, {table.place(indexOf(cells, value))}: {error}") from None
    return Found([splits[cell] for cell in cells], [column], table.described(column))


def _is_flag(table: Table, column: int) -> bool:
    """Whether the column holds booleans and has a title such as `is_valid`."""
    title = table.titles[column]
    if not split_in(title) or set(other_words(title)) - {"is", "in", "for", "use", "used", "as", "flag", "sample"}:
        return False
    return all(not cell or cell.lower() in BOOLEANS for cell in set(table.columns[column]))


def _from_flags(table: Table, columns: list[int]) -> Found:
    flagged = {at: split_in(table.titles[at]) for at in columns}
    otherwise = "test" if "train" in flagged.values() and "test" not in flagged.values() else "train"
    values: list[str | None] = []
    for row, cells in enumerate(zip(*(table.columns[at] for at in columns), strict=True)):
        splits = [split for split, cell in zip(flagged.values(), cells, strict=True) if BOOLEANS.get(cell.lower())]
        if len(splits) > 1 or (not splits and {"train", "test"} <= set(flagged.values())):
            raise UserError(f"{table.name}, {table.place(row)}: mark exactly one of {some(map(table.shown, columns))}.")
        values.append(splits[0] if splits else otherwise)
    meanings = ", ".join(f"{split} where {table.shown(at)} is true" for at, split in flagged.items())
    return Found(values, columns, f"{meanings}, otherwise {otherwise}")
