import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kairkit.config.json_file import MAX_BYTES, MAX_DEPTH, read_json
from kairkit.core.errors import InputError
from tests.support.harness import ROOT, TINY, USER
from utils import utils_option

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)

texts = st.text(st.sampled_from('ab /*"\\,:{}[]é日\t'), max_size=8).filter(
    lambda text: "\t" not in text or ":" not in text
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
gaps = st.sampled_from(["", " ", "\t", "\n", "\r\n", "\u00a0", ' // it\'s "x", {\n', "/* a // [ \n */", "/**/"])


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("json") / "opt.json"


def decorated(value, draw):
    """`value` as JSON, with comments and white space in every gap and perhaps trailing commas."""
    if isinstance(value, dict | list):
        if isinstance(value, dict):
            items = [f"{decorated(key, draw)}:{decorated(item, draw)}" for key, item in value.items()]
        else:
            items = [decorated(item, draw) for item in value]
        inside = ",".join(items) + ("," if items and draw(st.booleans()) else "") + draw(gaps)
        text = f"{{{inside}}}" if isinstance(value, dict) else f"[{inside}]"
    else:
        text = json.dumps(value, ensure_ascii=draw(st.booleans()))
    return draw(gaps) + text + draw(gaps)


@seeded
@given(st.dictionaries(texts, values), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.data())
def test_comments_commas_and_encodings_change_nothing(scratch, content, encoding, data):
    scratch.write_bytes(decorated(content, data.draw).encode(encoding))
    assert read_json(scratch)[0] == content


@seeded
@given(st.binary(max_size=40) | st.text('{}[]",:/*\\ a1\n', max_size=30).map(str.encode))
def test_any_bytes_give_options_or_a_message(scratch, content):
    scratch.write_bytes(content)
    try:
        assert isinstance(read_json(scratch)[0], dict)
    except InputError as error:
        assert scratch.name in str(error)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n/* x\n*/ "a": 1,\n  "a": 2}', ["line 4, column 3", "already set on line 3"]),
        ('{"path": {\r\n "root": "D:\\data"}}', ["line 2, column 13", "backslash"]),
        ('{"dataroot_H": ["sets\\train"]}', ["line 1, column 22", "control character"]),
        ('{"a": 1 // one\n "b": 2}', ["line 2, column 2", "comma"]),
        ('{"a": True}', ["column 7", "lower case"]),
        ('{"a": [,]}', ["column 8"]),
        ('{"a": 1} /* open', ["never closed"]),
        ('{"a": {"b": 1}\n', ["ends too soon"]),
        ('{"a": 1\uff0c"b": 2}', ["column 8", "plain ,"]),
        ("{\u201ca\u201d: 1}", ["column 2", 'plain "']),
        ('{"a": [200,000]}', ["column 13", "no separator"]),
        ('{"a": 100_000}', ["no separator"]),
        ("name: train_ESRGAN\n", ["YAML"]),
        ("PK\3\4\0\0\10\10", ["not a text file"]),
        ("// nothing", ["empty"]),
        ("[1]", ["one object"]),
        ('{"a":' + "[" * 10**5, [f"{MAX_DEPTH} levels"]),
        (" " * MAX_BYTES + "{}", ["at most"]),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_faults_of_syntax(scratch, text, words):
    scratch.write_bytes(text.encode())
    with pytest.raises(InputError) as raised:
        read_json(scratch)
    assert all(word in str(raised.value) for word in [scratch.name, *words]), raised.value


def test_old_code_pages(scratch, caplog):
    scratch.write_bytes('{"task": "x" // 去噪\n}'.encode("gbk"))
    assert read_json(scratch)[0] == {"task": "x"} and not caplog.text
    scratch.write_bytes('{"task": "données"}'.encode("cp1252"))
    assert read_json(scratch)[0] == {"task": "données"} and "not UTF-8" in caplog.text


def test_the_order_of_merging(project):
    keys = "abcdef"
    layers = ["x/default.json", "x/y/default.json", "x/y/z/default.json", "x/base.json", "x/y/z/run.json"]
    project.write("default.json", '{"stranger": 1}')
    for level, name in enumerate(layers):
        extra = {0: {"root": True}, 4: {"extends": "../../base.json"}}.get(level, {})
        project.write(name, json.dumps({"own": dict.fromkeys(keys[level:], level), "list": [level], **extra}))
    merged = utils_option.read_layers(project.folder / layers[-1], ["own.f=5", "text=a b", "nothing=null"])
    assert merged.values == {"own": dict(zip(keys, range(6))), "list": [4], "text": "a b", "nothing": None}
    assert merged.files == [(project.folder / name).resolve() for name in layers]

    alone = project.write("x/alone.json", '{"recursive": false}')
    assert utils_option.read_layers(alone).values == {}


def test_extends_names_a_circle_and_a_missing_file(project):
    project.write("a.json", '{"extends": "b.json"}')
    project.train(opt="a.json").refused("a.json, line 1", "no file", "b.json")
    project.write("b.json", '{"extends": ["opt.json", "a.json"]}')
    project.train(opt="a.json").refused("circle")


def test_all_faults_come_at_once_with_file_key_and_nearest_name(project):
    text = (project.folder / "opt.json").read_text()
    for old, new in {
        '"G_optimizer_lr"': '"G_optimiser_lr"',
        '"H_size": 16': '"H_size": -4',
        '"nc": 6': '"nc": "wide"',
    }.items():
        text = text.replace(old, new)
    project.write("opt.json", text)
    line = 1 + text[: text.index("G_optimiser_lr")].count("\n")
    project.train({"train.G_lossfn_type": "charbonier", "train.precision": "bf61", "scale": 0}).refused(
        "6 faults",
        f'opt.json, line {line}: train.G_optimiser_lr: unknown key. Did you mean "G_optimizer_lr"?',
        "datasets.train.H_size",
        "netG.nc",
        '--set: train.G_lossfn_type: there is no loss "charbonier". Did you mean "charbonnier"?',
        'Did you mean "bf16"?',
        "--set: scale: should be greater than 0",
    )
    assert not (project.folder / "runs").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": "plian"}, ['Did you mean "plain"']),
        ({"model": ""}, ["--set: model: ", "Built in"]),
        ({"model": "nowhere.py:Task"}, ["no file", "nowhere.py"]),
        ({"model": USER + "Statefull"}, ['Did you mean "Stateful"']),
        ({"model": USER + "Pool"}, ["not a subclass"]),
        ({"model": "gan"}, ["train.gan_type: is required"]),
        ({"netG.net_type": "dcnn"}, ['Did you mean "dncnn"']),
        ({"netG": None}, ["netG.net_type: is required"]),
        ({"train": 3}, ["train: should be a section"]),
        ({"datasets.train": None}, ["datasets.train.dataset_type"]),
        ({"datasets.trian": TINY["datasets"]["train"]}, ['"train"']),
        ({"train.total_iter": True}, ["cannot be true"]),
        ({"train.total_iter": 2.5}, ["integer"]),
        ({"train.G_scheduler_type": "MultiStepLR"}, ["G_scheduler_milestones: is required"]),
        ({"tsak": "x"}, ['Did you mean "task"']),
        ({"datasets.train.dataroot_H": "absent"}, ["datasets.train", "absent"]),
        ({"path.pretrained_netG": "absent.pth"}, ["absent.pth"]),
        ({"n_channels": 3}, ["n_channels", "netG"]),
        ({"train.accumulation_steps": 4}, ["accumulation_steps", "6 samples"]),
    ],
    ids=str,
)
def test_one_message_for_each_fault(project, changes, words):
    project.train(changes).refused(*words)


def test_other_unknown_keys_warn_and_stay_readable(project):
    text = (
        project.train({"train.my_idea": 1, "train.D_optimizer_lr": 1, "total_iter": 2, "_note": ""}, "--check")
        .ok()
        .text
    )
    assert "train.my_idea: unknown key" in text and "train.D_optimizer_lr: has no effect" in text
    assert 'Did you mean "train.total_iter"' in text and "_note" not in text
    near_miss = {"train.G_optimizer_lr2": 1}
    project.train(near_miss, "--check").refused("G_optimizer_lr2")
    project.train({**near_miss, "model": USER + "KairStyle"}, "--check").ok()


def test_numbers_as_people_write_them_give_the_clean_run(project):
    project.train({"task": "whole"}).ok()
    project.train({"train": {"total_iter": 8.0, "G_optimizer_lr": "2e-3", "checkpoint_save": "2"}, "netG.nc": "6"}).ok()
    project.assert_same_run(8)


@pytest.mark.parametrize(("written", "meant"), [(1, [1]), ("0", [0]), ("0, 2", [0, 2]), (["1"], [1]), (None, None)])
def test_gpu_ids_as_people_write_them(scratch, written, meant):
    scratch.write_text(json.dumps({"gpu_ids": written}))
    assert utils_option.parse(scratch)["gpu_ids"] == meant


def test_zero_and_false_mean_zero_and_false(project):
    zeros = {"manual_seed": 0, "G_optimizer_lr": 0, "E_decay": 0, "checkpoint_test": 0, "G_optimizer_reuse": False}
    assert "Random seed: 0" in project.train({"train": zeros}).ok().text
    assert sorted(path.name for path in project.models().glob("8_*")) == ["8_G.pth", "8_state.pth"]
    assert {(record["phase"], record["lr"]) for record in project.metrics()} == {("train", 0)}


def test_the_saved_copy_runs_again_and_inherits_nothing(project):
    project.write("default.json", '{"train": {"G_lossfn_type": "l2"}}')
    assert "default.json" in project.train({"task": "whole", "model": USER + "Stateful"}).ok().text
    project.write("default.json", '{"train": {"G_optimizer_wd": 1, "E_warmup": true}}')
    (saved,) = (project.run("whole") / "options").iterdir()
    assert "Warning" not in project.train({"task": "run"}, opt=saved).ok().text
    project.assert_same_run(8)


def test_check_lists_every_bad_file_and_writes_nothing(project, monkeypatch):
    monkeypatch.setenv("KAIRKIT_CACHE", str(project.folder / "cache"))
    before = set(project.folder.rglob("*"))
    assert "OK" in project.train({}, "--check").ok().text
    assert set(project.folder.rglob("*")) == before
    for name in ("train/1.png", "train/3.png", "test/1.png"):
        (project.folder / name).write_bytes((project.folder / name).read_bytes()[:300])
    assert project.train({}, "--check").refused("datasets.train", "3.png", "datasets.test").text.count(".png") >= 3


@pytest.mark.parametrize("script", ["main_train", "main_test"])
def test_a_syntax_error_does_not_wait_for_torch(project, script):
    project.write("opt.json", "{oops}")
    code = (
        f"import sys, {script}; status = {script}.main(['--opt', sys.argv[1]]); print(status, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, project.folder / "opt.json"], cwd=ROOT, capture_output=True)
    assert done.stdout.split() == [b"2", b"False"]


def test_kairs_helpers(project):
    opt = utils_option.parse(project.folder / "opt.json", is_train=False)
    with pytest.raises(KeyError):
        opt["path"]["models"]
    nested = utils_option.dict_to_nonedict({"a": [{"b": 1}]})
    assert nested["a"][0]["c"] is None and "c" not in nested["a"][0]
    assert utils_option.dict2str({"a": 1, "b": {"c": None}}) == "  a: 1\n  b:[\n    c: None\n  ]\n"
