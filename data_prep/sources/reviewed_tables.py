"""Reads the table that users save from the review page of `longtail suggest`.

It is a label file with two extra columns: each image's id, and whether to leave the image out.
"""

from collections.abc import Callable
from dataclasses import replace

from longtail.common.errors import UserError
from longtail.common.text import counted
from longtail.data_prep.dataset.decisions import ImageDecision
from longtail.data_prep.images.identity import UNKNOWN, id_text
from longtail.data_prep.sources.catalog import Catalog
from longtail.data_prep.sources.corrections import ID_TITLE, id_in, is_ticked
from longtail.data_prep.sources.tables.table import Table, title_key


def read_reviewed(table: Table, read_labels: Callable[[Table], Catalog]) -> Catalog:
    """Read a label file by calling `read_labels`, after handling any columns that a review page added.

    Rows marked `remove` are recorded as decisions to remove those images, and are not passed to `read_labels`.
    """
    id_columns, remove_columns = table.titled(title_key(ID_TITLE)), table.titled("remove")
    if not id_columns and not (remove_columns and list(map(title_key, table.titles)) == ["path", "label", "remove"]):
        return read_labels(table)
    places = [f"{table.name}, {table.place(row)}" for row in range(len(table))]

    def cells(columns: list[int]) -> list[tuple[str, str]]:
        return list(zip(table.columns[columns[0]] if columns else [""] * len(table), places, strict=True))

    ids = [id_in(cell, place) for cell, place in cells(id_columns)]
    is_left_out = [is_ticked(cell, "remove", place) for cell, place in cells(remove_columns)]
    labelled = [row for row in range(len(table)) if not is_left_out[row]]
    others = [at for at in range(len(table.columns)) if at not in (*id_columns, *remove_columns)]
    if labelled:
        columns = (list(table.columns[at]) for at in others)
        catalog = read_labels(
            replace(
                table,
                titles=[table.titles[at] for at in others],
                columns=[[column[row] for row in labelled] for column in columns],
                numbers=[table.numbers[row] for row in labelled],
            )
        )
    else:
        catalog = Catalog([])
    reviewed = frozenset(ids[row] for row in labelled)
    if UNKNOWN not in reviewed:
        catalog.entries = [entry._replace(reviewed_ids=reviewed) for entry in catalog.entries]
    for row in range(len(table)):
        if is_left_out[row] and ids[row] != UNKNOWN and ids[row] in reviewed:
            raise UserError(f"{places[row]} leaves out an image that another row labels. Keep one of the two rows.")
        if is_left_out[row] and ids[row] != UNKNOWN:
            # The decision's key is the image id, so reading the same table twice does not record the removal twice.
            catalog.decisions.append(ImageDecision(action="remove", key=id_text(ids[row]), image_id=ids[row]))
    if any(is_left_out):
        catalog.notes.append(f"The table leaves out {counted(sum(is_left_out), 'image')}.")
    return catalog
