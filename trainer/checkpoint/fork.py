"""Forking: a new run continues from another run's checkpoint, with some settings changed.

The new folder gets copies of everything that it needs, and then resumes like any other run. The original run is never
modified.
"""

import shutil
from fnmatch import fnmatchcase
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.files import UNFINISHED_SUFFIX, write_atomically
from longtail.common.terminal import say
from longtail.trainer.checkpoint.identity import (
    IDENTITY,
    Changes,
    ForkOrigin,
    Identity,
    changed_settings,
    read_identity,
    write_identity,
)
from longtail.trainer.checkpoint.manager import Checkpoint, CheckpointManager, Progress, read_progress
from longtail.trainer.checkpoint.run_dir import CONFIG, DIFFERENCES_SHOWN, check_unused
from longtail.trainer.config.recipe.model_paths import BORROWED
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.evaluation.selection import RECORD_FILES
from longtail.trainer.model.checkpoint_layout import checkpoint_files, run_folder, stage_number
from longtail.trainer.model.files import is_checkpoint, read_latest
from longtail.trainer.optim.state import without_group_setting

# The copied files stay in this subfolder until the new run's `run.json` has been written.
COPIES = f".fork{UNFINISHED_SUFFIX}"
# Stages inherit these settings from the run, so changes to them are checked per stage.
INHERITED = ("epochs", "lr", "schedule.*", "optimizer.*", "augment.*")
OPEN_IN_RUN = ("seed", "precision", "sync_bn", "refit", "the module *", *INHERITED)
# The settings that a fork may change in a stage that has already started. They affect neither the shapes of a
# checkpoint's tensors nor the meaning of its step count.
OPEN_IN_STAGE = (
    *("epochs", "clock_length", "lr", "schedule.*", "augment.*", "views.*", "distill.alpha", "distill.temperature"),
    *("optimizer.clip_norm", "optimizer.weight_decay", "optimizer.sam"),
)


def check_fork(source: Path, folder: Path, wanted: Identity) -> ForkOrigin | None:
    """Check a fork, and return the checkpoint it would start from. Return None if `folder` is already that fork.

    Raises:
        UserError: The folder holds something else, or `wanted` changes a setting that a fork cannot change.
    """
    if (folder / IDENTITY).is_file():
        origin = read_identity(folder).forked_from
        if origin is None or origin.source != str(source.resolve()):
            raise UserError(
                f"{folder} holds a run that was not forked from {source}. Give a new folder as --out, or leave out "
                "--fork to continue that run."
            )
        return None
    check_unused(folder, "a longtail run")
    return read_latest(source, lambda file: _origin(source, file, read_progress(file), wanted), _checkpoints)


def fork_run(source: Path, folder: Path, recipe: Recipe, wanted: Identity) -> None:
    """Make the unused `folder` a run that continues from `source`. The caller holds the folder's lock."""
    file, checkpoint = read_latest(source, lambda file: (file, Checkpoint.load(file)), _checkpoints)
    origin, first_run = _origin(source, file, checkpoint.progress, wanted), run_folder(file)
    # The stage may have ended at this checkpoint. Clear its scores, so that it resumes for the added epochs.
    if f"stages.{origin.stage}.epochs" in origin.changes:
        checkpoint.progress.scores, checkpoint.progress.scored_on = None, ""
    if f"stages.{origin.stage}.optimizer.weight_decay" in origin.changes:
        checkpoint.optimizer = without_group_setting(checkpoint.optimizer, "weight_decay")

    copies, names = folder / COPIES, [stage.name for stage in recipe.stages]
    shutil.rmtree(copies, ignore_errors=True)
    copies.mkdir()
    write_atomically(copies / CONFIG, recipe.to_yaml())
    theirs, own = CheckpointManager(first_run, names), CheckpointManager(copies, names)
    own.save(origin.stage, checkpoint)
    for name in names[: names.index(origin.stage)]:
        shutil.copyfile(theirs.stage_end_path(name), own.stage_end_path(name))
    for name in names[: names.index(origin.stage) + 1]:
        _copy_folder(first_run / "generated" / name, copies / "generated" / name)
    for record in first_run.glob(RECORD_FILES):
        shutil.copyfile(record, copies / record.name)
    _copy_folder(first_run / BORROWED, folder / BORROWED)

    stored = read_identity(first_run)
    settings = wanted.settings | {"redraw_holdout": stored.settings["redraw_holdout"]}
    kept = {"settings": settings, "holdout": stored.holdout, "minutes": stored.minutes, "forked_from": origin}
    write_identity(folder, wanted.model_copy(update=kept))
    say(str(origin))


def move_copies_into_place(folder: Path) -> None:
    """Finish a fork, by moving the copied files into the run's folder.

    Every start of a run calls this, so a fork that was killed halfway never trains from scratch.
    """
    if (copies := folder / COPIES).is_dir() and (folder / IDENTITY).is_file():
        for entry in list(copies.iterdir()):
            entry.replace(folder / entry.name)
        copies.rmdir()


def _checkpoints(source: Path) -> list[Path]:
    """Return the candidate checkpoints for `--fork source`, the latest first."""
    if not source.exists():
        raise UserError(f"--fork {source} does not exist.")
    if not (run_folder(source) / IDENTITY).is_file() or (source.is_file() and not is_checkpoint(source)):
        raise UserError(f"--fork takes a run's folder, or a file in its checkpoints folder, and {source} is neither.")
    if not (files := [source] if source.is_file() else checkpoint_files(source)):
        raise UserError(f"{source} has no checkpoint to fork from. If it has a model, train on with start={source}.")
    return files


def _origin(source: Path, file: Path, progress: Progress, wanted: Identity) -> ForkOrigin:
    """Describe a fork from the checkpoint `file`, or raise a UserError that lists the changes that are not allowed."""
    stored = read_identity(run_folder(file), wanted.checksums)
    begun = [stage.name for stage in stored.stages()][: stage_number(file)]
    changes = changed_settings(stored, wanted)
    if [stage.name for stage in wanted.stages()][: len(begun)] != begun:
        refusals = [f"stages: a fork must begin with {', '.join(begun)}"]
    else:
        refusals = _refusals(changes, begun, progress)
    if refusals:
        listing = "".join(f"  {line}\n" for line in refusals[:DIFFERENCES_SHOWN])
        raise UserError(
            f"A fork from {file} cannot make these changes:\n{listing}Give that run's own command, with only the "
            f"changes added. To change more, fork from an earlier checkpoint, or begin anew with start={file}."
        )
    return ForkOrigin(
        source=str(source.resolve()), file=file.name, stage=begun[-1], step=progress.step, changes=changes
    )


def _refusals(changes: Changes, begun: list[str], progress: Progress) -> list[str]:
    """Return a line for each changed setting that is incompatible with the checkpoint, or would have no effect."""
    current = begun[-1]
    goes_on = progress.scores is None or f"stages.{current}.epochs" in changes
    ended = begun[:-1] if goes_on else begun
    in_stages = {key: key.split(".", 2)[1:] for key in changes if key.startswith("stages.")}
    takes_effect = {setting for stage, setting in in_stages.values() if stage not in ended}
    lines = []
    for key, (old, new) in changes.items():
        stage, setting = in_stages.get(key, (None, key))
        if key == "stages" or (stage and stage not in begun):
            continue
        line = f"{key}: {old} there, {new} now"
        if not (_matches(setting, OPEN_IN_STAGE if stage else OPEN_IN_RUN) or _is_edited_code(old, new)):
            lines.append(line)
        elif stage in ended and setting == "epochs":
            lines.append(f"{line}, but that stage has ended. Lengthen this one with stages.{current}.epochs=N")
        elif stage in ended and setting not in takes_effect:
            lines.append(f"{line}, but that stage has ended")
        elif stage and setting == "epochs" and new <= len(progress.epochs):
            lines.append(f"{line}, but {len(progress.epochs)} are done already")
    return lines


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _is_edited_code(old: object, new: object) -> bool:
    """Return whether both values name the same user-defined component, and differ only in its file's checksum."""
    name = str(old).partition(" with checksum ")[0]
    return ".py:" in name and name == str(new).partition(" with checksum ")[0]


def _copy_folder(source: Path, target: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, target, copy_function=shutil.copyfile, dirs_exist_ok=True)
