"""Backbones, heads and the files they are stored in."""

# These imports register the components that each module defines, so that recipes can name them.
from longtail.trainer.model import adapters  # noqa: F401
