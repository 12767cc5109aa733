"""Post-hoc stages, which change a network or generate images without gradient descent."""

# Importing these modules registers their actions.
from longtail.trainer.posthoc import cam, head_actions, ridge_head, unlabelled  # noqa: F401
