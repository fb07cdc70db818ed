"""What the scripts share: flags, worker processes, a cache of results, tables and training.

Nothing invalidates the cache. After a change to the model, delete runs/results and runs/seed*.
"""

import json
import multiprocessing
import re
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

import graphs
import train_graph
from graphs import Graphs, Outcome, Questions
from noesis import Noesis, Reward, Stage
from noesis_tools import checkpoint, launch
from noesis_tools.checkpoint import Run
from noesis_tools.console import format_table
from noesis_tools.flags import Flags
from noesis_tools.monitor import Monitor

Result = dict[str, Any]  # each key is "column" or "row/column"; tables omit a value that is a list
Measure = Callable[[str, int, Namespace], Result]  # (variant, seed, command-line arguments)

TINY: Flags = {"nodes": 14, "edges": 28, "depth": 2, "max_thoughts": 8, "max_answer": 5}
TINY |= {"batch": 4, "reinforce_batch": 4, "finish_batch": 4, "restart": False}
TINY_ITERS = 1
TINY_COUNT = 4  # questions in each evaluation


def build_parser(description: str | None) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, nargs="+", help="default: 0 1 2 for most variants")
    parser.add_argument("--only", nargs="+", metavar="VARIANT", help="default: every variant")
    parser.add_argument("--jobs", type=int, default=1, help="one-thread workers; 0 for in-process")
    parser.add_argument("--tiny", action="store_true", help="a smoke test, cached in runs/tiny")
    return parser


def get_directory(args: Namespace) -> Path:
    return Path("runs/tiny" if args.tiny else "runs")


def get_count(args: Namespace, count: int) -> int:
    return TINY_COUNT if args.tiny else count


def convert_to_filename(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name)


def initialize_worker() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # as `python train_graph.py` does


def run_job(script: str, measure: Measure, name: str, seed: int, args: Namespace) -> Result:
    """The cached result, or a new one. Progress bars and warnings go to a log file beside it."""
    path = get_directory(args) / "results" / script / f"{convert_to_filename(name)}.{seed}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        log = path.with_suffix(".log").open("w", encoding="utf-8")
        with log, redirect_stdout(log), redirect_stderr(log):
            torch.manual_seed(seed)
            result = measure(name, seed, args)
        checkpoint.write_atomically(path, json.dumps(result, default=float).encode())
    result = json.loads(path.read_text())
    cells = [f"{key} {value:.4g}" for key, value in result.items() if not isinstance(value, list)]
    print(f"{name}, seed {seed}: {', '.join(cells)}", flush=True)
    return result


def run_variants(
    script: str,
    measure: Measure,
    names: Iterable[str],
    args: Namespace,
    seed_counts: dict[str, int] | None = None,
) -> dict[str, list[Result]]:
    """Measure each variant with each seed, and print the tables. Returns each seed's result."""
    names = list(names)
    if set(args.only or []) - set(names):
        raise SystemExit(f"--only must be among {names}")
    jobs = []
    for name in args.only or names:
        seeds = args.seeds or range((seed_counts or {}).get(name, 3))
        jobs += [(script, measure, name, seed, args) for seed in seeds]
    if args.jobs:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(args.jobs, context, initialize_worker) as pool:
            futures = {pool.submit(run_job, *job): job for job in jobs}
            try:
                for future in as_completed(futures):
                    if error := future.exception():  # raised below, once the other jobs are cached
                        print(f"{futures[future][2:4]} failed: {error!r}", flush=True)
            finally:
                pool.shutdown(cancel_futures=True)
        outputs = [future.result() for future in futures]
    else:
        outputs = [run_job(*job) for job in jobs]
    results = defaultdict(list)
    for job, result in zip(jobs, outputs, strict=True):
        results[job[2]].append(result)
    print_tables(results)
    return dict(results)


def print_tables(results: dict[str, list[Result]]) -> None:
    """The mean and the range over seeds. Rows with the same columns share a table."""
    rows: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for name, seeds in results.items():
        for key, value in (item for result in seeds for item in result.items()):
            *row, column = key.split("/")
            if not isinstance(value, list):
                rows[": ".join([name, *row])][column].append(value)
    tables = defaultdict(list)
    for name, columns in rows.items():
        tables[tuple(columns)].append([name, *map(format_cell, columns.values())])
    for header, table in tables.items():
        print(f"\n{format_table([['', *header], *table])}")


def format_cell(values: list[float]) -> str:
    value_range = f" ({min(values):.4g} to {max(values):.4g})" if len(set(values)) > 1 else ""
    return f"{np.mean(values):.4g}{value_range}"


def name_row(row: str, result: Result) -> Result:
    return {f"{row}/{column}": value for column, value in result.items()}


def read_clock() -> float:
    """With one thread, CPU seconds, which exclude other processes' time. Otherwise wall time."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def create_run(seed: int, args: Namespace, model_type: type[Noesis] = Noesis, **flags: Any) -> Run:
    flags = (TINY if args.tiny else {}) | flags | {"seed": seed}
    task = launch.create_task(train_graph.QUICK if "quick" in flags else {}, flags, None)
    return train_graph.create_run(flags, task, model_type)


def build_stages(run: Run, finish: bool = False, reward: Reward | None = None) -> list[Stage]:
    """The run's stages. A fixed K and the answer's first token need no `finish` phase."""
    stages = train_graph.build_stages(run.task, train_graph.Recipe(**run.recipe), reward)
    return [stage for stage in stages if finish or not stage.name.startswith("finish")]


def is_depth_stage(stage: Stage) -> bool:
    """Whether the score term trains the loop in `stage`."""
    return bool(re.fullmatch(r"reinforce \d+", stage.name))


@dataclass
class CurveMonitor(Monitor):
    """Records (training seconds, `evaluate()`) every `interval` seconds of training."""

    evaluate: Callable[[], float] | None = None
    interval: float = 1.0
    start_time: float = field(default_factory=read_clock)
    iteration_count: int = 0
    curve: list[tuple[float, float]] = field(default_factory=list)

    def record_point(self) -> None:
        if self.evaluate:
            seconds = read_clock() - self.start_time
            self.curve.append((seconds, self.evaluate()))
            self.start_time = read_clock() - seconds  # excludes the evaluation's time

    def record_iteration(self, stage: Stage, optimizer: torch.optim.Optimizer) -> None:
        super().record_iteration(stage, optimizer)
        self.iteration_count += 1
        if self.curve and read_clock() - self.start_time > self.curve[-1][0] + self.interval:
            self.record_point()


def train(run: Run, stages: list[Stage], args: Namespace, **monitor_settings: Any) -> Result:
    if args.tiny:
        stages = [stage._replace(max_iters=TINY_ITERS) for stage in stages]
    monitor = CurveMonitor(run, **monitor_settings)
    monitor.record_point()
    train_graph.train(run, stages, monitor)
    monitor.record_point()
    return {
        "training seconds": read_clock() - monitor.start_time,
        "iterations": monitor.iteration_count,
        "restarts": run.notes.get("restarts", 0),
        "curve": monitor.curve,
    }


def load_default_run(seed: int, args: Namespace) -> Run:
    """The default run with this seed, trained on first use. `notes` has its training costs."""
    path = get_directory(args) / f"seed{seed}" / checkpoint.MODEL_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):  # two workers may need the same seed
        if not path.exists():
            run = create_run(seed, args)
            run.notes["costs"] = train(run, build_stages(run, finish=True), args)
            run.finished = True
            checkpoint.save(run, path)
    return checkpoint.load(path)


def get_graphs(run: Run) -> Graphs:
    assert isinstance(run.task, Graphs)
    return run.task


def copy_model(model: Noesis, model_type: type[Noesis] = Noesis, **changes: Any) -> Any:
    """The same weights, in a `model_type` whose config has these `changes`."""
    copy = model_type(replace(model.config, **changes))
    copy.load_state_dict(model.state_dict())
    return copy


def generate_questions(task: Graphs, depth: int, count: int, **settings: Any) -> Questions:
    """Questions that are the same for every variant and seed. With depth=0, mixed depths."""
    rng = np.random.default_rng([depth, *b"experiments"])
    depths = np.full(count, min(depth, task.nodes // 2 - 1))
    if not depth:
        depths = graphs.sample_mixed_depths(rng, count, task.depth)
    return task.generate(rng, depths, **settings)


@torch.no_grad()
def measure_accuracy(
    model: Noesis, questions: Questions, num_thoughts: int, pairwise: bool = False
) -> float:
    """The percentage of first tokens that are the target, with a fixed K and no decoding. With
    `pairwise`, the target need only score above the negative candidate, so chance is 50%."""
    num_thoughts = min(num_thoughts, model.config.max_thoughts)
    _, logits, _ = model.trace(graphs.embed(questions, model.config), num_thoughts)
    scores = logits[:, -1, 0].numpy()
    if pairwise:
        row = np.arange(len(scores))
        margins = scores[row, questions.target] - scores[row, questions.negative]
        return 100 * float(np.heaviside(margins, 0.5).mean())
    return 100 * float((scores.argmax(-1) == questions.target).mean())


def summarize_outcome(model: Noesis, outcome: Outcome) -> Result:
    is_confident_error = ~outcome.is_correct & (outcome.confidence >= model.config.tau)
    return {
        "accuracy": 100 * outcome.is_correct.mean(),
        "valid paths": 100 * outcome.is_valid.mean(),
        "confident errors": 100 * is_confident_error.mean(),
        "thoughts": outcome.num_thoughts.mean(),
    }
