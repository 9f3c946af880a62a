"""switch.py with a damaged log, a failing server and kills: nothing is lost, leaked or misread in silence."""

import json
import random
import shutil
import stat
import tracemalloc
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_service import run, served  # noqa: F401

import stand_ins
import switch
from helpers import completion, edit_json, hf_tokenizer, interrupt, read_rows, save_hybrid, user, write_rows
from routing import requests
from routing.server import Served
from runtime import journal, outputs
from runtime.log import UserError
from runtime.settings import Sampling
from text import fields
from text.prompts import encode_prompt
from weights import checkpoint
from weights.card import card

GOOD = [json.dumps({"messages": [user(f"{n}%7")]}).encode() for n in range(24)]
NAMES = st.sampled_from(
    sorted({*fields.KNOWN, *requests.OURS, "body", "request", "object", "custom_id", "type", "text"})
)
WORDS = st.sampled_from(
    ["", "a", "user", "assistant", "tool", "</think>", "<think>", "\ud83d", "[1]", "chat.completion"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 5) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES | st.just("function"), inner, max_size=3),
    max_leaves=6,
)
FIELDS = st.dictionaries(NAMES, VALUES, max_size=2)
TURNS = st.lists(
    st.builds(dict.__or__, st.sampled_from([user("a"), {"role": "assistant", "content": "b"}]), FIELDS), max_size=2
)
ROWS = st.builds(
    lambda base, turns, more: (base or {"messages": [*turns, user("q")]}) | more,
    st.sampled_from([{}, {"prompt": "q"}]),
    TURNS,
    FIELDS,
)
LINES = ROWS.map(lambda row: json.dumps(row).encode())
DAMAGED = st.builds(lambda line, cut: line[:cut] or b"?", LINES, st.integers(0, 60)) | LINES.map(
    lambda line: line[9:] + b"\xff"
)
BANNERS = st.sampled_from(
    [
        b"[2027-01-02] started",
        b"[]",
        b"5",
        b'{"history": 5, "prompt": "a"}',
        b'{"response": {"choices": ["x"]}}',
        b"[" * 9999,
    ]
)


def read_log(path, chat, count=1000, reward=None):
    return requests.read_log(str(path), requests.Reservoir(count, 0, requests.encoder(chat, 256, reward), ()))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = Path(save_hybrid(tmp_path_factory.mktemp("tools")))
    (folder / "chat_template.jinja").write_text(stand_ins.tool_template("qwen3"))
    return checkpoint.read_chat(folder, {})


@settings(max_examples=150)
@given(lines=st.lists(LINES | LINES | DAMAGED | BANNERS, min_size=1, max_size=6))
def test_every_line_of_a_damaged_log_is_used_or_counted(chat, tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "damaged.jsonl"
    path.write_bytes(b"\n".join([*lines, *GOOD, *lines]))
    log = read_log(path, chat)
    used = sum(prompt.row["copies"] for prompt in log.prompts)
    assert used >= len(GOOD) and used + sum(log.skipped.values()) == log.lines == len(GOOD) + 2 * len(lines)


def test_a_sample_of_a_log_keeps_each_prompts_weight_in_memory_that_does_not_follow_the_log(chat, tmp_path):
    def sampled(lines):
        rows = ({"prompt": f"{n} " * 20 if n % 4 else "ping", "note": "x" * 999} for n in range(lines))
        path = write_rows(tmp_path / "log.jsonl", rows)
        tracemalloc.start()
        log, peak = read_log(path, chat, 100), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        copies = {prompt.row["prompt"]: prompt.row["copies"] for prompt in log.prompts}
        assert len(copies) == 100 and copies["ping"] / sum(copies.values()) == pytest.approx(1 / 4, abs=0.12)
        return peak

    assert sampled(10_000) < 1.5 * sampled(1000)


def test_a_health_check_that_fills_the_log_and_chats_that_fill_the_context_leave_a_fit(trained, tmp_path):
    rows = list(
        {row["prompt"]: row for row in read_rows(trained / "data/prompts.jsonl") if row["domain"] != "easy"}.values()
    )
    long = [{"messages": [user("1" * (186 + n)), {"role": "assistant", "content": "1"}, user("1%7")]} for n in range(3)]
    model = shutil.copytree(trained / "sft/model", tmp_path / "model")
    edit_json(model / "config.json", max_position_embeddings=226)
    log = write_rows(
        tmp_path / "log.jsonl",
        [{"prompt": "00%7", "answer": "0"}] * 3000 + rows[:37] + [r | {"answer": "1"} for r in long],
    )
    found = run(trained, tmp_path / "out", model=model, data=log, prompts=1000)
    assert len({row["prompt_number"] for row in found}) == 41 and len(found) == 2 * (40 + 4)
    assert sum(row["copies"] for row in found[::2]) == 3040 and (tmp_path / "out/model").exists()


def test_a_private_log_gives_private_samples_with_no_other_fields_and_the_export_takes_no_other_file(
    trained, tmp_path, capsys
):
    model = shutil.copytree(trained / "sft/model", tmp_path / "here")
    edit_json(model / "generation_config.json", repetition_penalty=1.1, min_p=0.0)
    secret = {"user": "someone", "headers": {"cookie": "secret"}, "temperature": 0.1}
    secret |= {"kwargs": {"key": "secret"}, "function": "secret"}
    log = write_rows(model / "requests.jsonl", [row | secret for row in read_rows(trained / "data/prompts.jsonl")])
    log.chmod(0o600)
    (model / "serve.env").write_text("KEY=secret")
    (tmp_path / "mine.py").write_text("f = lambda row, answer: len(row['user']) + (row['mode'] == 'think')")
    rows = run(trained, tmp_path / "out", model=model, data=log, reward=f"{tmp_path}/mine.py:f")
    assert {row["reward"] for row in rows} == {7, 8} and {"id", "domain", "prompt", "answer"} <= rows[1].keys()
    assert not [file for file in (tmp_path / "out").rglob("*") if file.is_file() and b"secret" in file.read_bytes()]
    modes = [
        stat.S_IMODE((tmp_path / "out" / name).stat().st_mode)
        for name in ("samples.jsonl", "summary.json", ".sgt/switch")
    ]
    assert modes == [0o600, 0o600, 0o700]
    printed = capsys.readouterr().out
    assert (
        "requests.jsonl, serve.env" in printed
        and "here: the model's repetition_penalty, the requests' temperature." in printed
    )
    run(trained, tmp_path / "out", model=model, data=log, temperature=0.5, overwrite=True)
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in tmp_path.glob("out/replaced-*")} == {0o700}


def test_headers_from_the_environment_go_to_no_other_server(trained, served, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Secret: 1")
    monkeypatch.setenv("OPENAI_ORG_ID", "secret")
    run(trained, tmp_path / "out", url=served.url, dry_run=True, request='{"repetition_penalty": 1.3}')
    assert "Content-Type" in served.headers and "secret" not in str(served.headers).lower()
    assert {(one["temperature"] > 0, one["repetition_penalty"]) for one in served.requests} == {(False, 1), (True, 1.3)}


@pytest.fixture(scope="module")
def healthy(trained):
    """The server's answer to a request. Each is worked out once for all the runs here."""
    answer = cache(lambda text, respond=stand_ins.completions(trained / "sft/model"): respond(json.loads(text)))  # noqa: B008
    return lambda request: answer(json.dumps(request))


def weights(out):
    return (out / "model/model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def unbroken():
    return {}


@pytest.fixture
def against(trained, server, healthy, unbroken, tmp_path):
    """Runs switch.py with a fault in its server. `heal` then checks a rerun against the healthy one."""
    decode, answered = hf_tokenizer(trained / "sft/model").decode, []

    def attempt(fault, out="out", **flags):
        def respond(request):
            if request["temperature"] and (status := fault(decode(request["prompt"]), request)):
                return status
            answered.append(request)
            return healthy(request)

        server.respond = respond
        return run(trained, tmp_path / out, url=server.url, workers=4, **flags)

    def heal():
        """Gives the number of replies that were asked for twice."""
        attempt(lambda *_: None)
        sampled = [json.dumps(request) for request in answered if request["temperature"] and request["max_tokens"] > 1]
        if not unbroken:
            attempt(lambda *_: None, "whole")
            unbroken["weights"] = weights(tmp_path / "whole")
        assert weights(tmp_path / "out") == unbroken["weights"]
        return len(sampled) - len(set(sampled))

    return SimpleNamespace(attempt=attempt, heal=heal, out=tmp_path / "out")


def is_invented(text):
    return text.endswith("user\n")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda text, request: 400, "only 0 prompts got their replies.*trouble with"),
        (lambda text, request: is_invented(text) and 400, "4 of 4 requests got no reply.*trouble with"),
        (lambda text, request: request["seed"] % 3 == 0 and 503, "too many requests failed.*trouble with"),
        (lambda text, request: request["seed"] % 3 == 0 and {"choices": ["x"]}, "too many requests failed"),
    ],
)
def test_too_few_replies_are_an_error_and_a_rerun_asks_only_for_the_rest(fault, cause, against):
    with pytest.raises(UserError, match=cause):
        against.attempt(fault)
    assert not (against.out / "model").exists() and against.heal() == 0


@pytest.mark.parametrize("status", [400, 500])
def test_a_few_unanswered_requests_are_counted_and_asked_for_again_after_the_run_has_ended(status, against, capsys):
    doomed = []

    def fault(text, request):
        if is_invented(text) and not doomed:
            doomed.append(request["seed"])
        return (request["seed"] in doomed or "\n22%7" in text or "\n10%7" in text) and status

    against.attempt(fault)
    first = weights(against.out)
    assert "a rerun asks for them again" in capsys.readouterr().out
    assert sum(json.loads((against.out / "summary.json").read_text())["unanswered"].values()) >= 1
    against.attempt(fault)
    assert weights(against.out) == first and not list(against.out.glob("replaced-*"))  # nothing new, so no new fit
    assert against.heal() == 0 and not json.loads((against.out / "summary.json").read_text())["unanswered"]


def test_a_rerun_is_not_stopped_by_the_requests_that_always_fail(trained, server, healthy, tmp_path, monkeypatch):
    """They are all that it asks for, so neither the server's check nor the share of failures may rest on them."""
    monkeypatch.setattr("routing.server.REPEATED", 0)
    decode = hf_tokenizer(trained / "sft/model").decode
    doomed = run(trained, tmp_path / "local")[-1]["prompt"]
    server.respond = lambda request: 500 if f"\n{doomed}<" in decode_any(request["prompt"]) else healthy(request)

    def decode_any(prompt):
        return prompt if isinstance(prompt, str) else decode(prompt)

    first, again = (run(trained, tmp_path / "out", url=server.url) for _ in range(2))
    assert again == first and doomed not in {row["prompt"] for row in again}


def test_a_stop_between_a_new_point_and_its_fit_does_not_leave_the_old_model(against, monkeypatch):
    def fault(text, request):
        return "\n22%7" in text and 400

    against.attempt(fault, prompts=90)
    first = weights(against.out)
    assert json.loads((against.out / "summary.json").read_text())["unanswered"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, switch, "fit", 1)
        against.attempt(fault, prompts=90, think_rate=0.9)
    against.attempt(fault, prompts=90, think_rate=0.9)
    assert weights(against.out) != first


def test_a_run_that_is_killed_at_random_moments_loses_only_the_requests_in_flight(against, monkeypatch):
    rng, kills = random.Random(0), 0
    for owner, name, most in [
        (journal, "line", 30),
        (journal, "line", 30),
        (outputs, "replacing", 9),
        (outputs, "replacing", 9),
    ]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt(patch, owner, name, rng.randint(1, most))
            against.attempt(lambda *_: None)
        kills += owner is journal
    assert against.heal() <= kills * (4 + 4)


def test_a_raised_run_that_is_killed_while_it_publishes_asks_for_nothing_again(against, server, monkeypatch):
    against.attempt(lambda *_: None, prompts=25)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, outputs, "replacing", 1)
        against.attempt(lambda *_: None)
    assert not (against.out / "samples.jsonl").exists()
    server.requests.clear()
    assert against.heal() == 0


def test_a_reply_with_no_usage_is_read_and_a_budget_leaves_no_half_character(trained, server):
    source = switch.SourceModel(checkpoint.read(str(trained / "sft")), "fp32")
    texts = iter([("a", "length"), ("余\ufffd", "length"), ("4", "stop")])
    server.respond = lambda request: {
        "choices": [dict(zip(("text", "finish_reason"), next(texts), strict=True))],
        "usage": None,
    }
    prompt = encode_prompt({"prompt": "Q"}, source.chat, 99, "think")
    [reply] = Served(switch.Config(model="", data="-", out="", url=server.url), None, source).sample(
        [prompt], Sampling(think_budget=5), 0, None
    )
    assert (reply.row["thought"], reply.row["response"], reply.row["format_error"]) == ("a余", "4", None)


def test_missing_verdicts_are_asked_for_again(trained, server, tmp_path):
    def judge(request):
        is_lost = "31%7" not in str(request) and "2 + 2" not in str(request) and not lost
        lost.extend([request] * is_lost)
        return completion("No idea." if is_lost else "[[A>B]]")

    lost, server.respond, flags = [], judge, {"reward": "judge", "judge": "wise", "judge_url": server.url, "workers": 1}
    run(trained, tmp_path / "out", **flags)
    assert json.loads((tmp_path / "out/summary.json").read_text())["unanswered"]
    server.requests.clear()
    rows = run(trained, tmp_path / "out", **flags)
    assert server.requests[1:] == lost and {row["reward"] for row in rows} == {0.5}


def test_prompts_limits_the_samples_too(trained, tmp_path):
    run(trained, tmp_path / "first", prompts=40)
    rows = run(trained, tmp_path / "second", samples=tmp_path / "first/samples.jsonl", prompts=25)
    assert len({row["prompt"] for row in rows}) == 25


def test_a_run_that_release_3_finished_keeps_its_replies_when_its_prompts_are_raised(trained, tmp_path, monkeypatch):
    """Its summary said nothing of the traffic, and its journals were removed."""
    first = run(trained, tmp_path / "out", temperature=1.5)
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    summary["began"] = json.loads((tmp_path / "out/.sgt/switch/record.json").read_text())["record"]["began"]
    (tmp_path / "out/summary.json").write_text(json.dumps({key: summary[key] for key in summary.keys() - {"traffic"}}))
    write_rows(tmp_path / "out/samples.jsonl", [row | {"response": f"old {n}"} for n, row in enumerate(first)])
    for folder in (tmp_path / "out/.sgt/switch").glob("*-*"):
        shutil.rmtree(folder)
    shutil.copytree(tmp_path / "out", tmp_path / "other")
    with suppress(UserError):
        run(trained, tmp_path / "out", temperature=1.5, prompts=35)
    assert sum(row["response"].startswith("old") for row in read_rows(tmp_path / "out/samples.jsonl")) == len(first)

    # Other settings make another run, which takes none of them, even if it is stopped and goes on.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, switch.replies, "gather", 1)
        run(trained, tmp_path / "other", overwrite=True)
    assert not any(row["response"].startswith("old") for row in run(trained, tmp_path / "other"))


def test_a_template_with_another_flag_is_refused_with_a_line_that_mends_it(trained, tmp_path):
    model = shutil.copytree(trained / "sft/model", tmp_path / "model")
    template = (
        stand_ins.TURNS + "<|im_start|>assistant\n{% if not thinking %}<think></think>{% else %}<think>{% endif %}"
    )
    (model / "chat_template.jinja").write_text(template)
    with pytest.raises(UserError, match="flag is `thinking`") as refusal:
        run(trained, tmp_path / "out", model=model)
    (model / "chat_template.jinja").write_text(
        str(refusal.value).split("put ")[1].removesuffix(" at its top") + template
    )
    assert checkpoint.read(str(model)).chat.switch.form == "empty-thought"


ONE_TAG = (
    stand_ins.TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}"
)


@pytest.mark.parametrize(
    "template", [None, ONE_TAG, stand_ins.QWEN3_5, stand_ins.GLM, stand_ins.tool_template("qwen3")]
)
@pytest.mark.parametrize("adapter", [False, True])
def test_the_flag_that_a_card_names_makes_the_model_think(template, adapter, hybrid_folder):
    chat = checkpoint.read(hybrid_folder).chat
    chat = type(chat)(chat.tokenizer, template or chat.template, chat.names, chat.stop_ids)
    text, tokenizer = card("switch.py", {}, chat, adapter), hf_tokenizer(hybrid_folder)
    flag = text.partition("| Make it think | `")[2].partition(":")[0]

    def prompt(**flags):
        options = {"chat_template": chat.exported_template(), "add_generation_prompt": True, "tokenize": False}
        return tokenizer.apply_chat_template([user("Q")], **options, **flags)

    assert prompt(**{flag: True}).endswith(chat.decode(chat.switch.think))
    assert ("does not make it think" in text) == (prompt(enable_thinking=True) == prompt())
    assert ("-m model.gguf" in text or "--lora switch.gguf" in text) == (template not in (ONE_TAG, stand_ins.QWEN3_5))
    assert "--reasoning-parser qwen3" in text and ("Do not quantise" in text) != adapter
