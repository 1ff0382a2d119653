"""Gaussian denoising from a pool of patches."""

from .dataset_dncnn import DatasetDnCNN, DnCNNOptions
from .patch_pool import PatchPool, PoolOptions


class DnPatchOptions(DnCNNOptions, PoolOptions):
    pass


class DatasetDnPatch(PatchPool, DatasetDnCNN):
    """The samples of `dncnn`, cut at a limited number of places."""

    Options = DnPatchOptions
