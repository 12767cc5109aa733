"""A network and a loader that cost next to nothing, for tests and benchmarks of the feature pass."""

import numpy as np
import torch
from torch import nn

from longtail.data_prep.dataset.manifest import INDEX_ROW
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.feature_table import FeatureTable
from longtail.trainer.model.backbones import Backbone
from longtail.trainer.model.heads import LinearClassifier
from longtail.trainer.model.network import Architecture, Network

SIZE = 2


class Tokens(nn.Module):
    """As a ViT's, its features are a view of all its tokens."""

    def __init__(self, width, tokens):
        super().__init__()
        self.layer, self.tokens = nn.Linear(3 * SIZE**2, width), tokens

    def forward_features(self, images):
        return self.layer(images.flatten(1))[:, None].repeat(1, self.tokens, 1)

    def forward_head(self, tokens, pre_logits=True):
        return tokens[:, 0]


def stub_network(width=8, tokens=3):
    shape = {"image_size": SIZE, "preprocessing": Preprocessing(), "head": {"name": "linear"}, "outputs": 2}
    architecture = Architecture(model="stub", norm="batch", **shape)
    return Network(architecture, Backbone(Tokens(width, tokens), SIZE), LinearClassifier(width, 2)).eval()


def table(features):
    return FeatureTable.holding(torch.as_tensor(features).float(), ProcessGroup())


class StubLoader:
    """Each image is made from its content hash. `read` counts those that were asked for."""

    size, preprocessing = SIZE, Preprocessing()

    def __init__(self, contents):
        index = np.zeros(len(contents), INDEX_ROW)
        index["content"] = contents
        self.store, self.read = ImageStore([], index), 0

    def images(self, rows):
        hashes = self.store.index["content"][rows, None] % np.arange(240, 240 + 3 * SIZE**2, dtype=np.uint64)
        return torch.from_numpy(hashes.astype(np.uint8)).view(-1, 3, SIZE, SIZE)

    def centres(self, batches):
        for rows in batches:
            self.read += len(rows)
            yield self.images(rows)
