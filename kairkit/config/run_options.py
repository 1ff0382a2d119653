"""The options of a run as a whole, whatever its task."""

import math
from typing import Annotated, Any, Literal

import pydantic
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from kairkit.config.schema import Block, Options

# What KAIR's parser writes into every `train` section, where subclasses written for KAIR expect to find it.
KAIR_TRAIN_DEFAULTS: dict[str, Any] = {
    "F_feature_layer": 34,
    "F_weights": 1.0,
    "F_lossfn_type": "l1",
    "F_use_input_norm": True,
    "F_use_range_norm": False,
    "G_optimizer_type": "adam",
    "G_optimizer_betas": [0.9, 0.999],
    "G_optimizer_wd": 0,
    "G_optimizer_reuse": False,
    "G_scheduler_restart_weights": 1,
    "G_param_strict": True,
    "E_param_strict": True,
    "E_decay": 0,
}
KAIR_NETD_DEFAULTS: dict[str, Any] = {
    "net_type": "discriminator_patchgan",
    "in_nc": 3,
    "base_nc": 64,
    "n_layers": 3,
    "norm_type": "spectral",
}


def _rising(given: Any) -> Any:
    ends = [0, given] if isinstance(given, int | float) else given
    is_pair = isinstance(ends, list | tuple) and len(ends) == 2 and all(type(end) in (int, float) for end in ends)
    if given is not None and not (is_pair and -math.inf < ends[0] < ends[1] < math.inf):
        raise ValueError(f"should be white, such as 4095, or [black, white] with black the lower (found {given!r})")
    return given


DataRangeOption = Annotated[int | float | list[int | float] | None, pydantic.BeforeValidator(_rising)]


class RunOptions(Options):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)
    unused_keys = frozenset({"sigma", "sigma_test", "opt_path", "is_train", "num_gpu", "rank", "world_size"})

    task: str | None = pydantic.Field(None, min_length=1)
    """Name of the run, whose folder is `<path.root>/<task>`. By default the option file's name."""
    scale: PositiveInt = 1
    """Enlargement factor. Copied into `netG` and every dataset."""
    n_channels: PositiveInt | None = None
    """Bands of an image: 1 is grey and 3 is RGB. Copied into every dataset. By default 3, or 1 if `is_color` is
    false."""
    data_range: DataRangeOption = None
    """The value of white, or [black, white], in files of more than 8 bits: 4095 for 12 bits in 16, or the span of
    floats. Weights keep it. By default 65535 for 16 bits and 1 for floats."""
    is_color: bool | None = None
    """Stands in for `n_channels`."""
    gpu_ids: list[NonNegativeInt] = [0]
    """GPUs to use, counted among the visible ones. With `[]` or null, or where there is none, the CPU."""
    device: Any = None
    """`mps` for Apple's GPU, which is untested, or `cpu`. Otherwise, as with `cuda`, `gpu_ids` decides."""
    dist: bool = False
    """Start one process for each GPU."""
    nproc: PositiveInt | None = None
    """Start this many processes, on CPUs too."""


class PathOptions(Options):
    unused_keys = frozenset({"task", "log", "options", "models", "images"})

    root: str = "runs"
    """Parent of the run folder."""


class LoopOptions(Options):
    unused_keys = frozenset(KAIR_TRAIN_DEFAULTS)

    total_iter: NonNegativeInt | None = None
    """Length of the run in steps. With neither this nor `total_epoch`, it runs until stopped."""
    total_epoch: PositiveFloat | None = None
    """Length of the run in passes over the training set. With both lengths, the shorter holds."""
    manual_seed: NonNegativeInt | None = None
    """Seed of the whole run. By default one is drawn, and recorded."""
    checkpoint_print: NonNegativeInt = 200
    """Steps between log lines. 0: only the last step."""
    checkpoint_save: NonNegativeInt = 5000
    """Steps between checkpoints. 0: only the last step."""
    checkpoint_test: NonNegativeInt = 5000
    """Steps between validations; the last step is validated too. 0: never."""
    keep_last: PositiveInt | None = None
    """Delete all but this many of the run's checkpoints. By default none is deleted."""
    keep_best: bool = True
    """Keep the weights that scored best in `models/best/`."""
    best_metric: str | None = None
    """The figure that decides what is best, named as in `metrics.jsonl`. By default the task's first."""
    best_mode: Literal["max", "min"] | None = None
    """Which way `best_metric` improves. By default as the metric says, and `min` for a loss; else the log says."""
    early_stop: PositiveInt | None = None
    """End the run after this many validations without a new best."""
    save_images: NonNegativeInt | None = None
    """Pictures to save for each test set at each validation. By default all."""


RUN_DECLARATIONS = (Block((), RunOptions), Block(("path",), PathOptions), Block(("train",), LoopOptions))
