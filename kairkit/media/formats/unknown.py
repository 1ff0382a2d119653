"""Why a file does not open: it is empty, damaged, of a format that is not read, or a variant that is not."""

import re
from typing import BinaryIO

from PIL import Image

from kairkit.core.errors import InputError
from kairkit.media.formats.series import unusable

# Pillow's words for a variant that it lacks, as against damage.
UNSUPPORTED = re.compile(r"cannot handle|unsupported|not supported|unimplemented|unknown pixel|not available", re.I)

_SIGNATURES = {
    "HEIC": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "AVIF, for which this Pillow is too old": rb"....ftypavi[fs]",
    "a camera's raw format": rb"....ftypcrx|II\*\0....CR|IIR[OS]|IIU\0|FUJIFILM|\0MRM|FOVb",
    "a video": rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ",
    "JPEG XL": rb"\xff\x0a|....JXL ",
    "JPEG XR": rb"II\xbc",
    "JPEG-LS": rb"\xff\xd8\xff\xf7",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "PAM or colour PFM": rb"P[7F]\s",
    "DICOM": rb".{128}DICM",
    "NIfTI": rb".{344}n[+i]1\0",
    "NRRD": rb"NRRD",
    "MRC": rb".{208}MAP ",
    "FITS": rb"SIMPLE  =",
    "Zeiss CZI": rb"ZISRAW",
    "Nikon ND2": rb"\xda\xce\xbe\x0a",
    "HDF5 or MATLAB": rb"\x89HDF|MATLAB",
    "an archive, such as .npz": rb"PK\x03\x04|\x1f\x8b",
    "PDF or PostScript": rb"%PDF|%!PS|\xc5\xd0\xd3\xc6",
    "SVG or a web page": rb"(\xef\xbb\xbf)?\s*<",
}


def why_unknown(path: str, file: BinaryIO, formats: list[str]) -> InputError:
    file.seek(0)
    if not (start := file.read(512)):
        return InputError(f"Cannot read {path}: the file is empty. Replace or remove it.")
    for name in formats:
        reader, accepts = Image.OPEN[name]
        if accepts and len(start) >= 16 and accepts(start) is True and name not in ("ICO", "CUR", "AVIF"):
            try:
                file.seek(0)
                reader(file, "")
            except Exception as error:  # `Image.open` keeps it to itself
                if UNSUPPORTED.search(str(error)):
                    return unusable(path, f"this kind of {name} is not read ({error})")
    for name, signature in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL) and not ("AVIF" in formats and b"ftypavi" in start[:16]):
            return unusable(path, f"its format is not read, being {name}", "Convert it to PNG or TIFF.")
    return InputError(f"Cannot read {path}: it is damaged, or no image of a known format. Replace or remove it.")
