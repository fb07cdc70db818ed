"""Checkpoints of formats 1 and 2 give the outputs of version 0.2.0.

legacy_expected.json was recorded with that version. Never regenerate it or the checkpoints.
"""

import json
from pathlib import Path

import pytest
import torch

from noesis import PAD, Prompt
from noesis_tools.legacy import load_legacy
from noesis_tools.legacy.tokenizer import split_sentences, split_words

FIXTURE_DIRECTORY = Path(__file__).parent
EXPECTED = json.loads((FIXTURE_DIRECTORY / "legacy_expected.json").read_text())


def read_checkpoint(filename):
    return torch.load(FIXTURE_DIRECTORY / filename, weights_only=True)


def build_prompt(filename):
    keys = ("sentences", "question", "stops")
    return Prompt(*(torch.tensor(EXPECTED[filename][key]) for key in keys))


def remove_padding(answers):
    return [row[row != PAD].tolist() for row in answers]


def assert_close(actual, expected):
    """The tolerance allows for the rounding of other processors."""
    torch.testing.assert_close(actual, torch.tensor(expected), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("filename", EXPECTED)
def test_solve_matches_the_recorded_outputs(filename):
    model, _ = load_legacy(read_checkpoint(filename))
    expected = EXPECTED[filename]
    answers, thoughts, budgets, num_thoughts, rounds, confidence = model.solve(
        build_prompt(filename)
    )
    assert remove_padding(answers) == expected["answers"]
    assert budgets.tolist() == expected["budgets"]
    assert num_thoughts.tolist() == expected["num_thoughts"]
    assert rounds.tolist() == expected["rounds"]
    assert_close(confidence, expected["confidence"])
    assert torch.equal(thoughts.any(-1).sum(1), 1 + num_thoughts)  # zero after the last thought


@pytest.mark.parametrize("filename", EXPECTED)
def test_num_thoughts_disables_the_policy_and_the_retries(filename):
    model, _ = load_legacy(read_checkpoint(filename))
    solution = model.solve(build_prompt(filename), num_thoughts=2)
    assert remove_padding(solution.answers) == EXPECTED[filename]["answers_after_two_thoughts"]
    assert solution.thoughts.shape[1] == 3
    assert (solution.rounds == 1).all()


@pytest.mark.parametrize("filename", EXPECTED)
def test_trace_and_readout_match_the_recorded_outputs(filename):
    model, _ = load_legacy(read_checkpoint(filename))
    expected = EXPECTED[filename]
    answer = torch.tensor(expected["trace_answer"])
    thoughts, logits, confidence = model.trace(build_prompt(filename), 6, answer=answer)
    assert_close(model.readout(thoughts).amax(-1), expected["trace_max_readout"])
    assert_close(logits.amax(-1), expected["trace_max_logits"])
    assert_close(confidence, expected["trace_confidence"])
    _, first_token_logits, _ = model.trace(build_prompt(filename), 6)
    assert_close(first_token_logits, logits[:, :, :1].tolist())


@pytest.mark.parametrize("filename", EXPECTED)
def test_loading_modifies_neither_the_global_rng_nor_the_saved_weights(filename):
    saved = read_checkpoint(filename)
    rng_state = torch.get_rng_state()
    _, metadata = load_legacy(saved)
    assert torch.equal(torch.get_rng_state(), rng_state)
    torch.testing.assert_close(saved["weights"], read_checkpoint(filename)["weights"])
    assert metadata["task_name"] == EXPECTED[filename]["task_name"]


def test_format_1_metadata_is_migrated_and_the_original_is_kept_in_the_notes():
    saved = read_checkpoint("format1.pt")
    _, metadata = load_legacy(saved)
    assert metadata["task"] == {"nodes": 12, "edges": 20, "depth": 4}
    assert metadata["notes"]["never taught to say no"]
    assert metadata["notes"]["format 1"]["metrics"] == saved["metrics"]


def test_extra_weights_are_kept_and_extra_config_keys_are_ignored():
    saved = read_checkpoint("format2_text.pt")
    saved["weights"]["loop.adapter.weight"] = torch.ones(3)
    saved["config"]["adapter_size"] = 3
    model, _ = load_legacy(saved)
    torch.testing.assert_close(dict(model.state_dict()), saved["weights"])


def test_a_missing_weight_is_an_error():
    saved = read_checkpoint("format2_text.pt")
    del saved["weights"]["loop.gain"]
    with pytest.raises(RuntimeError, match="loop.gain"):
        load_legacy(saved)


def test_solve_rejects_invalid_arguments():
    model, _ = load_legacy(read_checkpoint("format1.pt"))
    sentences, question, stops = build_prompt("format1.pt")
    with pytest.raises(ValueError, match="num_thoughts=33"):
        model.solve(Prompt(sentences, question, stops), num_thoughts=33)
    with pytest.raises(ValueError, match="token ids"):
        model.solve(Prompt(sentences, question + model.config.vocabulary, stops))
    with pytest.raises(ValueError, match="sentence length 14"):
        model.solve(Prompt(sentences, question.repeat(1, 2), stops))


def test_words_are_normalized_and_decimals_are_single_tokens():
    assert split_words("Zoe\u0308\u2019s 2.5\u200b 你好") == ["zoë", "'", "s", "2.5", "你", "好"]


def test_only_sentences_over_12_tokens_are_split_at_commas_and_then_into_equal_chunks():
    sentences = split_sentences("A, b. C d, " + "e " * 14 + "f?")
    assert sentences == [["a", ",", "b", "."], ["c", "d", ","], ["e"] * 8, ["e"] * 6 + ["f", "?"]]
