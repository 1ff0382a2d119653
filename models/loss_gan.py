"""The adversarial losses."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kairkit.core.errors import UnknownName


def _cross_entropy(scores: Tensor, is_real: bool, label: float) -> Tensor:
    return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))


_TERMS: dict[str, Callable[[Tensor, bool, float], Tensor]] = {
    "gan": _cross_entropy,
    "ragan": _cross_entropy,
    "lsgan": lambda scores, is_real, label: (scores - label).square().mean(),
    "wgan": lambda scores, is_real, label: -scores.mean() if is_real else scores.mean(),
    "softplusgan": lambda scores, is_real, label: F.softplus(-scores if is_real else scores).mean(),
    "hinge": lambda scores, is_real, label: (1 - scores if is_real else 1 + scores).relu().mean(),
}


class GANLoss(nn.Module):
    """How far a discriminator's raw scores are from saying "real", or "fake".

    For `ragan` the caller subtracts the other side's mean score. The labels matter for `gan`, `ragan` and `lsgan`.
    `hinge` is the discriminator's side; the generator's is `wgan`.
    """

    def __init__(self, gan_type: str, real_label_val: float = 1.0, fake_label_val: float = 0.0) -> None:
        super().__init__()
        self.gan_type = str(gan_type).lower()
        if self.gan_type not in _TERMS:
            raise UnknownName(f'there is no gan_type "{gan_type}". Choose from {", ".join(_TERMS)}.')
        self.real_label_val = real_label_val
        self.fake_label_val = fake_label_val

    def forward(self, input: Tensor, target_is_real: bool) -> Tensor:
        label = self.real_label_val if target_is_real else self.fake_label_val
        scores = input.to(torch.promote_types(input.dtype, torch.float32))
        return _TERMS[self.gan_type](scores, target_is_real, label)
