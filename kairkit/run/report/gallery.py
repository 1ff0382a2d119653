"""A test set's pictures and tables, cut down to what a report can carry."""

import base64
import math
import numbers
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import cv2
import numpy as np

from kairkit.media.imageio import encode_image
from kairkit.run.evaluation import Result, stills

Visuals = Mapping[str, np.ndarray]

_TITLES = {"L": "Input", "E": "Output", "H": "Target"}
_CROP_SIDE = 320
_CLIP_SIDE = 160
_WHOLE_SIDE = 512
_LARGEST_WHOLE_PNG = 50_000
_MOST_ROWS = 200
_MOST_MATRIX_ROWS = 30


def gallery(samples: Mapping[str, Visuals], result: Result, budget: int) -> dict[str, Any]:
    """The first sample, as many more as fit in `budget` bytes, and what `summarize_scores` gave beside its figures."""
    shown: list[dict[str, Any]] = []
    for name, visuals in samples.items():
        sample = _comparison(visuals) if _comparable(visuals) else {"pictures": _whole(visuals)}
        budget -= sum(len(picture["source"]) for picture in sample["pictures"])
        if shown and budget < 0:
            break
        item = next(item for item in result.items if item["name"] == name)
        facts = [[key, _cell(value)] for key, value in item.items() if key != "name" and _is_cell(value)]
        shown.append({"name": name, "facts": facts, **sample})
    matrices = list(_matrices(result.tables))
    # `x_matrix` holds the numbers of the picture `x`, and can be drawn with its labels.
    pictures = {k: v for k, v in result.pictures.items() if all(m["name"] != f"{k}_matrix" for m in matrices)}
    tables = list(_tables(result.tables))
    return {"samples": shown, "pictures": _whole(pictures), "matrices": matrices, "tables": tables}


def _comparable(visuals: Visuals) -> bool:
    """Whether there are an input and an output, and all pictures have the same proportions."""
    shapes = [picture.shape[-3] / picture.shape[-2] for picture in visuals.values()]
    return "L" in visuals and "E" in visuals and math.isclose(min(shapes), max(shapes), rel_tol=0.05)


def _comparison(visuals: Visuals) -> dict[str, Any]:
    """The middle of each picture at the output's size, the output first. Shrinking or JPEG would remove noise."""
    *length, height, width, _ = visuals["E"].shape
    side = _CLIP_SIDE if length else _CROP_SIDE
    top, left = (max(extent - side, 0) // 2 for extent in (height, width))
    pictures = []
    for name in sorted(visuals, key=lambda name: (name != "E", name != "L")):
        frames = visuals[name] if length else [visuals[name]]
        resized = (cv2.resize(frame, (width, height), interpolation=cv2.INTER_NEAREST_EXACT) for frame in frames)
        strip = np.vstack([frame[top : top + side, left : left + side] for frame in resized])
        pictures.append(_embedded(name, strip, "png") | {"height": min(height, side)})
    motion = {"frames": length[0]} if length else {}
    return {"pictures": pictures, "slider": True, "cropped": max(height, width) > side, **motion}


def _whole(visuals: Visuals) -> list[dict[str, Any]]:
    pictures = []
    for name, picture in stills(visuals).items():
        if (zoom := _WHOLE_SIDE / max(picture.shape[:2])) < 1:
            height, width = (max(round(zoom * length), 1) for length in picture.shape[:2])
            picture = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)
        exact = _embedded(name, picture, "png")
        pictures.append(exact if len(exact["source"]) <= _LARGEST_WHOLE_PNG else _embedded(name, picture, "jpeg"))
    return pictures


def _embedded(name: str, picture: np.ndarray, kind: str) -> dict[str, Any]:
    content = base64.b64encode(encode_image(f"picture.{kind}", picture)).decode()
    height, width = picture.shape[:2]
    source = f"data:image/{kind};base64,{content}"
    return {"title": _TITLES.get(name, name), "width": width, "height": height, "source": source}


def _tables(tables: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for name, table in tables.items():
        if isinstance(table, Mapping) and table and all(map(_is_cell, table.values())):
            rows = [[str(key), _cell(value)] for key, value in islice(table.items(), _MOST_ROWS)]
            yield {"name": name, "rows": rows, "left_out": len(table) - len(rows)}


def _matrices(tables: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Small square lists of numbers. A list of as many texts names their rows and columns."""
    lists = {name: rows for name, rows in tables.items() if isinstance(rows, list) and len(rows) <= _MOST_MATRIX_ROWS}
    for name, rows in lists.items():
        if rows and all(_is_list(row, len(rows), numbers.Real) for row in rows):
            numbered = [str(index) for index in range(len(rows))]
            labels = next((texts for texts in lists.values() if _is_list(texts, len(rows), str)), numbered)
            yield {"name": name, "labels": labels, "rows": [[float(value) for value in row] for row in rows]}


def _is_list(value: Any, length: int, kind: type) -> bool:
    return isinstance(value, list) and len(value) == length and all(isinstance(member, kind) for member in value)


def _is_cell(value: Any) -> bool:
    return isinstance(value, str | numbers.Real)


def _cell(value: Any) -> str | float:
    return value if isinstance(value, str) else float(value)
