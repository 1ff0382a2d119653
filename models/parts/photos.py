"""Running an image-to-image task on the user's own photos and clips, which come without what a dataset would add."""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor

from kairkit.core.errors import InputError
from kairkit.degradations.kernels import kernel_code, srmd_basis, srmd_test_kernel
from kairkit.engine.wrapper import bare, to_channels_last
from kairkit.inference.agreement import (
    VALUES_HOOK,
    ComparedTask,
    first_trial,
    has_own_hook,
    is_result,
    probe_pair,
    refusal,
    require_agreement,
)
from kairkit.inference.clip_files import restore_clip_files
from kairkit.inference.frames import ClipRestorer, clip_in_memory
from kairkit.inference.luma import takes_luma, through_luma
from kairkit.inference.photo_files import restore_files
from kairkit.inference.pictures import Restore, image_channels, in_memory
from kairkit.inference.request import Request
from kairkit.inference.tiling import run_network, run_padded
from kairkit.inference.values import values_in_memory
from kairkit.metrics.protocol import TestOptions
from kairkit.nn.limits import limits_of
from kairkit.nn.onnx import WholeGraph

from ..select_network import NETWORKS

_CODE_LENGTH = 15

logger = logging.getLogger("train")


class PhotoTask(ComparedTask, Protocol):
    is_train: Any
    batch: dict[str, Any]
    test_batches: Callable[[], Iterable[Mapping[str, Any]]]

    def result_to_values(self, result: Tensor) -> Tensor: ...


def restore_photos(task: PhotoTask, request: Request, restore: Restore | None = None) -> int:
    """Write `restore`'s result for each photo and each frame of a video. By default that is `input_to_result`'s."""
    output = request.output_folder
    restore, channels = restorer(task, restore)
    with task.evaluating():
        return restore_files(
            restore,
            request.input,
            output,
            channels=channels,
            data_range=task.opt.get("data_range"),
            skip_existing=request.skip_existing,
            strip_metadata=request.strip_metadata,
            as_values=has_own_hook(task, VALUES_HOOK),
        )


def restore_clips(task: PhotoTask, request: Request, clip_restorer: ClipRestorer) -> int:
    """Write the result for each video and each folder of frames. The restorer takes three channels."""
    output = request.output_folder
    with task.evaluating():
        return restore_clip_files(
            clip_restorer,
            request.input,
            output,
            data_range=task.opt.get("data_range"),
            skip_existing=request.skip_existing,
            strip_metadata=request.strip_metadata,
        )


def clip_restorer_in_memory(task: PhotoTask, clip_restorer: ClipRestorer) -> Callable[[Any], Any]:
    return clip_in_memory(clip_restorer, task.opt.get("data_range"))


def restorer_in_memory(task: PhotoTask, restore: Restore | None = None) -> Callable[[Any], Any]:
    wrap = values_in_memory if has_own_hook(task, VALUES_HOOK) else in_memory
    return wrap(*restorer(task, restore), task.opt.get("data_range"))


def restorer(task: PhotoTask, restore: Restore | None = None) -> tuple[Restore, int | None]:
    """The function for a photo, from a file or from memory, and the channels that it takes."""
    restore, channels = (restore, image_channels(task)) if restore else _own_restorer(task)
    _take_fastest_layout(task)
    if has_own_hook(task, VALUES_HOOK):
        return lambda L: task.result_to_values(restore(L)), channels
    return (through_luma(restore), 3) if channels == 1 and takes_luma(task.opt) else (restore, channels)


def _own_restorer(task: PhotoTask) -> tuple[Restore, int | None]:
    channels = limits_of(bare(task.netG)).in_channels
    if not isinstance(task.netG, WholeGraph):
        channels = require_agreement(task, chain([probe_pair(task.opt)], task.test_batches())) or channels
    return partial(result_of, task), channels or task.opt.get("n_channels")


def renew_result(task: PhotoTask) -> None:
    """After `compute_losses` in a test: let `E` be what `--input` would give, by the task's hook and `test` options."""
    L, E, H = (getattr(task, name, task.batch.get(name)) for name in "LEH")
    options, is_hooked = TestOptions.read(task.opt.get("test"), where="test"), has_own_hook(task)
    if not (is_hooked or options.x8) or not _is_pictures(L) or not _is_pictures(H if E is None else E):
        return
    if not is_hooked:
        if E is None:
            return
        if not is_result(run_padded(task.input_to_result, L, limits_of(bare(task.netG))), E):
            raise InputError(f"test.x8: {refusal(task)}")
    vars(task)["E"] = result_of(task, L)


def require_shown_result(task: PhotoTask, to_batch: Callable[[Tensor], dict[str, Tensor]]) -> None:
    """For a task whose `test` leaves the result in `E`: refuse it if validation shows and scores something else."""
    pair = probe_pair({**task.opt, "n_channels": image_channels(task)})
    trial = first_trial(task, chain([pair | to_batch(pair["L"])], task.test_batches()))
    shown, E = trial.picture("E") if trial else None, getattr(task, "E", None)
    if shown is not None and _is_pictures(E) and not is_result(E, shown):
        raise refusal(task)


def result_of(task: PhotoTask, L: Tensor) -> Tensor:
    options, limits = TestOptions.read(task.opt.get("test"), where="test"), limits_of(bare(task.netG))
    L = L.to(task.device)
    return run_network(task.input_to_result, L, limits, tile=options.tile, overlap=options.tile_overlap, x8=options.x8)


def _is_pictures(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.ndim == 4


def _take_fastest_layout(task: PhotoTask) -> None:
    """Channels-last, in our own networks only: foreign code may `view` a map, which needs the usual layout."""
    network = bare(task.netG)
    net_type = getattr(network, "spec", {}).get("net_type")
    ours = net_type in NETWORKS.entries.keys() - {"spandrel"}
    if task.device.type == "cpu" and not task.is_train and ours and _contiguous not in network._forward_hooks.values():
        to_channels_last(network)
        network.register_forward_hook(_contiguous)


def _contiguous(_network: object, _inputs: object, output: Tensor) -> Tensor:
    return output.contiguous()


def noise_level(opt: Mapping[str, Any]) -> float:
    """The photos' noise level on the [0, 1] scale: the user's figure, or else the one the model was validated at."""
    sigma = TestOptions.read(opt.get("test"), where="test").sigma
    if sigma is None:
        levels = [_tested_sigma(block) for block in (opt.get("datasets") or {}).values() if block["phase"] != "train"]
        levels += [(opt.get("meta") or {}).get("sigma_test"), 0 if (opt.get("scale") or 1) > 1 else None]
        sigma = next((level for level in levels if level is not None), None)
        if sigma is None:
            raise InputError("This network is told the noise level. Give it (0 to 255) as --set test.sigma=25.")
        logger.info(f"Taking the noise level to be {sigma:g}. Give another as --set test.sigma=N.")
    return sigma / 255


def _tested_sigma(block: Mapping[str, Any]) -> float | None:
    is_video = str(block.get("dataset_type")).lower().startswith(("video", "singlevideo"))
    return block.get("sigma" if is_video else "sigma_test")


def extra_planes(task: PhotoTask) -> Tensor:
    """The values of the constant planes that G takes after the image: SRMD's kernel code, then the noise level."""
    count = max((limits_of(bare(task.netG)).in_channels or 0) - image_channels(task), 0)
    if count not in (0, 1, _CODE_LENGTH, _CODE_LENGTH + 1):
        raise InputError(f"netG takes {count} planes besides the image, and photos do not say what they hold.")
    values: list[float] = []
    if count >= _CODE_LENGTH:
        values += (task.opt.get("meta") or {}).get("kernel_code") or _published_code()
    if count % _CODE_LENGTH:
        values.append(noise_level(task.opt))
    return torch.tensor(values, dtype=torch.float32)


def _published_code() -> list[float]:
    logger.warning("These weights do not hold their kernel basis. Unless it is the one in use, results are wrong.")
    return kernel_code(srmd_test_kernel(), srmd_basis()).tolist()
