"""Folding BatchNorm into the layer that feeds it, which leaves the function in evaluation mode unchanged.

Pairs come from the data-flow graph. Where torch.fx cannot trace a module, its children are traced one by one, and
neighbours in a Sequential count as connected.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from kairkit.core.backends import backend_of
from kairkit.core.copies import copy_of

_NORM_AFTER: dict[type[nn.Module], type[_BatchNorm]] = {
    nn.Linear: nn.BatchNorm1d,
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
    nn.ConvTranspose1d: nn.BatchNorm1d,
    nn.ConvTranspose2d: nn.BatchNorm2d,
    nn.ConvTranspose3d: nn.BatchNorm3d,
}
_LEAVES = (*_NORM_AFTER, _BatchNorm)
# timm's layers that normalise, then run their children: dropout and an activation.
_NORMS_WITH_ACTIVATION = ("BatchNormAct2d.forward", "SyncBatchNormAct.forward")


def fold_batchnorm(network: nn.Module) -> int:
    """Fold every pair and tidy the Sequentials, in place. Returns the number of pairs."""
    flow = _DataFlow(network)
    count = _merge(network, flow)
    if count:
        _tidy(network, lambda sequential: sequential in flow.run_whole)
    vars(network)["batchnorm_folded"] = True
    return count


def can_fold(network: nn.Module) -> bool:
    return bool(_DataFlow(network).pairs())


def merge_bn(model: nn.Module) -> None:
    """Fold every pair. The other layers keep their numbers."""
    _merge(model, _DataFlow(model))


def tidy_sequential(model: nn.Module) -> None:
    """Replace each Sequential that has a single member by that member."""
    _tidy(model, _is_chain)


def deleteLayer(model: nn.Module, layer_type: type[nn.Module] = nn.BatchNorm2d) -> None:
    """Remove all layers of a type, without folding. The other layers keep their numbers."""
    for layer in [module for module in model.modules() if isinstance(module, layer_type)]:
        _remove(model, layer, _is_chain)


class _DataFlow:
    """Which module hands its output to which. None stands for anything else, and for what cannot be seen."""

    def __init__(self, network: nn.Module) -> None:
        self.consumers: defaultdict[Any, set[Any]] = defaultdict(set)
        self.producers: defaultdict[Any, set[Any]] = defaultdict(set)
        self.run_whole: set[nn.Module] = set()
        """The Sequentials that are only ever called. Code that indexes the others relies on their positions."""
        self._reached_into: set[nn.Module] = set()
        self._owners = Counter(id(p) for module in network.modules() for p in module.parameters(recurse=False))
        if any(isinstance(module, _BatchNorm) for module in network.modules()):
            self.run_whole.update(filter(_is_chain, [network]))
            self._explore(network)
        self.run_whole -= self._reached_into

    def pairs(self) -> list[tuple[Any, Any]]:
        """Each layer and BatchNorm of which the first feeds only the second, and the second is fed by no other."""
        return [
            (layer, norm)
            for layer, consumers in self.consumers.items()
            for norm in consumers
            if len(consumers) == 1
            and self.producers[norm] == {layer}
            and _fit_together(layer, norm)
            and all(self._owners[id(parameter)] == 1 for parameter in layer.parameters())
        ]

    def _explore(self, module: nn.Module) -> None:
        if isinstance(module, _LEAVES) or not any(isinstance(inner, _LEAVES) for inner in module.modules()):
            return
        try:
            traces = [_Trace(module, training) for training in (False, True)]
        except Exception:  # tracing runs arbitrary code on stand-ins for tensors, and any error may come of it
            children: list[Any] = list(module._modules.values())
            if _is_chain(module):
                self.run_whole.update(filter(_is_chain, children))
                links = list(pairwise([None, *children, None]))
            else:
                links = [link for child in children for link in ((None, child), (child, None))]
            self._connect(links)
            for child in module.children():
                self._explore(child)
        else:
            for trace in traces:
                self._connect(trace.links)
                self.run_whole.update(callee for _, callee in trace.calls if _is_chain(callee))
                strays = {callee for caller, callee in trace.calls if callee not in caller.children()}
                self._reached_into |= {owner for owner in module.modules() if strays.intersection(owner.children())}

    def _connect(self, links: list[tuple[Any, Any]]) -> None:
        for producer, consumer in links:
            self.consumers[producer].add(consumer)
            self.producers[consumer].add(producer)


class _Trace(fx.Tracer):
    """One pass through `module`: `links` from producer to consumer, and `calls` from caller to callee."""

    def __init__(self, module: nn.Module, training: bool) -> None:
        super().__init__()
        # A forward pass may change a module's attributes and buffers, so a copy is traced. It shares the weights.
        twin = copy_of(module, share_parameters=True).train(training)
        self._originals = dict(zip(twin.modules(), module.modules()))
        self._callers = [module]
        self.calls: list[tuple[nn.Module, nn.Module]] = []
        self.links: list[tuple[Any, Any]] = []
        nodes = self.trace(twin).nodes
        modules = {node: module.get_submodule(node.target) for node in nodes if node.op == "call_module"}
        for node in nodes:
            self.links += [(modules.get(node), modules.get(user)) for user in node.users]
            if node.op == "get_attr":  # the layer's weights are also read directly
                self.links.append((module.get_submodule(node.target.rpartition(".")[0]), None))

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, _LEAVES) or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.calls.append((self._callers[-1], self._originals[m]))
        self._callers.append(self._originals[m])
        output = super().call_module(m, forward, args, kwargs)
        self._callers.pop()
        return output


def _fit_together(layer: Any, norm: Any) -> bool:
    """Whether both compute what the formula assumes. Subclasses, hooks and spectral normalisation may not."""
    kind = next((kind for kind in _NORM_AFTER if isinstance(layer, kind)), None)
    if kind is None or not isinstance(norm, _NORM_AFTER[kind] | nn.SyncBatchNorm):
        return False
    plain_norm = type(norm).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
    return (
        type(layer).forward is kind.forward
        and isinstance(layer.weight, nn.Parameter)
        and (plain_norm or _has_activation(norm))
        and norm.running_var is not None
        and norm.num_features == (layer.out_features if kind is nn.Linear else layer.out_channels)
        and not (layer._forward_hooks or norm._forward_pre_hooks or norm._forward_hooks)
    )


def _has_activation(norm: nn.Module) -> bool:
    return type(norm).forward.__qualname__ in _NORMS_WITH_ACTIVATION


def _is_chain(module: nn.Module | None) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def _merge(network: nn.Module, flow: _DataFlow) -> int:
    pairs = flow.pairs()
    for layer, norm in pairs:
        _absorb(layer, norm)
        rest = nn.Sequential(OrderedDict(norm.named_children())).train(norm.training) if _has_activation(norm) else None
        _remove(network, norm, lambda parent: parent in flow.run_whole, rest)
    return len(pairs)


@torch.no_grad()
def _absorb(layer: Any, norm: Any) -> None:
    def exact(tensor: torch.Tensor | None, default: float = 0.0) -> Any:
        if tensor is None:
            return default
        return (tensor if backend_of(tensor.device).has_float64 else tensor.cpu()).double()

    factor = exact(norm.weight, 1.0) / (exact(norm.running_var) + norm.eps).sqrt()
    bias = factor * (exact(layer.bias) - exact(norm.running_mean)) + exact(norm.bias)
    weight = exact(layer.weight)
    if getattr(layer, "transposed", False):  # its weight is in x (out / groups) x kernel
        weight = weight.reshape(layer.groups, -1, *weight.shape[1:]).flatten(3) * factor.view(layer.groups, 1, -1, 1)
    else:
        weight = weight.flatten(1) * factor[:, None]
    layer.weight.copy_(weight.reshape(layer.weight.shape).to(layer.weight.dtype))
    if layer.bias is None:
        layer.bias = nn.Parameter(layer.weight.new_empty(len(bias)), layer.weight.requires_grad)
    layer.bias.copy_(bias.to(layer.bias.dtype))


def _remove(
    network: nn.Module, layer: nn.Module, may_shrink: Callable[[nn.Module], bool], rest: nn.Module | None = None
) -> None:
    """Take `layer` out wherever it is registered. `rest` takes its place, or an Identity where one is needed."""
    places = [(parent, name) for parent in network.modules() for name, held in parent._modules.items() if held is layer]
    for parent, name in places:
        if rest is None and may_shrink(parent):
            delattr(parent, name)
        else:
            setattr(parent, name, nn.Identity().train(layer.training) if rest is None else rest)


def _tidy(module: nn.Module, may_replace: Callable[[nn.Module], bool]) -> None:
    for name, child in list(module.named_children()):
        _tidy(child, may_replace)
        if may_replace(child) and len(child._modules) == 1:
            setattr(module, name, next(child.children()))
