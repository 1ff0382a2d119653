"""The restoration tasks, through the commands, with the weights and folders that users bring."""

import pytest
import torch

from kairkit.media.imageio import read_image, write_image
from tests.run.test_training_golden import build
from tests.support.harness import assert_identical, draw_photos
from tests.support.setups import GAN, SETUPS
from tests.support.tiny_networks import tiny_network, tiny_section


@pytest.mark.parametrize("task", ["plain2", "plain4", "gan"])
def test_each_task_resumes_exactly_in_bf16_with_accumulation(project, task):
    setup = {**SETUPS[task], "train.precision": "bf16", "train.accumulation_steps": 2, "train.total_iter": 4}
    project.train({**setup, "task": "whole"}).ok()
    project.train({**setup, "train.total_iter": 3}).ok()
    project.train(setup).ok()
    project.assert_same_run(4)
    assert not any(record.get("skipped") for record in project.metrics("train"))


def test_a_gan_applies_the_options_that_kairs_ignores_and_says_so(project):
    setup = {**GAN, "train.total_iter": 2}
    assert "Unlike in KAIR" not in project.train({**setup, "task": "whole"}).ok().text
    assert "take effect: G_optimizer_wd." in project.train({**setup, "train.G_optimizer_wd": 10}).ok().text
    assert not torch.equal(*(project.load("2_G.pth", task)["model.0.weight"] for task in ("run", "whole")))
    assert "drops a GAN's pixel loss" in project.train({**setup, "train.G_lossfn_weight": -1}, "--check").ok().text


def test_x2_swinir_weights_of_another_patch_size_start_an_x4_run(project):
    source = tiny_network("swinir", in_chans=1, img_size=16).state_dict()
    torch.save({"params": source}, project.folder / "x2.pth")
    section = tiny_section("swinir", in_chans=1)
    project.replace(netG={key: section[key] for key in section.keys() - {"nc", "nb", "nf", "gc", "base_nc", "scale"}})
    setup = {f"datasets.{name}.dataset_type": "sr" for name in ("train", "test")}
    setup |= {"scale": 4, "path.pretrained_netG": "x2.pth", "train.total_iter": 1, "train.G_optimizer_lr": 0}

    project.train({**setup, "scale": 2}, "--check").ok()
    project.train(setup).refused("x2.pth", "upsample.0.weight", "train.G_param_strict")
    assert (
        "upsample.0.weight is 4x8x3x3 in the file" in project.train({**setup, "train.G_param_strict": False}).ok().text
    )
    shared = [key for key in source if not key.startswith("upsample") and not key.endswith("attn_mask")]
    assert_identical(*({key: state[key] for key in shared} for state in (project.load("1_G.pth"), source)))


def test_validation_in_tiles_scores_as_the_whole_image(project):
    project.train({"task": "whole"}).ok()
    project.train({"test.tile": 16}).ok()
    assert project.metrics("test")[-1] == pytest.approx(project.metrics("test", "whole")[-1], abs=1e-3)
    project.train({"task": "no_overlap", "test.tile": 16, "test.tile_overlap": 0}).ok()
    assert project.metrics("test", "no_overlap")[-1]["psnr"] != project.metrics("test", "whole")[-1]["psnr"]


def test_pairs_in_one_folder_train_as_those_in_two(project):
    noisy = draw_photos(project.folder / "noisy", 5, seed=2)
    for index in range(5):
        for folder, name in ((project.folder / "train", "GT_SRGB_010.PNG"), (noisy, "NOISY_SRGB_010.PNG")):
            write_image(project.folder / "scenes" / str(index) / name, read_image(folder / f"{index}.png"))
    for task, H, L in (("whole", "train", "noisy"), ("run", "scenes", "scenes")):
        project.train(
            {"task": task, "datasets.train": {"dataset_type": "plain", "dataroot_H": H, "dataroot_L": L}}
        ).ok()
    project.assert_same_run(8)


def test_a_run_inside_its_training_folder_never_trains_on_its_own_pictures(project):
    project.train({"task": "whole"}).ok()
    project.train({"path.root": "train/runs", "train.total_iter": 4}).ok()
    project.train({"path.root": "train/runs"}).ok()
    (project.folder / "train/runs/run").rename(project.run())
    project.assert_same_run(8)


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        ({"gan_type": "hinge"}, [1, 0.25, 0.5]),
        ({"gan_type": "lsgan", "gan_real_label": 2, "gan_fake_label": -1}, [11, 2, 2]),
        ({"gan_type": "hinge", "gan_relativistic": "all"}, [4, 0, 0]),
        ({"gan_type": "lsgan", "gan_relativistic": "all"}, [14.5, 3, 5.5]),
        ({"gan_type": "lsgan", "gan_relativistic": "batch"}, [13.5, 2.5, 5]),
    ],
)
def test_the_adversarial_terms(tmp_path, train, expected):
    """G's term, and D's for real and for fake images."""
    train = {**train, "D_lossfn_weight": 1, "G_lossfn_weight": 0}
    model = build(tmp_path, {"model": "gan", "netG": {"net_type": "dncnn", "nb": 2}, "netD": {}, "train": train})
    model.define_loss()
    model.netD, model.H = torch.nn.Identity(), torch.tensor([[0.0, 2], [2, 4]])
    model.E = torch.tensor([[-3.0, -1], [-1, 1]])
    assert [*model.generator_losses().values(), *model.discriminator_losses().values()] == pytest.approx(expected)
