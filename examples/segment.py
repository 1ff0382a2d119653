"""Semantic segmentation, with a dataset, a score and result files of its own."""

import torch
import torch.nn.functional as F

from data.pairing import list_pairs
from kairkit.media.imageio import read_image
from kairkit.media.masks import in_colours, read_mask
from kairkit.media.patches import WHOLE, View, pad_to
from models.model_base import ModelBase
from models.select_network import define_G


class DatasetMasks(torch.utils.data.Dataset):
    def __init__(self, opt: dict) -> None:
        self.opt, self.meta = opt, opt["meta"] or {"classes": opt["classes"], "void": opt["void"]}
        self.masks, self.images = list_pairs(opt["dataroot_H"], opt["dataroot_L"], opt["pair_by"] or "name")

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict:
        image = read_image(self.images[index], 3)
        mask = read_mask(self.masks[index], image.shape, len(self.meta["classes"]), self.meta["void"])
        view, side = (View.draw(), self.opt["H_size"]) if self.opt["phase"] == "train" else (WHOLE, 0)
        image, mask = (view.cut(pad_to(planes, side), side) for planes in (image, mask))
        mask = torch.from_numpy(view.turn(mask)[..., 0]).long()  # h x w, and negative where there is no label
        return {"L": view.tensor(image), "mask": mask, "L_path": self.images[index]}


class ModelSegment(ModelBase):
    def __init__(self, opt: dict) -> None:
        super().__init__(opt)
        self.netG = self.model_to_device(define_G(opt, out_nc=len(opt["meta"]["classes"])))

    def compute_losses(self) -> dict:
        return {"G_loss": F.cross_entropy(self.netG(self.batch["L"]), self.batch["mask"])}

    def test(self) -> None:
        self.E = self.result_of(self.batch["L"])  # N x classes x h x w

    def result_to_values(self, result: torch.Tensor) -> torch.Tensor:
        return result.argmax(1)

    def current_scores(self) -> dict:
        mask, numbers = self.batch["mask"], torch.arange(self.E.shape[1], device=self.device)[:, None]
        true, found = mask[mask >= 0] == numbers, self.E.argmax(1)[mask >= 0] == numbers  # classes x pixels
        both, either = (true & found).sum(1), (true | found).sum(1)
        return {"miou": 100 * (both / either).nanmean(), "both": both[None], "either": either[None]}

    def summarize_scores(self, items: list[dict]) -> dict:
        iou = 100 * sum(item["both"] for item in items) / sum(item["either"] for item in items)
        table, doubt = dict(zip(self.opt["meta"]["classes"], iou.tolist())), "Some classes are in no mask."
        return {"miou": iou.nanmean().item(), "iou": table, "warning": doubt if iou.isnan().any() else None}

    def is_higher_better(self, figure: str) -> bool:
        return True

    def current_visuals(self) -> dict:
        return {"L": self.batch["L"][0], "E": in_colours(self.E[0].argmax(0)), "H": in_colours(self.batch["mask"][0])}
