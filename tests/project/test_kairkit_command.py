"""The `kairkit` command: recipes and the cache."""

import pytest

from kairkit.config.options import read_layers
from kairkit.config.recipes import Recipes
from kairkit.core.cache import cache_folder, cache_size
from tests.support.harness import ROOT, draw_photos

RECIPES = Recipes(ROOT / "options")


def kairkit(project, *argv):
    return project.command("kairkit.__main__", *argv)


def test_every_recipe_is_listed_with_a_description(project):
    lines = kairkit(project, "recipes").ok().text.splitlines()
    assert len(lines) == len([path for path in ROOT.glob("options/*/*.json") if path.stem != "default"])
    assert all(len(line.split()) > 2 for line in lines)
    assert "IMDN (Hui et al., 2019)." in next(line for line in lines if line.startswith("sr/imdn "))


@pytest.mark.parametrize("name", RECIPES.names)
def test_a_copy_stands_alone(name, tmp_path):
    assert read_layers(RECIPES.copy(name, tmp_path)).values == read_layers(ROOT / "options" / f"{name}.json").values


def test_a_copy_trains_and_is_never_replaced(project):
    kairkit(project, "copy", "denoising/small", "mine/first.json").ok()
    data = {"datasets.train.dataroot_H": "train", "datasets.test.dataroot_H": "test", "train.total_iter": 1}
    project.train(data, opt="mine/first.json").ok()
    edited = project.write("mine/first.json", "{}")
    kairkit(project, "copy", "denoising/small", "mine/first.json").refused("first.json", "exists")
    assert edited.read_text() == "{}"
    kairkit(project, "copy", "denoising/smal").refused('Did you mean "denoising/small"')


def test_the_cache_is_shown_and_cleared(project, monkeypatch):
    monkeypatch.setenv("KAIRKIT_CACHE", str(project.folder / "cache"))
    draw_photos(project.folder / "train", 5, (400, 400))  # small files are not worth caching
    project.train({"train.total_iter": 1}).ok()
    assert cache_size() > 0
    assert f"MB in {cache_folder()}" in kairkit(project, "cache").ok().text
    assert cache_size() > 0
    kairkit(project, "cache", "--clear").ok()
    assert cache_size() == 0
