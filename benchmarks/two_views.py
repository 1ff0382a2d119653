"""What two views of an image cost, beside torchvision's transforms and a SimCLR step, on one thread in CPU time.

python benchmarks/two_views.py classes/train --size 32 --backbone convnet
"""

import argparse
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import torch
from PIL import Image, ImageFilter
from torchvision.transforms import v2

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from data.dataset_views import DatasetViews
from models.loss_contrastive import nt_xent
from models.network_encoder import Encoder

IMAGES = 256
SECONDS = 2


def milliseconds(work: Callable[[int], object], warm_up: int) -> float:
    """The mean CPU time of `work(n)`, after `warm_up` calls that fill the caches."""
    for number in range(warm_up):
        work(number)
    start, calls = time.process_time(), 0
    while (spent := time.process_time() - start) < SECONDS:
        work(calls)
        calls += 1
    return 1000 * spent / calls


def torchvision_views(dataset: DatasetViews) -> Callable[[Image.Image], torch.Tensor]:
    """The dataset's distortions as MoCo's and most other trainers have them: torchvision's, on a Pillow image."""
    options = dataset.options
    view = v2.Compose(
        [
            v2.RandomResizedCrop(options.image_size, options.crop_area),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(*options.jitter)], options.jitter_prob),
            v2.RandomGrayscale(options.grey_prob),
            v2.RandomApply([pillow_blur], options.blur_prob),
            v2.PILToTensor(),
        ]
    )
    return lambda image: torch.stack([view(image), view(image)]) / 255


def pillow_blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help=f"images, of which the first {IMAGES} are used")
    parser.add_argument("--size", type=int, default=224, help="side of a view")
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--batch", type=int, default=4, help="images in the step")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)

    dataset = DatasetViews({"phase": "train", "dataroot": arguments.folder, "image_size": arguments.size})
    paths, theirs = dataset.paths[:IMAGES], torchvision_views(dataset)
    network = Encoder(arguments.backbone)
    batch = torch.cat([dataset[number % len(paths)]["L"] for number in range(arguments.batch)])

    def step(_: int) -> None:
        nt_xent(network(batch).unflatten(0, (-1, 2)), 0.5).loss.backward()

    costs = {
        "kairkit": milliseconds(lambda n: dataset[n % len(paths)], len(paths)),
        "torchvision": milliseconds(lambda n: theirs(Image.open(paths[n % len(paths)]).convert("RGB")), len(paths)),
        f"{arguments.backbone}, forward and backward": milliseconds(step, 1) / arguments.batch,
    }
    print(f"Milliseconds for two views of {arguments.size} pixels:")
    for name, cost in costs.items():
        print(f"{cost:10.2f}  {name}")


if __name__ == "__main__":
    main()
