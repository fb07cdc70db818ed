"""How fast is it? Run this alone. Variants whose inputs are missing are skipped.

The published baseline needs `pip install transformers==5.27.1`.
"""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import analyze
import graphs
from experiments import runner
from experiments.runner import Result
from graphs import Graphs, Questions
from noesis import Prompt
from noesis_tools import checkpoint, dataset, graph_questions, launch

ROOT = Path(__file__).parents[1]
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
# Runs in either checkout. It prints the seconds for one batch, and for one question.
SOLVE_SCRIPT = """
import sys, timeit, numpy as np, torch, graphs
from noesis_tools import checkpoint
model = checkpoint.load(checkpoint.SHIPPED).model
questions = graphs.Questions(*np.load(sys.argv[1]).values())
batch = graphs.embed(questions, model.config)
singles = [graphs.embed(questions.select([i]), model.config) for i in range(64)]
with torch.inference_mode():
    print(np.median(timeit.repeat(lambda: model.solve(batch), number=1, repeat=15)))
    print(np.median(timeit.repeat(lambda: list(map(model.solve, singles)), number=1)) / 64)
"""


def time_function(function: Callable[[], object], args: Namespace, repeat: int = 3) -> float:
    """The median wall time. On a GPU, `function` must wait for its result."""
    return statistics.median(timeit.repeat(function, number=1, repeat=1 if args.tiny else repeat))


def measure_default_run(seed: int, args: Namespace) -> Result:
    result: Result = {}
    runs = [(f"ours, {device}", ROOT, device) for device in DEVICES]
    for row, checkout, device in runs + [("released, cpu", args.released, "cpu")]:
        with tempfile.TemporaryDirectory() as directory:
            flags = [f"--out={directory}", f"--seed={seed}", f"--device={device}"]
            start_time = time.perf_counter()
            process = subprocess.Popen([sys.executable, "train_graph.py", *flags], cwd=checkout)
            _, status, usage = os.wait4(process.pid, 0)
            result[f"{row}/seconds"] = time.perf_counter() - start_time
        if status:
            raise RuntimeError(f"train_graph.py in {checkout} ended with wait status {status}")
        result[f"{row}/peak MB"] = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return result | {"time ratio": result["ours, cpu/seconds"] / result["released, cpu/seconds"]}


def measure_time_to_97(seed: int, args: Namespace) -> Result:
    """From reward alone, at the --quick size. K is 6, ProsQA's largest depth."""
    run = runner.create_run(seed, args, quick=True)
    run.model = runner.copy_model(run.model, max_answer=1)  # evaluation decodes no path
    questions = graph_questions.read_questions(runner.get_graphs(run), args.prosqa, text_only=True)

    def evaluate() -> float:
        return 100 * graph_questions.evaluate_questions(run, questions, 6).is_correct.mean()

    costs = runner.train(run, runner.build_stages(run), args, evaluate=evaluate, interval=0.25)
    times = [seconds for seconds, accuracy in costs["curve"] if accuracy >= 97]
    result = {"reached 97%": int(bool(times)), "final accuracy": costs["curve"][-1][1]}
    return result | costs | ({"seconds to 97%": times[0]} if times else {})


def measure_adaptive_k(seed: int, args: Namespace) -> Result:
    model = checkpoint.load(checkpoint.SHIPPED).model
    questions = runner.generate_questions(Graphs(), 0, runner.get_count(args, 256))

    def solve(prompt: Prompt, num_thoughts: int | None) -> object:
        return model.solve(prompt, num_thoughts).answers.cpu()

    result: Result = {}
    for device in DEVICES:
        prompt = graphs.embed(questions, model.to(device).config, device)
        adaptive = time_function(partial(solve, prompt, None), args, 15)
        fixed = time_function(partial(solve, prompt, 16), args, 15)
        row = {"adaptive seconds": adaptive, "K = 16 seconds": fixed, "ratio": adaptive / fixed}
        result |= runner.name_row(device, row)
    return result


def measure_solve(seed: int, args: Namespace) -> Result:
    """Each checkout's shipped model, with adaptive K, on the same questions of mixed depths."""
    times = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "questions.npz")
        np.savez(path, *runner.generate_questions(Graphs(), 0, 256))
        for checkout in (ROOT, args.released):
            command = [sys.executable, "-c", SOLVE_SCRIPT, str(path)]
            times.append(list(map(float, subprocess.check_output(command, cwd=checkout).split())))
    result: Result = {}
    for name, ours, released in zip(["batch 256", "one question"], *times, strict=True):
        row = {"seconds": ours, "released seconds": released, "ratio": ours / released}
        result |= runner.name_row(name, row)
    return result


def create_published_model(device: str) -> Callable[[Questions], object]:
    """GPT-2 with 2 layers, 8 heads and width 768, three tokens an edge, and three thoughts fed
    back through its KV cache. Its weights are random, which does not change its speed."""
    from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 70, "n_layer": 2, "n_head": 8, "n_embd": 768}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).to(device).eval()

    @torch.inference_mode()
    def answer_questions(questions: Questions) -> object:
        edges = torch.from_numpy(questions.edges)
        edges = torch.cat([edges, torch.where(edges[..., :1] < 0, -1, 64)], dim=-1).flatten(1)
        tokens = torch.cat([edges, torch.from_numpy(np.stack(questions[1:], axis=1))], dim=1)
        mask = (tokens >= 0).to(device)
        cache = DynamicCache()
        output = model.transformer(tokens.clamp(min=0).to(device), cache, attention_mask=mask)
        for _ in range(3):
            mask = torch.cat([mask, mask[:, -1:]], dim=1)
            thought = output.last_hidden_state[:, -1:]
            output = model.transformer(None, cache, attention_mask=mask, inputs_embeds=thought)
        return model.lm_head(output.last_hidden_state[:, -1]).argmax(-1).cpu()

    return answer_questions


def measure_throughput(seed: int, args: Namespace) -> Result:
    """Answers a second. Ours include parsing the English, writing the path and checking it. The
    baseline starts from tokens, writes one token, and gets its best batch size up to 64."""
    run = checkpoint.load(checkpoint.SHIPPED)
    parse = partial(graph_questions.build_from_english, runner.get_graphs(run))
    texts = sorted((item.question for item in dataset.read_items(args.prosqa)), key=len)
    subset = graph_questions.stack_questions(list(map(parse, texts[::5])))

    def answer_texts(size: int) -> None:
        for start in range(0, len(texts), size):
            graph_questions.evaluate_questions(run, list(map(parse, texts[start : start + size])))

    def measure_baseline(baseline: Callable[[Questions], object], size: int) -> float:
        batches = [subset.select(slice(i, i + size)) for i in range(0, len(subset.root), size)]
        return len(subset.root) / time_function(lambda: list(map(baseline, batches)), args)

    result: Result = {}
    for device in DEVICES:
        run.model.to(device)
        baseline = create_published_model(device)
        for size, baseline_sizes in ((1, [1]), (64, [8, 32, 64])):
            published = max(measure_baseline(baseline, other) for other in baseline_sizes)
            ours = len(texts) / time_function(partial(answer_texts, size), args, 5)
            row = {"answers per second": ours, "baseline's": published, "ratio": ours / published}
            result |= runner.name_row(f"{device}, batch {size}", row)
    return result


def measure_scaling(seed: int, args: Namespace) -> Result:
    """In this process, so that the time to import torch does not lower the ratio."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "questions.json")
        model = f"--model={checkpoint.SHIPPED}"
        commands: dict[str, Callable[[], object]] = {
            "score": partial(analyze.main, ["score", str(path), model]),
            "flips": partial(analyze.main, ["flips", f"--questions={path}", model]),
            "loading --data": partial(launch.create_task, {}, {"data": path}, None),
        }
        result: Result = {}
        for column, copies in (("seconds", 1), ("on 10 times the input", 10)):
            path.write_text(json.dumps(dataset.read_json(args.prosqa) * copies))
            for name, command in commands.items():
                result[f"{name}/{column}"] = time_function(command, args)
    for name in commands:
        result[f"{name}/ratio"] = (
            result[f"{name}/on 10 times the input"] / result[f"{name}/seconds"]
        )
    return result


VARIANTS = {
    "default run": measure_default_run,  # first: a child's peak RSS includes this process's
    "time to 97%": measure_time_to_97,
    "adaptive K": measure_adaptive_k,
    "solve": measure_solve,
    "throughput": measure_throughput,
    "scaling": measure_scaling,
}


def measure(name: str, seed: int, args: Namespace) -> Result:
    return VARIANTS[name](seed, args)


def main(argv: list[str] | None = None) -> dict[str, list[Result]]:
    parser = runner.build_parser(__doc__)
    parser.add_argument("--prosqa", type=Path, required=True, help="a split of ProsQA")
    parser.add_argument("--released", type=Path, help="a checkout of the previous release")
    parser.add_argument("--default-run", action="store_true", help="train both checkouts (slow)")
    parser.set_defaults(jobs=0)  # in this process, with all of torch's threads
    args = parser.parse_args(argv)
    is_available = {
        "default run": args.released and args.default_run,
        "solve": args.released,
        "throughput": importlib.util.find_spec("transformers"),
    }
    names = [name for name in VARIANTS if is_available.get(name, True)]
    skipped = [name for name in VARIANTS if name not in names]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; skipped: {skipped}")
    seed_counts = dict.fromkeys(names, 1) | {"time to 97%": 3}
    return runner.run_variants("benchmark", measure, names, args, seed_counts)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # as `python train_graph.py` does
    main()
