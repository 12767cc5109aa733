"""Expanding the shorthands `teacher=RUN` and `unlabelled=FOLDER` into settings of the distillation stages."""

from pathlib import Path

from longtail.common.errors import UserError
from longtail.trainer.config.settings.base import Settings

SHORTHANDS = ("teacher", "unlabelled")


def expand_shorthands(settings: Settings) -> None:
    teacher, images = (settings.pop(key, None) for key in SHORTHANDS)
    stages, recipe = settings["stages"], settings["recipe"]
    students = [stage for stage in stages if isinstance(stage.get("distill"), dict)]
    if (teacher or images) and not students:
        key = "teacher" if teacher else "unlabelled"
        raise UserError(f"{key} is for a recipe that distils, such as student, and {recipe} does not.")
    for stage in students:
        stage["distill"] |= {"teacher": teacher} if teacher else {}
        if "teacher" not in stage["distill"]:
            raise UserError(f"{recipe} learns from a finished run. Give its folder as teacher=RUN.")
    if not images:
        return
    first = students[0]
    if not Path(source := first["distill"]["teacher"]).is_absolute():
        raise UserError("unlabelled images need a finished run to label them. Give its folder as teacher=RUN.")
    action = {"name": "unlabelled", "images": images, "teacher": source}
    stages.insert(
        stages.index(first), {"name": "unlabelled", "action": action, "start": first.get("start", "previous")}
    )
    for stage in students:
        stage["generated"] = "unlabelled"
