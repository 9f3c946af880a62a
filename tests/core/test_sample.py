"""The sampler: its cache, its scheduler and its randomness."""

import io
import math
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sample
from helpers import (
    ROOT,
    command,
    example,
    hf_model,
    hf_tokenizer,
    interrupt,
    logits,
    prompts_of,
    read_rows,
    sft_loss,
    user,
    write_rows,
)
from ops.cache import PagedCache
from ops.draw import draw
from ops.packing import Example
from runtime.log import UserError
from runtime.settings import Sampling
from sample import Engine, Sampler
from text.prompts import Prompt, encode_prompts, in_both_modes, job_groups, started
from text.template import Switch
from training import sharding
from training.batches import reply_logprobs
from weights import checkpoint


@pytest.fixture(scope="module")
def model(hybrid):
    return Sampler(hybrid)


def replies(model, source, texts, mode="auto", round=0, **options):
    prompts = prompts_of([{"prompt": text} for text in texts], source, mode)
    return sample.sample(model, prompts, Sampling(**{"max_new_tokens": 20} | options), round)


def ids(samples):
    return [reply.example.ids.tolist() for reply in samples]


@settings(max_examples=15)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=4),
    k=st.integers(1, 3),
    max_batch=st.integers(1, 9),
    cache_tokens=st.integers(1, 300),
)
def test_any_batch_and_pool_gives_the_replies_of_a_model_with_no_cache(
    hybrid, model, lengths, k, max_batch, cache_tokens
):
    texts = [chr(97 + index) * length for index, length in enumerate(lengths)]
    samples = replies(model, hybrid, texts, k=k, temperature=0, max_batch=max_batch, cache_tokens=cache_tokens)
    assert [(s.row["prompt"], s.row["sample"]) for s in samples] == [(text, n) for text in texts for n in range(k)]
    for reply, tokens in zip(samples, ids(samples), strict=True):
        cut = reply.example.prompt_length
        assert f"user\n{reply.row['prompt']}<|im_end|>" in hybrid.chat.decode(tokens[:cut])
        assert tokens[cut:] == logits(model.model, tokens)[cut - 1 : -1, : hybrid.chat.vocab_size].argmax(1).tolist()


def test_preemption_changes_no_reply_and_loses_no_page(hybrid, model, monkeypatch):
    texts = ["a", "bb" * 19, "ccc"]
    roomy = replies(model, hybrid, texts, k=4, max_new_tokens=60)
    resumed, caches, prefill = [], set(), Engine.prefill

    def watched(engine, batch):
        caches.add(engine.cache)
        resumed.extend(sequence for sequence in batch if sequence.reply)
        return prefill(engine, batch)

    monkeypatch.setattr(Engine, "prefill", watched)
    tight = replies(model, hybrid, texts, k=4, max_new_tokens=60, cache_tokens=192)
    assert resumed
    assert ids(tight) == ids(roomy)
    assert [s.row["think_logit"] for s in tight] == pytest.approx([s.row["think_logit"] for s in roomy], abs=1e-4)
    assert sorted(caches.pop().free) == list(range(1, 7))


def test_samples_differ_a_rerun_repeats_and_a_new_round_or_seed_differs(hybrid, model):
    first = ids(replies(model, hybrid, ["a", "a"], k=4))
    assert len(set(map(tuple, first))) == 8
    assert ids(replies(model, hybrid, ["a", "a"], k=4, max_batch=3)) == first
    for other in ({"round": 1}, {"seed": 1}):
        assert not any(reply in first for reply in ids(replies(model, hybrid, ["a", "a"], k=4, **other)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 0, 4 / 30, 9 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 0, 2 / 9, 3 / 9]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 0, 3 / 7]),
    ],
)
def test_evenly_spread_numbers_draw_each_token_at_its_probability(options, expected):
    rows = torch.tensor([0.1, 0.4, 0, 0.2, 0.3]).log().expand(1000, 5)
    counts = Counter(draw(rows, torch.arange(1, 1001) / 1000, **options).tolist())
    assert [counts[token] / 1000 for token in range(5)] == pytest.approx(expected, abs=0.0011)
    assert set(counts) == {token for token, share in enumerate(expected) if share}


def favouring(source, token):
    sampler = Sampler(source)
    logits = sampler.model.logits
    sampler.model.logits = lambda hidden: logits(hidden).index_fill(1, torch.tensor([token]), 100.0)
    return sampler


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_past_the_end_of_the_tokenizer_are_never_sampled(temperature, hybrid):
    spare = hybrid.config.vocab_size - 2
    assert spare > hybrid.chat.vocab_size
    [tokens] = ids(replies(favouring(hybrid, spare), hybrid, ["a"], temperature=temperature))
    assert max(tokens) < hybrid.chat.vocab_size


def test_a_finished_reply_has_one_stop_token_and_a_cut_off_reply_has_none(hybrid):
    chat = hybrid.chat
    for token, finish, text in [(chat.stop_ids[0], "stop", "<|im_end|>"), (chat.encode("z")[0], "length", "zzz")]:
        [reply] = replies(favouring(hybrid, token), hybrid, ["a"], "think", max_new_tokens=3)
        assert chat.decode(ids([reply])[0][reply.example.prompt_length :]) == "<think>" + text
        assert (reply.row["finish"], reply.row["tokens"]) == (finish, 1 if finish == "stop" else 3)


def test_a_reply_ends_at_the_context_limit_and_a_prompt_past_it_is_refused(hybrid):
    model = favouring(hybrid, hybrid.chat.encode("z")[0])
    [reply] = replies(model, hybrid, ["a" * 225], max_new_tokens=1000)
    assert (len(reply.example), reply.row["finish"]) == (256, "length")
    with pytest.raises(UserError, match=r"a prompt of \d+ tokens"):
        replies(model, hybrid, ["a", "a" * 256])


@pytest.mark.parametrize("mode", ["auto", "think", "direct"])
def test_p_think_comes_from_the_two_switch_logits_in_every_mode(mode, hybrid, hybrid_folder, model):
    chat = hybrid.chat
    last = hf_model(hybrid_folder)(torch.tensor([chat.prompt([user("a")])[0]])).logits[0, -1]
    logit = (last[chat.think_id] - last[chat.end_think_id]).item()
    [reply] = replies(model, hybrid, ["a"], mode)
    assert reply.row["think_logit"] == pytest.approx(logit, abs=1e-4)
    assert reply.row["p_think"] == pytest.approx(1 / (1 + math.exp(-logit)), abs=1e-4)


def test_after_a_large_update_the_sampler_has_the_trainers_weights(hybrid):
    policy, sampler, item = sharding.load(hybrid), Sampler(hybrid), example(3, 9)
    sft_loss(policy, [item], 100)
    sharding.step(policy, sharding.adamw(policy, 0.1), 1.0)
    with torch.no_grad():
        expected = reply_logprobs(policy, [item])
    assert not torch.allclose(reply_logprobs(sampler.model, [item]), expected, atol=0.1)
    sharding.copy_weights(policy, sampler)
    torch.testing.assert_close(reply_logprobs(sampler.model, [item]), expected)


def test_the_decode_kernel_gives_the_same_replies(hybrid, model, request):
    expected = ids(replies(model, hybrid, ["a", "b" * 20], max_new_tokens=4))
    request.getfixturevalue("kernels")
    assert ids(replies(model, hybrid, ["a", "b" * 20], max_new_tokens=4)) == expected


@pytest.mark.parametrize("mode", ["auto", "direct"])
def test_a_gpus_bursts_of_padded_steps_give_the_same_replies_through_preemption(mode, hybrid, model, monkeypatch):
    options = {"k": 3, "max_new_tokens": 70, "cache_tokens": 320, "temperature": 1.5}
    expected, start, sizes = ids(replies(model, hybrid, ["a", "b" * 20], mode, **options)), Engine.__init__, []

    def with_graphs(engine, *args):
        start(engine, *args)
        engine.graphs = SimpleNamespace(replay=lambda step, *inputs: sizes.append(len(inputs[0])) or step(*inputs))

    monkeypatch.setattr(Engine, "__init__", with_graphs)
    decodes = interrupt(monkeypatch, Engine, "decode", None)
    assert ids(replies(model, hybrid, ["a", "b" * 20], mode, **options)) == expected
    assert set(sizes) <= {1, 2, 4, 8} and len(sizes) > 3 * len(decodes)


@given(size=st.integers(1, 700), seed=st.integers(0, 99))
def test_drawing_by_blocks_is_drawing_from_the_whole_running_sum(size, seed):
    generator = torch.Generator().manual_seed(seed)
    scores, uniforms = 3 * torch.randn(8, size, generator=generator), 1 - torch.rand(8, generator=generator)
    scores[:, 1::3], uniforms[0] = -math.inf, 1
    picks, masses = draw(scores.clone(), uniforms, 0.7)[:, None], (scores.double() / 0.7).softmax(1)
    above, own = masses.cumsum(1).gather(1, picks)[:, 0], masses.gather(1, picks)[:, 0]
    assert (own > 0).all() and (above - own < uniforms + 1e-5).all() and (uniforms < above + 1e-5).all()


@pytest.mark.parametrize(("dtype", "kv_cache", "gap"), [("bf16", "same", 0.3), ("fp32", "fp8", 1.5)])
def test_a_coarser_precision_picks_tokens_that_are_nearly_the_best_in_fp32(dtype, kv_cache, gap, hybrid, model):
    texts, options = ["a", "b" * 40, "cd" * 9], {"temperature": 0, "max_new_tokens": 60}
    samples = replies(Sampler(hybrid, dtype), hybrid, texts, kv_cache=kv_cache, **options)
    assert ids(samples) != ids(replies(model, hybrid, texts, **options))
    for reply, tokens in zip(samples, ids(samples), strict=True):
        cut = reply.example.prompt_length
        scores = logits(model.model, tokens)[cut - 1 : -1, : hybrid.chat.vocab_size]
        assert (scores.max(1).values - scores[range(len(scores)), tokens[cut:]]).max() < gap


def test_a_cpus_cache_takes_memory_only_as_it_is_used():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before, cache, pages = resident(), PagedCache((4, 20_000, 2, 64), torch.zeros(1), torch.float32, False), []
    cache.grow(pages, 1)
    cache.write(0, torch.tensor(pages), torch.tensor([0]), *torch.ones(2, 1, 2, 64))
    assert cache.keys.nbytes > 1e9 and resident() - before < 5e7


@pytest.mark.parametrize(("k", "count"), [(4, 4400), (8, 2200), (6, 3000)])
def test_balanced_replies_with_heavy_tailed_lengths_load_eight_ranks_alike(k, count):
    """A round of the paper's size. A thought's length is log-normal, with half of its variance due to the prompt."""
    prompts = in_both_modes([Prompt({}, "auto", [], [])] * count, Switch("bare", [1], [2]), k // 2)
    owners, spreads = np.array(job_groups(prompts, k // 2)) % 8, []
    thinks = np.repeat([prompt.mode == "think" for prompt in prompts], k // 2)
    for rng in map(np.random.default_rng, range(50)):
        noise = rng.normal(size=count).repeat(k) + rng.normal(size=count * k)
        loads = np.bincount(owners, np.minimum(np.where(thinks, 2000, 300) * np.exp(0.9 * noise / 2**0.5), 16384))
        spreads.append(loads.max() / loads.min() - 1)
    print(np.mean(spreads), np.max(spreads), np.mean(np.array(spreads) < 0.15))
    assert np.quantile(spreads, 0.9) < 0.15
    assert all(len(set(row)) <= k // 2 for row in owners.reshape(-1, k))  # so that a prefill is shared


def test_padding_rows_touch_only_the_spare_page(hybrid, model):
    [prompt] = prompts_of([{"prompt": "a"}], hybrid, "auto")
    engine = Engine(model, [model.start(prompt, "", Sampling())], Sampling())
    [sequence] = admitted = engine.admit()
    expected, _ = engine.prefill(admitted)
    state = torch.zeros(4, 2 + len(sequence.pages) + 3, dtype=torch.long)  # as decode pads them
    state[0, : 2 + len(sequence.pages)] = torch.tensor([sequence.ids[-1], len(sequence.ids) - 1, *sequence.pages])
    torch.testing.assert_close(engine.step(state, torch.ones(4))[0][:1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["think", "direct"])
def test_a_file_keeps_its_order_and_fields_and_gets_the_mode_asked_for(mode, trained, tmp_path):
    rows = [{"id": 7, "prompt": "12%7", "note": [1]}, {"messages": [user("3210%7")]}]
    data = write_rows(tmp_path / "in.jsonl", rows)
    command(sample, model=trained / "sft", data=data, out=tmp_path / "out.jsonl", k=2, mode=mode, temperature=0)
    out = read_rows(tmp_path / "out.jsonl")
    added = {"sample", "mode", "think_logit", "p_think", "thought", "response", "tokens", "finish", "format_error"}
    added |= {"thought_tokens", "opening_tokens", "asked", "budgeted"}
    assert [{key: row[key] for key in row.keys() - added} for row in out] == [rows[0], rows[0], rows[1], rows[1]]
    assert all(added < row.keys() and row["mode"] == mode and row["response"].isdigit() for row in out)


def test_a_notebook_gets_replies_with_no_process_group_and_no_change_to_its_process(trained):
    script = f"""
import os, random, signal, sys, torch
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    seeds = random.getstate(), torch.get_rng_state().tolist()
    return dict(os.environ), handlers, seeds, torch.is_grad_enabled(), sys.path[:]
before = state()
from sample import load
model = load({str(trained / "sft")!r})
think, direct = (model.generate(["31%7"], mode=mode, temperature=0)[0] for mode in ("think", "direct"))
assert state() == before and not torch.distributed.is_initialized()
print(think["mode"], direct["mode"], direct["response"].isdigit(), 0 < direct["p_think"] < 1)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"WORLD_SIZE": "8"}, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("think direct True True\n", "")


def test_chat_streams_the_reply_and_remembers_the_answers_alone(trained, monkeypatch, capsys):
    config = sample.Config(model=str(trained / "sft"), mode="think", temperature=0, max_new_tokens=12)
    sample.main(replace(config, prompt="12%7"))
    first = capsys.readouterr().out.splitlines()[0]
    assert first.startswith("<think>")

    prompts = []

    def watched(sampler, sequences, settings):
        prompts.append(sampler.chat.decode(sequences[0].ids))
        return Engine(sampler, sequences, settings)

    monkeypatch.setattr(sample, "Engine", watched)
    monkeypatch.setattr("sys.stdin", io.StringIO("12%7\n\n33%7\n"))
    sample.main(config)
    assert f">{first}[modethink" in "".join(capsys.readouterr().out.split())
    assert len(prompts) == 2
    assert f"assistant\n{first.partition('</think>')[2]}<|im_end|>\n<|im_start|>user\n33%7" in prompts[1]


def computed_tokens(model, monkeypatch):
    """Fills a list with the number of tokens in each pass through the model."""
    counts, forward = [], model.model.model.forward
    monkeypatch.setattr(
        model.model.model, "forward", lambda tokens, *rest: counts.append(len(tokens)) or forward(tokens, *rest)
    )
    return counts


@settings(max_examples=20)
@given(
    parts=st.lists(
        st.tuples(st.sampled_from("ab"), st.integers(0, 90), st.text("xy", max_size=3)), min_size=2, max_size=6
    ),
    max_batch=st.integers(1, 9),
    cache_tokens=st.integers(1, 500),
)
def test_prompts_that_begin_alike_get_the_replies_that_they_get_alone(hybrid, model, parts, max_batch, cache_tokens):
    texts = [f"?{letter * count}{end}" for letter, count, end in parts]
    samples = replies(model, hybrid, texts, k=2, temperature=0, max_batch=max_batch, cache_tokens=cache_tokens)
    for reply, tokens in zip(samples, ids(samples), strict=True):
        cut = reply.example.prompt_length
        assert tokens[cut:] == logits(model.model, tokens)[cut - 1 : -1, : hybrid.chat.vocab_size].argmax(1).tolist()


def test_a_system_prompt_is_computed_once_and_a_prompt_once_for_both_modes(hybrid, model, monkeypatch):
    prompts = prompts_of([{"system": "s" * 100, "prompt": letter * 5} for letter in "abc"], hybrid, "auto")
    counts = computed_tokens(model, monkeypatch)
    sample.sample(model, in_both_modes(prompts, hybrid.chat.switch, 2), Sampling(k=2, max_new_tokens=1))
    own = len(prompts[0].ids) - prompts[0].ids.index(hybrid.chat.encode("a")[0], 110)
    assert counts[0] == len(prompts[0].ids) + 2 * own and max(counts[1:]) <= 12


def test_a_later_prompt_borrows_from_one_that_is_running(hybrid, monkeypatch):
    model = favouring(hybrid, hybrid.chat.encode("z")[0])
    first, second = prompts_of([{"system": "s" * 100, "prompt": letter} for letter in "ab"], hybrid, "auto")
    sequences = [
        model.start(prompt, "", Sampling(max_new_tokens=n)) for prompt, n in [(first, 9), (first, 2), (second, 2)]
    ]
    counts = computed_tokens(model, monkeypatch)
    list(Engine(model, sequences, Sampling(max_batch=2)).run())
    assert counts[0] > 100 and max(counts[1:]) < 30 and all(sequence.done for sequence in sequences)


@given(size=st.integers(2, 3000), scale=st.floats(0.1, 8), top_p=st.floats(0.05, 0.999), seed=st.integers(0, 99))
def test_top_p_draws_what_sorting_the_whole_vocabulary_draws(size, scale, top_p, seed):
    generator = torch.Generator().manual_seed(seed)
    scores, uniforms = scale * torch.randn(6, size, generator=generator), 1 - torch.rand(6, generator=generator)
    for row, uniform, token in zip(scores, uniforms, draw(scores, uniforms, 0.7, top_p=top_p), strict=True):
        masses, order = (row.double() / 0.7).softmax(0).sort(descending=True)
        totals, place = masses.cumsum(0), order.tolist().index(token)
        ends = [totals[min(size - 1, int((totals < top_p + slack).sum()))] for slack in (-1e-5, 1e-5)]
        assert totals[place] - masses[place] < uniform * ends[1] + 1e-5 and uniform * ends[0] < totals[place] + 1e-5


@pytest.mark.parametrize("bursts", [False, True])
def test_a_budget_closes_a_thought_and_only_a_thought(bursts, trained, monkeypatch):
    model, start = sample.load(str(trained / "sft")), Engine.__init__

    def with_graphs(engine, *args):
        start(engine, *args)
        engine.graphs = SimpleNamespace(replay=lambda step, *inputs: step(*inputs)) if bursts else None

    monkeypatch.setattr(Engine, "__init__", with_graphs)
    prompts, options = ["312003211230%7", "31%7"], {"temperature": 0, "max_new_tokens": 32}
    whole, short = model.generate(prompts, "think", **options)
    cut, uncut = model.generate(prompts, "think", think_budget=5, **options)
    assert len(whole["thought"]) > 5 and (cut["thought"], cut["budgeted"]) == (whole["thought"][:5], True)
    assert cut["response"].isdigit() and cut["format_error"] is None and uncut == short and not short["budgeted"]
    for budget in (1, 2, 4):
        assert model.generate(prompts, "direct", think_budget=budget, **options) == model.generate(
            prompts, "direct", **options
        )
    prefixed = model.generate(prompts, "think", answer_prefix="7", **options)
    assert [(row["thought"], row["response"][0]) for row in prefixed] == [
        (row["thought"], "7") for row in (whole, short)
    ]
    [ended] = model.generate(prompts[:1], "think", think_budget=5, max_new_tokens=7, temperature=0)
    assert (ended["tokens"], ended["finish"]) == (7, "length")


def test_the_tokens_that_a_budget_wrote_are_not_trained_on(trained):
    sampler, folder = sample.load(str(trained / "sft")), trained / "sft/model"
    prompts = encode_prompts([{"prompt": "312003211230%7"}], sampler.chat, 99, "think")
    [reply] = sample.sample(sampler, prompts, Sampling(think_budget=5, max_new_tokens=32))
    tokens, start = torch.tensor(reply.example.ids).long(), reply.example.prompt_length
    assert sampler.chat.decode(tokens[start + 7 : start + 11].tolist()) == "\n</think>\n\n"
    each = hf_model(folder)(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])[start - 1 :, 0]
    expected = torch.cat([each[:7], each[11:]])
    torch.testing.assert_close(reply_logprobs(sampler.model, [reply.example]), expected, atol=1e-4, rtol=0)
    assert reply.example.reply_length == len(expected)


@settings(max_examples=20)
@given(parts=st.lists(st.tuples(st.integers(1, 60), st.integers(0, 2), st.integers(1, 4)), min_size=1, max_size=5))
def test_examples_that_begin_alike_get_the_logprobs_that_they_get_alone(model, parts):
    stem = example(60, 0).ids
    examples = [
        Example(np.concatenate([stem[:shared], example(own, length, seed).ids]), shared + own)
        for seed, (shared, own, length) in enumerate(parts)
    ]
    alone = torch.cat([reply_logprobs(model.model, [one]) for one in examples])
    torch.testing.assert_close(reply_logprobs(model.model, examples), alone, atol=1e-4, rtol=0)


def test_compile_leaves_a_cpus_replies_as_they_were(hybrid):
    plain, asked = (Sampler(hybrid, compile=compile).generate(["a"], max_new_tokens=4) for compile in (False, True))
    assert asked == plain


@pytest.mark.parametrize("budget", [12, 13, 14])
def test_a_budget_that_ends_with_the_thought_changes_nothing(budget, trained):
    """These thoughts are 12 digits and a line break."""
    model, prompts = sample.load(str(trained / "sft")), ["312003211230%7", "020333310303%7", "132102000031%7"]
    free, budgeted = (model.generate(prompts, "think", think_budget=n, temperature=0) for n in (None, budget))
    assert [len(row["thought"]) for row in free] == [12] * 3
    assert [row | {"budgeted": False} for row in budgeted] == free


def written(chat, text, mode, **settings):
    """The reply of a model that would write this text."""
    [prompt] = encode_prompts([{"prompt": "Q"}], chat, 999, mode)
    sequence = started(prompt, "", Sampling(max_new_tokens=30, **settings), chat, 999)
    ids = iter(chat.tokenizer.encode(text, add_special_tokens=False).ids)
    while not sequence.done:
        sequence.extend([0 if sequence.forced else next(ids, chat.stop_ids[0])], chat)
    return chat.decode(sequence.reply).removesuffix("<|im_end|>")


@pytest.mark.parametrize(("budget", "kept"), [(3, "余"), (4, "余数"), (5, "余数"), (6, "余数")])
def test_a_budget_waits_for_a_whole_character(budget, kept, trained):
    reply = written(checkpoint.read(str(trained / "sft")).chat, "余数是一", "think", think_budget=budget)
    assert reply.startswith(f"<think>\n{kept}\n</think>\n\n")


@pytest.mark.parametrize(
    ("mode", "text", "options", "expected"),
    [
        ("direct", "4}", {}, "<think>\n\n</think>\n\n={4}"),
        ("think", "ab\n</think>4}", {}, "<think>\nab\n</think>\n\n={4}"),
        ("think", "ab4}", {"think_budget": 2}, "<think>\nab\n</think>\n\n={4}"),
        ("auto", "<think>\n\n</think>4}</think>", {}, "<think>\n\n</think>\n\n={4}</think>"),
    ],
)
def test_every_answer_opens_with_the_prefix_once(mode, text, options, expected, trained):
    assert written(checkpoint.read(str(trained / "sft")).chat, text, mode, answer_prefix="={", **options) == expected


def test_a_prefix_counts_as_part_of_the_reply_and_what_follows_is_transformers_own(trained):
    folder = trained / "sft/model"
    [row] = sample.load(str(folder)).generate(["31%7"], "direct", answer_prefix="12", temperature=0, max_new_tokens=5)
    tokenizer, text = hf_tokenizer(folder), "<|im_start|>user\n31%7<|im_end|>\n<|im_start|>assistant\n"
    start = tokenizer.encode(text + "<think>\n\n</think>\n\n12")
    new = hf_model(folder).generate(torch.tensor([start]), max_new_tokens=3, do_sample=False)[0, len(start) :]
    assert row["response"] == ("12" + tokenizer.decode(new, skip_special_tokens=True)).strip()
    assert row["tokens"] == 2 + len(new)
