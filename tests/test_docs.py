"""Catches docs that have drifted from the code."""

import json
import re
import shlex
from pathlib import Path

import pytest
from conftest import ROOT

import analyze
import train_graph
from noesis_tools import checkpoint, launch

PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def read_page(name):
    return PAGES[name].read_text("utf-8")


@pytest.mark.parametrize("page", ["README.md", "commands.md", "flips.md", "forking.md"])
def test_python_examples_print_what_their_comments_say(page, monkeypatch):
    monkeypatch.setattr(launch, "GENERATOR_SAMPLE_COUNT", 40)
    code = "\n".join(re.findall(r"```python\n(.*?)```", read_page(page), re.S))
    lines = []
    namespace = {"print": lambda *values: lines.append(" ".join(map(str, values)))}
    exec(code, namespace | {"__name__": __name__})
    assert lines and lines == re.findall(r"print\(.*  # (.*)", code)


def test_the_baseline_commands_use_no_steps():
    item = {"question": "Ann has a hat. Who?", "steps": ["hat", "Ann"], "answer": "Ann"}
    Path("train.json").write_text(json.dumps([item]))
    for command in re.findall(r"train_graph.py (.*--written-steps 0.*)", read_page("forking.md")):
        run = train_graph.main([*shlex.split(command), "--coconut-steps=2"])
        assert run.stages == ["coconut answers"]
    assert checkpoint.load("runs/one-pass").model.config.max_thoughts == 1


def test_links_lead_to_files():
    for name, page in PAGES.items():
        links = re.findall(r"\]\((?!http)([^)#]+)", read_page(name))
        assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_shows_what_ask_prints(capsys):
    readme = read_page("README.md")
    analyze.main(["ask", re.search(r'analyze.py ask "(.*)"', readme)[1]])
    digits = r"confidence \S+"
    assert re.sub(digits, "", capsys.readouterr().out) in re.sub(digits, "", readme)


def test_the_lines_that_the_exercises_change_exist():
    rows = re.findall(r"^\| `(\S+\.py)` \| `(.+?)` \|", read_page("exercises.md"), re.M)
    assert rows
    for name, line in rows:
        assert (ROOT / name).read_text("utf-8").count(line) == 1, line
