"""The manual hangs together: its links lead somewhere, and the files and modules that it names exist."""

import functools
import re

import pytest

from kairkit.core.moved import MOVED
from tests.project.manual import PAGES, WRITTEN, name_of
from tests.support.harness import ROOT


def test_the_readmes_commands_without_make_are_those_of_the_makefile():
    (block,) = re.findall(r"^```bat\n(.*?)^```", PAGES[0].read_text(encoding="utf-8"), re.M | re.S)
    makefile = (ROOT / "Makefile").read_text().replace(" --quiet", "").replace("$*", "dev")
    arguments = [line.partition("python ")[2] for line in block.splitlines()]
    assert len(arguments) == 4 and all(words and f" {words}" in makefile for words in arguments)


@functools.cache
def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_named_files_exist(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    folders = "kairkit|models|data|utils|tests|tools|benchmarks|examples"
    for name in re.findall(rf"(?<![\w/])(?:{folders})/[\w/]+\.py\b|\b(?:examples|options)/[\w/]+\.json\b", text):
        assert (ROOT / name).is_file() or page.stem == "from-kair", name  # that page names KAIR's files too


@pytest.mark.parametrize("page", WRITTEN, ids=name_of)
def test_the_examples_import_modules_under_todays_names(page):
    assert not set(MOVED) & set(re.findall(r"^from ([\w.]+) import", page.read_text(encoding="utf-8"), re.M))


def test_only_the_two_pages_of_figures_name_processors():
    naming = [page.stem for page in WRITTEN if re.search(r"Xeon|EPYC|Ice Lake", page.read_text(encoding="utf-8"))]
    assert naming == ["performance", "results"]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if page.parent.name == "docs" and f"(docs/{page.name})" not in readme] == []
