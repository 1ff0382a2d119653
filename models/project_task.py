"""A task of a project built on KAIR, with what its scripts would do around it: padding, tiles, scores and photos."""

import copy
import inspect
import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from kairkit.config.options import differences
from kairkit.core import ranks
from kairkit.core.copies import copy_of
from kairkit.core.cuda_stand_in import standing_in_for_cuda
from kairkit.core.errors import InputError, RunError, raise_if_out_of_memory, some
from kairkit.core.project import KEY, SAMPLE_KEY, changed_code, imported_code, place_of
from kairkit.core.project_import import selector
from kairkit.engine.wrapper import bare
from kairkit.inference.pictures import Restore
from kairkit.inference.request import Request
from kairkit.inference.tiling import run_network
from kairkit.metrics import protocol
from kairkit.nn.limits import Limits
from kairkit.nn.onnx import OnnxNetwork, WholeGraph
from kairkit.weights.files import read_description

from .model_base import ModelBase
from .parts import photos
from .parts.project_photos import through_its_test
from .parts.visuals import as_pictures, scored_pairs, span_beyond_unit, with_usual_names
from .project_base import ProjectBase
from .select_network import plain_json

# How many arguments the loop gives. The first are KAIR's hooks; the others' names a project may have used by chance.
_CALLS = {
    "init_train": 0, "feed_data": 1, "update_learning_rate": 1, "save": 1, "test": 0, "current_log": 0,
    "current_visuals": 0, "train_step": 2, "reach_step": 1, "evaluating": 0, "average_in_place": 0,
    "load_for_testing": 0, "current_scores": 0, "summarize_scores": 1, "describe_weights": 2,
}  # fmt: skip
_MULTIPLES = (8, 16, 32, 64, 128)
_REFUSALS_OF_A_SIZE = (RuntimeError, ValueError, AssertionError)

logger = logging.getLogger("train")


def define_project_task(opt: dict[str, Any], folder: Path) -> ModelBase:
    """What the project's `define_Model` gives."""
    if bool(opt.get("dist")) != (ranks.get_world_size() > 1):  # as KAIR's scripts correct it
        opt["dist"] = ranks.get_world_size() > 1
    define = selector(folder, "models.select_model", "define_Model")
    task = define(opt)
    if not isinstance(task, ProjectBase) or "stepper" not in vars(task):
        raise InputError(
            f"{place_of(define)}: {define.__name__}() gives a {type(task).__name__}, which has not been through "
            "ModelBase.__init__() of models/model_base.py."
        )
    for name, count in _CALLS.items():
        if not _takes(getattr(task, name), count):
            raise InputError(
                f"{place_of(getattr(task, name))}: kairkit's loop calls {name}() with {count} "
                f"argument{'s' * (count != 1)}, which this one does not take. Give its others defaults, or rename it."
            )
    if hasattr(task, "netE") and type(bare(task.netE)) is not type(bare(getattr(task, "netG", task.netE))):
        raise InputError(
            f"{place_of(type(task).__init__)}: kairkit takes netE for the moving average of netG, and here it is a "
            f"{type(bare(task.netE)).__name__}. Give it another name."
        )
    task.__class__ = type(type(task).__name__, (ProjectTask, type(task)), {"__module__": type(task).__module__})
    vars(task)["_code"] = imported_code(folder)
    return task


def _takes(method: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(method).bind(*[None] * count)
    except TypeError:
        return False
    return True


class ProjectTask(ProjectBase):
    """Lies above the project's class, so here `super` is the project's."""

    not_saved = ("_fed", "_code", "_told")
    _fed: Any = None
    _code: Mapping[str, str] = {}
    _told: frozenset[str] = frozenset()

    def _tell_once(self, topic: str, text: str, level: int = logging.WARNING) -> None:
        if topic not in self._told:
            logger.log(level, text)
            self._told |= {topic}

    def feed_data(self, data: Any, *args: Any, **kwargs: Any) -> None:
        self._fed = data
        is_wrapped = isinstance(data, Mapping) and SAMPLE_KEY in data
        super().feed_data(data[SAMPLE_KEY] if is_wrapped else data, *args, **kwargs)

    def optimize_parameters(self, current_step: int = 0, *args: Any, **kwargs: Any) -> None:
        theirs: Any = super().optimize_parameters
        takes_step = args or kwargs or _takes(theirs, 1)
        if not takes_step and not _takes(theirs, 0):
            raise InputError(f"{place_of(theirs)}: kairkit's loop gives only the step. Give the others defaults.")
        theirs(current_step, *args, **kwargs) if takes_step else theirs()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with standing_in_for_cuda(self.device), super().evaluating():  # a loaded model outlives its call
            average = getattr(self, "netE", None)
            try:
                if average is not None:  # a `test` that runs E is to score the weights that are asked for
                    self.netE = self.netG
                yield
            finally:
                if average is not None:
                    self.netE = average

    # Testing

    def test(self, *args: Any, **kwargs: Any) -> None:
        """The project's test. If its network refuses an image's size, the image is padded until it does not."""
        L = self._fed.get("L") if isinstance(self._fed, Mapping) else None
        options = self._test_options()
        if args or kwargs or not (isinstance(L, Tensor) and L.ndim == 4):
            if options.tile or options.x8:
                raise InputError("test.tile and test.x8 need samples with an image under `L`.")
            return super().test(*args, **kwargs)
        try:
            return self._test_padded(1, options)
        except _REFUSALS_OF_A_SIZE as error:
            raise_if_out_of_memory(error)
            refusal = error
        window = (self.opt.get("netG") or {}).get("window_size")
        for multiple in (math.lcm(multiple, window if type(window) is int else 1) for multiple in _MULTIPLES):
            try:
                self._test_padded(multiple, options)
            except _REFUSALS_OF_A_SIZE as error:
                raise_if_out_of_memory(error)
                continue
            size = " x ".join(map(str, L.shape[-2:]))
            text = f"The network does not take {size} pixels. Such images are padded to a multiple of {multiple}."
            self._tell_once("size", text, logging.INFO)
            return None
        raise refusal

    def _test_padded(self, multiple: int, options: protocol.TestOptions) -> None:
        batch, test, feed = self._fed, super().test, super().feed_data
        size, H = batch["L"].shape[-2:], batch.get("H")
        # What lies on the input's grid, such as a mask, is padded, cut and turned with it.
        maps = {k: v for k, v in batch.items() if isinstance(v, Tensor) and v.ndim == 4 and v.shape[-2:] == size}
        scale = H.shape[-1] // size[1] if isinstance(H, Tensor) and H.ndim == 4 else self.opt.get("scale") or 1

        def forward(part: Tensor) -> Tensor:
            planes = part.split([tensor.shape[1] for tensor in maps.values()], dim=1)
            pieces = {key: plane.to(maps[key].dtype).contiguous() for key, plane in zip(maps, planes)}
            if isinstance(H, Tensor) and "H" not in maps:
                pieces["H"] = H.new_full((*H.shape[:2], *(side * scale for side in part.shape[-2:])), math.nan)
            feed(_like(batch, pieces))
            test()
            if not isinstance(E := getattr(self, "E", None), Tensor):
                raise InputError(
                    f"{place_of(test)}: test() leaves no result in self.E, so it cannot be padded or tiled."
                )
            return E

        if multiple == 1 and not (options.tile or options.x8):
            test()
            E = getattr(self, "E", None)
            if isinstance(E, Tensor) and isinstance(H := getattr(self, "H", None), Tensor) and E.ndim == H.ndim == 4:
                protocol.require_same_shape(E, H)  # some networks round a size down, or up
            return
        whole = torch.cat([tensor.float() for tensor in maps.values()], dim=1)
        limits = Limits(scale=scale, multiple=multiple)
        E = run_network(forward, whole, limits, tile=options.tile or 0, overlap=options.tile_overlap, x8=options.x8)
        feed(batch)
        self.E = E

    def _test_options(self) -> protocol.TestOptions:
        return protocol.TestOptions.read(self._with_their_tiles()["test"], where="test")

    def _with_their_tiles(self) -> dict[str, Any]:
        """Scripts in SwinIR's line read `tile` and `tile_overlap` in the test set: a window, and what two share."""
        section = dict(self.opt.get("test") or {})
        block: Any = next((block for block in self.opt["datasets"].values() if block["phase"] != "train"), {})
        window, shared = block.get("tile"), block.get("tile_overlap") or 0
        if section.get("tile") is None and type(window) is type(shared) is int and window > shared >= 0:
            section |= {"tile": window - shared, "tile_overlap": shared // 2}
        return {**self.opt, "test": section}

    def describe_protocol(self) -> str:
        return protocol.describe_protocol(self._with_their_tiles())

    def current_visuals(self, *args: Any, **kwargs: Any) -> Any:
        visuals = super().current_visuals(*args, **kwargs)
        return visuals if args or kwargs else with_usual_names(as_pictures(visuals))

    def current_scores(self) -> dict[str, Any]:
        if getattr(super().current_scores, "__func__", None) is not ModelBase.current_scores:
            return super().current_scores()
        pairs = scored_pairs(visuals := as_pictures(super().current_visuals()))
        place = place_of(super().current_visuals)
        advice = "so nothing is scored. Give the task a current_scores() that returns its figures."
        if not pairs:
            given = some(visuals) or "no picture"
            self._tell_once("pair", f"{place}: current_visuals() gives {given}, with no pair such as E and H, {advice}")
        elif span := span_beyond_unit(pairs[0]["H"]):
            self._tell_once("range", f"{place}: the target spans {span}, where pictures lie in [0, 1], {advice}")
            return {}
        scores = [protocol.score_visuals(pair, self.opt) for pair in pairs]
        return {name: fmean(each[name] for each in scores if name in each) for name in (scores[0] if scores else ())}

    def summarize_scores(self, items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """A bright image in [-1, 1] passes for one in [0, 1], so one that is not scored speaks for its set."""
        return {} if any(item.keys() <= {"name"} for item in items) else super().summarize_scores(items)

    # The user's photos

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        if not (args and isinstance(args[0], Request)):  # a method of the project's, called by its own code
            return super().predict(*args, **kwargs)
        return photos.restore_photos(self, args[0], self._for_photos())

    def in_memory_predictor(self) -> Callable[..., Any]:
        return photos.restorer_in_memory(self, self._for_photos())

    def _for_photos(self) -> Restore:
        return through_its_test(self, place_of(super().feed_data))

    # Files

    def save(self, iter_label: int | str, *args: Any, **kwargs: Any) -> None:
        """A test looks for G and E under KAIR's names, so they are written there if the project has other ones."""
        files = {label: os.path.join(self.save_dir, f"{iter_label}_{label}.pth") for label in "GE"}
        before = {label: _written_at(path) for label, path in files.items()}
        super().save(iter_label, *args, **kwargs)
        for label, path in files.items():
            if hasattr(self, f"net{label}") and _written_at(path) == before[label]:
                ProjectBase.save_network(self, self.save_dir, getattr(self, f"net{label}"), label, iter_label)

    def load(self, *args: Any, **kwargs: Any) -> None:
        """A project with a format of its own cannot read the files that kairkit adds, such as the best weights."""
        path = self.opt["path"].get("pretrained_netG")
        try:
            super().load(*args, **kwargs)
        except (InputError, RunError):
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            is_graph = isinstance(self.netG, OnnxNetwork | WholeGraph)
            if not (path and read_description(path)) or (self.state.has_loaded(bare(self.netG)) and not is_graph):
                raise
            cause = type(error).__name__
            logger.info(f"{place_of(super().load)}: load() cannot read {path} ({cause}), so kairkit loads it.")
            ModelBase.load(self)

    def describe_weights(self, network: torch.nn.Module, label: str) -> dict[str, Any]:
        record = {"code": dict(self._code), "netG": plain_json(self.opt.get("netG") or {})}
        return super().describe_weights(network, label) | {"project": record}

    def load_for_testing(self) -> None:
        path = self.opt["path"]["pretrained_netG"]
        if self._code:  # not so in the copy with which an export checks itself
            self._compare_with(read_description(path), path)
        if self.opt_train.get("E_decay") and not hasattr(self, "netE"):  # KAIR's GAN loads one that only training makes
            self.netE = copy_of(bare(self.netG))
        super().load_for_testing()

    def _compare_with(self, description: Mapping[str, Any], path: str) -> None:
        if not isinstance(record := description.get("project"), Mapping):
            if description:
                logger.warning(f"{path} was trained without --project, so not with this code.")
            return
        if files := changed_code(record.get("code") or {}, Path(self.opt[KEY])):
            logger.warning(f"{path} was trained with other code than {self.opt[KEY]} has now, in {some(files)}.")
        for key, old, new in differences(record.get("netG") or {}, plain_json(self.opt.get("netG") or {}), "netG"):
            logger.warning(f"{path} was trained with {key} {json.dumps(old)}, but the options say {json.dumps(new)}.")


def _written_at(path: str) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else None


def _like(batch: Any, changes: Mapping[str, Any]) -> Any:
    changed = copy.copy(batch)
    changed.update(changes)
    return changed
