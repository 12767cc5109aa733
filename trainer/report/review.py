"""The review page: one HTML file in which a person decides on proposed labels, and saves them for `shard`."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from longtail.common.files import check_new, write_atomically, write_new
from longtail.common.terminal import say
from longtail.data_prep.images.identity import id_text
from longtail.data_prep.sources.missing_values import NO_LABEL_PATTERN
from longtail.trainer.report.pages import inline_script, render

Kind = Literal["suggest", "audit"]
MOST_IMAGES = 2000
EXAMPLES_PER_CLASS = 4
EXAMPLE_SIDE = 160
# The total pixels of all photos on a page. The limit keeps the file small enough for a browser to open.
PIXELS_PER_PAGE = 400_000_000
SMALLEST_PHOTO_SIDE, LARGEST_PHOTO_SIDE = 640, 2048
MARKER_WITHIN_BYTES = 1024


class Proposal(NamedTuple):
    """An image on the page, with the label that the model proposes for it.

    Attributes:
        source: The image's path, or its name in the set.
        image_id: The hash of its source file, or 0 if its set did not record one.
        content: The hash of its pixels, which identifies the image if it has no id.
        pixels: A function that loads the image.
        labels: The proposed class, followed by any other likely ones.
        note: Why the image is on the page.
        current: The label that the image has, if it is in a set.
        split: The split that the image is stored in, if it is in a set.
    """

    source: str
    image_id: int
    content: int
    pixels: Callable[[], np.ndarray]
    labels: Sequence[str]
    note: str
    current: str | None = None
    split: str = ""


def review_page(
    kind: Kind,
    project: str,
    summary: str,
    proposals: Sequence[Proposal],
    train_counts: Mapping[str, int],
    examples_of: Callable[[str], Sequence[np.ndarray]],
) -> str:
    """Return the page as HTML. Its images are grouped by proposed class, in the order of `proposals`.

    Args:
        kind: The command that the page belongs to.
        project: An id for the browser's storage. Pages with the same `kind` and `project` share the user's choices.
        summary: The paragraph above the images.
        proposals: The images to decide on.
        train_counts: The number of training images of every class that can be chosen.
        examples_of: A function that loads a few training images of a class.
    """
    side = photo_side(len(proposals))
    by_class = defaultdict(list)
    for proposal in proposals:
        source = proposal.source.encode(errors="backslashreplace").decode()
        by_class[proposal.labels[0]].append(
            {
                "source": source,
                "file": PurePath(source).name,
                "split": proposal.split,
                "id": id_text(proposal.image_id),
                "content": f"{proposal.content:016x}",
                "jpeg": _jpeg(proposal.pixels(), side),
                "labels": proposal.labels,
                "note": proposal.note,
                "current": proposal.current,
            }
        )
    shown = dict.fromkeys([*by_class, *(proposal.current for proposal in proposals if proposal.current)])
    # Per-class data is passed as [name, value] pairs, not as objects, because a class could be named `__proto__`.
    review = {
        "kind": kind,
        "project": project,
        "noLabel": NO_LABEL_PATTERN,
        "classes": list(train_counts.items()),
        "examples": [(name, [_jpeg(pixels, EXAMPLE_SIDE) for pixels in examples_of(name)]) for name in shown],
        "groups": list(by_class.items()),
    }
    script = inline_script("review_choices.js.j2", "review_chooser.js.j2", "review.js.j2")
    return render("review.html.j2", review=review, marker=_marker(kind), summary=summary, **script)


def photo_side(count: int) -> int:
    """Return the longest side, in pixels, at which a page of `count` images stores each of them."""
    side = math.isqrt(PIXELS_PER_PAGE // max(count, 1))
    return min(max(side, SMALLEST_PHOTO_SIDE), LARGEST_PHOTO_SIDE)


def check_page_path(path: Path, kind: Kind) -> None:
    """Raise a UserError if `path` exists, unless it is an earlier review page from the same command."""
    if not _is_page(path, kind):
        check_new(path)


def write_page(path: Path, kind: Kind, html: str, may_replace_any: bool = False) -> None:
    """Write a review page. Unless `may_replace_any`, it overwrites only an earlier page from the same command.

    Overwriting a page loses none of the user's choices, since they are stored in the browser.
    """
    is_replacing = _is_page(path, kind)
    if is_replacing or may_replace_any:
        write_atomically(path, html)
    else:
        write_new(path, html)
    if is_replacing:
        say(f"Replaced the earlier {path}. Your browser keeps the choices that you made on it.")


def _marker(kind: Kind) -> str:
    return f"longtail {kind} review"


def _is_page(path: Path, kind: Kind) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'<meta name="generator" content="{_marker(kind)}">'.encode() in file.read(MARKER_WITHIN_BYTES)


def _jpeg(pixels: np.ndarray, longest_side: int) -> str:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((longest_side, longest_side))
    image.save(file, "JPEG", quality=75)
    return base64.b64encode(file.getvalue()).decode()
