"""The burst denoiser: its data, what may and may not reach each output, and its commands."""

import numpy as np
import pytest
import torch

from data.select_dataset import define_Dataset
from kairkit.core.errors import InputError
from kairkit.core.seed import seed_generators
from kairkit.media.imageio import read_image, write_image
from models.network_burst import DenoisingBlock
from models.network_encoder import Encoder
from tests.support.contrastive_parts import CONVNET, OPTIONS, class_project, under
from tests.support.harness import Project, assert_identical, draw_photos

AGGREGATIONS = [("id", "full"), ("mean", "h"), ("mean", "skip"), ("mean", "full")]
REAL = {
    f"datasets.{name}.{k}": v for name in ("train", "test") for k, v in [("noise_type", "real"), ("dataroot", "shots")]
}


@pytest.fixture
def project(tmp_path):
    made = class_project(tmp_path, "burst")
    yield made
    made.close()


def block(fxn="mean", kind="full"):
    torch.manual_seed(0)
    network = DenoisingBlock(CONVNET, (8, 8, 8), fxn, kind).double().eval()
    network.decoder.tail.reset_parameters()  # at zero it would hide all that the decoder sees
    return network


def bursts(root, phase="test", **options):
    return define_Dataset({"dataset_type": "burst", "dataroot": str(root), "phase": phase, **options})


def draw_bursts(folder, frames=4):
    """Two scenes under `shots`, and their clean images under `clean`."""
    rng = np.random.default_rng(0)
    for path in sorted(draw_photos(folder / "clean", 2, (19, 23)).iterdir()):
        for frame in range(frames):
            noisy = read_image(path) + rng.normal(0, 20, (19, 23, 3))
            write_image(folder / "shots" / path.stem / f"{frame}.png", noisy.clip(0, 255).astype(np.uint8))
    return folder / "shots"


@pytest.mark.parametrize(("fxn", "kind"), AGGREGATIONS)
@pytest.mark.parametrize("blind", [False, True])
def test_a_frame_reaches_neither_another_scene_nor_the_image_whose_target_it_is(fxn, kind, blind):
    network, frames = block(fxn, kind), torch.rand(2, 4, 3, 9, 14, dtype=torch.float64)
    changed = frames.clone()
    changed[0, 1] = torch.rand(3, 9, 14)
    before, after = (network(burst, blind)["images"] for burst in (frames, changed))
    shared = fxn == "mean"
    assert before.shape == frames.shape
    assert (before != after).flatten(2).any(2).tolist() == [[shared, True, shared and not blind, shared], [False] * 4]


def test_the_full_mean_gives_equal_images_in_any_order_and_the_other_types_differ():
    frames = torch.rand(2, 3, 3, 8, 8, dtype=torch.float64)
    *others, full = images = [block(*aggregation)(frames)["images"] for aggregation in AGGREGATIONS]
    torch.testing.assert_close(block()(frames[:, [2, 0, 1]])["images"], full[:, :1].expand_as(full))
    # The third frame's blind image, made without the shortcut for equal encodings, is that of the other frames.
    torch.testing.assert_close(block()(frames, blind=True)["images"][:, 2], block()(frames[:, [0, 2]])["images"][:, 0])
    assert not any(torch.allclose(other[:, 0], other[:, 1], atol=1e-9, rtol=0) for other in others)
    assert len({image.sum().item() for image in images}) == 4


@pytest.mark.parametrize(
    ("options", "deviation"),
    [({"sigma": 25}, 25 / 255), ({"noise_type": "ll", "photons": 20, "read_noise": 1}, (0.2 * 20 + 1) ** 0.5 / 20)],
)
def test_noise_is_unbiased_independent_and_fixed_in_testing(tmp_path, options, deviation):
    for name in "ab":
        write_image(tmp_path / f"{name}.png", np.full((100, 100, 3), 51, np.uint8))
    dataset = bursts(tmp_path, **options)
    noise = torch.cat([sample["L"] - sample["H"] for sample in (dataset[0], dataset[1])]).flatten(1)
    assert noise.mean().abs() < 0.002 and dataset[0]["L"].min() < 0
    torch.testing.assert_close(noise.cov() / deviation**2, torch.eye(4), atol=0.03, rtol=0)
    assert torch.equal(dataset[0]["L"], dataset[0]["L"])
    training = bursts(tmp_path, "train", **options)
    assert not torch.equal(training[0]["L"], training[0]["L"])


def test_each_burst_draws_one_level_from_the_range(tmp_path):
    dataset = bursts(draw_photos(tmp_path, 1), "train", noise_type="msg", sigma_range=[10, 40])
    seed_generators(0)
    levels = torch.stack([255 * (s["L"] - s["H"]).flatten(1).std(1) for s in (dataset[0] for _ in range(100))])
    assert 9 < levels.min() < 13 and 37 < levels.max() < 43
    torch.testing.assert_close(levels[:, 0], levels[:, 1], rtol=0.1, atol=0)


def test_real_frames_are_distinct_and_cut_alike(tmp_path):
    dataset = bursts(draw_bursts(tmp_path), "train", noise_type="real", dataroot_H=str(tmp_path / "clean"), H_size=12)
    seed_generators(0)
    for sample in (dataset[index % 2] for index in range(20)):
        assert sample["L"].shape == (2, 3, 12, 12) and not torch.equal(*sample["L"])
        assert (sample["L"] - sample["H"]).std() < 23 / 255


def test_faulty_bursts_are_named(tmp_path):
    shots = draw_bursts(tmp_path)
    for options, words in [
        ({"N": 5}, "fewer than N = 5"),
        ({"H_size": 20}, "Lower H_size"),
        ({"dataroot_H": str(tmp_path / "clean" / "0.png")}, "named after the scene 1"),
        ({"dataroot_H": str(shots)}, "no two"),
        ({"dataroot_H": str(shots), "noise_type": "g"}, "goes with"),
        ({"sigma_range": [9, 1]}, "lowest"),
    ]:
        with pytest.raises(InputError, match=words):
            bursts(shots, "train", **{"noise_type": "real", "H_size": 12, **options})
    write_image(shots / "1" / "9.png", np.zeros((19, 24, 3), np.uint8))
    with pytest.raises(InputError, match=r"9\.png measures 24 x 19"):
        bursts(shots, noise_type="real")


@pytest.mark.parametrize("target", ["noisy", "clean"])
def test_training_beats_the_mean_of_the_burst(project, target):
    changes = {"netG.backbone.frozen": True, "netG.widths": [12], "train.target": target, "train.total_iter": 60}
    project.train({**changes, "train.checkpoint_save": 0, "train.checkpoint_test": 60}).ok()
    scores = project.scores(changes)["mean"]
    assert scores["mean_psnr"] - scores["noisy_psnr"] == pytest.approx(10 * np.log10(3), abs=0.3)
    assert scores["psnr"] > scores["mean_psnr"] + 1


@pytest.mark.parametrize("prefixes", [("backbone.", "projector."), ("encoder.", "projector.projector.")])
def test_encoder_and_projector_are_loaded_and_stay_bit_identical(project, prefixes):
    encoder = Encoder(CONVNET, [8, 5], "batchnorm")
    encoder(torch.rand(4, 3, 8, 8))
    parts = dict(zip(prefixes, (encoder.backbone.state_dict(), encoder.projector.state_dict())))
    torch.save({p + k: v for p, part in parts.items() for k, v in part.items()}, project.folder / "simclr.tar")
    changes = {"path.backbone_init_from": "simclr.tar", "netG.backbone.frozen": True}
    changes |= {"netG.projector": [8, 5], "netG.projector_style": "batchnorm"}
    project.train({**changes, "task": "other", "netG.projector": [8, 6]}).refused("netG.projector")
    project.train(changes).ok()
    trained = project.load("4_G.pth")
    assert_identical([under("backbone.", trained), under("projector.", trained)], list(parts.values()))


def test_all_parts_train_afresh_with_both_contrastive_terms_on_two_ranks(project):
    changes = {"netG.projector": [8, 5], "train.contrastive_weight": 0.1, "train.img_loss_type": "simclr"}
    project.train_on_ranks(2, changes)
    before, after = project.load("2_G.pth"), project.load("4_G.pth")
    assert not any(torch.equal(before[key], after[key]) for key in before)
    assert project.metrics("train")[-1]["contrastive_loss"] > 0


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"path.backbone_init_from": "runs/none"}, "path.backbone_init_from: runs/none does not exist"),
        ({"path.backbone_init_from": "train"}, "holds no checkpoint"),
        ({"datasets.train.N": 1}, "at least 2"),
        ({"train.contrastive_weight": 1}, "netG.projector"),
        ({"train.contrastive_weight": 1, "netG.projector": [4], "netG.backbone.frozen": True}, "frozen"),
        ({"train.img_loss_type": "simclr", "train.accumulation_steps": 2}, "negatives"),
        ({"datasets.train.dataset_type": "classes"}, "several frames"),
        ({"netG.widths": [4, 4, 4, 4]}, "3 stages"),
        ({**REAL, "train.target": "clean"}, "dataroot_H"),
    ],
)
def test_what_cannot_train_is_refused(project, changes, words):
    draw_bursts(project.folder)
    project.train(changes).refused(words)


def test_two_frames_with_nothing_to_average_are_warned_of(project):
    assert "nothing is averaged" in project.train({"datasets.train.N": 2}, "--check").ok().text
    assert "nothing is averaged" not in project.train({}, "--check").ok().text


def test_real_bursts_train_score_and_are_denoised_from_the_weights_alone(tmp_path):
    shots, project = draw_bursts(tmp_path), Project(tmp_path, OPTIONS["burst"])
    project.train(REAL).ok()
    assert list(project.scores(REAL)["mean"]) == ["held_out_loss"]
    with_clean = {**REAL, "datasets.test.dataroot_H": "clean", "datasets.test.N": 4}
    assert {"psnr", "noisy_psnr", "mean_psnr"} <= project.scores(with_clean, "--output", "scored")["mean"].keys()

    def denoise(source, output, *flags):
        weights = project.models() / "4_G.pth"
        return project.command("main_test", "--model_path", weights, "--input", source, "--output", output, *flags)

    denoise("shots", "out").ok()
    assert np.array_equal(read_image(tmp_path / "out" / "1.png"), read_image(tmp_path / "scored" / "test" / "1_E.png"))
    denoise("shots/1", "out", "--tile", 8, "--x8").ok()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["0.png", "1.png"]
    denoise("shots", "shots/out").refused("taken for frames")
    denoise("shots/1/0.png", "out").refused("single file")
    assert "is kept" in denoise("shots", "clean").refused("2 of the files").text

    for frame in range(2):
        write_image(shots / "deep" / f"{frame}.png", np.full((5, 7), 30000, np.uint16))
    write_image(shots / "0" / "9.png", np.zeros((5, 7, 3), np.uint8))
    assert "9.png measures" in denoise("shots", "mixed").refused("1 of the files").text
    deep = read_image(tmp_path / "mixed" / "deep.png", None)
    assert (deep.shape, deep.dtype) == ((5, 7, 1), np.uint16)
