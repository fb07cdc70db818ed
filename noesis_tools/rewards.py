"""A user's reward: load it from a file, and adapt it from three texts to a batch of tokens."""

import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from noesis import PAD, Batch, Reward
from noesis_tools.checkpoint import Task
from noesis_tools.console import InputError
from noesis_tools.texts import Texts

TextReward = Callable[[str, str, str], float]


@contextmanager
def import_file(path: Path) -> Iterator[Any]:
    """Import `path` under its own name, so it can import its neighbors and be pickled."""
    name = path.stem
    if not path.is_file():
        raise InputError(f"--reward: {path} is not a file")
    if name in sys.modules:
        if Path(getattr(sys.modules[name], "__file__", None) or "").resolve() != path.resolve():
            raise InputError(f"--reward: rename {path}, since a module named {name} is in use")
        yield sys.modules[name]
        return
    loader = SourceFileLoader(name, str(path))
    spec: Any = importlib.util.spec_from_loader(name, loader)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    directory = str(path.resolve().parent)
    sys.path.insert(0, directory)
    try:
        loader.exec_module(module)
        yield module
    finally:
        sys.path.remove(directory)
        del sys.modules[name]


@contextmanager
def load_reward(source: Path | TextReward | None) -> Iterator[TextReward | None]:
    if isinstance(source, Path):
        with import_file(source) as module:
            yield check_signature(getattr(module, "reward", None))
    else:
        yield source and check_signature(source)


def check_signature(reward: Any) -> TextReward:
    try:
        inspect.signature(reward).bind("question", "answer", "expected")
    except TypeError:
        raise InputError("the reward must be reward(question, answer, expected)") from None
    return reward


def adapt_reward(reward: TextReward, task: Task) -> Reward:
    words = task.words

    def join_tokens(tokens: list[int]) -> str:
        return " ".join(words[token] for token in tokens if token != PAD)

    decode_answer = task.decode_answer if isinstance(task, Texts) else join_tokens

    def score_answer(question: str, answer: list[int], expected: str) -> float:
        value = reward(question, decode_answer(answer), expected)
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise InputError(f"the reward must return one finite number, not {value!r:.60}")
        return float(value)

    def score_batch(batch: Batch, answers: Tensor) -> Tensor:
        prompts = batch.prompt.sentences.flatten(1)
        if not isinstance(task, Texts):  # a text's sentences already end with the question
            prompts = torch.cat([prompts, batch.prompt.question], dim=1)
        questions = map(join_tokens, prompts.tolist())
        labels = map(decode_answer, batch.answers[..., 0].tolist())
        values = [
            [score_answer(question, answer, expected) for answer in rollouts]
            for question, rollouts, expected in zip(
                questions, answers.tolist(), labels, strict=True
            )
        ]
        return torch.tensor(values, device=answers.device)

    return score_batch
