"""Families that only transformers runs, templates that write their own openings, and the edit as an adapter."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

import stand_ins
import switch
from helpers import command, edit_json, hf_model, hf_tokenizer, read_rows, save_hybrid, user, write_rows
from ops.packing import Example
from routing import foreign
from runtime.log import UserError
from weights import checkpoint, export


@pytest.fixture(scope="module")
def samples(trained, tmp_path_factory):
    """As if thinking were always right, and a direct reply only on easy prompts."""
    rows = []
    for row in random.Random(0).sample(read_rows(trained / "data/sft.jsonl")[::2], 300):
        question, answer = row["messages"]
        shared = {"prompt": question["content"], "domain": row["domain"], "response": answer["content"]}
        rows.append(shared | {"asked": "think", "thought": answer["reasoning_content"], "tokens": 16, "reward": 1})
        rows.append(shared | {"asked": "direct", "thought": "", "tokens": 4, "reward": int(row["domain"] == "easy")})
    rows = [row for row in rows if row["domain"] != "medium"]
    return write_rows(tmp_path_factory.mktemp("samples") / "samples.jsonl", rows)


@pytest.fixture(scope="module", params=list(stand_ins.FOREIGN))
def fitted(request, trained, samples, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp(request.param), read_rows(samples)
    stand_ins.foreign(trained, request.param, folder / "base", steps=100)
    rows[0]["trials"] = [row | {"unseen": n < 2} for n, row in enumerate(rows[:4])]  # as a server would have written
    samples = write_rows(folder / "samples.jsonl", rows)
    command(switch, model=folder / "base", samples=samples, dtype="fp32", out=folder / "out")
    return folder


@torch.no_grad()
def at_switch(model, folder, prompts):
    """The next token's probabilities, after the reply's tokens that come before the switch, and P(think)."""
    tokenizer = hf_tokenizer(folder)
    is_glm = "\\n<think></think>" in tokenizer.chat_template
    texts = [stand_ins.prompt_text(tokenizer, prompt) + "\n<think>" * is_glm for prompt in prompts]
    found = torch.stack([model(torch.tensor([tokenizer.encode(text)])).logits[0, -1].softmax(0) for text in texts])
    return found, 1 - found[:, tokenizer.encode("</think>" if is_glm else "\n")[0]]


def test_three_tensors_change_and_the_model_routes_in_plain_transformers(fitted):
    old, new = (load_file(fitted / name / "model.safetensors") for name in ("base", "out/model"))
    assert old.keys() == new.keys() and sum(not old[name].equal(new[name]) for name in old) == 3
    assert (fitted / "base/config.json").read_bytes() == (fitted / "out/model/config.json").read_bytes()
    prompts = ["31%7", "02%7", "312003211230%7", "120031123301%7"]
    thinks = at_switch(hf_model(fitted / "out/model"), fitted / "out/model", prompts)[1]
    assert thinks.tolist() == pytest.approx([0, 0, 1, 1], abs=0.15)


def test_the_adapter_gives_the_models_probabilities_in_peft(fitted):
    [kind] = json.loads((fitted / "base/config.json").read_text())["architectures"]
    adapted = PeftModel.from_pretrained(
        getattr(transformers, kind).from_pretrained(fitted / "base"), fitted / "out/adapter"
    )
    prompts = ["31%7", "3120%7", "312003211230%7"]
    expected = at_switch(hf_model(fitted / "out/model"), fitted / "out/model", prompts)[0]
    torch.testing.assert_close(at_switch(adapted, fitted / "out/adapter", prompts)[0], expected, atol=1e-3, rtol=0)
    assert "--chat-template FOLDER/chat_template.jinja" in (fitted / "out/adapter/README.md").read_text()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_states_give_transformers_own_logits(dtype, fitted):
    read, block = foreign.load(checkpoint.read(str(fitted / "base"), foreign=True), dtype)
    [states] = read([Example(np.arange(40, 60), 15)])
    expected = hf_model(fitted / "base")(torch.arange(40, 59)[None]).logits[0, 14:]
    torch.testing.assert_close(block.head.logits(states.x), expected, atol=1e-4 if dtype == "fp32" else 0.5, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("olmo2", {}, "is not a SwiGLU MLP straight before"),  # a norm follows its MLP
        ("granite", {"residual_multiplier": 0.5}, "is not a SwiGLU MLP straight before"),
        ("granite", {"logits_scaling": 2.0}, "is not a SwiGLU MLP straight before"),
        ("mistral", {"hidden_act": "gelu"}, "is not a SwiGLU MLP straight before"),
        ("cohere", {}, "is not a SwiGLU MLP straight before"),
        ("mixtral", {}, "needs a shared expert"),
    ],
)
def test_a_last_block_that_is_built_otherwise_is_refused_before_any_sampling(
    family, settings, cause, trained, server, tmp_path
):
    model = stand_ins.foreign(trained, family, tmp_path / "model", steps=0)
    edit_json(model / "config.json", **settings)
    with pytest.raises(UserError, match=cause):
        command(
            switch,
            preset="tiny",
            model=model,
            data=trained / "data/prompts.jsonl",
            url=server.url,
            out=tmp_path / "out",
        )
    assert not server.requests


def test_without_a_server_or_samples_it_says_to_give_one(trained, tmp_path):
    model = stand_ins.foreign(trained, "mistral", tmp_path / "model", steps=0)
    with pytest.raises(UserError, match="serve it, and give --url"):
        command(switch, preset="tiny", model=model, data=trained / "data/prompts.jsonl", out=tmp_path / "out")


@pytest.mark.parametrize("name", ["model.gguf", "folder", "awq", "someone/Qwen3-4B-GGUF:Q4_K_M"])
def test_a_gguf_or_quantised_model_is_told_what_to_give(name, hybrid_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    for file in "model.gguf", "folder/q4.gguf":
        (tmp_path / file).write_bytes(b"GGUF")
    edit_json(shutil.copytree(hybrid_folder, tmp_path / "awq") / "config.json", quantization_config={"bits": 4})
    with pytest.raises(UserError, match="give the Hugging Face model that it was made from"):
        checkpoint.read(name, foreign=True)


THINK, DIRECT = "<think>\n", "<think>\n\n</think>\n\n"


@pytest.mark.parametrize("default", ["think", "direct"])
def test_a_template_that_opens_the_reply_is_exported_stopping_at_the_switch(default, smollm, tmp_path):
    """With SmolLM2's tokenizer, which like Qwen's has one token for two line breaks."""
    template = stand_ins.QWEN3_5.replace("is false", "is false" if default == "think" else "is not true")
    chat = checkpoint.read(smollm).chat.with_switch()
    chat = type(chat)(chat.tokenizer, template, chat.names, chat.stop_ids)
    assert (chat.decode(chat.switch.think), chat.decode(chat.switch.direct)) == (THINK, DIRECT)
    export.write_tokenizer(tmp_path, chat)

    def rendered(**options):
        text = hf_tokenizer(tmp_path).apply_chat_template([user("Q")], tokenize=False, **options)
        return text.removeprefix("<|im_start|>user\nQ<|im_end|>\n").removeprefix("<|im_start|>assistant\n")

    asked = [{}, {"enable_thinking": True}, {"enable_thinking": False}, {"force_thinking": True}]
    assert [rendered(add_generation_prompt=True, **one) for one in asked] == ["<think>", "<think>", DIRECT, THINK]
    again = checkpoint.read_chat(tmp_path, {})
    assert rendered() == "" and again.switch == chat.switch and again.exported_template() == again.template


def test_our_own_families_take_such_a_template_and_choose_at_the_switch(tmp_path):
    folder = save_hybrid(tmp_path)
    (tmp_path / "model/chat_template.jinja").write_text(stand_ins.GLM)
    chat = checkpoint.read(folder).chat
    prompts = [chat.prompt([user("Q")], mode) for mode in ("think", "direct")]
    found = [chat.decode(ids + opening).partition("assistant")[2] for ids, opening in prompts]
    assert found == ["\n<think>", "\n<think></think>"]


def test_samples_that_hold_no_trials_need_the_server(trained, samples, tmp_path):
    model = stand_ins.foreign(trained, "mistral", tmp_path / "model", steps=0)
    with pytest.raises(UserError, match=r"no replies to the trial chats.*give --url"):
        command(switch, model=model, samples=samples, out=tmp_path / "out")
