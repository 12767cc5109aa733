"""`predict --boxes`: each frame becomes one input for each of its boxes."""

import os
from collections.abc import Generator, Iterable, Iterator
from itertools import tee

from longtail.common.files import digest
from longtail.common.terminal import say
from longtail.common.urls import is_url
from longtail.data_prep.images.boxes import Box
from longtail.data_prep.images.decode import BadImage
from longtail.data_prep.sources.box_files import BoxFile
from longtail.trainer.inference.bulk.predict_sources import ImageRef, ImageSource
from longtail.trainer.inference.inputs import Input


class BoxSource(ImageSource):
    """Wraps a source of whole frames, and yields the crop of each bounding box. Frames without boxes are not read."""

    has_boxes = True

    def __init__(self, source: ImageSource, boxes: BoxFile) -> None:
        self._source, self._file = source, boxes
        say(f"Boxes from {boxes.reading}.")

    def images(self) -> Iterator[ImageRef]:
        for image in self._source.images():
            yield image._replace(boxes_digest=digest(self.box_cells(image)))

    def inputs(self, images: Iterable[ImageRef]) -> Generator[Input]:
        frames, ahead = tee((image, boxes) for image in images if (boxes := self._boxes(image)))
        for (_, boxes), frame in zip(frames, self._source.inputs(image for image, _ in ahead), strict=True):
            for box in boxes:
                yield frame._replace(image=box) if isinstance(box, BadImage) else frame._replace(box=box)

    def box_cells(self, image: ImageRef) -> list[str]:
        return list(map(str, self._boxes(image)))

    def _boxes(self, image: ImageRef) -> list[Box] | list[BadImage]:
        """Return the frame's boxes, or a list with one `BadImage` if they are unknown, to be reported in order."""
        try:
            path = image.name if is_url(image.name) else os.path.abspath(image.name)  # noqa: PTH100 (It keeps links.)
            return [box for box, _ in self._file.detections(path)]
        except BadImage as reason:
            return [reason]
