"""ZSGNet: an image and a phrase give a score and a box for every anchor."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from kairkit.config.arithmetic import work_out

from .backbones import BackboneSpec, build_backbone
from .parts.anchors import anchor_shapes, cell_centres, level_anchors
from .parts.sequences import pack

Factors = Annotated[
    list[Annotated[float, Field(ge=1e-3, le=1e3)]],
    Field(min_length=1, max_length=16),
    BeforeValidator(work_out, json_schema_input_type=list[float] | str),
]

_SCORE_BIAS = -4.0  # nearly all anchors are negative, so all begin so
_FORGET_BIAS = 2.0


class ZSGNet(nn.Module):
    """Phrase grounding in one stage (Sadhu et al., Zero-Shot Grounding of Objects from Natural Language Queries, 2019).

    Args:
        backbone: The image encoder, which trains with the rest. Its last three stages give P3 to P5.
        levels: The first and the last level of the pyramid, within 3 to 8. The paper uses 4 to 7 at 600 pixels.
        nc: Channels of the pyramid and the head.
        nb: Convolutions of the head before its last.
        n_words: Size of the vocabulary. Taken from the data.
        emb_dim: Length of a word's vector. With `path.word_vectors`, taken from that file.
        fixed_words: Do not train the word vectors. Set by `path.word_vectors`.
        lstm_dim: Units of each direction of the LSTM.
        ratios: The anchors' heights over their widths: a list, or arithmetic such as "[1/2, 1, 2]".
        scales: The anchors' sizes in cells, before `scale_factor`: a list, or arithmetic such as "[1, 2**(1/3)]".
        scale_factor: Multiplies `scales`.
        do_norm: Scale the features of image and phrase to unit length before joining them.
        modulate: Also let the phrase scale each channel of the image's features. Not in the paper. From scratch, a slim
            head that only sees the two side by side learns to ignore some words before it learns to match them.
        use_lang: False gives the head zeros for the phrase: the language-blind control.
        use_img: False gives the head zeros for the image: the image-blind control.
    """

    onnx_obstacle = "its LSTM reads packed phrases of any length, which torch cannot translate to ONNX"
    shapes: Tensor

    def __init__(
        self,
        backbone: BackboneSpec = "resnet50",
        levels: tuple[int, int] = (3, 8),
        nc: PositiveInt = 256,
        nb: PositiveInt = 5,
        n_words: PositiveInt = 1,
        emb_dim: PositiveInt = 300,
        fixed_words: bool = False,
        lstm_dim: PositiveInt = 128,
        ratios: Factors = [1 / 2, 1, 2],  # noqa: B006
        scales: Factors = [1, 2 ** (1 / 3), 2 ** (2 / 3)],  # noqa: B006
        scale_factor: PositiveFloat = 4,
        do_norm: bool = False,
        modulate: bool = False,
        use_lang: bool = True,
        use_img: bool = True,
    ) -> None:
        super().__init__()
        self.do_norm, self.use_lang, self.use_img = do_norm, use_lang, use_img
        self.backbone = build_backbone(backbone)
        self.pyramid = Pyramid(self.backbone.stage_channels, nc, *levels)
        self.embedding = nn.Embedding(1 + n_words, emb_dim, padding_idx=0).requires_grad_(not fixed_words)
        self.lstm = _lstm(emb_dim, lstm_dim)
        self.gains = _gains(2 * lstm_dim, nc) if modulate else None
        shapes = anchor_shapes(work_out(ratios), [scale_factor * scale for scale in work_out(scales)])
        self.register_buffer("shapes", shapes, persistent=False)
        self.head = _head(nc + 2 * lstm_dim + 2, nc, nb, len(shapes))

    def forward(self, images: Tensor, words: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Offsets (N x A x 4), logits (N x A) and the anchors (1 x A x 4), by level, row, column and shape.

        `words` is N x L, with 0 for padding and for unknown words, and `lengths` counts each phrase's words.
        """
        phrase = self._weigh(self.read(words, lengths), self.use_lang)[:, :, None, None]
        gains = None if self.gains is None else self.gains(phrase)
        outputs, anchors = [], []
        for level in self.pyramid(self.backbone.stages(images)):
            count, _, height, width = level.shape
            centres = cell_centres(height, width, level.device).permute(2, 0, 1)
            seen = self._weigh(level, self.use_img)
            parts = seen if gains is None else seen * gains, phrase, centres
            joined = torch.cat([part.to(level.dtype).expand(count, -1, height, width) for part in parts], dim=1)
            outputs.append(self.head(joined).permute(0, 2, 3, 1).reshape(count, -1, 5))
            anchors.append(level_anchors(height, width, self.shapes))
        output = torch.cat(outputs, dim=1)
        return output[..., :4], output[..., 4], torch.cat(anchors)[None]

    def read(self, words: Tensor, lengths: Tensor) -> Tensor:
        """Each direction's state once it has read the whole phrase: N x 2 `lstm_dim`."""
        _, (states, _) = self.lstm(pack(self.embedding(words), lengths))
        return torch.cat(tuple(states), dim=1)

    def _weigh(self, features: Tensor, used: bool) -> Tensor:
        """A product with zero leaves a blind network the same parameters, each with the gradient that DDP expects."""
        features = F.normalize(features, dim=1) if self.do_norm else features
        return features if used else features * 0


class Pyramid(nn.Module):
    """P3 to P5 from the last three stages, P6 from the last by a stride, P7 from P6 likewise, and P8 its mean."""

    def __init__(self, stage_channels: list[int], nc: int, first: int, last: int) -> None:
        from torchvision.ops import FeaturePyramidNetwork

        super().__init__()
        if not 3 <= first <= 5 <= last <= 8:
            raise ValueError(f"levels should begin at 3, 4 or 5 and end at 5 to 8, not [{first}, {last}].")
        self.stages = 6 - first
        if len(stage_channels) < self.stages:
            raise ValueError(f"level {first} needs a backbone with {self.stages} stages, not {len(stage_channels)}.")
        self.top_down = FeaturePyramidNetwork(list(stage_channels[-self.stages :]), nc)
        coarser = (
            nn.Conv2d(stage_channels[-1], nc, 3, 2, 1),
            nn.Sequential(nn.ReLU(), nn.Conv2d(nc, nc, 3, 2, 1)),
            nn.AdaptiveAvgPool2d(1),
        )
        self.coarser = nn.ModuleList(coarser[: last - 5])

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        levels = list(self.top_down({str(index): x for index, x in enumerate(stages[-self.stages :])}).values())
        x = stages[-1]
        for layer in self.coarser:
            levels.append(x := layer(x))
        return levels


def _lstm(emb_dim: int, lstm_dim: int) -> nn.LSTM:
    """Its forget gates start open, so that a word in the middle reaches the final states as well as the last one."""
    lstm = nn.LSTM(emb_dim, lstm_dim, batch_first=True, bidirectional=True)
    for name in ("bias_hh_l0", "bias_hh_l0_reverse"):
        nn.init.constant_(lstm.get_parameter(name)[lstm_dim : 2 * lstm_dim], _FORGET_BIAS)
    return lstm


def _gains(in_nc: int, nc: int) -> nn.Conv2d:
    """They begin around 1, and differ from phrase to phrase by about half of that."""
    layer = nn.Conv2d(in_nc, nc, 1)
    nn.init.normal_(layer.weight, std=4 / in_nc**0.5)
    layer.bias = nn.Parameter(torch.ones(nc))
    return layer


def _head(in_nc: int, nc: int, nb: int, anchors: int) -> nn.Sequential:
    """For each anchor four offsets, then the score."""
    layers: list[nn.Module] = []
    for index in range(nb):
        convolution = nn.Conv2d(nc if index else in_nc, nc, 3, padding=1)
        nn.init.kaiming_normal_(convolution.weight)
        layers += [convolution, nn.ReLU(inplace=True)]
    last = nn.Conv2d(nc, 5 * anchors, 3, padding=1)
    nn.init.normal_(last.weight, std=0.01)
    last.bias = nn.Parameter(torch.tensor([0, 0, 0, 0, _SCORE_BIAS]).repeat(anchors))
    return nn.Sequential(*layers, last)
