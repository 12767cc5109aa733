"""The learning-rate schedule: warm-up, then step, linear or cosine decay."""

import math

from longtail.trainer.config.settings.schema import Schedule


def lr_factor(schedule: Schedule, epochs_done: int, part_of_epoch: float, total_epochs: int) -> float:
    """What the base rate is multiplied by. `part_of_epoch` is the middle of the step, from 0 to 1."""
    if schedule.decay != "step":  # changes at every step, so that a schedule of a few epochs is still a curve
        time = epochs_done + part_of_epoch
        warm = min(1, time / schedule.warmup) if schedule.warmup else 1
        if time <= schedule.hold:
            return warm
        done, length = time - schedule.hold, total_epochs - schedule.hold
        return warm * (1 - done / length if schedule.decay == "linear" else (1 + math.cos(math.pi * done / length)) / 2)
    epoch = epochs_done + 1
    start = schedule.warmup_from
    warm = start + (1 - start) * epoch / schedule.warmup if epoch < schedule.warmup else 1
    if epoch == schedule.warmup == 1 and start == 0:  # or a shortened run would begin at the full rate after all
        warm = part_of_epoch
    return warm * schedule.factor ** sum(epoch > milestone for milestone in schedule.milestones)
