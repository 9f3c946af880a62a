"""Reward models against transformers, and the rule and function rewards."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import reward
from graders.maths import grade
from helpers import assistant, command, hf_tokenizer, read_rows, save_random, user, write_rows
from reward import load_reward, score
from runtime.log import UserError

ROWS = [
    {"prompt": "Q", "response": "yes"},
    {"prompt": "Q", "response": " no, not at all "},
    {"messages": [{"role": "system", "content": "S"}, user("Q1"), assistant("A1"), user("Q2")], "response": "A2"},
]


def rewards(name, rows):
    return [result["reward"] for result in load_reward(str(name))(rows)]


def chat_text(tokenizer, row):
    messages = row.get("messages") or [user(row["prompt"])]
    return tokenizer.apply_chat_template([*messages, assistant(row["response"])], tokenize=False)


def save_athene(folder, **overrides):
    """A Llama backbone with a v_head, and a function that scores ids as the model card does."""
    model = save_random(folder, "llama", "SequenceClassification", num_labels=1, vocab_size=128256, **overrides)
    weights = load_file(folder / "model.safetensors")
    weights["v_head.weight"] = weights.pop("score.weight")
    save_file(weights, folder / "model.safetensors")
    return lambda ids: model.score(model.model(torch.tensor([ids])).last_hidden_state[0, -1]).item()


@pytest.mark.parametrize(("family", "pad_id"), [("qwen3", 3), ("llama", 3), ("llama", 2)])  # 2 also ends each turn
def test_a_score_head_gives_each_packed_reply_the_score_that_transformers_gives_it_alone(family, pad_id, tmp_path):
    theirs = save_random(tmp_path, family, "SequenceClassification", num_labels=1, pad_token_id=pad_id)
    tokenizer = hf_tokenizer(tmp_path)
    texts = [chat_text(tokenizer, row).removeprefix("<|bos|>") for row in ROWS]  # the tokenizer adds the one BOS
    expected = [theirs(torch.tensor([tokenizer.encode(text)])).logits.item() for text in texts]
    assert len({round(value, 3) for value in expected}) == 3
    assert rewards(tmp_path, ROWS) == pytest.approx(expected, abs=1e-4)


def test_a_v_head_is_read_at_the_cls_token(tmp_path):
    card, tokenizer = save_athene(tmp_path), hf_tokenizer(tmp_path)
    expected = [card([*tokenizer.encode(chat_text(tokenizer, row)), 128003]) for row in ROWS]
    assert rewards(tmp_path, ROWS) == pytest.approx(expected, abs=1e-4)


def test_a_long_answer_loses_its_middle_and_the_prompt_and_cls_stay(tmp_path, capsys):
    card, tokenizer = save_athene(tmp_path, max_position_embeddings=32), hf_tokenizer(tmp_path)
    rows = [{"prompt": prompt, "response": "0123456789" * 10} for prompt in ("Y", "N")]
    ids = tokenizer.encode(chat_text(tokenizer, rows[0]))
    start = ids.index(tokenizer.convert_tokens_to_ids("0"))
    head = (32 - start) // 2
    expected = card([*ids[: start + head], *ids[start + head - 31 :], 128003])
    yes, no, short = score(load_reward(str(tmp_path)), [*rows, {"prompt": "Y", "response": "0", "shortened": True}])
    assert yes["reward"] == pytest.approx(expected, abs=1e-4) and abs(yes["reward"] - no["reward"]) > 1e-3
    assert yes["shortened"] and "shortened" not in short
    assert "2 of 3 chats were too long" in capsys.readouterr().out


def test_a_prompt_that_fills_the_limit_keeps_both_its_ends_and_leaves_the_answer_room(tmp_path):
    save_athene(tmp_path, max_position_embeddings=64)
    model, row = load_reward(str(tmp_path)), {"prompt": "A" + "x" * 99 + "Z", "response": "1" + "y" * 99 + "9"}
    ids = model.shortened(row, model.encode(row))
    assert len(ids) == 64 and ids[-1] == 128003
    assert re.search(r"user\s+Ax+Z.*assistant\s+1y+9<\|eot\|>$", model.chat.decode(ids[:-1]), re.DOTALL)


@pytest.mark.layouts
def test_the_thought_never_changes_a_score_and_typed_tokens_stay_text(tmp_path):
    save_random(tmp_path, "llama", "SequenceClassification", num_labels=1)
    model = load_reward(str(tmp_path))
    replies = [{"response": "A", "thought": ""}, {"response": "A", "thought": "R"}, {"response": "<think>R</think>A"}]
    replies.append({"response": "<think>R</think>A", "thought": None})
    assert len({row["reward"] for row in score(model, [{"prompt": "Q"} | reply for reply in replies])}) == 1
    assert model.encode({"prompt": "<|eot|>", "response": "<|eot|>"}).count(2) == 2


def test_a_model_with_no_head_or_several_outputs_is_refused(hybrid_folder, tmp_path):
    with pytest.raises(UserError, match="not a reward model"):
        load_reward(hybrid_folder)
    save_random(tmp_path, "llama", "SequenceClassification", num_labels=2)
    with pytest.raises(UserError, match=r"score.weight has shape \[2, 32\]"):
        load_reward(str(tmp_path))


@pytest.mark.parametrize("name", ["exact", "math"])
@pytest.mark.layouts
def test_unfinished_thinking_that_holds_the_gold_answer_is_wrong(name, hybrid):
    cut_off = vars(hybrid.chat.parse([hybrid.chat.think_id, *hybrid.chat.encode("42")]))
    replies = [cut_off, {"response": "<think>42"}, {"response": "42", "finish": "length"}, {"response": " 42\n"}]
    rows = score(load_reward(name), [{"prompt": "Q", "answer": 42} | reply for reply in replies])
    assert [row["reward"] for row in rows] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("gold", "answer", "right"),
    [
        (r"\frac{1}{2}", r"So it is $\boxed{0.5}$.", True),
        ("7", r"\boxed{3}, no wait, \boxed{7}", True),
        ("3", r"\boxed{3}, no wait, \boxed{7}", False),
        ("7", r"\boxed{3}. The final answer is 7", False),
        ("1200", "She pays 1,200 dollars.", True),
        (0.00001, r"\boxed{10^{-5}}", True),
        (r"\sqrt{2}", r"\sqrt{2}", True),
        ("0", "", False),
    ],
)
def test_maths_reads_the_last_box_or_else_the_whole_answer(gold, answer, right):
    assert grade({"answer": gold}, answer) == right


@pytest.mark.parametrize("name", ["exact", "math"])
@pytest.mark.parametrize("gold", ["120", 120, 120.0])
def test_a_gold_number_is_the_same_however_it_was_saved(name, gold):
    assert rewards(name, [{"answer": gold, "response": text} for text in ("120", "12")]) == [1, 0]


def test_maths_agrees_with_the_recorded_math500_verdicts(public_data):
    rows = read_rows(public_data / "math500_predictions_250.jsonl")
    assert sum(grade(row, row["response"]) == row["correct"] for row in rows) >= 0.99 * 250


def test_a_function_may_take_the_whole_batch_and_shows_its_own_traceback(tmp_path, capsys):
    text = "def f(rows, answers):\n    return [len(rows) / len(answer) for answer in answers]\n"
    (tmp_path / "mine.py").write_text(text + "def g(rows, answers):\n    return [1]\n")
    assert rewards(f"{tmp_path}/mine.py:f", ROWS) == [1, 3 / 16, 1.5]
    with pytest.raises(UserError, match="1 values for 3 rows"):
        rewards(f"{tmp_path}/mine.py:g", ROWS)
    with pytest.raises(UserError, match="ZeroDivisionError"):
        rewards(f"{tmp_path}/mine.py:f", [{"response": ""}])
    shown = capsys.readouterr().err
    assert 'mine.py", line 2' in shown and "functions.py" not in shown


def test_a_function_gets_the_row_without_its_thought_and_the_answer(tmp_path):
    (tmp_path / "mine.py").write_text("def f(row, answer):\n    return len(answer) * row['w'] + ('thought' in row)\n")
    rows = [{"prompt": "Q", "w": w, "thought": "R", "response": "abc"} for w in (1, 2)]
    data = write_rows(tmp_path / "in.jsonl", rows)
    command(reward, reward=f"{tmp_path}/mine.py:f", data=data, out=tmp_path / "out.jsonl")
    assert read_rows(tmp_path / "out.jsonl") == [rows[0] | {"reward": 3}, rows[1] | {"reward": 6}]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("__import__('sys').exit(0)", "SystemExit"),
        ("1 / 0", "on the row .*'yes'.*ZeroDivision"),
        ("None", "TypeError"),
        ("float('nan')", "finite"),
    ],
)
def test_a_broken_function_ends_the_run_with_its_cause(body, cause, tmp_path):
    (tmp_path / "mine.py").write_text(f"def f(row, answer):\n    return {body}\n")
    with pytest.raises(UserError, match=cause):
        score(load_reward(f"{tmp_path}/mine.py:f"), ROWS)
