"""Applying a set's earlier corrections to newly added images, and dropping images that the set already has."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.common.text import counted, quoted, some
from longtail.data_prep.dataset.decisions import (
    ClassDecision,
    Decision,
    ImageDecision,
    follow_classes,
    former_names,
    standing_decisions,
)
from longtail.data_prep.dataset.manifest import Manifest, Relabelled
from longtail.data_prep.images.identity import UNKNOWN, id_text, identify
from longtail.data_prep.splits.image_table import LEFT_OUT, UNDECIDED, ImageTable, TestChoice, is_test


class Replay:
    """Edits the labels and splits in `table`, so that earlier corrections still hold and no image is added twice.

    A correction (a `Decision`) is not applied to rows that come from a set that has already applied it. A user can
    therefore remove one of two identical images and keep the other.
    """

    def __init__(
        self, table: ImageTable, classes: Sequence[str], decisions: Sequence[Decision], sets: Sequence[Manifest]
    ) -> None:
        self.table, self.classes, self.decisions = table, classes, decisions
        self._class_ids = {name: label for label, name in enumerate(classes)}
        self._applied = [{decision.key for decision in manifest.decisions} for manifest in sets] + [set()]
        self.images = identify(table.keys, table.generations, table.names.tolist())
        removals, labels = standing_decisions(decisions, table.keys)
        self._removals = {self.images[row]: decision for row, decision in removals.items()}
        self._labels = {self.images[row]: decision for row, decision in labels.items()}

    def resolve_reused_names(self, given_labels: Sequence[str | None]) -> None:
        """Decide which class a new image's label means, if that name has belonged to different classes over time.

        An image that is already in the set keeps its class. The other images with that label get the class that most of
        those known images have.
        """
        table, meanings = self.table, former_names(self.decisions)
        rows_by_name = defaultdict(list)
        for row, name in enumerate(given_labels):
            if name is not None:
                rows_by_name[name].append(row)
        if not rows_by_name:
            return
        known: dict[int, int | None] = dict.fromkeys(self._removals)
        known |= zip(self.images[table.is_stored].tolist(), table.labels[table.is_stored].tolist(), strict=True)
        for name, rows in rows_by_name.items():
            default = int(table.labels[rows[0]])
            possible = {
                default,
                *(None if new is None else self._class_ids.get(new, default) for new in meanings[name]),
            }
            evidence = {row: known[self.images[row]] for row in rows if known.get(self.images[row], -1) in possible}
            # In a tie, the name's current meaning wins.
            votes = Counter([default, *evidence.values(), *evidence.values()])
            meant = votes.most_common(1)[0][0]
            for row in rows:
                if (label := evidence.get(row, meant)) is not None:
                    table.labels[row] = label
                elif row not in evidence:
                    table.splits[row] = LEFT_OUT
            if meant != default:
                target = "a removed class" if meant is None else f"today's {quoted(self.classes[meant])}"
                say(f"Going by the images that the set knows, the label {quoted(name)} means {target}.")

    def apply_removals(self) -> None:
        """Leave out the images that a correction removed.

        If an earlier input set still contains the image, it is skipped here and `merge_repeats` handles it.
        """
        table, rows, retained = self.table, [], set()
        for row in sorted(self._rows_of(self._removals), key=lambda row: table.generations[row]):
            if not self._is_pending(row, self._removals):
                retained.add(self.images[row])
            elif self.images[row] not in retained:
                rows.append(row)
        table.splits[rows] = LEFT_OUT
        if rows:
            named = (f"{table.names[row]} {id_text(table.keys.ids[row])}".strip() for row in rows)
            say(f"Left out {counted(len(rows), 'image')}, as an earlier correction says: {some(named, 3)}.")

    def apply_labels(self) -> None:
        """Give each image the label that a correction chose or confirmed."""
        table, chosen = self.table, self._chosen_labels()
        rows = [row for row in self._rows_of(self._labels) if table.splits[row] != LEFT_OUT]
        # Some source sets were made after the correction, so their labels are right. Collect those for each image.
        corrected = defaultdict(list)
        for row in rows:
            if not self._is_pending(row, self._labels):
                corrected[self.images[row]].append(table.labels[row])
        changed = []
        for row in (row for row in rows if self._is_pending(row, self._labels)):
            image = self.images[row]
            labels = corrected[image] or [chosen.get(self._labels[image].key, table.labels[row])]
            if table.labels[row] not in labels:
                table.labels[row] = labels[0]
                changed.append(row)
        if changed:
            say(f"Kept the corrected label of {counted(len(changed), 'image')}: {table.examples(np.array(changed))}.")

    def merge_repeats(self, generation: int, choice: TestChoice, has_automatic_val: bool) -> list[Relabelled]:
        """Drop the images of input number `generation` that an earlier input already has.

        The earlier copy is kept, with its stored bytes. It takes the newer copy's label, and also its split if one was
        given. Returns the images whose label changed.
        """
        table, images = self.table, self.images
        is_in = table.splits != LEFT_OUT
        is_earlier, is_later = is_in & (table.generations < generation), is_in & (table.generations == generation)
        old = np.flatnonzero(is_earlier & np.isin(images, images[is_later]))
        new = np.flatnonzero(is_later & np.isin(images, images[is_earlier]))
        if not len(new):
            return []
        repeats = _first_of_each(new, images, images[old])
        table.groups.copy_ids(repeats, to=old)
        learns_id = (table.keys.ids[old] == UNKNOWN) & (table.keys.contents[old] == table.keys.contents[repeats])
        table.keys.ids[old[learns_id]] = table.keys.ids[repeats[learns_id]]

        is_relabelled = ~np.isin(images[old], images[new[self._shares(table.labels, new, old)]])
        is_relabelled &= ~np.isin(images[old], [*self._labels, *self._removals])
        # If a correction removed one of two identical images, listing the removed copy again must not change the split
        # of the copy that was kept.
        has_removed_copy = np.isin(images[old], list(self._removals))
        splits = np.where(has_removed_copy, table.splits[old], self._named_splits(old, new, has_automatic_val))
        leaves_test = is_test(table.splits[old]) & (splits != table.splits[old])
        changes_test = leaves_test | (is_test(splits) & is_relabelled & (table.splits[repeats] != splits))
        if changes_test.any() and choice is None:
            raise UserError(
                f"{counted(changes_test.sum(), 'image')} of test came again with another label or split: "
                f"{table.examples(repeats[changes_test])}. Keep them in test with the new label with --tied-to-test "
                "test, leave them as they are with --tied-to-test skip, or move them with --tied-to-test train."
            )
        if choice == "train":
            splits[changes_test & ~leaves_test] = "train"
        else:
            splits[changes_test] = table.splits[old[changes_test]]
        if choice == "skip":
            is_relabelled &= ~changes_test

        relabelled = [
            Relabelled(source=table.names[now], old_label=self._class_of(was), label=self._class_of(now))
            for was, now in zip(old[is_relabelled], repeats[is_relabelled], strict=True)
        ]
        table.labels[old[is_relabelled]] = table.labels[repeats[is_relabelled]]
        table.names[old[is_relabelled]] = table.names[repeats[is_relabelled]]
        # An image that changes split is treated as newly added, so that it is checked for leakage.
        is_moved = splits != table.splits[old]
        table.splits[old], table.generations[old[is_moved]] = splits, generation
        table.splits[new] = LEFT_OUT
        say(f"{len(new):,} of the new images are in the old set already, and are not added again.")
        if is_moved.any():
            say(f"Moved {counted(is_moved.sum(), 'image')} to another split: {table.examples(old[is_moved])}.")
        return relabelled

    def _named_splits(self, old: np.ndarray, new: np.ndarray, has_automatic_val: bool) -> np.ndarray:
        """Return the split that each `old` row should have, given the `new` rows that list the same images again.

        An image keeps its old split unless a new row explicitly asks for another.
        """
        table, images = self.table, self.images
        splits, named = table.splits[old], table.splits[new]
        earlier = table.splits[_first_of_each(old, images, images[new])]
        agrees = (named == UNDECIDED) | self._shares(table.splits, new, old)
        # Two differences between `train` and `val` are not requests to move an image. First, two shard sets choose
        # their `val` images independently. Second, a label file says `train` for images that were then held out
        # automatically.
        agrees |= table.is_stored[new] & ~is_test(named) & ~is_test(earlier)
        if has_automatic_val:
            agrees |= (named == "train") & (earlier == "val")
        # If the new input lists an image several times, move it only if none of those rows keeps the old split, or if
        # one of them puts it into a test split.
        moves = ~agrees & (~np.isin(images[new], images[new[agrees]]) | (is_test(named) & ~is_test(earlier)))
        is_moved = np.isin(images[old], images[new[moves]])
        splits[is_moved] = table.splits[_first_of_each(new[moves], images, images[old[is_moved]])]
        return splits

    def _shares(self, column: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """For each of `rows`, tell whether one of `others` is the same image and has the same value in `column`."""
        found = set(zip(self.images[others].tolist(), column[others].tolist(), strict=True))
        return np.array([pair in found for pair in zip(self.images[rows].tolist(), column[rows].tolist(), strict=True)])

    def _chosen_labels(self) -> dict[str, int]:
        """Map the key of each label correction to the current class id of its label, following later class renames."""
        chosen, later_changes = {}, list[ClassDecision]()
        wanted = {decision.key for decision in self._labels.values()}
        for decision in reversed(self.decisions):
            if isinstance(decision, ClassDecision):
                later_changes.append(decision)
            elif decision.key in wanted and decision.label is not None:
                name = follow_classes([decision.label], reversed(later_changes))[0]
                if name is not None and name in self._class_ids:
                    chosen[decision.key] = self._class_ids[name]
        return chosen

    def _rows_of(self, decided: dict[int, ImageDecision]) -> list[int]:
        return np.flatnonzero(np.isin(self.images, list(decided))).tolist()

    def _is_pending(self, row: int, decided: dict[int, ImageDecision]) -> bool:
        return decided[self.images[row]].key not in self._applied[self.table.generations[row]]

    def _class_of(self, row: int) -> str:
        return self.classes[self.table.labels[row]]


def _first_of_each(rows: np.ndarray, images: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each `wanted` image, return the first of `rows` that shows it."""
    values, firsts = np.unique(images[rows], return_index=True)
    return rows[firsts[np.searchsorted(values, wanted)]]
