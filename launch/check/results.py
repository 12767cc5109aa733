"""The results file of `longtail check`. It is rewritten after each result, so a crash loses nothing."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from longtail.common.errors import UserError
from longtail.common.files import write_atomically
from longtail.common.terminal import show

Status = Literal["not run", "unfinished", "passed", "failed", "skipped"]
ERROR_LINES_SHOWN = 20


class CheckFailed(Exception):
    """A step's result is wrong. All ranks raise this together, so they can go on to the next step."""


class Outcome(BaseModel):
    """What one step found. Its `note` says why it failed or was skipped."""

    status: Status = "not run"
    seconds: float = 0
    note: str = ""
    figures: dict[str, float | str] = {}
    advice: list[str] = []

    def show(self, name: str) -> None:
        reason = f" ({self.note})" if self.status == "skipped" else ""
        lines = [f"{name}: {self.status}{reason}"]
        for title, value in self.figures.items():
            lines.append(f"  {title}: {value if isinstance(value, str) else format(value, ',g')}")
        if self.status == "failed":
            lines += [f"  {line}" for line in self.note.splitlines()[-ERROR_LINES_SHOWN:]]
        show("\n".join(lines))


class CheckResults(BaseModel):
    longtail_check: Literal[1]  # The file's format version. The key also distinguishes this file from other JSON.
    machine: dict[str, str] = {}
    steps: dict[str, Outcome] = {}

    def write(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, self.model_dump_json(indent=1, exclude_defaults=True) + "\n")


def read_check(file: Path) -> CheckResults:
    """Return the results so far, which are empty if there is no such file yet."""
    if not file.exists():
        return CheckResults(longtail_check=1)
    try:
        return CheckResults.model_validate_json(file.read_bytes())
    except ValidationError:
        raise UserError(f"{file} is not the result of a check by this version. Give another --out.") from None


def record(file: Path, name: str, outcome: Outcome) -> None:
    results = read_check(file)
    results.steps[name] = outcome
    results.write(file)
