"""A run on disk: the weights, every setting, and the state needed to resume training."""

import os
import time
import warnings
import zipfile
from dataclasses import asdict, dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from graphs import Graphs
from noesis import Batch, Noesis, Progress, Prompt
from noesis_tools.console import InputError, as_input_error, warn
from noesis_tools.flags import build_settings, check_keys
from noesis_tools.texts import Texts

FORMAT = 3
MODEL_FILE = "model.pt"
SHIPPED = Path(__file__).with_name(MODEL_FILE)
NEVER_NO = "never taught to say no"  # a key of `notes`, in runs that descend from format 1
MODEL_KEYS = "noesis_format", "task_name", "task", "config", "weights", "probe"
RUN_KEYS = "recipe", "stages", "step", "means", "optimisers", "metrics", "finished", "notes"


class Task(Protocol):
    """A dataclass that provides batches. `Graphs` and `Texts` are the two here."""

    @property
    def words(self) -> list[str]: ...  # token v is words[v]
    @property
    def depth(self) -> int: ...  # the most thoughts that a question needs
    @property
    def cot_depth(self) -> int: ...  # the most steps in a chain of thought

    def sample_batch(self, rng: np.random.Generator, batch_size: int, depth: int = 0) -> Batch: ...
    def sample_held_out_batch(self, rng: np.random.Generator, batch_size: int) -> Batch: ...
    def sample_cot_batch(
        self, rng: np.random.Generator, batch_size: int, min_steps: int
    ) -> Batch: ...
    def measure(self, model: Noesis, adaptive: bool, count: int | None = None) -> dict: ...


@dataclass
class Run(Progress):
    model: Noesis
    task: Task
    recipe: dict[str, Any]
    stages: list[str] = field(default_factory=list)  # the completed ones
    optimisers: list[dict] = field(default_factory=list)  # the optimizer's state, until finished
    metrics: dict[str, Any] = field(default_factory=dict)
    finished: bool = False
    notes: dict[str, Any] = field(default_factory=dict)  # its sources, and its restart count
    format: int = FORMAT

    def get_settings(self) -> dict[str, dict]:
        task = asdict(self.task)  # type: ignore[call-overload]
        return {"config": asdict(self.model.config), "task": task, "recipe": self.recipe}


def write_atomically(path: Path, data: bytes) -> bool:
    """Whenever the process dies, `path` holds either all of the old data or all of the new."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    for _ in range(5):
        try:
            partial.replace(path)
            return True
        except PermissionError:  # on Windows, while another program has the file open
            time.sleep(0.1)
    warn(f"{path} is in use, so its new contents are in {partial}")
    return False


def move_to_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: move_to_cpu(item) for key, item in value.items()}
    if isinstance(value, list):
        return [move_to_cpu(item) for item in value]
    return value.cpu() if isinstance(value, Tensor) else value


@torch.no_grad()
def run_probe(model: Noesis, tokens: Tensor) -> list[Tensor]:
    """The outputs for `tokens`, [B, 1 + T, W]. They identify the code that a model ran on."""
    tokens = tokens.to(model.log_sigma.device)
    prompt = Prompt(tokens[:, 1:], tokens[:, 0], tokens[:, 0, :1])
    was_training = model.training
    with torch.random.fork_rng(devices=[]):  # in case a fork's forward pass is stochastic
        torch.default_generator.manual_seed(0)
        thoughts, logits, confidence = model.eval().trace(prompt, 3, answer=tokens[:, 1, :3])
    model.train(was_training)
    return [output.float().cpu() for output in (thoughts, logits.logsumexp(-1), confidence)]


def save(run: Run, path: Path | str) -> bool:
    if run.format != FORMAT:
        raise InputError(f"a model of format {run.format} cannot be saved as format {FORMAT}")
    # Random tokens keep the user's text out of the probe. With few kinds, sentences match.
    rng = np.random.default_rng(0)
    tokens = torch.from_numpy(rng.choice(rng.integers(len(run.task.words), size=12), (4, 7, 6)))
    contents = run.get_settings() | {key: getattr(run, key) for key in RUN_KEYS}
    contents |= {
        "noesis_format": FORMAT,
        "task_name": type(run.task).__name__,
        # torch.compile wraps a module, and with it the names of its weights.
        "weights": {k.replace("_orig_mod.", ""): v for k, v in run.model.state_dict().items()},
        "probe": {"tokens": tokens, "outputs": run_probe(run.model, tokens)},
    }
    buffer = BytesIO()
    torch.save(move_to_cpu(contents), buffer)
    return write_atomically(Path(path), buffer.getvalue())


def read_archive(path: Path) -> dict[str, Any]:
    """torch.load does not verify the zip archive's checksums, so this does."""
    with as_input_error(OSError):
        file = path.open("rb")
    with file, warnings.catch_warnings(action="ignore"):
        try:
            if damaged := zipfile.ZipFile(file).testzip():
                raise InputError(f"{path} is damaged: {damaged} fails its checksum")
            file.seek(0)
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except InputError:
            raise
        except Exception:  # the type depends on which bytes are wrong
            raise InputError(f"{path} is truncated, damaged or not a NOESIS checkpoint") from None
    if not isinstance(saved, dict) or not isinstance(saved.get("noesis_format"), int):
        raise InputError(f"{path} is not a NOESIS checkpoint")
    if saved["noesis_format"] > FORMAT:
        raise InputError(f"{path} has the newer format {saved['noesis_format']}; update NOESIS")
    return saved


def restore_run(saved: dict[str, Any], task_types: list[type], model_type: type[Noesis]) -> Run:
    check_keys(saved, MODEL_KEYS + RUN_KEYS, "the file")
    task_type = next((t for t in task_types if t.__name__ == saved["task_name"]), None)
    if task_type is None:
        raise InputError(f"its task is {saved['task_name']}, so pass that class as task_type")
    task: Task = build_settings(task_type, saved["task"], exact=True)
    config = build_settings(model_type.config_type, saved["config"], exact=True)
    with torch.random.fork_rng(devices=[]):  # a new model draws random weights
        model = model_type(config)
    check_keys(saved["weights"], model.state_dict(), "the saved state_dict")
    with as_input_error(RuntimeError):
        model.load_state_dict(saved["weights"])
    check_keys(saved["probe"], ["tokens", "outputs"], "the probe")
    outputs = zip(
        run_probe(model, saved["probe"]["tokens"]), saved["probe"]["outputs"], strict=True
    )
    if not all(torch.allclose(*pair, rtol=0.01, atol=0.01) for pair in outputs):
        raise InputError("its outputs on a probe input differ from those that it was saved with")
    return Run(model, task, **{key: saved[key] for key in RUN_KEYS})


def restore_legacy_run(saved: dict[str, Any]) -> Run:
    from noesis_tools.legacy import load_legacy, tokenizer

    with as_input_error(AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        model: Any
        model, migrated = load_legacy(saved)
        settings = dict(migrated["task"])
        task: Task
        if migrated["task_name"] == "Texts":
            settings["cot_depth"] = settings.pop("written")
            task = Texts(**settings, max_answer_length=model.config.max_answer)
            task.tokenizer = tokenizer
        else:
            task = Graphs(**settings)
        return Run(model, task, **{k: migrated[k] for k in RUN_KEYS}, format=saved["noesis_format"])


def load(path: Path | str, task_type: type | None = None, model_type: type[Noesis] = Noesis) -> Run:
    """Open a checkpoint, or the one in a run's directory, on the CPU. No code in it is run."""
    path = Path(path, MODEL_FILE) if Path(path).is_dir() else Path(path)
    saved = read_archive(path)
    try:
        if saved["noesis_format"] < FORMAT:
            run = restore_legacy_run(saved)
        else:
            run = restore_run(saved, [Graphs, Texts, task_type or Graphs], model_type)
    except InputError as error:
        raise InputError(
            f"{path} is damaged, or was trained with edited code or another model_type: {error}"
        ) from None
    if task_type and not isinstance(run.task, task_type):
        raise InputError(
            f"{path} is a model of {type(run.task).__name__}, not {task_type.__name__}"
        )
    return run
