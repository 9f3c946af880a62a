"""Win rates: verdicts, both orders, Arena-Hard's weights, and a server that misbehaves."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eval as evaluation
import prepare
from helpers import command, completion, read_rows, write_rows
from report import verdicts
from runtime.log import UserError
from text.client import Server


@pytest.mark.parametrize(
    ("text", "margin"),
    [
        ("[[A>>B]] at first, but then [[b>a]]", -1),
        ("[[A>B]] and not [B>A]", 1),
        ("[A=B]", 0),
        ("[[B<<A]]", 2),
        ("[[A<B]]", -1),
        ("A is better", None),
        ("[[A>B]] [[A]]", None),
        ("[[A>A]]", None),
    ],
)
def test_the_last_verdict_counts_in_any_mirrored_form(text, margin):
    assert verdicts.margin(text) == margin


def test_real_judges_texts_parse(public_data):
    rows = read_rows(public_data / "arena_judge_texts_nemo.jsonl")
    assert [verdicts.margin(row["judgement-gen-base"]) for row in rows] == [2, 2, -2, None, -2, -2, -2, -2, -2, -2]
    assert [verdicts.margin(row["judgement-base-gen"]) for row in rows] == [-1, -2, 2, -1, -2, 2, 2, 2, 2, 1]


@given(text=st.lists(st.sampled_from(["{ANSWER_B}", "{FENCE}", "\n---\n", "\\1", "{", "x"]), max_size=6).map("".join))
def test_a_reply_reaches_the_judge_as_it_was_written(text):
    system, user = verdicts.messages("rules\n---\n{QUESTION}|{ANSWER_A}|{ANSWER_B}", {"prompt": "Q"}, text, "b")
    assert (system["content"], user["content"]) == ("rules", f"Q|{text}|b")


def shown(request):
    """The question and the two replies in a request with our prompt."""
    return re.split(r"\n?=== \w{8} .*\n?", request["messages"][-1]["content"])[1:4]


def by_length(request):
    """The longer reply wins, and clearly if it is longer by two."""
    _, a, b = shown(request)
    return completion(f"[[A{['<<', '<', '=', '>', '>>'][max(-2, min(2, len(a) - len(b))) + 2]}B]]")


def win_rate(folder, server, replies, category=None, **flags):
    prompts = [{"id": n, "prompt": f"Q{n}", "baseline": "xxx", "category": category} for n in range(len(replies))]
    answers = [{"id": n, "response": f"<think>secret</think>{text}"} for n, text in enumerate(replies)]
    files = {"data": write_rows(folder / "p.jsonl", prompts), "responses": write_rows(folder / "r.jsonl", answers)}
    command(evaluation, task="judge", out=folder / "out", **files, **{"judge": "j", "url": server.url} | flags)
    return json.loads((folder / "out/summary.json").read_text())


@pytest.mark.parametrize(
    ("category", "expected"), [(None, 1.5 / 3), ("hard_prompt", 7 / 10), ("creative_writing", 7 / 10)]
)
def test_a_clear_verdict_counts_thrice_in_arena_hards_categories(category, expected, server, tmp_path):
    server.respond = by_length
    assert win_rate(tmp_path, server, ["yyyyy", "yyy", "yy"], category)["score"] == pytest.approx(expected)
    assert "secret" not in json.dumps(server.requests)
    assert ("your own answer" in server.requests[0]["messages"][0]["content"]) == (category == "hard_prompt")


def test_style_control_takes_away_what_a_judge_gives_for_length_alone(server, tmp_path):
    def judge_by_length(request):
        """The longer reply wins three times in four."""
        question, first, second = shown(request)
        return completion("[[A>B]]" if (len(first) > len(second)) == bool(int(question[1:]) % 4) else "[[B>A]]")

    server.respond = judge_by_length
    prompts = write_rows(tmp_path / "p.jsonl", [{"prompt": f"Q{n}", "baseline": "word " * 20} for n in range(40)])
    rows = [{"prompt": f"Q{n}", "response": "word " * (25 if n < 32 else 16)} for n in range(40)]
    answers = write_rows(tmp_path / "r.jsonl", rows)
    command(evaluation, task="judge", judge="j", url=server.url, data=prompts, responses=answers, out=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["score"], summary["style_controlled_score"]) == pytest.approx((0.65, 0.5), abs=0.01)


def test_a_judge_that_always_picks_a_gives_a_draw(server, tmp_path):
    server.respond = lambda request: completion("[[A>B]]")
    assert win_rate(tmp_path, server, ["y"])["score"] == 0.5
    assert sorted(shown(request)[1] for request in server.requests) == ["xxx", "y"]


def test_faults_are_retried_or_counted_nothing_is_paid_twice_and_the_key_stays_out(
    server, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hush\n")
    tries = Counter()

    def respond(request):
        question, first, _ = shown(request)
        tries[question, first] += 1
        faults = {"Q2": 500, "Q3": completion(None), "Q4": completion("[[A>B]] but", "length"), "Q5": {"choices": []}}
        if question == "Q1" and tries[question, first] < 3:
            return 429
        return faults[question] if question in faults and first == "xxx" else by_length(request)

    server.respond = respond
    summary = win_rate(tmp_path, server, ["yyyy"] * 2 + ["y"] * 4, key_variable="OPENAI_API_KEY")
    assert (summary["score"], summary["missing_verdicts"]) == (1, 4)
    assert server.authorization == "Bearer sk-hush"
    printed = "".join(capfd.readouterr())
    assert "4 of 12 verdicts are missing" in printed and "hush" not in printed
    assert not any(b"hush" in file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())

    server.respond, server.requests = by_length, []
    summary = win_rate(tmp_path, server, ["yyyy"] * 2 + ["y"] * 4, key_variable="OPENAI_API_KEY")
    assert (summary["score"], summary["missing_verdicts"], len(server.requests)) == (pytest.approx(1 / 3), 0, 4)


@pytest.mark.parametrize(("status", "cause"), [(401, "refused the key"), (404, "404"), (400, "every request")])
def test_a_fault_that_all_requests_share_ends_the_command(status, cause, server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hush")
    server.respond = lambda request: status
    with pytest.raises(UserError, match=cause) as error:
        win_rate(tmp_path, server, ["y"], key_variable="OPENAI_API_KEY")
    assert "hush" not in str(error.value) and not (tmp_path / "out/summary.json").exists()


def test_openais_key_goes_to_no_third_party_unless_the_user_names_it(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hush")
    assert Server(url="https://api.openai.com/v1").key() == "sk-hush"
    for url in ("https://api.openai.com.example/v1", "http://localhost@other.example/v1", "http://127.0.0.1:8000/v1"):
        assert Server(url=url).key() != "sk-hush"
        assert Server(url=url, key_variable="OPENAI_API_KEY").key() == "sk-hush"


def test_a_prompt_file_and_request_fields_replace_ours_and_the_kept_verdicts(server, tmp_path):
    server.respond = lambda request: completion("[[A=B]]")
    win_rate(tmp_path, server, ["y"])
    (tmp_path / "mine.txt").write_bytes(b"\xef\xbb\xbfBe fair.\r\n---\r\n{QUESTION}: {ANSWER_A} or {ANSWER_B}\r\n")
    request = '{"max_tokens": null, "max_completion_tokens": 9}'
    win_rate(tmp_path, server, ["y"], judge_prompt=tmp_path / "mine.txt", request=request, workers=1, overwrite=True)
    messages = [{"role": "system", "content": "Be fair."}, {"role": "user", "content": "Q0: xxx or y"}]
    assert server.requests[2] == {"model": "j", "messages": messages, "temperature": 0, "max_completion_tokens": 9}


def test_a_reward_can_judge_and_a_reply_with_no_answer_loses(tmp_path):
    (tmp_path / "short.py").write_text("def score(row, answer):\n    return -len(answer)")
    prompts = write_rows(tmp_path / "p.jsonl", [{"prompt": f"Q{n}"} for n in range(4)])
    ours, theirs = (
        write_rows(tmp_path / name, [{"prompt": f"Q{n}", "response": text} for n, text in enumerate(texts)])
        for name, texts in (("ours", ["y", "yy", "yyy", "<think>open"]), ("theirs", ["xx"] * 4))
    )
    flags = {
        "task": "judge",
        "judge": f"{tmp_path}/short.py:score",
        "data": prompts,
        "out": tmp_path,
        "responses": ours,
    }
    command(evaluation, **flags, baseline=theirs)
    assert [row["reward"] for row in read_rows(tmp_path / "rows.jsonl")] == [1, 0.5, 0, 0]
    with pytest.raises(UserError, match="prompt 1 has no reply"):
        command(evaluation, **flags, overwrite=True)


def test_arena_hards_own_answer_files_serve_as_replies_and_as_the_baseline(public_data, server, tmp_path):
    server.respond = lambda request: completion("[[A>>B]]")
    command(prepare, source="arena-hard", path=public_data / "arena_hard_v2_question_22.jsonl", out=tmp_path)
    answers = public_data / "arena_hard_v2_answers_22.jsonl"
    flags = {"task": "judge", "judge": "j", "url": server.url, "data": tmp_path / "test.jsonl", "out": tmp_path}
    command(evaluation, **flags, responses=answers, baseline=answers)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["score"], summary["prompts"], summary["replies_without_prompts"]) == (0.5, 14, 8)
