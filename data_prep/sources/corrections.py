"""`--corrections`: relabelling and removing a set's images, and renaming, merging and removing its classes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from longtail.common.errors import UserError
from longtail.common.text import clean_name, counted, quoted, some, without_apostrophe
from longtail.data_prep.dataset.manifest import Corrected, Relabelled, Renamed
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry
from longtail.data_prep.sources.classes import class_table, is_missing_mark
from longtail.data_prep.sources.packaged.stored import content_of
from longtail.data_prep.sources.tables.table import read_rows, title_key

TITLES = ("source", "label", "remove")
YES, NO = ("true", "yes", "y", "x", "1", "1.0", "remove"), ("false", "no", "n", "0", "0.0", "")
Changes = dict[str, str | None]  # the new label of each image or class, or None to remove it


class _Correction(NamedTuple):
    source: str
    label: str
    remove: bool


def corrected(catalog: Catalog, file: Path, keep_case: bool) -> Catalog:
    """A shard set's `catalog` with the changes that `file` lists."""
    classes = list(catalog.names.values())
    images, renames = _changes(_read(file, set(classes)), catalog, file)
    for source, label in (*renames.items(), *images.items()):
        if label in renames and (source in renames or renames[label] is None):
            raise UserError(
                f"{file} gives {quoted(source)} the label {quoted(label)}, and also changes that class. "
                "Give the label that it is to have in the end, or correct the set twice."
            )
    images = {source: label and renames.get(label, label) for source, label in images.items()}
    kept = [name for name in classes if name not in renames]
    spelling = _spellings([*renames.items(), *images.items()], kept, catalog, keep_case)
    images, renames = ({key: name and spelling[name] for key, name in own.items()} for own in (images, renames))

    # A renamed class keeps its id, so that its tars need no change.
    is_kept = set(kept)
    in_place = [renames.get(name, name) for name in classes if renames.get(name) not in is_kept]
    ids = {name: at for at, name in enumerate(dict.fromkeys(filter(None, [*in_place, *spelling.values()])))}
    entries, relabelled, dropped = [], [], []
    for entry in catalog.entries:
        old_label = classes[int(entry.label)]
        unchanged = renames.get(old_label, old_label)
        label = images.get(entry.source, unchanged)
        if label is not None:
            entries.append(entry._replace(label=ids[label]))
        if label is None or label != unchanged:
            dropped.append(Corrected(content=content_of(entry), old_label=unchanged or old_label))
        if label is not None and label != unchanged:
            relabelled.append(Relabelled(source=entry.source, old_label=old_label, label=label))
    if not entries:
        raise UserError(f"{file} removes every image.")
    if not dropped and not renames:
        raise UserError(f"{file} changes nothing: no row has a new `label`, or `true` under `remove`.")

    sizes = Counter(classes[int(entry.label)] for entry in catalog.entries)
    # The largest first: of classes that merge under a new name, `start=` keeps its weights.
    renamed = [Renamed(old=old, new=new) for old in sorted(renames, key=lambda c: -sizes[c]) if (new := renames[old])]
    earlier = [
        Corrected(content=c.content, old_label=renames.get(c.old_label) or c.old_label) for c in catalog.corrected
    ]
    summary = f"{file}: {len(relabelled):,} relabelled, {len(catalog.entries) - len(entries):,} removed"
    new_classes = ids.keys() - {*classes, *renames.values()}
    return replace(
        catalog,
        entries=entries,
        names=dict(enumerate(ids)),
        renamed=catalog.renamed + renamed,
        corrected=earlier + dropped,
        relabelled=relabelled,
        reading=catalog.reading | {"corrected": summary},
        notes=catalog.notes + _notes(renames, new_classes, _remaining_copies(catalog.entries, images, entries)),
    )


def _read(file: Path, classes: Collection[str]) -> list[_Correction]:
    rows = read_rows(file)
    keys = [list(map(title_key, row)) for row in rows[:20]]
    header = next((at for at, own in enumerate(keys) if "source" in own and {"label", "remove"} & set(own)), None)
    if header is None or any(keys[header].count(title) > 1 for title in TITLES):
        begins = f"It begins with {quoted(', '.join(rows[0]))}." if rows else "It is empty."
        raise UserError(
            f"{file} needs a header with `source`, and `label` or `remove` or both, each once. {begins} "
            "A table of new images is given as a source, without --corrections."
        )
    found = []
    for cells in rows[header + 1 :]:
        if len(cells) > len(keys[header]):
            raise UserError(f"{file}: the row of {quoted(cells[0])} has more cells than the header. Quote its commas.")
        titled = dict(zip(keys[header], cells, strict=False))
        source, label, remove = (without_apostrophe(titled.get(title, "")) for title in TITLES)
        if remove.lower() not in (*YES, *NO) and not is_missing_mark(remove):
            raise UserError(f"{file}: `remove` is {quoted(remove)} for {quoted(source)}. Write true, or nothing.")
        label = "" if is_missing_mark(label) and label not in classes else clean_name(label)
        if source or label or remove.lower() in YES:
            found.append(_Correction(source, label, remove.lower() in YES))
    return found


def _changes(rows: Sequence[_Correction], catalog: Catalog, file: Path) -> tuple[Changes, Changes]:
    """Those of images, and those of classes."""
    classes = set(catalog.names.values())
    namesakes: dict[str, set[str]] = {clean_name(row.source): set() for row in rows}
    for entry in catalog.entries:
        namesakes.get(clean_name(entry.source), set()).add(entry.source)
    changes: dict[bool, Changes] = defaultdict(dict)
    unknown = []
    for row in rows:
        name = clean_name(row.source)
        meant = {row.source} & namesakes[name] or namesakes[name]
        if len(meant) + (is_class := name in classes) > 1:
            what = "both a class and an image" if is_class else "several images"
            raise UserError(f"{file}: {quoted(row.source)} names {what} of the set, so it cannot be corrected.")
        if not meant and not is_class:
            unknown.append(quoted(row.source))
        elif row.remove or row.label:
            label = None if row.remove else row.label
            if changes[is_class].setdefault(name if is_class else min(meant), label) != label:
                raise UserError(f"{file} corrects {quoted(row.source)} in two ways. Keep one of its rows.")
    if unknown:
        raise UserError(
            f"{file} has {counted(len(unknown), 'source')} that the set has neither as an image nor as a class: "
            f"{some(unknown, 3)}. The set names its images like {quoted(catalog.entries[0].source)}."
        )
    return changes[False], {old: new for old, new in changes[True].items() if new != old}


def _spellings(
    changes: Sequence[tuple[str, str | None]], kept: Sequence[str], catalog: Catalog, keep_case: bool
) -> dict[str, str]:
    """The class that each new label means, by the rules for any source's labels."""
    wanted = [CatalogEntry(source, label, None, catalog.entries[0].origin) for source, label in changes if label]
    if not wanted:
        return {}
    classes, ids = class_table(Catalog(wanted), kept, keep_case)
    return {str(label): classes[at] for label, at in sorted(ids.items(), key=lambda pair: pair[1])}


def _remaining_copies(before: Sequence[CatalogEntry], images: Changes, after: Sequence[CatalogEntry]) -> list[str]:
    removed = {content_of(entry) for entry in before if images.get(entry.source, "") is None}
    return [entry.source for entry in after if removed and content_of(entry) in removed]


def _notes(renames: Changes, new_classes: Collection[str], copies: Sequence[str]) -> list[str]:
    lists = {
        "Classes renamed or merged": [f"{quoted(old)} -> {quoted(new)}" for old, new in renames.items() if new],
        "Classes removed": [quoted(old) for old, new in renames.items() if new is None],
        "New classes": list(map(quoted, sorted(new_classes))),
        "These stay, and have the same pixels as a removed image": copies,
    }
    return [f"{title}: {some(names)}." for title, names in lists.items() if names]
