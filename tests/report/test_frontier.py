"""Score against think rate: the dial, a random router and an oracle."""

import json

import pytest

import eval as evaluation
import plot
from helpers import command, read_rows
from report.frontier import frontier


def forced(number, logit, direct, think):
    modes = (("direct", direct, 1), ("think", think, 9))
    fields = {"prompt_number": number, "think_logit": logit}
    return [fields | {"asked": mode, "reward": r, "tokens": tokens} for mode, rewards, tokens in modes for r in rewards]


def test_the_frontier_matches_a_case_worked_by_hand():
    rows = forced(1, 3.0, [0, 0], [1, 1]) + forced(2, 1.0, [1, 1], [1, 1])
    rows += forced(3, 1.0, [0, 0], [1, 1]) + forced(4, -2.0, [1, 1], [1, 1])
    curves = frontier(rows)
    assert curves["dial"]["score"][::25] == pytest.approx([0.5, 0.75, 0.875, 1, 1])  # the tie gives half its gain
    assert curves["dial"]["mean_tokens"][::25] == pytest.approx([2, 4, 6, 8, 10])
    kept = {name: list(curves[name]["gain_kept"].values()) for name in ("dial", "random", "oracle")}
    assert kept == {"dial": [0.5, 0.75, 1], "random": [0.25, 0.5, 0.75], "oracle": [0.5, 1, 1]}


def test_the_oracle_gains_nothing_from_luck():
    coins = [[int(bit) for bit in f"{n:04b}"] for n in range(16)]  # every outcome of four fair coins
    curves = frontier([row for n, bits in enumerate(coins) for row in forced(n, 0.0, bits[:2], bits[2:])])
    assert curves["oracle"]["score"] == pytest.approx([0.5] * 101)
    assert curves["oracle"]["gain_kept"]["0.5"] is None


def test_the_frontier_ends_at_the_forced_scores_and_is_drawn_beside_other_runs(trained, tmp_path):
    flags = {"preset": "tiny", "model": trained / "sft", "data": trained / "data/test.jsonl"}
    command(evaluation, **flags, frontier=True, out=tmp_path / "dial")
    command(evaluation, **flags, think_rate=0.5, out=tmp_path / "half")
    rows, summary = read_rows(tmp_path / "dial/rows.jsonl"), json.loads((tmp_path / "dial/summary.json").read_text())
    ends = [sum(row["reward"] for row in rows if row["asked"] == mode) / 120 for mode in ("direct", "think")]
    assert summary["frontier"]["dial"]["score"][::100] == pytest.approx(ends)
    command(evaluation, **flags, frontier=True, responses=tmp_path / "dial/rows.jsonl", out=tmp_path / "again")
    assert json.loads((tmp_path / "again/summary.json").read_text())["frontier"] == summary["frontier"]
    command(plot, runs=[tmp_path / "dial", tmp_path / "half"], out=tmp_path)
    assert "frontier.png" in (tmp_path / "report.md").read_text()
