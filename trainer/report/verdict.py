"""The conclusion of a comparison in words: which recipe won, and whether its lead could be chance."""

from collections.abc import Sequence

from longtail.common.text import some
from longtail.trainer.report.formatting import percent
from longtail.trainer.report.rows import ComparisonRow, Difference

# The winner is chosen by balanced accuracy, because top-1 on a long-tailed split rewards neglecting the tail.
DECIDING_SCORE = "balanced_top1"


def direction(difference: Difference) -> str:
    """Return "better" or "worse" if the difference's interval excludes 0, and "unclear" otherwise."""
    _, (low, high) = difference
    if low > 0:
        return "better"
    if high < 0:
        return "worse"
    return "unclear"


def verdict(rows: Sequence[ComparisonRow]) -> list[str]:
    """Return the conclusion and its caveats as sentences, or [] if fewer than two rows have a score."""
    scored = [row for row in rows if row.mean(DECIDING_SCORE) is not None]
    if len(scored) < 2:
        return []
    leader, *others = _best_first(scored, DECIDING_SCORE)
    leads = [leader.differences(row).get(DECIDING_SCORE) for row in others]
    if None in leads:
        return ["No winner can be named, since these runs cannot all be compared image by image."]

    close = [row.title for row, lead in zip(others, leads, strict=True) if lead and direction(lead) != "better"]
    score = f"the highest balanced accuracy, {percent(leader.mean(DECIDING_SCORE))}"
    if close:
        sentences = [f"No clear winner: {leader.title} has {score}, but its lead over {some(close)} may be chance."]
    else:
        sentences = [f"{leader.title} wins: it has {score}, and its lead over every other row is beyond chance."]
        if any(len(row.runs) == 1 for row in scored):
            sentences.append("With one seed, that covers only the choice of images. Check it with --seeds 3.")

    top1_leader = _best_first([leader, *others], "top1")[0]
    if percent(top1_leader.mean("top1")) != percent(leader.mean("top1")):
        sentences.append(f"{top1_leader.title} has the highest top-1, which favours the classes with most images.")
    if len({row.mean("total_epochs") for row in scored}) > 1:
        lengths = some(f"{row.mean('total_epochs'):g} for {row.title}" for row in scored)
        sentences.append(f"The rows trained for different numbers of epochs: {lengths}.")
    return sentences


def _best_first(rows: Sequence[ComparisonRow], score: str) -> list[ComparisonRow]:
    return sorted(rows, key=lambda row: row.mean(score) or 0, reverse=True)
