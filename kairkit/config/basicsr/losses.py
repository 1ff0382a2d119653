"""The `*_opt` blocks of `train`. Each loss keeps the name that it has in their log."""

import os
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from kairkit.config.basicsr.kinds import Kind
from kairkit.config.basicsr.sections import Section
from kairkit.config.user_code import is_reference

_PIXEL = {"L1Loss": "l1", "MSELoss": "l2", "CharbonnierLoss": "charbonnier", "PSNRLoss": "psnr"}
_GAN = {"vanilla": "gan", "lsgan": "lsgan", "wgan": "wgan", "wgan_softplus": "softplusgan", "hinge": "hinge"}
_THEIR_VGG19 = "experiments/pretrained_models/vgg19-dcbb9e9d.pth"  # they look here before they download

Entry = dict[str, Any]


def translate(top: Section, train: Section, kind: Kind) -> None:
    sharpens = kind.degrades and kind.is_gan
    terms = [("pixel_opt", "pix", _pixel, "l1_gt_usm"), ("perceptual_opt", "percep", _perceptual, "percep_gt_usm")]
    if sharpens:
        terms.insert(1, ("ldl_opt", "ldl", _ldl, ""))
    entries: list[Entry] = []
    for key, name, read, switch in terms:
        block, sharpen = train.section(key), bool(sharpens and switch and top.get(switch, bool, True))
        block.takes_any_key = False
        if block and (entry := read(block)) and entry["weight"]:
            block.put(("train", "G_losses", str(len(entries))), None)
            entry |= {"name": f"l_{'g_' * kind.is_gan}{name}", "sharpen": sharpen or None}
            entries.append({key: value for key, value in entry.items() if value is not None})
            if name == "ldl" and not train.values.get("ema_decay"):
                block.fault(None, "needs the moving average. Set train.ema_decay, such as to 0.999.")
    train.put("train.G_losses", entries)
    if kind.is_gan:
        _adversary(top, train, kind)
    elif train and not entries and not train.out.faults:
        train.fault("pixel_opt", "is required, with a loss_weight above 0, unless there is a perceptual_opt.")


def _pixel(block: Section) -> Entry | None:
    weight = block.get("loss_weight", NonNegativeFloat, 1)
    if is_reference(str(block.values.get("type"))):
        return {**block.rest(), "weight": weight}
    if not (name := block.choose("type", _PIXEL, 'One of your own is named as "file.py:Name".')):
        return None
    entry = {"type": _PIXEL[name], "weight": weight}
    if block.get("reduction", Literal["mean"] if name == "PSNRLoss" else Literal["mean", "sum"]) == "sum":
        entry["reduction"] = "sum"
    if name == "CharbonnierLoss":
        entry["eps"] = block.get("eps", NonNegativeFloat, 1e-12)
    if name == "PSNRLoss":
        entry["to_y"] = block.get("toY", bool)
    return entry


def _ldl(block: Section) -> Entry | None:
    block.get("reduction", Literal["mean"])
    weight = block.get("loss_weight", NonNegativeFloat, 1)
    return {"type": "ldl", "weight": weight} if block.choose("type", ["L1Loss"]) else None


def _perceptual(block: Section) -> Entry | None:
    if not block.choose("type", ["PerceptualLoss"]):
        return None
    vggs = Literal["vgg11", "vgg13", "vgg16", "vgg19", "vgg11_bn", "vgg13_bn", "vgg16_bn", "vgg19_bn"]
    backbone = block.get("vgg_type", vggs, "vgg19")
    features = block.get("perceptual_weight", NonNegativeFloat, 1)
    style = block.get("style_weight", NonNegativeFloat, 0)
    return {
        "type": "perceptual",
        "weight": 1 if style else features,
        **({"feature_weight": features, "style_weight": style} if style else {}),
        "backbone": backbone,
        "path": _THEIR_VGG19 if backbone == "vgg19" and os.path.isfile(_THEIR_VGG19) else None,
        "layer_weights": block.need("layer_weights", dict[str, NonNegativeFloat]),
        "criterion": block.get("criterion", Literal["l1", "l2", "fro"]),
        "use_input_norm": block.get("use_input_norm", bool),
        "range_norm": block.get("range_norm", bool),
    }


def _adversary(top: Section, train: Section, kind: Kind) -> None:
    block = train.section("gan_opt", required=True)
    block.takes_any_key = False
    if block.choose("type", ["GANLoss"]) and (name := block.choose("gan_type", _GAN)):
        block.put("train.gan_type", _GAN[name], "gan_type")
        block.copy("loss_weight", "train.D_lossfn_weight", float, 1)
        block.copy("real_label_val", "train.gan_real_label", float)
        block.copy("fake_label_val", "train.gan_fake_label", float)
        if kind.is_relativistic and name == "hinge":
            block.warn("gan_type", f"G gets the relativistic hinge loss. In BasicSR's {kind.name} it cancels to 0.")
    if kind.is_relativistic:
        top.put("train.gan_relativistic", "all", "model_type")
    if kind.degrades:
        top.copy("gan_gt_usm", "train.D_sharpen", bool)
    train.copy("net_d_iters", "train.D_update_ratio", PositiveInt)
    train.copy("net_d_init_iters", "train.D_init_iters", NonNegativeInt)
