"""Graph questions from English, edge lists and data files, converted to tokens and back."""

from types import SimpleNamespace

import numpy as np
import pytest

from graphs import Graphs
from noesis import PAD
from noesis_tools import graph_questions
from noesis_tools.console import InputError
from noesis_tools.graph_questions import (
    build_from_edges,
    build_from_english,
    build_from_file,
    read_questions,
)

TASK = Graphs()
NO_TOKEN = graph_questions.get_grammar_tokens(TASK.nodes)["NO"]
FACTS = "Ann is a lorp. Every lorp is a Mib. Every tuv is a gex."
EDGE_ITEM = {"edges": [[3, 0], [0, 5], [2, 4]], "root": 3, "target": 5, "neg_target": 4}


def get_query_names(question):
    return [question.names[token] for token in question.query if token != PAD]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Is Ann a mib, or a gex?", "Ann Mib gex"),
        ("Is Ann a mib (or gex)?!", "Ann Mib gex"),
        ("Is \u201cAnn\u201d a 'mib'...", "Ann Mib"),
        ("is ann a mib!\n", "Ann Mib"),
        ("Is Ann a mib or quonk", "Ann Mib quonk"),
        ("O'Hare is a C++. Each C++ is a x-ray. Is O'Hare an x-ray?", "O'Hare x-ray"),
        ("No is an or. Each or is an a. Is No an a?", "No a"),
    ],
)
def test_names_in_a_question_exclude_punctuation(text, expected):
    assert get_query_names(build_from_english(TASK, f"{FACTS} {text}")) == expected.split()


def test_punctuation_in_facts_changes_no_token():
    plain = build_from_english(TASK, "Ann is a lorp. Every lorp is a mib. Is Ann a mib?")
    marked = build_from_english(TASK, 'Ann is a "lorp"! Every lorp, is a mib... Is Ann a mib?')
    assert np.array_equal(plain.sentences, marked.sentences)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{FACTS} Is Anne a mib?", "no node named anne in the facts; the nearest are ann"),
        (f"{FACTS} Is Ann a mibs?", "no node named mibs .* nearest are mib"),
        (f"{FACTS} Is Ann a mib or gexx?", "no node named gexx .* nearest are gex"),
        (f"{FACTS} Is Ann a gex or quonk?", "no node named quonk"),
        (f"{FACTS} Is Zoe a mib or gex?", "no node named zoe"),
        (f"{FACTS} Every *mib* is a tuv. Is Ann a gex?", "differ only in punctuation"),
        (f"{FACTS} Is Ann a mib or mib?", "must be different"),
        ("Ann likes lorps. Is Ann a lorp?", "not `ann likes lorps`"),
        ("Is Ann a lorp?", "state the facts"),
        (FACTS, "reads only"),
        ("", "reads only"),
    ],
)
def test_an_invalid_question_is_refused_with_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        build_from_english(TASK, text)


def test_tokens_follow_the_sorted_names():
    """Catches a change of assignment, which would change the answers of saved models."""
    question = build_from_english(TASK, f"{FACTS} Is Ann a mib?")
    tokens = np.random.default_rng(0).permutation(TASK.nodes)[:5]
    assert [question.names[token] for token in tokens] == ["Ann", "gex", "lorp", "Mib", "tuv"]


def test_english_and_edges_give_the_same_prompt():
    english = build_from_english(TASK, "t is a w. Every w is a f. Is t a f?")
    edges = build_from_edges(TASK, ["tw", "wf"], "tf")
    for tensor in graph_questions.build_prompt(TASK, [english, edges]):
        assert tensor[0].tolist() == tensor[1].tolist()


def test_typed_names_are_normalized_like_those_in_the_file(write):
    question = build_from_file(TASK, write("Lima,La Paz\nLa Paz,007\n"), ["la\u00a0 paz", "007"])
    assert get_query_names(question) == ["La Paz", "007"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("a,007\n", "no node named 07 in .*; the nearest are 007"),
        ("a,La Paz\nLa\u200bPaz,07\na,b\n", "differ only in white space"),
        ("a,07\n" + "".join(f"a,n{i}\n" for i in range(70)), "72 nodes .* --nodes 72 --edges 144"),
    ],
    ids=["unknown name", "white space", "too large"],
)
def test_an_invalid_edge_list_question_is_refused(contents, message, write):
    with pytest.raises(InputError, match=message):
        build_from_file(TASK, write(contents), ["a", "07"])


def test_names_that_differ_in_letter_case_get_a_warning(write, capsys):
    build_from_file(TASK, write("home shop\nShop home\n"), ["home", "shop"])
    assert "different nodes: Shop, shop" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("candidates", "answer", "expected"),
    [
        ("gex or mib", "Ann is a mib.", "Mib"),
        ("gex or mib", " MIB ", "Mib"),
        ("gex or tuv", "Neither.", None),
        ("mib", True, "Mib"),
        ("gex", "No", None),
        ("gex", "Ann is not a gex.", None),
    ],
)
def test_exact_labels_are_read(candidates, answer, expected, write, capsys):
    item = {"question": f"{FACTS} Is Ann a {candidates}?", "answer": answer}
    (question,) = read_questions(TASK, write([item]))
    assert (question.names | {NO_TOKEN: None})[question.expected_token] == expected
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "answer",
    ["Ann can't be a gex.", "A mib, not a gex", "Ann is not a gex.", "Bob is a mib", "yes"],
)
def test_free_text_is_not_a_label(answer, write):
    item = {"question": f"{FACTS} Is Ann a mib or gex?", "answer": answer}
    with pytest.raises(InputError, match=f"question 2: the answer .{answer}. is not a label"):
        read_questions(TASK, write([EDGE_ITEM, item]))


@pytest.mark.parametrize(
    "item",
    [
        EDGE_ITEM | {"root": 0, "target": 3},
        EDGE_ITEM | {"target": 4, "neg_target": 5},
        EDGE_ITEM | {"neg_target": 0},
        {"question": f"{FACTS} Is Ann a mib?", "answer": "no"},
    ],
)
def test_a_label_that_disagrees_with_the_edges_is_reported(item, write, capsys):
    unreachable = EDGE_ITEM | {"target": 4.0, "neg_target": None}
    read_questions(TASK, write([EDGE_ITEM, unreachable, item]))
    warning = capsys.readouterr().err
    assert "1 of 3 questions" in warning and "question 3" in warning


def test_no_is_incorrect_for_an_unreachable_target(write):
    questions = read_questions(TASK, write([EDGE_ITEM | {"root": 0, "target": 3}]))
    run = SimpleNamespace(task=TASK, notes={})
    is_correct, is_valid = graph_questions.check_answers(run, questions, np.array([[NO_TOKEN]]))
    assert not is_correct.any() and not is_valid.any()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"root": None}, "needs a list of edges, a root"),
        ({"edges": [[1, 2, 3]]}, "edges must be pairs"),
        ({"target": 5.5}, "every node must be an integer"),
    ],
)
def test_an_invalid_edge_item_is_reported_with_its_number(fields, message, write):
    with pytest.raises(InputError, match=f"question 2: {message}"):
        read_questions(TASK, write([EDGE_ITEM, EDGE_ITEM | fields]))


def test_an_answer_is_decoded_to_the_users_names():
    question = build_from_edges(TASK, ["pq"], "pq")
    root, candidate, _ = question.query
    decoded = graph_questions.decode_answer(TASK, question, np.array([candidate, root, PAD]))
    assert decoded == {"answer": "q", "path": ["p", "q"], "reachable": True}
    decoded = graph_questions.decode_answer(TASK, question, np.array([NO_TOKEN]))
    assert decoded == {"answer": None, "path": [], "reachable": False}
