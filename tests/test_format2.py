"""What commit 4be14a5 stored still opens. format2.tar.gz holds work that it finished, and work that it stopped."""

import tarfile
from pathlib import Path

import pytest

import dpo_tr
import eval as evaluation
import merge
import sample
import sft
import switch
from helpers import ROOT, command, interrupt, read_rows
from runtime.log import UserError
from test_format1 import assert_same_model
from text.prompts import Sequence

DPO = {"model": "hybrid", "data": "prompts.jsonl", "reward": "mine.py:right", "rounds": 3, "prompts_per_round": 4}
DPO |= {"pairs_per_update": 2, "lr": 1e-3, "max_new_tokens": 8}
SFT = {"model": "base", "data": "sft.jsonl", "epochs": 4, "lr": 0.01}
SAMPLE = {"model": "hybrid", "data": "many.jsonl", "max_new_tokens": 8, "dtype": "fp32"}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(ROOT / "tests/format2.tar.gz") as archive:
        archive.extractall(filter="data")


@pytest.mark.parametrize("overwrite", [False, True])
def test_stopped_training_ends_as_it_would_have(overwrite, monkeypatch):
    replies = interrupt(monkeypatch, Sequence, "fields", None)
    command(dpo_tr, **DPO, overwrite=overwrite, out="stopped")
    command(sft, **SFT, overwrite=overwrite, out="sft-stopped")
    assert len(replies) == 16  # the last round's alone
    assert_same_model("stopped", "whole")
    assert_same_model("sft-stopped", "sft-whole")


def test_stopped_sampling_keeps_its_replies(monkeypatch):
    replies = interrupt(monkeypatch, Sequence, "fields", None)
    command(sample, **SAMPLE, out="replies.jsonl")
    assert (len(replies), len(read_rows(Path("replies.jsonl")))) == (20 - 15, 20)
    with pytest.raises(UserError, match="no model was written"):  # as no reply is right
        command(switch, **SAMPLE, reward="exact", out="switch")
    assert len(replies) == 5 + (60 - 50) + 128  # and the invented prompts
    rows = read_rows(Path("switch/samples.jsonl"))
    assert [row["asked"] for row in rows] == ["think", "direct", "direct"] * 20
    for row in rows:
        [again] = sample.load("hybrid", "fp32").generate([row["prompt"]], "direct", max_new_tokens=1)
        assert row["think_logit"] == pytest.approx(again["think_logit"], abs=1e-4)


def test_finished_work_is_left_alone_and_only_train_sh_remakes_an_evaluation(capsys):
    command(sft, **SFT, out="sft-whole")
    command(dpo_tr, **DPO, out="whole")
    command(merge, models=["hybrid", "whole"], out="merged")
    command(evaluation, **SAMPLE, task="exact", out="report")
    assert capsys.readouterr().out.count("is already") == 4
    command(evaluation, **SAMPLE, task="exact", refresh=True, out="report")
    assert "budgeted" in read_rows(Path("report/rows.jsonl"))[0] and Path("report/replaced-1/rows.jsonl").exists()
