"""The one rule for outputs: nothing of a user's is replaced, and no changed input goes unnoticed."""

import json
import os
import shutil
import signal
import stat
import subprocess
from pathlib import Path
from threading import Thread

import pytest
from safetensors.torch import load_file, save_file

import dpo_tr
import prepare
import reward
import sample
import sft
from helpers import ROOT, assistant, command, interrupt, read_rows, save_random, sigterm, user, write_rows
from runtime import outputs
from runtime.flags import parse
from runtime.log import Stopped, UserError
from text.prompts import Sequence

SCORED = {"prompt": "Q", "answer": "1", "response": "1"}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dpo(trained):
    flags = {"preset": "tiny", "model": trained / "sft", "data": trained / "data/prompts.jsonl", "out": "run"}
    return lambda **changes: command(dpo_tr, **flags | {"rounds": 1, "prompts_per_round": 12} | changes)


@pytest.fixture(params=[sample, reward, prepare])
def writer(request, hybrid_folder):
    """A command as a function, one of the files that it writes, and flags that give it another identity."""
    data = write_rows(Path("in.jsonl"), [SCORED])
    other = {"data": write_rows(Path("other.jsonl"), [SCORED | {"prompt": "Other", "response": "2"}])}
    flags, file, changes = {
        sample: ({"model": hybrid_folder, "data": data, "max_new_tokens": 2}, "out", other),
        reward: ({"reward": "exact", "data": data}, "out", other),
        prepare: ({"source": "smol", "sft_size": 6}, "out/test.jsonl", {"seed": 1}),
    }[request.param]
    return lambda **more: command(request.param, **flags | more, out="out"), Path(file), changes


def test_an_unrelated_file_and_another_identity_are_refused_or_moved_aside(writer, capsys):
    run, file, changes = writer
    write_rows(file, ["mine"])
    with pytest.raises(UserError, match=r"already holds other data.*--overwrite"):
        run()
    assert read_rows(file) == ["mine"]
    run(overwrite=True)
    made = file.read_bytes()
    run()
    run(overwrite=True)
    assert capsys.readouterr().out.count("is already made") == 2
    with pytest.raises(UserError, match="was made with"):
        run(**changes)
    file.unlink()
    run()
    assert file.read_bytes() == made
    file.write_bytes(made + b"my note\n")
    run(**changes, overwrite=True)
    assert "replaced-2" in capsys.readouterr().out and file.read_bytes() != made
    kept = [(file.parent / f"replaced-{n}" / file.name).read_bytes() for n in (1, 2)]
    assert kept == [b'"mine"\n', made + b"my note\n"]


def test_refresh_never_replaces_a_model_even_with_edited_code_and_more_rounds(dpo, monkeypatch, capsys):
    dpo(refresh=True)
    with pytest.raises(UserError, match="lr"):
        dpo(refresh=True, lr=1)
    real, weights = outputs.code_of, Path("run/model/model.safetensors").read_bytes()
    monkeypatch.setattr(outputs, "code_of", lambda script: real(script) | {"ops/draw.py": "edited"})
    dpo(refresh=True)
    assert "Keeping run" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"other code in ops/draw\.py"):
        dpo(refresh=True, rounds=2)
    assert Path("run/model/model.safetensors").read_bytes() == weights and not list(Path("run").glob("replaced-*"))


def test_a_job_that_another_has_overtaken_writes_nothing(hybrid_folder):
    flags = {
        "model": hybrid_folder,
        "data": str(write_rows(Path("in.jsonl"), [SCORED])),
        "max_new_tokens": 2,
        "out": "out",
    }
    late = sample.output_of(sample.Config(**flags))
    command(sample, **flags)
    with pytest.raises(UserError, match="another job has just written"), late.claimed():
        pass


def test_a_stopped_job_that_is_queued_again_with_overwrite_resumes(dpo, monkeypatch):
    dpo(lr=1e-5)
    rounds = interrupt(monkeypatch, dpo_tr, "pair_metrics", 2, sigterm)
    with pytest.raises(Stopped):
        dpo(rounds=3, overwrite=True)
    dpo(rounds=3, overwrite=True)
    assert len(rounds) == 3 and [path.name for path in Path("run").glob("replaced-*")] == ["replaced-1"]


def test_a_run_that_overwrites_and_fails_has_lost_nothing(dpo, monkeypatch, capsys):
    dpo()
    weights = Path("run/model/model.safetensors").read_bytes()
    interrupt(monkeypatch, dpo_tr, "losses", 1)
    with pytest.raises(KeyboardInterrupt):
        dpo(lr=1e-5, overwrite=True)
    assert Path("run/replaced-1/model/model.safetensors").read_bytes() == weights
    assert "to run/replaced-1" in capsys.readouterr().out
    dpo(out="run/replaced-1", rounds=2)  # it is a whole run


def test_a_hugging_face_folder_as_the_output_keeps_its_config(dpo, hybrid_folder):
    settings = Path(shutil.copytree(hybrid_folder, "run"), "config.json").read_bytes()
    with pytest.raises(UserError, match=r"config\.json already holds other data"):
        dpo()
    dpo(overwrite=True)
    assert Path("run/replaced-1/config.json").read_bytes() == settings and Path("run/model.safetensors").exists()


def test_a_link_a_private_file_and_a_pipe_are_written_through():
    flags = {"reward": "exact", "data": write_rows(Path("in.jsonl"), [SCORED])}
    Path("private").touch(0o600)
    Path("link").symlink_to("private")
    command(reward, **flags, out="link")
    assert Path("link").is_symlink() and stat.S_IMODE(Path("private").stat().st_mode) == 0o600
    os.mkfifo("pipe")
    received = []
    listener = Thread(target=lambda: received.extend(read_rows(Path("pipe"))))
    listener.start()
    command(reward, **flags, out="pipe")
    listener.join()
    assert received == read_rows(Path("private")) == [SCORED | {"reward": 1}] and Path("pipe").is_fifo()


def test_edited_code_is_refused_but_a_comment_or_an_upgrade_is_not(dpo, monkeypatch, capsys):
    script, source = Path("dpo_tr.py"), (ROOT / "dpo_tr.py").read_text()
    monkeypatch.setattr(dpo_tr, "__file__", str(script))
    script.write_text(source)
    dpo()
    script.write_text(source.replace("Each pair's loss", "My words") + "\n# and a comment\n")
    dpo(rounds=2)
    script.write_text(source.replace("F.logsigmoid(h)", "h"))
    for rounds in (2, 3):
        with pytest.raises(UserError, match=r"other code in dpo_tr.py.*--accept-changes"):
            dpo(rounds=rounds)
    dpo(rounds=2, accept_changes=True)
    assert "Nothing is left to train" in (said := capsys.readouterr().out) and "give --overwrite" in said
    dpo(rounds=3, accept_changes=True)
    first, second = json.loads(Path("run/config.json").read_text())["record"]["history"]
    assert (first["accepted"], second["accepted"]) == ([], ["other code in dpo_tr.py"])
    commit = subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    assert first["commit"] == (commit or None) and "clean" in first
    script.write_text(source)
    monkeypatch.setattr(outputs, "VERSION", "9.9.9")
    dpo(rounds=4)


def scale_last_value(file, name):
    weights = load_file(file)
    weights[name].view(-1)[-1] *= -1
    save_file(weights, file)


def test_other_weights_in_the_reward_model_or_a_changed_import_are_refused(dpo):
    save_random(Path("judge"), "llama", "SequenceClassification", num_labels=1)
    dpo(reward="judge")
    scale_last_value("judge/model.safetensors", "score.weight")
    with pytest.raises(UserError, match="other contents in --reward"):
        dpo(reward="judge", rounds=2)

    Path("mine.py").write_text("def f(row, answer):\n    from parts_of_mine.a import VALUE\n    return VALUE\n")
    Path("parts_of_mine").mkdir()
    Path("parts_of_mine/a.py").write_text("from .b import VALUE")
    Path("parts_of_mine/b.py").write_text("VALUE = 1")
    dpo(reward="mine.py:f", out="second")
    Path("neighbour.py").write_text("unused = 1")
    dpo(reward="mine.py:f", out="second", rounds=2)
    Path("parts_of_mine/b.py").write_text("VALUE = -1")
    with pytest.raises(UserError, match="other contents in --reward"):
        dpo(reward="mine.py:f", out="second", rounds=3)


def test_other_starting_weights_are_refused_before_the_first_save_too(dpo, trained, monkeypatch):
    shutil.copytree(trained / "sft/model", "start")
    interrupt(monkeypatch, dpo_tr, "losses", 1)
    with pytest.raises(KeyboardInterrupt):
        dpo(model="start")
    scale_last_value("start/model.safetensors", "model.embed_tokens.weight")
    with pytest.raises(UserError, match="other contents in --model"):
        dpo(model="start")


def test_the_same_inputs_by_other_paths_go_on(dpo, trained):
    dpo()
    moved = {"data": shutil.copy(trained / "data/prompts.jsonl", "moved.jsonl"), "preset": ROOT / "presets/tiny.toml"}
    dpo(**moved, model=shutil.copytree(trained / "sft/model", "start"), out=Path("run").absolute(), rounds=2)
    assert len(read_rows(Path("run/metrics.jsonl"))) == 2


def test_rounds_can_be_raised_far_and_lowered_again_and_the_model_stays_usable(dpo, monkeypatch):
    dpo()
    interrupt(monkeypatch, dpo_tr, "pair_metrics", 2, sigterm)
    with pytest.raises(Stopped):
        dpo(rounds=500)
    assert sample.load("run").generate(["31%7"], max_new_tokens=2)
    dpo(rounds=5)
    dpo(rounds=5, out="whole")
    assert Path("run/model/model.safetensors").read_bytes() == Path("whole/model/model.safetensors").read_bytes()
    assert sorted(path.name for path in Path("run").glob("model*")) == ["model", "model-round-1"]


def test_overwriting_a_run_keeps_the_files_that_it_did_not_write(dpo):
    dpo(rounds=2)
    mine = [write_rows(Path("run", name), ["mine"]) for name in ("notes", "samples/best.jsonl", "model/model.gguf")]
    dpo(lr=1e-5, overwrite=True)
    assert mine[0].exists() and all(Path("run/replaced-1", *path.parts[1:]).exists() for path in mine[1:])
    assert not Path("run/samples/round-2.jsonl").exists()
    assert len(read_rows(Path("run/metrics.jsonl"))) == 1 and sample.load("run")
    with pytest.raises(UserError, match="also an input"):
        dpo(model="run", overwrite=True)


def test_a_damaged_token_cache_is_rebuilt_and_a_damaged_state_is_refused(hybrid_folder, monkeypatch):
    rows = [{"messages": [user(f"q{n}"), assistant(f"a{n}")]} for n in range(6)]
    flags = {"model": hybrid_folder, "data": write_rows(Path("sft.jsonl"), rows), "batch_tokens": 60, "cache": "cache"}
    command(sft, **flags, out="whole")
    [ids] = Path("cache").glob("*/ids")
    os.truncate(ids, 100)
    interrupt(monkeypatch, sft, "losses", 3, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(Stopped, match="SIGINT"):
        command(sft, **flags, out="run")
    [shard] = Path("run/resume").glob("state-3/shard*")
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-100] + bytes(100))
    with pytest.raises(UserError, match="does not match its checksum"):
        command(sft, **flags, out="run")
    shard.write_bytes(whole)
    command(sft, **flags, out="run")
    assert Path("run/model/model.safetensors").read_bytes() == Path("whole/model/model.safetensors").read_bytes()


def test_a_damaged_line_of_a_journal_is_done_again(hybrid_folder, monkeypatch):
    flags = {"model": hybrid_folder, "data": write_rows(Path("in.jsonl"), [SCORED] * 4), "max_new_tokens": 3}
    command(sample, **flags, out="whole")
    interrupt(monkeypatch, Sequence, "fields", 4)
    with pytest.raises(KeyboardInterrupt):
        command(sample, **flags, out="out")
    [journal] = Path(".sgt/out").glob("*/*.jsonl")
    journal.write_text(journal.read_text().replace('"tokens": 3', '"tokens": 9', 1))
    command(sample, **flags, out="out")
    assert [row["tokens"] for row in read_rows(Path("out"))] == [3] * 4


def test_a_tilde_is_the_home_folder():
    Path("mine.toml").write_text('[prepare]\nsource = ["chats", "aime24"]\nout = "~/x"\npath = "chats=~/y"')
    config = parse(prepare.Config, "prepare", ["--preset=mine.toml"])
    assert (config.out, config.paths["chats"]) == (str(Path.home() / "x"), str(Path.home() / "y"))


def test_another_seed_has_its_own_folder_and_a_presets_paths_follow_it():
    short = (ROOT / "presets/tiny.toml").read_text().replace("27000", "30").replace("4500", "30")
    Path("tiny.toml").write_text(short)
    for seed in (0, 1):
        command(sft, preset="tiny.toml", seed=seed, max_steps=1)
    assert Path("runs/tiny/data/test.jsonl").read_text() != Path("runs/tiny-seed1/data/test.jsonl").read_text()
    configs = [parse(dpo_tr.Config, "dpo_tr", [f"--seed={seed}"]) for seed in (0, 1, 2)]
    assert [config.model for config in configs] == ["runs/tiny/sft", "runs/tiny-seed1/sft", "runs/tiny/sft"]
    folders = [
        str(dpo_tr.read_task(config, dpo_tr.__file__, dpo_tr.folder_name(config, dpo_tr.__file__)).run.folder)
        for config in configs
    ]
    assert folders == [f"runs/{name}/sgt-alpha1.3" for name in ("tiny", "tiny-seed1", "tiny-seed2")]
