"""Converting `run.json`, `results.json` and `examples.json` from earlier formats to the current one."""

import operator
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from longtail.common.files import file_sha256
from longtail.common.formats import check_version
from longtail.data_prep.dataset.class_groups import group_support
from longtail.trainer.config.settings.base import Settings

VERSION = 4
ADDED_TO_RESULTS_IN_3: Settings = {"cpu_seconds": None, "holdout_redrawn_with": None, "correct_at_start": None}
ADDED_TO_RESULTS_IN_3 |= {"taxonomy_checksum": None, "taxonomy": {}, "answers": [], "test_mixes": {}}


def migrated_identity(stored: Settings, file: Path, checksums: Mapping[str, str]) -> Settings:
    """Convert `run.json`. `checksums` holds the current checksum of each external file that the run may use."""
    from longtail.trainer.config.recipe.migrations import migrated_settings

    version = _version(stored, file, "run")
    if version == 1:
        stored = _nested_identity(stored["identity"])
    # Before format 3, a model was identified by its file's SHA-256. Convert that to the checksum in its header.
    if version < 3:
        todays = {file_sha256(Path(name)): checksum for name, checksum in checksums.items() if Path(name).is_file()}
        stored["checksums"] = {name: todays.get(old, old) for name, old in stored["checksums"].items()}
        stored["holdout"] = None
    if version < 4:
        stored["forked_from"] = None
    return stored | {"version": VERSION, "settings": migrated_settings(stored["settings"], version)}


def migrated_results(stored: Settings, file: Path) -> Settings:
    version = _version(stored, file, "results")
    if version == 1:
        stored = stored | _unrecorded_in_format_1(stored)
    if version < 3:
        stored = stored | ADDED_TO_RESULTS_IN_3 | {"calibration": stored["calibration"] | {"temperature": 1.0}}
    return stored | {"version": VERSION}


def migrated_examples(stored: Settings) -> Settings:
    """Convert `examples.json`, which has no version. In format 1 its pictures had no `source`."""
    for row in (*stored["worst"], *stored["confusions"]):
        row["pictures"] = [{"source": ""} | picture for picture in row["pictures"]]
    return stored


def _version(stored: Settings, file: Path, kind: str) -> int:
    """Return the file's format version. Raises TypeError if it is not an integer, which means the file is damaged."""
    return check_version(operator.index(stored["version"]), VERSION, file, kind)


def _nested_identity(flat: Settings) -> Settings:
    """Convert format 1's flat dictionary, which mixed dotted setting keys with the paths of external files."""
    training_images, names = flat.pop("training images"), flat.pop("stages")
    checksums = {key: flat.pop(key) for key in list(flat) if key.startswith("/")}
    settings: Settings = {}
    for dotted, value in flat.items():
        *parents, last = dotted.split(".")
        holder = settings
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = value
    settings["stages"] = [settings["stages"][name] for name in names]
    return {"settings": settings, "checksums": checksums, "imports": {}, "training_images": {"train": training_images}}


def _unrecorded_in_format_1(results: Settings) -> Settings:
    """Return the fields that format 1 lacked. That format always scored every image of the split."""
    counts, scored = (np.array([row[key] for row in results["per_class"]]) for key in ("train_count", "support"))
    support = group_support(counts, scored, **results["groups"])
    return {
        **dict.fromkeys(("top5", "macro_precision", "macro_f1", "predicted_counts", "split_fingerprint")),
        **dict.fromkeys(("forward_passes", "val", "refit")),
        "images": support["all"]["images"],
        "classes_scored": support["all"]["classes_scored"],
        "support": support,
        "left_out": {"trained_on": None, "unknown_class": 0},
        "trained_on_kept": 0,
        "knows_training_images": False,
        "automatic_holdout": False,
        "thresholds": [],
        "by_prior": {name: scores | {"intervals": {}} for name, scores in results["by_prior"].items()},
        "stages": [stage | {"intervals": {}, "images": support["all"]["images"]} for stage in results["stages"]],
    }
