"""Two tables about several runs: how far each has come, and the settings in which they differ."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from longtail.common.terminal import show_table
from longtail.common.text import duration
from longtail.trainer.checkpoint.identity import IDENTITY, read_identity
from longtail.trainer.checkpoint.run_dir import CONFIG
from longtail.trainer.config.recipe.documents import flattened, read_document
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.report.formatting import SCORE_TITLES, percent

SCORES_SHOWN = ("top1", "balanced_top1", "tail")


class TextTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int  # The number of leading columns that hold text, not numbers.

    def show(self) -> None:
        show_table(self.header, self.rows, self.text_columns)


def status_table(statuses: Sequence[Mapping[str, Any]], title: str = "") -> TextTable:
    """Lay out what `longtail.status` returns. Columns that are empty for every run are left out."""
    rows = [_status_cells(status) for status in statuses]
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    text_columns = len({"run", "state", "stage"} & set(header))
    return TextTable(title, header, [[row[column] for column in header] for row in rows], text_columns)


def _status_cells(status: Mapping[str, Any]) -> dict[str, str]:
    scores, loss, seconds = status["scores"] or {}, status["loss"], status["seconds_left"]
    is_unfinished = status["state"] != "finished"
    return {
        "run": status["run"],
        "state": status["state"],
        "stage": (status["stage"] or "") if is_unfinished else "",
        "step": f"{status['step']:,}/{status['steps']:,}" if is_unfinished and status["steps"] else "",
        "loss": "" if loss is None else f"{loss:.4g}",
        "scored on": f"{scores['images']:,} {scores['split']}" if scores.get("images") else "",
        **{SCORE_TITLES[key]: "" if scores.get(key) is None else percent(scores[key]) for key in SCORES_SHOWN},
        "left": "" if seconds is None else duration(seconds),
        "job": status["slurm_job"] or "",
    }


def settings_table(runs: Sequence[Path]) -> TextTable | None:
    """List each run's values of the settings that differ, or return None if none do.

    A stage's settings are compared only among the runs that have a stage of that name.
    """
    settings = {run: _settings(run) for run in runs if (run / CONFIG).is_file()}
    words: dict[Path, list[str]] = {run: [] for run in settings}
    for key in dict.fromkeys(key for own in settings.values() for key in own):
        stage = key.split(".")[1] if key.startswith("stages.") else None
        values = {run: own.get(key) for run, own in settings.items() if stage is None or stage in own["stages"]}
        texts = {run: _text(value) for run, value in values.items()}
        if len(set(texts.values())) > 1:
            for run in (run for run in texts if key in settings[run]):
                words[run].append(f"{key}={texts[run]}")
    if not any(words.values()):
        return None
    return TextTable("Settings", ["run", "settings that differ"], [[str(r), " ".join(words[r])] for r in words], 2)


def _settings(run: Path) -> Settings:
    """Return the run's settings by dotted key, with the names of its stages and the checkpoint that it forked from."""
    from longtail.trainer.config.recipe.migrations import migrated_recipe  # This imports torch, which `status` avoids.

    document = migrated_recipe(read_document(run / CONFIG), run / CONFIG)
    document.pop("description", None)
    settings = {"stages": [stage["name"] for stage in document["stages"]]} | flattened(document)
    if (run / IDENTITY).is_file() and (origin := read_identity(run).forked_from):
        settings["forked_from"] = f"{origin.source}@{origin.stage}:{origin.step}"
    return settings


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
