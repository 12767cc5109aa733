"""Reads JSON and JSON Lines as a table. The file may be COCO-style, in BagofTricks-LT's format, or plain records."""

import json
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from longtail.common.errors import UserError
from longtail.common.text import quoted
from longtail.data_prep.sources.classes import MAX_CLASS_ID, as_integer, class_id
from longtail.data_prep.sources.files.places import JSON_SUFFIXES, decode, is_image_name, text_lines
from longtail.data_prep.sources.split_names import split_names_among, words_of
from longtail.data_prep.sources.tables.label_columns import RANK_TITLES
from longtail.data_prep.sources.tables.path_columns import PATH_TITLES
from longtail.data_prep.sources.tables.sheets import cell_text
from longtail.data_prep.sources.tables.table import SEVERAL, NoLabels, Table, check_cells, columns_of, title_key

MAX_FIELD_DEPTH = 4
_GEOMETRY = {"segmentation", "bbox", "keypoints"}  # These fields make up most of a COCO file, and are not needed.
_OPENING = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*"|\[\s*[{\["])')
_TWO_RECORDS = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[][^\r\n]*+(?<=[}\]])\s+[{\[]")

Record = dict[str, Any]


def parse_json(name: str, text: str, keep: Collection[str] = ()) -> Any:
    """Parse a document without its geometry, apart from the fields to `keep`."""
    try:
        return json.loads(text, object_pairs_hook=partial(_record, _GEOMETRY.difference(keep)))
    except ValueError as error:
        raise UserError(f"{name} is not valid JSON: {error}") from None
    except RecursionError:
        raise UserError(f"{name} is nested too deeply to be a label file.") from None


def _record(dropped: Collection[str], pairs: list[tuple[str, Any]]) -> Record:
    record: Record = {}
    for key, value in pairs:
        if key not in dropped and (earlier := record.setdefault(key, value)) is not value and earlier != value:
            raise ValueError(f"one object gives {quoted(key)} two values.")
    return record


def is_json(name: str, data: bytes) -> bool:
    return name.lower().endswith(JSON_SUFFIXES) or bool(_OPENING.match(data))


def is_megadetector(document: Any) -> bool:
    images = document.get("images") if isinstance(document, dict) else None
    if not isinstance(images, list):
        return False
    return "detection_categories" in document or any(isinstance(own, dict) and "detections" in own for own in images)


def json_table(name: str, data: bytes, flatten: bool, of_classes: bool = False) -> Table:
    """Read JSON or JSON Lines as a table. With `of_classes`, read a COCO file's categories, not its annotations."""
    if _TWO_RECORDS.match(data) or (name.lower().endswith((".jsonl", ".ndjson")) and b"{" in data[:4]):
        numbers = array("L", (at for at, line in enumerate(text_lines(name, data), start=1) if line.strip()))
        lines = zip(numbers, filter(str.strip, text_lines(name, data)), strict=True)
        records = (parse_json(f"{name}, line {number}", line) for number, line in lines)
        return records_table(name, records, numbers, "line {}", flatten)
    document = parse_json(name, decode(name, data))
    if of_classes and isinstance(document, dict) and isinstance(document.get("categories"), list):
        document = document["categories"]
    keys = set(document) if isinstance(document, dict) else set()
    if "annotations" in keys and (keys & {"images", "categories", "num_classes"} or b'"fpath"' in data):
        table = _annotations_table(name, document, flatten)
        table.has_boxes = b'"bbox"' in data
        return table
    if flatten and not of_classes and is_megadetector(document):
        raise NoLabels(
            f"{name} is MegaDetector's output, which has boxes but no species. Give the frames or their table instead, "
            f"and add --boxes {name}."
        )
    found = list(_records_in(name, document))
    return records_table(name, found, range(1, len(found) + 1), "record {}", flatten)


def records_table(name: str, records: Iterable[Any], numbers: Sequence[Any], unit: str, flatten: bool = True) -> Table:
    """Make a table with a column for each field of the records.

    With `flatten`, a nested field becomes the column `outer.inner`. Otherwise it stays JSON text.
    """
    if not numbers:
        raise NoLabels(f"{name} lists no images.")
    keys: dict[str | int, None] = {}

    def cells(record: Any) -> list[str]:
        if not isinstance(fields := record, dict):
            fields = dict(enumerate(record if isinstance(record, list) else [record]))
        elif flatten:
            fields = dict(_flattened(record, "", MAX_FIELD_DEPTH))
        keys.update(dict.fromkeys(fields))
        check_cells(name, len(keys) * len(numbers))
        return list(map(field_text if flatten else _json_text, map(fields.get, keys)))

    columns = columns_of(name, map(cells, records))
    return Table(name, [key if isinstance(key, str) else "" for key in keys], columns, numbers, unit, is_nested=True)


def add_fields_of_json_cells(table: Table) -> None:
    """For each column of JSON objects, add a column `outer.inner` for each of their fields."""
    for at, title in enumerate(list(table.titles)):
        if table.example(at).startswith("{"):
            with suppress(UserError):  # A cell may start with "{" and still not be JSON.
                records = ({title: parse_json("", cell or "{}")} for cell in table.columns[at])
                fields = records_table(table.name, records, table.numbers, table.unit)
                table.columns += [fields.columns[at] for at, own in enumerate(fields.titles) if own != title]
                table.titles, table.is_nested = table.titles + [own for own in fields.titles if own != title], True


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else cell_text(value)


def field_text(value: Any) -> str:
    if isinstance(value, list):
        return SEVERAL.join(cell_text(item) for item in value if not isinstance(item, list | dict))
    return "" if isinstance(value, dict | bytes) else cell_text(value)


def _flattened(record: Record, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and value and depth:
            yield from _flattened(value, f"{prefix}{key}.", depth - 1)
        else:
            yield prefix + key, value


def _records_in(name: str, document: Any, may_be_split: bool = True) -> Iterator[Any]:
    """Yield the records of a JSON document.

    The document may be a list of records, an object that contains such a list, or an object whose keys are splits,
    column names, classes or image names.
    """
    if isinstance(document, list):
        yield from document
        return
    if not isinstance(document, dict):
        raise NoLabels(f"{name} holds neither a list nor an object.")
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    objects = {key: value for key, value in document.items() if isinstance(value, dict) and value}
    parts: Record = lists or objects
    splits = split_names_among(parts) if may_be_split else {}
    if not lists and (len(splits) > len(set(splits.values())) or any(map(is_image_name, splits))):
        splits = {}  # The keys only look like splits. They are image names, such as `train_1` and `test_1`.
    if columns := _columns_in(parts):
        yield from (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    elif len(splits) > 1 and 2 * len(splits) >= len(parts):
        for key, split in splits.items():
            for record in _records_in(name, parts[key], may_be_split=False):
                yield [*record, split] if isinstance(record, list) else _as_record(record, "path") | {"split": split}
    elif any(map(is_image_name, document)) or not lists:
        if len(document) == 1 and isinstance(inner := next(iter(document.values())), dict):
            document = inner
        yield from ({"path": key} | _as_record(value, "label") for key, value in document.items())
    elif len(lists) > 1 and all(isinstance(items[0], str) for items in lists.values()):
        yield from ({"path": path, "label": label} for label, paths in lists.items() for path in paths)
    else:
        yield from max(lists.values(), key=lambda items: (isinstance(items[0], dict | list), len(items)))


def _columns_in(parts: Record) -> dict[str, list[Any]]:
    """If the JSON object `parts` stores a table column by column, return its columns. Otherwise return {}.

    Two layouts count: `{"file": [...], "label": [...]}`, and pandas' `{"file": {"0": ...}, "label": {"0": ...}}`.
    """
    firsts = {key: next(iter(part.values() if isinstance(part, dict) else part)) for key, part in parts.items()}
    plain = [key for key, first in firsts.items() if not isinstance(first, dict | list)]
    paths = [key for key in plain if is_image_name(str(firsts[key])) or title_key(key) in PATH_TITLES]
    if not paths or len(paths) == len(plain) or any(map(is_image_name, parts)):
        return {}
    rows = parts[paths[0]]
    if isinstance(rows, dict):
        columns = {key: [parts[key][row] for row in rows] for key in plain if parts[key].keys() == rows.keys()}
    else:
        columns = {key: parts[key] for key in plain if len(parts[key]) == len(rows)}
    are_columns = columns.keys() - paths and any(word in PATH_TITLES for word in words_of(paths[0]))
    return columns if are_columns else {}


def _as_record(value: Any, key: str) -> Record:
    return value if isinstance(value, dict) else {key: value}


def _annotations_table(name: str, document: Record, flatten: bool) -> Table:
    """Read a COCO-style file as a table with one row for each annotation, joined with its image's fields.

    An image that has no annotation also gets a row, with no label.
    """
    images: dict[str, Record] = {}
    for at, key, image in keyed(name, document.get("images", []), "images", "id", "image_id"):
        if images.setdefault(key, image).get("file_name") != image.get("file_name"):
            raise UserError(f"{name}, images[{at}]: the id {quoted(key)} is already another image's.")
    records, annotated = {}, set()
    for at, key, annotation in keyed(name, document["annotations"], "annotations", "image_id" if images else "fpath"):
        if images and key not in images:
            raise UserError(f"{name}, annotations[{at}]: no image has the id {quoted(key)}.")
        if isinstance(annotation.get("category_id"), dict | None):
            raise UserError(f"{name}: annotations[{at}] has no 'category_id'.")
        annotated.add(key)
        annotation.pop("id", None)
        annotation.pop("file_name", None)  # An annotation's `file_name` is its mask file, not its image.
        records[f"annotations[{at}]"] = images.get(key, {}), annotation
    unlabelled = ((at, image) for at, (key, image) in enumerate(images.items()) if key not in annotated)
    records |= {f"images[{at}]": (image, {"category_id": None}) for at, image in unlabelled}
    table = records_table(name, (image | own for image, own in records.values()), list(records), "{}", flatten)
    label = table.roles["label"] = table.titles.index("category_id")
    if paths := table.titled("filename", "fpath"):
        table.roles["path"] = paths[0]
    categories = category_names(name, document.get("categories", []))
    table.categories = ranked_categories(name, document.get("categories", []))
    numbers = {int(key) for key in categories if key.isdecimal() and int(key) <= MAX_CLASS_ID}
    if len(numbers) == len(categories):
        count = class_id(document.get("num_classes", 0), f"{name}, num_classes")
        table.class_names[label] = {i: str(i) for i in range(count)} | {int(k): v for k, v in categories.items()}
    else:  # The category ids are not integers (`n01440764`, say), so use the category names as labels.
        table.columns[label] = [categories.get(_id(cell), cell) for cell in table.columns[label]]
    return table


def category_names(name: str, categories: object) -> dict[str, str]:
    names = {key: own.get("name") for _, key, own in keyed(name, categories, "categories", "id", "category_id")}
    if any(names.values()) and (unnamed := [key for key in names if names[key] is None]):
        raise UserError(f"{name}: the category with the id {quoted(unnamed[0])} has no 'name'.")
    return {key: key if own is None else str(own) for key, own in names.items()}


def ranked_categories(name: str, categories: list[Record]) -> Table | None:
    """Return the categories' names and Linnaean ranks as a table, if they have ranks as iNaturalist's do."""
    if not categories or not {"name", "genus", "family"} <= categories[0].keys():
        return None
    ranked = ({"species": own.get("name")} | {rank: own.get(rank) for rank in RANK_TITLES} for own in categories)
    return records_table(name, ranked, range(len(categories)), "categories[{}]")


def _id(value: Any) -> str:
    """Normalise an id, so that 7, 7.0 and "7" are equal."""
    text = cell_text(value)
    return text if text.startswith("0") or (number := as_integer(text)) is None else str(number)


def keyed(name: str, records: object, title: str, *fields: str) -> Iterator[tuple[int, str, Record]]:
    """Yield each record's position, its id and the record. The id is the first of `fields` that the record has."""
    if not isinstance(records, list):
        raise UserError(f"{name}: '{title}' must be a list.")
    for at, record in enumerate(records):
        found = [record[key] for key in fields if isinstance(record, dict) and record.get(key) is not None]
        if not found:
            raise UserError(f"{name}: {title}[{at}] has no {' or '.join(map(quoted, fields))}.")
        yield at, _id(found[0]), record
