"""switch.py: what it changes in a model, what it leaves, and what it says. Rewards here follow a known rule."""

import json
import random
import shutil
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import sft
import stand_ins
import switch
from forking import forked
from helpers import command, edit_json, hf_model, hf_tokenizer, interrupt, read_rows, save_hybrid, unpack, write_rows
from routing import check, neurons, probe, rule
from routing.labels import Labels
from routing.probe import Probe, Ridge, Router
from runtime.flags import flags_of
from runtime.log import UserError
from sample import load
from test_format2 import SAMPLE
from text.prompts import Sequence

MLP = "model.layers.2.mlp"
THINGS = ["fruit", "bird", "flower", "fish", "car", "stone", "drink", "flag"]


def run(out, **flags):
    command(switch, **{"dtype": "fp32", "max_new_tokens": 32} | flags, out=out)
    return json.loads((out / "summary.json").read_text())


@pytest.fixture(scope="module")
def replies(trained):
    """As if thinking were always right, and a direct reply only on easy prompts."""
    rows = []
    for number, row in enumerate(random.Random(0).sample(read_rows(trained / "data/sft.jsonl")[::2], 300), 1):
        question, answer = row["messages"]
        shared = {"prompt": question["content"], "domain": row["domain"], "prompt_number": number}
        shared |= {"response": answer["content"], "answer": answer["content"]}
        thought = answer["reasoning_content"]
        rows.append(shared | {"asked": "think", "thought": thought, "tokens": 8 + len(thought), "reward": 1})
        rows.append(shared | {"asked": "direct", "thought": "", "tokens": 4, "reward": int(row["domain"] == "easy")})
    return [row for row in rows if row["domain"] != "medium"]


@pytest.fixture(scope="module")
def samples(replies, tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("samples") / "samples.jsonl", replies)


@pytest.fixture(scope="module")
def fitted(trained, samples, tmp_path_factory):
    out = tmp_path_factory.mktemp("fitted")
    run(out, model=trained / "sft", samples=samples)
    return out


@torch.no_grad()
def logprobs(folder, rows, inside=False):
    """Each reply's next-token log-probs at the switch, and at its other tokens, by transformers in fp32."""
    model, tokenizer, at_switch, others = hf_model(folder), hf_tokenizer(folder), [], []
    for row in rows:
        prompt = stand_ins.prompt_text(tokenizer, row["prompt"])
        start = prompt if inside else prompt + "<think>\n"
        thought = row["thought"] + "\n" * (bool(row["thought"]) or not inside)
        ids = tokenizer.encode(f"{start}{thought}</think>\n\n{row['response']}")
        values = model(torch.tensor([ids])).logits[0].double().log_softmax(1)
        first, place = len(tokenizer.encode(prompt)) - 1, len(tokenizer.encode(start)) - 1
        at_switch.append(values[place])
        others += [values[first:place], values[place + 1 :]]
    [direct] = tokenizer.encode("</think>" if inside else "\n")
    return torch.stack(at_switch), torch.cat(others), direct


def divergence(old, new):
    return (old.exp() * (old - new)).sum(1).mean().item()


def assert_routes_and_keeps_the_rest(before, after, rows, inside=False):
    (old_switch, old, direct), (new_switch, new, _) = (logprobs(folder, rows, inside) for folder in (before, after))
    thinks, hard = 1 - new_switch[:, direct].exp(), torch.tensor([row["domain"] == "hard" for row in rows])
    assert thinks[hard].mean() > 0.9 and thinks[~hard].mean() < 0.1
    assert divergence(old, new) < 1e-5
    openers = (x[hard].index_fill(1, torch.tensor(direct), -1e4).log_softmax(1) for x in (old_switch, new_switch))
    assert divergence(*openers) < 0.01  # the thought's first token


def changed(before, after):
    """For each weight that differs, the rows that do, or for a down projection the columns."""
    old, new = (load_file(folder / "model.safetensors") for folder in (before, after))
    assert old.keys() == new.keys() and all(old[name].dtype == new[name].dtype for name in old)
    differs = {name: old[name] != new[name] for name in old if not old[name].equal(new[name])}
    return {name: mask.any(int("down" not in name)).nonzero()[:, 0].tolist() for name, mask in differs.items()}


def edited(source, folder, change):
    shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_one_neuron_changes_and_it_routes_without_touching_other_tokens(trained, fitted, replies):
    neurons = json.loads((fitted / "summary.json").read_text())["neurons"]
    assert len(neurons) == 1  # the toy is too narrow for a guard
    expected = {f"{MLP}.{name}_proj.weight": neurons for name in ("gate", "up", "down")}
    assert changed(trained / "sft/model", fitted / "model") == expected
    assert_routes_and_keeps_the_rest(trained / "sft/model", fitted / "model", replies[:80])
    for name in "config.json", "tokenizer_config.json", "tokenizer.json", "generation_config.json":
        assert (fitted / "model" / name).read_bytes() == (trained / "sft/model" / name).read_bytes()


def test_a_second_fit_reuses_the_neurons_and_samples_nothing(trained, fitted, replies, tmp_path, monkeypatch):
    monkeypatch.setattr("sample.Engine", None)
    summary = run(tmp_path, model=fitted, samples=fitted / "samples.jsonl", think_rate=0.2)
    assert list(changed(trained / "sft/model", tmp_path / "model").values()) == [summary["neurons"]] * 3
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == len(summary["neurons"])
    at_switch, _, direct = logprobs(tmp_path / "model", replies[::2])
    assert 1 - at_switch[:, direct].exp().mean() == pytest.approx(0.2, abs=0.08)


def test_fitting_an_edited_model_is_fitting_its_source(trained, fitted, replies, tmp_path):
    for name, model in {"again": fitted, "source": trained / "sft"}.items():
        run(tmp_path / name, model=model, samples=fitted / "samples.jsonl", think_rate=0.7)
    again, source = (logprobs(tmp_path / name / "model", replies[::2])[0].exp() for name in ("again", "source"))
    assert (again - source).abs().max() < 0.02


def test_an_r1_style_model_keeps_its_thoughts_first_token(trained, samples, replies, tmp_path):
    model = stand_ins.make(trained, stand_ins.R1, tmp_path / "r1", steps=60)
    run(tmp_path / "out", model=model, samples=samples)
    assert_routes_and_keeps_the_rest(model, tmp_path / "out/model", replies[:80], inside=True)


def test_log_odds_of_30_against_a_direct_reply_and_huge_activations_in_bf16(trained, samples, replies, tmp_path):
    def like_qwen3(weights):
        # One dimension of the last MLP's input is a thousand times the others, and the weights that read it are small.
        weights["model.layers.2.post_attention_layernorm.weight"][0] *= 1024
        for name in "gate", "up":
            weights[f"{MLP}.{name}_proj.weight"][:, 0] /= 1024
        weights["model.norm.weight"] *= 5
        weights.update({name: weight.bfloat16() for name, weight in weights.items()})

    always = stand_ins.make(trained, hf_tokenizer(trained / "sft/model").chat_template, tmp_path / "a", steps=150)
    model = edited(always, tmp_path / "model", like_qwen3)
    at_switch, _, direct = logprobs(model, replies[:80])
    assert at_switch[:, direct].median() < -30
    run(tmp_path / "out", model=model, samples=samples)
    assert_routes_and_keeps_the_rest(model, tmp_path / "out/model", replies[:80])


def test_the_gate_stays_shut_through_thoughts_of_16k_tokens(trained, replies, tmp_path):
    model, rng = tmp_path / "model", random.Random(0)
    shutil.copytree(trained / "sft/model", model)
    edit_json(model / "config.json", max_position_embeddings=17000)
    rows = [dict(row) for row in replies[:120]]
    for row in rows[0:6:2]:
        row["thought"] = "".join(rng.choices("0123456789", k=16384))
    run(tmp_path / "out", model=model, samples=write_rows(tmp_path / "samples.jsonl", rows[2:]))
    (_, old, _), (_, new, _) = (logprobs(folder, rows[:1]) for folder in (model, tmp_path / "out/model"))
    assert len(old) > 16384 and divergence(old, new) < 1e-5


def labels_of(found):
    rows = [dict(zip(("prompt", "asked", "reward", "format_error"), row, strict=True)) for row in found]
    labels = Labels([row | {"tokens": 1, "finish": "length" if row["format_error"] else "stop"} for row in rows])
    return labels, np.argsort([group[0]["prompt"] for group in labels.groups])


def test_a_cut_off_thought_is_not_charged_another_prompts_lowest_reward():
    found = [("a", "direct", 0, None), ("a", "think", 1, None), ("a", "think", 1, "cut off")]
    found += [("b", "direct", -12, None), ("b", "think", -3, "cut off"), ("b", "think", -2, None)]
    labels, order = labels_of(found)
    assert labels.gain[order].tolist() == [0.5, 5]


def test_a_prompt_whose_thought_was_cut_off_is_routed_as_if_it_had_ended_well():
    found = [("a", "direct", 0, None), ("a", "think", 1, None), ("b", "direct", 1, None), ("b", "think", 0, "cut off")]
    labels, order = labels_of([*found, ("c", "direct", 0, None), ("c", "think", 0, "cut off")])
    assert (labels.gain[order].tolist(), labels.gain_if_finished[order].tolist()) == ([1, -1, 0], [1, 0, 1])


def rule_for(labels, **aim):
    """With a probe that knows every gain and cost."""
    router = Router(*(Probe(torch.zeros(1), torch.tensor(v).float()) for v in (labels.gain, labels.cost)), None)
    return rule.choose(rule.Curves(labels, router, 0, None, np.zeros((2, 1, len(labels.gain)))), rule.Aim(**aim))


def test_of_two_equal_gains_the_cheaper_comes_first(replies):
    labels = Labels([row | {"reward": int(row["asked"] == "think")} for row in replies])
    price = rule_for(labels, think_rate=0.5).price
    assert (labels.gain > price * labels.cost).tolist() == [group[0]["domain"] == "easy" for group in labels.groups]


def test_keep_is_a_share_of_the_best_gain_where_thinking_also_hurts(replies):
    labels = Labels([row | {"reward": int((row["asked"] == "think") == (row["domain"] == "hard"))} for row in replies])
    thinks = rule_for(labels, keep=0.95).thinks
    assert thinks[labels.gain > 0].mean() >= 0.95 and thinks[labels.gain < 0].max() < 0.01


def test_the_probes_predictions_are_those_of_weighted_fits_that_leave_each_row_out(monkeypatch):
    torch.manual_seed(0)
    n, targets, copies = torch.randn(30, 5), torch.randn(30).double().numpy(), np.arange(30) % 3 + 1
    monkeypatch.setattr(probe, "STRENGTHS", [2.0])
    x = (n / (n.var(0) + 0.003 * n.square().mean(0)).sqrt()).double().numpy()
    for row, prediction in enumerate(Ridge(n, copies).fit(targets).held_out):
        rest, y = (np.delete(values, row, 0).repeat(np.delete(copies, row), 0) for values in (x, targets))
        assert prediction == pytest.approx(
            x[row] @ np.linalg.solve(rest.T @ rest + 10 * np.eye(5), rest.T @ y), abs=1e-5
        )


def test_a_prompts_rows_are_left_out_together(monkeypatch):
    torch.manual_seed(0)
    n, targets, runs = torch.randn(12, 5), torch.randn(12).double().numpy(), [3, 0, 5, 4]
    monkeypatch.setattr(probe, "STRENGTHS", [2.0])
    x, owner = (n / (n.var(0) + 0.003 * n.square().mean(0)).sqrt()).double().numpy(), np.arange(4).repeat(runs)
    for row, prediction in enumerate(Ridge(n, runs=runs).fit(targets).held_out):
        rest, y = x[owner != owner[row]], targets[owner != owner[row]]
        expected = x[row] @ np.linalg.solve(rest.T @ rest + 10 * np.eye(5), rest.T @ y)
        assert prediction == pytest.approx(expected, abs=1e-5)


def test_noise_seldom_passes_for_a_probe_and_a_real_pattern_does():
    torch.manual_seed(0)
    n, rng = torch.randn(60, 16) + 3, np.random.default_rng(0)
    chances = [Ridge(n).chance(rng.integers(2, size=60).astype(float)) for _ in range(100)]
    assert sum(chance <= 0.05 for chance in chances) <= 10
    assert Ridge(n).chance((n[:, 0] > 3).double().numpy()) <= 0.002


def test_copies_of_a_prompt_are_one_prompt_and_numbers_do_not_join_different_ones(replies):
    hard = [row | {"prompt_number": 1} for row in replies if row["domain"] == "hard"][:50]
    labels = Labels(hard * 8)
    assert labels.copies.tolist() == [8] * 25


def test_the_report_has_each_router_and_domain(fitted):
    parts = json.loads((fitted / "summary.json").read_text())["parts"]
    assert list(parts) == ["all", "domain easy", "domain hard"] and (fitted / "frontier.png").exists()
    rewards = {name: parts["all"][name]["reward"][0] for name in ("never-thinking", "always-thinking", "switch")}
    assert rewards == pytest.approx({"never-thinking": 0.5, "always-thinking": 1, "switch": 0.975}, abs=0.025)
    assert parts["all"]["over_random"][1] > 0


def test_the_report_says_what_is_saved_and_lost_against_always_thinking(fitted, trained, samples, capsys):
    whole = run(fitted, model=trained / "sft", samples=samples)["parts"]["all"]
    (reward, tokens), (always_reward, always_tokens) = (
        [whole[name][key][0] for key in ("reward", "tokens")] for name in ("switch", "always-thinking")
    )
    for name, expected in {"tokens_saved": 1 - tokens / always_tokens, "reward_change": reward - always_reward}.items():
        assert whole[name][0] == pytest.approx(expected) and whole[name][1] <= expected <= whole[name][2]
    assert f"saves {whole['tokens_saved'][0]:.0%} of tokens (" in capsys.readouterr().out


def coin(row):
    return random.Random(row["prompt"]).random()


@pytest.mark.parametrize(
    ("change", "said", "cause", "can_insist"),
    [
        (lambda row: {"reward": int(row["asked"] == "think" or coin(row) < 0.5)}, "NO BETTER", "no better than", True),
        (lambda row: {"reward": coin(row)}, "gains nothing", "no point on the curve", True),
        (lambda row: {"reward": int(row["asked"] == "direct")}, "LOSES", "no point on the curve", True),
        (lambda row: {"reward": 0}, "gains nothing", "reward is 0: check that --reward", False),
        (lambda row: {"finish": "length"} if coin(row) < 0.8 else {}, "were cut off", "--think-budget", False),
    ],
)
def test_where_it_cannot_tell_it_reports_and_writes_no_model(
    change, said, cause, can_insist, trained, replies, tmp_path, capsys
):
    flags = {"model": trained / "sft", "samples": write_rows(tmp_path / "in.jsonl", [r | change(r) for r in replies])}
    with pytest.raises(UserError, match=cause):
        run(tmp_path / "out", **flags)
    assert said in capsys.readouterr().out and (tmp_path / "out/summary.json").exists()
    with suppress(UserError):
        assert not (tmp_path / "out/model").exists()
        run(tmp_path / "out", **flags, think_rate=1)
    assert (tmp_path / "out/model").exists() == can_insist


def test_an_edit_that_fails_its_check_names_the_failure_and_keeps_the_samples(trained, samples, tmp_path, monkeypatch):
    fit = neurons.fit_gate
    monkeypatch.setattr(neurons, "fit_gate", lambda score, switch, others, depth: fit(score, switch, others, 10))
    with pytest.raises(UserError, match=r"failed its check, as .* reply would change \(\w+_kl is"):
        run(tmp_path, model=trained / "sft", samples=samples)
    kept = [
        {key: row[key] for key in row.keys() - {"invented_prompts", "trials"}}
        for row in read_rows(tmp_path / "samples.jsonl")
    ]
    assert not (tmp_path / "model").exists() and kept == read_rows(samples)


def test_one_token_that_changes_fails_the_check():
    measures = {"mismatch": 0, "first_token_kl": 0, "mean_kl": 1e-6, "largest_kl": 0.02}
    assert "largest_kl" in check.failure(measures) and not check.failure(measures | {"largest_kl": 0.005})


def test_samples_are_scored_again_by_a_reward_and_refused_for_another_model(trained, hybrid_folder, replies, tmp_path):
    flags = {"preset": "tiny", "model": trained / "sft", "think_rate": 0.5}
    run(tmp_path / "first", **flags, data=trained / "data/prompts.jsonl")
    (tmp_path / "mine.py").write_text("def reward(row, answer):\n    return 7 + (row['mode'] == 'think')\n")
    flags["samples"] = tmp_path / "first/samples.jsonl"
    assert run(tmp_path / "again", **flags, reward=f"{tmp_path}/mine.py:reward")["parts"]["all"]["gain"][0] > 0.9
    assert {row["reward"] for row in read_rows(tmp_path / "again/samples.jsonl")} == {7, 8}
    with pytest.raises(UserError, match="another model's replies"):
        run(tmp_path / "other", **flags | {"model": hybrid_folder})


def test_labels_are_drawn_as_the_model_is_served_unless_flags_say_otherwise(trained, tmp_path):
    model = shutil.copytree(trained / "sft/model", tmp_path / "model")
    edit_json(model / "generation_config.json", temperature=0.3, top_p=0.9, top_k=5)
    config = switch.Config(model=str(model), data="-", out="-", reward="exact")
    for given, expected in [({}, (0.3, 0.9, 5)), ({"temperature": 0.7, "top_k": 0}, (0.7, 0.9, 0))]:
        settings = switch.as_served(replace(config, **given), 300).sampling(1)
        assert (settings.temperature, settings.top_p, settings.top_k) == expected


def test_on_real_weights_unfamiliar_prompts_think_and_familiar_ones_follow_their_labels(smollm, tmp_path):
    """SmolLM2, briefly taught both openings. As in SmolLM3, the rows of its two switch tokens are much alike."""
    sums = [f"What is {a} plus {b}?" for a in range(12, 20) for b in range(3, 9)]
    colours = [f"Name a {c} {t}." for c in ("red", "blue", "green", "white", "black", "pink") for t in THINGS]
    rows = [
        {"prompt": text, "asked": mode, "thought": thought, "response": "I know it.", "tokens": 5 + len(thought)}
        | {"reward": int(mode == "think" or text in colours)}
        for text in sums + colours
        for mode, thought in [("think", "Let me see."), ("direct", "")]
    ]
    lessons = write_rows(tmp_path / "sft.jsonl", random.Random(0).sample(rows, 24))
    command(
        sft,
        model=smollm,
        data=lessons,
        epochs=1,
        batch_tokens=150,
        lr=3e-4,
        activation_checkpointing=False,
        out=tmp_path / "sft",
    )
    assert run(tmp_path / "out", model=tmp_path / "sft", samples=write_rows(tmp_path / "in.jsonl", rows))["guard"] < 0.1
    assert [len(rows) for rows in changed(tmp_path / "sft/model", tmp_path / "out/model").values()] == [2] * 3

    model, tokenizer = hf_model(tmp_path / "out/model"), hf_tokenizer(tmp_path / "out/model")
    for text, opening in {
        "What is 21 plus 5?": "\n",
        "Name a yellow fruit.": "\n\n",
        "My landlord has kept my deposit for three months. What are my rights, and how do I get it back?": "\n",
        "Write a Python function that merges two sorted lists, and explain its complexity.": "\n",
    }.items():
        ids = tokenizer.encode(stand_ins.prompt_text(tokenizer, text) + "<think>")
        likeliest = model(torch.tensor([ids])).logits[0, -1].softmax(0).max(0)
        assert tokenizer.decode(likeliest.indices) == opening and likeliest.values > 0.8, text


def test_a_mixture_of_experts_is_refused_before_any_sampling(trained, tmp_path):
    experts = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    with pytest.raises(UserError, match="mixture of experts"):
        run(
            tmp_path / "out",
            model=save_hybrid(tmp_path, **experts),
            reward="exact",
            data=trained / "data/prompts.jsonl",
        )
    assert not (tmp_path / "out").exists()


def test_it_resumes_and_two_ranks_draw_the_same_replies(trained, tmp_path, monkeypatch):
    flags = {"model": trained / "sft", "data": trained / "data/prompts.jsonl", "preset": "tiny", "max_batch": 16}
    flags["think_rate"] = 0.5
    calls = interrupt(monkeypatch, Sequence, "fields", 200)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "one", **flags)
    summary = run(tmp_path / "one", **flags)
    assert (
        len(calls) == summary["replies"] + 1 + 128 + 56
    )  # the one stopped, invented prompts, and trials with no tools
    result = forked("switch.py", *flags_of(flags | {"out": tmp_path / "two"}), ranks=2)
    assert result.returncode == 0, result.stderr
    one, two = (
        [(row["thought"], row["response"]) for row in read_rows(tmp_path / name / "samples.jsonl")]
        for name in ("one", "two")
    )
    assert one == two and (tmp_path / "two/model/model.safetensors").exists()


@pytest.mark.parametrize("release", ["format2", "release3"])
def test_a_run_that_an_earlier_release_stopped_keeps_its_replies(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack(release)
    replies = interrupt(monkeypatch, Sequence, "fields", None)
    with pytest.raises(UserError, match="no model was written"):  # as no reply is right
        command(switch, **SAMPLE, reward="exact", out="switch")
    assert sum("prompt_number" in sequence.prompt.row for sequence, _ in replies) == 60 - 50
    rows = read_rows(tmp_path / "switch/samples.jsonl")
    assert [row["asked"] for row in rows] == ["think", "direct", "direct"] * 20
    model = load("hybrid", "fp32")
    for row in rows:
        [again] = model.generate([row["prompt"]], "direct", max_new_tokens=1)
        assert row["think_logit"] == pytest.approx(again["think_logit"], abs=1e-4)
