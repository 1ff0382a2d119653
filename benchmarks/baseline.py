"""The baseline: plain PyTorch in KAIR's manner.

It decodes the whole photo for every sample, and for `sr` resizes all of it, before it crops. It trains in float32 and
the default memory layout, with an unfused optimiser, an average updated tensor by tensor, and `.item()` at each step.
It borrows kairkit's networks and its bicubic resize, which is faster than KAIR's. SwinIR is its authors' code.
"""

import copy
import random
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from runs import Outcome, now
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from models.select_network import define_G
from utils.utils_image import augment_img, imresize_np, rgb2ycbcr, tensor2uint, uint2tensor3


def read(path: Path, channels: int) -> np.ndarray:
    if channels == 1:
        return cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)[..., None]
    return cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)


class WholePhotos(Dataset):
    """The types `sr`, `dncnn` and `jpeg`."""

    def __init__(self, block: Mapping[str, Any]) -> None:
        self.block, self.side = block, block["H_size"]
        self.paths = sorted(Path(block["dataroot_H"]).iterdir())

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        L, H = getattr(self, self.block["dataset_type"])(read(self.paths[index], self.block["n_channels"]))
        return {"L": L, "H": H}

    def sr(self, photo: np.ndarray) -> list[Tensor]:
        scale = self.block["scale"]
        H = np.float32(photo / 255.0)[: len(photo) // scale * scale, : photo.shape[1] // scale * scale]
        L = imresize_np(H, 1 / scale)
        side, mode = self.side // scale, random.randrange(8)
        top, left = (random.randint(0, length - side) for length in L.shape[:2])
        patches = (image[top * s : (top + side) * s, left * s : (left + side) * s] for image, s in ((L, 1), (H, scale)))
        return [torch.from_numpy(augment_img(patch, mode).transpose(2, 0, 1).copy()) for patch in patches]

    def dncnn(self, photo: np.ndarray) -> list[Tensor]:
        H = uint2tensor3(_patch(photo, self.side))
        return [H + torch.randn(H.shape) * (25 / 255), H]

    def jpeg(self, photo: np.ndarray) -> list[Tensor]:
        H = np.ascontiguousarray(_patch(photo, self.side + 8))
        H = rgb2ycbcr(H) if random.random() < 0.5 else cv2.cvtColor(H, cv2.COLOR_RGB2GRAY)
        L = cv2.imdecode(cv2.imencode(".jpg", H, [cv2.IMWRITE_JPEG_QUALITY, 40])[1], cv2.IMREAD_GRAYSCALE)
        top, left = random.randint(0, 8), random.randint(0, 8)
        return [uint2tensor3(image[top : top + self.side, left : left + self.side]) for image in (L, H)]


def _patch(photo: np.ndarray, side: int) -> np.ndarray:
    top, left = (random.randint(0, length - side) for length in photo.shape[:2])
    return augment_img(photo[top : top + side, left : left + side], random.randrange(8))


def network_of(opt: Mapping[str, Any]) -> nn.Module:
    torch.manual_seed(0)
    network = define_G(opt)
    if opt["netG"]["net_type"] != "swinir":
        return network
    from spandrel.architectures.SwinIR import SwinIR

    warnings.filterwarnings("ignore", "torch.meshgrid")
    original = SwinIR(**{key: value for key, value in network.spec.items() if key != "net_type"})
    original.load_state_dict(network.state_dict())
    return original


class Trainer:
    def __init__(self, opt: Mapping[str, Any]) -> None:
        self.device = torch.device("cuda" if opt["gpu_ids"] else "cpu")
        self.network = network_of(opt).to(self.device)
        self.decay = opt["train"]["E_decay"]
        self.average = copy.deepcopy(self.network) if self.decay else None
        self.classifies = opt["model"] == "classify"
        if self.classifies:
            self.optimizer = torch.optim.SGD(self.network.parameters(), 0.01, 0.9, weight_decay=1e-4, nesterov=True)
        else:
            self.optimizer = torch.optim.Adam(self.network.parameters(), opt["train"]["G_optimizer_lr"])

    def step(self, batch: Mapping[str, Tensor]) -> float:
        target, loss_of = ("label", F.cross_entropy) if self.classifies else ("H", F.l1_loss)
        L, H = batch["L"].to(self.device), batch[target].to(self.device)
        self.optimizer.zero_grad()
        loss = loss_of(self.network(L), H)
        loss.backward()
        self.optimizer.step()
        value = loss.item()
        if self.average is not None:
            weights = dict(self.network.named_parameters())
            for name, average in self.average.named_parameters():
                average.data.mul_(self.decay).add_(weights[name].data, alpha=1 - self.decay)
        return value


def train(
    opt: Mapping[str, Any], dataset: Any, warm_up: int, steps: int, after_step: Callable[[int], Any] = bool
) -> Outcome:
    """The stream has no epochs, which spares the baseline KAIR's restart of the workers after each."""
    block, trainer, waiting = opt["datasets"]["train"], Trainer(opt), 0.0
    size, workers = block["dataloader_batch_size"], block["dataloader_num_workers"]
    sampler = RandomSampler(dataset, num_samples=size * (warm_up + steps + 2 * workers))  # workers stay busy to the end
    batches = iter(DataLoader(dataset, size, sampler=sampler, num_workers=workers, pin_memory=bool(opt["gpu_ids"])))
    for number in range(1, warm_up + 1):
        trainer.step(next(batches))
        after_step(number)
    start = now()
    for number in range(warm_up + 1, warm_up + steps + 1):
        asked = time.perf_counter()
        batch = next(batches)
        waiting += time.perf_counter() - asked
        trainer.step(batch)
        after_step(number)
    step = now().since(start, steps)
    return Outcome(step, waiting / steps / step.wall)


@torch.no_grad()
def restore(network: nn.Module, source: Path, output: Path) -> None:
    output.mkdir(exist_ok=True)
    for path in sorted(source.iterdir()):
        result = tensor2uint(network(uint2tensor3(read(path, 3))[None]))
        cv2.imwrite(str(output / path.name), result[..., ::-1])
