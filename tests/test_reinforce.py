"""REINFORCE through continuous thoughts, checked one claim at a time.

A thought is a sample, h = mu + sigma * eps. To raise E[reward] with no gradient of the reward, move
the weights along E[advantage * grad log p(h)]. That needs the correct density and derivative, noise
that has that density, and a baseline that adds no bias. The later tests check the whole estimator.
"""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import (
    GRAPH_FLAGS,
    build_step_flags,
    create_random_batch,
    create_random_model,
    run_training,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Normal
from torch.testing import assert_close

import noesis
import train_graph
from graphs import Graphs
from noesis import PAD, Stage, compute_rloo_advantages, gaussian_log_prob, reinforce_loss

SEEDS = st.integers(0, 10**6)


def differentiate_numerically(function, step=1e-6):
    """The derivative of function(t) at t = 0, by central finite differences."""
    return (function(step) - function(-step)) / (2 * step)


# The parts ----------------------------------------------------------------------------------------


@given(SEEDS, st.integers(1, 9), st.floats(0.05, 3))
def test_the_density_and_its_three_derivatives(seed, width, sigma):
    """Catches a missing normalizer, and confusion about what is held fixed."""
    torch.manual_seed(seed)
    mu, eps, direction = torch.randn(3, width, dtype=torch.float64)
    sigma = torch.tensor(sigma, dtype=torch.float64, requires_grad=True)
    h = (mu + sigma * eps).detach()
    assert_close(gaussian_log_prob(h, mu, sigma), Normal(mu, sigma).log_prob(h).sum())

    def check_derivative(function, formula):
        t = torch.zeros((), dtype=torch.float64, requires_grad=True)
        assert_close(torch.autograd.grad(function(t), t)[0], formula)
        assert_close(differentiate_numerically(function), formula, rtol=1e-5, atol=1e-5)

    # The two scores: the sample h stays where it was drawn.
    mu_score = eps / sigma
    sigma_score = (eps @ eps - width) / sigma
    check_derivative(
        lambda t: gaussian_log_prob(h, mu + t * direction, sigma), mu_score @ direction
    )
    check_derivative(lambda t: gaussian_log_prob(h, mu, sigma + t), sigma_score)
    # If h moves with sigma, only the normalizer remains, whatever the sample was.
    check_derivative(
        lambda t: gaussian_log_prob(mu + (sigma + t) * eps, mu, sigma + t), -width / sigma
    )


def test_the_noise_has_the_variance_that_the_density_assumes():
    """Catches noise of another scale. With 36,000 samples, 2% is over 5 standard errors."""
    model = create_random_model(sigma=0.3)
    context = model.encode(create_random_batch(2).prompt)
    trajectory = noesis.think(model, context, 3, model.sigma, num_rollouts=1000)
    noise = trajectory[:, 1:] - noesis.recompute_means(model, context, trajectory)
    assert noise.std().item() == pytest.approx(0.3, rel=0.02)
    assert abs(noise.mean()) < 0.01


def test_a_rollout_is_not_part_of_its_own_baseline():
    """Catches the plain group mean, which shrinks every advantage, and a missing detach."""
    advantages = compute_rloo_advantages(torch.tensor([[1.0, 0.0, 0.5]], requires_grad=True))
    assert advantages.tolist() == [[0.75, -0.75, 0.0]]
    assert not advantages.requires_grad


def test_either_of_two_correct_answers_is_rewarded():
    """Catches a reward for only the first correct answer, and PAD counted as token 0."""
    model = create_random_model()
    batch = create_random_batch(3)._replace(answers=torch.tensor([[[1, 2]]] * 3))
    for token, expected in [(1, 1.0), (2, 1.0), (3, 0.0)]:
        model.head.bias.data.fill_(0)[token] = 100  # the head always answers `token`
        metrics = reinforce_loss(model, batch)
        assert metrics["reward"].mean().item() == pytest.approx(expected)
        assert metrics["accuracy"].double().mean() == expected
    model.head.bias.data.fill_(0)[0] = 100
    one_answer = batch._replace(answers=torch.tensor([[[1, PAD]]] * 3))
    assert reinforce_loss(model, one_answer)["reward"].max() < 1e-9


# The whole estimator ------------------------------------------------------------------------------
#
# For samples h drawn with weights w0, importance sampling estimates the reward at other weights w:
#
#     J(w) = mean(p_w(h) / p_w0(h) * (reward - baseline))
#
# The gradient of J at w0 is the REINFORCE estimate on those samples. The equality is exact, so
# finite differences of J can check the loss with no tolerance for sampling noise.

NUM_ROLLOUTS = 3
PARAMETER_PREFIXES = (
    "loop",
    "encoder",
    "question_encoder",
    "start",
    "embedding",
    "head",
    "log_sigma",
)


def compute_naive_log_density(model, prompt, trajectory):
    """log p(h_1 .. h_K), one thought at a time, with no KV cache and torch's own density."""
    context = model.encode(prompt)
    inputs = context.start
    log_density = 0
    for h in trajectory[:, 1:].unbind(1):
        logits, _ = model.loop(inputs, context.memory)
        log_density += Normal(logits[:, -1].sigmoid(), model.sigma).log_prob(h).sum(-1)
        inputs = torch.cat([inputs, h[:, None]], dim=1)
    return log_density


def compute_answer_log_prob(model, prompt, trajectory, tokens):
    logits = model.head(model.encode(prompt), noesis.summarize(trajectory)[:, -1], tokens)
    return -F.cross_entropy(logits.mT, tokens, ignore_index=PAD, reduction="none").sum(1)


def subtract_baseline(rewards):
    """[N] -> [N]: subtract the mean reward of the same question's other rollouts."""
    is_other = 1 - torch.eye(NUM_ROLLOUTS, dtype=rewards.dtype)
    return rewards - (rewards.view(-1, NUM_ROLLOUTS) @ is_other).flatten() / (NUM_ROLLOUTS - 1)


def sample_training_loss(model, batch, reward):
    """The loss of training's last REINFORCE stage, and the trajectories that it sampled."""
    recipe = train_graph.Recipe(reinforce_steps=1, reinforce_weight=1.0, rollouts=NUM_ROLLOUTS)
    stages = train_graph.build_stages(Graphs(), recipe, reward)
    stage = [stage for stage in stages if stage.name.startswith("reinforce")][-1]
    think = noesis.think
    trajectories = []

    def record_trajectory(*args):
        trajectories.append(think(*args))
        return trajectories[-1]

    with mock.patch.object(noesis, "think", record_trajectory):
        loss = stage.compute_loss(model, batch)["loss"]
    return loss, trajectories[0].detach()


def check_gradient(model, loss, compute_objective):
    """For each part of the model, -loss and the objective have the same directional derivative."""
    loss.backward()
    for prefix in PARAMETER_PREFIXES:
        parameters = [p for name, p in model.named_parameters() if name.startswith(prefix)]
        moves = [(p, p.detach().clone(), torch.randn_like(p)) for p in parameters]

        def move_and_evaluate(t, moves=moves):
            for parameter, original, direction in moves:
                parameter.copy_(original + t * direction)
            objective = compute_objective()
            for parameter, original, _ in moves:
                parameter.copy_(original)
            return objective.item()

        with torch.no_grad():
            expected = differentiate_numerically(move_and_evaluate, step=1e-7)
        actual = -sum(float((p.grad * d).sum()) for p, _, d in moves if p.grad is not None)
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-7), prefix


@pytest.mark.parametrize("samples_answer", [False, True], ids=["label", "black-box reward"])
@settings(max_examples=5)
@given(seed=SEEDS, depth=st.integers(3, 5))
def test_the_loss_has_the_gradient_of_the_importance_weighted_reward(samples_answer, seed, depth):
    """Catches a thought left out of the density, a detached sigma, encoder or h_0, a sample that
    is not detached, a wrong sign or scale, and advantages paired with the wrong rollouts."""
    model = create_random_model(seed, learn_sigma=True, max_answer=2)
    batch = create_random_batch(2)._replace(depth=torch.full((2,), depth))
    prompt = noesis.Prompt(*(x.repeat_interleave(NUM_ROLLOUTS, dim=0) for x in batch.prompt))
    tokens = batch.full_answer.repeat_interleave(NUM_ROLLOUTS, dim=0)
    rewards = torch.rand(len(tokens), dtype=torch.float64)

    def record_answers(batch, answers):
        nonlocal tokens
        tokens = answers.flatten(0, 1)
        return rewards.view(-1, NUM_ROLLOUTS)

    loss, trajectory = sample_training_loss(
        model, batch, record_answers if samples_answer else None
    )
    assert trajectory.shape[1] > depth

    def compute_log_probs():
        thoughts = compute_naive_log_density(model, prompt, trajectory)
        return thoughts, compute_answer_log_prob(model, prompt, trajectory, tokens)

    with torch.no_grad():
        initial_thoughts, initial_answer = compute_log_probs()
    advantages = subtract_baseline(rewards if samples_answer else initial_answer.exp())

    def compute_objective():
        thoughts, answer = compute_log_probs()
        weights = (thoughts - initial_thoughts).exp()
        if samples_answer:  # the answer is one more action
            return (weights * (answer - initial_answer).exp() * advantages).mean()
        return (weights * advantages).mean() + answer.mean()  # the head has its own cross-entropy

    check_gradient(model, loss, compute_objective)


# Training with it ---------------------------------------------------------------------------------


def train_on_chains(seed=0):
    """Accuracy after the demonstration's first two stages. Choosing either candidate gets 50%."""
    torch.manual_seed(seed)
    model = noesis.Noesis(noesis.Config(len(noesis.WORDS), width=32, max_answer=1))
    optimizer = noesis.configure_optimizer(model)
    sample_batch = partial(noesis.sample_chains, depths=[1])
    head_loss = partial(reinforce_loss, weight=0.0)
    noesis.train(model, optimizer, Stage("head", sample_batch, head_loss, 100, 0.02, 0.4), seed)
    noesis.train(
        model, optimizer, Stage("loop", sample_batch, reinforce_loss, 100, 0.02, 0.95), seed
    )
    batch = sample_batch(np.random.default_rng(seed), batch_size=500)
    answers = model.solve(batch.prompt, num_thoughts=1).answers
    return noesis.check_tokens(answers, batch.answers).float().mean()


def test_reinforce_raises_accuracy_and_shuffled_advantages_do_not(monkeypatch):
    """Catches a loop that does not learn, or that learns from something besides the score term."""

    def shuffle_advantages(rewards):
        advantages = compute_rloo_advantages(rewards)
        return advantages.gather(1, torch.rand_like(advantages).argsort(1))

    assert train_on_chains() > 0.85
    monkeypatch.setattr(noesis, "compute_rloo_advantages", shuffle_advantages)
    assert train_on_chains() < 0.65


@pytest.mark.usefixtures("skip_slow_output")
@pytest.mark.parametrize(
    ("flags", "is_learned"),
    [
        (["--learn-sigma", *build_step_flags(reinforce=2)], True),
        (["--no-learn-sigma", *build_step_flags(reinforce=2)], False),
        (["--learn-sigma", *build_step_flags(1), "--reinforce-weight=0"], False),
    ],
)
def test_only_the_score_term_trains_sigma(flags, is_learned):
    """Catches backpropagation into sigma in Coconut's phase, which collapses it to 0."""
    model = run_training(*GRAPH_FLAGS, "--sigma=0.2", "--no-deepen", *flags).model
    assert (model.log_sigma != torch.tensor(0.2).log()) == is_learned
