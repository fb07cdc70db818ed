"""A checkpoint loads as the model that was saved, or not at all."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import torch
from conftest import (
    FORMAT_1,
    FORMAT_2,
    GRAPH_FLAGS,
    ROOT,
    build_step_flags,
    have_equal_weights,
    kill_training,
    run_training,
)
from torch import nn

import graphs
import noesis
import train_graph
from graphs import Graphs
from noesis_tools import checkpoint
from noesis_tools.console import InputError
from noesis_tools.dataset import Item


@pytest.fixture
def saved_run():
    """An untrained run, saved as model.pt."""
    run = train_graph.create_run({}, Graphs(12, 20, 4))
    checkpoint.save(run, "model.pt")
    return run


def test_a_directory_loads_as_its_checkpoint(saved_run):
    """Catches a setting or a weight that does not survive saving."""
    run = checkpoint.load(".")
    assert run.get_settings() == saved_run.get_settings()
    assert have_equal_weights(run.model, saved_run.model)


def test_saving_and_loading_leave_the_global_random_state_unchanged(saved_run):
    """Catches a seeded experiment whose results depend on when a checkpoint is opened."""
    state = torch.get_rng_state()
    checkpoint.save(saved_run, "model.pt")
    checkpoint.load("model.pt")
    checkpoint.load(FORMAT_1)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_flipped_bit_or_a_truncated_file_is_an_error(saved_run, write):
    """Catches reliance on torch.load, which ignores checksums. The probe skips the policy."""
    data = bytearray(Path("model.pt").read_bytes())
    with pytest.raises(InputError, match="truncated"):
        checkpoint.load(write(bytes(data[:-100])))
    data[data.index(saved_run.model.policy.size_layer.weight.detach().numpy().tobytes())] ^= 1
    with pytest.raises(InputError, match="fails its checksum"):
        checkpoint.load(write(bytes(data)))


@pytest.mark.parametrize(
    ("section", "key"),
    [(None, "notes"), ("config", "tau"), ("task", "depth"), ("weights", "log_sigma")],
)
def test_a_missing_or_unknown_key_is_an_error(section, key, saved_run):
    """Catches a silent default, and a fork's setting that is silently dropped."""
    saved = torch.load("model.pt", weights_only=True)
    values = saved[section] if section else saved
    values["extra"] = values[key]
    torch.save(saved, "unknown.pt")
    del values["extra"], values[key]
    torch.save(saved, "missing.pt")
    for path, name in [("unknown.pt", "extra"), ("missing.pt", key)]:
        with pytest.raises(InputError, match=f"missing or unknown keys: {name}"):
            checkpoint.load(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"noesis_format": 99}, "newer format"),
        ({"noesis_format": None}, "not a NOESIS checkpoint"),
        ({"weights": []}, "damaged"),
        ({"config": {}}, "damaged"),
    ],
)
def test_an_invalid_checkpoint_is_reported_with_its_cause(change, cause):
    """Catches a traceback from within the loader."""
    torch.save(torch.load(FORMAT_1, weights_only=True) | change, "invalid.pt")
    with pytest.raises(InputError, match=cause):
        checkpoint.load("invalid.pt")


def test_a_model_saved_with_edited_code_is_rejected(saved_run, monkeypatch):
    """Catches weights that fit the unedited model, load silently, and score 0%."""
    with monkeypatch.context() as patch:
        patch.setattr(noesis.CrossAttention, "forward", lambda self, x, memory: 0 * x)
        checkpoint.save(saved_run, "model.pt")
        checkpoint.load("model.pt")
    with pytest.raises(InputError, match="edited code.*probe"):
        checkpoint.load("model.pt")


@dataclass(frozen=True)
class AdapterConfig(noesis.Config):
    rank: Annotated[int, "the adapter's hidden size"] = 2


class AdapterModel(noesis.Noesis):
    config_type = AdapterConfig

    def __init__(self, config):
        super().__init__(config)
        layers = nn.Linear(config.width, config.rank), nn.Linear(config.rank, config.width)
        self.start = nn.Sequential(self.start, *layers)


@pytest.mark.usefixtures("skip_slow_output")
def test_a_subclass_round_trips_through_its_own_class_only():
    """Catches a fork's Config field or weight that is lost in training, resuming or loading."""
    flags = [*GRAPH_FLAGS, "--no-deepen", *build_step_flags(reinforce=2)]
    kill_training(*flags, "--rank=3", model_type=AdapterModel)
    trained = run_training("--resume", model_type=AdapterModel).model
    loaded = checkpoint.load("run", model_type=AdapterModel).model
    assert loaded.config.rank == 3
    assert have_equal_weights(loaded, trained)
    with pytest.raises(InputError, match="model_type.*rank"):
        checkpoint.load("run")


def test_a_compiled_model_loads_as_a_plain_one(saved_run):
    """Catches the prefix that torch.compile adds to the names of weights."""
    saved_run.model.policy = torch.compile(saved_run.model.policy, backend="eager")
    checkpoint.save(saved_run, "compiled.pt")
    assert have_equal_weights(checkpoint.load("compiled.pt").model, saved_run.model)


@pytest.mark.parametrize(
    ("path", "task", "varied"),
    [(FORMAT_1, Graphs(12, 20, 4), False), (FORMAT_2, Graphs(32, 64, 8), True)],
    ids=["format 1", "format 2"],
)
def test_a_legacy_graph_model_stays_accurate_and_is_never_saved(path, task, varied):
    """Catches a change of prompt that old weights cannot read, and a mislabelled format."""
    run = checkpoint.load(path, Graphs)
    assert run.task == task
    questions = task.generate(np.random.default_rng(0), np.full(100, 3), varied=varied)
    assert graphs.evaluate(run.model, questions).is_valid.mean() > 0.9
    with pytest.raises(InputError, match="cannot be saved"):
        checkpoint.save(run, "model.pt")


def test_a_format_1_model_of_another_task_solves_it_as_text():
    """Catches a migrated vocabulary that does not match the old coordinates."""
    path = FORMAT_1.with_name("format1_permutations.pt")
    run = checkpoint.load(path)
    rng = np.random.default_rng(0)
    items = []
    for _ in range(100):
        # Coordinate 6 + i means "i permutations applied", and 15 + 5a + b means "a maps to b".
        index = rng.integers(5)
        question = f"{index} 6 9?"
        facts = ""
        for i in range(3):
            permutation = rng.permutation(5)
            pairs = " ".join(f"c{15 + 5 * a + b}" for a, b in enumerate(permutation))
            facts += f"c{6 + i} {pairs}. "
            index = permutation[index]
        items.append(run.task.encode_item(Item(facts + question, [], str(index))))
    assert run.task.evaluate(run.model, items).is_correct.mean() > 0.95
    with pytest.raises(InputError, match="a model of Texts, not Graphs"):
        checkpoint.load(path, Graphs)


def test_a_format_3_checkpoint_opens_whole():
    """The fixture is a finished --quick run. Never regenerate it."""
    run = checkpoint.load(ROOT / "tests" / "format3.pt", graphs.Graphs)
    assert run.finished and run.task == graphs.Graphs(32, 64, 8) and run.recipe["seed"] == 0
    questions = run.task.generate(np.random.default_rng(0), np.full(200, 6), varied=True)
    assert graphs.evaluate(run.model, questions).is_valid.mean() > 0.95
