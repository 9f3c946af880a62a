"""What commit 4be14a5 stored still opens. format2.tar.gz holds work that it finished, and work that it stopped."""

from pathlib import Path

import pytest

import dpo_tr
import sample
import sft
from helpers import command, interrupt, read_rows, unpack
from test_format1 import assert_same_model
from text.prompts import Sequence

DPO = {"model": "hybrid", "data": "prompts.jsonl", "reward": "mine.py:right", "rounds": 3, "prompts_per_round": 4}
DPO |= {"pairs_per_update": 2, "lr": 1e-3, "max_new_tokens": 8}
SFT = {"model": "base", "data": "sft.jsonl", "epochs": 4, "lr": 0.01}
SAMPLE = {"model": "hybrid", "data": "many.jsonl", "max_new_tokens": 8, "dtype": "fp32"}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack("format2")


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


def test_finished_work_is_left_alone(capsys):
    command(sft, **SFT, out="sft-whole")
    command(dpo_tr, **DPO, out="whole")
    assert capsys.readouterr().out.count("is already") == 2
