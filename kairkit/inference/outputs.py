"""Where results go and how they are written, so that no file is lost."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import BinaryIO

import tifffile

from kairkit.core.errors import InputError, is_out_of_memory
from kairkit.core.files import atomic_write, file_name, is_replaceable, make_folder, open_to_read, require_folder
from kairkit.core.folders import IMAGE_SUFFIXES, suffix_of
from kairkit.media.containers import is_video
from kairkit.media.formats import png, tiff
from kairkit.media.formats.series import ImageFile
from kairkit.media.formats.tiff_writer import flavour_for, write_tiff, writing_tiff
from kairkit.media.imageio import encode_image, open_image, suffix_for
from kairkit.media.listing import list_images
from kairkit.media.picture import Picture
from kairkit.media.video_writer import video_software, video_suffix

SOFTWARE = "kairkit"
_MARK = png.chunk(b"tEXt", f"Software\0{SOFTWARE}".encode())

logger = logging.getLogger("train")


@contextmanager
def noting_failure(path: Path, failed: list[Path]) -> Iterator[None]:
    try:
        yield
    except (InputError, RuntimeError, MemoryError, OSError) as error:
        cause = "Out of memory. Set test.tile, or lower it." if is_out_of_memory(error) else str(error)
        logger.error(cause if str(path) in cause else f"No result for {path}. {cause}")
        failed.append(path)


def result_suffix(path: Path, channels: int | None, strip_metadata: bool, like: Picture | None = None) -> str:
    """A PNG has no pages, no axis of channels and no place on the earth. `like` shows another type and bands."""
    if is_video(path):
        return video_suffix(path)
    with open_image(path, channels) as image:
        series = image.series[0]
        has_axes = image.n_pages > 1 or (series.bands > 1 and "C" in series.axes)
        if has_axes or (image.is_georeferenced and not strip_metadata):
            return ".tif"
        if like:
            return suffix_for(like.pixels.dtype, like.pixels.shape[2])
        return suffix_for(series.dtype, series.bands - series.has_alpha)


def plan_results(
    source: Path,
    output: Path,
    suffix_for: Callable[[Path], str] = lambda _: ".png",
    list_inputs: Callable[[Path], list[str]] = list_images,
) -> dict[Path, Path]:
    """The output file for each input. The only files ever replaced are results of an earlier run."""
    paths = [Path(path) for path in list_inputs(source)]
    require_folder(output)
    if not output.exists() and (suffix_of(output) in IMAGE_SUFFIXES or is_video(output)):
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
            raise InputError(
                f"All the {kind_of_files(real_paths)} in {source} are inside the output folder {output}. Name another."
            )
    try:
        make_folder(output)
    except OSError as error:
        raise InputError(f"Cannot make the output folder {output}: {error.strerror}.") from error

    root = source if source.is_dir() else source.parent
    taken = set(map(place_of, paths))
    suffixes = dict.fromkeys(paths, ".png")
    for path in paths:
        with suppress(InputError):  # it fails again when it is read, and is named then
            suffixes[path] = suffix_for(path)
    targets = {}
    for path in sorted(paths, key=lambda path: suffix_of(path) != suffixes[path]):  # first claim on its own name
        plain = (output / path.relative_to(root)).with_name(file_name(path.stem, suffixes[path]))
        targets[path] = target = next(name for name in _names(plain, suffix_of(path)) if _is_free(name, taken))
        taken.add(place_of(target))
        if target != plain:
            logger.warning(f"The name {plain} is taken, so the result for {path} is {target.name}")
    return {path: targets[path] for path in paths}


def _names(plain: Path, suffix: str) -> Iterator[Path]:
    mark = f"_{'restored' if suffix in ('', plain.suffix) else suffix[1:]}"
    yield plain
    for ending in chain([mark], (f"{mark}_{number}" for number in count(2))):
        yield plain.with_name(file_name(plain.stem, f"{ending}{plain.suffix}"))


def name_after(frame: Path, taken: Container[str]) -> Path:
    """For a new frame: a name that sorts just after this result's. `taken` has the places of inputs and results."""
    # Backwards, since `1_m` is itself a frame when results are interpolated again, and `1_l` sorts before it.
    for letter in "mlkjihgfedcba":
        if _is_free(name := frame.with_name(file_name(frame.stem, f"_{letter}{frame.suffix}")), taken):
            return name
    raise InputError(f"No name is free for the frame after {frame}. Name another output folder.")


def place_of(path: Path) -> str:
    """The same for all names of one file. Windows and macOS ignore case."""
    return os.path.realpath(path).casefold()


def _is_free(target: Path, taken: Container[str]) -> bool:
    return place_of(target) not in taken and is_replaceable(target, is_result)


def kind_of_files(paths: Iterable[Path]) -> str:
    return "files" if any(map(is_video, paths)) else "images"


def still_to_do(targets: Mapping[Path, Path]) -> list[Path]:
    """The inputs without a result, or with one that is older than they are. Results are whole or absent."""
    # `a.png` may be the result of `a.jpg`, from before there was an `a.png` among the inputs.
    namesakes = defaultdict(list)
    for path in targets:
        namesakes[str(path.with_suffix("")).casefold()].append(path)
    finished = (group for group in namesakes.values() if all(is_up_to_date(targets[path], path) for path in group))
    if done := set(chain(*finished)):
        logger.info(f"Skipping {len(done):,} of {len(targets):,} {kind_of_files(targets)}, which have their results.")
    return [path for path in targets if path not in done]


def is_up_to_date(result: Path, *inputs: Path) -> bool:
    with suppress(OSError):
        return is_result(result) and result.stat().st_mtime >= max(path.stat().st_mtime for path in inputs)
    return False


def is_result(path: Path) -> bool:
    with suppress(Exception), open_to_read(path) as file:  # it may hold anything
        if is_video(path):
            return video_software(path) == SOFTWARE
        if not (start := file.read(2 * png.HEADER_BYTES)).startswith(tiff.MAGICS):
            return _MARK in start
        file.seek(0)
        with tiff.QUIET:
            return tifffile.TiffFile(file).pages.first.software == SOFTWARE
    return False


def write_result(path: Path, picture: Picture) -> None:
    with atomic_write(path, durable=False) as file:
        write_picture(file, path, picture)


def write_picture(file: BinaryIO, path: Path, picture: Picture) -> None:
    """As PNG, unless the path that the file will have ends in `.tif`."""
    if suffix_of(path) == ".tif":
        return write_tiff(file, picture, SOFTWARE)
    data = memoryview(encode_image(path, picture.planes))
    file.write(data[: png.HEADER_BYTES])
    file.write(_MARK)
    file.writelines(png.chunk(*chunk) for chunk in png.describing_chunks(picture))
    file.write(data[png.HEADER_BYTES :])


def write_stack(path: Path, like: ImageFile, pages: Iterator[Picture]) -> None:
    """As TIFF, with the series and the axes of the file that the pages come from."""
    first = next(pages)
    flavours = {flavour_for(like.flavour, series, first) for series in like.series}
    pixels = sum(len(like.pages_of(n)) * series.size[0] * series.size[1] for n, series in enumerate(like.series))
    n_bytes = first.planes.nbytes * pixels / (like.series[0].size[0] * like.series[0].size[1])
    pages = chain([first], pages)
    with (
        atomic_write(path, durable=False) as file,
        writing_tiff(file, None if None in flavours else like.flavour, SOFTWARE, n_bytes) as writer,
    ):
        for number, series in enumerate(like.series):
            writer.write(series, islice(pages, len(like.pages_of(number))))
