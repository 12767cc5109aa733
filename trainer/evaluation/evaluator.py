"""A network's predictions for a split."""

from collections.abc import Callable, Generator, Iterable
from contextlib import nullcontext

import numpy as np
from torch import Tensor

from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.features import FeatureCache
from longtail.trainer.evaluation.inference import Batches, infer
from longtail.trainer.evaluation.scores import Predictions, Scorer
from longtail.trainer.load.loader import Loader
from longtail.trainer.load.transfer import to_device
from longtail.trainer.model.files import ModelMetadata
from longtail.trainer.model.network import Network
from longtail.trainer.model.precision import exact_float32


class Evaluator:
    def __init__(self, group: ProcessGroup, batch_size: int, may_stop: Callable[[], object] = lambda: None) -> None:
        self.group, self.batch_size, self.may_stop = group, batch_size, may_stop
        self.features = FeatureCache(group, batch_size, may_stop)

    def predictions(
        self, network: Network, metadata: ModelMetadata, loader: Loader, exact: bool = True, frozen: bool = False
    ) -> Predictions:
        """With `exact`, in float32 as `predict` and exports run. With `frozen`, from the cached features."""
        self.group.broadcast_buffers(network)
        network.eval()
        batches: Batches = loader.evaluation
        if frozen and not network.architecture.preprocessing.five_crops:
            features = self.features.of(network, loader, exact)

            def batches(requests: Iterable[np.ndarray]) -> Generator[Tensor]:
                yield from (features[to_device(rows, features.device)] for rows in requests)

        scorer = Scorer(metadata, self.group.device)

        def summarise(inputs: Tensor) -> Tensor:
            return scorer.summarise(network(inputs).logits)

        with exact_float32(network) if exact else nullcontext():
            rows = infer(batches, len(loader.store), summarise, self.batch_size, self.group, self.may_stop)
        return scorer.predictions(rows.cpu(), loader.store.labels)
