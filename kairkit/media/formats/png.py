"""PNG's chunks: those that the decoders hide, and those that the encoders do not write."""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image

from kairkit.media.metadata import INCH, Chunk, exif_bytes
from kairkit.media.picture import Picture

HEADER_BYTES = 33  # the signature and the IHDR chunk, after which ours go
COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP")

_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_LASTING_TEXTS = (b"Title", b"Author", b"Description", b"Copyright", b"Creation Time", b"Source", b"Comment")


def read_chunks(file: BinaryIO) -> Iterator[Chunk]:
    """All but the pixels, of a file that is known to be whole."""
    file.seek(8)
    while (head := struct.unpack(">I4s", file.read(8)))[1] != b"IEND":
        length, kind = head
        if kind not in (b"IDAT", b"fdAT"):
            yield kind, file.read(length)
            length = 0
        file.seek(length + 4, os.SEEK_CUR)


def is_lasting_text(kind: bytes, content: bytes) -> bool:
    return kind in _TEXT_CHUNKS and content.partition(b"\0")[0] in _LASTING_TEXTS


def with_transparent_colour(planes: np.ndarray, file: BinaryIO) -> np.ndarray:
    """Grey or RGB, and the alpha that their `tRNS` chunk stands for."""
    chunks = dict(read_chunks(file))
    white, stored_white = np.iinfo(planes.dtype).max, 2 ** chunks[b"IHDR"][8] - 1
    key = (np.frombuffer(chunks[b"tRNS"], ">u2", planes.shape[2]) & stored_white) * (white // stored_white)
    return np.dstack([planes, ((planes != key).any(axis=2) * white).astype(planes.dtype)])


def encode_grey_with_alpha(planes: np.ndarray) -> bytes:
    """OpenCV would make it RGBA, and Pillow has no mode for 16 bits. Those have the bytes of 8-bit RGBA, though."""
    if planes.dtype == np.uint8:
        Image.fromarray(planes).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
    as_colour = cv2.cvtColor(planes.astype(">u2", order="C").view(np.uint8), cv2.COLOR_RGBA2BGRA)
    data = cv2.imencode(".png", as_colour)[1].tobytes()
    return data[:8] + chunk(b"IHDR", data[16:24] + bytes([16, 4]) + data[26:29]) + data[HEADER_BYTES:]


def describing_chunks(picture: Picture) -> Iterator[Chunk]:
    metadata = picture.metadata
    if picture.icc_profile:  # without it a wide-gamut photo would look washed out
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(picture.icc_profile)
    yield from metadata.colour_chunks
    if metadata.resolution:
        densities = [round(dpi / INCH) for dpi in metadata.dpi or ()] or [round(n) for n in metadata.resolution]
        if all(0 < density < 2**31 for density in densities):
            yield b"pHYs", struct.pack(">II?", *densities, bool(metadata.unit))
    if metadata.exif:
        yield b"eXIf", exif_bytes(metadata.exif).removeprefix(b"Exif\0\0")
    yield from metadata.text_chunks


def chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
