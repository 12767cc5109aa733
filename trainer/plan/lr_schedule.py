"""The learning-rate schedule: warm-up, then step, linear or cosine decay."""

import math

from longtail.trainer.config.settings.schema import Schedule


def lr_factor(schedule: Schedule, epochs_done: int, part_of_epoch: float, total_epochs: int) -> float:
    """Return the factor by which the schedule multiplies the base learning rate at one step.

    `part_of_epoch` says where the middle of the step lies within its epoch, from 0 to 1.
    """
    # Linear and cosine decay change the rate at every step, so that even a short schedule is a smooth curve.
    if schedule.decay != "step":
        time = epochs_done + part_of_epoch
        warm = min(1, time / schedule.warmup) if schedule.warmup else 1
        if time <= schedule.hold:
            return warm
        done, length = time - schedule.hold, total_epochs - schedule.hold
        return warm * (1 - done / length if schedule.decay == "linear" else (1 + math.cos(math.pi * done / length)) / 2)
    epoch = epochs_done + 1
    start = schedule.warmup_from
    warm = start + (1 - start) * epoch / schedule.warmup if epoch < schedule.warmup else 1
    # A one-epoch warm-up from zero rises step by step. Computed per epoch, it would start at the full rate.
    if epoch == schedule.warmup == 1 and start == 0:
        warm = part_of_epoch
    return warm * schedule.factor ** sum(epoch > milestone for milestone in schedule.milestones)
