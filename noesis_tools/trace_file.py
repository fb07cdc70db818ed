"""Read and write any model's traces: JSON Lines of {"id", "run", "scores", "correct"}."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flips import Question
from noesis_tools.console import InputError, as_input_error

Key = int | str


def convert_to_int(value: Any) -> Any:
    """A data frame writes the integer 7 as 7.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def parse_scores(rows: Any) -> np.ndarray:
    try:
        scores = np.array(rows)
    except ValueError:
        raise InputError("scores must have the same number of options at every step") from None
    if scores.ndim != 2 or scores.shape[1] < 2:
        raise InputError("scores must be a list of steps, each a list of two or more options")
    if scores.dtype.kind not in "if" or not (scores < np.inf).all():
        raise InputError("scores must be finite numbers, or -Infinity for the logarithm of 0")
    return scores.astype(float)


def parse_line(line: str) -> tuple[Key, Key, Question]:
    """Return the line's id, its run, and a question with no repeats."""
    try:
        item = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not JSON on one line: {getattr(error, 'msg', error)}") from None
    if not isinstance(item, dict) or not item.keys() >= {"id", "run", "scores", "correct"}:
        raise InputError("expected an object with id, run, scores and correct")
    question_id = convert_to_int(item["id"])
    run = convert_to_int(item["run"])
    if type(question_id) not in (int, str) or type(run) not in (int, str):
        raise InputError("id and run must be integers or strings")
    scores = parse_scores(item["scores"])
    option_count = scores.shape[1]
    correct = convert_to_int(item["correct"])
    if type(correct) is not int or not 0 <= correct < option_count:
        raise InputError(f"correct must be an option's index, from 0 to {option_count - 1}")
    arrivals = item.get("arrivals")
    if arrivals is not None:
        is_list = isinstance(arrivals, list) and len(arrivals) == option_count
        if not is_list or any(type(convert_to_int(step)) is not int for step in arrivals):
            raise InputError(f"arrivals must be a list of {option_count} integers, one per option")
    return question_id, run, Question(scores, [], correct, arrivals)


def add_run(runs: dict[Key, Question], run: Key, question: Question) -> None:
    if run in runs:
        raise InputError(f"this id already has a run {run}")
    first = next(iter(runs.values()), question)
    if first.trace.shape[1] != question.trace.shape[1] or first.correct != question.correct:
        raise InputError("an earlier line with this id has other options or another correct index")
    runs[run] = question


def sort_by_key(table: dict[Key, Any]) -> list:
    """The values of `table`, with integer keys before string keys."""
    return [table[key] for key in sorted(table, key=lambda key: (isinstance(key, str), key))]


def read_traces(path: Path) -> list[Question]:
    """One question per id. Its lowest run is the trace, and its other runs are the repeats."""
    runs_by_id: dict[Key, dict[Key, Question]] = defaultdict(dict)
    with (
        as_input_error(OSError),
        open(path, encoding="utf-8-sig", errors="surrogateescape") as file,
    ):
        for line_number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                question_id, run, question = parse_line(line)
                add_run(runs_by_id[question_id], run, question)
            except InputError as error:
                raise InputError(f"{path}, line {line_number}: {error}") from None
    if not runs_by_id:
        raise InputError(f"{path} has no traces")
    questions = []
    for runs in sort_by_key(runs_by_id):
        first, *repeats = sort_by_key(runs)
        questions.append(first._replace(repeats=[repeat.trace for repeat in repeats]))
    return questions


def write_traces(path: Path, questions: Sequence[Question]) -> None:
    """Write the format that `read_traces` reads. An existing `path` is an InputError."""
    with as_input_error(OSError), open(path, "x", encoding="utf-8") as file:
        for question_id, question in enumerate(questions):
            for run, scores in enumerate([question.trace, *question.repeats]):
                item = {"id": question_id, "run": run, "scores": scores.tolist()}
                item["correct"] = question.correct
                if question.arrivals is not None:
                    item["arrivals"] = question.arrivals
                print(json.dumps(item), file=file)
