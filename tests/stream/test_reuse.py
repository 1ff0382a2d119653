"""`dataloader_reuse`: several patches from each decode, with the stream's promises kept."""

import os
import random
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from data.dataset_dncnn import DatasetDnCNN
from data.select_dataset import define_Dataset
from kairkit.core.errors import InputError
from kairkit.core.seed import seed_generators
from kairkit.stream.loaders import TrainLoader
from kairkit.stream.parcel import pack, unpack
from kairkit.stream.sampler import Position
from kairkit.stream.visits import GROUP, VisitingStream
from tests.data.test_datasets import RESTORATION_TYPES, build, fill, picture
from tests.support.harness import assert_identical, draw_photos
from tests.support.pretend_gpu import pretend_gpu

IMAGES = 2 * GROUP + 6
REUSE = {"datasets.train.dataloader_reuse": 4}


class Counting(DatasetDnCNN):
    """Leaves a file for each decode, in whichever process, and counts the decoded images that are alive."""

    alive = most_alive = 0

    def decode(self, path):
        with open(Path(self.opt["notes"], f"{Path(path).stem}-{os.urandom(8).hex()}"), "x"):
            image = np.array(super().decode(path))
        Counting.alive += 1
        weakref.finalize(image, lambda: setattr(Counting, "alive", Counting.alive - 1))
        return image

    def degrade(self, view, H, L):
        return {**super().degrade(view, H, L), "alive": Counting.alive}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("photos"), (picture(seed, 30, 34) for seed in range(IMAGES)))


@pytest.fixture
def counting(photos, tmp_path):
    return Counting({"phase": "train", "dataroot_H": photos, "H_size": 8, "notes": str(tmp_path)})


def decodes(dataset):
    return Counter(name.split("-")[0] for name in os.listdir(dataset.opt["notes"]))


def batches(dataset, first, last, *, batch=8, reuse=4, workers=0, rank=0, ranks=1, position=None, **options):
    block = {"dataloader_batch_size": batch, "dataloader_reuse": reuse, "dataloader_num_workers": workers * ranks}
    loader = TrainLoader(dataset, block | options, seed=5, world_size=ranks)
    loader.rank = rank
    loader.plan({"total_epoch": None, "total_iter": last}, position)
    with loader.steps(first, last) as loaded:
        return list(loaded)


def joined(parts, key):
    return torch.cat([part[key] for part in parts])


def test_a_pass_uses_every_image_equally_and_mixes_many():
    rng = random.Random(0)
    for _ in range(60):
        images, reuse = rng.choice([1, 2, 31, 32, 33, 64, 65, rng.randint(3, 200)]), rng.randint(2, 9)
        stream = VisitingStream(images, 4, rng.randrange(9), rng.random() < 0.8, reuse=reuse)
        for start in (0, images * reuse):
            indices = [stream.index(sample) for sample in range(start, start + images * reuse)]
            assert Counter(indices) == dict.fromkeys(range(images), reuse)
            mixed = min(images, GROUP // 2)
            assert all(len(set(indices[at : at + mixed])) == mixed for at in range(len(indices) - mixed + 1))


def test_each_pass_has_an_order_of_its_own():
    stream = VisitingStream(100, 4, seed=1, reuse=3)
    first, second = ([stream.index(start + sample) for sample in range(GROUP)] for start in (0, 300))
    assert first != sorted(first) and set(first) != set(second)


def test_the_order_that_stored_runs_depend_on_stays():
    stream = VisitingStream(70, 4, seed=0, shuffle=False, reuse=2)
    groups = [range(32), range(32, 51), range(51, 70), range(32)]
    assert [stream.index(sample) for sample in range(204)] == [image for group in groups for image in [*group] * 2]


def test_a_pool_gives_each_of_its_patches_equally_often(photos):
    pool = build("dnpatch", photos, num_sampled=40, num_patches_per_image=6)
    stream = TrainLoader(pool, {"dataloader_reuse": 4}, seed=0).stream
    indices = [stream.index(sample) for sample in range(3 * 40 * 4)]
    assert Counter(indices) == dict.fromkeys(range(len(pool)), 2)
    assert len({pool.item_of(index) for index in indices[: 20 * 4]}) == 20


@pytest.mark.parametrize("kind", [*RESTORATION_TYPES, "sr pairs", "burst"])
def test_every_patch_dataset_gives_the_samples_that_it_gives_without_keeping(kind, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("data.patch_pool.STEPS_PER_POOL", 3)  # the pool changes in mid-visit
    if kind == "burst":
        dataset = define_Dataset({"dataset_type": kind, "phase": "train", "dataroot": photos, "H_size": 8, "N": 3})
    elif kind == "sr pairs":
        dataset = build("sr", photos, dataroot_L=fill(tmp_path, (picture(seed, 15, 17) for seed in range(IMAGES))))
    else:
        dataset = build(kind, photos, **({"num_sampled": 9} if kind.endswith("patch") else {}))
    loader = TrainLoader(dataset, {"dataloader_batch_size": 8, "dataloader_reuse": 2}, seed=5)
    afresh = [loader[step] for step in range(1, 11)]
    assert_identical(batches(dataset, 1, 10, reuse=2), afresh)
    assert_identical(batches(dataset, 4, 10, reuse=2, workers=2), afresh[3:])


def test_a_sample_depends_on_its_number_alone(photos):
    dataset = build("dncnn", photos)
    whole = joined(batches(dataset, 1, 48, batch=12), "L")  # two passes and a little
    assert torch.equal(joined(batches(dataset, 1, 9, batch=64, workers=3), "L"), whole)
    assert torch.equal(joined(batches(dataset, 30, 48, batch=12, workers=1), "L"), whole[29 * 12 :])
    shares = [batches(dataset, 1, 48, batch=12, workers=2, rank=rank, ranks=3) for rank in range(3)]
    assert torch.equal(joined([share for step in zip(*shares) for share in step], "L"), whole)
    after = Position(step=5, drawn=5 * 7, size=IMAGES, batch_size=7)
    shares = [batches(dataset, 6, 20, workers=2, rank=rank, ranks=2, position=after) for rank in range(2)]
    assert torch.equal(joined([share for step in zip(*shares) for share in step], "L"), whole[35 : 35 + 15 * 8])


def test_spawned_workers_give_the_same_and_what_they_log_is_written_once(tmp_path, caplog):
    dataset = build("dncnn", [str(fill(tmp_path, [picture(0, 9, 9)]))] * 3, survey=False)
    spawned = batches(dataset, 1, 20, workers=2, dataloader_start_method="spawn")
    assert caplog.text.count("padded by mirroring") == 1
    assert_identical(spawned, batches(dataset, 1, 20))


@pytest.mark.parametrize(("workers", "ranks"), [(0, 1), (1, 1), (3, 1), (2, 2)])
def test_an_image_is_decoded_once_in_a_visit(counting, workers, ranks):
    steps = 2 * GROUP * 4 // 8
    images = Counting({**counting.opt, "dataroot_H": counting.paths_H[: 2 * GROUP]})
    for rank in range(ranks):
        batches(images, 1, steps, workers=workers, rank=rank, ranks=ranks)
    assert decodes(images) == dict.fromkeys((Path(path).stem for path in images.paths_H), 1)


def test_a_resume_decodes_only_the_open_visits(counting):
    batches(counting, 10**7 * IMAGES + 1, 10**7 * IMAGES + 8, workers=2)
    assert sum(decodes(counting).values()) == GROUP


@pytest.mark.parametrize(("workers", "bound"), [(0, GROUP), (1, 2 * GROUP)])
def test_the_images_in_memory_are_bounded(counting, monkeypatch, workers, bound):
    monkeypatch.setattr(Counting, "alive", 0)
    many = Counting({**counting.opt, "dataroot_H": counting.paths_H * 3})
    assert 0.9 * bound < joined(batches(many, 1, 3 * IMAGES * 4 // 8, workers=workers), "alive").max() <= bound


def test_workers_decode_the_next_group_bit_by_bit(counting, monkeypatch):
    monkeypatch.setattr(Counting, "alive", 0)
    many = Counting({**counting.opt, "dataroot_H": counting.paths_H * 3})
    alive = joined(batches(many, 1, 3 * GROUP * 8 // 8, reuse=8, workers=1), "alive")
    second_group = alive[GROUP * 8 : 2 * GROUP * 8]
    assert second_group.tolist() == [GROUP + sample // 8 for sample in range(GROUP * 8)]


def test_a_sample_cannot_change_the_kept_image(counting):
    class Scribbling(Counting):
        def make_sample(self, item, images):
            images[0][:] = 0

    with pytest.raises(ValueError, match="read-only"):
        batches(Scribbling(counting.opt), 1, 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_file_stops_the_run_at_its_own_step_or_is_skipped(photos, tmp_path, workers, caplog):
    (tmp_path / "bad.png").write_bytes((photos / "0.png").read_bytes()[:900])
    roots = [*map(str, sorted(photos.iterdir())[:40]), str(tmp_path / "bad.png")]
    options = {"dataloader_batch_size": 4, "dataloader_reuse": 4, "dataloader_shuffle": False}
    loader, steps = TrainLoader(build("dncnn", roots), options | {"dataloader_num_workers": workers}, seed=0), []
    with pytest.raises(InputError, match=r"bad\.png"), loader.steps(1, None) as loaded:
        steps.extend(loaded)
    assert len(steps) == (21 * 4 + 19) // 4

    skipping = build("dncnn", roots, skip_unreadable=True)
    loaded = batches(skipping, 1, 60, workers=workers)
    assert caplog.text.count("Skipped: ") == 1
    assert_identical(loaded[20:], batches(skipping, 21, 60))


def test_a_collate_of_the_datasets_own_is_seeded_and_knows_its_step(photos):
    class Mixing(DatasetDnCNN):
        def set_step(self, seed, step):
            self.step = step

        def collate(self, samples):
            return {"L": torch.stack([sample["L"] for sample in samples]) * torch.rand(()), "step": self.step}

    dataset = Mixing({"phase": "train", "dataroot_H": photos, "H_size": 8})
    alone = batches(dataset, 1, 9)
    assert [batch["step"] for batch in alone] == list(range(1, 10))
    assert_identical(batches(dataset, 1, 9, workers=2), alone)


def test_a_parcel_keeps_every_kind_of_value():
    seed_generators(0)
    tensors = [torch.rand(2, 3), torch.rand(3, 2).T, torch.rand(()), torch.rand(2, 3).bfloat16(), torch.empty(0, 4)]
    value = {7: {"a": tensors, "b": (torch.arange(3), "name", None, 2.5), "c": torch.rand(2, 3) > 0.5}}
    assert_identical(unpack(pack(value)), value)
    assert len(pack(value).stacks) == 6


def test_a_run_resumes_exactly_with_other_workers(project):
    draw_photos(project.folder / "train", GROUP + 5)
    changes = REUSE | {"train.total_iter": 30, "train.checkpoint_test": 0, "train.checkpoint_save": 0}
    assert "a pass over the images takes 25 steps" in project.train(changes | {"task": "whole"}).ok().text
    short = project.train(changes | {"train.total_iter": 7, "datasets.train.dataloader_num_workers": 2}).ok()
    assert "visits at most 19 of the 37 images" in short.text
    assert "visits at most" not in project.train(changes).ok().text
    project.assert_same_run(30)
    project.train(changes | {"task": "plain", "datasets.train.dataloader_reuse": 1}).ok()
    assert project.metrics("train", "plain")[-1] != project.metrics("train")[-1]


def test_an_epoch_keeps_its_length(project):
    lengths = {"train.total_iter": None, "train.total_epoch": 6, "train.checkpoint_test": 0}
    project.train(lengths | {"task": "plain"}).ok()
    project.train(lengths | REUSE).ok()
    assert project.saved_steps() == project.saved_steps("plain")


def test_a_gpu_gets_pinned_batches(project):
    with pretend_gpu() as gpu:
        project.train(REUSE | {"gpu_ids": [0], "train.checkpoint_test": 0}).ok()
    assert True in gpu.pinned


def test_a_test_set_says_that_it_has_no_use_for_it(project):
    assert "does nothing in a test set" in project.train({"datasets.test.dataloader_reuse": 4}).ok().text


@pytest.mark.parametrize("claim", ["", "    cuts_patches = True\n"])
def test_other_datasets_and_values_are_refused(project, claim):
    project.write("own.py", "class Own(list):\n    def __init__(self, opt):\n        self += [{}]\n" + claim)
    project.train(REUSE | {"datasets.train.dataset_type": "own.py:Own"}).refused("dataloader_reuse", "cut patches")
    project.train({"datasets.train.dataloader_reuse": 0}).refused("dataloader_reuse")
