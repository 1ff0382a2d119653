"""`main_test.py` on several weights, or on all steps of a run."""

import csv

import pytest
import torch

import kairkit
from tests.support.harness import assignments

SECOND_SET = {"datasets.test_2": {"dataset_type": "dncnn", "dataroot_H": "train", "name": "Mine"}}


def rows(project):
    return list(csv.DictReader((project.folder / "table.csv").read_text("utf-8").splitlines()))


def test_all_steps_give_the_scores_of_their_validations(project):
    changes = {**SECOND_SET, "train.checkpoint_save": 5, "train.checkpoint_test": 5, "train.total_iter": 10}
    project.train(changes).ok()
    documents = project.scores(changes, "--all_steps", "--csv", "table.csv", "--markdown", "table.md")
    assert [row["weights"] for row in rows(project)] == ["5_G.pth", "5_E.pth", "10_G.pth", "10_E.pth"]
    for column, figure in (("test psnr", "{}psnr"), ("Mine ssim", "test_2/{}ssim")):
        validated = [record[figure.format(label)] for record in project.metrics("test") for label in ("", "E_")]
        assert [float(row[column]) for row in rows(project)] == validated
    assert documents[1] == project.scores(changes, "--model_path", documents[1]["weights"])
    best = max(float(row["test psnr"]) for row in rows(project))
    assert f"**{best:.2f}**" in (project.folder / "table.md").read_text()


def test_sets_of_one_label_keep_their_columns_and_the_shortest_flag_still_names_weights(project):
    project.train(SECOND_SET).ok()
    changes = {**SECOND_SET, "datasets.test.name": "Mine"}
    project.test(changes, "--m", project.models() / "4_G.pth", "--csv", "table.csv").ok()
    (row,), validated = rows(project), project.metrics("test")[0]
    assert (float(row["test psnr"]), float(row["test_2 psnr"])) == (validated["psnr"], validated["test_2/psnr"])


def test_a_damaged_step_is_passed_over_and_one_that_gives_nan_costs_no_other_row(project):
    project.train({"train.E_decay": 0}).ok()
    (project.models() / "2_G.pth").write_bytes(b"PK cut off")
    weights = project.load("4_G.pth")
    for tensor in weights.values():
        tensor.fill_(1e30)
    torch.save(weights, project.models() / "4_G.pth")
    outcome = project.test({}, "--all_steps", "--csv", "table.csv").refused("4_G.pth gave NaN", status=1)
    assert "Passing over 2_G.pth" in outcome.text
    assert {row["weights"]: bool(row["psnr"]) for row in rows(project)} == {
        "4_G.pth †": False,
        "6_G.pth": True,
        "8_G.pth": True,
    }


def test_weights_that_do_not_fit_cost_no_earlier_row(project):
    project.train().ok()
    project.train({"task": "other", "netG.nc": 4}).ok()
    files = [project.models() / "2_G.pth", project.models() / "8_G.pth", project.models("other") / "8_G.pth"]
    torch.save(dict(project.load("8_G.pth", "other")), files[2])  # as foreign weights, which describe nothing
    project.test({}, "--model_path", *files, "--csv", "table.csv").refused("does not fit")
    assert [row["weights"] for row in rows(project)] == ["2_G.pth", "8_G.pth"]


def test_weights_of_other_networks_describe_themselves_and_keep_their_pictures_apart(project):
    project.train({"task": "a"}).ok()
    project.train({"task": "b", "netG.nc": 4, "netG.act_mode": "L"}).ok()
    files = [project.models(task) / "8_G.pth" for task in "ab"]
    expected = {f"{task}/models/8_G.pth": project.metrics("test", task)[-1]["psnr"] for task in "ab"}
    for source in (["--opt", "opt.json"], assignments({"datasets.test": project.options["datasets"]["test"]})):
        project.command("main_test", "--model_path", *files, *source, "--csv", "table.csv", "--output", "out").ok()
        assert {row["weights"]: float(row["psnr"]) for row in rows(project)} == expected
    assert project.scores({"task": "b"}, "--all_steps")[-2]["mean"]["psnr"] == expected["b/models/8_G.pth"]
    assert len({path.read_bytes() for path in project.folder.glob("out/*/test/0_E.png")}) == 2


def test_a_wrong_request_is_refused_before_anything_is_scored(project):
    project.test({}, "--all_steps").refused("Train it first")
    project.train().ok()
    good = project.models() / "8_G.pth"
    assert "1 of 2" not in project.test({}, "--model_path", good, "gone.pth").refused("gone.pth").text
    project.test({}, "--all_steps", "--model_path", good).refused("takes no --model_path")
    project.test({}, "--model_path", good, good, "--input", "test").refused("one file of weights")
    project.test({}, "--input", "test", "--latex", "table.tex").refused("--latex holds scores")
    project.test({}, "--csv", "test").refused("is a folder")


def test_from_python(project, monkeypatch):
    project.train().ok()
    monkeypatch.chdir(project.folder)
    every = kairkit.test("opt.json", all_steps=True)
    assert [scores.weights.name for scores in every] == [
        f"{step}_{label}.pth" for step in (2, 4, 6, 8) for label in "GE"
    ]
    assert kairkit.test("opt.json", weights=[every[2].weights]) == [every[2]]
    assert every[2].mean["psnr"] == project.metrics("test")[0]["psnr"]
    with pytest.raises(kairkit.InputError, match="`all_steps` scores the run of `options`"):
        kairkit.test(all_steps=True)
