"""`kairkit compare`: the table."""

import csv
import json
import shutil
import statistics

import pytest

import kairkit
from models.select_model import MODELS
from models.select_network import build_network
from tests.support.comparing import compare, rewrite_scores, table
from tests.support.harness import ROOT, TINY, Project, draw_photos
from tests.support.tasks import tiny_task

NETWORK = """
import torch

class Net(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(1, 1, {size}, padding="same")
        self.register_buffer("table", torch.ones(7))
"""


def test_a_row_has_the_options_that_differ_the_scores_and_the_costs(project):
    project.train({"task": "a"}).ok()
    project.train({"task": "b", "netG.nc": 4, "netG.act_mode": "BR", "_note": "wider next"}).ok()
    rewrite_scores(project.run("b"), psnr=[41.0, 40.5])
    rows = table(project, "runs/a", "runs/b")
    assert list(rows["a"])[:4] == ["run", "rank", "netG.nc", "netG.act_mode"]
    assert list(rows["a"])[4] == "best psnr" and list(rows["a"])[-2:] == ["parameters", "steps/s"]
    names = ("rank", "netG.nc", "best psnr", "best psnr step", "last psnr", "last psnr step")
    assert [rows["b"][name] for name in names] == ["1", "4", "41.0", "4", "40.5", "8"]
    assert float(rows["a"]["last E_psnr"]) == project.metrics("test", "a")[-1]["E_psnr"] and rows["a"]["rank"] == "2"
    network = build_network({**TINY["netG"], "in_nc": 1, "out_nc": 1, "nc": 4, "act_mode": "BR"})
    assert int(rows["b"]["parameters"]) == sum(parameter.numel() for parameter in network.parameters())
    assert float(rows["a"]["steps/s"]) > 0

    (project.run("b") / "train.log").unlink()
    assert table(project, "runs") == rows


def test_runs_that_differ_only_in_their_seed_give_a_mean_and_a_spread(project):
    for seed in (1, 2, 3):
        project.train({"task": f"seed{seed}", "train.manual_seed": seed, "train.checkpoint_print": seed}).ok()
    project.train({"task": "twin"}).ok()
    project.train({"task": "wider", "netG.nc": 8, "train.manual_seed": 4}).ok()
    last = [project.metrics("test", f"seed{seed}")[-1]["psnr"] for seed in (1, 2, 3)]
    rewrite_scores(project.run("wider"), psnr=[0, (max(last) + statistics.mean(last)) / 2])

    rows = table(project, "runs")
    mean = rows["mean of seed1, seed2, seed3"]
    assert len(rows) == 6 and mean["rank"] == mean["train.manual_seed"] == "" and int(rows["wider"]["rank"]) > 1
    assert float(mean["last psnr"]) == pytest.approx(statistics.mean(last))
    assert float(mean["last psnr sd"]) == pytest.approx(statistics.stdev(last))
    assert "twin has the options and the seed of seed1" in compare(project, "runs").ok().text

    rows = table(project, "runs/seed1", "runs/seed2", "runs/seed3", "runs/wider", "--means")
    assert [(row["seeds"], row["rank"]) for row in rows.values()] == [("3", "2"), ("1", "1")]
    assert list(table(project, "runs/seed1", "runs/seed2", "runs/wider", "--means", "--names", *"AAB")) == ["A", "B"]


def test_seeds_are_found_in_a_grid_of_folders_and_wherever_their_data_lies(project):
    for name in ("train", "test"):
        shutil.copytree(project.folder / name, project.folder / "copy" / name)
    project.train({"task": "grid/a"}).ok()
    moved = {f"datasets.{name}.dataroot_H": f"copy/{name}" for name in ("train", "test")}
    project.train({"task": "grid/b", "train.manual_seed": 2, **moved}).ok()
    project.train({"task": "grid/c", "train.manual_seed": 3, "datasets.train.dataroot_H": "test"}).ok()
    project.train({"task": "grid/d", "test.metrics": ["ssim"]}).ok()
    assert list(table(project, ".", "--means")) == ["mean of a, b", "c", "d"]
    assert "d has no psnr, and so no rank" in compare(project, ".").text


def test_a_seed_that_diverged_shows_in_the_mean(project):
    for seed in (1, 2):
        project.train({"task": f"seed{seed}", "train.manual_seed": seed}).ok()
    rewrite_scores(project.run("seed2"), psnr=[20.0, "nan"])
    rows = table(project, "runs")
    assert (rows["seed2"]["best psnr"], rows["seed2"]["last psnr"]) == ("20.0", "nan")
    assert rows["mean of seed1, seed2"]["last psnr"] == "nan"


def test_runs_of_other_code_or_training_files_are_no_seeds_and_their_code_is_not_run(project):
    project.replace(netG={"net_type": "net.py:Net"})
    for task, size in (("a", 3), ("b", 5)):
        project.write("net.py", NETWORK.format(size=size))
        project.start({"task": task, "train.manual_seed": size}).finish().ok()
    draw_photos(project.folder / "train", 6)
    project.start({"task": "c", "train.manual_seed": 7}).finish().ok()
    project.write("net.py", "raise SystemExit")
    rows = table(project, "runs", "--html", "page.html")
    assert [(name, row["parameters"]) for name, row in rows.items()] == [("a", "10"), ("b", "26"), ("c", "26")]
    assert rows["a"]["code in net.py"] != rows["b"]["code in net.py"] == rows["c"]["code in net.py"]
    assert [row["training files"][:2] for row in rows.values()] == ["5 ", "5 ", "6 "]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"datasets.test.dataroot_H": "train"}, "datasets.test has other files (5 samples, not 2)"),
        ({"datasets.test.sigma_test": 5}, "datasets.test.sigma_test is 5.0, not 25.0"),
        ({"test.border": 3}, "test.border is 3, not 0"),
        ({"test.x8": True}, "test.x8 is true"),
        ({"test.tile": 24}, "tiles of 24"),
    ],
)
def test_a_run_that_was_scored_otherwise_is_marked_and_not_ranked(project, changes, reason):
    project.train({"task": "odd", **changes}).ok()
    rewrite_scores(project.run("odd"), psnr=[50.0, 50.0])
    project.train({"task": "usual"}).ok()
    project.train({"task": "usual_too", "netG.nc": 4}).ok()
    rows = table(project, "runs", "--markdown", "table.md")
    assert {name: bool(row["rank"]) for name, row in rows.items()} == {"odd †": False, "usual": True, "usual_too": True}
    assert "**50" not in (project.folder / "table.md").read_text("utf-8")
    assert reason in compare(project, "runs").text.partition("† odd is not ranked")[2]


def test_the_same_test_in_other_words_is_ranked(project):
    shutil.copytree(project.folder / "test", project.folder / "copy")
    project.train({"task": "a"}).ok()
    blind = {"dataroot_H": "copy", "dataset_type": "Denoising", "sigma": [0, 55], "sigma_test": 25, "H_size": 9}
    project.train({"task": "b", "datasets.test": blind, "test": {"border": 0, "metrics": ["psnr"]}}).ok()
    told = {f"datasets.{name}.dataset_type": "fdncnn" for name in ("train", "test")}
    project.train({"task": "c", **told, "netG.net_type": "fdncnn", "netG.in_nc": 2}).ok()
    assert sorted(row["rank"] for row in table(project, "runs").values()) in (["1", "1", "3"], ["1", "2", "2"])


def test_a_set_of_another_name_is_the_same_and_a_run_that_notes_little_hides_no_difference(project):
    project.train({"task": "a", "datasets.test": None, "datasets.val": TINY["datasets"]["test"]}).ok()
    (project.run("a") / "report.html").unlink()
    project.train({"task": "b"}).ok()
    project.train({"task": "c", "test.tile": 24}).ok()
    assert list(table(project, "runs")) == ["a", "b", "c †"]


def test_each_test_set_is_judged_by_itself_and_by_its_files_as_they_were(project):
    second = {"datasets.test_2": {"dataset_type": "dncnn", "dataroot_H": "more"}}
    for seed, task in enumerate("ab"):
        draw_photos(project.folder / "more", 1, seed=seed)
        project.train({"task": task, "netG.nc": 4 + seed, **second}).ok()
    assert list(table(project, "runs")) == ["a", "b"]
    assert list(table(project, "runs", "--metrics", "psnr", "test_2/psnr")) == ["a", "b †"]


def test_scores_from_before_a_change_of_the_test_are_left_out(project):
    project.train({"datasets.test.sigma_test": 1, "train.total_iter": 4}).ok()
    (first,) = (project.run() / "options").iterdir()
    first.rename(first.with_name("opt_200101_000000.json"))  # a start within the same second would replace it
    project.train().ok()
    rewrite_scores(project.run(), psnr=[50.0, 20.0])
    assert table(project, "runs")["run"]["best psnr"] == "20.0"
    text = compare(project, "runs").text
    assert "scored otherwise until step 4" in text and "had another datasets.test.sigma_test at an earlier" in text


def test_a_blank_image_does_not_count_as_in_the_runs_own_best(project):
    shutil.copy(draw_photos(project.folder / "flat", 1, (1, 1)) / "0.png", project.folder / "test/flat.png")
    project.train({"test.metrics": ["psnr"]}).ok()
    noted = json.loads((project.models() / "run.json").read_text())["validations"][-1]["G"]
    assert float(table(project, "runs")["run"]["last psnr"]) == noted != project.metrics("test")[-1]["psnr"]


def test_lower_can_be_better(project):
    changes = {"test.metrics": ["psnr", "torch.nn:L1Loss"], "train.best_metric": "L1Loss", "train.best_mode": "min"}
    for width, scores in ((4, [0.2, 0.3]), (5, [0.4, 0.25])):
        project.train({"task": f"nc{width}", "netG.nc": width, **changes}).ok()
        rewrite_scores(project.run(f"nc{width}"), L1Loss=scores)
    rows = table(project, "runs").values()
    assert [(row["rank"], row["best L1Loss"]) for row in rows] == [("1", "0.2"), ("2", "0.25")]


@pytest.mark.parametrize("stored", ["format_1", "format_1_task", "format_2"])
def test_stored_runs_are_read_and_left_as_they_are(tmp_path, stored):
    shutil.copytree(ROOT / "tests/stored_runs" / stored, tmp_path / "old")
    project = Project(tmp_path)
    draw_photos(tmp_path / "train", 2)
    shutil.copytree(tmp_path / "old/test", tmp_path / "test")
    project.train().ok()
    before = {path: path.read_bytes() for path in (tmp_path / "old").rglob("*") if path.is_file()}
    rows = table(project, "old/runs/run", "runs/run", "--html", "page.html")
    recorded = json.loads((tmp_path / "old/runs/run/metrics.jsonl").read_text().splitlines()[-1])
    old = rows["old/runs/run"]
    assert (float(old["best psnr"]), old["best psnr step"]) == (recorded["psnr"], "4") and int(old["parameters"]) > 0
    assert {row["rank"] for row in rows.values()} == {"1", "2"}
    assert before == {path: path.read_bytes() for path in (tmp_path / "old").rglob("*") if path.is_file()}


def test_a_run_is_read_while_it_trains_and_enters_no_mean(project):
    endless = {"train.total_iter": 10**6, "train.checkpoint_save": 4, "train.keep_last": 1}
    running = project.start({**endless, "task": "going"}).wait_for("iter:      13")
    for _ in range(3):
        row = table(project, "runs/going", "--html", "page.html")["going"]
        assert int(row["last psnr step"]) >= 12 and row["state"].endswith(" of 1,000,000")
    running.process.kill()
    running.process.join()
    with open(project.run("going") / "metrics.jsonl", "a") as file:
        file.write('{"step": 999999, "phase": "test", "psnr": 9')
    behind = project.start({**endless, "task": "behind", "train.manual_seed": 2, "train.checkpoint_test": 10**5})
    behind.wait_for("iter:       1")
    rows = table(project, "runs")
    assert list(rows) == ["behind", "going"] and rows["behind"]["best psnr"] == ""
    assert int(rows["going"]["last psnr step"]) < 999999


def test_seeds_that_have_not_come_equally_far_enter_no_mean(project):
    for seed in (1, 2):
        project.train({"task": f"seed{seed}", "train.manual_seed": seed}).ok()
    rewrite_scores(project.run("seed2"), psnr=[20.0])
    assert list(table(project, "runs")) == ["seed1", "seed2"]
    text = compare(project, "runs").text
    assert "seed2 and seed1 were last validated at other steps" in text and "step 8 are missing from" in text


@pytest.mark.parametrize("task", MODELS.entries)
def test_runs_of_every_task_are_compared(tmp_path, task):
    project, changes, _ = tiny_task(task, tmp_path)
    for seed in (1, 2):
        project.train({**changes, "task": f"seed{seed}", "train.manual_seed": seed, "train.total_iter": 1}).ok()
    metric = json.loads((project.models("seed1") / "run.json").read_text())["metric"]
    rows = table(project, "runs", "--html", "page.html")
    assert list(rows) == ["seed1", "seed2", "mean of seed1, seed2"]
    assert float(rows["seed2"][f"last {metric}"]) == project.metrics("test", "seed2")[-1][metric]


def test_what_cannot_be_compared_is_refused_before_anything_is_written(project):
    project.train({"train.save_images": 0}).ok()
    (project.folder / "kair/models").mkdir(parents=True)
    for words, cause in [
        (["runs/nothing"], "does not exist"),
        (["opt.json"], "is a file"),
        (["train"], "no run of kairkit's"),
        (["kair"], "--all_steps"),
        (["runs", "--metrics", "pnsr"], 'Did you mean "psnr"?'),
        (["runs", "--columns", "best_psnr"], "There are: best psnr, best psnr step"),
        (["runs", "--html", "runs"], "is a folder"),
        (["runs", "--html", "runs/run/report.html"], "own report"),
        (["runs", "--latex", "table.csv"], "both name"),
        (["runs", "--names", "a", "b"], "one for each of the 1 runs"),
        (["runs", "--crop", "0"], "goes with"),
        (["runs", "--figure", "figure.jpg"], "should end in .png"),
        (["runs", "--figure", "figure.png"], "has saved a picture"),
    ]:
        compare(project, *words, "--csv", "table.csv").refused(cause)
    assert not list(project.folder.glob("table.*"))


def test_from_python(project, monkeypatch):
    project.train({"task": "a"}).ok()
    project.train({"task": "b", "netG.nc": 4}).ok()
    monkeypatch.chdir(project.folder)
    found = kairkit.compare([project.run("a"), "runs/b"], metrics="ssim", columns=["netG.nc", "last ssim"], csv="t.csv")
    expected = [
        {"run": task, "netG.nc": width, "last ssim": project.metrics("test", task)[-1]["ssim"]}
        for task, width in (("a", 6), ("b", 4))
    ]
    assert isinstance(found, kairkit.Table) and found.records() == expected
    assert [row["run"] for row in csv.DictReader((project.folder / "t.csv").read_text().splitlines())] == ["a", "b"]
    with pytest.raises(kairkit.InputError, match="`crop` goes with `html`"):
        kairkit.compare("runs", crop="0")
    with pytest.raises(kairkit.InputError, match="runs: is required"):
        kairkit.compare([])
