"""Printing to the terminal. Results go to standard output, and everything else goes to standard error."""

import io
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, suppress
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from longtail.common.errors import UserError
from longtail.common.urls import without_secrets

PIPE_WIDTH = 10_000  # so wide that no table is wrapped or cut when the output is a file
FIRST_LINE_AFTER = 10  # seconds to wait before printing the first progress line to a log
SECONDS_BETWEEN_LINES = 60


def printable(text: str) -> str:
    """Remove the secrets from URLs in `text`, and escape control characters so that they cannot affect the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in without_secrets(text))


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


class _PrefixedLines(io.TextIOBase):
    def __init__(self, prefix: str) -> None:
        self._prefix, self._stream, self._begun = printable(prefix), sys.stderr, ""

    def write(self, text: str) -> int:
        *lines, self._begun = (self._begun + text).split("\n")
        with suppress(BrokenPipeError):  # A worker whose parent has died must still be able to save its checkpoint.
            self._stream.write("".join(f"{self._prefix}{line}\n" for line in lines))
            self._stream.flush()
        return len(text)


def prefixed(prefix: str) -> AbstractContextManager[Any]:
    """Prefix each line written to standard error in this block, to tell apart processes that share a terminal."""
    return redirect_stderr(_PrefixedLines(prefix))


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


def _count_and_rate(done: float, total: float | None, rate: float | None) -> str:
    count = f"{min(done, total):,.0f}/{total:,.0f}" if total else f"{done:,.0f}"
    return f"{count} images, {rate:,.{0 if rate >= 10 else 1}f}/s" if rate else f"{count} images"


class _CountAndRate(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(_count_and_rate(task.completed, task.total, task.speed))


class _Remark(ProgressColumn):
    def __init__(self, remark: Callable[[], str]) -> None:
        super().__init__()
        self._remark = remark

    def render(self, task: Task) -> Text:
        return Text(self._remark())


class _ProgressLines:
    """Reports progress as lines, for a log file or a pipe. Work that ends quickly prints nothing."""

    def __init__(self, title: str, total: int | None, done: int, remark: Callable[[], str]) -> None:
        self._remark = remark
        self.title, self.total, self.done, self._done_before = title, total, done, done
        self._started = time.monotonic()
        self._due = self._started + FIRST_LINE_AFTER

    def __call__(self, count: int) -> None:
        self.done += count
        if (now := time.monotonic()) >= self._due and count:
            self._due = now + SECONDS_BETWEEN_LINES
            rate = (self.done - self._done_before) / (now - self._started)
            line = f"{self.title}: {_count_and_rate(self.done, self.total, rate)}"
            if self.total:
                line += f", {timedelta(seconds=round(max(0, self.total - self.done) / rate))} left"
            say(", ".join(filter(None, [line, self._remark()])))


@contextmanager
def progress(
    title: str, total: int | None, done: int = 0, visible: bool = True, remark: Callable[[], str] = str
) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on a terminal, or print one line a minute if the output is not a terminal.

    The context yields a function. Call it with the number of images that have just been finished.
    """
    if not (visible and sys.stderr.isatty()):
        yield _ProgressLines(title, total, done, remark) if visible else lambda count: None
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), _CountAndRate(), TimeRemainingColumn())
    with Progress(
        *columns, _Remark(remark), console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(printable(title), total=total, completed=done)
        yield lambda count: bar.advance(task, count)


def explain(error: UserError | OSError) -> str:
    if isinstance(error, OSError) and error.strerror:
        return without_secrets(f"{error.filename}: {error.strerror}") if error.filename else error.strerror
    return without_secrets(str(error).strip())
