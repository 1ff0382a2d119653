"""NumPy's arrays. Pickles are never loaded."""

import math
import os
from dataclasses import replace
from typing import BinaryIO, Literal

import numpy as np
from numpy.lib import format as npy_format

from kairkit.media.formats.series import ImageFile, Index, Series, unusable

MAGIC = npy_format.MAGIC_PREFIX


class NpyFile(ImageFile):
    def __init__(self, path: str, file: BinaryIO, channels: int | None, grey_pages: bool) -> None:
        super().__init__(path, channels)
        is_first_version = npy_format.read_magic(file) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
        shape, is_fortran, self._stored = read_header(file)
        self._order: Literal["C", "F"] = "F" if is_fortran else "C"
        self._file, self._offset = file, file.tell()
        if self._stored.hasobject:
            raise unusable(path, "it holds pickled objects, which could run code", "Save an array of numbers.")
        if len(shape) < 2:
            raise unusable(path, f"an array of the shape {shape} is no image", "Remove it from the folder.")
        dtype = np.dtype(np.uint8) if self._stored.kind == "b" else self._stored.newbyteorder("=")
        series = Series(shape, f"{'Q' * (len(shape) - 2)}YX", dtype).for_channels(channels, grey_pages=False)
        if series.band_axis is None and shape[-3:-2] == (3,) and channels in (1, 3):  # as torch has a colour image
            is_stack = channels == 1 and len(shape) == 3
            series = series if is_stack else replace(series, band_axis=len(shape) - 3, is_colour=True)
        self.series = [series.for_channels(channels, grey_pages)]

    def cut(self, number: int, index: Index) -> np.ndarray:
        shape = self.series[0].shape
        if self._offset + math.prod(shape) * self._stored.itemsize > self._file.seek(0, os.SEEK_END):
            raise ValueError("it is shorter than its header states")
        part = np.array(np.memmap(self.path, self._stored, "r", self._offset, shape, self._order)[index])
        return part * np.uint8(255) if self._stored.kind == "b" else part
