"""Reading a source without sharding it. No image is decoded, so empty files serve."""

from pathlib import Path

from longtail.data_prep.sources.catalog import ReadOptions
from longtail.data_prep.sources.classes import class_table
from longtail.data_prep.sources.reading import check_sense, manifest_so_far, read_sources


class Reading:
    def __init__(self, *sources, root=None, **options):
        printed = []
        options = ReadOptions(root=root and Path(root), **options)
        self.catalog = read_sources(sources, Path("set"), options, printed.append)
        printed += check_sense(self.catalog, manifest_so_far(Path("set")), options.split, options.keep_case)
        self.printed = "\n".join(printed)
        self.classes, ids = class_table(self.catalog, [], options.keep_case)
        self.labels = {entry.source: self.classes[ids[entry.label]] for entry in self.catalog.entries}
        self.splits = {entry.source: entry.split for entry in self.catalog.entries}
        self.groups = {entry.source: entry.group for entry in self.catalog.entries}
        self.rejected = {reject.source: reject.reason for reject in self.catalog.rejected}


def write(files):
    """Writes {name: content}, or a list of names as empty files, below the working folder."""
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
