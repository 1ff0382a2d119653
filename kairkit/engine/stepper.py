"""One training step: precision, micro-batches, the exchange between ranks, clipping and the update."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kairkit.core import ranks
from kairkit.core.backends import backend_of
from kairkit.core.devices import devices_of_process, fastest_precision, prepare_gpu
from kairkit.core.errors import InputError, some
from kairkit.core.seed import seed_generators
from kairkit.engine.discovery import find, optimizers
from kairkit.engine.gate import is_gated, obeys_gate
from kairkit.engine.guard import Guard, changing_buffers
from kairkit.engine.renewed import Renewals
from kairkit.engine.step_options import ParallelOptions, StepOptions
from kairkit.engine.transfers import copied_ahead, micro_batches, read_numbers
from kairkit.engine.wrapper import Wrapper, gains_from_channels_last, to_channels_last
from kairkit.nn.synced import sync_batchnorm
from kairkit.optim.held import parameters_of

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

logger = logging.getLogger("train")


class SteppedTask(Protocol):
    """What a step needs of a task, besides the networks and optimisers among its attributes."""

    opt: dict[str, Any]
    opt_train: dict[str, Any]
    log_dict: dict[str, float]

    def feed_data(self, data: Mapping[str, Any]) -> None: ...
    def optimize_parameters(self, current_step: int) -> None: ...
    def after_update(self, current_step: int) -> None: ...
    def current_log(self) -> dict[str, float]: ...


class Stepper:
    """Does the mechanics of a step, for a task that returns its losses and for one that steps its own optimisers."""

    def __init__(self, task: SteppedTask) -> None:
        self.task = task
        self.options = StepOptions.read(task.opt.get("train"), where="train")
        self.parallel = ParallelOptions.read(task.opt)
        self.devices = devices_of_process(task.opt.get("gpu_ids"), task.opt.get("device"))
        self.backend = backend_of(self.devices[0])
        self.guard = Guard(self.options.max_skipped_steps, lambda: self.task.log_dict)
        self.precision = self.options.precision or (fastest_precision(self.devices[0]) if self.options.fast else "fp32")
        self.dtype = _DTYPES[self.precision]
        self.scaler = torch.amp.GradScaler(self.devices[0].type, enabled=self.precision == "fp16")
        self.parts = 1  # micro-batches in the current step
        self.renewed = Renewals()
        self.stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # whose gradients the last step used up
        self.loss_names: set[str] = set()  # the entries of `compute_losses` that have been minimised
        self._part = 0
        self._active = self._updating = self._judged = False
        self._may_run_ahead = False  # in this step
        self._objectives: list[Tensor] = []
        self._log: dict[str, Tensor] = {}
        self._watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        is_train, is_alone = bool(task.opt.get("is_train")), len(self.devices) == 1
        prepare_gpu(self.devices[0], fast=self.options.fast and is_train, deterministic=self.options.deterministic)
        self._uses_graphs = isinstance(self.options.compile, str) and is_alone
        if self.backend.is_gpu:
            trains = f", training in {self.precision}" if is_train else ""
            logger.info(f"Using {', '.join(map(self.backend.name, self.devices))}{trains}.")
        if is_train and self._uses_graphs:
            self._require_one_pass()
        if is_train and not is_alone:
            self._warn_of_data_parallel()

    def _warn_of_data_parallel(self) -> None:
        for key, value in (("train.compile", self.options.compile), ("sync_batchnorm", self.parallel.sync_batchnorm)):
            if value:
                logger.warning(f'{key} does nothing under DataParallel. Set "dist": true, for a process on each GPU.')

    def _require_one_pass(self) -> None:
        """A CUDA graph's next replay overwrites its outputs and its gradients."""
        if sum("optimize_parameters" in vars(kind) for kind in type(self.task).__mro__) > 1:
            cause = f"{type(self.task).__name__} has its own optimize_parameters()"
        elif self.options.accumulation_steps > 1:
            cause = "train.accumulation_steps keeps gradients from one pass to the next"
        else:
            return
        raise InputError(
            f'train.compile: "{self.options.compile}" uses CUDA graphs, which cannot be used, as {cause}. '
            "Set it to true, which compiles without them."
        )

    def prefetch(self, batches: Iterator[Any]) -> Iterator[Any]:
        """With `fast`, images reach the GPU ahead of their step. Otherwise `feed_data` gets them on the CPU."""
        return copied_ahead(batches, self.devices[0]) if self.backend.copies_ahead and self.options.fast else batches

    def lay_out(self, network: nn.Module) -> None:
        if self.options.fast and gains_from_channels_last(network, self.devices[0]):
            to_channels_last(network)

    def wrap(self, network: nn.Module) -> Wrapper:
        on_gpu = self.backend.is_gpu
        if self.parallel.sync_batchnorm and ranks.get_world_size() > 1:
            if not on_gpu:
                logger.warning("sync_batchnorm needs GPUs. Here each rank takes statistics over its own samples.")
            elif left := sync_batchnorm(network):
                logger.warning(
                    f"sync_batchnorm leaves out {some(left)}, which has a forward() of its own. There each rank takes "
                    "statistics over its own samples. Derive it from torch.nn.SyncBatchNorm to have it synchronised."
                )
        self.lay_out(network)
        return Wrapper(
            network,
            self.devices,
            self.dtype,
            self.options.compile,
            find_unused_parameters=self.parallel.find_unused_parameters,
            # DDP learns a static graph in its first pass, and fails if that pass exchanges nothing.
            static_graph=self.parallel.use_static_graph and self.options.accumulation_steps == 1,
            fixed_order=self.options.deterministic or not on_gpu,
        )

    def run(self, batch: Mapping[str, Any], step: int) -> None:
        """Feed the task each micro-batch and let it optimise."""
        seed, rank = self.task.opt_train.get("manual_seed") or 0, ranks.get_rank()
        self.renewed.stale = set(Renewals.NAMES)
        with self._step(step, self.options.accumulation_steps, self.backend.runs_ahead) as wrappers:
            for number, part in enumerate(micro_batches(batch, self.parts)):
                self._part = number
                for wrapper in wrappers:
                    wrapper.begin_part(is_last=number == self.parts - 1)
                seed_generators(seed, "step", step, self._part, rank, device=self.devices[0])
                self.task.feed_data(part)
                self.task.optimize_parameters(step)

    def settle(self) -> None:
        """Wait for the steps so far, report those that were skipped, and stop after too many. Every rank calls this."""
        self.guard.tally.settle()

    def last_log(self) -> Mapping[str, float]:
        """The task's log as of the last wait for the device."""
        return vars(self.task)["log_dict"] if self.guard.tally.is_behind() else self.task.current_log() or {}

    @contextmanager
    def updating(self, step: int) -> Iterator[None]:
        """Call `backward` inside. After a step's last micro-batch, every optimiser that got gradients steps."""
        if not self._active:  # called by a script with a loop of its own
            with self._step(step, parts=1), self.updating(step):
                yield
            return
        if self._part == 0:
            for optimizer in find(self.task, Optimizer).values():
                _drop_gradients(optimizer)
                self.stepped.add(optimizer)
        yield
        if self._part == self.parts - 1:
            self._update(step)

    def backward(self, losses: Mapping[str, Tensor], *, log: bool = True) -> None:
        """Add the gradient of the losses' sum. An entry that carries no gradient is only logged."""
        if not isinstance(losses, Mapping) or not all(_as_tensor(v).numel() == 1 for v in losses.values()):
            raise InputError(f'{type(self.task).__name__}: losses are a dict of single numbers: {{"G_loss": loss}}.')
        minimised = {name: loss for name, loss in losses.items() if isinstance(loss, Tensor) and loss.requires_grad}
        self.loss_names |= minimised.keys()
        if not (terms := list(minimised.values())):
            raise InputError(f"{type(self.task).__name__}: none of {list(losses)} depends on a trainable parameter.")
        objective = sum(terms[1:], terms[0])
        self.scaler.scale(objective / self.parts if self.parts > 1 else objective).backward()
        self._objectives.append(objective.detach())
        if log:
            self.log(losses)

    def log(self, values: Mapping[str, Tensor]) -> None:
        """Put single numbers into the task's log, as means over the step's micro-batches."""
        for name, value in values.items():
            share = _as_tensor(value).detach()
            share = share.reshape(()) if share.ndim else share
            share = share.clone() if self.parts == 1 and share.is_floating_point() else share / self.parts
            self._log[name] = self._log[name] + share if name in self._log else share

    @contextmanager
    def _step(self, step: int, parts: int, may_run_ahead: bool = False) -> Iterator[list[Wrapper]]:
        if self._uses_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        modules = find(self.task, nn.Module)
        wrappers = [module for module in modules.values() if isinstance(module, Wrapper)]
        for wrapper in wrappers:
            wrapper.begin_step()
        for optimizer in find(self.task, Optimizer).values():
            if optimizer not in self._watched:
                self._watched.add(optimizer)
                optimizer.register_step_pre_hook(self._before_own_step)
        self.guard.begin(module for name, module in modules.items() if name != "netE")
        self.parts, self._part, self._objectives, self._log = parts, 0, [], {}
        self._active, self._judged, self._may_run_ahead = True, False, may_run_ahead
        self.stepped.clear()
        try:
            yield wrappers
            self._end(step)
        finally:
            self._active, self.parts = False, 1
            self.guard.forget_verdict()
            self.renewed.stale.clear()
        if ranks.get_world_size() > 1:
            ranks.copy_from_main(changing_buffers(wrappers))

    def _end(self, step: int) -> None:
        if self.guard.gate.spoilt is not None:
            self.guard.end_on_device(step, self._log, self.scaler)
            return
        if not self._judged:
            self.guard.passes([])
        overflow_is_usual = self.guard.spoilt and self.scaler.is_enabled() and self.scaler.get_scale() > 1
        self.guard.end(step, self.task.current_log() or {}, overflow_is_usual)

    def _update(self, step: int) -> None:
        ready = {label: (o, p) for label, o in optimizers(self.task).items() if (p := self._with_gradients(o))}
        for optimizer, _ in ready.values():
            if isinstance(optimizer, torch.optim.LBFGS):
                raise InputError("LBFGS needs a closure. Step it in an optimize_parameters() of your own.")
            self.scaler.unscale_(optimizer)
        gradients = [p.grad for _, parameters in ready.values() for p in parameters if p.grad is not None]
        goes_on, self._judged = self._judge([optimizer for optimizer, _ in ready.values()], gradients), True
        self._updating = True
        try:
            for label, (optimizer, parameters) in ready.items() if goes_on else ():
                if (limit := self.task.opt_train.get(f"{label}_optimizer_clipgrad") or 0) > 0:
                    nn.utils.clip_grad_norm_(parameters, limit)
                self.guard.gate.step(optimizer)  # the scaler would wait to learn what the guard has judged
        finally:
            self._updating = False
        if ready:
            self.scaler.update()
        if goes_on:
            self.task.after_update(step)

    def _judge(self, stepping: list[Optimizer], gradients: list[Tensor]) -> bool:
        """Whether to go on with the update: always, if the device can skip it. Otherwise the step waits here."""
        if self._may_run_ahead:
            can_skip = bool(gradients) and not self._judged and is_gated(self.task) and all(map(obeys_gate, stepping))
            can_skip = can_skip and {tensor.device for tensor in (*gradients, *self._objectives)} == {self.devices[0]}
            if not ranks.largest(not can_skip):  # between the hosts: the two ways exchange other things
                self.guard.judge_on_device(gradients, self._objectives)
                return True
        numbers = read_numbers([*self._log.values(), *self.guard.norms(gradients, self._objectives)])
        self.task.log_dict.update(zip(self._log, numbers))
        return self.guard.judge(numbers[len(self._log) :])

    def _before_own_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Guard a subclass that calls `backward` and `step` itself: without gradients, its step does nothing."""
        if self._updating or not self._active:
            return
        self.stepped.add(optimizer)
        if self.scaler.is_enabled() or self.parts > 1:
            option = 'train.precision: "fp16"' if self.scaler.is_enabled() else "train.accumulation_steps"
            raise InputError(
                f"{option} cannot be used, as {type(self.task).__name__} steps its optimiser itself. "
                'Let it return its losses from compute_losses(), or do without ("bf16" works as it is).'
            )
        self._judged = True
        if not self.guard.passes([p.grad for p in self._with_gradients(optimizer) if p.grad is not None]):
            optimizer.zero_grad()

    def _with_gradients(self, optimizer: Optimizer) -> list[Tensor]:
        """The parameters that have a gradient, which is by then the mean over ranks."""
        parameters = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        if ranks.get_world_size() > 1:
            # What DDP did not see (a loss with weights, a pass through `.module`) would let the ranks drift apart.
            exchanged = set().union(*(wrapper.exchanged for wrapper in find(self.task, Wrapper).values()))
            ranks.gather_grad(parameter for parameter in parameters if id(parameter) not in exchanged)
        return parameters


def _drop_gradients(optimizer: Optimizer) -> None:
    """What torch's `zero_grad` does, whose notes for the profiler cost a small network 2% of its step."""
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.as_tensor(value)
