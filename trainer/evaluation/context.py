"""`--context`: what the place, the season and the site of a photo add to the logit of each class.

For a place, date or site x, the offset for class c estimates log p(x | c) / p(x), so it combines with any class prior.
Let n be the class's number of records near x, and E the number expected if the class were distributed like all records
together. With a gamma prior of mean r, the posterior mean of the ratio p(x | c) / p(x) is

    r · (n + a) / (r · E + a)

For places, this is applied with Gaussian kernels from the widest to the narrowest, and then for the site, each time
with the previous result as r. A narrow kernel therefore matters only where it has enough records. The season gets a
separate ratio.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import compress

import numpy as np
import torch
from scipy import sparse
from scipy.spatial import KDTree
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path
from longtail.common.terminal import say
from longtail.common.text import quoted, some
from longtail.data_prep.images.circumstances import MISSING, WEEKS, Circumstances, cell_centres, week_centres
from longtail.data_prep.sources.tables.per_class import SpeciesIndex, near_matches
from longtail.trainer.evaluation.context_file import (
    EARTH_RADIUS_KM,
    KERNELS_KM,
    SITE,
    WEEK,
    ContextFile,
    Counts,
    count_pairs,
    place_key,
)
from longtail.trainer.model.files import weights_checksum
from longtail.trainer.model.metadata import ModelMetadata

PRIOR_RECORDS = 0.7  # This is `a` in the formula. The larger it is, the more records it takes to change a ratio.
SEASON_KERNEL = 8**-0.5  # Weeks are points on a unit circle, where this standard deviation is about 20 days.
KERNEL_REACH = 2.5  # Bins beyond this many standard deviations are left out.
# The context changes a class's odds by at most this factor, so that a clear photo can still overrule it.
MOST_ODDS = 200
NOT_IN_A_SET = "--context needs places or dates, and a shard set stores none. Give the original photos, or their table."


def open_context(file: AnyPath, metadata: ModelMetadata) -> "Context":
    """Read the context for a model, and say which of its classes have records."""
    path, names = local_path(file, "--context"), metadata.output_classes
    context = Context(ContextFile.read(path), names, weights_checksum(path))
    with_records = set(compress(names, context.has_records))
    if not with_records.intersection(metadata.trained_classes):
        raise UserError(f"{path} has no records of the model's classes. {near_matches(names, context.stored.classes)}")
    lacking = [name for name in metadata.trained_classes if name not in with_records]
    line = f"The context {path} has records of {len(metadata.trained_classes) - len(lacking):,} of the model's classes."
    say(f"{line} It adds nothing to the other {len(lacking):,}: {some(map(quoted, lacking), 3)}." if lacking else line)
    return context


class Context:
    """Turns a photo's place, date and site into logit offsets, for a model whose outputs have these `names`.

    Attributes:
        has_records: Whether each output's class has any records.
        titles: The titles of the records' columns.
    """

    def __init__(self, stored: ContextFile, names: Sequence[str], checksum: str = "") -> None:
        self.stored, self.titles, self.checksum = stored, stored.titles, checksum
        self._answers, self._uses = 0, np.zeros(3, np.int64)
        matches = map(SpeciesIndex(names).find, stored.classes)
        self._outputs = [found[0] if len(found) == 1 else None for found in matches]
        self.merge(range(len(names)), len(names))

    def merge(self, targets: Sequence[int | None], width: int) -> None:
        """Adapt to a model whose outputs were merged into `width` classes. `targets` maps old outputs to new."""
        self._outputs = [None if output is None else targets[output] for output in self._outputs]
        pairs = [(label, output) for label, output in enumerate(self._outputs) if output is not None]
        labels, outputs = np.array(pairs, np.int64).reshape(-1, 2).T
        to_outputs = count_pairs(labels, outputs, (len(self._outputs), width))
        self._estimators = {key: _Estimator(counts, to_outputs) for key, counts in self.stored.counts.items()}
        self._shares = np.sum([estimator.shares for estimator in self._estimators.values()], axis=0)
        self.has_records, self._seasons = self._shares > 0, np.ones((WEEKS, width), np.float32)
        if season := self._estimators.get(WEEK):
            self._seasons = season.near(KDTree(week_centres(np.arange(WEEKS))), SEASON_KERNEL, self._seasons)

    def describe_use(self) -> str:
        """Return a sentence on what share of the predictions so far used a place, a date and a site."""
        if not self._uses.any():
            return (
                "The context added nothing: no image has a place, a date or a site of a kind that it has records for."
            )
        uses = zip(("place", "date", "site"), self._uses / self._answers, strict=True)
        return f"The context used {some(f'a {kind} for {share:.1%}' for kind, share in uses if share)} of the answers."

    def terms_of_groups(self, circumstances: Sequence[Circumstances], groups: Iterable[np.ndarray]) -> Tensor:
        """Return the logit offsets for groups of images. Each group is an array of indices into `circumstances`."""
        return self.terms([Circumstances.first_known(circumstances[at] for at in group) for group in groups])

    def terms(self, circumstances: Sequence[Circumstances] | np.ndarray) -> Tensor:
        """Return the logit offsets, as predictions × outputs. They are zero if place, date and site are all unknown."""
        distinct, positions = np.unique(np.array(circumstances, np.int64).reshape(-1, 3), axis=0, return_inverse=True)
        is_used = (distinct != MISSING) & [key in self._estimators for key in (place_key(KERNELS_KM[0]), WEEK, SITE)]
        (cells, weeks, sites), (has_place, has_week, has_site) = distinct.T, is_used.T
        if has_site.any():
            has_site &= np.isin(sites, self._estimators[SITE].bins)
        self._answers, self._uses = self._answers + len(positions), self._uses + is_used[positions].sum(0)

        ratios = np.ones((len(distinct), len(self._shares)), np.float32)
        if has_place.any():
            points, own = KDTree(cell_centres(cells[has_place])), ratios[has_place]
            for km in KERNELS_KM:
                own = self._estimators[place_key(km)].near(points, km / EARTH_RADIUS_KM, own)
            ratios[has_place] = own
        if has_site.any():
            ratios[has_site] = self._estimators[SITE].at(sites[has_site], ratios[has_site])
        if has_week.any():
            ratios[has_week] *= self._seasons[weeks[has_week]]
        terms = np.log(ratios)
        ratios *= self._shares
        terms -= np.einsum("ij,ij->i", ratios, terms)[:, None] / ratios.sum(1, keepdims=True)
        terms.clip(-np.log(MOST_ODDS), np.log(MOST_ODDS), out=terms)
        terms *= self.has_records
        return torch.from_numpy(terms[positions])


class _Estimator:
    """Estimates p(x | class) / p(x) from the records in one kind of bin: places at one scale, weeks or sites."""

    def __init__(self, counts: Counts, to_outputs: sparse.csr_array) -> None:
        # The totals include classes that the model does not know, because their records show where people have looked.
        self.bins, self._totals, self._records = counts.bins, counts.records.sum(1), counts.records @ to_outputs
        self.shares = (self._records.sum(0) / self._totals.sum()).astype(np.float32)

    def near(self, points: KDTree, deviation: float, ratios: np.ndarray) -> np.ndarray:
        """Update `ratios` with the records around `points`, under a Gaussian kernel."""
        pairs = points.sparse_distance_matrix(self._tree, KERNEL_REACH * deviation, output_type="ndarray")
        return self._updated(ratios, np.exp(-0.5 * (pairs["v"] / deviation) ** 2), pairs["i"], pairs["j"])

    def at(self, sites: np.ndarray, ratios: np.ndarray) -> np.ndarray:
        """Update `ratios` with the records of `sites`."""
        return self._updated(ratios, np.ones(len(sites)), np.arange(len(sites)), np.searchsorted(self.bins, sites))

    def _updated(self, ratios: np.ndarray, weights: np.ndarray, rows: np.ndarray, bins: np.ndarray) -> np.ndarray:
        # Match the records' dtypes, or SciPy would convert all the records at every call.
        positions = rows.astype(np.int32), bins.astype(np.int32)
        kernel = sparse.csr_array((weights.astype(np.float32), positions), (len(ratios), len(self.bins)))
        found, expected = (kernel @ self._records).toarray(), np.outer(kernel @ self._totals, self.shares)
        return ratios * (found + PRIOR_RECORDS) / (ratios * expected + PRIOR_RECORDS)

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.bins, compact_nodes=False, balanced_tree=False)  # These settings build it fastest.
