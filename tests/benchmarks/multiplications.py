"""Counts the multiply-adds of a whole training run from scratch, without running it.

python -m tests.benchmarks.multiplications SET RECIPE [KEY=VALUE]...

The count covers the convolutions and matrix products of the forward pass, the backward pass and the optimiser. It is
for recipes with a head of one layer, and no teacher.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.recipe.resolve import load_recipe
from longtail.trainer.engine.optimizers import build_optimizer
from longtail.trainer.engine.run_time import backbone_stages
from longtail.trainer.model.backbones import inspect_backbone

# The published baselines on Tiny-ImageNet-LT train ResNet-18 for at least 120 epochs. Its forward pass takes 2.22 G
# multiply-adds, and a backward pass takes twice as many as a forward pass.
PUBLISHED = 120 * 21_549 * 3 * 2.22e9


def multiply_adds(recipe):
    config, classes = recipe.config, len(recipe.counts)
    backbone = inspect_backbone(config)
    network = nn.ModuleDict({"backbone": backbone, "head": nn.Linear(backbone.width, classes)})
    total = 0
    for stage in backbone_stages(recipe):
        size = stage.image_size or config.image_size
        optimizer = build_optimizer(stage, dict(network.named_parameters()), set(), classes, False, None)
        with FlopCounterMode(display=False) as image:
            network["head"](backbone.pool(backbone(torch.randn(1, 3, size, size)))).sum().backward()
        with FlopCounterMode(display=False) as update:
            optimizer.step()
        step = config.batch_size * len(stage.views) * image.get_total_flops() + update.get_total_flops()
        total += stage.epochs * stage.steps_per_epoch(recipe.counts, config.batch_size) * step // 2
    return total


def main(data, name, *overrides):
    total = multiply_adds(load_recipe(name, ShardSet(Path(data)).manifest, None, overrides))
    print(f"{total / 1e12:.0f} T multiply-adds: 1/{PUBLISHED / total:.0f} of ResNet-18's on Tiny-ImageNet-LT")


if __name__ == "__main__":
    main(*sys.argv[1:])
