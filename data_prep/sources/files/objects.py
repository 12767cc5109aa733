"""Source images in an object store, with one object for each image."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from longtail.data_prep.images.decode import MAX_FILE_BYTES, BadImage, PassingFailure, check_file_size
from longtail.data_prep.sources.catalog import Item, Origin
from longtail.data_prep.storage.retries import NotFound, StorageError
from longtail.data_prep.storage.storage import Storage

READ_ATTEMPTS = 3  # Few retries are needed, because running the command again retries the images that failed.


class Objects(Origin):
    """Images under a remote folder. `stamp_of` returns a text that changes when an object is replaced or deleted."""

    def __init__(self, folder: Path, stamp_of: Callable[[str], str]) -> None:
        self.folder, self._stamp_of = folder, stamp_of

    def stamp(self, source: str) -> str:
        return self._stamp_of(source)

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        for position, source in sources.items():
            yield Item(position, partial(read_object, self.folder, source), is_remote=True)


def spellings_of(name: str) -> list[str]:
    """Return `name` as given, and in Unicode NFC and NFD form. macOS stores accents as NFD, most systems as NFC."""
    return list(dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]))


def possible_keys(name: str) -> list[str]:
    """Return the object-store keys under which the file `name` may be stored, or [] if `name` is invalid Unicode."""
    return [] if re.search("[\\ud800-\\udfff]", name) else spellings_of(name)


def read_object(folder: Path, name: str) -> bytes:
    """Read one image file from a store with a single request."""
    for key in possible_keys(name):
        try:
            data = Storage(folder, READ_ATTEMPTS).read(key, end=MAX_FILE_BYTES + 1)
        except NotFound:
            continue
        except StorageError as error:
            raise PassingFailure(str(error)) from None
        check_file_size(len(data))
        return data
    raise BadImage("no such file")
