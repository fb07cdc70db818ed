"""Convert older checkpoints to the final layout of format 2.

A format 1 model read each edge as two one-hot codes, and answered with the loop's own blocks. In
format 2 that is one-hot embeddings, pools that select the subject and the object, and an answer
head that is a copy of the loop. A task other than graphs gets one word for each coordinate.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from noesis_tools.legacy.model import (
    ANSWER_GAIN,
    DENSE_FEATURE_GAIN,
    MAX_SENTENCE_LENGTH,
    MEMORY_GAIN,
    START_GAIN,
    TOP_K,
    WORD_GAIN,
)

GRAMMAR_TOKEN_COUNT = 7  # in a graph model's vocabulary, these follow the nodes
UNBOUNDED_ATTENTION = {"floor": 0.0, "ceiling": 6e4}  # the ceiling is finite in float16
SATURATING_LOGIT = 30.0

Weights = dict[str, Tensor]


def migrate_early_format2(saved: dict[str, Any]) -> dict[str, Any]:
    """Files with no `floor` key have a verifier without the answer features or the dense gain."""
    config = saved["config"] | UNBOUNDED_ATTENTION
    weight = F.pad(saved["weights"]["verifier.mlp.0.weight"], (0, TOP_K + config["embedding"]))
    weight[:, : 3 * config["width"]] /= DENSE_FEATURE_GAIN
    weights = saved["weights"] | {"verifier.mlp.0.weight": weight}
    return saved | {"config": config, "weights": weights, "optimisers": []}


def add_prefix(prefix: str, weights: Weights) -> Weights:
    return {prefix + name: value for name, value in weights.items()}


def select_prefix(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}


def build_encoder_weights(nodes: int, width: int, vocabulary: int, is_text: bool) -> Weights:
    is_node = torch.arange(vocabulary)[:, None] < nodes
    is_subject = torch.arange(MAX_SENTENCE_LENGTH) < 2  # the subject is one of the first two words
    root_projection = 2 / WORD_GAIN / START_GAIN * torch.eye(width, nodes)
    weights = {
        "embedding": torch.eye(vocabulary, nodes),
        "positions.table": torch.zeros(0, 2 * nodes),
        "start.weight": F.pad(root_projection, (0, nodes)),
        "start.bias": torch.zeros(width),
    }
    subject_logits = torch.where(is_subject, SATURATING_LOGIT, -SATURATING_LOGIT)
    for name in ("sentence_pooling", "question_pooling"):
        weights[f"{name}.gate"] = torch.where(is_node, SATURATING_LOGIT, -SATURATING_LOGIT)
        weights[f"{name}.from_start"] = F.pad(subject_logits[None], (0, 0, 0, 1))
        weights[f"{name}.from_end"] = torch.zeros(2, MAX_SENTENCE_LENGTH)
    if is_text:  # separate tokens for the sentences exclude the question from the memory
        weights["embedding"][width : 2 * width] = torch.eye(width)
        weights["sentence_pooling.gate"] = weights["sentence_pooling.gate"].roll(width, 0)
    return weights


def convert_block(old: Weights, nodes: int, heads: int) -> Weights:
    width = len(old["mlp_in.weight"])
    edge_indices = [*range(nodes), *range(width - nodes, width)]  # the two one-hot codes
    scale = old["recall_log_scale"].exp() * math.sqrt(width / heads)
    new = {
        "threshold": old["read_threshold"],
        "log_scale": old["read_log_scale"] + math.log(2 / MEMORY_GAIN),
        "cross_out.weight": old["read_out.weight"][:, edge_indices] * 2 / MEMORY_GAIN,
        "cross_out.bias": old["read_out.bias"],
    }
    for kind in ("weight", "bias"):
        new[f"query.{kind}"] = old[f"recall_in.{kind}"][:width] * scale
        new[f"key_value.{kind}"] = old[f"recall_in.{kind}"][width:]
        new[f"self_out.{kind}"] = old[f"recall_out.{kind}"]
        new[f"cross_query.{kind}"] = old[f"read_in.{kind}"][edge_indices]
        new[f"mlp.0.{kind}"] = old[f"mlp_in.{kind}"]
        new[f"mlp.2.{kind}"] = old[f"mlp_out.{kind}"]
    return new


def convert_answer_head(old: Weights, nodes: int, vocabulary: int) -> Weights:
    token_count, width = old["head.weight"].shape
    identity = torch.eye(width, nodes)
    return {
        "asked.weight": F.pad(4 / WORD_GAIN * identity, (nodes, 0)),
        "asked.bias": old["first_marker"],
        "change.weight": torch.zeros(width, width),
        "change.bias": torch.zeros(width),
        "read.weight": 10 / ANSWER_GAIN * identity.roll(width - token_count, 0),
        "read.bias": old["later_marker"],
        "write.weight": F.pad(old["head.weight"], (0, 0, 0, nodes - token_count)),
        "write.bias": torch.zeros(nodes),
        "positions.table": torch.zeros(0, width),
        "log_scale": torch.tensor(0.0),
        "bias": F.pad(old["head.bias"], (0, vocabulary - token_count), value=-SATURATING_LOGIT / 3),
    }


def convert_mlp(old: Weights, name: str, input_size: int, product_index: int) -> Weights:
    """The question embedding now includes `first_marker`, so subtract its product with a thought,
    which is input chunk `product_index`. The inputs that format 1 lacks get zero weights."""
    weights = select_prefix(f"{name}.", old)
    weight = F.pad(weights["0.weight"], (0, input_size - weights["0.weight"].shape[1]))
    chunks = weight.split(len(old["first_marker"]), dim=1)
    chunks[0].sub_(chunks[product_index] * old["first_marker"])
    return add_prefix(f"{name}.mlp.", weights | {"0.weight": weight})


def build_text_task(saved: dict[str, Any]) -> dict[str, Any]:
    """Coordinate 7 is the word `7` in the question and the answer, and `c7` in the sentences."""
    config = saved["config"]
    words = [f"{prefix}{index}" for prefix in ("", "c") for index in range(config["width"])]
    words += [".", "?", "<unknown>", "<end>"]
    if saved["task_name"] == "Permutations":  # its answers end with token 5
        words[5] = "<end>"
        words[-1] = "5"
    depth = max(config["budgets"])
    return {"words": words, "spellings": {}, "options": [], "written": 0, "depth": depth}


def migrate_format1(saved: dict[str, Any]) -> dict[str, Any]:
    old = saved["weights"]
    width = saved["config"]["width"]
    is_text = saved["task_name"] != "Graphs"
    if is_text:
        task = build_text_task(saved)
        nodes = width
        vocabulary = len(task["words"])
    else:
        task = {name: saved["task"][name] for name in ("nodes", "edges", "depth")}
        nodes = task["nodes"]
        vocabulary = nodes + GRAMMAR_TOKEN_COUNT
    config = saved["config"] | {"vocabulary": vocabulary, "embedding": nodes} | UNBOUNDED_ATTENTION

    weights = {
        "loop.gain": old["gain"],
        "loop.places": torch.ones(MAX_SENTENCE_LENGTH),
        "loop.positions.table": torch.zeros(0, width),
        "log_sigma": old["log_sigma"],
        "readout_log_scale": old["readout_log_scale"],
    }
    weights |= add_prefix("encoder.", build_encoder_weights(nodes, width, vocabulary, is_text))
    weights |= add_prefix("head.", convert_answer_head(old, nodes, vocabulary))
    for index in range(config["layers"]):
        prefix = f"lm.blocks.{index}."
        block = convert_block(select_prefix(prefix, old), nodes, config["heads"])
        weights |= add_prefix(f"loop.{prefix}", block)
        weights |= add_prefix(f"head.{prefix}", block)
    weights |= convert_mlp(old, "policy", 2 * width + 1, product_index=1)
    weights |= convert_mlp(old, "verifier", 3 * width + 7 * TOP_K + nodes, product_index=2)
    weights["verifier.mlp.0.weight"] /= DENSE_FEATURE_GAIN

    recorded_keys = ("task_name", "task", "recipe", "phase", "step", "metrics")
    record = {key: saved[key] for key in recorded_keys}
    return saved | {
        "config": config,
        "weights": weights,
        "task_name": "Texts" if is_text else "Graphs",
        "task": task,
        "recipe": {"seed": saved["recipe"]["seed"], "restart": False},
        "stages": [],
        "step": 0,
        "means": {},
        "optimisers": [],
        "metrics": {},
        "notes": {"format 1": record, "never taught to say no": True},
    }
