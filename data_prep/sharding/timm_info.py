"""`_info.json`, from which timm's WebDataset reader learns a set's tars. Longtail itself never reads it."""

import json
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.data_prep.dataset.manifest import Manifest
from longtail.data_prep.sharding.commit import TIMM_INFO, existing_splits
from longtail.data_prep.storage.buckets import save


def write_timm_info(out: Path, manifest: Manifest) -> None:
    if manifest.storage != "wds":
        return
    try:
        opened = existing_splits(out, manifest)
    except UserError:  # Another split is damaged, as `shard` has said. The command that mends it writes this file.
        return
    splits = {
        split.name: {
            "name": split.name,
            "num_samples": len(split),
            "filenames": [shard.name for shard in split.shards],
            "shard_lengths": np.bincount(split.index["shard"], minlength=len(split.shards)).tolist(),
        }
        for split in opened
    }
    text, file = json.dumps({"splits": splits}) + "\n", out / TIMM_INFO
    if not file.exists() or file.read_bytes() != text.encode():
        save(file, text)
