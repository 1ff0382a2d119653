"""Whether a task's way from an input to its result, which `--input` and an export run, is what validation ran."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kairkit.core.errors import InputError, raise_if_out_of_memory
from kairkit.core.nested import map_tensors
from kairkit.core.seed import seed_generators
from kairkit.engine.wrapper import bare
from kairkit.inference.tiling import run_padded
from kairkit.metrics.protocol import TestOptions
from kairkit.nn.limits import limits_of
from kairkit.nn.onnx import tensors_of

HOOK, VALUES_HOOK = "input_to_result", "result_to_values"
Batch = Mapping[str, Any]

_TOLERANCE = 1e-3  # a quarter of a level in 8 bit
_PROBE_SIDE = 64

logger = logging.getLogger("train")


class ComparedTask(Protocol):
    opt: dict[str, Any]
    netG: nn.Module
    device: torch.device

    def input_to_result(self, L: Tensor) -> Any: ...
    def feed_data(self, data: Batch) -> None: ...
    def test(self) -> None: ...
    def current_visuals(self) -> dict[str, Tensor]: ...
    def evaluating(self) -> AbstractContextManager[None]: ...


@dataclass
class Pass:
    """One call of the hook or, if the task has none, of G."""

    input: Tensor
    alone: bool
    """Whether there was no other argument."""
    output: Any = None


@dataclass
class Trial:
    """What validation did with one batch."""

    batch: Batch
    passes: list[Pass] = field(default_factory=list)
    visuals: Mapping[str, Any] = field(default_factory=dict)
    scored: Tensor | None = None
    """A result that is no picture, such as logits."""

    def picture(self, name: str) -> Tensor | None:
        """1 x C x h x w."""
        found = self.visuals.get(name)
        return found[None] if isinstance(found, Tensor) and found.ndim == 3 else None


def has_own_hook(task: object, hook: str = HOOK) -> bool:
    return hook in vars(task) or sum(hook in vars(kind) for kind in type(task).__mro__) > 1


def require_agreement(task: ComparedTask, batches: Iterable[Batch], *, for_graph: bool = False) -> int | None:
    """Refuse a task whose validation does more than its hook, or than bare G. Returns the input's channels, if seen.

    The first of `batches` that the task can test decides. A graph may take several inputs, and give several outputs.
    """
    if (trial := first_trial(task, batches, for_graph=for_graph)) is None:
        return None
    E = trial.picture("E")
    if any(found.input.ndim != 4 for found in trial.passes[:1]) or not (trial.passes or E is not None):
        return None  # there are no pictures to compare
    for number, found in enumerate(trial.passes):
        outputs = [output for output in tensors_of(found.output) if isinstance(output, Tensor)]
        is_callable = for_graph or (found.alone and isinstance(found.output, Tensor))
        if (
            is_callable
            and _leads_to_result(trial, outputs, number, for_graph)
            and _is_raw(task, trial, number, for_graph)
        ):
            return found.input.shape[1]
    if E is not None and isinstance(L := trial.batch.get("L"), Tensor) and _gives(task, L, E):
        return L.shape[1]
    raise refusal(task)


def _leads_to_result(trial: Trial, outputs: list[Tensor], number: int, for_graph: bool) -> bool:
    pictures = [output for output in outputs if output.ndim == 4]
    if (E := trial.picture("E")) is not None and (pictures or not for_graph):
        return any(is_result(output, E) for output in pictures)
    if trial.scored is not None and (alike := [output for output in outputs if output.shape == trial.scored.shape]):
        return any(torch.allclose(output, trial.scored, 1e-5, 1e-6, equal_nan=True) for output in alike)
    return number == 0  # the task does not show its result


def refusal(task: object) -> InputError:
    name = type(task).__name__
    if has_own_hook(task):
        return InputError(
            f"{name} does something in validation that its {HOOK}() does not, so results would differ from those that "
            f"were scored. Let {HOOK}() do all from an image in [0, 1] to the result, and let validation call it."
        )
    return InputError(
        f"{name} does more in validation than to run netG on the image, so netG alone would give wrong results. Give "
        f"it the method {HOOK}(self, L), from N x C x h x w in [0, 1] to the result, and let validation call it."
    )


@contextmanager
def comparing_with_bare_G(task: ComparedTask) -> Iterator[None]:
    """Around a training step of a task that is validated as bare G: warn if it has trained another `E`."""
    outputs: list[Any] = []
    with task.netG.register_forward_hook(lambda _, __, output: outputs.extend(tensors_of(map_tensors(output, _copy)))):
        yield
    E, pictures = vars(task).get("E"), [output for output in outputs if isinstance(output, Tensor)]
    if not (pictures and isinstance(E, Tensor) and E.ndim >= 4):
        return
    if not any(is_result(output.flatten(0, -4), E.flatten(0, -4)) for output in pictures if output.ndim == E.ndim):
        logger.warning(
            f"{type(task).__name__}.compute_losses() trains an E that is not netG's output, but validation and --input "
            f"run netG alone. Put the way from L to E into the method {HOOK}(self, L), and call that."
        )


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def first_trial(task: ComparedTask, batches: Iterable[Batch], *, for_graph: bool = False) -> Trial | None:
    cause = ""
    for batch in batches:
        try:
            return _try(task, batch, for_graph)
        except Exception as error:  # a made-up batch may lack anything that the task needs
            raise_if_out_of_memory(error)
            cause = f" ({type(error).__name__}: {error})"
    logger.warning(
        f"There is no sample that {type(task).__name__} can test{cause}, so it is not known whether this gives the "
        "results of its validation. If it needs its own data, give --opt with a test set that is at hand."
    )
    return None


def is_result(output: Tensor, E: Tensor) -> bool:
    """Whether `E` is `output`, but for padding and clipping to [0, 1]. NaN is left to the check for it."""
    return _is_close(output, E) or _is_close(output.clamp(0, 1), E)


def looks_like_photo(images: Tensor) -> bool:
    """Whether they lie in [0, 1]. Noise averages out, and another scale or offset does not."""
    means = F.adaptive_avg_pool2d(images.float(), 8)
    return bool(means.min() > -0.05 and 0.02 < means.max() < 1.05)


def probe(channels: int, side: int = _PROBE_SIDE, seed: int = 0) -> Tensor:
    """A smooth made-up picture, 1 x C x side x side, that spans [0, 1]."""
    coarse = torch.rand(1, channels, 8, 8, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse, side, mode="bilinear")


def probe_pair(opt: Mapping[str, Any]) -> dict[str, Any]:
    """A batch as the restoration datasets give it."""
    channels, scale = opt.get("n_channels") or 3, opt.get("scale") or 1
    return {"L": probe(channels), "H": probe(channels, _PROBE_SIDE * scale, seed=1), "L_path": [""], "H_path": [""]}


@contextmanager
def hook_replaced(task: object, replacement: Callable[..., Any]) -> Iterator[None]:
    before = {HOOK: vars(task)[HOOK]} if HOOK in vars(task) else {}
    vars(task)[HOOK] = replacement
    try:
        yield
    finally:
        del vars(task)[HOOK]
        vars(task).update(before)


def _try(task: ComparedTask, batch: Batch, for_graph: bool, seed: int = 0) -> Trial:
    trial, hook = Trial(batch), task.input_to_result

    def before(_: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        values = [*args, *kwargs.values()]
        main = next((value for value in values if isinstance(value, Tensor)), torch.empty(0))
        trial.passes.append(Pass(main.clone(), alone=len(values) == 1))

    def after(_module: object, _inputs: object, output: Any) -> None:
        trial.passes[-1].output = output.clone() if isinstance(output, Tensor) else output

    def watched_hook(*args: Any, **kwargs: Any) -> Any:
        before(None, args, kwargs)
        after(None, None, output := hook(*args, **kwargs))
        return output

    with ExitStack() as stack:
        stack.enter_context(_plainly(task, seed))
        network = bare(task.netG).get_submodule(getattr(task, "tested_part", "") if for_graph else "")
        if has_own_hook(task):
            stack.enter_context(hook_replaced(task, watched_hook))
        elif not isinstance(network, torch.jit.ScriptModule):  # it takes no hooks
            stack.enter_context(network.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
            stack.enter_context(network.register_forward_hook(after))
        task.feed_data({key: value.clone() if isinstance(value, Tensor) else value for key, value in batch.items()})
        task.test()
    if not has_own_hook(task, VALUES_HOOK):  # or its pictures are only drawn from the result
        with task.evaluating():
            trial.visuals = task.current_visuals() or {}
    results = (getattr(task, name, None) for name in ("logits", "E"))
    trial.scored = next((result for result in results if isinstance(result, Tensor)), None)
    return trial


@contextmanager
def _plainly(task: ComparedTask, seed: int = 0) -> Iterator[None]:
    """Without tiles and self-ensemble, and with the same random draws each time."""
    block, held = task.opt.get("test"), vars(task).get("test_options")
    plain = {"x8": False, "tile": 0}
    seed_generators("trial", seed, device=task.device)
    with task.evaluating():
        try:
            task.opt["test"] = type(task.opt)({**(block or {}), **plain})
            vars(task).update({"test_options": held.model_copy(update=plain)} if isinstance(held, TestOptions) else {})
            yield
        finally:
            task.opt["test"] = block
            vars(task).update({"test_options": held} if isinstance(held, TestOptions) else {})


def _is_raw(task: ComparedTask, trial: Trial, number: int, for_graph: bool) -> bool:
    """Whether a pass took an image as a file holds it: the dataset's, or one that the task made as a dataset would."""
    given = trial.passes[number].input
    if any(isinstance(value, Tensor) and _is_close(given, value) for value in trial.batch.values()):
        return True
    if not looks_like_photo(given):
        return False
    shown, target, L = trial.picture("L"), trial.picture("H"), trial.batch.get("L")
    if not isinstance(L, Tensor) or L.shape[1] != given.shape[1] or (target is not None and _is_close(L, target)):
        return True

    def changes(batch: Batch, seed: int) -> bool:
        again = _try(task, batch, for_graph, seed).passes
        return number >= len(again) or not torch.equal(again[number].input, given)

    # What the task makes from the target, or by chance, is a degradation. A fixed function of L is a preparation.
    is_declared = shown is not None and _is_close(given, shown)
    return not changes({**trial.batch, "L": 1 - L}, 0) or (is_declared and changes(trial.batch, 1))


def _gives(task: ComparedTask, L: Tensor, E: Tensor) -> bool:
    try:
        with _plainly(task):
            output = run_padded(task.input_to_result, L.to(task.device), limits_of(bare(task.netG)))
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise_if_out_of_memory(error)
        return False
    return isinstance(output, Tensor) and is_result(output, E)


def _is_close(padded: Tensor, wanted: Tensor) -> bool:
    """For the first sample. The first may have more rows and columns, at the end or around."""
    if padded.ndim != 4 or wanted.ndim != 4 or padded.shape[1] != wanted.shape[1]:
        return False
    (h, w), (height, width) = wanted.shape[-2:], padded.shape[-2:]
    if height < h or width < w:
        return False
    return any(
        torch.allclose(
            padded[0, :, top : top + h, left : left + w].cpu().float(),
            wanted[0].cpu().float(),
            rtol=_TOLERANCE,
            atol=_TOLERANCE,
            equal_nan=True,
        )
        for top, left in {(0, 0), ((height - h) // 2, (width - w) // 2)}
    )
