"""Watching a run: lines for people, `metrics.jsonl`, and Accelerate's trackers."""

import json
import time
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from longtail.common.errors import UserError
from longtail.common.files import write_atomically
from longtail.common.terminal import printable, say
from longtail.trainer.settings.base import Settings
from longtail.trainer.settings.schema import Config


def check_trackers(config: Config) -> None:
    for name in config.trackers:
        if name not in map(str, get_available_trackers()):
            raise UserError(f"The tracker {name} is not installed. Run: pip install {name}")


class RunLog:
    """Silent on every process but the main one."""

    def __init__(self, folder: Path, config: Config, is_main: bool) -> None:
        self.folder, self.is_main = folder, is_main
        self._lines: dict[str, list[Settings]] = {}
        self._trackers: list[Any] = []
        for name in config.trackers if is_main else ():
            kind: Any = LOGGER_TYPE_TO_CLASS[name]
            tracker = kind(name, folder) if name == "tensorboard" else kind(folder.resolve().name)
            tracker.start()
            self._trackers.append(tracker)

    def say(self, message: str) -> None:
        if self.is_main:
            say(message)
            with (self.folder / "train.log").open("a", encoding="utf-8") as log:
                log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(message)}\n")

    def set_epochs(self, stage: str, records: list[Settings]) -> None:
        """The file is rewritten from what checkpoints hold, so an epoch that is trained again appears once."""
        self._lines.pop(stage, None)
        before = sum(map(len, self._lines.values()))
        self._lines[stage] = [
            {"stage": stage, "epoch": before + number, "stage_epoch": number, **record}
            for number, record in enumerate(records, start=1)
        ]
        if self.is_main:
            lines = (json.dumps(line) + "\n" for lines in self._lines.values() for line in lines)
            write_atomically(self.folder / "metrics.jsonl", "".join(lines))

    def epoch_ended(self, stage: str, records: list[Settings], total: int) -> None:
        self.set_epochs(stage, records)
        record = records[-1]
        left = round((total - len(records)) * record["seconds"])
        val = (
            f"  val {record['val_top1']:.1f} (balanced {record['val_balanced_top1']:.1f})"
            if "val_top1" in record
            else ""
        )
        self.say(
            f"{stage} {len(records)}/{total}  loss {record['loss']:.4f}  lr {record['lr']:.3g}{val}"
            f"  {record['images_per_s']:,.0f} images/s  {left // 3600}:{left // 60 % 60:02d}:{left % 60:02d} left"
        )
        for tracker in self._trackers:
            values = {key: value for key, value in record.items() if value is not None}
            tracker.log(values, step=self._lines[stage][-1]["epoch"])

    def finished(self, results: Settings) -> None:
        for tracker in self._trackers:
            tracker.log({"top1": results["top1"]})

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()
