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


def photo_transform(size, normalise):
    ending = AS_TENSOR if normalise else [transforms.PILToTensor()]
    return transforms.Compose([transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), *ending])


def data_loader(images, batch_size, workers, sampler=None):
    options = {"num_workers": workers, "pin_memory": torch.cuda.is_available(), "persistent_workers": workers > 0}
    return DataLoader(images, batch_size, shuffle=sampler is None, sampler=sampler, drop_last=True, **options)


def image_folder(folder, batch_size, workers=0, size=224, normalise=True):
    return endless(data_loader(datasets.ImageFolder(folder, photo_transform(size, normalise)), batch_size, workers))


def torchvision_v2(folder, batch_size):
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    transform = v2.Compose([v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()])
    images = datasets.ImageFolder(folder, transform, loader=lambda path: decode_image(path, "RGB"))
    return endless(data_loader(images, batch_size, 0))


def dali(folder, batch_size):
    """Its CPU pipeline, which decodes only the crop. It reads nothing ahead, so it works only while it is timed."""
    from nvidia.dali import fn, pipeline_def

    waiting = {"exec_async": False, "exec_pipelined": False, "exec_dynamic": False, "prefetch_queue_depth": 1}

    @pipeline_def(batch_size=batch_size, num_threads=1, device_id=None, **waiting)
    def crops():
        files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True, initial_fill=batch_size)
        images = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1], num_attempts=10)
        return fn.flip(fn.resize(images, size=[224, 224]), horizontal=fn.random.coin_flip()), labels

    return iter(crops().run, None)


def stock_webdataset(shards, batch_size):
    import webdataset

    stream = webdataset.WebDataset([str(shard) for shard in shards], resampled=True, shardshuffle=False)
    return iter(
        stream.shuffle(100)
        .decode("pil")
        .to_tuple("jpg", "cls")
        .map_tuple(photo_transform(224, normalise=False), int)
        .batched(batch_size)
    )


def stock_ffcv(beton, batch_size):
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


def cifar_transform(*ending):
    crop = transforms.RandomCrop(32, padding=4, pad_if_needed=True)
    return transforms.Compose([crop, transforms.RandomHorizontalFlip(), *ending])


def three_cifar_views():
    """Contrastive training's views, as uint8."""
    policy = transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10, fill=128)
    first = cifar_transform(policy, transforms.PILToTensor(), transforms.RandomErasing(1, (0.25, 0.25), (1, 1)))
    other = transforms.Compose(
        [
            transforms.RandomResizedCrop(32),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            transforms.RandomGrayscale(0.2),
            transforms.PILToTensor(),
        ]
    )
    return lambda image: (first(image), other(image), other(image))


class CifarInMemory(Dataset):
    """What torchvision's CIFAR10 does, over the images of a split."""

    def __init__(self, split, transform=None):
        self.pixels, self.labels = np.stack([split.pixels(row) for row in range(len(split))]), split.labels
        self.transform = transform or cifar_transform(*AS_TENSOR)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.transform(Image.fromarray(self.pixels[row])), self.labels[row]


class PlainLoop:
    """A model and the few lines that most people would write to train it."""

    def __init__(self, model, size, classes, device, autocast=None):
        backbone = build_backbone(model, "batch", size)
        layers = (backbone, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(backbone.width, classes))
        self.model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last).train()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, 0.9, weight_decay=2e-4, nesterov=True)
        self.device, self.autocast = device, autocast

    def step(self, images, labels):
        images = images.to(self.device, non_blocking=True, memory_format=torch.channels_last)
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            loss = F.cross_entropy(self.model(images), labels.to(self.device, non_blocking=True).long())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
