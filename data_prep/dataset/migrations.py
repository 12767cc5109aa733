"""Upgrading the manifests of earlier formats. No other module looks at a set's format version."""

from contextlib import suppress
from typing import Any

from longtail.common.formats import check_version
from longtail.data_prep.dataset.decisions import ClassDecision, Decision, ImageDecision, extended

VERSION = 4
# Format 2 had one column of groups, without a title, and hashed its ids without a key. Copying such a set hashes them
# with the key, and the column is then called UNTITLED.
UNKEYED, UNTITLED = "unkeyed group", "untitled group"
BURST = "EXIF burst"  # This kind of group is inferred from the times at which photos were taken.
NAME_FAMILY = "name family"  # This kind of group is inferred from file names.
INFERRED_KINDS = (BURST, NAME_FAMILY)
OLD_DECODING = {"colour_profiles": False, "first_page": True}  # Sets and models up to format 2 used this.
OLD_RESIZER = {"resizer": "pillow"}  # This is part of the decoding of sets and models up to format 3.


def upgrade_manifest(stored: dict[str, Any], where: str) -> dict[str, Any]:
    """Add each key that an older format lacked, with the value that it implied. `version` is left as stored."""
    version = check_version(stored.get("version"), VERSION, where, "shard")
    with suppress(KeyError, TypeError, AttributeError):  # If a key is damaged, validation names it later.
        if version < 2:
            stored = stored | {"automatic_holdout": _looks_like_a_holdout(stored["splits"]), "white_level": 0}
        if version < 3:
            kinds = {"group_kinds": [UNKEYED, BURST]}
            splits = {name: split | kinds if split.get("groups") else split for name, split in stored["splits"].items()}
            stored = stored | {"decoding": OLD_DECODING, "splits": splits, "renamed": [], "corrected": []}
        if version < 4:
            decoding = OLD_RESIZER | stored["decoding"]
            stored = stored | {"taxonomy": None, "decisions": _decisions_of_format_3(stored), "decoding": decoding}
    return stored


def _decisions_of_format_3(stored: dict[str, Any]) -> list[Decision]:
    """Convert the lists `corrected` and `renamed` into decisions.

    Format 3 did not record whether an image was relabelled or removed. A removal is right for both, because it only
    turns away copies that come from other sources: a relabelled image stays in the set, with its corrected label.
    """
    decisions: list[Decision] = [
        ImageDecision(action="remove", content=image["content"]) for image in stored["corrected"]
    ]
    # Nor did it record which renamings were merges. A renaming is a merge into a class that has no images yet.
    decisions += [ClassDecision(action="merge", old=change["old"], new=change["new"]) for change in stored["renamed"]]
    return extended([], decisions)


def old_spellings(group: str) -> list[str]:
    """Return the texts that format 2 may have hashed for an id: with several group columns, it put the column's
    number first.
    """
    return [f"{column}:{group}" for column in range(4)]


def _looks_like_a_holdout(splits: dict[str, Any]) -> bool:
    """Guess whether `val` is an automatic holdout: one job made only it and `train`, and it has a tenth of most
    classes.
    """
    train, val = splits.get("train"), splits.get("val")
    if not train or not val or [split["job"] for split in splits.values()].count(train["job"]) != 2:
        return False
    pairs = zip(train["counts"], val["counts"], strict=False)
    fits = [held == max(1, round(0.1 * (kept + held))) for kept, held in pairs if kept + held > 1]
    return val["job"] == train["job"] and 2 * sum(fits) > len(fits)
