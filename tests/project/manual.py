"""The manual's pages, and the code and commands in them."""

import re
import shlex
from dataclasses import dataclass

from tests.support.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WRITTEN = [page for page in PAGES if "options" not in (page.stem, page.parent.name)]  # by hand, and not generated

OURS = {f"main_{name}.py": f"main_{name}" for name in ("train", "test", "export")}
OURS |= {f"kairkit-{name}": f"main_{name}" for name in ("train", "test", "export")}
OURS["kairkit"] = "kairkit.__main__"
_OTHERS = {"python", "python3", "pip", "pytest", "make", "torchrun", "srun", "sbatch"}
_BENCHMARKS = {path.name for path in (ROOT / "benchmarks").glob("*.py")}
_SHELLS = {"sh", "bash", "shell", "console", "bat"}
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)


def name_of(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def blocks(text):
    """`(language, code)` of each fenced block."""
    return _FENCE.findall(text)


def spans(text):
    """The code in running text and tables."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", _FENCE.sub("", text))]


@dataclass
class Command:
    words: list[str]
    """From the program's name on, without `python` or `python -m`."""
    environment: dict[str, str]
    whole: bool
    """False for a mention such as `main_test.py --input`, which may lack values and required arguments."""

    @classmethod
    def read(cls, line, whole=True):
        words, environment = shlex.split(line, comments=True), {}
        while words and (variable := re.fullmatch(r"([A-Z_]+)=(.*)", words[0])):
            environment[variable[1]] = variable[2]
            del words[0]
        if len(words) > 1 and words[0] in ("python", "python3"):
            words = words[2:] if words[1] == "-m" else words[1:]
        return cls(words, environment, whole)

    @property
    def is_run(self):
        """The others need other hardware, take minutes or install something. The demos have tests of their own."""
        program = self.words[0]
        return program in OURS or (program.startswith("examples/") and program != "examples/demo.py")


def commands_of_block(language, code):
    """Every line of a shell's block. Of a block without a language, those that start a known program."""
    if language == "bat":
        code = code.replace(".venv\\Scripts\\", "")
    lines = code.replace("\\\n", " ").splitlines()
    if language not in _SHELLS:
        lines = filter(_starts_a_program, lines) if language in ("", "text") else ()
    return [command for line in lines if (command := Command.read(line.removeprefix("$ "))).words]


def commands_in_text(text):
    found = filter(_starts_a_program, spans(text))
    return [Command.read(span, whole=bool(re.match(r"(python|torchrun) .* --", span))) for span in found]


def _starts_a_program(line):
    program, *arguments = re.sub(r"^([A-Z_]+=\S+ )+", "", line.strip()).split() or [""]
    is_script = re.fullmatch(r"(benchmarks|examples)/\w+\.py", program) or program in _BENCHMARKS
    return bool(arguments) and (program in OURS or program in _OTHERS or is_script)
