"""What every dataset type promises, on small generated images."""

import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import io, ndimage
from torch.utils.data import DataLoader

from data import dataset_base, dataset_srmd
from data.dataset_dncnn import DatasetDnCNN
from data.dataset_restoration import RestorationDataset
from data.select_dataset import DATASETS, define_Dataset
from kairkit.core.errors import InputError
from kairkit.core.seed import seed_generators
from kairkit.degradations.kernels import anisotropic_gaussian, kernel_code
from kairkit.media.imageio import write_image
from utils.utils_image import augment_img, imresize_np, tensor2single3, to_float

_CLASSES = {DATASETS.resolve(name): name for name in reversed(DATASETS.entries)}
RESTORATION_TYPES = sorted(name for dataset, name in _CLASSES.items() if issubclass(dataset, RestorationDataset))
TYPES = [*RESTORATION_TYPES, "l"]


def picture(seed, height=78, width=85, channels=3):
    return np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)


def fill(folder, images):
    for number, image in enumerate(images):
        write_image(folder / f"{number}.png", image)
    return folder


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fill(tmp_path / "photos", map(picture, range(3)))


def build(kind, folder, phase="train", survey=True, **options):
    block = {"dataset_type": kind, "phase": phase, "dataroot_H": folder, "H_size": 24, "scale": 2, "lq_patchsize": 12}
    if DATASETS.resolve(kind).Options.model_fields["dataroot_L"].is_required():
        block["dataroot_L"] = folder
    return define_Dataset(block | {"n_channels": None} | options, survey=survey)


def draw(dataset, index, seed=0):
    seed_generators(seed)
    return dataset[index]


def same(first, second):
    return all(np.array_equal(first[key], second[key]) for key in first if not key.endswith("_path"))


def cut_off(path):
    path.write_bytes(path.read_bytes()[:3000])


@pytest.mark.parametrize("kind", RESTORATION_TYPES)
def test_training_sample_depends_on_the_seed_alone(kind, photos, monkeypatch):
    dataset = build(kind, photos)
    getattr(dataset, "set_step", lambda *_: None)(0, 1)
    cold = draw(dataset, 1)
    assert cold["H"].shape[1:] == (24, 24)
    assert all(cold[key].dtype == torch.float32 and cold[key].is_contiguous() for key in "LH")
    assert not all(same(cold, draw(dataset, 1, seed)) for seed in (1, 2, 3))
    assert same(cold, draw(dataset, 1))
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 18_000  # less than one of the images
    monkeypatch.setenv("KAIRKIT_CACHE_GB", "0")
    assert same(cold, draw(pickle.loads(pickled), 1))


@pytest.mark.parametrize("kind", TYPES)
def test_test_samples_are_fixed_and_leave_the_generators_alone(kind, photos):
    next_draws = lambda: (random.random(), np.random.rand(), torch.rand(1).item())  # noqa: E731
    seed_generators(1)
    expected = next_draws()
    seed_generators(1)
    dataset = build(kind, photos, "test", sigma_test=15)
    samples = list(dataset)
    assert next_draws() == expected
    assert len(samples) == 3 and same(samples[2], draw(dataset, 2, seed=5))
    assert dataset.check() == []


@pytest.mark.parametrize("phase", ["train", "test"])
@pytest.mark.parametrize("kind", TYPES)
def test_16_bits_give_the_samples_of_8(kind, phase, photos, tmp_path):
    deep = fill(tmp_path / "deep", [picture(seed) * np.uint16(257) for seed in range(3)])
    assert same(draw(build(kind, photos, phase), 0), draw(build(kind, deep, phase), 0))


@pytest.mark.parametrize("kind", RESTORATION_TYPES)
def test_small_image_is_named_and_padded(kind, photos, caplog):
    write_image(photos / "1.png", picture(0, 5, 30, 1))
    dataset = build(kind, photos, dataloader_batch_size=3, num_patches_per_image=1)
    assert "1.png is 30x5, smaller than the patch of 24" in caplog.text
    batch = next(iter(DataLoader(dataset, batch_size=3)))
    assert batch["H"].shape[2:] == (24, 24) and batch["L"].isfinite().all()


@pytest.mark.parametrize("kind", TYPES)
def test_inputs_are_used_or_refused(kind, photos, tmp_path):
    black = fill(tmp_path / "black", [0 * picture(0)] * 3)
    try:
        dataset = build(kind, photos, dataroot_L=black, scale=1)
    except InputError as error:
        assert "dataroot_L: would be ignored" in str(error)
    else:
        assert not dataset[0]["L"].any()


@pytest.mark.parametrize("kind", TYPES)
def test_every_option_is_explained(kind):
    assert all(field.description for field in DATASETS.resolve(kind).Options.model_fields.values())


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("sr", {"H_size": 50, "scale": 4}, "H_size: 50 is not a multiple of the scale, 4. Use 48 or 52"),
        ("usrnet", {"H_size": 64}, "Use 60 or 72"),
        ("blindsr", {"lq_patchsize": 16}, "Raise it to 32"),
        ("blindsr", {"n_channels": 1}, "n_channels"),
        ("blindsr", {"degradation_type": "bsrgan+"}, "degradation_type"),
        ("ffdnet", {"sigma": [50, 0]}, "sigma: should be one level or a range"),
        ("plain", {"dataroot_L": None}, "dataroot_L: is required"),
        ("plain", {"dataroot_L": ""}, "dataroot_L"),
        ("jpeg", {"quality_factor": 101}, "quality_factor"),
    ],
)
def test_bad_options_are_refused_without_files(kind, options, message):
    with pytest.raises(InputError, match=message):
        build(kind, "nowhere", **options)


def test_zero_means_zero(photos):
    for dataset in (build("dncnn", photos, sigma=0), build("ffdnet", photos, "test", sigma_test=0)):
        sample = dataset[0]
        assert torch.equal(sample["L"], sample["H"])
    assert build("usrnet", photos, sigma_max=0)[0]["sigma"] == 0


def locate(patch, image, step):
    """The mode that undoes a patch's orientation, and its corner in the image."""
    for mode in range(8):
        upright = augment_img(patch, mode)
        for top, left in step * np.argwhere((image[::step, ::step] == upright[0, 0]).all(axis=2)):
            if np.array_equal(image[top : top + len(patch), left : left + len(patch)], upright):
                return mode, top, left
    pytest.fail("not a patch of the image")


@pytest.mark.parametrize("kind", ["sr", "paired", "dpsr", "srmd"])
def test_patches_are_those_of_the_degraded_whole(kind, tmp_path, monkeypatch):
    kernel = anisotropic_gaussian(15, 0.5, 9, 1)
    monkeypatch.setattr(dataset_srmd, "random_srmd_kernel", lambda _: kernel)
    image, small = picture(0, 34, 37), picture(1, 11, 12)
    options = {"dataroot_L": fill(tmp_path / "L", [small])} if kind == "paired" else {}
    dataset = build("sr" if options else kind, fill(tmp_path / "H", [image]), scale=3, sigma=0, **options)
    clean = to_float(image[:33, :36])
    source = ndimage.convolve(clean, kernel[..., None], mode="wrap") if kind == "srmd" else clean
    whole = to_float(small) if options else imresize_np(source, 1 / 3)
    places = []
    for seed in range(60):
        sample = draw(dataset, 0, seed)
        mode, top, left = locate(tensor2single3(sample["H"]), clean, 3)
        L = augment_img(tensor2single3(sample["L"]), mode)
        assert np.abs(L[..., :3] - whole[top // 3 : top // 3 + 8, left // 3 : left // 3 + 8]).max() < 2e-6
        if kind == "srmd":  # the code describes the kernel as the patch is turned
            turned = augment_img(kernel, {3: 5, 5: 3}.get(mode, mode))
            assert np.allclose(L[0, 0, 3:18], kernel_code(turned, dataset.p), atol=1e-6)
        places.append((mode, top, left))
    assert [len(set(values)) for values in zip(*places)] == [8, 4, 5]


def test_usrnet_sample_holds_the_kernel_that_blurred_it(photos):
    dataset = build("usrnet", photos, sigma_max=0)
    for seed in range(10):
        sample = draw(dataset, 0, seed)
        blurred = ndimage.convolve(tensor2single3(sample["H"]), tensor2single3(sample["k"]), mode="wrap")
        darker = 255 * (blurred[:: sample["sf"], :: sample["sf"]] - tensor2single3(sample["L"]))
        assert darker.min() > -1e-3 and darker.max() < 1 + 1e-3


def test_usrnet_keeps_one_scale_for_a_batch(photos):
    dataset = build("usrnet", photos, dataloader_batch_size=3)
    seed_generators(0)
    plain = [{dataset[index]["sf"] for index in range(3)} for _ in range(30)]
    stepped = [dataset.set_step(7, step) or {dataset[0]["sf"] for _ in range(4)} for step in [*range(30), 3]]
    for scales in (plain, stepped):
        assert all(len(batch) == 1 for batch in scales) and set().union(*scales) == {1, 2, 3, 4}
    assert stepped[-1] == stepped[3]


@pytest.mark.parametrize("kind", ["dnpatch", "plainpatch"])
def test_pool_is_fixed_until_it_is_redrawn(kind, photos):
    dataset = build(kind, photos, num_sampled=2, num_patches_per_image=4)

    def pool():  # whatever the orientation
        return [tuple(sample["H"].flatten().sort().values.tolist()) for sample in dataset]

    first, last, later, other_run = (
        dataset.set_step(*at) or pool() for at in [(0, 1), (0, 19_999), (0, 20_000), (1, 1)]
    )
    assert len(first) == 8 and len({sample["H_path"] for sample in dataset}) == 2
    assert first == last and first != later and first != other_run
    dataset.update_data()
    assert pool() != other_run


@pytest.mark.parametrize("degradation", ["bsrgan", "bsrgan_plus"])
def test_blindsr_keeps_faces_upright_and_patches_aligned(degradation, tmp_path):
    ramp = np.broadcast_to(np.linspace(30, 220, 96).astype(np.uint8)[:, None, None], (96, 96, 3))
    write_image(tmp_path / "a_face.png", ramp)
    options = {"H_size": 96, "scale": 4, "degradation_type": degradation, "use_sharp": True, "shuffle_prob": 0.5}
    dataset = build("blindsr", tmp_path, **options)
    for seed in range(20):
        sample = draw(dataset, 0, seed)
        assert sample["L"].shape == (3, 12, 12) and sample["H"].shape == (3, 48, 48)
        assert sample["H"][0, -1, 0] > sample["H"][0, 0, 0] + 0.3
        assert abs(sample["L"].mean() - sample["H"].mean()) < 0.05


def test_srmd_is_tested_with_the_basis_of_its_training(photos):
    io.savemat("mine.mat", {"p": np.eye(225)[100:115]})
    meta = build("srmd", photos, kernel_path="mine.mat").meta
    assert build("srmd", photos, "test", meta=meta)[0]["L"][3:18, 0, 0].tolist() == pytest.approx(meta["kernel_code"])
    with pytest.raises(InputError, match="not the basis"):
        build("srmd", photos, "test", meta=build("srmd", photos).meta, kernel_path="mine.mat")


def test_unreadable_file_stops_by_name(photos):
    cut_off(photos / "1.png")
    dataset = build("dncnn", photos)  # the header is sound
    with pytest.raises(InputError, match=r"1\.png.*skip_unreadable"):
        dataset[1]
    (photos / "2.png").write_text("no image")
    with pytest.raises(InputError, match=r"2\.png.*skip_unreadable"):
        build("dncnn", photos)


def test_skipping_is_repeatable_and_counts_each_test_image_once(photos, caplog):
    cut_off(photos / "1.png")
    dataset = build("plain", photos, skip_unreadable=True)
    samples = [draw(dataset, 1, seed) for seed in range(12)]
    assert {sample["H_path"][-5:] for sample in samples} == {"0.png", "2.png"}
    assert caplog.text.count("Skipped") == 1
    assert same(samples[-1], draw(build("plain", photos, skip_unreadable=True), 1, 11))
    assert dataset.check() == []
    for kind in ("plain", "l"):
        assert [sample["L_path"][-5:] for sample in build(kind, photos, "test", skip_unreadable=True)] == [
            "0.png",
            "2.png",
        ]


@pytest.mark.parametrize("phase", ["train", "test"])
def test_skipping_every_file_is_an_error(phase, photos):
    for path in photos.iterdir():
        cut_off(path)
    with pytest.raises(InputError, match="No file of this dataset can be read"):
        build("dncnn", photos, phase, skip_unreadable=True)[0]


def test_check_lists_every_fault_in_one_pass(tmp_path, caplog):
    clean = fill(tmp_path / "H", [picture(0, 80, 80)] * 3 + [picture(0, 8, 8)])
    inputs = fill(tmp_path / "L", [picture(0, 40, 40)] * 2 + [picture(0, 20, 20), picture(0, 4, 4)])
    cut_off(clean / "0.png")
    (inputs / "0.png").write_bytes(b"")
    faults = build("sr", clean, dataroot_L=inputs, survey=False).check()
    assert len(faults) == 3
    assert all(text in fault for text, fault in zip(["cut off", "empty", "imply scale 4"], faults))
    assert "3.png is 8x8" in caplog.text


def test_start_reads_a_bounded_number_of_headers_and_no_pixels(photos, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="imply scale 1"):
        build("sr", photos, dataroot_L=photos)
    measured = []
    monkeypatch.setattr(dataset_base, "read_image", lambda *_: pytest.fail("decoded"))
    monkeypatch.setattr(dataset_base, "image_size", lambda path, _: measured.append(path) or (50, 50))
    for number in range(2500):
        (photos / f"{number}.jpg").touch()
    assert len(build("dncnn", photos)) == 2503 and 500 <= len(measured) <= 1000


def test_replaced_file_is_decoded_again(photos):
    dataset = build("l", photos)
    dataset[0], dataset[0]
    write_image(photos / "0.png", picture(9))
    assert np.array_equal(tensor2single3(dataset[0]["L"]), to_float(picture(9)))


def test_subclass_can_lean_on_the_attributes(photos):
    class Quiet(DatasetDnCNN):
        def __init__(self, opt):
            super().__init__(opt)
            self.paths_H, self.patch_size, self.sigma = self.paths_H[:2], 10, 0

    dataset = Quiet({"phase": "train", "dataroot_H": str(photos)})
    sample = dataset[1]
    assert len(dataset) == 2 and sample["H"].shape == (3, 10, 10) and torch.equal(sample["L"], sample["H"])


def test_example_of_the_manual(photos):
    manual = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")
    Path("mine.py").write_text(manual.split("```python")[-1].split("```")[0])
    sample = build("mine.py:Posterized", photos)[0]
    assert sample["H"].shape == (3, 24, 24) and len(sample["L"].unique()) == 8
