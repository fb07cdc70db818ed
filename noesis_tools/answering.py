"""`score` and `ask`: put a user's questions to a model, and format the results."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphs import Graphs
from noesis import PAD, CrossAttention, Noesis, Prompt, Solution
from noesis_tools import dataset, graph_questions, tokenizer
from noesis_tools.checkpoint import Run
from noesis_tools.console import InputError, as_input_error, escape_text
from noesis_tools.texts import Texts

MAX_SHOWN_WORDS = 8  # of a text model's thought

Response = tuple[list[str], dict[str, Any], str | None]  # lines, JSON, and why it is not verified


def describe_effort(num_thoughts: Any, rounds: Any, confidence: Any) -> dict[str, float]:
    rounded = round(float(confidence), 4)  # further digits would vary with the rest of the batch
    return {"thoughts": int(num_thoughts), "rounds": int(rounds), "confidence": rounded}


def score(run: Run, path: Path, num_thoughts: int | None, text_only: bool, as_json: bool) -> str:
    if not 0 <= (num_thoughts or 0) <= run.model.config.max_thoughts:
        raise InputError(f"--thoughts must be from 0 to {run.model.config.max_thoughts}")
    answers: list[dict[str, Any]] = []
    summary: dict[str, Any]
    if isinstance(task := run.task, Texts):
        items = dataset.read_items(path)
        task.warn_of_unknown_words(items)
        outcome = task.evaluate(run.model, list(map(task.encode_item, items)), num_thoughts)
        for item, tokens in zip(items, outcome.answers.tolist(), strict=True):
            answers.append({"answer": task.decode_answer(tokens), "expected": item.answer})
        summary = outcome.summarize() | {"valid_paths": None}
        paths = ""
    else:
        assert isinstance(task, Graphs)
        questions = graph_questions.read_questions(task, path, text_only)
        outcome = graph_questions.evaluate_questions(run, questions, num_thoughts)
        for question, tokens in zip(questions, outcome.answers, strict=True):
            answers.append(graph_questions.decode_answer(task, question, tokens))
            assert question.expected_token is not None
            answers[-1]["expected"] = question.names.get(question.expected_token)
        summary = outcome.summarize()
        paths = f"{summary['valid_paths']:.1%} with a valid path, "
    for answer, (_, *effort, is_correct, _) in zip(
        answers, zip(*outcome, strict=True), strict=True
    ):
        answer |= {"correct": bool(is_correct)} | describe_effort(*effort)
    if as_json:
        return json.dumps({"questions": len(answers)} | summary | {"answers": answers})
    thoughts = f"{summary['mean_thoughts']:.1f} thoughts on average"
    return f"{len(answers)} questions: {summary['accuracy']:.1%} right, {paths}{thoughts}"


def format_trace(
    model: Noesis, prompt: Prompt, solution: Solution, readouts: list[str]
) -> list[str]:
    """A line for the budget, for each thought, and for each verifier call."""
    budget = int(solution.budgets)
    last = int(solution.num_thoughts)
    _, _, confidence = model.trace(prompt, len(readouts))
    lines = [f"{'budget':<11}{budget}"]
    for index, readout in enumerate(readouts):
        k = last - (len(readouts) - 1 - index)
        lines.append(f"{f'thought {k}':<11}{readout}")
        if k == last or k in range(budget, last, model.config.retry):
            lines.append(f"{'verifier':<11}confidence {confidence[0, index]:.3f}")
    return lines


def check_confidence(model: Noesis, solution: Solution) -> str | None:
    if solution.confidence >= model.config.tau:
        return None
    return f"the model was still unsure at its limit of {model.config.max_thoughts} thoughts"


def solve_with_attention(model: Noesis, prompt: Prompt) -> tuple[Solution, list[int]]:
    """For one question, also the sentence that each thought attended to most. A weight is scaled
    by the norm of what it adds to the state, so that an unused head does not count."""
    records = []

    def record_attention(module: Any, inputs: tuple, _: Tensor) -> None:
        x, memory = inputs
        values = module.compute_weights(x, memory).mT * memory.values  # [1, H, T, D]
        outputs = module.output(values.transpose(1, 2).flatten(2))  # [1, T, D]
        records.append(outputs[0].norm(dim=-1))

    modules = [module for module in model.loop.modules() if isinstance(module, CrossAttention)]
    hooks = [module.register_forward_hook(record_attention) for module in modules]
    solution = model.solve(prompt)
    for hook in hooks:
        hook.remove()
    if not records:
        return solution, []
    attention = torch.stack(records).unflatten(0, (-1, len(modules))).sum(1)  # [K, T]
    return solution, attention.argmax(1).tolist()


def ask_text_model(model: Noesis, task: Texts, arguments: list[str]) -> Response:
    if len(arguments) > 1:
        raise InputError("this model was trained on text, so give it one question in quotes")
    item = dataset.parse_item({"question": arguments[0]}, require_answer=False)
    task.warn_of_unknown_words([item])
    prompt = task.build_prompt([item.question])
    solution, attended = solve_with_attention(model, prompt)
    sentences = [" ".join(sentence.split()) for sentence in tokenizer.segment_text(item.question)]
    readouts = []
    for index, scores in enumerate(model.readout(solution.thoughts[0])):
        top = scores.topk(min(MAX_SHOWN_WORDS, max(1, int((scores > 0).sum())))).indices.tolist()
        readouts.append("reads as: " + " ".join(task.words[token] for token in top))
        if attended:
            readouts[-1] += f" | attended to: {sentences[attended[index]]}"
    answer = task.decode_answer(solution.answers[0].tolist())
    problem = check_confidence(model, solution)
    verdict = f"NOT VERIFIED. Its guess was {answer}" if problem else f"Answer: {answer}"
    lines = [*format_trace(model, prompt, solution, readouts), "", verdict]
    return lines, {"answer": answer} | describe_effort(*solution[3:]), problem


def format_changes(node_sets: list[set[str]]) -> list[str]:
    readouts = []
    for previous, current in zip([set(), *node_sets], node_sets, strict=False):
        changes = ("+", current - previous), ("-", previous - current)
        parts = [f"{sign} {', '.join(sorted(names))}" for sign, names in changes if names]
        readouts.append(f"holds {len(current)}: {'  '.join(parts) or 'no change'}")
    return readouts


def ask_graph_model(run: Run, task: Graphs, arguments: list[str], plot: Path | None) -> Response:
    if len(arguments) == 1:
        question = graph_questions.build_from_english(task, arguments[0])
    else:
        question = graph_questions.build_from_file(task, arguments[0], arguments[1:])
    prompt = graph_questions.build_prompt(task, [question])
    solution = run.model.solve(prompt)
    is_correct, is_valid = graph_questions.check_answers(run, [question], solution.answers.numpy())
    problem = check_confidence(run.model, solution)
    if not is_valid[0]:
        problem = problem or f"the model's {'path' if is_correct[0] else 'answer'} fails the check"
    result = graph_questions.decode_answer(task, question, solution.answers[0].numpy())
    result |= describe_effort(*solution[3:])

    names = question.names
    root, *candidates = (names[node] for node in question.query if node != PAD)
    is_held = (run.model.readout(solution.thoughts[0]) > 0).tolist()
    node_sets = [{name for node, name in names.items() if row[node]} for row in is_held]
    title = f"Can {root} reach {' or '.join(candidates)}?"
    lines = [f"Read {len(names)} nodes and {len(question.edges)} edges.", title, ""]
    lines += [*format_trace(run.model, prompt, solution, format_changes(node_sets)), ""]
    answer = result["answer"] or "?"
    if "reachable" in result:
        answer = "yes" if result["reachable"] else "neither" if candidates[1:] else "no"
    path = " -> ".join(name or "?" for name in result["path"])
    if problem:
        lines.append(f"NOT VERIFIED. Its guess was {answer}" + (f", by {path}" if path else ""))
    elif path:
        lines += [f"Answer: {answer}", f"Path: {path} (checked against the graph)"]
    else:
        lines.append(f"Answer: {answer} (checked against the graph)")
    if plot:
        from noesis_tools import plots  # matplotlib is slow to import

        edges = {(names[u], names[v]) for u, v in question.edges}
        title += " Not verified." if problem else f" Answer: {answer}"
        first_thought = 1 + int(solution.num_thoughts) - len(node_sets)
        node_sets = [set()] * first_thought + node_sets
        checked_path = [] if problem else result["path"]
        with as_input_error(OSError):
            plots.plot_search(plot, title, edges, root, candidates, node_sets, checked_path)
    return lines, result, problem


def ask(run: Run, arguments: list[str], plot: Path | None, as_json: bool) -> tuple[str, str | None]:
    """The text to print and, if the answer is not verified, the reason."""
    if len(arguments) not in (1, 3, 4) or (len(arguments) == 1 and os.path.isfile(arguments[0])):
        raise InputError("give FILE ROOT A, FILE ROOT A B, or one question in quotes")
    if isinstance(run.task, Graphs):
        lines, result, problem = ask_graph_model(run, run.task, arguments, plot)
    elif plot:
        raise InputError("--plot draws a graph, and this model was trained on text")
    else:
        assert isinstance(run.task, Texts)
        lines, result, problem = ask_text_model(run.model, run.task, arguments)
    if as_json:
        return json.dumps(result | {"verified": not problem}), problem
    return "\n".join(map(escape_text, lines)), problem
