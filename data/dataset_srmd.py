"""Super-resolution of blurred and noisy inputs, with the kernel and the noise level as planes of the input."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kairkit.core.errors import InputError
from kairkit.degradations.kernels import kernel_code, random_srmd_kernel, srmd_basis, srmd_test_kernel
from kairkit.media.arrays import augment_img
from kairkit.media.patches import View, sample_rng

from .dataset_dpsr import DatasetDPSR, DPSROptions


class SRMDOptions(DPSROptions):
    kernel_path: str | None = None
    """A MATLAB file with the basis of the kernel code. By default the model's own, else KAIR's, else a computed one."""


class DatasetSRMD(DatasetDPSR):
    """L is as in `dpsr` after a Gaussian blur, with the kernel's 15 code planes before the noise level's."""

    Options = SRMDOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        path, trained = self.options.kernel_path, (opt.get("meta") or {}).get("kernel_basis")
        self.p = np.array(trained, dtype=np.float32) if trained and not path else srmd_basis(path)
        if trained and not np.allclose(self.p, trained, atol=1e-5):
            raise InputError(
                f"kernel_path: {path} is not the basis that the model is trained with, so its kernel codes would mean "
                "nothing to it. Leave kernel_path out of this block, and the model's own basis is used."
            )

    @property
    def meta(self) -> dict[str, Any]:
        code = kernel_code(srmd_test_kernel(), self.p)
        return {**super().meta, "kernel_code": code.tolist(), "kernel_basis": self.p.tolist()}

    def blur_kernel(self, view: View) -> tuple[np.ndarray, list[float]]:
        kernel = random_srmd_kernel(sample_rng()) if self.training else srmd_test_kernel()
        # The patch is turned after the blur, so the network must be told of the turned kernel.
        return kernel, kernel_code(augment_img(kernel, view.mode), self.p).tolist()
