"""Read and validate a data file in Coconut's format or GSM8k's."""

import json
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from noesis import MAX_SENTENCE_LENGTH
from noesis_tools.console import InputError, as_input_error
from noesis_tools.tokenizer import normalize_text, segment_text, split_words

MAX_FILE_BYTES = 500_000_000
MAX_ITEM_COUNT = 1_000_000
MAX_SENTENCE_COUNT = 512  # in a question
MAX_STEP_COUNT = 64
MAX_STEP_LENGTH = 128  # tokens, in a step or an answer
JSON_VALUE_START = re.compile(r"[^\s,]")

T = TypeVar("T")


class Item(NamedTuple):
    question: str
    steps: list[str]
    answer: str


def read_json(path: Path | str) -> list[dict[str, Any]]:
    """The objects of a JSON list or of JSON Lines, with their keys in lower case."""
    with as_input_error(OSError):
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes")
        try:
            text = Path(path).read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    decoder = json.JSONDecoder()
    items: list[Any] = []
    offset = 0
    while match := JSON_VALUE_START.search(text, offset):
        try:
            value, offset = decoder.raw_decode(text, match.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not JSON: {error}") from None
        items += value if isinstance(value, list) else [value]
    if not 1 <= len(items) <= MAX_ITEM_COUNT:
        raise InputError(f"{path} must hold one or more questions, and at most {MAX_ITEM_COUNT:,}")
    return map_items(normalize_keys, items, path)


def map_items(function: Callable[[Any], T], items: Iterable, path: Path | str) -> list[T]:
    """Apply `function` to each item. An InputError gets `path` and the item's number."""
    results = []
    for number, item in enumerate(items, 1):
        try:
            results.append(function(item))
        except InputError as error:
            raise InputError(f"{path}, question {number}: {error}") from None
    return results


def normalize_keys(fields: object) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise InputError("needs to be a JSON object")
    return {str(key).strip().lower(): value for key, value in fields.items()}


def convert_to_int(value: Any) -> Any:
    """Undo a data frame's conversion to float: 7.0 is 7 and NaN is None. Other values stay."""
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def convert_to_text(value: object, description: str, required: bool = True) -> str:
    """A string or a number as text. A missing or blank value is "", unless it is `required`."""
    value = convert_to_int(value)
    is_missing = value is None or not normalize_text(str(value)).strip()
    if is_missing and not required:
        return ""
    if is_missing or not isinstance(value, str | int | float):
        raise InputError(f"needs {description}, as text")
    return str(value)


def check_length(text: str, max_length: int, description: str) -> None:
    # Counting characters first saves tokenizing nearly every text.
    if len(normalize_text(text)) > max_length and len(split_words(text)) > max_length:
        raise InputError(f"{description} is over the limit of {max_length} tokens: {text!r:.40}")


def parse_steps(value: object) -> list[str]:
    steps = value.splitlines() if isinstance(value, str) else value
    if not isinstance(steps, list):
        raise InputError("steps must be a list of texts")
    texts = [convert_to_text(step, "each step") for step in steps if str(step).strip()]
    if len(texts) > MAX_STEP_COUNT:
        raise InputError(f"{len(texts):,} steps are over the limit of {MAX_STEP_COUNT}")
    return texts


def parse_item(fields: object, require_answer: bool = True) -> Item:
    fields = normalize_keys(fields)
    question = convert_to_text(fields.get("question"), "a question")
    answer = convert_to_text(fields.get("answer"), "an answer", require_answer)
    rationale, marker, final_answer = answer.rpartition("####")  # GSM8k's format
    if marker:
        answer = convert_to_text(final_answer.strip(), "an answer after ####", require_answer)
    steps = parse_steps(convert_to_int(fields.get("steps")) or rationale.strip())

    sentences = segment_text(question)
    if len(sentences) > MAX_SENTENCE_COUNT:
        raise InputError(f"the question is over the limit of {MAX_SENTENCE_COUNT} sentences")
    for sentence in sentences:
        check_length(sentence, MAX_SENTENCE_LENGTH, "a sentence")
    for text in [*steps, answer]:
        check_length(text, MAX_STEP_LENGTH, "a step or an answer")
    return Item(question, steps, answer)


def read_items(path: Path | str, require_answer: bool = True) -> list[Item]:
    return map_items(lambda fields: parse_item(fields, require_answer), read_json(path), path)
