"""`shard --boxes`: turns a catalog of labelled frames into a catalog of labelled crops."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from longtail.common.errors import UserError
from longtail.common.text import counted, quoted, some
from longtail.data_prep.dataset.manifest import Reject
from longtail.data_prep.dataset.taxonomy import spelling_key
from longtail.data_prep.images.boxes import frame_name
from longtail.data_prep.images.decode import BadImage
from longtail.data_prep.sources.box_files import BoxFile, Detection
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry, Item, LocalFiles, Origin


class Frames(Origin):
    """Wraps an origin, and gives for the name of a crop the file of its frame."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def stamp(self, source: str) -> str:
        return self.origin.stamp(frame_name(source))

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        return self.origin.items({position: frame_name(source) for position, source in sources.items()})


def cropped(catalog: Catalog, boxes: BoxFile) -> Catalog:
    """Replace each frame with its crops. A frame without a box is left out, and counted in a note."""
    frames: dict[tuple[Origin, str, str | None], list[CatalogEntry]] = defaultdict(list)
    for entry in catalog.entries:
        frames[entry.origin, entry.source, entry.split].append(entry)
    origins = {origin: Frames(origin) for origin, _, _ in frames}
    crops, rejected, without_box = [], [], Counter[str]()
    for (origin, source, _), entries in frames.items():
        path = os.path.abspath(origin.locate(source)) if isinstance(origin, LocalFiles) else source  # noqa: PTH100
        try:
            detections = boxes.detections(path)
            labelled = _labelled(detections, entries, catalog)
        except BadImage as reason:
            rejected.append(Reject(source=source, reason=str(reason)))
            continue
        if not detections:
            without_box[catalog.name_of(entries[0].label)] += 1
        for (box, _), entry in zip(detections, labelled, strict=True):
            crops.append(entry._replace(source=box.crop_name(source), origin=origins[origin], box=box))
    if not crops:
        example = "".join(f" For example, {reject.source} {reject.reason}." for reject in rejected[:1])
        raise UserError(f"{boxes.path} gives a box to none of the {counted(len(frames), 'image')}.{example}")
    notes = []
    if without_box:
        by_class = some(f"{name} ({count:,})" for name, count in without_box.most_common())
        notes.append(f"Left out {counted(without_box.total(), 'frame')} without a box: {by_class}.")
    return replace(
        catalog,
        entries=crops,
        rejected=catalog.rejected + rejected,
        reading=catalog.reading | {"boxes": boxes.reading},
        notes=notes + catalog.notes,
    )


def _labelled(detections: list[Detection], entries: list[CatalogEntry], catalog: Catalog) -> list[CatalogEntry]:
    """Return, for each box, that entry of its frame which has the box's label.

    Boxes of one category, such as `animal`, all take the frame's only label. Otherwise each names one of its labels.
    """
    categories = [spelling_key(category) for _, category in detections]
    if len(entries) == 1 and len(set(categories)) == 1:
        return entries * len(detections)
    by_name = {spelling_key(catalog.name_of(entry.label)): entry for entry in entries}
    if not by_name.keys() >= set(categories):
        labels, own = (some(map(quoted, dict.fromkeys(names)), 3) for names in (by_name, categories))
        raise BadImage(f"is labelled {labels}, and its boxes, called {own}, do not say which is which")
    return [by_name[category] for category in categories]
