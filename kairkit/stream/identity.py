"""Telling one dataset from another, wherever its folder lies."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from kairkit.core.errors import InputError
from kairkit.core.folders import all_files
from kairkit.media.imageio import file_of
from kairkit.media.lmdb import open_stored

_FILES_READ = 1000
_BYTES_READ = 1 << 16
_PLACE_KEY = re.compile(r"root|path|dir$|folder|file$|csv$|^labels$|^meta_info$")
_NO_BEARING = re.compile(r"dataloader_.*|name|results_dir|optional|phase|skip_unreadable|[_$].*")


def files_of(dataset: Any, block: Mapping[str, Any]) -> dict[str, Any]:
    """The `count` of samples, and a `digest` of every file's name and of the contents of an even spread of them."""
    places = places_of(block)
    folders = [os.path.join(place, "") for place in places if os.path.isdir(place)]
    if hasattr(dataset, "n_items") and hasattr(dataset, "files"):
        paths = [file_of(path) for item in range(dataset.n_items) for path in dataset.files(item)]
    else:
        paths = [path for folder in folders for path in all_files(folder)]
    names = (next((p[len(f) :] for f in folders if p.startswith(f)), None) or os.path.basename(p) for p in paths)
    digest = hashlib.sha256("\0".join(names).replace(os.sep, "/").encode(errors="surrogatepass"))
    for path in (*filter(os.path.isfile, places), *paths[:: -(-len(paths) // _FILES_READ) or 1]):
        digest.update(excerpt(path))
    return {"count": len(dataset), "digest": digest.hexdigest()}


def options_of(dataset: Any, block: Mapping[str, Any]) -> dict[str, Any]:
    """Those that make the samples of the files, and are not at their default."""
    fields = getattr(getattr(dataset, "Options", None), "model_fields", {})
    return {
        key: value
        for key, value in block.items()
        if value is not None
        and not (_NO_BEARING.fullmatch(key) or any(_places(key, value)))
        and not (key in fields and value == fields[key].default)
    }


def places_of(block: Mapping[str, Any]) -> list[str]:
    """The files and folders that a block names."""
    return [os.path.expanduser(place) for key in sorted(block) for place in _places(key, block[key])]


def seen_from(folder: str, block: Mapping[str, Any]) -> dict[str, Any]:
    """The block, with the places that it named while `folder` was the working folder."""
    moved = dict(block)
    for key, value in block.items():
        if places := [os.path.join(folder, os.path.expanduser(place)) for place in _places(key, value)]:
            moved[key] = places if isinstance(value, list) else places[0]
    return moved


def _places(key: str, value: Any) -> Iterator[str]:
    for text in (value if isinstance(value, list) else [value]) if _PLACE_KEY.search(key) else ():
        if isinstance(text, str) and text:
            yield text


def excerpt(path: str) -> bytes:
    """The size and the middle of a file, or the names in a folder of frames."""
    with suppress(OSError, InputError):
        if os.path.isdir(path):
            return os.fsencode("\0".join(map(os.path.basename, all_files(path))))
        with open_stored(path) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _BYTES_READ, 0) // 2)
            return b"%d:" % size + file.read(_BYTES_READ)
    return b""
