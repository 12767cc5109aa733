"""What every reader of a label file shares: its text, its paths and its class ids."""

import posixpath
import re
from pathlib import Path

from longtail.common.errors import UserError
from longtail.data_prep.sources.archives import members

MAX_ANNOTATION_BYTES = 2 << 30
MAX_CLASS_ID = 1_000_000


def read_text(file: Path) -> str:
    """The text of a label file, or of the one JSON file in a `.json.tar.gz`."""
    if file.name.endswith(".json.tar.gz"):
        data = _packed_json(file)
    else:
        _check_size(file, file.stat().st_size)
        data = file.read_bytes()
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{file}, line {line}: this is not UTF-8 text. Save the file as UTF-8 (CSV UTF-8).") from None


def clean_path(written: str) -> str:
    return posixpath.normpath(written.strip().replace("\\", "/"))


def is_integer(written: object) -> bool:
    return re.fullmatch(r"[-+]?[0-9]{1,18}(\.0+)?", str(written).strip()) is not None


def class_id(written: object, where: str) -> int:
    if is_integer(written) and 0 <= (label := int(float(str(written)))) <= MAX_CLASS_ID:
        return label
    raise UserError(f"{where}: '{written}' is not a class id, a whole number from 0 to {MAX_CLASS_ID:,}.")


def _packed_json(file: Path) -> bytes:
    for member, read in members(file):
        if member.name.endswith(".json") and not Path(member.name).name.startswith("."):
            _check_size(file, member.size)
            return read()
    raise UserError(f"{file} holds no JSON file.")


def _check_size(file: Path, size: int) -> None:
    if size > MAX_ANNOTATION_BYTES:
        raise UserError(f"{file} is over the limit of {MAX_ANNOTATION_BYTES >> 30} GiB for a label file.")
