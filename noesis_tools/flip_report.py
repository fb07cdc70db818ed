"""A flip study as text, and as a plot."""

from pathlib import Path

import numpy as np

from flips import KINDS, NULL_HYPOTHESIS, Estimate
from noesis_tools.console import as_input_error, escape_text, format_table

RATE_LABELS = {
    "flip_rate_before_last": "flip rate before the last step",
    "flip_rate_into_last": "flip rate into the last step",
    "two_flips_or_more": "two flips or more",
    "cui_ye_event": "Cui and Ye's event",
}
KIND_COLORS = "#8c8c8c", "#cfe3f5", "#1f6fb2", "#e08214"


def format_estimate(estimate: Estimate, spec: str = ".1%") -> str:
    if estimate is None:
        return "n/a"
    value, low, high = estimate
    return f"{value:{spec}} [{low:{spec}}, {high:{spec}}]"


def get_groups(study: dict) -> dict[str, dict]:
    """The flip summaries of the candidates and of each baseline pair."""
    return {"candidates": study} | study.get("baselines", {})


def format_groups(groups: dict[str, dict]) -> str:
    summaries = groups.values()
    gated_counts = [summary["gated_changes"] for summary in summaries]
    rows = [
        ["", *groups],
        ["flips", *(summary["leader_changes"] for summary in summaries)],
        ["flips that pass the gate", *("n/a" if n is None else n for n in gated_counts)],
    ]
    for key, label in RATE_LABELS.items():
        rows.append([label, *(format_estimate(summary[key]) for summary in summaries)])
    for kind in KINDS:
        rows.append([kind, *(format_estimate(summary["kinds"].get(kind)) for summary in summaries)])
    return format_table(rows)


def format_details(study: dict) -> str:
    floors = ["n/a" if floor is None else f"{floor:.2g}" for floor in study["noise_floor_by_step"]]
    lines = [
        f"The final leader is correct in {format_estimate(study['accuracy'])}.",
        f"The whole set of flips recurs in a repeat in {format_estimate(study['flips_recur'])}.",
        f"Noise floors, up to the last step: {', '.join(floors)}.",
    ]
    for name, baseline in study.get("baselines", {}).items():
        difference = format_estimate(baseline["reversal_difference"])
        lines.append(f"Reversal rate, candidates minus {name}, paired by question: {difference}.")
    for key, title in ("z_scores", "z-score at the last thought"), ("frontier", "Mean readout"):
        if key in study:
            lines.append(f"{title}:")
            lines += [f"  {name}: {format_estimate(e, '.1f')}" for name, e in study[key].items()]
    return "\n".join(lines)


def format_verdict(study: dict) -> str:
    if study["gated_changes"] is None:
        return study["verdict"]
    lines = [
        f"Null hypothesis: {NULL_HYPOTHESIS}",
        "The control is the lead of one option at both steps, or of two options at one step.",
    ]
    for name, direction in study["directions"].items():
        fraction = format_estimate(direction["fraction"])
        label = name.replace("_", " ")
        lines.append(f"Reversals {label} options: {fraction}, p = {direction['p_value']:.2g}.")
    return "\n".join([*lines, study["verdict"]])


def format_report(result: dict) -> str:
    """`result` is one study, or {"models": studies, "agreement": comparisons}."""
    paragraphs = []
    for study in result.get("models", [result]):
        source = escape_text(study["source"])
        paragraphs.append(f"{source}: {study['questions']} questions, with 95% intervals.")
        paragraphs.append(format_groups(get_groups(study)))
        paragraphs.append(format_details(study))
        paragraphs.append(format_verdict(study))
    for entry in result.get("agreement", []):
        names = escape_text(" and ".join(entry["models"]))
        fraction = format_estimate(entry["fraction"])
        paragraphs.append(f"{names} have the same set of flips in {fraction} of questions.")
    return "\n\n".join(paragraphs)


def plot_flips(result: dict, path: Path) -> None:
    """One row per study: the flip rates, and the fraction of traces of each kind."""
    from matplotlib.figure import Figure  # slow to import, and only --plot needs it

    studies = result.get("models", [result])
    figure = Figure((10, 3.3 * len(studies)), layout="constrained")
    rows = figure.subplots(len(studies), 2, squeeze=False)
    for study, (rate_axes, kind_axes) in zip(studies, rows, strict=True):
        groups = get_groups(study)
        for index, (name, summary) in enumerate(groups.items()):
            value, low, high = np.array([summary[key] or [np.nan] * 3 for key in RATE_LABELS]).T
            positions = np.arange(len(value)) + 0.15 * index
            rate_axes.errorbar(
                value, positions, xerr=[value - low, high - value], fmt="o", label=name
            )
        rate_axes.set_yticks(range(len(RATE_LABELS)), RATE_LABELS.values())
        rate_axes.set_title(escape_text(study["source"])[-40:], parse_math=False)
        rate_axes.legend(fontsize=8, frameon=False)

        gated = {name: summary["kinds"] for name, summary in groups.items() if summary["kinds"]}
        left = np.zeros(len(gated))
        for kind, color in zip(KINDS, KIND_COLORS, strict=True):
            fractions = [kinds[kind][0] for kinds in gated.values()]
            kind_axes.barh(list(gated), fractions, left=left, color=color, label=kind)
            left += fractions
        kind_axes.set_xlabel("fraction of traces" if gated else "no noise floor: cannot gate")
        kind_axes.legend(fontsize=8, ncols=4, loc=(0, 1), frameon=False)
    with as_input_error(OSError):
        figure.savefig(path)
