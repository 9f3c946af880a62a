"""The rule for outputs, as eval.py and plot.py follow it."""

import json
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import eval as evaluation
import plot
import reward
import test_resume
from forking import forked
from helpers import ROOT, command, interrupt, read_rows, unpack, write_rows
from runtime.log import UserError
from test_format2 import SAMPLE
from test_outputs import SCORED, in_empty_folder, test_an_unrelated_file_and_another_identity_are_refused_or_moved_aside  # noqa: F401
from text.prompts import Sequence


@pytest.fixture(params=[evaluation, plot])
def writer(request):
    data, other = (write_rows(Path(f"{n}.jsonl"), [SCORED | {"prompt": n, "response": n}]) for n in "12")
    graded = {"data": data, "responses": data, "task": "exact"}
    for name in "ab" if request.param is plot else ():
        command(evaluation, **graded, out=name)
    flags, file, changes = {
        evaluation: (graded, "out/rows.jsonl", {"data": other, "responses": other}),
        plot: ({"benchmarks": ["a"]}, "out/results.md", {"benchmarks": ["b"]}),
    }[request.param]
    return lambda **more: command(request.param, **flags | more, out="out"), Path(file), changes


def test_a_live_run_is_drawn_again_with_every_metric_that_it_logs(monkeypatch):
    drawn, rows = (
        [],
        [{"round": n, "replies": 8, "p_think": 0.5, "mixed_share": 1, "mine": n, "p_think/a": 1} for n in (1, 2)],
    )
    monkeypatch.setattr(
        "report.pages.chart", lambda panels, height: drawn.append({p.y: len(p.rows) for p in panels}) or Figure()
    )
    write_rows(Path("run/updates.jsonl"), [{"update": 1, "round": 1, "ranked_rightly": 0.5}])
    for count in (0, 1, 2):
        log = write_rows(Path("run/metrics.jsonl"), rows[:count])
        log.write_text(log.read_text() + '{"round": 3, "p_th')
        command(plot, runs=["run"], out="out")
    assert drawn[-3:] == [{"p_think": 2, "mixed_share": 2, "mine": 2}, {"p_think": 2}, {"ranked_rightly": 1}]
    assert "curves.png" in Path("out/report.md").read_text()


def test_an_evaluation_goes_on_from_its_last_whole_row(trained, tmp_path, monkeypatch):
    test_resume.check_sampling_resumes(evaluation, "rows.jsonl", trained, tmp_path, monkeypatch)


def test_a_report_of_format_1_is_kept_beside_the_new_one():
    unpack("format1")
    write_rows(Path("report/report.md"), ["old"])
    command(plot, runs=["whole"], refresh=True, out="report")
    assert read_rows(Path("report/replaced-1/report.md")) == ["old"] and Path("report/curves.png").exists()


def test_an_evaluation_of_format_2_is_left_alone_and_only_train_sh_remakes_it(capsys):
    unpack("format2")
    command(evaluation, **SAMPLE, task="exact", out="report")
    assert "is already" in capsys.readouterr().out
    command(evaluation, **SAMPLE, task="exact", refresh=True, out="report")
    assert "budgeted" in read_rows(Path("report/rows.jsonl"))[0] and Path("report/replaced-1/rows.jsonl").exists()


def test_refresh_remakes_an_evaluation():
    def grade(response, **flags):
        data = write_rows(Path("in.jsonl"), [SCORED | {"response": response}])
        command(evaluation, **{"data": data, "responses": data, "task": "exact", "out": "out", "refresh": True} | flags)
        return json.loads(Path("out/summary.json").read_text())["score"]

    assert (grade("1"), grade("2")) == (1, 0) and read_rows(Path("out/replaced-1/rows.jsonl"))[0]["reward"] == 1
    with pytest.raises(UserError, match="other contents in --"):
        grade("1", refresh=False)


def test_an_edited_grader_model_or_sampler_is_noticed(hybrid_folder):
    checkout = Path(shutil.copytree(ROOT, "checkout", ignore=shutil.ignore_patterns(".*", "runs", "tests", "docs")))
    flags = ["--model", hybrid_folder, "--data", write_rows(Path("in.jsonl"), [SCORED]), "--task=exact", "--out=out"]

    def evaluate(*more):
        done = forked((checkout / "eval.py").absolute(), *flags, "--max-new-tokens=2", *more)
        return done.stderr if done.returncode else json.loads(Path("out/summary.json").read_text())["score"]

    assert evaluate() == 0
    for name in ("model.py", "ops/draw.py", "graders/exact.py"):
        with open(checkout / name, "a") as file:
            file.write("\ngrade = lambda row, answer: True\n")
    (checkout / "reward.py").write_text((ROOT / "reward.py").read_text().replace('!= "length"', '!= ""'))
    refusal = evaluate()
    assert all(name in refusal for name in ("model.py", "ops/draw.py", "graders/exact.py"))
    assert evaluate("--accept-changes") == 1


def test_a_function_is_called_again_since_it_may_read_anything(trained, monkeypatch):
    Path("mine.py").write_text("f = lambda row, answer: float(open('value').read())")
    data, replies = write_rows(Path("in.jsonl"), [SCORED]), interrupt(monkeypatch, Sequence, "fields", None)
    for value in (1, 7):
        Path("value").write_text(str(value))
        command(reward, reward="mine.py:f", data=data, out="out")
        command(evaluation, model=trained / "sft", task="mine.py:f", data=data, out="graded", max_new_tokens=4)
        assert read_rows(Path("out"))[0]["reward"] == read_rows(Path("graded/rows.jsonl"))[0]["reward"] == value
    assert len(replies) == 1
