"""A user's text as a task: its vocabulary, its splits and its batches."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

import graphs
from noesis import PAD, Batch, Noesis, Prompt
from noesis_tools import dataset, tokenizer
from noesis_tools.console import InputError, warn
from noesis_tools.dataset import Item

END = "<end>"
UNKNOWN = "<unknown>"
MAX_VOCABULARY = 50_000
MAX_OPTION_COUNT = 100  # with more distinct answers than this, they are not a set to choose from
MAX_VALIDATION_COUNT = 1000
MAX_HELD_OUT_COUNT = 500  # distinct questions, for the verifier and the budget policy
MAX_BUCKET_COUNT = 8
MIN_BUCKET_SIZE = 100

Generator = Callable[[np.random.Generator], dict]


class EncodedItem(NamedTuple):
    sentences: np.ndarray  # [T, W]; the last one is the question
    cot_steps: np.ndarray  # [steps, W]
    answer: np.ndarray  # [L], ending in END; PAD alone if the item has no answer


def split_validation_set(items: list[Item]) -> tuple[list[Item], list[Item]]:
    """The training items and a fixed twentieth for validation, which is empty below 20 items."""
    count = min(MAX_VALIDATION_COUNT, math.ceil(len(items) / 20)) if len(items) >= 20 else 0
    indices = set(np.random.default_rng(0).permutation(len(items))[:count].tolist())
    training = [item for index, item in enumerate(items) if index not in indices]
    return training, [items[index] for index in sorted(indices)]


def pad_arrays(arrays: Sequence[np.ndarray]) -> torch.Tensor:
    padded = np.full((len(arrays), *np.max([array.shape for array in arrays], axis=0)), PAD)
    for row, array in zip(padded, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return torch.from_numpy(padded)


def list_chain_of_thought(item: Item) -> list[list[str]]:
    """The item's steps as words. The answer is a last step, unless the last step is the answer."""
    steps = [tokenizer.split_words(step) for step in item.steps]
    answer = tokenizer.split_words(item.answer)
    if steps and answer and "".join(steps[-1]).rstrip(".") != "".join(answer).rstrip("."):
        steps.append(answer)
    return steps


@dataclass
class Texts:
    """The fields are what a checkpoint keeps. `attach_data` supplies the items to train on."""

    words: list[str]  # token v is words[v]
    spellings: dict[str, str]  # how answers write their words
    options: list[str]  # the possible answers, if they are few
    cot_depth: int  # the most steps in a chain of thought
    depth: int  # the most thoughts that a question needs
    max_answer_length: int  # in tokens, with END

    tokenizer = tokenizer  # a module with split_words and split_sentences

    @classmethod
    def from_items(cls, items: list[Item], depth: int, known: Sequence[str] = ()) -> "Texts":
        """`known` words keep their tokens, and an empty one among them is free for a new word.
        `depth` applies only if no item has steps."""
        vocabulary = {END, UNKNOWN}
        for item in items:
            for text in (item.question, *item.steps, item.answer):
                vocabulary.update(tokenizer.split_words(text))
            if len(vocabulary) > MAX_VOCABULARY:
                raise InputError(f"the text is over the limit of {MAX_VOCABULARY:,} distinct words")
        new_words = iter(sorted(vocabulary - set(known)))
        words = [word or next(new_words, f"<unused {i}>") for i, word in enumerate(known)]
        words += new_words
        answers = dict.fromkeys(item.answer.strip() for item in items if item.answer)
        options = {tuple(tokenizer.split_words(answer)): answer for answer in answers}
        cot_depth = max(len(list_chain_of_thought(item)) for item in items)
        return cls(
            words,
            tokenizer.collect_spellings(answers),
            sorted(options.values()) if len(options) <= MAX_OPTION_COUNT else [],
            cot_depth,
            cot_depth or depth,
            1 + max(map(len, options), default=0),
        )

    @cached_property
    def token_ids(self) -> dict[str, int]:
        return {word: token for token, word in enumerate(self.words)}

    def encode_rows(self, rows: list[list[str]]) -> np.ndarray:
        ids = self.token_ids
        tokens = np.full((len(rows), max(map(len, rows), default=1)), PAD, np.int32)
        for row, words in zip(tokens, rows, strict=True):
            row[: len(words)] = [ids.get(word, ids[UNKNOWN]) for word in words]
        return tokens

    def encode_answer(self, answer: str) -> np.ndarray:
        if not answer:
            return np.array([PAD])
        return self.encode_rows([[*self.tokenizer.split_words(answer), END]])[0]

    def encode_item(self, item: Item) -> EncodedItem:
        sentences = self.encode_rows(self.tokenizer.split_sentences(item.question))
        cot_steps = self.encode_rows(list_chain_of_thought(item)[: self.cot_depth])
        return EncodedItem(sentences, cot_steps, self.encode_answer(item.answer))

    def decode_answer(self, tokens: Iterable[int]) -> str:
        words = (self.words[token] for token in tokens if token not in (PAD, self.token_ids[END]))
        return tokenizer.join_words(words, self.spellings)

    def warn_of_unknown_words(self, items: Sequence[Item]) -> None:
        for field, effect in (("question", "read"), ("answer", "write")):
            words = {w for item in items for w in self.tokenizer.split_words(getattr(item, field))}
            if unknown := sorted(words - self.token_ids.keys()):
                listed = ", ".join(unknown[:20]) + ", ..." * (len(unknown) > 20)
                warn(f"{field} words outside the vocabulary, which it cannot {effect}: {listed}")

    def build_prompt(self, questions: Sequence[str | EncodedItem]) -> Prompt:
        items = [self.encode_item(Item(q, [], "")) if isinstance(q, str) else q for q in questions]
        sentences = pad_arrays([item.sentences for item in items])
        question = pad_arrays([item.sentences[-1] for item in items])
        return Prompt(sentences, question, torch.full((len(items), 1), self.token_ids[END]))

    def evaluate(
        self, model: Noesis, items: list[EncodedItem], num_thoughts: int | None = None
    ) -> graphs.Outcome:
        def check(rows: np.ndarray, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            pairs = zip(answers, rows, strict=True)
            is_correct = np.array([np.array_equal(y[y != PAD], items[i].answer) for y, i in pairs])
            is_correct &= (answers != self.token_ids[UNKNOWN]).all(1)
            return is_correct, is_correct

        sizes = np.array([len(item.sentences) for item in items])
        return graphs.evaluate_in_chunks(
            model,
            sizes,
            lambda rows: self.build_prompt([items[i] for i in rows]),
            check,
            num_thoughts,
        )

    def attach_data(
        self, items: list[Item], validation: list[Item], generator: Generator | None = None
    ) -> None:
        """A tenth of the distinct questions is held out from the loop, for the verifier and the
        budget policy. With a `generator`, every batch is new, so none is."""
        order = np.random.default_rng(0).permutation(len(items))  # the file may be sorted by answer
        encoded = [self.encode_item(items[index]) for index in order]
        encoded.sort(key=lambda item: (len(item.cot_steps), len(item.sentences)))
        self.generator = generator
        self.validation = [self.encode_item(item) for item in validation if item.answer]
        keys = [item.sentences.tobytes() for item in encoded]
        key_set = set(keys)
        leaked_count = sum(item.sentences.tobytes() in key_set for item in self.validation)
        if leaked_count:
            warn(f"{leaked_count} of the validation questions are also in training")
        distinct = list(dict.fromkeys(keys))
        count = 0 if generator else min(MAX_HELD_OUT_COUNT, len(distinct) // 10)
        distinct.remove(keys[-1])  # the longest chain of thought stays, so no stage lacks items
        indices = np.random.default_rng(0).permutation(len(distinct))[:count]
        held_out = {distinct[index] for index in indices}
        pairs = list(zip(keys, encoded, strict=True))
        self.training = [item for key, item in pairs if key not in held_out]
        self.held_out = [item for key, item in pairs if key in held_out or generator]

    def sample_batch(self, rng: np.random.Generator, batch_size: int, depth: int = 0) -> Batch:
        return self.sample_from(self.training, rng, batch_size)

    def sample_held_out_batch(self, rng: np.random.Generator, batch_size: int) -> Batch:
        return self.sample_from(self.held_out, rng, batch_size)

    def sample_cot_batch(self, rng: np.random.Generator, batch_size: int, min_steps: int) -> Batch:
        start = bisect_left(self.training, min_steps, key=lambda item: len(item.cot_steps))
        return self.sample_from(self.training, rng, batch_size, start)

    def sample_from(
        self, pool: list[EncodedItem], rng: np.random.Generator, batch_size: int, start: int = 0
    ) -> Batch:
        """`pool` is sorted by size, and a batch comes from one bucket of it, to limit padding."""
        bucket_count = min(MAX_BUCKET_COUNT, math.ceil((len(pool) - start) / MIN_BUCKET_SIZE))
        quantiles = (rng.integers(bucket_count) + rng.random(batch_size)) / bucket_count
        items = [pool[start + int(quantile * (len(pool) - start))] for quantile in quantiles]
        if self.generator:  # one stored item stays, which is sure to have enough steps
            generated = (dataset.parse_item(self.generator(rng), False) for _ in items[1:])
            items[1:] = map(self.encode_item, generated)
        answer = pad_arrays([item.answer[: self.max_answer_length] for item in items])
        depth = torch.tensor([len(item.cot_steps) or self.depth for item in items])
        cot_steps = pad_arrays([item.cot_steps for item in items])
        return Batch(self.build_prompt(items), answer[..., None], answer, depth, cot_steps)

    def measure(self, model: Noesis, adaptive: bool, count: int | None = None) -> dict[str, dict]:
        """Accuracy on `count` validation items, by default all. K is `depth` unless `adaptive`."""
        if not (items := self.validation[:count]):
            return {}
        num_thoughts = None if adaptive else min(self.depth, model.config.max_thoughts)
        summary = self.evaluate(model, items, num_thoughts).summarize()
        del summary["valid_paths"]
        return {f"{len(items):,} held-out questions": summary}
