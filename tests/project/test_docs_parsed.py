"""Every command in the manual suits its program's parser, and every option in it is one that kairkit reads."""

import re
import shlex

import pytest

from kairkit.config.json_file import read_json
from kairkit.config.yaml_file import read_yaml
from tests.project.manual import WRITTEN, blocks, commands_in_text, commands_of_block, name_of, spans
from tests.project.parsing import check, check_assignment, faults_of
from tests.support.harness import ROOT

SECTIONS = ("path", "datasets", "netG", "netD", "train", "test", "val", "export")
DOTTED_KEY = re.compile(rf"({'|'.join(SECTIONS)})(\.(?!log$|json$|py$)\w+)+(=\S+)?")


def check_commands(text, pytest_parser):
    """Those that are run have met their parser there."""
    fenced = [command for block in blocks(text) for command in commands_of_block(*block)]
    for command in [one for one in fenced if not one.is_run and one.words[0] != "cd"] + commands_in_text(text):
        check(command, pytest_parser)


def check_options(text, scratch):
    for span in spans(text):
        if span.startswith("--set ") or DOTTED_KEY.fullmatch(span):
            for word in shlex.split(span) if "'" in span else span.split():
                if word != "--set":
                    check_assignment(word)
        elif re.match(r'"\w+": ', span):
            check_entry(span, scratch)
    for language, code in blocks(text):
        if language in ("json", "jsonc"):
            for entry in [code.strip()[1:-1]] if code.startswith("{") else re.split(r'\n(?=")', code):
                check_entry(entry, scratch)
        elif language in ("yaml", "yml"):
            (scratch / "snippet.yml").write_text(code, encoding="utf-8")
            options = read_yaml(scratch / "snippet.yml", lambda _: False)[0]
            assert not faults_of(options), faults_of(options)
            assert (ROOT / options.get("extends", ".")).exists(), options["extends"]


def check_entry(text, scratch):
    """A piece of an option file, which must be right in one of its sections."""
    (scratch / "snippet.json").write_text("{" + re.sub(r": N\b", ": 1", text) + "\n}", encoding="utf-8")
    entry = read_json(scratch / "snippet.json")[0]
    places = [entry, {"datasets": {"train": entry}}, *({name: entry} for name in SECTIONS if name != "datasets")]
    if set(entry) <= {"train", "test"} and "dataset_type" in text:
        places = [{"datasets": entry}]
    assert not all(map(faults_of, places)), f"{text}: {faults_of(places[0])}"


@pytest.fixture
def check_page(pytestconfig, tmp_path):
    def both(text):
        check_commands(text, pytestconfig._parser)
        check_options(text, tmp_path)

    return both


@pytest.mark.filterwarnings("ignore:The module torch.distributed.launch")
@pytest.mark.parametrize("page", WRITTEN, ids=name_of)
def test_a_pages_commands_and_options_are_sound(page, check_page):
    check_page(page.read_text(encoding="utf-8"))


WRONG = {
    "`main_test.py --inptu`": "--inptu",
    "| `main_export.py --format tflite` |": "tflite",
    "`python main_train.py --check`": "required",
    "`kairkit copy sr/smal mine.json`": "no recipe",
    "`kairkit scor`": "invalid choice",
    "`main_train.py --opt options/sr/absent.json`": "there is no",
    "`main_train.py --opt options/sr/small.json --set train.queue_size=8`": "no effect",
    "`main_train.py --opt X.json --set train.total_itre=8`": "total_itre",
    "`torchrun --nproc_per_nod 4 main_train.py --opt X.json`": "--nproc_per_nod",
    "`torchrun --nproc_per_node 4 kairkit-train --opt X.json`": "kairkit-train",
    "```text\ntorchrun main_train.py --opt X.json --ranks 2\n```": "--ranks",
    "```sh\nsbatch --tiem=1 examples/train.sbatch --opt X.json\n```": "--tiem",
    "```sh\nsbatch examples/train.sbatch --opts X.json\n```": "--opt",
    "`srun python main_train.py --opt X.json --launcher pbs`": "pbs",
    "```\npython benchmarks/loading.py --only absent\n```": "absent",
    "`video_loading.py --round 5`": "--round",
    "```sh\npython benchmarks/absent.py\n```": "no program",
    "```sh\nrsync a b\n```": "no program",
    "`make dem`": "no dem",
    "`make demo TASKS=sr`": "no TASKS",
    "`make demo TASK=absent`": "absent",
    "`pytest tests/models/test_backbones.py -k zebra`": "zebra",
    "`pytest tests/absent.py`": "absent",
    "`pytest --zebra`": "zebra",
    "`KAIRKIT_DOWNLOAD=1 pytest tests`": "KAIRKIT_DOWNLOAD",
    '`pip install ".[vidoe]"`': "vidoe",
    "`train.G_optimiser_lr`": "G_optimiser_lr",
    "`--set train.precision=bf61`": "bf61",
    '`"fats": true`': "fats",
    '```jsonc\n"train": {"dataset_type": "sr", "H_szie": 8}\n```': "H_szie",
    '```json\n"netG": {"net_type": "absent"}\n```': "absent",
    "```yaml\ntrain: {total_iter: many}\n```": "many",
}


@pytest.mark.parametrize("text", WRONG, ids=WRONG.values())
def test_a_wrong_page_fails(text, check_page):
    with pytest.raises(AssertionError, match=WRONG[text]):
        check_page(text)
