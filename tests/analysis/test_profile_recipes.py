import json

import kairkit
from tests.support.harness import ROOT, Project


def test_a_recipe_is_profiled_by_its_name(tmp_path):
    Project(tmp_path).command(
        "kairkit.__main__", "profile", "sr/small", "--size", 16, "--seconds", 0, "--json", "a"
    ).ok()
    row = json.loads((tmp_path / "a").read_text())
    by_name, by_file = (
        kairkit.profile(each, size=16, seconds=0) for each in ("sr/small", ROOT / "options/sr/small.json")
    )
    assert row["parameters"] == by_name.parameters == by_file.parameters


def test_a_file_of_that_name_wins(tmp_path):
    project = Project(tmp_path)
    project.write("sr/small", "")
    project.command("kairkit.__main__", "profile", "sr/small").refused("the file is empty")
