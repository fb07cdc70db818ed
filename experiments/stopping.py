"""When should the loop stop? Each rule on the default model, at mixed depths and batch size 256.

The seconds include encoding and path decoding. `solve` always calls the verifier at least once.
"""

from argparse import Namespace
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphs
from experiments import runner
from experiments.runner import Result
from noesis import Context, Noesis

FIXED = {"K = 4": 4, "K = 8": 8, "K = 16": 16}
VARIANTS = *FIXED, "policy", "verifier", "both", "oracle", "policy, voting", "both, voting"
VOTE_COUNT = 5


class OraclePolicy(nn.Module):
    def __init__(self, depths: Tensor) -> None:
        super().__init__()
        self.logits = F.one_hot(depths - 1)

    def forward(self, context: Context) -> Tensor:
        return self.logits


class Oracle(Noesis):
    """K is each question's true depth, for one batch."""

    def __init__(self, model: Noesis, depths: Tensor) -> None:
        super().__init__(model.config)
        self.load_state_dict(model.state_dict())
        self.set_submodule("policy", OraclePolicy(depths), strict=True)
        self.config = replace(model.config, tau=0.0, budgets=tuple(range(1, int(depths.max()) + 1)))


def build_model(name: str, model: Noesis, depths: np.ndarray) -> Noesis:
    if name == "oracle":
        return Oracle(model, torch.from_numpy(depths))
    if name == "verifier":
        return runner.copy_model(model, budgets=(1,) * len(model.config.budgets))
    return runner.copy_model(model, tau=0.0) if name.startswith("policy") else model


def measure(name: str, seed: int, args: Namespace) -> Result:
    run = runner.load_default_run(seed, args)
    task = runner.get_graphs(run)
    config = run.model.config
    num_thoughts = min(FIXED[name], config.max_thoughts) if name in FIXED else None
    sigmas = [config.sigma] * VOTE_COUNT if name.endswith("voting") else [0.0]
    rng = np.random.default_rng(list(b"stopping"))
    torch.manual_seed(seed)
    rows = []
    for _ in range(1 if args.tiny else 8):
        depths = graphs.sample_mixed_depths(rng, runner.get_count(args, 256), task.depth)
        questions = task.generate(rng, depths)
        model = build_model(name, run.model, depths)
        prompt = graphs.embed(questions, config)
        start_time = runner.read_clock()
        solutions = [model.solve(prompt, num_thoughts, sigma) for sigma in sigmas]
        seconds = runner.read_clock() - start_time
        answers = torch.stack([solution.answers[:, 0] for solution in solutions]).mode(0).values
        accuracy = 100 * (answers.numpy() == questions.target).mean()
        thoughts = sum(solution.num_thoughts.numpy().mean() for solution in solutions)
        calls = sum(solution.rounds.numpy().mean() for solution in solutions)
        rows.append([accuracy, thoughts, calls, seconds])
    result = dict(zip(["accuracy", "thoughts", "verifier calls"], np.mean(rows, 0), strict=False))
    return result | {"seconds per batch": np.median(rows, 0)[-1]}


def main(argv: list[str] | None = None) -> dict[str, list[Result]]:
    args = runner.build_parser(__doc__).parse_args(argv)
    return runner.run_variants("stopping", measure, VARIANTS, args)


if __name__ == "__main__":
    main()
