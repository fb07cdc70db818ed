"""Fixtures and builders that the tests share."""

import json
import math
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import train_graph
from graphs import Graphs
from noesis import PAD, Batch, Config, Noesis, Prompt
from noesis_tools import checkpoint, launch, monitor, plots

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)

ROOT = Path(__file__).parents[1]
FORMAT_1 = ROOT / "tests" / "format1.pt"
FORMAT_2 = ROOT / "tests" / "format2.pt"
VOCABULARY = 5

STAGE_FLAGS = "written", "stage", "coconut", "reinforce", "finish", "control"
GRAPH_FLAGS = ["--nodes=12", "--edges=20", "--depth=4", "--max-thoughts=6", "--max-answer=6"]
COMMON_FLAGS = ["--batch=4", "--reinforce-batch=4", "--finish-batch=4", "--rollouts=4"]
COMMON_FLAGS += ["--device=cpu", "--out=run"]


def create_random_model(seed=0, **overrides):
    """A small float64 model with no weight at 0, so that every path has a gradient."""
    torch.manual_seed(seed)
    sizes = {"width": 6, "encoder_width": 4, "layers": 2, "heads": 2, "positions": 4}
    limits = {"budgets": (1, 2, 4), "max_thoughts": 8, "max_answer": 5}
    model = Noesis(Config(VOCABULARY, **sizes | limits | {"sigma": 0.3} | overrides)).double()
    for name, parameter in model.named_parameters():
        if name != "log_sigma":
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.loop.log_gain.data.fill_(-0.5)  # a saturated sigmoid would hide errors
    return model


def create_random_batch(batch_size, answer_length=1):
    """Depth 3. Sentences have two or three tokens, and half of the prompts end with padding."""
    sentences = torch.randint(VOCABULARY, (batch_size, 3, 3))
    sentences[:, 0, 2] = PAD
    sentences[::2, 2] = PAD
    question = torch.randint(VOCABULARY, (batch_size, 2))
    prompt = Prompt(sentences, question, stops=torch.randint(VOCABULARY, (batch_size, 1)))
    answer = torch.randint(VOCABULARY, (batch_size, answer_length))
    cot_steps = torch.randint(VOCABULARY, (batch_size, 3, 1))
    return Batch(prompt, answer[..., None], answer, torch.full((batch_size,), 3), cot_steps)


def create_sum_items(count=40):
    return [
        {"question": f"Take {a}. Add {b}. Sum?", "steps": [f"{a}", f"{a + b}"], "answer": a + b}
        for a, b in (divmod(index, 7) for index in range(count))
    ]


def build_step_flags(default=0, **counts):
    """The iteration count of every stage. Stalls, which such short stages have, do not restart."""
    return ["--no-restart", *(f"--{s}-steps={counts.get(s, default)}" for s in STAGE_FLAGS)]


def run_training(*flags, **arguments):
    return train_graph.main([*COMMON_FLAGS, *map(str, flags)], **arguments)


class Killed(BaseException):
    """Simulates the end of the process."""


def kill_training(*flags, at_step=1, **arguments):
    """Train until a stage has saved iteration `at_step`, or any with None. Returns the run only
    if it finishes first."""
    record_iteration = monitor.Monitor.record_iteration

    def record_and_kill(self, *args):
        if at_step not in (None, self.run.step):
            return record_iteration(self, *args)
        self.last_save_time = -math.inf  # a save is due
        record_iteration(self, *args)
        raise Killed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(monitor.Monitor, "record_iteration", record_and_kill)
        try:
            return run_training(*flags, **arguments)
        except Killed:
            return None


def have_equal_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def capture_error(main, *argv):
    """The one-line message with which a command exits."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in argv])
    message = exit_info.value.code
    assert message.startswith("error: ")
    assert message.isprintable()
    return message


@pytest.fixture(scope="session")
def shipped():
    return checkpoint.load(checkpoint.SHIPPED)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    """No test reads or writes the user's own runs."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def skip_slow_output(monkeypatch):
    """For runs of a few iterations: no plot, no fsync, and few validation questions."""
    measure = Graphs.measure
    monkeypatch.setattr(
        Graphs, "measure", lambda s, m, adaptive, count=0: measure(s, m, adaptive, 4)
    )
    monkeypatch.setattr(launch, "GENERATOR_SAMPLE_COUNT", 20)
    monkeypatch.setattr(plots, "render_curves", lambda metrics: b"")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def write(tmp_path):
    """Write bytes, text, or any other value as JSON. Returns the path."""

    def write_file(contents, name="input"):
        text = contents if isinstance(contents, str | bytes) else json.dumps(contents)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return str(tmp_path / name)

    return write_file
