"""What the other files of a data set add to its labels: official splits, groups, or a contradiction."""

import posixpath
from collections import Counter, defaultdict

from longtail.common.errors import UserError
from longtail.data_prep.manifest import Reject
from longtail.data_prep.sources.catalog import Catalog
from longtail.data_prep.sources.inner_files import InnerFiles
from longtail.data_prep.sources.label_columns import Evidence
from longtail.data_prep.sources.label_files import decode
from longtail.data_prep.sources.locating import Locator
from longtail.data_prep.sources.options import NONE
from longtail.data_prep.sources.wording import clipped, counted, quoted, some
from longtail.data_prep.sources.words import splits_in, words_of

Splits = dict[str, tuple[str, str]]  # for each image, the file that gives its split, and the split


def add_splits_and_groups(catalog: Catalog, files: InnerFiles) -> None:
    sources = {entry.source for entry in catalog.entries}
    needs_splits = files.options.split_column != NONE and not any(entry.split for entry in catalog.entries)
    splits: Splits = {}
    for name, own in list(files.read(sources, Evidence.TITLE | Evidence.ANY_FOLDER)):
        own.entries = [entry for entry in own.entries if entry.source in sources]
        catalog.notes += _compare_with_folders(name, own, files)
        if needs_splits:
            _collect_splits(splits, name, own, files)
        if groups := {entry.source: entry.group for entry in own.entries if entry.group}:
            catalog.entries = [
                entry._replace(group=entry.group or groups.get(entry.source)) for entry in catalog.entries
            ]
            catalog.reading["groups"] = f"{name}: {own.reading['groups']}"
            files.used.append(name)
    if needs_splits:
        _apply_splits(catalog, splits or _numbered_splits(files, sources), files)


def _collect_splits(splits: Splits, name: str, own: Catalog, files: InnerFiles) -> None:
    for entry in (entry for entry in own.entries if entry.split):
        other, split = splits.setdefault(entry.source, (name, str(entry.split)))
        if _is_pool(other):
            splits[entry.source] = (name, str(entry.split))
        elif split != entry.split and not _is_pool(name):
            raise UserError(
                f"{files.place.shown(other)} and {files.place.shown(name)} put {clipped(entry.source)} in different "
                f"splits. Pass --root {files.place.path} and give the right lists as the sources, "
                f"or ignore them all with --split-column {NONE}."
            )


def _apply_splits(catalog: Catalog, splits: Splits, files: InnerFiles) -> None:
    """If only val or test are listed, the other images are for training. If train is too, they are rejects."""
    named = {split for _, split in splits.values()}
    if named <= {"train"}:
        return
    lists = sorted({name for name, _ in splits.values()})
    catalog.reading["splits"] = some(lists)
    files.used += lists
    if "train" in named:
        unlisted = [entry.source for entry in catalog.entries if entry.source not in splits]
        catalog.rejected += [Reject(source=source, reason=f"is not in {some(lists, 3)}") for source in unlisted]
        catalog.entries = [entry for entry in catalog.entries if entry.source in splits]
    rest = ("", "train" if "val" in named else None)
    catalog.entries = [entry._replace(split=splits.get(entry.source, rest)[1]) for entry in catalog.entries]


def _compare_with_folders(name: str, own: Catalog, files: InnerFiles) -> list[str]:
    """Refuse a file whose labels cut across the class folders. If only a few do, return a note."""
    if own.label_option is None or files.options.class_depth is not None:
        return []
    pairs = Counter((files.layout.classes.get(posixpath.dirname(e.source)), e.label) for e in own.entries)
    agreeing: dict[str, int] = defaultdict(int)
    listed = 0
    for (folder, _), count in pairs.items():
        if folder is not None:
            agreeing[folder] = max(agreeing[folder], count)
            listed += count
    if not (differing := listed - sum(agreeing.values())):
        return []
    problem = (
        f"In {files.place.shown(name)}, {own.reading['labels']} labels {counted(differing, 'image')} unlike the others "
        f"in their class folder. To take the labels from that file, pass {own.label_option}"
    )
    if 10 * differing > listed:
        raise UserError(f"{problem}; from folders such as {quoted(min(agreeing))}, --class-depth 1.")
    return [f"{problem}."]


def _numbered_splits(files: InnerFiles, images: set[str]) -> Splits:
    """CUB's and NABirds' layout: `images.txt` numbers the images, and `train_test_split.txt` marks train with 1."""
    for name in files.names:
        index = posixpath.join(posixpath.dirname(name), "images.txt")
        if posixpath.basename(name) == "train_test_split.txt" and index in files.names:
            paths, flags = (
                dict(line.strip().partition(" ")[::2] for line in decode(file, files.place.read(file)).splitlines())
                for file in (index, name)
            )
            locator = Locator(files.place, posixpath.dirname(name), images)
            found = {locator.search(path, None, ()): flags.get(number) for number, path in paths.items() if path}
            files.used.append(index)
            return {
                image: (name, "train" if flag == "1" else "test") for image, flag in found.items() if image and flag
            }
    return {}


def _is_pool(name: str) -> bool:
    """`trainval.txt` repeats `train.txt` and `val.txt`."""
    return splits_in(posixpath.basename(name)) == {"train"} and "val" in words_of(posixpath.basename(name))
