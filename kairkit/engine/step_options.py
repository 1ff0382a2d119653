"""The options of a training step."""

from typing import Literal

from pydantic import PositiveInt

from kairkit.config.schema import Options


class StepOptions(Options):
    fast: bool = False
    """The best settings for the hardware: half precision where it is native, channels-last, fused optimisers, and on
    a GPU TF32, cuDNN's autotuning and copies during the step. The numbers then differ from KAIR's by rounding."""
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    """Of the networks' passes in training; `fp32` unless `fast`. Weights, losses, recurrent layers and testing stay in
    float32."""
    compile: bool | Literal["reduce-overhead", "max-autotune"] = False
    """Train through `torch.compile`. The named modes use CUDA graphs, and need a task that returns its losses."""
    accumulation_steps: PositiveInt = 1
    """Cut each batch into this many micro-batches, to save memory. The batch and the step count stay the same."""
    max_skipped_steps: PositiveInt = 10
    """Stop the run after this many non-finite steps in a row."""
    deterministic: bool = False
    """Use deterministic GPU kernels and sum over ranks in a fixed order. On a CPU a run is repeatable anyway."""


class ParallelOptions(Options):
    find_unused_parameters: bool = False
    """Let DDP look for parameters that got no gradient in a step."""
    use_static_graph: bool = False
    """Tell DDP that every step uses the same parameters."""
    sync_batchnorm: bool = False
    """Take BatchNorm's statistics over all ranks. Needs GPUs and `dist`."""
