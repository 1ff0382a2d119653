import random

import numpy as np
import torch

from utils import utils_image


class Speckled(torch.utils.data.Dataset):
    """Draws from all three global generators."""

    def __init__(self, opt):
        self.opt = opt
        self.paths = utils_image.grey_photos(opt["dataroot_H"])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        H = utils_image.read_grey(self.paths[index])
        if self.opt["phase"] == "train":
            top, side = random.randrange(8), self.opt["H_size"]
            H = H[:, top : top + side, :side]
        level = np.random.uniform(0, self.opt["sigma"] or 0.1)
        L = H * (1 + level * torch.randn_like(H))
        return {"L": L, "H": H, "level": torch.tensor([level]), "H_path": self.paths[index]}
