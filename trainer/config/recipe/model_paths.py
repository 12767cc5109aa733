"""Redirecting the paths of a recipe's starting model and teachers to the copies in the run's folder."""

from pathlib import Path
from typing import Any

from longtail.common.files import digest

BORROWED = "borrowed-models"
MODEL_KEYS = ("start", "pretrained", "teacher")


def borrowed_folder(run: Path, source: str) -> Path:
    """Return the folder in which `run` keeps its copy of the model at the absolute path `source`."""
    return run.resolve() / BORROWED / digest(source)


def with_borrowed_models(settings: Any, run: Path, key: str = "") -> Any:
    """Return the settings with each model's path replaced by the run's copy of that model, if it has one."""
    if isinstance(settings, dict):
        return {name: with_borrowed_models(value, run, name) for name, value in settings.items()}
    if isinstance(settings, list):
        return [with_borrowed_models(item, run) for item in settings]
    if key in MODEL_KEYS and isinstance(settings, str) and borrowed_folder(run, settings).is_dir():
        return str(borrowed_folder(run, settings))
    return settings
