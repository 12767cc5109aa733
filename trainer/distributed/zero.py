"""Configuring DeepSpeed's ZeRO to give the same result as DDP, and converting its sharded optimiser state."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import patch_environment
from torch import Tensor, nn

from longtail.common.errors import require_extra
from longtail.trainer.distributed.launchers import wants_deepspeed, zero_settings
from longtail.trainer.model.files import Tensors

BUCKET_ELEMENTS = 25_000_000  # DeepSpeed's default bucket takes 2 GB, however small the model is


class _Plugin(DeepSpeedPlugin):
    def set_deepspeed_weakref(self) -> None:
        """Do nothing. Accelerate's version of this method requires the transformers package."""


def plugin_from_launcher() -> DeepSpeedPlugin | None:
    if not wants_deepspeed():
        return None
    require_extra("deepspeed", "deepspeed")
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    if not torch.cuda.is_available():
        # Disable DeepSpeed's shared-memory extension, which takes a minute to compile. Gloo is used instead.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = _deepspeed_config()
    # Hide the launcher's environment variables. Accelerate would merge them into our DeepSpeed configuration, or reject
    # the combination.
    with patch_environment(
        accelerate_config_ds_fields="",
        accelerate_deepspeed_config_file="none",
        accelerate_deepspeed_zero3_init="false",
    ):
        return _Plugin(hf_ds_config=config)


def _deepspeed_config() -> dict[str, Any]:
    return {
        "zero_optimization": {"reduce_bucket_size": BUCKET_ELEMENTS} | zero_settings(),
        "gradient_clipping": 0.0,  # DeepSpeed's default would clip at 1
        "timers": {"throughput": {"enabled": False}},  # this timer waits for the GPU twice in each micro-batch
    }


def configure(accelerator: Accelerator, micro_batch: int, accumulate: int, clip_norm: float | None) -> None:
    accelerator.deepspeed_plugin.deepspeed_config.update(
        gradient_clipping=clip_norm or 0.0,
        train_micro_batch_size_per_gpu=micro_batch,
        gradient_accumulation_steps=accumulate,
        train_batch_size=micro_batch * accumulate * accelerator.num_processes,
    )


def whole_state(optimizer: torch.optim.Optimizer, engine: Any, parameters: dict[str, nn.Parameter]) -> Tensors:
    """Gather the optimiser's state from all ranks' ZeRO partitions, unsharded. Collective: call on all ranks."""
    names = {parameter: name for name, parameter in parameters.items()}
    tensors = {}
    for partition, members in _groups(engine):
        for kind, flat in sorted(optimizer.state.get(partition, {}).items()):
            for parameter in members:
                whole = flat
                if kind != "step":
                    whole = torch.zeros_like(parameter)
                    for in_whole, in_flat in _fragment(parameter, whole, flat):
                        in_whole.copy_(in_flat)
                    dist.all_reduce(whole)
                tensors[f"{kind}/{names[parameter]}"] = whole
    return tensors


def load_state(optimizer: torch.optim.Optimizer, engine: Any, by_parameter: dict[nn.Parameter, Tensors]) -> None:
    for partition, members in _groups(engine):
        stored = [parameter for parameter in members if parameter in by_parameter]
        for kind, example in (by_parameter[stored[0]] if stored else {}).items():
            if kind == "step":
                flat = example.to(partition.device if optimizer.defaults["fused"] else "cpu", copy=True)
            else:
                flat = torch.zeros_like(partition)
                for parameter in stored:
                    for in_whole, in_flat in _fragment(parameter, by_parameter[parameter][kind], flat):
                        in_flat.copy_(in_whole)
            optimizer.state[partition][kind] = flat


def _groups(engine: Any) -> Iterator[tuple[Tensor, list[nn.Parameter]]]:
    return zip(engine.optimizer.single_partition_of_fp32_groups, engine.optimizer.bit16_groups, strict=True)


def _fragment(parameter: Any, whole: Tensor, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """If this rank owns a piece of `parameter`, yield that piece as a view of `whole` and as a view of `flat`."""
    if mapping := parameter._hp_mapping:
        in_whole, in_flat = mapping.lp_fragment_address, mapping.hp_fragment_address
        yield whole.view(-1).narrow(0, in_whole.start, in_whole.numel), flat.narrow(0, in_flat.start, in_flat.numel)
