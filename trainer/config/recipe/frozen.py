"""A frozen recipe holds the contents of a recipe's and a preset's files, as they were when a job was submitted.

A job may wait for days and start many times, while its user edits those files for the next experiment.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from longtail.common.files import write_atomically
from longtail.trainer.config.recipe.documents import FROZEN, Documents, read_document

SUBMITTED = "submitted.yaml"
HEADING = "# Written by `longtail submit`. The job reads these copies, so later edits to the files do not reach it.\n"


def freeze(file: Path, documents: Mapping[str, Documents], submit_options: Sequence[str] = ()) -> None:
    """Write a file that can be given as the recipe. `documents` holds a `lineage` for each kind of file."""
    copies = {
        kind: [{"file": str(path.absolute()), "settings": settings} for path, settings in chain]
        for kind, chain in documents.items()
    }
    content = {"submit_options": list(submit_options), FROZEN: copies}
    write_atomically(file, HEADING + yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=120))


def submit_options(recipe: str) -> list[str]:
    """Return the options with which a frozen recipe was submitted. Any other recipe has none."""
    return read_document(Path(recipe)).get("submit_options", []) if Path(recipe).is_file() else []
