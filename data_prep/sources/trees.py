"""A folder or an archive as a source: class folders, label files that lie among the images, or both."""

import posixpath
from collections import Counter, defaultdict

from longtail.common.errors import UserError
from longtail.data_prep.manifest import Reject
from longtail.data_prep.sources.archives import ARCHIVE_SUFFIXES
from longtail.data_prep.sources.catalog import SPLIT_NAMES, Catalog, Entry
from longtail.data_prep.sources.inner_files import InnerFiles
from longtail.data_prep.sources.layout import Layout, find_layout
from longtail.data_prep.sources.merging import merged
from longtail.data_prep.sources.options import ReadOptions
from longtail.data_prep.sources.places import Place
from longtail.data_prep.sources.wording import counted, some


def read_tree(place: Place, options: ReadOptions) -> Catalog:
    listing = place.listing
    images_in = defaultdict(list)
    for image in listing.images:
        images_in[posixpath.dirname(image)].append(image)
    if not images_in:
        archives = [name for name in listing.others if name.lower().endswith(ARCHIVE_SUFFIXES)]
        more = f", only other archives ({some(archives, 3)}). Unpack it first" if archives else ""
        raise UserError(f"{place.path} holds no images{more}.")
    layout = find_layout(place, images_in, options)
    files = InnerFiles(place, layout, options)
    if options.label_column is not None or (layout.batches and files.label(listing.images)):
        layout.classes, layout.class_folders, layout.notes = {}, set(), []

    catalogs = []
    if layout.classes:
        catalogs.append(_class_folders(place, layout, images_in))
        files.add_splits_and_groups(catalogs[0])
    labelled_parts = {layout.parts[folder] for folder in layout.classes}
    rest = [folder for folder in images_in if folder not in layout.classes]
    # An image beside class folders, or beside the splits' folders, was most likely misplaced.
    loose = [
        f for f in rest if layout.parts[f] in labelled_parts or (not layout.parts[f] and any(layout.parts.values()))
    ]
    unlabelled = [image for folder in set(rest) - set(loose) for image in images_in[folder]]
    catalogs += files.label(unlabelled).values()
    if not catalogs:
        raise UserError(_why_unlabelled(place, layout.parts[rest[0]], files))

    catalog = merged(catalogs, options.keep_case)
    catalog.passed_over = listing.passed_over - len(files.used)
    catalog.rejected += [Reject(source=i, reason="not in a class folder") for f in loose for i in images_in[f]]
    catalog.notes = layout.notes + catalog.notes + files.notes
    left_out = _account_for(unlabelled, catalog, layout, files)
    _describe(place, catalog, layout, files)
    is_plain_train = all(part.lower() in SPLIT_NAMES for part in labelled_parts) and not files.used and not left_out
    if all(entry.split == "train" for entry in catalog.entries) and not is_plain_train:
        catalog.entries = [entry._replace(split=None) for entry in catalog.entries]
        catalog.reading["splits"] = ""
    return catalog


def _class_folders(place: Place, layout: Layout, images_in: dict[str, list[str]]) -> Catalog:
    entries = [
        Entry(image, label, layout.splits[folder], place.origin)
        for folder, label in layout.classes.items()
        for image in images_in[folder]
    ]
    parents = {posixpath.dirname(folder) for folder in layout.class_folders}
    with_images = {
        "/".join(parts[:end]) for parts in (f.split("/") for f in images_in) for end in range(len(parts) + 1)
    }
    empty = [f for f in place.listing.folders if posixpath.dirname(f) in parents and f not in with_images]
    return Catalog(entries, empty_classes=[posixpath.basename(folder) for folder in empty])


def _account_for(unlabelled: list[str], catalog: Catalog, layout: Layout, files: InnerFiles) -> list[str]:
    """Leave out a split that has no labels at all, and reject the odd image without one. Returns those splits."""
    named = {entry.source for entry in catalog.entries}
    known = named | {reject.source for reject in catalog.rejected}
    part_of = {image: layout.parts[posixpath.dirname(image)] for image in unlabelled}
    sizes = Counter(part_of.values())
    left_out = sorted(sizes.keys() - {part for image, part in part_of.items() if image in named})
    split_of = {part: layout.splits[folder] for folder, part in layout.parts.items()}
    for part in left_out:
        if split_of[part] == "train":
            raise UserError(_why_unlabelled(files.place, part, files))
        catalog.notes.append(f"{part} has no labels: its {counted(sizes[part], 'image')} are left out.")
    catalog.rejected = [reject for reject in catalog.rejected if part_of.get(reject.source) not in left_out]
    catalog.rejected += [
        Reject(source=image, reason=f"is not in {some(files.used, 2)}")
        for image, part in sorted(part_of.items())
        if image not in known and part not in left_out
    ]
    inner = sorted({posixpath.dirname(image) for image, part in part_of.items() if posixpath.dirname(image) != part})
    if layout.classes and inner:
        splits = sorted({layout.splits[folder] or layout.parts[folder] for folder in inner}, key=lambda s: s != "val")
        verb = "shares" if len(splits) == 1 else "share"
        catalog.notes.insert(
            0, f"{some(splits)} {verb} no class with train by folder name: {some(inner)} are no classes."
        )
    return left_out


def _describe(place: Place, catalog: Catalog, layout: Layout, files: InnerFiles) -> None:
    reading = catalog.reading
    if layout.classes:
        from_files = f"; {reading['labels']}" if reading.get("labels") else ""
        reading["images"] = f"the files below {place.path}"
        reading["labels"] = f"the names of folders such as {min(layout.class_folders)}{from_files}"
        catalog.label_option = "--class-depth 1" if files.options.class_depth is None else None
    folders = {layout.parts[f].rpartition("/")[2]: split for f, split in layout.splits.items() if split}
    if used := {entry.split for entry in catalog.entries} & set(folders.values()):
        named = some(f"{name}/" for name, split in sorted(folders.items()) if split in used)
        reading["splits"] = "; ".join(filter(None, [f"the folders {named}", reading.get("splits")]))
    reading["not used"] = "; ".join(filter(None, [reading.get("not used"), some(files.unused())]))


def _why_unlabelled(place: Place, part: str, files: InnerFiles) -> str:
    if files.options.label_column is not None:
        problem = f"--label-column was given, but no label file in {place.path} has such a column for its images."
    else:
        problem = (
            f"{place.shown(part)} has no class folders, and no label file for its images. "
            "Put each class's images in a folder named after it, or give a table of paths and labels."
        )
    return " ".join([problem, *list(files.faults.values())[:2]])
