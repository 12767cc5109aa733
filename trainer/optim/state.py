"""Converting an optimiser's state to and from unsharded tensors, with keys such as `exp_avg/head.weight`.

In this form a checkpoint loads with any backend and on any number of ranks.
"""

import io
from typing import Any

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]
Parameters = dict[str, nn.Parameter]
# State that is not a tensor is serialised to bytes, and stored under one of these key prefixes: "other" for a
# parameter's state, "group" for a parameter group's (keyed by its first parameter), and "own" for the optimiser's.
OTHER_STATE, GROUP_STATE, OWN_STATE = "other", "group", "own"
# These keys of a parameter group are not stored, since the recipe and the device set them at each start.
GROUP_SETTINGS = {"params", "param_names", "lr", "fused", "foreach", "capturable"}


def state_tensors(optimizer: torch.optim.Optimizer, parameters: Parameters) -> Tensors:
    state, names = optimizer.state_dict(), _names_by_position(optimizer, parameters)
    by_parameter, groups = state.pop("state"), state.pop("param_groups")
    tensors: Tensors = {}
    for at, name in enumerate(names):
        own = by_parameter.pop(at, {})
        tensors |= {f"{kind}/{name}": value for kind, value in own.items() if isinstance(value, Tensor)}
        if others := {kind: value for kind, value in own.items() if not isinstance(value, Tensor)}:
            tensors[f"{OTHER_STATE}/{name}"] = _packed(others)
    for group in groups:  # some optimisers keep their step count in the group
        own = {key: value for key, value in group.items() if key not in GROUP_SETTINGS}
        tensors[f"{GROUP_STATE}/{names[group['params'][0]]}"] = _packed(own)
    if state or by_parameter:
        tensors[f"{OWN_STATE}/"] = _packed(state | {"state": by_parameter})
    return tensors


def load_state_tensors(optimizer: torch.optim.Optimizer, parameters: Parameters, tensors: Tensors) -> None:
    state, names = optimizer.state_dict(), _names_by_position(optimizer, parameters)
    if (own := tensors.get(f"{OWN_STATE}/")) is not None:
        state |= _unpacked(own)
    for group in state["param_groups"]:
        if (stored := tensors.get(f"{GROUP_STATE}/{names[group['params'][0]]}")) is not None:
            group |= _unpacked(stored)
    positions = {name: at for at, name in enumerate(names)}
    for name, kinds in by_name(tensors).items():
        others = _unpacked(kinds.pop(OTHER_STATE)) if OTHER_STATE in kinds else {}
        like = parameters[name]
        # Fused kernels assume that the state has the same memory layout as its parameter.
        state["state"][positions[name]] = others | {
            kind: torch.empty_like(like, dtype=value.dtype).copy_(value)
            if value.shape == like.shape and kind != "step"
            else value.clone()
            for kind, value in kinds.items()
        }
    optimizer.load_state_dict(state)


def without_group_setting(tensors: Tensors, setting: str) -> Tensors:
    """Remove a setting from the stored parameter groups, so that loading them keeps the optimiser's own value."""
    groups = {name: _unpacked(packed) for name, packed in tensors.items() if name.startswith(f"{GROUP_STATE}/")}
    for group in groups.values():
        group.pop(setting, None)
    return tensors | {name: _packed(group) for name, group in groups.items()}


def by_name(tensors: Tensors) -> dict[str, Tensors]:
    """Regroup `{"kind/name": tensor}` as `{name: {kind: tensor}}`, where a kind is, for example, `exp_avg`."""
    found: dict[str, Tensors] = {}
    for key, value in tensors.items():
        kind, _, name = key.partition("/")
        if kind not in (GROUP_STATE, OWN_STATE):
            found.setdefault(name, {})[kind] = value
    return found


def _names_by_position(optimizer: torch.optim.Optimizer, parameters: Parameters) -> list[str]:
    names = {parameter: name for name, parameter in parameters.items()}
    return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]


def _packed(value: dict[Any, Any]) -> Tensor:
    torch.save(value, buffer := io.BytesIO())
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def _unpacked(packed: Tensor) -> dict[Any, Any]:
    return torch.load(io.BytesIO(packed.numpy().tobytes()), map_location="cpu", weights_only=True)
