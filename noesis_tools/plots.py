"""Plots of one search and of a training run. Import this lazily: matplotlib is slow to load."""

import math
import re
import textwrap
from collections import Counter
from io import BytesIO
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.patches import FancyArrowPatch, Rectangle

from noesis_tools.console import escape_text

HIGHLIGHT_COLOR = "#d95f02"
DEFAULT_COLOR = "#8c8c8c"
FALLBACK_FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Arial Unicode MS", "Noto Sans")
LABEL_WIDTH = 12  # characters
LABEL_LINE_COUNT = 4
ARROW_STYLE: Any = {"arrowstyle": "-|>", "mutation_scale": 10, "shrinkA": 0, "shrinkB": 0}
INDEX_STYLE: Any = {"size": 8, "weight": "bold", "color": "#08306b", "va": "bottom"}
LEGEND = (
    "Number and shade: the first thought that holds the node. Orange: candidates, checked path."
)


def format_label(name: str) -> str:
    """Wrap `name`. A long one is truncated in the middle, since names tend to differ at an end."""
    name = escape_text(name)
    half_length = LABEL_WIDTH * LABEL_LINE_COUNT // 2
    if len(name) > 2 * half_length:
        name = f"{name[: half_length - 1]}…{name[-half_length:]}"
    lines = re.findall(rf".{{1,{LABEL_WIDTH}}}(?:$|(?<=[ _/-]))|.{{{LABEL_WIDTH}}}", name)
    return "\n".join(lines)


def compute_layout(edges: set[tuple[str, str]], root: str) -> dict[str, tuple[int, int]]:
    """Each node's column (its BFS depth) and row. Unreachable nodes go below the reachable ones."""
    nodes = {node for edge in edges for node in edge}
    destinations = {v for u, v in edges if u != v}
    sorted_edges = sorted(edges)
    cells: dict[str, tuple[int, int]] = {}
    next_row: Counter[int] = Counter()  # for each column
    for source in [root, *sorted(nodes, key=lambda node: (node in destinations, node))]:
        frontier = [] if source in cells else [source]
        column = 0
        while frontier:
            for node in frontier:
                cells[node] = column, next_row[column]
                next_row[column] += 1
            children = (v for node in frontier for u, v in sorted_edges if u == node)
            frontier = [v for v in dict.fromkeys(children) if v not in cells]
            column += 1
        if source == root:
            next_row = Counter(dict.fromkeys(range(len(nodes)), max(next_row.values())))
    return cells


def draw_node(
    figure: Figure, center: np.ndarray, size: np.ndarray, fill: Any, border: tuple[str, int]
) -> None:
    """`center` and `size` are in inches. `border` is a color and a line width."""
    color, line_width = border
    box = Rectangle(tuple(center - size / 2), *size, transform=figure.dpi_scale_trans)
    box.set(facecolor=fill, edgecolor=color, linewidth=line_width, zorder=2)
    figure.add_artist(box)


def draw_edge(
    figure: Figure,
    source: np.ndarray,
    destination: np.ndarray,
    column_offset: int,
    box_width: float,
    is_on_path: bool,
) -> None:
    """An arrow between the sides of two boxes, given their centers. It is straight only if it
    leads to the next column, so that it crosses few boxes."""
    to_side = np.array([box_width / 2, 0])
    tail = source + to_side if column_offset >= 0 else source - to_side
    head = destination - to_side if column_offset > 0 else destination + to_side
    curvature = 0.0 if column_offset == 1 else 0.5 / max(1, math.dist(tail, head))
    if column_offset == 0 and destination[1] < source[1]:
        curvature = -curvature
    arrow = FancyArrowPatch(tuple(tail), tuple(head), **ARROW_STYLE)
    arrow.set(connectionstyle=f"arc3,rad={curvature:f}", transform=figure.dpi_scale_trans)
    if is_on_path:
        arrow.set(color=HIGHLIGHT_COLOR, linewidth=2, zorder=1.5)
    else:
        arrow.set(color=DEFAULT_COLOR, linewidth=0.7, zorder=0.2)
    figure.add_artist(arrow)


def plot_search(
    output_path: Path,
    title: str,
    edges: set[tuple[str, str]],
    root: str,
    candidates: list[str],
    node_sets: list[set[str]],
    checked_path: list[str],
) -> None:
    """`node_sets[k]` is the readout of thought k. `checked_path` can be empty."""
    fonts = ["DejaVu Sans", *(font for font in FALLBACK_FONTS if font in get_font_names())]
    style: Any = {"text.parse_math": False, "font.family": fonts, "font.size": 9}
    cells = compute_layout(edges, root)
    first_thought: dict[str, int] = {}
    for k, nodes in enumerate(node_sets):
        for node in nodes:
            first_thought.setdefault(node, k)
    max_first_thought = max([1, *first_thought.values()])
    title_lines = textwrap.wrap(escape_text(title), 75, max_lines=4, placeholder="…")
    borders = {root: ("black", 2)} | dict.fromkeys(candidates, (HIGHLIGHT_COLOR, 2))

    with matplotlib.rc_context(style):
        figure = Figure(dpi=100)
        inches = figure.dpi_scale_trans
        labels = {node: figure.text(0, 0, format_label(node)) for node in cells}

        # Every box has the size of the largest label. All lengths are in inches.
        renderer = FigureCanvasAgg(figure).get_renderer()
        label_sizes = [label.get_window_extent(renderer).size for label in labels.values()]
        box_size = np.max(label_sizes, axis=0) / figure.dpi + (0.25, 0.12)
        last_cell = np.max(list(cells.values()), axis=0)
        column_gap = 0.5 + 0.02 * last_cell[1]  # edges that span many rows need a wider gap
        cell_size = box_size + (column_gap, 0.18)
        grid_width, grid_height = (last_cell + 1) * cell_size
        top = grid_height + 0.3 + cell_size[1] / 2
        figure.set_size_inches(max(grid_width, 7), top + 0.1 + 0.2 * len(title_lines))

        centers = {}
        for node, (column, row) in cells.items():
            center = (0, top) + cell_size * (column + 0.5, -row - 0.8)
            centers[node] = center
            labels[node].set(position=center, transform=inches, ha="center", va="center")
            fill: Any = "white"
            if node in first_thought:
                k = first_thought[node]
                fill = matplotlib.colormaps["Blues"](0.15 + 0.35 * k / max_first_thought)
                left, upper = center + box_size * (-0.5, 0.5)
                figure.text(left + 0.05, upper, str(k), transform=inches, **INDEX_STYLE)
            draw_node(figure, center, box_size, fill, borders.get(node, (DEFAULT_COLOR, 1)))
        for u, v in sorted(edges):
            if u != v:
                column_offset = cells[v][0] - cells[u][0]
                is_on_path = (u, v) in pairwise(checked_path)
                draw_edge(figure, centers[u], centers[v], column_offset, box_size[0], is_on_path)
        figure.text(0.3, top, "\n".join(title_lines), transform=inches, va="bottom", size=11)
        figure.text(0.3, 0.08, LEGEND, transform=inches, size=8, color="#555555")
        figure.savefig(output_path)


def render_curves(metrics: dict[str, Any]) -> bytes:
    """A PNG of a run's running means, by iteration. Each stage has its own color."""
    figure = Figure((10, 7), layout="constrained")
    names = "loss", "reward", "accuracy", "validation accuracy"
    axes = figure.subplots(len(names), sharex=True)
    signals = [signal for record in metrics.values() for signal in record["signals"]]
    offset = 0
    for index, (stage, group) in enumerate(groupby(signals, lambda signal: signal["stage"])):
        points = list(group)
        color = matplotlib.colormaps["tab20"](index % 20)
        for name, ax in zip(names, axes, strict=True):
            iterations = [offset + point["step"] for point in points if name in point]
            values = [point[name] for point in points if name in point]
            ax.plot(iterations, values, ".-", color=color, label=stage if ax is axes[0] else None)
            ax.set(ylabel=name, ylim=(0, 1.05) if "accuracy" in name else None)
        offset += points[-1]["step"]
    axes[0].autoscale()
    axes[1].autoscale()
    axes[-1].set(xlabel="iteration")
    if signals:
        figure.legend(loc="outside right upper", fontsize=8, frameon=False)
    buffer = BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
