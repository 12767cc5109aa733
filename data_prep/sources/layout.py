"""Which folders of a tree are splits, which are classes, and which only wrap the rest."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from longtail.common.errors import UserError
from longtail.data_prep.sources.options import NONE, ReadOptions
from longtail.data_prep.sources.places import Place
from longtail.data_prep.sources.wording import counted, quoted, some
from longtail.data_prep.sources.words import is_filler, other_words, split_in, split_names_among, word_set, words_of

Parts = tuple[str, ...]
_NO_CLASS = ("unknown", "unlabeled", "unlabelled")
_BATCH_WORDS = word_set("part batch chunk shard fold folder vol volume")


@dataclass
class Layout:
    """What each folder that holds images stands for. One that is not in `classes` gives no label."""

    splits: dict[str, str | None] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)
    parts: dict[str, str] = field(default_factory=dict)  # the split's folder, or "" if there is none
    class_folders: set[str] = field(default_factory=set)
    batches: bool = False  # the classes are called `part_1`, `part_2`..., so a label file would know better
    notes: list[str] = field(default_factory=list)


def find_layout(place: Place, folders: Collection[str], options: ReadOptions) -> Layout:
    paths = {folder: tuple(part for part in folder.split("/") if part not in ("", "..")) for folder in sorted(folders)}
    depth, splits = _split_level(place, list(paths.values()), options)
    layout = Layout()
    by_part: dict[str | None, dict[str, Parts]] = defaultdict(dict)
    for folder, parts in paths.items():
        name = parts[depth] if splits and len(parts) > depth else None
        layout.splits[folder] = splits.get(name or "")
        layout.parts[folder] = "/".join(parts[: depth + 1]) if name else ""
        by_part[name][folder] = parts[:depth] + parts[depth + 1 :] if name else parts

    deeper: dict[Parts, str] = {}
    for name in sorted(by_part, key=lambda name: (splits.get(name or "") != "train", name is None)):
        own = _unwrapped(by_part[name], set(layout.classes.values()))
        labelled = _labelled(own, is_alone=len(by_part) == 1, known=set(layout.classes.values()))
        if name is not None and name not in splits and (labelled or len(set(splits.values())) == 1):
            _refuse_stray(place, layout.parts[next(iter(own))], next(iter(splits)))
        for folder in labelled:
            layout.classes[folder] = label = _class_of(place, folder, own[folder], options)
            layout.class_folders.add("/".join(paths[folder][: _position(paths[folder], label) + 1]))
            if len(own[folder]) > 1:
                deeper[own[folder]] = label
    if options.split_column == NONE and splits:
        options.used.add("split_column")
        layout.splits = dict.fromkeys(layout.splits)
    names = set(layout.classes.values())
    layout.batches = bool(names) and options.class_depth is None and all(map(_is_batch, names))
    if options.class_depth is None:
        _check_classes(place, layout, deeper)
    return layout


def _split_level(place: Place, paths: list[Parts], options: ReadOptions) -> tuple[int, dict[str, str]]:
    """The first level of the tree whose folders are splits, and the split of each. A class may be called `train`."""
    for depth in range(max(map(len, paths), default=0)):
        names = {parts[depth] for parts in paths if len(parts) > depth}
        nested = {parts[depth] for parts in paths if len(parts) > depth + 1}
        splits = split_names_among(names)
        mentioned = {name: split for name in names if (split := split_in(name))}
        if len(set(mentioned.values())) > 1 and (len(mentioned) == len(names) and mentioned.keys() <= nested):
            splits = mentioned
        if not splits:
            continue
        others = len(names) - len(splits)
        if len(set(splits.values())) > 1 and others <= 2 * len(splits):
            return depth, dict(sorted(splits.items()))
        is_everywhere = all(len(parts) > depth for parts in paths if len(parts) >= depth > 0)
        if not others and (is_everywhere or "train" not in splits.values()):
            return depth, dict(sorted(splits.items()))
        is_vehicle = set(splits.values()) == {"train"} and (not splits.keys() & nested or others > 4)
        if (
            options.class_depth is None
            and others
            and not is_vehicle
            and (depth == 0 or len({p[:depth] for p in paths}) == 1)
        ):
            name = min(splits, key=lambda name: (name not in nested, splits[name] == "train", name))
            above = next(parts[:depth] for parts in paths if len(parts) > depth)
            _refuse_stray(place, "/".join((*above, min(names - splits.keys()))), name)
    return 0, {}


def _refuse_stray(place: Place, stray: str, split: str) -> None:
    raise UserError(
        f"{place.shown(stray)} lies beside {split}/ but is not train, val or test. Move it, or shard each split's "
        f"folder by itself with --split. If {quoted(split)} is a class like the others, pass --class-depth 1."
    )


def _unwrapped(paths: dict[str, Parts], known: Collection[str]) -> dict[str, Parts]:
    """Without the folders that all the classes lie in, such as a data set's own."""
    while True:
        firsts = {parts[0] for parts in paths.values() if parts}
        if len(firsts) != 1 or firsts <= set(known) or all(len(parts) < 2 for parts in paths.values()):
            return paths
        below = {parts[1:] for parts in paths.values() if len(parts) > 1}
        is_one_class = len(below) == 1 and ((min(firsts),) in paths.values() or is_filler(min(below)[-1]))
        if is_one_class and not is_filler(min(firsts)):
            return paths
        paths = {folder: parts[1:] for folder, parts in paths.items()}


def _labelled(paths: dict[str, Parts], is_alone: bool, known: Collection[str]) -> list[str]:
    """The folders whose images have a class. `test/images/` names none."""
    names = {parts[0] for parts in paths.values() if parts}
    if len(names) == 1 and not names <= set(known):
        [name] = names
        repeats_part = any(folder.split("/").count(name) > 1 for folder in paths)
        if is_filler(name) or repeats_part or (not is_alone and (name.lower() in _NO_CLASS or split_in(name))):
            return []
    return [folder for folder, parts in paths.items() if parts]


def _class_of(place: Place, folder: str, parts: Parts, options: ReadOptions) -> str:
    depth = 1 if options.class_depth is None else options.class_depth
    options.used.add("class_depth")
    if depth == 0 or abs(depth) > len(parts):
        raise UserError(
            f"--class-depth {depth} names no folder of {place.shown(folder)}, which has {counted(len(parts), 'level')} "
            "of classes. 1 is the top level, and -1 the folder that each image lies in."
        )
    return parts[depth - 1 if depth > 0 else depth]


def _position(parts: Parts, label: str) -> int:
    return len(parts) - 1 - parts[::-1].index(label)


def _is_batch(name: str) -> bool:
    is_numbered = any(character.isdigit() for character in name)
    return is_numbered and (bool(_BATCH_WORDS.intersection(words_of(name))) or is_filler(name))


def _check_classes(place: Place, layout: Layout, deeper: dict[Parts, str]) -> None:
    merged = set(deeper.values())
    for name in sorted(merged):
        if is_filler(name) and not layout.batches and len({parts[1] for parts in deeper if parts[0] == name}) > 1:
            folder = min(folder for folder in layout.class_folders if folder.rpartition("/")[2] == name)
            raise UserError(
                f"{place.shown(folder)} holds folders of its own, and lies beside others. If those are the classes, "
                f"shard it by itself. If {quoted(name)} is a class, pass --class-depth 1."
            )
    if len(deeper) > len(merged) and any(other_words(parts[-1]) or parts[-1].isdecimal() for parts in deeper):
        layout.notes.append(
            f"{counted(len(deeper), 'deeper folder')} were merged into {counted(len(merged), 'class')} "
            f"({some(('/'.join(parts) for parts in deeper), 2)}). "
            "To take the deepest folder as the class, pass --class-depth -1."
        )
