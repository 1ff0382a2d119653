"""A frozen backbone's features of whole clips, computed once and kept in the cache."""

import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kairkit.core.backends import backend_of
from kairkit.core.cache import cached_array
from kairkit.media.preparation import prepare
from kairkit.media.video import clip_key, read_frames

_FRAMES_AT_ONCE = 32

_fingerprints: weakref.WeakKeyDictionary[nn.Module, tuple[list[tuple[int, int]], str]] = weakref.WeakKeyDictionary()


class ClipFeatures:
    """The last bits of a convolution depend on the batch that it is part of. So a clip always passes through the
    backbone by itself, whole and in float32, and its features are the same whether they were cached or not.

    Args:
        spec: The backbone's options, for what its weights do not show.
    """

    def __init__(self, backbone: nn.Module, spec: Any, preparation: Mapping[str, Any]) -> None:
        self.backbone, self.preparation = backbone, preparation
        self.device = next(chain(backbone.parameters(), backbone.buffers())).device
        self.backend = backend_of(self.device)
        arithmetic = torch.__version__, *self.backend.arithmetic(self.device)
        parts = spec, sorted(preparation.items()), _fingerprint(backbone), arithmetic
        self._key = f"clip features 1|{parts}"

    def __call__(self, clip: str, frame_step: int, flip: bool = False) -> np.ndarray:
        """T x C, for every `frame_step`th frame. Read-only."""
        key = f"{self._key}|{flip}|{clip_key(clip, frame_step)}"
        return cached_array(key, lambda: self.of_frames(read_frames(clip, frame_step), flip))

    def of_frames(self, frames: Iterable[np.ndarray], flip: bool = False) -> np.ndarray:
        """T x C, without the cache."""
        with self.backend.scoring():
            return torch.cat(list(self._compute(frames, flip))).numpy()

    @torch.no_grad()
    def _compute(self, decoded: Iterable[np.ndarray], flip: bool) -> Iterator[Tensor]:
        frames = (prepare(frame, self.preparation) for frame in decoded)
        while some := list(islice(frames, _FRAMES_AT_ONCE)):
            images = torch.stack(some).to(self.device)
            yield self.backbone(images.flip(-1) if flip else images).cpu()


def _fingerprint(backbone: nn.Module) -> str:
    """A hash of the layers and the weights, taken again only once something has written to them."""
    tensors = [*backbone.parameters(), *backbone.buffers()]
    writes = [(tensor.data_ptr(), tensor._version) for tensor in tensors]
    if backbone not in _fingerprints or _fingerprints[backbone][0] != writes:
        digest = hashlib.sha256(repr((backbone, [tensor.stride() for tensor in tensors])).encode())
        for tensor in tensors:
            digest.update(tensor.detach().cpu().numpy().tobytes())
        _fingerprints[backbone] = writes, digest.hexdigest()
    return _fingerprints[backbone][1]
