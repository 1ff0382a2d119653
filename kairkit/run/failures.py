"""Failures with a known cause and cure, as one message.

Each is told by its type or, where torch gives it none, by the code that raised it. A word in a text says nothing: it
may be part of a file's name.
"""

import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from kairkit.core.errors import InputError, RunError, is_out_of_memory, raised_by

_OUT_OF_MEMORY = (
    "Out of memory. In training, raise train.accumulation_steps (the batch stays the same) or lower "
    "datasets.train.dataloader_batch_size or H_size. In testing, set test.tile."
)
_ONE_VALUE = (
    "A normalisation layer got a single value for each channel, so it has no statistics. Raise "
    "datasets.train.dataloader_batch_size or the image size, or lower train.accumulation_steps or the number of "
    "processes: each micro-batch on each process needs two samples."
)
_TOO_LARGE = (
    "The optimiser's step does not fit into a float. Lower its rate or its decay, such as train.G_optimizer_lr."
)
_NO_GRADIENT = 'Some parameters got no gradient. Freeze them, or set "find_unused_parameters": true.'
_RANK_ENDED = (
    "Another process of this run has ended, or does not answer. The same command resumes from the last checkpoint."
)
# gloo may also fail inside a backward pass, and names its own source file first.
_GLOO_LOST_PEER = re.compile(
    r"\[[^\]]*gloo[/\\]transport[^\]]*\].*(Connection (closed|reset) by peer|Broken pipe|Timed out waiting)"
)


@contextmanager
def failures_explained() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        if (known := _explain(error)) is None:
            raise
        detail = str(error).strip().rpartition("\n")[2][:300]
        raise known[0](f"{known[1]}\n({detail})" if detail else known[1]) from error


def _explain(error: Exception) -> tuple[type[Exception], str] | None:
    if is_out_of_memory(error):
        return RunError, _OUT_OF_MEMORY
    if isinstance(error, PermissionError) and error.filename:
        return RunError, f"Cannot use {error.filename}. Close the program that holds it, or check its permissions."
    if "torch" not in sys.modules:
        return None
    import torch.distributed as dist

    from kairkit.stream.workers import advice_on_workers

    source, text = raised_by(error), str(error)
    if isinstance(error, KeyError) and (lack := _lack_in_batch(error)):
        return InputError, lack
    if advice := advice_on_workers(error):
        return RunError, advice
    if source in ("torch.nn.functional:_verify_batch_size", "torch.nn.functional:_verify_spatial_size"):
        return InputError, _ONE_VALUE
    if source.startswith(("torch.optim.", "kairkit.optim.")) and text.startswith("value cannot be converted"):
        return InputError, _TOO_LARGE
    if source.startswith("torch.nn.parallel.") and text.startswith("Expected to have finished reduction"):
        return RunError, _NO_GRADIENT
    if isinstance(error, getattr(dist, "DistNetworkError", ())) and dist.is_initialized():
        return RunError, _RANK_ENDED
    return (RunError, _RANK_ENDED) if isinstance(error, RuntimeError) and _GLOO_LOST_PEER.match(text) else None


def _lack_in_batch(error: KeyError) -> str | None:
    """If a task has asked its batch for an entry that the dataset does not give."""
    from kairkit.core.nested import describe_batch

    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    file, batch = frame.f_code.co_filename, getattr(frame.f_locals.get("self"), "__dict__", {}).get("batch")
    if not isinstance(batch, dict) or f"batch[{error}]" not in linecache.getline(file, line).replace('"', "'"):
        return None
    return f"{file}, line {line}: the batch has no {error}. This dataset_type gives {describe_batch(batch)}."
