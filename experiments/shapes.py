"""Families of graphs that the generator is not designed to produce, for `accuracy.py`."""

from collections.abc import Callable

import numpy as np

import graphs
from graphs import UNREACHABLE, Graphs, Questions

Edges = list[tuple[int, int]]


def sample_tree(rng: np.random.Generator, n: int) -> Edges:
    window = rng.choice([3, 8, n])  # the largest difference between a node and its parent
    return [(int(rng.integers(max(0, v - window), v)), v) for v in range(1, n)]


def sample_grid(rng: np.random.Generator, n: int) -> Edges:
    width = int(rng.integers(2, int(n**0.5) + 1))
    right = [(v, v + 1) for v in range(n - 1) if (v + 1) % width]
    return right + [(v, v + width) for v in range(n - width)]


def sample_cyclic_graph(rng: np.random.Generator, n: int) -> Edges:
    return [(u, v) for u, v in rng.integers(n, size=(int(n * rng.uniform(1, 2.5)), 2)).tolist()]


def sample_dense_dag(rng: np.random.Generator, n: int) -> Edges:
    n = max(8, n // 2)
    density = min(rng.uniform(0.3, 0.8), 8 / n)
    return [(u, v) for v in range(n) for u in range(v) if rng.random() < density]


def sample_hub_graph(rng: np.random.Generator, n: int) -> Edges:
    """Nearly every edge goes into or out of one of a few nodes."""
    count = int(rng.integers(1, 5))
    spokes = [(int(rng.integers(count)), v) for v in range(count, n)]
    spokes = [edge if rng.random() < 0.6 else (edge[1], edge[0]) for edge in spokes]
    return spokes + sample_cyclic_graph(rng, n)[: n // 2]


def sample_dependency_graph(rng: np.random.Generator, n: int) -> Edges:
    """Preferential attachment: each new package depends on a few older ones."""
    edges: Edges = []
    for package in range(1, n):
        pool = list(range(package)) + [needed for _, needed in edges]
        edges += [(package, int(needed)) for needed in rng.choice(pool, rng.integers(1, 4))]
    return edges


def sample_small_world(rng: np.random.Generator, n: int) -> Edges:
    """A line with short hops forward, and a few long ones in any direction."""
    near = [(v, v + hop) for hop in (1, 2) for v in range(n - hop) if rng.random() < 0.8]
    return near + sample_cyclic_graph(rng, n)[: n // 16]


def sample_layered_graph(rng: np.random.Generator, n: int) -> Edges:
    """A layered DAG with sparse edges between consecutive layers."""
    width = int(rng.integers(2, max(3, n // 4)))
    pairs = ((u, v) for u in range(n) for v in range(n) if v // width == u // width + 1)
    return [pair for pair in pairs if rng.random() < 1.8 / width]


FAMILIES = [sample_tree, sample_grid, sample_cyclic_graph, sample_dense_dag, sample_hub_graph]
FAMILIES += [sample_dependency_graph, sample_small_world, sample_layered_graph]


def sample_questions(
    family: Callable[[np.random.Generator, int], Edges],
    task: Graphs,
    rng: np.random.Generator,
    count: int,
) -> Questions:
    """Graphs within the task's limits. The root, depth and negative candidate are uniform."""
    all_edges: list[np.ndarray] = []
    queries: list[tuple[int, int, int]] = []
    while len(queries) < count:
        n = int(rng.integers(max(8, task.nodes // 4), task.nodes + 1))
        ids = rng.permutation(task.nodes)
        edges = ids[np.array(sorted({(u, v) for u, v in family(rng, n) if u != v}), int)]
        if not 0 < len(edges) <= task.edges:
            continue
        nodes = np.unique(edges)
        root = rng.choice(nodes)
        question = graphs.stack([edges], [(root, root, root)])
        hops = graphs.compute_distances(question, task.nodes)[0, nodes]
        depths = np.unique(hops[(hops > 0) & (hops <= task.depth)])
        if len(depths) > 1 and (hops == UNREACHABLE).any():
            target = rng.choice(nodes[hops == rng.choice(depths)])
            all_edges.append(edges)
            queries.append((root, target, rng.choice(nodes[hops == UNREACHABLE])))
    return graphs.stack(all_edges, queries)


def build_extremes(task: Graphs, rng: np.random.Generator, count: int) -> dict[str, Questions]:
    """The largest hubs, each renamed `count` times. The root is 0, the target 1, the negative 2."""
    rest = range(5, task.nodes - 1)
    chain = [(0, 3), (3, 4), (4, 1)]
    kinds = {
        "negative with many children": chain + [(2, v) for v in rest],
        "negative with many 2-cycles": chain + [e for v in rest for e in ((2, v), (v, 2))],
        "many paths to the target": [(3, 2)] + [e for v in rest for e in ((0, v), (v, 1))],
        "target with many unreachable parents": chain + [(2, 5)] + [(v, 1) for v in rest],
    }
    ids = graphs.sample_ids(rng, count, task.nodes)
    return {
        name: graphs.stack([np.array(edges)] * count, [(0, 1, 2)] * count).rename(ids)
        for name, edges in kinds.items()
    }
