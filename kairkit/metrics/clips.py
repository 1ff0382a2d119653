"""Scoring clips by the video papers' protocol: frame by frame, with no border and on unrounded Y."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kairkit.metrics import protocol


def score_clip(visuals: Mapping[str, Tensor], opt: Mapping[str, Any], device: torch.device) -> dict[str, float]:
    """Each score's mean over the frames. The visuals are T x C x h x w."""
    E = visuals["E"]
    if "H" in visuals:
        protocol.require_same_shape(E[None], visuals["H"][None])
    clips, opt = {name: clip for name, clip in visuals.items() if len(clip) == len(E)}, _for_clips(opt)
    frames = (dict(zip(clips, images)) for images in zip(*clips.values()))
    return protocol.means([protocol.score_visuals(frame, opt, device) for frame in frames])


def describe_scores(opt: Mapping[str, Any]) -> str:
    return f"{protocol.describe_protocol(_for_clips(opt))}; mean over frames, then over clips"


def _for_clips(opt: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in (opt.get("test") or {}).items() if value is not None}
    return {**opt, "n_channels": 3, "test": {"border": 0, "y_rounded": False} | given}
