"""JSON annotations: COCO style, and BagofTricks-LT's."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError
from longtail.data_prep.manifest import Reject
from longtail.data_prep.sources.catalog import Catalog, Entry, Origin, without_repeats
from longtail.data_prep.sources.label_files import class_id, clean_path, read_text

# Dropping the other fields as they are parsed halves the memory that iNaturalist's file needs.
USED_FIELDS = (
    "images",
    "annotations",
    "categories",
    "num_classes",
    "id",
    "file_name",
    "fpath",
    "image_id",
    "category_id",
    "name",
)


def load_json(file: Path) -> Any:
    try:
        return json.loads(read_text(file), object_hook=lambda item: {k: item[k] for k in USED_FIELDS if k in item})
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from None
    except RecursionError:
        raise UserError(f"{file} is nested too deeply to be an annotation file.") from None


def read_annotations(file: Path, origin: Origin, split: str | None = None) -> Catalog:
    document = load_json(file)
    if not isinstance(document, dict) or "annotations" not in document:
        raise UserError(f"{file} has no 'annotations'. Expected COCO-style or BagofTricks-LT JSON.")
    paths: dict[str, str] = {}
    for place, (image_id, name) in _records(file, document.get("images", []), "images", "id", "file_name"):
        if paths.setdefault(str(image_id), clean_path(str(name))) != clean_path(str(name)):
            raise UserError(f"{file}, {place}: the id {image_id} is already that of {paths[str(image_id)]}.")

    def rows() -> Iterator[tuple[str, Entry]]:
        image_field = "image_id" if paths else "fpath"
        for place, (image, label) in _records(file, document["annotations"], "annotations", image_field, "category_id"):
            if paths and str(image) not in paths:
                raise UserError(f"{file}, {place}: no image has the id {image}.")
            path = paths[str(image)] if paths else clean_path(str(image))
            yield place, Entry(path, class_id(label, f"{file}, {place}"), split, origin)

    entries = without_repeats(file, rows())
    names = category_names(file, document.get("categories", []))
    if "num_classes" in document:
        names = {i: str(i) for i in range(class_id(document["num_classes"], f"{file}, num_classes"))} | names
    if names and (stray := next((entry for entry in entries if entry.label not in names), None)):
        raise UserError(f"{file}: {stray.source} has category_id {stray.label}, which is not among its classes.")
    unlabelled = sorted(set(paths.values()) - {entry.source for entry in entries})
    return Catalog(entries, names, rejected=[Reject(source=path, reason="has no annotation") for path in unlabelled])


def category_names(file: Path, categories: object) -> dict[int, str]:
    records = _records(file, categories, "categories", "id", "name")
    return {class_id(label, f"{file}, {place}"): str(name) for place, (label, name) in records}


def _records(file: Path, records: object, title: str, *fields: str) -> Iterator[tuple[str, list[Any]]]:
    if not isinstance(records, list):
        raise UserError(f"{file}: '{title}' must be a list.")
    for position, record in enumerate(records):
        for field in fields:
            if not isinstance(record, dict) or record.get(field) is None:
                raise UserError(f"{file}: {title}[{position}] has no '{field}'.")
        yield f"{title}[{position}]", [record[field] for field in fields]
