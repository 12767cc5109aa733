"""Recognises train, val and test in the names of files, folders and columns."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from longtail.common.text import some
from longtail.data_prep.sources.catalog import SPLIT_NAMES


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Generic words that are ignored in a name, so that `Training Data` is recognised as the split `train`.
FILLERS = word_set(
    "image images img imgs jpg jpeg jpegs png photo photos pics pictures files data dataset set split input all"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\da-zA-Z_]+")
_JOINED = re.compile(r"\b(train|val|test)(set|data|list|images|val)\b")


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words. `seg_train2017` and `SegTrain` both give `seg` and `train`."""
    return _JOINED.sub(r"\1 \2", " ".join(_WORD.findall(name)).lower()).split()


def splits_in(name: str) -> set[str]:
    """Return the splits that a name mentions.

    `train_val` counts as train, unless the name mentions another split too, as in `train_val_test`.
    """
    splits = " ".join(SPLIT_NAMES.get(word, "-") for word in words_of(name))
    return set(splits.replace("train val", "-").split()) - {"-"} or ({"train"} if "train val" in splits else set())


def split_in(name: str) -> str | None:
    """Return the split that a name mentions, or None if it mentions none or several."""
    splits = splits_in(name)
    return splits.pop() if len(splits) == 1 else None


def splits_by_name(sources: Collection[str]) -> dict[str, str]:
    """Return the split that each source's file name puts it in. This is empty unless a name mentions val or test.

    If one source is `val`, those whose names mention no split are `train`. Otherwise such sources are left out of the
    result, so that `val` can be held out from them.
    """
    splits = {source: split_in(Path(source).name) for source in sources}
    if "val" in splits.values():
        return {source: split or "train" for source, split in splits.items()}
    return {source: split for source, split in splits.items() if split} if "test" in splits.values() else {}


def other_words(name: str) -> tuple[str, ...]:
    """Return the words in `name`, except split names (`train`) and generic words (`images`, `data`)."""
    return tuple(word for word in words_of(name) if word not in SPLIT_NAMES and word not in FILLERS)


def ends_in_split(name: str) -> bool:
    """Return whether `name` ends in a split name. `lab_train` and `Field Test Set` do, but `test tube` does not."""
    words = [word for word in words_of(name) if word not in FILLERS]
    return bool(words) and words[-1] in SPLIT_NAMES


def is_filler(name: str) -> bool:
    """Whether the name is only a generic word for a folder of images, such as `images` or `data`."""
    words = words_of(name)
    return any(word in FILLERS for word in words) and not other_words(name)


def split_names_among(names: Collection[str]) -> dict[str, str]:
    """Find the `names` that refer to a split, and map each of them to its split.

    `train_images` counts, because `images` is a generic word. `seg_train` counts only if a matching name such as
    `seg_test` is present too. So `bullet_train` on its own does not count.
    """
    mentions = {name: (split, other_words(name)) for name in names if (split := split_in(name))}
    splits_with: dict[tuple[str, ...], set[str]] = {}
    for split, rest in mentions.values():
        splits_with.setdefault(rest, set()).add(split)
    return {name: split for name, (split, rest) in mentions.items() if not rest or len(splits_with[rest]) > 1}


def notes_on_merging(splits: Mapping[str, str | None]) -> list[str]:
    """Return a note for the user if different files, such as `test` and `test_hard`, end up in the same split.

    Only `val` and `test` are checked. Numbered shards such as `test-0` and `test-1` do not cause a note.
    """
    files = {split: [name for name in splits if splits[name] == split] for split in ("val", "test")}
    return [
        f"{some(names, 3)} are merged into one split, {split}. To score one apart, add it by itself with --split NAME."
        for split, names in files.items()
        if len({tuple(words_of(re.sub("[0-9a-f]{8,}", "", name))) for name in names}) > 1
    ]
