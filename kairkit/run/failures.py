"""Failures with a known cause and cure, as one message."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from kairkit.core.errors import RunError

# Failures from deep inside torch, recognised by their text, and the option that mends each.
_KNOWN_FAILURES = {
    r"shared memory|/torch_\w+|Bus error|shm": (
        "The data workers ran out of shared memory. Lower datasets.train.dataloader_num_workers (0 needs none), "
        "or enlarge /dev/shm (docker run --shm-size)."
    ),
    r"DataLoader worker .*(killed|exited)": (
        "A data worker died, most often for lack of memory. Lower datasets.train.dataloader_num_workers, "
        "or set it to 0 to see the cause."
    ),
    r"out of memory|can't allocate memory|not enough memory|^MemoryError": (
        "Out of memory. In training, raise train.accumulation_steps (the batch stays the same) or lower "
        "datasets.train.dataloader_batch_size or H_size. In testing, set test.tile."
    ),
    r"Expected to have finished reduction": (
        'Some parameters got no gradient. Freeze them, or set "find_unused_parameters": true.'
    ),
    r"Connection (closed|reset) by peer|Broken pipe.*gloo|gloo.*Broken pipe": (
        "Another process of this run has ended. The same command resumes from the last checkpoint."
    ),
}


@contextmanager
def failures_explained() -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except (RuntimeError, MemoryError, OSError) as error:
        text = f"{'MemoryError' if isinstance(error, MemoryError) else ''} {error} {error.__cause__ or ''}".strip()
        advice = next((advice for pattern, advice in _KNOWN_FAILURES.items() if re.search(pattern, text)), None)
        if advice is None:
            raise
        raise RunError(f"{advice}\n({str(error).strip().rpartition(chr(10))[2][:300]})") from error
