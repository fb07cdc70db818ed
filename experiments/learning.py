"""How are thoughts learned? REINFORCE, its controls, and other methods, all tested at K = depth."""

import math
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import noesis
from experiments import runner
from experiments.runner import Result
from noesis import Batch, Metrics, Noesis
from noesis_tools.checkpoint import Run
from noesis_tools.flags import Flags

CONTROLS = "no score term", "shuffled advantages", "random gradient"
COCONUT: Flags = {"coconut_steps": 800, "reinforce_steps": 0}
VARIANTS: dict[str, Flags] = {
    "REINFORCE": {},
    "no score term": {"restart": False, "reinforce_weight": 0.0},
    "shuffled advantages": {"restart": False},
    "random gradient": {"restart": False},
    "checker": {},
    "pathwise": {},
    "Coconut": COCONUT,
    "CODI": COCONUT | {"written_steps": 0},
    "estimators": {},
}


def compute_score_terms(
    model: Noesis, batch: Batch, num_rollouts: int
) -> tuple[Tensor, Tensor, Metrics]:
    """The parts of `noesis.reinforce_loss`: advantages and log p, [N], and the head's metrics."""
    context = model.encode(batch.prompt)
    with torch.no_grad():
        trajectory = noesis.think(model, context, int(batch.depth.max()), model.sigma, num_rollouts)
    rewards, metrics = noesis.compute_rewards(model, batch, context, trajectory, None)
    mu = noesis.recompute_means(model, context, trajectory)
    log_prob = noesis.gaussian_log_prob(trajectory[:, 1:], mu, model.sigma).sum(1)
    return noesis.compute_rloo_advantages(rewards).flatten(), log_prob, metrics


def shuffled_loss(model: Noesis, batch: Batch, num_rollouts: int) -> Metrics:
    advantages, log_prob, metrics = compute_score_terms(model, batch, num_rollouts)
    shuffled = advantages[torch.randperm(len(advantages))]
    return metrics | {"loss": metrics["loss"] - (shuffled * log_prob).mean()}


def random_gradient_loss(model: Noesis, batch: Batch, num_rollouts: int) -> Metrics:
    """In each parameter tensor, Gaussian noise with the RMS of the score term's gradient."""
    advantages, log_prob, metrics = compute_score_terms(model, batch, num_rollouts)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    score_term = (advantages * log_prob).mean()
    gradients = torch.autograd.grad(score_term, parameters, retain_graph=True, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            noise = torch.randn_like(gradient) * gradient.square().mean().sqrt()
            metrics["loss"] = metrics["loss"] + (noise * parameter).sum()
    return metrics


def pathwise_loss(model: Noesis, batch: Batch, num_rollouts: int) -> Metrics:
    """The same expected gradient as REINFORCE, by backpropagation through the noisy thoughts."""
    context = model.encode(batch.prompt)
    trajectory = noesis.think(model, context, int(batch.depth.max()), model.sigma, num_rollouts)
    sample = trajectory.detach().requires_grad_()  # the head's own loss must not train the loop
    rewards, metrics = noesis.compute_rewards(model, batch, context, sample, None)
    (reward_gradient,) = torch.autograd.grad(rewards.mean(), sample, retain_graph=True)
    return metrics | {"loss": metrics["loss"] - (reward_gradient * trajectory).sum()}


def codi_loss(model: Noesis, batch: Batch) -> Metrics:
    """Shen et al., 2025: one model answers from written steps (the teacher) and from thoughts (the
    student). An L1 loss moves the student's last state toward the teacher's."""
    assert batch.cot_steps is not None
    context = model.encode(batch.prompt)
    steps = model.step_pooling(model.encoder(batch.cot_steps), context.embedding)[:, 0]
    logits, _ = model.loop(torch.cat([context.start, 2 * steps[:, :-1]], dim=1), context.memory)
    teacher = noesis.gather_at_indices(logits.sigmoid(), batch.depth - 1)  # before the last step
    trajectory = noesis.think(model, context, int(batch.depth.max()), model.config.sigma)
    student = noesis.gather_at_indices(trajectory, batch.depth)
    target = teacher.detach()  # distillation trains only the student
    loss = noesis.cot_loss(model, batch, 0)["loss"] + F.l1_loss(student, target) / target.std()
    query = model.head.embed_question(context)
    for state in (teacher, student):
        logits = model.head.predict_first_token(state, query, context.embedding)
        loss = loss + F.cross_entropy(logits, batch.full_answer[:, 0])
    return {"loss": loss}


def check_first_token(batch: Batch, tokens: Tensor) -> Tensor:
    """[B, G]: a reward of 1 or 0."""
    return (tokens[..., :1] == batch.answers[:, :1]).any(-1).float()


LOSSES = {
    "shuffled advantages": shuffled_loss,
    "random gradient": random_gradient_loss,
    "pathwise": pathwise_loss,
}


def compare_estimators(run: Run, depth: int, sample_count: int) -> Result:
    """Both estimators on the same weights and batch. The variance is summed over the parameters
    of the loop and its encoder. "discrepancy" is the squared distance between the two mean
    gradients over its expectation if both are unbiased, so it should be near 1."""
    model = run.model
    parameters = [*model.loop.parameters(), *model.encoder.parameters()]
    batch = run.task.sample_batch(np.random.default_rng(0), run.recipe["reinforce_batch"], depth)
    saved_bytes = {}

    def record_storage(tensor: Tensor) -> Tensor:
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    result: Result = {}
    means = []
    total_variance = 0.0
    for name, loss in (("REINFORCE", noesis.reinforce_loss), ("pathwise", pathwise_loss)):
        saved_bytes.clear()
        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
            loss(model, batch, run.recipe["rollouts"])
        samples = []
        start_time = runner.read_clock()
        for _ in range(sample_count):
            model.zero_grad()
            loss(model, batch, run.recipe["rollouts"])["loss"].backward()
            samples.append(torch.cat([p.grad.flatten() for p in parameters if p.grad is not None]))
        variance = float(torch.stack(samples).var(0).sum())
        total_variance += variance
        row = {
            "seconds per iteration": (runner.read_clock() - start_time) / sample_count,
            "gradient variance": variance,
            "saved MB": sum(saved_bytes.values()) / 1e6,
        }
        result |= runner.name_row(f"{name}, K = {depth}", row)
        means.append(torch.stack(samples).mean(0))
    discrepancy = (means[0] - means[1]).square().sum() * sample_count / total_variance
    return result | {f"K = {depth}/discrepancy": discrepancy}


def measure(name: str, seed: int, args: Namespace) -> Result:
    run = runner.create_run(seed, args, **VARIANTS[name])
    reward = check_first_token if name == "checker" else None
    if reward:  # only the first token is sampled
        run.model = runner.copy_model(run.model, max_answer=1)
    task = runner.get_graphs(run)
    stages = runner.build_stages(run, reward=reward)
    if name == "estimators":  # in mid-training, where the reward has not saturated
        runner.train(run, stages[:4], args)
        sample_count = 2 if args.tiny else 24
        shallow = compare_estimators(run, min(4, task.depth // 2), sample_count)
        return shallow | compare_estimators(run, task.depth, sample_count)
    for index, stage in enumerate(stages):
        if name in LOSSES and runner.is_depth_stage(stage):
            loss = partial(LOSSES[name], num_rollouts=run.recipe["rollouts"])
            stage = stage._replace(compute_loss=loss)
        if name in CONTROLS and stage.target_accuracy:  # every stage runs to max_iters
            stage = stage._replace(target_accuracy=math.inf)
        if reward and index > 2 and stage.target_accuracy:
            # From depth 3, a quarter of the answers are `no`, which a sampling head stops trying.
            stage = stage._replace(target_accuracy=0.75 * stage.target_accuracy)
        if name == "CODI":
            data = partial(task.sample_cot_batch, batch_size=run.recipe["batch"], min_steps=1)
            stage = stage._replace(sample_batch=data, compute_loss=codi_loss)
        stages[index] = stage

    def evaluate(depth: int, count: int) -> float:
        questions = runner.generate_questions(task, depth, runner.get_count(args, count))
        return runner.measure_accuracy(run.model, questions, depth)

    evaluate_curve = partial(evaluate, 12, 200) if name in ("REINFORCE", *CONTROLS) else None
    costs = runner.train(run, stages, args, evaluate=evaluate_curve)
    return {f"depth {depth}": evaluate(depth, 500) for depth in (4, 12, 16)} | costs


def plot_curves(results: dict[str, list[Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    control = max(CONTROLS, key=lambda name: np.mean([r["depth 12"] for r in results[name]]))
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, color in (("REINFORCE", "tab:blue"), (control, "tab:orange")):
        lines = [axes.plot(*np.transpose(r["curve"]), color=color)[0] for r in results[name]]
        lines[0].set_label(name if name != control else f"strongest control: {name}")
    axes.set(xlabel="training seconds on one core", ylabel="accuracy at depth 12 (%)")
    axes.set(xlim=(0, None), ylim=(-2, 102))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, title="one line per seed", loc="lower right")
    figure.savefig(path, dpi=150)


def main(argv: list[str] | None = None) -> dict[str, list[Result]]:
    args = runner.build_parser(__doc__).parse_args(argv)
    results = runner.run_variants("learning", measure, VARIANTS, args)
    if results.keys() >= {"REINFORCE", *CONTROLS}:
        directory = runner.get_directory(args) if args.tiny else Path("docs")
        plot_curves(results, directory / "reinforce.png")
    return results


if __name__ == "__main__":
    main()
