import pytest

from tests.support.harness import Project


@pytest.mark.parametrize(("given", "meant"), [("30", "30_G.pth"), ("latest", "40_G.pth"), ("50", None)])
def test_basicsrs_name_for_a_file_of_ours_gets_a_hint(tmp_path, given, meant):
    project = Project(tmp_path)
    for step in (30, 40):
        project.write(f"{step}_G.pth", "")
    text = project.command("main_test", "--model_path", f"net_g_{given}.pth", "--input", ".", "--output", "out")
    text = text.refused(f"Cannot read net_g_{given}.pth").text
    assert f"names that run's file {meant}" in text if meant else "_G.pth" not in text
