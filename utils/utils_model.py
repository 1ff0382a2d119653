"""KAIR's `utils_model`: its inference modes, descriptions of a network, and the search for checkpoints.

The modes give KAIR's results. New code is better served by `kairkit.inference.tiling.run_network`.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import nn

from kairkit.core.errors import InputError
from kairkit.inference.tiling import Forward, run_padded, self_ensemble
from kairkit.nn.limits import Limits
from kairkit.nn.summary import describe_model, describe_params
from kairkit.weights.newest import find_last_checkpoint as find_last_checkpoint


def test_mode(
    model: Forward,
    L: torch.Tensor,
    mode: int = 0,
    refield: int = 32,
    min_size: int = 256,
    sf: int = 1,
    modulo: int = 1,
) -> torch.Tensor:
    modes: dict[int, Callable[[Forward, torch.Tensor], torch.Tensor]] = {
        0: test,
        1: partial(test_pad, modulo=modulo, sf=sf),
        2: partial(test_split, refield=refield, min_size=min_size, sf=sf, modulo=modulo),
        3: partial(test_x8, modulo=modulo, sf=sf),
        4: partial(test_split_x8, refield=refield, min_size=min_size, sf=sf, modulo=modulo),
        5: partial(test_onesplit, refield=refield, min_size=min_size, sf=sf, modulo=modulo),
    }
    if mode not in modes:
        raise InputError(
            f"There is no test mode {mode!r}: use 0 (plain), 1 (pad), 2 (split), 3 (x8), 4 (split, x8) "
            "or 5 (split once)."
        )
    return modes[mode](model, L)


def test(model: Forward, L: torch.Tensor) -> torch.Tensor:
    return model(L)


def test_pad(model: Forward, L: torch.Tensor, modulo: int = 16, sf: int = 1) -> torch.Tensor:
    E = run_padded(model, L, Limits(multiple=modulo))
    if E.shape[-1] != L.shape[-1] * sf:
        raise InputError(f"sf is {sf}, but the network turned a width of {L.shape[-1]} into {E.shape[-1]}.")
    return E


def test_split(
    model: Forward, L: torch.Tensor, refield: int = 32, min_size: int = 256, sf: int = 1, modulo: int = 1
) -> torch.Tensor:
    """Take each quarter of the result from a window in that corner, splitting large windows in the same way."""
    h, w = L.shape[-2:]
    if h * w <= min_size**2 or all(_window(side, refield) == side for side in (h, w)):
        return test_pad(model, L, modulo, sf)
    if h * w <= 4 * min_size**2:
        return test_onesplit(model, L, refield, min_size, sf, modulo)
    split = partial(test_split, model, refield=refield, min_size=min_size, sf=sf, modulo=modulo)
    return _by_quarters(split, L, refield, sf)


def test_onesplit(
    model: Forward, L: torch.Tensor, refield: int = 32, min_size: int = 256, sf: int = 1, modulo: int = 1
) -> torch.Tensor:
    """DPIR's and SCUNet's mode 5: four windows, whatever the size. As there, `min_size` has no effect."""
    return _by_quarters(partial(test_pad, model, modulo=modulo, sf=sf), L, refield, sf)


test_split_fn = test_split


def test_x8(model: Forward, L: torch.Tensor, modulo: int = 1, sf: int = 1) -> torch.Tensor:
    return self_ensemble(partial(test_pad, model, modulo=modulo, sf=sf), L)


def test_split_x8(
    model: Forward, L: torch.Tensor, refield: int = 32, min_size: int = 256, sf: int = 1, modulo: int = 1
) -> torch.Tensor:
    return self_ensemble(partial(test_split, model, refield=refield, min_size=min_size, sf=sf, modulo=modulo), L)


# Keeps pytest from collecting these from the test files that import them.
for _function in (test, test_mode, test_pad, test_split, test_onesplit, test_x8, test_split_x8):
    vars(_function)["__test__"] = False


def _by_quarters(forward: Forward, L: torch.Tensor, refield: int, sf: int) -> torch.Tensor:
    corners = product(*(_halves(side, _window(side, refield), sf) for side in L.shape[-2:]))
    quarters = [
        forward(L[..., rows, columns])[..., kept_rows, kept_columns]
        for (rows, kept_rows), (columns, kept_columns) in corners
    ]
    return torch.cat([torch.cat(quarters[:2], dim=-1), torch.cat(quarters[2:], dim=-1)], dim=-2)


def _window(side: int, refield: int) -> int:
    """The first multiple of `refield` beyond the middle, or the whole side."""
    return min(side, (side // 2 // refield + 1) * refield)


def _halves(side: int, window: int, sf: int) -> list[tuple[slice, slice]]:
    """For each half of an axis, its window in the input and its place in that window's output."""
    middle, second = side // 2, side - window
    return [(slice(window), slice(middle * sf)), (slice(second, None), slice((middle - second) * sf, None))]


info_model = describe_model
info_params = describe_params


def print_model(model: nn.Module) -> None:
    print(describe_model(model))


def print_params(model: nn.Module) -> None:
    print(describe_params(model))
