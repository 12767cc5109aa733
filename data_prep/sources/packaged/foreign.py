"""Recognises dataset formats that longtail cannot read, such as TFRecord, so that the error can name the format."""

import posixpath
import re
from collections.abc import Iterable

from longtail.common.errors import UserError
from longtail.common.text import clipped

_FILE_PATTERNS = {
    "MosaicML Streaming (MDS)": r".*\.mds(\.\w+)?",
    "LitData": r"chunk-[0-9]+-[0-9]+(\.\w+)?\.bin",
    "FFCV": r".*\.(beton|ffcv)",
    "TFRecord": r".*\.tfrecords?([-.].*)?|[^.]*-[0-9]{5}-of-[0-9]{5}",
    "ArrayRecord": r".*\.array_record(-.*)?",
    "MXNet RecordIO": r".*\.rec",
    "LMDB": r".*\.l?mdb",
    "HDF5": r".*\.(h5|hdf5)",
    "Arrow": r".*\.arrow",
    "NumPy": r".*\.np[yz]",
}


def refuse_foreign_format(source: object, files: Iterable[str]) -> None:
    """Raise if a file name in `files` shows that `source` is in an unsupported format, such as TFRecord or LMDB."""
    names = [posixpath.basename(file) for file in files]
    for format_name, pattern in _FILE_PATTERNS.items():
        if example := next(filter(re.compile(pattern, re.IGNORECASE).fullmatch, names), None):
            raise UserError(
                f"{source} is in the {format_name} format ({clipped(example)}), which longtail does not read as a "
                "source. Shard the original images instead. If you no longer have them, use that format's own reader "
                "to write them out as class folders, WebDataset tars or Parquet files."
            )
