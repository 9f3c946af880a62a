"""Flags, presets, errors and train.sh."""

import importlib
from pathlib import Path

import pytest

import dpo_tr
from forking import forked
from runtime.flags import parse, preset_flags
from runtime.log import UserError
from training.run import default_folder


def test_flags_override_the_preset_which_overrides_the_papers_defaults(tmp_path):
    (tmp_path / "mine.toml").write_text(
        "\ufeff[dpo_tr]\r\nmodel = 'm'\r\ndata = 'd'\r\nlr = 0.5\r\nk = 8\r\nactivation_checkpointing = false"
    )
    parsed = parse(dpo_tr.Config, "dpo_tr", ["--k", "6", "--preset", str(tmp_path / "mine.toml")])
    assert (parsed.k, parsed.lr, parsed.activation_checkpointing, parsed.alpha, parsed.beta) == (
        6,
        0.5,
        False,
        1.3,
        0.1,
    )


def test_a_table_inside_a_commands_applies_only_with_its_flag():
    rates = [parse(dpo_tr.Config, "dpo_tr", argv).lr for argv in ([], ["--balanced"], ["--lr=1", "--balanced"])]
    assert rates == [3e-4, 1e-4, 1]


def test_a_real_model_never_gets_the_toy_learning_rate(capsys):
    assert parse(dpo_tr.Config, "dpo_tr", ["--model", "m", "--data", "d"]).lr == 1e-6
    assert not capsys.readouterr().out
    assert parse(dpo_tr.Config, "dpo_tr", []).preset == "tiny"
    assert "tiny preset" in capsys.readouterr().out


@pytest.mark.parametrize("preset", ["tiny", "smol", "1gpu"])
@pytest.mark.parametrize("name", ["prepare", "sft", "dpo_tr", "sample"])
def test_every_preset_sets_up_every_stage(preset, name):
    parsed = parse(importlib.import_module(name).Config, name, ["--preset", preset])
    assert preset in str(vars(parsed) | {"preset": None})


def test_the_paper_preset_names_the_papers_models_and_keeps_its_settings():
    parsed = {
        name: parse(importlib.import_module(name).Config, name, ["--preset", "paper"]) for name in ("sft", "dpo_tr")
    }
    assert (parsed["sft"].model, parsed["sft"].epochs) == ("Qwen/Qwen3-4B-Base", 2)
    names = ("reward", "alpha", "beta", "k", "temperature", "rounds", "prompts_per_round", "max_new_tokens")
    assert [getattr(parsed["dpo_tr"], name) for name in names] == [
        "Nexusflow/Athene-RM-8B",
        1.3,
        0.1,
        4,
        0.7,
        9,
        4400,
        16384,
    ]


def test_a_misspelt_table_in_a_preset_is_not_ignored(tmp_path):
    (tmp_path / "mine.toml").write_text("[dpo]\nlr = 1")
    with pytest.raises(UserError, match="'dpo' is not a command"):
        preset_flags(str(tmp_path / "mine.toml"), "dpo_tr")


def test_a_base_model_and_its_sft_run_share_a_default_folder():
    assert (
        default_folder(None, "Qwen/Qwen3-4B")
        == default_folder(None, "runs/Qwen-Qwen3-4B/sft")
        == Path("runs/Qwen-Qwen3-4B")
    )


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["sft.py", "--model=m", "--data=missing.jsonl"], "missing.jsonl"),
        (["dpo_tr.py", "--k=1"], "--k"),
        (["reward.py", "--data=a", "--out=b", "--colour=red"], "--colour"),
        (["sample.py", "--model=nowhere", "--prompt=hi"], "nowhere: no such folder"),
    ],
)
def test_a_mistake_ends_in_one_line_and_writes_nothing(args, cause, tmp_path):
    result = forked(*args, cwd=tmp_path)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and cause in line
    assert not list(tmp_path.iterdir())
