import json
from urllib.error import URLError

import numpy as np
import pytest
import torch
from torch import nn

from kairkit.core.errors import InputError
from models.loss import GANLoss, PerceptualLoss, TVLoss, g_path_regularize, gradient_penalty_loss, r1_penalty
from models.loss_ssim import SSIMLoss
from models.select_loss import LOSSES, define_loss
from models.select_network import define_F
from tests.support.recipes import write_formula_vgg
from utils import utils_regularizers


@pytest.fixture(scope="module")
def vgg_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("hub") / "checkpoints" / "vgg19-dcbb9e9d.pth"
    path.parent.mkdir()
    return write_formula_vgg(path)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def refuse(*args, **kwargs):
        raise URLError("no connection")

    monkeypatch.setattr(torch.hub, "download_url_to_file", refuse)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))


@pytest.fixture
def golden(reference):
    return json.loads((reference / "kair/cases/training/losses.json").read_text())


@pytest.fixture
def images():
    return torch.rand(2, 2, 3, 16, 16, generator=torch.Generator().manual_seed(0)).unbind()


def drawn(formula):
    random = np.random.RandomState(formula["seed"])
    return torch.tensor(random.uniform(formula["low"], formula["high"], formula["shape"])).float()


def assert_golden(loss, estimate, target, case):
    value = loss(estimate.requires_grad_(), target)
    gradient = torch.autograd.grad(value, estimate)[0].flatten().double()
    summary = {"abs_sum": gradient.abs().sum(), "probe": gradient @ torch.arange(len(gradient)).double().cos()}
    assert abs(value.item() - case["value"]) <= 1e-6 + 1e-5 * abs(case["value"]), case
    for key, expected in case["grad"].items():
        assert abs(summary[key] - expected) <= 1e-3 * case["grad"]["abs_sum"], case


def test_pixel_losses_are_kairs(golden):
    for case in golden["pixel"]:
        loss, _ = define_loss(case["options"] | {"G_lossfn_weight": -1})
        assert_golden(loss, drawn(case["H"]) + drawn(case["noise"]), drawn(case["H"]), case)


def test_adversarial_losses_are_kairs(golden):
    for case in golden["gan"]:
        assert_golden(GANLoss(case["gan_type"]), drawn(case["scores"]), case["target_is_real"], case)


def test_perceptual_losses_are_kairs(golden, vgg_file):
    for case in golden["perceptual"]:
        options = {key.removeprefix("F_"): value for key, value in case["options"].items()}
        loss = PerceptualLoss(**options, vgg_path=vgg_file)
        assert_golden(loss, drawn(case["H"]) + drawn(case["noise"]), drawn(case["H"]), case)


def test_regularizers_are_kairs(reference):
    folder = reference / "kair/cases/training"
    expected = np.load(folder / "utilities.npz")
    for case in json.loads((folder / "utilities.json").read_text())["regularizers"]:
        layer = nn.Conv2d(1, 6, 3)
        layer.load_state_dict({key: drawn(case[key]) for key in ("weight", "bias")})
        layer.apply(getattr(utils_regularizers, case["function"]))
        for key, tensor in layer.state_dict().items():
            np.testing.assert_allclose(tensor, expected[f"{case['function']}/{key}"], rtol=0, atol=5e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("orth", [1.9999, 1.4, 0.1001]), ("orth2", [1.9999, 1.4, 0.1001]), ("clip", [1.9999, 1.4, 0.1])],
)
def test_regularizers_nudge_layers_chosen_by_type(name, expected):
    class ConvBlock(nn.Sequential):
        pass

    block = ConvBlock(nn.Conv2d(3, 3, 1, bias=False))
    block[0].weight.data = torch.tensor([2.0, 1.4, 0.1]).diag()[..., None, None]
    block.apply(getattr(utils_regularizers, f"regularizer_{name}"))
    assert block[0].weight[..., 0, 0].diag().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", [name for name in LOSSES.entries if name != "perceptual"])  # that runs a network
def test_every_loss_is_least_at_the_target_in_any_precision_and_place(name, images):
    x, y = images
    built, weight = define_loss({"G_lossfn_type": name})

    def loss(estimate, target):
        return built(estimate, target, target) if name == "ldl" else built(estimate, target)

    assert weight == 1
    assert loss(y, y) < (-80 if name == "psnr" else 0) + 1e-4 < loss(x, y)
    assert (getattr(built, "reduction", None) == "sum") == (name == "l2sum")
    assert loss(x.to("meta"), y.to("meta")).is_meta
    expected = loss(x.bfloat16().float(), y)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(loss(x.bfloat16(), y), expected)
    torch.compiler.reset()  # torch compiles one function only eight times
    torch.testing.assert_close(torch.compile(loss, fullgraph=True, backend="eager")(x, y), loss(x, y))


def test_the_sign_of_the_weight_decides_the_ssim_loss(images, caplog):
    caplog.set_level("INFO", "train")
    negative, _ = define_loss({"G_lossfn_type": "ssim", "G_lossfn_weight": -1})
    assert not caplog.text
    positive, _ = define_loss({"G_lossfn_type": "ssim"})
    assert "1 - SSIM" in caplog.text
    assert positive(*images) == 1 - negative(*images)
    torch.testing.assert_close(SSIMLoss(size_average=False)(*images).mean(), negative(*images))


def test_options_reach_the_loss(images):
    x, _ = images
    loss, weight = define_loss({"D_lossfn_type": "charbonnier", "D_charbonnier_eps": 4, "D_lossfn_weight": 0}, "D_")
    assert (loss(x, x), weight) == (2, 0)


def test_a_users_class_or_function(tmp_path, images):
    (tmp_path / "mine.py").write_text("def power(output, target, p):\n    return (output - target).abs().pow(p).mean()")
    loss, _ = define_loss({"G_lossfn_type": f"{tmp_path}/mine.py:power", "G_lossfn_args": {"p": 2}})
    torch.testing.assert_close(loss(*images), nn.MSELoss()(*images))
    assert define_loss({"G_lossfn_type": "torch.nn:HuberLoss", "G_lossfn_args": {"delta": 3}})[0].delta == 3
    with pytest.raises(InputError, match=r"train.G_lossfn_args: .*'p'"):
        define_loss({"G_lossfn_type": f"{tmp_path}/mine.py:power"})
    with pytest.raises(NotImplementedError, match=r"train.G_lossfn_type: .*l1c"):
        define_loss({"G_lossfn_type": "l1c"})


@pytest.mark.parametrize(
    ("gan_type", "real", "fake"),
    [
        ("GAN", 0.1269, 2.1269),
        ("ragan", 0.1269, 2.1269),
        ("softplusgan", 0.1269, 2.1269),
        ("lsgan", 1, 4),
        ("wgan", -2, 2),
    ],
)
def test_adversarial_terms(gan_type, real, fake):
    loss, scores = GANLoss(gan_type), torch.full((3, 1), 2.0)
    assert [loss(scores, True).item(), loss(scores, False).item()] == pytest.approx([real, fake], abs=1e-4)


def test_vgg_comes_from_the_hub_cache_or_a_file_with_either_keys(vgg_file, tmp_path, monkeypatch, images):
    stored = torch.load(vgg_file)
    torch.save({key: stored[f"features.{key}"] for key in ("0.weight", "0.bias")}, tmp_path / "bare.pth")
    expected = PerceptualLoss(0, vgg_path=vgg_file)(*images)
    assert PerceptualLoss(0, vgg_path=tmp_path / "bare.pth")(*images) == expected
    with pytest.raises(InputError, match=r"F_vgg_path: .*bare.pth is not .* features.2.weight"):
        PerceptualLoss(2, vgg_path=tmp_path / "bare.pth")
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(vgg_file.parents[1]))
    assert PerceptualLoss(0)(*images) == expected
    assert define_F({})(images[0]).shape == (2, 512, 1, 1)


def test_missing_vgg_weights_are_explained(tmp_path):
    with pytest.raises(InputError, match=r"no connection.*train.F_vgg_path"):
        PerceptualLoss(0)
    with pytest.raises(InputError, match=r"train.F_vgg_path: .*absent.pth"):
        PerceptualLoss(0, vgg_path=tmp_path / "absent.pth")


def test_perceptual_layers_and_weights(vgg_file, images):
    x, y = (image[:, :1].clone().requires_grad_() for image in images)
    first, second = (PerceptualLoss(layer, weights=9, vgg_path=vgg_file)(x, y) for layer in (0, 2))
    both = PerceptualLoss([0, 2], weights=0.5, vgg_path=vgg_file).train()
    torch.testing.assert_close(both(x, y), (first + second) / 2)
    both(x, y).backward()
    assert x.grad.any()
    assert y.grad is None
    assert not both.vgg.training
    assert not any(parameter.requires_grad for parameter in both.parameters())
    with pytest.raises(InputError, match="2 entries for 3 layers"):
        PerceptualLoss([0, 2, 7], [1, 2])
    with pytest.raises(InputError, match="increasing"):
        PerceptualLoss([7, 2], 1)


def test_penalties():
    ramp = torch.arange(4.0).expand(2, 1, 4, 4).clone().requires_grad_()
    assert TVLoss(0.5)(ramp) == 1
    assert r1_penalty((3 * ramp).sum(dim=(1, 2, 3)), ramp) == 9 * 16
    assert gradient_penalty_loss(lambda x: 3 * x, ramp, -ramp) == 4
    latents = torch.ones(1, 1, 1, requires_grad=True)
    penalty, length, running = g_path_regularize(latents.expand(1, 1, 4, 4), latents, 0.0, decay=0.5)
    torch.testing.assert_close([penalty, running], [(length / 2) ** 2, length / 2])
