"""The baselines' advantages and losses, against their papers' equations in transformers."""

import math
import random
from dataclasses import replace

import pytest
import torch

import dpo_tr
import grpo
from helpers import command, gradients, hf_model, interrupt, read_rows, reply, unpack
from test_format1 import assert_same_model
from test_format2 import DPO
from training import sharding

CONFIG = grpo.Config(model="", data="")
REPLIES = [reply("think", 1, length=9, seed=1), reply("think", 1, "cut off", seed=2), reply("direct", 1, seed=3)]
REPLIES.append(reply("direct", 0, length=2, seed=4))


def test_advantages_match_a_count_by_hand():
    assert grpo.group_of(REPLIES, 0.25, CONFIG).advantages == pytest.approx([0.75, -0.25, 0.8, -0.2])
    deviation = math.sqrt((0.475**2 + 0.525**2) / 2)
    expected = [value / deviation for value in (0.475, -0.525, 0.525, -0.475)]
    assert grpo.group_of(REPLIES, None, CONFIG).advantages == pytest.approx(expected)
    assert grpo.group_of(REPLIES[:1] * 2, None, CONFIG).advantages == [0, 0]


@pytest.mark.parametrize(("balanced", "budget"), [(False, 100), (True, 100), (True, 1)])
def test_the_gradient_is_that_of_ppos_clipped_loss(balanced, budget, hybrid, hybrid_folder):
    theirs, group, gains = hf_model(hybrid_folder), grpo.group_of(REPLIES, 0.25, CONFIG), []
    for example, advantage in zip(group.examples, group.advantages, strict=True):
        ids = torch.tensor(example.ids).long()
        logprobs = (theirs(ids[None]).logits[0, 2:-1] / 0.7).log_softmax(1).gather(1, ids[3:, None])[:, 0]
        old = torch.cat([torch.tensor([0.5]).log(), logprobs[1:]]) if balanced else logprobs
        ratio = (logprobs - old.detach()).mean().exp()
        gains.append(torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    (-torch.stack(gains).mean()).backward()

    policy = sharding.load(hybrid)
    for terms in grpo.losses(policy, [group], replace(CONFIG, balanced=balanced, micro_batch_tokens=budget), 0):
        sharding.backward(terms["loss"])
    torch.testing.assert_close(gradients(policy), {name: p.grad for name, p in theirs.named_parameters()})


@pytest.fixture
def flags(trained):
    return {"preset": "tiny", "model": trained / "sft", "data": trained / "data/prompts.jsonl", "prompts_per_round": 30}


@pytest.mark.parametrize(("price", "low", "high"), [(1, 0, 0.2), (-1, 0.8, 1)])
def test_when_all_rewards_tie_the_price_alone_sets_the_think_rate(price, low, high, flags, tmp_path):
    (tmp_path / "flat.py").write_text("def reward(row, answer):\n    return 1\n")
    command(grpo, **flags, reward=f"{tmp_path}/flat.py:reward", price=price, rounds=15, lr=1e-3, out=tmp_path / "run")
    assert low <= read_rows(tmp_path / "run/metrics.jsonl")[-1]["think_rate"] <= high


def test_adaptthink_resumes_with_the_starting_models_baseline(flags, tmp_path, monkeypatch):
    flags |= {"balanced": True, "rounds": 3}
    command(grpo, **flags, out=tmp_path / "whole")
    interrupt(monkeypatch, grpo, "losses", 3)
    with pytest.raises(KeyboardInterrupt):
        command(grpo, **flags, save_every=0, out=tmp_path / "run")
    command(grpo, **flags, out=tmp_path / "run")
    whole, run = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in ("whole", "run"))
    assert whole == run
    distinct = {row["prompt"] for row in read_rows(flags["data"])}
    assert [row["replies"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [120 + 2 * len(distinct), 120, 120]


def test_rounding_error_is_no_advantage_and_no_preference():
    replies = [reply("direct", reward) for reward in (0.1 + 0.2, 0.3, 0.3)]
    assert grpo.group_of(replies, None, grpo.Config(model="", data="", price=0)).advantages == [0, 0, 0]
    assert dpo_tr.choose_pair(replies, random.Random(0)) is None
    priced = [reply("direct", 0.1), reply("think", 0.3)]
    assert grpo.group_of(priced, None, grpo.Config(model="", data="", price=0.2)).advantages == [0, 0]


def test_a_run_that_release_3_stopped_ends_as_it_would_have(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack("release3")
    flags = {name: value for name, value in DPO.items() if name != "pairs_per_update"}
    command(grpo, **flags, k=4, balanced=True, out="grpo-stopped")
    assert_same_model("grpo-stopped", "grpo-whole")
