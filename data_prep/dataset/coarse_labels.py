"""Coarse labels: classes of a set that are really a genus or another higher taxon of its other classes."""

import re
from collections.abc import Sequence

import numpy as np

from longtail.data_prep.dataset.taxonomy import Taxonomy, spelling_key, taxon_key


class CoarseLabels:
    """The coarse labels among a set's classes, given the number of training images that each class has.

    A label is coarse if it names a taxon that holds other classes with training images, which are its *members*. The
    model has no output for it. So that samplers and class weights need to know nothing of taxa, each of its images has
    a member as its *stand-in*. The members get images in proportion to their own. A loss never takes a stand-in for the
    truth: it sums the probabilities of all the members.

    Attributes:
        levels: For each class id, 0 if it is an ordinary class, and otherwise the rank that it names, counting from 1.
        ancestors: For each level and class id, the number of the class's taxon. At level 0, each class is its own.
        counts: The training images of each class id, including those that it stands in for. A coarse label has none.
        images: The number of training images with a coarse label.
    """

    def __init__(self, taxonomy: Taxonomy | None, classes: Sequence[str], counts: Sequence[int] | np.ndarray) -> None:
        ranks = taxonomy.ranks if taxonomy else []
        self.ancestors = np.array([range(len(classes)), *(rank.parents for rank in ranks)], np.int64)
        self.levels, self._own_counts = np.zeros(len(classes), np.int64), np.array(counts, np.int64)
        keys, is_member = np.array(list(map(taxon_key, classes)) if ranks else []), np.zeros(len(classes), bool)
        for level, rank in enumerate(ranks, start=1):
            parents = self.ancestors[level]
            names_taxon = (np.array(list(map(taxon_key, rank.names)))[parents] == keys) & ~is_member
            may_be_member = (self._own_counts > 0) & (self.levels == 0) & ~names_taxon
            self.levels[names_taxon & np.isin(parents, parents[may_be_member])] = level
            is_member |= may_be_member & np.isin(parents, parents[self.levels == level])
        self.images = int(self._own_counts[self.levels > 0].sum())
        self.counts = np.where(self.levels > 0, 0, self._own_counts)
        with_images = np.flatnonzero(self.levels * self._own_counts).tolist()
        self._stand_ins = {label: self._shared_out(label) for label in with_images}
        for members in self._stand_ins.values():
            np.add.at(self.counts, members, 1)

    def stand_ins(self, labels: np.ndarray) -> np.ndarray:
        """Return the labels of all the training images, with a stand-in in place of each coarse one."""
        labels, rows = labels.copy(), np.flatnonzero(self.levels[labels])
        if len(rows):
            labels[rows[np.argsort(labels[rows], kind="stable")]] = np.concatenate(list(self._stand_ins.values()))
        return labels

    def _shared_out(self, label: int) -> np.ndarray:
        """Return a stand-in for each image of a coarse label."""
        parents, images = self.ancestors[self.levels[label]], self._own_counts[label]
        members = np.flatnonzero((parents == parents[label]) & (self.levels == 0) & (self._own_counts > 0))
        ends = self._own_counts[members].cumsum()
        return members[np.searchsorted(ends, (np.arange(images) + 0.5) / images * ends[-1])]


def classes_that_begin_others(classes: Sequence[str]) -> dict[str, str]:
    """Map each class whose name is the first word or words of another's, as a genus is, to one such other class."""
    begun: dict[str, str] = {}
    for name in reversed(classes):
        if taxon_key(name) == (key := spelling_key(name)):
            begun |= {key[: space.start()]: name for space in re.finditer(" ", key)}
    return {name: begun[taxon_key(name)] for name in classes if taxon_key(name) in begun}
