"""Scores, photos and exports of a project built on KAIR."""

import cv2
import numpy as np
import pytest
import torch

TASK, NETWORK = "models/model_speckle.py", "models/network_speckle.py"
VISUALS = '{"L": self.L[0].cpu(), "E": self.E[0].cpu(), "H": self.H[0].cpu()}'


def by_hand(fork, name):
    """The network, written out, on a test photo."""
    weights = fork.load("6_G.pth")
    x = torch.from_numpy(cv2.imread(str(fork.folder / "test" / name), cv2.IMREAD_GRAYSCALE))[None, None] / 255
    hidden = torch.conv2d(x, weights["head.weight"], weights["head.bias"], padding=1).relu()
    result = x + 0.5 * torch.conv2d(hidden, weights["tail.weight"], weights["tail.bias"], padding=1)
    return (result[0, 0].clamp(0, 1) * 255).round().numpy()


def restored(fork, *flags):
    for name in ("0.png", "1.png"):
        path = str(fork.folder / "test" / name)
        cv2.imwrite(path, cv2.imread(path, cv2.IMREAD_GRAYSCALE))
    fork.test(None, "--input", "test", "--output", "out", *flags).ok()
    return cv2.imread(str(next((fork.folder / "out").glob("1*"))), cv2.IMREAD_UNCHANGED)


def test_a_test_scores_what_validation_did_also_in_tiles(fork):
    fork.train().ok()
    validated = fork.metrics()[-1]["psnr"]
    assert fork.scores()["mean"]["psnr"] == pytest.approx(validated)
    assert fork.scores(None, "--tile", 16)["mean"]["psnr"] == pytest.approx(validated, abs=1e-3)
    assert fork.scores(None, "--x8")["mean"]["psnr"] != pytest.approx(validated)


@pytest.mark.parametrize(
    "visuals",
    [
        '{"input": self.L, "output": self.E, "GT": self.H, "quality": self.E.mean(), "note": "x"}',
        '{"E": self.E[0, 0].numpy(), "H": self.H[0, 0].numpy()}',
        '{"E_left": self.E[0], "H_left": self.H[0], "E_right": self.E[0].flip(2), "H_right": self.H[0].flip(2)}',
    ],
)
def test_other_visuals_give_the_same_score(fork, visuals):
    fork.train({"task": "usual"}).ok()
    fork.edit(TASK, VISUALS, visuals)
    fork.train().ok()
    assert fork.metrics()[-1]["psnr"] == pytest.approx(fork.metrics(task="usual")[-1]["psnr"])
    assert (fork.run() / "images/0/0_6.png").is_file()


def test_visuals_without_a_pair_are_named_and_training_goes_on(fork):
    fork.edit(TASK, VISUALS, '{"fused": self.E[0]}')
    assert f"{fork.place(TASK, 'def current_visuals')}: current_visuals() gives fused" in fork.train().ok().text
    assert fork.saved_steps()[-1] == 6


@pytest.mark.parametrize("change, span", [("255 * {}", "to 2"), ("2 * {} - 1", "spans -")])
def test_pictures_in_another_range_are_neither_scored_nor_written(fork, change, span):
    fed = 'data["L"].to(self.device), data["H"].to(self.device)'
    cv2.imwrite(str(fork.folder / "test/bright.png"), np.random.default_rng(0).integers(200, 256, (20, 20), np.uint8))
    fork.edit(TASK, fed, ", ".join(change.format(part) for part in fed.split(", ")))
    text = fork.train().ok().text
    assert text.count(f"{fork.place(TASK, 'def current_visuals')}: the target") == 1 and span in text
    assert not any("psnr" in record for record in fork.metrics())
    fork.test(None, "--input", "test", "--output", "out").refused("whose pictures span")


def test_photos_get_a_warning_if_its_dataset_converts_the_colours(fork):
    fork.train().ok()
    assert "other colours" not in fork.test(None, "--input", "test", "--output", "out").ok().text
    fork.edit("utils/utils_image.py", "[None] / 255", "[None].div(255) ** 2.2")
    assert "other colours than the file" in fork.test(None, "--input", "test", "--output", "linear").ok().text


def keep_an_average(fork, made_in="__init__"):
    anchor = {"__init__": "self.model_to_device(define_G(opt))", "init_train": "def init_train(self):"}[made_in]
    fork.edit(TASK, anchor, f"{anchor}\n        self.netE = define_G(self.opt).eval()")
    fork.edit(TASK, "    def load(self):", "    def load(self):\n        self.update_E(0)")
    fork.edit(TASK, "self.G_optimizer.step()", "self.G_optimizer.step()\n        self.update_E(0.9)")
    fork.edit("options/train.json", '"manual_seed"', '"E_decay": 0.9, "manual_seed"')


@pytest.mark.parametrize("made_in", ["__init__", "init_train"])
@pytest.mark.parametrize("tested", ["netG", "netE"])
def test_g_and_e_are_each_scored_as_in_a_test_whichever_the_project_runs(fork, made_in, tested):
    keep_an_average(fork, made_in)
    fork.edit(TASK, "            self.E = self.netG(self.L)", f"            self.E = self.{tested}(self.L)")
    fork.assert_resumes()
    validated = fork.metrics()[-1]
    assert abs(validated["psnr"] - validated["E_psnr"]) > 0.01
    for label, figure in (("G", "psnr"), ("E", "E_psnr")):
        scores = fork.scores(None, "--model_path", fork.models() / f"6_{label}.pth")
        assert scores["mean"]["psnr"] == pytest.approx(validated[figure])


@pytest.mark.parametrize("name", ["{iter_label}_G.pth", "net_g_{iter_label}.pth", "latest_G.pth"])
def test_a_format_and_names_of_its_own_serve_every_command(fork, name):
    own = f'torch.save({{"net": self.netG.state_dict()}}, f"{{self.save_dir}}/{name}")'
    fork.edit(TASK, 'self.save_network(self.save_dir, self.netG, "G", iter_label)', own)
    path = 'self.opt["path"]["pretrained_netG"]'
    fork.edit(TASK, f"self.load_network({path}, self.netG)", f'self.netG.load_state_dict(torch.load({path})["net"])')
    fork.assert_resumes()
    figures = [record["psnr"] for record in fork.metrics() if "psnr" in record]
    best = fork.models() / "best/best_G.pth"
    assert fork.scores()["mean"]["psnr"] == pytest.approx(figures[-1])
    assert fork.scores(None, "--model_path", best)["mean"]["psnr"] == pytest.approx(max(figures))
    fork.command("main_export", "--project", ".", "--opt", "options/train.json", "--format", "safetensors").ok()
    fork.train({"task": "tuned", "path.pretrained_netG": str(best), "train.G_optimizer_lr": 0}).ok()
    assert fork.metrics(task="tuned")[-1]["psnr"] == pytest.approx(max(figures))


def test_a_size_that_the_network_refuses_is_padded(fork):
    fork.edit(NETWORK, "        return x", "        assert x.shape[-1] % 16 == x.shape[-2] % 16 == 0\n        return x")
    assert "padded to a multiple of 16" in fork.train().ok().text
    assert np.abs(restored(fork) - by_hand(fork, "1.png"))[:-2, :-2].max() <= 1


def test_the_tiles_of_its_test_set_are_used(fork):
    fork.edit(NETWORK, "        return x", "        assert max(x.shape) <= 24\n        return x")
    fork.edit("options/train.json", '"dataroot_H": "test"', '"dataroot_H": "test", "tile": 24, "tile_overlap": 8')
    fork.train().ok()
    assert np.abs(restored(fork) - by_hand(fork, "1.png")).max() <= 1


def test_photos_go_through_the_projects_own_test(fork):
    fork.edit(TASK, "            self.E = self.netG(self.L)", "            self.E = 1 - self.netG(self.L)")
    fork.train().ok()
    assert np.abs(255 - restored(fork) - by_hand(fork, "1.png")).max() <= 1


@pytest.mark.parametrize(
    "file, old, new, word",
    [
        (TASK, 'data["L"].to(self.device),', 'data["L"] + data["level"][..., None, None].float(),', "level"),
        ("data/dataset_speckle.py", '{"L": L, "H": H,', '{"L": 2 * L - 1, "H": 2 * H - 1,', "[0, 1]"),
    ],
)
def test_a_photo_is_refused_if_it_cannot_stand_for_a_sample(fork, file, old, new, word):
    fork.edit(file, old, new)
    fork.train().ok()
    outcome = fork.test(None, "--input", "test", "--output", "out")
    assert outcome.status == 2 and "a photo alone cannot stand for" in outcome.text and word in outcome.text
    assert not list(fork.folder.glob("out/*"))


def test_an_export_computes_the_projects_network(fork):
    onnxruntime = pytest.importorskip("onnxruntime")
    fork.train().ok()
    fork.command("main_export", "--project", ".", "--opt", "options/train.json", "--format", "onnx").ok()
    (file,) = fork.models().glob("*.onnx")
    graph = onnxruntime.InferenceSession(file)
    photo = cv2.imread(str(fork.folder / "test/1.png"), cv2.IMREAD_GRAYSCALE)[None, None] / np.float32(255)
    (result,) = graph.run(None, {graph.get_inputs()[0].name: photo})
    assert np.abs(result[0, 0].clip(0, 1) * 255 - by_hand(fork, "1.png")).max() <= 0.51
    assert fork.scores(None, "--model_path", file)["mean"] == pytest.approx(fork.scores()["mean"], abs=1e-3)
