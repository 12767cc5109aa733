from types import SimpleNamespace

import pytest
import torch

from longtail.trainer.distributed import zero


@pytest.mark.parametrize(("fused", "device"), [(True, "meta"), (None, "cpu")])
def test_a_resumed_step_count_lies_where_the_optimiser_needs_it(fused, device):
    """The meta device stands in for a GPU. Fused AdamW reads its count there, and the plain one on the CPU."""
    parameter, partition = torch.nn.Parameter(torch.zeros(2)), torch.zeros(2, device="meta")
    optimizer = SimpleNamespace(defaults={"fused": fused}, state={partition: {}})
    sharded = SimpleNamespace(single_partition_of_fp32_groups=[partition], bit16_groups=[[parameter]])
    zero.load_state(optimizer, SimpleNamespace(optimizer=sharded), {parameter: {"step": torch.tensor(3.0)}})
    assert optimizer.state[partition]["step"].device.type == device


def test_deepspeed_does_not_time_the_steps():
    """Its timer makes the host wait for the GPU."""
    assert zero._deepspeed_config()["timers"] == {"throughput": {"enabled": False}}
