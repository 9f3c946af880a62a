"""An export in other programs: what clients send to its template, and a real llama-server."""

import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from string import Template

import openai
import pytest
from jinja2 import TemplateError

import sft
import stand_ins
from helpers import ROOT, assistant, command, hf_tokenizer, save, save_hybrid, save_random, user, write_rows
from training import sharding
from weights import checkpoint
from weights.hybrid import with_switch

HEAD = "<|bos|><|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return Path(save_hybrid(tmp_path_factory.mktemp("exported"), form="auto"))


@pytest.fixture(scope="module")
def render(exported):
    template = hf_tokenizer(exported).apply_chat_template
    return lambda messages, **options: template(messages, add_generation_prompt=True, tokenize=False, **options)


@pytest.mark.parametrize(
    ("options", "opening"),
    [
        ({}, ""),
        ({"enable_thinking": True}, ""),  # llama.cpp always passes this
        ({"enable_thinking": False}, "<think>\n\n</think>\n\n"),
        ({"force_thinking": True}, "<think>\n"),
    ],
)
def test_the_model_chooses_unless_a_request_forces_a_mode(options, opening, render):
    assert render([user("Q")], **options) == HEAD + opening


@pytest.mark.parametrize(
    "earlier",
    [
        assistant("A", "T"),
        assistant("<think>\nT\n</think>\n\nA"),
        assistant("<think>\n\n</think>\n\nA"),
        assistant("T\n</think>\n\nA"),
        assistant([{"type": "text", "text": "A"}]) | {"tool_calls": []},
    ],
)
def test_a_reply_that_is_passed_back_shows_only_its_answer(earlier, render):
    parts = user([{"type": "text", "text": "Q"}])
    assert render([parts, earlier, user("Q")]) == HEAD + "A<|im_end|>\n" + HEAD.removeprefix("<|bos|>")


def test_null_content_is_empty_and_tools_and_pictures_are_refused_aloud(render):
    assert "None" not in render([user("Q"), assistant(None), user("Q")])
    tool = {"type": "function", "function": {"name": "f", "parameters": {}}}
    with pytest.raises(TemplateError, match="tools"):
        render([user("Q")], tools=[tool])
    with pytest.raises(TemplateError, match="tools"):
        render([user("Q"), assistant(None) | {"tool_calls": [tool]}])
    with pytest.raises(TemplateError, match="only text"):
        render([user([{"type": "image_url", "image_url": {}}])])


def test_top_k_suits_both_sglang_and_transformers(exported):
    """SGLang refuses 0. transformers refuses -1, and takes an absent one for 50."""
    assert json.loads((exported / "generation_config.json").read_text())["top_k"] >= len(hf_tokenizer(exported))


@pytest.fixture(scope="module")
def converter():
    if not (os.environ.get("SGT_GGUF_CONVERTER") and shutil.which("llama-server")):
        pytest.skip("needs llama-server on the PATH, and convert_hf_to_gguf.py named in SGT_GGUF_CONVERTER")
    return Path(os.environ["SGT_GGUF_CONVERTER"])


@contextmanager
def serving(*words):
    """A client of llama-server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*words, "--port", str(port), "-t", "1"], stderr=subprocess.DEVNULL) as process:
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
            while not answers(client):
                assert process.poll() is None, "llama-server did not start"
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def llama(converter, smollm, tmp_path_factory):
    """With default flags, on an export of SmolLM2."""
    folder, source = tmp_path_factory.mktemp("llama"), with_switch(checkpoint.read(smollm))
    save(sharding.load(source, frozen=True), source, folder / "model")
    subprocess.run([sys.executable, converter, folder / "model", "--outfile", folder / "model.gguf"], check=True)
    with serving("llama-server", "-m", folder / "model.gguf") as client:
        yield client


def answers(client):
    try:
        return client.with_options(max_retries=0).completions.create(model="", prompt="a", max_tokens=1)
    except openai.APIError:
        return False


@pytest.mark.parametrize(
    ("text", "thought"), [("<think>\n2 and 2\n</think>\n\n4", "2 and 2"), ("<think>\n\n</think>\n\n4", "")]
)
def test_llama_server_lets_the_model_choose_and_keeps_tags_out_of_the_answer(text, thought, llama):
    """A grammar makes the untrained model write this reply."""
    body = {"grammar": f"root ::= {json.dumps(text)}"}
    chat = [user("1 + 1"), assistant("<think>\n\n</think>\n\n2"), user([{"type": "text", "text": "2 + 2"}])]
    message = llama.chat.completions.create(model="", messages=chat, extra_body=body).choices[0].message
    assert (message.content, getattr(message, "reasoning_content", "").strip()) == ("4", thought)


def test_the_service_pages_commands_from_the_log_to_the_served_adapter(converter, smollm, tmp_path):
    """On a small Llama with SmolLM2's tokenizer and a template like Qwen3.5's. Its colours need a thought."""
    rng, model = random.Random(0), tmp_path / "sft/model"
    sums, colours = ([f"{text} {n}?" for n in range(30)] for text in ("What is 0 times", "Which colour has flag"))
    lessons = [{"prompt": text, "thought": thought, "response": "0"} for text in sums for thought in ("Nil.", "")]
    lessons += [{"prompt": text, "thought": "Look.", "response": "red"} for text in colours]
    lessons += [{"prompt": text, "thought": "", "response": "blue"} for text in colours]
    save_random(
        tmp_path / "base", "llama", vocab_size=49152, hidden_size=64, initializer_range=0.02, tie_word_embeddings=True
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(smollm, name), tmp_path / "base" / name)
    data = write_rows(tmp_path / "sft.jsonl", rng.sample(lessons, len(lessons)))
    command(
        sft, model=tmp_path / "base", data=data, epochs=20, batch_tokens=400, lr=4e-3, val_share=0, out=model.parent
    )
    (model / "chat_template.jinja").write_text(stand_ins.QWEN3_5)
    subprocess.run(
        [sys.executable, converter, model, "--outtype", "f32", "--outfile", tmp_path / "base.gguf"], check=True
    )

    log = write_rows(tmp_path / "log.jsonl", [{"messages": [user(text)]} for text in sums[5:] + colours[5:]])
    names = {
        "MODEL": model,
        "LOG": log,
        "OUT": tmp_path / "out",
        "LLAMA": converter.parent,
        "BASE": tmp_path / "base.gguf",
    }
    page = (ROOT / "docs/service.md").read_text()

    def lines(start):
        found = re.findall(rf"(?m)^{start}.*", page)
        return [Template(line).substitute(names).replace("python", sys.executable, 1).split() for line in found]

    with serving("llama-server", "-m", names["BASE"]) as client:
        names["URL"] = client.base_url
        for words in lines("python "):
            subprocess.run(words, cwd=ROOT, check=True)
    with serving(*lines("llama-server ")[0]) as client:
        asked = (
            client.chat.completions.create(model="", messages=[user(text)], temperature=0)
            for text in sums[:5] + colours[:5]
        )
        replies = [reply.choices[0].message for reply in asked]
    assert [reply.content.split() for reply in replies] == [["</think>", "0"]] * 5 + [["Look.", "</think>", "red"]] * 5


def test_llama_server_closes_thoughts_early_and_keeps_the_content_clean(converter, with_exit, tmp_path):
    gguf = tmp_path / "model.gguf"
    subprocess.run([sys.executable, converter, with_exit / "model", "--outtype", "f32", "--outfile", gguf], check=True)
    with serving("llama-server", "-m", gguf) as client:
        asked = (
            client.chat.completions.create(model="", messages=[user(text)], temperature=0)
            for text in stand_ins.FLAGS[:10]
        )
        found = [
            (reply.content, getattr(reply, "reasoning_content", "").strip())
            for reply in (one.choices[0].message for one in asked)
        ]
    assert found.count(("red", "Look it up.\n\nIt is red.")) >= 9, found
