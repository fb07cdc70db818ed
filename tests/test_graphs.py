"""The generator and the checker, against a naive BFS."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphs
from graphs import UNREACHABLE, Graphs
from noesis import PAD, Config

TASK = Graphs(nodes=64, edges=128, depth=16)
NO = TASK.words.index("no")


def run_naive_bfs(edges, root):
    distances = {root: 0}
    queue = [root]
    for node in queue:
        for u, v in edges:
            if u == node and v not in distances:
                distances[v] = distances[u] + 1
                queue.append(v)
    return distances


@given(st.integers(0, 10**6), st.integers(1, 16), st.integers(0, 64), st.sampled_from([0, 1]))
def test_a_question_has_the_requested_depth_within_the_limits(seed, depth, size, skewed_fraction):
    """Catches an extra edge that shortens the path or reaches the negative candidate."""
    questions = TASK.generate(np.random.default_rng(seed), np.full(8, depth), size, skewed_fraction)
    actual = graphs.compute_distances(questions, 64)
    for row, (edges, root, target, negative) in enumerate(zip(*questions, strict=True)):
        edges = [(u, v) for u, v in edges.tolist() if u != PAD]
        distances = run_naive_bfs(edges, root)
        assert distances[target] == depth
        assert negative not in distances
        assert len(set(edges)) == len(edges) <= 128
        assert all(u != v for u, v in edges)
        assert actual[row].tolist() == [distances.get(v, UNREACHABLE) for v in range(64)]


def test_neither_id_nor_degree_nor_word_order_predicts_the_target():
    """Catches a shortcut that needs no search. The tolerance is over 4 standard errors."""
    questions = TASK.generate(np.random.default_rng(0), np.full(4000, 4))
    candidates = np.stack([questions.target, questions.negative])[..., None]
    target_degree, negative_degree = (questions.edges[..., 1] == candidates).sum(-1)
    by_degree = np.sign(target_degree - negative_degree) / 2 + 0.5
    by_order = graphs.build_prompt(questions, 64).question[:, 3].numpy() == questions.target
    for is_correct in (by_degree, by_order, questions.target < questions.negative):
        assert is_correct.mean() == pytest.approx(0.5, abs=0.035)


def test_the_prompt_is_in_prosqas_english():
    """Catches a reversed edge, and an individual that is written as a class."""
    questions = graphs.stack([np.array([[3, 0], [0, 5]])] * 2, [(3, 5, 4), (3, 5, PAD)])
    prompt = graphs.build_prompt(questions, 64)
    rows = [*prompt.sentences[0], *prompt.question]
    texts = [" ".join(TASK.words[token] for token in row if token != PAD) for row in rows]
    assert texts == ["n3 is a n0 .", "every n0 is a n5 .", "is n3 a n4 or n5 ?", "is n3 a n5 ?"]
    assert prompt.stops[0].tolist() == [3, NO]


def test_labels_are_shortest_paths_and_list_every_correct_candidate():
    """Catches an invalid path, CoT steps out of order, and a correct answer that is penalized."""
    rng = np.random.default_rng(0)
    depths = rng.integers(1, 17, 300)
    questions = TASK.generate(rng, depths, skewed_fraction=0.5, varied=True)
    batch = TASK.build_batch(rng, questions, depths)
    assert graphs.check_answers(questions, batch.full_answer.numpy(), 64)[1].all()
    assert set((batch.answers[:, 0] != PAD).sum(1).tolist()) == {1, 2}
    assert 30 < (batch.full_answer[:, 0] == NO).sum() < 150
    for row, (edges, root, *candidates) in enumerate(zip(*questions, strict=True)):
        reached = run_naive_bfs(edges.tolist(), root).keys() & set(candidates)
        assert set(batch.answers[row, 0].tolist()) - {PAD} == (reached or {NO})
        path = [node for node in batch.full_answer[row].tolist() if node != PAD]
        assert len(path) == (depths[row] + 1 if reached else 1)
        steps = batch.cot_steps[row]
        assert steps[steps != PAD].tolist() == path[-2::-1][: TASK.cot_depth]


@pytest.mark.parametrize(
    ("candidates", "answer", "is_correct", "is_valid"),
    [
        ((5, 4), [5, 0, 3], True, True),
        ((4, 5), [5, 0, 3], True, True),
        ((5, 0), [0, 3], True, True),  # both are reachable
        ((5, 4), [5, 3], True, False),  # no such edge
        ((5, 4), [5, 0], True, False),  # ends before the root
        ((5, 4), [4, 2], False, False),
        ((5, 4), [0, 3], False, False),  # reachable, but not a candidate
        ((5, 4), [NO], False, False),
        ((4, 2), [NO], True, True),
        ((4, PAD), [NO], True, True),  # PAD must not be read as node 63
        ((5, PAD), [NO], False, False),
    ],
)
def test_check_answers(candidates, answer, is_correct, is_valid):
    """Catches a wrong answer or path that is reported as checked."""
    questions = graphs.stack([np.array([[3, 0], [0, 5], [2, 4], [3, 63]])], [(3, *candidates)])
    actual = graphs.check_answers(questions, np.array([[*answer, PAD]]), 64)
    assert np.concatenate(actual).tolist() == [is_correct, is_valid]


@pytest.mark.parametrize("node", [64, -2])
def test_a_node_id_out_of_range_is_an_error(node):
    """Catches a node that is read as a token of the grammar."""
    with pytest.raises(ValueError, match="node ids"):
        graphs.embed(graphs.stack([np.array([[0, node]])], [(0, 1, 2)]), Config(len(TASK.words)))
