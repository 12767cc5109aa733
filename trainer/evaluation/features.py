"""A frozen backbone's features, computed once."""

from collections.abc import Callable
from contextlib import nullcontext

from torch import Tensor

from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.inference import infer
from longtail.trainer.load.loader import Loader
from longtail.trainer.model.checksums import tensors_checksum
from longtail.trainer.model.network import Network
from longtail.trainer.model.precision import exact_float32


class FeatureCache:
    """Features belong to a backbone's weights, whichever stage they came from. Those of the latest are kept."""

    def __init__(self, group: ProcessGroup, batch_size: int, may_stop: Callable[[], object]) -> None:
        self.group, self.batch_size, self.may_stop = group, batch_size, may_stop
        self._backbone = ""
        self._features: dict[tuple[Loader, bool], Tensor] = {}

    def of(self, network: Network, loader: Loader, exact: bool = False) -> Tensor:
        """Images × width, on the device. With `exact`, computed in float32 whatever the run's precision."""
        self.group.broadcast_buffers(network)
        if (backbone := tensors_checksum(network.backbone.state_dict())) != self._backbone:
            self._backbone, self._features = backbone, {}
        key = loader, exact
        if key not in self._features:
            with exact_float32(network) if exact else nullcontext():
                self._features[key] = self._computed(network.eval(), loader)
        return self._features[key]

    def _computed(self, network: Network, loader: Loader) -> Tensor:
        def features(images: Tensor) -> Tensor:
            return network(images).features

        count = len(loader.store)
        return infer(loader.centres, count, features, self.batch_size, self.group, self.may_stop, "Features")
