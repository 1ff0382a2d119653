"""All that differs between a CPU, an NVIDIA GPU and Apple's GPU."""

import os
import platform
import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kairkit.core.settings import EXACT_FLOAT32


class Stopwatch:
    """Adds up the time for which the device stands idle between `start` and `stop`, where the host gives it no work."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def start(self) -> None:
        self._started: Any = time.perf_counter()

    def stop(self) -> None:
        self._seconds += time.perf_counter() - self._started

    def seconds(self) -> float:
        return self._seconds


class CudaStopwatch(Stopwatch):
    """By the GPU's own clock, since it may be busy with earlier steps. A span counts once the GPU has got past it."""

    def __init__(self) -> None:
        super().__init__()
        self._spans: deque[tuple[Any, Any]] = deque()

    def start(self) -> None:
        self._started = self._mark()

    def stop(self) -> None:
        self._spans.append((self._started, self._mark()))
        self.seconds()

    def seconds(self) -> float:
        while self._spans and self._spans[0][1].query():
            start, stop = self._spans.popleft()
            self._seconds += start.elapsed_time(stop) / 1000
        return self._seconds

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


class Backend:
    """A CPU. The other kinds state where they differ from it."""

    is_gpu = False
    has_float64 = True
    fuses_optimizers = True
    takes_channels_last = True
    copies_ahead = False
    """Whether batches lie in pinned memory, and are copied without waiting for the device."""
    runs_ahead = False
    """Whether the host goes on to the next step before it knows if this one was finite."""
    stopwatch = Stopwatch
    head_multiple = 1
    """Fused attention takes only heads whose width is a multiple of this."""
    most_heads: int | None = None
    """Of one call of fused attention."""

    def name(self, device: torch.device) -> str:
        return str(device)

    def prepare(self, device: torch.device, *, fast: bool, deterministic: bool) -> None:
        """Make the process's settings for a run."""

    def scoring(self) -> AbstractContextManager[None]:
        """Whatever `prepare` chose, inside this block float32 is exact, and no kernel is tuned for an image's size."""
        return nullcontext()

    def seed(self, seed: int) -> None:
        """Seed the generators that the device has of its own."""

    def fastest_precision(self) -> str:
        """Half precision only where the hardware has it: emulated, it is slower than float32."""
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"

    def memory(self, device: torch.device) -> int:
        """Total bytes rather than free ones, so that what depends on them is the same from run to run."""
        sizes = []
        with suppress(AttributeError, ValueError, OSError):
            sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        for container_limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
            with suppress(ValueError, OSError):
                sizes.append(int(Path(container_limit).read_text()))
        return min(sizes, default=16 << 30)  # Windows offers neither

    def synchronize(self, device: torch.device) -> None:
        """Wait until the device has done all that it was given."""

    def peak_allocated(self, device: torch.device, run: Callable[[], object]) -> int | None:
        """The most bytes that `run` takes beyond those in use before. None where the allocator keeps no peak."""
        return None

    def arithmetic(self, device: torch.device) -> tuple[object, ...]:
        """What may change the last bits of a result under `scoring`, besides torch's version."""
        return torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()


class Cuda(Backend):
    is_gpu = copies_ahead = runs_ahead = True
    stopwatch = CudaStopwatch
    head_multiple = 8
    most_heads = 65_535  # they are an axis of the kernel's grid

    def name(self, device: torch.device) -> str:
        return f"{device} ({torch.cuda.get_device_name(device)})"

    def prepare(self, device: torch.device, *, fast: bool, deterministic: bool) -> None:
        torch.cuda.set_device(device)
        if fast:
            torch.set_float32_matmul_precision("high")
            torch.backends.cudnn.benchmark = not deterministic
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)

    def scoring(self) -> AbstractContextManager[None]:
        return EXACT_FLOAT32

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed_all(seed)

    def fastest_precision(self) -> str:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"

    def memory(self, device: torch.device) -> int:
        return torch.cuda.get_device_properties(device).total_memory

    def synchronize(self, device: torch.device) -> None:
        torch.cuda.synchronize(device)

    def peak_allocated(self, device: torch.device, run: Callable[[], object]) -> int | None:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before

    def arithmetic(self, device: torch.device) -> tuple[object, ...]:
        return torch.cuda.get_device_name(device), torch.are_deterministic_algorithms_enabled()


class Mps(Backend):
    """Only its plainest paths. A copy that is not waited for, for one, may read memory that was freed meanwhile."""

    is_gpu = True
    has_float64 = fuses_optimizers = takes_channels_last = False

    def prepare(self, device: torch.device, *, fast: bool, deterministic: bool) -> None:
        if deterministic:
            torch.use_deterministic_algorithms(True, warn_only=True)

    def seed(self, seed: int) -> None:
        torch.mps.manual_seed(seed)

    def fastest_precision(self) -> str:
        return "fp32"

    def memory(self, device: torch.device) -> int:
        return torch.mps.recommended_max_memory()

    def synchronize(self, device: torch.device) -> None:
        torch.mps.synchronize()

    def arithmetic(self, device: torch.device) -> tuple[object, ...]:
        return "mps", platform.platform()


BACKENDS = {"cpu": Backend(), "cuda": Cuda(), "mps": Mps()}


def backend_of(device: torch.device) -> Backend:
    return BACKENDS.get(device.type, BACKENDS["cpu"])


def processor_name() -> str:
    """The CPU's model, where the system tells it. On Linux and macOS, `platform` knows only the architecture."""
    with suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text("utf-8"), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting, where that is safe. A batch's Python floats are float64, which not every device has."""
    if tensor.device == device:
        return tensor
    backend = backend_of(device)
    if tensor.dtype == torch.float64 and not backend.has_float64:
        tensor = tensor.float()
    return tensor.to(device, non_blocking=backend.copies_ahead)
