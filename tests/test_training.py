"""The optimizer, the training loop, and noesis.py as a script."""

import ast
import re
import sys
from functools import partial

import numpy as np
import pytest
import torch
from conftest import ROOT, create_random_batch, create_random_model

import noesis
from noesis import Progress, Stage


def create_stage(compute_loss, max_iters, target_accuracy=0.0):
    return Stage(
        "test", lambda rng: create_random_batch(2), compute_loss, max_iters, 0.1, target_accuracy
    )


def test_the_optimizer_has_every_parameter_including_a_forks():
    """Catches a parameter in no group, which would silently keep its initial value."""
    model = create_random_model()
    model.loop.adapter = torch.nn.Linear(2, 2)
    groups = noesis.configure_optimizer(model, dense_multiplier=0.003).param_groups
    multipliers = {p: group["lr_multiplier"] for group in groups for p in group["params"]}
    assert multipliers.keys() == set(model.parameters())
    assert multipliers[model.start.weight] == 0.003
    assert multipliers[model.start.scale] == 1


@pytest.mark.parametrize(
    ("accuracy", "target", "is_reached", "ends_early"),
    [(0.9, 0.8, True, True), (0.7, 0.8, False, False), (0.7, 0.0, True, False)],
)
def test_a_stage_ends_at_its_target_accuracy(accuracy, target, is_reached, ends_early):
    """Catches a stall reported as success, and learning-rate decay in the wrong kind of stage."""
    model = create_random_model()
    optimizer = noesis.configure_optimizer(model)
    progress = Progress()

    def compute_loss(model, batch):
        return {"loss": model.loop.threshold.square(), "accuracy": torch.tensor(accuracy)}

    stage = create_stage(compute_loss, 20, target)
    assert noesis.train(model, optimizer, stage, progress=progress) == is_reached
    assert (progress.step < 20) == ends_early
    assert (optimizer.param_groups[0]["lr"] < stage.learning_rate) == (target == 0)


def test_coconuts_curriculum_learns_to_follow_a_chain():
    """Catches a curriculum that stays at chance, which the default run would not reveal."""

    def sample_batch(rng, batch_size=32):
        batch = noesis.sample_chains(rng, [2], batch_size)
        return batch._replace(cot_steps=batch.full_answer.flip(1)[:, 1:, None])

    torch.manual_seed(0)
    model = noesis.Noesis(noesis.Config(len(noesis.WORDS), width=32, max_answer=1))
    optimizer = noesis.configure_optimizer(model)
    for k, max_iters in enumerate([120, 20]):
        loss = partial(noesis.cot_loss, num_thoughts=k)
        noesis.train(model, optimizer, Stage("cot", sample_batch, loss, max_iters, 0.02, 0.9))
    batch = sample_batch(np.random.default_rng(0), 200)
    last_thoughts = model.solve(batch.prompt, num_thoughts=2).thoughts[:, -1]
    assert (model.readout(last_thoughts).argmax(-1) == batch.full_answer[:, 0]).float().mean() > 0.7


def test_noesis_imports_no_project_file():
    """Catches an import that would fail once the file is copied into an empty directory."""
    nodes = list(ast.walk(ast.parse((ROOT / "noesis.py").read_text("utf-8"))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [
        alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
    ]
    packages = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    assert packages == {"numpy", "torch", "tqdm"}


def test_the_demonstration_shows_thoughts_and_ends_with_a_percentage(monkeypatch, capsys):
    """Catches a demonstration stage or a report that no longer runs."""
    train = noesis.train

    def train_one_iteration(model, optimizer, stage, *args):
        train(model, optimizer, stage._replace(max_iters=1), *args)
        return True

    monkeypatch.setattr(noesis, "train", train_one_iteration)
    monkeypatch.setattr(noesis, "Config", partial(noesis.Config, max_answer=2, tau=0.0))
    noesis.main()
    output = capsys.readouterr().out
    assert "thought 1" in output
    assert re.match(r"\d+\.\d%", output.splitlines()[-1])
