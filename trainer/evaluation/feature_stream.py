"""The stored features of images that arrive one by one, such as those that `predict` and `suggest` decode."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

import numpy as np
import torch
from torch import Tensor

from longtail.common.terminal import say
from longtail.common.text import counted
from longtail.trainer.evaluation.feature_store import ROWS_PER_FILE, FeatureIndex, FeatureStore, size_limit
from longtail.trainer.evaluation.features import SECONDS_BETWEEN_WRITES, store_key
from longtail.trainer.model.network import Network, exact_float32


def are_worth_keeping(images: int, network: Network) -> bool:
    """More would push out of the cache first the features of every run, and then their own."""
    return images * network.backbone.width * 4 <= size_limit() / 2


class FeatureStream:
    """A context, for a network that runs under its `autocast` or else in exact float32.

    Features that were computed in float32 serve for half precision too. Without `keep`, it only reads.
    """

    def __init__(self, network: Network, keep: bool) -> None:
        self._network, self.keeps = network, keep
        with exact_float32(network):
            keys = [store_key(network)]
        self._stores = [FeatureStore(key) for key in keys + ([store_key(network)] if network.autocast else [])]
        self._contents: list[int] = []
        self._features: list[Tensor] = []
        self._found = self._added = 0
        self._written_at = time.monotonic()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._indexes = [FeatureIndex(stack.enter_context(store)) for store in self._stores]
            self._close = stack.pop_all().close
        self.keeps &= self._stores[-1].is_writable
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self._write()
        finally:
            self._close()
        if self._found:
            say(f"The features of {counted(self._found, 'image')} came from the cache.")

    def get(self, content: int) -> Tensor | None:
        for index in self._indexes:
            if (features := index.get(content)) is not None:
                self._found += 1
                return features
        return None

    def add(self, contents: Sequence[int], features: Tensor) -> None:
        if len(self._contents) >= ROWS_PER_FILE or time.monotonic() - self._written_at > SECONDS_BETWEEN_WRITES:
            self._write()
        self._contents += contents
        self._features.append(features.clone())  # a ViT's are a view that would keep all its tokens alive
        self._added += len(contents)
        self.keeps = are_worth_keeping(self._added, self._network)

    def _write(self) -> None:
        if self._contents:
            self._stores[-1].write(np.array(self._contents, np.uint64), torch.cat(self._features))
        self._contents, self._features, self._written_at = [], [], time.monotonic()
