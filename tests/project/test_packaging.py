import json
import os
import subprocess
import sys
import zipfile

import jsonschema
import pytest

from kairkit.config.json_file import read_json
from kairkit.media.imageio import read_image
from tests.support.harness import ROOT, USER, assignments
from tools import write_reference


def test_the_wheel_works_in_a_folder_with_its_own_utils_and_models(project, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", site], cwd=ROOT, check=True)
    (wheel,) = site.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"kairkit"}
    assert "kairkit/options/schema.json" in names
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", site / "lib", wheel]
    subprocess.run(pip, check=True)

    for name in ("utils.py", "models/__init__.py", "data/__init__.py", "main_train.py"):
        project.write(name, "raise SystemExit('the wrong module')")
    project.write("mine.py", "from models.model_plain import ModelPlain as Mine, __file__ as where\nprint(where)")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site / "lib"), str(project.folder)])}
    spawned = {"dataloader_num_workers": 1, "dataloader_start_method": "spawn", "dataset_type": USER + "Spoilt"}
    for command in ("kairkit-train", "kairkit-test"):
        flags = ["--opt", "opt.json", *assignments({"model": "mine.py:Mine", "datasets.train": spawned})]
        (script,) = (site / "lib").glob(f"*/{command}*")
        done = subprocess.run([script, *flags], cwd=project.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert str(site / "lib" / "kairkit" / "models") in done.stdout
    assert "mean of 2" in done.stdout


def test_the_schema_and_the_reference_page_are_current():
    for path, content in write_reference.generated().items():
        assert path.read_text(encoding="utf-8") == content, f"{path.name} is stale: run `make reference`"


def test_the_schema_accepts_every_recipe_and_rejects_a_wrong_type():
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "options" / "schema.json").read_text()))
    for path in (ROOT / "options").glob("*/*.json"):
        validator.validate(read_json(path)[0])
    for wrong in ({"train": {"precision": "bf61"}}, {"datasets": {"test_2": {"H_size": "big"}}}, {"model": "plian"}):
        with pytest.raises(jsonschema.ValidationError):
            validator.validate(wrong)


def test_the_example_task_trains_scores_and_runs_on_photos(project):
    source = (ROOT / "examples" / "colorize.py").read_text()
    assert len(source.splitlines()) <= 25 and source in (ROOT / "docs" / "new-task.md").read_text()
    opt = ROOT / "examples" / "colorize.json"
    changes = {"datasets.train.dataroot_H": "train", "datasets.test.dataroot_H": "test", "netG.nc": 8, "netG.nb": 3}
    changes |= {"datasets.train.H_size": 16, "train.total_iter": 40, "train.checkpoint_test": 10}
    project.train(changes, opt=opt).ok()
    first, *_, last = project.metrics("test", "colorize")
    assert project.scores(changes, opt=opt)["mean"]["psnr"] == last["psnr"] > first["psnr"] + 1
    project.test(changes, "--input", "test", "--output", "out", opt=opt).ok()
    assert read_image(project.folder / "out" / "0.png", None).shape == (40, 48, 3)
