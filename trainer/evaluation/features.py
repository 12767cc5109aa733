"""The features of a whole split, computed by all ranks together."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing, nullcontext

import numpy as np
from torch import Tensor

from longtail.common.terminal import say
from longtail.trainer.data.loader import Loader
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.extractor import CPU_BATCH_SIZE, PixelSource, cache_key, extract, is_cacheable
from longtail.trainer.evaluation.feature_store import NO_CONTENT, FeatureStore
from longtail.trainer.evaluation.feature_table import DiskRows, FeatureTable
from longtail.trainer.evaluation.inference import local_batches
from longtail.trainer.model.checksums import tensors_checksum
from longtail.trainer.model.network import Network, exact_float32


class FeatureCache:
    """Computes the features of a split as a `FeatureTable`, and keeps the tables until the backbone changes."""

    def __init__(self, group: ProcessGroup, batch_size: int, may_stop: Callable[[], object] = lambda: None) -> None:
        self.group, self.may_stop = group, may_stop
        self.batch_size = CPU_BATCH_SIZE if group.device.type == "cpu" else batch_size
        self._backbone = ""
        self._tables: dict[tuple[Loader, str], FeatureTable] = {}

    def of(self, network: Network, loader: Loader, rows: np.ndarray | None = None, exact: bool = False) -> FeatureTable:
        """Return the features of the loader's `rows`, or of all its images. Collective: call on all ranks.

        With `exact`, they are computed in float32 whatever the run's precision.
        """
        self.group.broadcast_buffers(network)
        if (backbone := tensors_checksum(network.backbone.state_dict())) != self._backbone:
            self._backbone, self._tables = backbone, {}
        with exact_float32(network) if exact else nullcontext():
            key = cache_key(network, loader.size, loader.preprocessing)
            if (loader, key) not in self._tables:
                if rows is not None:
                    return self._build_table(network, loader, key, rows)
                self._tables[loader, key] = self._build_table(network, loader, key, np.arange(len(loader.store)))
        return self._tables[loader, key] if rows is None else self._tables[loader, key].select(rows)

    def _build_table(self, network: Network, loader: Loader, key: str, rows: np.ndarray) -> FeatureTable:
        group, contents = self.group, loader.store.index["content"][rows]
        # Assign images to ranks by their pixel hash. An image then stays on the same rank when the data set grows, so
        # its features are still in that node's cache.
        ranks = np.where(contents == NO_CONTENT, rows.astype(np.uint64), contents) % group.size
        own = np.flatnonzero(ranks == group.rank)

        def centres(requests: Iterable[np.ndarray]) -> Generator[Tensor]:
            return loader.centres(rows[own[request]] for request in requests)

        def load(missing: np.ndarray) -> Generator[tuple[np.ndarray, Tensor]]:
            return local_batches(centres, missing, self.batch_size, group, self.may_stop, "Features")

        values = DiskRows(len(own), network.backbone.width, network.gain.dtype)
        with (
            FeatureStore(key if is_cacheable(network) else None) as store,
            closing(extract(network.eval(), PixelSource(contents[own], load, self.batch_size), store)) as batches,
        ):
            for positions, features in batches:
                values[positions] = features.cpu()
        count, cached = group.sum(np.array([len(own), store.hits])).tolist()
        if group.is_main:
            say(f"Features of {count:,} images: {count - cached:,} computed, {cached:,} from the cache.")
        return FeatureTable(group, count, own, np.arange(len(own)), values)
