"""Shrinking an option file until a step costs little, with nothing but paths, sizes and length."""

import functools
import io
from pathlib import Path

import numpy as np
import torch
from torch import nn

from kairkit.config.options import read_layers
from kairkit.weights.imagenet import layers_of
from tests.support.harness import Project, draw_photos

_PHOTO = (104, 112)  # holds the 96 pixels that a VGG discriminator insists on
_NARROW = {
    "rrdbnet": {"nf": 8, "gc": 4},
    "BasicSR_RRDBNet": {"num_block": 1, "num_feat": 8, "num_grow_ch": 4},
    "SRVGGNetCompact": {"num_conv": 2, "num_feat": 8},
    "discriminator_unet": {"base_nc": 4},
    "UNetDiscriminatorSN": {"num_feat": 4},
}


def write_formula_vgg(path, name="vgg19"):
    """The convolutions of one of torchvision's VGGs, or of its AlexNet, with weights from a formula."""
    Path(path).write_bytes(_formula_vgg(name))
    return path


@functools.cache
def _formula_vgg(name):
    with torch.device("meta"):
        layers = layers_of(name)
    state = {}
    for index, layer in enumerate(layers):
        if isinstance(layer, nn.Conv2d):
            random = np.random.RandomState(1000 + index)
            weight = random.standard_normal(layer.weight.shape) * (2 / layer.weight[0].numel()) ** 0.5
            state[f"features.{index}.weight"] = torch.tensor(weight).float()
            state[f"features.{index}.bias"] = torch.tensor(random.standard_normal(len(weight)) * 0.05).float()
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def shrunk(path, scratch, steps):
    """The `--set` assignments for a short run of the option file at `path`, on the folders `train` and `test`."""
    opt = read_layers(path).values
    changes = {"path.root": "runs", "train.total_iter": steps, "datasets.train.dataloader_batch_size": 1}
    changes["train.manual_seed"] = 0  # some narrow networks begin with a flat output, which has no NIQE
    changes |= {"path.pretrained_netG": None} if path.parent.name == "realworld" else {}
    sizes = {"nb": 3 if "B" in opt["netG"].get("act_mode", "") else 2, "n_iter": 1, "depths": [2], "num_block": 1}
    sizes["nc"] = [8] * 4 if isinstance(opt["netG"].get("nc"), list) else 8
    changes |= {f"netG.{key}": size for key, size in sizes.items() if key in opt["netG"]}
    changes |= _narrowed(opt)
    for name, block in opt["datasets"].items():
        own = {"dataroot_H": name, "dataroot_L": None, "dataloader_num_workers": 0}
        if block["dataset_type"] == "noisy":
            own |= {"dataroot_H": None, "dataroot_L": name}
        elif name == "train" and block["dataset_type"] == "realesrgan":
            own |= {"H_size": 32}
        elif "lq_patchsize" in block:
            own |= {"lq_patchsize": 16, "H_size": 64}
        elif name == "train" and opt["netG"]["net_type"] == "swinir":
            own["H_size"] = 32
        changes |= {f"datasets.{name}.{key}": value for key, value in own.items()}
    if opt.get("model") == "gan":
        vgg = scratch / "formula_vgg19.pth"
        listed = [n for n, entry in enumerate(opt["train"].get("G_losses", ())) if entry["type"] == "perceptual"]
        changes[f"train.G_losses.{listed[0]}.path" if listed else "train.F_vgg_path"] = str(
            vgg if vgg.exists() else write_formula_vgg(vgg)
        )
    return changes


def _narrowed(opt):
    """The networks whose width is not `nc`, or is left to its default."""
    netG, netD = opt["netG"], opt.get("netD") or {}
    changes = {f"netG.{key}": size for key, size in _NARROW.get(netG["net_type"], {}).items()}
    changes |= {f"netD.{key}": size for key, size in _NARROW.get(netD.get("net_type"), {}).items()}
    if netG["net_type"] == "swinir" and netG["embed_dim"] % 5 == 0:  # a fifth fits 6 heads only if the whole does
        changes["netG.embed_dim"] = netG["embed_dim"] // 5
    return changes


def run_shrunk(folder, path, steps):
    """Train, and see that the run validated and saved without a word about its keys. Returns the project and G."""
    draw_photos(folder / "train", 2, _PHOTO)
    has_niqe = "niqe" in read_layers(path).values.get("test", {}).get("metrics", ())
    draw_photos(folder / "test", 1, (104, 200) if has_niqe else (64, 72), seed=1)
    project = Project(folder)
    text = project.train(shrunk(path, folder, steps), opt=path).ok().text
    assert ".json, line" not in text and "--set:" not in text, text  # how a notice about a key begins
    (run,) = (folder / "runs").iterdir()
    assert project.saved_steps(run.name) == [steps]
    assert np.isfinite(project.metrics("test", run.name)[-1]["psnr"])
    return project, run / "models" / f"{steps}_G.pth"
