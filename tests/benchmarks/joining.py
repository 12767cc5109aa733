"""The CPU time and memory that `predict --out` needs besides the model's: in a work shard, and in the join.

python -m tests.benchmarks.joining [ROWS]
"""

import resource
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from longtail.common.work_shard import WorkShard
from longtail.trainer.inference.bulk.predict_output import PredictionOutput
from longtail.trainer.inference.bulk.predict_sources import ImageList, ImageRef
from longtail.trainer.inference.bulk.printed_rows import cells
from longtail.trainer.inference.predictor import COLUMNS, Prediction


def main(count="100000"):
    def images():
        return (ImageRef(f"s3://lab/unlabelled/{row % 997}/{row}.jpg", str(row)) for row in range(int(count)))

    def output():
        listed = ImageList(SimpleNamespace(is_set=False, images=images))
        return PredictionOutput(Path(top, "rows.parquet"), COLUMNS, {"top_k": 1}, listed)

    def peak_megabytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    with tempfile.TemporaryDirectory() as top:
        started, imported = time.process_time(), peak_megabytes()
        with (out := output()).opened(WorkShard(0, 1)) as (rows, _), out.chunk_writer() as write:
            rows.find_pending()
            for position, key, stamp, ref in rows.pending():
                write(position, key, stamp, [cells(Prediction(ref.name, "Salmo trutta", 0.123456789, "train", False))])
        written = time.process_time()
        with (out := output()).opened() as (rows, _):
            assert not rows.find_pending()
            out.join(rows)
        for name, seconds in (("A work shard", written - started), ("The join", time.process_time() - written)):
            print(f"{name}: {1e6 * seconds / int(count):.0f} µs a row")
        print(f"Peak memory: {peak_megabytes() - imported:.0f} MB more than after importing")


if __name__ == "__main__":
    main(*sys.argv[1:])
