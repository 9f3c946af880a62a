"""Modes that the user picks: data recipes, and the switch outside the loss."""

from collections import Counter

import pytest

import prepare
import sft
from helpers import assistant, command, hf_model, hf_reply_logprob, hf_tokenizer, read_rows, user, write_rows
from ops.packing import Example


def by_mode(path):
    """The prompts of the thinking rows, and of the direct ones."""
    rows = [(row["messages"][0]["content"], "reasoning_content" in row["messages"][1]) for row in read_rows(path)]
    return [[prompt for prompt, thinks in rows if thinks == mode] for mode in (True, False)]


def test_every_recipe_draws_on_the_same_prompts_and_only_paired_has_one_in_both_modes(tmp_path):
    sets = {}
    for recipe in ("paired", "combined", "sequential", "think", "direct"):
        command(prepare, source="smol", sft_size=300, recipe=recipe, out=tmp_path / recipe)
        sets[recipe] = by_mode(tmp_path / recipe / "sft.jsonl")
        assert read_rows(tmp_path / recipe / "test.jsonl") == read_rows(tmp_path / "paired/test.jsonl")
    everything, (think, direct) = sets["paired"][0], sets["combined"]
    assert (sets["paired"], sets["think"], sets["direct"]) == ([everything] * 2, [everything, []], [[], everything])
    assert sorted(think + direct) == sorted(everything) and not set(think) & set(direct)
    assert abs(len(set(think)) - len(set(direct))) <= 1
    assert (sets["sequential"], by_mode(tmp_path / "sequential/sft-2.jsonl")) == ([think, []], [[], direct])
    assert sorted(file.name for file in (tmp_path / "think").glob("[!.]*")) == [
        "prompts.jsonl",
        "sft.jsonl",
        "test.jsonl",
    ]


def test_a_source_with_both_kinds_of_row_is_combined_as_it_is(tmp_path):
    rows = [{"messages": [user(f"{n}"), assistant("A", "R" if n % 4 else None)]} for n in range(40)]
    command(prepare, source="chats", path=write_rows(tmp_path / "a.jsonl", rows), recipe="combined", out=tmp_path)
    kept = read_rows(tmp_path / "sft.jsonl")
    assert len(kept) == 32 and all(row in rows for row in kept)


@pytest.mark.parametrize("ratio", [1.5, 20])
def test_the_ratio_holds_in_the_tokens_that_transformers_counts(ratio, hybrid_folder, tmp_path):
    command(prepare, source="smol", sft_size=900, recipe="ratio", ratio=ratio, tokenizer=hybrid_folder, out=tmp_path)
    tokenizer, tokens = hf_tokenizer(hybrid_folder), Counter()
    for row in read_rows(tmp_path / "sft.jsonl"):
        whole = tokenizer.apply_chat_template(row["messages"])["input_ids"]
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
        tokens["reasoning_content" in row["messages"][1]] += len(whole) - len(prompt) - 1  # a newline follows the reply
    assert tokens[True] / tokens[False] == pytest.approx(ratio, rel=0.02)


def test_the_switch_token_can_be_left_out_of_the_loss(hybrid_folder, tmp_path):
    chats = [[user("Q"), assistant("A", "R")], [user("Q"), assistant("A")]]
    data = write_rows(tmp_path / "sft.jsonl", [{"messages": chat} for chat in chats])
    command(sft, model=hybrid_folder, data=data, out=tmp_path, epochs=1, learn_switch=False)
    tokenizer, model = hf_tokenizer(hybrid_folder), hf_model(hybrid_folder)
    forced = len(
        tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True, enable_thinking=True)["input_ids"]
    )
    examples = [Example(tokenizer.apply_chat_template(chat)["input_ids"][:-1], forced) for chat in chats]
    expected = -sum(hf_reply_logprob(model, example).item() for example in examples) / (4 + 2)
    assert read_rows(tmp_path / "metrics.jsonl")[0]["loss"] == pytest.approx(expected, abs=1e-4)
