import json
import os
import subprocess
import zipfile

import jsonschema
import pytest

from kairkit.config.json_file import read_json
from kairkit.media.imageio import read_image
from tests.support.harness import ROOT, STARTUP, USER, assignments
from tools import write_reference


def test_the_wheel_is_one_package(installed):
    (wheel,) = installed.parent.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"kairkit"}
    assert {"kairkit/options/schema.json", "kairkit/py.typed", "kairkit/run/report/page/page.js"} <= set(names)
    assert "kairkit/metrics/niqe_model.txt" in names


def test_the_installed_commands_work_in_a_folder_with_its_own_utils_and_models(project, installed):
    for name in ("utils.py", "models/__init__.py", "data/__init__.py", "main_train.py"):
        project.write(name, "raise SystemExit('the wrong module')")
    project.write("mine.py", "from models.model_plain import ModelPlain as Mine, __file__ as where\nprint(where)")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [installed, project.folder, STARTUP]))}
    spawned = {"dataloader_num_workers": 1, "dataloader_start_method": "spawn", "dataset_type": USER + "Spoilt"}
    for command in ("kairkit-train", "kairkit-test"):
        flags = ["--opt", "opt.json", *assignments({"model": "mine.py:Mine", "datasets.train": spawned, "nproc": 2})]
        (script,) = installed.glob(f"*/{command}*")
        done = subprocess.run([script, *flags], cwd=project.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert str(installed / "kairkit" / "models") in done.stdout
    assert "mean of 2" in done.stdout


def test_the_installed_api_trains_and_restores_beside_the_programs_own_modules(project, installed):
    for name in ("utils.py", "models.py", "data/__init__.py", "config.py", "metrics.py"):
        project.write(name, "MINE = True")
    program = """
        import utils, kairkit, models, data, config, metrics

        if __name__ == "__main__":
            spawned = {"dataloader_num_workers": 1, "dataloader_start_method": "spawn"}
            result = kairkit.train("opt.json", {"datasets.train": spawned})
            print(kairkit.ROOT, kairkit.load(result.weights)("test/0.png").shape)
            assert all(module.MINE for module in (utils, models, data, config, metrics))
    """
    assert f"{installed / 'kairkit'} (40, 48, 3)" in project.python(program, as_script=True, path=[installed]).ok().text


def test_a_type_checker_sees_the_installed_api(project, installed):
    project.write(
        "typed.py",
        "import kairkit\nreveal_type(kairkit.train('a').weights)\nreveal_type(kairkit.train())\n"
        "reveal_type(kairkit.ModelBase.describe_protocol)\nkairkit.lod",
    )
    # Reading torch's own types would take a minute.
    project.write("mypy.ini", "[mypy]\nfollow_imports = skip\n[mypy-kairkit.*]\nfollow_imports = silent")
    text = project.python("from mypy.main import main; main(args=['typed.py'])", path=[installed], fresh=True).text
    for words in (
        'pathlib.Path"',
        'int"',
        "kairkit.models.model_base.ModelBase) -> ",
        'no attribute "lod"',
        "Found 1 error",
    ):
        assert words in text.replace("._local", ""), text


def test_the_schema_and_the_reference_page_are_current():
    pytest.importorskip("pydantic", "2.11")  # an older one spells the same schema otherwise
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
