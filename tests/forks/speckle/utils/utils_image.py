from pathlib import Path

import cv2
import torch


def grey_photos(folder):
    return sorted(map(str, Path(folder).glob("*.png")))


def read_grey(path):
    return torch.from_numpy(cv2.imread(path, cv2.IMREAD_GRAYSCALE))[None] / 255
