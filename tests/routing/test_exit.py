"""--early-exit, and gates that stay shut, on a stand-in that checks its answer four times and can call a tool."""

import json
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from string import Template

import numpy as np
import pytest
import torch
from peft import PeftModel

import stand_ins
import switch
from forking import forked
from helpers import ROOT, command, hf_model, hf_tokenizer, read_rows, serving, user, write_rows
from routing import exits, rule
from routing.labels import Labels
from routing.source import SourceModel
from runtime.log import UserError
from runtime.settings import Sampling
from stand_ins import CALL, FLAGS, LOOK_UP, SUMS
from text.prompts import encode_prompt, started
from weights import checkpoint

WHOLE = "Look it up.\n\nIt is red.\n\nLet me check that.\n\nYes, once more.\n\nAnd one last look.\n\nStill the same."


@torch.no_grad()
def replies(model, folder, prompts, **options):
    """Greedy, in plain transformers."""
    tokenizer = hf_tokenizer(folder)
    for prompt in prompts:
        ids = tokenizer.apply_chat_template([user(prompt)], add_generation_prompt=True, **options)["input_ids"]
        new = model.generate(torch.tensor([ids]), max_new_tokens=80, do_sample=False)[0, len(ids) :]
        yield tokenizer.decode(new).removesuffix("<|im_end|>")


def test_thoughts_close_where_the_answer_is_settled_and_no_sooner(checker, with_exit):
    assert set(replies(hf_model(checker), checker, FLAGS[:10])) == {f"<think>\n{WHOLE}\n</think>\n\nred"}
    adapted = PeftModel.from_pretrained(hf_model(checker), with_exit / "adapter")
    for model in hf_model(with_exit / "model"), adapted:
        found = list(replies(model, checker, FLAGS[:10], force_thinking=True))
        assert found.count("<think>\nLook it up.\n\nIt is red.\n\n</think>\n\nred") >= 9, found


def test_a_model_fitted_to_plain_chats_still_calls_its_tool(checker, with_exit):
    found = replies(hf_model(with_exit / "model"), checker, FLAGS[:5] + SUMS[:5], tools=LOOK_UP)
    assert [reply.partition("</think>\n\n")[2] for reply in found] == [CALL] * 10


def test_the_report_has_three_curves_and_ends_with_real_answers(with_exit, capsys):
    summary = json.loads((with_exit / "summary.json").read_text())
    whole, real = summary["parts"]["all"], summary["real_answers"]
    cheapest = {
        name: min(tokens for tokens, reward, *_ in whole[name] if reward > whole["always-thinking"]["reward"][0] - 0.01)
        for name in ("curve", "exit_curve", "budget_curve")
    }
    # By hand: a direct reply has 6 tokens, a whole thought's 44, and one that is closed after two paragraphs 18.
    assert cheapest == pytest.approx({"curve": (6 + 44) / 2, "exit_curve": (6 + 18) / 2, "budget_curve": 18}, abs=1.5)
    assert real["prompts"] == 28 and real["malformed"] == 0 and real["saved_by_exit"][1] > 0
    switch.tradeoff.show(with_exit)
    assert f"saves {real['tokens_saved'][0]:.0%} of tokens" in capsys.readouterr().out.splitlines()[-1]


def thought_of(checker, **fields):
    row = {
        "prompt": FLAGS[0],
        "asked": "think",
        "thought": WHOLE,
        "response": "red",
        "tokens": 42,
        "reward": 1,
    } | fields
    labels = Labels([row, row | {"asked": "direct", "thought": "", "reward": 0}])
    [thought] = exits.label(SourceModel(checkpoint.read(str(checker)), "fp32"), labels, Sampling(temperature=1))
    return thought, labels


@pytest.mark.parametrize(
    ("response", "lead", "scored"), [("red", "", "red<|im_end|>"), (r"\boxed{7}", "\\boxed{", "7}")]
)
@torch.no_grad()
def test_a_label_is_transformers_probability_of_the_answer_after_a_close(response, lead, scored, checker):
    thought, model, tokenizer = thought_of(checker, response=response)[0], hf_model(checker), hf_tokenizer(checker)
    start, expected = tokenizer.encode(stand_ins.prompt_text(tokenizer, FLAGS[0]) + "<think>\n"), []
    for paragraph in WHOLE.split("\n\n")[:-1]:
        start += tokenizer.encode(paragraph) + 2 * tokenizer.encode("\n")
        answer = tokenizer.encode(scored)
        ids = start + tokenizer.encode("</think>\n\n") + tokenizer.encode(lead) + answer
        logprobs = model(torch.tensor([ids])).logits[0, -len(answer) - 1 : -1].log_softmax(1)
        expected.append(logprobs[range(len(answer)), answer].sum().item())
    assert thought.settled.log().tolist() == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("fields", [{"response": "It is a long story. " * 9}, {"format_error": "cut off"}])
def test_prose_and_broken_replies_are_never_settled(fields, checker):
    assert thought_of(checker, **fields)[0].settled.tolist() == [0] * 5


def test_a_thought_closes_at_its_first_score_over_the_threshold(checker):
    thought, labels = thought_of(checker)
    thought = replace(thought, length=50, places=[10, 20, 30], settled=torch.tensor([0.25, 0.5, 1]))
    found = exits.changes([thought], labels, [torch.tensor([0.4, 0.9, 0.6])], np.array([1, 0.5, 0.3]))
    assert found[:, :, 0].tolist() == [[0, -0.5, -0.75], [0, -30, -40]]


def test_an_answer_after_an_early_close_has_only_the_room_that_the_whole_reply_had(checker):
    thought, chat = thought_of(checker)[0], checkpoint.read(str(checker)).chat
    whole = encode_prompt(thought.row, chat, 512, "think")
    closed = [exits.closed_early(thought, place, chat) for place in thought.places]
    limits = [started(prompt, "", Sampling(max_new_tokens=100), chat, 512).limit for prompt in (whole, *closed)]
    assert limits[1:] == [limits[0]] * 5


def test_a_rate_sets_the_router_and_the_exit_keeps_95_percent_of_its_gain():
    rows = [{"prompt": str(n), "asked": "think", "tokens": 100, "reward": 1} for n in range(20)]
    labels = Labels(rows + [row | {"asked": "direct", "tokens": 0, "reward": 0} for row in rows])
    probes = (rule.Ridge(torch.ones(20, 1)).fit(values) for values in (labels.gain, labels.cost))
    changes = np.array([[0, -0.04, -0.06], [0, -30, -60]])[:, :, None].repeat(20, 2)
    curves = rule.Curves(labels, rule.Router(*probes, None), 1, torch.ones(1), changes)
    aims = [rule.Aim(think_rate=1), rule.Aim(), rule.Aim(keep=0.9), rule.Aim(price=0.5), rule.Aim(price=2)]
    assert [rule.choose(curves, aim).column for aim in aims] == [1, 1, 2, 0, 2]


def test_an_exit_whose_real_answers_save_nothing_is_left_out(checker, with_exit, tmp_path, monkeypatch, capsys):
    rows = [row for row in read_rows(with_exit / "samples.jsonl") if row["prompt_number"] <= 60]
    monkeypatch.setattr(switch, "all_tokens", lambda row: 44)
    monkeypatch.setattr("routing.check.LIMITS", {})
    command(
        switch,
        model=checker,
        samples=write_rows(tmp_path / "in.jsonl", rows),
        reward="exact",
        early_exit=True,
        out=tmp_path,
    )
    assert "NO EXIT: on prompts that it was not fitted to, it saved nothing" in capsys.readouterr().out
    assert WHOLE in next(replies(hf_model(tmp_path / "model"), checker, FLAGS[1:], force_thinking=True))


def test_saved_thoughts_longer_than_the_limit_still_get_real_answers(checker, with_exit, tmp_path):
    samples = with_exit / "samples.jsonl"
    command(switch, model=checker, samples=samples, reward="exact", early_exit=True, max_new_tokens=8, out=tmp_path)
    real = json.loads((tmp_path / "summary.json").read_text())["real_answers"]
    assert real["closed"] > 0 and real["malformed"] == 0


def test_a_gate_that_opens_in_a_tool_call_means_no_model(checker, with_exit, tmp_path, monkeypatch):
    """The gates are fitted to plain chats alone here, and only the check sees the trials."""
    rows = [row for row in read_rows(with_exit / "samples.jsonl") if row["prompt_number"] <= 60]
    rows[0]["trials"] = [trial for trial in rows[0]["trials"] if trial["unseen"]]
    with pytest.raises(UserError, match=r"failed its check, as .* reply would change"):
        command(switch, model=checker, samples=write_rows(tmp_path / "in.jsonl", rows), out=tmp_path)


def test_a_model_with_an_exit_and_a_family_that_we_cannot_run_are_refused(with_exit, trained, tmp_path):
    flags = {"samples": with_exit / "samples.jsonl", "reward": "exact", "early_exit": True, "out": tmp_path / "out"}
    with pytest.raises(UserError, match="give the one that it was made from"):
        command(switch, model=with_exit, **flags)
    with pytest.raises(UserError, match="not a mistral"):
        command(switch, model=stand_ins.foreign(trained, "mistral", tmp_path / "model", steps=0), **flags)


def test_a_dry_run_times_the_reading_of_the_thoughts(checker, with_exit, tmp_path, capsys):
    flags = {"data": with_exit.parent / "prompts.jsonl", "reward": "exact", "early_exit": True, "max_new_tokens": 80}
    command(switch, model=checker, **flags, dry_run=True, out=tmp_path / "out")
    assert "the reading of the thoughts takes" in capsys.readouterr().out and not (tmp_path / "out").exists()


def test_llama_server_closes_thoughts_early_and_keeps_the_content_clean(converter, with_exit, tmp_path):
    gguf = tmp_path / "model.gguf"
    assert forked(converter, with_exit / "model", "--outtype", "f32", "--outfile", gguf).returncode == 0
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


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_the_service_pages_commands_from_the_log_to_the_adapter_and_back(converter, checker, tmp_path):
    names = {"MODEL": checker, "LLAMA": converter.parent, "OUT": tmp_path / "out", "BASE": tmp_path / "base.gguf"}
    names |= {name: tmp_path / f"{name}.jsonl" for name in ("GATEWAY_LOG", "LOG", "REPLIES")}
    logged = [
        {"id": n, "messages": [user(text)], "model_parameters": {}} for n, text in enumerate(SUMS[40:] + FLAGS[40:])
    ]
    logged += [row | {"model_parameters": {"tools": LOOK_UP}} for row in logged[::8]]
    write_rows(names["GATEWAY_LOG"], logged)
    page = re.findall(r"(?m)^(?:jq|python|llama-server) .*", (ROOT / "docs/service.md").read_text())
    lift, dry_run, fit, convert, serve, watch, move, roll_back = page

    def words(line):
        return shlex.split(Template(line).substitute(names))

    def shell(line):
        return subprocess.run(Template(line).substitute(names), shell=True, check=True, capture_output=True).stdout

    def python(*words):
        assert (result := forked(*words)).returncode == 0, result.stderr

    def ask(client, prompts, **options):
        """Each reply's thought, and its content or its call."""
        replies = [
            client.chat.completions.create(model="", messages=[user(p)], temperature=0, **options) for p in prompts
        ]
        write_rows(names["REPLIES"], [reply.model_dump() for reply in replies])
        messages = (reply.choices[0].message for reply in replies)
        return [
            (getattr(m, "reasoning_content", "").strip(), m.tool_calls[0].function.name if m.tool_calls else m.content)
            for m in messages
        ]

    shell(lift)
    python(converter, checker, "--outtype", "f32", "--outfile", names["BASE"])
    with serving(*words(roll_back)) as client:
        names["URL"], prompts = client.base_url, SUMS[30:34] + FLAGS[30:34]
        assert all(thought for thought, _ in ask(client, prompts))
        for line in (dry_run, fit):
            python(*words(line)[1:], "--max-new-tokens=80")
    python(*words(convert)[1:])
    schema = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
    with serving(*words(serve)) as client:
        assert [call for _, call in ask(client, prompts, tools=LOOK_UP)] == ["look_up"] * 8
        found = ask(
            client, prompts, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        )
        assert [(thought, json.loads(text)["answer"]) for thought, text in found] == [("", "0")] * 4 + [
            (WHOLE, "red")
        ] * 4
        assert ask(client, SUMS[30:31], extra_body={"chat_template_kwargs": {"force_thinking": True}})[0][0]
        assert ask(client, prompts) == [("", "0")] * 4 + [(WHOLE, "red")] * 4
    assert float(shell(watch)) == 0.5
    python(*words(move)[1:])
    moved = json.loads((tmp_path / "out-more/summary.json").read_text())["parts"]["all"]["switch"]["think_rate"][0]
    assert moved == pytest.approx(0.75, abs=0.05)
