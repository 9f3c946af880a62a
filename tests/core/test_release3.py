"""What commit 1ce04aa, release 0.3, stored still opens. release3.tar.gz holds work that it finished or stopped."""

from pathlib import Path

import pytest

import dpo_tr
import sample
import sft
from helpers import command, interrupt, read_rows, unpack
from test_format1 import assert_same_model
from test_format2 import DPO, SAMPLE, SFT
from text.prompts import Sequence


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack("release3")


def test_stopped_training_ends_as_it_would_have(monkeypatch):
    replies = interrupt(monkeypatch, Sequence, "fields", None)
    monkeypatch.setattr("training.variants.always_thinks", lambda _: False)  # so that only rollouts are sampled
    command(dpo_tr, **DPO, balanced=True, think_rate=0.5, out="stopped")
    command(sft, **SFT, out="sft-stopped")
    assert len(replies) == 16  # the last round's alone
    assert_same_model("stopped", "whole")
    assert_same_model("sft-stopped", "sft-whole")


def test_stopped_sampling_keeps_its_replies(monkeypatch):
    replies = interrupt(monkeypatch, Sequence, "fields", None)
    command(sample, **SAMPLE, out="replies.jsonl")
    assert (len(replies), len(read_rows(Path("replies.jsonl")))) == (20 - 15, 20)
