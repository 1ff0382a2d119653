"""Opening files of tensors, judged by their content. Nothing in a file is ever imported or executed."""

import errno
import os
import pickle
import re
import warnings
import zipfile
import zlib
from collections import OrderedDict
from typing import Any

import torch

from kairkit.config.basicsr import ours_in_place_of
from kairkit.core.cache import file_key
from kairkit.core.errors import InputError, RunError, is_out_of_memory
from kairkit.core.files import StrPath, open_to_read, patiently

DESCRIPTION_KEY = "kairkit"

_sound_files: set[str] = set()
_MAX_FOREIGN_NAMES = 200
_REFUSED_NAME = re.compile(r"GLOBAL (\S+) (?:was not an allowed global|whose module)")
_RUNS_CODE = re.compile(r"(os|posix|nt|sys|subprocess|runpy|importlib)\..*|eval|exec|compile|open|__import__")
_ASK_FOR_STATE_DICT = "Ask its author for the output of torch.save(network.state_dict(), path), or for safetensors."

# The first bytes of files that are taken for weights by mistake.
_MISTAKES = {
    b"version https://git-lfs": "it is a Git LFS pointer. Fetch the real file with `git lfs pull`",
    b"<": "it is a web page, probably saved by a failed download. Download the file again",
    b"{": "it is JSON, such as an option file, not weights. Give it as --opt",
    b"\x1f\x8b": "it is a gzip archive. Unpack it first",
    b"\x89HDF": "it is an HDF5 file (Keras or MATLAB), not a PyTorch one",
    b"MATLAB": "it is a MATLAB file, not a PyTorch one",
}


class _Record:
    """Stands in for a foreign class. Its items and attributes land in an OrderedDict, which torch agrees to fill."""

    def __new__(cls, *args: object) -> Any:
        return OrderedDict()


class _Opaque:
    """Stands in for NumPy's classes, whose state is no mapping, and forgets it."""

    def __init__(self, *args: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def load_tensors(path: StrPath, *, foreign_objects: bool = False) -> Any:
    """The content of a `torch.save` or safetensors file, on the CPU.

    Objects other than tensors and plain data are refused. With `foreign_objects`, inert stand-ins replace them,
    so that the tensors beside a training script's settings can still be had.
    """
    try:
        with open_to_read(path) as file:
            head = file.read(64)
    except OSError as error:
        cause = "it is a folder; name a file in it" if os.path.isdir(path) else error.strerror
        if isinstance(error, FileNotFoundError) and (ours := ours_in_place_of(str(path))) != str(path):
            cause = f"{cause}. kairkit names that run's file {ours}"
        raise InputError(f"Cannot read {path}: {cause}.") from error
    try:
        is_safetensors = head[4:9] == b"\0\0\0\0{"  # a 64-bit length, then a JSON header
        if head.startswith(b"PK") and (member := patiently(_failing_member, path)):
            raise InputError(
                f"Cannot read {path}: it is damaged: its part {member} fails its CRC. Copy or download it again."
            )
        return patiently(_load_safetensors, path) if is_safetensors else patiently(_load_pickled, path, foreign_objects)
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # on damaged data the readers raise errors of many types
        if is_out_of_memory(error):
            raise RunError(
                f"There is not enough memory to read {path}, of {os.path.getsize(path) / 1e6:,.0f} MB. "
                "Free some, or raise this job's limit."
            ) from error
        raise InputError(f"Cannot read {path}: {_diagnose(path, head, error)}") from error


def _failing_member(path: StrPath) -> str | None:
    """torch writes a CRC for each part of its archive, and does not look at it. A file is read for that once."""
    if (key := file_key(path)) not in _sound_files:
        try:
            archive = zipfile.ZipFile(path)
        except zipfile.BadZipFile:  # loading comes next, and says more
            return None
        with archive:
            for member in filter(lambda member: member.CRC, archive.infolist()):  # torch can be told to write 0
                try:
                    with archive.open(member) as content:
                        while content.read(1 << 22):
                            pass
                except (zipfile.BadZipFile, zlib.error, EOFError):
                    return member.filename
        _sound_files.add(key)
    return None


def _load_safetensors(path: StrPath) -> OrderedDict[str, torch.Tensor]:
    from safetensors import safe_open

    with safe_open(os.fspath(path), framework="pt") as file:
        names = file.keys()
        tensors = OrderedDict((name, file.get_tensor(name)) for name in names)
        # Laid out as in a state dict, so that callers need not know the format.
        vars(tensors)["_metadata"] = {DESCRIPTION_KEY: {"description": (file.metadata() or {}).get(DESCRIPTION_KEY)}}
    return tensors


def _load_pickled(path: StrPath, foreign_objects: bool) -> Any:
    """Torch's restricted reader stops at each name that it does not know. Give it a stand-in and start again."""
    stand_ins: dict[str, type] = {}
    while True:
        allowed: list[Any] = [(cls, prefix + name) for name, cls in stand_ins.items() for prefix in ("", "builtins.")]
        try:
            # An open file, since torch would go by the ending of a name.
            with open(path, "rb") as file, torch.serialization.safe_globals(allowed), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            refused = _REFUSED_NAME.search(str(error))
            if not refused:
                raise
            name = refused[1]
            exhausted = name in stand_ins or len(stand_ins) == _MAX_FOREIGN_NAMES
            if not foreign_objects or exhausted or _RUNS_CODE.fullmatch(name):
                raise InputError(
                    f"Refusing {path}: loading it would run the code '{name}', and a file of weights is read as data "
                    f"only. Nothing was run. {_ASK_FOR_STATE_DICT}"
                ) from None
            stand_ins[name] = _Opaque if name.startswith("numpy.") else _Record


def _diagnose(path: StrPath, head: bytes, error: Exception) -> str:
    if not head:
        return "the file is empty. Copy or download it again."
    for start, mistake in _MISTAKES.items():
        if head.lstrip().startswith(start):
            return f"{mistake}."
    if isinstance(error, OSError) and error.errno == errno.EIO:
        return f"{error.strerror}. The disk or the connection to it has failed."
    if (names := _archived_names(path)) is not None:
        if any(name.endswith("/constants.pkl") for name in names):
            return f"it is a TorchScript program, and code in a file is never run. {_ASK_FOR_STATE_DICT}"
        if not any(name.endswith("/data.pkl") for name in names):
            return "it is a zip archive, but not one that torch.save wrote. Unpack it and name the weights inside."
    refused = isinstance(error, pickle.UnpicklingError) and re.search("Unsupported operand 149|Can only", str(error))
    if refused or head.startswith(b"\x80\x04"):
        return f"it is a kind of pickle that cannot be read without running it. {_ASK_FOR_STATE_DICT}"
    return "it is cut off or damaged, or was not written by torch.save or safetensors. Copy or download it again."


def _archived_names(path: StrPath) -> list[str] | None:
    try:
        with patiently(zipfile.ZipFile, path) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return None
