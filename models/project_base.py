"""The `ModelBase` of a project built on KAIR: its own class, set on top of ours."""

import ast
import functools
import inspect
import logging
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, ClassVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from kairkit.config.kair_code import base_classes, is_kairs, methods_of_base
from kairkit.config.registry import Declaration
from kairkit.config.schema import Block
from kairkit.core.errors import InputError
from kairkit.core.project import parsed
from kairkit.engine.step_options import ParallelOptions, StepOptions
from kairkit.engine.wrapper import Wrapper, bare
from kairkit.metrics.protocol import TestOptions
from kairkit.nn.onnx import OnnxNetwork, WholeGraph
from kairkit.optim.ema import AverageOptions

from .model_base import MergeOptions, ModelBase

# Devices, files and descriptions are ours in any case.
_REPLACED = (
    "model_to_device", "get_bare_model", "save_network", "load_network", "save_optimizer", "load_optimizer",
    "current_learning_rate", "describe_network", "describe_params",
)  # fmt: skip
# These bear on what is learnt, so a version that is not KAIR's stays.
_REPLACED_IF_KAIRS = ("update_learning_rate", "update_E", "requires_grad", "merge_bnorm_train", "merge_bnorm_test")
_BASE_IN_MODULE = "_kairkit_base"

logger = logging.getLogger("train")


class ProjectBase(ModelBase):
    declarations: ClassVar[tuple[Declaration, ...]] = (
        Block((), ParallelOptions),
        Block((), MergeOptions),
        Block(("train",), StepOptions),
        Block(("train",), AverageOptions, "E_"),
        Block(("test",), TestOptions),
    )

    def __init__(self, opt: dict[str, Any] | None = None) -> None:
        """The project's own `__init__` comes after this one, and may call it again, without options."""
        if opt is not None and "stepper" not in vars(self):
            super().__init__(opt)
            if "find_unused_parameters" not in opt:  # as in KAIR's `model_to_device`
                self.stepper.parallel = self.stepper.parallel.model_copy(update={"find_unused_parameters": True})
            if self.stepper.options.accumulation_steps > 1:
                logger.warning("train.accumulation_steps is left to the project's code, which steps by itself.")
                self.stepper.options = self.stepper.options.model_copy(update={"accumulation_steps": 1})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("stepper", "state") and name in vars(self):
            raise AttributeError(f"kairkit's ModelBase needs the name `{name}` for itself. Rename the project's.")
        if name == "device" and name in vars(self):  # KAIR says "cuda" whether there is one or not
            return
        if isinstance(value, nn.DataParallel | DistributedDataParallel) and not isinstance(value, Wrapper):
            value = self.model_to_device(value)
        super().__setattr__(name, value)

    def model_to_device(self, network: nn.Module) -> nn.Module:
        return super().model_to_device(bare(network))

    def load_network(self, load_path: str, network: nn.Module, strict: bool = True, param_key: str = "params") -> None:
        if not isinstance(network, OnnxNetwork | WholeGraph):  # it is its own file
            # In a test, a layer left at random would be scored.
            super().load_network(load_path, network, bool(strict) or not self.is_train, param_key)


class BaseLoader(SourceFileLoader):
    """Runs the project's `model_base.py` with `ProjectBase` as the first base of its class."""

    def exec_module(self, module: ModuleType) -> None:
        code = parsed(self.get_data(self.path), self.path)
        if not (classes := base_classes(code)):
            raise InputError(f"{self.path} has no class ModelBase.")
        for node in classes:
            node.bases.insert(0, ast.copy_location(ast.Name(_BASE_IN_MODULE, ast.Load()), node))
        vars(module)[_BASE_IN_MODULE] = ProjectBase
        exec(compile(code, self.path, "exec", dont_inherit=True), vars(module))
        if issubclass(module.ModelBase, nn.Module):
            raise InputError(
                f"{self.path}, line {classes[-1].lineno}: ModelBase is a torch.nn.Module, whose attributes kairkit "
                "cannot save and resume. Remove that base class."
            )
        _put_ours_in(module.ModelBase, methods_of_base(code), self.path)


def _put_ours_in(base: Any, methods: dict[str, ast.FunctionDef], path: str) -> None:
    for name in (name for name in (*_REPLACED, *_REPLACED_IF_KAIRS) if name in methods):
        place = f"{path}, line {methods[name].lineno}"
        if is_kairs(methods[name]) or name in _REPLACED:
            setattr(base, name, _called_like(vars(base)[name], getattr(ProjectBase, name)))
        if not is_kairs(methods[name]) and name in _REPLACED:
            logger.warning(f"{place}: the project has changed {name}(), and kairkit's is used in its place.")
        elif not is_kairs(methods[name]):
            logger.info(f"{place}: the project has changed {name}(), so its version is used in place of kairkit's.")
    theirs = base.__init__

    @functools.wraps(theirs)
    def after_ours(self: ProjectBase, opt: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        ProjectBase.__init__(self, opt)
        theirs(self, opt, *args, **kwargs)

    base.__init__ = after_ours


def _called_like(theirs: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    """`ours`, with the arguments and defaults that the project's callers count on, such as `strict=False`."""
    if not inspect.isfunction(theirs):
        return ours
    signature, wanted = inspect.signature(theirs), inspect.signature(ours).parameters
    required = {name for name, parameter in wanted.items() if parameter.default is parameter.empty}
    if not required <= signature.parameters.keys():
        return ours

    def method(*args: Any, **kwargs: Any) -> Any:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError:  # a call from kairkit's own code
            return ours(*args, **kwargs)
        call.apply_defaults()
        return ours(**{name: value for name, value in call.arguments.items() if name in wanted})

    return method
