"""TIFF, through tifffile: which pages belong together, and what their axes are."""

import json
import logging
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np
import tifffile

from kairkit.core.cache import file_key
from kairkit.core.overlap import WhileAnyInside
from kairkit.media.formats.series import MAX_PAGES, ImageFile, Index, Series, too_large
from kairkit.media.formats.tiff_pages import Look, PageDecoder, look_of
from kairkit.media.formats.tiff_tags import describe_tiff
from kairkit.media.metadata import TIE_POINTS, TRANSFORMATION, Metadata

MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WITH_AXES = ("shaped", "ome", "imagej", "lsm", "stk", "fluoview", "sis", "nih", "scanimage")
_SURVEYS_KEPT = 64
_SLACK_BYTES = 64


@contextmanager
def _silenced() -> Iterator[None]:
    """tifffile's complaints name no remedy, and most are about metadata that is not used."""
    logger = logging.getLogger("tifffile")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


QUIET = WhileAnyInside(_silenced)


@dataclass(frozen=True)
class _Stored:
    """Where a series lies. A frame is one h x w x samples image, and the leading `frame_axes` count them."""

    series: Series
    frame_axes: int
    look: Look
    pages: Sequence[int]
    offset: int | None = None
    """Of all the frames in a row, if they need no decoding. Large stacks have a header for the first alone."""
    number: int = 0
    """Among the images that the file describes."""


@dataclass(frozen=True)
class _Survey:
    stored: list[_Stored]
    flavour: str | None = None
    notice: str | None = None


_surveys: dict[str, _Survey] = {}  # of stacks, as each takes a pass over all headers


class TiffFile(ImageFile):
    def __init__(self, path: str, file: BinaryIO, channels: int | None, grey_pages: bool, first_only: bool) -> None:
        super().__init__(path, channels)
        with QUIET:
            # Otherwise it would open other files that this one names.
            tiff: Any = tifffile.TiffFile(file, _multifile=False, is_mmstack=False, is_ndtiff=False)
            survey = _Survey([_run([tiff.pages.first])]) if first_only else _known_survey(path, tiff)
        self._tiff, self._file, self._decoder = tiff, file, PageDecoder(path, file)
        self._stored, self.flavour = survey.stored, survey.flavour
        self.series = [stored.series.for_channels(channels, grey_pages) for stored in self._stored]
        self.notices += [f"{path} {survey.notice}"] if survey.notice else []

    @property
    def is_georeferenced(self) -> bool:
        return self._tiff.is_geotiff and bool({TIE_POINTS, TRANSFORMATION} & self.describe(0)[1].georeference.keys())

    def cut(self, number: int, index: Index) -> np.ndarray:
        stored, series = self._stored[number], self.series[number]
        outer, inner = stored.series.shape[: stored.frame_axes], index[stored.frame_axes :]
        wanted = np.arange(math.prod(outer)).reshape(outer)[index[: stored.frame_axes]]
        samples = stored.look.samples - series.left_out
        shape = stored.series.shape[stored.frame_axes :]
        shape = (*shape[:-1], samples) if series.left_out else shape
        with QUIET:
            parts = [self._frame(stored, int(frame), samples).reshape(shape)[inner] for frame in wanted.flat]
        return np.stack(parts).reshape(*wanted.shape, *parts[0].shape) if wanted.ndim else parts[0]

    def describe(self, number: int) -> tuple[bytes | None, Metadata]:
        stored = self._stored[number]
        with QUIET:
            page = self._tiff.pages[stored.pages[0]].keyframe
            return describe_tiff(self._tiff, self._file, page, stored.look, self.flavour, stored.number)

    def _frame(self, stored: _Stored, frame: int, samples: int) -> np.ndarray:
        place, layer = divmod(frame, stored.look.layers)
        if stored.offset is None:
            return self._decoder.decode(self._tiff.pages[stored.pages[place]], stored.look, layer, samples)
        page = self._tiff.pages[stored.pages[0]].keyframe
        self._tiff.filehandle.seek(stored.offset + place * page.nbytes)
        raw = self._tiff.filehandle.read_array(self._tiff.byteorder + page.dtype.char, page.size)
        return stored.look.planes(raw.reshape(page.shaped), layer)[..., :samples]


def _known_survey(path: str, tiff: Any) -> _Survey:
    if not tiff.pages.is_multipage:
        return _survey(path, tiff)
    key = file_key(path)
    if (survey := _surveys.get(key)) is None:
        if len(_surveys) >= _SURVEYS_KEPT:
            _surveys.clear()
        survey = _surveys[key] = _survey(path, tiff)
    return survey


def _survey(path: str, tiff: Any) -> _Survey:
    first, count = tiff.pages.first, len(tiff.pages)
    if count > MAX_PAGES:
        raise too_large(path, f"{MAX_PAGES:,} pages")
    stated, notice = _stated_pages(tiff), None
    if not _ends_properly(tiff):
        if count > 1 or stated > 1 or _has_remains(tiff):
            raise ValueError(f"its pages break off after {count:,}")
        notice = "points to a second page that is not there, so it may be cut off. The first is read."
    flavour = "ome" if first.is_ome else "imagej" if first.is_imagej else None
    described: list[_Stored] = []
    if any(getattr(tiff, f"is_{kind}") for kind in _WITH_AXES):
        with suppress(Exception):  # programs copy descriptions that no longer fit
            found = (_described(series, number, flavour) for number, series in enumerate(tiff.series))
            described = [stored for stored in found if stored]
    frames = sum(math.prod(stored.series.shape[: stored.frame_axes]) for stored in described)
    if frames < count:
        pages = [tiff.pages.get(index).aspage() for index in range(count)]
        pages = [page for page in pages if page.size and not (page.is_reduced or page.is_mask)] or [first]
        if frames < len(pages):
            runs = groupby(pages, lambda page: (page.shaped, look_of(page)))
            described, frames = [_run(list(run)) for _, run in runs], len(pages)
            flavour = flavour if len(described) == 1 else None
    if frames < stated:
        notice = f"states {stated:,} pages and holds {frames:,}, so it may be cut off. Those are read."
    return _Survey(described, flavour, notice)


def _stated_pages(tiff: Any) -> int:
    with suppress(Exception):
        if tiff.is_imagej:
            return int(tiff.imagej_metadata["images"])
        if tiff.is_shaped:
            return math.prod(json.loads(tiff.pages.first.shaped_description)["shape"]) // tiff.pages.first.size
    return 1


def _ends_properly(tiff: Any) -> bool:
    """tifffile takes a file that is cut off for one with fewer pages."""
    if tiff.is_scanimage or tiff.is_ndpi:  # their offsets wrap around in large files
        return True
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    following = tiff.filehandle.read(tiff.tiff.offsetsize)
    if len(following) < tiff.tiff.offsetsize or not (offset := struct.unpack(tiff.tiff.offsetformat, following)[0]):
        return True
    return offset < tiff.filehandle.size and any(page.offset == offset for page in tiff.pages)  # a ring


def _has_remains(tiff: Any) -> bool:
    """Whether the beginning of another page follows the first. Some programs just write a wrong pointer."""
    page = tiff.pages.first
    ends = [*map(sum, zip(page.dataoffsets, page.databytecounts)), tiff.pages.next_page_offset]
    ends += [tag.valueoffset + tag.valuebytecount for tag in page.tags.values()]
    return tiff.filehandle.size - max(ends) > _SLACK_BYTES


def _run(pages: Sequence[Any]) -> _Stored:
    """Pages that follow each other and look alike."""
    look = look_of(pages[0])
    count = len(pages) * look.layers
    outer = (count,) if count > 1 else ()
    shape, axes = (*outer, *look.shape), "I" * len(outer) + "YXS"[: len(look.shape)]
    return _Stored(look.series(shape, axes), len(outer), look, [page.index for page in pages])


def _described(found: Any, number: int, flavour: str | None) -> _Stored | None:
    """None for a preview, or for a series of which pages are in other files."""
    page, shape, axes = found.keyframe, list(found.shape), list(found.axes)
    offset = found.dataoffset
    if found.kind == "generic" or page.is_reduced or (offset is None and any(member is None for member in found)):
        return None
    look = look_of(page, is_imagej_stack=flavour == "imagej" and found.size > page.size)
    if offset is not None and look.is_plain and page.bitspersample == 8 * page.dtype.itemsize:
        pages = [page.index]
    else:
        pages, offset = [member.index for member in found], None
    if page.shaped[0] > 1:  # a frame has its samples last
        axis = axes.index("Y") - 1 - (page.imagedepth > 1)
        shape.append(shape.pop(axis))
        axes.append(axes.pop(axis))
    count = found.size // page.size * look.layers
    frame_axes = next(split for split in range(len(shape)) if math.prod(shape[:split]) == count)
    frame = [length for length in (look.height, look.width, page.samplesperpixel) if length > 1]
    if [length for length in shape[frame_axes:] if length > 1] != frame:
        return None
    if offset is None and len(pages) * look.layers != count:
        return None
    if not look.is_plain:  # a palette becomes three samples
        shape[frame_axes:], axes[frame_axes:] = look.shape, "YXS"[: len(look.shape)]
    if axes.count("Y") != 1 or axes.count("X") != 1:
        return None
    return _Stored(look.series(tuple(shape), "".join(axes)), frame_axes, look, pages, offset, number)
