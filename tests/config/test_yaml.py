"""Our own option files in YAML."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kairkit.config.options import read_layers
from kairkit.config.yaml_file import read_change, read_yaml
from kairkit.core.errors import InputError

WORDS = st.text("abcXYZ é图/\\#:-'\"{}", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b_2", "on"]), inner),
    max_leaves=10,
)


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.yml").write_bytes(text.encode(encoding))
    return read_yaml(tmp_path / "a.yml")[0]


def test_a_run_from_yaml_is_the_run_from_json(project):
    project.write("opt.yaml", yaml.safe_dump(project.options))
    project.train({"task": "whole"}).ok()
    project.train(None, "--force_yml", "train:total_iter=4", opt="opt.yaml").ok()
    project.train(opt="opt.yaml").ok()
    project.assert_same_run(8)


def test_a_fault_has_its_line(project):
    project.write("mine.yml", "extends: opt.json\n\ntrain:\n  total_itr: 3\n  E_decay: 2\n")
    project.train(opt="mine.yml").refused("mine.yml, line 4: train.total_itr", "mine.yml, line 5: train.E_decay")


def test_inheritance(project):
    project.write("deep/default.json", '{"root": true, "a": 1, "b": 1, "c": 1}')
    project.write("deep/default.yml", "b: 2\nc: 2")
    project.write("deep/parent.yaml", "d: nets.py:Net")
    values = read_layers(project.write("deep/er/child.yml", "extends: ../parent.yaml\nc: 3")).values
    assert values == {"a": 1, "b": 2, "c": 3, "d": f"{(project.folder / 'deep/nets.py').resolve()}:Net"}
    assert read_layers(project.write("deep/child.json", "{}")).values == {"a": 1, "b": 1, "c": 1}


def test_json_under_a_name_of_yamls_still_opens(tmp_path):
    assert read(tmp_path, '{\n  // a comment\n  "a": 1e-4,\n}') == {"a": 1e-4}


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *[("1e-4", 1e-4), ("!!float 5e3", 5000), ("400_000", 400000), ("255.", 255), ("~", None), ("", None)],
        *[("True", True), ("off", False), ("y", "y"), ("010", "010"), ("1:30", "1:30"), ("2024-01-05", "2024-01-05")],
        *[("2024_01_05", "2024_01_05"), (r"D:\train\new", r"D:\train\new"), ("'{}x4'  # why", "{}x4")],
    ],
)
def test_values_are_read_as_meant(tmp_path, written, value):
    assert read(tmp_path, f"key: {written}") == {"key": value}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_as_editors_save_it(tmp_path, encoding):
    assert read(tmp_path, "# é\r\na:\r\n  b: café\r\n", encoding) == {"a": {"b": "café"}}


def test_anchors_give_copies_and_merge(tmp_path):
    values = read(tmp_path, "a: &a {x: 1, y: [2]}\nb: &b {x: 3, z: 4}\nc:\n  y: 5\n  <<: [*a, *b]\nd: *a")
    assert values["c"] == {"x": 1, "y": 5, "z": 4} and values["d"] == values["a"]
    assert values["d"]["y"] is not values["a"]["y"]


def laughs(use):
    levels = (f"a{n + 1}: &a{n + 1} {use.replace('@', ', '.join([f'*a{n}'] * 9))}" for n in range(30))
    return "\n".join(["a0: &a0 {x: 1}", *levels])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (laughs("[@]"), "20,000 keys and values"),
        (laughs("{<<: [@]}"), "20,000 keys and values"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]", "20,000 keys and values"),
        ("a: &a [*a]", "20,000 keys and values"),
        ("a: " + "[" * 5000, "nest 32 levels"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)), "nest 32 levels"),
        ("a: !!python/object/apply:os.mkdir [made]", "line 1: an option file holds plain values"),
        ("a: 1\nb: 2\na: 3", "line 3: a is already set on line 1"),
        ("a:\n\tb: 1", "line 2: .*no tabs"),
        ("a:\n\u00a0\u00a0b: 1", "line 2: .*invisible"),
        ("a: 1\n  b: 2", "line 2: .*indentation"),
        ("a: 1\nb:2\nc: 3", "line 2: .*a space after it"),
        ("dataroot: a\n  b:2", "line 1: .*runs on"),
        ('dataroot: "D:\\train"', "line 1: .*backslash"),
        ('dataroot: "D:\\data"', "line 1: .*backslash"),
        ("milestones: [50,000, 100,000]", "line 1: .*no separator"),
        ("a: !!float fast", "line 1: .*cannot be read as float"),
        ("a: 1\n---\na: 2", "line 2: .*one document"),
        ("a: \x07", "line 1: .*control character"),
        ("# nothing", "empty"),
        ("- a", "key: value"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_what_is_refused(tmp_path, monkeypatch, text, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)
    assert not (tmp_path / "made").exists()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(VALUES, st.booleans())
def test_what_is_dumped_is_read(tmp_path_factory, value, flow):
    text = yaml.safe_dump({"key": value}, default_flow_style=flow, allow_unicode=True)
    assert json.dumps(read(tmp_path_factory.getbasetemp(), text), sort_keys=True) == json.dumps(
        {"key": value}, sort_keys=True
    )


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"a1 \n\t:-[]{},#'\"\\|>?%@", ": ", "&a ", "*a", "<<: ", "!!int ", "!!bool ", "\\U"])))
def test_any_text_is_read_or_refused(tmp_path_factory, parts):
    try:
        assert isinstance(read(tmp_path_factory.getbasetemp(), "".join(parts)), dict)
    except InputError as error:
        assert "a.yml" in str(error)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-4", 1e-4), ("!!float 5e3", 5000), ("[1, 2]", [1, 2]), ("~", None), ("None", None), ("false", False)],
        *[("{}x4", "{}x4"), ("a=b #1: c", "a=b #1: c"), ("{lr: 1}", {"lr": 1}), ("-1", -1)],
        ("[__import__('os').getpid()]", ["__import__('os').getpid()"]),
    ],
)
def test_a_forced_value_is_never_evaluated(text, value):
    assert read_change(f"a:b={text}") == (["a", "b"], value)


@pytest.mark.parametrize("change", ["a:b", "a::b=1", "train.total_iter=1"])
def test_a_malformed_change_is_refused(change):
    with pytest.raises(InputError, match="section:key=VALUE"):
        read_change(change)
