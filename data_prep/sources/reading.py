"""Reads all the sources of a command into one catalog, and prints how each source was interpreted."""

import glob
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, cast

from braceexpand import braceexpand

from longtail.common.errors import UserError
from longtail.common.files import is_remote
from longtail.common.text import clipped, counted, quoted, some
from longtail.common.urls import is_url, without_secrets
from longtail.data_prep.dataset.manifest import FORMAT, MANIFEST, WORK_FOLDER, Manifest, read_manifest
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sources.catalog import NONE, Catalog, ReadOptions, split_name
from longtail.data_prep.sources.classes import class_table, merged, notes_on_labels
from longtail.data_prep.sources.corrections import corrected
from longtail.data_prep.sources.cropping import cropped
from longtail.data_prep.sources.files.archives import TAR_SUFFIXES, is_archive
from longtail.data_prep.sources.files.locating import Locator
from longtail.data_prep.sources.files.places import (
    LABEL_SUFFIXES,
    Packed,
    decode,
    folder_at,
    is_image_name,
    place_at,
    read_bytes,
)
from longtail.data_prep.sources.packaged.containers import is_webdataset, read_parquet, read_webdataset, sidecar_advice
from longtail.data_prep.sources.packaged.foreign import refuse_foreign_format
from longtail.data_prep.sources.packaged.named import NAMED_SETS
from longtail.data_prep.sources.packaged.stored import read_set
from longtail.data_prep.sources.query import read_query
from longtail.data_prep.sources.reviewed_tables import read_reviewed
from longtail.data_prep.sources.split_names import notes_on_merging, split_in, splits_by_name
from longtail.data_prep.sources.tables.group_columns import is_group_title
from longtail.data_prep.sources.tables.json_files import is_json
from longtail.data_prep.sources.tables.parquet import image_column
from longtail.data_prep.sources.tables.table import BY_QUERY, Table
from longtail.data_prep.sources.tables.to_catalog import catalog_of, table_of
from longtail.data_prep.sources.trees.tree import read_tree
from longtail.data_prep.storage.buckets import is_folder, path_at
from longtail.data_prep.storage.storage import Storage

SAMPLES_SHOWN = 3
SOURCES_SHOWN = 6
CONTAINER_SUFFIXES = (*TAR_SUFFIXES, ".parquet")
FEWEST_IMAGES_JUDGED = 10
MOST_CLASSES_PER_IMAGE = 0.9

Source = str | Table | ShardSet  # A shard set at a URL is opened by the caller.


def read_sources(given: Sequence[Source], out: Path, options: ReadOptions, tell: Callable[[str], None]) -> Catalog:
    """Read all the sources into one catalog, and call `tell` with a summary of how each was interpreted.

    If there are several sources, any source without splits of its own is assigned to `options.split`.
    """
    if not given:
        raise UserError("Give at least one source: a folder, a label file, an archive or a shard set.")
    names = (_name(source) for source in given if not isinstance(source, Table))
    places = Counter(name.rstrip("/") if is_url(name) else Path(name).resolve() for name in names)
    if repeated := [place for place, count in places.items() if count > 1]:
        raise UserError(f"{repeated[0]} is given twice.")
    # Existing shard sets come first, so that their classes keep their ids when new images are added.
    sets = [s for s in given if isinstance(s, ShardSet) or (isinstance(s, str) and is_shard_set(Path(s)))]
    others = [source for source in given if source not in sets]
    is_queried = bool(options.query and others)
    alone = sets if is_queried else [*sets, *others]
    sources = list(map(_name, alone))
    options.known_classes.update(manifest_so_far(out).classes)
    catalogs = []
    for source in alone:
        catalogs.append(read_source(source, options.root, out, options))
        if source in sets:
            options.known_classes.update(catalogs[-1].names.values())
    if is_queried:
        sources.append("--query")
        catalogs.append(read_query([s if isinstance(s, Table) else _path(s) for s in others], out, options))
    if options.corrections:
        if len(sets) != 1:
            raise UserError(f"--corrections changes one shard set, and the sources have {len(sets)}.")
        catalogs[0] = corrected(catalogs[0], options.corrections, options.keep_case)
    if options.box_file:
        if not others:
            raise UserError("--boxes crops the original frames, and a shard set has only shrunken copies. Give those.")
        catalogs[len(sets) :] = (cropped(catalog, options.box_file) for catalog in catalogs[len(sets) :])
    elif any(manifest.decoding.box_margin is not None for own in catalogs for manifest in own.sets) and others:
        tell(line("note", "The set holds crops. If the new images are whole frames, add --boxes."))
    notes = _assign_splits(sources, catalogs, options) if len(sources) > 1 else []
    if unused := options.unused():
        raise UserError(f"{some(unused)} would have no effect on {some(sources, 3)}. Leave it out.")
    for source, catalog in list(zip(sources, catalogs, strict=True))[:SOURCES_SHOWN]:
        tell(describe(source, catalog, options))
    if len(sources) > SOURCES_SHOWN:
        tell(f"And {counted(len(sources) - SOURCES_SHOWN, 'more source')}.")
    whole = merged(catalogs, options.keep_case, [Path(source).name or source for source in sources])
    for note in whole.notes + notes:
        if not any(note in catalog.notes for catalog in catalogs):
            tell(line("note", note))
    return whole


def _name(source: Source) -> str:
    if isinstance(source, Table):
        return source.name
    name = source.location if isinstance(source, ShardSet) else source
    return without_secrets(name) if is_url(name) else name


def _path(source: object) -> Path:
    return path_at(source, "a source") if is_url(str(source)) else Path(str(source))


def line(key: str, text: str) -> str:
    return f"  {key:<9} {text}"


def _assign_splits(sources: Sequence[str], catalogs: Sequence[Catalog], options: ReadOptions) -> list[str]:
    """Assign a split to each source that has none: --split if given, or else the split in its name (`test.csv`).

    Returns notes for the user.
    """
    unsplit = {s: c for s, c in zip(sources, catalogs, strict=True) if all(e.split is None for e in c.entries)}
    splits: dict[str, str] = {}
    if options.split is not None:
        if not unsplit:
            raise UserError(f"--split {options.split} was given, but every source has its own splits. Leave it out.")
        splits = dict.fromkeys(unsplit, split_name(options.split))
    elif options.split_column == NONE:
        options.used.add("split_column")
    else:
        splits = splits_by_name(unsplit)
    for source, split in splits.items():
        catalog = unsplit[source]
        catalog.entries = [entry._replace(split=split) for entry in catalog.entries]
        catalog.reading["splits"] = "--split" if options.split else "the sources' names"
    return [] if options.split else notes_on_merging(splits)


def describe(source: str, catalog: Catalog, options: ReadOptions) -> str:
    """Return the lines that say where a source's images, labels, splits and groups were found."""
    entries, split, notes = catalog.entries, options.split, catalog.notes[:6]
    sizes = Counter(entry.split for entry in entries)
    counts = ", ".join(f"{name or 'the rest'} {count:,}" for name, count in sizes.most_common(8))
    keys = ("query", "images", "labels", "boxes", "corrected", "splits", "groups", "not used")
    lines = {key: catalog.reading.get(key, "") for key in keys}
    if sizes.keys() - {None}:
        lines["splits"] = f"{lines['splits']} ({counts})"
    else:
        lines["splits"] = f"all in {split} (--split)" if split else "none named"
    if None in sizes and not split and not lines["groups"]:
        lines["groups"] = "none named"
        numbered = re.finditer("([a-z]+)[ _-]?[0-9]+", entries[0].source, re.IGNORECASE)
        if options.group_column is None and (group := next((m[0] for m in numbered if is_group_title(m[1])), None)):
            notes.append(f"{quoted(group)} in the paths may be a group, and was not used as one. {BY_QUERY}")
    rows = [(key, text) for key, text in lines.items() if text]
    for at, entry in enumerate(entries[:: max(1, -(-len(entries) // SAMPLES_SHOWN))]):
        name = clipped(catalog.name_of(entry.label))
        more = ", ".join(filter(None, [entry.split, entry.group and f"group {clipped(entry.group)}"]))
        if more:
            name += f" ({more})"
        rows.append(("" if at else "such as", f"{clipped(entry.source)} -> {name}"))
    if catalog.rejected:
        first = catalog.rejected[0]
        rows.append(("rejected", f"{len(catalog.rejected):,}, such as {clipped(first.source)}: {first.reason}"))
    rows += [("note", note) for note in notes]
    title = f"{source}: {counted(len(entries), 'image')} in {counted(len({e.label for e in entries}), 'class')}"
    return "\n".join([title, *(line(key, text) for key, text in rows)])


def read_source(source: Source, root: Path | None, out: Path, options: ReadOptions | None = None) -> Catalog:
    """Read the labelled images of one source. `out` is the set being made, which may lie inside the source."""
    options = options or ReadOptions(root=root)
    if isinstance(source, Table):
        return _read_table(source, out, options)
    if isinstance(source, ShardSet):
        return read_set(source)
    path = _path(source)
    if source in NAMED_SETS and (root is not None or not path.exists()):
        if root is None or not (is_folder(root) or source.startswith("cifar")):
            raise UserError(f"Say in which folder {source}'s files lie, with --root FOLDER.")
        if is_remote(root):
            raise UserError(f"{source} is read from a folder on this machine or a mounted disk, and {root} is a URL.")
        options.used.add("root")
        return NAMED_SETS[source](root)
    if not is_folder(path):
        refuse_foreign_format(_name(source), [path.name])
    if not path.exists():
        return _read_containers(_files_matching(source, path), out, options)
    if is_folder(path):
        return _read_folder(path, out, options)
    name = path.name.lower()
    if is_archive(path) or name.endswith(".parquet"):
        return _read_containers([path], out, options)
    if name == "index.json":  # MDS and LitData list their shards in a file of this name.
        refuse_foreign_format(
            path.parent, re.findall('"(?:base|file)name": *"([^"]*)"', decode(name, read_bytes(path)))
        )
    if name.endswith(LABEL_SUFFIXES) or not path.suffix or is_json(name, read_bytes(path)):
        return _read_table(path, out, options)
    remedy = "Give the folder that holds the class folders" if is_image_name(name) else "Save a table as CSV or .xlsx"
    raise UserError(f"{path} is not a CSV, TSV, .xlsx, list, JSON, Parquet, zip or tar file. {remedy}.")


def is_shard_set(folder: Path) -> bool:
    manifest = folder / MANIFEST
    return is_folder(folder / WORK_FOLDER) or (manifest.is_file() and FORMAT.encode() in manifest.read_bytes())


def _read_table(table: Path | Table, out: Path, options: ReadOptions) -> Catalog:
    options.used.add("root")
    root = options.root or (Path() if isinstance(table, Table) else table.parent)
    locator = Locator(place_at(root, out), split=split_in(table.name) or options.split)
    if not isinstance(table, Table):
        table = table_of(_name(str(table)), read_bytes(table), locator, options.titles())
    return read_reviewed(table, lambda labelled: catalog_of(labelled, locator, options))


def _read_folder(folder: Path, out: Path, options: ReadOptions) -> Catalog:
    if is_shard_set(folder):
        return read_set(ShardSet(folder))
    place = folder_at(folder, leave_out=out)
    names = [name for name in place.listing.others if name.lower().endswith(CONTAINER_SUFFIXES)]
    containers = sorted(folder / name for name in names if not name.lower().endswith(".json.tar.gz"))
    # Treat this as a folder of tars or Parquet files even if it has a few images, which may belong to its README.
    if containers and len(place.listing.images) < 5 and len(set(map(posixpath.dirname, place.listing.images))) < 2:
        return _read_containers(containers, out, options)
    return read_tree(place, options)


def _read_containers(paths: list[Path], out: Path, options: ReadOptions) -> Catalog:
    parquet = [path for path in paths if path.suffix.lower() == ".parquet"]
    archives = [path for path in paths if path.suffix.lower() != ".parquet"]
    first = Packed(archives[0]) if archives else None
    # Try tars first. Parquet files next to WebDataset tars hold only metadata, and reading them needs pyarrow.
    if first and is_webdataset(first, options):
        return read_webdataset(archives, chain([first], map(Packed, archives[1:])), options)
    if parquet and (column := image_column(parquet[0], options)):
        return read_parquet(parquet, column, options)
    if parquet and len(paths) == 1:
        return _read_table(paths[0], out, options)
    if first and len(archives) == 1:
        return read_tree(first, options)
    if first and (advice := sidecar_advice(first)):
        raise UserError(f"{some(map(str, archives), 3)} have no .cls or .json members with labels. {advice}")
    raise UserError(
        f"{some(map(str, archives or paths), 3)} are not the parts of one WebDataset or Parquet set. "
        "Give each as a source of its own, or unpack them."
    )


def _files_matching(pattern: str, path: Path) -> list[Path]:
    """Expand a pattern such as `train-{00..99}.tar` or `*.parquet`."""
    if not pattern.lower().endswith(CONTAINER_SUFFIXES):
        raise UserError(
            f"{pattern} does not exist. Give a folder, a label file, an archive or one of {', '.join(NAMED_SETS)}."
        )
    search, pattern = (Storage(path).glob, cast(Any, path).path) if is_remote(path) else (glob.glob, str(path))
    matches = {name: sorted(search(name)) for name in braceexpand(pattern)}
    if missing := [name for name in matches if not matches[name]]:
        raise UserError(f"{missing[0]} does not exist.")
    named = cast(Any, path).with_segments if is_remote(path) else Path
    return list(dict.fromkeys(map(named, chain(*matches.values()))))


def manifest_so_far(out: Path) -> Manifest:
    """Return the manifest of the set in `out`, or an empty manifest if the set is new or cannot be read."""
    try:
        return read_manifest(out)
    except UserError:
        return Manifest()


def check_sense(catalog: Catalog, manifest: Manifest, split: str | None, keep_case: bool) -> list[str]:
    """Raise if the labels were probably misread, as when nearly every image has its own class.

    Returns notes for the user about anything that is unusual but acceptable.
    """
    classes, ids = class_table(catalog, manifest.classes, keep_case, manifest.decisions)
    present: dict[str, set[int]] = defaultdict(set)
    unnamed = split_name(split) if split else "train"
    for name, label in {(entry.split or unnamed, entry.label) for entry in catalog.entries if entry.label in ids}:
        present[name].add(ids[label])

    def examples(labels: set[int]) -> str:
        return some((quoted(classes[label]) for label in sorted(labels)), 3)

    images, count = sum((e.split or unnamed) == "train" for e in catalog.entries), len(present.get("train", ()))
    has_one_class = count == len(set().union(*present.values())) == 1 and not manifest.splits
    look_like_ids = images >= FEWEST_IMAGES_JUDGED and count > MOST_CLASSES_PER_IMAGE * images
    if catalog.label_option and (has_one_class or look_like_ids):
        raise UserError(
            f"{images:,} training images would be in {'only one class' if has_one_class else f'{count:,} classes'}: "
            f"{examples(present['train'])}. The labels came from {catalog.reading.get('labels')}. Take them from "
            f"another --label-column or --class-depth, or confirm them with {catalog.label_option}. {BY_QUERY}"
        )
    if catalog.label_option and classes and all(re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", name) for name in classes):
        raise UserError(
            f"The point in labels such as {quoted(classes[0])} may mark thousands or decimals. Remove it with --query, "
            f"or keep it with {catalog.label_option}."
        )
    added = set(present)
    for name, record in manifest.splits.items():
        present.setdefault(name, {label for label, images in enumerate(record.counts) if images})
    scored = [name for name in ("val", "test") if name in present and "train" in present and added & {name, "train"}]
    if disjoint := [name for name in scored if present[name].isdisjoint(present["train"])]:
        raise UserError(
            f"{some(disjoint)} {'share' if disjoint[1:] else 'shares'} no class with train, so could not be scored. "
            f"{disjoint[0]} has {examples(present[disjoint[0]])}; train has {examples(present['train'])}. "
            "Most likely its labels are spelt another way, or come from another folder level or column. "
            "--query can respell them, or take part of a cell. "
            "If it is meant to hold other classes, add it by itself under another name, such as --split novel."
        )
    return notes_on_labels(catalog, manifest.classes, manifest.decisions) + [
        f"{name} has {counted(len(untrained), 'class')} with no training image: {examples(untrained)}."
        for name in scored
        if (untrained := present[name] - present["train"])
    ]
