"""SmolLM3's real tokenizer and template, on small random weights, and the data of its preset."""

import shutil
from datetime import datetime
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import SmolLM3Config, SmolLM3ForCausalLM

import prepare
from helpers import ROOT, assistant, command, hf_tokenizer, read_rows, save_random, user
from text.chats import conversation, demonstration
from weights import checkpoint
from weights.hybrid import with_switch

THINK, END_THINK, END, ONE_LINE, TWO_LINES = 128002, 128003, 128012, 198, 271  # its published ids
DIRECT = [THINK, TWO_LINES, END_THINK, ONE_LINE]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from huggingface_hub import snapshot_download

    names, folder = (
        ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"],
        tmp_path_factory.mktemp("smollm3"),
    )
    try:
        real = snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=names)
    except OSError as error:
        pytest.skip(f"SmolLM3's tokenizer cannot be downloaded: {error}")
    save_random(folder, "smollm3", vocab_size=128256, hidden_size=8, eos_token_id=END, max_position_embeddings=512)
    for name in names:
        shutil.copyfile(Path(real, name), folder / name)
    return folder


@pytest.fixture(scope="module")
def source(folder):
    return checkpoint.read(str(folder))


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_both_modes_follow_the_default_prompt(system, source, folder):
    messages = [*system, user("Q1"), assistant("A1"), user("Q2")]
    expected = hf_tokenizer(folder).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    found = [source.chat.prompt(messages, mode) for mode in ("auto", "think", "direct")]
    assert found == [(expected, []), (expected, [THINK, ONE_LINE]), (expected, DIRECT)]


def test_no_think_in_a_system_prompt_opens_the_reply_once(source, folder):
    messages = [{"role": "system", "content": "/no_think"}, user("Q")]
    ids, opening = source.chat.prompt(messages)
    assert ids + opening == hf_tokenizer(folder).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    [(prompt, reply)] = source.chat.examples([demonstration({"messages": [*messages, assistant("4")]})])
    assert opening == DIRECT and (prompt, reply) == (ids, [*DIRECT, 19, END])


def test_sft_keeps_its_template_and_rows(source):
    ready = with_switch(source)
    assert ready.chat is source.chat and ready.weights[checkpoint.EMBEDDING].equal(source.weights[checkpoint.EMBEDDING])


@pytest.mark.layouts
def test_the_preset_has_six_kinds_with_right_answers_and_no_test_prompt_to_fit(public_data, tmp_path):
    paths = [f"gsm8k={public_data}/gsm8k_test_600.jsonl", f"svamp={public_data}/svamp_500.json"]
    command(prepare, preset="smollm3", path=paths, out=tmp_path)
    prompts, test = (read_rows(tmp_path / f"{name}.jsonl") for name in ("prompts", "test"))
    assert len({row["prompt"] for row in prompts + test}) == 200 and len({row["domain"] for row in test}) == 6
    assert conversation(test[0])[0] == {"role": "system", "content": r"Reply with only the final answer, in \boxed{}."}
    for row in (row for row in prompts if row["domain"] == "dates"):
        day = datetime.strptime(row["prompt"].rpartition(" is ")[2], "%d %B %Y?")
        assert day.strftime("%A") == row["answer"]


def test_the_published_adapter_is_small_and_peft_puts_all_of_it_into_three_neurons_of_the_last_block():
    folder = ROOT / "docs/smollm3-adapter"
    assert sum(file.stat().st_size for file in folder.iterdir()) < 1e6
    with torch.device("meta"):
        base = SmolLM3ForCausalLM(SmolLM3Config())  # whose defaults are the 3B's
    mlp = base.model.layers[-1].mlp.to_empty(device="cpu").requires_grad_(False)
    PeftModel.from_pretrained(base, folder, low_cpu_mem_usage=True)
    changes = [getattr(mlp, f"{name}_proj").get_delta_weight("default") for name in ("gate", "up", "down")]
    neurons = [change.any(axis).nonzero().tolist() for change, axis in zip(changes, (1, 1, 0), strict=True)]
    assert len(neurons[0]) == 3 and neurons == [neurons[0]] * 3
