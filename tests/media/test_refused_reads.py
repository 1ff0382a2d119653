"""Each reader of a user's files gets past a refusal, at whichever of its openings that comes."""

import builtins
import io
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from kairkit.media.csv_files import read_text
from kairkit.media.video import frame_size
from kairkit.media.words import read_word_vectors
from kairkit.weights.files import read_weights


def write_video(path):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 5, (32, 16))
    writer.write(np.zeros((16, 32, 3), np.uint8))
    writer.release()


@pytest.mark.parametrize(
    ("write", "is_read"),
    [
        (lambda path: path.write_text("a,b"), lambda path: read_text(path) == "a,b"),
        (lambda path: path.write_text("cat 1 2"), lambda path: "cat" in read_word_vectors(path, {"cat"}, 0)),
        (lambda path: torch.save({"weight": torch.ones(2)}, path), lambda path: "weight" in read_weights(path).tensors),
    ],
)
def test_tables_words_and_weights(tmp_path, write, is_read):
    for turn in count():
        path, openings = tmp_path / f"{turn}.file", []
        write(path)

        def guarded(call, path=path, openings=openings, turn=turn):
            def refusing(file, *args, **kwargs):
                if str(file) == str(path):
                    openings.append(file)
                    if len(openings) == turn + 1:
                        raise PermissionError(13, "Permission denied", str(file))
                return call(file, *args, **kwargs)

            return refusing

        with pytest.MonkeyPatch.context() as patch:
            for owner in (builtins, io, Path):
                patch.setattr(owner, "open", guarded(owner.open))
            assert is_read(path)
        if len(openings) <= turn:
            break
    assert turn


def test_a_video_that_opencv_is_refused_is_not_called_damaged(tmp_path, monkeypatch):
    write_video(tmp_path / "clip.avi")
    closed, capture = [cv2.VideoCapture()], cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda *args: closed.pop() if closed else capture(*args))
    assert frame_size(str(tmp_path / "clip.avi")) == (16, 32) and not closed
