"""Finding the set that trained a run."""

from contextlib import suppress
from pathlib import Path

from longtail.common.errors import UserError
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.report.examples import read_examples


def training_set_of(run: Path, metadata: ModelMetadata) -> ShardSet | None:
    """Return the set that trained the run, if it is still in the folder that the run recorded."""
    examples = read_examples(run, len(metadata.classes)) if run.is_dir() else None
    with suppress(UserError, OSError):
        if examples and examples.set_folder:
            shard_set = ShardSet(examples.set_folder)
            splits = [shard_set.split(name) for name in shard_set.manifest.splits]
            if any(split.record.fingerprint in metadata.trained_splits for split in splits):
                return shard_set
    return None
