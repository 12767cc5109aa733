"""Upgrading the manifests of earlier formats. No other module looks at a set's format version."""

from contextlib import suppress
from typing import Any

from longtail.common.formats import check_version
from longtail.data_prep.dataset.decisions import ClassDecision, Decision, ImageDecision, extended

VERSION = 4
# Format 2 stored one unnamed column of group ids (such as patient ids), hashed without a secret key. That column is
# called UNKEYED. Copying the set hashes the ids again with the user's key, and renames the column to UNTITLED.
UNKEYED, UNTITLED = "unkeyed group", "untitled group"
BURST = "EXIF burst"  # Photos that one camera took seconds apart, which are kept in one split.
NAME_FAMILY = "name family"  # Files with similar names, like `10_left` and `10_right`, kept in one split.
FRAME = "frame of a crop"  # This kind of group joins the crops of one frame.
INFERRED_KINDS = (BURST, NAME_FAMILY, FRAME)
OLD_DECODING = {"colour_profiles": False, "first_page": True}  # The settings of formats 1 and 2.
ADDED_TO_DECODING_IN_4 = {"resizer": "pillow", "box_margin": None}  # These hold for earlier sets and models.


def upgrade_manifest(stored: dict[str, Any], where: str) -> dict[str, Any]:
    """Add each key that an older format lacked, with the value that it implied. `version` is left as stored."""
    version = check_version(stored.get("version"), VERSION, where, "shard")
    with suppress(KeyError, TypeError, AttributeError):  # A corrupt key is reported later, by validation.
        if version < 2:
            stored = stored | {"automatic_holdout": _looks_like_a_holdout(stored["splits"]), "white_level": 0}
        if version < 3:
            kinds = {"group_kinds": [UNKEYED, BURST]}
            splits = {name: split | kinds if split.get("groups") else split for name, split in stored["splits"].items()}
            stored = stored | {"decoding": OLD_DECODING, "splits": splits, "renamed": [], "corrected": []}
        if version < 4:
            decoding = ADDED_TO_DECODING_IN_4 | stored["decoding"]
            stored = stored | {"taxonomy": None, "decisions": _decisions_of_format_3(stored), "decoding": decoding}
    return stored


def _decisions_of_format_3(stored: dict[str, Any]) -> list[Decision]:
    """Convert the `corrected` and `renamed` lists of a format 3 manifest into a list of decisions.

    Format 3 did not record whether a corrected image was relabelled or removed. Both are safely converted to "remove",
    because that only stops other sources from adding the image again. A relabelled image is already in the set, and
    stays there with its corrected label.
    """
    decisions: list[Decision] = [
        ImageDecision(action="remove", content=image["content"]) for image in stored["corrected"]
    ]
    # Format 3 did not distinguish renames from merges either. Both become "merge", because merging into a class that
    # does not exist yet is the same as renaming.
    decisions += [ClassDecision(action="merge", old=change["old"], new=change["new"]) for change in stored["renamed"]]
    return extended([], decisions)


def old_spellings(group: str) -> list[str]:
    """Return the strings that format 2 may have hashed for the group id `group`.

    If a table had several group columns, format 2 prefixed each id with its column number, as in `0:abc`.
    """
    return [f"{column}:{group}" for column in range(4)]


def _looks_like_a_holdout(splits: dict[str, Any]) -> bool:
    """Guess whether `longtail shard` held out `val` automatically, which format 1 did not record.

    The guess is yes if one command wrote exactly `train` and `val`, and `val` has 10% of the images of most classes.
    """
    train, val = splits.get("train"), splits.get("val")
    if not train or not val or [split["job"] for split in splits.values()].count(train["job"]) != 2:
        return False
    pairs = zip(train["counts"], val["counts"], strict=False)
    fits = [held == max(1, round(0.1 * (kept + held))) for kept, held in pairs if kept + held > 1]
    return val["job"] == train["job"] and 2 * sum(fits) > len(fits)
