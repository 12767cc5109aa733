"""Finds the column that names the images, and the image file of each row."""

import posixpath
import sys
from collections.abc import Sequence

from longtail.common.errors import UserError
from longtail.common.text import clipped, quoted, some
from longtail.common.urls import without_secrets
from longtail.data_prep.sources.catalog import ReadOptions
from longtail.data_prep.sources.files.locating import Locator
from longtail.data_prep.sources.files.places import is_image_name
from longtail.data_prep.sources.tables.table import BY_QUERY, NoLabels, Table, title_key

# Common titles of a path column, best first. They only break ties between columns that match the image files equally
# well.
_TITLES_BY_RANK = (
    ("path",),
    ("file", "filename", "filepath", "fpath", "image", "imagepath", "imagefile", "photo", "filepaths", "filenames"),
    ("imageid", "imagename", "img", "imgpath", "imgname", "imgid", "photoid", "fileid"),
    ("id", "name"),
)
PATH_TITLES = frozenset(title for titles in _TITLES_BY_RANK for title in titles)


def path_column(table: Table, locator: Locator, options: ReadOptions) -> int:
    """Return the column whose cells name the most image files that exist."""
    options.used.add("path_column")
    chosen = table.named_by("path", options.path_column) if options.path_column else table.roles.get("path")
    samples = {at: table.sample(at) for at in (range(len(table.columns)) if chosen is None else [chosen])}
    distinct = {at: set(cells) - {""} for at, cells in samples.items()}
    names = [at for at, own in distinct.items() if 2 * sum(is_image_name(c.split("?")[0]) for c in own) > len(own)]
    urls = [at for at in names if "://" in table.example(at)]
    # Row numbers and class ids may match files by chance, so they are tried only if no column holds file names.
    tried = list(samples) if names == urls else names

    found = {at: set(filter(None, map(locator.as_written, distinct[at]))) for at in tried}
    if not any(2 * len(found[at]) > len(distinct[at]) for at in tried):
        found = {at: {images[0] for images in map(locator.matches, distinct[at]) if images} for at in tried}
    if not (most := max(map(len, found.values()), default=0)):
        likely = dict.fromkeys(names + table.titled(*PATH_TITLES, among=tried))
        images, has_urls = locator.place.listing.images, any("://" in "".join(cells) for cells in samples.values())
        holds = f"holds other images, such as {clipped(images[0])}" if images else "holds no images"
        about_urls = "Image URLs are not fetched: download the images first. " if has_urls else ""
        raise NoLabels(
            f"{table.name}: no column names images in {locator.place.path.absolute()}, which {holds}. Tried:"
            f"{table.listed(likely or tried)}{about_urls}"
            f"Say where the images lie with --root, or which column names them with --path-column. {BY_QUERY}"
        )

    best = [at for at in tried if 10 * len(found[at]) >= 8 * most]
    best = next(filter(None, (table.titled(*titles, among=best) for titles in _TITLES_BY_RANK)), best)
    best = [at for at in best if not is_row_number(table, at)] or best
    for other in best[1:]:
        pairs = zip(*(map(locator.matches, samples[at]) for at in (best[0], other)), strict=True)
        if any(one and two and set(one).isdisjoint(two) for one, two in pairs):
            raise table.ambiguity("path", best)
    return best[0]


def images_of(
    table: Table, column: int, locator: Locator, splits: Sequence[str | None]
) -> tuple[list[str | None], str]:
    """Return each row's image, or None where the cell is empty, and a phrase that says where the images were found."""
    cells = table.columns[column]
    sample = list(filter(None, table.sample(column)))
    found = [(cell, name) for cell in sample if (name := locator.as_written(cell))]
    where = f"starting from {locator.place.path / locator.base}/"
    if 2 * len(found) > len(sample):
        is_plain = all(name == locator.default(cell) for cell, name in found)
        # The cells are plain relative paths, so skip the slow check that each file exists.
        if is_plain and not any(cell.startswith(("/", "\\")) for cell in cells):
            return [locator.default(cell) if cell else None for cell in cells], where
        return [(locator.as_written(cell) or locator.default(cell)) if cell else None for cell in cells], where

    images: list[str | None] = []
    written_in: dict[str, str] = {}  # For each image, the folder part of the first cell that matched it.
    example = ""
    for row, (split, own) in enumerate(zip(splits, zip(*table.columns, strict=True), strict=True)):
        cell, folder = own[column], sys.intern(posixpath.dirname(own[column]))
        try:
            image = locator.search(cell, split, own) if cell else None
        except UserError as error:
            raise UserError(f"{table.name}, {table.place(row)}, {table.described(column)}: {error}") from None
        if image and (other := written_in.setdefault(image, folder)) != folder:
            raise UserError(
                f"{table.name}: {quoted(cell)} and the file of that name in {quoted(other)} would both be "
                f"{locator.place.path / image}. Give the folder that the paths start from as --root."
            )
        if image and not example:
            example = f"{quoted(cell)} is {clipped(posixpath.basename(image))}"
        images.append(image or (locator.default(without_secrets(cell)) if cell else None))
    folders = sorted(str(locator.place.path / name) for name in set(map(posixpath.dirname, written_in)))
    return images, f"found by name in {some(folders, 3)} ({example})"


def is_row_number(table: Table, column: int) -> bool:
    counts_rows = all(cell == str(row) for row, cell in enumerate(table.columns[column]))
    return counts_rows and title_key(table.titles[column]) in ("", "index", "unnamed0")
