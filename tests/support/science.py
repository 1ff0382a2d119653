"""Synthetic images of every type, and a network that changes nothing."""

import struct
import zlib

import numpy as np
import torch

TYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float16", "float32", "float64"]


def numbers(shape, dtype, seed=0):
    """Integers over their whole type, or floats in [0, 1]."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return rng.random(shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def png_file(width, depth, colour_type, rows, height=None, **chunks):
    parts = [b"IHDR" + struct.pack(">IIBBBBB", width, height or len(rows), depth, colour_type, 0, 0, 0)]
    parts += [kind.encode() + content for kind, content in chunks.items()]
    parts += [b"IDAT" + zlib.compress(b"".join(b"\0" + bytes(row) for row in rows)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts
    )


def save_offset_network(path, channels=1, offset=0.0):
    """Weights of the tiny project's DnCNN that take `offset` off every value."""
    weights = {}
    for index, shape in zip((0, 2, 4), ((6, channels), (6, 6), (channels, 6))):
        weights |= {f"model.{index}.weight": torch.zeros(*shape, 3, 3), f"model.{index}.bias": torch.zeros(shape[0])}
    weights["model.4.bias"] += offset
    torch.save(weights, path)
    return path
