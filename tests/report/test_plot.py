import json
import shutil
import subprocess
import sys
from math import nan
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import plot
from report import figures, pages, saved
from runtime.flags import parse
from runtime.log import UserError

JUDGE = {"task": "judge", "baseline": "direct-DPO"}
CURVE = {"score": [0.25, 0.75], "mean_tokens": [4, 20]}
FRONTIER = {"think_rate": [0, 1], "dial": CURVE, "oracle": CURVE, "random": CURVE}
ODD = "_$\\oops$|<b>\nx"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def result(score, think_rate, interval=None, **fields):
    row = {"score": score, "think_rate": think_rate, "mean_tokens": 4.5}
    return row | ({"intervals": {"score": interval}} if interval else {}) | fields


def save(folder, row=None, **fields):
    Path(folder).mkdir(parents=True)
    summary = (row or result(0.5, 0.25)) | {"by_domain": {"easy": result(1, 0)}} | fields
    Path(folder, "summary.json").write_text(json.dumps(summary))
    return folder


def save_training(folder):
    rounds = {
        "10": result(0.7, 1, [0.6, 0.8], by_domain={"law": result(0.8, 1), "art": result(None, 0.9)}),
        "2": result(0.4, 0.5, [0.3, 0.5], by_domain={"law": result(0.35, 0.4), "art": result(0.5, 0.6)}),
    }
    return save(folder, by_round=rounds, **JUDGE)


def write(name, *rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def command(*flags):
    plot.main(parse(plot.Config, "plot", [*flags, "--out", "out"]))


def made(found):
    return {page.file: page.content for page in found}


def of_runs(*folders):
    return made(pages.of_evaluations(folders, None))


def legend(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def bars(figure):
    return [(bar.get_center()[0], bar.get_height()) for bar in figure.axes[0].patches]


def test_the_table_has_a_row_for_each_run_and_a_column_for_each_domain():
    first = save("hybrid-SFT", by_domain={"easy": result(1, 0.49), "very_hard": result(0.526, 1)})
    assert of_runs(first, save("SGT"))["table.md"].splitlines() == [
        "| accuracy / thinks / tokens | easy             | very_hard         |",
        "| -------------------------- | ---------------- | ----------------- |",
        "| hybrid SFT                 | 1.00 / 49% / 4.5 | 0.53 / 100% / 4.5 |",
        "| SGT                        | 1.00 / 0% / 4.5  |                   |",
    ]


def test_a_judged_table_says_win_rate_and_shows_a_null_as_a_dash():
    folder = save("SGT", by_domain={"law": result(None, 0.8, mean_tokens=None)}, **JUDGE)
    assert of_runs(folder)["table.md"].splitlines()[::2] == [
        "| win rate / thinks / tokens | law         |",
        "| SGT                        | - / 80% / - |",
    ]


def test_results_have_a_row_for_each_model_and_a_column_for_each_benchmark():
    save("AIME24/SGT", result(0.256, 0.39, [0.2, 0.313]))
    save("AIME24/direct-SFT", result(0.166, 0))
    save("Arena-Hard/SGT", result(None, 0.75), **JUDGE)
    command("--benchmarks", "AIME24/SGT", "AIME24/direct-SFT", "Arena-Hard/SGT")
    assert Path("out/results.md").read_text().splitlines() == [
        "| score / think % (score's 95% interval) | AIME24                | Arena-Hard |",
        "| -------------------------------------- | --------------------- | ---------- |",
        "| SGT                                    | 25.6 / 39 (20.0-31.3) | - / 75     |",
        "| direct SFT                             | 16.6 / 0              |            |",
    ]


def test_namesakes_keep_their_own_rows_across_benchmarks():
    folders = tuple(save(f"{seed}/{benchmark}/SGT") for seed in "ab" for benchmark in ("math", "code"))
    rows = made(pages.of_benchmarks(folders, "out"))["results.md"].splitlines()[2:]
    assert [" ".join(row.split()) for row in rows] == [f"| {seed}/SGT | 50.0 / 25 | 50.0 / 25 |" for seed in "ab"]


def test_names_stay_text_in_tables_and_figures():
    runs = of_runs(save(ODD, by_domain={ODD: result(1, 0)}))
    assert runs["table.md"].count(r"| \_\$\\oops\$\|\<b\> x ") == 2
    figure = runs["domains.png"]
    figure.draw_without_rendering()  # as mathtext, \oops would raise
    assert legend(figure) == [figure.axes[0].get_yticklabels()[0].get_text()] == [r"_$\oops$|<b> x"]


def test_domains_are_matched_by_name_and_drawn_in_percent_with_their_intervals():
    save("a", by_domain={"easy": result(0.9, 0.1, [0.8, 0.95]), "hard": result(None, 1)})
    save("b", by_domain={"hard": result(0.2, 0.3), "easy": result(0.6, 0)})
    score, think = of_runs("a", "b")["domains.png"].axes
    assert [text.get_text() for text in score.get_yticklabels()] == ["easy", "hard"]
    assert_allclose([line.get_xdata() for line in score.lines], [[0.9, nan], [0.2, 0.6]])
    assert [line.get_ydata().round().tolist() for line in score.lines] == [[0, 1], [1, 0]]
    assert_allclose([line.get_xdata() for line in think.lines], [[0.1, 1], [0.3, 0]])
    assert_allclose(score.collections[0].get_segments()[0][:, 0], [0.8, 0.95])
    assert [axes.xaxis.get_major_formatter()(0.8) for axes in (score, think)] == ["80%", "80%"]
    assert score.lines[0].get_color() == think.lines[0].get_color() != think.lines[1].get_color()


def test_rounds_are_drawn_in_numerical_order_with_bands():
    figure = made(pages.of_rounds([save_training("alpha1.3")]))["rounds.png"]
    score, think = figure.axes
    assert legend(figure) == ["\N{GREEK SMALL LETTER ALPHA} = 1.3"]
    assert score.get_ylabel() == "Win rate against direct DPO"
    assert_allclose(score.lines[0].get_xydata(), [[2, 0.4], [10, 0.7]])
    assert_allclose(think.lines[0].get_xydata(), [[2, 0.5], [10, 1]])
    assert set(map(tuple, score.collections[0].get_paths()[0].vertices)) == {(2, 0.3), (2, 0.5), (10, 0.6), (10, 0.8)}
    assert [axes.yaxis.get_major_formatter()(0.4) for axes in (score, think)] == ["40%", "40%"]


def test_a_heat_map_of_win_rates_is_centred_on_a_draw():
    figure = made(pages.of_rounds([save_training("run")]))["heatmap-run.png"]
    score, think = (axes.collections[0] for axes in figure.axes[:2])
    assert_allclose(score.get_array().filled(nan), [[35, 80], [50, nan]])
    assert_allclose(think.get_array(), [[40, 100], [60, 90]])
    assert (score.get_clim(), think.get_clim()) == ((20, 80), (0, 100))
    assert [text.get_text() for text in score.axes.get_xticklabels()] == ["2", "10"]


def test_a_gap_pairs_prompts_by_id_or_else_by_conversation():
    chat = {"messages": [{"role": "user", "content": "q"}]}
    write("think", {"id": 0, "prompt": "q", "reward": 1}, chat | {"reward": 0.1}, chat | {"reward": 0.2})
    write("direct", {"prompt": "q", "reward": 0.15}, *({"id": 0, "prompt": "q", "reward": r} for r in (0, 0, 0, 1)))
    assert saved.read_gaps("think", "direct") == [0.75, 0]


def test_gaps_of_binary_rewards_get_a_bar_each():
    figure = figures.gap_histogram([-0.25, 0, 0, 0, 0.25, 0.25, 0.75, 1])
    assert_allclose(bars(figure), [(-0.25, 12.5), (0, 37.5), (0.25, 25), (0.75, 12.5), (1, 12.5)], atol=1e-9)
    assert legend(figure) == ["Thinking loses: 12.5%", "Thinking ties: 37.5%", "Thinking wins: 50.0%"]
    assert_allclose(bars(figures.gap_histogram([0.0, 0.0])), [(0, 100)], atol=1e-9)


def test_no_bin_of_continuous_gaps_mixes_wins_ties_and_losses():
    figure = figures.gap_histogram([-0.001, 0, 0.001, 0.07, 2])
    assert_allclose(bars(figure), [(-0.05, 20), (0, 20), (0.05, 40), (1.95, 20)], atol=1e-9)


def test_the_report_links_this_calls_pictures_and_the_table_is_printed_last(capsys):
    trainings = [save_training(folder) for folder in ("a/run", "b/run", "A run")]
    scored = write("scored", {"id": 1, "reward": 1})
    command("--runs", save("SGT"), "--rounds", *trainings, "--gap", scored, scored)
    files = [
        f"{name}.png" for name in ("domains", "rounds", "heatmap-a-run", "heatmap-b-run", "heatmap-A-run-2", "gap")
    ]
    table, report = Path("out/table.md").read_text(), Path("out/report.md").read_text()
    assert capsys.readouterr().out == "".join(f"out/{file}\n" for file in files) + "\n" + table
    assert table in report and report.count("![") == len(files)
    assert all(f"]({file})" in report and Path("out", file).read_bytes().startswith(b"\x89PNG") for file in files)
    assert all(Path("out", file).with_suffix(".pdf").read_bytes().startswith(b"%PDF") for file in files)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("", "at least one of"),
        ("--runs good good/", "given twice"),
        ("--runs good judged", "win rates with accuracies"),
        ("--runs good --rounds good", "good has no rounds"),
        ("--runs good --benchmarks percent", "between 0 and 1"),
        ("--benchmarks good judged", "win rates with accuracies"),
        ("--benchmarks dial", "dial is from --frontier"),
        ("--runs good good-seed0", "repeats seed 0"),
        ("--runs good good-seed1", "seeds differ in task"),
        ("--runs text", "not a summary"),
        ("--runs empty", "no 'by_domain'"),
        ("--runs good --gap one two", "need the same prompts"),
        ("--gap one unscored", "unscored, line 1: needs a number"),
    ],
)
def test_a_bad_input_is_refused_before_anything_is_written(flags, complaint):
    save("good")
    save("judged", **JUDGE)
    save("good-seed0")
    save("good-seed1", task="math")
    save("dial", frontier=FRONTIER)
    save("percent", score=56.3)
    save("text", score="high")
    save("empty", by_domain={})
    write("one", {"id": 1, "reward": 1})
    write("two", {"id": 2, "reward": 1})
    write("unscored", {"id": 1})
    with pytest.raises(UserError, match=complaint):
        command(*flags.split())
    assert not Path("out").exists()


def test_rewards_are_shown_as_they_are_in_every_table_and_figure():
    part = result(-2.5, 0.25, [-3, -2], format_error_rate=0.5)
    whole = part | {"by_domain": {"law": part}}
    for folder in "linear-0/think", "linear-1/think":
        save(folder, part, by_domain=whole["by_domain"], by_round={"0": whole, "1": whole}, task="a/reward-model")
    write("linear-0/think/rows.jsonl", {"prompt": "q", "reward": -2.5, "mode": "think", "tokens": 4})
    save("dial", frontier=FRONTIER, task="a/reward-model")
    one, both = ["linear-0/think"], ["linear-0/think", "linear-1/think"]
    found = of_runs(*one, "dial") | made([*pages.of_benchmarks(one, "."), *pages.of_modes(both), *pages.of_rounds(one)])
    assert "| -2.5 / 25 (-3 to -2) " in found["results.md"] and "| -2.5 / 50.0 " in found["modes.md"]
    assert "| -2.50 / 25% " in found["table.md"] and "| -2.5 " in found["comparison.md"]
    assert "& -2.5 &" in found["comparison.tex"]
    assert found["heatmap-think.png"].axes[0].collections[0].get_array().tolist() == [[-2.5, -2.5]]
    for name in "domains", "frontier", "comparison", "merges", "rounds":
        axes = found[f"{name}.png"].axes[0]
        axis, column = (axes.xaxis, 0) if name == "domains" else (axes.yaxis, 1)
        assert set(axes.lines[-1].get_xydata()[:, column]) == {-2.5} and axis.get_label_text() == "Mean reward"
        assert axis.get_view_interval()[0] < -2.5 and not any("%" in tick.get_text() for tick in axis.get_ticklabels())


def test_seeds_are_one_line_or_row_whose_interval_spans_theirs():
    for seed, part in enumerate([result(0.2, 0, [0.1, 0.3]), result(0.6, 0.5, [0.4, 0.7])]):
        whole = part | {"by_domain": {"law": part}}
        save(f"seed{seed}/alpha1.3", by_domain=whole["by_domain"], by_round={"0": whole, "1": whole})
    folders = ["seed0/alpha1.3", "seed1/alpha1.3", shutil.copytree("seed0/alpha1.3", "seed0/alpha2")]
    found = of_runs(*folders) | made(pages.of_rounds(folders))
    assert found["table.md"].splitlines()[2:] == [
        "| alpha1.3                   | 0.40 / 25% / 4.5 |",
        "| alpha2                     | 0.20 / 0% / 4.5  |",
    ]
    names = [f"\N{GREEK SMALL LETTER ALPHA} = {alpha}" for alpha in (1.3, 2)]
    assert legend(found["rounds.png"]) == legend(found["domains.png"]) == names
    by_round, by_domain = found["rounds.png"].axes[0], found["domains.png"].axes[0]
    assert_allclose([line.get_ydata() for line in by_round.lines], [[0.4, 0.4], [0.2, 0.2]])
    assert_allclose([line.get_xdata() for line in by_domain.lines], [[0.4], [0.2]])
    assert set(by_round.collections[0].get_paths()[0].vertices[:, 1]) == {0.1, 0.7}
    assert_allclose(by_domain.collections[0].get_segments()[0][:, 0], [0.1, 0.7])


def test_a_frontier_is_a_curve_and_another_run_a_point_by_think_rate_and_by_tokens():
    figure = of_runs(save("SGT", frontier=FRONTIER), save("switch"))["frontier.png"]
    assert legend(figure) == ["SGT, dialled", "oracle router", "random router", "switch"]
    by_rate, by_tokens = ([line.get_xydata().tolist() for line in axes.lines[::3]] for axes in figure.axes)
    assert by_rate == [[[0, 0.25], [1, 0.75]], [[0.25, 0.5]]] and by_tokens == [[[4, 0.25], [20, 0.75]], [[4.5, 0.5]]]


def without_the_extra(script, *flags, then="pass"):
    """Run a command where the three packages cannot be imported."""
    code = "import runpy, sys; sys.modules.update(pandas=None, seaborn=None, matplotlib=None);"
    code += f"import {script}; {then}; runpy.run_module('{script}', run_name='__main__')"
    argv = [sys.executable, "-c", code, *flags, "--out", Path("out").resolve()]
    return subprocess.run(argv, cwd=Path(plot.__file__).parent, capture_output=True, text=True)


def test_without_the_extra_plot_says_what_to_install_and_writes_nothing():
    done = without_the_extra("plot", "--runs", Path(save("SGT")).resolve())
    assert (done.returncode, done.stderr) == (1, "error: plot.py needs seaborn: pip install seaborn\n")
    assert not Path("out").exists()


def test_without_the_extra_eval_runs_and_switch_loads():
    rows = Path(write("rows", {"prompt": "q", "answer": "1", "response": "1"})).resolve()
    done = without_the_extra("eval", "--responses", rows, "--data", rows, "--task", "exact", then="import switch")
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("out/summary.json").read_text())["intervals"]["score"] == [1, 1]


def test_plot_does_not_load_torch():
    code = "import sys, plot, report.pages; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=Path(plot.__file__).parent, check=True)
