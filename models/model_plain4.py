"""Restoration that is told its degradation: G(L, k, sf, sigma), with the blur kernel, the scale and the noise level."""

import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kairkit.degradations.kernels import anisotropic_gaussian, usrnet_test_kernel

from .model_plain import ModelPlain
from .parts.photos import noise_level

logger = logging.getLogger("train")


class ModelPlain4(ModelPlain):
    def feed_data(self, data: Mapping[str, Any], need_H: bool = True) -> None:
        super().feed_data(data, need_H)
        self.k, self.sigma = self.from_batch("k"), self.from_batch("sigma")
        scales = data.get("sf", self.from_batch("sf"))  # as the loader gave them: reading the GPU's copy would wait
        self.sf = int(torch.as_tensor(scales).flatten()[0])  # one scale holds for a whole batch

    def netG_forward(self) -> None:
        self.E = self.netG(self.L, self.k, self.sf, self.sigma)

    def restore(self, x8: bool) -> None:
        """For the self-ensemble, the kernel is flipped and turned along with the image."""
        if not x8:
            super().restore(x8=False)
            return
        L, k, outputs = self.L, self.k, []
        # Decimation keeps the first of sf pixels and, once flipped, the last: the kernel makes up the difference.
        offset = self.sf - 1
        padded = F.pad(k, (offset, offset + 1 - k.shape[-1] % 2, offset, offset + 1 - k.shape[-2] % 2))
        for axes, transposed in itertools.product(([], [-1], [-2], [-1, -2]), (False, True)):
            self.L, self.k = L.flip(axes), padded.flip(axes).roll([-offset] * len(axes), axes) if axes else k
            if transposed:
                self.L, self.k = self.L.mT, self.k.mT
            super().restore(x8=False)
            outputs.append((self.E.mT if transposed else self.E).flip(axes))
        self.L, self.k, self.E = L, k, torch.stack(outputs).mean(0)

    def photo_batches(self) -> Callable[[Tensor], dict[str, Tensor]]:
        scale = self.opt.get("scale") or 1
        if self.test_options.kernel_path:
            kernel = usrnet_test_kernel(self.test_options.kernel_path)
        else:
            sigma = 0.45 * scale
            logger.info(f"Taking the blur to be Gaussian, {sigma:g} wide. Give another as --set test.kernel_path=FILE.")
            kernel = anisotropic_gaussian(25, 0, sigma**2, sigma**2, shift=(scale - 1) / 2)
        known = {
            "k": torch.tensor(kernel, dtype=torch.float32)[None, None],
            "sf": torch.tensor([scale]),
            "sigma": torch.full((1, 1, 1, 1), noise_level(self.opt)),
        }
        return lambda L: {"L": L, **known}
