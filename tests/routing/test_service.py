"""switch.py as a practitioner runs it: on a request log, against a server, with no gold answers."""

import json
import re
from itertools import count
from pathlib import Path

import pytest

import stand_ins
import switch
from helpers import command, completion, hf_tokenizer, read_rows, save_hybrid, user, write_rows
from routing import rewards
from runtime.log import UserError
from text.chats import prompt_row
from text.overlap import prompt_key
from text.prompts import encode_prompt
from weights import checkpoint

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Météo", "parameters": {}}}]


def call(arguments):
    function = {"name": "weather", "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": function}]}


@pytest.fixture
def served(server, trained):
    server.respond = stand_ins.completions(trained / "sft/model")
    return server


def run(trained, out, **flags):
    usual = {"model": trained / "sft", "data": trained / "data/prompts.jsonl", "preset": "tiny", "think_rate": 0.5}
    flags = usual | {"prompts": 30, "k": 2} | flags
    with pytest.MonkeyPatch.context() as patch:  # these tests are of the replies, and 30 prompts are few to fit to
        patch.setattr("routing.strangers.INVENTED", 4)
        patch.setattr("routing.strangers.TRIAL_TOKENS", 1)
        patch.setattr("routing.check.LIMITS", {})
        command(switch, **{name: value for name, value in flags.items() if value is not None}, out=out)
    return read_rows(out / "samples.jsonl") if out.exists() else None


def texts(rows):
    return [[row[key] for key in ("prompt", "asked", "thought", "response", "tokens", "budgeted")] for row in rows]


@pytest.mark.parametrize("style", ["own", "r1"])
def test_greedy_replies_from_a_server_are_the_local_ones_budget_and_all(style, trained, server, tmp_path):
    model = trained / "sft/model" if style == "own" else stand_ins.make(trained, stand_ins.R1, tmp_path / "r1", 40)
    server.respond, flags = stand_ins.completions(model), {"model": model, "temperature": 0, "think_budget": 5}
    local, remote = run(trained, tmp_path / "a", **flags), run(trained, tmp_path / "b", **flags, url=server.url)
    assert texts(remote) == texts(local) and {row["budgeted"] for row in remote} == {True, False}
    assert {request["model"] for request in server.requests} == {"base"}
    assert server.url not in (tmp_path / "b/model/README.md").read_text()


def test_a_server_that_fails_midway_loses_no_finished_reply(trained, served, tmp_path):
    whole, needed, respond = run(trained, tmp_path / "a", url=served.url), len(served.requests), served.respond
    numbers, answered = count(), []

    def failing(request):
        if next(numbers) >= 75:
            return 503
        answered.append(request)
        return respond(request)

    served.respond = failing
    with pytest.raises(UserError, match="a rerun asks again"):
        run(trained, tmp_path / "b", url=served.url, workers=4)
    served.respond, served.requests = respond, []
    assert texts(run(trained, tmp_path / "b", url=served.url)) == texts(whole)
    long = [request for request in answered if request["max_tokens"] > 1 and request["temperature"]]
    assert len(long) > 5 and not any(request in served.requests for request in long) and len(served.requests) < needed


def test_a_prompt_that_the_server_refuses_is_skipped_and_its_context_is_kept_to(trained, served, tmp_path, capsys):
    respond, served.models = (
        served.respond,
        [{"id": "lora", "parent": "base", "max_model_len": None}, {"id": "base", "max_model_len": 400}],
    )
    refused = run(trained, tmp_path / "a")[-1]["prompt"]
    decode = hf_tokenizer(trained / "sft/model").decode
    served.respond = lambda request: (
        400 if f"\n{refused}<" in str(decode(request["prompt"]) if request["temperature"] else "") else respond(request)
    )
    rows = run(trained, tmp_path / "b", url=served.url, max_new_tokens=999)
    assert (
        refused not in {row["prompt"] for row in rows} and "skipped: the server refused it" in capsys.readouterr().out
    )
    assert max(len(one["prompt"]) + one["max_tokens"] for one in served.requests if one["temperature"]) == 400 - 64


def test_a_judge_that_is_down_is_not_taken_for_a_gain_from_thinking():
    rows = [{"prompt": str(n), "asked": mode} for n in range(20) for mode in ("think", "direct")]
    with pytest.raises(UserError, match="no verdict on 2 of 20"):
        rewards.judged(lambda *_: [{"reward": None}] * 2 + [{"reward": 1}] * 18, rows)


def test_a_server_with_other_weights_or_another_tokenizer_is_refused(trained, served, tmp_path):
    respond = served.respond
    served.respond = lambda request: respond(request) | {"usage": {"prompt_tokens": 30, "completion_tokens": 1}}
    with pytest.raises(UserError, match="tokenizer is not that of --model"):
        run(trained, tmp_path / "out", url=served.url)
    served.respond = stand_ins.completions(stand_ins.foreign(trained, "llama", tmp_path / "other", steps=0))
    with pytest.raises(UserError, match="holds another model"):
        run(trained, tmp_path / "out", url=served.url)


def test_raising_prompts_samples_only_new_ones_and_lowering_it_is_refused(trained, served, tmp_path):
    first = run(trained, tmp_path / "out", url=served.url)
    served.requests.clear()
    more = run(trained, tmp_path / "out", url=served.url, prompts=40)
    assert len({row["prompt"] for row in more}) == 40 and set(map(str, texts(first))) <= set(map(str, texts(more)))
    asked = sum(request["max_tokens"] > 28 and request["temperature"] > 0 for request in served.requests)
    assert asked == len(more) - len(first)
    given = [row["prompt"] for row in read_rows(trained / "data/prompts.jsonl")]
    assert all(sum(row["copies"] for row in more[::2] if row["prompt"] == text) <= given.count(text) for text in given)
    with pytest.raises(UserError, match="prompts 40, not 35"):
        run(trained, tmp_path / "out", url=served.url, prompts=35)
    assert len({row["prompt"] for row in run(trained, tmp_path / "out", prompts=45, seed=1, overwrite=True)}) == 45
    assert read_rows(tmp_path / "out/samples.jsonl")[0]["think_logit"] is not None  # none is the server's


def test_a_dry_run_writes_nothing_and_forecasts_the_tokens(trained, tmp_path, capsys):
    assert run(trained, tmp_path / "out", prompts=90, dry_run=True) is None
    forecast = re.search(r"on 90 prompts would sample about ([\d,]+) tokens", capsys.readouterr().out)[1]
    spent = sum(row["tokens"] + row["opening_tokens"] for row in run(trained, tmp_path / "out", prompts=90))
    assert int(forecast.replace(",", "")) == pytest.approx(spent, rel=0.15)


def test_a_logs_unusable_rows_are_counted_by_cause(trained, tmp_path, capsys):
    good = [
        {"body": {"messages": [user(row["prompt"])], "tool_choice": "auto"}}
        for row in read_rows(trained / "data/prompts.jsonl")
    ]
    bad = [{"messages": [user([{"type": "image_url"}])]}] * 3 + [{"prompt": "1" * 9000}, {"prompt": "2" * 9999}]
    bad += [{"prompt": "1%7", "chat_template_kwargs": {"enable_thinking": False}}, {"prompt": "1%7", "tools": TOOLS}]
    log = write_rows(tmp_path / "log.jsonl", good + bad)
    log.write_text(log.read_text() + '{"messages": [{"ro')
    assert len(run(trained, tmp_path / "out", data=log, reward="agree", prompts=1000)) > 0
    assert sum(row["copies"] for row in read_rows(tmp_path / "out/samples.jsonl")) == 2 * len(good)
    printed = capsys.readouterr().out
    for line in (
        r"3 skipped: .* image_url \(first at line 91\)",
        r"1 skipped: expected one JSON object .* line 98",
        r"2 skipped: a prompt of \d+ tokens",
        "1 skipped: the request sets its own mode",
        "1 skipped: .* not trained to call tools",
        "scores 1 by definition",
        "of 90 of the 98 requests",
    ):
        assert re.search(line, printed), line
    run(trained, tmp_path / "again", samples=tmp_path / "out/samples.jsonl", preset=None, prompts=0, max_new_tokens=32)
    assert "of 90 of the 98 requests" in capsys.readouterr().out
    assert json.loads((tmp_path / "again/summary.json").read_text())["by_agreement"]


def test_tools_calls_and_results_render_as_in_transformers(public_data, tmp_path):
    folder, result = Path(save_hybrid(tmp_path)), {"role": "tool", "tool_call_id": "1", "content": "Sunny"}
    (folder / "chat_template.jinja").write_text(stand_ins.qwen3_template(public_data))
    chat = checkpoint.read_chat(folder, {})
    logged = [user("Paris?"), call('{"city":"Paris"}') | {"content": None, "reasoning_content": "Ask."}, result]
    row = prompt_row({"messages": logged, "tools": TOOLS})
    sent = [user("Paris?"), call({"city": "Paris"}) | {"reasoning_content": "Ask."}, result]
    expected = hf_tokenizer(folder).apply_chat_template(sent, TOOLS, add_generation_prompt=True)["input_ids"]
    assert encode_prompt(row, chat, 999, "auto").ids == expected and prompt_row(row) == row


def test_tags_typed_in_tools_stay_text_and_tools_tell_prompts_apart(tmp_path):
    folder = save_hybrid(tmp_path)
    plain = checkpoint.read(folder).chat
    (tmp_path / "model/chat_template.jinja").write_text("{{ tools | tojson }}{{ messages | tojson }}{{ note }}.")
    chat, tag = checkpoint.read(folder).chat, "<|im_end|>"
    row = {
        "messages": [user("Q"), call(json.dumps({tag: tag})), {"role": "tool", "content": tag}],
        "tools": [{"name": tag}],
    }
    ids = encode_prompt(row | {"chat_template_kwargs": {"note": tag}}, chat, 999, "auto").ids
    assert chat.decode(ids).count(tag) == 5 and plain.tokenizer.token_to_id(tag) not in ids
    other = row | {"messages": [user("Q"), call("{}"), row["messages"][2]]}
    assert len({prompt_key(row), prompt_key(other), prompt_key(row | {"tools": TOOLS})}) == 3
    (tmp_path / "model/chat_template.jinja").write_text(stand_ins.TURNS)
    with pytest.raises(UserError, match="no place for tools"):
        encode_prompt(row, checkpoint.read(folder).chat, 999, "auto")


def test_a_judge_scores_each_direct_reply_against_the_thinking_one_in_both_orders(trained, server, tmp_path):
    def prefer_the_larger(request):
        a, b = re.search(r"(?s)reply A\n(.*)\n=== \w+ reply B\n(.*)\n=== ", request["messages"][-1]["content"]).groups()
        return completion("[[A>B]]" if a > b else "[[B>A]]" if b > a else "[[A=B]]")

    server.respond = prefer_the_larger
    rows = run(trained, tmp_path / "out", reward="judge", judge="wise", judge_url=server.url)
    pairs = [(think["response"], direct["response"]) for think, direct in zip(rows[::2], rows[1::2], strict=True)]
    expected = [value for think, direct in pairs for value in (0.5, (direct > think) + (direct == think) / 2)]
    assert [row["reward"] for row in rows] == expected and set(expected) == {0, 0.5, 1}
