"""Observes a run: records its metrics, validates it, saves it, and reports how it ended."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from noesis import Stage
from noesis_tools import checkpoint
from noesis_tools.checkpoint import Run
from noesis_tools.console import format_table, warn

SAVE_INTERVAL = 2.0  # seconds
RECORD_INTERVAL = 10  # iterations
VALIDATION_INTERVAL = 100  # iterations
VALIDATION_COUNT = 100  # questions, for the curve
MIN_ACCURACY = 0.9  # on validation questions; a run that ends below this warns


def get_phase(stage: Stage) -> str:
    return stage.name.split()[0]


@dataclass
class Monitor:
    run: Run
    path: Path | None = None  # where to save the run. With None, it is neither saved nor validated
    last_save_time: float = field(default_factory=time.monotonic)
    last_record_time: float = field(default_factory=time.monotonic)

    def record_iteration(self, stage: Stage, optimizer: torch.optim.Optimizer) -> None:
        run = self.run
        record = run.metrics.setdefault(get_phase(stage), {"seconds": 0.0, "signals": []})
        now = time.monotonic()
        record["seconds"] += now - self.last_record_time
        self.last_record_time = now
        is_last = run.step == stage.max_iters
        if is_last or run.step % RECORD_INTERVAL == 0:
            record["signals"].append({"stage": stage.name, "step": run.step} | run.means)
        if self.path and (is_last or run.step % VALIDATION_INTERVAL == 0):
            results = run.task.measure(run.model, adaptive=False, count=VALIDATION_COUNT)
            if accuracies := [result["accuracy"] for result in results.values()]:
                record["signals"][-1]["validation accuracy"] = sum(accuracies) / len(accuracies)
        if self.path and now - self.last_save_time > SAVE_INTERVAL:
            run.optimisers = [optimizer.state_dict()]
            checkpoint.save(run, self.path)
            self.last_save_time = now

    def complete_stage(self, stage: Stage, later_stages: list[Stage]) -> None:
        """If `stage` ends its phase, also measure the model."""
        run = self.run
        if run.means.get("spread") == 0:
            warn(f"every advantage was 0 in stage '{stage.name}': all rollouts got equal rewards")
        if self.path and get_phase(stage) not in map(get_phase, later_stages):
            adaptive = stage.name == "finish policy"
            run.metrics[get_phase(stage)]["results"] = run.task.measure(run.model, adaptive)
        run.stages.append(stage.name)
        run.step = 0
        run.means = {}


def print_report(run: Run) -> None:
    """A table of the validation results after each phase, and a warning if the last are poor."""
    results = {
        phase: record["results"] for phase, record in run.metrics.items() if record.get("results")
    }
    if not results:
        warn("the model was not validated: that needs a stage to train, and items with answers")
        return
    final = list(results.values())[-1]
    rows = [["accuracy after", *final]]
    for phase, columns in results.items():
        rows.append([phase, *(f"{cell['accuracy']:.1%}" for cell in columns.values())])
    for name, format_spec in (("valid_paths", ".1%"), ("mean_thoughts", ".1f")):
        if cells := [format(cell[name], format_spec) for cell in final.values() if name in cell]:
            rows.append([f"  {name.replace('_', ' ')}", *cells])
    print(f"\n{format_table(rows)}")

    accuracy = min(cell["accuracy"] for cell in final.values())
    signals = [signal for record in run.metrics.values() for signal in record["signals"]]
    training = [signal["accuracy"] for signal in signals if "accuracy" in signal]
    if accuracy < MIN_ACCURACY:
        message = f"validation accuracy is only {accuracy:.1%}"
        if training and training[-1] > max(MIN_ACCURACY, accuracy + 0.1):
            warn(f"{message}, and training accuracy {training[-1]:.1%}: the model is overfitting")
        else:
            warn(f"{message}: the model has not learned the task")
