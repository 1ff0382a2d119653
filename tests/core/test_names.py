"""Who answers to `models`, `data` and `utils`: in new processes, from this checkout and from its wheel."""

import ast
import importlib
import os
import pickle
import re
import shutil
import subprocess
import sys

import pytest

import kairkit
from kairkit.core.moved import MOVED
from kairkit.core.names import FOLDERS, SCRIPTS
from tests.support.harness import ROOT, STARTUP, Project, draw_photos

ORDERS = {"kairkit first": "import kairkit\n{}", "kairkit last": "{}\nimport kairkit"}
either_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)


@pytest.fixture(params=["checkout", "wheel"])
def run(request, tmp_path):
    """Run a program in an empty folder, with kairkit somewhere behind it on the path."""
    home = ROOT if request.param == "checkout" else request.getfixturevalue("installed")
    project = Project(tmp_path)

    def run(code, *, fresh=False, **files):
        for name, text in files.items():
            project.write(f"{name.replace('__', '/', 1)}.py", text)
        if home != ROOT:  # the tests' own environment has the checkout installed
            code = f"import sys; sys.path[:] = [entry for entry in sys.path if entry != {str(ROOT)!r}]\n{code}"
        code += f"\nassert kairkit.__file__.startswith({str(home)!r})"
        return project.python(code, path=[home], fresh=fresh).ok().text

    return run


def test_importing_changes_no_path_and_imports_nothing_heavy(run):
    program = "import sys\npath = sys.path[:]\nimport kairkit\nassert sys.path == path and 'numpy' not in sys.modules"
    run(program, fresh=True)


@either_order
def test_a_programs_own_modules_win_and_ours_fill_their_gaps(run, order):
    mine = "import utils, models, main_train, data.loader as loader\nfrom models import mine"
    checks = """
from utils import utils_option, MINE
from utils.utils_errors import InputError
import utils.utils_option, data.select_dataset
assert (MINE, models.MINE, main_train.MINE, mine.MINE, loader.MINE) == (1, 2, 3, 4, 5)
assert utils_option is utils.utils_option is kairkit.utils.utils_option and InputError is kairkit.InputError
assert data.select_dataset is kairkit.data.select_dataset
try:
    from utils import absent
except ImportError as error:
    print(error)
"""
    names = ["utils", "models____init__", "main_train", "models__mine", "data__loader"]
    files = {name: f"MINE = {number}" for number, name in enumerate(names, 1)}
    assert "cannot import name 'absent'" in run(order.format(mine) + checks, **files)


def test_a_checkout_of_kair_gives_way_and_still_lends_what_we_lack(run):
    files = dict.fromkeys(
        ("models__select_model", "data__select_dataset", "utils__utils_option", "main_train"), "raise SystemExit(9)"
    )
    program = """
import kairkit, main_train
from utils import utils_option, utils_sisr
from data import select_dataset
assert (utils_option, select_dataset) == (kairkit.utils.utils_option, kairkit.data.select_dataset)
assert main_train is kairkit.main_train and utils_sisr.THEIRS
"""
    run(program, utils__utils_sisr="THEIRS = True", **files)


def test_a_script_in_a_fork_of_kair_that_does_not_ask_for_us_gets_its_own_code(run):
    files = dict.fromkeys(("models__select_model", "data__select_dataset", "utils__utils_option"), "THEIRS = True")
    program = """
from utils import utils_option
from models.select_model import THEIRS
import data.select_dataset
assert THEIRS and utils_option.THEIRS and data.select_dataset.THEIRS
import kairkit
"""
    run(program, **files)


def test_a_checkouts_folders_work_before_kairkit_is_imported(tmp_path):
    program = """
        from utils.utils_json import read_json
        import data.select_dataset, kairkit.config.json_file
        assert data is kairkit.data and read_json is kairkit.config.json_file.read_json
    """
    Project(tmp_path).python(program).ok()


def test_a_command_claims_the_names_while_it_runs(project):
    project.write("utils.py", "MINE = True")
    project.write(
        "mine.py", "import utils\nassert not hasattr(utils, 'MINE')\nfrom models.model_plain import ModelPlain"
    )
    program = """
        import sys, utils, kairkit
        sys.argv[1:] = ["--opt", "opt.json", "--set", "model=mine.py:ModelPlain", "train.total_iter=1"]
        assert kairkit.train() == 0 and sys.modules["utils"] is utils and utils.MINE
    """
    project.python(program).ok()


def test_short_and_old_names_are_the_same_modules():
    assert importlib.import_module("models.model_base").ModelBase is kairkit.ModelBase
    for name in ("models.backbones.resnet", "data.loader", "utils.utils_image", *MOVED):
        module = importlib.import_module(name)
        assert module is importlib.import_module(f"kairkit.{name}")
        if len(parts := MOVED.get(name, [name])) == 1:
            assert module.__name__ == module.__spec__.name == f"kairkit.{parts[0]}"


def test_a_split_module_passes_a_replaced_name_on(monkeypatch):
    from kairkit.config import user_code
    from utils import utils_registry

    monkeypatch.setattr(utils_registry, "is_reference", bool)
    assert user_code.is_reference is kairkit.config.registry.is_reference is bool


def test_pickles_of_a_release_open():
    assert pickle.loads(b"cutils.utils_option\nNoneDict\n)R.")["absent"] is None
    assert pickle.loads(b"cutils.utils_limits\nLimits\n)R.").multiple == 1
    assert pickle.loads(b"cmodels.network_resnet\nResNet\n.").__module__ == "kairkit.models.backbones.resnet"


def test_files_put_into_the_folders_run_and_resume(tmp_path):
    for name in ("kairkit", *FOLDERS):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "main_train.py", tmp_path)
    project = Project(tmp_path)
    for name in ("train", "test"):
        draw_photos(tmp_path / name, 2)
    project.write("models/network_mine.py", "from .frozen import freeze\nif __name__ == '__main__':\n    print('ran')")
    project.write(
        "models/model_mine.py",
        "from models.model_plain import ModelPlain\n"
        "class Counter:\n    steps = 0\n"
        "class Mine(ModelPlain):\n"
        "    def init_train(self):\n        super().init_train()\n        self.counter = Counter()\n"
        "    def pixel_loss(self):\n        self.counter.steps += 1\n"
        "        return self.counter.steps * super().pixel_loss()",
    )
    environment = {**os.environ, "PYTHONPATH": str(STARTUP)}
    ran = subprocess.run(
        [sys.executable, "-m", "models.network_mine"], cwd=tmp_path, env=environment, capture_output=True
    )
    assert ran.stdout.strip() == b"ran", ran.stderr
    program = """
        import main_train
        for changes in (["task=whole"], ["train.total_iter=5"], []):
            assert not main_train.main(["--opt", "opt.json", "--set", "model=models.model_mine:Mine", *changes])
    """
    project.python(program, path=[]).ok()
    project.assert_same_run(8)


def imported_names(nodes):
    """The modules that these statements import when they run."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            yield from imported_names(node.orelse)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+:\w+", str(node.value)):
            yield node.value  # a registry's entry
        else:
            yield from imported_names(ast.iter_child_nodes(node))


def test_our_own_code_never_uses_a_short_name():
    paths = [*ROOT.glob("main_*.py"), *(path for name in ("kairkit", *FOLDERS) for path in (ROOT / name).rglob("*.py"))]
    for path in paths:
        names = imported_names([ast.parse(path.read_text(encoding="utf-8"))])
        assert [name for name in names if name.partition(".")[0] in (*FOLDERS, *SCRIPTS)] == [], path


def test_the_bridges_stub_names_what_the_bridge_does():
    code, stub = (ast.parse((ROOT / "kairkit" / name).read_text()).body for name in ("bridge.py", "bridge.pyi"))
    assert [ast.unparse(node).replace("kairkit.", "") for node in code[1:]] == list(map(ast.unparse, stub))
