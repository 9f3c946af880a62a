"""Qwen3-MoE against transformers. Run as a script, this file is one rank of the two-rank tests."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dpo_tr
import sft
from forking import forked
from helpers import (
    assistant,
    command,
    dpo_metrics,
    edit_json,
    example,
    gradients,
    hf_model,
    hf_reply_logprob,
    logits,
    prompts_of,
    read_rows,
    save,
    save_hybrid,
    save_random,
    sft_loss,
    sft_metrics,
    three_pairs,
    user,
    whole,
    write_rows,
)
from model import MoE
from runtime import ranks
from runtime.log import UserError, is_main
from runtime.settings import Sampling
from sample import Sampler, sample
from training import sharding
from weights import checkpoint

# Seven experts, so that two ranks' shards differ in size.
SIZES = {"family": "qwen3_moe", "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
IDS = list(range(4, 44))
EXAMPLES = [example(6, 9, seed=1), example(6, 2, seed=1), example(2, 20, seed=2)]  # the first two share a prompt
SFT = sft.Config(model="", data="")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("moe"), norm_topk_prob=True, router_aux_loss_coef=0.5, **SIZES)


@pytest.fixture(scope="module")
def source(folder):
    return checkpoint.read(folder)


def hf_balancing_loss(model, examples):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(item.ids) for item in examples], batch_first=True)
    return model(ids, attention_mask=ids > 0, output_router_logits=True).aux_loss


def assert_same_gradients(ours, theirs):
    expected = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    torch.testing.assert_close(gradients(ours), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("fused", "normalize"), [(False, False), (True, True)])
def test_logits_match_transformers_from_either_layout(fused, normalize, tmp_path):
    theirs = save_random(tmp_path, norm_topk_prob=normalize, **SIZES)
    theirs.save_pretrained(tmp_path, save_original_format=not fused)
    assert ("model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")) == fused
    source = checkpoint.read(str(tmp_path))
    expected = theirs(torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(logits(whole(source), IDS), expected, atol=1e-4, rtol=0)

    first, last = (source.weights[f"model.layers.0.mlp.experts.{name}.weight"] for name in ("0.gate_proj", "6.up_proj"))
    assert not fused or last.data_ptr() - first.data_ptr() == 13 * first.nbytes  # views, not copies


def test_greedy_replies_from_the_sampler_match_transformers(source, folder):
    prompts = prompts_of([{"prompt": "a" * n} for n in (1, 5, 9, 14, 20)], source, "auto")
    settings, theirs = Sampling(temperature=0, max_new_tokens=12), hf_model(folder)
    spare = list(range(source.chat.vocab_size, source.config.vocab_size))
    for prompt, reply in zip(prompts, sample(Sampler(source), prompts, settings), strict=True):
        expected = theirs.generate(
            torch.tensor([prompt.ids]), do_sample=False, max_new_tokens=12, suppress_tokens=spare
        )
        assert reply.example.ids.tolist() == expected[0].tolist()


def test_a_sequence_gets_the_same_logits_whatever_its_batch(source):
    model = whole(source)
    torch.testing.assert_close(logits(model, [9] * 200, IDS)[200:], logits(model, IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("flag", "coefficient", "recompute"), [(None, 0.5, True), (2.0, 2.0, False), (0.0, 0.0, True)])
def test_both_losses_and_their_gradient_match_transformers(flag, coefficient, recompute, source, folder):
    ours, theirs = sharding.load(source, recompute=recompute), hf_model(folder)
    loss, balance = -sum(hf_reply_logprob(theirs, item) for item in EXAMPLES) / 31, hf_balancing_loss(theirs, EXAMPLES)
    (loss + coefficient * balance).backward()
    expected = {"loss": loss.item(), "balancing_loss": balance.item()}
    assert sft_metrics(ours, EXAMPLES, replace(SFT, router_aux_loss_coef=flag)) == pytest.approx(expected, abs=1e-5)
    assert_same_gradients(ours, theirs)
    with torch.no_grad():  # as for val_loss
        assert sft_loss(ours, EXAMPLES, 100) == pytest.approx(expected["loss"], abs=1e-5)


def test_each_micro_batch_has_its_own_balancing_loss_and_counts_by_its_tokens(source, folder):
    theirs = hf_model(folder)
    expected = sum(len(item) / 45 * hf_balancing_loss(theirs, [item]).item() for item in EXAMPLES)
    ours = sft_metrics(sharding.load(source), EXAMPLES, replace(SFT, micro_batch_tokens=1))
    assert ours["balancing_loss"] == pytest.approx(expected, abs=1e-5)


def test_a_dpo_step_has_the_gradient_of_its_own_loss_alone(source, folder):
    policy, reference = sharding.load(source, recompute=True), sharding.load(source, frozen=True)
    [pair], config, theirs = three_pairs()[:1], dpo_tr.Config(model="", data=""), hf_model(folder)
    gap = hf_reply_logprob(theirs, pair.chosen.example) - hf_reply_logprob(theirs, pair.rejected.example)
    expected = -torch.nn.functional.logsigmoid(0.1 * (gap - gap.detach()) + 1.3)
    expected.backward()
    assert dpo_metrics(policy, reference, [pair], config)["loss"] == pytest.approx(expected.item())
    assert_same_gradients(policy, theirs)
    dpo_metrics(policy, reference, [pair], config)
    sharding.step(policy, sharding.adamw(policy, 1e-3), config.clip)
    assert dpo_metrics(policy, reference, [pair], config)["loss"] < expected.item()


def test_threads_do_not_change_a_bit_from_run_to_run(source):
    model, threads = sharding.load(source), torch.get_num_threads()
    examples = [example(5, 200, seed) for seed in range(4)]
    torch.set_num_threads(2)
    try:
        runs = [(sft_metrics(model, examples, SFT), gradients(model)) for _ in range(2)]
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*runs, atol=0, rtol=0)


def test_the_experts_run_without_reading_any_value_on_the_host(source):
    with torch.device("meta"):  # which has no values to read
        mixed, load = MoE(source.config).bfloat16()(torch.empty(5, 32, dtype=torch.bfloat16))
        (mixed.sum() + load.sum()).backward()
    assert (mixed.shape, load.shape) == ((5, 32), (2, 7))


def test_sft_logs_the_balancing_loss_and_saves_in_the_hubs_layout(folder, hybrid_folder, tmp_path):
    base, rows = Path(folder).parent / "base", [{"messages": [user(f"{n}?"), assistant("Yes")]} for n in range(4)]
    flags = {"data": write_rows(tmp_path / "sft.jsonl", rows), "max_steps": 1}
    command(sft, model=base, out=tmp_path / "run", **flags)
    [metrics], saved = read_rows(tmp_path / "run/metrics.jsonl"), tmp_path / "run/model"
    assert 2.5 < metrics["balancing_loss"] < 7
    assert load_file(saved / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    settings = checkpoint.read_json(saved / "config.json")
    assert settings["num_experts"] == 7 and "num_local_experts" not in settings
    ours = logits(whole(checkpoint.read(str(saved))), IDS)
    torch.testing.assert_close(ours, hf_model(saved)(torch.tensor([IDS])).logits[0], atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="needs a model with experts"):
        command(sft, model=hybrid_folder, out=tmp_path / "dense", router_aux_loss_coef=0.1, **flags)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ({"num_experts_per_tok": 8}, "num_experts_per_tok"),
        ({"moe_intermediate_size": 20}, "moe_intermediate_size"),
        ({"num_experts": 8}, r"has no tensor model.layers.0.mlp.experts.7.down_proj"),
        ({"num_experts": 6}, r"does not use: model.layers.0.mlp.experts.6.down_proj"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(change, cause, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_json(copy / "config.json", **change)
    with pytest.raises(UserError, match=cause):
        whole(checkpoint.read(str(copy)))


def work(folder, out):
    source = checkpoint.read(folder)
    model, short = sharding.load(source, "fp32", recompute=True), example(1, 1)
    results = {}
    for name, examples, coefficient, budget in [
        ("unused experts", [*EXAMPLES[:1], short], 0.0, 100),  # the rank that gets `short` makes 6 picks among 7
        ("a filler", EXAMPLES, 1.0, 1),  # the same three micro-batches on any number of ranks
    ]:
        losses = sft_metrics(model, examples, replace(SFT, router_aux_loss_coef=coefficient, micro_batch_tokens=budget))
        results[name] = losses["loss"], coefficient * losses["balancing_loss"], gradients(model)
    save(model, source, out / "model")
    return results


def test_two_ranks_give_one_ranks_losses_and_gradients_and_save_every_expert(folder, source, tmp_path):
    result = forked("tests/core/test_moe.py", folder, tmp_path / "two", ranks=2)
    assert result.returncode == 0, result.stderr
    one, two = work(folder, tmp_path / "one"), torch.load(tmp_path / "two/results.pt")
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(checkpoint.read(str(tmp_path / "two/model")).weights, source.weights, atol=0, rtol=0)


if __name__ == "__main__":
    with ranks.joined():
        results = work(sys.argv[1], Path(sys.argv[2]))
        if is_main():
            torch.save(results, Path(sys.argv[2], "results.pt"))
