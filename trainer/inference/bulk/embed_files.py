"""Writing the features of any number of images to a Parquet file, with the machinery of `predict --out`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from longtail.data_prep.dataset.manifest import Reject
from longtail.trainer.inference.bulk.predict_files import BulkPrediction
from longtail.trainer.inference.inputs import Input
from longtail.trainer.inference.predictor import NOT_FINITE


class Embedding(NamedTuple):
    embedding: str  # This is a list of numbers as text, since rows are stored as CSV until they are merged.


class BulkEmbedding(BulkPrediction):
    """One `embed` command."""

    activity = "Embedding"

    @property
    def columns(self) -> tuple[str, ...]:
        return "path", "embedding"

    @property
    def _remark(self) -> str:
        return ""

    def _settings(self) -> dict[str, Any]:
        identity = self.predictor.identity()
        return {"command": "embed", "model": identity["model"], "precision": identity["precision"]}

    def _answer_all(self, inputs: Iterable[Input], group_sizes: Iterable[int] | None) -> Iterator[Any]:
        for outputs in self.predictor.outputs(inputs, bulk=True, signed=False):
            answers = map(_answer, outputs.names, outputs.features.cpu().numpy())
            for at in range(len(outputs.images) + len(outputs.rejects)):
                yield outputs.rejects.get(at) or next(answers)


def _answer(name: str, features: np.ndarray) -> list[Embedding] | Reject:
    if not np.isfinite(features).all():
        return Reject(source=name, reason=NOT_FINITE)
    # Nine digits are enough to restore a float32 exactly.
    return [Embedding(f"[{','.join(map('{:.9g}'.format, features.tolist()))}]")]
