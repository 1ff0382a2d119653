"""From `dataset_type` to a dataset."""

from collections.abc import Mapping
from typing import Any

from utils.utils_errors import InputError
from utils.utils_registry import Registry
from utils.utils_schema import Block

_NAMES = {
    "data.dataset_l:DatasetL": ("l", "low-quality", "input-only"),
    "data.dataset_dncnn:DatasetDnCNN": ("dncnn", "denoising"),
    "data.dataset_dnpatch:DatasetDnPatch": ("dnpatch",),
    "data.dataset_ffdnet:DatasetFFDNet": ("ffdnet", "denoising-noiselevel"),
    "data.dataset_fdncnn:DatasetFDnCNN": ("fdncnn", "denoising-noiselevelmap"),
    "data.dataset_sr:DatasetSR": ("sr", "super-resolution"),
    "data.dataset_srmd:DatasetSRMD": ("srmd",),
    "data.dataset_dpsr:DatasetDPSR": ("dpsr", "dnsr"),
    "data.dataset_usrnet:DatasetUSRNet": ("usrnet", "usrgan"),
    "data.dataset_blindsr:DatasetBlindSR": ("blindsr", "bsrnet", "bsrgan"),
    "data.dataset_jpeg:DatasetJPEG": ("jpeg",),
    "data.dataset_plain:DatasetPlain": ("plain",),
    "data.dataset_plainpatch:DatasetPlainPatch": ("plainpatch",),
    "data.dataset_classes:DatasetClasses": ("classes",),
    "data.dataset_views:DatasetViews": ("views",),
    "data.dataset_burst:DatasetBurst": ("burst",),
    "data.dataset_clips:DatasetClips": ("clips",),
    "data.dataset_grounding:DatasetGrounding": ("grounding",),
}

DATASETS = Registry(
    "dataset type",
    {name: reference for reference, names in _NAMES.items() for name in names},
    declares=lambda dataset: [Block((), dataset.Options)] if hasattr(dataset, "Options") else [],
)


def define_Dataset(dataset_opt: Mapping[str, Any], *, survey: bool = True) -> Any:
    """The dataset that one block of `datasets` describes.

    Args:
        dataset_opt: The block, with `phase`, `scale` and `n_channels` in it.
        survey: Stop now at faults that the files' headers show. Off if `check()` is to list every fault instead.
    """
    from data.dataset_base import FileDataset  # imports torch, which reading the options does not need

    if not dataset_opt.get("dataset_type"):
        raise InputError(f"dataset_type is required. Built in: {', '.join(DATASETS.entries)}.")
    dataset = DATASETS.resolve(dataset_opt["dataset_type"])(dataset_opt)
    if survey and isinstance(dataset, FileDataset):
        dataset.survey()
    return dataset
