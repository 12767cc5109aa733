"""The images that a table lists for `predict`, and their groups for `--pool`."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from itertools import tee
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.files import digest, is_remote
from longtail.common.terminal import say
from longtail.common.text import counted
from longtail.data_prep.images.circumstances import Circumstances
from longtail.data_prep.sources.catalog import ReadOptions
from longtail.data_prep.sources.files.locating import Locator
from longtail.data_prep.sources.files.places import folder_at, read_bytes
from longtail.data_prep.sources.tables.context_columns import circumstances_in
from longtail.data_prep.sources.tables.group_columns import group_values
from longtail.data_prep.sources.tables.path_columns import images_of, path_column
from longtail.data_prep.sources.tables.to_catalog import table_of
from longtail.data_prep.storage.buckets import explaining_stores, is_folder
from longtail.trainer.inference.bulk.predict_sources import FileSource, ImageRef, ImageSource, identify
from longtail.trainer.inference.inputs import Input


class TableSource(FileSource):
    """The images that a table lists. Their paths are resolved as in `longtail shard`, but no labels are needed."""

    def __init__(self, file: Path, options: ReadOptions) -> None:
        with explaining_stores():
            if not is_folder(root := options.root or file.parent):
                raise UserError(f"--root {root} is not a folder.")
            locator = Locator(folder_at(root, leave_out=file, searched=True))
            self.table = table = table_of(str(file), read_bytes(file), locator, options.titles())
            column = path_column(table, locator, options)
            self.sources, where = images_of(table, column, locator, [None] * len(table))
        self._root, self._groups = root, [None] * len(table) if options.group_column is None else self._named(options)
        say(f"{file}: {counted(len(table), 'row')}, with the images in {table.described(column)}, {where}")
        self._circumstances = circumstances_in(table, options.context)
        if None in self.sources:
            raise UserError(f"{file}, {table.place(self.sources.index(None))} names no image. Fill it in or delete it.")

    def images(self) -> Iterator[ImageRef]:
        version, seen = "" if is_remote(self._root) else None, set()
        for source, group, circumstances in zip(self.sources, self._groups, self._circumstances, strict=False):
            if (source, group) not in seen:  # A table may have a row for each animal in a frame.
                seen.add((source, group))
                yield ImageRef(str(self._root / str(source)), version, group=group, circumstances=circumstances)

    def inputs(self, images: Iterable[ImageRef]) -> Generator[Input]:
        images, ahead = tee(images)
        for image, own in zip(images, super().inputs(ahead), strict=True):
            yield own._replace(circumstances=Circumstances(*image.circumstances))

    def _named(self, options: ReadOptions) -> list[str | None]:
        """Return each row's group name. If `shard` treats several spellings as one group, the first is used for all."""
        cells = self.table.columns[self.table.named_by("group", str(options.group_column), options.group_option)]
        spellings: dict[str, str] = {}
        return [key and spellings.setdefault(key, cell) for key, cell in zip(group_values(cells), cells, strict=True)]


class GroupSource(ImageSource):
    """Wraps a source so that it lists groups of images, for `--pool`. An image without a group forms its own."""

    def __init__(self, source: ImageSource, column: str) -> None:
        self._source, self.is_set, self.pooled_by = source, source.is_set, column
        self.has_boxes = source.has_boxes
        self._members: dict[str, list[ImageRef]] = defaultdict(list)
        for image in source.images():
            self._members[image.group or image.name].append(image)

    def images(self) -> Iterator[ImageRef]:
        for name, members in self._members.items():
            yield ImageRef(name, version=digest(list(map(identify, members))))

    def inputs(self, images: Iterable[ImageRef]) -> Generator[Input]:
        return self._source.inputs(member for group in images for member in self._members[group.name])

    def box_cells(self, image: ImageRef) -> list[str]:
        return [cell for member in self._members[image.name] for cell in self._source.box_cells(member)]
