"""Reads datasets whose files contain the images: WebDataset tars and Parquet files."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError
from longtail.common.text import counted, quoted, some
from longtail.data_prep.dataset.manifest import Reject
from longtail.data_prep.sources.catalog import NONE, Catalog, LocalFiles, Origin, ReadOptions
from longtail.data_prep.sources.classes import class_id
from longtail.data_prep.sources.files.archives import Archive, members
from longtail.data_prep.sources.files.places import Packed, Place, is_image_name
from longtail.data_prep.sources.split_names import notes_on_merging, other_words, splits_in
from longtail.data_prep.sources.tables.json_files import records_table
from longtail.data_prep.sources.tables.parquet import embedded_table
from longtail.data_prep.sources.tables.table import NoLabels, Table, UnclearLabels, stacked
from longtail.data_prep.sources.tables.to_catalog import catalog_of, leave_out_unlabelled_test

# Maps each image's name to the tar or Parquet file that holds it, and to the split that this file's name mentions.
Locations = dict[str, tuple[Origin, str | None]]
LABEL_MEMBERS = ("cls", "cls2", "json")
MAX_LABEL_BYTES = 4096
_FIRST_DOT, _LAST_DOT = re.compile(r"\.[^/]*$"), re.compile(r"\.[^/.]*$")


def sidecar_suffixes(place: Place) -> list[str]:
    """Return the extensions of the sidecar files that most images have, such as `txt` for `1.txt` beside `1.jpg`."""
    keys = {_LAST_DOT.sub("", image) for image in place.listing.images}
    suffixes: Counter[str] = Counter()
    for name in place.listing.others:
        key = next((key for key in (_LAST_DOT.sub("", name), _FIRST_DOT.sub("", name)) if key in keys), name)
        if key != name:
            suffixes[name[len(key) + 1 :].lower()] += 1
    return sorted(suffix for suffix, count in suffixes.items() if 2 * count > len(keys))


def sidecar_advice(place: Place) -> str:
    """Return advice on reading labels from sidecar files, such as `1.txt` beside `1.jpg`, or "" if there are none."""
    suffixes = [suffix for suffix in sidecar_suffixes(place) if suffix != "json" or not _is_tar(place)]
    if not suffixes:
        return ""
    packing = "" if _is_tar(place) else "pack the files into a tar, and "
    return (
        f"Beside each image is a file of the same name that ends in {some(f'.{suffix}' for suffix in suffixes)}. If "
        f"that holds the label as text, {packing}name its suffix as the column: --label-column {suffixes[0]}"
    )


def _is_tar(place: Place) -> bool:
    return isinstance(place, Packed) and place.path.suffix.lower() != ".zip"


def _label_member(tar: Packed, options: ReadOptions) -> str | None:
    """Return --label-column as a file extension, if the tar's images have sidecar files with that extension.

    Otherwise return None. The option then names a field in each sample's JSON.
    """
    suffix = (options.label_column or "").lower().removeprefix(".")
    return suffix if suffix and _is_tar(tar) and suffix in sidecar_suffixes(tar) else None


def is_webdataset(tar: Packed, options: ReadOptions) -> bool:
    """Return whether the tar is a WebDataset, with each label in a file beside its image, as in `1.jpg`, `1.cls`."""
    if _label_member(tar, options):
        return True
    if any(name.lower().endswith((".cls", ".cls2")) for name in tar.kept):
        return True
    stems = {_FIRST_DOT.sub("", name) for name in tar.kept if name.lower().endswith(".json")}
    images = [name for name in tar.names if is_image_name(name)]
    in_one_folder = len({name.rpartition("/")[0] for name in images}) == 1
    return in_one_folder and 2 * sum(_FIRST_DOT.sub("", name) in stems for name in images) > len(images)


def read_webdataset(paths: Sequence[Path], tars: Iterable[Packed], options: ReadOptions) -> Catalog:
    records: list[dict[str, Any]] = []
    locations: Locations = {}
    rejected, passed_over = [], 0
    label_member, advice = None, ""
    for tar, name, split in zip(tars, _distinct_names(paths), _splits_by_name(paths, options), strict=True):
        origin = Archive(tar.path, key=methodcaller("removeprefix", f"{name}:"))
        if tar.path == paths[0]:
            label_member, advice = _label_member(tar, options), sidecar_advice(tar)
        texts = _member_texts(tar, label_member) if label_member and label_member not in LABEL_MEMBERS else {}
        visible = [member for member in tar.names if not member.rpartition("/")[2].startswith(".")]
        passed_over += len(tar.names) - len(visible)
        for key, sample in _samples(tar, visible, label_member or "cls").items():
            images = list(filter(is_image_name, sample.values()))
            record = _fields(tar, sample, name)
            if texts and label_member in sample:
                record[label_member] = texts.get(sample[label_member], "")
            if len(images) == 1 and record:
                records.append(record | {"member": f"{name}:{images[0]}"})
                locations[f"{name}:{images[0]}"] = origin, split
            elif images or "cls" in record:
                reason = f"has {len(images)} images, not one" if record else f"has no .{label_member or 'cls'} member"
                rejected.append(Reject(source=f"{name}:{key}", reason=reason))
    if not records:
        raise UserError(f"{paths[0]} has no image with a .cls, .cls2 or .json member of the same name.")
    table = records_table(some(map(str, paths), 2), records, [record["member"] for record in records], "{}")
    table.roles["path"] = table.titles.index("member")
    for at in table.titled("cls"):
        table.roles["label"], table.class_names[at] = at, {}
    if label_member == "cls2":  # `_fields` stores the content of `.cls2` files in the field `cls`.
        options = replace(options, label_column="cls")
    if label_member == "json":  # The label is in the `.json` file, so let the usual detection find its field.
        options.used.add("label_column")
        options = replace(options, label_column=None)
    try:
        catalog = _catalog(table, locations, options)
    except (NoLabels, UnclearLabels) as error:
        raise UserError(f"{error} {'' if label_member else advice}".strip()) from None
    catalog.reading["images"] = f"WebDataset samples in {counted(len(paths), 'tar')}"
    catalog.reading["labels"] = catalog.reading["labels"].replace("column 'cls'", "ids in .cls members")
    catalog.rejected += rejected
    catalog.passed_over = passed_over
    return catalog


def read_parquet(paths: Sequence[Path], column: str, options: ReadOptions) -> Catalog:
    tables: list[Table] = []
    locations: Locations = {}
    for path, name, split in zip(paths, _distinct_names(paths), _splits_by_name(paths, options), strict=True):
        table, origin = embedded_table(path, column, name)
        if tables and (table.titles, table.class_names) != (tables[0].titles, tables[0].class_names):
            raise UserError(f"{paths[0]} and {path} differ in their columns or classes. Give them as separate sources.")
        tables.append(table)
        locations |= dict.fromkeys(origin.rows, (origin, split))
    catalog = _catalog(stacked(tables[0].name, tables), locations, options)
    catalog.reading["images"] = f"column '{column}' of {counted(len(paths), 'Parquet file')}"
    leave_out_unlabelled_test(catalog, {source for source, (_, split) in locations.items() if split == "test"})
    return catalog


def _catalog(table: Table, locations: Locations, options: ReadOptions) -> Catalog:
    catalog = catalog_of(table, LocalFiles(Path), options)
    if catalog.labels_from == "folders":  # The folder names inside a tar are not reliable class names.
        raise NoLabels(f"{table.name} has no field of labels:{table.listed()}Name one with --label-column.")
    own = ((entry, *locations[entry.source]) for entry in catalog.entries)
    catalog.entries = [entry._replace(origin=origin, split=split or entry.split) for entry, origin, split in own]
    if splits := {source.partition(":")[0]: split for source, (_, split) in locations.items() if split}:
        catalog.reading["splits"] = "the names of the files, or of their folders"
        catalog.notes += notes_on_merging(splits)
    return catalog


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """Return the files' names, with as much of their paths as is needed to tell them apart."""
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    absolute = [os.path.abspath(str(path)) for path in paths]  # noqa: PTH100 (links keep their own names)
    return [os.path.relpath(path, os.path.commonpath(absolute)) for path in absolute]


def _splits_by_name(paths: Sequence[Path], options: ReadOptions) -> list[str | None]:
    if options.split_column == NONE:
        return [None] * len(paths)
    mentions = [splits_in(path.name) for path in paths]
    # If every file name mentions the same split word, it is part of the dataset's name. For example, `test` is ignored
    # in `test_kits-train` and `test_kits-val`.
    if len(set(map(frozenset, mentions))) > 1:
        in_every_name = set.intersection(*mentions)
        mentions = [own - in_every_name or own for own in mentions]
    splits: list[str | None] = []
    for path, own in zip(paths, mentions, strict=True):
        in_folder = set() if other_words(path.parent.name) else splits_in(path.parent.name)
        own = (own & in_folder or own) if own else in_folder
        if len(own) > 1 and options.split is None:
            raise UserError(f"The name of {path} could mean {' or '.join(sorted(own))}. Say which with --split.")
        splits.append(own.pop() if len(own) == 1 else None)
    if None in splits and any(splits):
        raise UserError(
            f"{paths[splits.index(None)]} names no split, but the files beside it do. Shard it by itself with --split."
        )
    return splits


def _samples(tar: Packed, names: list[str], label_member: str) -> dict[str, dict[str, str]]:
    """Group a tar's files into WebDataset samples. Each sample maps file extensions to member names.

    The extension normally starts at the first dot of the file name. The last dot is used instead if that pairs more
    images with labels, as it does for names like `2024.05.01.jpg`.
    """

    def grouped(dot: re.Pattern[str]) -> dict[str, dict[str, str]]:
        samples: dict[str, dict[str, str]] = defaultdict(dict)
        for key, name in sorted((dot.sub("", name), name) for name in names):
            if (suffix := name[len(key) + 1 :].lower()) in samples[key]:
                raise UserError(f"{tar.path} holds {name} twice.")
            samples[key][suffix] = name
        return samples

    def count_complete(samples: dict[str, dict[str, str]]) -> int:
        labelled = (sample for sample in samples.values() if sample.keys() & {*LABEL_MEMBERS, label_member})
        return sum(any(map(is_image_name, sample.values())) for sample in labelled)

    return max(grouped(_FIRST_DOT), grouped(_LAST_DOT), key=count_complete)


def _member_texts(tar: Packed, suffix: str) -> dict[str, str]:
    """The text of each member whose name ends in `suffix`."""
    texts = {}
    for member, read in members(tar.path):
        name = member.name
        if member.isfile() and name.lower().endswith(f".{suffix}") and not name.rpartition("/")[2].startswith("."):
            try:
                if member.size > MAX_LABEL_BYTES:
                    raise ValueError
                texts[name] = read().decode("utf-8-sig").strip()
            except ValueError:
                raise UserError(
                    f"{tar.path}: {quoted(name)} is not a label in UTF-8 text of up to {MAX_LABEL_BYTES:,} bytes. "
                    "Arrays and pickles are not read. Write the labels to a table, and give the tar as its --root."
                ) from None
    return texts


def _fields(tar: Packed, sample: dict[str, str], name: str) -> dict[str, Any]:
    """Return the fields of a sample's `.json` file, plus the class id from its `.cls` file under the key `cls`.

    The sample's other files are never parsed, because they may be pickles.
    """
    fields: dict[str, Any] = {}
    for suffix, member in sample.items():
        kind = suffix.rpartition(".")[2]
        if kind in ("cls", "cls2") and member in tar.kept and (kind == "cls" or "cls" not in sample):
            fields["cls"] = class_id(tar.kept[member].decode(errors="replace"), f"{name}:{member}")
        elif kind == "json" and member in tar.kept:
            try:
                value = json.loads(tar.kept[member])
            except (ValueError, RecursionError):
                if "cls" in sample:
                    continue
                raise UserError(f"{name}:{member} is not valid JSON.") from None
            fields = (value if isinstance(value, dict) else {"label": value}) | fields
    return fields
