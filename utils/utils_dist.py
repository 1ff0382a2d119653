"""KAIR's `utils_dist`: talking between the processes of one run."""

import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from torch import Tensor

from kairkit.core.ranks import (
    all_gather,
    copy_from_main,
    export_slurm_variables,
    first_host,
    gather_grad,
    get_dist_info,
    get_local_rank,
    get_rank,
    get_world_size,
    init_dist,
    largest,
    on_main,
    reduce_sum,
)

__all__ = [
    "P",
    "T",
    "all_gather",
    "copy_from_main",
    "export_slurm_variables",
    "first_host",
    "gather_grad",
    "get_dist_info",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "init_dist",
    "largest",
    "master_only",
    "on_main",
    "reduce_loss_dict",
    "reduce_sum",
]

P = ParamSpec("P")
T = TypeVar("T")


def master_only(func: Callable[P, T]) -> Callable[P, T | None]:
    """Decorator: the function runs on rank 0, and gives None elsewhere without waiting."""

    @functools.wraps(func)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return func(*args, **kwargs) if get_rank() == 0 else None

    return wrapper


def reduce_loss_dict(loss_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each loss averaged over ranks."""
    if get_world_size() == 1:
        return dict(loss_dict)
    return {name: reduce_sum(loss_dict[name]) / get_world_size() for name in sorted(loss_dict)}
