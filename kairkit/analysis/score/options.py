"""The options that bear on scoring files."""

from collections.abc import Iterable, Mapping
from typing import Any

from kairkit.config.layers import Layers
from kairkit.config.run_options import RunOptions
from kairkit.core.errors import InputError, did_you_mean, raise_faults
from kairkit.metrics.protocol import TestOptions
from kairkit.metrics.select import PerceptualOptions

_RUN_KEYS = ("scale", "n_channels", "data_range", "gpu_ids", "device")
_TEST_KEYS = ("metrics", "border", "borders", "quantize", "y_rounded", *PerceptualOptions.model_fields)
KEYS = (*_RUN_KEYS, *(f"test.{key}" for key in _TEST_KEYS))


def checked_options(assignments: Iterable[str], assignments_from: str = "--set") -> dict[str, Any]:
    """`opt`, as the metrics take it."""
    layers = Layers(assignments_from)
    for assignment in assignments:
        layers.add_assignment(assignment)
    if not isinstance(layers.values.setdefault("test", {}), Mapping):
        raise InputError(f"{assignments_from}: test: is a section. Name one of its keys, such as test.border.")
    raise_faults([f"{assignments_from}: {key}: {_why_not(key)}" for key in _keys(layers) if key not in KEYS])
    run, test = RunOptions.read(layers.values), TestOptions.read(layers.values["test"], where="test")
    if run.device not in (None, "cpu", "cuda", "mps"):
        raise InputError(f"device: should be cpu, cuda or mps, not {run.device!r}. gpu_ids chooses among GPUs.")
    return {key: getattr(run, key) for key in _RUN_KEYS} | {"test": test.model_dump(exclude_unset=True)}


def _keys(layers: Layers) -> list[str]:
    return [*(key for key in layers.values if key != "test"), *(f"test.{key}" for key in layers.values["test"])]


def _why_not(key: str) -> str:
    if key.removeprefix("test.") in TestOptions.model_fields.keys() - set(_TEST_KEYS):
        return "is for running a network, and has no bearing on results that are there."
    return f"has no bearing on scoring files.{did_you_mean(key, KEYS, 'These have: ' + ', '.join(KEYS) + '.', 0.7)}"
