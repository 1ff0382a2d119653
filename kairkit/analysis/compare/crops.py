"""The same part of a test image from each run, between the input and the target."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from kairkit.analysis.compare.comparison import Comparison
from kairkit.analysis.compare.stored_runs import StoredRun
from kairkit.analysis.compare.yardsticks import Yardstick
from kairkit.core.errors import InputError, did_you_mean, some
from kairkit.core.files import file_name
from kairkit.core.folders import is_litter
from kairkit.media.arrays import single2tensor3, to_float
from kairkit.media.imageio import read_image
from kairkit.media.video import in_natural_order
from kairkit.run.evaluation import as_pictures, given_pictures
from kairkit.run.report.pictures import TITLES
from kairkit.run.validation import pictures_folder
from kairkit.stream.identity import places_of
from kairkit.stream.loaders import TestLoader

_USUAL_COUNT, _MOST = 4, 16
_USUAL_SIDE, _LARGEST_SIDE = 64, 1024


class Square(NamedTuple):
    left: int
    top: int
    side: int

    def cut(self, picture: np.ndarray) -> np.ndarray:
        return picture[self.top : self.top + self.side, self.left : self.left + self.side]


class Panel(NamedTuple):
    title: str
    picture: np.ndarray
    """h x w x C in 8 bits, grey or RGB. All of a sample have one size."""
    run: StoredRun | None = None
    step: int | None = None


@dataclass(frozen=True)
class Crop:
    name: str
    panels: list[Panel]
    square: Square


def read_requests(texts: Sequence[str]) -> list[tuple[str, Square | None]]:
    """From `NAME` or `NAME@LEFT,TOP,SIDE`."""
    if len(texts) > _MOST:
        raise InputError(f"--crop takes at most {_MOST} images.")
    requests: list[tuple[str, Square | None]] = []
    for text in texts:
        parts = re.fullmatch(r"(.+)@ *(\d{1,9}) *, *(\d{1,9}) *, *(\d{1,9}) *", text, re.DOTALL)
        if parts and not 0 < int(parts[4]) <= _LARGEST_SIDE:
            raise InputError(f"--crop: the side in {text} should be from 1 to {_LARGEST_SIDE}.")
        requests.append((parts[1], Square(*map(int, parts.groups()[1:]))) if parts else (text, None))
    return requests


class Crops:
    """Of G at each run's last validation, from the files in its `images` folder."""

    def __init__(self, comparison: Comparison, requests: Sequence[tuple[str, Square | None]]) -> None:
        figure = comparison.figures[0].name if comparison.figures else ""
        self._comparison, self.notes = comparison, list[str]()
        usual = comparison.yardsticks.usual(figure)
        sticks = [comparison.yardsticks.of(run, figure) for run in comparison.runs]
        # In another set, a file of the same name is another image.
        self._saved = {s.run: saved for s in sticks if (saved := _saved(s)) and s.has_the_files_of(usual)}
        if self._saved and (absent := [run.name for run in comparison.runs if run not in self._saved]):
            self.notes.append(f"There are no pictures of this test set from {some(absent)}.")
        names = in_natural_order({name for saved in self._saved.values() for name in saved})
        names.sort(key=lambda name: -sum(name in saved for saved in self._saved.values()))
        chosen = [(_named(name, names), square) for name, square in requests]
        chosen = chosen or [(name, None) for name in names[:_USUAL_COUNT]]
        given = self._given([usual, *(s for s in sticks if not s.difference(usual))], {name for name, _ in chosen})
        self.shown = [self._crop(name, square, given.get(name, {})) for name, square in chosen]

    def _given(self, sticks: Sequence[Yardstick], names: set[str]) -> dict[str, Mapping[str, np.ndarray]]:
        """No run keeps its inputs and targets, so they are made again, if the files are still the same."""
        stick = next((s for s in sticks if names and s.files_now and s.files_now == s.files), None)
        if stick is None:
            lack = (
                f"Inputs and targets are not shown: {some(places_of(sticks[0].block)) or 'the test set'} is not at "
                "hand as it was validated on, or is read by code of your own."
            )
            self.notes += [lack] * bool(names)
            return {}
        with closing(TestLoader(stick.dataset, {}).rounds()) as rounds:  # type: ignore[type-var]
            named = ((file_name(Path(name).stem), pictures) for name, pictures in given_pictures(rounds))
            return dict(islice((sample for sample in named if sample[0] in names), len(names)))

    def _crop(self, name: str, square: Square | None, given: Mapping[str, np.ndarray]) -> Crop:
        outputs = [
            Panel(self._comparison.name_of(run), _read(saved[name], run), run, run.validated_steps[-1])
            for run, saved in self._saved.items()
            if name in saved
        ]
        sizes = [panel.picture.shape[:2] for panel in outputs]
        height, width = size = given["H"].shape[:2] if "H" in given and given["H"].shape[:2] in sizes else sizes[0]
        if others := [panel.title for panel, own in zip(outputs, sizes) if own != size]:
            self.notes.append(f"{name} has another size in {some(others)}, and is left out there.")
        outputs = [panel for panel, own in zip(outputs, sizes) if own == size]
        square = square or _most_telling([panel.picture for panel in outputs])
        if square.left + square.side > width or square.top + square.side > height:
            place = ",".join(map(str, square))
            raise InputError(f"--crop: {place} does not lie inside {name}, which is {width} wide and {height} high.")
        before, after = (list(_at_size(TITLES[key], given.get(key), size)) for key in "LH")
        return Crop(name, [*before, *outputs, *after], square)


def _saved(stick: Yardstick) -> dict[str, Path]:
    """By the name of its folder, each sample's picture, or the middle frame of a clip."""
    folder = pictures_folder(stick.run.folder / "images", stick.name)
    found: dict[str, list[Path]] = {}
    for step in stick.run.validated_steps[-1:]:
        for path in map(Path, in_natural_order(map(str, folder.glob(f"*/*_{step}.*")))):
            if not is_litter(path.name) and path.parent.name not in {*stick.run.test_sets} - {stick.name}:
                found.setdefault(path.parent.name, []).append(path)
    return {name: paths[len(paths) // 2] for name, paths in found.items()}


def _named(wanted: str, names: Sequence[str]) -> str:
    if found := next((name for name in (wanted, Path(wanted).stem) if name in names), None):
        return found
    hint = did_you_mean(wanted, names, f"There are: {some(names, 12) or 'none'}.")
    form = " A place is written as NAME@LEFT,TOP,SIDE." * ("@" in wanted)
    raise InputError(f'--crop: no run has a picture "{wanted}".{hint}{form}')


def _read(path: Path, run: StoredRun) -> np.ndarray:
    """Shown as a target is."""
    pixels = to_float(read_image(path, None, run.options.get("data_range")))
    return as_pictures({"H": single2tensor3(pixels)})["H"]


def _at_size(title: str, picture: np.ndarray | None, size: Sequence[int]) -> Iterator[Panel]:
    """Pixels are repeated, as smoothing would flatter the input."""
    if picture is not None and math.isclose(picture.shape[0] / picture.shape[1], size[0] / size[1], rel_tol=0.05):
        yield Panel(title, np.atleast_3d(cv2.resize(picture, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)))


def _most_telling(outputs: Sequence[np.ndarray]) -> Square:
    """Where the outputs differ most, or the middle if they do not."""
    height, width = outputs[0].shape[:2]
    side = min(_USUAL_SIDE, height, width)
    sums = cv2.integral(np.var([output.mean(2, np.float32) for output in outputs], axis=0), sdepth=cv2.CV_64F)
    within = sums[side:, side:] - sums[side:, :-side] - sums[:-side, side:] + sums[:-side, :-side]
    top, left = np.unravel_index(within.argmax(), within.shape) if within.any() else np.array(within.shape) // 2
    return Square(int(left), int(top), side)
