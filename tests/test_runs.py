"""Runs of a few iterations each, through `train_graph.main` and the command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    COMMON_FLAGS,
    FORMAT_1,
    FORMAT_2,
    GRAPH_FLAGS,
    build_step_flags,
    capture_error,
    create_sum_items,
    have_equal_weights,
    kill_training,
    run_training,
)

import graphs
import noesis
import train_graph
from noesis_tools import checkpoint, monitor, output_directory, plots
from noesis_tools.console import InputError
from noesis_tools.plots import render_curves

pytestmark = pytest.mark.usefixtures("skip_slow_output")
requires_accelerator = pytest.mark.skipif(
    not torch.accelerator.is_available(), reason="requires CUDA or MPS"
)
UNTRAINED = [*GRAPH_FLAGS, *build_step_flags()]


def run_command(flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train_graph.py", *COMMON_FLAGS, *flags])
        try:
            train_graph.run_command()
        finally:
            torch.set_flush_denormal(False)


def resume_until_finished(flags, at_step):
    """Kill and resume repeatedly. Returns the run, and each kill's number of completed stages."""
    stage_counts = []
    while not (run := kill_training(*flags, at_step=at_step)):
        stage_counts.append(len(checkpoint.read_archive(Path("run/model.pt"))["stages"]))
        flags = ["--resume"]
    return run, stage_counts


# Resuming -----------------------------------------------------------------------------------------


@pytest.mark.parametrize("is_text", [False, True])
def test_a_run_killed_in_every_stage_equals_an_uninterrupted_one(is_text, write):
    """Catches state that is not saved: the optimizer's, the random state, or running means."""
    task_flags = ["--data", write(create_sum_items())] if is_text else [*GRAPH_FLAGS, "--depth=2"]
    flags = [*task_flags, *build_step_flags(2, control=5)]
    expected = run_training(*flags, "--out=uninterrupted")
    resumed, stage_counts = resume_until_finished(flags, at_step=1)
    assert stage_counts == list(range(len(expected.stages)))
    assert have_equal_weights(resumed.model, expected.model)
    assert list(resumed.metrics) == ["coconut", "reinforce", "finish"]
    for phase, record in expected.metrics.items():
        assert resumed.metrics[phase]["signals"] == record["signals"]


def test_a_stall_restarts_from_new_weights_also_when_resumed(monkeypatch, capsys):
    """Catches a silent or endless restart, one that keeps the weights, and a lost restart count."""
    monkeypatch.setattr(train_graph, "MAX_RESTARTS", 2)
    flags = [*GRAPH_FLAGS, "--depth=2", "--deepen", *build_step_flags(reinforce=1)]
    stalled = run_training(*flags, "--out=stalled")
    restarted = run_training(*flags, "--restart", "--out=restarted")
    assert capsys.readouterr().err.count("stalled; restarting") == 2
    assert restarted.stages == stalled.stages
    assert not have_equal_weights(restarted.model.policy, stalled.model.policy)  # never trained
    resumed, _ = resume_until_finished([*flags, "--restart"], at_step=None)
    assert have_equal_weights(resumed.model, restarted.model)


def test_resume_rejects_changed_data(write, capsys):
    """Catches a run that continues on other data, and unreported leakage into validation."""
    items = create_sum_items()
    files = ["--data", write(items, "data"), "--valid", write(items[:3], "valid")]
    kill_training(*files, *build_step_flags(control=2))
    assert "3 of the validation questions are also in training" in capsys.readouterr().err
    write(items[1:], "data")
    with pytest.raises(InputError, match="same data"):
        run_training("--resume")
    write(items, "data")
    assert list(run_training("--resume").metrics["finish"]["results"]) == ["3 held-out questions"]
    with pytest.raises(InputError, match="same valid"):
        run_training("--resume", "--valid", write(items[:4], "valid"))


# The output directory -----------------------------------------------------------------------------


def test_overwrite_keeps_the_old_model_until_the_new_one_is_finished():
    """Catches a finished model that is lost to an interrupted replacement."""
    run_training(*UNTRAINED, "--seed=0")
    original = Path("run/model.pt").read_bytes()
    kill_training(*GRAPH_FLAGS, *build_step_flags(control=2), "--overwrite", "--seed=1")
    with pytest.raises(InputError, match="has seed=1"):
        run_training("--resume", "--seed=2")
    assert Path("run/model.pt").read_bytes() == original
    run_training("--resume")
    assert checkpoint.load("run").recipe["seed"] == 1
    assert not Path("run/unfinished.pt").exists()


@pytest.mark.parametrize("name", ["model.pt", "unfinished.pt", "metrics.json", "curves.png"])
def test_an_existing_file_is_replaced_only_with_overwrite(name):
    """Catches the loss of an unrelated file, and a stale replacement that --resume would load."""
    Path("run").mkdir()
    Path("run", name).write_text("unrelated")
    with pytest.raises(InputError, match=f"{name} exists.*--overwrite"):
        run_training(*UNTRAINED)
    assert Path("run", name).read_text() == "unrelated"
    run_training(*UNTRAINED, "--overwrite", "--seed=7")
    assert run_training("--resume").recipe["seed"] == 7


def test_a_second_writer_is_rejected_and_a_killed_one_releases_the_lock():
    """Catches two runs that write one checkpoint, and a stale lock."""
    Path("run").mkdir()
    script = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); "
    script += "print(flush=True); input()"
    command = [sys.executable, "-c", script, f"run/{output_directory.LOCK_FILE}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(InputError, match="another run is writing"):
            run_training(*UNTRAINED)
        process.kill()
    assert run_training(*UNTRAINED).finished


def test_a_checkpoint_that_is_open_elsewhere_does_not_lose_the_run(monkeypatch, capsys):
    """Catches a crash on Windows, where an open file cannot be replaced."""
    kill_training(*GRAPH_FLAGS, *build_step_flags(control=2))

    def deny_replace(self, target):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", deny_replace)
        patch.setattr(checkpoint.time, "sleep", lambda seconds: None)
        run_training("--resume")
    assert "is in use" in capsys.readouterr().err
    assert checkpoint.load("run/model.pt.partial").finished
    run_training("--resume")
    assert checkpoint.load("run").finished


def test_main_returns_the_run_and_writes_its_files(monkeypatch, capsys):
    """Catches a missing output, a failed run with no warning, and flush-denormal left enabled."""
    monkeypatch.setattr(plots, "render_curves", render_curves)
    run = run_training(*GRAPH_FLAGS, *build_step_flags(1, reinforce=0))
    assert torch.tensor(1e-30) * 1e-10 > 0  # a denormal
    assert "validation accuracy is only" in capsys.readouterr().err
    assert have_equal_weights(run.model, checkpoint.load("run").model)
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")
    phases = json.loads(Path("run/metrics.json").read_text())["phases"]
    assert list(phases) == ["coconut", "finish"]
    assert "validation accuracy" in phases["finish"]["signals"][-1]
    assert torch.load("run/model.pt", weights_only=True)["noesis_format"] == 3


@pytest.mark.parametrize(
    ("training", "validation", "expected"),
    [(1.0, 0.2, "overfitting"), (0.2, 0.2, "has not learned"), (1.0, 0.99, None)],
)
def test_low_validation_accuracy_gets_a_warning(training, validation, expected, capsys):
    """Catches a missing, misdiagnosed or spurious warning."""
    record = {"signals": [{"accuracy": training}], "results": {"all": {"accuracy": validation}}}
    monitor.print_report(checkpoint.Run(None, None, {}, metrics={"finish": record}))
    warning = capsys.readouterr().err
    assert expected in warning if expected else not warning


# Errors -------------------------------------------------------------------------------------------

SIZE_FLAGS = "width encoder-width layers heads expansion positions max-thoughts max-answer "
SIZE_FLAGS += "batch reinforce-batch finish-batch rollouts"


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        *((f"--{name}=4000000000", "GB of memory") for name in SIZE_FLAGS.split()),
        ("--nodes=1000000000", "nodes"),
        ("--resume", "no run to resume"),
        ("--valid=missing", "--valid needs --data"),
        ("--sigma=0", "needs noise"),
        ("--rollouts=1", "at least 2"),
        ("--reinforce-rate=nan", "must be finite"),
        ("--max-answer=3", "at least 5"),
        ("--from=run/model.pt", "never writes"),
        ("--unknown", "see --help"),
    ],
)
def test_an_invalid_flag_is_an_input_error_and_creates_nothing(flag, cause):
    """Catches a late crash, SystemExit in a notebook, and a directory that blocks the next run."""
    with pytest.raises(InputError, match=cause):
        run_training(*GRAPH_FLAGS, *build_step_flags(1), flag)
    assert not Path("run").exists()


def test_the_command_reports_an_input_error_in_one_line_and_a_bug_as_a_traceback(monkeypatch):
    """Catches a handler for every ValueError, which would hide the location of a fork's bug."""
    assert "tau=2.0" in capture_error(run_command, *UNTRAINED, "--tau=2")
    monkeypatch.setattr(noesis, "summarize", lambda trajectory: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        run_command(UNTRAINED)


def test_a_non_finite_gradient_ends_the_run_and_is_not_saved(monkeypatch):
    """Catches NaN weights that replace the last good checkpoint."""
    monkeypatch.setattr(monitor, "SAVE_INTERVAL", -1)
    monkeypatch.setattr(noesis, "answer_loss", lambda m, _: {"loss": m.head.log_scale * np.nan})
    flags = build_step_flags(reinforce=2, finish=2)
    assert "non-finite" in capture_error(run_command, *GRAPH_FLAGS, "--no-deepen", *flags)
    run = checkpoint.load("run")
    assert run.step == 2
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())


def test_a_closed_pipe_does_not_end_training(monkeypatch):
    """Catches BrokenPipeError in `python train_graph.py 2>&1 | head`."""
    pipes = [os.pipe(), os.pipe()]
    for reader, _ in pipes:
        os.close(reader)
    with open(pipes[0][1], "w") as out, open(pipes[1][1], "w") as err, monkeypatch.context() as m:
        m.setattr(sys, "stdout", out)
        m.setattr(sys, "stderr", err)
        run_command([*GRAPH_FLAGS, *build_step_flags(control=2)])
    assert checkpoint.load("run").finished


# Starting from a model ----------------------------------------------------------------------------


@pytest.mark.parametrize("fixture", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
@pytest.mark.parametrize("flags", [["--resume"], ["--from=run", "--out=other"]])
def test_a_legacy_checkpoint_is_neither_trained_nor_modified(fixture, flags):
    """Catches an old model that is overwritten, or rejected with no upgrade step."""
    Path("run").mkdir()
    shutil.copy(fixture, "run/model.pt")
    assert "version 0.2.0 trains it" in capture_error(run_command, *flags)
    assert Path("run/model.pt").read_bytes() == fixture.read_bytes()


def test_from_copies_the_weights_and_leaves_its_source_unmodified():
    """Catches a silently ignored size flag, and a restart that discards the given weights."""
    source = run_training(*UNTRAINED, "--layers=2", "--heads=1", "--seed=3", "--out=source")
    original = Path("source/model.pt").read_bytes()
    for flag in ("--layers=1", "--heads=2", "--nodes=14"):
        with pytest.raises(InputError, match="cannot change"):
            run_training("--from=source", flag)
    flags = [flag for flag in build_step_flags(reinforce=1) if flag != "--no-restart"]
    run = run_training("--from=source", *flags, "--deepen", "--reinforce-rate=0")
    assert have_equal_weights(run.model, source.model)
    assert Path("source/model.pt").read_bytes() == original


def test_from_keeps_the_token_of_each_known_word(write, shipped):
    """Catches embeddings that are assigned to other words when the vocabulary grows."""
    data = write(create_sum_items())
    first = run_training(
        "--from", checkpoint.SHIPPED, "--data", data, *build_step_flags(1), "--out=a"
    )
    assert first.task.words.index("every") == shipped.task.words.index("every")
    with pytest.raises(InputError, match="needs --data"):
        run_training("--from=a")
    data = write([{"question": "Is it blue?", "answer": "blue"}] * 2)
    second = run_training("--from=a", "--data", data, *build_step_flags())
    assert second.task.words == [*first.task.words, "blue", "it"]
    assert torch.equal(second.model.embedding()[:-2], first.model.embedding())


@pytest.mark.parametrize("count_with_steps", [0, 10])
def test_items_without_steps_are_learned_from_the_answer(count_with_steps, write):
    """Catches a CoT stage with no steps to predict."""
    items = create_sum_items()
    for item in items[count_with_steps:]:
        del item["steps"]
    run = run_training("--data", write(items), *build_step_flags(1))
    assert run.stages[0] == ("coconut 0" if count_with_steps else "coconut answers")


# Devices ------------------------------------------------------------------------------------------


def test_a_seed_gives_equal_weights_on_two_threads(request):
    """Catches a gradient that threads sum in any order, which needs full-size batches to show."""
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    flags = ["--quick", "--no-deepen", "--device=cpu", *build_step_flags(reinforce=1, finish=1)]
    first, second = (train_graph.main([*flags, f"--out={name}"]).model for name in "ab")
    assert have_equal_weights(first, second)


@requires_accelerator
@pytest.mark.parametrize("is_text", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_run_moves_between_the_cpu_and_an_accelerator(is_text, order, write):
    """Catches a tensor created on the wrong device, and a checkpoint that needs that device."""
    first, second = ["cpu", torch.accelerator.current_accelerator().type][::order]
    reward = write("def reward(question, answer, expected): return len(answer)", "length.py")
    flags = ["--data", write(create_sum_items()), "--reward", reward] if is_text else GRAPH_FLAGS
    flags = [*flags, *build_step_flags(3)]
    kill_training(*flags, f"--device={first}", at_step=2)
    assert run_training(*flags, "--resume", f"--device={second}").finished
    weights = torch.load("run/model.pt", weights_only=True)["weights"]
    assert all(weight.is_cpu for weight in weights.values())
    assert checkpoint.load("run").finished


@requires_accelerator
def test_an_accelerator_gives_the_answers_of_the_cpu():
    """Catches an operation whose result depends on the device."""
    run = checkpoint.load(checkpoint.SHIPPED)
    questions = run.task.generate(np.random.default_rng(0), np.arange(200) % 16 + 1, varied=True)
    expected = graphs.evaluate(run.model, questions)
    actual = graphs.evaluate(run.model.to(torch.accelerator.current_accelerator()), questions)
    assert (actual.answers == expected.answers).all(1).mean() > 0.97  # two paths can nearly tie
