"""A table over seeds, training curves, and the one command that compares the methods."""

import json
import random
import shutil
from pathlib import Path

import pytest

import eval as evaluate
import plot
from helpers import ROOT, command, read_rows, recipe, write_rows
from report import comparison, pages, saved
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
    expected = {"score": 7 / 8, "think_rate": 3 / 8, "mean_tokens": 10}
    expected |= {"score_difference": -1 / 8, "tokens_difference": -10}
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


def test_the_router_by_length_thinks_on_the_longest_prompts_until_it_has_spent_as_much(tmp_path):
    prompts = ["bb", "dddd", "a", "ccc"]
    always = evaluation(tmp_path / "always", [1, 1, 1, 0], [1] * 4, "think", prompts)
    never = evaluation(tmp_path / "never", [0, 0, 1, 1], [0] * 4, "direct", prompts)
    budget = evaluation(tmp_path / "budget", [1, 0, 1, 0], [1] * 4, "think", prompts)
    ours = [
        evaluation(tmp_path / f"seed{seed}/ours", [1, 1, 1, 1], thinks, prompts=prompts)
        for seed, thinks in enumerate([[1, 0, 0, 0], [1, 1, 0, 0]])
    ]
    found = results(always, never, budget, *ours)
    # Ours thinks on 1.5 prompts. For that the router gains 1 on dddd, and loses 1 on ccc half of the time.
    assert found["ours"]["over_length"][0] == pytest.approx(1 - (2 + 1 - 0.5) / 4)
    leads = [found["budget"][lead][0] for lead in ("at_rate", "at_tokens", "over_length")]
    assert leads == pytest.approx([2 / 4 - 3 / 4] * 3) and "over_length" not in found["always"]


def test_a_thinking_budget_is_met_at_the_same_tokens(tmp_path):
    always = evaluation(tmp_path / "always", [1, 1, 1, 1], [1] * 4, "think")
    never = evaluation(tmp_path / "never", [0, 0, 0, 1], [0] * 4, "direct")
    budget = evaluation(tmp_path / "budget", [1, 1, 0, 1], [1] * 4, "think")
    rows = [row | {"tokens": 12, "budgeted": True} for row in read_rows(tmp_path / "budget/rows.jsonl")]
    write_rows(tmp_path / "budget/rows.jsonl", rows)
    ours = evaluation(tmp_path / "ours", [1, 1, 1, 1], [1, 0, 0, 0])  # 8 tokens: half way from never to the budget
    assert results(always, never, budget, ours)["ours"]["over_budget"][0] == pytest.approx(1 - (1 / 4 + 3 / 4) / 2)


def test_the_router_by_length_weighs_verdicts_as_the_score_does(tmp_path):
    always = evaluation(tmp_path / "always", [1, 0], [1, 1], "think")
    never = evaluation(tmp_path / "never", [0, 0], [0, 0], "direct")
    rows = read_rows(tmp_path / "always/rows.jsonl")
    write_rows(tmp_path / "always/rows.jsonl", [rows[0] | {"judge_weight": 3}, rows[1]])
    same = shutil.copytree(always, f"{always}-again")
    found = results(always, never, same)["always-again"]
    assert (found["score"][0], found["over_length"][0]) == pytest.approx((3 / 4, 0))


def test_a_run_with_no_verdicts_has_no_row_and_unknown_tokens_are_a_dash(tmp_path):
    ungraded, graded = evaluation(tmp_path / "a", [None], [0]), evaluation(tmp_path / "b", [1], [0])
    write_rows(tmp_path / "b/rows.jsonl", [row | {"tokens": None} for row in read_rows(tmp_path / "b/rows.jsonl")])
    command(plot, runs=[ungraded], out=tmp_path / "none")
    command(plot, runs=[ungraded, graded], out=tmp_path / "out")
    assert (tmp_path / "out/comparison.md").read_text().splitlines()[2:] == ["| b   | 100.0    | 0          | -      |"]


def record(file, model, rounds=None, **settings):
    """As a command keeps its settings. The checksums of its inputs differ from seed to seed."""
    identity = settings | {"model": f"checksum of {model}", "data": f"checksum for {file}"}
    write_rows(file, [{"model": str(model), "record": {"identity": identity, "rounds": rounds}}])


@pytest.mark.parametrize("model", ["sgt", "sgt/model", "switch"])
@pytest.mark.parametrize("change", [{}, {"temperature": 1}, {"alpha": 2}, {"rounds": 9}, {"lr": 1}])
def test_seeds_are_pooled_only_if_their_evaluation_and_training_agree(model, change, tmp_path):
    folders = []
    for seed, changed in enumerate([{}, change]):
        run, given = tmp_path / f"seed{seed}", {"temperature": 0.7, "alpha": 1.3, "rounds": 5, "lr": 0.1} | changed
        record(run / "sft/config.json", "an/original", seed=seed, lr=given["lr"])
        record(run / "sgt/config.json", run / "sft", given["rounds"], seed=seed, alpha=given["alpha"])
        write_rows(run / "sgt/model/config.json", [{"hidden_size": 8}])
        record(run / "switch/.sgt/switch/record.json", run / "sgt", seed=seed)
        record(run / "ours/.sgt/eval/record.json", run / model, seed=seed, temperature=given["temperature"])
        folders.append(evaluation(run / "ours", [1], [0]))
    if change:
        with pytest.raises(UserError, match=f"named as seeds, but differ in {next(iter(change))}:"):
            command(plot, runs=folders, out=tmp_path / "out")
        shutil.rmtree(tmp_path / "seed1/ours/.sgt")  # with no record, there is nothing to tell them apart by
    assert saved.methods_of(folders) == {"ours": folders}


def test_the_records_that_eval_writes_tell_seeds_from_other_settings(hybrid_folder, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", [{"prompt": "Q", "answer": "1"}])
    folders = [str(tmp_path / f"seed{seed}/ours") for seed in range(3)]
    for seed, tokens in enumerate([2, 2, 3]):
        flags = {"model": hybrid_folder, "data": data, "task": "exact", "max_new_tokens": tokens}
        command(evaluate, **flags, seed=seed, out=folders[seed])
    assert saved.methods_of(folders[:2]) == {"ours": folders[:2]}
    with pytest.raises(UserError, match="differ in max_new_tokens:"):
        saved.methods_of(folders)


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
    write_rows(
        tmp_path / "a/metrics.jsonl", [{"round": 1, "reward": 0.5, "kl": None}, {"round": 2, "reward": 0.7, "kl": 3}]
    )
    write_rows(tmp_path / "b/metrics.jsonl", [{"round": 1, "reward": 0.1}])
    write_rows(tmp_path / "sft/metrics.jsonl", [{"step": 1, "loss": 2.0}])
    folders = [str(tmp_path / name) for name in ("a", "b", "sft")]
    figure = next(pages.of_training(folders[:2])).content
    drawn = {axes.get_ylabel(): [line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes}
    assert drawn == {"Reward": [[[1, 0.5], [2, 0.7]], [[1, 0.1]]], "KL": [[[2, 3]]]}
    command(plot, runs=folders, out=tmp_path / "out")
    assert {path.name for path in tmp_path.glob("out/*.png")} == {"curves.png", "sft-curves.png"}


@pytest.mark.slow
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
        "prompts_per_round = 192": "prompts_per_round = 48",
        "prompts_per_round = 64": "prompts_per_round = 16",
        "lr = 2e-3": "lr = 1e-4",
    }.items():
        assert old in preset
        preset = preset.replace(old, new)
    (tmp_path / "small.toml").write_text(preset)
    flags = {"compare": True, "seeds": [3, 4], "alphas": [2], "budgets": [3]}
    recipe(preset=tmp_path / "small.toml", **flags, out=tmp_path)

    table = Path(tmp_path, "report/comparison.md").read_text()
    methods = ["DPO-tr, paper's loss", "DPO-tr, anchored loss", "DPO-tr, paper's loss, balanced"]
    methods += ["DPO-tr, anchored loss, free", "DPO-tr, think rate 0.5", "AdaptThink", "switch"]
    rows = [line.split("|")[1].strip() for line in table.splitlines()[2:13]]
    assert rows == ["always thinking", "never thinking", "budget 3", "random router", *methods]
    assert "over a thinking budget" in table and (tmp_path / "report/rounds.pdf").exists()
    assert (tmp_path / "report/comparison.png").exists() and (tmp_path / "report/direct/comparison.md").exists()
    costs = dict([cell.strip() for cell in line.split("|")[1:3]] for line in capfd.readouterr().out.splitlines()[-8:])
    switch = len(read_rows(tmp_path / "seed3/switch/samples.jsonl"))
    assert (costs["alpha2"], costs["switch"]) == ("192", f"{switch:,}")
