"""The video task: its slow start, its scores and pictures, and its results for the user's clips."""

import re
from statistics import fmean

import numpy as np
import pytest
import torch

import kairkit
from kairkit.media.imageio import read_image
from models.network_align_merge import AlignMerge
from models.parts.video.motion import estimate_flow
from tests.support.exporting import run_export
from tests.support.video_data import draw_clip, write_clips, write_vimeo
from tests.support.video_networks import TINY_VIDEO
from tests.support.video_task import video_project
from utils.utils_image import calculate_psnr, calculate_ssim, rgb2ycbcr

SLOW = {"train.fix_keys": ["strictness", "head"], "train.fix_iter": 3, "train.fix_lr_mul": 0.25}
EVERY_STEP = {"train.checkpoint_save": 1, "train.checkpoint_test": 0}
NUMBERING = """
import torch
from kairkit.nn.limits import ClipLimits

class Numbering(torch.nn.Module):
    '''Each frame of the result shows the square of its place, in levels.'''

    def __init__(self):
        super().__init__()
        self.weight, self.limits = torch.nn.Parameter(torch.zeros(())), ClipLimits()

    def forward(self, x):
        places = torch.arange(x.shape[1]).view(1, -1, 1, 1, 1)
        return (places**2 / 255 + 0 * self.weight).expand_as(x[:, :, :3])
"""


@pytest.fixture
def project(tmp_path):
    made = video_project(tmp_path)
    yield made
    made.close()


def paired(folder, net_type):
    project = video_project(folder, small=True)
    train = {"dataset_type": "VideoRecurrentTrainDataset", "num_frame": 4, "gt_size": 64, "dataloader_batch_size": 1}
    sets = {"train": train, "test": {"dataset_type": "VideoRecurrentTestDataset"}}
    sets = {name: block | {"dataroot_gt": name, "dataroot_lq": f"{name}_lq"} for name, block in sets.items()}
    project.replace(scale=4, netG=TINY_VIDEO[net_type], datasets=sets)
    return project


def test_slow_parameters_wait_and_then_train_at_their_own_rate(project):
    project.train(SLOW | EVERY_STEP).ok()
    weights = [project.load(f"{step}_G.pth") for step in (1, 2, 3)]
    for key, is_slow in {"strictness": True, "head.weight": True, "trust": False, "tail.weight": False}.items():
        assert [torch.equal(weights[0][key], later[key]) for later in weights[1:]] == [is_slow, False]
    assert torch.equal(weights[1]["strictness"], AlignMerge().strictness)
    # Adam's first step is as long as its rate.
    assert (weights[2]["head.bias"] - weights[1]["head.bias"]).abs().max() == pytest.approx(5e-4, rel=1e-2)
    optimizer = project.load("4_optimizerG.pth")
    groups = [(g["lr"], {int(optimizer["state"][p]["step"]) for p in g["params"]}) for g in optimizer["param_groups"]]
    assert groups == [(2e-3, {4}), (5e-4, {2})]


@pytest.mark.parametrize(
    ("changes", "rates", "steps"),
    [
        ({"train.fix_iter": -1}, [2e-3, 5e-4], {2}),
        ({"train.fix_iter": 0}, [2e-3], {2}),
        ({"train.fix_iter": 2, "train.fix_lr_mul": 1}, [2e-3], {1, 2}),
    ],
)
def test_either_the_wait_or_the_second_rate_can_be_left_out(project, changes, rates, steps):
    project.train(SLOW | EVERY_STEP | changes | {"train.total_iter": 2}).ok()
    optimizer = project.load("2_optimizerG.pth")
    assert [group["lr"] for group in optimizer["param_groups"]] == rates
    assert {int(state["step"]) for state in optimizer["state"].values()} == steps


def test_a_key_that_names_no_parameter_is_reported(project):
    assert 'has "spinet" in its name' in project.train(SLOW | {"train.fix_keys": ["spinet"]}, "--check").ok().text


def test_a_resume_is_exact_on_each_side_of_the_release(project):
    project.train(SLOW | {"task": "whole"}).ok()
    for step in (1, 2, 3, 4):
        project.train(SLOW | {"train.total_iter": step}).ok()
    project.assert_same_run(4)


def test_a_resume_with_other_slow_keys_releases_the_old_ones(project):
    changes = SLOW | {"train.fix_iter": 9, "train.fix_lr_mul": 1}
    project.train(changes | {"train.total_iter": 2}).ok()
    project.train(changes | {"train.fix_keys": ["trust"]}).ok()
    before, after = project.load("2_G.pth"), project.load("4_G.pth")
    assert [key for key in before if torch.equal(before[key], after[key])] == ["trust"]


def test_two_ranks_cross_the_release_as_one_does_and_resume_exactly(project):
    changes = SLOW | {"use_static_graph": True, "train.total_iter": 5, "train.G_optimizer_type": "sgd"}
    changes |= {"train.G_optimizer_lr": 0.1, "train.fix_lr_mul": 20, "val.save_img": True}
    project.train(changes | {"task": "alone"}).ok()
    project.train_on_ranks(2, changes | {"task": "whole"})
    project.train_on_ranks(2, changes | {"train.total_iter": 2})
    project.train_on_ranks(2, changes)
    project.assert_same_run(5)
    together, alone = project.load("5_G.pth"), project.load("5_G.pth", "alone")
    torch.testing.assert_close(together, alone, atol=1e-6, rtol=0)
    assert (alone["head.bias"] - project.load("2_G.pth")["head.bias"]).abs().max() > 1e-4
    assert len(list((project.run() / "images").glob("*/*_5.png"))) == 7


@pytest.mark.parametrize("net_type", TINY_VIDEO)
def test_a_published_network_trains_in_half_precision_resumes_and_enlarges_a_clip(tmp_path, net_type):
    project = paired(tmp_path, net_type)
    changes = {"train.fix_keys": ["spynet"], "train.fix_iter": 2, "train.total_iter": 2, "train.precision": "bf16"}
    changes |= {"train.E_decay": 0, "train.checkpoint_test": 0}
    project.train(changes | {"task": "whole"}).ok()
    project.train(changes | {"train.total_iter": 1}).ok()
    project.train(changes).ok()
    project.assert_same_run(2)
    weights = project.models() / "2_G.pth"
    project.command("main_test", "--model_path", weights, "--input", "test_lq/long", "--output", "out").ok()
    assert [read_image(path).shape for path in (tmp_path / "out").rglob("*.png")] == [(64, 72, 3)] * 5


def test_scores_are_means_over_frames_and_then_clips_of_the_saved_pictures(project):
    log = project.train({"val.save_img": True, "train.E_decay": 0}).ok().text
    scores, expected = project.scores(None, "--output", "out"), {}
    for clip in ("long", "short"):
        rows = []
        for path in (project.folder / "test" / clip).iterdir():
            E, H = read_image(project.folder / "out/test" / clip / path.name), read_image(path)
            assert np.array_equal(E, read_image(project.run() / "images" / clip / f"{path.stem}_4.png"))
            on_y = calculate_psnr(*(255 * rgb2ycbcr(image / 255) for image in (E, H)))
            rows.append((calculate_psnr(E, H), calculate_ssim(E, H), on_y))
        expected[clip] = dict(zip(("psnr", "ssim", "psnr_y"), map(fmean, zip(*rows))))
    for figure in expected["long"]:
        assert scores["mean"][figure] == pytest.approx(fmean(clip[figure] for clip in expected.values()))
    assert scores["mean"]["input_psnr"] == pytest.approx(22.3, abs=0.3)
    assert "unrounded Y of YCbCr; border 0; mean over frames, then over clips" in scores["protocol"]

    figures = r"PSNR: \d\d\.\d\d dB; SSIM: 0\.\d{4}; PSNR_Y: \d\d\.\d\d dB; SSIM_Y: 0\.\d{4}$"
    assert re.search(rf"<epoch:  1, iter:       4 Average {figures}", log, re.MULTILINE)
    written = (project.run() / "train.log").read_text()
    assert re.search(rf"Testing short {{16}}\( 1/2\) - {figures}", written, re.MULTILINE)


def test_frames_are_saved_in_training_only_if_asked_for(project):
    project.train().ok()
    assert not list(project.run().glob("images/**/*.png"))


def numbering(project, test_set):
    """The level of each frame that a test saves, for a network that shows each frame's place."""
    project.write("own.py", NUMBERING)
    torch.save({"weight": torch.zeros(())}, project.folder / "own.pth")
    project.replace(netG={"net_type": "own.py:Numbering"}, datasets={"test": test_set})

    def saved(changes=None):
        project.test(changes, "--model_path", "own.pth", "--output", "out").ok()
        out = project.folder / "out/test"
        return {path.relative_to(out).as_posix(): int(read_image(path).max()) for path in out.rglob("*.png")}

    return saved


@pytest.mark.parametrize(
    ("keys", "val", "level"),
    [
        ({}, {}, 9),
        ({"pad_sequence": True}, {}, 9),
        ({"mirror_sequence": True}, {}, (9 + 100) / 2),
        ({"pad_sequence": True, "mirror_sequence": True}, {}, (9 + 144) / 2),
        ({}, {"pad_seq": True, "flip_seq": True, "center_frame_only": True}, (9 + 144) / 2),
    ],
)
def test_on_vimeo_the_frames_that_show_the_target_are_scored(project, keys, val, level):
    write_vimeo(project.folder / "vimeo")
    project.write("list.txt", "00001/0002\n")
    test_set = {"dataset_type": "VideoTestVimeo90KDataset", "meta_info_file": "list.txt", "num_frame": 7}
    saved = numbering(project, test_set | {"dataroot_gt": "vimeo", "dataroot_lq": "vimeo"} | keys)
    assert saved({"val": val}) == {"00001_0002/im4.png": pytest.approx(level, abs=0.5)}


def test_the_centre_of_a_clip_can_be_scored_alone(project):
    saved = numbering(project, project.options["datasets"]["test"])
    assert saved({"train.center_frame_only": True}) == {"long/002.png": 4, "short/001.png": 1}


def test_clips_without_targets_are_only_saved(project):
    inputs = {"dataset_type": "SingleVideoRecurrentTestDataset", "dataroot_lq": "test", "sigma": 20}
    project.replace(datasets=project.options["datasets"] | {"test": inputs})
    assert "nothing to score" in project.train({"val.save_img": True}).ok().text
    assert len(list(project.run().glob("images/*/*_4.png"))) == 7


def test_built_in_losses_take_frames_and_the_users_own_take_clips(project):
    project.write(
        "own.py", "def flicker(E, H):\n    assert E.shape == (4, 4, 3, 16, 16)\n    return E.diff(dim=1).std()"
    )
    losses = [{"type": "ssim", "sharpen": True}, {"type": "sobel"}, {"type": "own.py:flicker"}]
    project.train({"train.G_losses": losses, "train.total_iter": 1}).ok()
    assert all(0 < project.metrics("train")[0][name] < 2 for name in ("ssim", "sobel", "flicker"))


def test_data_that_does_not_suit_the_network_is_refused(project):
    project.train({"datasets.test.sigma": 0, "datasets.test.dataroot_lq": "test"}).refused("takes 4 channels", "sigma")
    project.train({"datasets.train.gt_size": 12}).refused("multiple of 8, not 12", "gt_size")
    project.train({"model": "plain"}).refused('needs "model": "vrt"')
    project.replace(datasets={"train": {"dataset_type": "dncnn", "dataroot_H": "train", "H_size": 16}})
    project.train().refused("takes clips", "video dataset_type")


def test_a_clip_is_restored_alike_from_files_from_memory_and_in_any_chunks(project):
    project.train().ok()
    frames, weights = draw_clip("own", 9, (21, 30)), project.models() / "4_G.pth"
    write_clips(project.folder, ["own"], 9, (21, 30))
    project.command(
        "main_test", "--model_path", weights, "--input", "own", "--output", "out", "--set", "test.chunk=2"
    ).ok()
    in_chunks = np.stack([read_image(path) for path in sorted((project.folder / "out").rglob("*.png"))])
    whole = kairkit.load(weights)(frames)
    assert np.abs(whole.astype(int) - in_chunks).max() <= 1 < np.abs(whole.astype(int) - frames).max()


def test_weights_are_exported_but_no_graph(project):
    project.train().ok()
    for flags in (["--opt", "opt.json"], ["--model_path", project.models() / "4_G.pth"]):
        run_export(project, "safetensors", *flags).ok()
        run_export(project, "onnx", *flags).refused("clip")


def test_motion_of_several_pixels_is_found_under_noise():
    scene = torch.nn.functional.interpolate(torch.rand(1, 1, 12, 12), size=72, mode="bicubic")
    first, second = (view + 0.02 * torch.randn(1, 1, 64, 64) for view in (scene[..., 2:66, :64], scene[..., :64, 3:67]))
    flow = estimate_flow(first, second, torch.full_like(first, 0.02**2))
    assert (flow[0, :, 8:-8, 8:-8] - torch.tensor([-3, 2])[:, None, None]).abs().mean() < 0.2


def test_the_untrained_denoiser_gains_from_moving_neighbours_within_its_reach_alone():
    clips = [draw_clip("a", 9, (32, 40)), draw_clip("b", 9, (32, 40))[::-1]]
    H = torch.from_numpy(np.stack(clips)).permute(0, 1, 4, 2, 3) / 255
    L = torch.cat([H + 0.1 * torch.randn_like(H), torch.full_like(H[:, :, :1], 0.1)], 2).requires_grad_()
    E = AlignMerge(radius=3, nc=4, nb=1)(L)
    assert (E - H)[:, 4].std() < 0.1 / 3**0.5  # the mean of three frames that stand still
    E[1, 4].sum().backward()
    assert L.grad.flatten(2).any(2).tolist() == [[False] * 9, [False, *[True] * 7, False]]
