"""Preventing leakage between train, val and test when new images are added to an existing shard set."""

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
    """Raise if new images would leak test data into `train` or `val`, unless --tied-to-test (`choice`) handles it."""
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
        # If a new source tried to move an existing image, restore its old split. Leave out the other leaking images.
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
    """Return a mask of the newly added images that would put related images in both a test split and `train` or `val`.

    A test image is not protected if it was already related to a training image when it was added.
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
        # Mere visual similarity is too weak a reason to reject a new test image, or an image that is going into `val`.
        return leaks & ~(will_join_val & (splits == UNDECIDED))
    return leaks | (is_protected & comes_after(~in_test))


def join_earlier_splits(table: ImageTable, groups: LeakageGroups, has_automatic_val: bool) -> None:
    """Put each new image in `train` or `val` if that split already has related images. If both do, use `train`."""
    splits, before = table.splits, table.splits.copy()
    subjects = groups.numbers(Evidence.SAME_SUBJECT)
    for generation in table.later_generations:
        is_earlier, is_new = table.generations < generation, table.generations == generation
        in_train, in_val = (np.isin(subjects, subjects[is_earlier & (splits == name)]) for name in ("train", "val"))
        splits[is_new & (splits == "val") & in_train & ~in_val] = "train"
        # If `val` was held out automatically, `release_leaked_holdout` moves its images to `train` instead.
        if not has_automatic_val:
            splits[is_new & (splits == "train") & in_val & ~in_train] = "val"
    for numbers in (subjects, groups.numbers()):  # Match by subject (such as a patient) first, and then by similarity.
        for name in ("train", "val"):
            splits[(splits == UNDECIDED) & np.isin(numbers, numbers[splits == name])] = name
    for name, count in sorted(Counter(splits[splits != before].tolist()).items()):
        say(f"New images that join '{name}' for their near-identical images or group: {count:,}.")


def release_leaked_holdout(table: ImageTable, groups: LeakageGroups) -> None:
    """Move automatically held-out images from `val` to `train` if `train` now has images of the same subject.

    This can happen when new images or new group ids are added to the set.
    """
    splits, subjects = table.splits, groups.numbers(Evidence.SAME_SUBJECT)
    leaked = (splits == "val") & np.isin(subjects, subjects[splits == "train"])
    if leaked.any():
        say(f"Held-out images that move to train, which now has others of their group: {leaked.sum():,}.")
    splits[leaked] = "train"


def check_added_split(table: ImageTable, ids: GroupIds, others: Sequence[Split], choice: TestChoice) -> None:
    """Raise if a split that is being added shares group ids, such as patients, with the set's existing splits.

    `others` are the existing splits. `ids` holds the group ids of the rows of `table`, followed by those of `others`.
    With --tied-to-test (`choice`), the user can skip the leaking images or accept the leak instead.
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
    """Warn if `val` or `test` shares group ids, such as patients, with `train`. The user's splits are not changed."""
    numbers = table.groups.numbers()
    for name in ("val", "test"):
        if shared := len(np.intersect1d(numbers[table.splits == name], numbers[table.splits == "train"])):
            say(f"{name} shares {counted(shared, 'group')} with train, so its scores may flatter.")
