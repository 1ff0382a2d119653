"""USRNet (Zhang, Van Gool and Timofte, Deep Unfolding Network for Image Super-Resolution, 2020)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.nn.deconvolution import back_projection, data_step, mean_of_aliases, transfer_function
from kairkit.nn.limits import Limits
from kairkit.nn.padding import pad_to_multiple

from .network_unet import UNetRes
from .parts.layers import ActMode, DownsampleMode, UpsampleMode, conv


class USRNet(nn.Module):
    """Alternates a closed-form data step with a learned denoiser, for any blur kernel, scale and noise level.

    Args:
        n_iter: Number of alternations.
        h_nc: Width of the network that chooses the weights of each alternation.
        in_nc: Channels of the denoiser's input: the image's and one more.
        out_nc: Channels of the image.
        nc: The widths of the denoiser's four levels.
        nb: Residual blocks on each level.
        act_mode: Normalisation (Batch, Instance or none), then activation (ReLU or Leaky ReLU).
        downsample_mode: How a level halves the size. `maxpool` builds but cannot run, as in KAIR.
        upsample_mode: How a level doubles the size.
    """

    onnx_obstacle = "its data step computes with complex spectra (FFT), which torch cannot translate to ONNX"

    def __init__(
        self,
        n_iter: PositiveInt = 8,
        h_nc: PositiveInt = 64,
        in_nc: PositiveInt = 4,
        out_nc: PositiveInt = 3,
        nc: Sequence[PositiveInt] = (64, 128, 256, 512),
        nb: PositiveInt = 2,
        act_mode: ActMode = "R",
        downsample_mode: DownsampleMode = "strideconv",
        upsample_mode: UpsampleMode = "convtranspose",
    ) -> None:
        super().__init__()
        if in_nc != out_nc + 1:
            raise ValueError(f"in_nc counts the image's channels and one more, so it must be {out_nc + 1}, not {in_nc}")
        self.p = UNetRes(in_nc, out_nc, nc, nb, act_mode, downsample_mode, upsample_mode, bias=False)
        self.h = _HyperParameters(h_nc, n_iter)
        self.limits = Limits(out_nc, out_nc)

    def forward(self, x: Tensor, k: Tensor, sf: int, sigma: Tensor) -> Tensor:
        """Enlarge `x` by `sf`, given its blur kernel `k` (N x 1 or C x kh x kw) and noise level (N x 1 x 1 x 1)."""
        height, width = x.shape[-2] * sf, x.shape[-1] * sf
        # Half precision is too coarse for the data step, which divides a small difference by a small weight.
        exact = torch.promote_types(x.dtype, torch.float32)
        blur = transfer_function(k.to(exact), height, width)
        power = mean_of_aliases(blur.abs().square(), sf)
        observed = back_projection(x.to(exact), blur, sf)

        estimate = F.interpolate(x, size=(height, width))
        for alpha, beta in self.h(sigma, sf):
            z = data_step(estimate.to(exact), blur, power, observed, alpha.to(exact), sf)
            z = pad_to_multiple(z.to(x.dtype), self.p.limits.multiple)
            estimate = self.p(torch.cat([z, beta.expand_as(z[:, :1])], dim=1))[..., :height, :width]
        return estimate


class _HyperParameters(nn.Module):
    """From noise level and scale to each alternation's data weight and denoising strength."""

    def __init__(self, nc: int, n_iter: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            conv(2, nc, 1), nn.ReLU(), conv(nc, nc, 1), nn.ReLU(), conv(nc, 2 * n_iter, 1), nn.Softplus()
        )

    def forward(self, sigma: Tensor, sf: int) -> list[tuple[Tensor, Tensor]]:
        alphas, betas = (self.mlp(torch.cat([sigma, torch.full_like(sigma, sf)], dim=1)) + 1e-6).chunk(2, dim=1)
        return list(zip(alphas.split(1, dim=1), betas.split(1, dim=1)))
