"""Resizing, colour, metrics and the helpers of `utils_image`, against formulas and KAIR's recorded numbers."""

import json
import math

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from kairkit.core.errors import InputError
from kairkit.media.imageio import read_image
from kairkit.metrics.select import image_scores
from kairkit.weights.files import load_weights
from models.network_dncnn import DnCNN
from utils import utils_image as util
from utils import utils_model

RGB = np.random.default_rng(0).integers(0, 256, (32, 40, 3), dtype=np.uint8)
NOISY = np.clip(RGB + np.random.default_rng(1).normal(0, 20, RGB.shape), 0, 255).astype(np.uint8)


@pytest.fixture
def cases(reference):
    return reference / "kair" / "cases" / "data"


def follow_recipe(reference, recipe):
    image = read_image(reference / recipe["file"], None)
    steps = {
        "crop": lambda x, box: x[box[0] : box[0] + box[2], box[1] : box[1] + box[3]],
        "plane": lambda x, c: x[..., c : c + 1],
        "mode": util.augment_img,
        "noise": lambda x, n: np.clip(x + np.random.RandomState(n["seed"]).normal(0, n["sigma"], x.shape), 0, 255),
        "posterize": lambda x, q: x // q * q + q // 2,
        "blocks": lambda x, b: x[np.arange(x.shape[0]) // b * b][:, np.arange(x.shape[1]) // b * b],
        "jpeg": lambda x, q: np.atleast_3d(cv2.imdecode(cv2.imencode(".jpg", x[..., ::-1], [1, q])[1], -1))[..., ::-1],
    }
    for key, step in steps.items():
        if key in recipe:
            image = step(image, recipe[key]).round().astype(np.uint8)
    return image


@pytest.mark.parametrize("scale", [1 / 4, 1 / 2, 2])
def test_resize_agrees_with_torchs_antialiased_cubic_away_from_the_borders(scale):
    image = util.uint2tensor3(RGB)
    expected = F.interpolate(image[None], scale_factor=scale, mode="bicubic", antialias=True)[0]
    torch.testing.assert_close(util.imresize(image, scale)[:, 3:-3, 3:-3], expected[:, 3:-3, 3:-3])


def test_resize_mirrors_even_an_image_smaller_than_its_filter():
    small = util.uint2single(RGB[:4, :8, 0])
    mirrored = np.pad(small, 16, mode="symmetric")
    assert np.array_equal(util.imresize_np(small, 1 / 4), util.imresize_np(mirrored, 1 / 4)[4:-4, 4:-4])
    assert util.imresize(torch.ones(30, 31), 0.1, antialiasing=False).shape == (3, 4)


def test_colour_and_metrics_agree_with_scikit_image():
    np.testing.assert_allclose(255 * util.rgb2ycbcr(RGB / 255, only_y=False), rgb2ycbcr(RGB))
    np.testing.assert_allclose(util.ycbcr2rgb(rgb2ycbcr(RGB) / 255), RGB / 255, atol=1e-5)
    assert np.array_equal(util.bgr2ycbcr(RGB[..., ::-1]), rgb2ycbcr(RGB)[..., 0].round())
    a, b = util.shave(NOISY, 2), util.shave(RGB, 2)
    assert util.calculate_psnr(NOISY, RGB, border=2) == pytest.approx(peak_signal_noise_ratio(b, a))
    ssim = structural_similarity(a, b, channel_axis=2, gaussian_weights=True, use_sample_covariance=False)
    assert util.calculate_ssim(NOISY, RGB, border=2) == pytest.approx(ssim)


def test_psnrb_punishes_blocks_in_the_estimate_alone():
    flat, blocks = np.full((16, 16), 100), np.kron([[90, 110], [110, 90]], np.ones((8, 8)))
    assert util.calculate_psnrb(blocks, flat) == pytest.approx(10 * math.log10(255**2 / (10**2 + 3 / 4 * 20**2)))
    assert util.calculate_psnrb(flat, blocks) == pytest.approx(util.calculate_psnr(flat, blocks))


def test_image_scores_give_what_the_images_allow():
    E, H = util.uint2tensor3(NOISY) + 1e-3, util.uint2tensor3(RGB)
    names = ("psnr", "ssim", "psnr_y", "ssim_y", "psnrb")
    scores = image_scores(E, H, border=2, names=names)
    assert tuple(scores) == names
    assert scores["psnr"] == util.calculate_psnr(NOISY, RGB, 2)
    assert scores["ssim_y"] == util.calculate_ssim(util.rgb2ycbcr(NOISY), util.rgb2ycbcr(RGB), 2)
    unrounded = util.calculate_psnr(rgb2ycbcr(NOISY)[..., 0], rgb2ycbcr(RGB)[..., 0])
    assert image_scores(E, H, names=["psnr_y"], y_rounded=False)["psnr_y"] == pytest.approx(unrounded)
    assert list(image_scores(E[:1, :10], H[:1, :10], names=names)) == ["psnr"]
    assert image_scores(H, H)["psnr"] == math.inf
    assert math.isnan(image_scores(E * math.nan, H)["psnr"])
    with pytest.raises(InputError, match="one shape"):
        image_scores(E[:1], H)
    with pytest.raises(InputError, match="11 x 11"):
        util.calculate_ssim(NOISY, RGB, border=11)


@pytest.mark.parametrize("mode", range(8))
def test_arrays_and_tensors_are_augmented_alike(mode):
    turned = util.augment_img_tensor4(util.uint2tensor4(RGB), mode)
    assert np.array_equal(util.tensor2uint(turned), util.augment_img(RGB, mode))
    assert np.array_equal(util.augment_img(util.augment_img(RGB, mode), util.INVERSE_MODE[mode]), RGB)


def test_conversions_leave_their_argument_alone():
    tensor, array = torch.full((1, 1, 2, 3), 1.5), util.uint2single(RGB)
    assert util.tensor2uint(tensor).tolist() == [[255] * 3] * 2
    util.tensor2single3(tensor)[:] = 0
    util.rgb2ycbcr(array)
    assert (tensor == 1.5).all()
    assert np.array_equal(util.single2uint(array), RGB)


def test_scripts_read_write_and_split(tmp_path):
    util.imsave(util.single2uint16(util.uint2single(RGB))[None], tmp_path / "in" / "deep.png")
    assert np.array_equal(util.imread_uint(tmp_path / "in" / "deep.png"), RGB)
    np.testing.assert_allclose(util.read_img(tmp_path / "in" / "deep.png"), RGB[..., ::-1] / 255, atol=1e-7)
    util.split_imageset(tmp_path / "in", tmp_path / "out", p_size=24, p_overlap=8, p_max=30)
    patches = util.get_image_paths(tmp_path / "out")
    assert len(patches) == 4
    assert np.array_equal(util.imread_uint(patches[-1]), RGB[-24:, -24:])
    util.mkdir_and_rename(tmp_path / "out")
    assert len(list(tmp_path.glob("out_archived_*/*.png"))) == 4
    assert util.channel_convert(3, "y", [RGB])[0].shape == (32, 40, 1)


def test_plots_draw(monkeypatch):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    drawn = []
    monkeypatch.setattr(pyplot, "show", lambda: drawn.append(len(pyplot.gcf().axes)))
    util.imshow(RGB[..., :1], title="L", cbar=True)
    util.surf(RGB[:5, :7, 0])
    assert drawn == [2, 1]


def test_golden_resize(cases):
    arrays = np.load(cases / "imresize.npz")
    for key in [key for key in arrays if "_" in key]:
        name, up, down, *plain = key.split("_")
        resized = util.imresize_np(util.uint2single(arrays[name]), int(up) / int(down), not plain)
        np.testing.assert_allclose(resized, arrays[key], atol=1e-5, rtol=0, err_msg=key)


def test_golden_augment_and_colour(cases, tmp_path):
    augment = json.loads((cases / "augment.json").read_text())
    assert list(util.INVERSE_MODE) == augment["inverse"]
    for mode, expected in augment["modes"].items():
        assert util.augment_img(np.array(augment["input"]), int(mode)).tolist() == expected

    golden = np.load(cases / "colour.npz")
    for kind, rgb in [("uint8", golden["rgb"]), ("float", util.uint2single(golden["rgb"]))]:
        results = {
            "y": util.rgb2ycbcr(rgb),
            "ycbcr": util.rgb2ycbcr(rgb, only_y=False),
            "back": util.ycbcr2rgb(golden[f"ycbcr_{kind}"]),
        }
        for name, result in results.items():
            np.testing.assert_allclose(result, golden[f"{name}_{kind}"], atol=1e-6, rtol=0)
            assert result.dtype == rgb.dtype
    assert np.array_equal(util.single2uint(golden["to_uint8_input"]), golden["to_uint8_output"])
    for ending in ("png", "bmp", "tif"):
        util.imsave(golden["rgb"], tmp_path / f"a.{ending}")
        grey = util.imread_uint(tmp_path / f"a.{ending}", 1)[..., 0].astype(int)
        assert np.abs(grey - golden[f"grey_read_{ending}"]).max() <= 1


def test_golden_metrics(reference, cases):
    for case in json.loads((cases / "metrics.json").read_text())["cases"]:
        E, H = (follow_recipe(reference, case[side]) for side in ("estimate", "reference"))
        assert (E.sum(), H.sum()) == (case["estimate_sum"], case["reference_sum"])
        spaces = {"as_is": np.asarray, "y_rounded": util.rgb2ycbcr, "y_float": lambda x: 255 * util.rgb2ycbcr(x / 255)}
        for value in case["values"]:
            convert = spaces[value["space"]]
            for name, tolerance in [("psnr", 1e-4), ("ssim", 1e-6), ("psnrb", 1e-4)]:
                score = getattr(util, f"calculate_{name}")(convert(E), convert(H), value["border"])
                assert score == pytest.approx(float(value[name]), abs=tolerance), (case["name"], value)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_golden_bicubic_on_set5(reference, cases, scale):
    golden = json.loads((cases / "set5_bicubic.json").read_text())[f"x{scale}"]
    for name in golden["y_first"]["images"]:
        H = util.modcrop(read_image(reference / f"images/set5/HR/{name}.png"), scale)
        Y = util.rgb2ycbcr(H)
        made, made_y = (util.imresize_np(util.uint2single(image), 1 / scale) for image in (H, Y))
        stored = util.uint2single(read_image(reference / f"images/set5/LR_bicubic/X{scale}/{name}x{scale}.png"))
        for protocol, L, target, space in [
            ("y_first", made_y, Y, ""),
            ("kair_y", made, H, "_y"),
            ("kair_rgb", made, H, ""),
            ("files_y_rounded", stored, H, "_y"),
            ("files_y_float", stored, H, "_y"),
            ("files_rgb", stored, H, ""),
        ]:
            psnr, ssim = image_scores(
                util.single2tensor3(util.imresize_np(L, scale)),
                util.uint2tensor3(target),
                border=scale,
                names=(f"psnr{space}", f"ssim{space}"),
                y_rounded=protocol != "files_y_float",
            ).values()
            assert psnr == pytest.approx(golden[protocol]["images"][name]["psnr"], abs=0.002)
            assert ssim == pytest.approx(golden[protocol]["images"][name]["ssim"], abs=5e-5)


@torch.no_grad()
def test_golden_dncnn_variants(reference, cases):
    golden = json.loads((cases / "set12_dncnn25.json").read_text())
    network = DnCNN(in_nc=1, out_nc=1, nc=64, nb=17, act_mode="BR").eval()
    load_weights(network, reference / golden["weights"])
    for variant in golden["variants"]:
        H = follow_recipe(reference, variant["image"])
        L = util.single2tensor4(
            util.uint2single(H) + np.random.RandomState(0).normal(0, variant["sigma"] / 255, H.shape)
        )
        mode = ["plain", "pad", "split", "x8"].index(variant["inference"])
        arguments = {key: variant[key] for key in ("modulo", "refield", "min_size") if key in variant}
        scores = image_scores(utils_model.test_mode(network, L, mode, **arguments)[0], util.uint2tensor3(H))
        assert scores["psnr"] == pytest.approx(variant["psnr"], abs=0.002)
        assert scores["ssim"] == pytest.approx(variant["ssim"], abs=5e-5)
