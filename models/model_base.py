"""The base class of every task."""

import logging
import os
import warnings
from abc import ABC
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, SequentialLR

from kairkit.config.registry import Declaration, Registry
from kairkit.config.schema import Block, Options
from kairkit.core.backends import backend_of, to_device
from kairkit.core.copies import copy_of
from kairkit.core.errors import InputError
from kairkit.core.nested import map_tensors
from kairkit.engine import discovery
from kairkit.engine.gate import gated
from kairkit.engine.renewed import Renewed
from kairkit.engine.state import TaskState
from kairkit.engine.step_options import ParallelOptions, StepOptions
from kairkit.engine.stepper import Stepper
from kairkit.engine.tally import ReadOnUse
from kairkit.engine.transfers import batch_as_dict
from kairkit.engine.wrapper import Wrapper, bare
from kairkit.inference.agreement import VALUES_HOOK, has_own_hook
from kairkit.inference.request import Request
from kairkit.metrics import protocol
from kairkit.nn import summary
from kairkit.nn.frozen import freeze
from kairkit.nn.modes import evaluation_mode
from kairkit.nn.onnx import InsideGraph
from kairkit.optim import optimizers
from kairkit.optim.ema import AverageOptions, update_average
from kairkit.optim.files import read_optimizer, write_optimizer
from kairkit.optim.schedules import Schedule, ScheduleOptions
from kairkit.optim.slow_start import BackboneTrainingOptions, SlowStart
from kairkit.weights.description import require_same_network
from kairkit.weights.files import load_weights, save_weights
from kairkit.weights.folding import can_fold, fold_batchnorm

from .infer_network import naming_what_fits
from .parts import loading, photos
from .select_network import NETWORKS
from .trained_network import trained_network

_COUNT_FOR_THEMSELVES = (SequentialLR, ChainedScheduler)
_FROWNS = r".*(scheduler\.step\(\)|epoch parameter)"

logger = logging.getLogger("train")


def _allow_telling_the_step() -> None:
    """torch's own schedulers frown on that, which is KAIR's way. Each change of the filters repeats all warnings."""
    if not any(message and message.pattern == _FROWNS for _, message, *_ in warnings.filters):
        warnings.filterwarnings("ignore", _FROWNS)


class MergeOptions(Options):
    merge_bn: bool = False
    """Fold BatchNorm into the layers before it in mid-run, and go on with a fresh optimiser."""
    merge_bn_startpoint: int = -1
    """The step after which to fold. Below 1: before the first."""


class ModelBase(ABC):
    """A task: networks, and the losses that train them. This is a whole one:

        class ModelDenoise(ModelBase):
            def __init__(self, opt):
                super().__init__(opt)
                self.netG = self.model_to_device(define_G(opt))

            def compute_losses(self):
                self.E = self.netG(self.batch["L"])
                return {"G_loss": F.l1_loss(self.E, self.batch["H"])}

    Every other hook has a working default. Networks are attributes named `net<Label>` and optimisers
    `<Label>_optimizer`; G is the one that trains and E its moving average. `stepper` does the mechanics of a step
    and `state` keeps what a resume needs, also for a subclass that replaces `optimize_parameters` in KAIR's manner.
    """

    declarations: ClassVar[tuple[Declaration, ...]] = (
        Block((), ParallelOptions),
        Block((), MergeOptions),
        Block(("train",), StepOptions),
        Block(("train",), AverageOptions, "E_"),
        Block(("train",), BackboneTrainingOptions, "backbone_"),
        *loading.DECLARATIONS,
        *optimizers.optimizer_declarations("G"),
    )
    """The options that this task reads. A subclass extends the tuple to have its own checked."""
    generators: ClassVar[Registry] = NETWORKS
    """The networks that `netG.net_type` chooses from."""
    trained: ClassVar[tuple[str, ...]] = ()
    """Labels of the networks that train, each with its own optimiser. With none, `G_optimizer` trains them all."""
    test_batch_size: ClassVar[int] = 1
    """Samples tested at once. Above 1, `current_scores` gives a value for each."""
    not_saved: ClassVar[tuple[str, ...]] = ("improvements", "_fold_at", "_test_losses", "_slow_start")
    """Attributes that are no state of training. A subclass names only its own."""

    test_batches: Callable[[], Iterable[Mapping[str, Any]]] = tuple
    """Set where a trained task is loaded for the user's files: gives a sample of its test set, if that is at hand."""

    netG: nn.Module
    netE: nn.Module
    batch: dict[str, Any]
    if not TYPE_CHECKING:
        batch, L, H, E = Renewed(), Renewed(), Renewed(), Renewed()
        log_dict = gated(ReadOnUse())

    def __init__(self, opt: dict[str, Any]) -> None:
        self.opt = opt
        self.opt_train: dict[str, Any] = opt.get("train") or {}
        self.is_train = opt.get("is_train")
        self.save_dir: str = (opt.get("path") or {}).get("models", "")
        self.stepper = Stepper(self)
        self.state = TaskState(self)
        self.device = self.stepper.devices[0]
        self.schedulers: list[Any] = []
        self.batch = {}
        self.log_dict: dict[str, float] = OrderedDict()
        self.improvements: list[bool] = []  # for each validation so far, whether it set a new best
        self._average = AverageOptions.read(self.opt_train, "E_", "train")
        self._fold_at = MergeOptions.read(opt).merge_bn_startpoint if opt.get("merge_bn") else None
        self._test_losses: dict[str, Tensor] = {}
        self._slow_start = SlowStart()

    # Setting up

    def init_train(self) -> None:
        self.define_E()
        self.load()
        self.define_loss()
        self.define_optimizer()
        self.load_optimizers()
        self.define_scheduler()

    def model_to_device(self, network: nn.Module) -> nn.Module:
        """Give a network its device, its precision and DDP. The bare network is the result's `module`."""
        return self.stepper.wrap(network)

    def get_bare_model(self, network: nn.Module) -> nn.Module:
        return bare(network)

    def load_frozen(self, path: str, network: nn.Module | None = None) -> nn.Module:
        """A trained network that never changes, on the device. Without `network`, it is built as its file says."""
        return self.model_to_device(freeze(trained_network(path, network, self.opt)))

    def define_E(self) -> None:
        """Make `netE`, if the options ask for an average and there is none yet."""
        if self._average.decay > 0 and self.is_train and not hasattr(self, "netE"):
            self.netE = copy_of(bare(self.netG)).requires_grad_(False).eval()

    def define_loss(self) -> None:  # noqa: B027
        """Build loss modules here. A task that calls plain functions needs none."""

    def define_optimizer(self) -> None:
        networks = {label: network for label, network in discovery.networks(self).items() if label != "E"}
        groups = {label: [networks[label]] for label in self.trained} or {"G": list(networks.values())}
        self._slow_start.release()
        self._slow_start = slow = self.define_slow_start()
        for label, group in groups.items():
            optimizer = optimizers.build_optimizer(group, self.opt_train, label, slow.with_own_rate, slow.factor)
            setattr(self, f"{label}_optimizer", optimizer)

    def define_slow_start(self) -> SlowStart:
        """The part of G that begins to train late, or at a rate of its own."""
        options = BackboneTrainingOptions.read(self.opt_train, "backbone_", "train")
        return SlowStart.of_backbone(bare(self.netG) if hasattr(self, "netG") else None, options)

    def define_scheduler(self) -> None:
        lengths = self.opt_train.get("iters_per_epoch"), self.opt_train.get("total_iter")
        for label, optimizer in discovery.optimizers(self).items():
            options = ScheduleOptions.read(self.opt_train, f"{label}_scheduler_", "train")
            head_start = self.opt_train.get("iters_head_start") or 0
            self.schedulers.append(Schedule(optimizer, options, *lengths, lambda: self.improvements, head_start))

    def requires_grad(self, model: nn.Module, flag: bool = True) -> None:
        model.requires_grad_(flag)

    # Training

    def train_step(self, batch: Mapping[str, Any], step: int) -> None:
        """Step number `step`, from 1: `feed_data` and `optimize_parameters` for each micro-batch."""
        self.update_learning_rate(step)
        self.stepper.run(batch, step)
        self._slow_start.release()
        self.reach_step(step)

    def feed_data(self, data: Mapping[str, Any], need_H: bool = True) -> None:
        """Keep the batch in `batch`, on the device."""
        self.batch = map_tensors(batch_as_dict(data), lambda tensor: to_device(tensor, self.device))

    def input_to_result(self, L: Tensor) -> Any:
        """All the way from images, N x C x h x w in [0, 1], to the result. Validation, `--input` and export run it."""
        return self.netG(L)

    def compute_losses(self) -> dict[str, Tensor]:
        """Run the networks on `batch` and name the losses. Their sum is minimised, and each is logged."""
        raise InputError(f"{type(self).__name__} needs compute_losses(), or else optimize_parameters() and test().")

    @gated
    def optimize_parameters(self, current_step: int = 0) -> None:
        with self.stepper.updating(current_step):
            self.stepper.backward(self.compute_losses())

    @gated
    def after_update(self, current_step: int) -> None:
        """Runs once the optimisers have stepped. A subclass's own version never runs after a skipped step."""
        if self._average.decay > 0 and hasattr(self, "netE"):
            self.update_E(self._average.decay_at(current_step))

    @gated
    def update_E(self, decay: float = 0.999) -> None:
        if not self.stepper.guard.spoilt:
            update_average(bare(self.netE), bare(self.netG), decay, self.stepper.guard.gate)

    def update_learning_rate(self, n: int) -> None:
        for scheduler in self.schedulers:
            if type(scheduler) is not Schedule:
                _allow_telling_the_step()
            scheduler.step() if isinstance(scheduler, _COUNT_FOR_THEMSELVES) else scheduler.step(n)
        if self._slow_start.hold(n) and isinstance(self.netG, Wrapper):
            self.netG.disconnect()  # DDP exchanges the gradients that there were when it was built

    def current_learning_rate(self) -> float:
        first = self.schedulers[0].optimizer if self.schedulers else next(iter(discovery.optimizers(self).values()))
        return float(first.param_groups[0]["lr"])

    @gated
    def current_log(self) -> dict[str, float]:
        return self.log_dict

    def current_losses(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.current_log().items() if "loss" in name.lower()}

    # Testing

    def test(self) -> None:
        """Run the networks on the batch, without changing them."""
        with self.evaluating():
            self._test_losses = {}
            with suppress(InsideGraph):  # an export of the hook has no G to call for the losses
                self._test_losses = self.compute_losses()
            photos.renew_result(self)

    def result_of(self, L: Tensor) -> Tensor:
        """`input_to_result` as `--input` runs it: for any size, so padded and in tiles if need be."""
        with self.evaluating():
            return photos.result_of(self, L)

    def result_to_values(self, result: Tensor) -> Tensor:
        """Replace it if the result is no picture: what `--input` writes, as it is. N x h x w, or N x C x h x w."""
        return result

    def current_visuals(self, need_H: bool = True) -> dict[str, Tensor]:
        """The first sample's input `L`, output `E` and target `H`, as far as the task has them: C x H x W each."""
        found = {name: getattr(self, name, self.batch.get(name)) for name in ("LEH" if need_H else "LE")}
        return OrderedDict((name, t[0].detach().float().cpu()) for name, t in found.items() if isinstance(t, Tensor))

    def current_scores(self) -> dict[str, Any]:
        """The figures of the last `test`, the deciding one first: PSNR and SSIM for pictures, and the losses."""
        return protocol.with_losses(self.current_visuals() or {}, self._test_losses, self.opt, self.device)

    def summarize_scores(self, items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """A test set's figures from those of its samples. A tensor is shown as a picture, and a dict as a table."""
        return protocol.means(items)

    def is_higher_better(self, figure: str) -> bool | None:
        """Which way one of the task's figures improves, unless `train.best_mode` says. None if it is not known."""
        is_loss = figure in self.stepper.loss_names
        if is_loss and figure in self._test_losses:  # it hides a metric of the same name
            return False
        higher = protocol.higher_is_better(figure, self.opt)
        return False if higher is None and is_loss else higher

    def describe_protocol(self) -> str:
        """What a reader needs in order to compare the scores with others."""
        is_own = has_own_hook(self, VALUES_HOOK) and has_own_hook(self, "current_scores")
        return "the task's own scores" if is_own else protocol.describe_protocol(self.opt)

    def predict(self, request: Request) -> int:
        """Run on the user's own files, for `main_test.py --input`. Returns the number of files that failed."""
        return photos.restore_photos(self, request)

    def in_memory_predictor(self) -> Callable[..., Any]:
        """What `predict` does for one file, as a function of an image that a program holds. For `kairkit.load`."""
        return photos.restorer_in_memory(self)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No gradients, exact float32 and every module in evaluation mode, until the block ends."""
        with evaluation_mode(*self.state.modules()), backend_of(self.device).scoring():
            yield

    @contextmanager
    def average_in_place(self) -> Iterator[None]:
        """Let E stand in for G, so that it is scored by the same code."""
        holder, name = (self.netG, "module") if isinstance(self.netG, Wrapper) else (self, "netG")
        trained = getattr(holder, name)
        setattr(holder, name, bare(self.netE))
        try:
            yield
        finally:
            setattr(holder, name, trained)
            self.netE.eval()

    # Files

    def load(self) -> None:
        """Read the weights that `path` names. On a resume, those are the checkpoint's."""
        loading.load_networks(self)

    def load_for_testing(self) -> None:
        """In place of `init_train`: see that G is the one in `path.pretrained_netG`, which may be an ONNX file."""
        loading.load_trained(self)

    def load_optimizers(self) -> None:
        for label, optimizer in discovery.optimizers(self).items():
            if path := loading.optimizer_file(self.opt, label):
                self.load_optimizer(path, optimizer)

    def save(self, iter_label: int | str) -> None:
        for label, network in discovery.networks(self).items():
            self.save_network(self.save_dir, network, label, iter_label)
        for label, optimizer in discovery.optimizers(self).items():
            if self.opt_train.get(f"{label}_optimizer_reuse"):
                self.save_optimizer(self.save_dir, optimizer, f"optimizer{label}", iter_label)

    def save_network(self, save_dir: str, network: nn.Module, network_label: str, iter_label: int | str) -> None:
        path = os.path.join(save_dir, f"{iter_label}_{network_label}.pth")
        save_weights(path, bare(network), self.describe_weights(network, network_label))
        self.state.note_file(bare(network), path)

    def load_network(self, load_path: str, network: nn.Module, strict: bool = True, param_key: str = "params") -> None:
        require_same_network(bare(network), load_path)
        with naming_what_fits(load_path, param_key):
            load_weights(bare(network), load_path, strict=strict, param_key=param_key)
        self.state.note_file(bare(network), load_path)

    def save_optimizer(self, save_dir: str, optimizer: Optimizer, optimizer_label: str, iter_label: int | str) -> None:
        path = os.path.join(save_dir, f"{iter_label}_{optimizer_label}.pth")
        write_optimizer(path, optimizer)
        self.state.note_file(optimizer, path)

    def load_optimizer(self, load_path: str, optimizer: Optimizer) -> None:
        read_optimizer(load_path, optimizer)
        self.state.note_file(optimizer, load_path)

    def describe_weights(self, network: nn.Module, label: str) -> dict[str, Any]:
        """What a weights file says of itself. Its `options` must be enough to build this task for testing."""
        return loading.describe(self.opt, bare(network), label, self.state.step)

    # Folding BatchNorm

    def reach_step(self, step: int) -> None:
        """Note that `step` steps are done, by training or by a resume, and fold BatchNorm if that is due."""
        self.state.step = step
        if self._fold_at is not None and step >= self._fold_at:
            self._fold_at = None
            if can_fold(bare(self.netG)):
                logger.info("^_^ -----merging bnorm----- ^_^")
                with self.state.rebuilding():
                    self.merge_bnorm_train()

    def merge_bnorm_test(self) -> None:
        for label, network in discovery.networks(self).items():
            if label in ("G", "E"):
                fold_batchnorm(bare(network))
                if isinstance(network, Wrapper):
                    network.disconnect()

    def merge_bnorm_train(self) -> None:
        with self.state.rebuilding():
            self.merge_bnorm_test()
            self.schedulers.clear()
            self.define_optimizer()
            self.define_scheduler()

    # Descriptions

    def describe_network(self, network: nn.Module) -> str:
        return summary.describe_model(bare(network), "Networks name")

    def describe_params(self, network: nn.Module) -> str:
        return summary.describe_params(bare(network))

    def info_network(self) -> str:
        networks = sorted(discovery.networks(self).items(), key=lambda item: item[0] != "G")  # compare counts on it
        return "".join(self.describe_network(network) for label, network in networks if label != "E")

    def info_params(self) -> str:
        return self.describe_params(self.netG) if hasattr(self, "netG") else ""

    def print_network(self) -> None:
        print(self.info_network())

    def print_params(self) -> None:
        print(self.info_params())
