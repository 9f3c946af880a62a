"""Summaries, existing replies, multiple choice and the public maths and IFEval files."""

import json
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpo_tr
import eval as evaluation
import prepare
import reward
from graders import choice, maths
from helpers import can_sandbox, command, read_rows, write_rows
from report.summary import summarise
from runtime.flags import parse
from runtime.log import UserError


def graded(number, reward, domain="a", mode="direct", tokens=2, error=None):
    fields = {"prompt_number": number, "reward": reward, "domain": domain, "mode": mode, "tokens": tokens}
    return fields | {"format_error": error, "finish": "length" if error == "cut off" else "stop"}


def evaluate(folder, prompts, replies, **flags):
    files = {"data": write_rows(folder / "p.jsonl", prompts), "responses": write_rows(folder / "r.jsonl", replies)}
    command(evaluation, **{"task": "exact", "out": folder / "out"} | files | flags)
    return json.loads((folder / "out/summary.json").read_text())


def test_the_summary_matches_a_count_by_hand_in_which_every_prompt_weighs_the_same():
    rows = [
        graded(1, 1, "a", "think", 10),
        graded(1, 0, "a", "think", 30, "cut off"),
        graded(2, 1, "A "),
        graded(3, 0, 0),
    ]
    summary = summarise(rows, "exact")
    names = ("score", "think_rate", "mean_tokens", "format_error_rate", "cut_off_rate", "prompts", "samples")
    assert [summary[name] for name in names] == pytest.approx([1 / 2, 1 / 3, 8, 1 / 6, 1 / 6, 3, 4])
    assert list(summary["by_domain"]) == ["a", "0"]
    assert [summary["by_domain"]["a"][name] for name in names] == pytest.approx([3 / 4, 1 / 2, 11, 1 / 4, 1 / 4, 2, 3])


@pytest.mark.parametrize("k", [1, 16])
def test_the_interval_is_the_binomial_one_over_prompts_however_often_a_reply_is_repeated(k):
    low, high = summarise([graded(n, n % 2) for n in range(400)] * k, "exact")["intervals"]["score"]
    half = 1.96 * math.sqrt(0.25 / 400)
    assert (low, high) == pytest.approx((0.5 - half, 0.5 + half), abs=0.008)


PROMPTS = [{"id": n, "prompt": f"Q{n}", "answer": str(n)} for n in range(4)]


def test_replies_join_by_id_or_else_by_prompt_and_inline_thoughts_are_not_graded(tmp_path):
    replies = [
        {"id": "2", "response": "<think>3?</think>2"},
        {"prompt": "Q1\r\n", "response": "<think>1"},
        {"id": 0.0, "prompt": "Q0", "response": "0", "answer": "a gold of its own"},
        {"prompt": "another", "response": "1"},
    ]
    summary = evaluate(tmp_path, PROMPTS, replies)
    names = ("score", "think_rate", "format_error_rate", "prompts_without_replies", "replies_without_prompts")
    assert [summary[name] for name in names] == pytest.approx([2 / 3, 2 / 3, 1 / 3, 1, 1])
    assert summary["mean_tokens"] is None
    assert [row["response"] for row in read_rows(tmp_path / "out/rows.jsonl")] == ["0", "", "2"]


def test_replies_saved_from_a_server_keep_their_thoughts_and_cut_offs(tmp_path):
    replies = [
        {"id": 0, "response": "0", "reasoning_content": "R"},
        {"id": 1, "response": "1", "finish_reason": "length"},
        {"id": 2, "response": "the template opened this\n</think>\n\n2"},
        {"id": 3, "response": "3 and </think> as text"},
    ]
    summary = evaluate(tmp_path, PROMPTS, replies)
    assert [summary[name] for name in ("score", "think_rate", "cut_off_rate")] == [0.5, 0.5, 0.25]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [({"id": 1, "prompt": "Q2"}, "another prompt"), ({"prompt": "Q0"}, "several"), ({"id": 9}, "none of the replies")],
)
def test_a_reply_that_cannot_be_placed_is_refused(reply, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        evaluate(tmp_path, [*PROMPTS, {"prompt": "Q0", "answer": "other"}], [reply | {"response": "0"}])
    assert not (tmp_path / "out/summary.json").exists()


def test_existing_replies_bring_in_no_preset():
    assert parse(evaluation.Config, "eval", ["--responses=r", "--data=d", "--task=math", "--out=o"]).k == 1


def test_held_out_replies_are_saved_each_round_and_change_no_weight(trained, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    test = trained / "data/test.jsonl"
    flags = {"preset": "tiny", "model": trained / "sft", "data": trained / "data/prompts.jsonl", "rounds": 2}
    command(dpo_tr, **flags, prompts_per_round=24, out=tmp_path / "plain")
    command(
        dpo_tr, **flags, prompts_per_round=24, out=tmp_path / "run", held_out=test, held_out_size=9, tensorboard=True
    )
    plain, watched = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in ("plain", "run"))
    assert plain == watched

    files = [tmp_path / f"run/held-out/round-{n}.jsonl" for n in range(3)]
    command(evaluation, responses=files, data=test, task="exact", out=tmp_path / "out")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    right = [sum(row["response"] == row["answer"] for row in read_rows(file)) / 9 for file in files]
    assert [summary["by_round"][str(n)]["score"] for n in range(3)] == pytest.approx(right)
    assert summary["samples"] == 9 and len({tuple(row["id"] for row in read_rows(file)) for file in files}) == 1

    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("think_rate")
    logged = read_rows(tmp_path / "run/metrics.jsonl")
    assert [(event.step, event.value) for event in events] == [
        (m["round"], pytest.approx(m["think_rate"])) for m in logged
    ]


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        ("A is tempting.\n\nAnswer: C", "C"),
        ("**Answer:** (b)", "B"),
        ("The answer is A, I think. No: the final answer is **D**.", "D"),
        (r"$\boxed{\text{B}}$", "B"),
        ('{"answer": "C"}', "C"),
        (r"Answer: \(B\)", "B"),
        (r"\boxed{\text{Answer: } B}", "B"),
        (r"Answer: B, since $\boxed{E = 3}$. Answer C ignores spin.", "B"),
        ("D) Both of them", "D"),
        (" c ", "C"),
        ("The answer is a mystery.", None),
        ("Answer: A molecule of water", None),
        ("Answer: Carbon", None),
        ("A or B", None),
    ],
)
def test_a_choice_is_the_last_letter_stated_as_the_answer(answer, letter):
    assert choice.chosen(answer) == letter


@given(before=st.text(max_size=80), letter=st.sampled_from("ABCD"))
def test_the_requested_last_line_always_decides(before, letter):
    assert choice.chosen(f"{before}\nAnswer: {letter}") == letter


@pytest.mark.parametrize(
    ("name", "row", "right"),
    [
        ("choice", {"answer": "b"}, "Answer: B"),
        ("ifeval", {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}, "no comma"),
        ("code", {"tests": [{"input": "2", "output": "4"}]}, "```python\nprint(2 * int(input()))\n```"),
        ("math", {"answer": "4.2", "tolerance": 0.1}, r"\boxed{4.17\%}"),
    ],
)
def test_every_verifiable_grader_is_a_reward(name, row, right, tmp_path):
    if name == "code" and not can_sandbox():
        pytest.skip("needs bubblewrap")
    rows = [row | {"prompt": "Q", "response": text} for text in (right, r"No, \boxed{4.4}")]
    command(reward, reward=name, data=write_rows(tmp_path / "in.jsonl", rows), out=tmp_path / "out.jsonl")
    assert [row["reward"] for row in read_rows(tmp_path / "out.jsonl")] == [1, 0]
    with pytest.raises(UserError, match="line 1"):
        command(
            reward, reward=name, data=write_rows(tmp_path / "bare.jsonl", [{"prompt": "Q", "response": "A"}]), out="x"
        )


def changed(gold):
    """The last number plus one, or the whole plus one where that number is only a name's index or there is none."""
    bumped, count = re.subn(r"(?<![\d_])(?<!_\{)\d+(?=\D*$)", lambda number: str(int(number[0]) + 1), gold)
    return bumped if count else gold + "+1"


@pytest.mark.parametrize(
    ("source", "file", "count"), [("aime24", "aime24.jsonl", 30), ("olympiadbench", "olympiadbench_338.jsonl.gz", 338)]
)
def test_each_gold_answer_is_accepted_and_a_changed_one_is_not(source, file, count, public_data, tmp_path):
    command(prepare, source=source, path=public_data / file, out=tmp_path)
    rows = read_rows(tmp_path / "test.jsonl")
    assert len(rows) == count
    assert [row["answer"] for row in rows if not maths.grade(row, rf"So $\boxed{{{row['answer']}}}$.")] == []
    wrong = {row["id"]: "5.2" if "tolerance" in row else changed(row["answer"]) for row in rows}
    assert [row["answer"] for row in rows if maths.grade(row, rf"So $\boxed{{{wrong[row['id']]}}}$.")] == []


def test_gpt4s_published_ifeval_replies_pass_as_often_as_published(public_data, tmp_path):
    command(prepare, source="ifeval", path=public_data / "ifeval_input_data.jsonl", out=tmp_path)
    replies = public_data / "ifeval_gpt4_responses_271.jsonl.gz"
    command(evaluation, responses=replies, data=tmp_path / "test.jsonl", task="ifeval", out=tmp_path)
    summary, rows = json.loads((tmp_path / "summary.json").read_text()), read_rows(tmp_path / "rows.jsonl")
    assert summary["samples"] == 271 and abs(summary["score"] * 271 - 216) <= 3
    assert summary["score"] < summary["loose_score"] < summary["loose_instruction_score"]
    verdicts = [verdict for row in rows for verdict in row["strict"]]
    assert summary["instruction_score"] == pytest.approx(sum(verdicts) / len(verdicts))


def test_format_errors_are_counted_by_the_mode_asked_for_and_by_kind():
    replies = [("think", "direct", "empty thought"), ("think", "think", "no </think>"), ("think", "think", None)]
    replies += [("think", "think", "no </think>"), ("direct", "direct", None), (None, "direct", "cut off")]
    rest = {"prompt_number": 1, "reward": 0, "tokens": 1, "finish": "stop"}
    rows = [{"asked": asked, "mode": mode, "format_error": error} | rest for asked, mode, error in replies]
    expected = {"think": {"no </think>": 0.5, "empty thought": 0.25}, "direct": {"cut off": 0.5}}
    assert summarise(rows, "exact")["format_errors"] == expected
