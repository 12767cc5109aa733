"""Reads iNaturalist 2018, ImageNet-LT, Places-LT and CIFAR in the form in which they are published."""

import contextlib
import posixpath
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError
from longtail.data_prep.images.decode import encode_png
from longtail.data_prep.sources.catalog import NONE, Catalog, CatalogEntry, Held, LocalFiles, Origin, ReadOptions
from longtail.data_prep.sources.classes import class_id
from longtail.data_prep.sources.files.archives import Archive, clean_path
from longtail.data_prep.sources.files.places import decode, read_bytes
from longtail.data_prep.sources.tables.json_files import category_names, parse_json, ranked_categories
from longtail.data_prep.sources.tables.to_catalog import catalog_of, table_of

LISTS_HOME = "https://github.com/facebookresearch/classifier-balancing (under data/)"
INAT_HOME = "https://github.com/visipedia/inat_comp/tree/master/2018"
PLACES_HOME = "http://places2.csail.mit.edu"


def read_inat2018(root: Path) -> Catalog:
    origin: Origin
    if (root / "train_val2018").is_dir():
        origin = LocalFiles(root.joinpath)
    elif archive := _find(root, "train_val2018.tar.gz", "train_val2018.tar"):
        origin = Archive(archive, key=partial(_last_parts, 2))
    else:
        raise UserError(f"{root} has neither train_val2018/ nor train_val2018.tar.gz. See {INAT_HOME}.")
    catalog = _official("inat2018", root)
    for split in ("train", "val"):
        if not (file := _find(root, f"{split}2018.json", f"{split}2018.json.tar.gz", f"iNaturalist18_{split}.txt")):
            raise UserError(
                f"{root} has no {split}2018.json or {split}2018.json.tar.gz (from {INAT_HOME}), "
                f"and no iNaturalist18_{split}.txt (from {LISTS_HOME})."
            )
        _add_split(catalog, file, origin, split)
    if file := _find(root, "categories.json", "categories.json.tar.gz"):
        categories = parse_json(str(file), decode(str(file), read_bytes(file)))
        names, catalog.categories = category_names(str(file), categories), ranked_categories(str(file), categories)
        catalog.names |= {class_id(key, str(file)): name for key, name in names.items()}
    else:
        catalog.notes.append(f"{root} has no categories.json (from {INAT_HOME}), so the classes lack their real names.")
    return catalog


def read_imagenet_lt(root: Path) -> Catalog:
    catalog = _from_lists("imagenet-lt", root, "ImageNet", lambda source: _last_parts(1, source).partition("_")[0])
    # ImageNet-LT's val images come from ILSVRC's training set, and its test images from ILSVRC's validation set.
    parts = ["val" if "ILSVRC2012_val" in e.source or e.split == "test" else "train" for e in catalog.entries]
    wnids = {_last_parts(1, entry.source): catalog.names.get(int(entry.label), "") for entry in catalog.entries}
    origins = {part: _ilsvrc_origin(root, part, wnids) for part in sorted(set(parts))}
    catalog.entries = [entry._replace(origin=origins[part]) for entry, part in zip(catalog.entries, parts, strict=True)]
    return catalog


def _ilsvrc_origin(root: Path, part: str, wnids: dict[str, str]) -> Origin:
    def locate(source: str) -> Path:
        name = _last_parts(1, source)
        return _find(root, source, f"{part}/{name}", f"{part}/{wnids[name]}/{name}") or root / source

    if (root / part).is_dir():
        return LocalFiles(locate)
    if archive := _find(root, f"ILSVRC2012_img_{part}.tar"):
        return Archive(archive, key=partial(_last_parts, 1), nested=True)
    raise UserError(f"{root} has neither {part}/ nor ILSVRC2012_img_{part}.tar. Get it from https://image-net.org.")


def read_places_lt(root: Path) -> Catalog:
    """Read Places-LT. Its lists use the paths of Places365's "easy" layout, but the other layouts are read too."""
    catalog = _from_lists("places-lt", root, "Places", lambda source: _places_key(source).partition("/")[0])
    # Places-LT's val images come from Places365's training set, and its test images from Places365's validation set.
    origins = {is_val: _places_origin(root, is_val) for is_val in (False, True)}
    catalog.entries = [entry._replace(origin=origins["Places365_val" in entry.source]) for entry in catalog.entries]
    return catalog


def _places_origin(root: Path, is_val: bool) -> Origin:
    easy = "val" if is_val else "train"
    others = ("val_256", "val_large") if is_val else ("data_256", "data_large")
    tars = [f"{name}.tar" if is_val else f"train_{name[5:]}_places365standard.tar" for name in others]

    def locate(folder: Path, source: str) -> Path:
        scene, _, name = _places_key(source).rpartition("/")
        easy, nested = _last_parts(2, source), f"{scene[:1]}/{scene.replace('-', '/')}/{name}"
        return _find(folder, easy, posixpath.join(scene, name), nested.lstrip("/")) or folder / easy

    if folder := next((root / n for n in (easy, f"places365_standard/{easy}", *others) if (root / n).is_dir()), None):
        return LocalFiles(partial(locate, folder))
    if archive := _find(root, "places365standard_easyformat.tar", *tars):
        return Archive(archive, key=_places_key)
    raise UserError(
        f"{root} has none of {easy}/, {others[0]}/, places365standard_easyformat.tar and {tars[0]}. See {PLACES_HOME}."
    )


def _places_key(path: str) -> str:
    """Reduce a path to `scene/file`, so that `train/bakery-shop/1.jpg` matches `data_256/b/bakery/shop/1.jpg`."""
    *folders, name = path.split("/")
    if name.startswith("Places365_val") or not folders:
        return name
    is_nested = len(folders) > 2 and len(folders[-3]) == 1 and folders[-2].startswith(folders[-3])
    return f"{'-'.join(folders[-2:]) if is_nested else folders[-1]}/{name}"


def read_cifar(name: str, root: Path) -> Catalog:
    from torchvision import datasets

    catalog, dataset = _official(name, root), getattr(datasets, name.upper())
    for split in ("train", "test"):
        try:
            with contextlib.redirect_stdout(sys.stderr):
                data = dataset(root, train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise UserError(f"Cannot read or download {name} ({error}). Put {dataset.filename} in {root}.") from None
        origin = Held(partial(_cifar_image, data.data), name)
        catalog.entries += [
            CatalogEntry(f"{split}/{row:05d}", int(y), split, origin) for row, y in enumerate(data.targets)
        ]
        catalog.names = dict(enumerate(data.classes))
    return catalog


def _cifar_image(pixels: Any, source: str) -> bytes:
    return encode_png(pixels[int(_last_parts(1, source))])


NAMED_SETS: dict[str, Callable[[Path], Catalog]] = {
    "inat2018": read_inat2018,
    "imagenet-lt": read_imagenet_lt,
    "places-lt": read_places_lt,
    "cifar10": partial(read_cifar, "cifar10"),
    "cifar100": partial(read_cifar, "cifar100"),
}


def _official(name: str, root: Path) -> Catalog:
    reading = {"images": f"the files in {root}", "labels": "the official ids", "splits": "the official ones"}
    return Catalog([], dataset=name, short_side=0, published_ids=True, reading=reading)


def _from_lists(name: str, root: Path, prefix: str, class_of: Callable[[str], str]) -> Catalog:
    """Read the train, val and test lists of Liu et al. (2019).

    `class_of` returns the class name for the path of a training image.
    """
    catalog = _official(name, root)
    for split in ("train", "val", "test"):
        if (file := _find(root, f"{prefix}_LT_{split}.txt", f"{prefix}_LT_{split}_flat.txt")) is None:
            raise UserError(
                f"{root} has no {prefix}_LT_{split}.txt. The three lists are not in the images' archives: "
                f"get them from {LISTS_HOME} and put them there."
            )
        _add_split(catalog, file, LocalFiles(root.joinpath), split)
    catalog.names = {int(e.label): class_of(e.source) for e in reversed(catalog.entries) if e.split == "train"}
    return catalog


def _add_split(catalog: Catalog, file: Path, origin: Origin, split: str) -> None:
    table = table_of(str(file), read_bytes(file), None)
    part = catalog_of(table, origin, ReadOptions(split=split, split_column=NONE, group_column=NONE))
    if not part.published_ids:
        raise UserError(f"{file} has no class ids, so it is not the published file.")
    catalog.entries += [entry._replace(source=clean_path(entry.source), split=split) for entry in part.entries]
    catalog.rejected += part.rejected
    catalog.names |= part.names


def _find(root: Path, *names: str) -> Path | None:
    return next((root / name for name in names if (root / name).is_file()), None)


def _last_parts(count: int, path: str) -> str:
    return "/".join(path.split("/")[-count:])
