"""A canonical dump of the settings that determine a run's weights.

Comparing two dumps decides whether a command may resume a run, and whether `compare` can train two runs' common epochs
only once. A dump has every setting except those in `Execution` and `Reporting`. External files are represented by their
checksums.
"""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from longtail.trainer.config.recipe.stages import Stage
from longtail.trainer.config.settings import user_code
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.components import build_component
from longtail.trainer.config.settings.schema import Config, Execution, Reporting
from longtail.trainer.model.files import MODEL
from longtail.trainer.model.structures import Structure

Checksums = Mapping[str, str]  # keyed by a file's path, or by the name of an object passed from Python


def run_dump(config: Config, checksums: Checksums) -> Settings:
    """Return the run-wide settings, without the stages."""
    left_out = {"stages", *Execution.model_fields, *Reporting.model_fields}
    values = {key: value for key, value in config if key not in left_out}
    return _canonical(values | {"network": build_component(Structure, config.network, "network")}, checksums)


def stage_dump(stage: Stage, checksums: Checksums) -> Settings:
    """Return a stage's settings, including those that it inherits. Other stages are referred to by name."""
    return _canonical({field.name: getattr(stage, field.name) for field in fields(stage)}, checksums)


def _canonical(value: Any, checksums: Checksums) -> Any:
    if isinstance(value, Stage):
        return value.name
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json")
    if isinstance(value, dict):
        return {key: _canonical(item, checksums) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item, checksums) for item in value]
    return _by_content(str(value), checksums) if isinstance(value, str | Path) else value


def _by_content(text: str, checksums: Checksums) -> str:
    if file := user_code.file_of(text):
        return f"{Path(text).name} with checksum {checksums.get(str(file), '')[:16]}"
    # the name of an object passed from Python already ends with its checksum
    if text.startswith(user_code.OBJECT_PREFIX):
        return text
    checksum = checksums.get(text) or checksums.get(f"{text}/{MODEL}", "")
    return f"a file with checksum {checksum[:16]}" if checksum else text
