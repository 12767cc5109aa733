"""What training minimises: losses, mixing such as mixup, and distillation."""

# These imports register the components that each module defines, so that recipes can name them.
from longtail.trainer.objective import (  # noqa: F401
    consistency,
    contrastive,
    expert_losses,
    glmc,
    proco,
    self_supervision,
    sigmoid_losses,
    softmax_losses,
    three_head,
)
