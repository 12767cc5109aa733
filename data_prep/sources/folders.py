"""Class folders, with or without train/, val/ and test/ above them."""

import os
from collections.abc import Iterator
from pathlib import Path

from longtail.common.errors import UserError
from longtail.data_prep.images import is_image_file
from longtail.data_prep.manifest import Reject
from longtail.data_prep.sources.catalog import SPLIT_NAMES, Catalog, Entry, Files

SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found", "thumbs.db"}
MAX_DEPTH = 64


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_NAMES


class ImageWalk:
    """Finds the images below a folder, in order of name, and counts the files it passes over."""

    def __init__(self, leave_out: Path | None = None) -> None:
        self.passed_over = 0
        self._leave_out = leave_out if leave_out and leave_out.exists() else None

    def children(self, folder: Path) -> tuple[list[Path], list[Path]]:
        """The folders and the images directly in `folder`."""
        folders, images = [], []
        for child in sorted(os.scandir(folder), key=lambda child: child.name):
            path = Path(child.path)
            if is_hidden(child.name):
                self.passed_over += 1
            elif child.is_dir():
                if not (self._leave_out and path.samefile(self._leave_out)):
                    folders.append(path)
            elif is_image_file(path):
                images.append(path)
            else:
                self.passed_over += 1
        return folders, images

    def images(self, folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        if folder.is_symlink() and any(place.resolve().is_relative_to(folder.resolve()) for place in above):
            raise UserError(f"{folder} links back to a folder above it. Remove the link.")
        if len(above) > MAX_DEPTH:
            raise UserError(f"{folder} is more than {MAX_DEPTH} folders deep.")
        folders, images = self.children(folder)
        yield from images
        for child in folders:
            yield from self.images(child, (*above, folder))


def read_folders(top: Path, out: Path) -> Catalog:
    walk, origin = ImageWalk(leave_out=out), Files(top.joinpath)
    folders, loose = walk.children(top)
    class_folders: list[tuple[str | None, Path]] = []
    split_folders = [f for f in folders if f.name.lower() in SPLIT_NAMES and ImageWalk().children(f)[0]]
    if split_folders:
        for folder in folders:
            if folder in split_folders:
                inner, images = walk.children(folder)
                class_folders += [(SPLIT_NAMES[folder.name.lower()], child) for child in inner]
                loose += images
            elif folder.name.lower() in SPLIT_NAMES:
                loose += walk.images(folder)
            elif next(walk.images(folder), None):
                raise UserError(
                    f"{folder} lies beside {split_folders[0].name}/ but is not train, val or test. "
                    "Move it, or shard each split's folder by itself with --split."
                )
    elif len(folders) > 1 and all(folder.name.lower() in SPLIT_NAMES for folder in folders):
        raise UserError(f"{folders[0]} has no class folders. Put each class's images in a folder named after it.")
    else:
        class_folders = [(None, folder) for folder in folders]

    entries = [
        Entry(image.relative_to(top).as_posix(), folder.name, split, origin)
        for split, folder in class_folders
        for image in walk.images(folder, (top,))
    ]
    if not entries:
        raise UserError(f"{top} has no class folders with images. Put each class's images in a folder named after it.")
    if len(class_folders) == 1 and ImageWalk().children(class_folders[0][1])[0]:
        raise UserError(f"{top} holds one class folder only. Did you mean: longtail shard {class_folders[0][1]}")
    return Catalog(
        entries,
        empty_classes=[folder.name for _, folder in class_folders],
        passed_over=walk.passed_over,
        rejected=[Reject(source=path.relative_to(top).as_posix(), reason="not in a class folder") for path in loose],
    )
