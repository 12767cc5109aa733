"""Losses, mixing and distillation, as numerators and denominators."""

# Importing a module registers its parts.
from longtail.trainer.objective import (  # noqa: F401
    expert_losses,
    proco,
    self_supervision,
    sigmoid_losses,
    softmax_losses,
    three_head,
)
