"""Stages that do not train."""

# Importing a module registers its parts.
from longtail.trainer.posthoc import cam, head_actions, ridge_head, unlabelled  # noqa: F401
