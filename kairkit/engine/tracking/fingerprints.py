"""Telling whether something has changed, also where it cannot be read. What is pickled here is never loaded."""

import hashlib
import io
import pickle
import socket
import threading
import types
import warnings
import weakref
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import torch

# Whatever holds one of these, such as a logger or a progress bar, talks to the outside and is no state of training.
_CONNECTIONS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedReader, io.FileIO, socket.socket, threading.Thread)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_WITHOUT_CONTENT = (type, types.FunctionType, types.ModuleType, weakref.ref, np.memmap, *_LOCKS)

CONNECTION = "connection"


class _IsConnection(BaseException):
    """No `except Exception` of a library's stops it."""


class _Hasher(pickle.Pickler):
    def __init__(self, known: Container[int]) -> None:
        self.digest, self.known = hashlib.sha256(), known
        super().__init__(types.SimpleNamespace(write=self.digest.update), protocol=5)

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self.known or isinstance(value, _WITHOUT_CONTENT):
            return type(value).__name__
        if isinstance(value, _CONNECTIONS):
            raise _IsConnection
        return of_numbers(value) if isinstance(value, torch.Tensor) else None


def fingerprint(value: Any) -> str | None:
    """None if there is no telling."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return of_numbers(value)
    return _pickled(value, ())


def of_opaque(value: Any, known: Container[int]) -> str | None:
    """`CONNECTION`, or a fingerprint without the `known` objects, which are followed elsewhere."""
    if isinstance(value, _CONNECTIONS):
        return CONNECTION
    if isinstance(value, Iterator):  # few can be pickled, and Python is dropping that
        return None
    return _pickled(value, known)


def of_numbers(values: torch.Tensor | np.ndarray) -> str:
    digest = hashlib.sha256(f"{values.dtype}{tuple(values.shape)}".encode())
    if isinstance(values, np.ndarray):
        digest.update(values.tobytes())
    else:
        dense = values.detach().dequantize() if values.is_quantized else values.detach().to_dense()
        digest.update(dense.resolve_conj().resolve_neg().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _pickled(value: Any, known: Container[int]) -> str | None:
    hasher = _Hasher(known)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            hasher.dump(value)
    except _IsConnection:
        return CONNECTION
    except Exception:  # a class may refuse in any way
        return None
    return hasher.digest.hexdigest()
