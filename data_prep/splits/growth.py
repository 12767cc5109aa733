"""Keeping new images from leaking into or out of the splits that a set already has."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.common.text import counted
from longtail.data_prep.dataset.shard_set import Split
from longtail.data_prep.splits.group_ids import GroupIds
from longtail.data_prep.splits.image_table import LEFT_OUT, UNDECIDED, ImageTable, TestChoice, is_test
from longtail.data_prep.splits.leakage_groups import Evidence, LeakageGroups


def protect_test(table: ImageTable, groups: LeakageGroups, choice: TestChoice) -> None:
    """Refuse images that would link a test split to `train` or `val`, unless `choice` says what to do with them."""
    splits, in_test = table.splits, is_test(table.splits)
    leaks = np.zeros(len(table), bool)
    for evidence in Evidence:
        leaks |= _new_leaks(table, groups, evidence)
    if not leaks.any():
        return
    if choice is None:
        raise UserError(
            f"{counted(leaks.sum(), 'new image')} would leak test images into training, as a copy, a look-alike or "
            f"one of their group: {table.examples(np.flatnonzero(leaks))}. Leave them out with --tied-to-test skip, "
            "put their whole groups in test with --tied-to-test test, or accept the leak with --tied-to-test train."
            + (" If equal ids name different groups: --group-ids new." if table.groups.columns else "")
        )
    if choice == "skip":
        # An image that a source moved goes back to its old split. Any other is left out.
        splits[leaks] = np.where(table.stored_splits != splits, table.stored_splits, LEFT_OUT)[leaks]
        say(f"Skipped {counted(leaks.sum(), 'image')} that would leak test images into training.")
    elif choice == "train":
        splits[leaks & (splits == UNDECIDED)] = "train"
    else:
        numbers, subjects = groups.numbers(), groups.numbers(Evidence.SAME_SUBJECT)
        moves = ~in_test & (leaks | np.isin(subjects, subjects[leaks & in_test]))
        split_of = dict(zip(numbers[in_test].tolist(), splits[in_test], strict=True))
        splits[moves] = [split_of[number] for number in numbers[moves].tolist()]
        say(f"Put {counted(moves.sum(), 'image')} in the test split that has others of their group.")


def _new_leaks(table: ImageTable, groups: LeakageGroups, evidence: Evidence) -> np.ndarray:
    """Return a mask of the images that put an earlier generation's group on both sides of a test split.

    A test image that its own generation already links to training has nothing left to protect.
    """
    splits, generations, in_test = table.splits, table.generations, is_test(table.splits)
    numbers, own = groups.numbers(evidence), groups.numbers(evidence, within=generations)
    is_protected = in_test & ~np.isin(own, own[~in_test])

    def comes_after(mask: np.ndarray) -> np.ndarray:
        first = np.full(len(table), generations.max())
        np.minimum.at(first, numbers[mask], generations[mask])
        return generations > first[numbers]

    will_join_val = np.isin(numbers, numbers[splits == "val"]) & ~np.isin(numbers, numbers[splits == "train"])
    leaks = ~in_test & comes_after(is_protected)
    if evidence == Evidence.SIMILAR:
        # Likeness is too weak to turn away a test image, or an image that will not be trained on.
        return leaks & ~(will_join_val & (splits == UNDECIDED))
    return leaks | (is_protected & comes_after(~in_test))


def join_earlier_splits(table: ImageTable, groups: LeakageGroups, has_automatic_val: bool) -> None:
    """Put new images in `train` or `val`, whichever already has others of their group. `train` wins if both do."""
    splits, before = table.splits, table.splits.copy()
    subjects = groups.numbers(Evidence.SAME_SUBJECT)
    for generation in table.later_generations:
        is_earlier, is_new = table.generations < generation, table.generations == generation
        in_train, in_val = (np.isin(subjects, subjects[is_earlier & (splits == name)]) for name in ("train", "val"))
        splits[is_new & (splits == "val") & in_train & ~in_val] = "train"
        if not has_automatic_val:  # An automatic holdout gives way instead: see `release_leaked_holdout`.
            splits[is_new & (splits == "train") & in_val & ~in_train] = "val"
    for numbers in (subjects, groups.numbers()):  # A shared subject is stronger evidence than likeness.
        for name in ("train", "val"):
            splits[(splits == UNDECIDED) & np.isin(numbers, numbers[splits == name])] = name
    for name, count in sorted(Counter(splits[splits != before].tolist()).items()):
        say(f"New images that join '{name}' for their near-identical images or group: {count:,}.")


def release_leaked_holdout(table: ImageTable, groups: LeakageGroups) -> None:
    """Move a group of an automatic holdout to `train` if new images or new ids show that some of it trains."""
    splits, subjects = table.splits, groups.numbers(Evidence.SAME_SUBJECT)
    leaked = (splits == "val") & np.isin(subjects, subjects[splits == "train"])
    if leaked.any():
        say(f"Held-out images that move to train, which now has others of their group: {leaked.sum():,}.")
    splits[leaked] = "train"


def check_added_split(table: ImageTable, ids: GroupIds, others: Sequence[Split], choice: TestChoice) -> None:
    """Refuse to add images to a set in place if its `others` splits have their groups, unless `choice` decides.

    `ids` has the rows of the table, followed by those of the other splits.
    """
    ids.join_renamed_columns()
    ids.check_one_key()
    numbers, other_numbers = np.split(ids.numbers(), [len(table)])
    other_splits = np.concatenate([np.full(len(split), split.name, object) for split in others])
    leaks = np.isin(numbers, other_numbers[~is_test(other_splits)])
    leaks |= np.isin(numbers, other_numbers) & ~is_test(table.splits)
    if not leaks.any():
        return
    shared = f"{counted(len(np.unique(numbers[leaks])), 'group')} with the set's other splits"
    if choice == "skip":
        table.splits[leaks] = LEFT_OUT
        say(f"Skipped {counted(leaks.sum(), 'image')}, which would share {shared}.")
    elif choice == "train":
        say(f"The new images share {shared}, so their scores may flatter.")
    else:
        raise UserError(
            f"The new images share {shared}: {table.examples(np.flatnonzero(leaks))}. Leave these out with "
            "--tied-to-test skip, or accept the leak with --tied-to-test train. To move the whole groups to test, give "
            "the set as the first source, with --tied-to-test test and a new --out. If equal ids name different "
            "groups: --group-ids new."
        )


def report_shared_groups(table: ImageTable) -> None:
    """A source that names its own splits keeps them. Say so if it puts a named group on both sides."""
    numbers = table.groups.numbers()
    for name in ("val", "test"):
        if shared := len(np.intersect1d(numbers[table.splits == name], numbers[table.splits == "train"])):
            say(f"{name} shares {counted(shared, 'group')} with train, so its scores may flatter.")
