"""The paper's recipe from end to end, with small files and small models."""

import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT, can_sandbox, command, completion, read_rows, recipe, save_random
from recipes import experiment
from runtime import outputs
from runtime.flags import parse
from runtime.log import UserError


@pytest.mark.skipif(not can_sandbox(), reason="needs bubblewrap")
def test_the_paper_recipe_runs_whole_and_repeats_only_what_changed(hub, server, trained, tmp_path, monkeypatch):
    save_random(tmp_path / "base", max_position_embeddings=512)
    save_random(tmp_path / "judge", "llama", "SequenceClassification", num_labels=1)
    preset = (ROOT / "presets/paper.toml").read_text()
    for old, new in {
        "Qwen/Qwen3-8B": trained / "sft",
        "Qwen/Qwen3-4B-Base": tmp_path / "base",
        "Nexusflow/Athene-RM-8B": tmp_path / "judge",
        "https://api.openai.com/v1": server.url,
        "\n[prepare]": "\n[prepare]\nmax_new_tokens = 24",
        "\n[sft]": "\n[sft]\nepochs = 40\nlr = 1e-2\nswitch = 'bare'",
        "\n[dpo_tr]": "\n[dpo_tr]\nrounds = 2\nprompts_per_round = 6\nmax_new_tokens = 16",
        "\n[sample]": "\n[sample]\nmax_new_tokens = 16",
        "\n[eval]": "\n[eval]\nmax_new_tokens = 16",
    }.items():
        assert old in preset
        preset = preset.replace(old, str(new))
    (tmp_path / "small.toml").write_text(preset)
    server.respond = lambda request: completion(None if "gemini" in str(request) else "[[A>B]]")
    out = tmp_path / "out"
    recipe(preset=tmp_path / "small.toml", out=out)

    alphas = {file.parent.name: json.loads(file.read_text()).get("alpha") for file in out.rglob("config.json")}
    assert alphas == {"model": None, "sft": None, "direct-sft": None, "direct-dpo": 0, "sgt": 1.3} | {
        "alpha0": 0,
        "alpha1.2": 1.2,
        "alpha2": 2,
    }
    assert sum(row["updates"] for row in read_rows(out / "sgt/metrics.jsonl")) > 0
    header, _, *rows = (
        re.split(r" *\| *", line)[1:-1] for line in (out / "report/results.md").read_text().splitlines()
    )
    assert header[1:] == ["test", "arena-hard", "arena-creative", "aime24", "aime25", "olympiadbench", "livecodebench"]
    assert [row[0] for row in rows] == [
        "direct SFT",
        "hybrid SFT",
        "direct DPO",
        "SGT",
        *(f"SGT alpha{a}" for a in (0, 1.2, 2)),
    ]
    assert all(
        [cell[0] == "-" for cell in row[1:]] == [name == "arena-creative" for name in header[1:]] for row in rows
    )
    assert len(read_rows(out / "report/aime24/SGT/rows.jsonl")) == 64
    assert "hidden_tests" not in read_rows(out / "report/livecodebench/SGT/rows.jsonl")[0]
    assert {request["model"] for request in server.requests} == {"gpt-6.1-terra", "gpt-6-luna"}
    assert (
        len(list((out / "report").rglob("*.png"))) == 2 + 2 + 1 + 1 + 4
    )  # domains, comparisons, gap, rounds, heat maps

    written = {file: file.stat().st_mtime_ns for file in out.rglob("*.json")}
    shutil.rmtree(out / "sweep/alpha2")
    (tmp_path / "small.toml").write_text(
        preset.replace('aime25 = { task = "math", k = 64', 'aime25 = { task = "math", k = 2')
    )
    recipe(preset=tmp_path / "small.toml", out=out)
    records = (file for name in ("config.json", "summary.json") for file in out.rglob(name))
    new = {file.parent for file in records if written.get(file) != file.stat().st_mtime_ns}
    models = ("direct-SFT", "hybrid-SFT", "direct-DPO", "SGT", "SGT-alpha0", "SGT-alpha1.2", "SGT-alpha2")
    again = [f"report/{benchmark}/{name}" for benchmark in ("arena-creative", "aime25") for name in models]
    # The model that was trained again gives the same replies, so their evaluation stands.
    remade = {str(folder.relative_to(out)) for folder in new if not folder.name.startswith("replaced")}
    assert remade == {"sweep/alpha2", "sweep/alpha2/model", *again}


@pytest.mark.parametrize(("fault", "cause"), [(404, "404"), (400, "trial request"), (completion(None), "empty answer")])
def test_a_judge_that_is_gone_shows_before_any_training(fault, cause, server, tmp_path, monkeypatch):
    (tmp_path / "mine.toml").write_text(
        (ROOT / "presets/paper.toml").read_text().replace("https://api.openai.com/v1", server.url)
    )
    server.respond = lambda request: fault if request["model"] == "gpt-6.1-terra" else completion("[[A>B]]")
    monkeypatch.setattr("recipes.pipeline.launch", lambda *_: pytest.fail("a recipe ran"))
    monkeypatch.setattr("graders.sandbox.probe", lambda: None)
    with pytest.raises(UserError, match=cause):
        command(experiment, preset=tmp_path / "mine.toml", out=tmp_path)
    assert len(server.requests) == 2 and not {"temperature", "max_tokens"} & server.requests[0].keys()


def test_a_missing_key_shows_before_any_training(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr("graders.sandbox.probe", lambda: None)
    monkeypatch.setattr("recipes.pipeline.launch", lambda *_: pytest.fail("a recipe ran"))
    with pytest.raises(UserError, match="OPENAI_API_KEY"):
        command(experiment, preset="paper", out=tmp_path)


def test_a_switch_that_is_refused_leaves_its_row_out_and_an_edited_grader_gives_new_scores(
    trained, tmp_path, monkeypatch
):
    (tmp_path / "zero.py").write_text("reward = lambda row, answer: 0")
    shared = f'model = "{trained}/sft"\nmax_new_tokens = 32\n'
    preset = (
        f'[prepare]\nsource = "tiny"\nprompts_size = 60\ntest_size = 6\nsft_size = 6\n[eval]\n{shared}task = "exact"\n'
    )
    (tmp_path / "mine.toml").write_text(preset + f'[switch]\n{shared}reward = "{tmp_path}/zero.py:reward"\n')
    out = tmp_path / "out"
    assert recipe(preset=tmp_path / "mine.toml", out=out)[-1].runs[-1].endswith("never-thinking")
    assert (out / "switch/summary.json").exists() and not (out / "switch/model").exists()

    real = outputs.code_of
    monkeypatch.setattr(outputs, "code_of", lambda script: real(script) | {"graders/exact.py": "edited"})
    monkeypatch.setattr("graders.exact.grade", lambda row, answer: True)
    recipe(preset=tmp_path / "mine.toml", out=out)
    assert json.loads((out / "report/never-thinking/summary.json").read_text())["score"] == 1


def test_the_papers_requests_are_announced_before_any_is_sent(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setattr("graders.sandbox.probe", lambda: None)
    monkeypatch.setattr("recipes.setup.probe", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        command(experiment, preset="paper", out=tmp_path)
    assert f"about {2 * (11 * 4200 + 4 * 10 * 1024):,} requests to https://api.openai.com" in capsys.readouterr().out


@pytest.mark.slow
def test_train_sh_runs_every_stage_and_ends_with_the_table(tmp_path):
    short = (ROOT / "presets/tiny.toml").read_text().replace("[sft]", "[sft]\nmax_steps = 150")
    short = short.replace(
        "[switch]", "[switch]\nkeep = 0.95"
    )  # which writes a model however little the toy has learned
    (tmp_path / "short.toml").write_text(short.replace("\nrounds = ", "\nrounds = 1 # "))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path, "SEED": "3"}, "capture_output": True, "text": True}
    result = subprocess.run([ROOT / "train.sh", "short.toml", "my run"], **options)
    assert result.returncode == 0, result.stderr

    out = tmp_path / "my run"
    assert sorted(path.name for path in out.iterdir()) == ["data", "report", "sft", "sgt", "switch"]
    assert (out / "report/domains.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((out / "sgt/config.json").read_text())["seed"] == 3
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines()[-7:])
    assert header[1:] == ["easy", "medium", "hard"]
    assert [row[0] for row in rows] == ["hybrid SFT", "always thinking", "never thinking", "SGT", "switch"]
    assert "/ 100% /" in rows[1][3] and "/ 0% /" in rows[2][3]
    hard = [row for row in read_rows(out / "report/SGT/rows.jsonl") if row["domain"] == "hard"]
    assert rows[3][3].startswith(f"{sum(row['response'] == row['answer'] for row in hard) / len(hard):.2f}")


@pytest.mark.parametrize("preset", [file.stem for file in ROOT.glob("presets/*.toml") if file.stem != "modes"])
def test_a_plan_needs_no_key_and_no_extra_writes_nothing_and_each_of_its_commands_parses(
    preset, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    for name in ("seaborn", "pandas", "openai", "math_verify", "pyarrow"):
        monkeypatch.setitem(sys.modules, name, None)
    command(experiment, preset=preset, plan=True)
    planned = [shlex.split(line)[1:] for line in capsys.readouterr().out.splitlines() if line.startswith("== ")]
    configs = [parse(importlib.import_module(script[:-3]).Config, script[:-3], argv) for script, *argv in planned]
    assert configs[0].out == f"runs/{preset}/data" and planned[-1][0] == "plot.py" and not list(tmp_path.iterdir())


def test_the_papers_plan_has_every_benchmark_at_every_alpha_and_the_users_judge(capsys):
    command(experiment, preset="paper", plan=True, judge="mine", judge_url="http://127.0.0.1:1/v1")
    lines = capsys.readouterr().out.splitlines()
    for benchmark in ("arena-hard", "arena-creative", "aime24", "aime25", "olympiadbench", "livecodebench"):
        for model in ("sgt", "sweep/alpha0", "sweep/alpha1.2", "sweep/alpha2"):
            [line] = (line for line in lines if f"runs/paper/{model} " in line and f"/{benchmark}.jsonl" in line)
            assert ("--judge=mine --url=http://127.0.0.1:1/v1" in line) == benchmark.startswith("arena")


def test_a_copy_of_a_preset_that_lacks_a_package_is_refused_before_its_first_stage(tmp_path, monkeypatch):
    shutil.copyfile(ROOT / "presets/paper.toml", tmp_path / "mine.toml")
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match="needs math-verify"):
        recipe(preset=tmp_path / "mine.toml", out=tmp_path)
