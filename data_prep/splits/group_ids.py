"""Matching group ids, such as patient ids, between label files and existing shard sets."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Literal

import numpy as np
import xxhash

from longtail.common.errors import UserError
from longtail.common.text import quoted, some
from longtail.data_prep.dataset.migrations import BURST, INFERRED_KINDS, UNKEYED, UNTITLED, old_spellings
from longtail.data_prep.sources.catalog import GroupId
from longtail.data_prep.sources.tables.group_columns import BRIEF_GROUPS, family_of
from longtail.data_prep.splits.graphs import components, equal_pairs
from longtail.data_prep.splits.group_key import MARK_BITS, GroupKey, marks_of

IdChoice = Literal["same", "new"] | None
_IF_NEW = "If no new image belongs to one of the set's groups, say so with --group-ids new."


class GroupIds:
    """The group ids, such as patient or video ids, of the images that are being sharded.

    `columns` has one array for each kind of id that the label files give. It holds each image's id, hashed with the
    user's secret key, or 0 if the image has none. `inferred` has similar arrays for the groups that longtail detects
    itself, from EXIF times (bursts) and from file names. Those values are not secret.
    """

    def __init__(self, ids: Sequence[tuple[GroupId, ...]], key_file: Path | None, out: Path) -> None:
        names: dict[str, set[str | int]] = defaultdict(set)
        sure = set()
        for kind, value, is_sure in (one for own in ids for one in own):
            names[kind].add(value)
            if is_sure:
                sure.add(kind)
        self._texts = {kind: [value for value in names[kind] if isinstance(value, str)] for kind in sorted(sure)}
        self._key = GroupKey(key_file, out) if UNKEYED in sure or any(self._texts.values()) else None
        hashes = {kind: {value: self._hashed(kind, value) for value in names[kind]} for kind in sure}
        self.columns = {kind: np.zeros(len(ids), np.uint64) for kind in sorted(sure)}
        for row, own in enumerate(ids):
            for kind, value, _ in own:
                if kind in sure:
                    self.columns[kind][row] = hashes[kind][value]
        self.inferred = {kind: self.columns.pop(kind, np.zeros(len(ids), np.uint64)) for kind in INFERRED_KINDS}
        if UNKEYED in self.columns:
            self.columns[UNTITLED] = self.columns.pop(UNKEYED) | self.columns.get(UNTITLED, np.uint64(0))
        if UNTITLED in self.columns:
            self._respell(self.columns[UNTITLED])

    def numbers(self) -> np.ndarray:
        """Return a component number for each image. Images that share a group id, even transitively, get one number."""
        return components(len(self.inferred[BURST]), *map(equal_pairs, self.columns.values()))

    def keep_rows(self, mask: np.ndarray) -> None:
        self.columns = {kind: column[mask] for kind, column in self.columns.items()}
        self.inferred = {kind: column[mask] for kind, column in self.inferred.items()}

    def copy_ids(self, rows: np.ndarray, to: np.ndarray) -> None:
        """Copy the group ids and burst ids from `rows` to the rows `to`.

        `rows` are new listings of images that the set already has, and `to` are the set's own rows for those images.
        """
        bursts = self.inferred[BURST]
        bursts[to] = np.where(bursts[rows] != 0, bursts[rows], bursts[to])
        has_ids = np.any([np.zeros(len(rows)), *(column[rows] for column in self.columns.values())], axis=0)
        rows, to = rows[has_ids], to[has_ids]
        for column in self.columns.values():
            has_our_key = marks_of(column[to]) == (self._key.mark if self._key else -1)
            kept = np.where(has_our_key, column[to], np.uint64(0))
            column[to] = np.where(column[rows] != 0, column[rows], kept)

    def join_renamed_columns(self) -> None:
        """Link id columns that two tables name differently. An id that occurs in both columns is copied into both."""
        for (kind, one), (other_kind, other) in combinations(self.columns.items(), 2):
            are_unlike = len({family_of(kind), family_of(other_kind)} - {None}) > 1
            if not are_unlike and not ((one != 0) & (other != 0) & (one != other)).any():
                either = one | other
                is_shared = np.isin(either, np.intersect1d(one, other))
                one[is_shared] = other[is_shared] = either[is_shared]

    def check_one_key(self) -> None:
        """Raise if the group ids were hashed with different secret keys, because such hashes cannot be compared."""
        marks = {mark for column in self.columns.values() for mark in np.unique(marks_of(column[column != 0])).tolist()}
        if len(marks) > 1:
            cause = f"another key than {self._key.file}" if self._key else "different keys"
            raise UserError(
                f"The old group ids were hashed with {cause}, so groups cannot be matched. Give the key that made the "
                f"set as --group-key FILE, or add the tables that it was made from to the sources. {_IF_NEW}"
            )

    def match(self, old: np.ndarray, new: np.ndarray, choice: IdChoice) -> None:
        """Check that the group ids of new images can be matched with those of the set's existing images.

        Raises if equal ids may mean different groups, or if only the old or only the new images have ids. `old` and
        `new` are row masks. `choice` is the user's --group-ids answer, which settles the question instead.
        """
        counters = {kind: found for kind in self.columns if (found := self._reused_counters(kind, old, new))}
        if choice == "new":
            for column in (self.columns[kind] for kind in counters or self.columns):
                # The user said that equal ids mean different groups, so change the old ids that the new images reuse.
                # The low MARK_BITS bits identify the hashing key and must not change.
                column[old & (column != 0) & np.isin(column, column[new])] += np.uint64(old.sum() << MARK_BITS)
        if choice is not None:
            return
        for kind, reused in counters.items():
            raise UserError(
                f"The new {kind} ids {some(map(quoted, reused), 3)} are in the set too, and may have been counted from "
                "the start again. Say whether they name the set's groups or others: --group-ids same or new."
            )
        shared = [kind for kind, column in self.columns.items() if column[old].any() and column[new].any()]
        for kind in (kind for kind in self.columns if kind not in (*shared, UNTITLED)):
            if not self._is_needed(kind, old | new, shared):
                continue
            if self.columns[kind][old].any():
                raise UserError(
                    f"The set keeps each {kind} in one split, but the new images have no {kind} ids. Give a table "
                    f"that has them, with --group-column if its title differs. {_IF_NEW}"
                )
            if family_of(kind) and self.columns.keys() != {kind, UNTITLED}:
                raise UserError(
                    f"The new images have {kind} ids, but the set does not know those of its own images, so one {kind} "
                    f"could end up in two splits. Add a table of the old images and their ids to the sources. {_IF_NEW}"
                )

    def _is_needed(self, kind: str, rows: np.ndarray, shared: list[str]) -> bool:
        """Return whether both the old and the new images must have ids of this `kind` for the set to be extended.

        They need not if such groups are short-lived, like a video, which gains no frames later. They also need not if
        each group lies inside a larger group whose kind is in `shared`, as a lesion belongs to one patient.
        """
        family, rows = family_of(kind), rows & (self.columns[kind] != 0)
        # Lesion ids can never replace patient ids, even if each patient has only one lesion so far, because a patient
        # may come back with another lesion.
        wider = [other for other in shared if family != "patient" or family_of(other) in (family, None)]
        is_covered = any(_lies_within(self.columns[kind][rows], self.columns[other][rows]) for other in wider)
        return bool(rows.any()) and family not in BRIEF_GROUPS and not is_covered

    def _hashed(self, kind: str, value: str | int) -> int:
        if isinstance(value, int) and kind != UNKEYED:
            return value
        assert self._key
        number = value if isinstance(value, int) else xxhash.xxh3_64_intdigest(value.encode(errors="backslashreplace"))
        return self._key.hashed(number)

    def _respell(self, untitled: np.ndarray) -> None:
        """Update group id hashes from a format 2 set in place, so that they match the current hashes of those ids."""
        texts = {text for own in self._texts.values() for text in own}
        today = {self._hashed("", old): self._hashed("", text) for text in texts for old in old_spellings(text)}
        untitled[:] = [today.get(value, value) for value in untitled.tolist()]

    def _reused_counters(self, kind: str, old: np.ndarray, new: np.ndarray) -> list[str]:
        """Return the ids that both old and new images have and that look like counters, such as `7` or `seq_007`.

        Such a counter may have restarted, so equal ids may mean different groups. Ids of lasting things, such as
        patients, are assumed never to be reused.
        """
        family, column = family_of(kind), self.columns[kind]
        if family and family not in BRIEF_GROUPS:
            return []
        both, counter = (
            set(np.intersect1d(column[old], column[new]).tolist()),
            r"\D*0*\d{1,4}" if family else r"\d{1,4}",
        )
        texts = self._texts.get(kind, ())
        return sorted(text for text in texts if re.fullmatch(counter, text) and self._hashed(kind, text) in both)


def _lies_within(finer: np.ndarray, coarser: np.ndarray) -> bool:
    return bool(coarser.all()) and len(np.unique(np.column_stack([finer, coarser]), axis=0)) == len(np.unique(finer))
