"""An export in other programs: what clients send to its template, and a real llama-server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from jinja2 import TemplateError

from helpers import assistant, hf_tokenizer, save, save_hybrid, serving, user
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
def llama(converter, smollm, tmp_path_factory):
    """With default flags, on an export of SmolLM2."""
    folder, source = tmp_path_factory.mktemp("llama"), with_switch(checkpoint.read(smollm))
    save(sharding.load(source, frozen=True), source, folder / "model")
    subprocess.run([sys.executable, converter, folder / "model", "--outfile", folder / "model.gguf"], check=True)
    with serving("llama-server", "-m", folder / "model.gguf") as client:
        yield client


@pytest.mark.parametrize(
    ("text", "thought"), [("<think>\n2 and 2\n</think>\n\n4", "2 and 2"), ("<think>\n\n</think>\n\n4", "")]
)
def test_llama_server_lets_the_model_choose_and_keeps_tags_out_of_the_answer(text, thought, llama):
    """A grammar makes the untrained model write this reply."""
    body = {"grammar": f"root ::= {json.dumps(text)}"}
    chat = [user("1 + 1"), assistant("<think>\n\n</think>\n\n2"), user([{"type": "text", "text": "2 + 2"}])]
    message = llama.chat.completions.create(model="", messages=chat, extra_body=body).choices[0].message
    assert (message.content, getattr(message, "reasoning_content", "").strip()) == ("4", thought)
