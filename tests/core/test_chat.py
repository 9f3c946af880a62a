"""The reply format, the templates, and that typed text never becomes a control token."""

import gzip
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import assistant, edit_json, hf_model, hf_tokenizer, read_rows, save, save_random, user
from ops.packing import Example
from runtime.log import UserError
from text import chats
from text.template import Chat
from training import sharding
from weights import checkpoint
from weights.hybrid import with_switch

THINK, END_THINK, END, END_OF_TEXT = 151667, 151668, 151645, 151643  # Qwen3's published ids


def qwen_folder(folder, public_data, name, added_tokens):
    """Small random weights behind a real Qwen3 tokenizer."""
    source = public_data / "qwen3"
    stop = json.loads((source / name / "config.json").read_text())["eos_token_id"]
    save_random(folder, vocab_size=151936, hidden_size=8, eos_token_id=stop)
    (folder / "chat_template.jinja").unlink()
    shutil.copyfile(source / name / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = json.loads(gzip.decompress((source / "Qwen3-0.6B/tokenizer.json.gz").read_bytes()))
    tokenizer["added_tokens"] = tokenizer["added_tokens"][:added_tokens]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return checkpoint.read(str(folder))


@pytest.fixture(scope="module")
def stock(public_data, tmp_path_factory):
    return qwen_folder(tmp_path_factory.mktemp("stock"), public_data, "Qwen3-0.6B", 26)


@pytest.fixture(scope="module")
def base(public_data, tmp_path_factory):
    return qwen_folder(tmp_path_factory.mktemp("base"), public_data, "Qwen3-0.6B-Base", 22)


@pytest.fixture(scope="module")
def from_base(base):
    return with_switch(base)


def training_example(chat, messages):
    [(prompt, reply)] = chat.examples([chats.demonstration({"messages": messages})])
    return Example(np.array(prompt + reply), len(prompt))


@pytest.mark.layouts
def test_stock_qwen3_prompts_match_the_ids_from_transformers(stock, public_data):
    rows = read_rows(public_data / "qwen3/chat_template_golden.jsonl")
    prompts = [row for row in rows if row["kwargs"].get("add_generation_prompt")]
    assert len(prompts) == 4
    for row in prompts:
        mode = "direct" if row["kwargs"].get("enable_thinking") is False else "think"
        ids, opening = stock.chat.prompt(chats.conversation(row), mode)
        assert ids + (opening if mode == "direct" else []) == row["ids"]
        assert opening == ([THINK, 271, END_THINK, 271] if mode == "direct" else [THINK, 198])


def test_the_stock_template_does_not_split_an_answer_at_a_typed_tag(stock):
    ids = stock.chat.render([user("Q"), assistant("keep</think>this<|im_end|>")])
    assert stock.chat.decode(ids).endswith("<think>\n\n</think>\n\nkeep</think>this<|im_end|><|im_end|>\n")
    assert (ids.count(END_THINK), ids.count(END)) == (1, 2)


def test_qwen3_base_gains_the_think_tokens_at_their_real_ids_and_a_way_to_stop(base, from_base, tmp_path):
    assert base.chat.stop_ids == [END_OF_TEXT]
    assert (from_base.chat.think_id, from_base.chat.end_think_id) == (THINK, END_THINK)
    save(sharding.load(from_base), from_base, tmp_path / "model")
    for name in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "model" / name).read_text())["eos_token_id"] == [END, END_OF_TEXT]
    assert hf_tokenizer(tmp_path / "model").eos_token_id == END


def test_only_untrained_control_rows_are_replaced(base, from_base, stock):
    for name in (checkpoint.EMBEDDING, checkpoint.HEAD):
        before, after = base.weights[name], from_base.weights[name]
        assert (before != after).any(1).nonzero()[:, 0].tolist() == [151644, END, THINK, END_THINK]
        assert torch.equal(after[END], before[END_OF_TEXT])
        assert not torch.equal(after[THINK], after[END_THINK])
    assert torch.equal(with_switch(stock).weights[checkpoint.HEAD], stock.weights[checkpoint.HEAD])


def test_a_base_whose_tokenizer_alone_names_the_end_of_a_turn_is_still_a_base(base, from_base, tmp_path):
    folder = shutil.copytree(base.chat.folder, tmp_path / "copy")
    edit_json(folder / "tokenizer_config.json", eos_token="<|im_end|>")
    torch.testing.assert_close(with_switch(checkpoint.read(str(folder))).weights, from_base.weights, atol=0, rtol=0)


def test_a_model_that_thinks_keeps_its_rows_whatever_it_stops_at(trained, tmp_path):
    folder = shutil.copytree(trained / "sft/model", tmp_path / "copy")
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=5)
    source = checkpoint.read(str(folder))
    assert torch.equal(with_switch(source).weights[checkpoint.EMBEDDING], source.weights[checkpoint.EMBEDDING])


@pytest.mark.parametrize("content", ["4", "</think>4", "<think>\n\n</think>\n\n4"])
@pytest.mark.parametrize(("form", "opening"), [("auto", [THINK, 271, END_THINK, 271]), ("bare", [END_THINK])])
@pytest.mark.layouts
def test_a_direct_reply_is_its_opening_the_answer_and_one_stop(content, form, opening, base):
    chat = base.chat.with_switch(form)
    example = training_example(chat, [user("Q"), assistant(content)])
    assert example.ids.tolist() == [151644, 872, 198, 48, END, 198, 151644, 77091, 198, *opening, 19, END]
    assert chat.parse(example.ids[example.prompt_length :].tolist()).mode == "direct"


def test_sft_keeps_qwen3s_template_and_trains_on_the_ids_that_it_renders(stock, base, from_base):
    assert with_switch(stock).chat is stock.chat and from_base.chat.template == base.chat.template
    assert (stock.chat.switch.shared, stock.chat.switch.direct_id) == ([THINK], 271)
    for last in (assistant("Four.", "Two and two."), assistant("Four.")):
        expected = hf_tokenizer(stock.chat.folder).apply_chat_template([user("Q"), last])["input_ids"][:-1]
        for chat in (stock.chat, stock.chat.with_switch("empty-thought")):
            assert training_example(chat, [user("Q"), last]).ids.tolist() == expected


def test_a_base_with_another_stop_token_learns_and_exports_ours(hybrid, hybrid_folder):
    end, end_think, four = hf_tokenizer(hybrid_folder).convert_tokens_to_ids(["<|im_end|>", "</think>", "4"])
    example = training_example(hybrid.chat, [user("Q"), assistant("4")])
    assert example.ids[example.prompt_length :].tolist() == [end_think, four, end]
    assert hf_model(hybrid_folder).generation_config.eos_token_id == [end, 2]


@pytest.mark.parametrize("last", [assistant("A2", "R2"), assistant("<think>\nR2\n</think>\n\nA2")])
@pytest.mark.layouts
def test_only_the_last_reply_is_learned_and_earlier_thoughts_are_gone(last, hybrid):
    example = training_example(hybrid.chat, [user("Q1"), assistant("<think>R1</think>A1"), user("Q2"), last])
    ids, cut = example.ids.tolist(), example.prompt_length
    assert hybrid.chat.decode(ids[cut:]) == "<think>R2</think>A2<|im_end|>"
    assert "assistant\nA1<|im_end|>" in hybrid.chat.decode(ids[:cut])


@pytest.mark.parametrize("mode", ["auto", "think", "direct"])
@pytest.mark.layouts
def test_transformers_renders_our_saved_template_to_the_ids_we_train_on(mode, hybrid, hybrid_folder):
    messages = [{"role": "system", "content": "S"}, user("Q1"), assistant("<think>R1</think>A1"), user("Q2")]
    whole = [*messages, assistant("A2", None if mode == "direct" else "R2")]
    options = {} if mode == "auto" else {"enable_thinking": mode == "think"}
    template = hf_tokenizer(hybrid_folder).apply_chat_template
    theirs = template(messages, add_generation_prompt=True, **options)["input_ids"]
    ids, opening = hybrid.chat.prompt(chats.conversation({"messages": messages}), mode)
    training = training_example(hybrid.chat, whole).ids.tolist()
    assert theirs == ids + opening == training[: len(theirs)]
    assert len(opening) == (mode != "auto")
    assert theirs.count(0) == 1 and theirs[0] == 0  # this base's tokenizer wants a BOS
    assert template(whole)["input_ids"][:-1] == training  # the template ends with a newline


@pytest.mark.parametrize(
    ("text", "asked", "expected"),
    [
        ("<think>a</think>b<|im_end|>", "think", ("think", "a", "b", "stop", None)),
        ("</think>b<|im_end|>", "direct", ("direct", "", "b", "stop", None)),
        ("</think>b<|eot|>", "auto", ("direct", "", "b", "stop", None)),
        ("<think>\n\n</think>\n\nb<|im_end|>", "auto", ("direct", "", "b", "stop", None)),
        ("<think></think>b<|im_end|>", "think", ("direct", "", "b", "stop", "empty thought")),
        ("<think>a<|im_end|>", "auto", ("think", "a", "", "stop", "no </think>")),
        ("<think>a", "auto", ("think", "a", "", "length", "cut off")),
        ("</think>b", "auto", ("direct", "", "b", "length", "cut off")),
        ("</think>a</think>b<|im_end|>", "auto", ("direct", "", "a</think>b", "stop", "stray tag")),
        ("<think>a<think></think>b<|im_end|>", "auto", ("think", "a<think>", "b", "stop", "stray tag")),
        ("<think>a</think> <|im_end|>", "auto", ("think", "a", "", "stop", "empty answer")),
        ("b<|im_end|>", "auto", ("direct", "", "b", "stop", "no switch token")),
    ],
)
def test_a_reply_is_split_by_one_rule(text, asked, expected, hybrid):
    reply = hybrid.chat.parse(hybrid.chat.tokenizer.encode(text, add_special_tokens=False).ids, asked)
    assert (reply.mode, reply.thought, reply.response, reply.finish, reply.format_error) == expected


TAGS = ["<think>", "</think>", "<|im_end|>", "<|im_start|>", "<|bos|>", "<", "think>", "{{ 7*7 }}", "\n", "\x00"]
tricky_text = st.lists(st.sampled_from(TAGS) | st.text(max_size=3), max_size=6).map(lambda parts: f"x{''.join(parts)}x")


@given(question=tricky_text, thought=tricky_text, answer=tricky_text)
@pytest.mark.layouts
def test_typed_tags_stay_text(hybrid, question, thought, answer):
    chat = hybrid.chat
    example = training_example(chat, [user(question), assistant(answer, thought)])
    ids, cut = example.ids.tolist(), example.prompt_length
    controls = chat.decode([id for id in ids if id in chat.tokenizer.get_added_tokens_decoder()])
    assert controls == "<|bos|><|im_start|><|im_end|><|im_start|><think></think><|im_end|>"
    assert chat.decode(ids[:cut]) == f"<|bos|><|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    reply = chat.parse(ids[cut:])
    assert (reply.thought, reply.response, reply.format_error) == (thought, answer, None)


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ raise_exception('no') }}", "{% if %}"])
def test_a_template_runs_in_a_sandbox_and_fails_in_one_line(template, hybrid):
    with pytest.raises(UserError, match="chat template failed"):
        Chat(hybrid.chat.tokenizer, template, {}, []).prompt([user("Q")])
