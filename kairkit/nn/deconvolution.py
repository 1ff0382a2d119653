"""The closed-form data step of USRNet and DPIR: undoing a circular blur and a decimation by `sf`.

Images, kernels and their complex spectra are N x C x h x w. One kernel may serve all images or channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kairkit.core.errors import InputError


def transfer_function(kernel: Tensor, height: int, width: int) -> Tensor:
    """The spectrum of `kernel` on a field of this size, with its centre at the origin."""
    rows, columns = kernel.shape[-2:]
    if rows > height or columns > width:
        raise InputError(f"The blur kernel ({rows} x {columns}) is larger than its output ({height} x {width}).")
    field = F.pad(kernel, (0, width - columns, 0, height - rows))
    return torch.fft.fft2(field.roll((-(rows // 2), -(columns // 2)), dims=(2, 3)))


def back_projection(small: Tensor, blur: Tensor, sf: int) -> Tensor:
    """The spectrum of the degradation's adjoint, applied to the observed image."""
    # Putting zeros between pixels repeats their spectrum.
    return blur.conj() * torch.fft.fft2(small).repeat(1, 1, sf, sf)


def mean_of_aliases(spectrum: Tensor, sf: int) -> Tensor:
    """Average the frequencies that downsampling by `sf` folds together: N x C x H x W to N x C x H/sf x W/sf."""
    return spectrum.unflatten(3, (sf, -1)).unflatten(2, (sf, -1)).mean(dim=(2, 4))


def data_step(
    estimate: Tensor, blur: Tensor, power: Tensor, observed: Tensor, alpha: Tensor | float, sf: int
) -> Tensor:
    """The z that minimises |small - downsample(kernel * z)|^2 + alpha |z - estimate|^2.

    Args:
        blur: The kernel's `transfer_function`.
        power: The `mean_of_aliases` of its squared magnitude.
        observed: The `back_projection` of the small image.
    """
    target = observed + alpha * torch.fft.fft2(estimate)
    excess = mean_of_aliases(blur * target, sf) / (power + alpha)
    return torch.fft.ifft2((target - blur.conj() * excess.repeat(1, 1, sf, sf)) / alpha).real
