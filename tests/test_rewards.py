"""Training with a user's reward, from a file or as a function."""

from pathlib import Path

import pytest
from conftest import (
    GRAPH_FLAGS,
    build_step_flags,
    create_sum_items,
    have_equal_weights,
    kill_training,
    run_training,
)

from noesis_tools.console import InputError

pytestmark = pytest.mark.usefixtures("skip_slow_output")
FLAGS = [*GRAPH_FLAGS, "--no-deepen", *build_step_flags(reinforce=2)]
SIGNATURE = "def reward(question, answer, expected):"


def test_a_reward_gets_the_texts_and_trains_the_loop_and_the_head():
    """Catches swapped arguments, and a reward that reaches only one of the two."""
    calls = set()

    def generate_item(rng):
        return {"question": "Up or down?", "answer": rng.choice(["Go up", "Go down"])}

    def reward_length(question, answer, expected):
        calls.add((question, expected))
        return len(answer)

    initial = run_training(*build_step_flags(), "--out=initial", generator=generate_item).model
    flags = build_step_flags(reinforce=3)
    trained = run_training(*flags, generator=generate_item, reward=reward_length).model
    assert calls == {("up or down ?", "Go up"), ("up or down ?", "Go down")}
    assert trained.loop.threshold != initial.loop.threshold
    assert trained.head.log_scale != initial.head.log_scale


def test_a_constant_reward_warns_and_changes_no_weight(capsys):
    """Catches drift from weight decay, or from rounding in the baseline, which Adam amplifies."""
    initial = run_training(*GRAPH_FLAGS, *build_step_flags(), "--out=initial").model
    trained = run_training(*FLAGS, "--rollouts=7", reward=lambda *texts: 0.1).model
    assert "every advantage was 0" in capsys.readouterr().err
    assert have_equal_weights(trained, initial)


def test_items_without_answers_need_a_reward_and_learn_from_it(write):
    """Catches a loss on missing labels, and a verifier that counts every such answer as wrong."""
    data = write([{"question": item["question"]} for item in create_sum_items()])
    with pytest.raises(InputError, match="needs an answer"):
        run_training("--data", data)
    flags = ["--data", data, "--depth=1", *build_step_flags(1, reinforce=25, control=20)]
    flags += ["--max-answer=1", "--reinforce-rate=0.1", "--control-rate=0.05", "--rollouts=16"]
    run = run_training(*flags, reward=lambda question, answer, expected: answer == "add")
    solution = run.model.solve(run.task.build_prompt(["Take 1. Add 2. Sum?"]))
    assert run.task.decode_answer(solution.answers[0].tolist()) == "add"
    assert solution.confidence > 0.7


def test_a_reward_file_can_import_a_module_in_its_directory(write):
    """Catches ModuleNotFoundError."""
    write("VALUE = 0.25", "reward_settings.py")
    path = write(f"from reward_settings import VALUE\n{SIGNATURE} return VALUE", "reward.py")
    run = run_training(*FLAGS, "--reward", path)
    assert run.metrics["reinforce"]["signals"][-1]["reward"] == 0.25


def test_a_reward_file_can_use_a_process_pool(write):
    """Catches PicklingError, from a module that is not in sys.modules."""
    source = f"""
import multiprocessing
def get_value(): return 0.5
{SIGNATURE}
    with multiprocessing.Pool(1) as pool:
        return pool.apply_async(get_value).get(timeout=30)
"""
    flags = ["--reinforce-steps=1", "--reinforce-batch=1", "--rollouts=2"]
    run = run_training(*FLAGS, *flags, "--reward", write(source, "reward.py"))
    assert run.metrics["reinforce"]["signals"][-1]["reward"] == 0.5


def test_resume_needs_the_same_reward(write):
    """Catches a run that silently continues with another reward, or with none."""
    path = write(f"{SIGNATURE} return len(answer)", "reward.py")
    kill_training(*FLAGS, "--reward", path)
    for flags in ([], ["--reward", write(f"{SIGNATURE} return -len(answer)", "other.py")]):
        with pytest.raises(InputError, match="same reward"):
            run_training("--resume", *flags)
    assert run_training("--resume", "--reward", path).finished


def test_an_exception_in_a_reward_keeps_its_traceback(write):
    """Catches a conversion to InputError, which has no file or line number."""
    with pytest.raises(ValueError, match="a bug") as error:
        run_training(*FLAGS, "--reward", write(f"{SIGNATURE} int('a bug')", "reward.py"))
    assert error.traceback[-1].path.name == "reward.py"


@pytest.mark.parametrize("value", [None, "1", [1, 2], float("nan")])
def test_a_reward_that_is_not_a_finite_number_is_an_input_error(value):
    """Catches a later error that blames the learning rate."""
    with pytest.raises(InputError, match="one finite number"):
        run_training(*FLAGS, reward=lambda *texts: value)


@pytest.mark.parametrize("source", ["def reward(answer): return 1", "score = len"])
def test_a_reward_with_the_wrong_signature_is_rejected_before_training(source, write):
    """Catches a failure that comes only after the first phase."""
    with pytest.raises(InputError, match=r"reward\(question, answer, expected\)"):
        run_training(*FLAGS, "--reward", write(source, "reward.py"))
    assert not Path("run").exists()


def test_resume_accepts_the_original_flags_when_a_reward_overrode_one():
    """Catches a comparison with the effective setting alone."""
    flags = [*GRAPH_FLAGS, *build_step_flags(reinforce=1, finish=3), "--no-deepen"]
    run_training(*flags, reward=lambda question, answer, expected: len(answer))
    assert run_training(*flags, "--resume").recipe["finish_steps"] == 0
