"""Merging models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import merge
from helpers import (
    assistant,
    command,
    edit_json,
    hf_model,
    hf_tokenizer,
    interrupt,
    save_hybrid,
    save_random,
    unpack,
    user,
    write_rows,
)
from merging import hc_smoe, methods
from runtime.log import UserError
from test_exports import check_side_files
from weights import checkpoint, export
from weights.checkpoint import EMBEDDING, HEAD

NORM = "model.norm.weight"
EXPERTS = {"family": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def variant(source, folder, change):
    """A copy of a model's folder, whose dict of tensors has gone through `change`."""
    shutil.copytree(source, folder)
    save_file(change(load_file(source / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


def nudged(weights):
    torch.manual_seed(1)
    return {name: tensor + 0.01 * torch.randn_like(tensor) for name, tensor in weights.items()}


def in_bf16(weights):
    return {name: tensor.bfloat16() for name, tensor in weights.items()}


def merged(out, *models, **flags):
    command(merge, models=list(models), out=out, **flags)
    return checkpoint.read(str(out)).weights


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A base with no room for the switch tokens, the model that sft.py makes of it, and another near that one."""
    folder = tmp_path_factory.mktemp("family")
    save_random(folder / "probe")
    save_hybrid(folder, vocab_size=checkpoint.read(str(folder / "probe")).chat.vocab_size)
    return folder / "base", folder / "model", variant(folder / "model", folder / "other", nudged)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(methods, "CHUNK", 1000)
    monkeypatch.setattr(merge, "SHARD_BYTES", 30_000)


def test_linear_is_the_weighted_mean(family, tmp_path):
    a = variant(family[1], tmp_path / "a", lambda w: w | {NORM: torch.tensor([1.0, -2, 0, 8] * 8)})
    b = variant(family[1], tmp_path / "b", lambda w: w | {NORM: torch.tensor([5.0, 6, -4, 8] * 8)})
    assert merged(tmp_path / "uneven", a, b, weights=[3, 1])[NORM].tolist() == [2, 0, -1, 8] * 8
    assert merged(tmp_path / "even", a, b)[NORM].tolist() == [3, 2, -2, 8] * 8
    assert merged(tmp_path / "three", a, b, b, weights=[2, 1, 1])[NORM].tolist() == [3, 2, -2, 8] * 8


def test_ties_trims_elects_and_averages(family, tmp_path):
    changes = {
        "base": [0.0, 0, 0, 0, 0, 0, 0, 0],
        "a": [4.0, 2, -2, 3, 1, 0.5, 0, -1],  # half of them: 4, 2, -2, 3
        "b": [8.0, -8, 5, 1, -4, 0.5, 0, 2],  # 8, -8, 5, -4
    }
    base, a, b = (
        variant(family[1], tmp_path / name, lambda w, change=change: w | {NORM: 1 + torch.tensor(change * 4)})
        for name, change in changes.items()
    )
    found = merged(tmp_path / "out", a, b, method="ties", base=base, density=0.5, weights=[3, 1])
    # They agree; b outvotes a; a's weight outvotes b's size; a alone; b alone; nothing is left of the rest.
    assert (found[NORM] - 1).tolist() == [5, -8, -2, 3, -4, 0, 0, 0] * 4


def test_ties_keeps_the_base_where_the_vote_is_even():
    tensors = [torch.tensor([3.0, 2]), torch.tensor([-1.0, 4])]
    assert methods.ties(tensors, [0.5, 0.5], torch.ones(2), 1.0, torch.empty(2)).tolist() == [1, 3]


def test_ties_measures_changes_from_where_sft_began(family, tmp_path):
    base, start, other = family
    assert len(load_file(base / "model.safetensors")[EMBEDDING]) < len(
        load_file(start / "model.safetensors")[EMBEDDING]
    )
    expected = merged(tmp_path / "expected", other, other, method="ties", base=start)
    assert_same_bits(merged(tmp_path / "found", other, other, method="ties", base=base), expected)
    kept = expected[EMBEDDING] != load_file(start / "model.safetensors")[EMBEDDING]
    assert kept.sum() == round(0.2 * kept.numel())


def test_weights_are_a_ratio(family, tmp_path):
    expected = merged(tmp_path / "shares", *family[1:], weights=[0.8, 0.2])
    assert_same_bits(merged(tmp_path / "parts", *family[1:], weights=[8, 2]), expected)


def test_a_bf16_model_merged_with_itself_is_unchanged(family, tmp_path):
    edges = torch.tensor([-0.0, 1e-40, 3.38e38, -1 / 3] * 8)
    model = variant(family[1], tmp_path / "model", lambda w: in_bf16(w | {NORM: edges}))
    found = merged(tmp_path / "out", model, model, weights=[0.7, 0.3])
    assert_same_bits(found, load_file(model / "model.safetensors"))
    assert json.loads((tmp_path / "out/config.json").read_text())["torch_dtype"] == "bfloat16"


def test_mixed_dtypes_give_the_wider(family, tmp_path):
    narrow = variant(family[1], tmp_path / "narrow", in_bf16)
    assert {tensor.dtype for tensor in merged(tmp_path / "out", narrow, family[2]).values()} == {torch.float32}


def test_the_merge_loads_in_transformers_with_its_template_and_every_stop_id(family, tmp_path):
    first, second = family[1], variant(family[2], tmp_path / "second", dict)
    edit_json(second / "generation_config.json", eos_token_id=[1], temperature=0.1)
    merged(tmp_path / "out", first, second)
    model, chat = hf_model(tmp_path / "out"), checkpoint.read(str(first)).chat
    assert model.generation_config.eos_token_id == [*chat.stop_ids, 1]
    assert model.generation_config.temperature == 0.7
    options = {"add_generation_prompt": True, "enable_thinking": False, "tokenize": False}
    text = hf_tokenizer(tmp_path / "out").apply_chat_template([user("Hi")], **options)
    assert text.endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n</think>")
    assert checkpoint.read(str(tmp_path / "out")).chat.switch
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1


def test_both_styles_of_config_merge_and_keep_their_rope(tmp_path):
    save_random(tmp_path / "new", shard="20KB", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    old = shutil.copytree(tmp_path / "new", tmp_path / "old")
    edit_json(old / "config.json", rope_parameters=None, rope_theta=1000000, max_position_embeddings=512)
    merged(tmp_path / "out", tmp_path / "new", old)
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_theta"] == 1e6
    assert hf_model(tmp_path / "out").config.rope_parameters["rope_theta"] == 1e6
    assert hf_tokenizer(tmp_path / "out").chat_template == hf_tokenizer(old).chat_template


@pytest.mark.parametrize("order", [1, -1])
def test_a_tied_head_may_be_stored_or_not(tmp_path, order):
    expected = save_random(tmp_path / "absent", tie_word_embeddings=True).lm_head.weight
    stored = variant(tmp_path / "absent", tmp_path / "stored", lambda w: w | {HEAD: w[EMBEDDING].clone()})
    merged(tmp_path / "out", *[tmp_path / "absent", stored][::order])
    model = hf_model(tmp_path / "out")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, expected)


def assert_refused(folder, message, *models, **flags):
    with pytest.raises(UserError, match=message):
        merged(folder / "new/out", *models, **flags)
    assert not (folder / "new").exists()


def test_two_swapped_ids_are_refused(family, tmp_path):
    swapped = variant(family[1], tmp_path / "swapped", dict)
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    edit_json(swapped / "tokenizer.json", **tokenizer)
    assert_refused(tmp_path, "differ in the id of the token [xy]", family[1], swapped)
    assert_refused(tmp_path, "differ in the id of the token [xy]", *family[1:], method="ties", base=swapped)


@pytest.mark.parametrize("setting", [{"rope_theta": 5e5}, {"rms_norm_eps": 1e-3}, {"num_hidden_layers": 3}], ids=str)
def test_another_architecture_is_refused(family, tmp_path, setting):
    other = variant(family[1], tmp_path / "other", dict)
    edit_json(other / "config.json", **setting)
    assert_refused(tmp_path, f"differ in {next(iter(setting))}", family[1], other)


def test_models_that_differ_only_in_unused_vocabulary_rows_merge(family, tmp_path):
    padded = variant(
        family[2], tmp_path / "padded", lambda w: w | {n: torch.cat([w[n], w[n][:9]]) for n in (EMBEDDING, HEAD)}
    )
    assert_refused(tmp_path, "vocab_size", family[1], padded)
    edit_json(padded / "config.json", vocab_size=checkpoint.read(str(family[1])).config.vocab_size + 9)
    assert_same_bits(merged(tmp_path / "found", padded, family[1]), merged(tmp_path / "expected", family[2], family[1]))
    hf_model(tmp_path / "found")


@pytest.mark.parametrize("name", [NORM, "score.weight"])
def test_a_tensor_of_another_shape_or_an_extra_one_is_refused(family, tmp_path, name):
    other = variant(family[1], tmp_path / "other", lambda w: w | {name: torch.ones(1, 32)})
    assert_refused(tmp_path, f"differ in the shape of {name}", family[1], other)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"weights": [2, -1]}, "not negative"),
        ({"weights": [0, 0]}, "not all 0"),
        ({"weights": [1, "nan"]}, "finite"),
        ({"weights": ["inf", 1]}, "finite"),
        ({"weights": [1]}, "need 2 --weights"),
        ({"method": "ties"}, "needs --base"),
        ({"method": "hc-smoe"}, "needs --data"),
        ({"method": "hc-smoe", "data": "any"}, "needs experts"),
        ({"data": "any"}, "only for --method hc-smoe"),
        ({"base": "any"}, "only for --method ties"),
        ({"method": "ties", "base": "any", "density": 0}, "--density"),
        ({"method": "ties", "base": "any", "density": 20}, "--density"),
    ],
    ids=str,
)
def test_bad_flags_are_refused(family, tmp_path, flags, message):
    assert_refused(tmp_path, message, *family[1:], **flags)


def test_an_existing_folder_is_accepted_only_if_it_is_this_merge(family, tmp_path, capsys):
    a, b, out = family[1], variant(family[2], tmp_path / "b", dict), tmp_path / "out"
    merged(out, a, b, weights=[8, 2])
    times = {path: path.stat().st_mtime_ns for path in out.iterdir()}
    merged(out, a, family[2], weights=[0.8, 0.2])
    assert "is already made" in capsys.readouterr().out
    shutil.copyfile(a / "model.safetensors", b / "model.safetensors")  # trained anew, under the same name
    for folder, second, weights in [(out, family[2], [7, 3]), (out, b, [8, 2]), (b, b, [8, 2])]:
        with pytest.raises(UserError, match=r"was made with|also an input"):
            merged(folder, a, second, weights=weights)
    assert times == {path: path.stat().st_mtime_ns for path in out.iterdir()}


def test_an_interrupted_merge_leaves_no_model_and_can_be_run_again(family, tmp_path, monkeypatch):
    def disk_full(*args):
        raise OSError("no space left")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(export, "save_file", disk_full)
        merged(tmp_path / "out", *family[1:])
    assert not (tmp_path / "out").exists()
    merged(tmp_path / "out", *family[1:])
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["out"]
    assert not list(tmp_path.glob(".sgt/**/*.safetensors"))


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A mixture of experts in both layouts, a stacked copy with its experts in another order, and some text."""
    folder = tmp_path_factory.mktemp("experts")
    model = save_random(folder / "model", **EXPERTS)
    stacked = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    variant(folder / "model", folder / "stacked", lambda _: stacked)
    permuted = {name: t.roll(1 + int(name.split(".")[2]), 0) for name, t in stacked.items() if ".mlp." in name}
    variant(folder / "model", folder / "permuted", lambda _: stacked | permuted)
    rows = [{"prompt": "What is 17 + 25?"}, {"messages": [user("Name a fruit."), assistant("Quince.", "Any will do")]}]
    write_rows(folder / "data.jsonl", rows)
    return folder


@torch.no_grad()
def hf_logits(folder):
    return hf_model(folder)(torch.arange(4, 200)[None]).logits


@pytest.mark.parametrize("method", ["linear", "ties"])
def test_experts_merge_from_either_layout_into_the_hubs(experts, tmp_path, method):
    other = variant(experts / "model", tmp_path / "other", nudged)
    for layout in ("model", "stacked"):
        flags = {"method": method} | ({"base": experts / layout} if method == "ties" else {})
        found = merged(tmp_path / layout, experts / layout, other, **flags)
    assert_same_bits(found, checkpoint.read(str(tmp_path / "model")).weights)
    index = json.loads((tmp_path / "stacked/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == load_file(experts / "model/model.safetensors").keys()
    hf_model(tmp_path / "stacked")


def test_hc_smoe_undoes_a_permutation_of_the_experts(experts, tmp_path):
    models, expected = (experts / "model", experts / "permuted"), hf_logits(experts / "model")
    merged(tmp_path / "clustered", *models, method="hc-smoe", data=experts / "data.jsonl", weights=[3, 7])
    torch.testing.assert_close(hf_logits(tmp_path / "clustered"), expected, atol=1e-4, rtol=0)
    merged(tmp_path / "linear", *models)
    assert (hf_logits(tmp_path / "linear") - expected).abs().max() > 0.1


def test_hc_smoe_keeps_experts_that_no_token_was_routed_to(experts, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hc_smoe, "TOKENS", 1)  # so 6 of the 8 are unused
    merged(tmp_path / "out", experts / "model", experts / "permuted", method="hc-smoe", data=experts / "data.jsonl")
    assert "on 1 tokens" in capsys.readouterr().out
    torch.testing.assert_close(hf_logits(tmp_path / "out"), hf_logits(experts / "model"), atol=1e-4, rtol=0)


def test_hc_smoe_leaves_out_a_model_of_weight_0(experts, tmp_path):
    other = variant(experts / "model", tmp_path / "other", lambda w: {name: -tensor for name, tensor in w.items()})
    flags = {"method": "hc-smoe", "data": experts / "data.jsonl", "weights": [0, 1]}
    found = merged(tmp_path / "out", experts / "model", other, **flags)
    torch.testing.assert_close(found, checkpoint.read(str(other)).weights, atol=0, rtol=0)


def test_hc_smoe_refuses_bad_data(experts, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", [{"text": "neither kind of row"}])
    assert_refused(tmp_path, "line 1", experts / "model", experts / "stacked", method="hc-smoe", data=data)


@torch.no_grad()
def test_calibration_matches_transformers(experts):
    model, ids, seen = hf_model(experts / "model"), list(range(4, 44)), []
    for block in model.model.layers:
        block.mlp.register_forward_pre_hook(lambda mlp, inputs: seen.append((mlp, inputs[0][0])))
    model(torch.tensor([ids]))
    source = methods.Source(str(experts / "model"))
    for (mlp, x), (outputs, picks) in zip(seen, hc_smoe.calibrate(source.outline, source.tensor, [ids]), strict=True):
        alone = [mlp.experts(x, torch.full((len(x), 1), expert), torch.ones(len(x), 1)) for expert in range(8)]
        torch.testing.assert_close(outputs, torch.stack(alone).mean(1))
        chosen = (x @ mlp.gate.weight.T).topk(2).indices
        torch.testing.assert_close(picks, chosen.flatten().bincount(minlength=8).float())


def test_calibration_text_has_the_reply_of_an_sft_row(hybrid):
    row = {"messages": [user("Q"), assistant("A", "T")]}
    assert hybrid.chat.decode(hc_smoe.encode(hybrid.chat, row)).endswith("assistant\n<think>T</think>A<|im_end|>")


@pytest.mark.parametrize(
    ("points", "clusters"),
    [
        ([0, 2, 5, 8.5], [[0, 1], [2, 3]]),  # 5 is 4 from the pair, and 3.5 from 8.5. Single linkage would say 3
        ([0, 2, 5, 9.5], [[0, 1, 2], [3]]),  # and 4.5 from 9.5. Complete linkage would say 5
        ([0, 1, 3, 7, 12.5], [[0, 1, 2], [3, 4]]),  # 7 is 17/3 from the three, not 5.25 as if the pair were one point
    ],
)
def test_average_linkage_joins_by_the_mean_distance(points, clusters):
    assert hc_smoe.average_linkage(torch.tensor(points)[:, None], 2) == clusters


def test_a_cluster_is_weighted_by_routing_and_by_model():
    outputs = torch.tensor([[[0.0], [10]], [[11], [1]]])
    shares = hc_smoe.mixing(outputs, torch.tensor([[0.0, 0], [0, 8]]), [0.75, 0.25])
    # The first cluster's votes are 0.75 * 1 and 0.25 * 9. The second is unused, so the weights alone decide.
    assert shares.tolist() == [[0.25, 0, 0, 0.75], [0, 0.75, 0.25, 0]]


def test_a_merge_on_a_full_disk_or_twice_at_once_ends_in_one_line(hybrid_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def full():
        raise SafetensorError("No space left on device")

    with FileLock(".sgt/out/lock"), pytest.raises(UserError, match="another job"):
        command(merge, models=[hybrid_folder] * 2, out="out")
    interrupt(monkeypatch, export, "save_file", 1, full)
    with pytest.raises(UserError, match="No space left"):
        command(merge, models=[hybrid_folder] * 2, out="out")


@pytest.mark.parametrize(("release", "first"), [("format1", "sft"), ("format2", "hybrid")])
def test_a_merge_of_an_earlier_release_is_left_alone(release, first, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    unpack(release)
    command(merge, models=[first, "whole"], out="merged")
    assert "is already" in capsys.readouterr().out


def test_a_merge_keeps_its_first_models_other_files(hybrid_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = Path(shutil.copytree(hybrid_folder, "source"))
    check_side_files(source, lambda: command(merge, models=[source, source], out="out"))
