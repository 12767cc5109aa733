"""A run's log goes to the terminal, `train.log`, `metrics.jsonl` and the trackers."""

import json
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from longtail.common.errors import require_extra
from longtail.common.files import write_atomically
from longtail.common.terminal import printable, say
from longtail.trainer.config.recipe.documents import flattened
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.report.formatting import score_line
from longtail.trainer.tracking.background import TrackerFeed
from longtail.trainer.tracking.status_files import METRICS

LOG = "train.log"


def check_trackers(config: Config) -> None:
    for name in config.trackers:
        require_extra(name, name)


def say_from_any_rank(folder: Path, message: str) -> None:
    """Log a message from any rank, for when rank 0 may be stuck. If `train.log` does not exist yet, only print it."""
    say(message)
    if (folder / LOG).exists():
        _append(folder, message)


def _append(folder: Path, message: str) -> None:
    with (folder / LOG).open("a", encoding="utf-8") as log:
        log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(message)}\n")


class RunLog:
    """Writes a run's messages and metrics on rank 0, and does nothing on other ranks."""

    def __init__(self, folder: Path, config: Config, is_main: bool) -> None:
        self.folder, self.is_main = folder, is_main
        self._lines: dict[str, list[Settings]] = {}
        self._settings = config.model_dump(mode="json", exclude_none=True) if config.trackers else {}
        self._feeds: list[TrackerFeed] = []
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for name in dict.fromkeys(config.trackers) if is_main else ():
                settings = flattened(self._settings | {"stages": dict(enumerate(self._settings["stages"]))})
                self._feeds.append(TrackerFeed(name, folder, settings, self.say))
            on_failure.pop_all()

    def say(self, message: str) -> None:
        if self.is_main:
            say(message)
            _append(self.folder, message)

    def set_epochs(self, stage: str, records: list[Settings]) -> None:
        """Replace a stage's epoch records, and rewrite `metrics.jsonl`.

        Rewriting instead of appending means that an epoch that is repeated after a crash appears only once.
        """
        self._lines.pop(stage, None)
        before = sum(map(len, self._lines.values()))
        self._lines[stage] = [
            {"stage": stage, "epoch": before + number, "stage_epoch": number, **record}
            for number, record in enumerate(records, start=1)
        ]
        if self.is_main:
            lines = (json.dumps(line) + "\n" for line in self._all_lines())
            write_atomically(self.folder / METRICS, "".join(lines))

    def epoch_ended(self, stage: str, records: list[Settings], total: int) -> None:
        self.set_epochs(stage, records)
        record = records[-1]
        left = round((total - len(records)) * record["seconds"])
        val = f"  val {score_line(record, 'val_')}" if "val_top1" in record else ""
        self.say(
            f"{stage} {len(records)}/{total}  loss {record['loss']:.4f}  lr {record['lr']:.3g}{val}"
            f"  {record['images_per_s']:,.0f} images/s  {left // 3600}:{left // 60 % 60:02d}:{left % 60:02d} left"
        )
        for feed in self._feeds:
            feed.update(self._all_lines())

    def steps_ended(self, stage: str, step: int, reading: dict[str, float]) -> None:
        for feed in self._feeds:
            feed.add_step(stage, step, reading)

    def finished(self, results: Mapping[str, Any]) -> None:
        """Send the trackers the scalar values of `results.json`, under the prefix `final/`."""
        unlisted = {key: value for key, value in results.items() if key not in ("version", *self._settings)}
        for feed in self._feeds:
            feed.update(self._all_lines(), flattened(unlisted, "final/"))

    def close(self) -> None:
        while self._feeds:
            self._feeds.pop().close()

    def _all_lines(self) -> list[Settings]:
        return [line for lines in self._lines.values() for line in lines]
