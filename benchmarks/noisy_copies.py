"""One fixed noisy copy of each photo, for options/denoising/noisy_only.json: grey, sigma 25, clipped, as 8-bit PNG.

python benchmarks/noisy_copies.py McMaster trainsets/noisy
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from kairkit.media.imageio import read_image, write_image
from kairkit.media.listing import list_images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos")
    parser.add_argument("target", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    for path in list_images(args.photos):
        grey = read_image(path, 1)
        noisy = (grey + rng.normal(0, 25, grey.shape)).clip(0, 255).round().astype(np.uint8)
        write_image(args.target / f"{Path(path).stem}.png", noisy)


if __name__ == "__main__":
    main()
