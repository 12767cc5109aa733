"""accelerate launch --multi_gpu --num_processes 2 loop_accelerate.py my-set"""

import sys

import timm
import torch
from accelerate import Accelerator

import longtail

accelerator = Accelerator()
# The loader already gives this rank's share of each batch, on its device, so it is not passed to `prepare`.
loader = longtail.data_loader(sys.argv[1], batch_size=16, sampler="class-balanced", image_size=32)
loss = longtail.criterion("label-aware-smoothing", loader.dataset.counts)
model = timm.create_model("resnet10t", num_classes=len(loader.dataset.classes))
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9))
accelerator.register_for_checkpointing(loader)  # `save_state` and `load_state` now include the loader's position.
for _ in range(2):
    for images, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(loss(model(images), labels))
        optimizer.step()
accelerator.save_state("checkpoint")
accelerator.end_training()
