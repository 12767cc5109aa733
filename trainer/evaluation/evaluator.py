"""Running a network over a split to get its predictions."""

from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from longtail.trainer.data.loader import Loader
from longtail.trainer.data.transfer import to_device
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.block_scoring import ContextOf, score_in_blocks
from longtail.trainer.evaluation.features import FeatureCache
from longtail.trainer.evaluation.inference import infer
from longtail.trainer.evaluation.pooling import Grouping
from longtail.trainer.evaluation.predictions import Predictions, Scorer
from longtail.trainer.evaluation.priors import Prior
from longtail.trainer.evaluation.selection import Selection
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.network import Network, exact_float32


class Evaluator:
    """Runs networks over splits on all ranks.

    Args:
        may_stop: Called on all ranks between batches. It raises if the run should stop.
        on_main: Runs a function on the main rank and returns its result on all ranks. By default `group.on_main`.
    """

    def __init__(
        self,
        group: ProcessGroup,
        batch_size: int,
        may_stop: Callable[[], object] = lambda: None,
        on_main: Callable[[Callable[[], Any]], Any] | None = None,
    ) -> None:
        self.group, self.batch_size, self.may_stop = group, batch_size, may_stop
        self.on_main = on_main or group.on_main
        self.features = FeatureCache(group, batch_size, may_stop)
        self._selections: dict[Hashable, Selection] = {}

    def selection(self, key: Hashable, select: Callable[[], Selection]) -> Selection:
        """Return the cached result of `select` for `key`. Rank 0 computes it once. Collective: call on all ranks."""
        if key not in self._selections:
            self._selections[key] = self.on_main(select)
        return self._selections[key]

    def predictions(
        self,
        network: Network,
        metadata: ModelMetadata,
        loader: Loader,
        selection: Selection,
        exact: bool = True,
        frozen: bool = False,
        prior: Prior | None = None,
        grouping: Grouping | None = None,
        context_of: ContextOf | None = None,
    ) -> Predictions:
        """Return the predictions for the selected images. Collective: call on all ranks."""
        scorer = Scorer(metadata, self.group.device, prior)
        reduced = partial(self.reduced_logits, network, loader, exact=exact, frozen=frozen)
        if (grouping or context_of) and len(selection.rows):
            return score_in_blocks(scorer, partial(reduced, reduce=Tensor.detach), selection, grouping, context_of)
        return scorer.predictions(reduced(selection.rows, scorer.summarise), selection)

    def reduced_logits(
        self,
        network: Network,
        loader: Loader,
        rows: np.ndarray,
        reduce: Callable[[Tensor], Tensor],
        exact: bool,
        frozen: bool,
    ) -> Tensor | None:
        """Return `reduce(logits)` for each row, or None if there are no rows. Collective: call on all ranks.

        With `exact`, the network runs in float32, as it does in `predict` and in exports. With `frozen`, the backbone's
        features are taken from the cache, and only the head runs.
        """
        self.group.broadcast_buffers(network)
        network.eval()
        if not len(rows):
            return None
        is_cached = frozen and not network.architecture.preprocessing.five_crops
        features = self.features.of(network, loader, exact=exact).select(rows) if is_cached else None

        def batches(requests: Iterable[np.ndarray]) -> Generator[Tensor]:
            if features is None:
                return loader.evaluation(rows[request] for request in requests)
            return (to_device(features[request], self.group.device) for request in requests)

        with exact_float32(network) if exact else nullcontext():
            return infer(
                batches,
                len(rows),
                lambda inputs: reduce(network(inputs).logits),
                self.batch_size,
                self.group,
                self.may_stop,
                own=None if features is None else features.own,
            )
