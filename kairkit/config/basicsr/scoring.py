"""`val`, and HAT's `tile`."""

import os
import re
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from kairkit.config.basicsr.kinds import Kind
from kairkit.config.basicsr.sections import Section
from kairkit.core.files import file_name

_METRICS = {"calculate_psnr": "psnr", "calculate_ssim": "ssim", "calculate_niqe": "niqe"}


def translate(top: Section, kind: Kind, trains: bool) -> None:
    val = top.section("val")
    val.ignore("suffix", "pbar", "val_freq")
    saves = val.get("save_img", bool, False)
    if trains:
        val.put("train.checkpoint_test", val.need("val_freq", NonNegativeInt, 0), "val_freq")
        val.put("train.save_images", None if saves else 0, "save_img")
    elif saves:
        _results(val)
    _metrics(val.section("metrics"), kind, trains)
    if tile := top.section("tile"):
        tile.takes_any_key = False
        tile.put("test.tile", tile.need("tile_size", PositiveInt), "tile_size")
        tile.put("test.tile_overlap", tile.need("tile_pad", NonNegativeInt), "tile_pad")
    if kind.is_nafnets:
        _nafnets(val)


def _results(val: Section) -> None:
    """Each set's pictures go into a folder of its name, or of its key where names are missing or equal."""
    ours = val.out.values
    blocks = ours.get("datasets", {})
    names = [str(block.get("name")).casefold() for block in blocks.values()]
    below = [_folder_name(str(suffix))] if (suffix := val.get("suffix")) else []
    for key, block in blocks.items():
        name = block["name"] if block.get("name") and names.count(block["name"].casefold()) == 1 else key
        folder = os.path.join(ours["path"]["root"], ours["task"], "visualization", _folder_name(name))
        val.put(("datasets", key, "results_dir"), os.path.join(folder, *below), "save_img")


def _folder_name(name: str) -> str:
    return file_name(re.sub(r'[/\\:*?"<>|]|^\.', "_", name))


def _metrics(metrics: Section, kind: Kind, trains: bool) -> None:
    borders: dict[str, int] = {}
    for block in filter(None, map(metrics.section, metrics.values)):
        if not (name := _metric(block, kind)):
            continue
        border = block.need("crop_border", NonNegativeInt, 0)
        better = block.get("better", Literal["higher", "lower"])
        if not borders:  # the first gives the usual border, and decides what is best
            block.put("test.border", border, "crop_border")
            block.put("train.best_mode", {"higher": "max", "lower": "min"}.get(better) if trains else None, "better")
        if borders.setdefault(name, border) != border:
            block.fault("crop_border", f"{name} is already taken with a border of {borders[name]}. Keep one of them.")
    if borders:
        usual = next(iter(borders.values()))
        metrics.put("test.metrics", list(borders))
        metrics.put("test.borders", {name: border for name, border in borders.items() if border != usual} or None)
    metrics.put("test.y_rounded", False)


def _metric(block: Section, kind: Kind) -> str | None:
    if not (name := _METRICS.get(block.choose("type", _METRICS) or "")):
        return None
    block.takes_any_key = False
    block.get("input_order", Literal["HWC"])
    on_y = block.get("test_y_channel", bool, False)
    if name == "niqe":
        block.get("convert_to", Literal["y"])
        return name
    if name == "ssim" and kind.is_nafnets and (block.get("ssim3d", bool, True) or on_y):
        name = "ssim_3d"
    return name + "_y" * (on_y and block.out.values.get("n_channels") != 1)  # one channel is scored as it is


def _nafnets(val: Section) -> None:
    if not val.get("use_image", bool, True):
        val.put("test.quantize", False, "use_image")
    val.put("test.pad_to", val.get("window_size", NonNegativeInt) or None, "window_size")
    if not val.get("rgb2bgr", bool, True):
        val.warn("rgb2bgr", "has no effect: pictures are scored and saved with their colours in order.")
    if val.get("grids", bool):
        side = min(val.need(f"crop_size_{axis}", PositiveInt, 1) for axis in "hw")
        val.put("test.tile", max(side // val.out.values["scale"], 1), "crop_size_h")
        val.warn("grids", "the tiles overlap and fade into each other, so scores differ slightly from NAFNet's.")
    val.ignore("max_minibatch", "trans_num", "crop_size_h", "crop_size_w")
