"""The usual ways to load and train, each set up as its own documentation advises. Loaders never end."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

from longtail.trainer.model.backbones import build_backbone

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
AS_TENSOR = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def photo_transform(size):
    return transforms.Compose([transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), *AS_TENSOR])


def data_loader(images, batch_size, workers):
    options = {"pin_memory": torch.cuda.is_available(), "persistent_workers": workers > 0}
    return DataLoader(images, batch_size, shuffle=True, drop_last=True, num_workers=workers, **options)


def image_folder(folder, batch_size, workers=0, size=224):
    return endless(data_loader(datasets.ImageFolder(folder, photo_transform(size)), batch_size, workers))


def stock_webdataset(shards, batch_size):
    import webdataset

    stream = webdataset.WebDataset([str(shard) for shard in shards], resampled=True, shardshuffle=False)
    return iter(
        stream.shuffle(100)
        .decode("pil")
        .to_tuple("jpg", "cls")
        .map_tuple(photo_transform(224), int)
        .batched(batch_size)
    )


def stock_ffcv(beton, batch_size):
    """It stops at uint8, as ours does: both leave normalisation to the GPU."""
    from ffcv import transforms as steps
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption

    image = [
        RandomResizedCropRGBImageDecoder((224, 224)),
        steps.RandomHorizontalFlip(),
        steps.ToTensor(),
        steps.ToTorchImage(),
    ]
    pipelines = {"image": image, "label": [IntDecoder(), steps.ToTensor()]}
    return Loader(str(beton), batch_size, num_workers=1, order=OrderOption.RANDOM, pipelines=pipelines)


class CifarInMemory(Dataset):
    """What torchvision's CIFAR10 does, over the images of a split."""

    def __init__(self, split):
        self.pixels, self.labels = np.stack([split.pixels(row) for row in range(len(split))]), split.labels
        self.transform = transforms.Compose(
            [transforms.RandomCrop(32, padding=4, pad_if_needed=True), transforms.RandomHorizontalFlip(), *AS_TENSOR]
        )

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.transform(Image.fromarray(self.pixels[row])), self.labels[row]


class PlainLoop:
    """A model and the few lines that most people would write to train it."""

    def __init__(self, model, size, classes, device, mixed_precision=False):
        backbone = build_backbone(model, "batch", size)
        layers = (backbone, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(backbone.width, classes))
        self.model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last).train()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, 0.9, weight_decay=2e-4, nesterov=True)
        self.device, self.mixed_precision = device, mixed_precision

    def step(self, images, labels):
        images = images.to(self.device, non_blocking=True, memory_format=torch.channels_last)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed_precision):
            loss = F.cross_entropy(self.model(images), labels.to(self.device, non_blocking=True))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
