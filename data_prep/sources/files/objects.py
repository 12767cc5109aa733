"""Images that lie in an object store, one object each."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from longtail.data_prep.images.decode import MAX_FILE_BYTES, BadImage, PassingFailure, check_file_size
from longtail.data_prep.sources.catalog import Item, Origin
from longtail.data_prep.storage.retries import NotFound, StorageError
from longtail.data_prep.storage.storage import Storage

READ_ATTEMPTS = 3  # An image that cannot be read is tried again when the command is repeated.


class Objects(Origin):
    """`stamps` come from a listing. Objects that a table names have none, since asking costs as much as reading."""

    def __init__(self, folder: Path, stamps: dict[str, str]) -> None:
        self.folder, self.stamps = folder, stamps

    def stamp(self, source: str) -> str:
        return self.stamps.get(source, "")

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        for position, source in sources.items():
            yield Item(position, partial(read_object, self.folder, source), is_remote=True)


def spellings_of(name: str) -> list[str]:
    """macOS spells an accent as two characters and other systems as one, so a list may differ from the files."""
    return list(dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]))


def read_object(folder: Path, name: str) -> bytes:
    """Read one image file from a store with a single request."""
    if re.search("[\ud800-\udfff]", name):  # A name that is not valid Unicode cannot be an object's key.
        raise BadImage("no such file")
    for spelling in spellings_of(name):
        try:
            data = Storage(folder, READ_ATTEMPTS).read(spelling, end=MAX_FILE_BYTES + 1)
        except NotFound:
            continue
        except StorageError as error:
            raise PassingFailure(str(error)) from None
        check_file_size(len(data))
        return data
    raise BadImage("no such file")
