"""The label files that lie inside a folder or an archive of images."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Collection

from longtail.common.errors import UserError
from longtail.data_prep.manifest import Reject
from longtail.data_prep.sources.catalog import Catalog, Entry
from longtail.data_prep.sources.entries import catalog_of, table_of
from longtail.data_prep.sources.label_columns import Evidence
from longtail.data_prep.sources.label_files import LABEL_SUFFIXES, decode
from longtail.data_prep.sources.layout import Layout
from longtail.data_prep.sources.locating import Locator
from longtail.data_prep.sources.options import NONE, ReadOptions
from longtail.data_prep.sources.places import Place
from longtail.data_prep.sources.tables import NoLabels
from longtail.data_prep.sources.wording import clipped, counted, quoted, some
from longtail.data_prep.sources.words import split_in, splits_in, word_set, words_of

MOST_FILES_IN_A_FOLDER = 40  # more than this are notes on single images
_NOT_LABELS = word_set("submission submissions readme license licence prediction predictions requirements")


class InnerFiles:
    def __init__(self, place: Place, layout: Layout, options: ReadOptions) -> None:
        self.place, self.layout, self.options = place, layout, options
        self.used: list[str] = []
        self.faults: dict[str, str] = {}
        self.notes: list[str] = []
        names = [name for name in place.listing.others if name.lower().endswith(LABEL_SUFFIXES)]
        stems = {image.rpartition(".")[0] for image in place.listing.images} if names else set()
        names = [name for name in names if name.rpartition(".")[0] not in stems]
        in_folder = Counter(map(posixpath.dirname, names))
        self._names = [
            name
            for name in names
            if in_folder[posixpath.dirname(name)] <= MOST_FILES_IN_A_FOLDER
            and not _NOT_LABELS.intersection(words_of(posixpath.basename(name)))
            and not any(
                "/".join(name.split("/")[:end]) in layout.class_folders for end in range(1, name.count("/") + 1)
            )
        ]

    def unused(self) -> list[str]:
        return [name for name in self._names if name not in self.used]

    def label(self, images: Collection[str]) -> dict[str, Catalog]:
        """What the files say of `images`, each image from one file. Files that disagree are refused."""
        catalogs: dict[str, Catalog] = {}
        first: dict[str, tuple[str, str, str | None]] = {}
        # Lists of one split come first: `all.csv` adds nothing to `train.csv` and `test.csv`.
        for name, catalog in sorted(
            self._read(images, "values").items(), key=lambda item: not item[1].entries[0].split
        ):
            fresh = []
            for entry in catalog.entries:
                label = catalog.names.get(entry.label, entry.label) if isinstance(entry.label, int) else entry.label
                other, other_label, other_split = first.setdefault(entry.source, (name, str(label), entry.split))
                if other == name:
                    fresh.append(entry)
                elif other_label != str(label) or entry.split not in (None, other_split):
                    raise UserError(
                        f"{self.place.shown(other)} and {self.place.shown(name)} differ on the label or split of "
                        f"{clipped(entry.source)}. Give the right files as the sources, with --root {self.place.path}."
                    )
            if fresh:
                catalog.entries = fresh
                catalog.reading = {k: f"{self.place.shown(name)}: {v}" for k, v in catalog.reading.items() if v}
                catalogs[name] = catalog
        self.used += [name for name in catalogs if name not in self.used]
        return catalogs

    def add_splits_and_groups(self, catalog: Catalog) -> None:
        """Take from the files what class folders cannot say, such as a data set's official splits."""
        entries = {entry.source: entry for entry in catalog.entries}
        has_splits = any(entry.split for entry in catalog.entries)
        splits: dict[str, tuple[str, str]] = {}
        for name, own in self._read(entries, "title").items():
            self._compare_labels(name, own, entries)
            for entry in own.entries:
                if entry.group:
                    entries[entry.source] = entries[entry.source]._replace(group=entry.group)
                if entry.split and not has_splits:
                    other, split = splits.setdefault(entry.source, (name, entry.split))
                    if split != entry.split and not _is_pool(name) and not _is_pool(other):
                        raise UserError(
                            f"{self.place.shown(other)} and {name} put {clipped(entry.source)} in different splits. "
                            f"Give the right lists as the sources, or ignore them all with --split-column {NONE}."
                        )
                    if _is_pool(other):
                        splits[entry.source] = (name, entry.split)
            if own.reading["groups"]:
                catalog.reading["groups"] = f"{name}: {own.reading['groups']}"
                self.used.append(name)
        if not has_splits and not splits and self.options.split_column != NONE:
            splits = self._numbered_splits(entries)
        if named := {split for _, split in splits.values()} - {"train"}:
            lists = sorted({name for name, _ in splits.values()})
            catalog.reading["splits"] = some(lists)
            self.used += lists
            lists_train = any(split == "train" for _, split in splits.values())
            for source in list(entries):
                if source in splits or not lists_train:
                    rest = "train" if "val" in named else None
                    entries[source] = entries[source]._replace(split=splits.get(source, ("", rest))[1])
                else:
                    catalog.rejected.append(
                        Reject(source=entries.pop(source).source, reason=f"is not in {some(lists, 3)}")
                    )
        catalog.entries = list(entries.values())

    def _read(self, images: Collection[str], evidence: Evidence) -> dict[str, Catalog]:
        catalogs: dict[str, Catalog] = {}
        if not images or not self._names:
            return {}
        wanted, everything = set(images), set(self.place.listing.images)
        by_part = defaultdict(set)
        for image in everything:
            by_part[self.layout.parts[posixpath.dirname(image)]].add(image)
        parts = set(self.layout.parts.values()) - {""}
        for name in self._names:
            part = next((part for part in parts if name.startswith(f"{part}/")), None)
            if wanted.isdisjoint(scope := by_part[part] if part else everything):
                continue
            split = split_in(posixpath.basename(name)) if self.options.split_column != NONE else None
            locator, shown = Locator(self.place, posixpath.dirname(name), scope, split), self.place.shown(name)
            try:
                catalog = catalog_of(table_of(shown, self.place.read(name), locator), locator, self.options, evidence)
            except UserError as error:
                self.faults[name] = clipped(str(error), 400)
                if not isinstance(error, NoLabels):
                    if evidence != "title" and not self.layout.batches:
                        raise
                    self.notes.append(f"Not used: {self.faults[name]}")
                continue
            if self.layout.classes:
                catalog.entries = [entry for entry in catalog.entries if entry.source in wanted]
                catalog.rejected = [reject for reject in catalog.rejected if reject.source in wanted]
            catalog.entries = [self._with_split(entry, split) for entry in catalog.entries]
            if split and not catalog.reading["splits"] and not parts:
                catalog.reading["splits"] = "its name"
            if catalog.entries:
                catalogs[name] = catalog
        return catalogs

    def _with_split(self, entry: Entry, of_file: str | None) -> Entry:
        """A list may draw val from the training folder, but the images of a test folder stay there."""
        of_folder = self.layout.splits.get(posixpath.dirname(entry.source))
        if of_folder in (None, "train"):
            return entry._replace(split=entry.split or of_file or of_folder)
        return entry._replace(split=of_folder)

    def _compare_labels(self, name: str, own: Catalog, entries: dict[str, Entry]) -> None:
        if own.label_option is None or self.options.class_depth is not None:
            return
        listed = own.entries
        pairs = Counter((entries[entry.source].label, entry.label) for entry in listed)
        agreeing: dict[int | str, int] = defaultdict(int)
        for (folder, _), count in pairs.items():
            agreeing[folder] = max(agreeing[folder], count)
        if differing := len(listed) - sum(agreeing.values()):
            problem = (
                f"{own.reading['labels']} of {self.place.shown(name)} labels {counted(differing, 'image')} "
                "unlike the others in their class folder"
            )
            if 10 * differing > len(listed):
                raise UserError(
                    f"The {problem}. To take the labels from that file, pass {own.label_option}; "
                    f"from folders such as {quoted(min(agreeing, key=str))}, --class-depth 1."
                )
            self.notes.append(f"The {problem}. To take the labels from that file, pass {own.label_option}.")

    def _numbered_splits(self, images: Collection[str]) -> dict[str, tuple[str, str]]:
        """CUB's and NABirds' layout: `images.txt` numbers the images, and `train_test_split.txt` marks train with 1."""
        for name in self._names:
            index = posixpath.join(posixpath.dirname(name), "images.txt")
            if posixpath.basename(name) == "train_test_split.txt" and index in self._names:
                paths, flags = (
                    dict(line.strip().partition(" ")[::2] for line in decode(file, self.place.read(file)).splitlines())
                    for file in (index, name)
                )
                locator = Locator(self.place, posixpath.dirname(name), images)
                found = {locator.search(path, None, ()): flags.get(number) for number, path in paths.items() if path}
                self.used.append(index)
                return {i: (name, "train" if flag == "1" else "test") for i, flag in found.items() if i and flag}
        return {}


def _is_pool(name: str) -> bool:
    """`trainval.txt` repeats `train.txt` and `val.txt`."""
    words = words_of(posixpath.basename(name))
    return splits_in(posixpath.basename(name)) == {"train"} and "val" in words
