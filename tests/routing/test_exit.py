"""--early-exit, and gates that stay shut, on a stand-in that checks its answer four times and can call a tool."""

import json
import random
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from string import Template

import numpy as np
import pytest
import torch
from peft import PeftModel

import sft
import stand_ins
import switch
from helpers import ROOT, command, hf_model, hf_tokenizer, read_rows, save_random, serving, user, write_rows
from routing import exits, rule
from routing.labels import Labels
from routing.source import SourceModel
from runtime.log import UserError
from runtime.settings import Sampling
from stand_ins import CALL, FLAGS, LOOK_UP, SUMS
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
        name: min(tokens for tokens, reward, *_ in whole[name] if reward > 0.95)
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
