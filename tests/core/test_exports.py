"""What an export keeps of its source, adapters, and templates beside transformers'."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

import dpo_tr
import sample
import sft
from helpers import (
    assistant,
    command,
    edit_json,
    hf_model,
    hf_tokenizer,
    interrupt,
    read_rows,
    save_random,
    user,
    write_rows,
)
from runtime import outputs
from runtime.flags import parse
from text.prompts import Sequence
from weights import checkpoint, lora

ROWS = [{"messages": [user(f"q{n}"), assistant(f"a{n}", "hm" * (n % 2))]} for n in range(6)]
IDS = torch.arange(4, 40)[None]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("sft.jsonl"), ROWS)


@pytest.fixture
def source(hybrid_folder):
    return Path(shutil.copytree(hybrid_folder, "source"))


def test_an_export_keeps_its_sources_other_files(source):
    check_side_files(source, lambda: command(sft, model=source, data="sft.jsonl", out="out"))


def check_side_files(source, export):
    kept = ["LICENSE", "merges.txt", "additional_chat_templates/tool_use.jinja"]
    dropped = [
        "docs/notes.pdf",
        "serve.env",
        "serve.py",
        "log.txt",
        "pytorch_model.bin",
        "onnx/model.onnx_data",
        "q4.gguf",
        ".git/HEAD",
        "checkpoint-5/config.json",
    ]
    for name in [*kept, *dropped, "checkpoint-5/scheduler.txt", "README.md"]:
        write_rows(source / name, [name])
    edit_json(source / "config.json", transformers_version="4.54.0")
    edit_json(source / "generation_config.json", temperature=0.3, top_p=0.9, top_k=7, repetition_penalty=1.1)
    export()
    out = checkpoint.fetch("out")
    assert all(read_rows(out / name) == [name] for name in kept) and "self-guided" in (out / "README.md").read_text()
    assert not any((out / name.split("/")[0]).exists() for name in dropped)
    assert json.loads((out / "config.json").read_text())["transformers_version"] == "4.54.0"
    generation = json.loads((out / "generation_config.json").read_text())
    assert generation == json.loads((source / "generation_config.json").read_text())


def test_a_hub_models_side_files_are_fetched_and_kept_beside_a_new_tokenizer(smollm):
    command(sft, model="HuggingFaceTB/SmolLM2-135M-Instruct", data="sft.jsonl", max_steps=1, lora=1, out="out")
    assert Path("out/model/merges.txt").read_bytes() == Path(smollm, "merges.txt").read_bytes()
    assert len(hf_tokenizer("out/model").encode("<think>")) == 1


@pytest.mark.parametrize("base", ["hybrid", "tied base", "untied base"])
def test_peft_loads_a_runs_adapter_and_gives_the_merged_models_logits(base, source):
    if base != "hybrid":  # whose control tokens are new, so that its embedding trains too
        save_random(source := Path("base"), tie_word_embeddings=base == "tied base")
    command(sft, model=source, data="sft.jsonl", lora=4, lr=0.02, epochs=3, out="out")
    before, merged = hf_model(source)(IDS).logits, hf_model("out/model")(IDS).logits
    torch.testing.assert_close(
        PeftModel.from_pretrained(hf_model(source), "out/adapter")(IDS).logits, merged, atol=1e-4, rtol=0
    )
    assert (merged - before).abs().max() > 0.1 and hf_tokenizer("out/adapter").encode("<think>") == hf_tokenizer(
        "out/model"
    ).encode("<think>")


def test_small_updates_to_bf16_weights_are_kept_on_average_and_the_same_each_time(source):
    weights = {name: tensor.bfloat16() for name, tensor in load_file(source / "model.safetensors").items()}
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    for out in ("one", "two"):
        command(sft, model=source, data="sft.jsonl", lora=4, lr=2e-5, out=out)
    merged, adapter = load_file("one/model/model.safetensors"), load_file("one/adapter/adapter_model.safetensors")
    assert Path("one/model/model.safetensors").read_bytes() == Path("two/model/model.safetensors").read_bytes()
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}
    along = length = nearest = 0
    for name in (name for name in weights if name.endswith("_proj.weight")):
        a, b = (adapter[f"base_model.model.{name.removesuffix('weight')}lora_{part}.weight"] for part in "AB")
        update, old = lora.ALPHA / 4 * b @ a, weights[name].float()
        along += ((merged[name] - old) * update).sum()
        nearest += (((old + update).bfloat16() - old) * update).sum()
        length += update.square().sum()
    assert along / length == pytest.approx(1, abs=0.15) and nearest / length < 0.6


@pytest.mark.parametrize(
    ("argv", "lr"),
    [
        (["--preset=smol", "--lora", "0"], 1e-5),
        (["--preset=smol", "--lora=8"], 1e-4),
        (["--preset=stock", "--lora=0"], 1e-6),
        (["--preset=stock"], 1e-5),
        (["--preset=tiny", "--balanced", "--no-balanced"], 3e-4),
    ],
)
def test_a_flag_that_is_turned_off_does_not_bring_its_learning_rate(argv, lr):
    assert parse(dpo_tr.Config, "dpo_tr", argv).lr == pytest.approx(lr)


@pytest.mark.parametrize(
    "start",
    [
        "{% if tools is not none or documents is not none %}tools{% endif %}",
        "{% if add_generation_prompt is defined and add_generation_prompt is false %}no prompt{% endif %}",
        "{{ messages | tojson }}{{ {'b': 'é<', 'a': 1} | tojson(indent=1) }}",
        "{{ sep_token }}{{ pad_token }}{{ unk_token is defined }}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %} {{ x }}\n{% endgeneration %}{{ x }}",
    ],
)
def test_a_template_sees_what_it_sees_in_transformers(start, source):
    (source / "chat_template.jinja").write_text(start + "{{ messages[-1].content }}")
    edit_json(source / "tokenizer_config.json", sep_token="<|eot|>")
    chat, messages = checkpoint.read(str(source)).chat, [user("Où <think>?")]
    assert chat.decode(chat.render(messages)) == hf_tokenizer(source).apply_chat_template(messages, tokenize=False)


def test_a_run_that_resumes_on_another_day_keeps_its_date(source, monkeypatch):
    template = json.loads((source / "tokenizer_config.json").read_text())["chat_template"]
    (source / "chat_template.jinja").write_text("{{ strftime_now('%Y') }}" + template)
    flags, years, fields = {"model": source, "data": "sft.jsonl", "max_new_tokens": 2}, [], Sequence.fields

    def watched(sequence, chat):
        years.append(chat.decode(sequence.ids[:4]))
        return fields(sequence, chat)

    class Later(datetime):
        @classmethod
        def now(cls):
            return datetime(2999, 1, 1)

    monkeypatch.setattr(Sequence, "fields", watched)
    interrupt(monkeypatch, Sequence, "fields", 4)
    with pytest.raises(KeyboardInterrupt):
        command(sample, **flags, out="out")
    monkeypatch.setattr(outputs, "datetime", Later)
    command(sample, **flags, out="out")
    command(sample, **flags, out="new")
    assert years == [str(datetime.now().year)] * 6 + ["2999"] * 6
