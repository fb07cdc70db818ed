"""Each optimized path against a naive one, and the contracts of `solve` and of the losses."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import VOCABULARY, create_random_batch, create_random_model
from torch.testing import assert_close

import graphs
import noesis
from noesis import PAD, Prompt, summarize, think


def think_naively(model, context, num_thoughts, edit=lambda k, h: h):
    """h_0 .. h_K, with no KV cache."""
    trajectory = context.start
    for k in range(1, num_thoughts + 1):
        logits, _ = model.loop(trajectory, context.memory)
        trajectory = torch.cat([trajectory, edit(k, logits[:, -1].sigmoid())[:, None]], dim=1)
    return trajectory


def set_tau_to_quantile(model, prompt, quantile):
    _, _, confidence = model.trace(prompt, model.config.max_thoughts)
    model.config = replace(model.config, tau=confidence.quantile(quantile).item())


def test_encoder_attention_equals_torchs():
    """Catches a missing scale, and attention to padding."""
    layer = create_random_model().encoder.layer
    reference = torch.nn.TransformerEncoderLayer(4, 1, 8, 0.0, batch_first=True, norm_first=True)
    reference.self_attn.in_proj_weight = layer.qkv.weight
    reference.self_attn.in_proj_bias = layer.qkv.bias
    reference.self_attn.out_proj = layer.output
    reference.linear1, _, reference.linear2 = layer.mlp
    x = torch.randn(2, 3, 4).double()
    is_padding = torch.tensor([[False, False, True], [False, False, False]])
    assert_close(layer(x, is_padding), reference.double()(x, src_key_padding_mask=is_padding))


@pytest.mark.parametrize(("vocabulary", "length"), [(1, 1), (3, 4), (2, 60), (50_000, 9)])
def test_find_unique_rows_equals_torch_unique(vocabulary, length):
    """Catches integer overflow and collisions, which would merge different sentences."""
    torch.manual_seed(0)
    tokens = torch.randint(PAD, vocabulary, (20, length)).repeat(6, 1)
    tokens[torch.arange(60), torch.randint(length, (60,))] = PAD  # near duplicates
    rows, indices = noesis.find_unique_rows(tokens)
    assert torch.equal(rows[indices], tokens)
    assert len(rows) == len(tokens.unique(dim=0))


def test_pooling_is_a_gated_sum_of_embeddings():
    """Catches mixed-up heads or sentences, and padding that is read as token 0."""
    model = create_random_model()
    tokens = create_random_batch(3).prompt.sentences
    sentences = model.encoder(tokens)
    pooling = model.loop.blocks[0].cross_attention.key
    pooling.positions.weight.data.zero_()
    gates = pooling.gate(sentences.features[sentences.indices]).sigmoid()
    embeddings = model.embedding()[tokens] * (tokens != PAD)[..., None]
    expected = torch.einsum("btwh,btwd->bhtd", gates, embeddings)
    assert_close(pooling(sentences, model.embedding()), expected)


def test_think_equals_a_naive_loop_and_recompute_means():
    """Catches a cache that loses a thought or a position, a mask that shows later thoughts, and
    rollouts that read another question's memory."""
    model = create_random_model()
    context = model.encode(create_random_batch(3).prompt)
    trajectory = think(model, context, 6, num_rollouts=2)
    assert_close(trajectory, think_naively(model, context, 6).repeat_interleave(2, dim=0))
    assert_close(trajectory[:, 1:], noesis.recompute_means(model, context, trajectory))


@pytest.mark.parametrize("num_rollouts", [1, 3])
def test_decode_equals_teacher_forcing_and_ends_at_a_stop_token(num_rollouts):
    """Catches positions that differ from training, mixed-up rows, and tokens after a stop token."""
    model = create_random_model(3)
    prompt = create_random_batch(40).prompt
    context = model.encode(prompt)
    summary = summarize(think(model, context, 2, 1.0, num_rollouts))[:, -1]
    stops = model.decode(context, summary, prompt.stops * 0 + VOCABULARY)[::num_rollouts]
    stops = stops.gather(1, torch.arange(40)[:, None] % 5)  # so that the answers' lengths differ
    answers = model.decode(context, summary, stops)
    is_stop = answers == stops.repeat_interleave(num_rollouts, dim=0)
    has_stopped = is_stop.cumsum(1) > is_stop.long()
    assert len(has_stopped.sum(1).unique()) > 2
    expected = model.head(context, summary, answers).argmax(-1)
    assert torch.equal(answers, expected.masked_fill(has_stopped, PAD))


@pytest.mark.parametrize(("retry", "quantile"), [(1, 0.4), (2, 0.4), (3, 0.8)])
def test_batched_solve_equals_a_naive_loop_over_questions(retry, quantile):
    """Catches rows mixed up as finished ones are dropped, a retry of the wrong length, and a last
    round that max_thoughts truncates and the verifier never sees."""
    model = create_random_model(1, retry=retry)
    prompt = create_random_batch(12).prompt
    model.policy.forward = lambda context: torch.eye(3).repeat(4, 1)  # every budget occurs
    set_tau_to_quantile(model, prompt, quantile)
    solution = model.solve(prompt)
    assert len(solution.rounds.unique()) > 1
    for row, budget in enumerate(model.config.budgets * 4):
        single = Prompt(*(x[row : row + 1] for x in prompt))
        context = model.encode(single)
        trajectory = think_naively(model, context, 8)
        confidence = model.trace(single, 8)[2][0]
        k = budget
        rounds = 1
        while confidence[k - 1] < model.config.tau and k < 8:
            k = min(k + retry, 8)
            rounds += 1
        answer = model.decode(context, summarize(trajectory)[:, k], single.stops)[0]
        thoughts = F.pad(trajectory[0, 1 : k + 1], (0, 0, 0, solution.thoughts.shape[1] - k))
        expected = answer, thoughts, budget, k, rounds, confidence[k - 1]
        assert_close([x[row] for x in solution], list(map(torch.as_tensor, expected)))


def test_the_loop_continues_from_an_edited_thought():
    """Catches an edit that is off by one, or that reaches the result but not the next pass."""
    model = create_random_model()
    prompt = create_random_batch(3).prompt

    def invert_second_thought(k, h):
        return 1 - h if k == 2 else h

    expected = think_naively(model, model.encode(prompt), 4, invert_second_thought)[:, 1:]
    assert_close(model.solve(prompt, 4, edit=invert_second_thought).thoughts, expected)


@pytest.mark.parametrize("positions", [0, 4])
def test_padding_changes_nothing_and_order_matters_only_with_positions(positions):
    """Catches attention to padding, and positions that are counted from the padded end."""
    model = create_random_model(positions=positions)
    prompt = create_random_batch(6).prompt
    expected = model.solve(prompt)
    sentences = F.pad(prompt.sentences, (0, 2, 0, 3), value=PAD)
    question = F.pad(prompt.question, (0, 2), value=PAD)
    assert_close(model.solve(Prompt(sentences, question, prompt.stops)), expected)
    for module in model.modules():
        if isinstance(module, noesis.CrossAttention):
            module.recency_slope.data.zero_()  # its initial value
    swapped = prompt._replace(sentences=prompt.sentences[:, [1, 0, 2]])
    thoughts = [model.solve(x, 3).thoughts for x in (prompt, swapped)]
    assert torch.allclose(*thoughts) == (positions == 0)


@pytest.mark.parametrize("num_thoughts", [0, 1, 2])
def test_a_cot_step_is_predicted_from_the_steps_before_it(num_thoughts):
    """Catches a step that is an input to its own prediction, and detached thoughts."""
    model = create_random_model(sigma=0.0, positive_weight=3.0)
    batch = create_random_batch(3)
    context = model.encode(batch.prompt)
    inputs = think_naively(model, context, num_thoughts)
    losses = []
    for step in batch.cot_steps[:, num_thoughts:].unbind(1):
        logits = model.loop(inputs, context.memory)[0][:, -1] @ context.embedding.T
        targets = F.one_hot(step[:, 0], VOCABULARY).double()
        losses.append(
            VOCABULARY * F.binary_cross_entropy_with_logits(logits, targets, 1 + 2 * targets)
        )
        pooled = model.step_pooling(model.encoder(step[:, None]), context.embedding)[:, 0]
        inputs = torch.cat([inputs, 2 * pooled], dim=1)
    pair = noesis.cot_loss(model, batch, num_thoughts)["loss"], torch.stack(losses).mean()
    assert_close(*pair)
    assert_close(*(torch.autograd.grad(loss, model.loop.log_gain) for loss in pair))


def test_rehearsal_adds_the_loss_of_an_earlier_stage():
    """Catches a rehearsal of the current stage, and an ignored weight."""
    model = create_random_model(sigma=0.0)
    batch = create_random_batch(3)
    earlier, current = (noesis.cot_loss(model, batch, k)["loss"] for k in (0, 1))
    assert_close(noesis.cot_loss(model, batch, 1, rehearsal=0.3)["loss"], current + 0.3 * earlier)


@pytest.mark.parametrize("retry", [1, 3])
def test_the_policys_expected_reward_equals_a_simulation_with_solve(retry):
    """Catches a price with the wrong sign, and an off-by-one in the backward recursion."""
    model = create_random_model(1, retry=retry, max_thoughts=6)
    batch = create_random_batch(30)
    set_tau_to_quantile(model, batch.prompt, 0.5)
    metrics = noesis.policy_loss(model, batch, step_price=0.03, round_price=0.1)
    probabilities = model.policy(model.encode(batch.prompt)).softmax(-1)
    expected = 0
    for index, logits in enumerate(torch.eye(3)):
        model.policy.forward = lambda context, logits=logits: logits.expand(30, -1)
        solution = model.solve(batch.prompt)
        is_correct = noesis.check_tokens(solution.answers, batch.answers)
        costs = 0.03 * solution.num_thoughts.double() + 0.1 * solution.rounds.double()
        expected += (probabilities[:, index] * (is_correct.double() - costs)).mean()
    assert_close(metrics["reward"].mean(), expected, rtol=0, atol=1e-6)
    entropy_bonus = -metrics["loss"] - expected
    assert 0 < entropy_bonus < 0.03 * np.log(3)


HEAD = {"head", "embedding", "question_encoder"}
LOOP = {"loop", "embedding", "encoder", "question_encoder", "start", "start_pooling"}


@pytest.mark.parametrize(
    ("compute_loss", "expected"),
    [
        (partial(noesis.reinforce_loss, weight=0), HEAD),
        (noesis.reinforce_loss, HEAD | LOOP | {"log_sigma"}),
        (partial(noesis.cot_loss, num_thoughts=1), LOOP | {"step_pooling"}),
        (partial(noesis.answer_loss, train_loop=True), HEAD | LOOP),
        (noesis.answer_loss, {"head"}),
        (noesis.verifier_loss, {"verifier"}),
        (partial(noesis.policy_loss, step_price=0.01, round_price=0.01), {"policy"}),
    ],
)
def test_each_loss_trains_only_its_own_modules(compute_loss, expected):
    """Catches a missing or an extra detach."""
    model = create_random_model(learn_sigma=True)
    compute_loss(model, create_random_batch(3))["loss"].backward()
    trained = {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None}
    assert trained == expected


def test_a_nearly_full_thought_is_not_verified_as_a_converged_one(shipped):
    """Catches a verifier that accepts `no` once most nodes are found, one hop from the target."""
    edges = np.array([edge for v in range(2, 60) for edge in ((0, v), (v, 1))])
    ids = graphs.sample_ids(np.random.default_rng(0), 50, shipped.task.nodes)
    questions = graphs.stack([edges] * 50, [(0, 1, PAD)] * 50).rename(ids)
    outcome = graphs.evaluate(shipped.model, questions, num_thoughts=1)
    assert (~outcome.is_correct & (outcome.confidence >= shipped.model.config.tau)).mean() < 0.1


def test_solve_supports_bfloat16_and_returns_ordinary_tensors(shipped):
    """Catches a hard-coded dtype, and inference tensors, on which a probe cannot be trained."""
    questions = shipped.task.generate(np.random.default_rng(0), np.full(20, 3))
    assert (
        graphs.evaluate(copy.deepcopy(shipped.model).bfloat16(), questions).is_correct.mean() > 0.8
    )
    prompt = graphs.embed(questions, shipped.model.config)
    solution = shipped.model.solve(prompt)
    with torch.autocast("cpu", torch.bfloat16):
        answers = shipped.model.solve(prompt).answers
    assert (answers[:, 0] == solution.answers[:, 0]).sum() > 16
    assert not solution.thoughts.is_inference()


def test_solve_rejects_arguments_out_of_range():
    """Catches a negative token that is read as token 0, and a K that is silently clamped."""
    model = create_random_model()
    prompt = create_random_batch(2).prompt
    for token in (-2, VOCABULARY):
        with pytest.raises(ValueError, match="token ids"):
            model.solve(prompt._replace(question=torch.full_like(prompt.question, token)))
    with pytest.raises(ValueError, match="needs a question"):
        model.solve(Prompt(*(x[:0] for x in prompt)))
    for num_thoughts in (-1, 9):
        with pytest.raises(ValueError, match="0 to 8"):
            model.solve(prompt, num_thoughts)
