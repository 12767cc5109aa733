"""Writing the features of any number of images to a Parquet file, with the machinery of `predict --out`.

DuckDB runs out of memory when it merges and sorts rows as long as these. So the features are appended to raw files
beside the chunks, and each stored row holds only their address. The addresses are replaced when the output is written.
"""

import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from longtail.common.errors import UserError, require_extra
from longtail.data_prep.dataset.manifest import Reject
from longtail.trainer.inference.bulk.chunks import StoredRows
from longtail.trainer.inference.bulk.predict_files import BulkPrediction
from longtail.trainer.inference.bulk.predict_output import PredictionOutput
from longtail.trainer.inference.inputs import Input
from longtail.trainer.inference.predictor import NOT_FINITE

ROWS_PER_GROUP = 4096


class StoredEmbedding(NamedTuple):
    embedding: str  # The address of the features: a file's name, an offset and a length in bytes, joined by colons.


class EmbeddingOutput(PredictionOutput):
    """The file that `embed` writes."""

    def append(self, name: str, features: np.ndarray) -> list[StoredEmbedding]:
        """Add a batch's features to the raw file `name`. They reach the disk before any row can refer to them."""
        with (self._work / name).open("ab") as file:
            start, length = file.tell(), features.shape[1] * 4
            file.write(features.astype("<f4").tobytes())
            file.flush()
            os.fsync(file.fileno())
        return [StoredEmbedding(f"{name}:{start + row * length}:{length}") for row in range(len(features))]

    def _write(self, rows: StoredRows, file: IO[bytes]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = pa.schema({"path": pa.string(), "embedding": pa.list_(pa.float32())})
        with tempfile.TemporaryFile() as addresses, pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
            rows.write_output(addresses, is_parquet=True)
            for batch in pq.ParquetFile(addresses).iter_batches(ROWS_PER_GROUP):
                features = list(map(self._read, batch["embedding"].to_pylist()))
                writer.write_table(pa.table({"path": batch["path"], "embedding": features}, schema))

    def _read(self, address: str) -> np.ndarray:
        name, offset, length = address.split(":")
        with (self._work / name).open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), int(length), int(offset))
        if len(data) != int(length):
            raise UserError(f"{self._work / name} is damaged. Delete {self._work} and {self.path} to begin anew.")
        return np.frombuffer(data, "<f4")


class BulkEmbedding(BulkPrediction):
    """One `embed` command."""

    activity = "Embedding"

    @property
    def columns(self) -> tuple[str, ...]:
        return "path", "embedding"

    @property
    def _remark(self) -> str:
        return ""

    def _model_settings(self) -> dict[str, Any]:
        identity = self.predictor.identity()
        return {"command": "embed", "model": identity["model"], "precision": identity["precision"]}

    def output(self, path: Path) -> EmbeddingOutput:
        require_extra("pyarrow", "parquet")
        self._output = EmbeddingOutput(path, self.columns, self._settings(), self.images)
        return self._output

    def _answer_all(self, inputs: Iterable[Input], group_sizes: Iterable[int] | None) -> Iterator[Any]:
        own_file = f"features-{uuid.uuid4().hex}"
        for outputs in self.predictor.outputs(inputs, bulk=True, signed=False):
            features = outputs.features.cpu().numpy()
            stored = zip(outputs.names, self._output.append(own_file, features), np.isfinite(features), strict=True)
            answers = ([row] if ok.all() else Reject(source=name, reason=NOT_FINITE) for name, row, ok in stored)
            for at in range(len(outputs.images) + len(outputs.rejects)):
                yield outputs.rejects.get(at) or next(answers)
