"""Train NOESIS from scratch, on graph reachability or on your own text."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

import torch

import noesis
from graphs import Graphs
from noesis import Batch, Metrics, Noesis, Reward, Stage
from noesis_tools import checkpoint, launch, output_directory, rewards
from noesis_tools.checkpoint import Run, Task
from noesis_tools.console import report_errors, warn
from noesis_tools.flags import Flags, build_settings, parse_flags
from noesis_tools.monitor import Monitor, print_report
from noesis_tools.texts import Generator, Texts


@dataclass(frozen=True)
class Recipe:
    """In `--*-steps`, a step is one training iteration, and 0 skips the stage."""

    seed: Annotated[int, "fixes the initial weights, the batches and the noise"] = 0
    dense_multiplier: Annotated[float, "scales the learning rate of per-token weights"] = 2e-4

    # Phase 1, coconut: the curriculum of Hao et al., for data with a chain of thought.
    coconut_steps: Annotated[int, "with thoughts only; 0 skips the whole curriculum"] = 0
    written_steps: Annotated[int, "at most, with no thoughts; 0 learns from answers alone"] = 800
    stage_steps: Annotated[int, "at most, in a stage that adds a thought; 5 times in the last"] = 80
    learned: Annotated[float, "the CoT accuracy that ends one of those stages"] = 0.985
    rehearse: Annotated[bool, "add an earlier stage's loss to each later one"] = True
    batch: Annotated[int, "batch size of the curriculum; 32 for text of over 4 steps"] = 64
    written_rate: Annotated[float, "learning rate with no thoughts"] = 0.01
    coconut_rate: Annotated[float, "learning rate of the rest of the curriculum"] = 0.01

    # Phase 2, reinforce: the loop learns from a reward.
    reinforce_steps: Annotated[int, "at full depth, and at most at each lower depth"] = 200
    reinforce_batch: Annotated[int, "batch size of REINFORCE"] = 32
    reinforce_rate: Annotated[float, "learning rate of REINFORCE"] = 0.02
    reinforce_weight: Annotated[float, "weight of the thoughts' score term; 0 is the control"] = 1.0
    rollouts: Annotated[int, "G, rollouts of each question"] = 8
    deepen: Annotated[bool, "raise the depth in stages, from 1"] = True
    restart: Annotated[bool, "if such a stage stalls, start again from new weights"] = True

    # Phase 3, finish: with the loop frozen, the answer head, the verifier and the budget policy.
    finish_steps: Annotated[int, "for the answer head"] = 200
    finish_rate: Annotated[float, "learning rate of the answer head"] = 0.04
    finish_batch: Annotated[int, "batch size of this phase"] = 32
    control_steps: Annotated[int, "for the verifier; the policy gets a quarter as many"] = 200
    control_rate: Annotated[float, "learning rate of the verifier and the policy"] = 0.03
    step_price: Annotated[float, "lambda, the reward lost for each thought"] = 0.002
    round_price: Annotated[float, "the reward lost for each verifier call"] = 0.001


QUICK: Flags = {"nodes": 32, "edges": 64, "depth": 8}
QUICK |= {"reinforce_steps": 120, "finish_steps": 100, "control_steps": 120}
# Text needs a larger model with positions, and dense weights that learn what each word means.
TEXT: Flags = {"layers": 2, "heads": 4, "expansion": 2, "encoder_width": 32, "positions": 64}
TEXT |= {"sigma": 0.05, "attention_bias": -0.75, "dense_multiplier": 0.2}
TEXT |= {"tau": 0.99, "positive_weight": 1.0, "coconut_steps": 600, "deepen": False}
TEXT |= {"reinforce_steps": 0, "reinforce_rate": 0.005, "finish_steps": 0, "finish_rate": 0.005}
MAX_RESTARTS = 3
REHEARSAL_WEIGHT = 0.3


def build_stages(task: Task, recipe: Recipe, reward: Reward | None = None) -> list[Stage]:
    """The whole run. The first word of a stage's name is its phase."""
    stages = []

    def add_stage(name: str, *settings: Any) -> None:
        stages.append(Stage(name, *settings))

    loss: Callable[[Noesis, Batch], Metrics]
    if recipe.coconut_steps:
        rehearsal = REHEARSAL_WEIGHT if recipe.rehearse and recipe.written_steps else 0.0
        for k in range(task.cot_depth if recipe.written_steps else 0):
            data = partial(task.sample_cot_batch, batch_size=recipe.batch, min_steps=k + 1)
            loss = partial(noesis.cot_loss, num_thoughts=k, rehearsal=rehearsal)
            max_iters = recipe.stage_steps if k else recipe.written_steps
            if 0 < k == task.cot_depth - 1:  # the first stage in which no step is an input
                max_iters *= 5
            rate = recipe.coconut_rate if k else recipe.written_rate
            add_stage(f"coconut {k}", data, loss, max_iters, rate, recipe.learned)
        data = partial(task.sample_batch, batch_size=recipe.batch, depth=task.cot_depth)
        loss = partial(noesis.answer_loss, train_loop=True, rehearsal=rehearsal)
        add_stage("coconut answers", data, loss, recipe.coconut_steps, recipe.coconut_rate)

    data = partial(task.sample_batch, batch_size=recipe.reinforce_batch)
    head_loss = partial(
        noesis.reinforce_loss, num_rollouts=recipe.rollouts, weight=0, reward=reward
    )
    loss = partial(head_loss, weight=recipe.reinforce_weight)
    schedule = recipe.reinforce_steps, recipe.reinforce_rate
    if recipe.deepen:
        # The head first learns to pick a candidate. Otherwise the loop is rewarded for copying the
        # candidates into its thoughts, and can stall there.
        add_stage("reinforce candidates", partial(data, depth=1), head_loss, *schedule, 0.4)
        for depth in (1, 2, 3, 4, 8, 16):
            if depth < task.depth:
                add_stage(f"reinforce {depth}", partial(data, depth=depth), loss, *schedule, 0.8)
    add_stage(f"reinforce {task.depth}", data, loss, *schedule)

    data = partial(task.sample_batch, batch_size=recipe.finish_batch)
    add_stage("finish answers", data, noesis.answer_loss, recipe.finish_steps, recipe.finish_rate)
    # On questions that the loop has memorized, the verifier would learn to be always confident.
    data = partial(task.sample_held_out_batch, batch_size=recipe.finish_batch)
    loss = partial(noesis.verifier_loss, reward=reward)
    add_stage("finish verifier", data, loss, recipe.control_steps, recipe.control_rate)
    loss = partial(
        noesis.policy_loss,
        step_price=recipe.step_price,
        round_price=recipe.round_price,
        reward=reward,
    )
    add_stage("finish policy", data, loss, math.ceil(recipe.control_steps / 4), recipe.control_rate)
    return [stage for stage in stages if stage.max_iters]


def train(run: Run, stages: list[Stage], monitor: Monitor) -> None:
    """Train the `stages` that `run` has not completed."""
    model = run.model
    recipe = build_settings(Recipe, run.recipe, exact=True)
    optimizer = noesis.configure_optimizer(model, recipe.dense_multiplier)
    for state in run.optimisers:
        optimizer.load_state_dict(state)
    while pending := [stage for stage in stages if stage.name not in run.stages]:
        stage = pending[0]
        record = partial(monitor.record_iteration, stage, optimizer)
        reached_target = noesis.train(model, optimizer, stage, recipe.seed, run, record)
        monitor.complete_stage(stage, pending[1:])
        restarts = run.notes.get("restarts", 0)
        is_stalled = not reached_target and stage.name.startswith("reinforce")
        if is_stalled and recipe.restart and restarts < MAX_RESTARTS:
            warn(f"stage '{stage.name}' stalled; restarting from new weights")
            run.notes["restarts"] = restarts + 1
            run.stages.clear()
            optimizer.state.clear()
            torch.manual_seed(recipe.seed + 2**16 * (restarts + 1))
            model.load_state_dict(type(model)(model.config).state_dict())


def choose_sizes(task: Task) -> Flags:
    """The defaults that follow from the task."""
    vocabulary = len(task.words)
    width = 8 * math.ceil(vocabulary / 8)  # a coordinate for each token
    limits = {"max_thoughts": max(32, 2 * task.depth), "max_answer": max(32, 2 * task.depth)}
    if isinstance(task, Texts):  # with spare coordinates, for what is not a word
        width = max(64, width + 8) if vocabulary <= 256 else 128
        limits = {"max_thoughts": task.depth + 1, "max_answer": task.max_answer_length + 4}
    budgets = {min(round(2 ** (i / 2)), task.depth) for i in range(2 * task.depth.bit_length() + 1)}
    return {"vocabulary": vocabulary, "width": width, "budgets": tuple(sorted(budgets))} | limits


def create_run(
    flags: Flags, task: Task, model_type: type[Noesis] = Noesis, source: Run | None = None
) -> Run:
    """A new run, from random weights or from those of `source`. Flags override every default."""
    defaults = choose_sizes(task)
    if isinstance(task, Texts):
        defaults |= TEXT | ({"reinforce_steps": 300} if "reward" in flags else {})
        if task.depth > 4:  # the cost of an iteration grows with the number of thoughts
            defaults["batch"] = 32
    elif "quick" in flags:
        defaults |= QUICK
    if source:
        defaults |= launch.inherit_settings(source, defaults, flags) | {"deepen": False}
    if source or "reward" in flags:  # a reward need not agree with the accuracy that detects stalls
        defaults["restart"] = False
    settings = defaults | flags
    if "reward" in flags:  # training on the given answers would undo what the reward taught
        settings["finish_steps"] = 0
    settings = launch.fit_settings(settings, task)
    config = build_settings(model_type.config_type, settings)
    recipe = asdict(build_settings(Recipe, settings))
    launch.check_settings(config, recipe, task)
    torch.manual_seed(recipe["seed"])
    model = model_type(config)
    if source:
        launch.inherit_weights(model, source.model)
    elif isinstance(task, Texts) and not recipe["coconut_steps"]:
        # A reward must find answers by sampling, and this head would sample only question words.
        torch.nn.init.zeros_(model.head.query.scale)
    return Run(model, task, recipe)


def main(
    argv: list[str] | None = None,
    generator: Generator | None = None,
    reward: rewards.TextReward | None = None,
    model_type: type[Noesis] = Noesis,
) -> Run:
    """Run the command, and return the finished run. docs/forking.md explains the arguments."""
    flags = parse_flags(argv, __doc__, [Graphs, model_type.config_type, Recipe], TEXT)
    flags |= {name: f for name, f in (("generator", generator), ("reward", reward)) if f}
    device = launch.choose_device(flags.get("device", "auto"))
    with rewards.load_reward(flags.get("reward")) as reward, output_directory.lock(flags) as path:
        if "resume" in flags:
            run = launch.resume_run(path, flags, model_type)
        else:
            source = launch.load_trainable(flags["from"], model_type) if "from" in flags else None
            task = launch.create_task((QUICK if "quick" in flags else {}), flags, source)
            run = create_run(flags, task, model_type, source)
            run.notes |= launch.describe_sources(flags)
        if not run.finished:
            size = sum(parameter.numel() for parameter in run.model.to(device).parameters())
            print(f"Training {size:,} parameters on {device}. If stopped, add --resume to go on.")
            recipe = build_settings(Recipe, run.recipe, exact=True)
            token_reward = rewards.adapt_reward(reward, run.task) if reward else None
            checkpoint.save(run, path)
            train(run, build_stages(run.task, recipe, token_reward), Monitor(run, path))
            run.model.cpu()
            output_directory.publish(run, path.parent)
    print_report(run)
    return run


def run_command() -> None:
    torch.set_flush_denormal(True)  # saturated sigmoids make denormals, which some CPUs are slow on
    with report_errors():
        main()


if __name__ == "__main__":
    run_command()
