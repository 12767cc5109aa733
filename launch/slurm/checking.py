"""Submitting a check as two jobs: one on all the nodes, and then `longtail check` on one of them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from longtail.common.terminal import show
from longtail.common.urls import without_secrets
from longtail.data_prep.storage.staging import checked_manifest
from longtail.launch.check.results import Outcome, read_check
from longtail.launch.check.steps import STEPS, chosen_steps
from longtail.launch.check.supervisor import WORKER
from longtail.launch.options import as_arguments
from longtail.launch.slurm.arrays import COMMAND_LINE
from longtail.launch.slurm.nodes import cpus_beside_each_gpu, with_memory
from longtail.launch.slurm.resources import Resources
from longtail.launch.slurm.sbatch import hand_over, require_sbatch
from longtail.launch.slurm.script import batch_script
from longtail.trainer.checkpoint.run_dir import check_unused

RESULTS, NODES_SCRIPT = "check.json", "nodes.sbatch"
CPUS_PER_GPU = 12  # This is about what `submit` asks for on iNaturalist's original photos.


def submit_checks(
    out: Path, resources: Resources, data: str | None, only: Sequence[str], minutes: float, dry_run: bool
) -> None:
    file = out.resolve() / RESULTS
    if not file.exists():
        check_unused(out, "a check")
    results, on_nodes = read_check(file), [name for name in chosen_steps(only) if STEPS[name].place == "nodes"]
    if data:
        checked_manifest(data)
    if resources.gpus_per_node and not resources.cpus_per_node:
        cpus = min(CPUS_PER_GPU, cpus_beside_each_gpu(resources) or CPUS_PER_GPU)
        resources = replace(resources, cpus_per_node=cpus * resources.gpus_per_node)
    resources = with_memory(resources)

    # Disable requeueing, or the first job would be requeued for the very faults that it is meant to report.
    once = replace(resources, max_requeues=0)
    arguments = [str(file), str(file.with_name("scratch")), *on_nodes]
    first = batch_script(once, WORKER, arguments, out, RESULTS, name=NODES_SCRIPT) if on_nodes else None
    public = data and without_secrets(data)
    words = ["check", *as_arguments({"out": file, "minutes": minutes, "data": public, "only": list(only)})]
    second = batch_script(replace(resources, nodes=1), COMMAND_LINE, words, out, None, has_secret=public != data)
    if dry_run:
        print(*filter(None, [first, second]), sep="\n", end="")
        return
    require_sbatch()
    results.steps |= {name: Outcome() for name in on_nodes}
    results.write(file)
    hand_over(second, out, data or "", first, after="afterany", first_name=NODES_SCRIPT)
    show(f"Its results: {file}")
