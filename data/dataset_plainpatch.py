"""Pairs of the same size, from a pool of patches."""

from .dataset_plain import DatasetPlain, PlainOptions
from .patch_pool import PatchPool, PoolOptions


class PlainPatchOptions(PlainOptions, PoolOptions):
    pass


class DatasetPlainPatch(PatchPool, DatasetPlain):
    """The samples of `plain`, cut at a limited number of places."""

    Options = PlainPatchOptions
