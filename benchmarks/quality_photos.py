"""Gather the photos for options/denoising/cpu.json and options/sr/cpu.json: each at several sizes, some held out.

python benchmarks/quality_photos.py sr trainsets/sr FOLDER [FOLDER ...]
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from kairkit.media.imageio import read_image, write_image
from kairkit.media.listing import list_images
from utils.utils_image import imresize_np

SCIKIT_IMAGE = ("astronaut", "brick", "chelsea", "coffee", "coins", "grass", "gravel", "ihc", "motorcycle_left")
HELD_OUT = 3  # from each source
HELD_OUT_SIDE = 256


class Mixture(NamedTuple):
    reduce: Callable[[np.ndarray, float], np.ndarray]
    scales: Sequence[float]
    jpeg_scales: Sequence[float]
    """Reducing hides JPEG's blocks, which a super-resolver would otherwise learn to draw."""


def by_area(photo: np.ndarray, scale: float) -> np.ndarray:
    return cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def by_bicubic(photo: np.ndarray, scale: float) -> np.ndarray:
    return imresize_np(photo, scale).clip(0, 255).round().astype(np.uint8)


MIXTURES = {
    "denoising": Mixture(by_area, (1.0, 0.8, 0.6), (0.8, 0.6)),
    "sr": Mixture(by_bicubic, (1.0, 0.9, 0.8, 0.7, 0.6, 0.5), (0.5,)),
}


def gather(paths: list[Path], mixture: Mixture, target: Path, prefix: str) -> None:
    held_out = paths[:: -(-len(paths) // HELD_OUT)]
    for path in paths:
        photo = read_image(path)
        scales = mixture.jpeg_scales if path.suffix.lower() in (".jpg", ".jpeg") else mixture.scales
        for scale in scales[:1] if path in held_out else scales:
            picture = mixture.reduce(photo, scale)
            if path in held_out:
                top, left = (max(length - HELD_OUT_SIDE, 0) // 2 for length in picture.shape[:2])
                picture = picture[top : top + HELD_OUT_SIDE, left : left + HELD_OUT_SIDE]
            if min(picture.shape[:2]) >= 96:
                write_image(
                    target / ("val" if path in held_out else "train") / f"{prefix}_{path.stem}_{scale}.png", picture
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=MIXTURES)
    parser.add_argument("target", type=Path, help="gets the folders train and val")
    parser.add_argument("folders", nargs="*", help="photos to use beside scikit-image's")
    args = parser.parse_args()
    sources = [[Path(str(files("skimage") / "data" / f"{name}.png")) for name in SCIKIT_IMAGE]]
    sources += [[Path(path) for path in list_images(folder)] for folder in args.folders]
    for number, paths in enumerate(sources):
        gather(paths, MIXTURES[args.task], args.target, str(number))
    for part in ("train", "val"):
        print(f"{args.target / part}: {len(list_images(args.target / part))} pictures")


if __name__ == "__main__":
    main()
