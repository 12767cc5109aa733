"""The taxonomy that a set and its models store: each class's genus, family or other higher taxa."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import BaseModel

from longtail.common.text import clean_name, fold_name

Lineage = tuple[str, ...]  # These are a class's taxa, one for each rank, from the finest to the coarsest.
# The first ending tells homonyms apart, as in `Morus (Plantae)`. The second marks an unknown species of a genus.
_ENDING = re.compile(r" (\(.*\)|spp?\.?)$")


class Rank(BaseModel, frozen=True, extra="forbid"):
    """A level of a taxonomy that is coarser than the classes, such as the genus."""

    title: str
    names: list[str]  # These are its taxa. A class whose taxon is unknown is a taxon by itself.
    parents: list[int]  # This gives a position in `names` for each class id.


class Taxonomy(BaseModel, frozen=True, extra="forbid"):
    class_title: str  # This names the classes' own rank, such as "species".
    ranks: list[Rank]  # The most specific rank comes first.

    @classmethod
    def of(cls, class_title: str, titles: Sequence[str], lineages: Sequence[Lineage | None]) -> "Taxonomy":
        """Build a taxonomy from each class's lineage. A class with None adds no taxon, and its parents mean nothing."""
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
        """Return the taxonomy of other classes. Each takes the lineage of the class that `labels` gives for it."""
        return self.of(self.class_title, self.titles, [None if at is None else self.lineage(at) for at in labels])

    def of_trained(self, train_counts: Sequence[int]) -> "Taxonomy":
        """Drop the taxa in which no class has training images, since a model can never name them."""
        return self.of_classes([label if count else None for label, count in enumerate(train_counts)])

    def grouping_ranks(self, classes: int) -> list[Rank]:
        """Return the ranks that group some of the classes but not all. The others would add nothing to an answer."""
        return [rank for rank in self.ranks if 1 < len(rank.names) < classes]


@dataclass(frozen=True)
class Lineages:
    """A taxonomy that is keyed by class name, and so stays right when classes are added or numbered anew."""

    class_title: str
    titles: list[str]
    by_class: dict[str, Lineage]

    @classmethod
    def of(cls, taxonomy: Taxonomy, classes: Sequence[str]) -> "Lineages":
        by_class = {name: taxonomy.lineage(label) for label, name in enumerate(classes)}
        return cls(taxonomy.class_title, taxonomy.titles, by_class)

    def find(self, name: str) -> Lineage | None:
        """Return the lineage of a class, or of a name such as `Quercus sp.` that means one of the higher taxa."""
        if name in self.by_class:
            return self.by_class[name]
        taxa = self._taxa.get(taxon_key(name), set())
        longest = max(taxa, key=len, default=())
        # A genus and its subgenus may have one name. Two unrelated taxa with one name are homonyms.
        if not taxa or any(longest[-len(taxon) :] != taxon for taxon in taxa):
            return None
        coarsest = min(taxa, key=len)
        return (name,) * (len(self.titles) - len(coarsest)) + coarsest

    def taxonomy(self, classes: Sequence[str]) -> Taxonomy:
        """Return the taxonomy of `classes`. A class that cannot be found is a taxon by itself at every rank."""
        lineages = [self.find(name) or (name,) * len(self.titles) for name in classes]
        return Taxonomy.of(self.class_title, self.titles, lineages)

    @cached_property
    def _taxa(self) -> dict[str, set[Lineage]]:
        """Map the key of each higher taxon's name to that taxon followed by its ancestors."""
        taxa = defaultdict(set)
        for taxon in {lineage[level:] for lineage in self.by_class.values() for level in range(len(lineage))}:
            taxa[taxon_key(taxon[0])].add(taxon)
        return taxa


def spelling_key(name: str) -> str:
    """Return a key under which `Quercus_robur`, as folders are often named, equals `quercus robur`."""
    return fold_name(clean_name(name.replace("_", " ")))


def taxon_key(name: str) -> str:
    """Return a key under which `Quercus`, `Quercus sp.` and `Quercus (Plantae)` are equal."""
    return _ENDING.sub("", spelling_key(name))
