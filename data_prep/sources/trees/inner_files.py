"""Reads labels, splits and groups from the label files that lie inside a folder or an archive of images."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from longtail.common.errors import UserError
from longtail.common.text import clipped, counted, quoted, some
from longtail.data_prep.dataset.manifest import Reject
from longtail.data_prep.images.circumstances import Circumstances
from longtail.data_prep.sources.catalog import NONE, Catalog, CatalogEntry, ReadOptions
from longtail.data_prep.sources.files.locating import Locator, name_key, stem_of
from longtail.data_prep.sources.files.places import LABEL_SUFFIXES, Place, decode
from longtail.data_prep.sources.split_names import notes_on_merging, other_words, split_in, word_set, words_of
from longtail.data_prep.sources.tables.table import NoLabels, UnclearLabels
from longtail.data_prep.sources.tables.to_catalog import catalog_of, table_of
from longtail.data_prep.sources.trees.layout import Layout

# A folder with more label files than this is assumed to hold per-image annotations, and they are ignored.
MOST_FILES_IN_A_FOLDER = 40
BY_NAME = "its name"  # The description of a split that comes from a file's name, and not from a column.
_MAY_NAME_IMAGES = re.compile(rb"\.(jpe?g|png|tiff?|webp|bmp|heic)\b|^PK", re.IGNORECASE)  # A workbook begins with PK.
_NOT_LABELS = word_set("submission submissions readme license licence prediction predictions requirements")
Splits = dict[str, tuple[str, str]]  # Maps each image to (the file that gives its split, that split).
_LIST_WORDS = word_set("list label labels id ids names filenames paths annotations")


class InnerFiles:
    """The label files inside a folder or archive of images. It tracks which were used, and why others failed."""

    def __init__(self, place: Place, layout: Layout, options: ReadOptions) -> None:
        self.place, self.layout, self.options = place, layout, options
        self.names = _candidates(place)
        self.used: list[str] = []
        self.faults: dict[str, UserError] = {}
        self.unread: list[UserError] = []  # The errors from files that mention images but could not be parsed.

    def unused(self) -> list[str]:
        return sorted(set(self.names).difference(self.used))

    def problems(self, of_any_file: bool = False) -> list[str]:
        """Return the error messages of the label files that could not be used.

        Files that simply contain no labels are included only if `of_any_file` is true, and come last.
        """
        faults = sorted(filter(None, map(self.faults.get, self.unused())), key=lambda e: isinstance(e, NoLabels))
        return [str(fault) for fault in faults if of_any_file or not isinstance(fault, NoLabels)]

    def label(self, images: Collection[str], classes: Collection[str] = ()) -> list[Catalog]:
        """Look up the labels of `images` in the label files, and return one catalog for each file that was used.

        Each image appears in only one catalog. `classes` are the class names that are already known from folder names.
        """
        catalogs = []
        known = set(map(name_key, classes))
        first: dict[str, tuple[str, str, str | None]] = {}
        # First use the files whose label column has a title such as `label`. Only then use files whose label column was
        # guessed by elimination, because such a column may hold something else, such as left or right.
        for evidence in ("title", "column"):
            found = self.about({image for image in images if image not in first})
            # Try per-split files first, so that `all.csv` is not used if `train.csv` and `test.csv` cover every image.
            for name in sorted(found, key=lambda name: {"train": 0, None: 2}.get(found[name].entries[0].split, 1)):
                catalog = found[name]
                if catalog.labels_from != evidence or (
                    evidence == "column" and known and not _matches_known_classes(catalog, known)
                ):
                    continue
                for entry in catalog.entries:
                    label = name_key(catalog.name_of(entry.label))
                    other, other_label, other_split = first.setdefault(entry.source, (name, label, entry.split))
                    if other != name and (other_label != label or entry.split not in (None, other_split)):
                        raise _disagreement(self.place, other, name, entry)
                catalog.entries = [entry for entry in catalog.entries if first[entry.source][0] == name]
                if catalog.entries:
                    known |= {name_key(catalog.name_of(entry.label)) for entry in catalog.entries}
                    catalog.reading = {key: f"{name}: {text}" for key, text in catalog.reading.items() if text}
                    catalogs.append(catalog)
                    self.used.append(name)
        if catalogs:
            catalogs[0].notes += notes_on_merging({posixpath.basename(n): self._split_of(n) for n in self.used})
        return catalogs

    def about(self, images: set[str]) -> dict[str, Catalog]:
        """Return the catalog of each label file that is not used yet, restricted to `images`.

        Entries whose image file does not exist are kept too, so that they are reported as missing later.
        """
        if not images or not self.names:
            return {}
        others, used = set(self.place.listing.images) - images, set(self.used)
        found = {}
        for name, own in self._catalogs.items():
            if name not in used and any(entry.source in images for entry in own.entries):
                found[name] = replace(own, entries=[entry for entry in own.entries if entry.source not in others])
                found[name].rejected = [reject for reject in own.rejected if reject.source not in others]
        return found

    @cached_property
    def _catalogs(self) -> dict[str, Catalog]:
        in_part = defaultdict(set)
        for image in self.place.listing.images:
            in_part[self.layout.parts[posixpath.dirname(image)]].add(image)
        # All label files in one split's folder share a `Locator`, because each `Locator` builds its own image index.
        scopes = in_part | {"": set(self.place.listing.images)}
        locators = {part: Locator(self.place, scope=scope) for part, scope in scopes.items()}
        catalogs = {}
        for name in self.names:
            locator = locators[next((folder for folder in folders_above(name) if folder in in_part), "")]
            locator.base, locator.split, data = posixpath.dirname(name), self._split_of(name), b""
            try:
                data = self.place.read(name)
                table = table_of(str(self.place.path / name), data, locator, self.options.titles())
                catalogs[name] = catalog = catalog_of(table, locator, self.options, needs_labels=False)
            except UserError as error:
                self.faults[name] = error
                if not isinstance(error, NoLabels) and _MAY_NAME_IMAGES.search(data.replace(b"\0", b"")):
                    self.unread.append(error)
                continue
            if catalog.label_fault:
                self.faults[name] = catalog.label_fault
            catalog.entries = [self._with_split(entry, locator.split) for entry in catalog.entries]
            if locator.split and not catalog.reading["splits"] and not any(in_part):
                catalog.reading["splits"] = BY_NAME
        return catalogs

    def _split_of(self, name: str) -> str | None:
        return split_in(posixpath.basename(name)) if self.options.split_column != NONE else None

    def _with_split(self, entry: CatalogEntry, of_file: str | None) -> CatalogEntry:
        """Set the entry's split. A label file can override a `train/` folder, but not a `val/` or `test/` folder."""
        of_folder = self.layout.splits.get(posixpath.dirname(entry.source))
        if of_folder in (None, "train"):
            return entry._replace(split=entry.split or of_file or of_folder)
        return entry._replace(split=of_folder)


def _candidates(place: Place) -> list[str]:
    """Return the files that may be label files. Files named after single images, such as captions, are left out."""
    names = [name for name in place.listing.others if name.lower().endswith(LABEL_SUFFIXES)]
    stems = {stem_of(image) for image in place.listing.images} if names else set()
    paired = Counter(posixpath.dirname(name) for name in names if stem_of(name) in stems)
    sizes = Counter(map(posixpath.dirname, names)) - paired
    names = [name for name in names if stem_of(name) not in stems or paired[posixpath.dirname(name)] < 3]
    names = [name for name in names if sizes[posixpath.dirname(name)] <= MOST_FILES_IN_A_FOLDER]
    return [name for name in names if _NOT_LABELS.isdisjoint(words_of(posixpath.basename(name)))]


def folders_above(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]


def _disagreement(place: Place, one: str, other: str, entry: CatalogEntry) -> UserError:
    return UserError(
        f"{place.path / one} and {place.path / other} differ on the label or split of {clipped(entry.source)}. Pass "
        f"--root {place.path} and give the right files as the sources, or ignore splits with --split-column {NONE}."
    )


def _matches_known_classes(catalog: Catalog, known: set[str]) -> bool:
    """Return whether the labels in `catalog` look like the `known` classes, either as names or as numeric ids."""
    labels = {entry.label for entry in catalog.entries}
    are_ids = all(isinstance(label, int) for label in labels) and len(labels) <= len(known)
    return are_ids or any(name_key(catalog.name_of(label)) in known for label in labels)


def add_splits_and_groups(catalog: Catalog, files: InnerFiles) -> None:
    """Add the group ids from the label `files` to `catalog`. If `catalog` has no splits, add their splits too."""
    sources = {entry.source for entry in catalog.entries}
    needs_splits = files.options.split_column != NONE and not any(entry.split for entry in catalog.entries)
    splits: Splits = {}
    found = files.about(sources)
    lists = _split_lists(found)
    catalog.notes += _compare_with_folders(found, files)
    grouped: dict[str, CatalogEntry] = {}
    # `trainval.txt` lists the images of both `train.txt` and `val.txt`. So it is read last, and it is not an error if
    # it disagrees with them.
    trainval_files = {
        name for name in found if {"train", "val"} <= set(words_of(stem_of(name))) and "test" not in stem_of(name)
    }
    for name, own in sorted(found.items(), key=lambda item: item[0] in trainval_files):
        own.entries = [entry for entry in own.entries if entry.source in sources]
        if needs_splits and (name in lists or own.reading["splits"] not in ("", BY_NAME)):
            for entry in (entry for entry in own.entries if entry.split):
                other, split = splits.setdefault(entry.source, (name, str(entry.split)))
                if split != entry.split and name not in trainval_files:
                    raise _disagreement(files.place, other, name, entry)
        for entry in (entry for entry in own.entries if entry.group or entry.ids or files.options.context):
            grouped[entry.source] = _with_groups(entry, grouped.get(entry.source))
        if own.reading["groups"]:
            catalog.reading["groups"] = f"{name}: {own.reading['groups']}"
            files.used.append(name)
    catalog.entries = [_with_groups(entry, grouped.get(entry.source)) for entry in catalog.entries]
    if needs_splits:
        _apply_splits(catalog, splits or _numbered_splits(files, sources), files)


def _with_groups(entry: CatalogEntry, other: CatalogEntry | None) -> CatalogEntry:
    if other is None:
        return entry
    circumstances = Circumstances.first_known([entry.circumstances, other.circumstances])
    return entry._replace(group=entry.group or other.group, ids=entry.ids + other.ids, circumstances=circumstances)


def _split_lists(names: Collection[str]) -> set[str]:
    """Return the files whose name says which split their images are in, such as `test.txt`.

    A name with extra words, such as `test_results`, counts only if there is also a file for a different split.
    """
    stems = {name: stem for name in names if split_in(stem := stem_of(name))}
    are_several = len(set(map(split_in, stems.values()))) > 1
    return {name for name, stem in stems.items() if are_several or _LIST_WORDS.issuperset(other_words(stem))}


def _apply_splits(catalog: Catalog, splits: Splits, files: InnerFiles) -> None:
    """Give the catalog's images the splits in `splits`.

    An image that is not listed is used for training, unless the training images are listed too. It is then rejected.
    """
    named = {split for _, split in splits.values()}
    # If `valid.txt` lists most of the images, "valid" means usable and not validation.
    if named <= {"train"} or (named == {"val"} and 2 * len(splits) > len(catalog.entries)):
        return
    lists = sorted({name for name, _ in splits.values()})
    catalog.reading["splits"] = some(lists)
    files.used += lists
    catalog.notes += notes_on_merging(dict(splits.values()))
    if "train" in named:
        unlisted = [entry.source for entry in catalog.entries if entry.source not in splits]
        catalog.rejected += [Reject(source=source, reason=f"is not in {some(lists, 3)}") for source in unlisted]
        catalog.entries = [entry for entry in catalog.entries if entry.source in splits]
    rest = ("", "train" if "val" in named else None)
    catalog.entries = [entry._replace(split=splits.get(entry.source, rest)[1]) for entry in catalog.entries]


def _compare_with_folders(found: dict[str, Catalog], files: InnerFiles) -> list[str]:
    """Raise if a label file disagrees with the labels from the folder names, because the file may be the correct one.

    Small disagreements do not raise. They are returned as notes for the user.
    """
    classes, notes = files.layout.classes, []
    if files.options.class_depth is not None or not classes:
        return []
    by_folders = f"To take the labels from folders such as {quoted(min(classes.values()))}, pass --class-depth 1."
    readings: dict[object, tuple[str, Catalog, Counter[tuple[str, object]]]] = {}
    for name, own in found.items():
        pairs = [(classes[folder], e.label) for e in own.entries if (folder := posixpath.dirname(e.source)) in classes]
        if pairs and isinstance(own.label_fault, UnclearLabels):
            raise UserError(f"{own.label_fault} {by_folders}")
        # Label files inside class folders are compared as one table if they use the same label column. Their untitled
        # numeric columns are taken to be bounding boxes and not labels.
        is_in_class = not files.layout.class_folders.isdisjoint(folders_above(name))
        if own.label_option and not (is_in_class and own.published_ids and own.labels_from == "column"):
            readings.setdefault(own.label_option if is_in_class else name, (name, own, Counter()))[2].update(pairs)
    for name, own, counts in readings.values():
        agreeing = {folder: count for (folder, _), count in reversed(counts.most_common())}
        labels, listed = len({label for _, label in counts}), counts.total()
        differing = listed - sum(agreeing.values())
        if 1 < labels < len(agreeing) and 10 * differing <= listed:
            finding = f"gives {counted(labels, 'label')} to {counted(len(agreeing), 'class folder')}"
            # If the folder names differ only in a number, they are probably patients, sites or days, and not classes.
            contradicts_folders = len({re.sub("[0-9]+", "0", folder) for folder in agreeing}) == 1
        # If every row has a different label, the file is a list of classes whose ids match image names by chance.
        elif differing and labels < listed:
            finding = f"labels {counted(differing, 'image')} unlike the others in their class folder"
            contradicts_folders = 10 * differing > listed
        else:
            continue
        path = files.place.path / name
        notes.append(f"In {path}, {own.reading['labels']} {finding}. To use it, pass {own.label_option}.")
        if contradicts_folders:
            raise UserError(f"{notes[-1]} {by_folders}")
    return notes


def _numbered_splits(files: InnerFiles, images: set[str]) -> Splits:
    """Read splits in the CUB and NABirds format.

    `images.txt` gives each image a number, and `train_test_split.txt` marks each number 1 for train or 0 for test.
    """
    for name in (name for name in files.names if posixpath.basename(name) == "train_test_split.txt"):
        if (index := name.replace("train_test_split.txt", "images.txt")) in files.names:
            lines = (decode(file, files.place.read(file)).splitlines() for file in (index, name))
            paths, flags = (dict(line.strip().partition(" ")[::2] for line in own) for own in lines)
            locator = Locator(files.place, posixpath.dirname(name), images)
            found = {locator.search(path, None, ()): flags.get(number) for number, path in paths.items() if path}
            files.used.append(index)
            return {i: (name, "train" if flag == "1" else "test") for i, flag in found.items() if i and flag}
    return {}
