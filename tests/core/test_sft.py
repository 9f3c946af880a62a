"""The SFT loss, its batches and its schedule."""

import json
import math
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sft
from helpers import (
    assistant,
    command,
    example,
    gradients,
    hf_model,
    hf_reply_logprob,
    hf_tokenizer,
    read_rows,
    sft_loss,
    user,
    write_rows,
)
from ops.packing import Example
from runtime.files import digest
from runtime.log import UserError
from text import chats
from training import corpus as corpora
from training import sharding
from training.corpus import Corpus
from weights import checkpoint, toy


@pytest.mark.parametrize(("budget", "recompute"), [(100, False), (1, False), (100, True)])
def test_the_loss_is_one_mean_over_reply_tokens_however_it_is_split(budget, recompute, hybrid, hybrid_folder):
    examples = [example(6, 1, seed=1), example(2, 9, seed=2)]
    theirs = hf_model(hybrid_folder)
    expected = -sum(hf_reply_logprob(theirs, item) for item in examples) / 10
    expected.backward()
    model = sharding.load(hybrid, recompute=recompute)
    assert sft_loss(model, examples, budget) == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(gradients(model), {name: p.grad for name, p in theirs.named_parameters()})


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 1), st.integers(1, 4)), min_size=1, max_size=5))
def test_sharing_equal_prompts_changes_no_gradient(hybrid, hybrid_folder, shapes):
    examples = [
        Example(np.concatenate([example(length, 0, seed).ids, example(0, reply, 9 + index).ids]), length)
        for index, (length, seed, reply) in enumerate(shapes)
    ]
    theirs, model, computed = hf_model(hybrid_folder), sharding.load(hybrid), []
    expected = -sum(hf_reply_logprob(theirs, item) for item in examples) / sum(reply for _, _, reply in shapes)
    expected.backward()
    model.model.norm.register_forward_pre_hook(lambda _, inputs: computed.append(len(inputs[0])))
    assert sft_loss(model, examples, 100) == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(gradients(model), {name: p.grad for name, p in theirs.named_parameters()})
    prompts = {(length, seed) for length, seed, _ in shapes}
    assert computed[0] <= (sum(length for length, _ in prompts) + sum(reply - 1 for _, _, reply in shapes)) / 0.95


def test_tiny_updates_add_up_under_bf16_compute(hybrid):
    weights = {name: torch.ones_like(weight, dtype=torch.bfloat16) for name, weight in hybrid.weights.items()}
    model = sharding.load(checkpoint.Checkpoint("ones", hybrid.settings, hybrid.chat, weights), "bf16")
    optimizer, weight = sharding.adamw(model, 1e-6), model.model.norm.weight
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        sharding.step(model, optimizer, 100.0)
    assert weight[0].item() == pytest.approx(0.9999, abs=3e-6)


def test_validation_between_updates_changes_nothing(hybrid):
    def train(validate):
        model = sharding.load(hybrid, "bf16")  # so that one rank uses FSDP too
        optimizer, results = sharding.adamw(model, 0.01), []
        for seed in range(3):
            results += [sft_loss(model, [example(3, 5, seed)], 100), sharding.step(model, optimizer, 0.1)]
            if validate:
                with torch.no_grad():
                    sft_loss(model, [example(3, 5, 9)], 100)
        return results

    assert train(validate=True) == train(validate=False)


def tokenize(data, chat, cache):
    return corpora.tokenize(data, digest(data), chat, cache)


def corpus_of(rows, source, folder):
    return Corpus(tokenize(str(write_rows(folder / "sft.jsonl", rows)), source.chat, folder / "cache"))


def test_an_over_long_example_takes_one_partner_with_it(hybrid, tmp_path):
    long = "x" * 100
    replies = {"a": [("1", long), ("22", None), ("3", "r"), ("4", None)], "b": [("5", "r"), (long, None)]}
    replies |= {"c": [(long, "r"), (long, None), ("6", "r"), ("7", None)]}
    rows = [{"messages": [user(prompt), assistant(*reply)]} for prompt in replies for reply in replies[prompt]]
    train, _ = sft.split(corpus_of(rows, hybrid, tmp_path), 60, sft.Config(model="", data=""))
    assert sorted(rows[row]["messages"][1]["content"] for row in train) == ["3", "4", "6", "7"]


def test_validation_shares_no_prompt_with_training(hybrid, tmp_path):
    rows = [{"messages": [user(str(n)), assistant("a", thought)]} for thought in ("r", None) for n in range(20)]
    train, val = sft.split(corpus_of(rows, hybrid, tmp_path), 60, sft.Config(model="", data="", val_share=0.25))
    assert (len(train), len(val)) == (30, 10)
    assert {row % 20 for row in train}.isdisjoint(row % 20 for row in val)


def test_each_epoch_uses_every_example_once_within_the_token_budget():
    rows, lengths = list(range(7)), np.full(7, 10)
    corpus = SimpleNamespace(lengths=lengths)
    batches = Corpus.batches(corpus, rows, 2, 35, 0, None)
    assert [len(batch) for batch in batches] == [3, 3, 1, 3, 3, 1]
    first, second = ([row for batch in epoch for row in batch] for epoch in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == rows and first != second
    assert Corpus.batches(corpus, rows, 2, 35, 0, 4) == batches[:4]


WORDS = st.text("ab é\n", max_size=8).map(lambda text: f"x{text}x")


@settings(max_examples=15)
@given(st.lists(st.tuples(WORDS, st.none() | WORDS, WORDS), min_size=1, max_size=8))
def test_the_cache_gives_back_each_row_as_transformers_tokenizes_it(hybrid, hybrid_folder, tmp_path_factory, turns):
    rows = [{"messages": [user(prompt), assistant(answer, thought)]} for prompt, thought, answer in turns]
    with patch("training.corpus.BATCH", 3):
        examples = corpus_of(rows, hybrid, tmp_path_factory.mktemp("corpus")).examples(range(len(rows)))
    template = hf_tokenizer(hybrid_folder).apply_chat_template
    for row, item in zip(rows, examples, strict=True):
        assert item.ids.tolist() == template(row["messages"])["input_ids"][:-1]  # less the last newline
        assert item.prompt_length == len(template(row["messages"][:1], add_generation_prompt=True)["input_ids"])


def test_the_cache_is_reused_only_when_whole_and_for_the_same_text_and_tokenizer(hybrid, tmp_path):
    rows = [{"messages": [user("q"), assistant("a")]}] * 300
    data, cache = str(write_rows(tmp_path / "sft.jsonl", rows)), tmp_path / "cache"
    stopped = [hybrid.chat.examples([chats.demonstration(rows[0])] * 256), KeyboardInterrupt]
    with patch("text.template.Chat.examples", side_effect=stopped), pytest.raises(KeyboardInterrupt):
        tokenize(data, hybrid.chat, cache)
    first = tokenize(data, hybrid.chat, cache)
    assert len(Corpus(first).lengths) == 300
    with patch("text.template.Chat.examples", side_effect=AssertionError):
        assert tokenize(data, hybrid.chat, cache) == first
    assert tokenize(data, toy.random_checkpoint(0).chat.with_switch(), cache) != first
    write_rows(tmp_path / "sft.jsonl", rows[1:])
    assert len(Corpus(tokenize(data, hybrid.chat, cache)).lengths) == 299


def test_memory_does_not_grow_with_the_text(hybrid, tmp_path):
    peaks = []
    for count in (600, 6000):
        rows = [{"messages": [user(str(n)), assistant("a" * 1000)]} for n in range(count)]
        data = str(write_rows(tmp_path / "sft.jsonl", rows))
        tracemalloc.start()
        corpus, config = Corpus(tokenize(data, hybrid.chat, tmp_path)), sft.Config(model="", data="")
        corpus.batches(sft.split(corpus, 2000, config)[0], 2, config.batch_tokens, 0, None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 5400 * 300  # the added rows' ids alone are 4,000 bytes each


def test_the_rate_warms_up_then_follows_a_cosine():
    config = sft.Config(model="", data="", lr=2.0, warmup=0.1)
    rates = [sft.learning_rate(step, 99, config) for step in (1, 10, 40, 55)]
    assert rates == pytest.approx([0.2, 2.0, 1.5, 1.0])


def test_a_run_learns_and_leaves_a_model_that_transformers_loads(trained):
    metrics = read_rows(trained / "sft/metrics.jsonl")
    assert metrics[0]["loss"] == pytest.approx(math.log(275), abs=0.6)  # near uniform over the toy vocabulary
    assert metrics[-1]["val_loss"] < 1.5
    assert json.loads((trained / "sft/config.json").read_text())["lr"] == 2e-3
    assert hf_model(trained / "sft/model").config.tie_word_embeddings
    assert len({path.stat().st_mode for path in (trained / "sft/model").iterdir()}) == 1


def test_a_folder_is_never_trained_over(hybrid_folder, tmp_path):
    data = write_rows(tmp_path / "sft.jsonl", [{"messages": [user("q"), assistant("a")]}])
    flags = {"model": hybrid_folder, "data": data, "out": tmp_path / "run"}
    command(sft, **flags)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("run/**/*")}
    command(sft, **flags, cache=tmp_path / "elsewhere")
    with pytest.raises(UserError, match=r"lr 8e-05, not 0\.1"):
        command(sft, **flags, lr=0.1)
    with pytest.raises(UserError, match="other data"):
        command(sft, **flags | {"out": Path(hybrid_folder).with_name("base")})
    write_rows(data, [{"messages": [user("q"), assistant("b")]}])
    with pytest.raises(UserError, match="other contents in --data"):
        command(sft, **flags)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("run/**/*")} == before


def test_a_run_with_no_results_may_be_retried_and_a_remade_source_is_noticed(hybrid_folder, tmp_path):
    data = write_rows(tmp_path / "sft.jsonl", [{"messages": [user("q"), assistant("a")]}])
    first, second = tmp_path / "first", tmp_path / "second"
    write_rows(first / "config.json", [{"lr": 1.0, "data_sha256": ""}])
    write_rows(first / "metrics.jsonl", [])
    command(sft, model=hybrid_folder, data=data, out=first)
    command(sft, model=first, data=data, out=second)
    shutil.rmtree(first)
    command(sft, model=hybrid_folder, data=data, out=first, lr=0.1)
    with pytest.raises(UserError, match="other contents in --model"):
        command(sft, model=first, data=data, out=second)


def test_a_prompt_that_fills_much_of_the_file_is_never_held_out(hybrid, tmp_path):
    rows = [{"messages": [user(text), assistant("a")]} for text in ["common"] * 30 + list("abcdefghij")]
    corpus = corpus_of(rows, hybrid, tmp_path)
    for seed in range(10):
        _, val = sft.split(corpus, 60, sft.Config(model="", data="", val_share=0.2, seed=seed))
        assert len(val) == 8 and min(val) >= 30
