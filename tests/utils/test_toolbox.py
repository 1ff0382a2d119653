"""Bringing a script or a network file that was written for KAIR, as docs/kair-toolbox.md describes it."""

import re
import shutil

import pytest
import torch

from tests.support.harness import ROOT, Project
from utils import utils_image, utils_model

KAIR = dict.fromkeys(("models/select_model.py", "data/select_dataset.py", "utils/utils_option.py"), "")
SCRIPT, NETWORK = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/kair-toolbox.md").read_text("utf-8"), re.M | re.S)


def run(folder, files, program):
    project = Project(folder)
    for name, text in files.items():
        project.write(name, text)
    return project.python(program, as_script=True).ok().text


def test_the_manuals_script_runs_in_a_folder_of_its_own(project):
    shutil.copy(project.folder / "test" / "0.png", project.folder / "photo.png")
    run(project.folder, {}, SCRIPT)
    assert utils_image.imread_uint(project.folder / "small.png").shape == (20, 24, 3)


def test_the_manuals_network_trains_and_is_scored(project):
    project.write("my_net.py", NETWORK)
    project.replace(**{**project.options, "netG": {"net_type": "my_net.py:MyNet", "nc": 4}})
    project.train().ok()
    assert "model.1.sub.res.2.weight" in torch.load(project.models() / "8_G.pth")
    assert project.scores({}, "--model_path", project.models() / "8_G.pth")["mean"]["psnr"] > 0


def test_in_a_checkout_of_kair_our_names_win_and_it_lends_the_rest(tmp_path):
    theirs = "conv = classical_degradation = imsave = modcrop = extra = 'theirs'\nprint('loaded', __name__)"
    files = dict.fromkeys(("utils/utils_sisr.py", "utils/utils_image.py", "models/basicblock.py"), theirs)
    program = """
        import kairkit
        import models.basicblock as B
        from models import network_theirs
        from utils import utils_deblur, utils_image, utils_sisr
        assert all(map(callable, (B.conv, utils_sisr.classical_degradation, utils_image.imsave)))
        assert network_theirs.B is B and not hasattr(utils_deblur, "extra")
        print("ours")
        from utils.utils_sisr import extra
        assert {extra, utils_sisr.modcrop, utils_image.extra, B.extra} == {"theirs"} and not hasattr(B, "absent")
    """
    text = run(tmp_path, {**KAIR, **files, "models/network_theirs.py": "import models.basicblock as B"}, program)
    assert text.split("\nloaded ") == ["ours", "utils.utils_sisr", "utils.utils_image", "models.basicblock\n"]


def test_a_copy_of_our_folders_has_nothing_more_to_lend(tmp_path):
    shutil.copytree(ROOT / "utils", tmp_path / "utils")
    program = "import kairkit\nfrom utils import utils_pnp\nprint(hasattr(utils_pnp, 'absent'))"
    assert run(tmp_path, KAIR, program).strip() == "False"


def test_a_sister_project_keeps_its_modules_and_gets_those_that_it_lacks(tmp_path):
    program = """
        import kairkit
        from utils import utils_image, utils_sisr, utils_pnp
        print(utils_image.modcrop, utils_pnp.get_rho_sigma, utils_sisr.modcrop_np(utils_sisr.np.ones((3, 5)), 2).shape)
    """
    files = {"utils/utils_image.py": "modcrop = 'theirs'", "utils/utils_pnp.py": "get_rho_sigma = 'theirs'"}
    assert run(tmp_path, files, program).strip() == "theirs theirs (2, 4)"


@pytest.mark.parametrize(("size", "window"), [((70, 45), (48, 32)), ((5, 33), (8, 32))])
def test_mode_5_joins_four_windows_whatever_the_size(size, window):
    seen, L = [], torch.rand(1, 2, *size)

    def enlarge(x):
        seen.append(x.shape[-2:])
        return x.repeat_interleave(2, 2).repeat_interleave(2, 3)

    E = utils_model.test_mode(enlarge, L, mode=5, refield=16, sf=2, modulo=8)
    assert seen == [window] * 4 and torch.equal(E, enlarge(L))
