"""Training clips per CPU-second from 1280x720 frames, on one core, batching included.

The baseline decodes each frame for each sample, and like kairkit converts, turns and adds noise to the patch alone.
"""

import random
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from loading import costliest, ours, plain_loader
from measure import alone, parser_for, race, ratio, scratch, spread, table
from photos import sample_photos
from torch.utils.data import Dataset

FRAMES, HEIGHT, WIDTH, LENGTH, BATCH = 32, 720, 1280, 6, 8
_DENOISING = {"dataset_type": "VideoRecurrentTrainNonblindDenoisingDataset", "scale": 1, "gt_size": 192}
_PAIRED = {"dataset_type": "VideoRecurrentTrainDataset", "scale": 4, "gt_size": 256}
CASES = {
    "sr": ("x4 from PNG, 256 px", _PAIRED, {"dataroot_gt": "gt", "dataroot_lq": "lq"}),
    "denoising": ("Denoising from PNG, 192 px", _DENOISING, {"dataroot_gt": "gt"}),
    "sr-video": ("x4 from MPEG-4, 256 px", _PAIRED, {"dataroot_gt": "gt.mp4", "dataroot_lq": "lq.mp4"}),
    "denoising-video": ("Denoising from MPEG-4, 192 px", _DENOISING, {"dataroot_gt": "gt.mp4"}),
}


def write_clips(folder: Path) -> None:
    """A pan over a mosaic of photos, at full size and at a quarter, as PNG files and as a video."""
    scene = cv2.imread(str(sample_photos(folder / "scene", 1) / "0000.png"))
    for name, scale in (("gt", 1), ("lq", 4)):
        size = WIDTH // scale, HEIGHT // scale
        (folder / name).mkdir()
        video = cv2.VideoWriter(str(folder / f"{name}.mp4"), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), 25, size)
        for number in range(FRAMES):
            frame = cv2.resize(scene[number:, 3 * number :][:HEIGHT, :WIDTH], size, interpolation=cv2.INTER_AREA)
            cv2.imwrite(str(folder / name / f"{number:08}.png"), frame)
            video.write(frame)
        video.release()


class DecodedClips(Dataset):
    """A video file stays open, and a sample costs one seek in it."""

    def __init__(self, block: dict[str, Any]) -> None:
        self.block = block
        roots = (block[key] for key in ("dataroot_gt", "dataroot_lq") if key in block)
        self.videos = {root: cv2.VideoCapture(root) for root in roots if root.endswith(".mp4")}

    def __len__(self) -> int:
        return FRAMES - LENGTH + 1

    def __getitem__(self, start: int) -> dict[str, torch.Tensor]:
        scale, turns = self.block["scale"], [random.random() < 0.5 for _ in range(3)]
        side = self.block["gt_size"] // scale
        top, left = (random.randint(0, length // scale - side) for length in (HEIGHT, WIDTH))

        def patches(key: str, zoom: int) -> torch.Tensor:
            parts = []
            for frame in self.decode(self.block[key], start):
                part = frame[top * zoom : (top + side) * zoom, left * zoom : (left + side) * zoom]
                part = cv2.flip(part, 1) if turns[0] else part
                part = cv2.flip(part, 0) if turns[1] else part
                parts.append(cv2.cvtColor(cv2.transpose(part) if turns[2] else part, cv2.COLOR_BGR2RGB))
            return torch.from_numpy(np.stack(parts)).permute(0, 3, 1, 2).contiguous().float().div_(255)

        H = patches("dataroot_gt", scale)
        if "dataroot_lq" in self.block:
            return {"L": patches("dataroot_lq", 1), "H": H}
        level = random.uniform(0, 50) / 255
        return {"L": torch.cat([H + level * torch.randn_like(H), torch.full_like(H[:, :1], level)], 1), "H": H}

    def decode(self, root: str, start: int) -> list[np.ndarray]:
        if root not in self.videos:
            return [cv2.imread(f"{root}/{number:08}.png") for number in range(start, start + LENGTH)]
        self.videos[root].set(cv2.CAP_PROP_POS_FRAMES, start)
        return [self.videos[root].read()[1] for _ in range(LENGTH)]


def main() -> None:
    parser = parser_for(__doc__, CASES, rounds=3)
    parser.add_argument("--profile", action="store_true", help="list the costliest functions instead")
    arguments = parser.parse_args()
    columns = ("Own time",) if arguments.profile else ("kairkit", "Baseline", "Ratio")
    row = table(f"Samples of {LENGTH} frames per CPU-second", "Case", *columns)
    shared = {"phase": "train", "num_frame": LENGTH, "use_hflip": True, "use_rot": True, "dataloader_batch_size": BATCH}
    with scratch() as folder:
        write_clips(folder)
        for label, keys, roots in map(CASES.__getitem__, arguments.only):
            block = {**shared, **keys, **{key: str(folder / name) for key, name in roots.items()}}
            if arguments.profile:
                row(label, alone(partial(ours, block, costliest)))
                continue
            baseline = partial(plain_loader, partial(DecodedClips, block), 4)
            times = race({"ours": partial(ours, block), "baseline": baseline}, arguments.rounds, threads=1)
            rates = (spread(1 / seconds for seconds in found) for found in times.values())
            row(label, *rates, ratio(times["baseline"], times["ours"]))


if __name__ == "__main__":
    main()
