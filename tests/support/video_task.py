"""A tiny project for video restoration, on synthetic clips."""

from tests.support.harness import TINY, Project
from tests.support.video_data import write_clips

NOISY = {"dataset_type": "VideoRecurrentTrainNonblindDenoisingDataset", "sigma_min": 20, "sigma_max": 20}
OPTIONS = {
    "task": "run",
    "model": "vrt",
    "gpu_ids": [],
    "datasets": {
        "train": {**NOISY, "dataroot_gt": "train", "num_frame": 4, "gt_size": 16, "dataloader_batch_size": 4},
        "test": {"dataset_type": "VideoRecurrentTestDataset", "dataroot_gt": "test", "sigma": 20},
    },
    "netG": {"net_type": "align_merge", "radius": 2, "nc": 4, "nb": 1},
    "train": TINY["train"] | {"total_iter": 4},
}


def video_project(folder, small=False):
    """With `small`, each set has its frames at a quarter of their size in `<set>_lq`."""
    size = (64, 72) if small else (24, 32)
    for root, clip, length in (("train", "a", 6), ("train", "b", 5), ("test", "long", 5), ("test", "short", 2)):
        for ending, scale in {"": 1, "_lq": 4}.items() if small else [("", 1)]:
            write_clips(folder / f"{root}{ending}", [clip], length, size, scale, file="{:03}.png")
    return Project(folder, OPTIONS)
