"""The examples of docs/extending.md, what a fork keeps, and how a run is watched."""

import importlib
import json
import re
import runpy
import shlex
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from torch import nn

import dpo_tr
from forking import forked
from helpers import ROOT, command, interrupt, read_rows, sigterm
from runtime.flags import flags_of, parse
from runtime.log import Stopped, UserError
from training.rounds import Round


def fork(name, diff):
    """A copy of dpo_tr.py with these edits, each of which must fit at exactly one place."""
    text = (ROOT / "dpo_tr.py").read_text()
    for hunk in diff.split("@@\n"):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(name).write_text(text)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The folder in which the page's examples have run, and each trainer's module and flags."""
    folder, ran = tmp_path_factory.mktemp("page"), {}
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs/extending.md").read_text()):
            if language == "python":
                Path(text.split()[1]).write_text(text)
            elif language == "diff":
                fork(text.split()[1], text.partition("\n")[2])
            for _, script, *argv in map(
                shlex.split, text.replace("\\\n", "").splitlines() if language == "bash" else ()
            ):
                importlib.invalidate_caches()
                if argv:
                    ran[script] = module, _ = importlib.import_module(script.removesuffix(".py")), argv
                    module.main(parse(module.Config, module.__name__, argv))
                else:
                    runpy.run_path(script)
    return folder, ran


def weights(folder):
    return Path(folder, "model/model.safetensors").read_bytes()


def test_your_own_data_and_reward_are_trained_on(page):
    rewards = {row["reward"] for row in read_rows(page[0] / "runs/mine/sgt/samples/round-1.jsonl")}
    assert rewards & {1 - 3 / 100, 1 - 4 / 100}


def test_the_normalised_loss_divides_the_log_ratios_and_not_the_price(page):
    given = ([[8.0, -3]], [[1.3, 0]], [[4, 3]], [1.0])
    loss = page[1]["normalised.py"][0].dpo_tr_loss(*map(torch.tensor, given), 0.1)
    assert loss.item() == pytest.approx(0.1839, abs=1e-4)  # -log sigmoid(0.1 * (2 + 1) + 1.3)


@pytest.mark.parametrize("script", ["normalised.py", "refreshed.py"])
@pytest.mark.parametrize("place", ["losses", "pair_metrics"])
def test_each_fork_differs_from_the_paper_and_resumes_bit_for_bit(script, place, page, tmp_path, monkeypatch):
    monkeypatch.chdir(page[0])
    module, argv = page[1][script]
    whole, config = (parse(module.Config, module.__name__, words) for words in (argv, [*argv, f"--out={tmp_path}/run"]))
    updates = [row["updates"] for row in read_rows(Path(whole.out, "metrics.jsonl"))]
    interrupt(monkeypatch, module, place, sum(updates[:2]) + 1 if place == "losses" else 2, sigterm)
    with pytest.raises(Stopped):
        module.main(config)
    module.main(config)
    assert weights(config.out) == weights(whole.out)
    lines = read_rows(Path(config.out, "updates.jsonl"))
    assert lines == read_rows(Path(whole.out, "updates.jsonl")) and len(lines) == sum(updates)
    dpo_tr.main(parse(dpo_tr.Config, "dpo_tr", [*argv, f"--out={tmp_path}/paper"]))
    assert weights(tmp_path / "paper") != weights(whole.out)


def test_a_refreshed_reference_goes_on_with_another_number_of_ranks_and_is_refused_with_lora(page, tmp_path):
    module, argv = page[1]["refreshed.py"]
    result = forked(page[0] / "refreshed.py", *argv, "--rounds=2", f"--out={tmp_path}/run", ranks=2, cwd=page[0])
    assert result.returncode == 0, result.stderr
    with chdir(page[0]):
        module.main(parse(module.Config, "refreshed", [*argv, f"--out={tmp_path}/run"]))
        with pytest.raises(UserError, match="cannot keep 'reference'"):
            module.main(parse(module.Config, "refreshed", [*argv, "--lora=2", f"--out={tmp_path}/lora"]))
    ours, whole = (read_rows(run / "metrics.jsonl")[-1] for run in (tmp_path / "run", page[0] / "runs/mine/refreshed"))
    assert ours["kl"] == pytest.approx(whole["kl"], rel=0.05)


@pytest.fixture
def flags(trained, tmp_path):
    given = {"preset": "tiny", "model": trained / "sft", "data": trained / "data/prompts.jsonl", "out": tmp_path}
    return given | {"rounds": 2, "prompts_per_round": 24, "pairs_per_update": 8}


def keeping(monkeypatch, make, step, change):
    """Give dpo_tr.py's run these kept values, and change them at one of a round's steps."""
    kept, training, real = {}, dpo_tr.training, getattr(Round, step)

    def with_kept(*inputs):
        kept.update(make())
        return training(*inputs[:-1], kept)

    def changing(round, *inputs):
        change(kept)
        return real(round, *inputs)

    monkeypatch.setattr(dpo_tr, "training", with_kept)
    monkeypatch.setattr(Round, step, changing)
    return kept


@pytest.mark.parametrize("step", ["log_update", "log"])
def test_values_tensors_and_modules_outlive_a_stop(step, flags, tmp_path, monkeypatch):
    def count(kept):
        kept["counts"]["a"] += 1
        kept["tensor"] += 1
        kept["module"].num_batches_tracked += 1

    kept = keeping(
        monkeypatch, lambda: {"counts": {"a": 0}, "tensor": torch.zeros(()), "module": nn.BatchNorm1d(2)}, step, count
    )
    interrupt(monkeypatch, dpo_tr, "losses", 4, sigterm)
    with pytest.raises(Stopped):
        command(dpo_tr, **flags)
    command(dpo_tr, **flags)
    expected = 2 if step == "log" else len(read_rows(tmp_path / "updates.jsonl"))
    assert [kept["counts"]["a"], kept["tensor"], kept["module"].num_batches_tracked] == [expected] * 3


@pytest.mark.parametrize(
    ("value", "change", "cause"),
    [
        ({1: 2}, len, "cannot keep 'mine'"),
        ({"a": torch.zeros(2)}, len, "cannot keep 'mine'"),
        (torch.zeros(2), lambda kept: kept["mine"].add_(1), "changed before the round's updates"),
        ([], lambda kept: kept["mine"].append(1), "changed before the round's updates"),
    ],
)
def test_what_a_resume_would_get_wrong_is_refused(value, change, cause, flags, monkeypatch):
    keeping(monkeypatch, lambda: {"mine": value}, "save_replies", change)
    with pytest.raises(UserError, match=cause):
        command(dpo_tr, **flags)


def test_a_run_shows_each_update_each_domain_a_sample_and_a_forks_metric(flags, tmp_path, monkeypatch, capsys):
    real = dpo_tr.pair_metrics
    monkeypatch.setattr(dpo_tr, "pair_metrics", lambda pairs: real(pairs) | {"mine": 7})
    command(dpo_tr, **flags, tensorboard=True)
    shown, updates, [first, second] = (
        capsys.readouterr().out,
        *(read_rows(tmp_path / f"{n}.jsonl") for n in ("updates", "metrics")),
    )
    rows = read_rows(tmp_path / "samples/round-1.jsonl")
    hard = [row for row in rows if row["domain"] == "hard"]
    assert first["think_rate/hard"] == pytest.approx(sum(bool(row["thought"]) for row in hard) / len(hard))
    assert first["reward/hard"] == pytest.approx(sum(row["reward"] for row in hard) / len(hard))
    assert [row["round"] for row in updates] == [1] * first["updates"] + [2] * second["updates"]
    assert updates[0]["ranked_rightly"] == pytest.approx(0.5)  # as nothing has moved yet
    assert all(text in shown for text in ("mine 7", "'hard': think_rate", f"prompt '{rows[0]['prompt']}'"))
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    boards = [EventAccumulator(str(tmp_path / name)).Reload() for name in ("tensorboard", "tensorboard/updates")]
    assert [len(boards[0].Scalars("mine")), len(boards[1].Scalars("loss"))] == [2, len(updates)]


def test_wandb_gets_both_logs_offline(flags, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": tmp_path / "cache"}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    result = forked("dpo_tr.py", *flags_of(flags | {"wandb": True}))
    assert result.returncode == 0, result.stderr
    [log] = (file.read_bytes() for file in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    last = read_rows(tmp_path / "updates.jsonl")[-1]
    assert all(text.encode() in log for text in ("think_rate/hard", "updates/loss", json.dumps(last["loss"])))
