"""Every shipped restoration recipe trains, and its weights then run on photos by themselves."""

import pytest

from kairkit.config.options import read_layers
from kairkit.media.imageio import read_image
from tests.support.harness import ROOT, draw_photos
from tests.support.recipes import run_shrunk

RECIPES = [
    path
    for folder in ("denoising", "sr", "deblocking", "gan", "realworld")
    for path in sorted((ROOT / "options" / folder).glob("*.json"))
    if path.name != "default.json"
]
FOR_A_CPU = ("small", "cpu", "noisy_only")  # how the names of recipes begin that were run to the end
every_recipe = pytest.mark.parametrize("path", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")


@every_recipe
def test_a_recipe_trains_and_its_weights_restore_photos(path, tmp_path):
    project, weights = run_shrunk(tmp_path, path, steps=1)
    draw_photos(tmp_path / "photos", 1, (29, 35))
    project.command("main_test", "--model_path", weights, "--input", "photos", "--output", "out").ok()
    scale = read_layers(path).values.get("scale", 1)
    (result,) = (tmp_path / "out").glob("*.png")
    assert read_image(result).shape[:2] == (29 * scale, 35 * scale)


@every_recipe
def test_a_recipe_has_a_length_and_says_if_it_was_not_run(path):
    train = read_layers(path).values["train"]
    assert train.get("total_iter") or train.get("total_epoch")
    assert path.stem.startswith(FOR_A_CPU) or "Not run to the end" in path.read_text()


def test_no_two_papers_recipes_share_a_run_folder():
    names = [path.stem for path in RECIPES if not path.stem.startswith(FOR_A_CPU)]
    assert len(set(names)) == len(names)


def test_a_stray_key_would_be_noticed(tmp_path):
    stray = tmp_path / "stray.json"
    stray.write_text(f'{{"extends": "{RECIPES[0].as_posix()}", "zzz": 1}}')
    with pytest.raises(AssertionError, match="zzz: unknown key"):
        run_shrunk(tmp_path, stray, steps=1)
