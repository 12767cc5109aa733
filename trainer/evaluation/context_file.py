"""The file that `longtail context` writes: the number of records of each class, by place, week and site."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from longtail.common.errors import UserError
from longtail.data_prep.images.circumstances import MISSING, cell_centres, week_centres
from longtail.data_prep.sources.records import Records
from longtail.data_prep.sources.tables.context_columns import ContextTitles
from longtail.trainer.model.files import read_tensors, write_tensors

EARTH_RADIUS_KM = 6371
# The standard deviations of the Gaussian kernels that smooth the records' locations. Each has its own bins.
KERNELS_KM = (1600, 400, 100, 25)
BIN_WIDTH = 1.5  # A wider kernel's records are counted in cubes whose side is this many standard deviations.
WEEK, SITE = "week", "site"
_PARTS = ("data", "indices", "indptr")


class Counts(NamedTuple):
    """The records of each class in some bins."""

    bins: np.ndarray  # For places and weeks, each bin's coordinates. For sites, their sorted hashes.
    records: sparse.csr_array  # This is bins × classes.


class ContextFile(NamedTuple):
    classes: list[str]
    # Keyed by WEEK, SITE and each `place_key`. A key is absent if no record has that information.
    counts: dict[str, Counts]
    titles: ContextTitles  # The records' column titles. `predict` looks for the same titles in a table of images.

    def write(self, path: Path) -> None:
        arrays = {f"{key}/bins": own.bins for key, own in self.counts.items()}
        arrays |= {f"{key}/{part}": getattr(own.records, part) for key, own in self.counts.items() for part in _PARTS}
        description = {"context_classes": self.classes, "counts": list(self.counts), "titles": list(self.titles)}
        write_tensors(path, {name: torch.from_numpy(values) for name, values in arrays.items()}, description)

    @classmethod
    def read(cls, path: Path) -> "ContextFile":
        advice = f"Make one from a table of records with: longtail context RECORDS --out {path.stem}.context"
        if not path.is_file():
            raise UserError(f"There is no context file {path}. {advice}")
        try:
            tensors, description = read_tensors(path)
        except UserError as error:
            raise UserError(f"{error} {advice}") from None
        if (classes := description.get("context_classes")) is None:
            raise UserError(f"{path} is not a context. {advice}")
        counts = {}
        for key in description["counts"]:
            bins, *parts = (tensors[f"{key}/{part}"].numpy() for part in ("bins", *_PARTS))
            counts[key] = Counts(bins, sparse.csr_array(tuple(parts), shape=(len(bins), len(classes))))
        return cls(classes, counts, ContextTitles(*description["titles"]))


def place_key(kernel_km: int) -> str:
    return f"{kernel_km} km"


def count_records(records: Records) -> ContextFile:
    """Count the records. Place, week and site are counted apart, so the file does not tell when a class was where."""
    cells, weeks, sites = (_count(column, records.labels, len(records.classes)) for column in records.circumstances.T)
    places = cells._replace(bins=cell_centres(cells.bins).astype(np.float32))
    counts = {place_key(km): _merged(places, BIN_WIDTH * km / EARTH_RADIUS_KM) for km in KERNELS_KM[:-1]}
    counts |= {place_key(KERNELS_KM[-1]): places, WEEK: weeks._replace(bins=week_centres(weeks.bins)), SITE: sites}
    return ContextFile(records.classes, {key: own for key, own in counts.items() if len(own.bins)}, records.titles)


def _count(values: np.ndarray, labels: np.ndarray, classes: int) -> Counts:
    is_known = values != MISSING
    bins, rows = np.unique(values[is_known], return_inverse=True)
    return Counts(bins, count_pairs(rows, labels[is_known], (len(bins), classes)))


def _merged(places: Counts, side: float) -> Counts:
    """Merge the cells that lie in one cube. The merged bin lies at the mean position of its records."""
    cubes, rows = np.unique(np.floor(places.bins / side), axis=0, return_inverse=True)
    members, totals = count_pairs(rows, np.arange(len(rows)), (len(cubes), len(rows))), places.records.sum(1)[:, None]
    centres = members @ (places.bins * totals)
    return Counts(centres / np.linalg.norm(centres, axis=1, keepdims=True), members @ places.records)


def count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """Count how often each pair of a row and a column occurs."""
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows.astype(np.int32), columns.astype(np.int32))), shape)
