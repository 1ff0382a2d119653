"""From `dataset_type` to a dataset."""

from collections.abc import Mapping
from typing import Any

from kairkit.config.registry import Registry
from kairkit.config.schema import Block
from kairkit.core.errors import InputError, raised_by

_VIDEO_TYPES = {
    "train": (
        "VideoRecurrentTrainDataset",
        "VideoRecurrentTrainNonblindDenoisingDataset",
        "VideoRecurrentTrainVimeoDataset",
        "VideoRecurrentTrainVimeoVFIDataset",
    ),
    "test": (
        "VideoRecurrentTestDataset",
        "SingleVideoRecurrentTestDataset",
        "VideoTestVimeo90KDataset",
        "VFI_DAVIS",
        "VFI_Vid4",
        "VFI_UCF101",
    ),
}
_NAMES = {
    "kairkit.data.dataset_l:DatasetL": ("l", "low-quality", "input-only"),
    "kairkit.data.dataset_noisy:DatasetNoisy": ("noisy",),
    "kairkit.data.dataset_dncnn:DatasetDnCNN": ("dncnn", "denoising"),
    "kairkit.data.dataset_dnpatch:DatasetDnPatch": ("dnpatch",),
    "kairkit.data.dataset_ffdnet:DatasetFFDNet": ("ffdnet", "denoising-noiselevel"),
    "kairkit.data.dataset_fdncnn:DatasetFDnCNN": ("fdncnn", "denoising-noiselevelmap"),
    "kairkit.data.dataset_sr:DatasetSR": ("sr", "super-resolution"),
    "kairkit.data.dataset_srmd:DatasetSRMD": ("srmd",),
    "kairkit.data.dataset_dpsr:DatasetDPSR": ("dpsr", "dnsr"),
    "kairkit.data.dataset_usrnet:DatasetUSRNet": ("usrnet", "usrgan"),
    "kairkit.data.dataset_blindsr:DatasetBlindSR": ("blindsr", "bsrnet", "bsrgan"),
    "kairkit.data.dataset_realesrgan:DatasetRealESRGAN": ("realesrgan",),
    "kairkit.data.dataset_jpeg:DatasetJPEG": ("jpeg",),
    "kairkit.data.dataset_plain:DatasetPlain": ("plain",),
    "kairkit.data.dataset_plainpatch:DatasetPlainPatch": ("plainpatch",),
    "kairkit.data.dataset_classes:DatasetClasses": ("classes",),
    "kairkit.data.dataset_views:DatasetViews": ("views",),
    "kairkit.data.dataset_burst:DatasetBurst": ("burst",),
    "kairkit.data.dataset_clips:DatasetClips": ("clips",),
    "kairkit.data.dataset_grounding:DatasetGrounding": ("grounding",),
    **{
        f"kairkit.data.dataset_video_{phase}:{name}": (name,) for phase, names in _VIDEO_TYPES.items() for name in names
    },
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
    from .dataset_base import FileDataset  # imports torch, which reading the options does not need

    if not dataset_opt.get("dataset_type"):
        raise InputError(f"dataset_type is required. Built in: {', '.join(DATASETS.entries)}.")
    kind = DATASETS.resolve(dataset_opt["dataset_type"])
    try:
        dataset = kind(dataset_opt)
    except TypeError as error:
        if raised_by(error) != f"{__name__}:define_Dataset":  # the call was sound, and the fault lies inside
            raise
        raise InputError(f"dataset_type: a dataset is made from its block of options alone, but {error}.") from None
    if survey and isinstance(dataset, FileDataset):
        dataset.survey()
    return dataset
