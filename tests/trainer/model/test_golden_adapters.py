"""Adapters in timm's block against the outputs and gradients of LIFT's code."""

import json
from functools import partial

import pytest
import torch
from timm.models.vision_transformer import Block
from torch import nn

from longtail.trainer.config.settings.components import build_component
from longtail.trainer.model.structures import Structure
from tests.helpers import ROOT

GOLDEN = json.loads((ROOT / "tests" / "data" / "golden_methods.json").read_text())["vit_block"]
BLOCK_EPS = 1e-6  # the file states this and the tolerances in its notes
assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-10)
tensor = partial(torch.tensor, dtype=torch.float64)


def tensors(values):
    return {name: tensor(value) for name, value in values.items()}


def adapted_block(name):
    weights, own = tensors(GOLDEN["weights"]), tensors(GOLDEN[name]["weights"])
    hidden, width = weights["mlp.fc1.weight"].shape
    norm = partial(nn.LayerNorm, eps=BLOCK_EPS)
    block = Block(width, GOLDEN["heads"], hidden / width, qkv_bias=True, norm_layer=norm).double()
    block.load_state_dict(weights)
    rank = len(own["q.B" if name == "lora" else "down.weight"])
    build_component(Structure, {"name": name, "rank": rank}, "network").build(block).double()
    adapter = block.get_submodule("attn.qkv.adapter" if name == "lora" else "mlp.adapter")
    adapter.load_state_dict(own)
    return block, adapter


@pytest.mark.parametrize("name", ["adaptformer", "lora"])
def test_a_block_gives_the_authors_output_and_gradients(name):
    (block, adapter), case = adapted_block(name), GOLDEN[name]
    tokens = tensor(GOLDEN["tokens"], requires_grad=True)
    output = block(tokens[None])[0]
    loss = (output * tensor(GOLDEN["probe"])).sum()
    loss.backward()
    assert_close(output, tensor(case["block_output"]))
    assert_close(loss, tensor(case["loss"]))
    assert_close(tokens.grad, tensor(case["grad_tokens"]))
    assert_close({key: value.grad for key, value in adapter.named_parameters()}, tensors(case["grad_weights"]))


def test_the_bottleneck_alone_gives_the_authors_output():
    _, adapter = adapted_block("adaptformer")
    assert_close(adapter(tensor(GOLDEN["tokens"])), tensor(GOLDEN["adaptformer"]["adapter_output"]))
