import csv
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from data import scenes
from data.select_dataset import define_Dataset
from kairkit.core.errors import InputError
from kairkit.core.seed import seed_generators
from kairkit.media.words import read_word_vectors

BOX = [10, 8, 30, 20]


@pytest.fixture
def dataset(tmp_path):
    """Makes a set from rows. Its images are 60 wide and 40 high, and white just inside BOX."""

    def make(*rows, orientation=1, **options):
        pixels, exif = np.zeros((40, 60, 3), np.uint8), Image.Exif()
        pixels[8:20, 10:30], exif[0x0112] = 255, orientation
        for name in ("a.png", "17.jpg"):
            Image.fromarray(pixels).save(tmp_path / name, exif=exif)
        with open(tmp_path / "rows.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("img_id", "bbox", "query"), *rows])
        block = {"dataset_type": "grounding", "dataroot": str(tmp_path), "labels": str(tmp_path / "rows.csv")}
        return define_Dataset({**block, "resize_img": 120, **options})

    return make


def white_box(sample):
    """Where the stretched image is white, in the original's pixels."""
    rows, columns = (sample["image"][0] > 0.5).nonzero().T
    scale = (sample["size"] / 120).flip(0).repeat(2)
    return torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) * scale


@pytest.mark.parametrize(
    ("box_format", "text"),
    [("xyxy", "[10, 8, 30, 20]"), ("xywh", "(10.0,8,20,12)"), ("cxcywh", "20;14;20;12"), ("yxyx", "[ 8 10 20 30]")],
)
def test_box_formats(dataset, box_format, text):
    sample = dataset(("a.png", text, "the_white  thing"), box_format=box_format)[0]
    assert sample["box"].tolist() == white_box(sample).tolist() == BOX
    assert sample["query"] == "the white thing"


def test_training_draws_one_of_a_rows_phrases_and_testing_takes_each(dataset):
    rows = ("17", BOX, ["it's white", "A box"]), ("a.png", BOX, "[sic] box")
    assert [(s["id"], s["query"]) for s in dataset(*rows)] == [(0, "it's white"), (0, "A box"), (1, "[sic] box")]
    training = dataset(*rows, phase="train")
    assert len(training) == 2 and {training[0]["query"] for _ in range(40)} == {"it's white", "A box"}
    assert training.meta["vocabulary"] == ["a", "box", "it", "s", "sic", "white"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("a.png", [10, 8, 10, 20], "x"), "no area"),
        (("a.png", [10, 8, 62, 20], "x"), "reaches outside .*60 wide and 40 high"),
        (("a.png", [-2, 8, 30, 20], "x"), "reaches outside"),
        (("a.png", [0.1, 0.1, 0.5, 0.5], "x"), "fractions"),
        (("a.png", "[1,5, 2, 30, 40]", "x"), "four numbers"),
        (("a.png", "[1, 2, nan, 4]", "x"), "four numbers"),
        (("a.png", BOX, "['x', '_']"), "without words"),
        (("a.png", BOX, "['x', str(1)]"), "a list such as"),
        (("b.png", BOX, "x"), "no image .*b.png"),
    ],
)
def test_a_bad_row_is_named(dataset, row, message):
    with pytest.raises(InputError, match=f"rows.csv, line 3: .*{message}"):
        dataset(("a.png", BOX, "x"), row)


def test_a_box_one_pixel_outside_is_cut_and_a_missing_image_may_be_skipped(dataset, caplog):
    (sample,) = dataset(("b.png", BOX, "x"), ("a.png", [-0.5, 1, 61, 40], "x"), skip_unreadable=True)
    assert (sample["id"], sample["box"].tolist()) == (1, [0, 1, 60, 40]) and "b.png" in caplog.text


@pytest.mark.parametrize("orientation", range(2, 9))
def test_boxes_follow_a_photo_that_exif_turns(dataset, orientation, caplog):
    sample = dataset(("a.png", BOX, "x"), orientation=orientation, box_frame="stored")[0]
    assert sample["box"].tolist() == white_box(sample).tolist() != BOX and "EXIF" not in caplog.text
    assert dataset(("a.png", BOX, "x"), orientation=orientation)[0]["box"].tolist() == BOX and "EXIF" in caplog.text


def test_shifting_moves_the_box_with_the_image(dataset):
    training, places = dataset(("a.png", BOX, "x"), phase="train", shift=0.5), set()
    for seed in range(20):
        seed_generators(seed)
        sample = training[0]
        torch.testing.assert_close(sample["box"], white_box(sample))
        places.add(tuple(sample["box"].tolist()))
    assert len(places) > 15


def test_each_synthetic_phrase_fits_its_shape_alone():
    used = Counter()
    for scene in map(scenes.make_scene, range(300)):
        _, word, kind = scene.phrase.split()
        alike = [shape for shape in scene.shapes if shape.kind == kind]
        edges = {"left": (min, 0), "right": (max, 0), "top": (min, 1), "bottom": (max, 1)}
        if word in edges:
            pick, axis = edges[word]
            assert len(alike) > 1 and pick(alike, key=lambda s: s.box[axis] + s.box[axis + 2]) == scene.target
        else:
            assert [shape for shape in alike if shape.colour == word] == [scene.target]
        x1, y1, x2, y2 = scene.target.box
        assert tuple(scene.draw()[(y1 + y2) // 2, (x1 + x2) // 2]) == scenes.COLOURS[scene.target.colour]
        used.update(scene.phrase.split())
    assert set(used) == set(scenes.WORDS)


def test_synthetic_test_scenes_are_unseen_and_never_stand_in_for_real_ones():
    block = {"dataset_type": "grounding", "synthetic_scenes": 50, "resize_img": 16}
    pictures = {
        s["image"].numpy().tobytes() for phase in ("train", "test") for s in define_Dataset({**block, "phase": phase})
    }
    assert len(pictures) == 100
    with pytest.raises(InputError, match="training set is real"):
        define_Dataset({**block, "meta": {"synthetic": False}})
    with pytest.raises(InputError, match="labels: is required"):
        define_Dataset({**block, "dataroot": "images"})


def test_word_vectors(tmp_path):
    path = tmp_path / "vectors.txt"
    path.write_text("7 2\nThe 1 2\n, 0 0\nthe 3 4\nat name@host 9 9\nof -1e-1 .5 \nrare 5 6\ndog 7 8\n")
    found = {word: vector.tolist() for word, vector in read_word_vectors(path, {"dog", "cat"}, common=2).items()}
    assert found == {"the": [1, 2], "of": [pytest.approx(-0.1), 0.5], "dog": [7, 8]}
    with pytest.raises(InputError, match="none of the training"):
        read_word_vectors(path, {"cat"}, common=2)
    for line in ("dog 7", "dog 7 8 9", "dog 7 nan", "dog 7,0 8,0"):
        path.write_text(f"the 1 2\n{line}\n")
        with pytest.raises(InputError, match=r"line 2: .* 2 finite numbers"):
            read_word_vectors(path, {"dog"}, common=2)
