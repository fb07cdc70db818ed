"""Runs every experiment at the tiny size, so that a change to the model cannot leave one stale."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import graphs
import noesis
from experiments import (
    ablations,
    accuracy,
    babi,
    benchmark,
    learning,
    reversals,
    runner,
    stopping,
    texts,
)

ARGV = ["--tiny", "--jobs", "0", "--seeds", "0"]
ARGS = runner.build_parser("").parse_args(ARGV)


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("experiments")


@pytest.fixture
def run_script(cache_directory, monkeypatch):
    """Runs a script's `main` with a cache that this module shares, and checks its values."""
    monkeypatch.chdir(cache_directory)

    def run_script(script, *argv):
        results = {name: seeds[0] for name, seeds in script.main([*ARGV, *argv]).items()}
        for name, result in results.items():
            assert result and all(np.isfinite(value).all() for value in result.values()), name
        return results

    return run_script


@pytest.fixture
def trained_runs(monkeypatch):
    """Records each run that `runner.train` trains."""
    runs = []
    train = runner.train

    def record_run(run, *args, **kwargs):
        runs.append(run)
        return train(run, *args, **kwargs)

    monkeypatch.setattr(runner, "train", record_run)
    return runs


@pytest.fixture
def prosqa_path(tmp_path):
    facts = "Tom is a wug. Every wug is a fep. Sam is a dax. Every dax is a zib."
    item = {"question": f"{facts} Is Tom a fep or zib?", "answer": "Tom is a fep."}
    path = tmp_path / "prosqa.json"
    path.write_text(json.dumps([item | {"steps": ["Tom is a wug.", "Every wug is a fep."]}] * 2))
    return str(path)


def assert_distinct_outputs(names, runs):
    """No two runs give the same solution, as they would if a variant had no effect."""
    prompt = graphs.embed(runner.generate_questions(runs[0].task, 3, 4), runs[0].model.config)
    outputs = {}
    for name, run in zip(names, runs, strict=True):
        num_thoughts = min(3, run.model.config.max_thoughts)
        _, logits, confidence = run.model.trace(prompt, num_thoughts, answer=prompt.question[:, :2])
        key = logits.numpy().tobytes(), confidence.detach().numpy().tobytes()
        assert outputs.setdefault(key, name) == name


def test_accuracy(run_script, prosqa_path):
    results = run_script(accuracy, "--prosqa", prosqa_path)
    assert results.keys() == accuracy.SEED_COUNTS.keys()
    assert all("ProsQA's words/valid paths" in result for result in results.values())


def test_object_first_swaps_the_names():
    run = runner.create_run(0, ARGS, accuracy.ObjectFirst)
    prompt = graphs.embed(graphs.stack([np.array([[0, 1]])], [(0, 1, 2)]), run.model.config)
    assert run.model.encode(prompt).sentences.tokens[0, [0, 3]].tolist() == [1, 0]


def test_learning(run_script, trained_runs):
    results = run_script(learning)
    assert_distinct_outputs(list(results)[:-1], trained_runs[:-1])
    assert results["estimators"]["pathwise, K = 2/saved MB"] > 0
    assert Path("runs/tiny/reinforce.png").exists()


def test_score_terms_match_the_training_loss():
    run = runner.create_run(0, ARGS, depth=3, max_thoughts=3)
    batch = run.task.sample_batch(np.random.default_rng(0), 4, depth=3)
    torch.manual_seed(0)
    expected = noesis.reinforce_loss(run.model, batch, num_rollouts=4)["loss"]
    torch.manual_seed(0)
    advantages, log_prob, metrics = learning.compute_score_terms(run.model, batch, 4)
    torch.testing.assert_close(metrics["loss"] - (advantages * log_prob).mean(), expected)


def test_ablations(run_script, trained_runs):
    results = run_script(ablations)
    # At this size, "to depth 3" is the default with no finish phase, as an ineffective variant is.
    assert_distinct_outputs(list(results), trained_runs)


def test_ablation_of_an_unknown_name_is_an_error():
    with pytest.raises(ValueError, match="matches no parameter"):
        runner.create_run(0, ARGS, ablations.Ablated, removed="unknown.*")


def test_stopping(run_script):
    results = run_script(stopping)
    assert results["K = 4"]["thoughts"] == 4
    assert results["oracle"]["thoughts"] <= runner.TINY["depth"]
    assert results["verifier"]["verifier calls"] == results["verifier"]["thoughts"]
    assert results["policy"]["verifier calls"] == 1 < results["both"]["verifier calls"]
    assert results["policy, voting"]["verifier calls"] == stopping.VOTE_COUNT


def test_reversals(run_script):
    results = run_script(reversals)
    assert results.keys() == reversals.VARIANTS.keys()
    assert results["Jacobian lens"] != results["output readout"]


def test_last_reached_accepts_only_the_later_candidate():
    task = reversals.LastReached(reversal_fraction=1.0)
    questions = runner.generate_questions(task, 4, 16)
    distances = graphs.compute_distances(questions, task.nodes)
    assert (distances[np.arange(16), questions.negative] < 4).all()
    batch = task.build_batch(np.random.default_rng(0), questions, np.full(16, 4))
    assert batch.answers.flatten().tolist() == questions.target.tolist()


def test_texts(run_script, tmp_path, monkeypatch):
    monkeypatch.setattr("noesis_tools.plots.render_curves", lambda metrics: b"")  # for speed
    items = [{"question": f"Say w{index}.", "answer": f"w{index}"} for index in range(12)]
    for split in ("train", "valid"):
        (tmp_path / f"copy_{split}.json").write_text(json.dumps(items))
    results = run_script(texts, "--data", str(tmp_path), "--flags=--max-thoughts 2")
    assert list(results) == ["copy", *texts.GENERATORS]
    assert all(len(result["accuracy by K"]) == 2 for result in results.values())


def test_babi_conversion():
    text = "1 A ran.\n2 B sat.\n3 Who? \tB\t2 1\n4 C hid.\n5 Who?\tC\t4\n1 D ate.\n2 Who?\tD\t1\n"
    assert babi.convert_stories(text) == [
        {"question": "A ran. B sat. Who?", "steps": ["B sat.", "A ran."], "answer": "B"},
        {"question": "A ran. B sat. C hid. Who?", "steps": ["C hid."], "answer": "C"},
        {"question": "D ate. Who?", "steps": ["D ate."], "answer": "D"},
    ]


def test_benchmark(run_script, prosqa_path):
    """The other variants need a second checkout or the optional `transformers`."""
    run_script(benchmark, "--prosqa", prosqa_path, "--only", "time to 97%", "adaptive K", "scaling")


def test_cached_result_is_not_measured_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value in (1.0, 2.0):
        results = runner.run_variants("cache", lambda *_, v=value: {"value": v}, ["a"], ARGS)
        assert results == {"a": [{"value": 1.0}]}
