"""Sampling on several cores: the same replies, no process left behind, and nothing lost to a kill."""

import ast
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import sample
from forking import Job
from helpers import ROOT, read_rows, write_rows
from runtime.flags import flags_of
from runtime.settings import Sampling
from text.prompts import encode_prompts, in_both_modes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux alone")


@pytest.fixture
def threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)


def test_the_replies_do_not_depend_on_the_number_of_workers(trained, threads, monkeypatch, tmp_path):
    sampler, found = sample.load(trained / "sft"), {}
    prompts = encode_prompts(read_rows(trained / "data/prompts.jsonl"), sampler.chat, 2048, "auto")
    prompts, begin = in_both_modes(prompts, sampler.chat.switch, 2), sample.Engine.__init__

    def noted(engine, sampler, sequences, settings):
        figures = [torch.get_num_threads(), len(sequences), settings.max_batch, settings.cache_tokens]
        write_rows(tmp_path / str(count) / str(os.getpid()), [figures])
        begin(engine, sampler, sequences, settings)

    monkeypatch.setattr(sample.Engine, "__init__", noted)
    for count in (1, 2, 3):
        threads(count)
        (tmp_path / str(count)).mkdir()
        replies = sample.sample(sampler, prompts, Sampling(k=2, max_new_tokens=32, max_batch=60, cache_tokens=6000))
        found[count] = [reply.example.ids.tolist() for reply in replies]
        each = [1, 360 // count, 60 // count, pytest.approx(6000 / count, abs=1)]
        assert [read_rows(file)[0] for file in (tmp_path / str(count)).iterdir()] == [each] * count
    assert found[1] == found[2] == found[3] and len(set(map(tuple, found[1]))) > 100


def on_two_cores(script, flags, folder):
    """The forks of the tests have loaded torch already, so OMP_NUM_THREADS would come too late."""
    start = f"runpy.run_path({str(ROOT / script)!r}, run_name='__main__')"
    (folder / script).write_text(f"import runpy, torch\ntorch.set_num_threads(2)\n{start}")
    return Job(folder / script, *flags_of(flags))


def workers_of(job):
    """Those of the next rollout."""
    pid, said = job.processes[0].pid, Path(job.logs.name, "1")
    children = Path(f"/proc/{pid}/task/{pid}/children")
    while not (said.exists() and "will sample" in said.read_text() and len(found := children.read_text().split()) > 1):
        assert job.is_running(), job.wait().stderr
        time.sleep(0.002)
    time.sleep(0.1)  # for them to set their signals
    return list(map(int, found))


def have_ended(pids):
    for _ in range(500):
        running = False
        for pid in pids:
            with suppress(OSError):
                running |= "zombie" not in Path(f"/proc/{pid}/status").read_text()
        if not running:
            return True
        time.sleep(0.01)
    return False


def test_workers_end_with_their_parent_and_a_killed_run_ends_with_the_unbroken_weights(trained, tmp_path):
    flags = {"preset": "tiny", "model": trained / "sft", "data": trained / "data/prompts.jsonl", "rounds": 2}
    flags |= {"prompts_per_round": 90, "max_batch": 16, "save_every": 0, "out": tmp_path / "run"}
    assert on_two_cores("dpo_tr.py", flags | {"out": tmp_path / "whole"}, tmp_path).wait().returncode == 0

    for victim, said in [("parent", ""), ("worker", "error: a worker died"), ("all", "error: stopped by SIGTERM")]:
        job = on_two_cores("dpo_tr.py", flags, tmp_path)
        workers = workers_of(job)
        if victim == "parent":
            for pid in workers:
                os.kill(pid, signal.SIGSTOP)  # so that they cannot end by finishing
            job.send_signal(signal.SIGKILL)
        elif victim == "worker":
            os.kill(workers[0], signal.SIGKILL)
        else:
            for pid in [job.processes[0].pid, *workers]:
                os.kill(pid, signal.SIGTERM)
        result = job.wait()
        assert result.returncode and said in result.stderr and "Traceback" not in result.stderr
        assert have_ended(workers)

    assert on_two_cores("dpo_tr.py", flags, tmp_path).wait().returncode == 0
    assert len({(tmp_path / name / "model/model.safetensors").read_bytes() for name in ("run", "whole")}) == 1


@pytest.mark.parametrize("script", [file for file in ROOT.glob("[a-z]*.py") if file.stem not in ("model", "plot")])
def test_a_command_sets_how_threads_wait_before_anything_can_load_torch(script):
    imports = (node for node in ast.parse(script.read_text()).body if isinstance(node, ast.Import | ast.ImportFrom))
    names = (getattr(node, "module", node.names[0].name) for node in imports)
    assert next(name for name in names if name.split(".")[0] not in sys.stdlib_module_names) == "runtime.threads"


@pytest.mark.parametrize(("given", "expected"), [({}, "passive 300"), ({"OMP_WAIT_POLICY": "active"}, "active None")])
def test_threads_sleep_while_they_wait_unless_the_user_says_otherwise(given, expected):
    script = "import os, runtime.threads; print(*map(os.environ.get, ['OMP_WAIT_POLICY', 'GOMP_SPINCOUNT']))"
    printed = subprocess.run([sys.executable, "-c", script], env=given, cwd=ROOT, capture_output=True, text=True)
    assert printed.stdout.strip() == expected
