"""What commit e836912 stored still opens. format1.tar.gz holds runs that it finished, and the same ones stopped."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dpo_tr
import sft
from helpers import command, interrupt, read_rows, unpack
from runtime.log import UserError
from sample import load
from text.prompts import Sequence

DPO = {"model": "sft", "data": "prompts.jsonl", "reward": "mine.py:right", "rounds": 3, "prompts_per_round": 4}
DPO |= {"pairs_per_update": 2, "lr": 1e-3, "max_new_tokens": 8}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("runtime.device.has_native_bf16", lambda: True)  # they must go on in fp32 all the same
    unpack("format1")


def assert_same_model(run, expected):
    ours, theirs = (load_file(f"{name}/model/model.safetensors") for name in (run, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_model_gives_the_replies_that_it_gave():
    rows = read_rows(Path("whole/samples/round-1.jsonl"))
    for row in rows[::4]:
        think, direct = (
            load("sft", "fp32").generate([row["prompt"]], mode, temperature=0)[0] for mode in ("think", "direct")
        )
        assert (think["thought"], think["tokens"], direct["thought"], direct["tokens"]) == ("hm", 5, "", 2)
        assert direct["think_logit"] == pytest.approx(row["think_logit"], abs=1e-4)


def test_a_dpo_run_that_stopped_inside_a_round_ends_as_it_would_have(monkeypatch):
    replies = interrupt(monkeypatch, Sequence, "fields", None)
    command(dpo_tr, **DPO, out="stopped")
    assert len(replies) == 16  # the last round's alone
    assert_same_model("stopped", "whole")
    ours, theirs = ([row["loss"] for row in read_rows(Path(name, "metrics.jsonl"))] for name in ("stopped", "whole"))
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_a_stopped_sft_run_goes_on_in_its_precision_and_its_form():
    command(sft, model="base", data="sft.jsonl", epochs=4, lr=0.01, out="sft-stopped")
    assert_same_model("sft-stopped", "sft-whole")
    assert load("sft-stopped").chat.switch.form == "bare"


def test_finished_work_is_left_alone_and_a_run_can_be_given_more_rounds(capsys):
    command(sft, model="base", data="sft.jsonl", epochs=120, lr=0.02, out="sft")
    command(dpo_tr, **DPO, out="whole")
    assert capsys.readouterr().out.count("is already") == 2
    command(dpo_tr, **DPO | {"rounds": 4}, out="whole")
    assert Path("whole/model-round-3").exists() and json.loads(Path("whole/config.json").read_text())["rounds"] == 4


@pytest.mark.parametrize(
    ("file", "flags", "cause"),
    [
        ("prompts.jsonl", {}, "--data"),
        ("mine.py", {}, "--reward"),
        ("sft/config.json", {}, "--model"),
        ("", {"lr": 1}, "lr"),
    ],
)
def test_a_change_is_still_refused(file, flags, cause):
    if file:
        Path(file).write_text(Path(file).read_text() + "\n")
    with pytest.raises(UserError, match=cause):
        command(dpo_tr, **DPO | flags, out="stopped")


def test_other_starting_weights_are_still_refused():
    Path("sft/model/model.safetensors").write_bytes(Path("whole/model/model.safetensors").read_bytes())
    with pytest.raises(UserError, match="have changed"):
        command(dpo_tr, **DPO, out="stopped")
