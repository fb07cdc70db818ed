"""Does the model reverse its answer, and would the flip study detect it if it did?"""

from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import analyze
import flips
import graphs
import noesis
from experiments import runner
from experiments.ablations import Ablated
from experiments.runner import Result
from graphs import UNREACHABLE, Graphs, Questions
from noesis import Batch, Context, Noesis, Prompt

DEPTH = 4
LOOP_COUNT = 16
NO_SELF_ATTENTION = "loop.*.self_attention.*"  # a pass then reads no thought but the last


class JacobianLens(Noesis):
    """Reads thought k along the mean of d logit_v / d h_k. y_1 reads only the last thought, so the
    derivative includes the later passes."""

    def fit_lens(self, prompt: Prompt) -> None:
        with torch.no_grad():
            context = self.encode(prompt)
        offsets = torch.zeros(DEPTH, self.config.width, requires_grad=True)
        h = context.start
        cache = None
        for offset in offsets:
            logits, cache = self.loop(h, context.memory, cache)
            h = logits.sigmoid() + offset
        query = self.head.embed_question(context)
        logits = self.head.predict_first_token(h[:, 0], query, context.embedding).mean(0)
        rows = [torch.autograd.grad(logit, offsets, retain_graph=True)[0] for logit in logits]
        self.lens = F.normalize(torch.stack(rows, dim=1), dim=-1)  # [K, V, D]

    def readout(self, thoughts: Tensor) -> Tensor:
        return noesis.LOGIT_SCALE * torch.einsum("bkd,kvd->bkv", thoughts - 0.5, self.lens)


class Looped(Ablated):
    """After Huginn (Geiping et al., 2025), the initial state is random."""

    def encode(self, prompt: Prompt) -> Context:
        context = super().encode(prompt)
        return context._replace(start=noesis.add_gaussian_noise(context.start, 0.1))


@dataclass(frozen=True)
class LastReached(Graphs):
    """The answer is the last candidate that the search reaches. In `reversal_fraction` of the
    questions the other one is reached earlier, so the best answer changes during the search."""

    reversal_fraction: float = 0.5

    def generate(self, rng: np.random.Generator, depths: Any, *_: Any, **__: Any) -> Questions:
        questions = super().generate(rng, depths)
        distances = graphs.compute_distances(questions, self.nodes)
        is_earlier = (distances > 0) & (distances < depths[:, None])
        is_moved = (rng.random(len(depths)) < self.reversal_fraction) & is_earlier.any(1)
        negative = np.where(is_moved, graphs.sample_index(rng, is_earlier), questions.negative)
        return questions._replace(negative=negative)

    def sample_batch(self, rng: np.random.Generator, batch_size: int, depth: int = 0) -> Batch:
        depths = np.full(batch_size, depth or rng.integers(2, self.depth + 1))
        return self.build_batch(rng, self.generate(rng, depths), depths)

    def build_batch(self, rng: np.random.Generator, questions: Questions, depths: Any) -> Batch:
        batch = super().build_batch(rng, questions, depths)
        return batch._replace(answers=batch.answers[..., :1], full_answer=batch.full_answer[:, :1])


def select_candidates(scores: Tensor, questions: Questions) -> np.ndarray:
    """[B, K, V] -> [B, K, 2]: the target's scores and the negative candidate's."""
    pairs = np.stack([questions.target, questions.negative], axis=1)
    return np.take_along_axis(scores.detach().double().numpy(), pairs[:, None], axis=2)


def pair_traces(traces: np.ndarray, repeats: np.ndarray, arrivals: Any = None) -> list:
    return [flips.Question(t, [r], 0, arrivals) for t, r in zip(traces, repeats, strict=True)]


def convert_to_percentages(estimates: dict[str, flips.Estimate]) -> Result:
    return {name: 100 * estimate[0] for name, estimate in estimates.items() if estimate}


def summarize_study(study: dict) -> Result:
    """The mean of "found" over seeds is the fraction of them with a verdict of reversals."""
    estimates = {
        "accuracy": study["accuracy"],
        "flips per transition": study["flip_rate_before_last"],
        "flips recur": study["flips_recur"],
        "Cui and Ye": study["cui_ye_event"],
        "arrivals": study["kinds"].get("arrival"),
        "reversals": study["kinds"].get("reversal"),
    }
    return convert_to_percentages(estimates) | {"found": int(study["reversals_found"])}


def measure_readout(name: str, seed: int, args: Namespace) -> Result:
    run = runner.load_default_run(seed, args)
    task = runner.get_graphs(run)
    count = runner.get_count(args, 1000)
    model = run.model
    if name == "Jacobian lens":
        model = runner.copy_model(model, JacobianLens)
        fitted = task.generate(np.random.default_rng(list(b"lens")), np.full(count, DEPTH))
        model.fit_lens(graphs.embed(fitted, model.config))
    study, _ = analyze.study_graphs(
        model, runner.generate_questions(task, DEPTH, count), task.nodes
    )
    result = summarize_study(study)
    for row, baseline in study["baselines"].items():
        estimates = {"flips per transition": baseline["flip_rate_before_last"]}
        estimates["reversals"] = baseline["kinds"].get("reversal")
        result |= runner.name_row(row, convert_to_percentages(estimates))
    for row in ("z_scores", "frontier"):
        result |= runner.name_row(row, {key: mean[0] for key, mean in study[row].items() if mean})
    return result


def measure_planted(name: str, seed: int, args: Namespace, delay: int) -> Result:
    """`delay` passes after the target's arrival, interpolate toward the thought of the same graph
    searched from the negative candidate's side. Is a reversal detected when the answer changes?
    With delay=1 the target leads only at its arrival, where the noise floor is highest."""
    run = runner.load_default_run(seed, args)
    task = runner.get_graphs(run)
    model = runner.copy_model(run.model, max_answer=1)
    questions = runner.generate_questions(task, DEPTH, runner.get_count(args, 500))
    transposed = questions._replace(edges=questions.edges[..., ::-1])
    to_target = graphs.compute_distances(transposed._replace(root=questions.target), task.nodes)
    to_negative = graphs.compute_distances(transposed._replace(root=questions.negative), task.nodes)
    sources = ((to_negative == DEPTH) & (to_target == UNREACHABLE)).argmax(1)
    donor_prompt = graphs.embed(questions._replace(root=sources), model.config)
    donor = model.solve(donor_prompt, DEPTH + delay).thoughts[:, -1]
    prompt = graphs.embed(questions, model.config)

    def trace(weight: float, sigma: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        def edit(k: int, h: Tensor) -> Tensor:
            blend = F.normalize(h.lerp(donor, weight)) * h.norm(dim=1, keepdim=True)
            return blend if k == DEPTH + delay else h

        solution = model.solve(prompt, DEPTH + delay + 2, sigma, edit)
        traces = select_candidates(model.readout(solution.thoughts), questions)
        return traces[:, DEPTH - 1 :], solution.answers[:, 0].numpy()

    torch.manual_seed(seed)
    unedited, original_answers = trace(0.0)
    floors = flips.compute_floors(pair_traces(unedited, trace(0.0, model.config.sigma)[0]))
    pairs: list[tuple[bool, bool]] = []
    for weight in (0.0, 0.25, 0.5, 0.75, 1.0):
        traces, answers = trace(weight)
        is_detected = [flips.classify(scores, floors) == "reversal" for scores in traces]
        pairs += zip(answers != original_answers, is_detected, strict=True)
    is_changed, is_reversal = np.transpose(pairs)
    estimates = {
        "answer changed": flips.estimate_proportion(is_changed),
        "detected if changed": flips.estimate_proportion(is_reversal[is_changed]),
        "detected if unchanged": flips.estimate_proportion(is_reversal[~is_changed]),
    }
    floor = floors[delay - 1]
    lead = np.median(unedited[:, delay - 1, 0] - unedited[:, delay - 1, 1])
    return convert_to_percentages(estimates) | {"lead before the edit": lead, "its floor": floor}


def measure_looped(name: str, seed: int, args: Namespace) -> Result:
    """A repeat differs only in its initial state."""
    run = runner.create_run(seed, args, Looped, quick=True, removed=NO_SELF_ATTENTION)
    runner.train(run, runner.build_stages(run), args)
    model = run.model
    questions = runner.generate_questions(
        runner.get_graphs(run), DEPTH, runner.get_count(args, 500)
    )
    prompt = graphs.embed(questions, model.config)
    readouts = [model.readout(model.trace(prompt, LOOP_COUNT)[0]) for _ in range(2)]
    traces, repeats = (select_candidates(scores, questions) for scores in readouts)
    return summarize_study(flips.run_study(pair_traces(traces, repeats, [DEPTH - 1, UNREACHABLE])))


def measure_reversal_task(name: str, seed: int, args: Namespace, removed: str = "") -> Result:
    """A trace holds the answer's logits had the loop stopped at each pass. The loop learns from
    reward alone, with K equal to the depth."""
    flags = {"quick": True, "restart": False, "reinforce_steps": 300, "removed": removed}
    run = runner.create_run(seed, args, Ablated, **flags)
    run.task = task = LastReached(**asdict(runner.get_graphs(run)))
    runner.train(run, runner.build_stages(run), args)
    result: Result = {}
    for row, fraction in (("both reached", 1.0), ("one reached", 0.0)):
        test_task = replace(task, reversal_fraction=fraction)
        questions = runner.generate_questions(test_task, 6, runner.get_count(args, 500))
        prompt = graphs.embed(questions, run.model.config)
        logits = [run.model.trace(prompt, 6, s)[1][:, :, 0] for s in (0.0, run.model.config.sigma)]
        traces, repeats = (select_candidates(scores, questions) for scores in logits)
        study = flips.run_study(pair_traces(traces, repeats))
        result |= runner.name_row(row, summarize_study(study))
        result[f"{row}, K = 8/accuracy"] = runner.measure_accuracy(run.model, questions, 8)
    return result


VARIANTS: dict[str, runner.Measure] = {
    "output readout": measure_readout,
    "Jacobian lens": measure_readout,
    "planted, delay 1": partial(measure_planted, delay=1),
    "planted, delay 2": partial(measure_planted, delay=2),
    "looped model": measure_looped,
    "reversal task": measure_reversal_task,
    "reversal task, no self-attention": partial(measure_reversal_task, removed=NO_SELF_ATTENTION),
}


def measure(name: str, seed: int, args: Namespace) -> Result:
    return VARIANTS[name](name, seed, args)


def main(argv: list[str] | None = None) -> dict[str, list[Result]]:
    args = runner.build_parser(__doc__).parse_args(argv)
    return runner.run_variants("reversals", measure, VARIANTS, args)


if __name__ == "__main__":
    main()
