"""torchrun --nproc-per-node 2 loop_ddp.py my-set"""

import os
import sys

import timm
import torch
import torch.distributed as dist
from torchvision.transforms import v2

import longtail

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group(dist.get_default_backend_for_device(device))
transform = v2.Compose([v2.RandomResizedCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
dataset = longtail.ShardDataset(sys.argv[1], transform=transform)
sampler = longtail.ClassAwareSampler(dataset.labels, "square-root", seed=0)
loader = torch.utils.data.DataLoader(dataset, batch_size=8, sampler=sampler, drop_last=True)
loss = longtail.criterion("logit-adjustment", dataset.counts, tau=0.5)
model = timm.create_model("resnet10t", num_classes=len(dataset.classes))
model = torch.nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for images, labels in loader:
        optimizer.zero_grad()
        loss(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()
dist.destroy_process_group()
