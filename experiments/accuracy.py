"""How accurate is the model when it chooses K? By depth, on ProsQA's words, and on other graphs."""

from argparse import Namespace
from pathlib import Path

import numpy as np

import graphs
from experiments import runner, shapes
from experiments.runner import Result
from graphs import GRAMMAR, Questions
from noesis import PAD, Context, Noesis, Prompt
from noesis_tools import graph_questions
from noesis_tools.checkpoint import Run

SEED_COUNTS = {"default": 10, "object first": 3, "large": 1}


class ObjectFirst(Noesis):
    """The same model, on input in which the two names of every sentence are swapped."""

    def encode(self, prompt: Prompt) -> Context:
        tokens = prompt.sentences.clone()
        is_name = (tokens != PAD) & (tokens < self.config.vocabulary - len(GRAMMAR))
        tokens[is_name] = tokens[is_name].view(-1, 2).flip(1).flatten()
        return super().encode(prompt._replace(sentences=tokens))


def evaluate_run(run: Run, args: Namespace) -> Result:
    task = runner.get_graphs(run)
    count = runner.get_count(args, 400)
    rng = np.random.default_rng(list(b"accuracy"))

    def evaluate(*question_sets: Questions) -> Result:
        """Each column's worst value over `question_sets`."""
        outcomes = [graphs.evaluate(run.model, questions) for questions in question_sets]
        rows = [runner.summarize_outcome(run.model, outcome) for outcome in outcomes]
        lowest = {key: min(row[key] for row in rows) for key in ("accuracy", "valid paths")}
        highest = {key: max(row[key] for row in rows) for key in ("confident errors", "thoughts")}
        return lowest | highest

    *shallower, deepest, unseen = (
        runner.generate_questions(task, depth, count)
        for depth in [*range(1, task.depth + 1), task.depth * 3 // 2]
    )
    mixed = runner.generate_questions(task, 0, count)
    yes = mixed._replace(negative=np.full(count, PAD))
    families = [shapes.sample_questions(f, task, rng, count // 2) for f in shapes.FAMILIES]
    skewed = runner.generate_questions(task, 0, 2 * count, size=task.nodes, skewed_fraction=1.0)
    rows = {
        f"worst depth to {task.depth}": evaluate(*shallower, deepest),
        f"depth {task.depth}": evaluate(deepest),
        f"depth {task.depth * 3 // 2}": evaluate(unseen),
        "worst family": evaluate(*families),
        "skewed": evaluate(skewed),
        "worst hub": evaluate(*shapes.build_extremes(task, rng, count // 4).values()),
        "yes questions": evaluate(yes),
        "no questions": evaluate(yes._replace(target=mixed.negative)),
    }
    if args.prosqa:
        questions = graph_questions.read_questions(task, args.prosqa, text_only=True)
        outcome = graph_questions.evaluate_questions(run, questions)
        rows["ProsQA's words"] = runner.summarize_outcome(run.model, outcome)
    return {f"{name}/{key}": value for name, row in rows.items() for key, value in row.items()}


def measure(name: str, seed: int, args: Namespace) -> Result:
    if name == "default":
        run = runner.load_default_run(seed, args)
        return evaluate_run(run, args) | run.notes["costs"]
    if name == "object first":
        run = runner.create_run(seed, args, ObjectFirst)
    else:
        depth = 4 if args.tiny else 32
        run = runner.create_run(seed, args, nodes=4 * depth, edges=8 * depth, depth=depth)
    costs = runner.train(run, runner.build_stages(run, finish=True), args)
    return evaluate_run(run, args) | costs


def main(argv: list[str] | None = None) -> dict[str, list[Result]]:
    parser = runner.build_parser(__doc__)
    parser.add_argument("--prosqa", type=Path, metavar="FILE", help="a split of ProsQA")
    args = parser.parse_args(argv)
    script = f"accuracy-{args.prosqa.stem}" if args.prosqa else "accuracy"
    return runner.run_variants(script, measure, SEED_COUNTS, args, SEED_COUNTS)


if __name__ == "__main__":
    main()
