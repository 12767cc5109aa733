"""Building one class list for all the sources and splits of a shard set. Classes are matched by name."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from longtail.common.errors import UserError
from longtail.common.text import clean_name, clipped, counted, fold_name, quoted, some
from longtail.data_prep.dataset.decisions import Decision, combined, follow_classes, former_names, pending_for
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry, Item, Origin

MAX_CLASS_ID = 1_000_000
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}(\.0+)?")


def as_integer(written: str) -> int | None:
    """Return the value of a whole number such as `1`, `01` or `1.0`, or None for any other text."""
    return int(written.partition(".")[0]) if _INTEGER.fullmatch(written) else None


def class_id(written: object, where: str) -> int:
    label = as_integer(str(written).strip())
    if label is None or not 0 <= label <= MAX_CLASS_ID:
        raise UserError(f"{where}: {quoted(written)} is not a class id, a whole number from 0 to {MAX_CLASS_ID:,}.")
    return label


def class_table(
    catalog: Catalog, existing: Sequence[str], keep_case: bool, decisions: Sequence[Decision] = ()
) -> tuple[list[str], dict[int | str, int]]:
    """Match a catalog's labels with the `existing` classes, and add a class for each label that is new.

    If `decisions` renamed or merged a class, a label with the old name is mapped to the class that replaced it.

    Returns:
        The class names by id, and the id of each label. A label that names a removed class has no id.
    """
    labels = {entry.label for entry in catalog.entries}
    successors = successors_of(decisions, existing)
    names: dict[int | str, str]
    if all(isinstance(label, int) for label in labels):
        ids = sorted(map(int, labels))
        count = max([*ids, *catalog.names], default=-1) + 1
        own = _unique([clean_name(catalog.names.get(label, "")) or str(label) for label in range(count)])
        has_published_names = catalog.published_ids and not _are_numbers(own)
        if successors.keys().isdisjoint(own):
            if not existing or (_is_unnamed(existing) and (_is_unnamed(own) or has_published_names)):
                return _unique([*existing, *own[len(existing) :]]), {label: label for label in ids}
            if _is_unnamed(own) and _are_positions(ids, existing):
                _check_positions(catalog, ids, existing)
                return list(existing), {label: label for label in ids}
        by_id = has_published_names and _are_numbers(existing)
        names = {label: str(label) if by_id else own[label] for label in ids}
    else:
        names = {label: clean_name(str(label)) for label in (*labels, *catalog.empty_classes)}
    spellings = _number_spellings(set(names.values()), [*existing, *successors])
    current = {label: successors.get(spellings[name], spellings[name]) for label, name in names.items()}
    names = {label: name for label, name in current.items() if name is not None}

    new = sorted(set(names.values()) - set(existing))
    if all(re.fullmatch("[0-9]{1,18}", name) for name in new):
        new.sort(key=int)
    if not keep_case:
        _check_near_namesakes(new, existing, names, catalog)
    classes = [*existing, *new]
    positions = {name: label for label, name in reversed(list(enumerate(classes)))}
    return classes, {label: positions[name] for label, name in names.items()}


def _check_near_namesakes(
    new: Sequence[str], existing: Sequence[str], names: dict[int | str, str], catalog: Catalog
) -> None:
    """Refuse a new class whose name may be a misspelling of another class's."""
    spellings = {fold_name(name).rstrip("."): name for name in existing}
    # If the new source has both `0101` and `101`, leading zeros clearly matter. So new names are compared as numbers
    # only with existing classes that this source does not use.
    numbers = {as_integer(name): name for name in set(existing) - set(names.values())} | {None: ""}
    for name in new:
        other = numbers.get(as_integer(name)) or spellings.setdefault(fold_name(name).rstrip("."), name)
        if other != name:
            sources = (entry.source for entry in catalog.entries if names.get(entry.label) == name)
            example = f" (as for {clipped(source)})" if (source := next(sources, "")) else ""
            raise UserError(
                f"The classes {quoted(other)} and {quoted(name)}{example} differ only in letter case or form, leading "
                "zeros or a final point. Spell them alike, or pass --keep-case if they are two classes."
            )


def successors_of(decisions: Sequence[Decision], existing: Sequence[str]) -> dict[str, str | None]:
    """Map each former class name to the class that replaced it, or to None if the class was removed."""
    known = set(existing)
    latest = {old: meanings[0] for old, meanings in former_names(decisions).items() if old not in known}
    return {old: new for old, new in latest.items() if new is None or new in known}


def notes_on_labels(catalog: Catalog, existing: Sequence[str], decisions: Sequence[Decision]) -> list[str]:
    """Return notes for the user about labels that were renamed, dropped, respelt or read as class indices."""
    labels = Counter(entry.label for entry in catalog.entries)
    names = {clean_name(catalog.name_of(label)): count for label, count in labels.items()}
    successors, notes = successors_of(decisions, existing), []
    followed = {name: successors[name] for name in sorted(names.keys() & successors.keys())}
    if changes := [f"{quoted(old)} -> {quoted(new)}" for old, new in followed.items() if new is not None]:
        notes.append(f"Labels follow the set's corrections: {some(changes)}.")
    if removed := [old for old, new in followed.items() if new is None]:
        images = counted(sum(names[name] for name in removed), "image")
        notes.append(f"Left out {images} of classes that a correction removed: {some(map(quoted, removed))}.")
    ids = [] if catalog.names or followed else sorted(label for label in labels if isinstance(label, int))
    if ids and ids[0] < len(existing) and _are_positions(ids, existing):
        return [f"Ids count through the set's classes from 0: {ids[0]} is {quoted(existing[ids[0]])}."]
    spellings = _number_spellings(set(names), existing)
    if respelt := [f"{quoted(name)} -> {quoted(spellings[name])}" for name in sorted(names) if spellings[name] != name]:
        notes.append(f"Labels that are read as the same number: {some(respelt, 3)}.")
    return notes


def with_classes_changed(catalog: Catalog, changes: Mapping[str, str | None]) -> Catalog:
    """Rename, merge and remove classes in a shard set's catalog. `changes` maps a name to its new one, or to None."""
    old = list(catalog.names.values())
    new = [changes.get(name, name) for name in old]
    # Merge targets and renamed classes keep their position in the class list, so that their tars need not be rewritten.
    unchanged = set(old) - changes.keys()
    in_place = [
        now for was, now in zip(old, new, strict=True) if now is not None and (was == now or now not in unchanged)
    ]
    ids = {name: label for label, name in enumerate(dict.fromkeys(in_place))}
    entries = [entry._replace(label=ids[name]) for entry in catalog.entries if (name := new[int(entry.label)])]
    return replace(catalog, entries=entries, names=dict(enumerate(ids)))


def _check_positions(catalog: Catalog, ids: Sequence[int], existing: Sequence[str]) -> None:
    """Raise if numeric labels seem to count from 1, or to use a different class order than the set.

    Using such labels as indices into `existing` would give the images the wrong classes.
    """
    if ids[-1] >= len(existing):
        raise UserError(
            f"The source has class ids from {ids[0]} to {ids[-1]}, but the set's {len(existing):,} classes "
            f"count from 0 ({quoted(existing[0])}) to {len(existing) - 1}. Write class names in it instead."
        )
    known = set(existing)
    in_class_folders = [(e, folder) for e in catalog.entries if (folder := f"/{e.source}".split("/")[-2]) in known]
    strays = [entry for entry, folder in in_class_folders if existing[int(entry.label)] != folder]
    if 2 * len(strays) > len(in_class_folders):
        raise UserError(
            f"{clipped(strays[0].source)} has the id {strays[0].label}, which in the set is the class "
            f"{quoted(existing[int(strays[0].label)])}. Write class names in the source instead."
        )


def _are_positions(ids: Sequence[int], existing: Sequence[str]) -> bool:
    """Return whether the numeric labels `ids` are indices into the `existing` classes, and not class names.

    They are taken as names if the existing classes are themselves named by numbers.
    """
    return not _are_numbers(existing) and not set(ids) <= set(map(as_integer, existing))


def _number_spellings(names: set[str], existing: Sequence[str]) -> dict[str, str]:
    """Map each of a new source's class `names` to the spelling that the `existing` classes use for the same number.

    `1.0` always matches `1`. Leading zeros are ignored only if they are clearly padding, as when the folders `001` and
    `002` are combined with the labels `1` and `2`. Otherwise `0101` and `101` are different classes.
    """
    known = set(existing)
    if not any(as_integer(name) is not None for name in names - known):
        return {name: name for name in names}
    spelling = {_digits(name): name for name in [*sorted(names, key=len, reverse=True), *reversed(existing)]}
    ours, theirs = ({_digits(name) for name in side if as_integer(name) is not None} for side in (names, known))
    if _has_one_padding(ours) and _has_one_padding(theirs):
        by_value = {int(digits): spelling[digits] for digits in theirs}
        spelling |= {digits: by_value[int(digits)] for digits in ours if int(digits) in by_value}
    return {name: name if name in known else spelling[_digits(name)] for name in names}


def _digits(name: str) -> str:
    """Return a whole number without its `+` or `.0`, and any other name unchanged."""
    return name if as_integer(name) is None else name.partition(".")[0].removeprefix("+")


def _has_one_padding(numbers: set[str]) -> bool:
    """Return whether the numbers are padded consistently: not at all, or (if there are several) to one width."""
    widths = {len(digits) for digits in numbers if digits != str(int(digits))}
    return not widths or (len(numbers) > 1 and widths == {min(map(len, numbers))})


def _are_numbers(classes: Sequence[str]) -> bool:
    return all(as_integer(name) is not None for name in classes)


def _is_unnamed(classes: Sequence[str]) -> bool:
    """Tell whether the classes are simply called 0, 1, 2 and so on."""
    return all(name == str(label) for label, name in enumerate(classes))


def _unique(names: list[str]) -> list[str]:
    """Make duplicate class names unique by appending the class id, as in `crane (134)`."""
    while len(uses := Counter(names)) < len(names):
        names = [name if uses[name] == 1 else f"{name} ({label})" for label, name in enumerate(names)]
    return names


class Prefixed(Origin):
    """Wraps an origin whose image names were given a prefix, because another source uses the same names."""

    def __init__(self, origin: Origin, prefix: str) -> None:
        self.origin, self.prefix, self.manifest = origin, prefix, origin.manifest

    def stamp(self, source: str) -> str:
        return self.origin.stamp(source.removeprefix(self.prefix))

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        return self.origin.items({position: source.removeprefix(self.prefix) for position, source in sources.items()})


def merged(catalogs: Sequence[Catalog], keep_case: bool, names: Sequence[str] = ()) -> Catalog:
    """Join catalogs into one, in which the first catalog's classes keep their ids.

    If an image name in catalog i also occurs in an earlier catalog, every image name in catalog i is prefixed with
    `names[i]`.
    """
    if len(catalogs) == 1:
        return catalogs[0]
    has_ids = any(isinstance(entry.label, int) for catalog in catalogs for entry in catalog.entries[:1])
    decisions = combined(catalog.decisions for catalog in catalogs)
    former = former_names(decisions)
    classes: list[str] = []
    entries: list[CatalogEntry] = []
    taken: set[str] = set()
    notes = []
    for at, catalog in enumerate(catalogs):
        # A shard set records which class renames and merges it has applied. Any other source may still use old class
        # names, so all the decisions are applied to it.
        to_follow = [] if catalog.sets else decisions
        if catalog.sets:
            catalog = _up_to_date(catalog, decisions)
        notes += catalog.notes + notes_on_labels(catalog, classes, to_follow)
        classes, ids = class_table(catalog, classes, keep_case, to_follow)
        given = {label: name for label in ids if to_follow and (name := clean_name(catalog.name_of(label))) in former}
        own = [
            entry._replace(
                label=ids[entry.label] if has_ids else classes[ids[entry.label]], given_label=given.get(entry.label)
            )
            for entry in catalog.entries
            if entry.label in ids
        ]
        if names and not taken.isdisjoint(entry.source for entry in own):
            own = _prefixed(own, f"{names[at]}:")
        taken.update(entry.source for entry in own)
        entries += own
    keys = dict.fromkeys(key for catalog in catalogs for key in catalog.reading)
    return replace(
        catalogs[0],
        entries=entries,
        names=dict(enumerate(classes)) if has_ids else {},
        empty_classes=() if has_ids else classes,
        dataset=None,
        categories=next((catalog.categories for catalog in catalogs if catalog.categories), None),
        published_ids=all(catalog.published_ids for catalog in catalogs),
        passed_over=sum(catalog.passed_over for catalog in catalogs),
        rejected=[reject for catalog in catalogs for reject in catalog.rejected],
        rejected_earlier=[reject for catalog in catalogs for reject in catalog.rejected_earlier],
        sets=[manifest for catalog in catalogs for manifest in catalog.sets],
        decisions=decisions,
        reading={key: "; ".join([c.reading[key] for c in catalogs if c.reading.get(key)][:3]) for key in keys},
        notes=list(dict.fromkeys(notes)),
    )


def _up_to_date(catalog: Catalog, decisions: Sequence[Decision]) -> Catalog:
    """Apply to a shard set's catalog the class renames, merges and removals that it lacks from `decisions`."""
    names = list(catalog.names.values())
    pending = pending_for(names, decisions, names, applied=[decision.key for decision in catalog.decisions])
    changes = {old: new for old, new in zip(names, follow_classes(names, pending), strict=True) if new != old}
    return with_classes_changed(catalog, changes) if changes else catalog


def _prefixed(entries: list[CatalogEntry], prefix: str) -> list[CatalogEntry]:
    origins = {origin: Prefixed(origin, prefix) for origin in {entry.origin for entry in entries}}
    return [entry._replace(source=prefix + entry.source, origin=origins[entry.origin]) for entry in entries]
