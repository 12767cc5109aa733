"""Backbones, heads and the files they are stored in."""

# Importing a module registers its parts.
from longtail.trainer.model import adapters  # noqa: F401
