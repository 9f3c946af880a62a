"""A table over seeds, training curves, and the one command that compares the methods."""

import json
import random
from pathlib import Path

import pytest

import plot
from helpers import ROOT, command, read_rows, recipe, write_rows
from report import comparison
from report.summary import all_tokens
from report.tables import latex
from runtime.log import UserError


def evaluation(folder, rewards, thinks, asked=None, prompts=None):
    """A thinking reply has 20 tokens, and a direct one 4."""
    rows = [
        {"prompt": f"Q{prompt}", "prompt_number": number, "reward": reward, "asked": asked, "opening_tokens": 0}
        | ({"mode": "think", "tokens": 20} if think else {"mode": "direct", "tokens": 4})
        for number, (prompt, reward, think) in enumerate(zip(prompts or range(999), rewards, thinks, strict=False))
    ]
    write_rows(folder / "rows.jsonl", rows)
    part = {"score": 0.5, "think_rate": 0.5, "mean_tokens": 1}
    (folder / "summary.json").write_text(json.dumps(part | {"by_domain": {"all": part}}))
    return str(folder)


def results(*folders):
    methods = comparison.read_methods(list(folders))
    return comparison.by_part(methods, next(iter(methods)))["all"]


def test_seeds_are_grouped_and_every_figure_matches_a_count_by_hand(tmp_path):
    folders = []
    for run, router in ("a", [1, 1, 0, 0]), ("a-seed1", [1, 0, 0, 0]):
        folders.append(evaluation(tmp_path / run / "always", [1, 1, 1, 1], [1] * 4, "think"))
        folders.append(evaluation(tmp_path / run / "never", [0, 0, 1, 1], [0] * 4, "direct"))
        folders.append(evaluation(tmp_path / run / "ours", [1, router[1], 1, 1], router))
    found = results(*folders)
    assert list(found) == ["always", "never", "random-router", "ours"]
    lead = 7 / 8 - (0.5 + 3 / 8 * 0.5)
    expected = {"score": 7 / 8, "thinks": 3 / 8, "tokens": 10, "score_difference": -1 / 8, "tokens_difference": -10}
    expected |= {"at_rate": lead, "at_tokens": lead, "over_length": 0}  # equal lengths go in the order of their text
    assert {name: values[0] for name, values in found["ours"].items()} == pytest.approx(expected)

    command(plot, runs=folders, against="never", out=tmp_path / "out")
    assert "accuracy less never" in (tmp_path / "out/comparison.md").read_text()
    assert r"always & 100.0 & 100 & 20.0 \\" in (tmp_path / "out/comparison.tex").read_text()
    with pytest.raises(UserError, match="always, never, ours"):
        command(plot, runs=folders, against="theirs", out=tmp_path / "other")


def test_a_difference_is_paired_by_prompt_in_any_order_and_seeds_widen_an_interval(tmp_path):
    rng = random.Random(0)
    rewards, numbers = [rng.random() for _ in range(400)], list(range(400))
    first = evaluation(tmp_path / "first", rewards, [0] * 400)
    second = evaluation(tmp_path / "second", [r + 0.01 for r in rewards[::-1]], [0] * 400, prompts=numbers[::-1])
    found = results(first, second)["second"]
    assert found["score_difference"] == pytest.approx([0.01] * 3)
    assert found["score"][2] - found["score"][1] == pytest.approx(2 * 1.96 / (12 * 400) ** 0.5, rel=0.12)

    seeds = [evaluation(tmp_path / f"seed{n}/x", [r + n for r in rewards], [0] * 400) for n in range(3)]
    _, low, high = results(*seeds)["x"]["score"]
    assert high - low > 1


def test_scores_on_different_tasks_are_not_subtracted(tmp_path, capsys):
    folders = [evaluation(tmp_path / name, [1, 0], [0, 0]) for name in "ab"]
    summary = tmp_path / "b/summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"task": "math"}))
    command(plot, runs=folders, out=tmp_path / "out")
    assert "differ in their task" in capsys.readouterr().out and not (tmp_path / "out/comparison.md").exists()


def test_latex_shows_names_as_text():
    assert r"{[a\_b]\&\$\textbackslash{}} & 5\% \\" in latex("x", {"[a_b]&$\\": {"c": "5%"}})


def test_a_forced_reply_counts_as_many_tokens_as_the_same_reply_chosen(trained):
    from sample import load

    sampler, rows = load(str(trained / "sft")), []
    for mode in "think", "direct", "auto":
        rows += sampler.generate(["31%7"] * 8, mode, max_new_tokens=32)
    for row in (row for row in rows if not row["format_error"]):
        characters = len(row["thought"] + row["response"])  # a token each, as are two tags, four newlines and the end
        assert all_tokens(row) == characters + 7 and row["tokens"] == all_tokens(row) - row["opening_tokens"]


def test_training_runs_are_drawn_together_and_sft_has_its_own_figure(tmp_path):
    from report import figures, saved

    write_rows(
        tmp_path / "a/metrics.jsonl", [{"round": 1, "reward": 0.5, "kl": None}, {"round": 2, "reward": 0.7, "kl": 3}]
    )
    write_rows(tmp_path / "b/metrics.jsonl", [{"round": 1, "reward": 0.1}])
    write_rows(tmp_path / "sft/metrics.jsonl", [{"step": 1, "loss": 2.0}])
    folders = [str(tmp_path / name) for name in ("a", "b", "sft")]
    figure = figures.curves(saved.read_curves(folders[:2]), "round")
    drawn = {axes.get_title(): [line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes}
    assert drawn == {"reward": [[[1, 0.5], [2, 0.7]], [[1, 0.1]]], "kl": [[[2, 3]], []]}
    command(plot, runs=folders, out=tmp_path / "out")
    assert {path.name for path in tmp_path.glob("out/*.png")} == {"curves.png", "sft-curves.png"}


def test_one_command_compares_every_method_and_gives_its_cost(trained, tmp_path, capfd):
    preset = (ROOT / "presets/tiny.toml").read_text()
    for old, new in {
        '"random"': f'"{trained / "sft"}"',
        "27000": "90",
        "4500": "600",
        "prompts = 200": "prompts = 400",  # as a half-trained toy is hard to fit
        "360": "9",
        "rounds = 50": "rounds = 1",
        "rounds = 150": "rounds = 1",
        "lr = 2e-3": "lr = 1e-4",
    }.items():
        assert old in preset
        preset = preset.replace(old, new)
    (tmp_path / "small.toml").write_text(preset)
    recipe(tmp_path, preset=tmp_path / "small.toml", compare=True, seeds=[3, 4], out=tmp_path)

    rows = [
        line.split("|")[1].strip() for line in Path(tmp_path, "report/comparison.md").read_text().splitlines()[2:10]
    ]
    methods = ["DPO-tr", "DPO-tr balanced, dialled", "AdaptThink", "switch", "DPO-tr, then switch"]
    assert rows == ["always thinking", "never thinking", "random router", *methods]
    assert (tmp_path / "report/comparison.png").exists() and (tmp_path / "report/direct/comparison.md").exists()
    costs = dict([cell.strip() for cell in line.split("|")[1:3]] for line in capfd.readouterr().out.splitlines()[-5:])
    switch = len(read_rows(tmp_path / "seed3/switch/samples.jsonl"))
    assert (costs["sgt"], costs["switch"]) == ("768", f"{switch:,}")
