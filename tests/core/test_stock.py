"""Models that people already have: the switch in Qwen3's template and in R1's, through every command."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import dpo_tr
import sample
import stand_ins
from helpers import command, dpo_metrics, hf_model, hf_reply_logprob, hf_tokenizer, read_rows, reply, user
from runtime.log import UserError
from sample import load
from training import sharding
from training.pairs import Pair


@pytest.fixture(scope="module", params=["qwen3", "r1"])
def stock(request, trained, tmp_path_factory):
    qwen3 = request.param == "qwen3" and stand_ins.qwen3_template(request.getfixturevalue("public_data"))
    return stand_ins.make(trained, qwen3 or stand_ins.R1, tmp_path_factory.mktemp("stock") / request.param, steps=120)


def test_the_log_odds_are_against_the_direct_token_and_either_mode_can_be_forced(stock):
    tokenizer, inside = hf_tokenizer(stock), stock.name == "r1"
    ids = tokenizer.encode(stand_ins.prompt_text(tokenizer, "31%7") + ("" if inside else "<think>\n"))
    [direct] = tokenizer.encode("</think>" if inside else "\n")
    p_direct = hf_model(stock)(torch.tensor([ids])).logits[0, -1].double().softmax(0)[direct].item()
    sampler = load(str(stock))
    for mode in "auto", "think", "direct":
        [row] = sampler.generate(["31%7"], mode, max_new_tokens=32)
        assert row["think_logit"] == pytest.approx(math.log((1 - p_direct) / p_direct), abs=1e-3)
        assert (row["mode"], row["format_error"]) == ("direct" if mode == "direct" else "think", None)


def test_a_thought_that_is_forced_is_never_empty_and_the_dial_meets_its_rate(stock, trained, tmp_path):
    flags = {"preset": "tiny", "model": stock, "data": trained / "data/test.jsonl"}
    command(sample, **flags, think_rate=0.3, out=tmp_path / "dial")
    assert sum(row["mode"] == "think" for row in read_rows(tmp_path / "dial")) == 0.3 * 30
    command(sample, **flags, mode="think", k=4, temperature=3, out=tmp_path / "hot")
    forced = read_rows(tmp_path / "hot")
    assert len(forced) == 120 and all(row["mode"] == "think" for row in forced)


def test_dpo_tr_samples_both_modes_unasked_and_keeps_the_template(stock, trained, tmp_path, capsys):
    flags = {"preset": "tiny", "model": stock, "data": trained / "data/prompts.jsonl", "prompts_per_round": 30}
    command(dpo_tr, **flags, rounds=1, out=tmp_path)
    [metrics] = read_rows(tmp_path / "metrics.jsonl")
    assert metrics["think_rate"] == 0.5 and metrics["mixed_share"] > 0.3 and "always thinks" in capsys.readouterr().out
    ours, theirs = (hf_tokenizer(folder) for folder in (tmp_path / "model", stock))
    assert ours.chat_template.startswith(theirs.chat_template.rstrip())
    for options in {}, {"enable_thinking": False}, {"force_thinking": True}:
        new, old = (
            tokenizer.apply_chat_template([user("Q")], add_generation_prompt=True, tokenize=False, **options)
            for tokenizer in (ours, theirs)
        )
        assert new == old + ("<think>\n" if "force_thinking" in options and stock.name == "qwen3" else "")


def test_a_model_with_no_switch_is_not_trained_as_if_it_had_one(smollm, trained, tmp_path):
    with pytest.raises(UserError, match="no switch"):
        command(dpo_tr, preset="tiny", model=smollm, data=trained / "data/prompts.jsonl", out=tmp_path)


def test_with_even_odds_a_pairs_margin_starts_at_the_policys_own_log_odds(hybrid, hybrid_folder):
    think, direct = reply("think", length=5, seed=1), reply("direct", seed=1)
    direct.example.ids[3] = think.example.ids[3] + 1
    first = replace(direct.example, ids=direct.example.ids[:4])
    p_direct = hf_reply_logprob(hf_model(hybrid_folder), first).exp()
    expected = -F.logsigmoid(0.1 * ((1 - p_direct) / p_direct).log() + 1.3)
    models, config = (sharding.load(hybrid), sharding.load(hybrid, frozen=True)), dpo_tr.Config(model="", data="")
    found = dpo_metrics(*models, [Pair(think, direct, 1.0)], config, even_odds=True)
    assert found["loss"] == pytest.approx(expected.item(), abs=1e-5)
