"""Losses, mixing and distillation, as numerators and denominators."""

# Importing a module registers its parts.
from longtail.trainer.objective import sigmoid_losses, softmax_losses, three_head  # noqa: F401
