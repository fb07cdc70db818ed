"""NOESIS: a small transformer that reads words, thinks in vectors, and then answers.

A language model reasons by writing a token and reading it back. Coconut (Hao et al., 2024) skips
the token: the model's output vector, a *thought*, is its next input. A token names one thing, and
a thought can hold many. Told "k leads to c, k leads to p, c leads to x" and asked "k leads to f or
x?", this model learns to think {k, c, p}, then {k, c, p, x}, and to answer with the candidate x.

    tokens
      -> encoder        the prompt's sentences, and h_0 from the question
      -> budget policy  K ~ pi_K(K | h_0)
      -> latent loop    mu_k = sigmoid(LM(sentences, h_0 .. h_{k-1}))   <--.
                        h_k  = mu_k + sigma * eps_k,  k = 1 .. K           | if c < tau,
      -> verifier       c = P(the answer will be correct) -----------------' raise K
      -> answer head    y_1, y_2, ...

With eps ~ N(0, I), a trajectory h_1 .. h_K is a sample from a policy, so REINFORCE can train the
loop from a reward on the answer. No thought has a label. `python noesis.py` does that.

    1. the latent loop    3. the transformer    5. the whole model     7. training
    2. REINFORCE          4. the three heads    6. the other losses    8. a demonstration

Shapes: B questions, G rollouts of each, N = B * G, T sentences, U distinct sentences in a batch,
W tokens in a sentence, K thoughts, S sequence positions, L answer tokens, V vocabulary size,
D width, E encoder width, H heads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

PAD = -1  # fills the end of a row of tokens


@dataclass(frozen=True)
class Config:
    """The model's settings. The defaults suit graphs."""

    vocabulary: int  # V
    width: Annotated[int, "D, the size of a thought and of an embedding"] = 72
    encoder_width: Annotated[int, "E, the width of the encoder"] = 16
    layers: Annotated[int, "blocks in the latent loop"] = 1
    heads: Annotated[int, "H, cross-attention heads: one hard sigmoid, and the rest softmax"] = 1
    expansion: Annotated[int, "the width of a block's MLP, as a multiple of D"] = 1
    positions: Annotated[int, "learned positions; with 0, the sentences have no order"] = 0
    attention_bias: Annotated[float, "the initial offset of the cross-attention logits"] = -0.25
    sigma: Annotated[float, "standard deviation of the thought noise, in training"] = 0.14
    learn_sigma: Annotated[bool, "train sigma by REINFORCE"] = False
    positive_weight: Annotated[float, "weight of a CoT step's own tokens in its loss"] = 16.0
    budgets: Annotated[tuple[int, ...], "the values of K that pi_K chooses from"] = (1, 2, 4, 8)
    retry: Annotated[int, "thoughts added when the confidence is below tau"] = 1
    tau: Annotated[float, "the confidence at which the loop stops"] = 0.95
    max_thoughts: Annotated[int, "the limit on K"] = 32
    max_answer: Annotated[int, "the limit on L"] = 32

    def __post_init__(self) -> None:
        if not all(1 <= budget <= self.max_thoughts for budget in self.budgets):
            raise ValueError(f"budgets={self.budgets} must be from 1 to max_thoughts")


class Prompt(NamedTuple):
    """The model's whole input, as token ids."""

    sentences: Tensor  # [B, T, W]
    question: Tensor  # [B, W]
    stops: Tensor  # [B, any number]; decoding ends after one of these. The model cannot see them


class Batch(NamedTuple):
    prompt: Prompt
    answers: Tensor  # [B, L, any number], the correct tokens at each position, for the reward
    full_answer: Tensor  # [B, L or more], one answer and any explanation, up to a stop token
    depth: Tensor  # [B], the thoughts that a question needs; training uses it only to choose K
    cot_steps: Tensor | None = None  # [B, steps, W], a chain of thought, for Coconut's curriculum


Metrics = dict[str, Tensor]  # "loss", and other values to report
Reward = Callable[[Batch, Tensor], Tensor]  # scores sampled answers: [B, G, L] -> [B, G]


# 1. The latent loop -------------------------------------------------------------------------------


def think(
    model: Noesis,
    context: Context,
    num_thoughts: int,
    sigma: Tensor | float = 0.0,
    num_rollouts: int = 1,
) -> Tensor:
    """Sample trajectories h_0 .. h_K, [N, 1 + K, D]. `context` is the encoded prompt."""
    h = context.start.repeat_interleave(num_rollouts, dim=0)  # [N, 1, D]
    trajectory = [h]
    cache = None
    for _ in range(num_thoughts):
        logits, cache = model.loop(h, context.memory, cache)  # the last thought is the next input
        h = add_gaussian_noise(logits.sigmoid(), sigma)  # h_k = mu_k + sigma * eps_k
        trajectory.append(h)
    return torch.cat(trajectory, dim=1)


def add_gaussian_noise(mu: Tensor, sigma: Tensor | float) -> Tensor:
    return mu + sigma * torch.randn_like(mu) if sigma else mu


def recompute_means(model: Noesis, context: Context, trajectory: Tensor) -> Tensor:
    """mu_1 .. mu_K, [N, K, D]. Given the thoughts, one causal pass computes every mean."""
    start = repeat_rows(context.start, len(trajectory))  # unlike trajectory's, it has a gradient
    inputs = torch.cat([start, trajectory[:, 1:-1]], dim=1)
    logits, _ = model.loop(inputs, context.memory)
    return logits.sigmoid()


def repeat_rows(x: Tensor, row_count: int) -> Tensor:
    """[B, ...] -> [N, ...]: a copy of each question's row for each of its rollouts."""
    return x.repeat_interleave(row_count // len(x), dim=0)


# 2. REINFORCE -------------------------------------------------------------------------------------


def reinforce_loss(
    model: Noesis,
    batch: Batch,
    num_rollouts: int = 8,
    weight: float = 1.0,
    reward: Reward | None = None,
) -> Metrics:
    """grad E[reward] = E[advantage * grad log p(h_1 .. h_K)], estimated from G rollouts of each
    question. grad log p is called the *score*, and `weight` scales its term. That term is the
    only gradient of `model.loop`. The head's loss also reaches the embedding and the encoders."""
    context = model.encode(batch.prompt)
    num_thoughts = min(int(batch.depth.max()), model.config.max_thoughts)
    with torch.no_grad():  # a sample is data: if h moved with mu, h - mu would have no gradient
        trajectory = think(model, context, num_thoughts, model.sigma, num_rollouts)
    rewards, metrics = compute_rewards(model, batch, context, trajectory, reward)  # [B, G]

    if weight:
        mu = recompute_means(model, context, trajectory)
        log_prob = gaussian_log_prob(trajectory[:, 1:], mu, model.sigma).sum(1)  # [N]
        advantages = compute_rloo_advantages(rewards).flatten()
        metrics["loss"] = metrics["loss"] - weight * (advantages * log_prob).mean()
    return metrics | {"reward": rewards, "spread": rewards.std(1)}


def gaussian_log_prob(h: Tensor, mu: Tensor, sigma: Tensor) -> Tensor:
    """log N(h; mu, sigma^2 I) over the last dimension. With eps = (h - mu) / sigma:

        d/d mu,    h fixed:     eps / sigma              the score that trains the thoughts
        d/d sigma, h fixed:     (|eps|^2 - D) / sigma    the score that can train sigma
        d/d sigma, eps fixed:   -D / sigma               from the normalizer alone

    A score is the direction that makes the drawn sample more probable, so it holds h fixed. The
    last two rows matter only with `learn_sigma`. The last is the same for every sample, and so
    cannot tell a good one from a bad one.
    """
    eps = (h - mu) / sigma
    log_normalizer = h.shape[-1] * (sigma.log() + math.log(2 * math.pi) / 2)
    return -eps.square().sum(-1) / 2 - log_normalizer


def compute_rloo_advantages(rewards: Tensor) -> Tensor:
    """[B, G]: each reward minus the mean of the question's other rollouts (RLOO). That baseline
    is independent of the sample, so it lowers the variance and adds no bias."""
    rewards = rewards - rewards[:, :1]  # so that equal rewards give exactly 0, with no rounding
    baseline = (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)
    return (rewards - baseline).detach()  # a weight on the score, not a term to differentiate


def compute_rewards(
    model: Noesis, batch: Batch, context: Context, trajectory: Tensor, reward: Reward | None
) -> tuple[Tensor, Metrics]:
    """Each rollout's reward, [B, G], and the answer head's own loss and accuracy."""
    summary = summarize(trajectory)[:, -1]
    answers = repeat_rows(batch.answers, len(summary))
    if reward is None:
        # The probability of a correct answer is the expectation of a reward of 1 or 0.
        logits = model.head(context, summary, answers[..., 0])
        tokens = logits.argmax(-1)
        log_prob = compute_token_log_prob(logits, answers).view(len(batch.answers), -1)
        rewards = log_prob.exp()
        loss = -log_prob.mean()
    else:
        # Any function of a sampled answer. Its tokens are actions too, trained by their score.
        tokens = model.decode(context, summary, batch.prompt.stops, sample=True)
        rewards = reward(batch, tokens.unflatten(0, (len(batch.answers), -1)))
        length = int((tokens != PAD).sum(1).max())
        logits = model.head(context, summary, tokens[:, :length])
        log_prob = compute_token_log_prob(logits, tokens[:, :length, None])
        loss = -(compute_rloo_advantages(rewards).flatten() * log_prob).mean()
    return rewards, {"loss": loss, "accuracy": check_tokens(tokens, answers)}


def compute_token_log_prob(logits: Tensor, answers: Tensor) -> Tensor:
    """[N]: log p that each position's token is among `answers`, [N, L, any number]."""
    log_probs = logits.log_softmax(-1).gather(-1, answers.clamp(min=0))
    log_probs = log_probs.masked_fill(answers == PAD, MASKED_LOGIT).logsumexp(-1)
    return (log_probs * (answers[..., 0] != PAD)).sum(-1)


def check_tokens(tokens: Tensor, answers: Tensor) -> Tensor:
    """[N]: whether `tokens` starts with a correct answer. False if the question has no answer."""
    matches = (tokens[:, : answers.shape[1], None] == answers).any(-1)
    is_padding = answers[..., 0] == PAD
    return (matches | is_padding).all(-1) & ~is_padding[:, 0]


# 3. The transformer -------------------------------------------------------------------------------
#
# Four choices differ from a textbook transformer:
#   - An embedding starts one-hot, and a projection as a multiple of the identity.
#   - A sentence is one key and one value, each a gated sum of its tokens' embeddings.
#   - One cross-attention head uses a hard sigmoid in place of softmax.
#   - A thought is a sigmoid, so it is a multi-hot vector, and the blocks need no norm.

MAX_SENTENCE_LENGTH = 256
SOFTMAX_SCALE = 6.0  # one shared token then multiplies a softmax weight by up to e^6
MASKED_LOGIT = -1e4  # unlike -inf, it gives no NaN where every position is masked


class Embedding(nn.Module):
    """A fixed sparse code for each token, plus a learned matrix. With one-hot codes, a vector can
    hold any set of tokens with no interference. If V > D, the codes are random and 3-hot."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        codes = torch.eye(config.vocabulary, config.width)
        if config.vocabulary > config.width:
            indices = torch.rand_like(codes).argsort(1)[:, :3]
            codes = F.normalize(torch.zeros_like(codes).scatter(1, indices, 1.0))
        self.codes = nn.Buffer(codes)
        self.delta = create_zero_embedding(config.vocabulary, config.width)

    def forward(self) -> Tensor:
        return self.codes + self.delta.weight  # [V, D]


def create_zero_embedding(count: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.zeros(count, width), freeze=False)


def create_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    """An MLP whose output starts at 0."""
    output = nn.Linear(hidden_size, output_size)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    return nn.Sequential(nn.Linear(input_size, hidden_size), nn.ReLU(), output)


class IdentityLinear(nn.Module):
    """y = (W + a I) x, from `inputs` vectors of size D to `outputs` of them, with a learned scalar
    a for each pair (Boix-Adsera et al., 2023). Through a, a rule that holds for every token is
    learned once, and not once for each token."""

    def __init__(self, config: Config, scale: float, inputs: int = 1, outputs: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, config.width, inputs, config.width))
        self.scale = nn.Parameter(torch.full((outputs, 1, inputs, 1), scale))
        self.identity = nn.Buffer(torch.eye(config.width)[:, None], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        weight = torch.addcmul(self.weight, self.scale, self.identity)  # W + a I
        return F.linear(x, weight.view(-1, x.shape[-1]))


class Sentences(NamedTuple):
    """The encoder's output. A sentence that occurs several times in a batch is encoded once."""

    tokens: Tensor  # [U, W]
    features: Tensor  # [U, W, E]
    indices: Tensor  # [B, T], each sentence's row among the U
    is_padding: Tensor  # [B, T]
    age: Tensor  # [B, T], how many sentences follow it


class Encoder(nn.Module):
    """One standard pre-norm transformer layer, applied to each sentence separately."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.encoder_width
        self.token_embedding = create_zero_embedding(config.vocabulary, width)
        self.position_from_start = nn.Parameter(0.1 * torch.randn(MAX_SENTENCE_LENGTH, width))
        self.position_from_end = nn.Parameter(0.1 * torch.randn(MAX_SENTENCE_LENGTH, width))
        self.layer = EncoderLayer(width)

    def forward(self, sentences: Tensor) -> Sentences:
        tokens, indices = find_unique_rows(sentences.flatten(0, 1))
        x = self.token_embedding(tokens.clamp(min=0)) + self.position_from_start[: tokens.shape[1]]
        x = x + F.embedding(count_following(tokens != PAD), self.position_from_end)
        features = self.layer(x, tokens == PAD)
        is_padding = sentences[..., 0] == PAD
        age = count_following(~is_padding)
        return Sentences(tokens, features, indices.view_as(age), is_padding, age)


class EncoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        nn.init.zeros_(self.output.weight)
        self.mlp = create_mlp(width, 2 * width, width)

    def forward(self, x: Tensor, is_padding: Tensor) -> Tensor:
        query, key, value = self.qkv(F.layer_norm(x, x.shape[-1:]))[:, None].chunk(3, dim=-1)
        mask = MASKED_LOGIT * is_padding[:, None, None].to(x.dtype)
        x = x + self.output(F.scaled_dot_product_attention(query, key, value, mask)[:, 0])
        return x + self.mlp(F.layer_norm(x, x.shape[-1:]))


def count_following(is_present: Tensor) -> Tensor:
    """For each position of each row, the number of True values after it."""
    return is_present.sum(1, keepdim=True) - is_present.cumsum(1)


def find_unique_rows(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Like `tokens.unique(dim=0, return_inverse=True)`, but it sorts integers, which is faster."""
    base = int(tokens.max()) + 2
    indices = tokens.new_zeros(len(tokens))
    for digits in (tokens - PAD).split(40 // base.bit_length(), dim=1):  # 40 bits at a time
        powers = base ** torch.arange(digits.shape[1], device=tokens.device)
        numbers, indices = (indices * 2**40 + (digits * powers).sum(1)).unique(return_inverse=True)
    return tokens[: len(numbers)].index_copy(0, indices, tokens), indices


class Pooling(nn.Module):
    """Makes each sentence into H vectors: sums of its tokens' embeddings, each with a gate from 0
    to 1. On graphs, the gates learn to pass the subject to the key and the object to the value."""

    def __init__(self, config: Config, heads: int = 1, positions: int = 0) -> None:
        super().__init__()
        self.gate = nn.Linear(config.encoder_width, heads)
        self.positions = create_zero_embedding(positions * heads, config.width)

    def forward(self, sentences: Sentences, embedding: Tensor) -> Tensor:
        """[B, H, T, D]"""
        is_token = sentences.tokens[..., None] != PAD
        gates = self.gate(sentences.features).sigmoid() * is_token  # [U, W, H]
        heads = gates.shape[-1]
        tokens = sentences.tokens.clamp(min=0).repeat_interleave(heads, dim=0)  # [U * H, W]
        weights = gates.mT.flatten(0, 1).to(embedding.dtype)
        sums = F.embedding_bag(tokens, embedding, mode="sum", per_sample_weights=weights)
        head_indices = torch.arange(heads, device=tokens.device)[:, None]
        vectors = F.embedding(sentences.indices[:, None] * heads + head_indices, sums)
        if positions := self.positions.num_embeddings // heads:
            age = sentences.age.clamp(max=positions - 1)
            vectors = vectors + self.positions(age[:, None] * heads + head_indices)
        return vectors


class Memory(NamedTuple):
    """What one block's cross-attention reads. It is computed once, and rollouts share it."""

    keys: Tensor  # [B, H, T, D]
    values: Tensor  # [B, H, T, D]
    bias: Tensor  # [B, H, 1, T], added to the attention logits


class CrossAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        heads = config.heads
        self.key = Pooling(config, heads, config.positions)
        self.value = Pooling(config, heads, config.positions)
        self.query = IdentityLinear(config, 1.0, outputs=heads)
        self.output = IdentityLinear(config, 1 / heads, inputs=heads)
        # Gates start near 1/2, so each token that h_0 and a key share adds 1/4 to their logit. The
        # bias offsets those that every sentence has. Too high or too low, and training stalls.
        self.bias = nn.Parameter(torch.full((heads, 1, 1), config.attention_bias))
        self.recency_slope = nn.Parameter(torch.zeros(heads, 1, 1), config.positions > 0)
        self.head_gate = nn.Linear(config.width, heads) if heads > 1 else None

    def build_memory(self, sentences: Sentences, embedding: Tensor) -> Memory:
        bias = self.bias - self.recency_slope * sentences.age[:, None, None].log1p().to(
            embedding.dtype
        )
        bias = bias.masked_fill(sentences.is_padding[:, None, None], MASKED_LOGIT)
        return Memory(self.key(sentences, embedding), self.value(sentences, embedding), bias)

    def compute_weights(self, x: Tensor, memory: Memory) -> Tensor:
        """[N, S, D] -> [B, H, G * S, T]"""
        question_count, heads, _, width = memory.keys.shape
        query = self.query(x).view(question_count, -1, heads, width).transpose(1, 2)
        logits = matmul(query, memory.keys.mT) + memory.bias
        # Under softmax, matching sentences compete. Under a hard sigmoid, a thought that holds
        # many tokens reads all of their matches at full weight, and a non-match is exactly 0.
        weights = F.hardtanh(logits[:, :1], 0, 1)
        if self.head_gate is None:
            return weights
        # Softmax heads select one sentence, such as the most recent match. A gate on each head
        # lets the question select the head, and so which word of the sentence is read.
        weights = torch.cat([weights, (SOFTMAX_SCALE * logits[:, 1:]).softmax(-1)], dim=1)
        gates = 2 * self.head_gate(x).sigmoid().view(question_count, -1, heads, 1)  # near 1
        return weights * gates.transpose(1, 2)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        attended = matmul(self.compute_weights(x, memory), memory.values)  # [B, H, G * S, D]
        return self.output(attended.transpose(1, 2).flatten(2)).view_as(x)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b. If `a` has one row, broadcasting has a much faster backward pass on a CPU."""
    if a.requires_grad and a.shape[-2] == 1:
        return (a.mT * b).sum(-2, keepdim=True)
    return a @ b


class SelfAttention(nn.Module):
    """Causal, with one head. A key matrix would fold into `query` and a value matrix into
    `output`, so the inputs serve as both keys and values."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.query = IdentityLinear(config, 0.0)
        self.output = IdentityLinear(config, 0.0)

    def forward(self, x: Tensor, inputs: Tensor) -> Tensor:
        """`inputs` ends with x, which is either the whole sequence or its last position."""
        query = self.query(x)[:, None]
        keys = inputs[:, None]
        attended = F.scaled_dot_product_attention(query, keys, keys, is_causal=x.shape[1] > 1)
        return self.output(attended[:, 0])


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.self_attention = SelfAttention(config)
        self.cross_attention = CrossAttention(config)
        self.mlp = create_mlp(config.width, config.expansion * config.width, config.width)

    def forward(self, x: Tensor, inputs: Tensor, memory: Memory) -> Tensor:
        x = x + self.self_attention(x, inputs)
        x = x + self.cross_attention(x, memory)
        return x + self.mlp(x)


class Transformer(nn.Module):
    """Decoder blocks. The output is a logit for each of the D coordinates."""

    def __init__(self, config: Config, layers: int) -> None:
        super().__init__()
        self.positions = create_zero_embedding(config.positions, config.width)
        self.blocks: Any = nn.ModuleList(Block(config) for _ in range(layers))
        # At first, an input of 0 gives a mean near 0, and an input of 1 gives one near 1.
        self.log_gain = nn.Parameter(torch.tensor(1.4))
        self.threshold = nn.Parameter(torch.tensor(0.6))

    def build_memory(self, sentences: Sentences, embedding: Tensor) -> list[Memory]:
        return [block.cross_attention.build_memory(sentences, embedding) for block in self.blocks]

    def forward(
        self, x: Tensor, memory: list[Memory], cache: list[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """x, [N, S, D], is a whole sequence, or one position that follows the KV `cache`."""
        if limit := self.positions.num_embeddings:
            offset = cache[0].shape[1] if cache else 0
            indices = offset + torch.arange(x.shape[1], device=x.device)
            x = x + self.positions(indices.clamp(max=limit - 1))
        new_cache = []
        for index, block in enumerate(self.blocks):
            inputs = torch.cat([cache[index], x], dim=1) if cache else x
            new_cache.append(inputs)
            x = block(x, inputs, memory[index])
        return self.log_gain.exp() * (x - self.threshold), new_cache


# 4. The three heads -------------------------------------------------------------------------------

LOGIT_SCALE = 4.5  # the logit of a token that a thought holds, relative to one that it does not


def summarize(trajectory: Tensor) -> Tensor:
    """[N, 1 + K, 2 * D]: what the answer head reads if the loop stops at step k. That is h_k, and
    the mean of the running maximum, which is higher for the tokens that appeared earlier."""
    counts = 1 + torch.arange(trajectory.shape[1], device=trajectory.device)
    mean = trajectory.cummax(1).values.cumsum(1) / counts[:, None]
    return torch.cat([trajectory, mean], dim=-1)


class AnswerHead(nn.Module):
    """y_1 is linear in the last thought and the question, so the verifier, and the reward of a
    one-token answer, need no decoder pass. A one-block decoder writes y_2 onward."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.question_pooling = Pooling(config)
        self.query = IdentityLinear(config, 2.0)
        self.bias = nn.Parameter(torch.zeros(config.vocabulary))
        self.decoder_input = IdentityLinear(config, 0.0)
        self.decoder = Transformer(config, layers=1)
        self.decoder_output = IdentityLinear(config, 0.0, inputs=3)
        self.log_scale = nn.Parameter(torch.tensor(LOGIT_SCALE).log())

    def embed_question(self, context: Context) -> Tensor:
        """[B, D]: what the question asks for. On graphs, it learns to be the candidates."""
        return self.query(self.question_pooling(context.question, context.embedding)[:, 0, 0])

    def predict_first_token(self, h: Tensor, query: Tensor, embedding: Tensor) -> Tensor:
        return LOGIT_SCALE * F.linear(h + query, embedding, self.bias)

    def predict_next_tokens(
        self,
        tokens: Tensor,
        summary: Tensor,
        embedding: Tensor,
        memory: list[Memory],
        cache: list[Tensor] | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits of the token after each of `tokens`, [N, S, V], and the KV cache."""
        last, mean = summary[:, None].chunk(2, dim=-1)
        x = F.embedding(tokens.clamp(min=0), embedding)
        logits, cache = self.decoder(x + self.decoder_input(last), memory, cache)
        states = logits.sigmoid()
        # To write a path, it learns: a parent of this token, not this token, and reached early.
        states = states + self.decoder_output(torch.cat([states, x, mean.expand_as(x)], dim=-1))
        return self.log_scale.exp() * F.linear(states, embedding), cache

    def forward(self, context: Context, summary: Tensor, tokens: Tensor) -> Tensor:
        """[N, L, V]: the logits of each of `tokens`, [N, L], by teacher forcing."""
        last, _ = summary.chunk(2, dim=-1)
        query = repeat_rows(self.embed_question(context), len(summary))
        first = self.predict_first_token(last, query, context.embedding)[:, None]
        if tokens.shape[1] == 1:
            return first
        memory = self.decoder.build_memory(context.sentences, context.embedding)
        rest, _ = self.predict_next_tokens(tokens[:, :-1], summary, context.embedding, memory)
        return torch.cat([first, rest], dim=1)


class Verifier(nn.Module):
    """Estimates whether the answer would be correct if the loop stopped at this thought."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.coordinate_layer = nn.Linear(4, 16)
        self.projection = create_zero_embedding(config.width, 16)
        self.mlp = create_mlp(16, 32, 1)

    def forward(self, h: Tensor, previous: Tensor, query: Tensor, answer: Tensor) -> Tensor:
        """[..., D] each -> [...], a logit. `answer` is the expected embedding of y_1."""
        # One layer reads every coordinate, and a maximum pools them, so it can detect "the answer
        # is in the thought" or "the search has converged" whichever tokens are involved.
        coordinates = torch.stack([h, h - previous, query, answer], dim=-1)
        features = self.coordinate_layer(coordinates).amax(-2).relu()
        return self.mlp(features + h @ self.projection.weight)[..., 0]


class BudgetPolicy(nn.Module):
    """pi_K: chooses the length of the first round, from h_0 and the size of the prompt."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.size_layer = nn.Linear(1, 16)
        self.projection = create_zero_embedding(config.width, 16)
        self.mlp = create_mlp(16, 32, len(config.budgets))

    def forward(self, context: Context) -> Tensor:
        """[B, budgets], logits."""
        log_size = context.sentences.age[:, :1].to(context.start.dtype).log1p()
        return self.mlp(self.size_layer(log_size) + context.start[:, 0] @ self.projection.weight)


# 5. The whole model -------------------------------------------------------------------------------


class Context(NamedTuple):
    embedding: Tensor  # [V, D]
    sentences: Sentences
    question: Sentences
    memory: list[Memory]  # for each block of the loop
    start: Tensor  # [B, 1, D], h_0


class Solution(NamedTuple):
    answers: Tensor  # [B, max_answer], y_1, y_2, ... and then PAD
    thoughts: Tensor  # [B, K, D], h_1 .. h_K, and 0 after a question's last
    budgets: Tensor  # [B], K in the first round
    num_thoughts: Tensor  # [B], K after all rounds
    rounds: Tensor  # [B], the number of verifier calls
    confidence: Tensor  # [B], the verifier's last output


class Noesis(nn.Module):
    config_type = Config  # a subclass with more settings names its own

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(config)
        self.encoder = Encoder(config)
        self.question_encoder = Encoder(config)
        self.start_pooling = Pooling(config)
        self.start = IdentityLinear(config, 1.0)
        self.step_pooling = Pooling(config)  # for Coconut's curriculum
        self.loop = Transformer(config, config.layers)
        self.head = AnswerHead(config)
        self.verifier = Verifier(config)
        self.policy = BudgetPolicy(config)
        self.log_sigma = nn.Parameter(torch.tensor(config.sigma).log(), config.learn_sigma)

    @property
    def sigma(self) -> Tensor:
        return self.log_sigma.exp()

    def encode(self, prompt: Prompt) -> Context:
        for tokens in (prompt.sentences, prompt.question):
            if not tokens.numel():
                raise ValueError("a prompt needs a question and a sentence, which may be all PAD")
            if tokens.min() < PAD or tokens.max() >= self.config.vocabulary:
                raise ValueError(f"token ids must be from 0 to {self.config.vocabulary - 1}")
        embedding = self.embedding()
        sentences = self.encoder(prompt.sentences)
        question = self.question_encoder(prompt.question[:, None])
        memory = self.loop.build_memory(sentences, embedding)
        start = self.start(self.start_pooling(question, embedding)[:, 0])
        return Context(embedding, sentences, question, memory, start)

    def readout(self, thoughts: Tensor) -> Tensor:
        """[..., D] -> [..., V]: the logit lens. A token that a thought holds scores above 0."""
        return LOGIT_SCALE * F.linear(thoughts - 0.5, self.embedding())

    def verify(self, h: Tensor, previous: Tensor, query: Tensor, embedding: Tensor) -> Tensor:
        """The logit of c, for the thought h and the one before it."""
        with torch.no_grad():  # the verifier's loss must not change the answer that it judges
            answer = self.head.predict_first_token(h, query, embedding).softmax(-1) @ embedding
        return self.verifier(h, previous, query.expand_as(h), answer)

    @torch.no_grad()
    def solve(
        self,
        prompt: Prompt,
        num_thoughts: int | None = None,
        sigma: float = 0.0,
        edit: Callable[[int, Tensor], Tensor] | None = None,
    ) -> Solution:
        """The diagram at the top of this file, for a batch. `num_thoughts` fixes K, in place of the
        policy and the retries. `edit(k, h_k)` returns the thoughts, [B, D], to continue from."""
        config = self.config
        if num_thoughts is not None and not 0 <= num_thoughts <= config.max_thoughts:
            raise ValueError(f"num_thoughts={num_thoughts} must be from 0 to {config.max_thoughts}")
        context = self.encode(prompt)
        query = self.head.embed_question(context)
        rows = torch.arange(len(query), device=query.device)
        if num_thoughts is None:
            budgets = rows.new_tensor(config.budgets)[self.policy(context).argmax(-1)]
        else:
            budgets = torch.full_like(rows, num_thoughts)

        stop_indices = budgets.clone()  # where each question's current round ends
        rounds = torch.zeros_like(rows)
        confidence = query.new_zeros(len(rows))
        trajectory = [context.start[:, 0]]  # each is [B, D]
        memory = context.memory
        cache = None
        for k in range(config.max_thoughts + 1):
            h = trajectory[k]
            (due,) = torch.where(stop_indices == k)
            if len(due):
                previous = trajectory[k - 1] if k else torch.zeros_like(h)
                c = self.verify(h[due], previous[due], query[due], context.embedding).sigmoid()
                confidence[due] = c.to(confidence)
                rounds[due] += 1
                if num_thoughts is None:
                    stop_indices[due[c < config.tau]] = min(k + config.retry, config.max_thoughts)
            is_active = stop_indices[rows] > k
            if not is_active.any():
                break
            rows, memory, cache = drop_finished_rows(is_active, [rows, memory, cache])
            logits, cache = self.loop(h[rows, None], memory, cache)
            h = h.index_copy(0, rows, add_gaussian_noise(logits[:, 0].sigmoid(), sigma).to(h))
            trajectory.append(edit(k + 1, h) if edit else h)

        is_used = torch.arange(len(trajectory), device=h.device) <= stop_indices[:, None]
        thoughts = torch.stack(trajectory, dim=1) * is_used[..., None]
        summary = gather_at_indices(summarize(thoughts), stop_indices)
        answers = self.decode(context, summary, prompt.stops)
        return Solution(answers, thoughts[:, 1:], budgets, stop_indices, rounds, confidence)

    @torch.no_grad()
    def decode(
        self, context: Context, summary: Tensor, stops: Tensor, sample: bool = False
    ) -> Tensor:
        """[N, max_answer]: write the most probable tokens, or `sample` them, up to a stop token."""
        rows = torch.arange(len(summary), device=summary.device)
        answers = rows.new_full((len(rows), self.config.max_answer), PAD)
        logits = self.head(context, summary, answers[:, :1])
        is_active = torch.ones_like(rows, dtype=torch.bool)
        stops = repeat_rows(stops, len(rows))
        memory = self.head.decoder.build_memory(context.sentences, context.embedding)
        if len(rows) > len(context.start):  # rollouts end at different times, so each needs its own
            memory = select_rows(memory, rows * len(context.start) // len(rows))
        cache = None
        for index in range(self.config.max_answer):
            y = logits[:, 0].softmax(-1).multinomial(1) if sample else logits.argmax(-1)
            answers[rows, index] = y[:, 0].where(is_active, PAD)
            is_active = is_active & (y != stops).all(1)
            if not is_active.any() or index + 1 == self.config.max_answer:
                break
            state = [is_active, rows, y, stops, summary, memory, cache]
            is_active, rows, y, stops, summary, memory, cache = drop_finished_rows(is_active, state)
            logits, cache = self.head.predict_next_tokens(
                y, summary, context.embedding, memory, cache
            )
        return answers

    def trace(
        self, prompt: Prompt, num_thoughts: int, sigma: float = 0.0, answer: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The thoughts, [B, K, D], and what stopping at each would give: the logits of `answer`
        (by default, of y_1), [B, K, L, V], and the confidence, [B, K]."""
        with torch.no_grad():  # the verifier trains on this, and nothing else may change
            context = self.encode(prompt)
            trajectory = think(self, context, num_thoughts, sigma)
            summary = summarize(trajectory)[:, 1:].flatten(0, 1)
            tokens = prompt.stops[:, :1] if answer is None else answer  # y_1 ignores its value
            logits = self.head(context, summary, repeat_rows(tokens, len(summary)))
            query = self.head.embed_question(context)[:, None]
        thoughts = trajectory[:, 1:]
        confidence = self.verify(thoughts, trajectory[:, :-1], query, context.embedding).sigmoid()
        return thoughts, logits.unflatten(0, thoughts.shape[:2]), confidence


def gather_at_indices(sequence: Tensor, indices: Tensor) -> Tensor:
    """[N, S, D], [N] -> [N, D]: each row's vector at its own index."""
    return sequence.take_along_dim(indices[:, None, None], dim=1)[:, 0]


def select_rows(value: Any, rows: Tensor) -> Any:
    """Index the first dimension of every tensor in a nested list."""
    if isinstance(value, Memory):
        return Memory(*select_rows(list(value), rows))
    if isinstance(value, list):
        return [select_rows(item, rows) for item in value]
    return value if value is None else value.index_select(0, rows)


def drop_finished_rows(is_active: Tensor, state: list) -> list:
    """Copying the memory costs about as much as a pass, so wait until half of it can go."""
    (rows,) = torch.where(is_active)
    return select_rows(state, rows) if 2 * len(rows) <= len(is_active) else state


# 6. The other losses ------------------------------------------------------------------------------
#
# The first three are for data with a written chain of thought. The demonstration has none.


def cot_loss(model: Noesis, batch: Batch, num_thoughts: int, rehearsal: float = 0.0) -> Metrics:
    """Coconut's curriculum: thoughts replace the first `num_thoughts` steps of a chain of thought.
    Only the later steps have a loss, and its gradient flows back through the thoughts. With 2:

        input     h_0   h_1   h_2      step 3   ...
        output    h_1   h_2   step 3   step 4   ...
    """
    context = model.encode(batch.prompt)
    trajectory = think(model, context, num_thoughts, model.config.sigma)
    metrics = predict_cot_steps(model, batch, context, trajectory)
    if rehearsal:
        metrics["loss"] += rehearsal * rehearsal_loss(model, batch, context, trajectory)
    return metrics


def predict_cot_steps(model: Noesis, batch: Batch, context: Context, trajectory: Tensor) -> Metrics:
    """A step takes one position, as a thought does, so an output predicts the set of its tokens."""
    assert batch.cot_steps is not None
    num_thoughts = trajectory.shape[1] - 1
    steps = batch.cot_steps[:, num_thoughts:]
    pooled = model.step_pooling(model.encoder(steps), context.embedding)[:, 0]
    inputs = torch.cat([trajectory, 2 * pooled[:, :-1]], dim=1)  # gates start near 1/2
    logits, _ = model.loop(inputs, context.memory)

    is_step = steps[..., 0] != PAD
    logits = F.linear(logits[:, num_thoughts:][is_step], context.embedding)  # [steps, V]
    tokens = steps[is_step]
    targets = torch.zeros_like(logits).scatter(1, tokens.where(tokens != PAD, tokens[:, :1]), 1.0)
    # With one token in a step and one head, the zeros outweigh it and switch all attention off.
    positive_weight = logits.new_tensor(model.config.positive_weight)
    losses = F.binary_cross_entropy_with_logits(
        logits, targets, reduction="none", pos_weight=positive_weight
    )
    return {"loss": losses.sum(1).mean(), "accuracy": ((logits > 0) == (targets > 0)).all(1)}


def rehearsal_loss(model: Noesis, batch: Batch, context: Context, trajectory: Tensor) -> Tensor:
    """The loss of a random earlier stage, so that a new stage does not erase what it taught."""
    assert batch.cot_steps is not None
    step_count = int((batch.cot_steps[..., 0] != PAD).sum(1).max())
    stage_count = min(step_count, trajectory.shape[1] - 1)
    if not stage_count:
        return trajectory.new_zeros(())
    num_thoughts = int(torch.randint(stage_count, ()))
    return predict_cot_steps(model, batch, context, trajectory[:, : 1 + num_thoughts])["loss"]


def answer_loss(
    model: Noesis, batch: Batch, train_loop: bool = False, rehearsal: float = 0.0
) -> Metrics:
    """Cross-entropy on the full answer. With `train_loop`, the gradient flows back through noisy
    thoughts, as in the last stage of Coconut's curriculum. Without, only the answer head learns."""
    max_depth = int(batch.depth.max())
    spare_count = int(torch.randint(3, ()))  # `solve` may continue past a question's depth
    num_thoughts = min(max_depth + spare_count, model.config.max_thoughts)
    with torch.set_grad_enabled(train_loop):
        context = model.encode(batch.prompt)
        trajectory = think(model, context, num_thoughts, model.config.sigma * train_loop)
    # Each question stops at a random step from its own depth to K, as it may in `solve`.
    depth = batch.depth.clamp(max=num_thoughts)
    spare = torch.rand(len(depth), device=depth.device) * (1 + num_thoughts - depth)
    summary = gather_at_indices(summarize(trajectory), depth + spare.long())
    logits = model.head(context, summary, batch.full_answer)
    loss = -compute_token_log_prob(logits, batch.full_answer[..., None]).mean()
    if rehearsal:
        loss = loss + rehearsal * rehearsal_loss(model, batch, context, trajectory)
    return {"loss": loss, "accuracy": check_tokens(logits.argmax(-1), batch.answers)}


def evaluate_stops(model: Noesis, batch: Batch, reward: Reward | None) -> tuple[Tensor, Tensor]:
    """[B, K] each: whether stopping at each thought is correct, and the verifier's confidence."""
    config = model.config
    num_thoughts = min(int(batch.depth.max()) + 2, config.max_thoughts)
    thoughts, logits, confidence = model.trace(
        batch.prompt, num_thoughts, answer=batch.answers[..., 0]
    )
    answers = repeat_rows(batch.answers, confidence.numel())
    is_correct = check_tokens(logits.flatten(0, 1).argmax(-1), answers).view_as(confidence)
    is_unlabelled = batch.answers[:, :1, 0] == PAD
    if reward and is_unlabelled.any():  # then a reward of 1 or more counts as correct
        with torch.no_grad():
            context = model.encode(batch.prompt)
        summary = summarize(torch.cat([context.start, thoughts], dim=1))[:, 1:].flatten(0, 1)
        tokens = model.decode(context, summary, batch.prompt.stops)
        is_correct |= is_unlabelled & (reward(batch, tokens.unflatten(0, confidence.shape)) >= 1)
    return is_correct.to(confidence.dtype), confidence


def verifier_loss(model: Noesis, batch: Batch, reward: Reward | None = None) -> Metrics:
    is_correct, confidence = evaluate_stops(model, batch, reward)
    return {"loss": F.binary_cross_entropy(confidence, is_correct)}


def policy_loss(
    model: Noesis, batch: Batch, step_price: float, round_price: float, reward: Reward | None = None
) -> Metrics:
    """pi_K's reward is accuracy, minus a price for each thought and for each verifier call. One
    trajectory gives the reward of every budget, so the expectation needs no sampling."""
    config = model.config
    with torch.no_grad():
        depth = torch.full_like(batch.depth, max(config.budgets))
        returns, confidence = evaluate_stops(model, batch._replace(depth=depth), reward)
        context = model.encode(batch.prompt)
    # Working backward, returns[:, k - 1] becomes the reward of a round that ends at thought k.
    last = returns.shape[1] - 1
    returns -= step_price * torch.arange(1, last + 2, device=returns.device) + round_price
    for index in reversed(range(last)):
        if_retried = returns[:, min(index + config.retry, last)] - round_price
        returns[:, index] = returns[:, index].where(confidence[:, index] >= config.tau, if_retried)
    rewards = returns[:, [budget - 1 for budget in config.budgets]]
    policy = torch.distributions.Categorical(logits=model.policy(context))
    expected_reward = (policy.probs * rewards).sum(-1)
    # Without an entropy bonus, pi_K collapses onto one budget before it learns to read the prompt.
    loss = -(expected_reward + step_price * policy.entropy()).mean()
    return {"loss": loss, "reward": expected_reward}


# 7. Training --------------------------------------------------------------------------------------


def configure_optimizer(model: Noesis, dense_multiplier: float = 2e-4) -> torch.optim.AdamW:
    """AdamW with three learning rates. A *dense* weight belongs to one token or coordinate, so it
    sees few examples and, under REINFORCE, mostly noise. A shared one sees every example. By
    default dense weights barely move, which suits rules that treat all names alike. A task with
    a rule for each word needs a `dense_multiplier` near 0.2."""
    dense: list[Tensor] = []
    encoder: list[Tensor] = []
    for module in model.modules():
        if isinstance(module, IdentityLinear | nn.Embedding):
            dense.append(module.weight)
        elif isinstance(module, Block):
            dense += module.mlp.parameters()
        elif isinstance(module, EncoderLayer):
            encoder += module.parameters()
    grouped = set(dense + encoder)
    shared = [parameter for parameter in model.parameters() if parameter not in grouped]
    groups = [
        {"params": shared, "lr_multiplier": 1.0, "weight_decay": 0.0},
        {"params": encoder, "lr_multiplier": 0.2},
        {"params": dense, "lr_multiplier": dense_multiplier},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)


class Stage(NamedTuple):
    name: str
    sample_batch: Callable[[np.random.Generator], Batch]
    compute_loss: Callable[[Noesis, Batch], Metrics]
    max_iters: int
    learning_rate: float
    # The stage ends once its "accuracy" metric reaches this. With 0, the rate decays instead.
    target_accuracy: float = 0.0


@dataclass(kw_only=True)
class Progress:
    step: int = 0  # iterations completed in the stage
    means: dict[str, float] = field(default_factory=dict)  # running means of its metrics


def train(
    model: Noesis,
    optimizer: torch.optim.Optimizer,
    stage: Stage,
    seed: int = 0,
    progress: Progress | None = None,
    after_iteration: Callable[[], None] | None = None,
) -> bool:
    """Train one stage, or resume it from `progress`. Returns whether it reached its target."""
    progress = progress or Progress()
    means = progress.means
    iterations = range(progress.step, stage.max_iters)
    with tqdm(iterations, stage.name, stage.max_iters, initial=progress.step) as bar:
        for iteration in bar:
            if iteration >= 10 and 0 < stage.target_accuracy <= means["accuracy"]:
                bar.total = bar.n = iteration
                return True
            # Seeding each iteration makes a resumed run equal to an uninterrupted one.
            rng = np.random.default_rng([seed, iteration, *stage.name.encode()])
            torch.manual_seed(int(rng.integers(2**63)))
            batch = move_to_device(stage.sample_batch(rng), model.log_sigma.device)
            decay = 1 if stage.target_accuracy else min(1, 2 * (1 - iteration / stage.max_iters))
            for group in optimizer.param_groups:
                group["lr"] = stage.learning_rate * group["lr_multiplier"] * decay

            optimizer.zero_grad()
            metrics = stage.compute_loss(model, batch)
            metrics["loss"].backward()
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if not grad_norm.isfinite():
                raise FloatingPointError(
                    f"non-finite gradient in stage '{stage.name}' at iteration {iteration}; "
                    "reduce its learning rate"
                )
            if grad_norm > 0:  # if every advantage is 0, momentum and decay must not move weights
                optimizer.step()

            smoothing = max(0.1, 1 / (iteration + 1))
            for name, values in metrics.items():
                value = values.detach().float().mean().item()
                means[name] = (1 - smoothing) * means.get(name, 0.0) + smoothing * value
            bar.set_postfix(means, refresh=False)
            progress.step = iteration + 1
            if after_iteration:
                after_iteration()
    return not stage.target_accuracy or stage.target_accuracy <= means.get("accuracy", 0.0)


def move_to_device(value: Any, device: torch.device) -> Any:
    """For a tensor, a Prompt or a Batch."""
    if isinstance(value, Prompt | Batch):
        return type(value)(*(move_to_device(item, device) for item in value))
    return value if value is None else value.to(device)


# 8. A demonstration -------------------------------------------------------------------------------
#
# To fork it, replace WORDS and `sample_chains`. A batch's `depth` must be at least the number of
# inferences that its answer needs. If the depth 1 stage stalls, try another `attention_bias`: a
# lower one, down to -0.75, if the sentences share more tokens with the question than they do here.

NAMES = "abcdefghijklmnopqrstuvwxyz"
WORDS = [*NAMES, "leads", "to", "or", "?"]
MAX_DEPTH = 6


def sample_chains(rng: np.random.Generator, depths: Sequence[int], batch_size: int = 32) -> Batch:
    """Two chains of names, of a length from `depths`. Which end does the root lead to?

    sentences      c leads to x,  k leads to c,  p leads to f,  d leads to p
    question       k leads to f or x ?
    full answer    x c k            the end of the chain, and then the path back to the root
    """
    leads, to, or_, question_mark = range(len(NAMES), len(WORDS))
    depth = int(rng.choice(depths))
    sentences = []
    questions = []
    paths = []
    for _ in range(batch_size):
        chain, other = rng.permutation(len(NAMES))[: 2 * (depth + 1)].reshape(2, -1).tolist()
        facts = [[c[i], leads, to, c[i + 1]] for c in (chain, other) for i in range(depth)]
        sentences.append(facts)  # with positions=0, the model cannot see their order
        first, second = sorted([chain[-1], other[-1]])
        questions.append([chain[0], leads, to, first, or_, second, question_mark])
        paths.append(chain[::-1])
    path = torch.tensor(paths)
    prompt = Prompt(torch.tensor(sentences), torch.tensor(questions), stops=path[:, -1:])
    answers = path[:, :1, None]  # only the first token is rewarded
    return Batch(prompt, answers, full_answer=path, depth=torch.full((batch_size,), depth))


def main(seed: int = 0) -> None:
    torch.manual_seed(seed)
    width = len(WORDS)  # a coordinate for each token
    config = Config(len(WORDS), width, budgets=(1, 2, 4, MAX_DEPTH), max_thoughts=MAX_DEPTH + 4)
    model = Noesis(config)
    optimizer = configure_optimizer(model)
    any_depth = partial(sample_chains, depths=range(1, MAX_DEPTH + 1))
    depth_1, depth_2, depth_3 = (partial(sample_chains, depths=[depth]) for depth in (1, 2, 3))
    head_loss = partial(reinforce_loss, weight=0.0)
    budget_loss = partial(policy_loss, step_price=0.002, round_price=0.002)
    stages = [
        # The head first learns to pick one of the question's two candidates, which scores 0.5.
        # Otherwise the loop is rewarded for copying them into its thoughts, and can stall there.
        Stage("candidates", depth_1, head_loss, 100, 0.02, target_accuracy=0.4),
        Stage("depth 1", depth_1, reinforce_loss, 200, 0.02, target_accuracy=0.8),
        Stage("depth 2", depth_2, reinforce_loss, 200, 0.02, target_accuracy=0.8),
        Stage("depth 3", depth_3, reinforce_loss, 200, 0.02, target_accuracy=0.8),
        Stage("any depth", any_depth, reinforce_loss, 150, 0.02),
        Stage("paths", any_depth, answer_loss, 100, 0.04),
        Stage("verifier", any_depth, verifier_loss, 150, 0.03),
        Stage("budget policy", any_depth, budget_loss, 50, 0.03),
    ]
    for stage in stages:
        if not train(model, optimizer, stage, seed):
            raise RuntimeError(f"stage '{stage.name}' stalled; try another seed or attention_bias")

    rng = np.random.default_rng(list(b"held out"))
    batches = [any_depth(rng) for _ in range(40)]
    results = [check_tokens(model.solve(batch.prompt).answers, batch.answers) for batch in batches]
    show_solution(model, sample_chains(rng, [4], batch_size=1).prompt)
    print(f"{torch.cat(results).float().mean():.1%} of held-out questions answered correctly")


def show_solution(model: Noesis, prompt: Prompt) -> None:
    def format_tokens(tokens: Tensor) -> str:
        return " ".join(WORDS[token] for token in tokens if token != PAD)

    solution = model.solve(prompt)
    print("\nsentences ", ", ".join(sorted(map(format_tokens, prompt.sentences[0]))))
    print("question  ", format_tokens(prompt.question[0]))
    for k, scores in enumerate(model.readout(solution.thoughts[0]), 1):
        print(f"thought {k:<2}", format_tokens(torch.where(scores > 0)[0]))
    print("answer    ", format_tokens(solution.answers[0]))
    print(f"confidence {solution.confidence[0]:.3f}\n")


if __name__ == "__main__":
    main()
