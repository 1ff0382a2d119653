"""Data for the demos that needs no download: scikit-image's photos, and synthetic drawings of shapes."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np

from kairkit.media.imageio import read_image, write_image

PHOTOS = {
    "train": ("brick", "chelsea", "coffee", "coins", "grass", "gravel", "ihc", "motorcycle_left"),
    "test": ("astronaut", "camera"),
}
CORNERS = {"triangle": 3, "square": 4, "circle": 24, "star": 10}
MOTIONS = {"rising": (0, -1), "falling": (0, 1), "leftward": (-1, 0), "rightward": (1, 0)}

_PAN_SIDE = 160


def photos(folder: Path) -> None:
    for part, names in PHOTOS.items():
        for name in names:
            write_image(folder / part / f"{name}.png", _photo(name))


def noisy_photos(folder: Path) -> None:
    """Grey photos with noise of sigma 25 to train on, and clean ones to test."""
    photos(folder)
    rng = np.random.default_rng(0)
    for name in PHOTOS["train"]:
        grey = read_image(path := folder / "train" / f"{name}.png", 1)
        write_image(path, (grey + rng.normal(0, 25, grey.shape)).round().clip(0, 255).astype(np.uint8))


def photo_tiles(folder: Path) -> None:
    """The photos at half their size, cut into squares of 32 pixels."""
    for part, names in PHOTOS.items():
        for name in names:
            photo = cv2.resize(_photo(name), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            for row, column in np.ndindex(photo.shape[0] // 32, photo.shape[1] // 32):
                write_image(folder / part / f"{name}_{row}_{column}.png", photo[32 * row :, 32 * column :][:32, :32])


def photo_pans(folder: Path) -> None:
    """Clips in which a camera drifts over each photo, and `noisy.avi`, a longer one with noise."""
    rng = np.random.default_rng(0)
    for part, names in PHOTOS.items():
        for name in names:
            for number, frame in enumerate(_pan(name, rng.uniform(-1.5, 1.5, 2), 16)):
                write_image(folder / part / name / f"{number:02}.png", frame)
    video = cv2.VideoWriter(str(folder / "noisy.avi"), cv2.VideoWriter.fourcc(*"HFYU"), 24, (_PAN_SIDE, _PAN_SIDE))
    for frame in _pan(PHOTOS["test"][0], np.array([0.7, 0.4]), 72):
        video.write((frame[..., ::-1] + rng.normal(0, 25, frame.shape)).round().clip(0, 255).astype(np.uint8))
    video.release()


def synthetic_shapes(folder: Path) -> None:
    """A folder for each kind of shape, with pictures of 32 pixels in any colour, size, place and turn."""
    rng = np.random.default_rng(0)
    for part, count in (("train", 250), ("test", 50)):
        for kind in CORNERS:
            for index in range(count):
                picture = _draw(32, kind, rng.uniform(13, 19, 2), rng.uniform(9, 13), rng.uniform(0, 7), _colours(rng))
                write_image(folder / part / kind / f"{kind}_{index:03}.png", picture)


def synthetic_scenes(folder: Path) -> None:
    """Pictures of circles and triangles in any colour, and masks in which those are 1 and 2."""
    rng = np.random.default_rng(0)
    for part, count in (("train", 200), ("test", 20)):
        for index in range(count):
            picture, mask = np.full((64, 64, 3), _colours(rng)[0], np.uint8), np.zeros((64, 64), np.uint8)
            for centre in (16, 16), (16, 48), (48, 16), (48, 48):
                label, place = (
                    rng.integers(1, 3),
                    (centre + rng.uniform(-4, 4, 2), rng.uniform(7, 11), rng.uniform(0, 7)),
                )
                inside = _draw(64, ("circle", "triangle")[label - 1], *place, np.array([[0], [255]]))[..., 0] > 127
                picture[inside], mask[inside] = _colours(rng)[1], label
            write_image(folder / part / "images" / f"{index:03}.png", picture)
            write_image(folder / part / "masks" / f"{index:03}.png", mask)


def synthetic_videos(folder: Path) -> None:
    """A folder for each direction, with videos of a shape that moves that way. No single frame tells which."""
    rng = np.random.default_rng(0)
    for part, count in (("train", 40), ("test", 10)):
        for motion, direction in MOTIONS.items():
            (folder / part / motion).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                kind, colours, middle = rng.choice(list(CORNERS)), _colours(rng), rng.uniform(26, 38, 2)
                path = folder / part / motion / f"{motion}_{index:02}.avi"
                video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 12, (64, 64))
                for offset in np.linspace(-22, 22, rng.integers(8, 16)):
                    video.write(_draw(64, kind, middle + offset * np.array(direction), 12, 0, colours))
                video.release()


def _photo(name: str) -> np.ndarray:
    return read_image(str(files("skimage") / "data" / f"{name}.png"))


def _pan(name: str, velocity: np.ndarray, length: int) -> Iterator[np.ndarray]:
    photo = cv2.resize(_photo(name), None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA)
    for time in np.arange(length) - length / 2:
        yield cv2.getRectSubPix(photo, (_PAN_SIDE, _PAN_SIDE), np.array(photo.shape[1::-1]) / 2 + time * velocity)


def _colours(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A dark ground and a bright shape."""
    return rng.integers(0, 90, 3), rng.integers(120, 256, 3)


def _draw(
    side: int, kind: str, centre: np.ndarray, radius: float, turn: float, colours: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    corner = np.arange(CORNERS[kind])
    angles = turn + 2 * np.pi * corner / len(corner)
    reach = radius * np.where((kind == "star") & (corner % 2 == 1), 0.45, 1)
    points = centre + np.stack([reach * np.cos(angles), reach * np.sin(angles)], axis=1)
    picture = np.full((side, side, 3), colours[0], np.uint8)
    return cv2.fillPoly(picture, [np.round(16 * points).astype(np.int32)], colours[1].tolist(), cv2.LINE_AA, shift=4)
