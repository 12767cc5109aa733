"""What training minimises: losses, mixing such as mixup, and distillation."""

# Importing a module registers its parts.
from longtail.trainer.objective import (  # noqa: F401
    contrastive,
    expert_losses,
    glmc,
    proco,
    self_supervision,
    sigmoid_losses,
    softmax_losses,
    three_head,
)
