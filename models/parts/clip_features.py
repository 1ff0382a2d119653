"""A frozen backbone's features of whole clips, computed once and kept in the cache."""

import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kairkit.core.backends import backend_of, to_device
from kairkit.core.cache import cached_array
from kairkit.media.preparation import prepare
from kairkit.media.video import clip_key, read_frames

_FRAMES_AT_ONCE = 32

_fingerprints: weakref.WeakKeyDictionary[nn.Module, tuple[list[tuple[int, int]], str]] = weakref.WeakKeyDictionary()
# By the cache's key: features on the GPU, their copy on the host, and the CUDA event after which that is complete.
_arriving: dict[str, tuple[Tensor, Tensor, Any]] = {}


class _NotCachedError(Exception):
    pass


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
        _cache_arrivals()
        key = self._key_of(clip, frame_step, flip)
        return cached_array(key, lambda: self.of_frames(read_frames(clip, frame_step), flip))

    def rows(self, clip: str, frame_step: int, flip: bool, frames: list[int]) -> Tensor:
        """Those of `frames`, without waiting for a GPU: what it has to compute stays on it, and is cached later."""
        if not self.backend.copies_ahead:
            return torch.from_numpy(self(clip, frame_step, flip)[frames])
        _cache_arrivals()
        if (key := self._key_of(clip, frame_step, flip)) not in _arriving:
            with suppress(_NotCachedError):
                return torch.from_numpy(cached_array(key, _decline)[frames])
            features = self._on_device(read_frames(clip, frame_step), flip)
            copy, event = features.to("cpu", non_blocking=True), torch.cuda.Event()
            event.record()
            _arriving[key] = features, copy, event
        return _arriving[key][0].index_select(0, to_device(torch.tensor(frames), self.device))

    def of_frames(self, frames: Iterable[np.ndarray], flip: bool = False) -> np.ndarray:
        """T x C, without the cache."""
        return self._on_device(frames, flip).cpu().numpy()

    def _key_of(self, clip: str, frame_step: int, flip: bool) -> str:
        return f"{self._key}|{flip}|{clip_key(clip, frame_step)}"

    def _on_device(self, frames: Iterable[np.ndarray], flip: bool) -> Tensor:
        with self.backend.scoring():
            return torch.cat(list(self._compute(frames, flip)))

    @torch.no_grad()
    def _compute(self, decoded: Iterable[np.ndarray], flip: bool) -> Iterator[Tensor]:
        frames = (prepare(frame, self.preparation) for frame in decoded)
        while some := list(islice(frames, _FRAMES_AT_ONCE)):
            images = send(torch.stack(some), self.device)
            yield self.backbone(images.flip(-1) if flip else images)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """For a large tensor that no loader has pinned. From other memory, CUDA may wait even if it is told not to."""
    pins = tensor.is_cpu and backend_of(device).copies_ahead and torch.cuda.is_available()
    return to_device(tensor.pin_memory() if pins else tensor, device)


def _decline() -> np.ndarray:
    raise _NotCachedError


def _cache_arrivals() -> None:
    for key in [key for key, (_, _, event) in _arriving.items() if event.query()]:
        cached_array(key, _arriving.pop(key)[1].numpy)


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
