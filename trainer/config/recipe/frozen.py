"""A frozen recipe is a snapshot of the recipe and preset files, taken when a SLURM job is submitted.

A job may wait for days and restart many times. The snapshot lets the user edit the original files meanwhile.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from longtail.common.files import write_atomically
from longtail.trainer.config.recipe.documents import FROZEN, Documents, read_document

SUBMITTED = "submitted.yaml"
HEADING = "# Written by `longtail submit`. The job reads these copies, so later edits to the files do not reach it.\n"


def freeze(file: Path, documents: Mapping[str, Documents], submit_options: Sequence[str] = ()) -> None:
    """Write a frozen recipe. `documents` maps "recipe" and "preset" to their files, as `lineage` returns them."""
    copies = {
        kind: [{"file": str(path.absolute()), "settings": settings} for path, settings in chain]
        for kind, chain in documents.items()
    }
    content = {"submit_options": list(submit_options), FROZEN: copies}
    write_atomically(file, HEADING + yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=120))


def submit_options(recipe: str) -> list[str]:
    """Return the `longtail submit` options stored in a frozen recipe, or [] for an ordinary recipe."""
    return read_document(Path(recipe)).get("submit_options", []) if Path(recipe).is_file() else []
