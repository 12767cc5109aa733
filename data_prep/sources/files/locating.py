"""Finds the image file that a path, file name, id or URL in a label file refers to."""

import posixpath
from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from urllib.parse import unquote

import numpy as np

from longtail.common.errors import UserError
from longtail.common.text import fold_name, quoted, some
from longtail.data_prep.sources.classes import as_integer
from longtail.data_prep.sources.files.archives import clean_path
from longtail.data_prep.sources.files.places import Place, is_image_name
from longtail.data_prep.sources.split_names import split_in, split_names_among

# longtail cannot decode these raw and DICOM formats. If a JPEG has the same name, it is used instead.
_UNDECODED = (".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2")
_MANY_WITH_ONE_NAME = 20


class Locator:
    """Finds the image files that a label file refers to, inside the folder or archive `place`.

    `base` is the subfolder that contains the label file. If `scope` is given, only those images are considered. `split`
    is the split that the label file's name mentions, as in `test.csv`.
    """

    def __init__(
        self, place: Place, base: str = "", scope: Collection[str] | None = None, split: str | None = None
    ) -> None:
        self.place, self.base, self.scope, self.split = place, base, scope, split

    def as_written(self, cell: str) -> str | None:
        """Return the image whose exact path is the text `cell`, or None if there is no such image.

        The path may be relative to the label file's folder, or to the root of the folder or archive being searched.
        """
        path = clean_path(cell)
        for name in dict.fromkeys((self.default(cell), path, self.default(path.lstrip("/")), path.lstrip("/"))):
            if self.place.has(name) if self.scope is None else name in self.scope:
                return name
        return None

    def default(self, cell: str) -> str:
        """Return the text `cell` as a path relative to the label file's folder, without checking that it exists."""
        return clean_path(posixpath.join(self.base, clean_path(cell))) if self.base else clean_path(cell)

    def candidates(self, cell: str, hints: Iterable[str] = ()) -> list[str]:
        """Return the images whose path loosely matches the text `cell`, ignoring letter case and a missing extension.

        They match if either path ends with the other. So `cell` may be an id, a bare file name, a URL, or a path from
        another machine. If very many images have that file name, images in the folders named in `hints` are preferred.
        """
        path = fold_name(clean_path(unquote(cell.partition("?")[0]) if "://" in cell else cell)).lstrip("/")
        folder, _, name = path.rpartition("/")
        stem, suffix = posixpath.splitext(name) if is_image_name(name) else (name, "")
        alike = self._named(name_key(stem))
        hints = sorted({fold_name(clean_path(hint)) for hint in hints}) if len(alike) > _MANY_WITH_ONE_NAME else ()
        folders = dict.fromkeys(own.rpartition("/")[2] for own in ((folder, "") if folder else hints))
        in_folders = [at for name in folders for at in self._named((name_key(stem), name))]
        found = []
        for image in map(self._images.__getitem__, in_folders if folder or in_folders else alike):
            own_folder, _, own_name = fold_name(image).rpartition("/")
            shorter, longer = sorted((f"/{own_folder}", f"/{folder}"), key=len)
            if (shorter == "/" or longer.endswith(shorter)) and own_name.endswith(suffix):
                found.append(image)
        exact = [image for image in found if fold_name(stem_of(image)) == stem]
        return exact or found

    def matches(self, cell: str) -> list[str]:
        return [name] if (name := self.as_written(cell)) else self.candidates(cell)

    def search(self, cell: str, split: str | None, row: Collection[str]) -> str | None:
        """Return the single image that the text `cell` refers to, or None if nothing matches.

        If several images match, prefer those in the folder of `split`, and then those in a folder that another cell of
        `row` names. Raise if that still leaves several.
        """
        if name := self.as_written(cell):
            return name
        found = self.candidates(cell, row)
        if split := split or self.split:
            own = [image for image in found if _split_of(posixpath.dirname(image)) == split]
            # Val images are often stored in the train folder. Test images are not, provided that a test folder exists.
            barred = "test"
            if split == "test":
                barred = "train" if self._has_test_folder else ""
            found = own or [image for image in found if _split_of(posixpath.dirname(image)) != barred]
        found = [image for image in found if not image.lower().endswith(_UNDECODED)] or found
        if len(found) > 1 and self.base:
            beside = (self.base, f"{self.base}/images")
            found = [image for image in found if posixpath.dirname(image) in beside] or found
        if len(found) > 1:
            cells = {fold_name(clean_path(other)) for other in row} | set(fold_name(clean_path(cell)).split("/"))
            shared = {image: len(cells & _folder_names(fold_name(image))) for image in found}
            most = max(shared.values())
            # Some downloads hold the same folder twice, in different letter case.
            found = list({fold_name(image): image for image in reversed(found) if shared[image] == most}.values())
        if len(found) > 1:
            raise UserError(
                f"{quoted(cell)} could be any of {some(sorted(found), 3)}. Give the right folder as --root, "
                "or a column with the whole path as --path-column, or build the path with --query."
            )
        return found[0] if found else None

    @cached_property
    def _images(self) -> list[str]:
        return self.place.listing.images if self.scope is None else sorted(self.scope)

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """A compact lookup table from file names to images.

        The first array holds sorted hashes: two for each image, of its stem and of (stem, folder name). The second
        array holds the index of the image that each hash belongs to.
        """
        stems = (name_key(stem_of(image)) for image in self._images)
        folders = (fold_name(image.rpartition("/")[0].rpartition("/")[2]) for image in self._images)
        hashes = np.fromiter((hash(key) for pair in zip(stems, folders, strict=True) for key in (pair[0], pair)), int)
        order = hashes.argsort(kind="stable")
        return hashes[order], order // 2

    def _named(self, key: str | tuple[str, str]) -> np.ndarray:
        hashes, positions = self._index
        return positions[hashes.searchsorted(hash(key)) : hashes.searchsorted(hash(key), "right")]

    @cached_property
    def _has_test_folder(self) -> bool:
        return any(_split_of(posixpath.dirname(image)) == "test" for image in self._images)


@lru_cache(1 << 16)
def _split_of(folder: str) -> str | None:
    return next(iter(split_names_among(folder.split("/")).values()), None) or split_in(folder.partition("/")[0])


def _folder_names(image: str) -> set[str]:
    """Return the ways in which a table may name an image's folders. For `a/b/1.jpg`: `a`, `b` and `a/b`."""
    parts = image.split("/")[:-1]
    return {*parts, *("/".join(parts[at:]) for at in range(len(parts)))}


def stem_of(image: str) -> str:
    name = image.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def name_key(stem: str) -> str:
    """Normalise an id or a file stem for matching, so that `007`, `7` and `7.0` are equal.

    Spreadsheets and pandas often rewrite numeric ids in these ways.
    """
    number = as_integer(stem)
    return fold_name(stem) if number is None else str(number)
