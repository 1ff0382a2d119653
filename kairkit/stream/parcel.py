"""Sending many samples to another process. Torch would give each of their tensors a file in shared memory."""

import io
import pickle
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate


class Parcel(NamedTuple):
    pickled: bytes
    """All but the tensors."""
    stacks: dict[str, Tensor]
    """The tensors of each type and shape."""


def pack(value: Any) -> Parcel:
    alike: dict[str, list[Tensor]] = defaultdict(list)

    class Packer(pickle.Pickler):
        def persistent_id(self, part: Any) -> tuple[str, int] | None:
            if type(part) is not Tensor or part.layout != torch.strided:
                return None
            alike[kind := f"{part.dtype}{part.shape}"].append(part)
            return kind, len(alike[kind]) - 1

    Packer(file := io.BytesIO()).dump(value)
    # In a worker, this stacks straight into shared memory.
    return Parcel(file.getvalue(), {kind: default_collate(tensors) for kind, tensors in alike.items()})


def unpack(parcel: Parcel) -> Any:
    alike = {kind: stack.unbind() for kind, stack in parcel.stacks.items()}

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, place: tuple[str, int]) -> Tensor:
            return alike[place[0]][place[1]]

    return Unpacker(io.BytesIO(parcel.pickled)).load()
