"""Cutting batches, and moving data to and from a GPU with as little waiting as possible."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kairkit.core.errors import InputError
from kairkit.core.nested import like_sequence, map_tensors


def batch_as_dict(batch: object) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise InputError("A dataset's sample must be a dict, such as {'L': input, 'H': target}.")
    return dict(batch)


def micro_batches(batch: Any, parts: int) -> list[Any]:
    """Cut tensors and lists of names along the batch axis."""
    if parts == 1:
        return [batch]
    if isinstance(batch, Mapping):
        return [dict(zip(batch, values)) for values in zip(*(micro_batches(value, parts) for value in batch.values()))]
    if isinstance(batch, list | tuple) and not isinstance(batch[0], str):  # collated member by member
        return [like_sequence(batch, values) for values in zip(*(micro_batches(value, parts) for value in batch))]
    if len(batch) % parts:
        raise InputError(f"train.accumulation_steps: {parts} does not divide the {len(batch)} samples of each process.")
    size = len(batch) // parts
    return [batch[start : start + size] for start in range(0, len(batch), size)]


def copied_ahead(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """`batches` with their images on `device`. Each is copied on a side stream during the step before its own.

    Labels and sizes, which have at most two axes, stay behind, where a task can read them without waiting.
    """
    streams = torch.get_device_module(device)
    side = streams.Stream()

    def send(tensor: Tensor) -> Tensor:
        if tensor.ndim <= 2:
            return tensor
        with streams.stream(side):
            copy = tensor.to(device, non_blocking=True)
        if copy.is_cuda:  # or else its memory would go to the next copy while the step still reads it
            copy.record_stream(streams.current_stream(device))
        return copy

    sent: list[Any] = []
    for batch in batches:
        streams.current_stream(device).wait_stream(side)  # covers the batch to be handed out, not the one after it
        sent.append(map_tensors(batch, send))
        if len(sent) == 2:
            yield sent.pop(0)
    streams.current_stream(device).wait_stream(side)
    yield from sent


def read_numbers(scalars: Sequence[Tensor]) -> list[float]:
    """The values of tensors without axes, at the cost of one wait for each device."""
    if len({scalar.device for scalar in scalars}) == 1:
        return torch.stack(list(scalars)).tolist()
    places: dict[torch.device, list[int]] = defaultdict(list)
    for place, scalar in enumerate(scalars):
        places[scalar.device].append(place)
    numbers: dict[int, float] = {}
    for together in places.values():
        numbers.update(zip(together, torch.stack([scalars[place] for place in together]).tolist()))
    return [numbers[place] for place in range(len(scalars))]
