"""Works out which subfolders of a source are splits, which are classes, and which are just wrapper folders."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from longtail.common.errors import UserError
from longtail.common.text import counted, quoted, some
from longtail.data_prep.sources.catalog import NONE, ReadOptions
from longtail.data_prep.sources.files.places import Place
from longtail.data_prep.sources.split_names import (
    ends_in_split,
    is_filler,
    other_words,
    split_in,
    split_names_among,
    words_of,
)

_NO_CLASS = ("unknown", "unlabeled", "unlabelled")
_BATCH_WORDS = {"part", "batch", "chunk", "shard", "fold", "folder", "vol", "volume"}
_CONTAINERS = {"images", "imgs", "img", "jpegimages"}
# These generic words can also be real class names, as in `ALL` versus `AML` (leukaemias), or `photo` versus `sketch`.
_ALSO_CLASSES = {"all", "data", "image", "photo"}
Parts = tuple[str, ...]


@dataclass
class Layout:
    """The split and the class of each folder that holds images. A folder that is not in `classes` gives no label."""

    splits: dict[str, str | None] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)
    # Maps each image folder to the split folder that contains it, such as `data/train`, or to "" if there is none.
    parts: dict[str, str] = field(default_factory=dict)
    class_folders: set[str] = field(default_factory=set)
    strays: set[str] = field(default_factory=set)  # Folders next to `train/` or `val/` that are not splits themselves.
    is_doubtful: bool = False  # True if the folder names may not be classes. A label file is then preferred.
    refusal: str = ""  # The error message to raise if `is_doubtful` is true and there is no label file.
    notes: list[str] = field(default_factory=list)


def find_layout(place: Place, folders: Collection[str], options: ReadOptions) -> Layout:
    paths = {folder: tuple(part for part in folder.split("/") if part not in ("", "..")) for folder in sorted(folders)}
    depth, splits = split_level(place, list(paths.values()), options)
    layout = Layout()
    # The paths above the split level. There are several if the layout is `class/split/image`.
    above = {parts[:depth] for parts in paths.values() if len(parts) > depth}
    by_part: dict[str | None, dict[str, Parts]] = defaultdict(dict)
    for folder, parts in paths.items():
        name = parts[depth] if splits and len(parts) > depth else None
        layout.splits[folder] = splits.get(name or "")
        layout.parts[folder] = "/".join(parts[: depth + 1]) if name else ""
        by_part[name][folder] = parts[: depth if len(above) > 1 else 0] + parts[depth + 1 :] if name else parts

    deeper: dict[Parts, str] = {}
    for name in sorted(by_part, key=lambda name: (splits.get(name or "") != "train", name is None)):
        own = _strip_common_folders(by_part[name], set(layout.classes.values()))
        labelled = _folders_with_a_class(own, is_alone=len(by_part) == 1, known=set(layout.classes.values()))
        if name is not None and name not in splits:
            layout.strays |= {layout.parts[folder] for folder in own}
            if labelled:
                raise UserError(_beside_split(place, layout.parts[labelled[0]], next(iter(splits))))
        for folder in labelled:
            layout.classes[folder] = label = _class_of(place, folder, own[folder], options)
            layout.class_folders.add("/".join(paths[folder][: len(paths[folder]) - paths[folder][::-1].index(label)]))
            if len(own[folder]) > 1:
                deeper[own[folder]] = label
    if options.split_column == NONE and splits:
        options.used.add("split_column")
        layout.splits = dict.fromkeys(layout.splits)
    if options.class_depth is None:
        are_batches = bool(layout.classes) and all(map(_is_batch, layout.classes.values()))
        layout.refusal = _reason_to_doubt(
            place, layout, deeper, are_batches or (bool(splits) and len(above) > 1), are_batches
        )
        layout.is_doubtful = are_batches or bool(layout.refusal) or len(set(layout.classes.values())) == 1
        if len(deeper) > (classes := len(set(deeper.values()))) and not all(is_filler(parts[-1]) for parts in deeper):
            layout.notes.append(
                f"{counted(len(deeper), 'deeper folder')} were merged into {counted(classes, 'class')} "
                f"({some(map('/'.join, deeper), 2)}). To take the deepest folder as the class, pass --class-depth -1."
            )
    return layout


def _strip_common_folders(paths: dict[str, Parts], known: Collection[str]) -> dict[str, Parts]:
    """Strip the leading folders that all the classes share, such as the dataset's own folder."""
    while True:
        firsts = {parts[0] for parts in paths.values() if parts}
        if len(firsts) != 1 or firsts <= set(known) or all(len(parts) < 2 for parts in paths.values()):
            return paths
        below = {parts[1:] for parts in paths.values() if len(parts) > 1}
        is_one_class = len(below) == 1 and ((min(firsts),) in paths.values() or is_filler(min(below)[-1]))
        if is_one_class and not is_filler(min(firsts)):
            return paths
        paths = {folder: parts[1:] for folder, parts in paths.items()}


def _folders_with_a_class(paths: dict[str, Parts], is_alone: bool, known: Collection[str]) -> list[str]:
    """Return the folders whose images have a class. A path such as `test/images/` gives no class."""
    names = {parts[0] for parts in paths.values() if parts}
    if len(names) == 1 and (name := min(names)) not in known:
        repeats_part = any(folder.split("/").count(name) > 1 for folder in paths)
        if is_filler(name) or repeats_part or (not is_alone and (name.lower() in _NO_CLASS or split_in(name))):
            return []
    return [folder for folder, parts in paths.items() if parts]


def _class_of(place: Place, folder: str, parts: Parts, options: ReadOptions) -> str:
    depth = 1 if options.class_depth is None else options.class_depth
    options.used.add("class_depth")
    if depth == 0 or abs(depth) > len(parts):
        raise UserError(
            f"--class-depth {depth} names no folder of {place.path / folder}, which has {counted(len(parts), 'level')} "
            "of classes. 1 is the top level, and -1 the folder that each image lies in."
        )
    return parts[depth - 1 if depth > 0 else depth]


def _is_batch(name: str) -> bool:
    return any(map(str.isdigit, name)) and (bool(_BATCH_WORDS.intersection(words_of(name))) or is_filler(name))


def _reason_to_doubt(
    place: Place, layout: Layout, deeper: dict[Parts, str], may_be_wrappers: bool, are_batches: bool
) -> str:
    """Return an error message if the folders that were taken as classes may not be classes, and otherwise "".

    There are two signs: several of them contain subfolders with the same names, as in `batch1/cat` and `batch2/cat`, or
    one of them has a generic name such as `images`.
    """
    names, pairs = set(layout.classes.values()), {parts[:2] for parts in deeper}
    recurring = [name for name, count in Counter(inner for _, inner in pairs).items() if count > 1]
    if may_be_wrappers and len(recurring) > 1 and not all(map(is_filler, recurring)):
        return (
            f"In {place.path}, the classes could be folders such as {quoted(min(names))} (--class-depth 1) or such as "
            f"{quoted(min(recurring))} (--class-depth 2). Say which."
        )
    subfolders = Counter(name for name, _ in pairs)
    if are_batches:
        return ""
    for folder in sorted(layout.class_folders):
        if (name := folder.rpartition("/")[2]).lower() in _ALSO_CLASSES and len(subfolders) == len(names):
            continue
        if "".join(words_of(name)) in _CONTAINERS or (is_filler(name) and subfolders[name] > 1):
            return (
                f"{place.path / folder} lies beside other folders of images, but does not sound like a class. Shard it "
                f"by itself, or give it as --root to a label file. If {quoted(name)} is a class, pass --class-depth 1."
            )
    return ""


def check_no_classes_merge(place: Place, layout: Layout) -> None:
    """Raise if folders of the same name would merge into one class, like `Martes/americana` and `Fulica/americana`.

    The merge is allowed if the parent folders look like sites or batches. That is, their names differ only in a number,
    or each of them shares classes with another.
    """
    parents = defaultdict(set)
    for *above, name in (folder.split("/") for folder in layout.class_folders):
        parents[name].add("/".join(part for part in above if not (split_in(part) or is_filler(part))))
    shared = {name: sorted(own) for name, own in parents.items() if len(own) > 1}
    every = set().union(*parents.values())
    are_sites = len(shared) > 1 and every == set().union(*shared.values())
    if shared and not are_sites and len({re.sub("[0-9]+", "0", parent) for parent in every}) > 1:
        name = min(shared)
        raise UserError(
            f"In {place.path}, {some((f'{parent}/{name}' for parent in shared[name]), 3)} would merge into one class. "
            "Take another level with --class-depth, or say what the classes are with --query: see docs/label-files.md."
        )


def split_level(place: Place, paths: list[Parts], options: ReadOptions) -> tuple[int, dict[str, str]]:
    """Find the folder level that holds the splits. Return its depth, and a map from folder name to split.

    Returns (0, {}) if there is no such level. A folder called `train` is not always a split, because it may be a class.
    """
    for depth in range(max(map(len, paths), default=0)):
        names = {parts[depth] for parts in paths if len(parts) > depth}
        nested = {parts[depth] for parts in paths if len(parts) > depth + 1}
        splits = _splits_among(names, nested)
        others = len(names) - len(splits)
        has_classes_below = bool(splits.keys() & nested)
        if not splits or (not has_classes_below and others and options.class_depth is not None):
            continue
        parents = {parts[:depth] for parts in paths if len(parts) > depth}
        is_only_valid = {name.lower() for name in splits} == {"valid"} and not has_classes_below
        # Here `valid` is a class name, as in `valid` versus `invalid`.
        if is_only_valid and (others or len(parents) > 1):
            continue
        is_unclear = not split_names_among(splits) and not all(map(ends_in_split, splits))
        if is_unclear and options.class_depth is None:
            raise UserError(
                f"In {place.path}, {some(map(quoted, sorted(splits)))} could be classes or splits. "
                "If they are classes, pass --class-depth 1. If they are splits, give each folder as a source."
            )
        if is_unclear and options.class_depth == 1:
            continue
        has_one_parent = len({parts[:depth] for parts in paths}) == 1
        is_everywhere = all(len(parts) > depth for parts in paths if len(parts) >= depth > 0)
        is_in_one_class = len(parents) == 1 and not has_one_parent and not has_classes_below
        is_alone = not others and (is_everywhere or not ("train" in splits.values() or is_in_one_class))
        if is_alone or (len(set(splits.values())) > 1 and others <= 2 * len(splits)):
            return depth, dict(sorted(splits.items()))
        is_vehicle = set(splits.values()) == {"train"} and (not has_classes_below or others > 4)
        if options.class_depth is None and others and has_one_parent and not is_vehicle:
            name = min(splits, key=lambda name: (name not in nested, splits[name] == "train", name))
            problem = _beside_split(place, "/".join((*min(parents), min(names - splits.keys()))), name)
            raise UserError(f"{problem} If {quoted(name)} is a class like the others, pass --class-depth 1.")
    return 0, {}


def _beside_split(place: Place, folder: str, split: str) -> str:
    return (
        f"{place.path / folder} lies beside {split}/ but is not train, val or test. "
        "Move it, or shard each split's folder by itself with --split."
    )


def _splits_among(names: set[str], nested: set[str]) -> dict[str, str]:
    """Map each of the sibling folder `names` that is a split to its standard split name.

    For example, next to `train`, `public_test` is the test split, but `train_masks` is not a split.
    """
    splits = split_names_among(names)
    plain = {name: split for name, split in splits.items() if not other_words(name)}
    splits = {name: split for name, split in splits.items() if name in plain or split not in plain.values()}
    mentioned = {name: split for name in names if (split := split_in(name))}
    are_distinct = len(names) == len(set(mentioned.values())) > 1
    return mentioned if are_distinct and (names <= nested or plain.keys() & nested) else splits
