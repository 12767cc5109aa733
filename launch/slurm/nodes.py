"""Querying SLURM for its nodes' CPUs, memory and GPUs, so that a job's default request fits on them."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace

from longtail.common.terminal import say
from longtail.launch.slurm.resources import Resources

# The default memory request. Each rank needs room for the model and for a checkpoint while it is written. Each CPU runs
# a loader worker. The page cache, which holds the data set and the decoded images, also counts against the job's limit.
GB_PER_RANK, GB_PER_CPU = 16, 2
USABLE_MEMORY = 0.9  # Clusters keep some of a node's memory for the system.
SITE_DEFAULT = "default"
MEMORY_OPTIONS = ("--mem=", "--mem ", "--mem-per-")
MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU")


@dataclass(frozen=True)
class NodeType:
    cpus: int
    megabytes: int
    gpus: int  # With `--gpu-type`, only the GPUs of that type count.


def suitable_nodes(resources: Resources) -> list[NodeType]:
    """Return the types of node that could run the job. The list is empty if `sinfo` is missing or fails."""
    if shutil.which("sinfo") is None:
        return []
    partitions = [f"--partition={resources.partition}"] if resources.partition else []
    command = ["sinfo", "--noheader", "--exact", "--format=%P %c %m %G", *partitions]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    in_default, in_others = list[NodeType](), list[NodeType]()
    for partition, cpus, megabytes, devices in re.findall(r"^(\S+) (\d+)\+? (\d+)\+? (.*)$", answer.stdout, re.M):
        listed = re.findall(r"(?:^|,)gpu(?::([^:,(]+))?:(\d+)(?=[,(]|$)", devices.strip())
        gpus = sum(int(count) for kind, count in listed if resources.gpu_type in (None, kind))
        if gpus >= resources.gpus_per_node:
            (in_default if partition.endswith("*") else in_others).append(NodeType(int(cpus), int(megabytes), gpus))
    # sinfo marks the default partition with a star. If that partition has no suitable node, use all partitions.
    return in_default + in_others if partitions else in_default or in_others


def cpus_beside_each_gpu(resources: Resources) -> int | None:
    """Return the fewest CPUs per GPU among the nodes that could run a job with GPUs."""
    return min((max(1, node.cpus // node.gpus) for node in suitable_nodes(resources)), default=None)


def with_memory(resources: Resources) -> Resources:
    """Add a request for memory unless the user made one, since a cluster's own default is often too small.

    The request is capped in proportion to the GPUs. A job with half of a node's GPUs asks for at most half of its
    memory, so that other jobs can still use the remaining GPUs.
    """
    is_given_otherwise = any(line.startswith(MEMORY_OPTIONS) for line in resources.sbatch_options)
    if resources.memory == SITE_DEFAULT:
        return replace(resources, memory=None)
    if resources.memory or is_given_otherwise or any(name in os.environ for name in MEMORY_VARIABLES):
        return resources
    gpus = resources.gpus_per_node
    gigabytes = GB_PER_RANK * max(1, gpus) + GB_PER_CPU * (resources.cpus_per_node or 1)
    for node in suitable_nodes(resources):
        share = gpus / node.gpus if gpus else 1
        gigabytes = min(gigabytes, int(USABLE_MEMORY * share * node.megabytes / 1024))
    if not gigabytes:  # A cluster that does not schedule memory lists 1 MB for each node, and refuses larger requests.
        return resources
    say(f"Asking for {gigabytes} GB of memory on each node. --mem sets another amount.")
    return replace(resources, memory=f"{gigabytes}G")
