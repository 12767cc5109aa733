"""Reads the boxes in MegaDetector's or COCO's JSON, and finds those of an image by its path."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path
from longtail.common.text import quoted, some
from longtail.data_prep.images.boxes import Box
from longtail.data_prep.images.decode import BadImage
from longtail.data_prep.sources.catalog import NONE
from longtail.data_prep.sources.files.archives import clean_path
from longtail.data_prep.sources.files.locating import Locator
from longtail.data_prep.sources.files.places import Folder, decode, read_bytes
from longtail.data_prep.sources.tables.json_files import Record, category_names, is_megadetector, keyed, parse_json

DEFAULT_THRESHOLD = 0.2  # MegaDetector 5 recommends this one.
_ANIMAL = "animal"
_DETECTOR_CATEGORIES = {_ANIMAL, "person", "human", "vehicle", "group", "empty"}
_ABSOLUTE = re.compile("/|[A-Za-z]:/")


class Detection(NamedTuple):
    box: Box
    category: str


class BoxFile:
    """The boxes of a file's frames, without those below the threshold and those of a detector's people and vehicles.

    Attributes:
        reading: A description of the file and of which boxes are used.
    """

    def __init__(self, path: Path, threshold: float | None = None) -> None:
        self.path, self._owners = path, dict[str, str]()
        document = parse_json(str(path), decode(str(path), read_bytes(path)), keep=("bbox",))
        is_coco = isinstance(document, dict) and {"images", "annotations"} <= document.keys()
        if not is_coco and not is_megadetector(document):
            raise UserError(
                f"{path} is neither MegaDetector's JSON, an object whose `images` have `detections`, "
                "nor COCO's, which has `images` and `annotations`."
            )
        try:
            recommended = (document.get("info") or {}).get("detector_metadata", {}).get("typical_detection_threshold")
            self._threshold = float(recommended or DEFAULT_THRESHOLD) if threshold is None else threshold
            frames = list(self._coco_frames(document) if is_coco else self._megadetector_frames(document))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            problem = f"something lacks {error}" if isinstance(error, KeyError) else "a value has the wrong type"
            raise UserError(
                f"{path} does not follow {'COCO' if is_coco else 'MegaDetector'}'s format: {problem}."
            ) from None
        self._frames: dict[str, list[Detection] | str] = {}
        for name, (_, found) in zip(_relative([name for name, _ in frames]), frames, strict=True):
            if self._frames.setdefault(name, found) != found:
                raise UserError(f"{path} lists {quoted(name)} twice, with different boxes.")
        self._locator = Locator(Folder(path.parent, path), scope=self._frames)
        boxes = sum(len(found) for found in self._frames.values() if not isinstance(found, str))
        self.reading = f"{path}: {boxes:,} in {len(self._frames):,} frames"
        if not is_coco or threshold is not None:
            self.reading += f", with a confidence of {self._threshold:g} or more"

    def detections(self, image: str) -> list[Detection]:
        """Return the boxes of the frame whose path ends as the path `image` does.

        Raises:
            BadImage: The file does not tell this image's boxes.
        """
        path = clean_path(image)
        names = self._locator.candidates(path)
        within = [name for name in names if name.count("/") <= path.lstrip("/").count("/")]
        names = [name for name in within if name.count("/") == max(own.count("/") for own in within)] or names
        if len(names) != 1:
            raise BadImage(f"could be {some(names, 3)} in {self.path}" if names else f"is not in {self.path}")
        if (owner := self._owners.setdefault(names[0], path)) != path:
            raise UserError(
                f"{owner} and {path} would both get the boxes of {quoted(names[0])} in {self.path}. "
                "Run the detector on a folder that holds both, so that its paths tell them apart."
            )
        if isinstance(found := self._frames[names[0]], str):
            raise BadImage(f"the detector failed on it: {found}")
        return found

    def _megadetector_frames(self, document: Record) -> Iterator[tuple[str, list[Detection] | str]]:
        """Yield each frame's name, with its boxes or the reason why the detector failed."""
        categories = _wanted(document.get("detection_categories") or {"1": _ANIMAL})
        for image in document["images"]:
            if image.get("failure") or image.get("detections") is None:
                yield image["file"], str(image.get("failure") or "it has no `detections`")
                continue
            found = [(own, categories.get(str(own["category"]))) for own in image["detections"]]
            kept = [(own["bbox"], name) for own, name in found if name and own["conf"] >= self._threshold]
            yield image["file"], self._checked(image["file"], kept, (1, 1))

    def _coco_frames(self, document: Record) -> Iterator[tuple[str, list[Detection] | str]]:
        file = str(self.path)
        names, boxes = category_names(file, document.get("categories", [])), defaultdict(list)
        categories = _wanted(names)
        annotations = [own for own in document["annotations"] if own.get("bbox")]
        if not annotations:
            raise UserError(f"No annotation in {file} has a `bbox`.")
        image_ids, category_ids = (keyed(file, annotations, "annotations", key) for key in ("image_id", "category_id"))
        for (_, image_id, own), (_, category, _) in zip(image_ids, category_ids, strict=True):
            if (category in categories or category not in names) and own.get("score", 1) >= self._threshold:
                boxes[image_id].append((own["bbox"], names.get(category, category)))
        for _, image_id, image in keyed(file, document["images"], "images", "id", "image_id"):
            size = max(0, float(image.get("width") or 0)), max(0, float(image.get("height") or 0))
            yield image["file_name"], self._checked(image["file_name"], boxes[image_id], size if all(size) else (0, 0))

    def _checked(self, frame: str, boxes: list[tuple[Any, str]], size: tuple[float, float]) -> list[Detection]:
        """Refuse a box that cannot be one, and drop those that are repeated or have no area."""
        is_relative = size == (1, 1)
        for values, _ in boxes:
            are_numbers = len(values) == 4 and all(isinstance(own, Real) and math.isfinite(own) for own in values)
            if not are_numbers or min(values[2:]) < 0 or (max(values) > 1.5 if is_relative else 0 < max(values) < 1):
                unit = "fractions of the frame" if is_relative else "pixels"
                raise UserError(
                    f"{self.path}: the box {quoted(values)} of {frame} is not x, y, width, height in {unit}."
                )
        found = (Detection(Box._make([*values, *size]), category) for values, category in boxes if min(values[2:]) > 0)
        return list(dict.fromkeys(found))


def open_boxes(boxes: AnyPath | None, threshold: float | None) -> BoxFile | None:
    """Read the file that --boxes names, if it names one."""
    if boxes is not None and boxes != NONE:
        return BoxFile(local_path(boxes, "--boxes"), threshold)
    if threshold is not None:
        raise UserError("--box-threshold chooses among the boxes of --boxes FILE. Give that too, or leave it out.")
    return None


def _wanted(categories: dict[str, str]) -> dict[str, str]:
    """Return the categories to classify: a camera-trap detector's animals, or else all of them."""
    names = {key: name.lower() for key, name in categories.items()}
    is_detector = _ANIMAL in names.values() and _DETECTOR_CATEGORIES.issuperset(names.values())
    return {key: name for key, name in categories.items() if not is_detector or names[key] == _ANIMAL}


def _relative(names: list[str]) -> list[str]:
    """Drop the folders that absolute paths share, apart from the last, since the frames may have moved since."""
    names = list(map(clean_path, names))
    if not names or not all(map(_ABSOLUTE.match, names)):
        return names
    above = [posixpath.dirname(posixpath.dirname(name.lstrip("/"))) for name in names]
    shared = len(posixpath.commonpath(above))
    return [name.lstrip("/")[shared:].lstrip("/") for name in names]
