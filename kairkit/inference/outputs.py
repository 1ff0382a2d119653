"""Where results go and how they are written, so that no file is lost."""

import logging
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from kairkit.core.errors import InputError, is_out_of_memory
from kairkit.core.files import atomic_write, file_name, is_replaceable, make_folder, open_to_read, require_folder
from kairkit.core.folders import IMAGE_SUFFIXES, list_images, suffix_of
from kairkit.media.imageio import Picture, encode_image

_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk, after which ours go
_SOFTWARE = b"Software\0kairkit"

logger = logging.getLogger("train")


@contextmanager
def noting_failure(path: Path, failed: list[Path]) -> Iterator[None]:
    try:
        yield
    except (InputError, RuntimeError, MemoryError, OSError) as error:
        cause = "Out of memory. Set test.tile, or lower it." if is_out_of_memory(error) else str(error)
        logger.error(cause if str(path) in cause else f"No result for {path}. {cause}")
        failed.append(path)


def plan_results(source: Path, output: Path) -> dict[Path, Path]:
    """The output file for each input. The only files ever replaced are results of an earlier run."""
    paths = [Path(path) for path in list_images(source)]
    require_folder(output)
    if not output.exists() and suffix_of(output) in IMAGE_SUFFIXES:
        raise InputError(f"--output names a folder for the results, not a file such as {output}.")
    if source.is_dir() and output.exists() and output.samefile(source):
        raise InputError(
            f"The output folder is the input folder, {source}, where results would mix with the originals. "
            f"Name another, such as {source / 'restored'}."
        )
    real_output = output.resolve()
    real_paths = {path: Path(os.path.realpath(path)) for path in paths}
    if source.resolve() in real_output.parents:
        paths = [path for path in paths if real_output not in real_paths[path].parents]
        if not paths:
            raise InputError(f"All the images in {source} are inside the output folder {output}. Name another.")
    try:
        make_folder(output)
    except OSError as error:
        raise InputError(f"Cannot make the output folder {output}: {error.strerror}.") from error

    root = source if source.is_dir() else source.parent
    taken = {str(real_paths[path]).casefold() for path in paths}  # Windows and macOS ignore case

    def is_free(target: Path) -> bool:
        return os.path.realpath(target).casefold() not in taken and is_replaceable(target, is_result)

    targets = {}
    for path in sorted(paths, key=lambda path: suffix_of(path) != ".png"):  # a PNG has first claim on its own name
        plain = (output / path.relative_to(root)).with_name(file_name(path.stem, ".png"))
        targets[path] = target = next(filter(is_free, _names(plain, suffix_of(path))))
        taken.add(os.path.realpath(target).casefold())
        if target != plain:
            logger.warning(f"The name {plain} is taken, so the result for {path} is {target.name}")
    return {path: targets[path] for path in paths}


def _names(plain: Path, suffix: str) -> Iterator[Path]:
    mark = f"_{'restored' if suffix in ('', '.png') else suffix[1:]}"
    yield plain
    for ending in chain([mark], (f"{mark}_{number}" for number in count(2))):
        yield plain.with_name(file_name(plain.stem, f"{ending}.png"))


def is_result(path: Path) -> bool:
    try:
        with open_to_read(path) as file:
            return _chunk(b"tEXt", _SOFTWARE) in file.read(2 * _PNG_HEADER_BYTES)
    except OSError:
        return False


def write_result(path: Path, picture: Picture) -> None:
    png = memoryview(encode_image(path, picture.planes))
    with atomic_write(path, durable=False) as file:
        file.write(png[:_PNG_HEADER_BYTES])
        file.write(_chunk(b"tEXt", _SOFTWARE))
        if picture.icc_profile:  # without it a wide-gamut photo would look washed out
            file.write(_chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(picture.icc_profile)))
        file.write(png[_PNG_HEADER_BYTES:])


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
