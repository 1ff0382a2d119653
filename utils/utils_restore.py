"""Running a model over photos, so that each result keeps all that its file had and no file is lost."""

import logging
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import torch
from tqdm import tqdm

from utils.utils_errors import InputError, RunError
from utils.utils_files import StrPath, atomic_write
from utils.utils_folders import IMAGE_SUFFIXES, list_images, suffix_of
from utils.utils_imageio import Picture, encode_image, read_picture

logger = logging.getLogger("train")

Restore = Callable[[torch.Tensor], torch.Tensor]

_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk, after which ours go
_SOFTWARE = b"Software\0kairkit"
_ROWS_AT_ONCE = 256


def restore_files(restore: Restore, source: StrPath, output: StrPath, *, channels: int | None) -> int:
    """Write `restore`'s result for a file, or for each image under a folder, as PNG under the folder `output`.

    `restore` maps 1 x `channels` x h x w in [0, 1] to an image of any size; None means that it takes grey and colour
    alike. A file that fails is logged and does not stop the others. Returns how many failed.
    """
    if channels not in (None, 1, 3):
        raise InputError(f"Photos are grey or RGB, so they cannot be given to a model that takes {channels} channels.")
    targets = plan_results(Path(source), Path(output))
    paths = list(targets)
    failed: list[Path] = []
    writes: list[tuple[Path, Future[None]]] = []

    def finish_writing() -> None:
        while writes:
            path, written = writes.pop()
            with noting_failure(path, failed):
                written.result()

    # One photo is read ahead and one written behind, which bounds the memory.
    with ThreadPoolExecutor(2) as pool, torch.no_grad():
        upcoming = pool.submit(read_picture, paths[0])
        for index, path in enumerate(tqdm(paths, desc="Restoring", unit="image", disable=None), start=1):
            current = upcoming
            if index < len(paths):
                upcoming = pool.submit(read_picture, paths[index])
            with noting_failure(path, failed):
                result = restore_picture(restore, current.result(), channels)
                finish_writing()
                writes.append((path, pool.submit(write_result, targets[path], result)))
        finish_writing()
    logger.info(f"Restored {len(paths) - len(failed):,} of {len(paths):,} images into {output}")
    return len(failed)


@contextmanager
def noting_failure(path: Path, failed: list[Path]) -> Iterator[None]:
    try:
        yield
    except (InputError, RuntimeError, MemoryError) as error:
        cause = str(error) or "Out of memory."
        logger.error(cause if str(path) in cause else f"No result for {path}. {cause}")
        failed.append(path)


def plan_results(source: Path, output: Path) -> dict[Path, Path]:
    """The output file for each input. The only files ever replaced are results of an earlier run."""
    paths = [Path(path) for path in list_images(source)]
    if output.exists() and not output.is_dir():
        raise InputError(f"The output {output} is a file. Name a folder for the results.")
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
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the output folder {output}: {error.strerror}.") from error

    root = source if source.is_dir() else source.parent
    taken = {str(real_paths[path]).casefold() for path in paths}  # Windows and macOS ignore case

    def is_free(target: Path) -> bool:
        return os.path.realpath(target).casefold() not in taken and (not target.exists() or is_result(target))

    targets = {}
    for path in sorted(paths, key=lambda path: suffix_of(path) != ".png"):  # a PNG has first claim on its own name
        plain = (output / path.relative_to(root)).with_suffix(".png")
        targets[path] = target = next(filter(is_free, _names(plain, suffix_of(path))))
        taken.add(os.path.realpath(target).casefold())
        if target != plain:
            logger.warning(f"The name {plain} is taken, so the result for {path} is {target.name}")
    return {path: targets[path] for path in paths}


def _names(plain: Path, suffix: str) -> Iterator[Path]:
    stem = f"{plain.stem}_{'restored' if suffix in ('', '.png') else suffix[1:]}"
    yield plain
    yield plain.with_stem(stem)
    yield from (plain.with_stem(f"{stem}_{number}") for number in count(2))


def is_result(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            return _chunk(b"tEXt", _SOFTWARE) in file.read(2 * _PNG_HEADER_BYTES)
    except OSError:
        return False


def restore_picture(restore: Restore, picture: Picture, channels: int | None) -> Picture:
    pixels = _restore_pixels(restore, picture.pixels, channels)
    alpha = picture.alpha
    if alpha is not None and alpha.shape[:2] != pixels.shape[:2]:
        alpha = cv2.resize(alpha, pixels.shape[1::-1], interpolation=cv2.INTER_CUBIC)[..., None]
    return Picture(pixels, alpha, picture.icc_profile if pixels.shape[2] == picture.pixels.shape[2] else None)


def _restore_pixels(restore: Restore, pixels: np.ndarray, channels: int | None) -> np.ndarray:
    """Grey stays grey and colour stays colour, unless it is the model's job to change the number of channels."""
    if channels in (None, pixels.shape[2]):
        return _quantise(_run(restore, pixels), pixels.dtype)
    if channels == 3:
        return _quantise(_run(restore, pixels.repeat(3, axis=2)).mean(dim=0, keepdim=True), pixels.dtype)

    def run_grey(plane: np.ndarray) -> np.ndarray:
        return _quantise(_run(restore, np.atleast_3d(plane)), pixels.dtype)

    red = run_grey(pixels[..., 0])
    if red.shape[2] == 3:  # a model that colours grey photos
        return run_grey(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
    others = [red if np.array_equal(pixels[..., c], pixels[..., 0]) else run_grey(pixels[..., c]) for c in (1, 2)]
    return np.concatenate([red, *others], axis=2)


def _run(restore: Restore, pixels: np.ndarray) -> torch.Tensor:
    L = torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32, order="C")).div_(np.iinfo(pixels.dtype).max)
    E = restore(L[None])
    if E.ndim != 4 or E.shape[1] not in (1, 3):
        raise InputError(f"The model's output has the shape {tuple(E.shape)}, which is no grey or RGB image.")
    return E[0].detach()


def _quantise(E: torch.Tensor, dtype: np.dtype) -> np.ndarray:
    """C x h x w floats to h x w x C integers, some rows at a time: a float copy of a large photo is costly."""
    bands = []
    for band in E.split(_ROWS_AT_ONCE, dim=1):
        if not band.isfinite().all():
            raise RunError("The model gave NaN or infinite values. Check its weights, and try full precision.")
        levels = band.float().clamp(0, 1).mul_(np.iinfo(dtype).max).round_()
        bands.append(levels.permute(1, 2, 0).cpu().numpy().astype(dtype, order="C"))
    return np.concatenate(bands)


def write_result(path: Path, picture: Picture) -> None:
    planes = picture.pixels if picture.alpha is None else np.dstack([picture.pixels, picture.alpha])
    png = memoryview(encode_image(path, planes))
    with atomic_write(path, durable=False) as file:
        file.write(png[:_PNG_HEADER_BYTES])
        file.write(_chunk(b"tEXt", _SOFTWARE))
        if picture.icc_profile:  # without it a wide-gamut photo would look washed out
            file.write(_chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(picture.icc_profile)))
        file.write(png[_PNG_HEADER_BYTES:])


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
