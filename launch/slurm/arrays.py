"""Submitting a command as a SLURM array, with one `--part I/N` per job, followed by a job that merges the parts."""

import re
from collections.abc import Sequence
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.urls import is_url, without_secrets
from longtail.launch.slurm.nodes import with_memory
from longtail.launch.slurm.resources import Resources
from longtail.launch.slurm.sbatch import hand_over, require_sbatch
from longtail.launch.slurm.script import batch_script

COMMAND_LINE = "longtail.launch.cli"
_URL_ARGUMENT = re.compile(r"(--[\w-]+=)?([A-Za-z][\w+.-]+://.*)", re.DOTALL)


def logs_folder(out: str) -> Path:
    """Return the folder for scripts and logs.

    It is next to `out` and not inside it, because `out` may be a file, a URL, or a data set that others will use.
    """
    if is_url(out):
        return Path(without_secrets(out).rstrip("/").rpartition("/")[2] + ".slurm")
    return Path(f"{Path(out).resolve()}.slurm")


def submit_command(
    words: Sequence[str], parts: int, folder: Path, resources: Resources, dry_run: bool, at_once: int | None = None
) -> None:
    """Submit `longtail WORDS`, with its scripts and logs in `folder`.

    The command must be able to resume after being killed.
    """
    urls = {word: match[2] for word in words if (match := _URL_ARGUMENT.fullmatch(word))}
    secrets = {url for url in urls.values() if without_secrets(url) != url}
    if len(secrets) > 1:
        raise UserError(
            "A job can keep the password or token of one URL only. Give the others' by their store's login."
        )
    public = [without_secrets(word) if word in urls else word for word in words]
    resources = with_memory(resources)
    array = batch_script(resources, COMMAND_LINE, public, folder, None, bool(secrets), parts, at_once)
    join = batch_script(resources, COMMAND_LINE, public, folder, None, bool(secrets))
    if dry_run:
        print(array, join, sep="\n", end="")
        return
    require_sbatch()
    folder.mkdir(parents=True, exist_ok=True)
    hand_over(join, folder, "".join(secrets), array)
