"""Weights that are named by a web address or on Hugging Face. Each is fetched once, by torch or by huggingface_hub."""

import hashlib
import logging
import os
import re
import sys
import uuid
from collections.abc import MutableMapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import torch

from kairkit.core.errors import InputError, import_extra, raise_if_out_of_memory, some
from kairkit.core.files import StrPath, checksum, discard, file_name, make_folder, replace_by, writing
from kairkit.weights.files import read_description

STARTING_WEIGHTS = ("pretrained_netG", "init_from", "backbone_init_from")
"""The keys of `path` that G may start from. The first that is given wins."""

_SCHEME = re.compile(r"(https?|hf)://", re.IGNORECASE)
_ON_HUB = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?(/(?P<file>.+))?", re.IGNORECASE)
_BARE_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)
_ENDINGS = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".tar", ".pkl", ".onnx")
_USUAL_FILE = "model.safetensors"

logger = logging.getLogger("train")

_fetched: set[Path] = set()


def local_file(name: StrPath, *, bare_names: bool = False) -> str:
    """The file that `name` stands for. An address may end in `#sha256=...`, and anything else is a path.

    Args:
        bare_names: Take `owner/model` for `hf://owner/model`, unless it has a file's ending or `owner` is a folder.
    """
    name = os.fspath(name)
    address, _, fragment = name.partition("#")
    if bare_names and _is_bare_name(address):
        try:
            return local_file(f"hf://{name}")
        except InputError as error:
            raise InputError(
                f"There is no file {address}, so it was taken for a name on Hugging Face. {error}"
            ) from None
    if not _SCHEME.match(name):
        return name
    if fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{8,64}", fragment):
        raise InputError(f"{name}: a checksum is written as #sha256= and 8 to 64 of its first hexadecimal digits.")
    file = _fetch(address, fragment.removeprefix("sha256=").lower())
    _fetched.add(file)
    return str(file)


def fetch_starting_weights(paths: MutableMapping[str, Any]) -> None:
    """In the section `path`, replace each address that will be read by its file."""
    of_G = [key for key in STARTING_WEIGHTS if paths.get(key)]
    for key in [*of_G[:1], *(key for key in paths if key.startswith("pretrained_net") and key not in of_G)]:
        if isinstance(paths[key], str):
            try:
                paths[key] = local_file(paths[key], bare_names=key.startswith("pretrained"))
            except InputError as error:
                raise InputError(f"path.{key}: {error}") from error


def is_fetched(path: StrPath) -> bool:
    """Whether `local_file` has given this path, which then lies in a cache."""
    return Path(path) in _fetched


def _is_bare_name(name: str) -> bool:
    is_path = name.lower().endswith(_ENDINGS) or os.path.exists(name.partition("/")[0])
    return not is_path and bool(_BARE_NAME.fullmatch(name))


def _fetch(address: str, digest: str) -> Path:
    place = _place_of(address)
    if _is_there(place, digest):
        return place
    try:
        if address.lower().startswith("hf:"):
            file = _from_hub(address)
            _require_digest(file, digest, address)
            return file
        with writing(place):
            make_folder(place.parent)
        _from_web(address, digest, place)
        return place
    except InputError:
        raise
    except Exception as error:  # each library's client has errors of its own
        raise_if_out_of_memory(error)
        cause = next((line for line in reversed(str(error).splitlines()[:3]) if line), type(error).__name__)
        raise InputError(
            f"Cannot fetch {address}: {cause.removesuffix('.')}. Check the address. Without a network, fetch the file "
            f"elsewhere, and either name it in place of the address or put it at {place}."
        ) from error


def _place_of(address: str) -> Path:
    """Many addresses end in the same name, so each has a folder."""
    try:
        name = PurePosixPath(unquote(urlsplit(address).path))
    except ValueError as error:
        raise InputError(f"{address} is no address: {error}.") from None
    folder = Path(torch.hub.get_dir(), "kairkit", hashlib.sha256(address.encode()).hexdigest()[:12])
    return folder / file_name(name.stem or "weights", name.suffix if name.suffix.lower() in _ENDINGS else ".weights")


def _is_there(file: Path, digest: str) -> bool:
    return file.is_file() and (not digest or checksum(file).startswith(digest))


def _from_web(address: str, digest: str, place: Path) -> None:
    """Only what can be read as weights is kept: torch does not notice a download that ends early."""
    logger.info(f"Fetching {address} to {place}.")
    draft = place.with_name(f"{uuid.uuid4().hex[:8]}{place.suffix}")  # the ranks of a run all come here
    try:
        url = quote(address, safe="%/:=&?~+!$,;'@()*[]")
        torch.hub.download_url_to_file(url, str(draft), progress=sys.stderr.isatty())
        _require_digest(draft, digest, address)
        try:
            read_description(draft)
        except InputError as error:
            raise InputError(str(error).replace(str(draft), address)) from error
        replace_by(place, draft)
    finally:
        discard(draft)


def _from_hub(address: str) -> Path:
    if not (named := _ON_HUB.fullmatch(address)):
        raise InputError(f"{address}: write it as hf://owner/model, or hf://owner/model/file.pth.")
    hub = import_extra("huggingface_hub", "hub", address)
    repo, revision = named["repo"], named["revision"]
    try:
        return Path(hub.hf_hub_download(repo, named["file"] or _USUAL_FILE, revision=revision))
    except hub.errors.EntryNotFoundError as error:
        if isinstance(error, hub.errors.LocalEntryNotFoundError):  # there is no connection
            raise
    files = [file for file in hub.list_repo_files(repo, revision=revision) if file.lower().endswith(_ENDINGS)]
    if named["file"] or len(files) != 1:
        raise InputError(
            f"{address} is not one file of weights. That model has: {some(files) or 'none'}. Name one as "
            f"hf://{repo}/FILE."
        )
    return Path(hub.hf_hub_download(repo, files[0], revision=revision))


def _require_digest(file: Path, digest: str, address: str) -> None:
    if not _is_there(file, digest):
        raise InputError(f"{address} has the SHA-256 {checksum(file)}, not {digest}. It is another file, or damaged.")
