"""Adapters: what trains, what the reference is, and what is saved."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dpo_tr
import sft
from forking import forked
from helpers import assistant, command, hf_model, interrupt, logits, save, save_random, user, write_rows
from ops.packing import Example
from runtime.flags import flags_of, parse
from training import sharding
from training.batches import reply_logprobs
from weights import lora

IDS = list(range(10, 30))


def weights(folder):
    return load_file(folder / "model/model.safetensors")


@pytest.fixture
def flags(trained):
    files = {"model": trained / "sft", "data": trained / "data/prompts.jsonl"}
    return files | {"preset": "tiny", "lora": 2, "rounds": 2, "prompts_per_round": 24, "pairs_per_update": 6}


def test_the_export_is_the_adapted_model_and_the_reference_is_the_base(hybrid, hybrid_folder, tmp_path):
    policy = sharding.load(hybrid, adapters=4)
    trained = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
    assert len(trained) == 2 * 7 * 2 and all(".lora_" in name for name in trained)
    for parameter in trained.values():
        parameter.data.normal_(0, 0.05)
    save(policy, hybrid, tmp_path / "merged")
    with torch.no_grad():
        base, merged = (
            hf_model(folder)(torch.tensor([IDS])).logits[0] for folder in (hybrid_folder, tmp_path / "merged")
        )
    assert (base - merged).abs().max() > 0.1
    torch.testing.assert_close(logits(lora.without_adapters(policy), IDS), base, atol=1e-4, rtol=0)
    torch.testing.assert_close(logits(policy, IDS), merged, atol=1e-4, rtol=0)


def test_a_run_changes_each_projection_by_that_rank_and_resumes_bit_for_bit(flags, trained, tmp_path, monkeypatch):
    command(dpo_tr, **flags, out=tmp_path / "whole")
    old, new = weights(trained / "sft"), weights(tmp_path / "whole")
    changes = {name: (new[name] - old[name]).double() for name in old if not new[name].equal(old[name])}
    assert len(changes) == 3 * 7 and {torch.linalg.matrix_rank(c, rtol=1e-3).item() for c in changes.values()} == {2}

    interrupt(monkeypatch, dpo_tr, "losses", 6)
    with pytest.raises(KeyboardInterrupt):
        command(dpo_tr, **flags, save_every=0, out=tmp_path / "run")
    command(dpo_tr, **flags, out=tmp_path / "run")
    torch.testing.assert_close(weights(tmp_path / "run"), new, atol=0, rtol=0)


def test_two_ranks_end_where_one_does(flags, trained, tmp_path):
    flags |= {"rounds": 1, "activation_checkpointing": True}
    command(dpo_tr, **flags, out=tmp_path / "one")
    result = forked("dpo_tr.py", *flags_of(flags | {"out": tmp_path / "two"}), ranks=2)
    assert result.returncode == 0, result.stderr
    old, one, two = (weights(folder) for folder in (trained / "sft", tmp_path / "one", tmp_path / "two"))
    moved, apart = (sum((one[name] - other[name]).square().sum() for name in one) for other in (old, two))
    assert apart < 1e-4 * moved


def test_sft_with_adapters_also_trains_the_rows_of_new_tokens(tmp_path):
    save_random(tmp_path / "base")
    rows = [{"messages": [user("q"), assistant("a", thought)]} for thought in ("t", None) * 4]
    data = write_rows(tmp_path / "sft.jsonl", rows)
    command(sft, model=tmp_path / "base", data=data, lora=2, batch_tokens=60, out=tmp_path / "run")
    old, new = load_file(tmp_path / "base/model.safetensors"), weights(tmp_path / "run")
    assert not new["lm_head.weight"].equal(old["lm_head.weight"])
    assert new["model.norm.weight"].equal(old["model.norm.weight"])


@pytest.mark.parametrize("preset", ["tiny", "smol", "words", "mixed", "1gpu", "paper"])
@pytest.mark.parametrize("module", [sft, dpo_tr])
def test_every_preset_gives_adapters_a_higher_rate(preset, module):
    full, adapters = (parse(module.Config, module.__name__, ["--preset", preset, *more]) for more in ([], ["--lora=8"]))
    assert adapters.lr > full.lr


def test_in_fp32_a_bf16_base_stays_in_16_bits_and_gives_the_same_log_probs(hybrid):
    narrow = replace(hybrid, weights={name: weight.bfloat16() for name, weight in hybrid.weights.items()})
    wide = replace(narrow, weights={name: weight.float() for name, weight in narrow.weights.items()})
    small, large = (sharding.load(source, "fp32", adapters=2) for source in (narrow, wide))
    examples = [Example(np.arange(5, 25), 8)]
    assert torch.equal(reply_logprobs(small, examples), reply_logprobs(large, examples))
    assert {weight.dtype for weight in small.parameters() if not weight.requires_grad} == {torch.bfloat16}
