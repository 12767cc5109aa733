"""`refit=true`: a set whose `val` has joined its `train`, for training the recipe a second time."""

from dataclasses import replace

import numpy as np

from longtail.common.files import digest
from longtail.data_prep.shard_set import ShardSet, Split
from longtail.trainer.recipe.resolve import Recipe

REFIT_FOLDER = "refit"


class JoinedSplit(Split):
    """The rows of `train`, and then those of `val`."""

    def __init__(self, train: Split, val: Split) -> None:
        self.folder, self.name, self._parts = train.folder, train.name, (train, val)
        self.record = train.record.model_copy(
            update={
                "images": len(train) + len(val),
                "counts": np.add(train.record.counts, val.record.counts).tolist(),
                "fingerprint": digest([train.record.fingerprint, val.record.fingerprint]),
            }
        )
        both = train.joined(val)
        super(Split, self).__init__(both.shards, both.index)

    def sources(self) -> list[str]:
        return [source for part in self._parts for source in part.sources()]

    def signatures(self) -> np.ndarray:
        return np.concatenate([part.signatures() for part in self._parts])

    def groups(self) -> np.ndarray:
        return np.concatenate([part.groups() for part in self._parts])


class RefitSet(ShardSet):
    def __init__(self, original: ShardSet) -> None:
        self._original, self._train = original, JoinedSplit(original.split("train"), original.split("val"))
        splits = {name: record for name, record in original.manifest.splits.items() if name != "val"}
        self.folder = original.folder
        self.manifest = original.manifest.model_copy(update={"splits": splits | {"train": self._train.record}})

    def split(self, name: str) -> Split:
        return self._train if name == "train" else self._original.split(name)


def refit_recipe(recipe: Recipe, refit_set: RefitSet) -> Recipe:
    counts = np.array(refit_set.split("train").record.counts)
    return replace(recipe, config=recipe.config.model_copy(update={"trackers": []}), counts=counts[counts > 0])
