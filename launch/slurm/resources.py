"""What a job asks SLURM for. The `submit` commands take their options and help from this class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from longtail.launch.options import Count, Range, ZeroStage

GpuCount = Annotated[int, Range(0)]


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The machines, limits and setup of one SLURM job.

    Args:
        nodes: The number of nodes for each job.
        gpus_per_node: The number of GPUs on each node, with one rank on each. 0 gives one CPU process on each node.
        gpu_type: The type of GPU, as `sinfo --format=%G` names it, such as a100.
        time: The time limit of each attempt. The job requeues itself until it is done.
        cpus_per_node: The number of CPUs on each node. Default: enough to decode as fast as the GPUs train.
        memory: The memory for each node, such as 200G. The word "default" leaves it to the cluster. If omitted: 16 GB
            for each rank and 2 GB for each CPU, up to the job's share of a node.
        partition: The SLURM partition to run in.
        account: The SLURM account to charge.
        qos: The SLURM quality of service.
        sbatch: A further #SBATCH option. May be repeated.
        srun: An option for srun, such as --srun=--cpu-bind=none. May be repeated.
        wrap: A command prefix that Python is started through on each node, such as 'apptainer exec --nv IMAGE'.
        max_requeues: The maximum number of times that the job is requeued. Default: 500, or 10 for shard and predict.
        setup: A shell line to run first, such as 'module load cuda'. May be repeated.
        zero: Use DeepSpeed with this ZeRO stage, 1 or 2.
        stage: Copy the set to each node's disk, if there is room.
    """

    nodes: Count = 1
    gpus_per_node: GpuCount
    gpu_type: str | None = None
    time: str = "4:00:00"
    cpus_per_node: Count | None = None
    memory: str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    sbatch: Sequence[str] = ()
    srun: Sequence[str] = ()
    wrap: str | None = None
    max_requeues: Annotated[int, Range(0)] | None = None
    setup: Sequence[str] = ()
    zero: ZeroStage | None = None
    stage: bool = True

    @property
    def processes(self) -> int:
        return self.nodes * max(1, self.gpus_per_node)

    @property
    def sbatch_options(self) -> list[str]:
        """The user's extra `--sbatch` options, with any leading "#SBATCH" removed."""
        return [line.removeprefix("#SBATCH").strip() for line in self.sbatch]
