"""Text as a task: its vocabulary, its splits and its batches."""

import numpy as np
import pytest
from conftest import create_sum_items

import train_graph
from noesis import PAD
from noesis_tools import dataset, texts
from noesis_tools.dataset import Item
from noesis_tools.texts import Texts


def create_task(items):
    task = Texts.from_items(items, depth=3)
    task.attach_data(items, [])
    return task


def test_an_answer_is_decoded_with_its_original_spelling():
    """Catches lost letter case, and spaces added around punctuation."""
    answers = ["5", "-5", "2 5", "2/5", "Tom is a wug.", "Wug", "猫是动物", "It's $5"]
    task = create_task([Item("Why?", [], answer) for answer in answers])
    assert [task.decode_answer(task.encode_answer(answer)) for answer in answers] == answers


@pytest.mark.parametrize(("last_step", "expected"), [("3.5", 2), ("3.5.", 2), ("so 3.5", 3)])
def test_the_answer_is_a_cot_step_unless_it_repeats_the_last(last_step, expected):
    """Catches an answer with punctuation that is appended twice."""
    assert create_task([Item("Why?", ["7", last_step], "3.5")]).cot_depth == expected


def test_validation_items_are_not_training_items():
    """Catches overlapping splits, and lost items."""
    items = [Item(str(index), [], "a") for index in range(100)]
    training, validation = texts.split_validation_set(items)
    assert len(validation) == 5
    assert sorted(training + validation) == sorted(items)


def test_the_verifier_and_the_policy_train_on_questions_that_no_other_stage_sees():
    """Catches confidence learned on memorized questions, including duplicates in the file."""
    task = create_task([dataset.parse_item(item) for item in create_sum_items() * 2])
    recipe = train_graph.Recipe(coconut_steps=1, reinforce_steps=1, finish_steps=1)
    questions = {True: set(), False: set()}
    rng = np.random.default_rng(0)
    for stage in train_graph.build_stages(task, recipe) * 3:
        rows = stage.sample_batch(rng).prompt.sentences.flatten(1).tolist()
        questions[stage.name in ("finish verifier", "finish policy")].update(map(tuple, rows))
    assert questions[True].isdisjoint(questions[False])
    assert len(questions[True]) == 4
    assert len(questions[False]) == 36


def test_a_batch_keeps_each_question_with_its_steps_and_answer():
    """Catches misaligned rows, and padding that is read as a word."""
    task = create_task(
        [Item("Ann has 3. How many?", ["3", "7"], "7"), Item("Short?", [], "Yes sir")]
    )
    batch = task.sample_batch(np.random.default_rng(0), 16)

    def join_tokens(rows):
        return [" ".join(task.words[token] for token in row if token != PAD) for row in rows]

    columns = batch.prompt.question, batch.cot_steps.flatten(1), batch.full_answer
    actual = set(zip(*map(join_tokens, columns), strict=True))
    assert actual == {("how many ?", "3 7", "7 <end>"), ("short ?", "", "yes sir <end>")}


def test_a_cot_batch_has_all_of_the_items_with_enough_steps():
    """Catches a stage whose items have no step left to predict."""
    task = create_task([Item("Why?", ["so"] * count, "so") for count in (3, 1, 4, 2)])
    for min_steps in range(1, 5):
        batch = task.sample_cot_batch(np.random.default_rng(0), 50, min_steps)
        assert set(batch.depth.tolist()) == set(range(min_steps, 5))
