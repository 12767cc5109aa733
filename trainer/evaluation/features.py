"""A frozen backbone's features, computed once for each image."""

import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, nullcontext
from functools import cache
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor

from longtail.common.files import digest
from longtail.common.terminal import say
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.config.settings.user_code import is_user_code
from longtail.trainer.data.loader import Loader
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.feature_store import NO_CONTENT, ROWS_PER_FILE, FeatureStore
from longtail.trainer.evaluation.feature_table import DiskRows, FeatureTable
from longtail.trainer.evaluation.inference import local_batches
from longtail.trainer.model.checksums import tensors_checksum
from longtail.trainer.model.network import Network, exact_float32

VERSION = 1  # part of every key: raise it when the centre view changes
SECONDS_BETWEEN_WRITES = 60  # the most work that a kill loses
# A CPU's rounding depends on the size of a batch. With one size, a run's bits do not depend on what was cached.
CPU_BATCH_SIZE = 32


class FeatureCache:
    """Features are keyed by the backbone's weights, so any stage, run or set can reuse them.

    The tables of the latest backbone are kept, and all features go to the `FeatureStore`. Every process calls `of`.
    """

    def __init__(self, group: ProcessGroup, batch_size: int, may_stop: Callable[[], object] = lambda: None) -> None:
        self.group, self.may_stop = group, may_stop
        self.batch_size = CPU_BATCH_SIZE if group.device.type == "cpu" else batch_size
        self._backbone = ""
        self._tables: dict[tuple[Loader, str], FeatureTable] = {}

    def of(self, network: Network, loader: Loader, rows: np.ndarray | None = None, exact: bool = False) -> FeatureTable:
        """Of all the loader's images, or of `rows`. With `exact`, computed in float32 whatever the run's precision."""
        self.group.broadcast_buffers(network)
        if (backbone := tensors_checksum(network.backbone.state_dict())) != self._backbone:
            self._backbone, self._tables = backbone, {}
        with exact_float32(network) if exact else nullcontext():
            key = _key(network, backbone, loader.size, loader.preprocessing)
            if (loader, key) not in self._tables:
                if rows is not None:
                    return self._fetched(network, loader, key, rows)
                self._tables[loader, key] = self._fetched(network, loader, key, np.arange(len(loader.store)))
        return self._tables[loader, key] if rows is None else self._tables[loader, key].select(rows)

    @torch.no_grad()
    def _fetched(self, network: Network, loader: Loader, key: str, rows: np.ndarray) -> FeatureTable:
        group, contents = self.group, loader.store.index["content"][rows]
        # Shared out by content, so that a process has the same images in a grown set, and finds them in its own cache.
        own = np.flatnonzero(
            np.where(contents == NO_CONTENT, rows.astype(np.uint64), contents) % group.size == group.rank
        )
        rows, contents = rows[own], contents[own]
        values, is_missing = DiskRows(len(own), network.backbone.width, network.gain.dtype), np.ones(len(own), bool)
        with FeatureStore(key if _can_be_stored(network) else None) as store:
            for places, features in store.read(contents):
                values[places], is_missing[places] = features, False

            def keep(places: np.ndarray, features: Tensor) -> None:
                values[places] = features
                store.write(contents[places], features)

            self._compute(network.eval(), loader, rows, np.flatnonzero(is_missing), keep)
        count, computed = group.sum(np.array([len(own), is_missing.sum()])).tolist()
        if group.is_main:
            say(f"Features of {count:,} images: {computed:,} computed, {count - computed:,} from the cache.")
        return FeatureTable(group, count, own, np.arange(len(own)), values)

    def _compute(
        self,
        network: Network,
        loader: Loader,
        rows: np.ndarray,
        missing: np.ndarray,
        keep: Callable[[np.ndarray, Tensor], None],
    ) -> None:
        """Pass parts of `missing` to `keep`, with the features of those of `rows`."""
        places: list[int] = []
        features: list[Tensor] = []
        kept_at = time.monotonic()

        def flush() -> None:
            nonlocal kept_at
            gathered, kept_at = (np.array(places), torch.cat(features).cpu()), time.monotonic()
            places.clear()
            features.clear()
            keep(*gathered)

        def centres(requests: Iterable[np.ndarray]) -> Generator[Tensor]:
            return loader.centres(rows[request] for request in requests)

        try:
            with closing(
                local_batches(centres, missing, self.batch_size, self.group, self.may_stop, "Features")
            ) as own:
                for request, images in own:
                    # A copy, since a ViT's features are a view that would keep all its tokens alive.
                    features.append(network.features(filled(images, self.batch_size))[: len(request)].clone())
                    places += request.tolist()
                    if len(places) >= ROWS_PER_FILE or time.monotonic() - kept_at > SECONDS_BETWEEN_WRITES:
                        flush()
        finally:
            if places:
                flush()


def filled(images: Tensor, batch_size: int) -> Tensor:
    """On a CPU, with blank images up to `batch_size`."""
    spare = batch_size - len(images) if images.device.type == "cpu" else 0
    return torch.cat([images, images.new_zeros(spare, *images.shape[1:])]) if spare else images


def store_key(network: Network) -> str | None:
    """The `FeatureStore`'s key for this network's features of central crops, on its device and in its precision."""
    architecture, backbone = network.architecture, tensors_checksum(network.backbone.state_dict())
    key = _key(network, backbone, architecture.image_size, architecture.preprocessing)
    return key if _can_be_stored(network) else None


def _can_be_stored(network: Network) -> bool:
    """A user's code can change while its weights stay the same."""
    return not (is_user_code(network.architecture.model) or is_user_code(network.architecture.network["name"]))


def _key(network: Network, backbone: str, size: int, preprocessing: Preprocessing) -> str:
    architecture = network.architecture.model_dump(mode="json", exclude={"head", "outputs"})
    view = size, preprocessing.model_dump(mode="json", exclude={"five_crops"})
    device = network.gain.device.type
    has_tf32 = device == "cuda" and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    precision = str(network.autocast or network.gain.dtype), has_tf32
    return digest([VERSION, _libraries(), backbone, architecture, view, device, precision])


@cache
def _libraries() -> list[str]:
    return [version(name) for name in ("torch", "timm")]
