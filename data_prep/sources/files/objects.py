"""Images that lie in an object store, one object each."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from longtail.data_prep.images.decode import MAX_FILE_BYTES, BadImage, PassingFailure, check_file_size
from longtail.data_prep.sources.catalog import Item, Origin
from longtail.data_prep.storage.buckets import in_store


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
    """As `read_image_file`, in one request."""
    system, top = in_store(folder)
    for spelling in spellings_of(name):
        try:
            data = system.cat_file(f"{top}/{spelling}", start=0, end=MAX_FILE_BYTES + 1)
        except (FileNotFoundError, UnicodeError):
            continue
        except Exception as error:  # each back end has errors of its own
            with suppress(Exception):
                if system.size(f"{top}/{spelling}") == 0:  # it has no range to give
                    return b""
            raise PassingFailure(f"{type(error).__name__}: {error}") from None
        check_file_size(len(data))
        return data
    raise BadImage("no such file")
