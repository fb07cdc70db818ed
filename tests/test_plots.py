"""The plot of a search, and the training curves."""

from itertools import combinations, pairwise
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from noesis_tools import plots


@pytest.fixture
def figures(monkeypatch):
    """Collects figures in place of saving them."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    return figures


@pytest.mark.parametrize(
    ("suffix", "magic"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_names_are_not_parsed_as_math_or_markup(suffix, magic):
    """Catches a crash on `$`, and a control character in the file."""
    path = Path(f"search.{suffix}")
    u = "$\\bad{$"
    v = "<\x1b[2J"
    plots.plot_search(path, u + v, {(u, v), (v, v)}, u, [v], [{u}, {u, v}], [u, v])
    assert path.read_bytes().startswith(magic)
    assert plots.format_label(v) == "<\\x1b[2J"


@pytest.mark.parametrize("prefix", ["depot_on_the_north_", "W" * 300], ids=["long", "very long"])
def test_long_names_stay_distinct_and_do_not_overlap(prefix, figures):
    """Catches truncation of the end that differs, and boxes of a fixed size."""
    names = [f"{prefix}{index}" for index in range(6)]
    edges = {*pairwise(names[:3]), (names[0], names[3]), (names[4], names[5])}
    plots.plot_search("unused", " ".join(names), edges, names[0], [], [set(names[:4])], [])
    assert len(set(map(plots.format_label, names))) == len(names)
    boxes = [text.get_window_extent() for text in figures[0].texts[: len(names)]]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(figures[0].bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_a_node_is_numbered_with_the_first_thought_that_holds_it(figures):
    """Catches the last such thought in its place."""
    node_sets = [{"p"}, {"p"}, {"p", "q"}, {"q"}]
    plots.plot_search("unused", "Title", {("p", "q"), ("q", "r")}, "p", [], node_sets, [])
    texts = sorted(figures[0].texts, key=lambda text: text.get_position())
    assert [text.get_text() for text in texts if len(text.get_text()) == 1] == list("0p2qr")


def test_only_the_edges_of_the_path_are_highlighted(figures):
    """Catches a highlighted reverse edge."""
    edges = {("p", "q"), ("q", "p"), ("p", "r")}
    plots.plot_search("unused", "Title", edges, "p", [], [], ["p", "q"])
    arrows = figures[0].findobj(FancyArrowPatch)
    assert sorted(arrow.get_linewidth() for arrow in arrows) == [0.7, 0.7, 2]


def test_the_curves_show_validation_accuracy_by_cumulative_iteration(figures):
    """Catches stages that are drawn over each other."""
    signals = [{"stage": stage, "step": 10, "validation accuracy": 0.5} for stage in "ab"]
    plots.render_curves({"phase": {"signals": signals}})
    (ax,) = (ax for ax in figures[0].axes if ax.get_ylabel() == "validation accuracy")
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[10, 0.5]], [[20, 0.5]]]
