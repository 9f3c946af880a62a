"""Pair choice, the regularized loss and whole rounds."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import dpo_tr
from dpo_tr import choose_pair
from helpers import (
    assistant,
    command,
    dpo_metrics,
    gradients,
    halves,
    hf_model,
    hf_reply_logprob,
    hf_tokenizer,
    prompts_of,
    read_rows,
    reply,
    save_random,
    three_pairs,
    user,
    write_rows,
)
from runtime.log import UserError
from runtime.settings import Sampling
from sample import Sampler, sample
from training import sharding
from training.metrics import damage, of_replies
from training.pairs import Pair, pair_metrics
from training.variants import Variants
from weights import checkpoint

CONFIG = dpo_tr.Config(model="", data="")


@pytest.mark.parametrize(
    ("chosen", "rejected", "label", "expected"),
    [
        ("think", "direct", 1.0, 0.2410),
        ("direct", "think", 1.0, 1.5410),
        ("think", "think", 1.0, 0.6931),
        ("think", "direct", 0.5, (0.2410 + 1.5410) / 2),
    ],
)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_equal_weights_give_the_closed_form_losses(chosen, rejected, label, expected, dtype, hybrid):
    policy, reference = sharding.load(hybrid, dtype), sharding.load(hybrid, dtype, frozen=True)
    pair = Pair(reply(chosen, length=30, seed=1), reply(rejected, seed=2), label)
    assert dpo_metrics(policy, reference, [pair], CONFIG)["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("triton", [False, True])
@pytest.mark.parametrize(("alpha", "beta", "budget"), [(1.3, 0.1, 100), (1.3, 0.1, 1), (0.0, 0.1, 30), (1.3, 0.4, 30)])
def test_loss_and_gradients_are_the_papers_equation_in_transformers(
    alpha, beta, budget, triton, hybrid, hybrid_folder, request
):
    if triton:
        request.getfixturevalue("kernels")
    moved = replace(hybrid, weights={name: weight * 0.9 for name, weight in hybrid.weights.items()})
    theirs, their_reference = hf_model(hybrid_folder), hf_model(hybrid_folder).requires_grad_(False)
    their_reference.load_state_dict(moved.weights)

    def loss(winner, loser):
        d = [
            hf_reply_logprob(theirs, y.example) - hf_reply_logprob(their_reference, y.example) for y in (winner, loser)
        ]
        return -F.logsigmoid(
            beta * (d[0] - d[1]) + alpha * ((winner.row["mode"] == "think") - (loser.row["mode"] == "think"))
        )

    a, tie, b = three_pairs()
    both_orders = (loss(tie.chosen, tie.rejected) + loss(tie.rejected, tie.chosen)) / 2
    expected = (loss(a.chosen, a.rejected) + both_orders + loss(b.chosen, b.rejected)) / 3
    expected.backward()

    policy, reference = sharding.load(hybrid, recompute=True), sharding.load(moved, frozen=True)
    config = replace(CONFIG, alpha=alpha, beta=beta, micro_batch_tokens=budget)
    assert dpo_metrics(policy, reference, [a, tie, b], config)["loss"] == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(gradients(policy), {name: p.grad for name, p in theirs.named_parameters()})


@pytest.mark.parametrize("budget", [1, 100])
def test_an_anchor_keeps_mixed_pairs_to_the_switch_and_charges_the_other_tokens(budget, hybrid, hybrid_folder):
    moved = replace(hybrid, weights={name: weight * 0.9 for name, weight in hybrid.weights.items()})
    theirs, their_reference = hf_model(hybrid_folder), hf_model(hybrid_folder).requires_grad_(False)
    their_reference.load_state_dict(moved.weights)

    def probabilities(model, y):
        ids = torch.tensor(y.example.ids).long()
        return model(ids[None]).logits[0, 2:-1].softmax(1).gather(1, ids[3:, None])[:, 0]

    replies = [reply(mode, length=4 + n, seed=n) for n, mode in enumerate(["think", "direct", "think", "think"])]
    new, old = ([probabilities(model, y) for y in replies] for model in (theirs, their_reference))
    a, b, c, d = ratios = [(p / q).log() for p, q in zip(new, old, strict=True)]
    kl = sum(ratio.square().sum() - ratio[1] ** 2 for ratio in ratios) / 2  # the switch is the second token
    kl += ((new[0][1] + new[1][1]) / (old[0][1] + old[1][1])).log() ** 2 / 2
    expected = (-F.logsigmoid(0.1 * (a[1] - b[1]) + 1.3) - F.logsigmoid(0.1 * (c.sum() - d.sum())) + 0.3 * kl) / 2
    expected.backward()

    policy, reference = sharding.load(hybrid), sharding.load(moved, frozen=True)
    pairs, config = [Pair(*replies[:2], 1.0), Pair(*replies[2:], 1.0)], replace(CONFIG, micro_batch_tokens=budget)
    found = dpo_metrics(policy, reference, pairs, config, anchor=0.3, switch_place=1)
    assert found["loss"] == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(gradients(policy), {name: p.grad for name, p in theirs.named_parameters()})


@pytest.mark.parametrize(
    ("flags", "anchor"), [({}, 0), ({"balanced": True}, 0.03), ({"balanced": True, "anchor": 0}, 0)]
)
def test_the_papers_loss_is_the_default_unless_modes_are_forced(flags, anchor, trained, capsys):
    config = dpo_tr.Config(
        model=str(trained / "sft"), data=str(trained / "data/prompts.jsonl"), reward="exact", **flags
    )
    rounds = dpo_tr.Rounds(dpo_tr.read_task(config, dpo_tr.__file__, "none"), config)
    assert dpo_tr.suited_to(rounds, config).anchor == anchor
    assert ("Loss: anchored" if anchor else "Loss: the paper's") in capsys.readouterr().out


def choices(group):
    """How often each (chosen index, rejected index, label) comes up over 400 seeds."""
    index = {id(member): position for position, member in enumerate(group)}
    pairs = [choose_pair(group, random.Random(seed)) for seed in range(400)]
    return Counter(pair and (index[id(pair.chosen)], index[id(pair.rejected)], pair.label) for pair in pairs)


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        ([("think", 0.2), ("direct", 0.9), ("think", -1), ("direct", 0)], {(1, 2, 1.0)}),
        ([("think", 1), ("direct", 1), ("think", 0), ("direct", 0)], {(w, r, 1.0) for w in (0, 1) for r in (2, 3)}),
        ([("think", 9, "cut off"), ("direct", -5), ("direct", -7)], {(1, 0, 1.0)}),
        ([("direct", 0, "stray tag"), ("think", 0)], {(1, 0, 1.0)}),
        ([("think", 1), ("direct", 1)], {(0, 1, 0.5), (1, 0, 0.5)}),
        ([("think", 1, "cut off"), ("direct", 0, "empty answer")], {None}),
        ([("think", 1), ("think", 1)], {None}),
    ],
)
def test_the_best_meets_the_worst_and_ties_fall_evenly(group, expected):
    counts = choices([reply(*member) for member in group])
    assert set(counts) == expected
    assert min(counts.values()) > 0.7 * 400 / len(expected)


def test_a_group_that_ties_gives_a_mixed_pair():
    counts = choices([reply("think"), reply("think"), reply("direct"), reply("think")])
    assert all(2 in (chosen, rejected) and label == 0.5 for chosen, rejected, label in counts)


def test_round_metrics_match_a_count_by_hand():
    think, direct, cut = (
        reply("think", 1.0, length=10),
        reply("direct", 0.5, length=2),
        reply("think", 0, "cut off", 40),
    )
    pairs = [Pair(think, direct, 1.0)] * 3 + [Pair(direct, cut, 1.0), Pair(direct, think, 0.5), Pair(think, cut, 1.0)]
    metrics = of_replies([think, think, cut, direct]) | pair_metrics(pairs)
    expected = {"think_rate": 0.75, "mixed_share": 5 / 6, "think_win_share": 0.7, "break_even_alpha": math.log(7 / 3)}
    expected |= {"think_reward": 2 / 3, "think_tokens": 20, "think_cut_off_rate": 1 / 3}
    expected |= {"direct_reward": 0.5, "direct_tokens": 2, "direct_cut_off_rate": 0}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def run(trained, out, **flags):
    defaults = {"preset": "tiny", "model": trained / "sft", "data": trained / "data/prompts.jsonl", "out": out}
    command(dpo_tr, **defaults | {"prompts_per_round": 30, "pairs_per_update": 10} | flags)
    return read_rows(out / "metrics.jsonl")


@pytest.mark.parametrize(("alpha", "low", "high"), [(3, 0, 0.15), (-3, 0.85, 1)])
def test_when_all_rewards_tie_alpha_alone_sets_the_think_rate(alpha, low, high, trained, tmp_path):
    (tmp_path / "flat.py").write_text("def reward(row, answer):\n    return 1\n")
    metrics = run(trained, tmp_path / "run", reward=f"{tmp_path}/flat.py:reward", alpha=alpha, rounds=10)
    assert 0.3 < metrics[0]["think_rate"] < 0.7
    assert low <= metrics[-1]["think_rate"] <= high


def test_rounds_walk_through_the_prompts_and_save_their_scored_samples(trained, tmp_path):
    metrics = run(trained, tmp_path, rounds=3)
    rounds = [read_rows(tmp_path / f"samples/round-{number}.jsonl") for number in (1, 2, 3)]
    assert Counter(Counter(row["id"] for rows in rounds for row in rows).values()) == {4: 90}
    for rows, logged in zip(rounds, metrics, strict=True):
        assert all(row["reward"] == (row["response"] == row["answer"] and row["finish"] == "stop") for row in rows)
        assert logged["think_rate"] == pytest.approx(sum(bool(row["thought"]) for row in rows) / 120)


def test_the_next_round_draws_new_replies_to_the_same_prompt(trained, tmp_path):
    data = write_rows(tmp_path / "one.jsonl", [{"prompt": "321032103210%7", "answer": "0"}])
    run(trained, tmp_path / "run", data=data, rounds=2, lr=1e-12)
    first, second = ([row["thought"] for row in read_rows(tmp_path / f"run/samples/round-{n}.jsonl")] for n in (1, 2))
    assert first != second


def test_each_pair_carries_its_own_prompt(hybrid):
    prompts = prompts_of([{"prompt": text} for text in ("a", "b" * 30, "c" * 7)], hybrid, "auto")
    samples = sample(Sampler(hybrid), prompts, Sampling(k=4, max_new_tokens=40, max_batch=5))
    scored = [replace(s, row=s.row | {"reward": index, "format_error": None}) for index, s in enumerate(samples)]
    pairs = dpo_tr.choose_pairs([scored[:4], scored[4:8], scored[8:]], 1, dpo_tr.Config(model="", data=""))
    assert [(pair.chosen.row["reward"], pair.rejected.row["reward"]) for pair in pairs] == [(3, 0), (7, 4), (11, 8)]
    for pair, prompt in zip(pairs, prompts, strict=True):
        assert all(half.ids[: half.prompt_length].tolist() == prompt.ids for half in halves([pair]))


def test_an_edited_reward_function_is_not_the_same_run(trained, tmp_path):
    flags = {"reward": f"{tmp_path}/mine.py:f", "rounds": 1}
    (tmp_path / "mine.py").write_text("f = lambda row, answer: 1")
    run(trained, tmp_path / "run", **flags)
    (tmp_path / "mine.py").write_text("f = lambda row, answer: 2")
    with pytest.raises(UserError, match="other contents in --reward"):
        run(trained, tmp_path / "run", **flags)


def test_a_round_of_nothing_but_cut_off_replies_changes_no_weight(trained, tmp_path):
    with pytest.raises(UserError, match=r"no prompt got a well-formed reply in both modes.*--max-new-tokens"):
        run(trained, tmp_path, rounds=1, max_new_tokens=1)
    [metrics] = run(trained, tmp_path, rounds=1, max_new_tokens=1, alpha=0)
    assert (metrics["pairs"], metrics["updates"], metrics["loss"]) == (0, 0, None)
    before, after = (checkpoint.read(str(folder)).weights for folder in (trained / "sft", tmp_path))
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_training_against_a_neural_reward_model_with_its_own_tokenizer_raises_its_score(trained, tmp_path):
    judge = save_random(tmp_path / "judge", "llama", "SequenceClassification", num_labels=1)
    tokenizer = hf_tokenizer(tmp_path / "judge")
    assert tokenizer.get_vocab() != hf_tokenizer(trained / "sft/model").get_vocab()
    metrics = run(trained, tmp_path / "run", reward=tmp_path / "judge", rounds=9, alpha=0)
    for row in read_rows(tmp_path / "run/samples/round-1.jsonl")[:20]:
        ids = tokenizer.apply_chat_template([user(row["prompt"]), assistant(row["response"])])["input_ids"]
        assert row["reward"] == pytest.approx(judge(torch.tensor([ids])).logits.item(), abs=1e-4)
    first_pass, last_pass = (sum(row["reward"] for row in rounds) for rounds in (metrics[:3], metrics[6:]))
    assert last_pass > first_pass  # three rounds cover each prompt once


def test_the_samples_mark_each_pair_and_earlier_models_can_be_kept(trained, tmp_path):
    metrics = run(trained, tmp_path / "three", rounds=3, keep_every=1)
    rows = read_rows(tmp_path / "three/samples/round-1.jsonl")
    marked = [{row.get("pair"): row["reward"] for row in rows[start : start + 4]} for start in range(0, 120, 4)]
    assert sum(row.get("pair") is not None for row in rows) == 2 * metrics[0]["pairs"]
    assert {group["chosen"] - group["rejected"] for group in marked if "chosen" in group} - {0} == {1}
    run(trained, tmp_path / "two", rounds=2)
    kept, whole = (tmp_path / path / "model.safetensors" for path in ("three/model-round-2", "two/model"))
    assert kept.read_bytes() == whole.read_bytes() and (tmp_path / "three/model-round-1/config.json").exists()


def test_the_logged_log_ratios_and_kl_are_those_of_transformers(hybrid, hybrid_folder):
    moved = replace(hybrid, weights={name: weight * 0.9 for name, weight in hybrid.weights.items()})
    theirs, their_reference = hf_model(hybrid_folder), hf_model(hybrid_folder)
    their_reference.load_state_dict(moved.weights)
    pair = Pair(reply("think", length=2, seed=1), reply("direct", length=2, seed=2), 1.0)

    def log_ratio(example, length):
        start = replace(example, ids=example.ids[: 3 + length])
        return (hf_reply_logprob(theirs, start) - hf_reply_logprob(their_reference, start)).item()

    bodies = [log_ratio(half, 2) - log_ratio(half, 1) for half in pair.examples]
    expected = {"kl": sum(math.exp(-body) - 1 + body for body in bodies) / 2}
    expected |= {f"{side}_log_ratio": log_ratio(getattr(pair, side).example, 2) for side in ("chosen", "rejected")}
    found = dpo_metrics(sharding.load(hybrid), sharding.load(moved, frozen=True), [pair], CONFIG)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("right", "warns"), [(50, False), (45, False), (15, True)])
def test_a_collapse_is_told_from_noise(right, warns, tmp_path):
    replies = [reply("think", int(number < right)) for number in range(64)]
    assert bool(damage(replies, write_rows(tmp_path / "metrics.jsonl", [{"think_reward": 0.8}]))) == warns


def test_a_run_whose_reward_collapses_says_so(trained, tmp_path, capsys):
    run(trained, tmp_path, rounds=2, lr=0.05, prompts_per_round=90, balanced=True)
    assert "WARNING: the reward of" in capsys.readouterr().out


def test_a_bare_model_is_anchored_when_balanced_and_a_run_says_what_it_will_sample(hybrid_folder, tmp_path, capsys):
    flags = {"model": hybrid_folder, "data": write_rows(tmp_path / "a.jsonl", [{"prompt": "Q", "answer": "1"}])}
    flags |= {"reward": "exact", "rounds": 2, "prompts_per_round": 3, "max_new_tokens": 2, "alpha": 0}
    command(dpo_tr, **flags, balanced=True, out=tmp_path / "out")
    said = capsys.readouterr().out
    assert "anchored, with weight 0.03" in said and "2 rounds will sample 24 replies" in said and "time_left" in said


@pytest.mark.parametrize(
    ("labels", "odds", "target", "expected"),
    [
        ([1, 1, 0.5, 0.5], 1, 0.5, math.log(4 / 2)),  # on target: three wins and a loss, and one more of each
        ([1, 1], 4, 0.3, math.log(3) + 0.5 / 0.2888),  # thinks on 80%
        ([], 1 / 4, 0.7, -0.5 / 0.2888),
    ],
)
def test_a_rounds_alpha_is_the_break_even_plus_a_push_towards_the_think_rate(labels, odds, target, expected):
    pairs = [Pair(reply("think"), reply("direct"), label) for label in labels]
    pairs.append(Pair(reply("think"), reply("think"), 1))  # which says nothing about the modes
    group = [reply("think"), reply("direct"), reply("direct", error="cut off")]
    for sampled, logit in zip(group, [0.7 * math.log(odds)] * 2 + [None], strict=True):
        sampled.row["think_logit"] = logit
    assert Variants(replace(CONFIG, think_rate=target)).alpha([group], pairs) == pytest.approx(expected)
    assert Variants(CONFIG).alpha([group], pairs) == 1.3


@pytest.mark.parametrize("rate", [0, 1, 30, math.nan])
def test_a_think_rate_is_a_share(rate):
    with pytest.raises(UserError, match="between 0 and 1"):
        replace(CONFIG, think_rate=rate)
