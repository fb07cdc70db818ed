"""The flip statistics, on traces with known properties. Each test names the bug that it catches."""

import itertools
import json

import numpy as np
import pytest
import torch

import flips
from flips import Question
from noesis_tools import trace_file
from noesis_tools.console import InputError

STEP_COUNT = 10
PROGRESS = np.linspace(0, 1, STEP_COUNT)


def build_trace(*margins):
    """Two options, with the first ahead by each margin."""
    return np.array([[margin, 0] for margin in margins], float)


def draw_runs(noise, question_count, option_count, seed=0):
    """[2 runs, questions, steps, options]. The runs share all but a small part of the noise."""
    rng = np.random.default_rng(seed)
    shape = question_count, STEP_COUNT, option_count
    shared = rng.lognormal(size=shape) if noise == "skewed" else rng.normal(size=shape)
    if noise == "walk":
        shared = shared.cumsum(1)
    return rng.normal(shared, 0.1, (2, *shape))


def plant_reversals(runs, count, old=1, new=0, schedule=PROGRESS > 0.5, size=14):
    runs[:, :count, :, old] += size * (1 - schedule)
    runs[:, :count, :, new] += size * schedule
    return runs


def study_runs(runs):
    return flips.run_study(
        [Question(trace, [repeat], 0) for trace, repeat in zip(*runs, strict=True)]
    )


def get_found_directions(study):
    return [name for name, direction in study["directions"].items() if direction["found"]]


@pytest.mark.parametrize("option_count", [2, 8])
@pytest.mark.parametrize("noise", ["skewed", "walk"])
def test_a_biased_option_is_not_a_finding(noise, option_count):
    """Catches a control that assumes symmetric or stationary noise, or one drift for all."""
    rates = np.random.default_rng(1).exponential(5, (100, 1))
    for bias in (4, -2, 9 * (PROGRESS > 0.5), rates * PROGRESS):
        runs = draw_runs(noise, 100, option_count)
        runs[..., 0] += bias
        study = study_runs(runs)
        assert study["kinds"]["reversal"][0] > 0
        assert study["reversals_found"] is False


def test_drift_in_traces_of_unequal_length_is_not_a_finding():
    """Catches a comparison of a short trace's end with a long trace's middle."""
    rng = np.random.default_rng(2)
    questions = []
    for step_count, option_count in rng.integers((1, 2), (30, 6), size=(300, 2)):
        trace = rng.normal(size=(step_count, option_count)).cumsum(0)
        trace[:, 0] += 0.4 * np.arange(step_count)
        questions.append(Question(trace, [rng.normal(trace, 0.1)], 0))
    assert not flips.run_study(questions)["reversals_found"]


def test_the_false_positive_rate_holds_at_the_boundary_of_the_null_hypothesis():
    """Catches an invalid likelihood ratio, and ties ordered in favor of the reversals."""
    sizes = np.random.default_rng(3).random((400, 2, 60, 1))
    assert 0 < np.mean([flips.compute_p_value(*pair) <= 0.05 for pair in sizes]) <= 0.05
    assert np.mean([flips.compute_p_value(*pair) <= 0.05 for pair in sizes.round()]) <= 0.05


def test_the_p_value_is_corrected_for_the_pairs_of_steps():
    """Catches an uncorrected minimum over pairs, and large reversals diluted by small controls."""
    reversals = np.array([[9, 0]] * 5 + [[0, 0]] * 50)
    assert flips.compute_p_value(reversals, np.ones((55, 2))) == pytest.approx(2 / 1.8**5)


@pytest.mark.parametrize(
    ("noise", "option_count", "schedule"),
    [("normal", 2, PROGRESS > 0.5), ("normal", 40, PROGRESS), ("walk", 3, PROGRESS > 0.3)],
)
def test_reversals_in_a_tenth_of_questions_are_found_by_direction(noise, option_count, schedule):
    """Catches a test without power, swapped directions, and a gate that misses gradual flips."""
    for old, new, expected in (1, 0, "to_correct"), (0, 1, "to_wrong"):
        runs = plant_reversals(draw_runs(noise, 150, option_count), 15, old, new, schedule, 20)
        study = study_runs(runs)
        assert get_found_directions(study) == [expected]
        assert study["reversals_found"] is True
        assert study["verdict"].startswith("Reversals found")


def test_a_reversal_in_every_question_is_found_unless_it_is_an_arrival():
    """Catches a null that absorbs a shared reversal, and a verdict that counts arrivals."""
    runs = plant_reversals(draw_runs("normal", 10, 2), 10)
    assert study_runs(runs)["reversals_found"]
    questions = [Question(a, [b], 0, [5, 99]) for a, b in zip(*runs, strict=True)]
    assert not flips.run_study(questions)["reversals_found"]


def test_probabilities_give_the_same_study_as_their_logarithms():
    """Catches leads measured in probability, saturation taken for rounding, and log(0)."""
    logits = plant_reversals(draw_runs("normal", 20, 3), 20)
    logits[:, 0, 0, 2] = -np.inf
    logits = torch.tensor(logits)
    study = study_runs(logits.softmax(-1).numpy())
    expected = study_runs(logits.log_softmax(-1).numpy())
    assert study["noise_floor_by_step"] == pytest.approx(expected["noise_floor_by_step"])
    assert study["verdict"] == expected["verdict"]
    assert study["reversals_found"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_repeats_that_differ_by_rounding_give_no_floor(dtype):
    """Catches a floor of rounding error, which every flip would pass."""
    logits = torch.tensor(plant_reversals(draw_runs("normal", 10, 3), 10)[0])
    for scores in (logits, logits + 1000, logits.softmax(-1)):
        study = study_runs([scores.numpy(), scores.to(dtype).double().numpy()])
        assert study["gated_changes"] is None
        assert study["verdict"].startswith("Cannot gate")


def test_floors_are_aligned_at_the_last_step():
    """Catches a short trace's answer position pooled with a long trace's thoughts."""
    short = Question(build_trace(0, 0), [build_trace(1, 40)], 0)
    long = Question(build_trace(0, 0, 0, 0), [build_trace(0, 2, 1, 40)], 0)
    identical = Question(long.trace, [long.trace + 5] * 100, 0)
    floors = flips.compute_floors([short, long, identical])
    assert floors.tolist() == [np.inf, 2, 1, 40]
    assert flips.find_flips(build_trace(1.5, -50), floors) == [(1, 1)]
    assert flips.find_flips(build_trace(1.5, -30), floors) == []


def test_the_floor_is_the_95th_percentile_for_the_top_two_options():
    """Catches another percentile, and a floor raised by an option that is far behind."""
    repeats = [np.array([[5.0 + change, -900, 4]]) for change in range(1, 102)]
    assert flips.compute_floors([Question(np.array([[5.0, 0, 4]]), repeats, 0)]).tolist() == [96]


def test_find_flips():
    """Catches an off-by-one step, a tie taken for a leader, and a gate on one side only."""
    assert flips.find_flips(build_trace(2, -1, -3, 4)) == [(1, 1), (3, 0)]
    assert flips.find_flips(build_trace(-1, 0, -1)) == []
    assert flips.find_flips(build_trace(3, -1), 1) == flips.find_flips(build_trace(1, -3), 1) == []
    assert flips.find_flips(build_trace(3, 0.5, -0.5, 0.5, -3), 1) == [(4, 1)]


@pytest.mark.parametrize(
    ("margins", "arrivals", "kind"),
    [
        ((0.2, -0.3, 0.1), None, "noise"),
        ((-3, 3, 0.5, -0.5), None, "noise"),  # the answer does not follow the gated flip
        ((-3, 3, 0), None, "noise"),
        ((-0.2, 0.3, 2, 4), None, "build-up"),
        ((-3, -0.5, 0.5, 6), (2, 99), "arrival"),
        ((-3, -3, 5, 6), (1, 99), "reversal"),  # reached, and still behind
        ((-3, -3, 5, 6), (3, 99), "reversal"),  # ahead before it is reached
        ((-3, -0.5, 0, 0.5, 3), None, "reversal"),
    ],
)
def test_classify(margins, arrivals, kind):
    """Catches an arrival counted as a reversal, and a gradual reversal counted as noise."""
    assert flips.classify(build_trace(*margins), floor=1.0, arrivals=arrivals) == kind


def test_cui_ye_event():
    """Catches a requirement that the new leader's run is the last, and ties taken for a leader."""

    def has_event(leaders):
        return flips.has_cui_ye_event(np.array([[x == y for y in "abc"] for x in leaders], float))

    assert all(map(has_event, ["aaabbb", "aaabbbab", "aaacbbb", "aaa---bbb"]))
    assert not any(map(has_event, ["aabbbb", "aaabb", "aaabaaa", "aaabbba", "---bbb"]))


def test_summary_of_unequal_traces():
    """Catches the last transition pooled with the others, and values that are not JSON."""
    traces = [build_trace(-2, 3), build_trace(2, -0.5, 2, 4), np.array([[0.0, 1, 7]])]
    repeats = [[traces[0] + [1, 0]], [traces[1] + [1, 0]], []]
    study = flips.run_study(list(map(Question, traces, repeats, [0, 1, 2])))
    assert json.loads(json.dumps(study, allow_nan=False))["noise_floor_by_step"] == [1, 1, 1, 1]
    assert (study["leader_changes"], study["gated_changes"]) == (3, 1)
    assert (study["flip_rate_before_last"][0], study["flip_rate_into_last"][0]) == (1, 0.5)
    assert (study["accuracy"][0], study["flips_recur"][0]) == (2 / 3, 0.5)


def test_no_interval_has_zero_width():
    """Catches a normal interval for a proportion of 0 or 1, or for a constant sample."""
    assert flips.estimate_proportion([0, 0, 0]) == pytest.approx((0, 0, 0.5615), abs=1e-4)
    assert flips.estimate_proportion([2, 4], [2, 4]) == pytest.approx((1, 0.3424, 1), abs=1e-4)
    assert flips.estimate_mean([1, 3]) == pytest.approx((2, 0.04, 3.96))
    assert flips.estimate_mean([2, 2]) is flips.estimate_proportion([]) is None


def test_a_baseline_is_paired_by_question():
    """Catches a baseline compared with all questions, or as an independent sample."""
    traces = itertools.islice(itertools.cycle([build_trace(-3, 3), build_trace(3, 3)]), 200)
    questions = [Question(trace, [trace + [1, 0]], 0) for trace in traces]
    baseline = {index: questions[index] for index in range(200) if index % 4 != 1}
    value, low, high = flips.compare_with_baseline(questions, baseline)["reversal_difference"]
    assert -0.02 < low < value == 0 < high < 0.02


def test_the_lowest_run_is_the_trace(tmp_path):
    """Catches a trace taken from the first line, and a rejected BOM, blank line or 1.0."""
    lines = [
        {"id": "q", "run": 10, "scores": [[1, 2]], "correct": 1.0},
        {"id": 7, "run": 0, "scores": [[0, 0, -np.inf]], "correct": 2},
        {"id": "q", "run": 2, "scores": [[3, 4], [5, 6]], "correct": 1},
    ]
    path = tmp_path / "traces.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    first, second = trace_file.read_traces(path)
    assert (first.correct, first.repeats) == (2, [])
    assert second.trace.tolist() == [[3, 4], [5, 6]]
    assert second.repeats[0].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scores": [[1, 2], [3]]}, "same number"),
        ({"scores": []}, "list of steps"),
        ({"scores": [[1, "2"]]}, "finite numbers"),
        ({"scores": [[1, float("nan")]]}, "finite numbers"),
        ({"scores": [[1, 2, 3]]}, "other options"),
        ({"correct": 2}, "0 to 1"),
        ({"run": 0}, "already has"),
        ({"id": [1]}, "integers or strings"),
        ({"arrivals": [1]}, "list of 2 integers"),
    ],
)
def test_an_invalid_line_is_reported_with_its_number(change, cause, tmp_path):
    """Catches invalid input that reaches the statistics, and an error without a line number."""
    valid = {"id": "q", "run": 0, "scores": [[1, 2]], "correct": 0}
    path = tmp_path / "traces.jsonl"
    path.write_text(f"{json.dumps(valid)}\n\n{json.dumps(valid | {'run': 1} | change)}")
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        trace_file.read_traces(path)
