"""Reading and validating a data file."""

import json

import pytest

from noesis_tools.console import InputError
from noesis_tools.dataset import MAX_SENTENCE_LENGTH, Item, parse_item, read_items

FIELDS = {"question": "Ann has 3. She gets 4. How many?", "steps": ["3", "7"], "answer": "7"}
LINE = json.dumps(FIELDS)


@pytest.mark.parametrize(
    "contents",
    [
        f"{LINE}\n{LINE}",
        f"\ufeff{LINE}\r\n\r\n{LINE}\r\n",
        json.dumps([FIELDS] * 2, indent=2),
        [FIELDS | {"answer": 7}, FIELDS | {"answer": 7.0, "id": None}],
        [FIELDS | {"steps": "3\r\n7\n"}, FIELDS | {"steps": [3, "", 7.0]}],
        [{key.title() + " ": value for key, value in FIELDS.items()}] * 2,
    ],
)
def test_equivalent_files_give_the_same_items(contents, write):
    assert read_items(write(contents)) == [Item(**FIELDS)] * 2


@pytest.mark.parametrize("steps", [None, [], "", float("nan")])
def test_missing_steps_are_an_empty_list(steps):
    assert parse_item(FIELDS | {"steps": steps}).steps == []


@pytest.mark.parametrize("answer", [0, False, 3.5])
def test_a_non_string_answer_is_converted_and_not_appended_to_the_steps(answer):
    assert parse_item(FIELDS | {"answer": answer})[1:] == (FIELDS["steps"], str(answer))


def test_the_answer_can_be_optional(write):
    path = write([{"question": "Why?"}, {"question": "Why?", "answer": " "}])
    assert read_items(path, require_answer=False) == [Item("Why?", [], "")] * 2
    assert parse_item({"Question": "Why?", "ANSWER": 1}, require_answer=False).answer == "1"


def test_gsm8k_format_gives_steps_and_an_answer():
    fields = {"question": "How many?", "answer": "Add <<1+2=3>>3.\nScale by 400.\n#### 1,200\n"}
    assert parse_item(fields) == Item("How many?", ["Add <<1+2=3>>3.", "Scale by 400."], "1,200")
    assert parse_item(fields | {"steps": ["3"]}) == Item("How many?", ["3"], "1,200")


def test_a_sentence_at_the_length_limit_is_accepted():
    assert parse_item(FIELDS | {"question": "word " * MAX_SENTENCE_LENGTH})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"answer": "7"}, "needs a question"),
        (FIELDS | {"question": " \u200b"}, "needs a question"),
        (FIELDS | {"answer": None}, "needs an answer"),
        (FIELDS | {"answer": ["7"]}, "needs an answer"),
        (FIELDS | {"answer": "Add.\n#### "}, "needs an answer after ####"),
        (FIELDS | {"steps": 3}, "steps must be a list"),
        (FIELDS | {"steps": [{}]}, "needs each step"),
        (FIELDS | {"steps": ["a"] * 65}, "65 steps are over the limit of 64"),
        (FIELDS | {"answer": "a " * 129}, ".* limit of 128 tokens"),
        (FIELDS | {"question": "a " * 257}, "a sentence is over the limit of 256 tokens"),
        (FIELDS | {"question": "A b. " * 513}, ".* limit of 512 sentences"),
        ("text", "needs to be a JSON object"),
    ],
)
def test_an_invalid_item_is_reported_with_its_number(fields, message, write):
    with pytest.raises(InputError, match=f"question 2: {message}"):
        read_items(write([FIELDS, fields]))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "one or more"),
        ("[]", "one or more"),
        (f"{LINE}\n{LINE[:-1]}", "not JSON.*line 2"),
        ("[" * 100_000, "not JSON"),
        (LINE.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_invalid_file_is_reported_with_the_cause(contents, message, write):
    with pytest.raises(InputError, match=message):
        read_items(write(contents))


def test_a_missing_file_is_an_input_error():
    with pytest.raises(InputError, match="missing.json"):
        read_items("missing.json")
