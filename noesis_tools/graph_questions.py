"""Convert a user's graph question, as edges or as English, to a graph model's tokens and back."""

import difflib
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import graphs
from graphs import GRAMMAR, Graphs, Outcome, Questions
from noesis import PAD, Prompt
from noesis_tools import dataset, edge_list
from noesis_tools.checkpoint import NEVER_NO, Run
from noesis_tools.console import InputError, warn
from noesis_tools.tokenizer import normalize_text

MAX_TRAINABLE_NODES = 256  # on a laptop
MAX_TRAINABLE_EDGES = 1024
SENTENCE_LENGTH = 7  # tokens in `Is Tom a fep or zib?`, the longest form
SENTENCE_FORMS = "`Tom is a wug.` and `Every wug is a fep.`, then `Is Tom a fep [or zib]?`"
PUNCTUATION = re.compile(r'[?,;:"`()\[\]{}«»„—¿¡、]')


class GraphQuestion(NamedTuple):
    edges: np.ndarray  # [T, 2] tokens; for a question in English, only the check uses them
    query: list[int]  # the root and two candidates, or one candidate and PAD
    names: dict[int, Any]  # the user's name for each node token
    sentences: np.ndarray | None = None  # [T + 1, SENTENCE_LENGTH] tokens, if it came in English
    expected_token: int | None = None  # its label, if it came from a data file


@cache
def get_token_permutation(node_count: int) -> list[int]:
    """The seed is fixed, so that an answer depends on its question alone."""
    return np.random.default_rng(0).permutation(node_count).tolist()


@cache
def get_grammar_tokens(node_count: int) -> dict[str, int]:
    return {word.upper(): node_count + index for index, word in enumerate(GRAMMAR)} | {"": PAD}


def assign_tokens(task: Graphs, names: Collection, edge_count: int, query: Sequence) -> dict:
    if len(names) > task.nodes or edge_count > task.edges:
        node_count = max(Graphs.nodes, 8 * math.ceil(len(names) / 8))
        flags = f"--nodes {node_count} --edges {max(2 * node_count, edge_count)}"
        advice = f"Train a larger one: python train_graph.py {flags} --out runs/large"
        if node_count > MAX_TRAINABLE_NODES or edge_count > MAX_TRAINABLE_EDGES:
            advice = "No laptop can train a model that large; ask about a subgraph"
        raise InputError(
            f"the graph has {len(names):,} nodes and {edge_count:,} edges, and this model's limit "
            f"is {task.nodes} nodes and {task.edges} edges. {advice}"
        )
    if len(set(query)) < len(query):
        raise InputError("the root and the candidates must be different nodes")
    return dict(zip(sorted(names), get_token_permutation(task.nodes), strict=False))


def find_reachable(edges: Iterable[Sequence], root: Any) -> set:
    """The nodes that `root` reaches, by BFS."""
    successors = defaultdict(list)
    for source, target in edges:
        successors[source].append(target)
    queue = [root]
    for node in queue:
        queue += successors.pop(node, [])
    return set(queue)


def find_name(name: str, names: Collection[str], source: Path | str) -> str:
    """Look up `name`, in any letter case if that is unambiguous. An error suggests the nearest."""
    if name in names:
        return name
    matches = [other for other in names if other.casefold() == name.casefold()]
    if len(matches) != 1:
        nearest = ", ".join(difflib.get_close_matches(name, names, cutoff=0))
        raise InputError(f"no node named {name} in {source}; the nearest are {nearest}")
    return matches[0]


def check_distinct(names: Iterable[str], key: Callable[[str], str], description: str) -> None:
    """Refuse two names with the same `key`: they may mean one node."""
    spellings: dict[str, str] = {}
    for name in sorted(names):
        other = spellings.setdefault(key(name), name)
        if other != name:
            raise InputError(f"the names {other!r} and {name!r} differ only in {description}")


def build_from_edges(task: Graphs, edges: Iterable[Sequence], query: Sequence) -> GraphQuestion:
    """`query` is the root and one or two candidates."""
    pairs = sorted({(source, target) for source, target in edges if source != target})
    tokens = assign_tokens(task, set(chain(query, *pairs)), len(pairs), query)
    edge_tokens = np.array([(tokens[source], tokens[target]) for source, target in pairs], int)
    query_tokens = [*(tokens[name] for name in query), PAD][:3]
    return GraphQuestion(edge_tokens, query_tokens, {token: name for name, token in tokens.items()})


def build_from_file(task: Graphs, path: Path | str, query: Sequence[str]) -> GraphQuestion:
    """A question about an edge list. `query` is the root and the candidates, as typed."""
    edges = edge_list.read_edges(path)
    names = set(chain(*edges))
    check_distinct(names, lambda name: name.replace(" ", ""), "white space")
    counts = Counter(name.casefold() for name in names)
    if similar := sorted(name for name in names if counts[name.casefold()] > 1):
        warn(f"names in another letter case are different nodes: {', '.join(similar[:8])}")
    query = [find_name(edge_list.normalize_name(name), names, path) for name in query]
    return build_from_edges(task, edges, query)


def remove_punctuation(text: str) -> str:
    """Keep only the full stops between sentences, and marks within a name, as in O'Hare."""
    text = PUNCTUATION.sub(" ", normalize_text(text))
    if "'" in text:
        text = re.sub(r"\B'|'\B", " ", text)
    return text.replace("!", ".").replace("。", ".").rstrip(". \t\r\n")


def strip_symbols(name: str) -> str:
    symbols = "".join(char for char in name if unicodedata.category(char).startswith(("P", "S")))
    return name.strip(symbols) or name


def parse_sentence(sentence: str, is_question: bool = False) -> tuple[str, ...]:
    """The padded words, with the grammar's in upper case: a name can be any word, even `a`."""
    match sentence.split():
        case ["every" | "each", source, "is", "a" | "an", target] if not is_question:
            return "EVERY", source, "IS", "A", target, ".", ""
        case [source, "is", "a" | "an", target] if not is_question:
            return source, "IS", "A", target, ".", "", ""
        case ["is", root, "a" | "an", candidate] if is_question:
            return "IS", root, "A", candidate, "?", "", ""
        case ["is", root, "a" | "an", first, "or", *article, second] if is_question:
            if article in ([], ["a"], ["an"]):
                return "IS", root, "A", first, "OR", second, "?"
    raise InputError(
        f"a graph model reads only {SENTENCE_FORMS}, not `{' '.join(sentence.split()):.60}`. "
        "For a text model, give --model"
    )


def check_query(query: list[str], facts: Collection[tuple[str, ...]], names: set[str]) -> None:
    """Every name in `query` must be among the `names` in the facts. The exception is a distractor
    that resembles none of them, beside a reachable candidate: it cannot change the answer."""
    if not facts:
        raise InputError(f"state the facts before the question: {SENTENCE_FORMS}")
    root, *candidates = query
    for name in query:
        if name not in names:
            edges = [
                (fact[1], fact[4]) if fact[0] == "EVERY" else (fact[0], fact[3]) for fact in facts
            ]
            is_answerable = find_reachable(edges, root).intersection(candidates)
            if not is_answerable or difflib.get_close_matches(name, names):
                find_name(name, names, "the facts")


def build_from_english(task: Graphs, text: str) -> GraphQuestion:
    """The model gets the sentences as written, with a token assigned to each name."""
    text = remove_punctuation(text)
    grammar = get_grammar_tokens(task.nodes)
    *statements, last = text.casefold().split(".")
    facts = dict.fromkeys(map(parse_sentence, filter(str.strip, statements)))
    question = parse_sentence(last, is_question=True)
    words = list(chain(*facts))
    names = set(words).difference(grammar)
    query = [word for word in question if word not in grammar]
    if not "".join(names).isalnum():  # for speed
        check_distinct(names, strip_symbols, "punctuation")
    check_query(query, facts, names)

    tokens = assign_tokens(task, names.union(query), len(facts), query)
    sentences = np.fromiter(itemgetter(*words, *question)(tokens | grammar), int)
    sentences = sentences.reshape(-1, SENTENCE_LENGTH)
    is_node = (sentences[:-1] != PAD) & (sentences[:-1] < task.nodes)
    edges = sentences[:-1][is_node].reshape(-1, 2)
    spellings = reversed(dict.fromkeys(text.replace(".", " ").split()))  # the first one is kept
    user_names = {tokens[name]: word for word in spellings if (name := word.casefold()) in tokens}
    return GraphQuestion(edges, [*(tokens[name] for name in query), PAD][:3], user_names, sentences)


def parse_label(answer: str, question: GraphQuestion, no_token: int) -> int:
    """The token for an item's `answer`. Only exact forms count: free text can negate a name."""
    root, *candidates = (token for token in question.query if token != PAD)
    root_name = question.names[root].casefold()
    labels = dict.fromkeys(["no", "false", "neither", "none"], no_token)
    if len(candidates) == 1:
        labels |= dict.fromkeys(["yes", "true"], candidates[0])
    for candidate in candidates:
        name = question.names[candidate].casefold()
        labels[name] = candidate
        for article in ("a", "an"):
            labels[f"{root_name} is {article} {name}"] = candidate
            if len(candidates) == 1:
                labels[f"{root_name} is not {article} {name}"] = no_token
    label = " ".join(remove_punctuation(answer).casefold().split())
    if label not in labels:
        raise InputError(
            f"the answer {answer!r:.60} is not a label; write a candidate's name, "
            "`Tom is a fep.`, yes, no or neither"
        )
    return labels[label]


def parse_edge_item(task: Graphs, item: dict[str, Any]) -> GraphQuestion:
    query = [dataset.convert_to_int(item.get(key)) for key in ("root", "target", "neg_target")]
    if query[2] is None:
        query.pop()
    if None in query or not isinstance(item["edges"], list):
        raise InputError("needs a list of edges, a root and a target")
    if not all(isinstance(edge, list) and len(edge) == 2 for edge in item["edges"]):
        raise InputError("edges must be pairs")
    edges = [list(map(dataset.convert_to_int, edge)) for edge in item["edges"]]
    if not all(type(node) is int for node in chain(query, *edges)):
        raise InputError("every node must be an integer")
    return build_from_edges(task, edges, query)


def parse_item(task: Graphs, item: dict[str, Any], text_only: bool) -> tuple[GraphQuestion, bool]:
    """The labelled question, and whether the label agrees with a BFS of its edges."""
    no_token = get_grammar_tokens(task.nodes)["NO"]
    if text_only or "edges" not in item:
        text = dataset.convert_to_text(item.get("question"), "a question, or edges")
        question = build_from_english(task, text)
    else:
        question = parse_edge_item(task, item)
    root, target, negative = question.query
    reachable = find_reachable(question.edges.tolist(), root) & {target, negative}
    if question.sentences is not None:
        answer = dataset.convert_to_text(item.get("answer"), "an answer")
        label = parse_label(answer, question, no_token)
    else:
        label = no_token if negative == PAD and not reachable else target
    return question._replace(expected_token=label), (reachable or {no_token}) == {label}


def read_questions(task: Graphs, path: Path | str, text_only: bool = False) -> list[GraphQuestion]:
    items = dataset.read_json(path)
    parsed = dataset.map_items(lambda item: parse_item(task, item, text_only), items, path)
    if numbers := [number for number, (_, agrees) in enumerate(parsed, 1) if not agrees]:
        warn(
            f"{path}: in {len(numbers):,} of {len(parsed):,} questions, `target` or `answer` "
            "disagrees with the edges: it is unreachable, or another candidate is reachable. "
            f"They are scored against that label. The first is question {numbers[0]}"
        )
    return [question for question, _ in parsed]


def stack_questions(questions: Sequence[GraphQuestion]) -> Questions:
    return graphs.stack([q.edges for q in questions], [q.query for q in questions])


def build_prompt(task: Graphs, questions: Sequence[GraphQuestion]) -> Prompt:
    """English is passed on as it came, and edges are converted to sentences."""
    edge_count = max(1, *(len(question.edges) for question in questions))
    tokens = np.full((len(questions), edge_count + 1, SENTENCE_LENGTH), PAD)
    for row, question in zip(tokens, questions, strict=True):
        if question.sentences is not None:
            row[: len(question.edges)] = question.sentences[:-1]
            row[-1] = question.sentences[-1]
    if indices := [index for index, q in enumerate(questions) if q.sentences is None]:
        stacked = stack_questions([questions[index] for index in indices])
        facts, queries, _ = graphs.build_prompt(stacked, task.nodes)
        tokens[indices, : facts.shape[1], : facts.shape[2]] = facts.numpy()
        tokens[indices, -1] = queries.numpy()
    no_token = get_grammar_tokens(task.nodes)["NO"]
    stop_tokens = torch.tensor([[question.query[0], no_token] for question in questions])
    return Prompt(torch.from_numpy(tokens[:, :-1]), torch.from_numpy(tokens[:, -1]), stop_tokens)


def check_answers(
    run: Run, questions: Sequence[GraphQuestion], answers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each answer is correct, by its label or else by BFS, and has a valid path."""
    assert isinstance(task := run.task, Graphs)
    stacked = stack_questions(questions)
    if NEVER_NO in run.notes:
        no_answers = np.full((len(questions), 1), get_grammar_tokens(task.nodes)["NO"])
        is_negative, _ = graphs.check_answers(stacked, no_answers, task.nodes)
        if is_negative.any() or any(PAD in question.query for question in questions):
            raise InputError(
                "this model was never taught to say no, so it takes only questions with two "
                "candidates, of which the root reaches one. Train a new model"
            )
    is_correct, is_valid = graphs.check_answers(stacked, answers, task.nodes)
    for index, question in enumerate(questions):
        if question.expected_token is not None:
            is_correct[index] = answers[index, 0] == question.expected_token
    return is_correct, is_valid & is_correct


def evaluate_questions(
    run: Run, questions: Sequence[GraphQuestion], num_thoughts: int | None = None
) -> Outcome:
    assert isinstance(task := run.task, Graphs)
    return graphs.evaluate_in_chunks(
        run.model,
        np.array([len(question.edges) for question in questions]),
        lambda indices: build_prompt(task, [questions[i] for i in indices]),
        lambda indices, answers: check_answers(run, [questions[i] for i in indices], answers),
        num_thoughts,
    )


def decode_answer(task: Graphs, question: GraphQuestion, answer: np.ndarray) -> dict[str, Any]:
    """The model's answer in the user's names. A token that is not in their graph becomes None."""
    if answer[0] == get_grammar_tokens(task.nodes)["NO"]:
        return {"answer": None, "path": [], "reachable": False}
    names = [question.names.get(token) for token in answer.tolist() if token != PAD]
    result = {"answer": names[0], "path": names[::-1]}
    if PAD in question.query:
        result["reachable"] = True
    return result
