"""A run's figures on disk: `metrics.jsonl` and TensorBoard's events, each step once."""

import json
import logging
import math
import os
import struct
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from kairkit.core.errors import RunError
from kairkit.core.files import atomic_write, files_in, open_to_append, open_to_read, patiently, user_path

METRICS = "metrics.jsonl"
_FLUSH_SECONDS = 10

logger = logging.getLogger("train")


class Records:
    """Appends to both. Opening drops what a cut-off run recorded after its checkpoint, as those steps come again."""

    def __init__(self, folder: Path, step: int, validated: bool) -> None:
        def stands(at: int, phase: str) -> bool:
            return at < step or (at == step and (validated or phase == "train"))

        self.folder = folder
        self._events: EventsWriter | None = None
        with self._writing():
            patiently(_cut_lines, folder / METRICS, stands)
            for path in files_in(folder):
                if path.match("events.out.tfevents.*.kairkit"):
                    with suppress(OSError):  # curves that show a step twice are no reason not to train
                        patiently(_cut_events, path, stands)
            self._lines = open_to_append(folder / METRICS)
        with self._plotting():
            # tensorboardX's SummaryWriter queues its events, so a kill could lose steps that a checkpoint covers.
            ending = f".{time.time_ns()}.{uuid.uuid4().hex[:4]}.kairkit"
            self._events = patiently(EventsWriter, str(folder / "events"), ending)
            if step:  # a TensorBoard that is already running has read the dropped steps
                self._events.write_event(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))
        self._flushed = time.monotonic()

    def write(self, step: int, phase: str, figures: Mapping[str, float], **only_in_lines: int) -> None:
        with self._writing():
            self._lines.write(to_json({"step": step, "phase": phase, **only_in_lines, **figures}) + "\n")
            self._lines.flush()
        self.plot(step, phase, figures)

    def plot(self, step: int, phase: str, figures: Mapping[str, float]) -> None:
        """For TensorBoard alone."""
        for name, value in figures.items():
            self._event(step, summary.Summary(value=[summary.Summary.Value(tag=f"{phase}/{name}", simple_value=value)]))
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def show(self, step: int, name: str, picture: np.ndarray) -> None:
        self._event(step, summary.image(f"test/{name}", picture, dataformats="HWC"))

    def flush(self) -> None:
        with self._plotting():
            if self._events:
                self._events.flush()
        with self._writing():
            os.fsync(self._lines.fileno())
        self._flushed = time.monotonic()

    def close(self) -> None:
        for file in filter(None, (self._lines, self._events)):
            with suppress(OSError):  # whatever could not be written has been reported
                file.close()

    def _event(self, step: int, content: Any) -> None:
        with self._plotting():
            if self._events:
                self._events.write_event(Event(wall_time=time.time(), step=step, summary=content))

    @contextmanager
    def _plotting(self) -> Iterator[None]:
        """An event may be half written when it is refused, so none can follow it in that file."""
        with self._writing():
            try:
                yield
            except PermissionError as error:
                logger.warning(f"TensorBoard gets no more figures of this start: {error}. {METRICS} has them all.")
                events, self._events = self._events, None
                with suppress(OSError):
                    if events:
                        events.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot write the figures in {error.filename or self.folder}: {error.strerror}.") from error


def validations(folder: Path) -> dict[int, dict[str, float]]:
    """By step, the figures of a run's validations. A line that is still being written is left out."""
    found = {}
    with open_to_read(folder / METRICS) as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):  # a line that is not ours
                if b'"test"' in line and (record := json.loads(line))["phase"] == "test":
                    figures = (name for name in record if name not in ("step", "phase"))
                    found[int(record["step"])] = {name: float(record[name]) for name in figures}
    return found


def last_scores(folder: Path) -> dict[str, float]:
    """The figures of a run's last validation."""
    return next(reversed(validations(folder).values()), {})


def name_for_E(name: str) -> str:
    """`E_psnr` for G's `psnr`, and `test_2/E_psnr` for its `test_2/psnr`."""
    test_set, slash, figure = name.rpartition("/")
    return f"{test_set}{slash}E_{figure}"


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no infinity: that becomes the text "inf", and NaN "nan"."""

    def finite(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: finite(member) for key, member in item.items()}
        if isinstance(item, list | tuple):
            return [finite(member) for member in item]
        return str(item) if isinstance(item, float) and not math.isfinite(item) else item

    try:  # most values need no change, and the walk takes longer than the encoding
        return json.dumps(value, indent=indent, allow_nan=False)
    except (TypeError, ValueError):
        return json.dumps(finite(value), indent=indent)


def write_json(path: str, documents: Sequence[Mapping[str, Any]]) -> None:
    """For `--json`: an object for one, and a list for several."""
    with atomic_write(user_path(path)) as file:
        file.write(to_json(documents if len(documents) > 1 else documents[0], indent=2).encode())


def _cut_lines(path: Path, stands: Callable[[int, str], bool]) -> None:
    if not path.exists():
        return
    with open(path, "r+b") as file:
        end = 0
        for line in file:
            with suppress(ValueError, KeyError, TypeError):  # a line that is not ours stays
                record = json.loads(line)
                if not stands(record["step"], record["phase"]):
                    break
            if line.endswith(b"\n"):
                end += len(line)
        file.truncate(end)


def _cut_events(path: Path, stands: Callable[[int, str], bool]) -> None:
    """A record is its length (8 bytes), a check (4), the event, and another check (4)."""
    with open(path, "r+b") as file:
        end, size = 0, path.stat().st_size
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack("<Q", header[:8])
            if length == 0 or end + length + 16 > size:
                break
            content, check = file.read(length), file.read(4)
            try:
                event = Event.FromString(content)
            except DecodeError:  # a power cut leaves zeros, and TensorBoard reads no further either
                break
            if not any(check):
                break
            if event.summary.value and not stands(event.step, event.summary.value[0].tag.partition("/")[0]):
                break
            end += length + 16
        file.truncate(end)
