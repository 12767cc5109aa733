"""`--corrections`: a table that relabels, keeps or removes a set's images, and renames, merges or removes classes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from longtail.common.errors import UserError
from longtail.common.text import clean_name, counted, quoted, some, without_apostrophe
from longtail.data_prep.dataset.decisions import ClassDecision, Decision, ImageDecision, extended, image_decisions
from longtail.data_prep.dataset.manifest import Relabelled
from longtail.data_prep.images.identity import UNKNOWN, ImageKeys, id_text, parse_id
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry, split_name
from longtail.data_prep.sources.classes import class_table, with_classes_changed
from longtail.data_prep.sources.missing_values import is_missing_mark, means_no_label
from longtail.data_prep.sources.packaged.stored import stored_keys
from longtail.data_prep.sources.tables.table import read_rows, title_key

ID_TITLE = "longtail_id"
_TITLES = ("source", "split", ID_TITLE, "label", "remove", "keep", "restore")
_YES, _NO = ("true", "yes", "y", "x", "1", "1.0"), ("false", "no", "n", "0", "0.0", "")
_HEADER_ROWS_SEARCHED = 20


class _Row(NamedTuple):
    source: str
    split: str
    image_id: int
    label: str
    remove: bool
    keep: bool
    restore: bool


class _Changes(NamedTuple):
    """The changes that a corrections table requests. A label of None means that the image or class is removed."""

    images: dict[int, str | None]  # the new label of each image, keyed by its index in the catalog
    classes: dict[str, str | None]
    restored: list[int]  # the ids of images that were removed earlier


def corrected(catalog: Catalog, file: Path, keep_case: bool) -> Catalog:
    """Apply the corrections table `file` to a shard set's catalog, and record each correction as a decision."""
    classes, keys = list(catalog.names.values()), stored_keys(catalog)
    changes = _changes(_read(file, set(classes)), catalog, keys, file)
    images, renames = _final_labels(changes, catalog, keep_case, file)
    changed = with_classes_changed(replace(catalog, entries=[]), renames)
    ids = {name: label for label, name in changed.names.items()}
    for name in sorted(set(filter(None, images.values()))):
        ids.setdefault(name, len(ids))

    added: list[Decision] = [*_class_decisions(renames, catalog)]
    entries, relabelled, removed = [], [], []
    for at, entry in enumerate(catalog.entries):
        old_label = classes[int(entry.label)]
        default = renames.get(old_label, old_label)
        label = images.get(at, default)
        if label is None:
            added.append(_image_decision("remove", keys, at, None))
            removed.append(at)
            continue
        entries.append(entry._replace(label=ids[label]))
        if label != default:
            added.append(_image_decision("relabel", keys, at, label))
            relabelled.append(Relabelled(source=entry.source, old_label=old_label, label=label))
        elif at in images:
            added.append(_image_decision("keep", keys, at, label))
    added += [ImageDecision(action="restore", image_id=number) for number in changes.restored]
    if not entries:
        raise UserError(f"{file} removes every image.")
    if not added:
        raise UserError(f"{file} changes nothing: no row has a new `label`, or `true` under `remove` or `keep`.")

    # The entries above already reflect these corrections. Record them in the set's manifest, so that they are not
    # applied a second time.
    catalog.sets[0].decisions = decisions = extended(catalog.decisions, added)
    summary = f"{file}: {len(relabelled):,} relabelled, {len(removed):,} removed"
    if kept := sum(decision.action == "keep" for decision in added):
        summary += f", {kept:,} kept"
    copies = np.setdiff1d(np.flatnonzero(np.isin(keys.contents, keys.contents[removed])), removed)
    notes = {
        "Classes renamed or merged": [f"{quoted(old)} -> {quoted(new)}" for old, new in renames.items() if new],
        "Classes removed": [quoted(old) for old, new in renames.items() if new is None],
        "New classes": [quoted(name) for name in list(ids)[len(changed.names) :]],
        "These stay, and have the same pixels as a removed image": [catalog.entries[at].source for at in copies],
        "These come back when a source next has them": list(map(id_text, changes.restored)),
    }
    return replace(
        catalog,
        entries=entries,
        names=dict(enumerate(ids)),
        decisions=decisions,
        relabelled=relabelled,
        reading=catalog.reading | {"corrected": summary},
        notes=catalog.notes + [f"{title}: {some(names)}." for title, names in notes.items() if names],
    )


def is_ticked(cell: str, title: str, where: str) -> bool:
    """Read a cell of a yes-or-no column. `where` names its row in an error."""
    if cell.lower() not in (*_YES, *_NO, title) and not is_missing_mark(cell):
        raise UserError(f"{where}: `{title}` is {quoted(cell)}. Write true, or nothing.")
    return cell.lower() in (*_YES, title)


def id_in(cell: str, where: str) -> int:
    """Parse a cell of the `longtail_id` column. Return UNKNOWN if the cell is empty."""
    if not cell or is_missing_mark(cell):
        return UNKNOWN
    if (number := parse_id(cell)) is None:
        raise UserError(f"{where}: {quoted(cell)} under `{ID_TITLE}` is not an image id, such as {id_text(2**62 - 1)}.")
    return number


def _read(file: Path, classes: Collection[str]) -> list[_Row]:
    rows, keys = read_rows(file), list(map(title_key, _TITLES))
    titles = [list(map(title_key, row)) for row in rows[:_HEADER_ROWS_SEARCHED]]
    names_rows, has_action = {"source", title_key(ID_TITLE)}, {"label", "remove", "keep", "restore"}
    header = next((at for at, own in enumerate(titles) if names_rows & set(own) and has_action & set(own)), None)
    if header is not None and "path" in titles[header] and "source" not in titles[header]:
        header = None  # This table of new images comes from `longtail suggest`, and is not a corrections table.
    if header is None or any(titles[header].count(key) > 1 for key in keys):
        begins = f"It begins with {quoted(', '.join(rows[0]))}." if rows else "It is empty."
        raise UserError(
            f"{file} needs a header with `source`, and `label` or `remove` or both, each once. {begins} "
            "A table of new images is given as a source, without --corrections."
        )
    found = []
    for cells in rows[header + 1 :]:
        if len(cells) > len(titles[header]):
            raise UserError(f"{file}: the row of {quoted(cells[0])} has more cells than the header. Quote its commas.")
        titled = dict(zip(titles[header], cells, strict=False))
        source, split, number, label, *flags = (without_apostrophe(titled.get(key, "")) for key in keys)
        where = f"{file}, the row of {quoted(source or number)}"
        row = _Row(
            source,
            "" if is_missing_mark(split) else split,
            id_in(number, where),
            "" if means_no_label(label, classes) else clean_name(label),
            *(is_ticked(cell, title, where) for cell, title in zip(flags, _TITLES[4:], strict=True)),
        )
        if row.remove + row.keep + row.restore > 1:
            raise UserError(f"{where} has more than one of `remove`, `keep` and `restore`. Choose one.")
        if any(row):
            found.append(row)
    return found


def _changes(rows: Sequence[_Row], catalog: Catalog, keys: ImageKeys, file: Path) -> _Changes:
    """Find the image or class that each row of a corrections table refers to. Raise if a row is ambiguous."""
    entries, classes = catalog.entries, set(catalog.names.values())
    names, by_name, by_id = {clean_name(row.source) for row in rows}, defaultdict(list), defaultdict(list)
    for at, entry in enumerate(entries):
        if (name := clean_name(entry.source)) in names:
            by_name[name].append(at)
    named_ids = np.array([row.image_id for row in rows if row.image_id], np.uint64)
    for at in np.flatnonzero(np.isin(keys.ids, named_ids)).tolist():
        by_id[int(keys.ids[at])].append(at)
    removed_ids = {made.image_id for made in image_decisions(catalog.decisions) if made.action == "remove"} - {UNKNOWN}

    changes, unknown = _Changes({}, {}, []), []
    for row in rows:
        name = clean_name(row.source)
        if row.restore:
            if row.image_id not in removed_ids:
                raise UserError(f"{file}: `restore` needs the `{ID_TITLE}` of an image that was removed from the set.")
            changes.restored.append(row.image_id)
            continue
        if row.image_id in removed_ids and row.image_id not in by_id:
            continue  # This row was written before the image was removed. Ignore it, so the image stays removed.
        meant = _images_meant(row, by_id.get(row.image_id, []), by_name[name], entries, keys)
        is_class = name in classes and not row.image_id
        if len(meant) + is_class > 1:
            places = some(f"{entries[at].source} in {entries[at].split}" for at in meant)
            what = "both a class and an image" if is_class else "several images"
            raise UserError(
                f"{file}: {quoted(row.source)} names {what} of the set ({places}). Say which image is meant, in a "
                f"`split` or `{ID_TITLE}` column."
            )
        if not meant and not is_class:
            unknown.append(quoted(" ".join(filter(None, [row.source, row.split, id_text(row.image_id)]))))
        elif row.remove or row.keep or row.label:
            current = name if is_class else catalog.name_of(entries[meant[0]].label)
            label = None if row.remove else row.label or current
            if is_class:
                earlier = changes.classes.setdefault(name, label)
            elif label != current or row.keep:
                earlier = changes.images.setdefault(meant[0], label)
            else:
                earlier = changes.images.get(meant[0], label)
            if earlier != label or (row.keep and label != current):
                raise UserError(f"{file} corrects {quoted(row.source)} in two ways. Keep one of them.")
    if unknown:
        raise UserError(
            f"{file} has {counted(len(unknown), 'source')} that the set has neither as an image nor as a class: "
            f"{some(unknown, 3)}. The set names its images like {quoted(entries[0].source)}."
        )
    return changes._replace(classes={old: new for old, new in changes.classes.items() if new != old})


def _images_meant(
    row: _Row, with_id: list[int], with_name: list[int], entries: Sequence[CatalogEntry], keys: ImageKeys
) -> list[int]:
    """Return the indices of the catalog entries that a row of a corrections table may refer to.

    A match by image id takes priority over a match by name, because an image's name and split can change.
    """
    meant = with_id or [at for at in with_name if UNKNOWN in (row.image_id, keys.ids[at])]
    meant = [at for at in meant if entries[at].source == row.source] or meant
    if not row.split:
        return meant
    in_split = [at for at in meant if entries[at].split == split_name(row.split)]
    return in_split or (meant if with_id else [])


def _final_labels(
    changes: _Changes, catalog: Catalog, keep_case: bool, file: Path
) -> tuple[dict[int, str | None], dict[str, str | None]]:
    """Return the final label of each corrected image, and the final name of each corrected class.

    The names are normalised and checked in the same way as labels from any other source.
    """
    renames = changes.classes
    subjects = [*renames.items(), *((catalog.entries[at].source, label) for at, label in changes.images.items())]
    for source, label in subjects:
        if label in renames and (source in renames or renames[label] is None):
            raise UserError(
                f"{file} gives {quoted(source)} the label {quoted(label)}, and also changes that class. "
                "Give the label that it is to have in the end, or correct the set twice."
            )
    origin = catalog.entries[0].origin
    wanted = [CatalogEntry(source, renames.get(label) or label, None, origin) for source, label in subjects if label]
    kept = [name for name in catalog.names.values() if name not in renames]
    classes, ids = class_table(Catalog(wanted), kept, keep_case)

    def final(label: str | None) -> str | None:
        return None if label is None else classes[ids[renames.get(label) or label]]

    return {at: final(label) for at, label in changes.images.items()}, {old: final(new) for old, new in renames.items()}


def _class_decisions(renames: dict[str, str | None], catalog: Catalog) -> list[ClassDecision]:
    """Convert `renames` into rename, merge and remove decisions.

    If several classes merge under a new name, the largest is recorded as renamed and the rest as merged into it. A run
    that starts from an older model (`start=`) then keeps the largest class's weights.
    """
    sizes = Counter(catalog.name_of(entry.label) for entry in catalog.entries)
    taken, decisions = set(catalog.names.values()) - renames.keys(), []
    for old in sorted(renames, key=lambda name: -sizes[name]):
        if (new := renames[old]) is None:
            decisions.append(ClassDecision(action="remove class", old=old))
        else:
            decisions.append(ClassDecision(action="merge" if new in taken else "rename", old=old, new=new))
            taken.add(new)
    return decisions


def _image_decision(
    action: Literal["relabel", "keep", "remove"], keys: ImageKeys, at: int, label: str | None
) -> ImageDecision:
    number, content = int(keys.ids[at]), int(keys.contents[at])
    signature = keys.signatures[at].tobytes().hex() if number == UNKNOWN else ""
    return ImageDecision(action=action, image_id=number, content=content, signature=signature, label=label)
