"""A picture of what CAM generation did: for a few rare classes, a source, its heat map and the results."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from longtail.common.files import atomic_writer

CELL = 180
CAPTION = 22


def write_cam_picture(path: Path, rows: list[tuple[str, np.ndarray, np.ndarray, np.ndarray]]) -> None:
    from matplotlib import colormaps

    columns = 2 + max(len(results) for *_, results in rows)
    sheet = Image.new("RGB", (columns * CELL, len(rows) * (CELL + CAPTION)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for row, (name, pixels, heat, results) in enumerate(rows):
        overlay = (0.4 * pixels + 0.6 * 255 * colormaps["inferno"](heat)[..., :3]).astype(np.uint8)
        cells = [(name[:22], pixels), ("heat map", overlay), *(("generated", result) for result in results)]
        for column, (caption, cell) in enumerate(cells):
            left, top = column * CELL + 2, row * (CELL + CAPTION)
            pen.text((left, top + 4), caption, "black", font)
            sheet.paste(ImageOps.contain(Image.fromarray(cell), (CELL - 4, CELL - 4)), (left, top + CAPTION))
    with atomic_writer(path) as file:
        sheet.save(file, "PNG")
