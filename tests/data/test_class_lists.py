"""Labels from a CSV file, and one folder split for training and testing."""

import random
import shutil
from collections import Counter

import pytest
from PIL import Image

from data.holdout import held_out
from data.select_dataset import define_Dataset
from kairkit.core.errors import InputError


@pytest.fixture
def folder(tmp_path):
    for name in ("a/1.png", "a/2.png", "b/1.png", "b/café.jpg", "x.1.png"):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "images" / name)
    return tmp_path


def listed(folder, text, **keys):
    (folder / "labels.csv").write_text(text, encoding="utf-8")
    block = {"dataset_type": "classes", "dataroot": str(folder / "images"), "labels": str(folder / "labels.csv")}
    dataset = define_Dataset(block | {"phase": "train", "image_size": 8} | keys)
    return dataset.meta["classes"], {sample["file"]: sample["label"] for sample in dataset}


def test_rows_name_files_as_people_type_them(folder):
    rows = f"x.1,dog\nb\\1.png,cat\nA/2.PNG,dog\ncafe\u0301,cat\n{folder / 'images/a/1.png'},cat\n./b/1.png,cat\n"
    labels = {"a/1.png": 0, "a/2.png": 1, "b/1.png": 0, "b/café.jpg": 0, "x.1.png": 1}
    assert listed(folder, "File, Class\n" + rows) == (["cat", "dog"], labels)


def test_other_headings_numbered_classes_and_unlisted_files(folder):
    text = "id;notes;breed\na/1.png;;10,0\na/2.png;;9\n"
    assert listed(folder, text, label_columns=["id", "breed"]) == (["9", "10"], {"a/1.png": 1, "a/2.png": 0})


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("image,label\na/1.png,cat", {}, "label_columns"),
        ("file,class\na/1.png,cat\na/9.png,dog", {}, 'line 3: there is no image "a/9.png"'),
        ("file,class\n1.png,cat", {}, 'line 2: "1.png" may be'),
        ("file,class\na/2.png,cat\n2,dog", {}, 'line 3: .* "dog" here and "cat" above'),
        ("file,class\na/1.png,cat\na/2.png,Cat", {}, '"Cat" and "cat"'),
        ("file,class\na/1.png,big cat\na/2.png,big  cat.", {}, "Spell them alike"),
        ("file,class\na/1.png,cat\na/2.png,#N/A", {}, "line 3: #N/A is a formula's error"),
        ("file,class\na/1.png,cat\na/2.png,cat", {}, "just one class"),
        ("file,class\na/1.png,cats", {"meta": {"classes": ["cat", "dog"]}}, 'line 2: .*"cats".*"cat"'),
        ("file,class\na/1.png,cat", {"dataroot": ["a", "b"]}, "one folder"),
    ],
)
def test_a_faulty_list_is_refused(folder, text, keys, message):
    with pytest.raises(InputError, match=message):
        listed(folder, text, **keys)


@pytest.mark.parametrize("seed", range(5))
def test_new_files_move_no_others(seed):
    rng = random.Random(seed)
    names = [rng.choice([f"IMG_{rng.randrange(9999)}.jpg", f"{rng.getrandbits(64):x}.png"]) for _ in range(400)]
    files = {f"{number % 2}/{name}": (number % 2, name) for number, name in enumerate(names)}
    fewer = dict(rng.sample(sorted(files.items()), 200))
    assert held_out(fewer, 0.25) == held_out(files, 0.25) & fewer.keys()
    assert held_out(files, 0.1) < held_out(files, 0.25) and 70 < len(held_out(files, 0.25)) < 130


@pytest.mark.parametrize("pattern", ["{:04}.jpg", "IMG_{}.JPG", "day/shot ({}).png"])
def test_numbered_files_give_each_class_its_share(pattern):
    sizes = [200, 40, 12, 2, 1]
    files = {(label, n): (label, pattern.format(n)) for label, size in enumerate(sizes) for n in range(size)}
    counts = Counter(label for label, _ in held_out(files, 0.2))
    assert all(abs(counts[label] - 0.2 * size) <= 2 for label, size in enumerate(sizes[:3]))
    assert (counts[3], counts[4]) == (1, 0)


def test_a_split_survives_a_move_and_a_corrected_label(tmp_path):
    for name, number in ((name, number) for name in "ab" for number in range(20)):
        (tmp_path / "here" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "here" / name / f"{name}{number}.png")

    def side(root, phase):
        block = {"dataset_type": "classes", "dataroot": str(tmp_path / root), "image_size": 8, "holdout": 0.3}
        return {sample["file"][2:] for sample in define_Dataset(block | {"phase": phase})}

    train, test = side("here", "train"), side("here", "test")
    assert len(train | test) == len(train) + len(test) == 40
    shutil.move(tmp_path / "here", tmp_path / "there")
    for name in (min(train), min(test)):
        shutil.move(tmp_path / "there/a" / name, tmp_path / "there/b" / name)
    assert (side("there", "train"), side("there", "test")) == (train, test)
