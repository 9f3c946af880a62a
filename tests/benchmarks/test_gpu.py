"""What a CPU cannot check: flash attention, CUDA graphs, bf16 training and NCCL. Run with `pytest -m gpu`.

The kernels' own bf16 checks are in test_kernels.py.
"""

import os
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import dpo_tr
import sft
from benchmarks.common import SHAPES, random_examples, random_source
from helpers import (
    ROOT,
    command,
    dpo_metrics,
    example,
    gradients,
    hf_model,
    hf_reply_logprob,
    launch,
    logits,
    prompts_of,
    read_rows,
    save_hybrid,
    sft_loss,
    sft_metrics,
    three_pairs,
    whole,
)
from ops.attention import packed_attention, paged_attention
from ops.graphs import Graphs
from ops.logprobs import token_logprobs
from rank_worker import work
from runtime.device import has_fp8
from runtime.settings import Sampling
from sample import Sampler, sample
from training import sharding
from training.batches import reply_logprobs
from weights import checkpoint

pytestmark = pytest.mark.gpu


def cosine(ours, expected):
    flat = (torch.cat([tensors[name].flatten().float() for name in ours]) for tensors in (ours, expected))
    return F.cosine_similarity(*flat, dim=0).item()


@pytest.mark.parametrize("skipped", [[0, 0, 0], [0, 250, 30]])
def test_flash_attention_matches_the_loop_with_grouped_heads_forward_and_backward(skipped):
    torch.manual_seed(0)
    (q, grad), (k, v) = torch.randn(2, 500 - sum(skipped), 8, 128).bfloat16(), torch.randn(2, 500, 2, 128).bfloat16()
    results = []
    for device, dtype in [("cuda", torch.bfloat16), ("cpu", torch.float32)]:
        inputs = [x.to(device, dtype).requires_grad_() for x in (q, k, v)]
        output = packed_attention([1, 300, 199], torch.device(device), skipped)(0, *inputs)
        results.append([x.float().cpu() for x in (output, *torch.autograd.grad(output, inputs, grad.to(output)))])
    torch.testing.assert_close(*results, atol=5e-2, rtol=3e-2)


def replay_gaps(monkeypatch):
    """Fills a list with how far each replayed step's hidden states are from the eager step's."""
    replay, gaps = Graphs.replay, []

    def both(graphs, step, state, uniforms):
        outputs = replay(graphs, step, state, uniforms)
        real = state[:, 2] > 0
        gaps.append((outputs[0] - step(state, uniforms)[0])[real].abs().amax(1))
        return outputs

    monkeypatch.setattr(Graphs, "replay", both)
    return gaps


@pytest.mark.parametrize(
    ("compile", "kv_cache"), [(False, "same"), (True, "same"), (False, "fp8")], ids=["eager", "compiled", "fp8"]
)
def test_graph_replay_equals_the_eager_step_through_padding_and_preemption(compile, kv_cache, hybrid, monkeypatch):
    if kv_cache == "fp8" and not has_fp8():
        pytest.skip("this GPU has no FP8")
    gaps, model = replay_gaps(monkeypatch), whole(hybrid)
    prompts = prompts_of([{"prompt": "a" * n} for n in range(1, 40, 3)], hybrid, "auto")
    settings = Sampling(temperature=0, max_new_tokens=80, cache_tokens=900, kv_cache=kv_cache)
    samples = sample(Sampler(hybrid, compile=compile), prompts, settings)
    assert set(map(len, gaps)) - {1, 2, 4, 8, 16} and torch.cat(gaps).max() < 0.15
    for reply in samples:  # each greedy token is the best without a cache too, up to bf16 rounding
        ids, cut = reply.example.ids.tolist(), reply.example.prompt_length
        scores = logits(model, ids)[cut - 1 : -1, : hybrid.chat.vocab_size].float().cpu()
        assert (scores.max(1).values - scores[range(len(scores)), ids[cut:]]).max() < (
            1.5 if kv_cache == "fp8" else 0.3
        )


@pytest.fixture(scope="module")
def moe_folder(tmp_path_factory):
    sizes = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
    return save_hybrid(tmp_path_factory.mktemp("moe"), family="qwen3_moe", **sizes)


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_graph_replay_follows_the_router_from_step_to_step(compile, moe_folder, monkeypatch):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("on this GPU a grouped product waits for the host")
    steps = replay_gaps(monkeypatch)
    source = checkpoint.read(moe_folder)
    prompts = prompts_of([{"prompt": "a" * n} for n in range(1, 40, 3)], source, "auto")
    sample(Sampler(source, compile=compile), prompts, Sampling(max_new_tokens=40, cache_tokens=500))
    assert (torch.cat(steps) < 0.15).float().mean() > 0.95  # rounding can swap two experts that all but tie


def test_experts_in_bf16_follow_the_fp32_gradient_and_an_unused_one_gets_zeros(moe_folder):
    theirs, item = hf_model(moe_folder), example(6, 200)
    (-hf_reply_logprob(theirs, item) / 200).backward()
    model = sharding.load(checkpoint.read(moe_folder), recompute=True)
    config = sft.Config(model="", data="", router_aux_loss_coef=0)
    sft_metrics(model, [item], config)
    assert cosine(gradients(model), {name: p.grad for name, p in theirs.named_parameters()}) > 0.95
    sft_metrics(model, [example(1, 1)], config)
    stacked = [gradient for name, gradient in gradients(model).items() if "experts" in name]
    assert [gradient.flatten(1).any(1).sum() for gradient in stacked] == [2] * 4  # one token predicts, with two experts


def test_sampling_gives_its_cache_back_to_the_driver(hybrid):
    model = Sampler(hybrid)
    prompts = prompts_of([{"prompt": "a"}], hybrid, "auto")
    settings = Sampling(k=16384, max_batch=16384, max_new_tokens=200)  # a pool of 0.9 GB
    sample(model, prompts, replace(settings, k=1))
    before = torch.cuda.memory_reserved()
    sample(model, prompts, settings)
    assert torch.cuda.memory_reserved() - before < 400e6


def test_page_offsets_past_int32_are_right():
    keys = torch.zeros(140_000, 8, 16, 128, device="cuda", dtype=torch.bfloat16)
    keys[-1] = 1
    table, lengths = torch.tensor([[139_999]], device="cuda"), torch.tensor([16], device="cuda")
    assert (paged_attention(32, keys[None], keys[None], table, lengths)(0, keys.new_ones(1, 32, 128)) == 1).all()


def test_logprobs_at_qwen3s_size_are_right_and_never_hold_the_logits():
    torch.manual_seed(0)
    options = {"device": "cuda", "dtype": torch.bfloat16}
    hidden = torch.randn(16384, 2560, **options).requires_grad_()
    weight = (0.02 * torch.randn(151936, 2560, **options)).requires_grad_()
    targets = torch.randint(151936, (16384,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours = token_logprobs(hidden, weight, targets)
    ours.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 16384 * 151936  # half of the logits in bf16
    expected = -F.cross_entropy(hidden[-64:].float() @ weight.float().T, targets[-64:], reduction="none")
    torch.testing.assert_close(ours[-64:], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_bf16_compute_over_fp32_weights_follows_the_fp32_gradient(compile, hybrid, hybrid_folder):
    examples, theirs = [example(6, 30, seed=1), example(2, 90, seed=2)], hf_model(hybrid_folder)
    expected = -sum(hf_reply_logprob(theirs, item) for item in examples) / 120
    expected.backward()
    model = sharding.load(hybrid, recompute=True, compile=compile)
    assert sft_loss(model, examples, 1000) == pytest.approx(expected.item(), rel=1e-2)
    assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(torch.float32, torch.float32)}
    assert cosine(gradients(model), {name: p.grad for name, p in theirs.named_parameters()}) > 0.99


def test_policy_and_reference_agree_at_step_0_in_bf16(hybrid):
    policy, reference = sharding.load(hybrid, recompute=True), sharding.load(hybrid, frozen=True)
    config = dpo_tr.Config(model="", data="")
    assert dpo_metrics(policy, reference, three_pairs()[:1], config)["loss"] == pytest.approx(0.2410, abs=1e-4)


def test_compiled_policy_and_reference_agree_at_a_real_width(monkeypatch):
    monkeypatch.setitem(SHAPES["Qwen3-0.6B"], "num_hidden_layers", 4)
    source = random_source(SHAPES["Qwen3-0.6B"])
    policy = sharding.load(source, recompute=True, compile=True)
    reference, examples = sharding.load(source, frozen=True, compile=True), random_examples(source, [3000, 500])
    with torch.no_grad():
        expected = reply_logprobs(reference, examples)
    assert (reply_logprobs(policy, examples) - expected).sum().abs() < 0.01  # 0.001 of margin at beta 0.1


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16", "lora": 8, "activation_checkpointing": True}])
def test_the_tiny_task_resumes_and_a_high_alpha_ends_thinking(options, trained, tmp_path):
    flags = {"model": trained / "sft", "data": trained / "data/prompts.jsonl", "out": tmp_path}
    for rounds in (2, 12):
        command(dpo_tr, preset="tiny", alpha=10, rounds=rounds, **flags | options)
    metrics = read_rows(tmp_path / "metrics.jsonl")
    assert metrics[0]["think_rate"] > 0.3 and metrics[-1]["think_rate"] < 0.1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_one_gpus_gradients(hybrid_folder, tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    result = launch("tests/core/rank_worker.py", hybrid_folder, tmp_path / "two", "bf16", ranks=2, env=env)
    assert result.returncode == 0, result.stderr
    one, two = work(hybrid_folder, tmp_path / "one", "bf16"), torch.load(tmp_path / "two/results.pt")
    for case in ("sft", "dpo", "uneven", "idle"):
        assert cosine(two[case][1], one[case][1]) > 0.99
    assert two["grad_norm"] == pytest.approx(one["grad_norm"], rel=0.05)
