"""The manual's commands and examples, run as they are shown, page by page."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest

from fedsim.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
TUTORIALS = [ROOT / "docs/tutorials/analyst.md", ROOT / "docs/tutorials/researcher.md"]
HAS_ITS_OWN_TEST = ROOT / "docs/tutorials/federation.md"
BLOCK = re.compile(
    r"(?:^In `(?P<file>[^`]+)`[^\n]*\n\n)?^```(?P<language>\w+)\n(?P<code>.*?)^```"
    r"|^    (?P<command>fedsim (?:[^\n\\]|\\\n)+)",
    re.MULTILINE | re.DOTALL,
)
NEEDS_MORE = re.compile(
    r"mnist|cifar|imdb|data=text|genes|resnet|vgg|runtime=|cluster|_full|optuna"
)
OWN_MODULE = """
from torch import nn
def Net(inputs, outputs, width):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))
"""


def write_what_the_reader_has():
    rng = np.random.default_rng(0)
    school, before = np.repeat(np.arange(8), 20), rng.normal(size=160)
    after = np.where(school % 2, 1, -1) + before / 2 + rng.normal(size=160) / 2
    exam = pd.DataFrame({"school": school, "standLRT": before, "normexam": after})
    exam.to_csv("exam.csv", index=False)
    exam.drop(columns="normexam").to_csv("new_pupils.csv", index=False)
    exec(BLOCK.search(TUTORIALS[0].read_text())["code"], {})  # the hospitals
    Path("my_models.py").write_text(OWN_MODULE)


def blocks(page):
    return [
        block
        for block in BLOCK.finditer(page.read_text())
        if block["file"]
        or block["language"] == "python"
        or (block["command"] and not NEEDS_MORE.search(block["command"]))
    ]


def form(text):
    """Without the numbers, whose last digits depend on the machine, and without the spacing."""
    return " ".join(re.sub(r"-?\d[\d.,]*", "0", text).split())


def write_file(block):
    Path(block["file"]).parent.mkdir(parents=True, exist_ok=True)
    Path(block["file"]).write_text(block["code"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != HAS_ITS_OWN_TEST and blocks(page)],
    ids=lambda page: page.name,
)
def test_what_a_page_shows_works(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if page not in TUTORIALS:  # those start from an empty folder
        write_what_the_reader_has()
    monkeypatch.setitem(sys.modules, "notebook", notebook := ModuleType("notebook"))
    for block in blocks(page):
        if block["file"]:
            write_file(block)
        elif block["language"] == "python":
            exec(block["code"], vars(notebook))
        else:
            words = shlex.split(block["command"].replace("\\\n", " "), comments=True)
            assert main(words[1:]) == 0, block["command"]
            printed = form("".join(capsys.readouterr()))
            if shown := re.match(r"\s*```text\n(.*?)```", block.string[block.end() :], re.DOTALL):
                assert [line for line in shown[1].splitlines() if form(line) not in printed] == []
    for table in Path("runs").rglob("table.csv"):
        shown = table.with_name("report.html").read_text()
        assert all(f">{method}<" in shown for method in pd.read_csv(table)["method"])
        assert "<img" in shown
    for name in set(re.findall(r"`(table\.\w+)`", page.read_text())) if page in TUTORIALS else ():
        assert any(Path("runs").rglob(name)), name


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_no_command_of_a_tutorial_is_skipped(page):
    text = page.read_text()
    assert not re.search(r"^ *```(sh|bash|shell|console)", text, re.MULTILINE), "Indent commands."
    shown = re.findall(r"^[ \t]+(?:\$ )?(fedsim .*)", text, re.MULTILINE)
    run = [block["command"].splitlines()[0] for block in blocks(page) if block["command"]]
    assert shown
    assert shown == run


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/reference.py"))
    current = script["PAGE"].read_text() == script["page"]()
    assert current, "The reference is out of date. Run `python scripts/reference.py`."


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert any(Path("runs").rglob("summary.json"))


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in slugs, f"{target}#{anchor}"
