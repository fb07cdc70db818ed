"""Inference for checkpoints of formats 1 and 2, whose weights do not fit the model in noesis.py.

The outputs must equal those of version 0.2.0, so the arithmetic in this package is frozen.
"""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from noesis_tools.legacy.migration import migrate_early_format2, migrate_format1
from noesis_tools.legacy.model import LegacyConfig, LegacyModel

TASK_KEYS = ("task_name", "task", "recipe")
PROGRESS_KEYS = ("stages", "step", "means", "optimisers", "metrics", "finished", "notes")


def load_legacy(saved: dict[str, Any]) -> tuple[LegacyModel, dict[str, Any]]:
    """Return the model and the format 2 metadata of `saved`, a dict from `torch.load`.

    `saved` is not modified. If it is inconsistent, this raises AttributeError, LookupError,
    TypeError, ValueError or RuntimeError.
    """
    if saved["noesis_format"] == 1:
        saved = migrate_format1(saved)
    elif "floor" not in saved["config"]:
        saved = migrate_early_format2(saved)
    # A fork may have added config keys.
    names = {field.name for field in fields(LegacyConfig)} & saved["config"].keys()
    config = LegacyConfig(**{name: saved["config"][name] for name in names})
    with torch.random.fork_rng(devices=[]):  # nn.Linear draws its initial weights
        model = LegacyModel(config)
    load_weights(model, saved["weights"])
    model.requires_grad_(False)
    return model.eval(), {key: saved[key] for key in TASK_KEYS + PROGRESS_KEYS}


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load `weights` strictly. Those that a fork added become buffers with the same names."""
    for name in weights.keys() - model.state_dict().keys():
        *parents, leaf = name.split(".")
        module = model
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, nn.Module())
            module = getattr(module, parent)
        module.register_buffer(leaf, weights[name])
    model.load_state_dict(weights)
