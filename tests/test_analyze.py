"""The `flips` command, from its flags to the verdict. Each test names the bug that it catches."""

import hashlib
import json
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
from conftest import FORMAT_1, FORMAT_2, ROOT, capture_error

import analyze
import flips
import train_graph
from noesis_tools import checkpoint, flip_report, launch, trace_file

ITEM = {"edges": [[3, 0], [0, 5], [2, 4]], "root": 3, "target": 5, "neg_target": 4}


@pytest.fixture
def run_flips(capsys, monkeypatch):
    monkeypatch.setattr(analyze, "QUESTION_COUNT", 30)

    def run_flips(*argv):
        analyze.main(["flips", *map(str, argv), "--json"])
        result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
        assert result.get("models", [result])[0]["verdict"] in flip_report.format_report(result)
        return result

    return run_flips


@pytest.fixture
def text_run(write):
    """An untrained text model, saved as text.pt, and the path of its data."""
    path = write([{"question": f"Is {i} odd?", "answer": i % 2 > 0} for i in range(100)])
    flags = {"data": Path(path), "depth": 2}
    with redirect_stdout(None):
        run = train_graph.create_run(flags, launch.create_task({}, flags, None))
    digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()
    run.notes |= {"files": {"data": path}, "sources": {"data": digest}}
    checkpoint.save(run, "text.pt")
    return run, Path(path)


@pytest.mark.parametrize(("repeat_count", "verdict"), [(1, "Reversals found"), (0, "Cannot gate")])
def test_a_trace_file_is_reported_and_plotted(repeat_count, verdict, run_flips):
    """Catches a finding without repeats, and a report or plot that fails without a floor."""
    logits = 12 * np.eye(3)[[1, 0]]
    runs = np.random.default_rng(0).normal(logits, size=(20, 1 + repeat_count, 2, 3))
    trace_file.write_traces("traces", [flips.Question(run[0], run[1:], 0) for run in runs])
    study = run_flips("--traces=traces", "--plot=flips.svg")
    assert study["verdict"].startswith(verdict)
    assert study["reversals_found"] is bool(repeat_count)
    assert "two flips or more" in Path("flips.svg").read_text()


def test_the_report_and_the_docs_state_the_null_hypothesis(run_flips):
    """Catches a statement of the null hypothesis that differs from the one in flips.py."""
    docs = (ROOT / "docs" / "flips.md").read_text("utf-8").replace("\n> ", " ")
    assert flips.NULL_HYPOTHESIS in docs
    assert flips.NULL_HYPOTHESIS in flip_report.format_report(run_flips())


def test_saved_traces_give_the_same_study(run_flips):
    """Catches lost repeats or arrivals, and an existing file that is overwritten."""
    (expected,) = run_flips("--model", FORMAT_2, "--save-traces=traces")["models"]
    study = run_flips("--traces=traces")
    assert study == {key: expected[key] for key in study} | {"source": "traces"}
    assert study["kinds"]["arrival"][0] > 0.5
    assert "already exists" in capture_error(analyze.main, "flips", "--save-traces=traces")


def test_models_of_two_sizes_share_questions(run_flips):
    """Catches questions beyond the smaller model's limits, and traces compared out of order."""
    result = run_flips("--model", FORMAT_1, FORMAT_1, checkpoint.SHIPPED)
    assert [study["questions"] for study in result["models"]] == [30] * 3
    assert result["models"][0]["accuracy"][0] > 0.8
    assert result["agreement"][0]["fraction"][0] == 1


def test_the_target_is_the_reachable_candidate(run_flips, write):
    """Catches trust in the file's labels, and a trace that ends before or after the target."""
    items = [ITEM | {"target": 4, "neg_target": 5}, ITEM | {"edges": [[3, 5]]}]
    result = run_flips("--questions", write(items), "--save-traces=traces")
    assert result["models"][0]["accuracy"][0] == 1
    assert [len(question.trace) for question in trace_file.read_traces("traces")] == [3, 2]
    one_candidate = write([ITEM | {"neg_target": None}])
    assert "two candidates" in capture_error(analyze.main, "flips", "--questions", one_candidate)


def test_a_text_model_is_traced_for_max_thoughts_passes(text_run, run_flips):
    """Catches a trace cut at the number of CoT steps, and a study of the training set."""
    run, _ = text_run
    run_flips("--model=text.pt", "--save-traces=traces")
    shapes = [question.trace.shape for question in trace_file.read_traces("traces")]
    assert shapes == [(run.model.config.max_thoughts, 2)] * 5
    assert "cannot share" in capture_error(analyze.main, "flips", "--model", "text.pt", FORMAT_1)


def test_a_data_file_that_changed_since_training_is_refused(text_run, run_flips):
    """Catches a validation split taken from other data, which can include training questions."""
    _, path = text_run
    path.write_text(json.dumps(json.loads(path.read_text())[:8]))
    assert "has changed" in capture_error(analyze.main, "flips", "--model=text.pt")
    assert run_flips("--model=text.pt", "--questions", path)["models"][0]["questions"] == 8
    path.unlink()
    assert "--questions" in capture_error(analyze.main, "flips", "--model=text.pt")
