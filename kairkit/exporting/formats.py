"""The export formats. Each file is made aside, loaded as `main_test.py` would, compared, and only then put in place."""

import copy
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from kairkit.config.schema import Options
from kairkit.config.user_code import names_own_task
from kairkit.core.copies import copy_of
from kairkit.core.errors import InputError, RunError, did_you_mean
from kairkit.core.files import atomic_write
from kairkit.engine.wrapper import bare
from kairkit.exporting import calls as export_calls
from kairkit.exporting import int8 as export_int8
from kairkit.exporting import onnx as export_onnx
from kairkit.exporting.calls import Call, ExportedTask, shape_of
from kairkit.exporting.other_tools import try_in_spandrel
from kairkit.inference.agreement import HOOK, has_own_hook, require_agreement
from kairkit.nn.onnx import WholeGraph
from kairkit.run.evaluation import evaluate
from kairkit.run.report.terminal import format_score
from kairkit.weights.files import read_weights, save_as_published, save_weights
from kairkit.weights.folding import fold_batchnorm
from kairkit.weights.layouts import Origin, renamings

Batches = Callable[[], Iterable[Mapping[str, Any]]]

_KEPT_WRAPPER = "model_state_dict"
_USUAL_WRAPPERS = ("params", "params_ema", "state_dict", "model")
_FLOAT_TOLERANCE = 1e-4
_INT8_TOLERANCE, _INT8_TOLERANCE_FOR_PICTURES = 0.5, 0.1
_LARGEST_SIDE = 256  # of a picture for calibration, which holds every layer's output at once

logger = logging.getLogger("train")


class ExportOptions(Options):
    tolerance: PositiveFloat | None = None
    """The relative difference from the source network above which an export fails. By default the format's own."""
    calibration_samples: PositiveInt = 64
    """Samples from which `int8` takes the range of each layer's output."""
    timing_rounds: PositiveInt = 5
    """How often `int8` and float ONNX are timed in turn."""
    layout: str | None = None
    """For `published`: the keys to write, such as `basicsr`. By default those that the network came in."""
    wrapper: str | None = None
    """For `published`: the key to put the weights under, or `""` for none. By default as they came."""


@dataclass
class Export:
    """One trained task on its way into a file.

    Args:
        kind: The format.
        test: The test set's batches, if there is one.
        calibration: Batches to calibrate on.
        say: Takes each line of the findings.
    """

    task: ExportedTask
    kind: str
    test: Batches | None = None
    calibration: Batches | None = None
    say: Callable[[str], object] = print

    def __post_init__(self) -> None:
        self.options = ExportOptions.read(self.task.opt.get("export"), where="export")
        self.whole = bare(self.task.netG).eval()
        # A file of weights holds all of G, and a graph only what testing runs.
        self.is_graph = self.kind in ("onnx", "int8")
        self.of_hook = self.is_graph and has_own_hook(self.task)
        self.part = export_calls.tested_part(self.task) if self.is_graph and not self.of_hook else ""
        if self.is_graph and names_own_task(self.task.opt):
            batches = chain([export_calls.made_up_batch(self.task)], islice(self.test() if self.test else (), 1))
            require_agreement(self.task, batches, for_graph=True)
        self.network = self._network_of(self.task)
        self.source = read_weights(self.task.opt["path"]["pretrained_netG"], self.task.opt_train.get("G_param_key"))

    def write(self, output: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, output.name)
            try:
                _FORMATS[self.kind](self, draft)
            except (InputError, RunError) as error:
                name = getattr(self.whole, "spec", {}).get("net_type") or type(self.whole).__name__
                name = f"{type(self.task).__name__}.{HOOK}" if self.of_hook else name
                cause = str(error).replace(str(draft), "the export").removesuffix(".")
                message = f'"{name}" cannot be exported as {self.kind}: {cause}. No file was written.'
                raise type(error)(message) from error
            with open(draft, "rb") as made, atomic_write(output) as file:
                shutil.copyfileobj(made, file)
        self.say(f"Wrote {output} ({_megabytes(output)}).")

    def fused(self, draft: Path) -> None:
        folded = copy_of(self.network)
        if count := fold_batchnorm(folded):
            self.say(f"Folded {count} BatchNorm layers.")
        else:
            logger.warning("There is no BatchNorm left that can be folded, so the weights stay as they are.")
        wrapper = _KEPT_WRAPPER if self.source.wrapper == _KEPT_WRAPPER else None
        save_weights(draft, folded, self._description(folded), wrapper)
        self._check_exact(draft)

    def safetensors(self, draft: Path) -> None:
        save_weights(draft, self.network, self._description(self.network))
        self._check_same_weights(draft)

    def published(self, draft: Path) -> None:
        origin = self._wanted_origin()
        layout, prefix, wrapper = save_as_published(draft, self.network, self._description(self.network), origin)
        keys = f"the keys of the {layout} layout" if layout else "the network's own keys"
        after, under = f", after '{prefix}'" * bool(prefix), f"under '{wrapper}'" if wrapper else "without a wrapper"
        self.say(f"The file has {keys}{after}, {under}.")
        self._check_same_weights(draft)
        is_esrgan = layout == "kair" and any(each.name == "esrgan" for each in renamings(self.network))
        try_in_spandrel(draft, self.network, self.say, ' Set export.layout to "esrgan".' * is_esrgan)

    def _wanted_origin(self) -> Origin:
        """As the network came, unless the options ask otherwise."""
        origin, layout, wrapper = Origin.of(self.network), self.options.layout, self.options.wrapper
        if layout is not None and layout != origin.layout:  # of the layouts, only BasicSR's goes with a wrapper
            origin = Origin(layout, wrapper=(origin.wrapper or "params") if layout == "basicsr" else "")
        if wrapper and wrapper not in _USUAL_WRAPPERS:
            logger.warning(f'Few tools look under "{wrapper}".{did_you_mean(wrapper, _USUAL_WRAPPERS)}')
        return origin if wrapper is None else origin._replace(wrapper=wrapper)

    def _check_same_weights(self, draft: Path) -> None:
        if self._call is not None:
            self._check_exact(draft)
            return
        ours, theirs = self.network.state_dict(), self._network_of(self._load(draft)).state_dict()
        if not all(torch.equal(ours[key], theirs[key]) for key in ours):
            raise RunError("its tensors came back changed")
        self.say("Difference from the source: 0 in every tensor. There is no input on which to compare outputs.")

    def onnx(self, draft: Path) -> None:
        export_onnx.require_exportable(self.network)
        self._trace(draft)
        self._check_exact(draft)

    def int8(self, draft: Path) -> None:
        export_onnx.require_exportable(self.network)
        if self.calibration is None:
            raise InputError("calibration needs images like those it will see. Give --opt with datasets.train")
        calls = self._samples(self.calibration, self.options.calibration_samples)
        exact = draft.with_name(f"float_{draft.name}")
        self._trace(exact)
        self._check_exact(exact, "Float ONNX's difference", _FLOAT_TOLERANCE)
        export_int8.write_int8(draft, exact, calls, self._pictures)
        quantised = self._load(draft)

        calls = self._samples(self.test or self.calibration, 8)
        pairs = [(call.outputs(self._network_of(quantised))[0], call.outputs(self.network)[0]) for call in calls]
        tolerance = _INT8_TOLERANCE_FOR_PICTURES if self._pictures else _INT8_TOLERANCE
        self.say(_judge("Difference", *noise_and_spread(pairs), "RMS", self.options.tolerance or tolerance))
        self.say(f"Size: {_megabytes(exact)} as float ONNX, {_megabytes(draft)} as int8.")
        self._print_speed(exact, draft, calls[0])
        self._print_cost(quantised)

    def _print_speed(self, exact: Path, quantised: Path, call: Call) -> None:
        slow, fast = 1000 * export_int8.cpu_seconds([exact, quantised], call, self.options.timing_rounds)
        least, gain, most = np.percentile(slow / fast, (0, 50, 100))
        self.say(
            f"Speed on one thread at {shape_of(call)}: {np.median(slow):.1f} ms as float ONNX, {np.median(fast):.1f} "
            f"ms as int8, {gain:.2f} times as fast ({least:.2f} to {most:.2f} over {len(slow)} rounds)."
        )
        if gain < 1:
            logger.warning("On this CPU int8 is slower than float ONNX for this network.")

    def _print_cost(self, quantised: ExportedTask) -> None:
        if self.test is None:
            logger.warning("There is no test set, so the cost in accuracy or dB is not known.")
            return
        before, after = (evaluate(task, self.test())["G"].mean for task in (self.task, quantised))
        for name in list(before)[:2]:
            lost = before[name] - after[name]
            figures = (format_score(name, value) for value in (before[name], after[name], abs(lost)))
            self.say(
                "Cost in {}: {} as float, {} as int8, {} {}.".format(name, *figures, "more" if lost < 0 else "less")
            )

    @cached_property
    def _call(self) -> Call | None:
        recorded = export_calls.recorded_calls(self.task, self.test(), self.of_hook) if self.test else iter(())
        return next(recorded, None) or export_calls.made_up_call(self.task, self.of_hook)

    @cached_property
    def _pictures(self) -> bool:
        if self._call is None:
            raise InputError(
                "an export is checked on the input that the task's test() hands to netG, and there was none. "
                "Give --opt with a test set, or give the task an example_input()"
            )
        return export_calls.gives_pictures(self.network, self._call)

    @cached_property
    def _trials(self) -> list[tuple[Call, list[Tensor]]]:
        free_size = self._pictures
        assert self._call is not None
        return export_calls.trials(self.network, self._call, free_size)

    def _samples(self, batches: Batches, count: int) -> list[Call]:
        """Calls of one sample each, as the data has them but for the middle of a large picture."""
        calls: list[Call] = []
        for call in export_calls.recorded_calls(self.task, batches(), self.of_hook):
            fitted = export_calls.fitted(call, self._trials[0][0], self._pictures)
            calls += export_calls.split(fitted, _LARGEST_SIDE if self._pictures else None)
            if len(calls) >= count:
                break
        if not calls:
            raise InputError("the task's test() never hands its data to netG")
        return calls[:count]

    def _trace(self, path: Path) -> None:
        call, description = self._trials[0][0], self._description(self.whole)
        export_onnx.write_onnx(path, self.network, call, self._pictures, description, self.part)

    def _check_exact(self, draft: Path, title: str = "Difference", tolerance: float | None = None) -> None:
        loaded = self._load(draft)
        exported, pairs = self._network_of(loaded), self._own_outputs(loaded)
        for call, expected in self._trials:
            try:
                found = call.outputs(exported)
            except Exception as error:  # onnxruntime's errors have no common base
                raise InputError(f"the export fails at {shape_of(call)} ({str(error).strip()[:300]})") from error
            if [output.shape for output in found] != [output.shape for output in expected]:
                raise InputError(f"at {shape_of(call)} the export gives outputs of the wrong shape")
            pairs += zip(found, expected)
        difference = torch.stack([(ours.double() - theirs.double()).abs().max() for ours, theirs in pairs]).max()
        size = max(float(theirs.double().abs().max()) for _, theirs in pairs)
        self.say(f"Checked at {', '.join(dict.fromkeys(shape_of(call) for call, _ in self._trials))}.")
        self.say(
            _judge(title, float(difference), size, "at most", tolerance or self.options.tolerance or _FLOAT_TOLERANCE)
        )

    def _own_outputs(self, loaded: ExportedTask) -> list[tuple[Tensor, Tensor]]:
        """Each task's outputs on a call of its own making, for which it may have run G's backbone beforehand."""
        if self.test is None or self._pictures or self.kind != "fused":
            return []
        outputs = [
            call.outputs(self._network_of(task))
            for task in (loaded, self.task)
            for call in islice(export_calls.recorded_calls(task, self.test()), 1)
        ]
        return list(zip(*outputs))

    def _network_of(self, task: ExportedTask) -> nn.Module:
        if isinstance(task.netG, WholeGraph):
            return task.netG.graph
        if self.of_hook:
            return export_calls.HookAsNetwork(task, self._call)
        return bare(task.netG).eval().get_submodule(self.part)

    def _load(self, path: Path) -> ExportedTask:
        opt = copy.deepcopy(self.task.opt)
        opt["path"]["pretrained_netG"] = str(path)
        task = type(self.task)(opt)
        task.load_for_testing()
        return task

    def _description(self, network: nn.Module) -> dict[str, Any]:
        origin = {key: value for key, value in (self.source.description or {}).items() if key in ("label", "step")}
        return self.task.describe_weights(network, "G") | origin


_FORMATS = {name: getattr(Export, name) for name in ("fused", "safetensors", "published", "onnx", "int8")}


def noise_and_spread(pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    """The RMS difference within the pairs, and the standard deviation of their second members."""
    found, expected = (torch.cat([tensor.flatten().double() for tensor in side]) for side in zip(*pairs))
    return float((found - expected).square().mean().sqrt()), float(expected.std())


def _judge(title: str, difference: float, size: float, how: str, tolerance: float) -> str:
    relative = difference / size if size else math.inf if difference else 0.0
    text = f"{difference:.3g} {how}, or {relative:.2g} of the output's scale"
    if not relative <= tolerance:  # NaN fails too
        raise RunError(f"it differs from the source by {text}, where export.tolerance allows {tolerance:g}")
    return f"{title} from the source: {text} (tolerance {tolerance:g})."


def _megabytes(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:.2f} MB"
