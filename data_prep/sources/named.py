"""iNaturalist 2018, ImageNet-LT and CIFAR, as their makers publish them."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.data_prep.images import encode_png
from longtail.data_prep.sources.annotations import category_names, load_json, read_annotations
from longtail.data_prep.sources.archives import Archive
from longtail.data_prep.sources.catalog import Catalog, Entry, Files, Held, Origin
from longtail.data_prep.sources.label_files import read_text
from longtail.data_prep.sources.tables import list_entries

LISTS_HOME = "https://github.com/facebookresearch/classifier-balancing (under data/)"
INAT_HOME = "https://github.com/visipedia/inat_comp/tree/master/2018"


def read_inat2018(root: Path) -> Catalog:
    origin: Origin
    if (root / "train_val2018").is_dir():
        origin = Files(root.joinpath)
    elif archive := _find(root, "train_val2018.tar.gz", "train_val2018.tar"):
        origin = Archive(archive, key=partial(_last_parts, 2))
    else:
        raise UserError(f"{root} has neither train_val2018/ nor train_val2018.tar.gz. See {INAT_HOME}.")
    catalog = Catalog([], dataset="inat2018", short_side=0)
    for split in ("train", "val"):
        if file := _find(root, f"{split}2018.json", f"{split}2018.json.tar.gz"):
            part = read_annotations(file, origin, split)
            catalog.entries += part.entries
            catalog.rejected += part.rejected
            catalog.names |= part.names
        elif file := _find(root, f"iNaturalist18_{split}.txt"):
            catalog.entries += list_entries(file, read_text(file), origin, split)
        else:
            raise UserError(
                f"{root} has no {split}2018.json or {split}2018.json.tar.gz (from {INAT_HOME}), "
                f"and no iNaturalist18_{split}.txt (from {LISTS_HOME})."
            )
    if file := _find(root, "categories.json", "categories.json.tar.gz"):
        catalog.names |= category_names(file, load_json(file))
    else:
        say(f"{root} has no categories.json (from {INAT_HOME}), so the classes lack their real names.")
    return catalog


def read_imagenet_lt(root: Path) -> Catalog:
    catalog = Catalog([], dataset="imagenet-lt", short_side=0)
    unplaced = Files(root.joinpath)
    for split in ("train", "val", "test"):
        file = _find(root, f"ImageNet_LT_{split}.txt", f"ImageNet_LT_{split}_flat.txt")
        if file is None:
            raise UserError(
                f"{root} has no ImageNet_LT_{split}.txt. The three lists are not in ImageNet's archives: "
                f"get them from {LISTS_HOME} and put them there."
            )
        catalog.entries += list_entries(file, read_text(file), unplaced, split)
    for entry in catalog.entries:
        if entry.split == "train" and isinstance(entry.label, int):
            catalog.names.setdefault(entry.label, _last_parts(1, entry.source).partition("_")[0])

    # The val list is drawn from ILSVRC's training images, and the test list is ILSVRC's val.
    parts = [
        "val" if "ILSVRC2012_val" in entry.source or entry.split == "test" else "train" for entry in catalog.entries
    ]
    wnids = {_last_parts(1, entry.source): catalog.names.get(int(entry.label), "") for entry in catalog.entries}
    origins = {part: _ilsvrc_origin(root, part, wnids) for part in sorted(set(parts))}
    catalog.entries = [entry._replace(origin=origins[part]) for entry, part in zip(catalog.entries, parts, strict=True)]
    return catalog


def _ilsvrc_origin(root: Path, part: str, wnids: dict[str, str]) -> Origin:
    def locate(source: str) -> Path:
        name = _last_parts(1, source)
        places = (root / source, root / part / name, root / part / wnids[name] / name)
        return next((place for place in places if place.exists()), places[0])

    if (root / part).is_dir():
        return Files(locate)
    if archive := _find(root, f"ILSVRC2012_img_{part}.tar"):
        return Archive(archive, key=partial(_last_parts, 1), nested=True)
    raise UserError(f"{root} has neither {part}/ nor ILSVRC2012_img_{part}.tar. Get it from https://image-net.org.")


def read_cifar(name: str, root: Path) -> Catalog:
    from torchvision import datasets

    catalog = Catalog([], dataset=name, short_side=0)
    for split in ("train", "test"):
        try:
            with contextlib.redirect_stdout(sys.stderr):
                data = getattr(datasets, name.upper())(root, train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            archive = getattr(datasets, name.upper()).filename
            raise UserError(f"Cannot read or download {name} ({error}). Put {archive} in {root}.") from None
        origin = Held(partial(_cifar_image, data.data), name)
        catalog.entries += [Entry(f"{split}/{row:05d}", int(y), split, origin) for row, y in enumerate(data.targets)]
        catalog.names = dict(enumerate(data.classes))
    return catalog


def _cifar_image(pixels: Any, source: str) -> bytes:
    return encode_png(pixels[int(_last_parts(1, source))])


NAMED_SETS: dict[str, Callable[[Path], Catalog]] = {
    "inat2018": read_inat2018,
    "imagenet-lt": read_imagenet_lt,
    "cifar10": partial(read_cifar, "cifar10"),
    "cifar100": partial(read_cifar, "cifar100"),
}


def _find(root: Path, *names: str) -> Path | None:
    return next((root / name for name in names if (root / name).is_file()), None)


def _last_parts(count: int, path: str) -> str:
    return "/".join(path.split("/")[-count:])
