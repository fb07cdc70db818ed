"""What does each part contribute? One change per row, at the --quick size and with no restarts."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphs
import noesis
from experiments import runner, shapes
from experiments.runner import Result
from noesis import Config, Memory, Noesis, Stage
from noesis_tools.checkpoint import Run
from noesis_tools.flags import Flags


@dataclass(frozen=True)
class AblatedConfig(Config):
    removed: str = ""  # a glob of parameter names; those parameters are fixed at 0
    replaced: tuple[str, Callable[[Config], nn.Module]] | None = None  # a submodule, and its class


class Ablated(Noesis):
    """A name that is not in the model is an error, so no variant silently equals the default."""

    config_type = AblatedConfig

    def __init__(self, config: AblatedConfig) -> None:
        super().__init__(config)
        removed = [p for name, p in self.named_parameters() if fnmatch(name, config.removed)]
        if config.removed and not removed:
            raise ValueError(f"removed={config.removed!r} matches no parameter")
        for parameter in removed:
            parameter.requires_grad_(False).zero_()
        if config.replaced:
            name, module_type = config.replaced
            module = module_type(config)
            module.load_state_dict(module.state_dict() | self.get_submodule(name).state_dict())
            self.set_submodule(name, module)


class RandomMatrices(Ablated):
    """With no identity terms, W needs a standard initialization."""

    def __init__(self, config: AblatedConfig) -> None:
        super().__init__(config)
        for module in self.modules():
            if isinstance(module, noesis.IdentityLinear):
                nn.init.normal_(module.weight, std=config.width**-0.5)


class RandomCodes(Noesis):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding.codes.copy_(F.normalize(torch.randn_like(self.embedding.codes)))


class Loop(noesis.Transformer):
    def __init__(self, config: Config) -> None:
        super().__init__(config, config.layers)


class PauseLoop(Loop):
    """Goyal et al., 2024: after h_0, every input is one learned vector, not the last thought."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.pause = noesis.create_zero_embedding(1, config.width)

    def forward(self, x: Tensor, memory: list[Memory], cache: Any = None) -> Any:
        is_start = (torch.arange(x.shape[1])[:, None] == 0) & (cache is None)
        return super().forward(x.where(is_start, self.pause.weight), memory, cache)


class WrittenLoop(Loop):
    """Trained as the default is. In eval mode, a pass writes at most one new token, and the next
    pass reads the set of tokens written so far. So it needs a pass per node, not per level."""

    def forward(self, x: Tensor, memory: list[Memory], cache: Any = None) -> Any:
        logits, cache = super().forward(x, memory, cache)
        if self.training:
            return logits, cache
        is_written = x > x.amax(-1, keepdim=True) / 2
        best = logits.masked_fill(is_written, noesis.MASKED_LOGIT).argmax(-1)
        is_written |= F.one_hot(best, x.shape[-1]).bool() & (logits > 0)
        return torch.where(is_written, 20.0, -20.0), cache


class NormalizedLoop(Loop):
    """The thought is the rectified state at unit L2 norm. `logit` inverts the caller's sigmoid."""

    def forward(self, x: Tensor, memory: list[Memory], cache: Any = None) -> Any:
        logits, cache = super().forward(x, memory, cache)
        state = logits / self.log_gain.exp() + self.threshold
        return F.normalize(state.relu(), dim=-1).logit(1e-6), cache


class SoftmaxAttention(noesis.CrossAttention):
    def compute_scores(self, x: Tensor, memory: Memory) -> Tensor:
        query = self.query(x).view(len(memory.keys), 1, -1, x.shape[-1])  # one head
        return 6 * (query @ memory.keys.mT + memory.bias)

    def compute_weights(self, x: Tensor, memory: Memory) -> Tensor:
        return self.compute_scores(x, memory).softmax(-1)


class SigmoidAttention(SoftmaxAttention):
    def compute_weights(self, x: Tensor, memory: Memory) -> Tensor:
        return (self.compute_scores(x, memory) - 3).sigmoid()  # the default is `hardsigmoid` here


class HeadWithoutMean(noesis.AnswerHead):
    def predict_next_tokens(self, tokens: Tensor, summary: Tensor, *args: Any, **kw: Any) -> Any:
        last, mean = summary.chunk(2, dim=-1)
        return super().predict_next_tokens(tokens, torch.cat([last, 0 * mean], -1), *args, **kw)


class VerifierWithoutDifference(noesis.Verifier):
    def forward(self, h: Tensor, previous: Tensor, query: Tensor, answer: Tensor) -> Tensor:
        return super().forward(h, h, query, answer)


ATTENTION = "loop.blocks.0.cross_attention"
VARIANTS: dict[str, Flags] = {
    "default": {},
    "untrained": {"reinforce_steps": 0},
    "no thoughts": {"max_thoughts": 1},
    "pause tokens": {"replaced": ("loop", PauseLoop)},
    "written search": {"replaced": ("loop", WrittenLoop)},
    "no identity": {"model_type": RandomMatrices, "removed": "*.scale", "dense_multiplier": 0.1},
    "random codes": {"model_type": RandomCodes},
    "no encoder layer": {"removed": "*encoder.layer.*"},
    "no position_from_end": {"removed": "*.position_from_end"},
    "softmax attention": {"replaced": (ATTENTION, SoftmaxAttention)},
    "normalized thought": {"replaced": ("loop", NormalizedLoop)},
    "no self-attention": {"removed": "loop.*.self_attention.*"},
    "no MLP": {"removed": "loop.*.mlp.*"},
    "dense_multiplier 0": {"dense_multiplier": 0.0},
    "dense_multiplier 1": {"dense_multiplier": 1.0},
    "encoder at full rate": {},
    "to depth 3": {},
    "to depth 3, no candidates stage": {},
    "to depth 3, attention bias from 0": {"attention_bias": 0.0},
    "64 nodes, sigmoid attention": {"replaced": (ATTENTION, SigmoidAttention)},
    "no depth curriculum": {},
    "no trajectory mean": {"replaced": ("head", HeadWithoutMean)},
    "no verifier difference": {"replaced": ("verifier", VerifierWithoutDifference)},
}
FINISHED = "default", "no trajectory mean", "no verifier difference"  # these run the finish phase


def select_stages(name: str, run: Run) -> list[Stage]:
    stages = runner.build_stages(run, finish=name in FINISHED)
    if name.startswith("to depth 3"):
        stages = [stage._replace(max_iters=120) for stage in stages[:4]]
        return list(filter(runner.is_depth_stage, stages)) if "candidates" in name else stages
    if name == "no depth curriculum":  # the last stage also gets the skipped stages' iterations
        head_stages = [stage for stage in stages if not runner.is_depth_stage(stage)]
        return [*head_stages, stages[-1]._replace(max_iters=3 * stages[-1].max_iters)]
    return stages


def train_variant(name: str, seed: int, args: Namespace) -> tuple[Run, Result]:
    flags: Flags = {"model_type": Ablated, "quick": True, "restart": False} | VARIANTS[name]
    if name.startswith(("to depth 3", "64 nodes")):  # these effects need the default size
        del flags["quick"]
    run = runner.create_run(seed, args, **flags)
    if name == "encoder at full rate":  # `train` restores parameter groups from `run.optimisers`
        optimizer = noesis.configure_optimizer(run.model, run.recipe["dense_multiplier"])
        weight = run.model.encoder.layer.qkv.weight
        (group,) = (group for group in optimizer.param_groups if weight in set(group["params"]))
        group["lr_multiplier"] = 1.0
        run.optimisers = [optimizer.state_dict()]
    costs = runner.train(run, select_stages(name, run), args)
    run.model.eval()
    return run, costs


def evaluate_run(run: Run, args: Namespace) -> Result:
    """K is the depth, unless the column names it. A hub's depth is at most 3."""
    task = runner.get_graphs(run)
    count = runner.get_count(args, 250)
    generate = partial(runner.generate_questions, task, count=count)
    evaluate = partial(runner.measure_accuracy, run.model)
    result = {f"depth {depth}": evaluate(generate(depth), depth) for depth in (1, 4, 8, 14)}
    for depth in (1, 4):
        result[f"depth {depth}, pairwise"] = evaluate(generate(depth), depth, pairwise=True)
    result["depth 8, K = 32"] = evaluate(generate(8), 32)
    result["skewed, depth 4"] = evaluate(generate(4, size=task.nodes, skewed_fraction=1.0), 4)
    hubs = shapes.build_extremes(task, np.random.default_rng(0), count // 4)
    result["worst hub, K = 4"] = min(evaluate(questions, 4) for questions in hubs.values())
    if "finish policy" in run.stages:
        questions = generate(0, count=4 * count, skewed_fraction=0.5, varied=True)
        outcome = graphs.evaluate(run.model, questions)
        result |= runner.name_row("adaptive K", runner.summarize_outcome(run.model, outcome))
    return result


def measure(name: str, seed: int, args: Namespace) -> Result:
    run, costs = train_variant(name, seed, args)
    if name.startswith("to depth 3"):
        questions = runner.generate_questions(
            runner.get_graphs(run), 3, runner.get_count(args, 250)
        )
        return {"stalled": int(runner.measure_accuracy(run.model, questions, 3) < 75)}
    return evaluate_run(run, args) | {key: costs[key] for key in ("iterations", "training seconds")}


def main(argv: list[str] | None = None) -> dict[str, list[Result]]:
    args = runner.build_parser(__doc__).parse_args(argv)
    seed_counts = {name: 12 for name in VARIANTS if name.startswith("to depth 3")}
    return runner.run_variants("ablations", measure, VARIANTS, args, seed_counts)


if __name__ == "__main__":
    main()
