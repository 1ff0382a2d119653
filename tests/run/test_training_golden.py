"""KAIR's recorded trajectories, rates, parsed options and half-finished runs."""

import json
import shutil
import stat

import numpy as np
import pytest
import torch

from models.select_model import define_Model
from tests.support.harness import Project
from tests.support.recipes import write_formula_vgg
from utils import utils_option

TRAJECTORIES = [
    *("plain_l1_ema", "plain_l2", "plain_l2sum_cosine", "plain_charbonnier", "plain_ssim", "plain_regularizers"),
    *("plain_clipgrad", "plain_merge_bn", "plain2_ffdnet", "plain4_usrnet", "gan_gan", "gan_ragan", "gan_lsgan"),
    *("gan_wgan", "gan_softplusgan", "gan_update_ratio", "gan_perceptual"),
]


def read_case(path):
    case = json.loads(path.read_text())
    with np.load(path.with_name(case["arrays"])) as arrays:
        return case, {name: torch.from_numpy(arrays[name]) for name in arrays}


def under(arrays, prefix):
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def build(tmp_path, options):
    (tmp_path / "case.json").write_text(json.dumps({**options, "gpu_ids": []}))
    return define_Model(utils_option.dict_to_nonedict(utils_option.parse(tmp_path / "case.json")))


def start(tmp_path, case, arrays):
    model = build(tmp_path, case["opt"])
    for label in "GD":
        if weights := under(arrays, f"init/{label}/"):
            model.get_bare_model(getattr(model, f"net{label}")).load_state_dict(weights)
    model.init_train()
    return model


def replay(model, case, arrays, log_offset=0):
    """Drive the model hook by hook, as KAIR's scripts do."""
    tolerance = case["tolerance"]
    for entry in case["steps"]:
        step = entry["step"]
        model.update_learning_rate(step)
        for label in [label for label in "GD" if f"lr_{label}" in entry]:
            rate = getattr(model, f"{label}_optimizer").param_groups[0]["lr"]
            assert rate == pytest.approx(entry[f"lr_{label}"], rel=tolerance["lr_rtol"], abs=0)
        model.feed_data(under(arrays, f"batch/{step}/"))
        model.optimize_parameters(step)
        if model.opt["merge_bn"] and step == model.opt["merge_bn_startpoint"]:
            model.merge_bnorm_train()
        assert list(model.current_log()) == list(entry["log"])
        ours = np.array(list(model.current_log().values())) - log_offset
        np.testing.assert_allclose(ours, list(entry["log"].values()), tolerance["log_rtol"], tolerance["log_atol"])
    for label in "GED":
        if expected := under(arrays, f"final/{label}/"):
            state = model.get_bare_model(getattr(model, f"net{label}")).state_dict()
            assert list(state) == list(expected)
            for key in [key for key in expected if not any(skip.endswith(key) for skip in case["not_compared"])]:
                torch.testing.assert_close(
                    state[key], expected[key], atol=tolerance["weights_atol"], rtol=tolerance["weights_rtol"]
                )


def test_no_required_trajectory_is_left_out(reference):
    cases = [json.loads(path.read_text()) for path in (reference / "kair/cases/training/trajectories").glob("*.json")]
    assert {case["name"] for case in cases if case["status"] == "required"} == set(TRAJECTORIES)


@pytest.mark.parametrize("name", TRAJECTORIES)
def test_trajectory(reference, tmp_path, name):
    case, arrays = read_case(reference / f"kair/cases/training/trajectories/{name}.json")
    if name == "gan_perceptual":
        case["opt"]["train"]["F_vgg_path"] = str(write_formula_vgg(tmp_path / "vgg.pth"))
    replay(start(tmp_path, case, arrays), case, arrays)


def test_a_positive_ssim_weight_trains_as_kairs_negative_one(reference, tmp_path):
    folder = reference / "kair/cases/training/trajectories"
    model = start(tmp_path, *read_case(folder / "plain_ssim_positive.json"))
    replay(model, *read_case(folder / "plain_ssim.json"), log_offset=1)


def test_learning_rates(reference, tmp_path):
    for case in json.loads((reference / "kair/cases/training/lr.json").read_text())["cases"]:
        model = build(tmp_path, {"netG": {"net_type": "dncnn", "nb": 2}, "train": case["options"]})
        model.init_train()
        for step, used in zip(case["steps"], case["used"], strict=True):
            model.update_learning_rate(step)
            assert abs(model.current_learning_rate() - used) <= 1e-15 + 1e-9 * used, case["about"]


def test_the_three_adversarial_terms(reference, tmp_path):
    def draw(spec):
        values = np.random.RandomState(spec["seed"]).uniform(spec["low"], spec["high"], spec["shape"])
        return torch.from_numpy(values.astype(np.float32))

    for case in json.loads((reference / "kair/cases/training/losses.json").read_text())["gan_step"]:
        train = {"gan_type": case["gan_type"], "D_lossfn_weight": 1, "G_lossfn_weight": 0}
        model = build(tmp_path, {"model": "gan", "netG": {"net_type": "dncnn", "nb": 2}, "netD": {}, "train": train})
        model.define_loss()
        model.netD, model.H, model.E = torch.nn.Identity(), draw(case["real"]), draw(case["fake"])
        ours = [*model.generator_losses().values(), *model.discriminator_losses().values()]
        golden = [case[name] for name in ("generator", "discriminator_real", "discriminator_fake")]
        np.testing.assert_allclose(ours, golden, rtol=1e-5, atol=1e-6)


def test_parsed_options(reference, monkeypatch):
    def assert_holds(ours, theirs):
        for key, value in theirs.items():
            if isinstance(value, dict):
                assert_holds(ours[key], value)
            else:
                assert (ours[key].replace("\\", "/") if isinstance(value, str) else ours[key]) == value, key

    monkeypatch.chdir(reference / "kair")
    for path, expected in json.loads((reference / "kair/cases/training/parsed_options.json").read_text()).items():
        opt = utils_option.parse(path, is_train=True)
        assert_holds(opt, expected)
        assert set(opt["path"]) == set(expected["path"])


@pytest.fixture
def kair_runs(reference, tmp_path, monkeypatch):
    folder = shutil.copytree(reference / "kair/cases/run_folder", tmp_path / "kair")
    for path in [folder, *folder.rglob("*")]:
        path.chmod(path.stat().st_mode | stat.S_IWUSR)
    monkeypatch.chdir(folder)
    return Project(folder)


@pytest.mark.parametrize(
    ("name", "variant"),
    [("tiny_dncnn", None), ("tiny_dncnn", "cuda"), ("tiny_dncnn", "old"), ("tiny_merged", None), ("tiny_gan", None)],
)
def test_kairs_half_finished_run_gives_kairs_numbers(kair_runs, name, variant):
    from kairkit.run.folder import Run

    if variant:
        shutil.copy(f"variants/{variant}/8_optimizerG.pth", "denoising/tiny_dncnn/models")
    case, arrays = read_case(kair_runs.folder / f"expected/{name}.json")
    opt = utils_option.dict_to_nonedict({**utils_option.parse(case["option_file"]), "gpu_ids": []})
    with Run(opt) as run:
        model = define_Model(opt)
        run.start(model)
        assert run.step == case["resumes_from_step"]
    replay(model, case, arrays)


@pytest.mark.parametrize("run", ["denoising/tiny_dncnn", "denoising/tiny_merged", "superresolution/tiny_gan"])
def test_kairs_run_goes_on_in_its_folder(kair_runs, run):
    folder, opt = kair_runs.folder / run, f"options/train_{run.split('/')[1]}.json"
    before = {path: path.read_bytes() for path in [*folder.glob("models/*"), folder / "train.log"]}
    text = kair_runs.train({"train.total_iter": 12, "train.keep_last": 1}, opt=opt).ok().text
    assert "Resuming from KAIR's step 8" in text and "key" not in text
    assert "Resuming from step 12" in kair_runs.train({"train.total_iter": 13}, opt=opt).ok().text
    assert all(path.read_bytes().startswith(content) for path, content in before.items())
    assert {path.name.split("_")[0] for path in folder.glob("models/*_G.pth")} == {"4", "8", "12", "13"}


def test_the_published_dncnn_scores_as_published(reference, project):
    case = json.loads((reference / "kair/cases/data/set12_dncnn25.json").read_text())
    changes = {"netG": case["netG"], "datasets.test.dataroot_H": str(reference / case["folder"])}
    scores = project.scores(changes, "--model_path", reference / case["weights"])
    assert f"{scores['mean']['psnr']:.2f}" == "30.43"
    for item in scores["items"]:
        golden = case["images"][item["name"]]
        assert [item["psnr"], item["input_psnr"]] == pytest.approx([golden["psnr"], golden["noisy_psnr"]], abs=0.002)
        assert item["ssim"] == pytest.approx(golden["ssim"], abs=5e-5)
