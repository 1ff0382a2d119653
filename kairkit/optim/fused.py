"""torch's fused kernels: which optimisers may use them, and what they need to skip a step on the device.

The protocol is `GradScaler`'s. If `optimizer._step_supports_amp_scaling` is true, the caller may set
`optimizer.found_inf` to a float32 scalar on the device. Where that is 1, `step()` changes nothing, and nobody waits.
"""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

from kairkit.core.backends import backend_of
from kairkit.optim.held import parameters_of


def can_fuse(parameters: Sequence[Tensor]) -> bool:
    """The kernels take real tensors without gaps, and walk their memory side by side."""
    devices = {parameter.device for parameter in parameters}
    return (
        len(devices) == 1
        and backend_of(devices.pop()).fuses_optimizers
        and all(parameter.dtype.is_floating_point and _is_dense(parameter) for parameter in parameters)
    )


def has_sparse_gradients(network: nn.Module) -> bool:
    tables = (layer for layer in network.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    return any(table.sparse and table.weight.requires_grad for table in tables)


def steps_as(kind: Any, *known: type[Optimizer]) -> bool:
    """Whether `kind` is one of these classes, or derives from one and leaves its `step` alone.

    What a subclass adds to the step would not be skipped.
    """
    step = inspect.unwrap(getattr(kind, "step", kind))  # torch wraps the `step` of each class that it meets
    return any(step is inspect.unwrap(other.step) for other in known)


def prepare_fused(optimizer: Adam | SGD) -> None:
    """Keep a fused optimiser of torch's true to the protocol, or withdraw its flag."""
    optimizer.register_step_pre_hook(_before_step)
    optimizer.register_load_state_dict_pre_hook(_stay_fused)
    optimizer.register_load_state_dict_post_hook(align_state)
    # With dampening, SGD's first step differs from one at zero momentum, so the host must know which is the first.
    is_dampened = any(group.get("dampening") for group in optimizer.param_groups)
    if is_dampened or not can_fuse(parameters_of(optimizer)) or not steps_as(type(optimizer), Adam, SGD):
        vars(optimizer)["_step_supports_amp_scaling"] = False


def laid_out_alike(one: Tensor, other: Tensor) -> bool:
    """For tensors of one shape. The stride of an axis of length 1 means nothing."""
    ours, theirs = one.stride(), other.stride()
    return ours == theirs or all(a == b or size == 1 for a, b, size in zip(ours, theirs, one.shape))


def align_gradients(parameters: Iterable[Tensor]) -> None:
    """`backward` lays a gradient out as its parameter, but one that a task assigns may lie otherwise."""
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and (gradient.is_sparse or not laid_out_alike(gradient, parameter)):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.detach().to_dense())


def align_state(optimizer: Optimizer) -> None:
    """Lay the moments out as their parameters, whatever the run that saved them did."""
    for parameter, moments in optimizer.state.items():
        for name, moment in moments.items():
            is_moment = isinstance(moment, Tensor) and moment.ndim > 1 and moment.shape == parameter.shape
            if is_moment and not moment.is_sparse and moment.stride() != parameter.stride():
                moments[name] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)


def _is_dense(parameter: Tensor) -> bool:
    if nn.parameter.is_lazy(parameter):
        return True
    return not parameter.is_sparse and laid_out_alike(parameter, torch.empty_like(parameter, device="meta"))


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        align_gradients(group["params"])
        if group.get("momentum") and not group.get("dampening"):
            # torch leaves SGD's momentum uninitialised until a step fills it, which a skipped one does not.
            for parameter in group["params"]:
                if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _stay_fused(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """torch takes the choice of kernels from the file, and the others refuse `found_inf`."""
    return saved | {"param_groups": [group | {"fused": True, "foreach": None} for group in saved["param_groups"]]}
