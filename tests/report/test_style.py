"""Style control against Arena-Hard's own counts, and against games simulated from known strengths."""

import math

import numpy as np
import pytest

from helpers import read_rows
from report.style import controlled, features


def reply(number, reward, style=(100, 0, 0, 0), weight=1):
    row = {"prompt_number": number, "reward": reward, "judge_weight": weight}
    return row | {"style": list(style), "baseline_style": [100, 0, 0, 0]}


def simulated(count, strength, length_bias=0, bold_bias=0):
    """Replies that are mostly longer and bolder than the baseline's, each in two Bradley-Terry games."""
    rng, rows = np.random.default_rng(1), []
    for number in range(count):
        length = 100 * rng.lognormal(0.5, 0.6)
        bold = rng.poisson(length / 100)
        logit = strength + length_bias * (length - 100) / (length + 100) + bold_bias * bold / (length + bold)
        rows.append(reply(number, rng.binomial(2, 1 / (1 + math.exp(-logit))) / 2, (length, 0, 0, bold)))
    return rows


def test_markdown_is_counted_outside_code_blocks():
    text = "# One\n### Two\n#no\n1. **a** and __b__\n  - c\n* d\n-e\n```\n# comment\n- **f**\n```"
    assert features(text)[1:] == [2, 3, 2]
    assert features("") == [0, 0, 0, 0]


def test_length_counts_words_and_scripts_without_spaces():
    assert features("It is 12345, I think.")[0] == 8 and features("今天下雨")[0] == 4


def test_features_match_those_that_arena_hard_published(public_data):
    for row in read_rows(public_data / "arena_hard_v2_answers_22.jsonl"):
        length, *markdown = features(row["messages"][-1]["content"]["answer"])
        published = row["metadata"]
        assert markdown == [sum(published[f"{kind}_count"].values()) for kind in ("header", "list", "bold")]
        assert length == pytest.approx(published["token_len"], rel=0.4)


@pytest.mark.parametrize(("rate", "bias"), [(0.5, {"length_bias": 4}), (0.3, {"bold_bias": 80})])
def test_a_judges_taste_for_length_or_bold_is_taken_out(rate, bias):
    rows = simulated(4000, math.log(rate / (1 - rate)), **bias)
    score, (low, high) = controlled(rows)
    assert np.mean([row["reward"] for row in rows]) > rate + 0.15
    assert score == pytest.approx(rate, abs=0.03) and low < rate < high


@pytest.mark.parametrize("style", [(100, 0, 0, 0), (300, 1, 2, 3), (0, 0, 0, 0)])
def test_with_one_style_it_is_the_weighted_win_rate(style):
    rows = [reply(number, number % 2, style, weight=3 if number % 2 else 1) for number in range(200)]
    assert controlled(rows)[0] == pytest.approx(3 / 4, abs=1e-3)


def test_the_interval_is_the_binomial_one_however_many_replies_a_prompt_has():
    rows = [reply(number, number % 2) for number in range(400)]
    margin = 1.96 * math.sqrt(0.25 / 400)
    score, interval = controlled(rows + 9 * rows[1::2])
    assert score == pytest.approx(0.5) and interval == pytest.approx([0.5 - margin, 0.5 + margin], abs=0.006)
    assert controlled(rows) == controlled(rows)


def test_separable_outcomes_stay_finite():
    always, (low, high) = controlled([reply(number, 1, (50 + number, 0, 0, 0)) for number in range(100)])
    assert 0.99 < low <= always <= high < 1
    longer_wins = [reply(length, float(length > 100), (length, 0, 0, 0)) for length in (25, 50, 200, 400)]
    assert controlled(longer_wins)[0] == pytest.approx(0.5)


def test_replies_without_a_verdict_are_left_out():
    missing = [reply(9, None, weight=0)]
    assert controlled(missing) == (None, None)
    assert controlled([reply(0, 0.5), *missing]) == (0.5, [0.5, 0.5])
