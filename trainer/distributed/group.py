"""The process group of a run, and its collectives."""

import atexit
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import patch_environment
from torch import Tensor, nn

from longtail.common.errors import UserError
from longtail.common.machine import keep_freed_memory, usable_cores
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.data.loader import MAX_WORKERS
from longtail.trainer.distributed import zero
from longtail.trainer.distributed.devices import use_cuda
from longtail.trainer.distributed.hosts import reachable_interface
from longtail.trainer.distributed.launchers import check_launcher, cores_per_rank, is_launched, wants_deepspeed
from longtail.trainer.distributed.precision import faster_half_type, half_type
from longtail.trainer.distributed.stopping import Stopped
from longtail.trainer.distributed.watchdog import Watch, Watchdog
from longtail.trainer.model.network import Network

Result = TypeVar("Result")
# The timeout for collectives. It is long because a node may take hours to copy the data set, and NCCL's default of ten
# minutes could expire while another rank compiles. A rank that dies is still noticed at once, and the watchdog notices
# a rank that hangs.
PATIENCE = timedelta(hours=6)
SYNC_BN_BELOW = 16
_JOINING = threading.Lock()


class _ControlGroup:
    """A separate gloo process group for flags and counts. It runs on CPUs, so its collectives never wait for a GPU.

    Gloo's threads end only when their group is freed. If one is still running during Python's shutdown and frees a
    tensor, the process aborts. So we hold only a weak reference to the group, and always destroy it at exit.
    """

    def __init__(self) -> None:
        self._reference = weakref.ref(dist.new_group(backend="gloo", timeout=PATIENCE))
        atexit.register(self._destroy)

    @property
    def group(self) -> Any:
        return self._reference()

    def _destroy(self) -> None:
        if dist.is_initialized() and self.group is not None:
            dist.destroy_process_group(self.group)


def _join(on_cpu: bool) -> tuple[Accelerator, _ControlGroup | None]:
    """Initialise torch.distributed. Returns the accelerator, and the control group if there are several ranks."""
    handlers: list[Any] = [DistributedDataParallelKwargs(broadcast_buffers=False)]
    # We pass `broadcast_buffers` anyway, as Accelerate has no other way to stop DDP broadcasting buffers at every step.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    check_launcher()
    plugin = zero.plugin_from_launcher()
    if plugin and on_cpu:
        os.environ.pop("ACCELERATE_USE_CPU", None)  # with this set, Accelerate silently falls back to DDP
        handlers.append(InitProcessGroupKwargs(backend="gloo"))
    # The run's own settings decide precision, compiling and accumulation, so Accelerate must not apply them again.
    with reachable_interface(dist.default_pg_timeout), patch_environment(accelerate_gradient_accumulation_steps=1):
        accelerator = Accelerator(
            cpu=on_cpu and not plugin,
            mixed_precision="no",
            dynamo_backend="no",
            deepspeed_plugin=plugin,
            kwargs_handlers=handlers,
        )
        control = _ControlGroup() if accelerator.num_processes > 1 else None
    if control:
        assert dist.group.WORLD is not None
        dist.group.WORLD.set_timeout(PATIENCE)
    return accelerator, control


_join_once = cache(_join)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def default_workers(device: torch.device) -> int:
    """Return a rank's default number of loader workers. On a CPU it is 0, as the model needs every core."""
    return min(MAX_WORKERS, max(1, cores_per_rank() - 1)) if device.type == "cuda" else 0


class ProcessGroup:
    """This rank's handle on the process group. Each run may create a new instance, on any thread."""

    def __init__(self) -> None:
        on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true" or not use_cuda()
        with _JOINING:
            # The ranks of one launch can rendezvous only once, so later runs reuse the first group.
            self.accelerator, self._control = _join_once(on_cpu) if is_launched() else _join(on_cpu)
        atexit.unregister(_leave)
        self.size: int = self.accelerator.num_processes
        self.rank: int = self.accelerator.process_index
        self.device = torch.device("cpu") if on_cpu else self.accelerator.device
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)  # each thread has a current device of its own
        is_sharded = self.accelerator.distributed_type == "DEEPSPEED"
        self.zero_stage: int | None = self.accelerator.deepspeed_plugin.zero_stage if is_sharded else None
        self._check_joined()
        self.watchdog = Watchdog()
        if on_cpu:
            keep_freed_memory()
        torch.backends.cudnn.benchmark = True
        # By default torch uses all of the host's cores, even beyond a container's CPU quota.
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))

    def _check_joined(self) -> None:
        launched = int(os.environ.get("WORLD_SIZE", self.size))
        # If Accelerate is asked for several processes without --multi_gpu, it silently starts only one. The only way to
        # detect that is from these environment variables.
        asked_for_more = (
            self.size == 1
            and "WORLD_SIZE" not in os.environ
            and {"MASTER_PORT", "ACCELERATE_USE_CPU", "ACCELERATE_DYNAMO_BACKEND"} <= os.environ.keys()
        )
        if launched != self.size or asked_for_more:
            raise UserError(
                f"Several processes were asked for, but this one is in a group of {self.size}. Use `longtail train "
                "--processes N`, or `accelerate launch --multi_gpu --num_processes N`, which also serves on CPUs."
            )
        if wants_deepspeed() and self.zero_stage is None:
            raise UserError("DeepSpeed was asked for but did not start. Use `longtail train --zero STAGE`.")

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def backend(self) -> str:
        if self.zero_stage is not None:
            return f"deepspeed-zero{self.zero_stage}"
        return "ddp" if self.size > 1 else "single"

    def slice_of(self, count: int) -> slice:
        """Return this rank's slice of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def micro_batch(self, config: Config) -> int:
        return config.batch_size // self.size // config.accumulate

    def syncs_bn(self, config: Config) -> bool:
        by_default = self.device.type == "cuda" and self.micro_batch(config) < SYNC_BN_BELOW
        return self.size > 1 and (by_default if config.sync_bn is None else config.sync_bn)

    def precision(self, config: Config) -> str:
        if config.precision not in ("auto", "half"):
            return config.precision
        if (from_launcher := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
            return str(from_launcher)
        if self.device.type == "cuda" or config.precision == "half":
            half = half_type(self.device)
        else:  # Networks trained from scratch on a CPU are small, and float32 keeps their results reproducible.
            half = faster_half_type(self.device, config.model) if config.pretrained or config.start else None
        if half == torch.float16 and self.zero_stage is None and not config.cuda_graphs:
            return "fp16"
        return "bf16" if half == torch.bfloat16 else "fp32"

    def workers(self, config: Config) -> int:
        return default_workers(self.device) if config.workers is None else config.workers

    def check(self, config: Config) -> None:
        on_cpu, scales = self.device.type != "cuda", self.precision(config) == "fp16"
        if scales and (on_cpu or self.zero_stage is not None):
            raise UserError("precision=fp16 needs a GPU, and does not work with DeepSpeed. Use precision=bf16.")
        if config.cuda_graphs and (on_cpu or scales or self.backend != "single"):
            raise UserError("cuda_graphs=true needs one process on a GPU, without fp16 or DeepSpeed.")

    @contextmanager
    def watched(self, minutes: float, say: Callable[[str], None], owns_process: bool) -> Iterator[None]:
        """Watch for a hang inside this context: report it, and end the process. Collective: call on all ranks.

        Args:
            minutes: How long the ranks may make no progress before that counts as a hang. 0 turns the watchdog off.
            say: Writes the report. It may be called on any rank.
            owns_process: Whether this process is a longtail command. If not, and it is the only rank, a hang is only
                reported, since the process may be the user's notebook.
        """
        if not minutes:
            yield
            return
        store = self._control.group.get_group_store().clone() if self._control else dist.HashStore()
        watch = Watch(self.watchdog, store, self.rank, self.size, minutes, say, owns_process or self.size > 1)
        self.sum(np.zeros(1))  # After this barrier, every rank's first heartbeat is in the store.
        with watch.running():
            yield

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values` over all ranks. Collective: call on all ranks."""
        return self.start_sum(values)()

    def start_sum(self, values: np.ndarray) -> Callable[[], np.ndarray]:
        """Start `sum` in the background, and return a function that waits for its result."""
        self.watchdog.note_collective()
        summed = torch.from_numpy(values.copy())
        work = dist.all_reduce(summed, group=self._control.group, async_op=True) if self._control else None

        def result() -> np.ndarray:
            if work:
                work.wait()
            return summed.numpy()

        return result

    def sum_on_device(self, tensor: Tensor) -> Tensor:
        """All-reduce a tensor on its device, without gradient and without blocking the host."""
        if self.size == 1:
            return tensor.detach()
        summed = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed)
        return summed

    def gather(self, value: Result) -> list[Result]:
        """Return every rank's `value`, in order of rank. Collective: call on all ranks."""
        self.watchdog.note_collective()
        if not self._control:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._control.group)
        return values

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Run `work` on rank 0, and broadcast its result or its error. Collective: call on all ranks.

        The watchdog does not treat `work` as a hang, however long it takes.
        """
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                with self.watchdog.long_work():
                    outcome[0] = work()
            except (UserError, OSError, Stopped) as error:
                outcome[1] = error
        self.watchdog.note_collective()
        if self._control:
            dist.broadcast_object_list(outcome, group=self._control.group)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def broadcast_buffers(self, network: nn.Module) -> None:
        """Copy rank 0's buffers, such as batch-norm statistics, to all ranks."""
        if self.size > 1:
            for buffer in network.buffers():
                dist.broadcast(buffer, 0)

    def place(self, network: Network, config: Config) -> Network:
        """Move a network to this rank's device, and set the run's precision and memory layout."""
        network.autocast = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision(config))
        # DeepSpeed cannot flatten channels-last weights. The images are channels-last either way.
        layout = torch.channels_last if self.zero_stage is None else torch.contiguous_format
        return network.to(self.device, memory_format=layout)  # type: ignore[call-overload]

    def close(self) -> None:
        """Wait for all ranks at the end of a run. They stay connected for further runs until they exit."""
        if dist.is_initialized():
            self.sum(np.zeros(1))  # a barrier, so that no rank disconnects while another still needs it
            # Destroy the group at exit only after a clean finish. If a rank has failed, destroying it would hang.
            atexit.register(_leave)


class StepVotes:
    """Lets all ranks agree at every step on yes-or-no questions, such as whether to stop.

    A blocking all-reduce would add milliseconds to each step on many ranks, so votes are counted one step later.
    """

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._under_way: Callable[[], np.ndarray] | None = None

    def exchange(self, *answers: bool) -> list[bool]:
        """Submit this step's votes. For each question, return whether any rank voted yes at the previous step.

        With a single process, this step's votes are returned without delay. When the result contains a yes, this step's
        votes are discarded, so that the same request is not acted on twice.
        """
        if self._group.size == 1:
            return list(answers)
        counts = self._under_way() if self._under_way else np.zeros(len(answers))
        self._under_way = None if counts.any() else self._group.start_sum(np.array(answers, np.int64))
        return [bool(count) for count in counts]
