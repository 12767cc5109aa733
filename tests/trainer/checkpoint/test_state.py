import itertools

import pytest

from longtail.trainer.checkpoint.resume import Phase, RunState, next_steps

ALL, LAST, FIRST, NONE = (True, True), (False, True), (True, False), (False, False)
# The model, its results, whether those are current, before-refit.safetensors, the stages' ends, refit, and the steps.
TABLE = {
    "new": (None, None, False, False, NONE, False, "train save_model score"),
    "new, with refit": (None, None, False, False, NONE, True, "train save_model refit score"),
    "stopped": (None, None, False, False, FIRST, False, "train save_model score"),
    "killed before its results": ("first", None, False, False, ALL, False, "train save_model score"),
    "finished": ("first", "first", True, False, ALL, False, ""),
    "finished, checkpoints deleted": ("first", "first", True, False, NONE, False, ""),
    "new test images": ("first", "first", False, False, ALL, False, "score_stages score"),
    "new test images, checkpoints deleted": ("first", "first", False, False, NONE, False, "score"),
    "damaged results": ("first", "damaged", False, False, FIRST, False, "score"),
    "lost model": (None, "first", True, False, LAST, False, "save_model score"),
    "lost model and last checkpoint": (None, "first", True, False, FIRST, False, "train save_model score"),
    "refit asked for later": ("first", "first", True, False, NONE, True, "refit score"),
    "stopped while refitting": (None, None, False, True, ALL, True, "train save_model refit score"),
    "refitted": ("refitted", "refitted", True, True, NONE, True, ""),
    "refitted, new test images": ("refitted", "refitted", False, True, NONE, True, "score"),
    "lost refitted model": (None, "refitted", True, True, NONE, True, "refit score"),
    "killed after the refit": ("refitted", "first", True, True, NONE, True, "refit score"),
    "killed after the refit, which is given up": ("refitted", "first", True, True, LAST, False, "save_model score"),
}


@pytest.mark.parametrize("case", TABLE)
def test_next_steps(case):
    *state, refit, steps = TABLE[case]
    assert [step.name.lower() for step in next_steps(RunState(*state), refit)] == steps.split()


def test_every_state_ends_with_the_wanted_model_and_its_results():
    kinds, either = (None, "first", "refitted"), (False, True)
    for *fields, refit in itertools.product(
        kinds, (*kinds, "damaged"), either, either, (ALL, LAST, FIRST, NONE), either
    ):
        state, wanted = RunState(*fields), "refitted" if refit else "first"
        steps = next_steps(state, refit)
        assert (Phase.REFIT if refit else Phase.SAVE_MODEL) in steps or state.model == wanted
        assert Phase.SAVE_MODEL not in steps or Phase.TRAIN in steps or state.stage_ends[-1]
        assert steps[-1:] == [Phase.SCORE] or (state.results == wanted and state.is_current)
