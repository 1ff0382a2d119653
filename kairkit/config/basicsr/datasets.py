"""`datasets`, with the keys of Real-ESRGAN's degradation that stand at the top level."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from kairkit.config.basicsr.kinds import Kind
from kairkit.config.basicsr.sections import Section
from kairkit.config.schema import KeyPath

_PAIRED = ("PairedImageDataset", "RealESRGANPairedDataset")
_TYPES = (*_PAIRED, "SingleImageDataset", "RealESRGANDataset", "ImageNetPairedDataset")
_OF_SPEED = (
    *("dataset_enlarge_ratio", "use_shuffle", "prefetch_mode", "num_prefetch_queue", "pin_memory"),
    *("persistent_workers", "num_worker_per_gpu", "batch_size_per_gpu"),
)
_OF_OURS = ("skip_unreadable", "dataloader_reuse", "pair_by")  # messages advise these


def _both_rounds(keys: str) -> list[str]:
    return [key + ending for ending in ("", "2") for key in keys.split()]


_OF_KERNELS = (*_both_rounds("kernel_list kernel_prob sinc_prob blur_sigma betag_range betap_range"), "final_sinc_prob")
_OF_DEGRADATION = (
    *_both_rounds("resize_prob resize_range gaussian_noise_prob gray_noise_prob noise_range poisson_scale_range"),
    *("jpeg_range", "jpeg_range2", "second_blur_prob"),
)


def translate(top: Section, sets: Section, kind: Kind, gpus: tuple[int, int], processes: int) -> None:
    blocks = [block for name in sets.values if (block := sets.section(name))]
    for block in blocks:
        ours = ("datasets", block.path[-1])
        block.put(ours, {})
        if name := block.choose("type", _TYPES):
            _files(block, ours, name, top.out.values["scale"])
            if name == "RealESRGANDataset":
                _degradation(top, block, ours, kind)
            if ours[-1] == "train":
                _require_fit(top, block, name, kind)
                _patches(top, block, ours, name)
                _batches(top, block, ours, gpus, processes)
            block.ignore(*_OF_SPEED, "gt_size", "use_hflip", "use_flip", "use_rot", "scale", "phase")
    _colours(blocks)
    if kind.degrades:  # with stored pairs, or in a test, nothing reads these
        top.ignore(*_OF_DEGRADATION, "gt_size", "queue_size", "high_order_degradation")
        top.ignore("gt_usm", "l1_gt_usm", "percep_gt_usm", "gan_gt_usm")


def _files(block: Section, ours: KeyPath, name: str, scale: int) -> None:
    ours_type = {"SingleImageDataset": "l", "RealESRGANDataset": "realesrgan", "ImageNetPairedDataset": "sr"}
    label = block.get("name", str | int)
    block.put((*ours, "name"), None if label is None else str(label), "name")
    block.put((*ours, "dataset_type"), ours_type.get(name, "sr" if scale > 1 else "plain"), "type")
    has = {"gt": name != "SingleImageDataset", "lq": name in (*_PAIRED, "SingleImageDataset")}
    backend = block.section("io_backend")
    is_lmdb = backend.get("type", Literal["disk", "lmdb", "memcached"]) == "lmdb"
    backend.rest()
    for side, letter in (("gt", "H"), ("lq", "L")):
        if has[side]:
            key = f"dataroot_{side}"
            block.put((*ours, f"dataroot_{letter}"), root := block.need(key, str), key)
            if is_lmdb and root and not root.rstrip("/\\").endswith(".lmdb"):
                block.fault(key, "should end in .lmdb, as io_backend.type is lmdb.")
    block.without_effect(f"with {name}", "dataroot_gt", "dataroot_lq")

    listing = "meta_info" if name.startswith("RealESRGAN") else "meta_info_file"
    if is_lmdb:
        block.without_effect("with a database", listing)
    elif path := block.copy(listing, (*ours, "meta_info"), str):
        block.out.wording.files[path] = (*ours, "meta_info")
    elif name != "RealESRGANDataset":
        block.put((*ours, "subfolders"), False, "type")
    block.without_effect(f"with {name}, which reads {listing}", "meta_info", "meta_info_file")
    if name in _PAIRED and not is_lmdb and (template := block.get("filename_tmpl", str, "{}")) != "{}":
        block.put((*ours, "filename_tmpl"), template, "filename_tmpl")
    if name == "PairedImageDataset" and ours[-1] != "train":
        block.put((*ours, "trim_H"), True, "type")
    block.ignore("filename_tmpl")
    for key in _OF_OURS:
        block.copy(key, (*ours, key))


def _degradation(top: Section, block: Section, ours: KeyPath, kind: Kind) -> None:
    for section, keys in ((block, (*_OF_KERNELS, "crop_size")), (top, _OF_DEGRADATION)):
        for key in keys:
            section.copy(key, (*ours, key))
    block.ignore("blur_kernel_size", "blur_kernel_size2")
    if kind.is_gan:  # its losses sharpen their targets themselves
        top.put((*ours, "gt_usm"), False, "model_type")
        top.put((*ours, "source_usm"), True, "model_type")
    else:
        top.copy("gt_usm", (*ours, "gt_usm"), bool)


def _require_fit(top: Section, block: Section, name: str, kind: Kind) -> None:
    is_degraded = name == "RealESRGANDataset"
    if name == "SingleImageDataset" or (is_degraded and not kind.degrades):
        block.fault("type", f"{name} gives no pairs, which {kind.name} needs in order to train.")
    elif kind.degrades and top.get("high_order_degradation", bool, is_degraded) != is_degraded:
        top.fault("high_order_degradation", f"should be {str(is_degraded).lower()} with {name}.")


def _patches(top: Section, block: Section, ours: KeyPath, name: str) -> None:
    # With Real-ESRGAN's degradation the size at the top level counts.
    sized = top if name == "RealESRGANDataset" and "gt_size" in top else block
    sized.put((*ours, "H_size"), sized.need("gt_size", PositiveInt), "gt_size")
    if sized is top and block.get("gt_size", PositiveInt) not in (None, size := top.get("gt_size", PositiveInt)):
        block.warn("gt_size", f"has no effect with {name}, as in BasicSR. The top-level gt_size, {size}, counts.")
    flip = "use_flip" if "use_flip" in block and "use_hflip" not in block else "use_hflip"
    block.copy(flip, (*ours, "use_hflip"), bool, True)
    block.without_effect("beside use_hflip", "use_flip")
    block.copy("use_rot", (*ours, "use_rot"), bool)


def _batches(top: Section, block: Section, ours: KeyPath, gpus: tuple[int, int], processes: int) -> None:
    wanted, present = gpus
    shares, each = processes or present or 1, block.need("batch_size_per_gpu", PositiveInt, 1)
    block.put((*ours, "dataloader_batch_size"), each * shares, "batch_size_per_gpu")
    workers = block.get("num_worker_per_gpu", NonNegativeInt, 0)
    block.put((*ours, "dataloader_num_workers"), workers * shares, "num_worker_per_gpu")
    if shares < wanted:
        top.warn(
            "num_gpu",
            f"is {wanted}, but this run has {shares} device{'s' * (shares > 1)}, so its batch is {each * shares} and "
            f"not {each * wanted}. Raise batch_size_per_gpu to make up for that.",
        )


def _colours(blocks: list[Section]) -> None:
    """What they do to each set's pixels is for us a matter of the whole run, so the sets must agree."""
    if _shared(blocks, "color", Literal["y", "rgb"]) == "y":
        blocks[0].put("n_channels", 1, "color")
        for block in blocks:
            block.put(("datasets", block.path[-1], "luma"), True, "color")
    for key, kind in (("mean", list[float]), ("std", list[PositiveFloat])):
        if values := _shared(blocks, key, kind):
            blocks[0].put(f"netG.input_{key}", values, key)


def _shared(blocks: list[Section], key: str, kind: Any) -> Any:
    values = [block.get(key, kind) for block in blocks]
    for block, value in zip(blocks, values):
        if value is not None and block.values.get("type") == "RealESRGANDataset":
            block.fault(key, "is not supported with RealESRGANDataset.")
        elif value != values[0]:
            block.fault(key, f"should be as in {'.'.join(blocks[0].path)}, since one network gets both sets.")
    return values[0] if values else None
