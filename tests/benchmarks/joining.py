"""The CPU time that `predict --out` spends on each row besides the model: in a part, and in the join.

python -m tests.benchmarks.joining [ROWS]
"""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from longtail.common.work_shard import WorkShard
from longtail.trainer.inference.bulk.image_queue import ImageQueue
from longtail.trainer.inference.bulk.predict_output import PredictionOutput
from longtail.trainer.inference.bulk.predict_sources import ImageRef
from longtail.trainer.inference.predictor import COLUMNS, Prediction


def main(rows="100000"):
    def queued(file):
        entries = (ImageRef(f"s3://lab/unlabelled/{row % 997}/{row}.jpg", str(row)) for row in range(int(rows)))
        return closing(ImageQueue(entries, file.cell_of))

    with tempfile.TemporaryDirectory() as top:
        out, started = PredictionOutput(Path(top, "rows.parquet"), COLUMNS, {"top_k": 1}), time.process_time()
        with queued(part := out.part(WorkShard(0, 1))) as queue, part.continued(queue):
            for entry, record in zip(queue, queue.records(), strict=True):
                part.write([Prediction(entry.name, "Salmo trutta", 0.123456789, "train", False)], record)
        written = time.process_time()
        with queued(out.whole) as queue, out.whole.continued(queue):
            out.join_parts(queue)
            out.finish()
            assert not len(queue)
        for name, seconds in (("A part", written - started), ("The join", time.process_time() - written)):
            print(f"{name}: {1e6 * seconds / int(rows):.0f} µs a row")


if __name__ == "__main__":
    main(*sys.argv[1:])
