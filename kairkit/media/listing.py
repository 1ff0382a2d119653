"""Which images a folder holds: its files, the pages in them, and what is passed over."""

import hashlib
import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from kairkit.core.cache import cached_array, file_key
from kairkit.core.errors import InputError, some
from kairkit.core.files import StrPath
from kairkit.core.folders import IMAGE_SUFFIXES, sort_files, suffix_of
from kairkit.media import lmdb
from kairkit.media.formats.series import Unusable
from kairkit.media.imageio import Page, open_image
from kairkit.media.lists import read_list

_WITH_PAGES = (".tif", ".tiff", ".btf", ".tf8", ".lsm", ".stk", ".npy")
_READ_ONLY = (
    *(".avif", ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".jpe", ".mpo", ".gif", ".apng", ".tga", ".dds"),
    *(".pnm", ".pbm", ".pfm", ".dib", ".pcx", ".qoi", ".psd", ".sgi", ".rgb", ".rgba", ".ras"),
)
READ_SUFFIXES = tuple(dict.fromkeys((*IMAGE_SUFFIXES, *_READ_ONLY, *_WITH_PAGES)))

_NO_PICTURES = (".txt", ".md", ".json", ".csv", ".xml", ".yaml", ".yml", ".log", ".ini", ".db", ".py", ".html", "")
_TABLE_NAME = re.compile(r"(labels|masks|features|embeddings)(_[a-z]+)?\.npy$", re.IGNORECASE)
_LEAST_SIDE = 16
_WORTH_CACHING_BYTES = 2000 * 16  # the survey of so many files

logger = logging.getLogger("train")
_is_first_edition = ContextVar("is_first_edition", default=False)


@contextmanager
def first_edition(applies: bool = True) -> Iterator[None]:
    """For a run that began when only `IMAGE_SUFFIXES` were listed, a stack was its first page and scores had 8 bits."""
    token = _is_first_edition.set(applies)
    try:
        yield
    finally:
        _is_first_edition.reset(token)


def is_first_edition() -> bool:
    return _is_first_edition.get()


def list_images(roots: StrPath | Iterable[StrPath], subfolders: bool = True) -> list[str]:
    """The images under one root or several. Each root is sorted by itself, and may be a single file or a database."""
    if isinstance(roots, str | os.PathLike):
        roots = [roots]
    if not (paths := [path for root in roots for path in _images_under(root, subfolders)]):
        raise InputError("The list of image folders is empty. Name at least one folder.")
    return paths


def _images_in_database(root: str) -> list[str]:
    lmdb.require_readable(root)
    if os.path.isfile(listed := os.path.join(root, lmdb.LIST_NAME)):
        names = [entry.paths[0] for entry in read_list(listed, READ_SUFFIXES)]
    elif not (names := lmdb.names_in(root)):
        raise InputError(f"The database {root} is empty.")
    return sorted(os.path.join(root, os.path.normpath(name)) for name in names)


def images_beside(root: StrPath, taken: Collection[str]) -> list[str]:
    """The images under a root, which may have none. The files that are `taken` otherwise are not passed over."""
    try:
        return _images_under(root, True, taken)
    except InputError:
        return []


def _images_under(root: StrPath, subfolders: bool, taken: Collection[str] = ()) -> list[str]:
    if lmdb.is_lmdb(root):
        return _images_in_database(os.fspath(root))
    paths, others = sort_files(root, IMAGE_SUFFIXES if is_first_edition() else READ_SUFFIXES, subfolders)
    oddities = {path: _oddity(path) for path in paths if suffix_of(path) == ".npy" and path != os.fspath(root)}
    usual = min(oddities.get(path, _Oddity.NONE) for path in paths)
    strays = {path for path, oddity in oddities.items() if oddity > usual or oddity == _Oddity.NO_IMAGE}
    if len(strays) == len(paths):
        raise InputError(f"{root} holds no images: {some(paths, 3)} hold pickles, or arrays that are no pictures.")
    if strays:
        logger.warning(f"Passed over, as arrays that do not look like images: {some(sorted(strays))}")
    _announce_others(root, [path for path in others if path not in taken])
    return [path for path in paths if path not in strays]


class _Oddity(IntEnum):
    """Why an array may be labels or the like. It counts as an image unless something beside it is less odd."""

    NONE = 0
    SHAPE_OR_TYPE = 1
    NAME = 2
    NO_IMAGE = 3


def _oddity(path: str) -> _Oddity:
    try:
        with open_image(path) as image:
            (series,) = image.series
    except InputError as error:  # a damaged one is left to the reader
        return _Oddity.NO_IMAGE if isinstance(error, Unusable) else _Oddity.NONE
    if _TABLE_NAME.search(path):
        return _Oddity.NAME
    return _Oddity.SHAPE_OR_TYPE if min(series.size) < _LEAST_SIDE or series.dtype == np.int64 else _Oddity.NONE


def _announce_others(root: StrPath, paths: Sequence[str]) -> None:
    by_ending = defaultdict(list)
    for path in paths:
        by_ending[suffix_of(path)].append(os.path.basename(path))
    counts = (
        f"{len(names):,} {ending or 'without an ending'} ({some(names, 1)})"
        for ending, names in sorted(by_ending.items(), key=lambda pair: -len(pair[1]))
    )
    if by_ending:
        level = logging.INFO if by_ending.keys() <= set(_NO_PICTURES) else logging.WARNING
        why = "as this run began without them" if is_first_edition() else "by their endings"
        logger.log(level, f"Passed over in {root}, {why}: {some(counts, 20)}.")


def pages_of_files(paths: Sequence[str], channels: int | None) -> list[Sequence[str]]:
    """For each file its pages, as `read_image` takes them. A file that does not open stays one, for it to name."""
    pages: list[Sequence[str]] = [(path,) for path in paths]
    places = [place for place, path in enumerate(paths) if suffix_of(path) in _WITH_PAGES]
    if is_first_edition():
        for place in places:
            pages[place] = (Page(paths[place]),)
        return pages
    files = [paths[place] for place in places]
    surveys = _survey(files, channels) if files else []
    for place, survey in zip(places, surveys):
        count = survey.pages or 1
        pages[place] = [Page(paths[place], number, count) for number in range(count)]
    _announce_pages(dict(zip(files, surveys)), channels)
    return pages


def list_pages(roots: StrPath | Iterable[StrPath], channels: int | None = 3) -> list[str]:
    """`list_images`, with each page of a stack as an image."""
    return [page for pages in pages_of_files(list_images(roots), channels) for page in pages]


class _Survey(NamedTuple):
    pages: int = 0
    """0 if the file does not open."""
    has_notices: int = 0


def _survey(files: Sequence[str], channels: int | None) -> list[_Survey]:
    """Of many files it is kept in the cache, as it takes a look into each."""

    def of_file(path: str) -> _Survey:
        with suppress(InputError), open_image(path, channels, grey_pages=True) as image:
            return _Survey(image.n_pages, bool(image.notices))
        return _Survey()

    state = hashlib.sha256()
    for path in files:
        with suppress(OSError):
            state.update(file_key(path).encode(errors="surrogatepass"))
    key = f"pages 2|{channels}|{len(files)}|{state.hexdigest()}"
    known = cached_array(key, lambda: np.array([*map(of_file, files)], np.int64), min_bytes=_WORTH_CACHING_BYTES)
    # One that did not open may have been held by another program.
    return [_Survey(*row) if row[0] else of_file(path) for path, row in zip(files, known.tolist())]


def _announce_pages(surveys: Mapping[str, _Survey], channels: int | None) -> None:
    if stacks := {path: survey.pages for path, survey in surveys.items() if survey.pages > 1}:
        logger.info(f"Each of the {sum(stacks.values()):,} pages of {some(stacks, 3)} is an image.")
    noticed = [path for path, survey in surveys.items() if survey.has_notices]
    for path in noticed[:3]:
        with open_image(path, channels, grey_pages=True) as image:
            image.announce()
    if len(noticed) > 3:
        logger.warning(f"More files need such a notice: {some(noticed[3:], 3)}")
