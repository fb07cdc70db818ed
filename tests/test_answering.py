"""The `ask` and `score` commands. test_graph_questions.py covers the parsing of their input."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import FORMAT_1, FORMAT_2, capture_error

import analyze
import noesis
import train_graph
from graphs import Graphs
from noesis_tools import checkpoint
from noesis_tools.dataset import Item
from noesis_tools.flags import build_settings, parse_flags
from noesis_tools.texts import Texts

EDGES = "007 1.10\n1.10 0\nx y\n"
FACTS = "Tom is a wug. Every wug is a Fep. Every dax is a zib."
ITEM = {"edges": [[3, 0], [0, 5], [2, 4]], "root": 3, "target": 5, "neg_target": 4}
EFFORT_KEYS = {"thoughts", "rounds", "confidence"}


@pytest.fixture
def run_command(capsys):
    def run_command(*argv):
        analyze.main([str(argument) for argument in argv])
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in argv else output

    return run_command


def remove_effort(result):
    assert result.keys() >= EFFORT_KEYS
    return {key: value for key, value in result.items() if key not in EFFORT_KEYS}


def save_text_model(tau):
    """Its confidence is always 0.5, and its answer is always `Yes`."""
    items = [Item("It is red. Is it?", [], "Yes"), Item("Blue?", [], "No")]
    task = Texts.from_items(items, depth=2)
    task.attach_data(items, [])
    run = train_graph.create_run({"tau": tau, "max_thoughts": 2, "retry": 1}, task)
    run.model.head.bias.data[task.token_ids["yes"]] = 1e3
    run.model.head.decoder_output.weight.data[0, task.token_ids["<end>"], 1] = 1e3
    checkpoint.save(run, "text.pt")
    return "--model=text.pt"


@pytest.mark.parametrize(
    ("candidates", "line", "expected"),
    [
        ("y 0", "Answer: 0", {"answer": "0", "path": ["007", "1.10", "0"]}),
        ("0", "Answer: yes", {"answer": "0", "path": ["007", "1.10", "0"], "reachable": True}),
        ("y", "Answer: no", {"answer": None, "path": [], "reachable": False}),
        ("x y", "Answer: neither", {"answer": None, "path": [], "reachable": False}),
    ],
)
def test_ask_answers_each_kind_of_question(candidates, line, expected, run_command, write):
    """Catches a changed JSON key, and a name that is converted to a number."""
    run = checkpoint.load(checkpoint.SHIPPED)
    run.model.config = replace(run.model.config, tau=0.8)  # a margin for a retrained verifier
    checkpoint.save(run, "model.pt")
    argv = "ask", write(EDGES), "007", *candidates.split(), "--model=model.pt"
    assert remove_effort(run_command(*argv, "--json")) == expected | {"verified": True}
    output = run_command(*argv)
    assert line in output
    assert "Read 5 nodes and 3 edges" in output
    assert "thought 1" in output


@pytest.mark.parametrize("model", [checkpoint.SHIPPED, FORMAT_1, FORMAT_2], ids=lambda p: p.name)
def test_every_format_works_in_ask_score_and_plots(model, run_command, write):
    """Catches a command that needs something which only the newest model has."""
    question = f"{FACTS} Is Tom a fep or zib?"
    output = run_command("ask", question, "--plot=search.svg", "--model", model)
    assert "Path: Tom -> wug -> Fep (checked" in output
    assert "Answer: Fep" in Path("search.svg").read_text()
    assert "100.0% with a valid path" in run_command("score", write([ITEM]), "--model", model)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["input"], "give FILE ROOT A"),
        (["input", "007"], "give FILE ROOT A"),
        (["input", "07", "x"], "no node named 07.*007"),
        (["input", "x", "x"], "must be different"),
        (["input", "007", "0", "--model", FORMAT_1], "never taught to say no"),
        (["input", "007", "x", "y", "--model", FORMAT_1], "never taught to say no"),
    ],
)
def test_an_invalid_question_is_reported_with_its_cause(arguments, cause, write):
    """Catches a traceback, or an answer to another question."""
    write(EDGES)
    assert re.search(cause, capture_error(analyze.main, "ask", *arguments))


def test_a_question_deeper_than_max_thoughts_is_not_verified(write, capsys):
    """Catches a confident `no` from a search that was truncated."""
    run = checkpoint.load(checkpoint.SHIPPED)
    budgets = (2,) * len(run.model.config.budgets)
    run.model.config = replace(run.model.config, budgets=budgets, max_thoughts=2)
    checkpoint.save(run, "short.pt")
    argv = "ask", write("".join(f"{i} {i + 1}\n" for i in range(20))), 0, 20, "--model=short.pt"
    capture_error(analyze.main, *argv)
    assert "NOT VERIFIED" in capsys.readouterr().out
    capture_error(analyze.main, *argv, "--json")
    assert json.loads(capsys.readouterr().out)["verified"] is False


def test_an_oversized_graph_gets_a_valid_training_command(write):
    """Catches suggested flags that train_graph.py rejects."""
    path = write("".join(f"{i} {i + 1}\n" for i in range(19)))
    message = capture_error(analyze.main, "ask", path, 0, 1, 2, "--model", FORMAT_1)
    assert "20 nodes and 19 edges" in message
    flags = parse_flags(message.split("train_graph.py")[1].split(), "", [Graphs], {})
    assert build_settings(Graphs, flags).nodes >= 20


def test_score_reads_each_kind_of_item_from_one_file(run_command, write):
    """Catches `expected` or `correct` of another item, and ignored --text or --thoughts."""
    question = f"{FACTS} Is Tom a fep or zib?"
    items = [
        ITEM | {"neg_target": 4.0},
        ITEM | {"target": 4, "neg_target": None},
        {"question": question, "answer": "Tom is a fep."},
        {"question": question, "answer": "zib"},
    ]
    result = run_command("score", write(items), "--json")
    assert (result["questions"], result["accuracy"], result["valid_paths"]) == (4, 0.75, 0.75)
    assert list(map(remove_effort, result["answers"])) == [
        {"answer": 5, "path": [3, 0, 5], "expected": 5, "correct": True},
        {"answer": None, "path": [], "reachable": False, "expected": None, "correct": True},
        {"answer": "Fep", "path": ["Tom", "wug", "Fep"], "expected": "Fep", "correct": True},
        {"answer": "Fep", "path": ["Tom", "wug", "Fep"], "expected": "zib", "correct": False},
    ]
    result = run_command("score", write([ITEM | items[2]]), "--text", "--thoughts=7", "--json")
    assert result["mean_thoughts"] == 7
    assert result["answers"][0]["answer"] == "Fep"
    assert "--thoughts must be" in capture_error(analyze.main, "score", "input", "--thoughts=9999")


def test_a_result_does_not_depend_on_the_other_items(run_command, write, shipped):
    """Catches results left in the order of the sorted chunks, and sensitivity to padding."""
    questions = shipped.task.generate(np.random.default_rng(0), np.arange(1, 13), skewed_fraction=1)
    items = [
        {"edges": edges[edges[:, 0] >= 0].tolist()}
        | dict(zip(("root", "target", "neg_target"), map(int, query), strict=True))
        for edges, *query in zip(*questions, strict=True)
    ]
    full, subset = (
        run_command("score", write(x), "--json")["answers"] for x in (items, items[::-3])
    )
    for first, second in zip(full[::-3], subset, strict=True):
        assert first == second | {"confidence": pytest.approx(second["confidence"], abs=2e-4)}


def test_a_confident_text_model_answers_and_is_scored(run_command, write, capsys):
    """Catches a lost spelling, and unknown words with no warning."""
    model = save_text_model(tau=0.1)
    result = run_command("ask", "Is it?", model, "--json")
    assert remove_effort(result) == {"answer": "Yes", "verified": True}
    items = [{"question": "Is it green?", "answer": answer} for answer in ("yes", "Maybe")]
    analyze.main(["score", write(items), model, "--json"])
    output, warnings = capsys.readouterr()
    assert "cannot read: green" in warnings
    assert "cannot write: maybe" in warnings
    assert list(map(remove_effort, json.loads(output)["answers"])) == [
        {"answer": "Yes", "expected": "yes", "correct": True},
        {"answer": "Yes", "expected": "Maybe", "correct": False},
    ]


def test_an_unsure_text_model_is_not_verified(capsys):
    """Catches a guess that is printed as an answer, with status 0."""
    argv = "ask", "Is it?", save_text_model(tau=0.9)
    assert "unsure at its limit of 2" in capture_error(analyze.main, *argv)
    assert "NOT VERIFIED. Its guess was Yes" in capsys.readouterr().out
    capture_error(analyze.main, *argv, "--json")
    assert json.loads(capsys.readouterr().out)["verified"] is False


@pytest.mark.parametrize(("index", "sentence"), [(0, "It is red."), (1, "It is Blue.")])
def test_ask_shows_the_attended_sentence(index, sentence, run_command, monkeypatch):
    """Catches an index that is off by one, or counted from the end."""
    compute_weights = noesis.CrossAttention.compute_weights

    def attend_to_one_sentence(self, x, memory):
        weights = torch.zeros_like(compute_weights(self, x, memory))
        weights[..., index] = 1
        return weights

    monkeypatch.setattr(noesis.CrossAttention, "compute_weights", attend_to_one_sentence)
    output = run_command("ask", "It is red. It is\nBlue. Is it?", save_text_model(tau=0.1))
    assert set(re.findall("attended to: (.*)", output)) == {sentence}


def test_the_default_model_is_the_users_run_only_once_it_is_finished(run_command, write):
    """Catches answers from a partly trained model that the user did not select."""
    run = checkpoint.load(checkpoint.SHIPPED)
    analyze.DEFAULT_CHECKPOINT.parent.mkdir(parents=True)
    for finished, name in [(False, "the shipped model"), (True, "your default run")]:
        run.finished = finished
        checkpoint.save(run, analyze.DEFAULT_CHECKPOINT)
        assert name in run_command("score", write([ITEM]))
