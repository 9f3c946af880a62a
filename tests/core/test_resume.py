"""Nothing is lost: stops, kills, failures, other numbers of ranks, and folders that are in use."""

import json
import os
import random
import re
import shutil
import signal
import time
from unittest.mock import ANY

import pytest
import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file

import dpo_tr
import reward
import sample
import sft
from forking import Job
from graders import exact
from helpers import ROOT, assistant, command, interrupt, read_rows, sigterm, user, write_rows
from runtime.flags import flags_of
from runtime.log import Stopped, UserError
from text.prompts import Sequence
from training import state

KILLS = int(os.environ.get("SGT_KILLS", 0))  # of each command on each number of ranks; 0 is a quick selection


def weights(folder):
    return (folder / "model/model.safetensors").read_bytes()


def figures(folder):
    """The metrics that do not depend on the clock."""
    timed = ("seconds", "_per_s", "mfu")
    return [{k: v for k, v in row.items() if not k.endswith(timed)} for row in read_rows(folder / "metrics.jsonl")]


@pytest.fixture
def sft_flags(hybrid_folder, tmp_path):
    """Two epochs of three updates."""
    rows = [{"messages": [user(f"q{n}"), assistant(f"a{n}")]} for n in range(6)]
    return {"model": hybrid_folder, "data": write_rows(tmp_path / "sft.jsonl", rows), "batch_tokens": 60, "lr": 0.01}


@pytest.fixture
def dpo_flags(trained, monkeypatch):
    monkeypatch.setattr("training.variants.always_thinks", lambda _: False)  # so that only rollouts are sampled
    flags = {"preset": "tiny", "model": trained / "sft", "data": trained / "data/prompts.jsonl", "rounds": 3}
    return flags | {"prompts_per_round": 24, "pairs_per_update": 6}


@pytest.mark.parametrize("done", [2, 3, 4])
def test_sft_that_crashed_in_either_epoch_ends_as_if_unbroken(done, sft_flags, tmp_path, monkeypatch):
    command(sft, **sft_flags, out=tmp_path / "whole")
    calls = interrupt(monkeypatch, sft, "losses", done + 1)
    with pytest.raises(KeyboardInterrupt):
        command(sft, **sft_flags, save_every=0, out=tmp_path / "run")
    assert [path.name for path in (tmp_path / "run/resume").iterdir()] == [f"state-{done}"]
    command(sft, **sft_flags, out=tmp_path / "run")
    assert len(calls) == 6 + 1 and weights(tmp_path / "run") == weights(tmp_path / "whole")
    assert figures(tmp_path / "run") == figures(tmp_path / "whole")


@pytest.mark.parametrize(
    ("owner", "name", "call"), [(Sequence, "fields", 150), (dpo_tr, "losses", 6), (dpo_tr, "pair_metrics", 1)]
)
@pytest.mark.parametrize("action", [sigterm, None])
def test_dpo_that_stopped_inside_a_round_samples_nothing_twice(
    owner, name, call, action, dpo_flags, tmp_path, monkeypatch
):
    command(dpo_tr, **dpo_flags, out=tmp_path / "whole")
    replies = interrupt(monkeypatch, Sequence, "fields", None)
    interrupt(monkeypatch, owner, name, call, action)
    with pytest.raises(Stopped if action else KeyboardInterrupt):
        command(dpo_tr, **dpo_flags, out=tmp_path / "run")
    assert bool(list((tmp_path / "run/resume").glob("state-*"))) == bool(action)  # the timer was far off
    command(dpo_tr, **dpo_flags, out=tmp_path / "run")
    assert len(replies) == 3 * 24 * 4 and weights(tmp_path / "run") == weights(tmp_path / "whole")
    assert figures(tmp_path / "run") == [pytest.approx(row, abs=1e-5) for row in figures(tmp_path / "whole")]


def test_a_run_with_a_think_rate_logs_each_alpha_and_resumes_bit_for_bit(dpo_flags, tmp_path, monkeypatch):
    command(dpo_tr, **dpo_flags, think_rate=0.2, out=tmp_path / "whole")
    interrupt(monkeypatch, dpo_tr, "losses", 6, sigterm)
    with pytest.raises(Stopped):
        command(dpo_tr, **dpo_flags, think_rate=0.2, out=tmp_path / "run")
    command(dpo_tr, **dpo_flags, think_rate=0.2, out=tmp_path / "run")
    alphas = [[row["alpha"] for row in figures(tmp_path / name)] for name in ("whole", "run")]
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
    assert alphas[0] == alphas[1] and len(set(alphas[0])) == 3


def test_a_run_in_bf16_resumes_bit_for_bit_and_auto_keeps_the_precision_that_it_began_with(dpo_flags, tmp_path):
    command(dpo_tr, **dpo_flags, dtype="bf16", out=tmp_path / "whole")
    command(dpo_tr, **dpo_flags | {"rounds": 1}, dtype="bf16", out=tmp_path / "run")
    with pytest.raises(UserError, match="dtype bf16, not fp32"):
        command(dpo_tr, **dpo_flags, out=tmp_path / "run")
    command(dpo_tr, **dpo_flags, dtype="auto", out=tmp_path / "run")
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")


def test_more_rounds_continue_a_finished_run_and_keep_its_model(dpo_flags, tmp_path):
    command(dpo_tr, **dpo_flags, out=tmp_path / "whole")
    command(dpo_tr, **dpo_flags | {"rounds": 1}, out=tmp_path / "run")
    first = weights(tmp_path / "run")
    command(dpo_tr, **dpo_flags, out=tmp_path / "run")
    assert weights(tmp_path / "run") == weights(tmp_path / "whole") != first
    assert (tmp_path / "run/model-round-1/model.safetensors").read_bytes() == first
    with pytest.raises(UserError, match="rounds 3, not 2"):
        command(dpo_tr, **dpo_flags | {"rounds": 2}, out=tmp_path / "run")
    shutil.rmtree(tmp_path / "run/resume")
    with pytest.raises(UserError, match="no resume state"):
        command(dpo_tr, **dpo_flags | {"rounds": 4}, out=tmp_path / "run")


def test_a_full_disk_leaves_the_last_state_and_a_newer_format_is_refused(sft_flags, tmp_path, monkeypatch):
    def full():
        raise SafetensorError("No space left on device")

    interrupt(monkeypatch, state, "save_file", 3, full)
    with pytest.raises(UserError, match="No space left"):
        command(sft, **sft_flags, save_every=0, out=tmp_path / "run")
    [file] = (tmp_path / "run/resume").glob("*/state.json")
    saved = json.loads(file.read_text())
    assert saved == {"format": 2, "checksums": ANY, "number": 2, "lines": 2, "position": {"step": 2}} | {
        "update_lines": 0,
        "kept": {},
    }
    with pytest.raises(UserError, match=r"lr 0\.01, not 0\.1"):
        command(sft, **sft_flags | {"lr": 0.1}, out=tmp_path / "run")
    file.write_text(json.dumps(saved | {"format": 3}))
    with pytest.raises(UserError, match="format 3"):
        command(sft, **sft_flags, out=tmp_path / "run")


def test_a_reward_that_fails_at_once_can_be_mended_and_keeps_the_rollouts(dpo_flags, tmp_path, monkeypatch):
    flags = dpo_flags | {"reward": f"{tmp_path}/mine.py:f", "rounds": 1, "out": tmp_path / "run"}
    (tmp_path / "mine.py").write_text("left = [5] * 9\nf = lambda row, answer: left.pop()")
    with pytest.raises(UserError, match="IndexError"):
        command(dpo_tr, **flags)
    (tmp_path / "mine.py").write_text("f = lambda row, answer: 1")
    replies = interrupt(monkeypatch, Sequence, "fields", None)
    command(dpo_tr, **flags)
    assert not replies and {row["reward"] for row in read_rows(tmp_path / "run/samples/round-1.jsonl")} == {1}


def test_a_later_edit_of_the_reward_must_be_accepted_and_other_starting_weights_are_refused(
    trained, dpo_flags, tmp_path
):
    model = shutil.copytree(trained / "sft/model", tmp_path / "start")
    flags = dpo_flags | {"model": model, "reward": f"{tmp_path}/mine.py:f", "out": tmp_path / "run"}
    (tmp_path / "mine.py").write_text("f = lambda row, answer: 1")
    command(dpo_tr, **flags | {"rounds": 1})
    (tmp_path / "mine.py").write_text("f = lambda row, answer: 2")
    with pytest.raises(UserError, match="--accept-changes"):
        command(dpo_tr, **flags | {"rounds": 2})
    command(dpo_tr, **flags | {"rounds": 2}, accept_changes=True)
    assert [row["reward"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [1, 2]
    shutil.copyfile(tmp_path / "run/model/model.safetensors", model / "model.safetensors")
    with pytest.raises(UserError, match="other contents in --model"):
        command(dpo_tr, **flags)


def test_two_jobs_cannot_write_one_folder_and_no_output_replaces_an_input(sft_flags, hybrid_folder, tmp_path):
    with FileLock(tmp_path / "run/.lock"), pytest.raises(UserError, match="another job"):
        command(sft, **sft_flags, out=tmp_path / "run")
    prompts = write_rows(tmp_path / "dpo/samples/round-1.jsonl", [{"prompt": "Q", "answer": 1}])
    with pytest.raises(UserError, match="also an input"):
        command(dpo_tr, model=hybrid_folder, data=prompts, reward="exact", out=tmp_path / "dpo")
    for out in (prompts, f"{hybrid_folder}/config.json"):
        with pytest.raises(UserError, match="also an input"):
            command(sample, model=hybrid_folder, data=prompts, out=out)


def test_sampling_goes_on_from_its_last_whole_row_and_is_then_left_alone(trained, tmp_path, monkeypatch):
    check_sampling_resumes(sample, "", trained, tmp_path, monkeypatch)


def check_sampling_resumes(module, file, trained, tmp_path, monkeypatch):
    flags = {"preset": "tiny", "model": trained / "sft", "data": trained / "data/test.jsonl", "k": 2}

    def responses(name, **changes):
        command(module, **flags | changes, out=tmp_path / name)
        rows = read_rows(tmp_path / name / file)
        return [(row["id"], row["thought"], row["response"]) for row in rows]

    expected = responses("whole")
    calls = interrupt(monkeypatch, Sequence, "fields", 41)
    with pytest.raises(KeyboardInterrupt):
        responses("run")
    [journal] = tmp_path.glob("**/replies-*/*.jsonl")
    journal.write_bytes(journal.read_bytes()[:-5])
    assert responses("run") == responses("run") == expected and len(calls) == 60 + 2
    assert responses("run", seed=1, overwrite=True) != expected


def test_scoring_goes_on_from_its_last_whole_row(tmp_path, monkeypatch):
    data = write_rows(
        tmp_path / "in.jsonl", [{"prompt": "Q", "answer": "e", "response": letter} for letter in "abcdef"]
    )
    flags = {"reward": "exact", "data": data, "out": tmp_path / "out.jsonl"}
    calls = interrupt(monkeypatch, exact, "grade", 4)
    with pytest.raises(KeyboardInterrupt):
        command(reward, **flags)
    command(reward, **flags)
    assert len(calls) == 7 and [row["reward"] for row in read_rows(tmp_path / "out.jsonl")] == [0, 0, 0, 0, 1, 0]


def wait_for_lines(job, folder, lines):
    metrics = folder / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_text().count("\n") >= lines):
        assert job.is_running(), job.wait().stderr
        time.sleep(0.01)


def finish(job):
    result = job.wait()
    assert result.returncode == 0, result.stderr


def torchrun(script, flags):
    return Job("torch.distributed.run", "--standalone", "--nproc-per-node=2", ROOT / script, *flags_of(flags))


@pytest.mark.parametrize(
    ("script", "ranks"), [("sft", 1), ("dpo_tr", 2), *([("sft", 2), ("dpo_tr", 1)] if KILLS else [])]
)
def test_a_run_killed_at_random_moments_ends_with_the_unbroken_weights(script, ranks, trained, dpo_flags, tmp_path):
    kills, rng = KILLS or 2, random.Random(f"{script} {ranks}")
    flags = {"preset": "tiny", "data": trained / "data/sft.jsonl", "batch_tokens": 256, "max_steps": 25 * kills + 120}
    flags, stride = (flags, 25) if script == "sft" else (dpo_flags | {"rounds": 2 * kills + 6}, 2)
    finish(Job(f"{script}.py", *flags_of(flags | {"out": tmp_path / "whole"}), ranks=ranks))

    flags |= {"out": tmp_path / "run"}
    for kill in range(kills):
        saving = flags | {"save_every": rng.choice([0, 0.1, 0.5])}
        job = torchrun(f"{script}.py", saving) if ranks > 1 else Job(f"{script}.py", *flags_of(saving))
        wait_for_lines(job, tmp_path / "run", stride * (kill + 1))
        time.sleep(rng.uniform(0, 0.2))
        job.send_signal([signal.SIGKILL, signal.SIGTERM][kill % 2])
        assert job.wait().returncode and not (tmp_path / "run/model").exists()
    finish(Job(f"{script}.py", *flags_of(flags), ranks=ranks))
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
    assert figures(tmp_path / "run") == [pytest.approx(row, abs=1e-5) for row in figures(tmp_path / "whole")]


def test_two_nodes_go_on_from_one_processs_state_and_one_process_from_theirs(dpo_flags, tmp_path):
    command(dpo_tr, **dpo_flags, out=tmp_path / "whole")
    flags = dpo_flags | {"out": tmp_path / "run"}
    command(dpo_tr, **flags | {"rounds": 1})
    finish(Job("dpo_tr.py", *flags_of(flags | {"rounds": 2}), ranks=2, nodes=2))
    assert len(list((tmp_path / "run/resume").glob("*/shard-*"))) == 2  # the second node holds a copy
    command(dpo_tr, **flags)
    ours, expected = (load_file(tmp_path / name / "model/model.safetensors") for name in ("run", "whole"))
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("fault", "cause"), [("return float('nan')", "not a finite number"), ("os._exit(9)", r"exitcode *: 9")]
)
def test_a_fault_on_one_rank_ends_both_and_leaves_the_last_state(fault, cause, dpo_flags, tmp_path):
    marker = tmp_path / "run/samples/round-1.jsonl"
    body = f"import os\ndef f(row, answer):\n    if os.environ['RANK'] == '1' and os.path.exists({str(marker)!r}):\n"
    (tmp_path / "mine.py").write_text(f"{body}        {fault}\n    return 1\n")
    flags = dpo_flags | {"reward": f"{tmp_path}/mine.py:f", "save_every": 0, "out": tmp_path / "run"}
    result = torchrun("dpo_tr.py", flags).wait()
    assert result.returncode and re.search(cause, result.stderr)
    [saved] = (tmp_path / "run/resume").glob("*/state.json")
    assert json.loads(saved.read_text())["position"] == {"round": 2}
