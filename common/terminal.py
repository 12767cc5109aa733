"""What the commands print. Results go to standard output, everything else to standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from longtail.common.errors import UserError

PIPE_WIDTH = 10_000  # nothing is wrapped or cut short in a file


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelt out, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def show(message: str) -> None:
    print(printable(message), flush=True)


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    table = Table(box=None, pad_edge=False)
    for position, title in enumerate(header):
        table.add_column(Text(title), justify="left" if position < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else PIPE_WIDTH).print(table)


class _CountAndRate(ProgressColumn):
    def render(self, task: Task) -> Text:
        rate = f", {task.speed:,.0f}/s" if task.speed else ""
        return Text(f"{task.completed:,.0f}/{task.total:,.0f} images{rate}")


@contextmanager
def progress(title: str, total: int, done: int = 0, visible: bool = True) -> Iterator[Callable[[int], None]]:
    """A bar of images, with rate and time left, on a terminal only. Yields the function that advances it."""
    if not (visible and sys.stderr.isatty()):
        yield lambda count: None
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), _CountAndRate(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(title), total=total, completed=done)
        yield lambda count: bar.advance(task, count)


def explain(error: UserError | OSError) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error).strip()
