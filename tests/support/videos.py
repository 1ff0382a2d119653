"""Synthetic clips: a square that moves in one of a few ways."""

import cv2
import numpy as np

from kairkit.media.imageio import write_image

SIDE = 32


def draw_frames(way, count=8, seed=0):
    """RGB frames. `grow` and `shrink` are the same pictures in opposite orders, and `still` has another colour."""
    rng = np.random.default_rng(seed)
    y, x = rng.integers(12, 20, 2)
    halves = {"grow": np.linspace(2, 12, count), "shrink": np.linspace(12, 2, count), "still": [7] * count}[way]
    frames = np.full((count, SIDE, SIDE, 3), rng.integers(30), np.uint8)
    for frame, half in zip(frames, map(round, halves)):
        frame[y - half : y + half, x - half : x + half] = (40, 60, 250) if way == "still" else (250, 200, 40)
    return frames


def write_video(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = cv2.VideoWriter.fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, codec, 25, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    writer.release()
    return path


def write_frames(folder, frames):
    for number, frame in enumerate(frames, 1):
        write_image(folder / f"frame{number}.png", frame)
    return folder


def draw_videos(folder, each, seed=0):
    """Class folders, with clips of 3 frames and more."""
    for way in ("grow", "shrink", "still"):
        for index in range(each):
            write_video(folder / way / f"{way}{index}.mp4", draw_frames(way, 3 + 2 * index, seed + index))
    return folder
