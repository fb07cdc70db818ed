"""The task: generate a question about a graph, write it in ProsQA's English, and check an answer.

    question   Tom is a wug. Every wug is a fep. Every dax is a zib. Is Tom a fep or zib?
    answer     fep wug Tom      a candidate that the root reaches, and then the path back
    CoT steps  wug, fep         the path from the root; used only by Coconut's curriculum

`Is Tom a zib?` has one candidate. If the root reaches none, the answer is `no`. Node v is token v,
drawn anew for every question so that nothing can be memorized, and the grammar's tokens follow.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import torch

from noesis import PAD, Batch, Config, Noesis, Prompt, move_to_device

GRAMMAR = ("every", "is", "a", "or", ".", "?", "no")
MAX_COT_DEPTH = 3  # Coconut's curriculum uses only questions of at most this depth
UNREACHABLE = 10_000  # the distance to a node that the root cannot reach
CHUNK_SIZE = 256  # questions that are answered together


class Questions(NamedTuple):
    edges: np.ndarray  # [B, T, 2], source and destination, or PAD
    root: np.ndarray  # [B]
    target: np.ndarray  # [B], a candidate; the generator puts a reachable one here, if there is one
    negative: np.ndarray  # [B], the other candidate, or PAD in a yes-or-no question

    def select(self, rows: np.ndarray | slice) -> "Questions":
        is_used = (self.edges[rows, :, 0] != PAD).any(0)
        is_used[0] = True  # a prompt has at least one row, even if it is padding
        return Questions(self.edges[rows][:, is_used], *(nodes[rows] for nodes in self[1:]))

    def rename(self, ids: np.ndarray) -> "Questions":
        """The same questions, with node v of question b renamed to ids[b, v]."""
        row = np.arange(len(ids))
        ids = np.pad(ids, ((0, 0), (0, 1)), constant_values=PAD)  # PAD indexes this last column
        return Questions(ids[row[:, None, None], self.edges], *(ids[row, v] for v in self[1:]))


def stack(edges: Sequence[np.ndarray], queries: Sequence[Sequence[int]]) -> Questions:
    """One batch from each question's [T, 2] edges and its (root, candidate, candidate or PAD)."""
    padded = np.full((len(edges), max([1, *map(len, edges)]), 2), PAD)
    for row, pairs in zip(padded, edges, strict=True):
        row[: len(pairs)] = np.reshape(pairs, (-1, 2))
    return Questions(padded, *np.array(queries, int).reshape(-1, 3).T)


# Words --------------------------------------------------------------------------------------------


def stack_tokens(*tokens: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*tokens), axis=-1)


def build_prompt(questions: Questions, node_count: int) -> Prompt:
    every, is_, a, or_, period, question_mark, no = range(node_count, node_count + len(GRAMMAR))
    u, v = questions.edges.transpose(2, 0, 1)
    root = questions.root
    # A node with no incoming edge is an individual, like Tom. The others are classes.
    is_class = np.zeros((len(root), node_count + 1), bool)
    np.put_along_axis(is_class, v, True, axis=1)
    sentences = np.where(
        np.take_along_axis(is_class, u, axis=1)[..., None],
        stack_tokens(every, u, is_, a, v, period),
        stack_tokens(u, is_, a, v, period, PAD),
    )
    sentences[u == PAD] = PAD
    low, high = np.sort([questions.target, questions.negative], axis=0)  # hides which is which
    question = np.where(
        low[:, None] == PAD,
        stack_tokens(is_, root, a, high, question_mark, PAD, PAD),
        stack_tokens(is_, root, a, low, or_, high, question_mark),
    )
    return Prompt(*map(torch.from_numpy, (sentences, question, stack_tokens(root, no))))


def embed(questions: Questions, config: Config, device: torch.device | str = "cpu") -> Prompt:
    """The prompt for a model with this config."""
    node_count = config.vocabulary - len(GRAMMAR)
    if PAD in questions.root or any(((ids < PAD) | (ids >= node_count)).any() for ids in questions):
        raise ValueError(f"node ids must be from 0 to {node_count - 1}")
    return move_to_device(build_prompt(questions, node_count), torch.device(device))


# Checking -----------------------------------------------------------------------------------------


def compute_distances(questions: Questions, node_count: int) -> np.ndarray:
    """[B, node_count] hops from the root, by one BFS of the whole batch. It writes the training
    answers and checks the model's. The model never sees it."""
    offsets = node_count * np.arange(len(questions.root))
    is_edge = questions.edges[..., 0] != PAD
    source, destination = (questions.edges + offsets[:, None, None])[is_edge].T
    distances = np.full(len(offsets) * node_count, UNREACHABLE)
    frontier = questions.root + offsets
    hops = 0
    while len(frontier):
        distances[frontier] = hops
        frontier = destination[distances[source] == hops]
        frontier = frontier[distances[frontier] == UNREACHABLE]
        hops += 1
    return distances.reshape(-1, node_count)


def check_answers(
    questions: Questions, answers: np.ndarray, node_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For [B, L] answers: is y_1 correct, and is the rest also a valid path back to the root?"""
    row = np.arange(len(answers))
    candidates = np.stack([questions.target, questions.negative])
    distances = compute_distances(questions, node_count)[row, candidates]
    is_reached = (distances < UNREACHABLE) & (candidates != PAD)
    is_correct_no = (answers[:, 0] == node_count + GRAMMAR.index("no")) & ~is_reached.any(0)
    is_correct_yes = (is_reached & (candidates == answers[:, 0])).any(0)

    size = node_count + len(GRAMMAR) + 1
    adjacency = np.zeros((len(row), size, size), bool)
    adjacency[row[:, None], questions.edges[..., 0], questions.edges[..., 1]] = True
    is_edge = adjacency[row[:, None], answers[:, 1:], answers[:, :-1]] | (answers[:, 1:] == PAD)
    ends_at_root = answers[row, (answers != PAD).sum(1) - 1] == questions.root
    is_path = is_correct_yes & is_edge.all(1) & ends_at_root
    return is_correct_no | is_correct_yes, is_correct_no | is_path


class Outcome(NamedTuple):
    """What `Noesis.solve` returned for each question, and the result of checking it."""

    answers: np.ndarray
    num_thoughts: np.ndarray
    rounds: np.ndarray
    confidence: np.ndarray
    is_correct: np.ndarray
    is_valid: np.ndarray

    def summarize(self) -> dict[str, float]:
        return {
            "accuracy": float(self.is_correct.mean()),
            "valid_paths": float(self.is_valid.mean()),
            "mean_thoughts": float(self.num_thoughts.mean()),
        }


@torch.inference_mode()
def evaluate_in_chunks(
    model: Noesis,
    sizes: np.ndarray,
    get_prompt: Callable[[np.ndarray], Prompt],
    check: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]],
    num_thoughts: int | None,
) -> Outcome:
    """Answer any number of questions, in chunks of similar size to limit the padding."""
    order = sizes.argsort(kind="stable")
    chunks = []
    for rows in np.split(order, range(CHUNK_SIZE, len(order), CHUNK_SIZE)):
        prompt = move_to_device(get_prompt(rows), model.log_sigma.device)
        solution = model.solve(prompt, num_thoughts)
        outputs = (
            solution.answers,
            solution.num_thoughts,
            solution.rounds,
            solution.confidence.float(),
        )
        answers, *statistics = (output.cpu().numpy() for output in outputs)
        chunks.append((answers, *statistics, *check(rows, answers)))
    inverse = order.argsort()
    return Outcome(*(np.concatenate(arrays)[inverse] for arrays in zip(*chunks, strict=True)))


def evaluate(model: Noesis, questions: Questions, num_thoughts: int | None = None) -> Outcome:
    node_count = model.config.vocabulary - len(GRAMMAR)
    return evaluate_in_chunks(
        model,
        (questions.edges[..., 0] != PAD).sum(1),
        lambda rows: embed(questions.select(rows), model.config),
        lambda rows, answers: check_answers(questions.select(rows), answers, node_count),
        num_thoughts,
    )


# Generating ---------------------------------------------------------------------------------------


def sample_ids(rng: np.random.Generator, count: int, node_count: int) -> np.ndarray:
    """[count, node_count]: each row is its own permutation of the ids."""
    return rng.permuted(np.tile(np.arange(node_count), (count, 1)), axis=1)


def sample_mixed_depths(rng: np.random.Generator, count: int, max_depth: int) -> np.ndarray:
    """Log-uniform from 1 to `max_depth`: many easy questions and a few hard ones."""
    return ((max_depth + 1) ** rng.random(count)).astype(int)


def sample_index(rng: np.random.Generator, is_allowed: np.ndarray) -> np.ndarray:
    """In each row, the index of a random True."""
    return (is_allowed * (1 + rng.random(is_allowed.shape))).argmax(-1)


class Shape(NamedTuple):
    """The generator's parameters, [B, 1] each. A fraction outside [0, 1] acts as 0 or 1."""

    unreachable_fraction: np.ndarray  # of the nodes that are on neither chain
    hub_level_fraction: np.ndarray  # of those nodes, on one level next to the hub
    parent_skew: np.ndarray  # 1 if all parents are equally likely; more concentrates on a few
    extra_edges: np.ndarray  # per node, besides the edge from its parent
    from_hub_fraction: np.ndarray  # of the extra edges
    to_hub_fraction: np.ndarray
    has_cross_edges: np.ndarray  # from the unreachable side to the root's


def sample_shape(rng: np.random.Generator, is_skewed: np.ndarray) -> Shape:
    """A plain graph is balanced and has no hub. A skewed one often has extreme parameters."""
    unreachable, skew, from_hub, cross, *hub = rng.random((len(Shape._fields), *is_skewed.shape))
    # A large hub needs three parameters to be high, so half of the time they share one value.
    hub_level, extra, to_hub = np.where(rng.random(is_skewed.shape) < 0.5, hub[0], hub)
    return Shape(
        unreachable_fraction=np.where(is_skewed, 2 * unreachable - 0.5, 0.5),
        hub_level_fraction=np.where(is_skewed, 2 * hub_level - 0.5, 0),
        parent_skew=np.where(is_skewed, 16**skew, 1),
        extra_edges=np.where(is_skewed, 4 * extra**2, extra),
        from_hub_fraction=np.where(is_skewed, from_hub - 0.5, 0),
        to_hub_fraction=np.where(is_skewed, 2 * to_hub - 0.5, 0),
        has_cross_edges=is_skewed & (cross < 0.7),
    )


def sample_levels(
    rng: np.random.Generator, shape: Shape, depth: np.ndarray, hub: np.ndarray, node_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each node's side (0 is the root's) and level (hops from its side's source), [B, node_count].
    The first nodes form two chains, 0 -> 2 -> ... -> target and 1 -> 3 -> ... -> negative."""
    node = np.arange(node_count)
    size = len(depth), node_count
    side = rng.random(size) < shape.unreachable_fraction
    level = rng.integers(1, depth + 2, size)
    hub_level = (hub // 2 + rng.choice([-1, -1, 0, 1], hub.shape)).clip(min=1)
    level = np.where(rng.random(size) < shape.hub_level_fraction, hub_level, level)
    is_on_chain = node < 2 * depth + 2
    return np.where(is_on_chain, node % 2, side), np.where(is_on_chain, node // 2, level)


def sample_parents(rng: np.random.Generator, layer: np.ndarray, skew: np.ndarray) -> np.ndarray:
    """A random parent for each node. With layer = 2 * level + side, a parent's is 2 less."""
    row = np.arange(len(layer))[:, None]
    sizes = np.zeros((len(layer), layer.max() + 1), int)
    np.add.at(sizes, (row, layer), 1)
    starts = sizes.cumsum(1) - sizes
    parent_layer = (layer - 2).clip(min=0)
    offsets = (sizes[row, parent_layer] * rng.random(layer.shape) ** skew).astype(int)
    return layer.argsort(1, kind="stable")[row, starts[row, parent_layer] + offsets]


def deduplicate_edges(u: np.ndarray, v: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """[B, T, 2]: the kept edges u -> v, once each, with the padding last."""
    padding = UNREACHABLE**2
    codes = np.sort(np.where(keep, u * UNREACHABLE + v, padding))
    codes[:, 1:][codes[:, 1:] == codes[:, :-1]] = padding
    codes = np.sort(codes)[:, : (codes < padding).sum(1).max()]
    return np.where(codes[..., None] < padding, stack_tokens(*np.divmod(codes, UNREACHABLE)), PAD)


def vary_candidates(
    rng: np.random.Generator, questions: Questions, reached: np.ndarray, unreached: np.ndarray
) -> Questions:
    """Change half of the questions: to one candidate, or to two with neither or both reached."""
    _, _, target, negative = questions
    kind = rng.choice(5, len(target), p=[0.5, 0.2, 0.2, 0.05, 0.05])
    first = np.choose(kind, [target, target, negative, negative, target])
    second = np.choose(kind, [negative, PAD, PAD, unreached, reached])  # type: ignore[arg-type]
    return questions._replace(target=first, negative=np.where(second == first, PAD, second))


@dataclass(frozen=True)
class Graphs:
    """The largest questions that a model is trained on, and the source of its batches."""

    nodes: Annotated[int, "the most names in a question"] = 64
    edges: Annotated[int, "the most edges in a question"] = 128
    depth: Annotated[int, "the most hops from the root to the target, in training"] = 16

    def __post_init__(self) -> None:
        if not 1 <= self.depth <= self.nodes // 2 - 1:
            raise ValueError(f"depth={self.depth} must be from 1 to nodes / 2 - 1")
        if not self.nodes <= self.edges < UNREACHABLE:
            raise ValueError(f"edges={self.edges} must be from nodes to {UNREACHABLE - 1:,}")

    @property
    def words(self) -> list[str]:
        return [*(f"n{node}" for node in range(self.nodes)), *GRAMMAR]

    @property
    def cot_depth(self) -> int:
        return min(MAX_COT_DEPTH, self.depth)

    def generate(
        self,
        rng: np.random.Generator,
        depths: np.ndarray,
        size: int = 0,
        skewed_fraction: float = 0.0,
        varied: bool = False,
    ) -> Questions:
        """One question for each depth, of `size` nodes or else of a size that grows with depth.

        It draws two random trees in the same way, one from the root to the target and one from
        another source to the negative candidate, so only the root tells them apart. Then it adds
        edges that change no answer. `varied` adds the other kinds of question.
        """
        depth = depths[:, None]
        row = np.arange(len(depths))[:, None]
        is_skewed = rng.random(depth.shape) < skewed_fraction
        chain_nodes = 2 * depth + 2
        count = size or chain_nodes * rng.uniform(1.2, 3, depth.shape)
        count = np.clip(count, chain_nodes, self.nodes).astype(int)
        node = np.tile(np.arange(count.max()), (len(depths), 1))
        is_present = node < count
        target = 2 * depth
        negative = target + 1
        hub_kind = rng.integers(3, size=depth.shape)
        hub = np.choose(hub_kind, [target, negative, rng.integers(chain_nodes)])
        shape = sample_shape(rng, is_skewed)
        side, level = sample_levels(rng, shape, depth, hub, count.max())

        # Give each node a parent one level up on its side, which fixes its distance.
        layer = np.where(is_present, 2 * level + side, 2 * depth.max() + 4)
        parent = sample_parents(rng, layer, shape.parent_skew)

        # Add random edges, reversed if they would shorten a path or lead to the unreachable side.
        attempts = len(depths), 2 * self.edges
        round_robin = count - 1 - np.arange(attempts[1]) % count  # so a hub can meet every node
        u = np.where(rng.random(attempts) < shape.from_hub_fraction, hub, round_robin)
        is_to_hub = rng.random(attempts) < shape.to_hub_fraction
        v = np.where(is_to_hub, hub, rng.integers(count, size=attempts))
        is_same_side = side[row, u] == side[row, v]
        is_shortcut = (level[row, v] > level[row, u] + 1) & ~(is_skewed & (side[row, u] == 1))
        is_reversed = np.where(is_same_side, is_shortcut, side[row, u] == 0)
        u, v = np.where(is_reversed, [v, u], [u, v])
        keep = (u != v) & (is_same_side | shape.has_cross_edges)
        keep &= keep.cumsum(1) <= np.minimum(count * shape.extra_edges, self.edges - count + 2)
        keep = np.hstack([is_present & (level > 0), keep])
        edges = deduplicate_edges(np.hstack([parent, u]), np.hstack([node, v]), keep)

        # In some skewed graphs, the negative candidate is anywhere on its side.
        is_reached = is_present & (side == 0) & (node > 0)
        is_unreached = is_present & (side == 1)
        is_moved = is_skewed[:, 0] & (rng.random(len(depths)) < 0.3)
        negative = np.where(is_moved, sample_index(rng, is_unreached), negative[:, 0])
        questions = Questions(edges, np.zeros_like(depths), target[:, 0], negative)
        if varied:
            others = sample_index(rng, is_reached), sample_index(rng, is_unreached)
            questions = vary_candidates(rng, questions, *others)
        return questions.rename(sample_ids(rng, len(depths), self.nodes))

    def build_batch(
        self, rng: np.random.Generator, questions: Questions, depths: np.ndarray
    ) -> Batch:
        """The questions in words, each with a random one of its shortest paths."""
        row = np.arange(len(depths))
        distances = compute_distances(questions, self.nodes)
        is_reached = distances[row, questions.target] < UNREACHABLE
        hops = distances[row, questions.target] * is_reached
        u, v = questions.edges.transpose(2, 0, 1)
        is_shortest = distances[row[:, None], u] + 1 == distances[row[:, None], v]
        priority = is_shortest * (1 + rng.random(u.shape))
        nodes = [np.where(is_reached, questions.target, self.nodes + GRAMMAR.index("no"))]
        for hop in range(hops.max()):
            edge = (priority * (v == nodes[-1][:, None])).argmax(1)
            nodes.append(np.where(hop < hops, u[row, edge], PAD))
        path = np.stack(nodes, axis=1)

        is_also_correct = distances[row, questions.negative] < UNREACHABLE
        answers = stack_tokens(path[:, 0], np.where(is_also_correct, questions.negative, PAD))
        indices = hops[:, None] - 1 - np.arange(self.cot_depth)
        cot_steps = np.where(indices >= 0, path[row[:, None], indices.clip(min=0)], PAD)
        labels = answers[:, None], path, depths, cot_steps[..., None]
        return Batch(build_prompt(questions, self.nodes), *map(torch.from_numpy, labels))

    def sample_batch(self, rng: np.random.Generator, batch_size: int, depth: int = 0) -> Batch:
        """Half of the questions have this depth, or a random one, and half are shallower. Deeper
        batches are larger and more skewed. Below depth 3, the root reaches one candidate of two."""
        is_simple = 0 < depth < min(3, self.depth)
        depth = depth or int(rng.integers(min(3, self.depth), self.depth + 1))
        is_shallower = rng.random(batch_size) < 0.5
        skewed_fraction = min(depth / 10, 0.8)
        size = 0
        kind = 0.5 if is_simple else rng.random()
        if kind > 0.7:  # so that size does not reveal depth
            size = int(depth * rng.uniform(2, 8))
        elif kind < 0.25:  # the largest hubs need a large graph and a short path
            size = self.nodes
            skewed_fraction = 1.0
            is_shallower[:] = True
        depths = np.where(is_shallower, sample_mixed_depths(rng, batch_size, depth), depth)
        questions = self.generate(rng, depths, size, skewed_fraction, varied=not is_simple)
        return self.build_batch(rng, questions, depths)

    def sample_cot_batch(self, rng: np.random.Generator, batch_size: int, min_steps: int) -> Batch:
        depths = rng.integers(min_steps, self.cot_depth + 1, batch_size)
        return self.build_batch(rng, self.generate(rng, depths, skewed_fraction=0.3), depths)

    def sample_held_out_batch(self, rng: np.random.Generator, batch_size: int) -> Batch:
        return self.sample_batch(rng, batch_size)  # every generated question is new

    def measure(self, model: Noesis, adaptive: bool, count: int | None = None) -> dict[str, dict]:
        """Accuracy on `count` new questions, by depth. K is the depth unless `adaptive`."""
        rng = np.random.default_rng(list(b"measure"))
        depths = sorted({max(1, self.depth * quarters // 4) for quarters in (1, 2, 3, 4)})
        results = {}
        for depth in depths:
            questions = self.generate(rng, np.full((count or 1000) // len(depths), depth))
            num_thoughts = None if adaptive else min(depth, model.config.max_thoughts)
            results[f"depth {depth}"] = evaluate(model, questions, num_thoughts).summarize()
        return results
