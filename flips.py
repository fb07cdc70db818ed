"""Does a reasoner change its answer? Statistics of any model's traces, in NumPy alone.

A *trace* is a [T, V] array: the scores of V options at T steps. A *repeat* is the same question
run again with other noise. Repeats give a noise floor, the floor gates the flips, and a sign test
compares each reversal with a control from the same trace. docs/flips.md has the definitions.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

NULL_HYPOTHESIS = (
    "Between any two steps, and at any size, a trace's reversal exceeds its control "
    "no more often than its control exceeds its reversal."
)
KINDS = ("noise", "build-up", "arrival", "reversal")
NO_LEADER = -1
ALPHA = 0.05  # bound on the false positive rate, for both directions together
GRID_SIZE = 12  # steps per trace that the test compares; a constant keeps its cost linear
Z_95 = 1.96

Floor = float | np.ndarray  # one for all steps, or one per step, aligned at the last step
Estimate = tuple[float, float, float] | None  # value and 95% interval; None without enough data


class Question(NamedTuple):
    trace: np.ndarray
    repeats: Sequence[np.ndarray]
    correct: int  # index of the correct option
    arrivals: Sequence[int] | None = None  # the step at which a search reaches each option


def find_leaders(trace: np.ndarray, floor: Floor = 0.0) -> np.ndarray:
    """[T]: the best option, or NO_LEADER if its lead over the runner-up is within `floor`."""
    ranked = np.sort(trace, axis=1)
    is_clear = ranked[:, -1] - ranked[:, -2] > np.atleast_1d(floor)[-len(trace) :]
    return np.where(is_clear, trace.argmax(1), NO_LEADER)


def find_flips(trace: np.ndarray, floor: Floor = 0.0) -> list[tuple[int, int]]:
    """(step, new leader) for each change of leader. With `floor`, those that pass the gate."""
    leaders = find_leaders(trace, floor).tolist()
    # A gradual flip has no leader for several steps, so those steps are skipped.
    clear = [(step, leader) for step, leader in enumerate(leaders) if leader != NO_LEADER]
    return [(step, new) for (_, old), (step, new) in pairwise(clear) if new != old]


def classify(trace: np.ndarray, floor: Floor, arrivals: Sequence[int] | None = None) -> str:
    """Return one of KINDS."""
    leaders = find_leaders(trace, floor)
    final = find_leaders(trace[-1:])[0]
    rival_steps = np.flatnonzero((leaders != final) & (leaders != NO_LEADER))
    last_rival_step = rival_steps.max(initial=-1)
    final_steps = np.flatnonzero((leaders == final) & (np.arange(len(trace)) > last_rival_step))
    if final == NO_LEADER or not len(final_steps):
        return "noise"
    if arrivals is not None and last_rival_step < arrivals[final] <= final_steps[0]:
        return "arrival"
    return "reversal" if len(rival_steps) else "build-up"


def mark_reversals(questions: Sequence[Question], floors: np.ndarray) -> np.ndarray:
    return np.array([classify(q.trace, floors, q.arrivals) == "reversal" for q in questions])


def has_cui_ye_event(trace: np.ndarray) -> bool:
    """One option leads for 3 steps; later another does, and that one leads at the last step."""
    leaders = find_leaders(trace).tolist()
    held = [leader for leader, run in groupby(leaders) if len(list(run)) >= 3]
    held = [leader for leader in held if leader != NO_LEADER]
    return any(old != new and new == leaders[-1] for old, new in pairwise(held))


def remove_rounding(trace: np.ndarray, repeat: np.ndarray, is_probability: bool) -> np.ndarray:
    """Align `repeat` with the end of `trace`, and copy the steps that differ only by rounding."""
    trace = trace[-len(repeat) :]
    repeat = repeat[-len(trace) :]
    tolerance = 1e-3 * (trace if is_probability else min(1.0, np.ptp(trace)))  # 0.001 logits
    # float16 and bfloat16 values have at most 11 significant bits.
    if any((np.frexp(scores)[0] * 2**11 % 1 == 0).all() for scores in (trace, repeat)):
        tolerance += 2**-7 * abs(trace) + 2**-24
    is_close = abs(trace - repeat) <= tolerance + 1e-6 * abs(trace)
    return np.where(is_close.all(1, keepdims=True), trace, repeat)


def normalize_scores(questions: Sequence[Question]) -> list[Question]:
    """Remove rounding from the repeats and, if every score is in [0, 1], take logarithms."""
    values = np.concatenate([run.ravel() for q in questions for run in (q.trace, *q.repeats)])
    is_probability = values.min() >= 0 and values.max() <= 1
    # A probability of 0, or its logarithm, is raised to the next lowest score.
    minimum = values[values > (0 if is_probability else -np.inf)].min(initial=1)
    normalized = []
    for question in questions:
        trace, *repeats = (run.clip(minimum) for run in (question.trace, *question.repeats))
        runs = [trace, *(remove_rounding(trace, repeat, is_probability) for repeat in repeats)]
        trace, *repeats = map(np.log, runs) if is_probability else runs
        normalized.append(question._replace(trace=trace, repeats=repeats))
    return normalized


def compute_floors(questions: Sequence[Question]) -> np.ndarray:
    """Per step, the 95th percentile of the change in the lead between a trace and its repeats.

    Steps are aligned at the end, so an answer position is never pooled with thoughts. Where no
    repeat differs the noise is unknown, so the floor is infinite and no flip passes it."""
    changes = defaultdict(list)
    for question in questions:
        for repeat in question.repeats:
            trace = question.trace[-len(repeat) :]
            difference = np.take_along_axis(trace - repeat, trace.argsort(1)[:, -2:], axis=1)
            lead_changes = np.ptp(difference, axis=1)
            if lead_changes.max() > 1e-9:
                for step, change in enumerate(lead_changes, -len(trace)):
                    changes[step].append(change)
    floors = np.zeros(max(len(question.trace) for question in questions))
    for step, samples in changes.items():
        floors[step] = np.percentile(samples, 95)
    return np.where(floors > 1e-9, floors, np.inf)


def measure_sizes(question: Question, floors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The size of the reversal and of its control, for each pair of steps t < u on the grid.

    A reversal is two leads, by different options at different steps. Its control is the larger of
    the two other arrangements: one option at both steps, or both options at one step. Noise that
    treats options and steps alike produces those at least as often as a reversal, whatever its
    distribution, and a constant or growing bias toward one option preserves that inequality."""
    steps = np.linspace(0, len(question.trace) - 1, GRID_SIZE).round().astype(int)
    scores = question.trace[steps]
    order = np.argsort(-scores, axis=1)
    t, u = np.triu_indices(GRID_SIZE, 1)
    # margins[u, t] is the margin at step u between the top two options of step t.
    margins = scores[:, order[:, 0]] - scores[:, order[:, 1]]
    leads = margins.diagonal()
    retained = margins.clip(0, leads)
    control = np.maximum(retained[t, u], retained[u, t])
    if scores.shape[1] > 2:
        joint_leads = np.ptp(np.take_along_axis(scores, order[:, 1:3], axis=1), axis=1)
        control = np.maximum.reduce([control, joint_leads[t], joint_leads[u]])
    leaders = find_leaders(question.trace, floors)[steps]
    final = scores[-1].argmax()
    is_reversal = (leaders[t] != NO_LEADER) & (leaders[t] != final) & (leaders[u] == final)
    return np.minimum(leads[t], leads[u]) * is_reversal, control * (steps[t] < steps[u])


def compute_p_value(reversals: np.ndarray, controls: np.ndarray) -> float:
    """Test NULL_HYPOTHESIS on [questions, pairs of steps] sizes, with a sequential sign test.

    Questions enter in descending order of size, so a few large reversals are not diluted. The
    likelihood ratio of P(reversal > control) = 0.9 against 0.5 is a supermartingale under the null
    hypothesis: it ever reaches 1 / p with probability at most p (Ville's inequality)."""
    is_larger = reversals > controls
    order = np.lexsort((is_larger, -np.maximum(reversals, controls)), axis=0)  # ties: control first
    ratios = np.where(np.take_along_axis(is_larger, order, axis=0), 0.9, 0.1) / 0.5
    p_values = np.sort(np.exp(-np.log(ratios).cumsum(0).max(0, initial=0)))
    # Simes' method combines the pairs of steps.
    return float((p_values * len(p_values) / np.arange(1, len(p_values) + 1)).min())


def estimate_proportion(counts: ArrayLike, totals: ArrayLike = 1) -> Estimate:
    """sum(counts) / sum(totals), with a Wilson interval in which each question is one trial."""
    counts, totals = np.broadcast_arrays(counts, totals)
    n = np.count_nonzero(totals)
    if not n:
        return None
    p = counts.sum() / totals.sum()
    center = (n * p + Z_95**2 / 2) / (n + Z_95**2)
    radius = Z_95 * np.sqrt(n * p * (1 - p) + Z_95**2 / 4) / (n + Z_95**2)
    return float(p), float(np.clip(center - radius, 0, p)), float(np.clip(center + radius, p, 1))


def estimate_mean(values: Sequence[float]) -> Estimate:
    """The mean, with a normal interval. Without two different values the variance is unknown."""
    if len(set(values)) < 2:
        return None
    mean = float(np.mean(values))
    radius = float(Z_95 * np.std(values, ddof=1) / np.sqrt(len(values)))
    return mean, mean - radius, mean + radius


def estimate_paired_difference(first: ArrayLike, second: ArrayLike) -> Estimate:
    """mean(first) - mean(second) for paired booleans, with a Bonett-Price interval."""
    differences = np.subtract(first, second, dtype=float)
    adjusted = np.append(differences, [-1, 1])
    radius = Z_95 * adjusted.std() / np.sqrt(len(adjusted))
    low, high = np.clip(adjusted.mean() + np.array([-radius, radius]), -1, 1)
    return float(differences.mean()), float(low), float(high)


def estimate_agreement(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> Estimate:
    """The fraction of questions on which two runs have the same set of flips, even if empty."""
    pairs = zip(first, second, strict=True)
    return estimate_proportion([find_flips(a) == find_flips(b) for a, b in pairs])


def summarize_flips(questions: Sequence[Question], floors: np.ndarray) -> dict:
    """Flip counts and rates and, if there is a floor, the fraction of traces of each kind."""
    lengths = np.array([len(q.trace) for q in questions])
    flip_steps = [[step - len(q.trace) for step, _ in find_flips(q.trace)] for q in questions]
    counts = np.array([len(steps) for steps in flip_steps])
    into_last = np.array([-1 in steps for steps in flip_steps])
    gated_counts = [len(find_flips(q.trace, floors)) for q in questions]
    kinds = np.array([classify(q.trace, floors, q.arrivals) for q in questions])
    has_floor = np.isfinite(floors).any()
    return {
        "leader_changes": int(counts.sum()),
        "gated_changes": sum(gated_counts) if has_floor else None,
        "flip_rate_before_last": estimate_proportion(counts - into_last, (lengths - 2).clip(0)),
        "flip_rate_into_last": estimate_proportion(into_last, lengths > 1),
        "two_flips_or_more": estimate_proportion(counts >= 2),
        "cui_ye_event": estimate_proportion([has_cui_ye_event(q.trace) for q in questions]),
        "kinds": {kind: estimate_proportion(kinds == kind) for kind in KINDS} if has_floor else {},
    }


def compare_with_baseline(questions: Sequence[Question], baseline: dict[int, Question]) -> dict:
    """Summarize `baseline`, whose keys are indices into `questions`, and compare reversal rates."""
    others = list(baseline.values())
    floors = compute_floors(others)
    is_reversal = mark_reversals(questions, compute_floors(questions))[list(baseline)]
    difference = estimate_paired_difference(is_reversal, mark_reversals(others, floors))
    summary = summarize_flips(others, floors)
    return summary | {"reversal_difference": difference if summary["kinds"] else None}


def detect_reversals(questions: Sequence[Question], floors: np.ndarray) -> dict:
    """The verdict, from one test per direction."""
    is_reversal = mark_reversals(questions, floors)
    is_correct = np.array([q.trace[-1].argmax() == q.correct for q in questions])
    reversals, controls = np.stack([measure_sizes(q, floors) for q in questions], axis=1)
    directions = {}
    for name, mask in ("to_correct", is_correct), ("to_wrong", ~is_correct):
        is_counted = is_reversal & mask
        # Bonferroni correction for the two directions.
        p_value = min(1.0, 2 * compute_p_value(reversals * is_counted[:, None], controls))
        fraction = estimate_proportion(is_counted)
        directions[name] = {"fraction": fraction, "p_value": p_value, "found": p_value <= ALPHA}
    found = [name.replace("_", " ") for name in directions if directions[name]["found"]]
    if found:
        verdict = f"Reversals found: {' and '.join(found)} options."
    elif np.isfinite(floors).any():
        verdict = "No evidence of reversals: the null hypothesis is not rejected."
    else:
        verdict = "Cannot gate: no repeat differs beyond rounding, so there is no noise floor."
    return {"directions": directions, "reversals_found": bool(found), "verdict": verdict}


def run_study(questions: Sequence[Question]) -> dict:
    """All statistics of `questions`, ready for JSON."""
    questions = normalize_scores(questions)
    floors = compute_floors(questions)
    is_correct = [find_leaders(q.trace[-1:])[0] == q.correct for q in questions]
    repeated = [q for q in questions if len(q.repeats)]
    recurrence = estimate_agreement([q.trace for q in repeated], [q.repeats[0] for q in repeated])
    return {
        "questions": len(questions),
        "accuracy": estimate_proportion(is_correct),
        "flips_recur": recurrence,
        "noise_floor_by_step": [None if np.isinf(floor) else floor for floor in floors.tolist()],
        **summarize_flips(questions, floors),
        **detect_reversals(questions, floors),
    }
