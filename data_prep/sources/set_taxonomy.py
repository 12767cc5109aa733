"""Chooses the taxonomy of a set that is being made: from --taxonomy, from earlier sets, or from COCO's categories."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.text import counted, quoted, some
from longtail.data_prep.dataset.coarse_labels import classes_that_begin_others
from longtail.data_prep.dataset.manifest import Manifest
from longtail.data_prep.dataset.taxonomy import Lineages
from longtail.data_prep.sources.catalog import Catalog
from longtail.data_prep.sources.classes import class_table, successors_of
from longtail.data_prep.sources.reading import line
from longtail.data_prep.sources.tables.taxonomy import read_taxonomy_table


def choose_taxonomy(
    catalog: Catalog, manifest: Manifest, file: Path | None, keep_case: bool, tell: Callable[[str], None]
) -> Lineages | None:
    """Return each class's higher taxa (genus, family and so on), and print where they came from.

    The taxonomy `file` is used if given. Otherwise the taxa come from the existing sets and from COCO-style categories.
    `manifest` describes the current contents of the output folder.
    """
    classes, ids = class_table(catalog, manifest.classes, keep_case, manifest.decisions)
    with_images = {ids[label] for label in {entry.label for entry in catalog.entries} if label in ids}
    with_images.update(at for split in manifest.splits.values() for at, count in enumerate(split.counts) if count)
    names = [classes[label] for label in sorted(with_images)]
    if file:
        lineages, reading = read_taxonomy_table(file, names)
        tell(line("taxonomy", f"{file}: {reading}"))
        return lineages

    successors = successors_of([*manifest.decisions, *catalog.decisions], classes)
    earlier = [(source.taxonomy, source.classes) for source in (manifest, *catalog.sets) if source.taxonomy]
    found = [_renamed(Lineages.of(taxonomy, own), successors) for taxonomy, own in earlier]
    origin = "the set's own"
    if catalog.categories:
        try:
            found.append(read_taxonomy_table(catalog.categories, names, needs_every_class=False).lineages)
            origin = origin if earlier else f"the categories of {catalog.categories.name}"
        except UserError as error:  # The user did not ask for a taxonomy, so this is only a note.
            tell(line("note", f"The categories give no taxonomy. {error}"))
    if not found:
        if begun := classes_that_begin_others(names):
            pairs = some((f"{quoted(name)} of {quoted(other)}" for name, other in begun.items()), 3)
            advice = "If one is a genus, give --taxonomy, or it will compete with its own species."
            tell(line("note", f"Some classes' names are the beginnings of others: {pairs}. {advice}"))
        return None
    lineages = _combined(found)
    tell(line("taxonomy", f"{origin}: {', '.join(lineages.titles)}"))
    if missing := [name for name in names if not lineages.find(name)]:
        lacking = f"{counted(len(missing), 'class')}: {some(map(quoted, missing))}"
        tell(line("note", f"The taxonomy lacks {lacking}. Each is a taxon by itself, unless you give --taxonomy."))
    return lineages


def _renamed(lineages: Lineages, successors: dict[str, str | None]) -> Lineages:
    """Give each renamed class the taxa of its old name. If the new name already has taxa, those are kept."""
    renamed = {
        new: tuple(new if taxon == old else taxon for taxon in lineages.by_class[old])
        for old, new in successors.items()
        if new and old in lineages.by_class and not lineages.find(new)
    }
    return replace(lineages, by_class=renamed | lineages.by_class)


def _combined(found: Sequence[Lineages]) -> Lineages:
    """Merge several taxonomies, keeping the ranks of `found[0]`. Where they disagree, the earliest one wins."""
    titles = found[0].titles
    taxa: dict[str, dict[str, str]] = {}
    for lineages in reversed(found):
        for name, lineage in lineages.by_class.items():
            known = {title: taxon for title, taxon in zip(lineages.titles, lineage, strict=True) if taxon != name}
            taxa[name] = taxa.get(name, {}) | known
    by_class = {name: tuple(own.get(title, name) for title in titles) for name, own in taxa.items()}
    return replace(found[0], by_class=by_class)
