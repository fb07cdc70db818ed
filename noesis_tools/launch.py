"""What `train_graph.main` needs before training: the task, valid settings, and a saved run."""

import hashlib
import inspect
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphs import CHUNK_SIZE, GRAMMAR, Graphs
from noesis import Config, Noesis
from noesis_tools import checkpoint, dataset
from noesis_tools.checkpoint import Run, Task
from noesis_tools.console import InputError, as_input_error, warn
from noesis_tools.dataset import Item
from noesis_tools.flags import Flags, build_settings
from noesis_tools.texts import Texts, split_validation_set

GENERATOR_SAMPLE_COUNT = 5000  # items drawn from a generator, to build its vocabulary
DEPTH_WITHOUT_STEPS = 3
ARCHITECTURE = "width", "encoder_width", "layers", "heads", "expansion", "positions"
MINIMUMS = dict.fromkeys(["encoder_width", "layers", "heads", "expansion", "retry"], 1)
MINIMUMS |= dict.fromkeys(["batch", "reinforce_batch", "finish_batch", "max_thoughts"], 1)
MINIMUMS |= {"width": 3, "rollouts": 2, "attention_bias": -100}


def choose_device(name: str) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not torch.get_device_module(name).is_available():
        raise InputError(f"--device {name} is not available to this build of torch")
    return name


def load_items(flags: Flags) -> tuple[list[Item], list[Item]]:
    """The training items and the validation items. With a reward, they need no answers."""
    require_answer = "reward" not in flags
    if generator := flags.get("generator"):
        rng = np.random.default_rng(0)
        fields = [generator(rng) for _ in range(GENERATOR_SAMPLE_COUNT)]
        items = dataset.map_items(
            lambda f: dataset.parse_item(f, require_answer), fields, "generator"
        )
    else:
        items = dataset.read_items(flags["data"], require_answer)
    if "valid" in flags:
        return items, dataset.read_items(flags["valid"], require_answer)
    return split_validation_set(items)


def attach_items(task: Texts, items: list[Item], validation: list[Item], flags: Flags) -> None:
    steps = f"up to {task.cot_depth} steps" if task.cot_depth else "no `steps`"
    print(f"Read {len(items):,} items to learn, with {steps} and {len(task.words):,} words.")
    task.warn_of_unknown_words(validation)
    task.attach_data(items, validation, flags.get("generator"))


def create_task(graph_defaults: Flags, flags: Flags, source: Run | None) -> Task:
    if "data" in flags and "generator" in flags:
        raise InputError("a generator cannot be combined with --data")
    if "data" not in flags and "generator" not in flags:
        if "valid" in flags:
            raise InputError("--valid needs --data")
        if source and not isinstance(source.task, Graphs):
            raise InputError(f"{flags['from']} was trained on text, so it needs --data")
        inherited = source.get_settings()["task"] if source else {}
        return build_settings(Graphs, graph_defaults | inherited | flags)

    known = source.task.words if source else []
    if source and isinstance(source.task, Graphs):
        known = [""] * source.task.nodes + list(GRAMMAR)  # its name tokens are free for any word
    if not 1 <= (depth := flags.get("depth", DEPTH_WITHOUT_STEPS)) <= dataset.MAX_STEP_COUNT:
        raise InputError(f"depth={depth} must be from 1 to {dataset.MAX_STEP_COUNT}")
    items, validation = load_items(flags)
    task = Texts.from_items(items, depth, known)
    ignored = {"quick", "nodes", "edges"} | ({"depth"} if task.cot_depth else set())
    for name in sorted(flags.keys() & ignored):
        warn(f"--{name} has no effect on this text")
    attach_items(task, items, validation, flags)
    return task


def fit_settings(settings: Flags, task: Task) -> Flags:
    """Clamp the budgets to `max_thoughts`, and skip the stages that the data cannot support."""
    budgets = {min(budget, settings["max_thoughts"]) for budget in settings["budgets"]}
    settings = settings | {"budgets": tuple(sorted(budgets))}
    if isinstance(task, Texts) and not task.held_out:
        warn("under 10 distinct questions are too few to train the verifier; it will stay unsure")
        settings["control_steps"] = 0
    if isinstance(task, Texts) and task.max_answer_length == 1:  # no item has an answer
        settings["coconut_steps"] = 0
    return settings


def check_settings(config: Config, recipe: Flags, task: Task) -> None:
    values = {name: getattr(config, name) for name in Config.__annotations__} | recipe
    del values["budgets"]
    max_answer_length = getattr(task, "max_answer_length", task.depth + 1)  # on graphs, a path
    minimums = MINIMUMS | {"max_answer": max_answer_length}
    for name, value in values.items():
        if not minimums.get(name, 0) <= value < 2**32:
            raise InputError(f"{name}={value} must be finite, and at least {minimums.get(name, 0)}")
    if config.tau > 1:
        raise InputError(f"tau={config.tau} must be from 0 to 1")
    if config.sigma == 0 and recipe["reinforce_steps"] and recipe["reinforce_weight"]:
        raise InputError("REINFORCE needs noise: set sigma above 0, or reinforce_weight to 0")

    # Refuse at once a size that cannot fit. This is a low estimate of the number of floats.
    blocks = (config.layers + 1) * (2 + 2 * config.heads + 2 * config.expansion) * config.width
    weights = (blocks + config.vocabulary + config.positions * config.heads) * config.width
    weights += 16 * config.encoder_width**2
    rows = max(
        recipe["batch"], recipe["finish_batch"], recipe["reinforce_batch"] * recipe["rollouts"]
    )
    activations = rows * task.depth * blocks
    outputs = CHUNK_SIZE * (config.max_thoughts * config.width + 2 * config.max_answer)
    required = 4 * (4 * weights + activations + outputs)
    if os.name == "posix" and required > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise InputError(f"these sizes need over {math.floor(required / 1e9):,} GB of memory")


def load_trainable(path: Path, model_type: type[Noesis]) -> Run:
    run = checkpoint.load(path, model_type=model_type)
    if run.format < checkpoint.FORMAT:
        raise InputError(
            f"{path} has format {run.format}, which this version can run but not train; "
            "version 0.2.0 trains it"
        )
    return run


def inherit_settings(source: Run, defaults: Flags, flags: Flags) -> Flags:
    """The config of `source`, with the new task's vocabulary and limits that fit both tasks."""
    inherited = asdict(source.model.config)
    for name in ARCHITECTURE:
        if flags.get(name, inherited[name]) != inherited[name]:
            raise InputError(f"--from cannot change the model's {name}, {inherited[name]}")
    if "nodes" in flags and defaults["vocabulary"] != inherited["vocabulary"]:
        raise InputError("--from cannot change the model's nodes")
    limits = {name: max(defaults[name], inherited[name]) for name in ("max_thoughts", "max_answer")}
    return inherited | limits | {"vocabulary": defaults["vocabulary"]}


def inherit_weights(model: Noesis, source: Noesis) -> None:
    """Copy the weights. New words keep their initial rows, and sigma is the new run's."""
    weights = source.state_dict()
    vocabularies = source.config.vocabulary, model.config.vocabulary
    for name, initial in model.state_dict().items():
        if initial.shape != weights[name].shape:
            if (len(weights[name]), len(initial)) != vocabularies:
                raise InputError(f"--from cannot change the shape of {name}")
            weights[name] = torch.cat([weights[name], initial[len(weights[name]) :]])
    if not (model.config.learn_sigma and source.config.learn_sigma):
        weights["log_sigma"] = model.log_sigma.detach()
    model.load_state_dict(weights)


def compute_digest(source: Any) -> str:
    """The SHA-256 of a file, or of a function's source code where Python has it."""
    if isinstance(source, Path):
        with as_input_error(OSError), source.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    try:
        return hashlib.sha256(inspect.getsource(source).encode()).hexdigest()
    except (OSError, TypeError):
        return getattr(source, "__qualname__", type(source).__qualname__)


def describe_sources(flags: Flags) -> dict[str, Flags]:
    """The run's flags and what it learns from, so that --resume and `flips` can detect a change."""
    sources = flags.keys() & {"data", "valid", "generator", "reward"}
    return {
        "flags": {name: v for name, v in flags.items() if isinstance(v, int | float | tuple)},
        "sources": {name: compute_digest(flags[name]) for name in sorted(sources)},
        "files": {name: str(flags[name].resolve()) for name in sorted(sources & {"data", "valid"})},
    }


def resume_run(path: Path, flags: Flags, model_type: type[Noesis]) -> Run:
    run = load_trainable(path, model_type)
    saved = {name: value for part in run.get_settings().values() for name, value in part.items()}
    original = run.notes.get("flags", {})  # the data or a reward may have overridden some
    for name in sorted(flags.keys() & saved.keys()):
        if flags[name] not in (saved[name], original.get(name)):
            raise InputError(f"{path} has {name}={saved[name]}, which --resume cannot change")
    if not run.finished:
        flags = {name: Path(file) for name, file in run.notes.get("files", {}).items()} | flags
    sources = describe_sources(flags)["sources"]
    saved_sources = run.notes.get("sources", {})
    for name in sources if run.finished else sources | saved_sources:
        if sources.get(name) != saved_sources.get(name):
            raise InputError(f"--resume needs the same {name} as before, and it has changed")
    if run.finished:
        print("This run has already finished.")
    elif isinstance(run.task, Texts):
        attach_items(run.task, *load_items(flags), flags)
    return run
