"""The forward pass of version 0.2.0. Attribute names are the keys of the saved state dict.

Shapes: B questions, T sentences, W words in one, K thoughts after h_0, L answer tokens, S new
positions, P cached positions, V vocabulary, M memory size, D width.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from noesis import PAD, Prompt, Solution

MAX_SENTENCE_LENGTH = 12
MEMORY_GAIN = 10.0  # scales the embeddings in the sentences
WORD_GAIN = 2.0  # scales the embeddings in the question and in the verifier's input
START_GAIN = 0.3  # scales the question in the loop's first input
ANSWER_GAIN = 6.0  # scales the embeddings of the answer's previous tokens
TOP_K = 2  # how many of a vector's largest and smallest entries the verifier reads
DENSE_FEATURE_GAIN = 0.125  # scales the verifier's dense features relative to its top-k features

Cache = list[Tensor]  # the KV cache, [B, P, 2 * D] for each block


@dataclass(frozen=True)
class LegacyConfig:
    vocabulary: int
    embedding: int = 72
    width: int = 72
    layers: int = 1
    heads: int = 1
    expansion: int = 1
    pools: int = 2
    positions: int = 0
    floor: float = 0.1
    ceiling: float = 2.5
    sigma: float = 0.18
    learn_sigma: bool = False
    budgets: tuple[int, ...] = (0, 1, 2, 3, 4, 6, 8, 11, 15)
    retry: int = 2
    tau: float = 0.95
    max_thoughts: int = 32
    max_answer: int = 32

    def __post_init__(self) -> None:
        """Check the fields that the shapes of the weights do not constrain."""
        if min(self.heads, self.retry, self.max_answer) < 1 or self.width % self.heads:
            raise ValueError(
                "heads, retry and max_answer must be positive; heads must divide width"
            )
        if not all(0 <= budget <= self.max_thoughts for budget in self.budgets):
            raise ValueError(f"budgets must be from 0 to max_thoughts={self.max_thoughts}")
        if not (0 <= self.sigma < math.inf and 0 <= self.tau <= 1):
            raise ValueError(f"invalid sigma={self.sigma} or tau={self.tau}")
        if not (0 <= self.floor <= 0.1 and self.ceiling > 0):
            raise ValueError(f"invalid floor={self.floor} or ceiling={self.ceiling}")


class Context(NamedTuple):
    memory: Tensor  # [B, T, M], zero at padding
    start: Tensor  # [B, 1, D], the loop's first input
    question_embedding: Tensor  # [B, 1, D]


def apply_rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def create_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


def create_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    hidden_layer = nn.Linear(input_size, hidden_size)
    return nn.Sequential(hidden_layer, nn.ReLU(), nn.Linear(hidden_size, output_size))


def create_module(**attributes: nn.Module | nn.Parameter) -> Any:
    """Return a module with no forward method, which only gives its weights their saved prefix."""
    module = nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def gather_at_indices(sequence: Tensor, indices: Tensor) -> Tensor:
    """[B, P, D], [B, S] -> [B, S, D]"""
    return sequence.gather(1, indices[..., None].expand(-1, -1, sequence.shape[-1]))


def build_thought_mask(thoughts: Tensor, stop_indices: Tensor) -> Tensor:
    """[B, 1, S, 1 + K]: True for the thoughts up to each of `stop_indices`, [B, S]."""
    return torch.arange(thoughts.shape[1], device=thoughts.device) <= stop_indices[:, None, :, None]


class Positions(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.table = create_parameter(count, width)

    def forward(self, x: Tensor, offset: int = 0) -> Tensor:
        if not len(self.table):
            return x
        indices = offset + torch.arange(x.shape[1], device=x.device)
        return x + self.table[indices.clamp(max=len(self.table) - 1)]


class Pooling(nn.Module):
    """[..., W] -> [..., M]: concatenated sums of gated embeddings, weighted by word index."""

    def __init__(self, config: LegacyConfig) -> None:
        super().__init__()
        self.gate = create_parameter(config.vocabulary, 1)
        self.from_start = create_parameter(config.pools, MAX_SENTENCE_LENGTH)
        self.from_end = create_parameter(config.pools, MAX_SENTENCE_LENGTH)

    def forward(self, tokens: Tensor, embedding: Tensor) -> Tensor:
        lengths = torch.arange(tokens.shape[-1] + 1, device=tokens.device)
        indices_from_end = lengths[:, None] - 1 - lengths[:-1]  # [1 + W, W], negative at padding
        scores = self.from_start[:, None, : tokens.shape[-1]] + self.from_end[:, indices_from_end]
        weights_by_length = (scores.softmax(0) * (indices_from_end >= 0)).transpose(0, 1)
        weights = weights_by_length[(tokens != PAD).sum(-1)]  # [..., pools, W]
        bags = tokens.clamp(min=0)[..., None, :].expand_as(weights).flatten(0, -2)
        table = embedding * self.gate.sigmoid()
        pools = F.embedding_bag(bags, table, mode="sum", per_sample_weights=weights.flatten(0, -2))
        return pools.unflatten(0, weights.shape[:-1]).flatten(-2)


class Block(nn.Module):
    """Self-attention, sigmoid cross-attention to the memory, and an MLP."""

    def __init__(self, config: LegacyConfig, ceiling: float) -> None:
        super().__init__()
        self.heads = config.heads
        self.floor = config.floor
        self.ceiling = ceiling
        self.query = nn.Linear(config.width, config.width)
        self.key_value = nn.Linear(config.width, 2 * config.width)
        self.self_out = nn.Linear(config.width, config.width)
        self.cross_query = nn.Linear(config.width, config.pools * config.embedding)
        self.cross_out = nn.Linear(config.pools * config.embedding, config.width)
        self.log_scale = create_parameter()
        self.threshold = create_parameter()
        self.mlp = create_mlp(config.width, config.expansion * config.width, config.width)

    def forward(
        self, x: Tensor, memory: Tensor, past: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        normalized = apply_rms_norm(x)
        keys_values = self.key_value(normalized)
        if past is not None:
            keys_values = torch.cat([past, keys_values], dim=1)
        parts = (self.query(normalized), *keys_values.chunk(2, dim=-1))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, mask)
        x = x + self.self_out(attended.transpose(1, 2).flatten(2))

        scores = self.cross_query(apply_rms_norm(x)) @ memory.mT * self.log_scale.exp()  # [B, S, T]
        weights = (torch.sigmoid(scores - self.threshold) - self.floor).relu()
        x = x + self.cross_out((weights @ memory).clamp(-self.ceiling, self.ceiling))
        return x + self.mlp(apply_rms_norm(x)), keys_values


class Transformer(nn.Module):
    def __init__(self, config: LegacyConfig, ceiling: float) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config, ceiling) for _ in range(config.layers))

    def forward(
        self, x: Tensor, memory: Tensor, cache: Cache, mask: Tensor | None = None
    ) -> tuple[Tensor, Cache]:
        new_cache = []
        for index, block in enumerate(self.blocks):
            x, keys_values = block(x, memory, cache[index] if cache else None, mask)
            new_cache.append(keys_values)
        return x, new_cache


class LegacyModel(nn.Module):
    def __init__(self, config: LegacyConfig) -> None:
        super().__init__()
        width = config.width
        memory_size = config.pools * config.embedding
        self.config = config
        self.encoder = create_module(
            embedding=create_parameter(config.vocabulary, config.embedding),
            sentence_pooling=Pooling(config),
            question_pooling=Pooling(config),
            positions=Positions(config.positions, memory_size),
            start=nn.Linear(memory_size, width),
        )
        self.loop = create_module(
            lm=Transformer(config, math.inf),
            positions=Positions(config.positions, width),
            places=create_parameter(MAX_SENTENCE_LENGTH),  # saved, but unused in inference
            gain=create_parameter(),
        )
        self.policy = create_module(mlp=create_mlp(2 * width + 1, 64, len(config.budgets)))
        feature_count = 3 * width + 7 * TOP_K + config.embedding
        self.verifier = create_module(mlp=create_mlp(feature_count, 64, 1))
        self.head = create_module(
            lm=Transformer(config, config.ceiling),
            asked=nn.Linear(memory_size, width),
            change=nn.Linear(width, width),
            read=nn.Linear(config.embedding, width),
            write=nn.Linear(width, config.embedding),
            positions=Positions(config.positions, width),
            log_scale=create_parameter(),
            bias=create_parameter(config.vocabulary),
        )
        self.readout_log_scale = create_parameter()
        self.log_sigma = create_parameter()  # saved, but unused in inference

    @torch.no_grad()
    def solve(
        self, prompt: Prompt, num_thoughts: int | None = None, sigma: float = 0.0
    ) -> Solution:
        """Answer a batch. `num_thoughts` fixes K, in place of the budget policy and the retries."""
        config = self.config
        sentences, question, stops = prompt
        if num_thoughts is not None and num_thoughts not in range(config.max_thoughts + 1):
            raise ValueError(f"num_thoughts={num_thoughts} must be from 0 to {config.max_thoughts}")
        rows = torch.arange(len(question), device=question.device)
        rounds = torch.zeros_like(rows)
        confidence = self.log_sigma.new_zeros(len(rows))
        thoughts = self.log_sigma.new_zeros(len(rows), 1 + config.max_thoughts, config.width)
        if not len(rows):
            answers = rows.view(0, config.max_answer)
            return Solution(answers, thoughts[:, :1], rows, rows, rounds, confidence)

        context = self._encode_prompt(prompt)
        h, cache = self._run_loop(context.start, context.memory, [], 1, sigma)
        if num_thoughts is None:
            budgets = self._choose_budgets(context, h, sentences)
        else:
            budgets = torch.full_like(rows, num_thoughts)

        stop_indices = budgets.clone()
        active = context
        while len(rows):  # one round, for the rows that have not stopped
            round_end = stop_indices[rows, None]
            if (num_passes := 1 + int(round_end.max()) - h.shape[1]) > 0:
                new, cache = self._run_loop(h[:, -1:], active.memory, cache, num_passes, sigma)
                h = torch.cat([h, new], dim=1)
            logits = self._compute_answer_logits(active, h, round_end)
            confidence[rows] = self._compute_confidence(active, h, round_end, logits)[:, 0]
            thoughts[rows, : h.shape[1]] = h
            rounds[rows] += 1
            if num_thoughts is None:
                stop_indices[rows] += config.retry * (confidence[rows] < config.tau)
                stop_indices.clamp_(max=config.max_thoughts)
            is_active = stop_indices[rows] > round_end[:, 0]
            rows = rows[is_active]
            h = h[is_active]
            cache = [keys_values[is_active] for keys_values in cache]
            active = Context(*(tensor[is_active] for tensor in active))

        thoughts = thoughts[:, : 1 + int(stop_indices.max())]
        thoughts = thoughts * build_thought_mask(thoughts, stop_indices[:, None])[:, 0].mT
        answers = self._decode_greedily(context, thoughts, stop_indices[:, None], stops)
        return Solution(answers, thoughts, budgets, stop_indices, rounds, confidence)

    @torch.no_grad()
    def readout(self, thoughts: Tensor) -> Tensor:
        """[..., D] -> [..., V]: the logit lens."""
        scores = thoughts[..., : self.config.embedding] @ self.encoder.embedding.T
        return scores * self.readout_log_scale.exp()

    @torch.no_grad()
    def trace(
        self, prompt: Prompt, num_passes: int, sigma: float = 0.0, answer: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the thoughts, [B, num_passes, D], and, had the model stopped after each pass, the
        teacher-forced logits of `answer`, [B, num_passes, L, V], and the confidence,
        [B, num_passes]. The first pass gives h_0. With no `answer`, L is 1."""
        if num_passes < 1:
            raise ValueError(f"num_passes={num_passes} must be at least 1")
        context = self._encode_prompt(prompt)
        thoughts, _ = self._run_loop(context.start, context.memory, [], num_passes, sigma)
        stop_indices = torch.arange(num_passes, device=thoughts.device).expand(len(thoughts), -1)
        logits = self._compute_answer_logits(context, thoughts, stop_indices, answer)
        return thoughts, logits, self._compute_confidence(context, thoughts, stop_indices, logits)

    def _encode_prompt(self, prompt: Prompt) -> Context:
        sentences, question, _ = prompt
        for tokens in (sentences, question):
            if ((tokens < PAD) | (tokens >= self.config.vocabulary)).any():
                raise ValueError(
                    f"token ids must be from 0 to {self.config.vocabulary - 1}, or PAD"
                )
            if tokens.shape[-1] > MAX_SENTENCE_LENGTH:
                raise ValueError(
                    f"sentence length {tokens.shape[-1]} exceeds {MAX_SENTENCE_LENGTH}"
                )
        encoder = self.encoder
        memory = encoder.sentence_pooling(sentences, MEMORY_GAIN * encoder.embedding)
        memory = encoder.positions(memory) * (sentences[..., :1] != PAD)
        pooled = encoder.question_pooling(question, WORD_GAIN * encoder.embedding)
        start = encoder.start(START_GAIN * pooled)
        return Context(memory, start[:, None], self.head.asked(pooled)[:, None])

    def _run_loop(
        self, h: Tensor, memory: Tensor, cache: Cache, num_passes: int, sigma: float
    ) -> tuple[Tensor, Cache]:
        """From the input h, [B, 1, D], return the next thoughts, [B, num_passes, D]."""
        thoughts = []
        for _ in range(num_passes):
            offset = cache[0].shape[1] if cache else 0
            state, cache = self.loop.lm(self.loop.positions(h, offset), memory, cache)
            h = torch.tanh(self.loop.gain * state)
            if sigma:
                h = h + sigma * torch.randn_like(h)
            thoughts.append(h)
        return torch.cat(thoughts, dim=1), cache

    def _choose_budgets(self, context: Context, h_0: Tensor, sentences: Tensor) -> Tensor:
        sentence_count = (sentences[..., :1] != PAD).sum(1, keepdim=True).to(h_0.dtype)
        size_feature = 4 * (torch.log(sentence_count + 3) - 4)
        features = torch.cat([h_0, h_0 * context.question_embedding, size_feature], dim=-1)
        choices = self.policy.mlp(features[:, 0]).argmax(-1)
        return choices.new_tensor(self.config.budgets)[choices]

    def _compute_confidence(
        self, context: Context, thoughts: Tensor, stop_indices: Tensor, logits: Tensor
    ) -> Tensor:
        """[B, S]: the verifier's output at each of `stop_indices`, given the answer's `logits`."""
        last = gather_at_indices(thoughts, stop_indices)
        mean = gather_at_indices(thoughts.cumsum(1), stop_indices) / (1 + stop_indices[..., None])
        change = last - gather_at_indices(F.pad(thoughts, (0, 0, 1, 0)), stop_indices)
        product = last * context.question_embedding
        vectors = torch.stack([product, mean * context.question_embedding, change], dim=-2)
        log_probs = logits[:, :, 0].log_softmax(-1)
        features = [
            DENSE_FEATURE_GAIN * torch.cat([last, mean, product], dim=-1),
            vectors.topk(TOP_K).values.flatten(-2),
            (-vectors).topk(TOP_K).values.flatten(-2),
            log_probs.topk(TOP_K).values / 4,
            WORD_GAIN * log_probs.exp() @ self.encoder.embedding,
        ]
        return self.verifier.mlp(torch.cat(features, dim=-1)).squeeze(-1).sigmoid()

    def _prefill_head(
        self, context: Context, thoughts: Tensor, stop_indices: Tensor
    ) -> tuple[Tensor, Cache]:
        """Return the head's first input at each of `stop_indices`, and the KV cache of the loop's
        inputs. The last block's keys also encode the change that each pass made."""
        inputs = torch.cat([context.start, thoughts[:, :-1]], dim=1)
        causal_mask = inputs.new_ones(inputs.shape[1], inputs.shape[1], dtype=torch.bool).tril()
        x = inputs
        cache = []
        for block in self.head.lm.blocks[:-1]:
            x, keys_values = block(x, context.memory, None, causal_mask)
            cache.append(keys_values)
        change = F.pad(self.head.change(thoughts - inputs), (0, self.config.width))
        cache.append(self.head.lm.blocks[-1].key_value(apply_rms_norm(x)) + change)
        return gather_at_indices(thoughts, stop_indices) + context.question_embedding, cache

    def _embed_answer(self, tokens: Tensor, offset: int = 0) -> Tensor:
        embeddings = ANSWER_GAIN * self.encoder.embedding[tokens.clamp(min=0)]
        return self.head.positions(self.head.read(embeddings), offset)

    def _unembed_states(self, states: Tensor) -> Tensor:
        projected = self.head.write(states) * self.head.log_scale.exp()
        return F.linear(projected, self.encoder.embedding, self.head.bias)

    def _compute_answer_logits(
        self, context: Context, thoughts: Tensor, stop_indices: Tensor, answer: Tensor | None = None
    ) -> Tensor:
        """[B, S, L, V]: the teacher-forced logits of `answer` at each of `stop_indices`, [B, S]."""
        x, cache = self._prefill_head(context, thoughts, stop_indices)
        x = x[:, :, None]
        if answer is not None:
            previous_tokens = self._embed_answer(answer[:, :-1])
            x = torch.cat([x, previous_tokens[:, None].expand(-1, x.shape[1], -1, -1)], dim=2)
        # The S answers are packed into one sequence, with a block-diagonal causal mask.
        segments = torch.arange(x.shape[1] * x.shape[2], device=x.device) // x.shape[2]
        answer_mask = (segments[:, None] == segments).tril().expand(len(x), 1, -1, -1)
        thought_mask = build_thought_mask(thoughts, stop_indices[:, segments])
        mask = torch.cat([thought_mask, answer_mask], dim=-1)
        states, _ = self.head.lm(x.flatten(1, 2), context.memory, cache, mask)
        return self._unembed_states(states.view_as(x))

    def _decode_greedily(
        self, context: Context, thoughts: Tensor, stop_indices: Tensor, stop_tokens: Tensor
    ) -> Tensor:
        """[B, max_answer]: the most probable tokens through the first stop token, and then PAD."""
        x, cache = self._prefill_head(context, thoughts, stop_indices)
        mask = build_thought_mask(thoughts, stop_indices)
        answers = stop_indices.new_full((len(x), self.config.max_answer), PAD)
        is_finished = x.new_zeros(len(x), dtype=torch.bool)
        for index in range(self.config.max_answer):
            mask = F.pad(mask, (0, 1), value=True)
            state, cache = self.head.lm(x, context.memory, cache, mask)
            tokens = self._unembed_states(state[:, 0]).argmax(-1, keepdim=True)
            answers[:, index] = tokens[:, 0].masked_fill(is_finished, PAD)
            is_finished |= (tokens == stop_tokens).any(1)
            if is_finished.all():
                break
            x = self._embed_answer(tokens, index)
        return answers
