"""Tiny sets of clips in KAIR's layouts: folders of frames, lists, Vimeo's septuplets and databases."""

import tempfile
import zlib
from pathlib import Path

import cv2
import numpy as np

from kairkit.media.imageio import write_image

VIMEO_CLIPS = ("00001/0001", "00001/0002", "00002/0001")


def draw_clip(name, count=8, size=(16, 24), scale=1, seed=0):
    """T x h x w x 3: a pan over a smooth scene that the name and the seed fix, `scale` times smaller than `size`."""
    height, width = size
    rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
    coarse = rng.integers(
        0, 256, ((width + count) // 4 + 3, height // 4 + 1, 3), np.uint8
    )  # a longer clip starts alike
    scene = cv2.resize(cv2.transpose(coarse), None, None, 4, 4, cv2.INTER_CUBIC)[:height]
    small = width // scale, height // scale
    return np.stack([cv2.resize(scene[:, n : n + width], small, interpolation=cv2.INTER_AREA) for n in range(count)])


def write_clips(root, names=("a", "b"), count=8, size=(16, 24), scale=1, seed=0, file="{:08d}.png", first=0):
    """A folder of frames for each name, or if `root` ends in .lmdb a database of them as PNG."""
    root = Path(root)
    with tempfile.TemporaryDirectory() as loose:
        for name in names:
            for number, frame in enumerate(draw_clip(name, count, size, scale, seed), first):
                path = Path(name, file.format(number))
                write_image(loose / path.with_suffix(".png") if root.suffix == ".lmdb" else root / path, frame)
        if root.suffix == ".lmdb":
            from tests.support.basicsr import pack  # needs an extra, which the GPU check does without

            pack(Path(loose), root, listed=False)
    return root


def write_vimeo(root, names=VIMEO_CLIPS, size=(16, 24), scale=1, seed=0):
    return write_clips(root, names, 7, size, scale, seed, "im{}.png", first=1)


def write_list(path, names, count=8, size=(16, 24), first=0):
    """With `first` None the lines have three fields, as Vimeo's and BasicSR's do."""
    path, start = Path(path), "" if first is None else f" {first:05d}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{name} {count} ({size[0]},{size[1]},3){start}\n" for name in names), encoding="utf-8")
    return path


def furnish(folder, block, scale=1, count=8, size=(16, 24)):
    """Make what a dataset block of KAIR's names, under the working `folder`. `size` is that of the clean frames.

    A set named REDS has the clip 000 both for training and for testing, as the real one does.
    """
    kind = block["dataset_type"].lower()
    is_vimeo, is_training = "vimeo" in kind, "train" in kind
    if is_vimeo:
        names, count = VIMEO_CLIPS if is_training else ("00003/0001",), 7
    elif "REDS" in block["dataroot_gt"]:
        names = ("000", "001") if is_training else ("000",)
    else:
        names = ("a", "b") if is_training else ("c",)
    file = f"{{:{block.get('filename_tmpl', '08d')}}}.{block.get('filename_ext', 'png')}"
    for root, reduction in {block["dataroot_lq"]: scale, block["dataroot_gt"]: 1}.items():
        if is_vimeo:
            write_vimeo(folder / root, names, size, reduction)
        else:
            write_clips(folder / root, names, count, size, reduction, file=file)
    if block.get("meta_info_file"):
        write_list(folder / block["meta_info_file"], names, count, size, None if is_vimeo else 0)
