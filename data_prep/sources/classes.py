"""One table of classes for all the sources and splits of a set, matched by name."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from longtail.common.errors import UserError
from longtail.common.text import clean_name, clipped, fold_name, quoted, some
from longtail.data_prep.dataset.manifest import Renamed
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry, Item, Origin

MAX_CLASS_ID = 1_000_000
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}(\.0+)?")
# What R, pandas, databases and spreadsheets write for a missing value. Letter case counts: `Nan` is a place.
_MISSING = re.compile(r"NA|<NA>|NaN|nan|NAN|NaT|NULL|null|\\N|(?i:#?n/a|n\.a\.)|#[A-Z/0_]{2,12}[!?]|#NA|#NV|Err:\d+")


def as_integer(written: str) -> int | None:
    """The value of `1`, `01` or `1.0`."""
    return int(written.partition(".")[0]) if _INTEGER.fullmatch(written) else None


def class_id(written: object, where: str) -> int:
    label = as_integer(str(written).strip())
    if label is None or not 0 <= label <= MAX_CLASS_ID:
        raise UserError(f"{where}: {quoted(written)} is not a class id, a whole number from 0 to {MAX_CLASS_ID:,}.")
    return label


def is_missing_mark(cell: str) -> bool:
    return _MISSING.fullmatch(cell) is not None


def class_table(
    catalog: Catalog, existing: Sequence[str], keep_case: bool, renamed: Sequence[Renamed] = ()
) -> tuple[list[str], dict[int | str, int]]:
    """The class names by id, beginning with `existing`, and the id of each of the catalog's labels.

    A label may be the name that one of the `existing` classes had before it was `renamed`.
    """
    labels = {entry.label for entry in catalog.entries}
    names: dict[int | str, str]
    if all(isinstance(label, int) for label in labels):
        ids = sorted(map(int, labels))
        count = max([*ids, *catalog.names], default=-1) + 1
        own = _unique([clean_name(catalog.names.get(label, "")) or str(label) for label in range(count)])
        names_ids = catalog.published_ids and not _are_numbers(own)  # which a source without names may share
        if not existing or (_is_unnamed(existing) and (_is_unnamed(own) or names_ids)):
            return _unique([*existing, *own[len(existing) :]]), {label: label for label in ids}
        if _is_unnamed(own) and _are_positions(ids, existing):
            _check_positions(catalog, ids, existing)
            return list(existing), {label: label for label in ids}
        by_id = names_ids and _are_numbers(existing)
        names = {label: str(label) if by_id else own[label] for label in ids}
    else:
        names = {label: clean_name(str(label)) for label in (*labels, *catalog.empty_classes)}
    successors = _successors(renamed, existing)
    names = _respelt({label: successors.get(name, name) for label, name in names.items()}, existing)

    new = sorted(set(names.values()) - set(existing))
    if all(re.fullmatch("[0-9]{1,18}", name) for name in new):
        new.sort(key=int)
    if not keep_case:
        spellings = {fold_name(name).rstrip("."): name for name in existing}
        for name in new:
            if (other := spellings.setdefault(fold_name(name).rstrip("."), name)) != name:
                example = "".join(
                    [f" (as for {clipped(e.source)})" for e in catalog.entries if names[e.label] == name][:1]
                )
                raise UserError(
                    f"The classes {quoted(other)} and {quoted(name)}{example} differ only in letter case or form, "
                    "or a final point. Spell them alike, or pass --keep-case if they are two classes."
                )
    classes = [*existing, *new]
    positions = {name: label for label, name in reversed(list(enumerate(classes)))}
    return classes, {label: positions[name] for label, name in names.items()}


def _successors(renamed: Sequence[Renamed], existing: Sequence[str]) -> dict[str, str]:
    """For each name that is no longer a class's, the class that has its images."""
    final: dict[str, str] = {}
    for change in reversed(renamed):
        final[change.old] = final.get(change.new, change.new)
    known = set(existing) if final else set()
    return {old: new for old, new in final.items() if old not in known and new in known}


def notes_on_labels(catalog: Catalog, existing: Sequence[str], renamed: Sequence[Renamed]) -> list[str]:
    """Says so if the catalog's labels will mean existing classes of other names."""
    if successors := _successors(renamed, existing):
        used = successors.keys() & {clean_name(catalog.name_of(label)) for label in {e.label for e in catalog.entries}}
        if used:
            changes = some(f"{quoted(name)} -> {quoted(successors[name])}" for name in sorted(used))
            return [f"Labels follow the set's corrections: {changes}."]
    ids = [] if catalog.names else sorted({entry.label for entry in catalog.entries if isinstance(entry.label, int)})
    if ids and ids[0] < len(existing) and _are_positions(ids, existing):
        return [f"Ids count through the set's classes from 0: {ids[0]} is {quoted(existing[ids[0]])}."]
    return []


def _check_positions(catalog: Catalog, ids: Sequence[int], existing: Sequence[str]) -> None:
    """Ids that count from 1, or in another order, would give every image another class's name."""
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
    """Whether bare ids count through the existing classes. They do not if those are numbers themselves."""
    return not _are_numbers(existing) and not set(ids) <= set(map(as_integer, existing))


def _respelt(names: dict[int | str, str], existing: Sequence[str]) -> dict[int | str, str]:
    """`1`, `1.0` and `001` are one class, spelt as the set first spelt it."""
    known = set(existing)
    spellings: dict[int | None, str] = {n: name for name in reversed(existing) if (n := as_integer(name)) is not None}
    for name in sorted(set(names.values()), key=lambda name: (len(name), name)):
        if (number := as_integer(name)) is not None:
            spellings.setdefault(number, name)
    return {label: name if name in known else spellings.get(as_integer(name), name) for label, name in names.items()}


def _are_numbers(classes: Sequence[str]) -> bool:
    return all(as_integer(name) is not None for name in classes)


def _is_unnamed(classes: Sequence[str]) -> bool:
    return all(name == str(label) for label, name in enumerate(classes))


def _unique(names: list[str]) -> list[str]:
    while len(uses := Counter(names)) < len(names):
        names = [name if uses[name] == 1 else f"{name} ({label})" for label, name in enumerate(names)]
    return names


class Prefixed(Origin):
    """An origin whose images were renamed, since another source has images of the same names."""

    def __init__(self, origin: Origin, prefix: str) -> None:
        self.origin, self.prefix, self.manifest = origin, prefix, origin.manifest

    def stamp(self, source: str) -> str:
        return self.origin.stamp(source.removeprefix(self.prefix))

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        return self.origin.items({position: source.removeprefix(self.prefix) for position, source in sources.items()})


def merged(catalogs: Sequence[Catalog], keep_case: bool, names: Sequence[str] = ()) -> Catalog:
    """The first catalog's classes keep their ids. `names` tell apart images that have one name in two catalogs."""
    if len(catalogs) == 1:
        return catalogs[0]
    has_ids = any(isinstance(entry.label, int) for catalog in catalogs for entry in catalog.entries[:1])
    classes: list[str] = []
    entries: list[CatalogEntry] = []
    taken: set[str] = set()
    renamed: list[Renamed] = []
    notes = []
    for at, catalog in enumerate(catalogs):
        notes += catalog.notes + notes_on_labels(catalog, classes, renamed)
        classes, ids = class_table(catalog, classes, keep_case, renamed)
        renamed += catalog.renamed
        own = [e._replace(label=ids[e.label] if has_ids else classes[ids[e.label]]) for e in catalog.entries]
        while names and not taken.isdisjoint(entry.source for entry in own):
            own = _renamed(own, f"{names[at]}:")
        taken.update(entry.source for entry in own)
        entries += own
    keys = dict.fromkeys(key for catalog in catalogs for key in catalog.reading)
    return replace(
        catalogs[0],
        entries=entries,
        names=dict(enumerate(classes)) if has_ids else {},
        empty_classes=() if has_ids else classes,
        dataset=None,
        published_ids=all(catalog.published_ids for catalog in catalogs),
        passed_over=sum(catalog.passed_over for catalog in catalogs),
        rejected=[reject for catalog in catalogs for reject in catalog.rejected],
        rejected_earlier=[reject for catalog in catalogs for reject in catalog.rejected_earlier],
        sets=[manifest for catalog in catalogs for manifest in catalog.sets],
        renamed=renamed,
        corrected=[image for catalog in catalogs for image in catalog.corrected],
        reading={key: "; ".join([c.reading[key] for c in catalogs if c.reading.get(key)][:3]) for key in keys},
        notes=list(dict.fromkeys(notes)),
    )


def _renamed(entries: list[CatalogEntry], prefix: str) -> list[CatalogEntry]:
    origins = {origin: Prefixed(origin, prefix) for origin in {entry.origin for entry in entries}}
    return [entry._replace(source=prefix + entry.source, origin=origins[entry.origin]) for entry in entries]
