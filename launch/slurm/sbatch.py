"""Submitting batch scripts to SLURM."""

import shlex
import shutil
import subprocess
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.files import write_atomically
from longtail.common.terminal import show
from longtail.common.urls import without_secrets
from longtail.launch.slurm.script import LOG, PARTS_SCRIPT, SCRIPT, secret_file


def require_sbatch() -> None:
    if shutil.which("sbatch") is None:
        raise UserError("There is no sbatch here. Run this on the cluster's login node, or add --dry-run.")


def hand_over(
    script: str,
    out: Path,
    url: str = "",
    first: str | None = None,
    after: str = "afterok",
    first_name: str = PARTS_SCRIPT,
) -> None:
    """Write the batch `script` into `out`, submit it, and print how to follow its log.

    Args:
        url: The data set's URL. If it contains a password or token, it is stored in a private file for the jobs.
        first: The script of a job that must run before `script`. It is an array, unless it has another `first_name`.
        after: The SLURM dependency of `script` on that job, "afterok" or "afterany".
    """
    secret = secret_file(out)
    if without_secrets(url) != url:
        secret.parent.mkdir(parents=True, exist_ok=True)
        secret.parent.chmod(0o700)
        write_atomically(secret, url)
        secret.chmod(0o600)
    scripts = {first_name: first, SCRIPT: script} if first else {SCRIPT: script}
    job_ids: list[str] = []
    for name, text in scripts.items():
        write_atomically(out / name, text)
        waiting = [f"--dependency={after}:{job_ids[0]}", "--kill-on-invalid-dep=yes"] if job_ids else []
        # sbatch runs in `out`, so that no path has to be quoted in an #SBATCH line.
        answer = subprocess.run(["sbatch", "--parsable", *waiting, name], cwd=out, capture_output=True, text=True)
        if answer.returncode:
            if job_ids:
                subprocess.run(["scancel", *job_ids], check=False)
            # Clean up, so that a corrected command can use the folder.
            for file in (*(out / name for name in scripts), secret):
                file.unlink(missing_ok=True)
            raise UserError(f"SLURM refused the job, whose script --dry-run shows: {answer.stderr.strip()}")
        job_ids.append(answer.stdout.strip().splitlines()[-1].partition(";")[0])

    folder = shlex.quote(str(out))
    is_array = PARTS_SCRIPT in scripts
    order = f" to run after {'the array' if is_array else 'job'} {job_ids[0]}" if first else ""
    show(f"Submitted job {job_ids[-1]}{order}")
    show(f"Follow it:  tail -F {folder}/{LOG}" + (f" {folder}/part-0.log" if is_array else ""))
    show(f"Stop it:    scancel {' '.join(job_ids)}")
