"""Reads a folder or an archive whose labels come from class folders, from label files inside it, or from both."""

import posixpath
from collections import Counter, defaultdict
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.text import clipped, counted, some
from longtail.data_prep.dataset.manifest import Reject
from longtail.data_prep.sources.catalog import SPLIT_NAMES, Catalog, CatalogEntry, ReadOptions
from longtail.data_prep.sources.classes import merged
from longtail.data_prep.sources.files.archives import is_archive
from longtail.data_prep.sources.files.places import Place
from longtail.data_prep.sources.packaged.containers import sidecar_advice
from longtail.data_prep.sources.packaged.foreign import refuse_foreign_format
from longtail.data_prep.sources.tables.table import BY_QUERY
from longtail.data_prep.sources.trees.inner_files import InnerFiles, add_splits_and_groups, folders_above
from longtail.data_prep.sources.trees.layout import Layout, check_no_classes_merge, find_layout


def read_tree(place: Place, options: ReadOptions) -> Catalog:
    """Read a folder or archive of images, taking each label from the image's folder name or from a label file.

    Folder names are used first, and label files cover the images that are not in a class folder. Label files take
    priority instead if the user gave --label-column, or if the folders do not look like classes.
    """
    listing = place.listing
    images_in = defaultdict(list)
    for image in listing.images:
        images_in[posixpath.dirname(image)].append(image)
    archives = [name for name in listing.others if is_archive(Path(name))]
    if archives and len(listing.images) < 5 and not any(images_in):
        raise UserError(f"{place.path} holds {some(archives, 3)}. Give those as the sources, or one as --root.")
    if not images_in:
        refuse_foreign_format(place.path, listing.others)
        raise UserError(f"{place.path} holds no images.")
    layout = find_layout(place, images_in, options)
    files = InnerFiles(place, layout, options)
    catalogs = []
    if options.label_column is not None or layout.is_doubtful:
        catalogs = files.label([i for f in images_in if layout.parts[f] not in layout.strays for i in images_in[f]])
        if catalogs or options.label_column is not None:
            layout.classes, layout.notes = _class_folders_still_needed(layout, catalogs), []
            if layout.classes:
                catalogs.insert(0, _class_folders(place, layout, images_in))
        elif layout.refusal:
            raise UserError(" ".join([layout.refusal, *files.problems()[:1]]))

    class_parts = {layout.parts[folder] for folder in layout.classes}
    has_splits = any(layout.parts.values())
    # An image that is outside every class folder, or outside every split folder, was probably put there by mistake.
    misplaced = class_parts | ({""} if has_splits else set())
    rest = [(i, layout.parts[f]) for f in sorted(images_in.keys() - layout.classes.keys()) for i in images_in[f]]
    unlabelled = {image: part for image, part in rest if part not in misplaced}
    if not catalogs:
        catalogs = [_class_folders(place, layout, images_in)] if layout.classes else []
        wanted = [image for image, part in unlabelled.items() if part not in layout.strays]
        catalogs += files.label(wanted, set(layout.classes.values()))
    if not catalogs:
        # So few images may just be a README's pictures, next to data in an unsupported format.
        if len(listing.images) < 5:
            refuse_foreign_format(place.path, listing.others)
        folder = min(images_in, key=lambda folder: layout.splits[folder] != "train")
        raise UserError(_why_unlabelled(layout.parts[folder], files))

    catalog = merged(catalogs, options.keep_case)
    named = {entry.source for entry in catalog.entries}
    add_splits_and_groups(catalog, files)
    if files.unread and options.class_depth is None and (layout.classes or not layout.is_doubtful):
        if layout.classes:
            raise UserError(
                f"{files.unread[0]} To take the labels from the folders all the same, pass --class-depth 1."
            )
        raise UserError(str(files.unread[0]))
    catalog.passed_over = listing.hidden + len(listing.others) - len(set(files.used))
    loose = [image for image, part in rest if part in misplaced and image not in named]
    catalog.rejected += [Reject(source=image, reason="not in a class folder") for image in loose]
    left_out = _handle_unlabelled(unlabelled, named, catalog, files)
    catalog.notes = layout.notes + catalog.notes + [f"Not used: {clipped(fault, 300)}" for fault in files.problems()]
    if len(set(layout.classes.values())) == 1 and (advice := sidecar_advice(place)):
        catalog.notes.append(advice)
    _describe(catalog, files)
    # If `train` is the only split, clear it so that `val` is held out automatically. The exception is a source that is
    # just a `train/` folder of class folders, whose split is kept.
    splits = {entry.split for entry in catalog.entries}
    is_lone_split = all(part.lower() in SPLIT_NAMES for part in class_parts) and not files.used and not left_out
    if (splits == {"train"} and not is_lone_split) or (len(splits) == 1 and options.split and not has_splits):
        catalog.entries = [entry._replace(split=None) for entry in catalog.entries]
    return catalog


def _class_folders_still_needed(layout: Layout, catalogs: list[Catalog]) -> dict[str, str]:
    """Return the class folders in those splits that no label file covers.

    For example, `val` may be labelled by a CSV file while `train` is labelled by its folder names.
    """
    if layout.is_doubtful or not catalogs:
        return {}
    folders = {posixpath.dirname(entry.source) for catalog in catalogs for entry in catalog.entries}
    covered = {layout.parts.get(folder) for folder in folders}
    others = {folder: name for folder, name in layout.classes.items() if layout.parts[folder] not in covered}
    # If no folder name matches a label in the label files, the folders may be patients or sites and not classes.
    labels = {catalog.name_of(entry.label) for catalog in catalogs for entry in catalog.entries}
    has_train = any(layout.splits[folder] == "train" for folder in others)
    return others if has_train or not labels.isdisjoint(others.values()) else {}


def _class_folders(place: Place, layout: Layout, images_in: dict[str, list[str]]) -> Catalog:
    entries = [
        CatalogEntry(i, name, layout.splits[f], place.origin)
        for f, name in layout.classes.items()
        for i in images_in[f]
    ]
    check_no_classes_merge(place, layout)
    parents = {posixpath.dirname(folder) for folder in layout.class_folders}
    with_images = {above for folder in images_in for above in folders_above(f"{folder}/")}
    empty = [f for f in place.listing.folders if posixpath.dirname(f) in parents and f not in with_images]
    return Catalog(entries, empty_classes=[posixpath.basename(folder) for folder in empty])


def _handle_unlabelled(part_of: dict[str, str], named: set[str], catalog: Catalog, files: InnerFiles) -> list[str]:
    """Drop each split folder that has no labels at all, and reject the unlabelled images in other folders.

    Returns the dropped folders. `part_of` maps each image that is not in a class folder to its split folder. `named`
    holds the images that did get a label.
    """
    layout, sizes = files.layout, Counter(part_of.values())
    left_out = sorted(sizes.keys() - {part for image, part in part_of.items() if image in named})
    split_of = {part: layout.splits[folder] for folder, part in layout.parts.items()}
    for part in left_out:
        if split_of[part] == "train":
            raise UserError(_why_unlabelled(part, files))
        problem = "is no split and has no class folders" if part in layout.strays else "has no labels"
        note = f"{part} {problem}, and is left out ({counted(sizes[part], 'image')})."
        images = {image for image, own in part_of.items() if own == part}
        catalog.notes.append(" ".join([note, *_table_advice(images, files)]))

    catalog.rejected = [reject for reject in catalog.rejected if part_of.get(reject.source) not in left_out]
    # Letter case is ignored, because some downloads hold the same folder twice in different case.
    known = {image.lower() for image in (*named, *(reject.source for reject in catalog.rejected)) if part_of}
    reason = f"is not in {some(dict.fromkeys(files.used), 2)}"
    unlisted = [image for image, part in part_of.items() if image.lower() not in known and part not in left_out]
    catalog.rejected += [Reject(source=image, reason=reason) for image in unlisted]
    return left_out


def _table_advice(images: set[str], files: InnerFiles) -> list[str]:
    """If a label file lists these unlabelled `images` and has unused columns, suggest trying --label-column."""
    for name, catalog in files.about(images).items():
        if catalog.reading.get("not used"):
            columns = catalog.reading["not used"]
            return [f"{name} lists them. If its labels are in {columns}, name it with --label-column. {BY_QUERY}"]
    return []


def _describe(catalog: Catalog, files: InnerFiles) -> None:
    place, layout, reading = files.place, files.layout, catalog.reading
    if layout.classes:
        example = min(layout.class_folders, key=lambda f: (not catalog.entries[0].source.startswith(f), f))
        from_files = f"; {reading['labels']}" if reading.get("labels") else ""
        reading["images"] = f"the files below {place.path}"
        reading["labels"] = f"the names of folders such as {example}{from_files}"
        catalog.label_option = "--class-depth 1" if files.options.class_depth is None else None
    folders = {layout.parts[f].rpartition("/")[2]: split for f, split in layout.splits.items() if split}
    if used := {entry.split for entry in catalog.entries} & set(folders.values()):
        named = some(f"{name}/" for name, split in sorted(folders.items()) if split in used)
        reading["splits"] = "; ".join(filter(None, [f"the folders {named}", reading.get("splits")]))
    reading["not used"] = "; ".join(filter(None, [reading.get("not used"), some(files.unused())]))


def _why_unlabelled(part: str, files: InnerFiles) -> str:
    if problems := files.problems():
        return problems[0]
    if files.options.label_column is not None:
        problem = f"--label-column was given, but no label file in {files.place.path} has such a column for its images."
    else:
        problem = (
            f"{files.place.path / part} has no class folders, and no label file for its images. Put each class's "
            "images in a folder named after it, give a table of paths and labels, or read the names with --query."
        )
    return " ".join([problem, *files.problems(of_any_file=True)[:1], sidecar_advice(files.place)]).strip()
