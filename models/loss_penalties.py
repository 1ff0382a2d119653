"""Penalties that no option selects, for users' own tasks."""

import torch
from torch import Tensor, nn


class TVLoss(nn.Module):
    """Total variation: twice the mean squared differences between vertical and between horizontal neighbours."""

    def __init__(self, tv_loss_weight: float = 1) -> None:
        super().__init__()
        self.tv_loss_weight = tv_loss_weight

    def forward(self, x: Tensor) -> Tensor:
        return 2 * self.tv_loss_weight * (x.diff(dim=2).square().mean() + x.diff(dim=3).square().mean())


def r1_penalty(real_pred: Tensor, real_img: Tensor) -> Tensor:
    """The squared length of the discriminator's gradient at real images, averaged over the batch."""
    return _gradient(real_pred, real_img).square().flatten(1).sum(dim=1).mean()


def gradient_penalty_loss(
    discriminator: nn.Module, real_data: Tensor, fake_data: Tensor, weight: Tensor | None = None
) -> Tensor:
    """WGAN-GP at random blends of real and fake. The gradient's length is taken at each pixel, over the channels."""
    blend = torch.lerp(fake_data, real_data, torch.rand_like(real_data[:, :1, :1, :1])).detach().requires_grad_()
    gradient = _gradient(discriminator(blend), blend)
    if weight is None:
        return (gradient.norm(dim=1) - 1).square().mean()
    return ((gradient * weight).norm(dim=1) - 1).square().mean() / weight.mean()


def g_path_regularize(
    fake_img: Tensor, latents: Tensor, mean_path_length: Tensor | float, decay: float = 0.01
) -> tuple[Tensor, Tensor, Tensor]:
    """StyleGAN2's path-length penalty for N x layers x width latents, the batch's mean length, and the running one."""
    direction = torch.randn_like(fake_img) / fake_img.shape[2:].numel() ** 0.5
    lengths = _gradient(fake_img * direction, latents).square().sum(dim=2).mean(dim=1).sqrt()
    running = mean_path_length + decay * (lengths.mean() - mean_path_length)
    return (lengths - running).square().mean(), lengths.mean().detach(), running.detach()


def _gradient(output: Tensor, source: Tensor) -> Tensor:
    return torch.autograd.grad(output.sum(), source, create_graph=True)[0]
