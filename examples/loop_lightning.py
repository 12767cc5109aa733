"""python loop_lightning.py my-set"""

import sys

import lightning
import timm
import torch

import longtail


class Classifier(lightning.LightningModule):
    def __init__(self, counts):
        super().__init__()
        self.model = timm.create_model("resnet10t", num_classes=len(counts))
        self.loss = longtail.criterion("balanced-softmax", counts)

    def training_step(self, batch, number):
        images, labels = batch
        return self.loss(self.model(images), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


if __name__ == "__main__":
    loader = longtail.data_loader(sys.argv[1], batch_size=16, image_size=32)
    # Lightning saves the loader's position in its checkpoints, so a resumed run continues within the epoch.
    lightning.Trainer(max_epochs=2, devices=2, strategy="ddp").fit(Classifier(loader.dataset.counts), loader)
