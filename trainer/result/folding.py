"""Any head as one linear layer."""

import torch

from longtail.trainer.model.heads import Linear, LinearClassifier
from longtail.trainer.model.network import Network
from longtail.trainer.model.precision import exact_float32

PROBE_IMAGES = 2


def with_linear_head(network: Network, weight: torch.Tensor, bias: torch.Tensor) -> Network:
    """The same backbone, under a linear head that reads its features as the present head does."""
    unit_features = network.head.unit_features
    head = LinearClassifier(weight.shape[1], len(weight), unit_features).to(weight)
    head.load_state_dict({"weight": weight, "bias": bias})
    settings = Linear(name="linear", unit_features=unit_features).model_dump()
    architecture = network.architecture.model_copy(update={"head": settings, "outputs": len(weight)})
    return Network(architecture, network.backbone, head).to(weight.device).eval()


@torch.no_grad()
def folded(network: Network) -> Network | None:
    """The network with a linear head, or None if its own does something that no linear layer can."""
    try:
        weight, bias = network.eval().head.folded()
    except NotImplementedError:
        return None
    plain = with_linear_head(network, weight, bias)
    # A user's head may inherit `folded` and change `forward`, so the two are compared.
    size = network.architecture.image_size
    probe = torch.randint(256, (PROBE_IMAGES, 3, size, size), generator=torch.Generator().manual_seed(0))
    with exact_float32(network):
        own, folded_logits = (each(probe.to(weight.device)).logits for each in (network, plain))
    return plain if (own - folded_logits).abs().max() <= 1e-3 * own.abs().max() else None
