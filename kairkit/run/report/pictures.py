"""A sample's pictures as a page holds them: cut down, encoded, and each under a key made from its pixels."""

import base64
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from kairkit.media.imageio import encode_image
from kairkit.run.evaluation import stills

Visuals = Mapping[str, np.ndarray]
Image = dict[str, Any]
"""Its `source`, the `width` and `height` of a frame, and the fields of `Cutout` that are set."""

FULL_SIDE = 320
"""Of a crop. A clip has half of it, and a whole picture 1.6 times as much."""
TITLES = {"L": "Input", "E": "Output", "H": "Target"}
_LARGEST_WHOLE_PNG = 50_000


@dataclass
class Cutout:
    pixels: np.ndarray
    """T x h x w x C."""
    whole: bool = False
    """Scaled to fit. The others are cropped, since scaling or JPEG would remove the noise that they are to show."""
    cropped: bool = False
    frames: int = 0
    """0 for a still picture."""

    @property
    def key(self) -> str:
        digest = hashlib.sha256(repr((self.pixels.shape, self.whole, self.cropped, self.frames)).encode())
        digest.update(self.pixels.tobytes())
        return digest.hexdigest()[:16]

    @classmethod
    def of(cls, image: Image) -> "Cutout":
        content = np.frombuffer(base64.b64decode(image["source"].partition(",")[2]), np.uint8)
        strip = np.atleast_3d(np.asarray(cv2.imdecode(content, cv2.IMREAD_UNCHANGED)))[..., ::-1]
        pixels = strip.reshape(image.get("frames") or 1, image["height"], image["width"], strip.shape[2])
        return cls(pixels, image.get("whole", False), image.get("cropped", False), image.get("frames", 0))

    def at(self, side: int) -> "Cutout":
        """Sides are even, so cropping in stages gives the same pixels as cropping at once."""
        height, width = self.pixels.shape[1:3]
        limit = _limit(side, self.whole, self.frames)
        if max(height, width) <= limit:
            return self
        if self.whole:
            columns, rows = (max(round(length * limit / max(height, width)), 1) for length in (width, height))
            scaled = cv2.resize(np.ascontiguousarray(self.pixels[0]), (columns, rows), interpolation=cv2.INTER_AREA)
            return Cutout(np.atleast_3d(scaled)[None], whole=True)
        top, left = (max(length - limit, 0) // 2 for length in (height, width))
        return Cutout(self.pixels[:, top : top + limit, left : left + limit].copy(), cropped=True, frames=self.frames)

    def encoded(self) -> Image:
        """A clip becomes a strip of its frames, from top to bottom."""
        _, height, width, bands = self.pixels.shape
        strip = self.pixels.reshape(-1, width, bands)
        source = _source(strip, "png")
        if self.whole and len(source) > _LARGEST_WHOLE_PNG:
            source = _source(strip, "jpeg")
        marks = {name: getattr(self, name) for name in ("whole", "cropped", "frames") if getattr(self, name)}
        return {"source": source, "width": width, "height": height, **marks}


def cut_out(visuals: Visuals) -> dict[str, Cutout]:
    """By title. Pictures that can be laid over each other get the output's size, and the output comes first."""
    if not _comparable(visuals):
        return whole(visuals)
    *length, height, width, _ = visuals["E"].shape
    cutouts = {}
    for name in sorted(visuals, key=lambda name: (name != "E", name != "L")):
        frames = visuals[name] if length else visuals[name][None]
        if frames.shape[1:3] != (height, width):
            scaled = (cv2.resize(frame, (width, height), interpolation=cv2.INTER_NEAREST_EXACT) for frame in frames)
            frames = np.stack([np.atleast_3d(frame) for frame in scaled])
        cutouts[TITLES.get(name, str(name))] = Cutout(frames, frames=length[0] if length else 0).at(FULL_SIDE)
    return cutouts


def whole(visuals: Visuals) -> dict[str, Cutout]:
    return {
        TITLES.get(name, str(name)): Cutout(picture[None], whole=True).at(FULL_SIDE)
        for name, picture in stills(visuals).items()
    }


def shrunk(image: Image, side: int) -> Image:
    fits = max(image["width"], image["height"]) <= _limit(side, image.get("whole", False), image.get("frames", 0))
    return image if fits else Cutout.of(image).at(side).encoded()


def _limit(side: int, is_whole: bool, frames: int) -> int:
    return side * 8 // 5 if is_whole else side // 2 if frames else side


def _comparable(visuals: Visuals) -> bool:
    """Whether there are an input and an output, and all pictures have the same proportions."""
    shapes = [picture.shape[-3] / picture.shape[-2] for picture in visuals.values()]
    return "L" in visuals and "E" in visuals and math.isclose(min(shapes), max(shapes), rel_tol=0.05)


def _source(picture: np.ndarray, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(encode_image(f'picture.{kind}', picture)).decode()}"
