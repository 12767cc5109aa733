"""Which reader a SOURCE needs."""

import glob
from functools import partial
from pathlib import Path

from braceexpand import braceexpand

from longtail.common.errors import UserError
from longtail.data_prep.manifest import FORMAT, MANIFEST, WORK_FOLDER
from longtail.data_prep.sources.annotations import read_annotations
from longtail.data_prep.sources.catalog import Catalog, Files, listed_file
from longtail.data_prep.sources.folders import ImageWalk, is_hidden, read_folders
from longtail.data_prep.sources.named import NAMED_SETS
from longtail.data_prep.sources.stored import TAR_SUFFIXES, read_set, read_tars
from longtail.data_prep.sources.tables import read_table

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", "")


def read_source(source: str, root: Path | None, out: Path) -> Catalog:
    if root is not None and not root.is_dir() and not source.startswith("cifar"):
        raise UserError(f"--root {root} is not a folder.")
    path = Path(source)
    if source in NAMED_SETS and (root is not None or not path.exists()):
        if root is None:
            raise UserError(f"Say where {source}'s files lie, with --root FOLDER.")
        return NAMED_SETS[source](root)
    if not path.exists():
        return read_tars(_tars_matching(source))
    if path.is_dir():
        return _read_folder(path, out)
    name, origin = path.name.lower(), Files(partial(listed_file, root or path.parent))
    if name.endswith((".json", ".json.tar.gz")):
        return read_annotations(path, origin)
    if name.endswith(TAR_SUFFIXES):
        return read_tars([path])
    if path.suffix.lower() in TEXT_SUFFIXES:
        return read_table(path, origin)
    raise UserError(f"{path} is not a CSV, TSV, list, JSON or tar file. Save a spreadsheet as CSV; unpack a zip file.")


def _read_folder(folder: Path, out: Path) -> Catalog:
    manifest = folder / MANIFEST
    if (folder / WORK_FOLDER).is_dir() or (manifest.is_file() and FORMAT.encode() in manifest.read_bytes()):
        return read_set(folder)
    if next(ImageWalk(leave_out=out).images(folder), None) is None:
        found = (file for file in (*folder.glob("*"), *folder.glob("*/*")) if file.parent.resolve() != out.resolve())
        if tars := sorted(file for file in found if file.name.endswith(TAR_SUFFIXES) and not is_hidden(file.name)):
            return read_tars(tars)
    return read_folders(folder, out)


def _tars_matching(pattern: str) -> list[Path]:
    if not pattern.endswith(TAR_SUFFIXES):
        raise UserError(
            f"{pattern} does not exist. Give a folder, a label file, tars or one of {', '.join(NAMED_SETS)}."
        )
    tars: list[Path] = []
    for name in braceexpand(pattern):
        matches = sorted(glob.glob(name))  # noqa: PTH207 (Path.glob takes no absolute pattern)
        if not matches:
            raise UserError(f"{name} does not exist.")
        tars += map(Path, matches)
    return tars
