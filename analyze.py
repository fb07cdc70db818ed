"""Does a trained model ever change its answer? Also scores a file, or answers one question.

The flip study records each option's score after every pass of the latent loop, once without
thought noise and once with it. `flips.py` turns those traces into statistics and a verdict.
"""

import argparse
import itertools
import json
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

import flips
import graphs
from graphs import UNREACHABLE, Graphs, Questions
from noesis import PAD, Noesis
from noesis_tools import (
    answering,
    checkpoint,
    dataset,
    flip_report,
    graph_questions,
    launch,
    texts,
    trace_file,
)
from noesis_tools.checkpoint import Run
from noesis_tools.console import InputError, Parser, escape_text, report_errors

DEFAULT_CHECKPOINT = Path("runs/default/model.pt")
QUESTION_COUNT = 1000
BATCH_SIZE = 64


@torch.no_grad()
def trace_graphs(model: Noesis, questions: Questions, depths: np.ndarray, sigma: float) -> list:
    """Per question, [depth + 1, V]: the readouts up to the pass that reaches the target, and then
    the logits of the answer."""
    torch.manual_seed(0)
    traces: dict[int, np.ndarray] = {}
    for depth in np.unique(depths).tolist():
        indices = np.flatnonzero(depths == depth)
        for rows in np.split(indices, range(BATCH_SIZE, len(indices), BATCH_SIZE)):
            prompt = graphs.embed(questions.select(rows), model.config)
            thoughts, logits, _ = model.trace(prompt, depth, sigma)
            scores = torch.cat([model.readout(thoughts), logits[:, -1, :1]], dim=1)
            traces.update(zip(rows, scores.double().numpy(), strict=True))
    return [traces[row] for row in range(len(depths))]


@torch.no_grad()
def trace_texts(model: Noesis, task: texts.Texts, items: list[dataset.Item], sigma: float) -> list:
    """Per question, [max_thoughts, options]: log p(option) had the model stopped at each pass."""
    num_passes = max(1, model.config.max_thoughts)
    traces: list[np.ndarray] = []
    for start in range(0, len(items), BATCH_SIZE):
        batch = [item.question for item in items[start : start + BATCH_SIZE]]
        prompt = task.build_prompt(batch)
        scores = []
        for option in task.options:
            torch.manual_seed(start)  # every option must be scored on the same noisy thoughts
            answer = texts.pad_arrays([task.encode_answer(option)] * len(batch))
            _, logits, _ = model.trace(prompt, num_passes, sigma, answer)
            log_probs = logits.log_softmax(-1).take_along_dim(answer[:, None, :, None], dim=-1)
            scores.append(log_probs.sum((2, 3)))
        traces.extend(torch.stack(scores, dim=-1).double().numpy())
    return traces


def study_graphs(model: Noesis, questions: Questions, node_count: int) -> tuple[dict, list]:
    """Study the two candidates, and compare them with pairs of the other nodes."""
    distances = graphs.compute_distances(questions, node_count)
    depths = distances[np.arange(len(distances)), questions.target]
    traces = trace_graphs(model, questions, depths, 0.0)
    repeats = trace_graphs(model, questions, depths, model.config.sigma)

    def select_pair(row: int, pair: list | np.ndarray) -> flips.Question:
        arrivals = (distances[row, pair] - 1).tolist()  # step 0 is the first pass, or one hop
        return flips.Question(traces[row][:, pair], [repeats[row][:, pair]], 0, arrivals)

    rng = np.random.default_rng(0)
    candidates = []
    baselines: dict[str, dict] = defaultdict(dict)
    other_nodes = []
    for row, (edges, _, target, negative) in enumerate(zip(*questions, strict=True)):
        candidates.append(select_pair(row, [target, negative]))
        others = rng.permutation(np.setdiff1d(edges, [PAD, target, negative]))
        other_nodes.append(others)
        same_depth = others[distances[row, others] == depths[row]]
        unreachable = others[distances[row, others] == UNREACHABLE]
        if len(others) > 1:
            baselines["any pair"][row] = select_pair(row, others[:2])
        if len(same_depth) and len(unreachable):
            baselines["matched pair"][row] = select_pair(row, [same_depth[0], unreachable[0]])
    study = flips.run_study(candidates)
    study["baselines"] = {
        name: flips.compare_with_baseline(candidates, pairs) for name, pairs in baselines.items()
    }
    return study | summarize_readouts(questions, traces, other_nodes, distances), candidates


def summarize_readouts(
    questions: Questions, traces: list, other_nodes: list, distances: np.ndarray
) -> dict:
    """The candidates' z-scores among unreachable nodes, and the readout around the BFS frontier."""
    z_scores: dict[str, list] = {"target": [], "negative candidate": [], "control": []}
    frontier = defaultdict(list)
    for row, (trace, others) in enumerate(zip(traces, other_nodes, strict=True)):
        readouts = trace[:-1, others]
        unreachable = readouts[:, distances[row, others] == UNREACHABLE]
        reference = unreachable[-1, 1:]  # the first unreachable node is left out, as the control
        if len(reference) >= 3 and reference.std() > 0:
            scores = (
                *trace[-2, [questions.target[row], questions.negative[row]]],
                unreachable[-1, 0],
            )
            for name, score in zip(z_scores, scores, strict=True):
                z_scores[name].append((score - reference.mean()) / reference.std(ddof=1))
        lags = np.arange(1, len(trace))[:, None] - distances[row, others]
        for lag in range(-3, 4):
            frontier[f"hops - distance = {lag}"].append(readouts[lags == lag])
        frontier["unreachable"].append(unreachable)
    means = {name: [x.mean() for x in arrays if x.size] for name, arrays in frontier.items()}
    return {
        "z_scores": {name: flips.estimate_mean(values) for name, values in z_scores.items()},
        "frontier": {name: flips.estimate_mean(values) for name, values in means.items()},
    }


def study_texts(model: Noesis, task: texts.Texts, items: list[dataset.Item]) -> tuple[dict, list]:
    """Study all of the answers that the model was trained on."""
    if len(task.options) < 2:
        raise InputError(f"a flip study needs from 2 to {texts.MAX_OPTION_COUNT} possible answers")
    task.warn_of_unknown_words(items)
    options = [task.tokenizer.split_words(option) for option in task.options]
    correct = []
    for item in items:
        if (words := task.tokenizer.split_words(item.answer)) not in options:
            raise InputError(f"the answer `{item.answer}` is not in the model's training data")
        correct.append(options.index(words))
    traces = trace_texts(model, task, items, 0.0)
    repeats = [[trace] for trace in trace_texts(model, task, items, model.config.sigma)]
    questions = list(map(flips.Question, traces, repeats, correct))
    return flips.run_study(questions), questions


def load_validation_items(run: Run) -> list[dataset.Item]:
    """The validation set of `run`, from the file that it was trained with."""
    files = run.notes.get("files", {})
    name = "valid" if "valid" in files else "data"
    if name not in files or not Path(files[name]).exists():
        raise InputError("the model's validation data was not found; pass --questions")
    digest = launch.compute_digest(Path(files[name]))
    if digest != run.notes.get("sources", {}).get(name, digest):
        raise InputError(f"{files[name]} has changed since training (SHA-256); pass --questions")
    items = dataset.read_items(files[name])
    items = items[:QUESTION_COUNT] if name == "valid" else texts.split_validation_set(items)[1]
    if not items:
        raise InputError("the model has no validation items; pass --questions")
    return items


def load_graph_questions(tasks: list[Graphs], path: Path | None) -> tuple[Questions, int]:
    """Questions within the limits of all `tasks`: from `path`, or generated at ProsQA's depths."""
    task = Graphs(**{name: min(getattr(t, name) for t in tasks) for name in asdict(tasks[0])})
    if path is None:
        rng = np.random.default_rng(list(b"flips"))
        depths = rng.integers(3, 7, QUESTION_COUNT).clip(max=task.depth)
        return task.generate(rng, depths), task.nodes
    questions = graph_questions.stack_questions(graph_questions.read_questions(task, path))
    edges, root, *pair = questions
    distances = graphs.compute_distances(questions, task.nodes)[np.arange(len(root)), pair]
    is_reached = distances < UNREACHABLE
    if PAD in pair[1] or 0 in distances or (is_reached.sum(0) != 1).any():
        raise InputError("a flip study needs two candidates besides the root, which reaches one")
    return Questions(edges, root, *np.where(is_reached[0], pair, pair[::-1])), task.nodes


def study_models(runs: list[tuple[str, Run]], path: Path | None, save_path: Path | None) -> dict:
    """Study every run on the same questions, and compare each pair of runs."""
    graph_tasks = [run.task for _, run in runs if isinstance(run.task, Graphs)]
    text_models = [(run.model, run.task) for _, run in runs if isinstance(run.task, texts.Texts)]
    if graph_tasks and text_models:
        raise InputError("graph models and text models cannot share one study")
    if graph_tasks:
        questions, node_count = load_graph_questions(graph_tasks, path)
        results = [study_graphs(run.model, questions, node_count) for _, run in runs]
    else:
        items = dataset.read_items(path) if path else load_validation_items(runs[0][1])
        results = [study_texts(model, task, items) for model, task in text_models]
    if save_path:
        trace_file.write_traces(save_path, results[0][1])
    studies = [
        {"source": name} | study for (name, _), (study, _) in zip(runs, results, strict=True)
    ]
    traces = [[question.trace for question in traced] for _, traced in results]
    agreement = []
    for a, b in itertools.combinations(range(len(runs)), 2):
        fraction = flips.estimate_agreement(traces[a], traces[b])
        agreement.append({"models": [runs[a][0], runs[b][0]], "fraction": fraction})
    return {"models": studies, "agreement": agreement}


def load_run(path: Path | None) -> tuple[str, Run]:
    """A label and the run: `path`, or else a finished default run, or else the shipped model."""
    if path is None:
        if DEFAULT_CHECKPOINT.exists() and (run := checkpoint.load(DEFAULT_CHECKPOINT)).finished:
            return f"{DEFAULT_CHECKPOINT} (your default run)", run
        return "the shipped model", checkpoint.load(checkpoint.SHIPPED)
    run = checkpoint.load(path)
    return f"{path}{'' if run.finished else ' (an unfinished run)'}", run


def run_flips_command(args: argparse.Namespace) -> None:
    if args.traces and (args.model or args.questions or args.save_traces):
        raise InputError("--traces cannot be combined with --model, --questions or --save-traces")
    if args.save_traces and len(args.model) > 1:
        raise InputError(f"--save-traces takes one --model, not {len(args.model)}")
    if args.save_traces and args.save_traces.exists():
        raise InputError(f"--save-traces: {args.save_traces} already exists")
    if args.traces:
        result = {"source": str(args.traces)} | flips.run_study(trace_file.read_traces(args.traces))
    else:
        runs = [load_run(path) for path in args.model or [None]]
        result = study_models(runs, args.questions, args.save_traces)
    print(json.dumps(result) if args.json else flip_report.format_report(result))
    if args.plot:
        flip_report.plot_flips(result, args.plot)


def run_answer_command(args: argparse.Namespace) -> None:
    name, run = load_run(args.model)
    error_message = None
    if "file" in args:
        output = answering.score(run, args.file, args.thoughts, args.text, args.json)
    else:
        output, error_message = answering.ask(run, args.question, args.plot, args.json)
    print(f"Model: {escape_text(name)}", file=sys.stderr if args.json else sys.stdout)
    print(output)
    if error_message:
        raise InputError(error_message)


def parse_plot_path(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError("expected a .png, .svg or .pdf in an existing directory")
    return path


def build_parser() -> Parser:
    parser = Parser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    model_help = f"checkpoint or its directory (default: {DEFAULT_CHECKPOINT} or the shipped model)"

    study = commands.add_parser("flips", help="does the model ever change its answer?")
    study.set_defaults(command=run_flips_command)
    study.add_argument(
        "--model", type=Path, nargs="+", action="extend", default=[], help=model_help
    )
    study.add_argument("--questions", type=Path, help="a file as for score (default: generated)")
    study.add_argument("--traces", type=Path, help="any model's scores, as JSON Lines")
    study.add_argument("--save-traces", type=Path, metavar="FILE", help="write a file for --traces")

    score = commands.add_parser("score", help="score a file of questions")
    score.add_argument("file", type=Path, help="questions in ProsQA's or Coconut's JSON")
    score.add_argument("--thoughts", type=int, metavar="K", help="use exactly K thoughts")
    score.add_argument("--text", action="store_true", help="read only question and answer")

    ask = commands.add_parser("ask", help="answer one question, and show the thoughts")
    ask.add_argument("question", nargs="+", help="FILE ROOT A [B], or a question in quotes")

    for command in (score, ask):
        command.set_defaults(command=run_answer_command)
        command.add_argument("--model", type=Path, help=model_help)
    for command in (study, ask):
        command.add_argument("--plot", type=parse_plot_path, metavar="PNG", help="save a plot")
    for command in (study, score, ask):
        command.add_argument("--json", action="store_true", help="print JSON instead of text")
    return parser


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or (argv[0].startswith("--") and argv[0] != "--help"):
        argv = ["flips", *argv]
    with report_errors():
        args = build_parser().parse_args(argv)
        args.command(args)


if __name__ == "__main__":
    main()
