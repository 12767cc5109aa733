"""The taxonomy that a set and its models store: each class's genus, family or other higher taxa."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import BaseModel

from longtail.common.text import clean_name, fold_name

Lineage = tuple[str, ...]  # A class's taxa from finest to coarsest, such as (genus, family, order).
# Matches a suffix on a taxon name: the ancestor in `Morus (Plantae)`, which separates taxa of the same name, or the
# `sp.` in `Quercus sp.`, which marks an unknown species.
_ENDING = re.compile(r" (\(.*\)|spp?\.?)$")


class Rank(BaseModel, frozen=True, extra="forbid"):
    """A level of a taxonomy that is coarser than the classes, such as the genus."""

    title: str
    names: list[str]  # The taxa at this level. A class with no known taxon gets a taxon of its own.
    parents: list[int]  # For each class id, the index of its taxon in `names`.


class Taxonomy(BaseModel, frozen=True, extra="forbid"):
    class_title: str  # The name of the rank that the classes themselves have, such as "species".
    ranks: list[Rank]  # The most specific rank comes first.

    @classmethod
    def of(cls, class_title: str, titles: Sequence[str], lineages: Sequence[Lineage | None]) -> "Taxonomy":
        """Build a taxonomy from each class's lineage, which lists its taxon at each of the ranks in `titles`.

        A class whose lineage is None adds no taxa, and gets the placeholder 0 in `Rank.parents`.
        """
        ranks = []
        for level, title in enumerate(titles):
            positions: dict[str, int] = {}
            parents = [positions.setdefault(own[level], len(positions)) if own else 0 for own in lineages]
            ranks.append(Rank(title=title, names=list(positions), parents=parents))
        return cls(class_title=class_title, ranks=ranks)

    @property
    def titles(self) -> list[str]:
        return [rank.title for rank in self.ranks]

    def lineage(self, label: int) -> Lineage:
        return tuple(rank.names[rank.parents[label]] for rank in self.ranks)

    def of_classes(self, labels: Sequence[int | None]) -> "Taxonomy":
        """Return the taxonomy for a new class list, in which class i has the taxa of the current class `labels[i]`."""
        return self.of(self.class_title, self.titles, [None if at is None else self.lineage(at) for at in labels])

    def of_trained(self, train_counts: Sequence[int]) -> "Taxonomy":
        """Return the taxonomy without the taxa that have no training images, since a model cannot predict them."""
        return self.of_classes([label if count else None for label, count in enumerate(train_counts)])

    def grouping_ranks(self, classes: int) -> list[Rank]:
        """Return the ranks that are informative: those with more than one taxon, but fewer taxa than `classes`."""
        return [rank for rank in self.ranks if 1 < len(rank.names) < classes]


@dataclass(frozen=True)
class Lineages:
    """A taxonomy keyed by class name and not by class id, so it stays valid if classes are added or renumbered."""

    class_title: str
    titles: list[str]
    by_class: dict[str, Lineage]

    @classmethod
    def of(cls, taxonomy: Taxonomy, classes: Sequence[str]) -> "Lineages":
        by_class = {name: taxonomy.lineage(label) for label, name in enumerate(classes)}
        return cls(taxonomy.class_title, taxonomy.titles, by_class)

    def find(self, name: str) -> Lineage | None:
        """Return the taxa (genus, family and so on) of the class `name`, or None if they are unknown.

        `name` may also be a higher taxon, such as the genus `Quercus sp.`
        """
        if name in self.by_class:
            return self.by_class[name]
        taxa = self._taxa.get(taxon_key(name), set())
        longest = max(taxa, key=len, default=())
        # Several matches are fine if they are nested, like a genus and its subgenus of the same name. If they are
        # unrelated, the name is ambiguous.
        if not taxa or any(longest[-len(taxon) :] != taxon for taxon in taxa):
            return None
        coarsest = min(taxa, key=len)
        return (name,) * (len(self.titles) - len(coarsest)) + coarsest

    def taxonomy(self, classes: Sequence[str]) -> Taxonomy:
        """Return the taxonomy of `classes`. An unknown class gets a taxon of its own at every rank."""
        lineages = [self.find(name) or (name,) * len(self.titles) for name in classes]
        return Taxonomy.of(self.class_title, self.titles, lineages)

    @cached_property
    def _taxa(self) -> dict[str, set[Lineage]]:
        """Map each normalised taxon name to the taxa with that name, each as (taxon, parent, grandparent, ...)."""
        taxa = defaultdict(set)
        for taxon in {lineage[level:] for lineage in self.by_class.values() for level in range(len(lineage))}:
            taxa[taxon_key(taxon[0])].add(taxon)
        return taxa


def spelling_key(name: str) -> str:
    """Normalise a name for comparison, so that the folder name `Quercus_robur` equals `quercus robur`."""
    return fold_name(clean_name(name.replace("_", " ")))


def taxon_key(name: str) -> str:
    """Normalise a taxon's name for comparison, so that `Quercus`, `Quercus sp.` and `Quercus (Plantae)` match."""
    return _ENDING.sub("", spelling_key(name))
