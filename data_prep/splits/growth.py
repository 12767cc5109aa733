"""Giving every image its split, so that nothing leaks between old images and new ones."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.common.text import counted, some
from longtail.data_prep.dataset.manifest import Corrected, Manifest, Relabelled
from longtail.data_prep.dataset.migrations import BURST
from longtail.data_prep.dataset.shard_set import Split
from longtail.data_prep.images.perceptual_hash import copies, in_crowds
from longtail.data_prep.sharding.chunks import UNDECIDED, Tar
from longtail.data_prep.sources.catalog import CatalogEntry
from longtail.data_prep.sources.packaged.stored import stored_ids
from longtail.data_prep.splits.graphs import components, equal_pairs
from longtail.data_prep.splits.group_ids import GroupIds, IdChoice
from longtail.data_prep.splits.holdout import choose_holdout
from longtail.data_prep.splits.leakage_groups import find_bursts, look_alikes

LEFT_OUT = ""
TestChoice = Literal["train", "test", "skip"] | None


class Choices(NamedTuple):
    """The user's, by the names of `shard`'s options."""

    holdout: float
    tied_to_test: TestChoice
    group_ids: IdChoice
    group_key: Path | None


class Placement:
    """A job's images, a row for each entry that could be read. *Old* ones come from the shard sets `sets`."""

    def __init__(
        self, tars: list[Tar], entries: Sequence[CatalogEntry], sets: list[Manifest], choices: Choices, out: Path
    ) -> None:
        self.choices, self.out, self.entry_count = choices, out, len(entries)
        positions = np.concatenate([tar.positions for tar in tars])
        order = np.argsort(positions)
        index = np.concatenate([tar.index for tar in tars])[order]
        facts = np.concatenate([tar.facts for tar in tars])[order]
        self.positions, self.entries = positions[order], [entries[position] for position in positions[order]]
        self.labels, self.contents, self.signatures = index["label"], index["content"], facts["signature"]
        self.splits = np.array([entry.split or UNDECIDED for entry in self.entries], object)
        self.groups = GroupIds([entry.ids for entry in self.entries], choices.group_key, out)
        self.groups.bursts |= find_bursts(self.labels, self.contents, facts["camera"], facts["second"])
        # Sets are taken to be given from oldest to newest, and any other source to be newer still.
        generation_of = {id(manifest): generation for generation, manifest in enumerate(sets)}
        self.generations = np.array([generation_of.get(id(entry.origin.manifest), len(sets)) for entry in self.entries])
        self.is_old = self.generations < len(sets)
        drawn = sum(manifest.splits["val"].images for manifest in sets if manifest.automatic_holdout)
        self.has_automatic_val = bool((self.splits == "val").sum() <= drawn)

    def leave_out_corrected(self, corrected: list[Corrected], classes: list[str]) -> None:
        """The folder that a set grows from may still hold the mistakes that were corrected in the set."""
        mistakes = {(image.content, image.old_label) for image in corrected}
        is_known = np.isin(self.contents, np.array([content for content, _ in mistakes], np.uint64))
        rows = np.flatnonzero(is_known & ~self.is_old)
        rows = np.array([row for row in rows if (int(self.contents[row]), classes[self.labels[row]]) in mistakes], int)
        if len(rows):
            say(f"{counted(len(rows), 'image')} came again as before a correction, which stands: {self._named(rows)}.")
        self.splits[rows] = LEFT_OUT

    def decide(self, classes: list[str]) -> list[Relabelled]:
        """Leave no image UNDECIDED, or refuse. Returns the old images that now have another label."""
        splits, later_generations = self.splits, np.unique(self.generations)[1:]
        relabelled = [image for generation in later_generations for image in self._merge_repeats(generation, classes)]
        self.groups.join_renamed_columns()
        if len(later_generations) and (self.choices.holdout or set(splits) - {"train", UNDECIDED, LEFT_OUT}):
            self._match_groups()
        is_open = splits == UNDECIDED
        if is_open.any() and (self.choices.holdout or not is_open.all()):
            self._hold_out(self._join_relatives(is_open), is_open)
        splits[splits == UNDECIDED] = "train"
        if len(later_generations) and self.has_automatic_val:
            self._release_leaked_holdout()
        if relabelled:
            examples = some((f"{image.source} ({image.old_label} -> {image.label})" for image in relabelled), 3)
            say(f"{counted(len(relabelled), 'image')} came again with another label, and the newer wins: {examples}.")
        return relabelled

    def say_shared_groups(self, others: list[Split]) -> None:
        """`others` are the splits that `out` has already. They are checked as if all had been given at once."""
        splits, groups = self.splits, self.groups
        if groups.columns and any(split.record.groups for split in others) and self.choices.group_ids != "new":
            ids = [*(entry.ids for entry in self.entries), *(own for split in others for own in stored_ids(split))]
            splits = np.concatenate([splits, *(np.full(len(split), split.name, object) for split in others)])
            groups = GroupIds(ids, self.choices.group_key, self.out)
            groups.join_renamed_columns()
            groups.check_one_key()
        units = components(len(splits), *groups.pairs())
        for name in ("val", "test"):
            if shared := len(np.intersect1d(units[splits == name], units[splits == "train"])):
                say(f"{name} shares {counted(shared, 'group')} with train, so its scores may flatter.")

    def by_entry(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The splits and the groups, with rows also for the entries that could not be read."""

        def spread(values: np.ndarray, missing: object) -> np.ndarray:
            every = np.full(self.entry_count, missing, values.dtype)
            every[self.positions] = values
            return every

        columns = self.groups.columns | {BURST: self.groups.bursts}
        return spread(self.splits, LEFT_OUT), {kind: spread(column, 0) for kind, column in columns.items()}

    @property
    def _is_test(self) -> np.ndarray:
        """The old images of `test`, and of any other split that is only ever scored."""
        return self.is_old & ~np.isin(self.splits, ["train", "val", UNDECIDED, LEFT_OUT])

    def _merge_repeats(self, generation: int, classes: list[str]) -> list[Relabelled]:
        """Keep an image that this generation gives again once, in its old split and with its newer label."""
        splits, labels, contents, choice = self.splits, self.labels, self.contents, self.choices.tied_to_test
        is_in = splits != LEFT_OUT
        is_earlier, is_later = is_in & (self.generations < generation), is_in & (self.generations == generation)
        old, new_twins = _twins(contents, is_earlier, is_later)
        new, old_twins = _twins(contents, is_later, is_earlier)
        self.groups.copy_ids(new_twins, to=old)

        keys = contents + labels.astype(np.uint64)
        is_outdated, is_repeat = ~np.isin(keys[old], keys[new]), np.isin(keys[new], keys[old])
        changes_test = new[self._is_test[old_twins] & (splits[new] != splits[old_twins]) & ~is_repeat]
        if len(changes_test) and choice is None:
            raise UserError(
                f"{counted(len(changes_test), 'image')} of test came again with another label: "
                f"{self._named(changes_test)}. Take the new label with --tied-to-test test, keep the old one with "
                "--tied-to-test skip, or move them to train with --tied-to-test train."
            )
        if choice == "skip":
            is_outdated &= ~np.isin(contents[old], contents[changes_test])
        splits[changes_test] = "train" if choice == "train" else LEFT_OUT if choice == "skip" else UNDECIDED
        splits[new] = np.where(splits[new] == UNDECIDED, splits[old_twins], splits[new])
        splits[new[is_repeat]] = splits[old[is_outdated]] = LEFT_OUT
        if is_repeat.any():
            say(f"{is_repeat.sum():,} of the new images are in the old set already, and are not added again.")
        return [
            Relabelled(source=self.entries[now].source, old_label=classes[labels[was]], label=classes[labels[now]])
            for was, now in zip(old[is_outdated], new_twins[is_outdated], strict=True)
        ]

    def _match_groups(self) -> None:
        if self.choices.group_ids != "new":
            self.groups.check_one_key()
        is_known = np.isin(self.contents, self.contents[self.is_old])
        may_train = ~is_known & np.isin(self.splits, ["train", UNDECIDED])
        if may_train.any():
            self.groups.match(is_known, may_train, self.choices.group_ids)

    def _join_relatives(self, is_open: np.ndarray) -> np.ndarray:
        """Open images join the split of those that they are tied to. Returns each image's unit of tied images."""
        splits = self.splits
        same_image = [equal_pairs(self.contents), self._copies()]
        same_group = [*same_image, *self.groups.pairs(), equal_pairs(self.groups.bursts)]
        alike = [*same_group, look_alikes(self.labels, self.signatures)]
        units = components(len(splits), *alike)
        if self._is_test.any():
            leaking = np.any([self._would_leak_test(ties) for ties in (same_image, same_group, alike)], axis=0)
            self._settle_ties_to_test(np.flatnonzero(leaking & is_open & ~self.is_old), units)
        for level in (components(len(splits), *same_group), units):  # a group outranks a look-alike
            for name in ("train", "val"):
                splits[(splits == UNDECIDED) & np.isin(level, level[splits == name])] = name
        for name, count in sorted(Counter(splits[is_open & (splits != UNDECIDED)].tolist()).items()):
            fate = f"join '{name}'" if name != LEFT_OUT else "are left out"
            say(f"New images that {fate} for their near-identical images or group: {count:,}.")
        return units

    def _copies(self) -> np.ndarray:
        """Frames of a fixed camera all pass for copies. That must not send a new class to the split of an old one."""
        pairs = copies(self.signatures)
        if not self.is_old.any() or self.is_old.all():
            return pairs
        first, second = pairs.T
        is_vague = in_crowds(self.signatures, self.contents, pairs)[first]
        return pairs[(self.labels[first] == self.labels[second]) | ~is_vague]

    def _would_leak_test(self, ties: list[np.ndarray]) -> np.ndarray:
        """The rows that would train while `ties` link them to a test image that they do not link to train already."""
        count, is_train, is_test = len(self.splits), self.splits == "train", self._is_test
        is_settled = is_test | is_train | (self.splits == "val")
        units = components(count, *ties)
        old_units = components(count, *(equal_pairs((components(count, pairs) + 1) * is_settled) for pairs in ties))
        is_unseen = is_test & ~np.isin(old_units, old_units[is_train & self.is_old])
        joins_val = np.isin(units, units[self.splits == "val"]) & ~np.isin(units, units[is_train])
        return np.isin(units, units[is_unseen]) & ~joins_val

    def _settle_ties_to_test(self, rows: np.ndarray, units: np.ndarray) -> None:
        splits, is_test, choice = self.splits, self._is_test, self.choices.tied_to_test
        if len(rows) and choice is None:
            raise UserError(
                f"{counted(len(rows), 'new image')} would leak test images into training, as a copy, a look-alike or "
                f"one of their group: {self._named(rows)}. Leave them out with --tied-to-test skip, add them to test "
                "with --tied-to-test test, or train on them all the same with --tied-to-test train."
                + (" If equal ids name different groups: --group-ids new." if self.groups.columns else "")
            )
        if choice == "test":
            split_of = dict(zip(units[is_test].tolist(), splits[is_test], strict=True))
            splits[rows] = [split_of[unit] for unit in units[rows].tolist()]
        else:
            splits[rows] = "train" if choice == "train" else LEFT_OUT

    def _hold_out(self, units: np.ndarray, is_open: np.ndarray) -> None:
        splits, labels, share = self.splits, self.labels, self.choices.holdout
        free = np.flatnonzero(splits == UNDECIDED)
        if not share or not len(free):
            return

        def by_class(mask: np.ndarray) -> np.ndarray:
            return np.bincount(labels[mask], minlength=labels.max() + 1)

        is_val, is_pooled = splits == "val", np.isin(splits, ["train", "val", UNDECIDED])
        # Rounding the running total keeps small additions fair.
        added = np.round(share * by_class(is_pooled)) - np.round(share * by_class(is_pooled & ~is_open))
        wanted = (by_class(is_val & ~is_open) + added.astype(int)).clip(1)
        targets = dict(enumerate((wanted - by_class(is_val)).tolist()))
        in_train = Counter(labels[splits == "train"].tolist())
        held = choose_holdout(
            labels[free].tolist(), self.contents[free].tolist(), units[free].tolist(), targets, in_train
        )
        splits[free] = np.where(held, "val", "train")

        sizes, line = np.bincount(units[free]), f"Held out {held.sum():,} of {len(free):,} images as val."
        if tied := sizes[sizes > 1].sum():
            line += f" Near-identical images, bursts and groups were kept together ({tied:,} images)."
        if missing := len(np.setdiff1d(labels[splits == "train"], labels[splits == "val"])):
            line += f" Classes with too few unrelated images to hold one out: {missing:,}."
        say(line)

    def _release_leaked_holdout(self) -> None:
        """New ids or new training images can show that a held-out group also trains. It then trains whole."""
        splits, units = self.splits, components(len(self.splits), *self.groups.pairs())
        leaked = (splits == "val") & np.isin(units, units[splits == "train"])
        if leaked.any():
            say(f"Held-out images that move to train, which now has others of their group: {leaked.sum():,}.")
        splits[leaked] = "train"

    def _named(self, rows: np.ndarray) -> str:
        return some((self.entries[row].source for row in rows), 3)


def _twins(contents: np.ndarray, these: np.ndarray, those: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of one mask that have the pixels of a row of the other, and for each the first such row."""
    rows, others = np.flatnonzero(these & np.isin(contents, contents[those])), np.flatnonzero(those)
    values, firsts = np.unique(contents[others], return_index=True)
    return rows, others[firsts[np.searchsorted(values, contents[rows])]]
