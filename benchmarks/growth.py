"""How the cost of loading `sr` patches grows with the data, the workers and the length of a run."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil
import runs
from loading import block_of, ours
from measure import alone, parser_for, race, scratch, spread, table
from photos import sample_photos

from data.select_dataset import define_Dataset
from kairkit.core.cache import cache_size, clear_cache
from kairkit.stream.loaders import TrainLoader

PHOTOS, PHOTO_BYTES, WORKERS, STEPS = 16, 2040 * 1356 * 3, 8, 10_000


def linked(photos: Path, times: int) -> Path:
    """Further names for the same files. The cache goes by path, so each is decoded and kept on its own."""
    (folder := photos.with_name("many")).mkdir()
    originals = sample_photos(photos.with_name("originals"), PHOTOS)  # a new link would change a cached file's key
    for number in range(times):
        for photo in originals.iterdir():
            os.link(photo, folder / f"{number}_{photo.name}")
    return folder


def memory_of_workers(photos: Path) -> Iterator[list[float]]:
    """The bytes in the cache, those that the workers have mapped of it, their shares of those, and each one's own."""
    next(ours(block_of("sr", photos)))  # fills the cache: workers that race to write an entry each keep their own
    block = {**block_of("sr", photos), "dataloader_num_workers": WORKERS}
    with TrainLoader(define_Dataset(block), block, seed=0).steps(1, None) as batches:
        for _ in range(40 * WORKERS):
            next(batches)
        workers = psutil.Process().children()
        maps = [area for worker in workers for area in worker.memory_maps() if area.path.endswith(".array")]
        own = max(worker.memory_full_info().uss for worker in workers)
    yield [len(workers), cache_size(), sum(area.rss for area in maps), sum(area.pss for area in maps), own]


def memory_over_steps(photos: Path) -> Iterator[dict[int, int]]:
    resident = {}

    def note(step: int) -> None:
        if step % (STEPS // 5) == 0 or step == STEPS // 10:
            resident[step] = psutil.Process().memory_info().rss

    changes = {"netG.nb": 3, "netG.nc": 4, "netG.act_mode": "BR", "datasets.train.H_size": 16}
    runs.train(runs.Recipe("denoising/small", changes).on(photos, 2), 1, STEPS - 1, note)
    yield resident


def main() -> None:
    arguments = parser_for(__doc__, ("data", "workers", "steps")).parse_args()
    with scratch() as folder:
        photos = sample_photos(folder / "photos", PHOTOS)
        many = linked(photos, 10)
        if "data" in arguments.only:
            contenders = {
                f"{PHOTOS} photos": partial(ours, block_of("sr", photos)),
                f"{10 * PHOTOS} photos": partial(ours, block_of("sr", many)),
            }
            row = table("More data", "Photos", "Patches per CPU-second")
            for name, seconds in race(contenders, arguments.rounds, threads=1).items():
                row(name, spread(1 / each for each in seconds))
        if "workers" in arguments.only and psutil.LINUX:  # only Linux tells how a page is shared
            clear_cache()
            count, *sizes = alone(partial(memory_of_workers, photos))
            row = table(f"{count} workers, MB", "Cache", "Mapped, summed", "Held in memory", "Private to a worker")
            row(*(spread([size / 1e6]) for size in sizes))
        if "steps" in arguments.only:
            small = sample_photos(folder / "small", PHOTOS, (300, 300))
            resident = alone(partial(memory_over_steps, small))
            row = table("Resident memory at each step, MB", *(f"{step:,}" for step in resident))
            row(*(f"{size / 1e6:.1f}" for size in resident.values()))


if __name__ == "__main__":
    main()
