"""Running an image-to-image task on the user's own photos, which come without what a dataset would add."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from kairkit.core.errors import InputError
from kairkit.degradations.kernels import kernel_code, srmd_basis, srmd_test_kernel
from kairkit.engine.wrapper import bare, to_channels_last
from kairkit.inference.photo_files import restore_files
from kairkit.inference.pictures import PictureTask, Restore, image_channels
from kairkit.inference.request import Request
from kairkit.inference.tiling import run_network
from kairkit.metrics.protocol import TestOptions
from kairkit.nn.limits import limits_of

from ..select_network import NETWORKS

_CODE_LENGTH = 15

logger = logging.getLogger("train")


class PhotoTask(PictureTask, Protocol):
    device: torch.device
    is_train: Any

    def evaluating(self) -> AbstractContextManager[None]: ...


def restore_photos(task: PhotoTask, request: Request, restore: Restore | None = None) -> int:
    """Write `restore`'s result for each photo. By default that is G's, at any size."""
    if request.output is None:
        raise InputError("--input needs --output, the folder for the results.")
    restore, channels = restorer(task, restore)
    with task.evaluating():
        return restore_files(restore, request.input, request.output, channels=channels)


def restorer(task: PhotoTask, restore: Restore | None = None) -> tuple[Restore, int | None]:
    """The function for a photo, from a file or from memory, and the channels that it takes."""
    options, limits = TestOptions.read(task.opt.get("test"), where="test"), limits_of(bare(task.netG))

    def run_G(L: Tensor) -> Tensor:
        L = L.to(task.device)
        return run_network(task.netG, L, limits, tile=options.tile, overlap=options.tile_overlap, x8=options.x8)

    _take_fastest_layout(task)
    return (restore, image_channels(task)) if restore else (run_G, limits.in_channels or task.opt.get("n_channels"))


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
        levels = [
            block.get("sigma_test") for block in (opt.get("datasets") or {}).values() if block["phase"] != "train"
        ]
        levels += [(opt.get("meta") or {}).get("sigma_test"), 0 if (opt.get("scale") or 1) > 1 else None]
        sigma = next((level for level in levels if level is not None), None)
        if sigma is None:
            raise InputError("This network is told the noise level. Give it (0 to 255) as --set test.sigma=25.")
        logger.info(f"Taking the noise level to be {sigma:g}. Give another as --set test.sigma=N.")
    return sigma / 255


def extra_planes(task: PhotoTask) -> Tensor:
    """The values of the constant planes that G takes after the image: SRMD's kernel code, then the noise level."""
    count = (limits_of(bare(task.netG)).in_channels or image_channels(task)) - image_channels(task)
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
