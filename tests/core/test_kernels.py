"""Each Triton kernel against plain torch: in the interpreter in fp32, and on a GPU in bf16."""

import json
import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import dpo_tr
import ops
import sample
from helpers import ROOT, launch, pair_losses, reply
from ops import logprobs
from ops.attention import paged_attention
from ops.cache import FP8
from ops.layers import Packed
from runtime.flags import parse
from runtime.log import UserError
from training.pairs import Pair


@pytest.fixture(params=["torch", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def randn(request):
    """Random tensors for one back end. The interpreter is silently wrong in bf16."""
    torch.manual_seed(0)
    if request.param == "interpreter":
        request.getfixturevalue("kernels")
    options = {"device": "cuda", "dtype": torch.bfloat16} if request.param == "gpu" else {}
    return lambda *shape: torch.randn(shape, **options)


def assert_near(ours, expected):
    tolerance = 2e-2 if ours.dtype == torch.bfloat16 else 1e-4 if ours.is_cuda else 1e-5
    torch.testing.assert_close(ours.float(), expected.float(), rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize(
    ("tokens", "width", "vocabulary", "slice_size"),
    [(1, 16, 8, 4096), (130, 80, 300, 128), (130, 80, 300, 77), (5, 64, 4300, 4096)],
)
def test_logprobs_and_their_gradients_match_the_plain_formula(
    tokens, width, vocabulary, slice_size, randn, monkeypatch
):
    monkeypatch.setattr(logprobs, "SLICE", slice_size)
    inputs = randn(tokens, width).requires_grad_(), (randn(vocabulary, width) / 2).requires_grad_()
    targets = torch.linspace(vocabulary - 1, 0, tokens).long().to(inputs[0].device)
    grad = randn(tokens).float()
    expected = (inputs[0].float() @ inputs[1].float().T).log_softmax(1).gather(1, targets[:, None])[:, 0]
    ours = logprobs.token_logprobs(*inputs, targets)
    assert_near(ours, expected)
    for pair in zip(torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(expected, inputs, grad), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(("rows", "outputs"), [(1, 20), (64, 20), (1, 20000), (64, 20000), (300, 20)])
@pytest.mark.parametrize(("saved", "size"), [(torch.float32, 1), (torch.bfloat16, 1), (torch.bfloat16, 1e6)])
def test_a_packed_weight_gives_the_same_product(saved, size, rows, outputs):
    """Weights that were saved in 16 bits are read in fp16, unless they are too large for it."""
    x, weight = torch.randn(24, rows).T / size, (size * torch.randn(outputs, 24)).to(saved).float()
    assert_near(Packed(SimpleNamespace(weight=weight))(x), torch.einsum("ri,oi->ro", x.double(), weight.double()))


def test_five_uniform_tokens_sum_to_five_times_log_one_eighth(randn):
    hidden = randn(5, 16)
    chosen = logprobs.token_logprobs(hidden, 0 * randn(8, 16), torch.arange(5, device=hidden.device))
    pair = dpo_tr.Pair(reply("direct", length=5), reply("direct", length=1), 1.0)
    config = dpo_tr.Config(model="", data="", beta=1.0)
    loss = pair_losses(torch.cat([chosen, chosen.new_zeros(1)]), [pair], config)
    assert loss.item() == pytest.approx(10.397, abs=1e-3)  # this far behind, the loss is minus the margin


def test_no_tensor_comes_near_the_size_of_the_logits():
    from torch.utils._python_dispatch import TorchDispatchMode

    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, weight = torch.randn(256, 8, requires_grad=True), torch.randn(151936, 8, requires_grad=True)
    with Watch():
        logprobs.token_logprobs(hidden, weight, torch.arange(256)).sum().backward()
    assert 256 * 4096 <= max(sizes) < 256 * 151936 / 20


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(8, 2, 128), (9, 3, 64), (2, 2, 24)])
@pytest.mark.parametrize("programs", [1, 20])  # parts by length alone, then more to fill the chip
def test_paged_attention_matches_softmax_over_each_sequences_own_tokens(
    heads, kv_heads, head_dim, programs, randn, monkeypatch
):
    pytest.importorskip("triton")
    monkeypatch.setattr("ops.triton_attention.PROGRAMS", programs)
    monkeypatch.setattr("ops.triton_attention.SPAN", 128)
    lengths = [1, 16, 201]
    q, keys, values = randn(3, heads, head_dim), randn(45, kv_heads, 16, head_dim), randn(45, kv_heads, 16, head_dim)
    table = (
        torch.randperm(45).view(3, 15).to(q.device)[:, 2:]
    )  # scattered pages, in a strided table as the sampler's is
    keys = keys if ops.use_triton(keys) else keys.mT.contiguous().mT  # as the cache lays them out
    ours = paged_attention(heads, keys[None], values[None], table, torch.tensor(lengths, device=q.device))(0, q)
    for row, length in enumerate(lengths):
        k, v = (
            x[table[row]].transpose(1, 2).flatten(0, 1)[:length].float().repeat_interleave(heads // kv_heads, 1)
            for x in (keys, values)
        )
        weights = (torch.einsum("hd,thd->ht", q[row].float(), k) / head_dim**0.5).softmax(1)
        assert_near(ours[row], torch.einsum("ht,thd->hd", weights, v))


@pytest.mark.parametrize("randn", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("alpha", "beta"), [(1.3, 0.1), (0, 0.1), (10, 0.5), (1.3, 50)])
def test_pairs_get_the_loss_and_gradient_of_plain_sums(alpha, beta, randn):
    log_ratios = randn(3600).float().requires_grad_()
    lengths = torch.tensor([[1, 2500], [1024, 5], [30, 20], [10, 10]], device=log_ratios.device)
    think, label = log_ratios.new_tensor([[0, 1], [1, 0], [1, 1], [1, 0]]), log_ratios.new_tensor([1, 1, 1, 0.5])
    sums = torch.stack([part.sum() for part in log_ratios.split(lengths.flatten().tolist())]).view(4, 2)
    pairs = [
        Pair(
            *(reply("think" if thinks else "direct", length=int(n)) for thinks, n in zip(*halves, strict=True)),
            y.item(),
        )
        for *halves, y in zip(think, lengths, label, strict=True)
    ]
    ours = pair_losses(log_ratios, pairs, dpo_tr.Config(model="", data="", alpha=alpha, beta=beta))
    expected, grad = dpo_tr.dpo_tr_loss(sums, alpha * think, lengths, label, beta), randn(4).float()
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(loss, log_ratios, grad) for loss in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448}  # a block's most, from CUDA's programming guide


@pytest.fixture(scope="module")
def builds():
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT}/tests"}
    result = launch("tests/core/build_kernels.py", *SHARED_BYTES, env=env)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_gpus_branches_run_at_a_real_width_and_every_kernel_fits_the_chip(capability, builds):
    own = [build for build in builds if build["capability"] == capability]
    sources = [path.read_text() for path in ROOT.glob("ops/triton_*.py")]
    assert len({build["kernel"] for build in own}) == sum(text.count("_kernel(") for text in sources)
    for build in own:
        if "error" in build:
            assert build["dtype"] == str(FP8), build
        else:
            assert build["shared"] <= SHARED_BYTES[capability] and build["stack"] == 0, build


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_an_fp8_cache_is_refused_with_the_flags_just_where_it_does_not_build(capability, builds, monkeypatch):
    [fails] = {"error" in build for build in builds if (build["capability"], build["dtype"]) == (capability, str(FP8))}
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: divmod(capability, 10))
    for module in (sample, dpo_tr):
        parse(module.Config, module.__name__, ["--preset=tiny"])
        with pytest.raises(UserError, match="--kv-cache fp8 needs") if fails else nullcontext():
            parse(module.Config, module.__name__, ["--preset=tiny", "--kv-cache=fp8"])


def test_an_edited_loss_gets_its_gradient_through_the_log_prob_kernel(randn, monkeypatch):
    monkeypatch.setattr(
        dpo_tr, "dpo_tr_loss", lambda d, prices, lengths, label, beta: beta * d.diff()[:, 0] + prices[:, 1]
    )
    hidden, head = randn(8, 16).requires_grad_(), randn(32, 16)
    targets, pairs = torch.arange(8, device=hidden.device), [Pair(reply("direct"), reply("think"), 1.0)]
    loss = pair_losses(logprobs.token_logprobs(hidden, head, targets), pairs, dpo_tr.Config(model="", data=""))
    plain = (hidden.float() @ head.float().T).log_softmax(1)[range(8), targets]
    expected = 0.1 * (plain[4:].sum() - plain[:4].sum()) + 1.3
    assert loss.item() == pytest.approx(expected.item(), abs=0.02 if hidden.is_cuda else 1e-5)
    assert_near(*(torch.autograd.grad(one, hidden)[0] for one in (loss, expected)))
