"""`dataloader_reuse`: several patches from each decode of an image.

A visit is the samples that one image gives in a row. A group of visits is open at a time, and they take turns:

    sample  0 1 2 ... 31 | 32 33 34 ... 63 | ... | the next group
    visit   0 1 2 ... 31 |  0  1  2 ... 31 | ... | 32 33 34 ... 63

Each visit belongs to one worker, which keeps its image. The training process puts the workers' samples in order.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from kairkit.stream.parcel import Parcel, pack, unpack
from kairkit.stream.sampler import Stream
from kairkit.stream.workers import attempt

GROUP = 32
"""Visits open at a time. The samples of stored runs depend on it."""

_SAMPLES_IN_A_JOB = 32  # enough to make the sending cheap, and for the jobs done ahead to bridge a decode


class PatchDataset(Protocol):
    indices_per_image: int
    """So many indices in a row are cut from the same image."""

    def keep_decoded(self, indices: Iterable[int]) -> None: ...
    def decode_ahead(self, index: int) -> None: ...


@dataclass
class VisitingStream(Stream):
    """Visits are numbered from 0, like samples. A pass visits every image once, and so lasts `reuse` epochs."""

    reuse: int = 1
    indices_per_image: int = 1
    _images: Stream = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._images = Stream(self.size // self.indices_per_image, 1, self.seed, self.shuffle)

    @property
    def n_images(self) -> int:
        return self._images.size

    def group(self, sample: int) -> range:
        """The visits that are open at a sample. A pass's last two groups share evenly, so that neither is tiny."""
        done, place = divmod(sample // self.reuse, self.n_images)
        tail = max(math.ceil(self.n_images / GROUP) - 2, 0) * GROUP
        middle = (tail + self.n_images + 1) // 2 if self.n_images > GROUP else self.n_images
        if place < tail:
            start = place - place % GROUP
            stop = start + GROUP
        else:
            start, stop = (tail, middle) if place < middle else (middle, self.n_images)
        return range(done * self.n_images + start, done * self.n_images + stop)

    def samples_of(self, group: range) -> range:
        return range(group.start * self.reuse, group.stop * self.reuse)

    def visit(self, sample: int, group: range) -> int:
        return group[(sample - group.start * self.reuse) % len(group)]

    def first_index(self, visit: int) -> int:
        return self._images.index(visit) * self.indices_per_image

    def index(self, sample: int) -> int:
        group = self.group(sample)
        visit, turn = self.visit(sample, group), (sample - group.start * self.reuse) // len(group)
        # An image's next visit goes on through its indices from where this one ends.
        return self.first_index(visit) + (visit // self.n_images * self.reuse + turn) % self.indices_per_image


class _Duty(NamedTuple):
    """A worker's part in a group."""

    group: range
    samples: range
    """The group's, as far as they lie in the run."""
    visits: set[int]
    upcoming: list[int]
    """An index for each of its visits in the next group."""
    kept: list[int]
    """Those, and one for each of `visits`."""


@dataclass
class Visitor:
    """Makes a rank's samples for `steps`. Each worker does its `jobs` on a copy of its own."""

    dataset: PatchDataset
    stream: VisitingStream
    steps: range
    begin_step: Callable[[int], range]
    make_sample: Callable[[int], Any]
    rank: int
    world_size: int
    workers: int
    _duty: _Duty | None = None
    _decoded_ahead: int = 0

    @property
    def steps_in_a_job(self) -> int:
        return self.workers * math.ceil(_SAMPLES_IN_A_JOB * self.world_size / self.stream.batch_size) or 1

    @property
    def jobs_in_a_group(self) -> int:
        steps = len(self.stream.samples_of(self.stream.group(0))) / self.stream.batch_size
        return math.ceil(steps / self.steps_in_a_job) * (self.workers or 1)

    def jobs(self) -> Iterator[tuple[range, int]]:
        """For a few steps at a time, one for each worker in turn."""
        for start in range(0, len(self.steps), self.steps_in_a_job):
            for worker in range(self.workers or 1):
                yield self.steps[start : start + self.steps_in_a_job], worker

    def work(self, job: tuple[range, int]) -> Parcel | dict[int, Any]:
        made = dict(self._samples(*job))
        return pack(made) if self.workers else made

    def gather(self, parts: Iterator[Any]) -> Iterator[tuple[int, list[Any]]]:
        """Each step with its samples, from the results of all `jobs`."""
        arrived: dict[int, Any] = {}
        for step in self.steps:
            samples = []
            for number in self.stream.samples(step, self.rank, self.world_size):
                while number not in arrived:
                    arrived |= unpack(next(parts)) if self.workers else next(parts)
                samples.append(arrived.pop(number))
                if isinstance(samples[-1], Exception):
                    raise samples[-1]
            yield step, samples

    def _samples(self, steps: range, worker: int) -> Iterator[tuple[int, Any]]:
        """Those of this worker's visits, by number. A failure takes its sample's place, to be raised at its step."""
        for step in steps:
            kept_for = None  # a new step may give the indices other images
            for number in self.begin_step(step):
                if self._duty is None or number not in self._duty.samples:
                    self._duty, self._decoded_ahead = self._duty_at(number, worker), 0
                duty = self._duty
                if duty is not kept_for:
                    self.dataset.keep_decoded((kept_for := duty).kept)
                if self.stream.visit(number, duty.group) in duty.visits:
                    yield number, (sample := attempt(self.make_sample, number))
                    if isinstance(sample, Exception):
                        return
                self._decode_ahead(duty, number)

    def _decode_ahead(self, duty: _Duty, sample: int) -> None:
        """The next group's images, spread over this one's samples. All at its start would stall the run."""
        due = len(duty.upcoming) * (sample + 1 - duty.samples.start) // len(duty.samples)
        for index in duty.upcoming[self._decoded_ahead : due]:
            self.dataset.decode_ahead(index)
        self._decoded_ahead = due

    def _duty_at(self, sample: int, worker: int) -> _Duty:
        group = self.stream.group(sample)
        following = self.stream.group(self.stream.samples_of(group).stop)
        visits = self._visits_of(worker, group)
        # Without workers, nothing is gained by decoding early.
        upcoming = list(map(self.stream.first_index, self._visits_of(worker, following))) if self.workers else []
        kept = [*map(self.stream.first_index, visits), *upcoming]
        return _Duty(group, self._in_run(group), set(visits), upcoming, kept)

    def _visits_of(self, worker: int, group: range) -> list[int]:
        """The visits that this rank has samples of, dealt out among its workers."""
        stream, share = self.stream, self.stream.batch_size // self.world_size
        period = self._in_run(group)[: math.lcm(stream.batch_size, len(group))]
        ours = (sample for sample in period if (sample - stream.offset) // share % self.world_size == self.rank)
        return sorted({stream.visit(sample, group) for sample in ours})[worker :: self.workers or 1]

    def _in_run(self, group: range) -> range:
        samples = self.stream.samples_of(group)
        first, last = (self.stream.samples(self.steps[end]) for end in (0, -1))
        return range(max(samples.start, first.start), min(samples.stop, last.stop))
