"""Photos for the benchmarks: mosaics of the real photos that scikit-image ships, or else of synthetic textures."""

from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np

_SOURCES = ("astronaut.png", "chelsea.png", "coffee.png", "ihc.png", "motorcycle_left.png", "motorcycle_right.png")
_CELL = 300


def sample_photos(folder: Path, count: int, size: tuple[int, int] = (1356, 2040)) -> Path:
    """Write `count` PNG files of height and width `size`, each tiled with random crops at their own resolution."""
    folder.mkdir(parents=True, exist_ok=True)
    sources = _sources()
    for index in range(count):
        rng = np.random.default_rng(index)

        def cell(rng: np.random.Generator = rng) -> np.ndarray:
            source = sources[rng.integers(len(sources))]
            top, left = (rng.integers(length - _CELL + 1) for length in source.shape[:2])
            return np.rot90(source[top : top + _CELL, left : left + _CELL], rng.integers(4))

        rows = [np.hstack([cell() for _ in range(0, size[1], _CELL)]) for _ in range(0, size[0], _CELL)]
        cv2.imwrite(str(folder / f"{index:04}.png"), np.vstack(rows)[: size[0], : size[1]])
    return folder


def _sources() -> list[np.ndarray]:
    if find_spec("skimage"):
        return [cv2.imread(str(files("skimage") / "data" / name)) for name in _SOURCES]
    rng, size = np.random.default_rng(0), (2 * _CELL, 2 * _CELL)

    def layer(cells: int) -> np.ndarray:  # finer detail is fainter, as in photos
        return cv2.resize(rng.normal(0, 60 / cells**0.5, (cells, cells, 3)), size, interpolation=cv2.INTER_CUBIC)

    return [(128 + sum(layer(2**n) for n in range(2, 10))).clip(0, 255).astype(np.uint8) for _ in _SOURCES]
