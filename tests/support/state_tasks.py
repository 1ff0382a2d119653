"""Tasks that keep state in all the ways that users do. Each kind weighs the loss, so any loss of it shows."""

import collections
import copy
import dataclasses
import enum
import fractions
import functools
import io
import itertools
import logging
import queue
import random
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from models.model_base import ModelBase
from models.select_network import define_G

Pair = collections.namedtuple("AnotherName", "count rng")


class Phase(enum.Enum):
    WARM, MAIN = 1, 3


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x * (-self.w).exp() + self.w


class Ramp(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()), persistent=False)

    def forward(self):
        self.calls += 1
        self.total += self.calls
        return self.total / 10


class Box:
    def __init__(self, inner=0):
        self.inner = inner


class Slotted:
    __slots__ = ("count",)


@dataclasses.dataclass(frozen=True)
class Frozen:
    count: int = 0


class Cycle:
    """Wraps what cannot be saved, and says how."""

    def __init__(self):
        self.load_state_dict({"drawn": 0})

    def draw(self):
        self.drawn += 1
        return next(self.numbers)

    def state_dict(self):
        return {"drawn": self.drawn}

    def load_state_dict(self, state):
        self.drawn = state["drawn"]
        self.numbers = itertools.islice(itertools.cycle([1, 2, 5]), self.drawn, None)


def halve(x):
    return x / 2


class Base(ModelBase):
    def __init__(self, opt):
        super().__init__(opt)
        self.netG = self.model_to_device(define_G(opt))
        self.setup()

    def setup(self):
        pass

    def extra(self):
        return []

    def define_optimizer(self):
        self.G_optimizer = torch.optim.SGD([*self.netG.parameters(), *self.extra()], 0.01, momentum=0.9)

    def compute_losses(self):
        self.E = self.netG(self.batch["L"])
        return {"G_loss": self.weigh(F.l1_loss(self.E, self.batch["H"]))}


class Modules(Base):
    def setup(self):
        self.losses = [Weighted(), {"b": (Weighted(),)}]
        self.gains = {"a": [nn.Parameter(torch.ones(()))]}

    def extra(self):
        return [self.losses[0].w, self.losses[1]["b"][0].w, self.gains["a"][0]]

    def weigh(self, loss):
        return self.losses[0](loss) + self.losses[1]["b"][0](2 * loss) * self.gains["a"][0]


class Generators(Base):
    def setup(self):
        self.rngs = [np.random.default_rng(1), {"t": torch.Generator().manual_seed(2)}, (random.Random(3),)]
        self.draw = np.random.RandomState(4).rand

    def weigh(self, loss):
        first, second, third = self.rngs
        return loss * (first.random() + torch.rand((), generator=second["t"]) + third[0].random() + self.draw())


class Helpers(Base):
    seen = []

    def setup(self):
        self.box, self.space, self.ramp = Box(Box(Box())), types.SimpleNamespace(n=0), Ramp()
        self.box.task, self.slotted, self.cycle = self, Slotted(), Cycle()
        self.slotted.count = 0
        type(self).seen = []

    def weigh(self, loss):
        self.box.inner.inner.inner += 1
        self.space.n += 2
        self.slotted.count += 3
        self.seen.append(1)
        counts = self.box.inner.inner.inner + self.space.n + self.slotted.count + len(self.seen)
        return loss * (counts / 50 + self.ramp() + self.cycle.draw()) / 10


class Values(Base):
    def setup(self):
        self.phase, self.pair, self.frozen = Phase.WARM, Pair(0, np.random.default_rng(0)), Frozen()
        self.share, self.names, self.distance, self.gone = fractions.Fraction(1), np.array(["a"]), abs, 1
        self.order = collections.OrderedDict(a=1, b=2, c=3)

    def weigh(self, loss):
        weight = self.phase.value + self.pair.count + self.pair.rng.random() + self.frozen.count + float(self.share)
        weight += len(self.names) + self.distance(1) + hasattr(self, "gone") + next(iter(self.order.values()))
        self.pair, self.frozen = self.pair._replace(count=self.pair.count + 1), Frozen(self.frozen.count + 1)
        self.share, self.names = self.share / 3, np.append(self.names, "bb")
        self.order.move_to_end(next(iter(self.order)))
        if self.pair.count == 2:
            self.phase, self.distance = Phase.MAIN, functools.partial(halve)
            del self.gone
        return loss * weight / 20


class Closure(Base):
    def setup(self):
        count = 0

        def tick(seen=[]):  # noqa: B006
            nonlocal count
            count += 1
            seen.append(count)
            return sum(seen) / 20

        self.tick, self.turns = tick, [lambda: 1, lambda: 2, lambda: 5]

    def weigh(self, loss):
        self.turns.append(self.turns.pop(0))
        return loss * self.tick() * self.turns[0]()


class MadeInMidRun(Base):
    def weigh(self, loss):
        if self.state.step == 1 and self.netG.training:
            self.teacher = copy.deepcopy(self.netG).requires_grad_(False)
            self.box, self.head = Box(collections.defaultdict(list)), Weighted()
            self.G_optimizer.add_param_group({"params": [self.head.w], "initial_lr": 0.01})
            self.twin = self.box.inner
        if not hasattr(self, "box"):
            return loss
        self.box.inner["seen"].append(loss.item())
        return self.head(loss) * sum(self.twin["seen"]) + F.l1_loss(self.E, self.teacher(self.batch["L"]))


class Teacher(Base):
    """On a resume, `init_train` loads the trained G."""

    def init_train(self):
        super().init_train()
        self.teacher = copy.deepcopy(self.netG.module).requires_grad_(False).eval()

    def weigh(self, loss):
        return loss + F.mse_loss(self.E, self.teacher(self.batch["L"]))


class InsideTheNetwork(Base):
    def weigh(self, loss):
        network = self.netG.module
        network.steps = getattr(network, "steps", 0) + 1
        self.opt_train["own_weight"] = 0.9 * (self.opt_train["own_weight"] or 1)
        return loss * network.steps * self.opt_train["own_weight"] / 5


class LastStepsOutput(Base):
    def compute_losses(self):
        before = getattr(self, "E", None)
        self.E = self.netG(self.batch["L"])
        drift = F.l1_loss(self.E, before.detach()) if self.netG.training and before is not None else 0
        return {"G_loss": F.l1_loss(self.E, self.batch["H"]) + drift}


class OwnScheduler(Base):
    def define_scheduler(self):
        self.box = Box(torch.optim.lr_scheduler.StepLR(self.G_optimizer, 3, 0.5))
        self.group = self.G_optimizer.param_groups[0]

    def after_update(self, current_step):
        self.box.inner.step()
        self.group["momentum"] *= 0.9

    def weigh(self, loss):
        return loss


class AddsUpGradients(Base):
    def optimize_parameters(self, current_step):
        self.compute_losses()["G_loss"].backward()
        if current_step % 3 == 0:
            self.G_optimizer.step()
            self.G_optimizer.zero_grad()

    def weigh(self, loss):
        return loss


class Views(Base):
    def setup(self):
        self.bank, self.table = torch.ones(4, 2), np.ones((3, 2))

    def weigh(self, loss):
        if not hasattr(self, "row"):
            self.row, self.column = self.bank[1:, 1], self.table[:, 1]
            self.weights = [parameter.data for parameter in self.netG.parameters()]
        self.row += 1
        self.column += 1
        return loss * self.bank.mean() * self.table.mean() / 9

    def after_update(self, current_step):
        for weight in self.weights:
            weight.mul_(0.9)


class OnTensors(Base):
    def setup(self):
        self.sums = {id(parameter): 0.0 for parameter in self.netG.parameters()}

    def weigh(self, loss):
        first = next(self.netG.parameters())
        first.uses = getattr(first, "uses", 0) + 1
        self.sums[id(first)] += 0.1
        if first.uses == 2:
            first.register_hook(halve)
        return loss * first.uses * self.sums[id(first)] / 9


class LateTorch(Base):
    def setup(self):
        self.lazy = nn.LazyConv2d(1, 1)

    def weigh(self, loss):
        if not hasattr(self, "average"):
            self.average = torch.optim.swa_utils.AveragedModel(self.netG.module).requires_grad_(False)
            self.beta = torch.distributions.Beta(2.0, 3.0)
        return loss * self.beta.sample() + F.mse_loss(self.E, self.lazy(self.average(self.batch["L"])))

    def after_update(self, current_step):
        self.average.update_parameters(self.netG.module)


class Prunes(Base):
    def setup(self):
        prune.identity(self.netG.module.model[0], "weight")

    def weigh(self, loss):
        return loss

    def after_update(self, current_step):
        if current_step % 3 == 0:
            prune.l1_unstructured(self.netG.module.model[0], "weight", 0.2)


class AdaptsInTests(Base):
    def define_scheduler(self):
        kinds = torch.optim.lr_scheduler
        phases = [kinds.ConstantLR(self.G_optimizer), kinds.ExponentialLR(self.G_optimizer, 0.9)]
        self.schedulers.append(kinds.SequentialLR(self.G_optimizer, phases, [3]))

    def weigh(self, loss):
        return loss

    def test(self):
        with torch.enable_grad():
            self.compute_losses()["G_loss"].backward()
        self.G_optimizer.step()
        super().test()


class Connected(Base):
    """Holds things that cannot be saved, and are no state."""

    not_saved = ("numbers",)

    def setup(self):
        self.logger, self.numbers = logging.getLogger("mine"), itertools.count()
        self.file = io.TextIOWrapper(io.BytesIO())

    def weigh(self, loss):
        self.file.write(str(next(self.numbers)))
        self.logger.debug("step")
        return loss


KEPT = (
    Modules, Generators, Helpers, Values, Closure, MadeInMidRun, Teacher, InsideTheNetwork, LastStepsOutput,
    OwnScheduler, AddsUpGradients, Views, OnTensors, LateTorch, Prunes, AdaptsInTests, Connected,
)  # fmt: skip


class NotKept(Base):
    def setup(self):
        self.box = Box([itertools.cycle([1, 2])])
        self.waiting, self.idle = queue.Queue(), queue.Queue()

    def weigh(self, loss):
        self.waiting.put(1)
        self.rule = lambda: 1
        return loss * next(self.box.inner[0])


class Grows(Base):
    def weigh(self, loss):
        self.netG.module.extra = Weighted()
        return loss


class Anchored(Base):
    def init_train(self):
        super().init_train()
        self.anchor = nn.utils.parameters_to_vector(self.netG.parameters()).detach()

    def weigh(self, loss):
        return loss


class Tunable(Base):
    def setup(self):
        self.weights = {"given": self.opt_train["given"], "steps": 0}

    def weigh(self, loss):
        self.weights["steps"] += 1
        return loss

    def current_log(self):
        return self.weights


class Curious(Base):
    """Calls its networks in every hook of validation, after a `test` that ends as KAIR's does."""

    def setup(self):
        self.box, self.rng = Box([nn.BatchNorm2d(1)]), np.random.default_rng(0)

    def weigh(self, loss):
        return loss * self.rng.random() * self.box.inner[0].running_var.sum()

    def look(self):
        assert not (self.netG.module.training or self.box.inner[0].training or torch.is_grad_enabled())
        self.rng.random()
        self.box.inner[0](self.netG(self.batch["L"]))
        self.netG.train()

    def test(self):
        super().test()
        self.netG.train()

    def current_scores(self):
        self.look()
        return {"G_loss": self._test_losses["G_loss"]}

    def current_visuals(self):
        self.look()
        return {}

    def summarize_scores(self, items):
        self.look()
        self.netG(self.batch["L"])
        return super().summarize_scores(items)


class Steered(Base):
    """A schedule of its own, which reads the score."""

    def define_scheduler(self):
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.G_optimizer, "max", 0.5, 0, threshold=0.5)

    def weigh(self, loss):
        return loss

    def summarize_scores(self, items):
        summary = super().summarize_scores(items)
        self.plateau.step(summary["psnr"])
        return summary
