"""Balanced sampling and its closed form, the dial, the dry run, prices and mixed rewards."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch

import dpo_tr
import reward
import sample
from helpers import (
    command,
    dpo_metrics,
    halves,
    hf_model,
    hf_reply_logprob,
    hf_tokenizer,
    pair_losses,
    read_rows,
    reply,
    save,
    three_pairs,
    user,
    write_rows,
)
from runtime.log import UserError
from training import sharding
from training.pairs import Pair

CONFIG = dpo_tr.Config(model="", data="")


@pytest.fixture(scope="module")
def scripted(hybrid, tmp_path_factory):
    """A model that sees only the last token. It replies <think>a</think>b or </think>b, at even odds."""
    chat = hybrid.chat
    [newline], [a], [b], end = chat.encode("\n"), chat.encode("a"), chat.encode("b"), chat.stop_ids[0]
    follows = {newline: [chat.think_id, chat.end_think_id], chat.think_id: [a], a: [chat.end_think_id]}
    follows |= {chat.end_think_id: [b], b: [end]}
    weights = {name: torch.full_like(weight, "norm" in name) for name, weight in hybrid.weights.items()}
    for axis, (token, allowed) in enumerate(follows.items()):
        weights["model.embed_tokens.weight"][token, axis] = 100
        weights["lm_head.weight"][:, axis] = -20
        weights["lm_head.weight"][allowed, axis] = 0
    source, folder = replace(hybrid, weights=weights), tmp_path_factory.mktemp("scripted") / "model"
    save(sharding.load(source), source, folder)
    return folder


def contest(folder, domains):
    """Flags for prompts on which thinking wins in a known share of each domain's ten."""
    (folder / "known.py").write_text("def reward(row, answer):\n    return row['mode'] == row['winner']\n")
    rows = [
        {"prompt": "Q", "domain": name, "winner": "think" if n < 10 * p else "direct"}
        for name, p in domains.items()
        for n in range(10)
    ]
    flags = {"data": write_rows(folder / "p.jsonl", rows), "reward": f"{folder}/known.py:reward", "out": folder / "run"}
    return flags | {"k": 2, "balanced": True, "prompts_per_round": len(rows), "activation_checkpointing": False}


def hf_log_odds(folder, prompt="Q"):
    tokenizer = hf_tokenizer(folder)
    ids = tokenizer.apply_chat_template([user(prompt)], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    think, direct = hf_model(folder)(ids).logits[0, -1, tokenizer.convert_tokens_to_ids(["<think>", "</think>"])]
    return (think - direct).item()


@pytest.mark.parametrize(("p", "alpha", "beta"), [(0.9, 1.3, 0.1), (0.7, 1.3, 0.1), (0.7, 0, 0.5)])
def test_balanced_training_moves_the_log_odds_by_the_closed_form(p, alpha, beta, scripted, tmp_path):
    command(
        dpo_tr, model=scripted, **contest(tmp_path, {"a": p}), alpha=alpha, beta=beta, lr=0.03, clip=100, rounds=120
    )
    expected = (math.log(p / (1 - p)) - alpha) / beta
    assert hf_log_odds(tmp_path / "run/model") - hf_log_odds(scripted) == pytest.approx(expected, abs=0.1)
    last = read_rows(tmp_path / "run/metrics.jsonl")[-1]
    assert (last["switch_margin"], last["body_margin"]) == pytest.approx((abs(beta * expected), 0), abs=0.02)
    rows = read_rows(tmp_path / "run/samples/round-120.jsonl")
    assert [(row["sample"], row["thought"], row["response"]) for row in rows] == [(0, "a", "b"), (1, "", "b")] * 10


def test_a_dry_run_forecasts_each_domain_and_writes_nothing(scripted, tmp_path, capsys):
    command(dpo_tr, model=scripted, **contest(tmp_path, {"easy": 0.3, "hard": 0.9}), dry_run=True)
    _, easy, hard, whole, _ = capsys.readouterr().out.splitlines()
    assert re.match(r"easy: .*think_win_share 0.3  break_even_alpha -0.8473 .* thinks less$", easy)
    assert re.match(r"hard: .*break_even_alpha 2.197  share_needed 0.7858 .* thinks more \(within noise\)$", hard)
    assert whole.startswith("all: mixed_pairs 20") and not (tmp_path / "run").exists()


def test_a_rows_alpha_and_the_length_of_a_thought_set_its_price(hybrid):
    long, short, direct = reply("think", length=40), reply("think", length=10), reply("direct")
    own = replace(long, row=long.row | {"alpha": 0})
    pairs = [Pair(long, direct, 1.0), Pair(direct, own, 1.0), Pair(short, long, 1.0)]
    log_ratios = torch.zeros(sum(example.reply_length for example in halves(pairs)))
    losses = pair_losses(log_ratios, pairs, replace(CONFIG, alpha_per_1k=50))
    assert losses.tolist() == pytest.approx([math.log1p(math.exp(-h)) for h in (1.3 + 2, -2, 0.5 - 2)])


def test_the_margin_is_split_between_the_first_token_and_the_rest(hybrid, hybrid_folder):
    moved = replace(hybrid, weights={name: weight * 0.9 for name, weight in hybrid.weights.items()})
    ours, theirs = hf_model(hybrid_folder), hf_model(hybrid_folder)
    theirs.load_state_dict(moved.weights)

    def parted(pair, length):
        cut = [replace(half, ids=half.ids[: half.prompt_length + length]) for half in halves([pair])]
        chosen, rejected = (hf_reply_logprob(ours, half) - hf_reply_logprob(theirs, half) for half in cut)
        return 0.1 * (chosen - rejected).item()

    mixed = three_pairs()[:2]
    figures = dpo_metrics(sharding.load(hybrid), sharding.load(moved, frozen=True), three_pairs(), CONFIG)
    assert figures["switch_margin"] == pytest.approx(sum(abs(parted(pair, 1)) for pair in mixed) / 2, abs=1e-5)
    assert figures["body_margin"] == pytest.approx(sum(abs(parted(p, 99) - parted(p, 1)) for p in mixed) / 2, abs=1e-5)


def test_a_run_from_before_a_setting_existed_is_the_same_run_at_its_default(scripted, tmp_path):
    flags = {"model": scripted, "rounds": 1} | contest(tmp_path, {"a": 0.5}) | {"balanced": False}
    command(dpo_tr, **flags)
    saved = json.loads((tmp_path / "run/config.json").read_text())
    del saved["record"]["identity"]["balanced"], saved["record"]["identity"]["alpha_per_1k"]
    (tmp_path / "run/config.json").write_text(json.dumps(saved))
    command(dpo_tr, **flags)
    with pytest.raises(UserError, match="balanced False, not True"):
        command(dpo_tr, **flags | {"balanced": True})


def sampled(folder, model, prompts, **flags):
    data = write_rows(folder / "in.jsonl", [{"prompt": prompt} for prompt in prompts])
    command(sample, model=model, data=data, out=folder / "out.jsonl", max_new_tokens=2, overwrite=True, **flags)
    return read_rows(folder / "out.jsonl")


@pytest.mark.parametrize(("shift", "temperature"), [(1, 1), (-1, 0.5), (0.01, 0), (-0.01, 0)])
def test_a_bias_is_added_before_the_temperature_and_only_a_switch_opens(shift, temperature, hybrid_folder, tmp_path):
    odds = hf_log_odds(hybrid_folder)  # of a random model, which by itself opens with any token
    rows = sampled(tmp_path, hybrid_folder, ["Q"], k=1000, think_bias=shift - odds, temperature=temperature)
    expected = 1 / (1 + math.exp(-shift / temperature)) if temperature else float(shift > 0)
    assert sum(row["mode"] == "think" for row in rows) / 1000 == pytest.approx(expected, abs=0.04)
    assert rows[0]["think_logit"] == pytest.approx(odds, abs=1e-4)
    assert all(row["format_error"] != "no switch token" for row in rows)


def test_a_rate_picks_the_highest_log_odds_and_its_threshold_repeats_the_choice(hybrid_folder, tmp_path, capsys):
    prompts = [f"{n}?" for n in range(50)]
    rows = sampled(tmp_path, hybrid_folder, prompts, think_rate=0.3)
    thinks = [row["mode"] == "think" for row in sorted(rows, key=lambda row: -row["think_logit"])]
    assert thinks == [True] * 15 + [False] * 35
    threshold = re.search(r"--think-threshold=(\S+)", capsys.readouterr().out)[1]
    assert sampled(tmp_path, hybrid_folder, prompts, think_threshold=threshold) == rows


@pytest.mark.parametrize("rate", [0, 0.25, 1])
def test_a_rate_is_met_when_all_prompts_tie(rate, scripted, tmp_path):
    assert sum(row["mode"] == "think" for row in sampled(tmp_path, scripted, ["Q"] * 20, think_rate=rate)) == 20 * rate


@pytest.mark.parametrize("flags", [{"think_rate": 30}, {"think_bias": 1, "mode": "think"}, {"think_bias": "nan"}])
def test_a_dial_that_makes_no_sense_is_refused(flags, scripted, tmp_path):
    with pytest.raises(UserError, match=r"share|one of|number"):
        sampled(tmp_path, scripted, ["Q"], **flags)


def test_in_a_mix_each_row_gets_its_own_verifier_and_the_rest_the_last_reward(tmp_path):
    (tmp_path / "a,b.py").write_text("def length(row, answer):\n    return len(answer)\n")
    rows = [
        {"answer": 0, "response": r"\boxed{0.0}"},
        {"answer": "e", "response": r"\boxed{e}"},
        {"answer": None, "response": "seven.."},
        {"answer": "B", "response": "Answer: b"},
        {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}], "response": "a, b", "answer": "a, b"},
        {"response": "two"},
    ]
    data = write_rows(tmp_path / "in.jsonl", [row | {"prompt": "Q"} for row in rows])
    command(reward, reward=f"choice,math,ifeval,{tmp_path}/a,b.py:length", data=data, out=tmp_path / "out.jsonl")
    assert [row["reward"] for row in read_rows(tmp_path / "out.jsonl")] == [1, 1, 7, 1, 0, 3]
