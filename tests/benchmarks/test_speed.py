"""What the logs and the benchmarks count. Nothing here is timed."""

import os
import re
from dataclasses import replace
from pkgutil import resolve_name

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import bench
import dpo_tr
from benchmarks import gpu
from benchmarks.common import SHAPES
from benchmarks.fit import Memory
from benchmarks.timing import Turn, race
from helpers import ROOT, command, example, hf_model, launch, read_rows
from model import LanguageModel
from ops.packing import Example
from runtime.log import UserError
from training import speed
from weights import checkpoint
from weights.architecture import model_config, version_4
from weights.checkpoint import read_json


def test_flops_are_those_that_torch_counts_in_transformers_less_the_masked_half(hybrid, hybrid_folder):
    item, model = example(7, 33), hf_model(hybrid_folder)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(torch.tensor(item.ids)[None], logits_to_keep=33)
    counts = counter.get_flop_counts()["Global"]
    expected = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2
    assert speed.forward_flops(hybrid.config, [item]) == pytest.approx(expected, rel=1e-3)

    prompt = Example(item.ids[:7], 7)
    alone, shared = (speed.forward_flops(hybrid.config, examples) for examples in ([item], [item, item]))
    assert shared == 2 * alone - speed.forward_flops(hybrid.config, [prompt])


def test_mfu_matches_a_count_by_hand(monkeypatch):
    monkeypatch.setattr(speed, "peak_flops", lambda dtype: 989e12)
    config = model_config(SHAPES["Qwen3-4B"])
    flops = 16384 * (6 * 4_022_468_096 + 6 * 36 * 4096 * 16384)  # six a parameter, and causal attention
    expected = {"tokens_per_s": 8192, "mfu": flops / 2 / 989e12}
    assert speed.rates(config, "bf16", [example(1, 16383)], 2.0) == pytest.approx(expected, rel=1e-3)


def test_the_logs_give_rates_and_each_phases_seconds(trained, tmp_path):
    assert all(
        row["tokens_per_s"] * row["seconds"] < 520 and row["mfu"] > 0
        for row in read_rows(trained / "sft/metrics.jsonl")
    )
    command(dpo_tr, preset="tiny", model=trained / "sft", data=trained / "data/prompts.jsonl", out=tmp_path, rounds=1)
    [row] = read_rows(tmp_path / "metrics.jsonl")
    assert row["seconds"] == pytest.approx(row["sample_seconds"] + row["reward_seconds"] + row["update_seconds"])
    tokens = sum(reply["tokens"] for reply in read_rows(tmp_path / "samples/round-1.jsonl"))
    assert row["sample_tokens_per_s"] == round(tokens / row["sample_seconds"])
    assert row["tokens_per_s"] > 0 and row["mfu"] > 0


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3-4B", "Qwen3-8B"])
def test_the_benchmarks_shapes_are_the_real_models(name, public_data):
    real = version_4(read_json(public_data / "qwen3" / name / "config.json"))
    assert model_config(SHAPES[name]) == model_config(real | {"max_position_embeddings": 32768})


def test_contenders_take_turns_and_their_median_rates_are_compared():
    order = []

    def contender(name, tokens, seconds):
        return lambda seed: order.append((name, seed)) or Turn(seconds[seed], tokens)

    rows = race("Work", {"ours": contender("ours", 60, [30, 2, 3]), "peer": contender("peer", 20, [4, 1, 5])}, 3)
    assert list(rows) == [
        ("Work", "ours", "3 s, 20.0 tokens/s (turns: 30, 2, 3 s)"),
        ("Work", "peer", "4 s, 5.0 tokens/s, ours is 4.00x (turns: 4, 1, 5 s)"),
    ]
    assert order == [("ours", 0), ("peer", 0), ("ours", 1), ("peer", 1), ("ours", 2), ("peer", 2)]


def test_without_a_gpu_its_table_runs_at_toy_sizes_and_a_failed_part_stops_no_other(tmp_path):
    (tmp_path / "transformers.py").write_text("raise ImportError")
    names = ["batch", "attention", "packed", "logprobs", "sft", "queue"]
    result = launch("bench.py", "--gpu", "--only", *names, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.stdout.startswith("No GPU: toy sizes, not measured.")
    ours = "".join(line for line in result.stdout.splitlines() if "| ours |" in line)
    assert [ours.count(word) for word in ("GB/s", "with backward", "MFU", "tokens/s")] == [3, 4, 3, 5]
    cases = ("| a copy |", "| cuDNN |", "| compiled torch |", " s)", "failed")
    assert [result.stdout.count(case) for case in cases] == [3, 3, 1, 19, 1]
    assert result.returncode == 1 and result.stderr.endswith("these parts failed: batch\n")


def test_the_gpus_checks_and_the_toy_pass_with_no_network_and_no_extra_but_transformers(tmp_path):
    extras = "pytest hypothesis peft openai pandas matplotlib seaborn pyarrow math_verify langdetect tensorboard"
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({extras.split()}))\n")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = launch("bench.py", "--gpu", "--only", "checks", "tests", "toy", env=env)
    assert result.returncode == 0, result.stderr
    assert [result.stdout.count(case) for case in ("allowed", "not run")] == [4, 1]
    switch, dpo_tr = (re.findall(rf"after {name}\.py \| (\w+)", result.stdout) for name in ("switch", "dpo_tr"))
    assert dpo_tr == ["easy", "medium", "hard"]
    # Whether a half-trained toy's gates can be held shut depends on the CPU's rounding.
    assert switch == dpo_tr or (switch == ["refused"] and "the edit failed its check" in result.stdout)


def test_the_gpus_tests_need_no_package_but_pytest_and_none_lies_in_another_file(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(dict.fromkeys(['hypothesis', 'peft', 'openai', 'pandas', 'xdist']))\n"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = launch("bench.py", "--gpu", "--only", "tests", env=env)
    assert result.returncode == 0 and "skipped" in result.stdout, result.stderr
    marked = {file.name for file in ROOT.glob("tests/*/test_*.py") if re.search(r"mark\.gpu", file.read_text())}
    assert marked == {"test_gpu.py", "test_kernels.py"}


@pytest.mark.parametrize(
    ("case", "target", "spoil"),
    [
        ("top-p", "sample.draw", lambda real: lambda *inputs: real(*inputs[:4], 0.4)),
        ("top-p", "ops.cache.paged_attention", lambda real: lambda *inputs: real(*inputs[:4], inputs[4].clamp(max=32))),
        ("log-probs", "ops.logprobs.logit_and_lse", lambda real: lambda h, w, targets: real(h, w, targets.roll(1))),
        ("gradients", "ops.logprobs.logit_gradients", lambda real: lambda *inputs: 0.8 * real(*inputs)),
        ("rewards", "reward.lay_out", lambda real: lambda *inputs: replace(real(*inputs), attend=lambda n, q, k, v: q)),
    ],
)
def test_each_of_the_gpus_checks_catches_a_fault(case, target, spoil, monkeypatch):
    monkeypatch.setattr(target, spoil(resolve_name(target)))
    with pytest.raises(UserError, match=f"^{case}"):
        list(gpu.checks(gpu.Sizes(compile=False, trained="toy")))


def test_the_memory_count_follows_views_frees_and_resizes():
    with Memory() as memory:
        first = torch.zeros(1 << 20, dtype=torch.uint8)
        view, second = first[1:], first + 1
        del first
        second.untyped_storage().resize_(0)
        third = view.float()
    assert (memory.peak, memory.held) == ((1 << 20) + third.nbytes,) * 2


def test_the_memory_count_refuses_a_gpu():
    with pytest.raises(UserError, match="takes no --gpu"):
        command(bench, fit=True, gpu=True)


def peaks_of(*presets):
    result = launch("bench.py", "--fit", "--only", *presets)
    assert result.returncode == 0, result.stderr
    return [float(peak) for peak in re.findall(r"([\d.]+) GiB", result.stdout)]


def test_the_stock_preset_fits_24_gb_in_every_phase():
    update, reward, rollout = (peak * 2**30 for peak in peaks_of("stock"))
    weights = 2 * 4_022_468_096  # in bf16. The sampler has a copy
    assert weights < reward < update < 2 * weights < rollout < 24e9


@pytest.mark.slow
def test_both_gpu_presets_fit_80_gb_in_every_phase():
    peaks = peaks_of("1gpu", "paper")
    assert len(peaks) == 8 and max(peaks) * 2**30 < 80e9
    assert peaks[0] * 2**30 > 16 * 596_049_920  # fp32 weights, gradients and Adam's two moments
    assert 2 * 4_022_468_096 < peaks[4] * 2**30 < 12 * 4_022_468_096  # an eighth of that for 4B, and activations


@pytest.mark.slow
def test_sft_of_the_30b_mixture_fits_eight_gpus_at_16k_tokens():
    [peak] = peaks_of("moe")
    assert 16 * 30.5e9 / 8 < peak * 2**30 < 80e9


def test_the_benchmarks_30b_is_the_published_one(public_data):
    real = version_4(checkpoint.read_json(public_data / "qwen3/Qwen3-30B-A3B/config.json"))
    config = model_config(real | {"max_position_embeddings": 32768})
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in LanguageModel(config).parameters()) == 30_532_122_624
    assert model_config(SHAPES["Qwen3-30B-A3B"]) == config


def test_flops_count_only_the_experts_that_a_token_uses():
    active = 30_532_122_624 - 48 * 120 * 3 * 2048 * 768 - 151936 * 2048  # less the idle experts and the embedding
    flops = speed.forward_flops(model_config(SHAPES["Qwen3-30B-A3B"]), [Example(np.zeros(1), 0)])
    assert flops == pytest.approx(2 * active, rel=1e-4)
