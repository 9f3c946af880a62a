"""Scripts in processes of their own, forked from one that has imported torch, and so started in a moment."""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

ROOT = Path(__file__).parent.parent
CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = "torch._dynamo torch.distributed.fsdp torch.distributed.run tyro huggingface_hub.hf_api jinja2.sandbox"
CONTEXT.set_forkserver_preload(PRELOADED.split())


def run(words, env, cwd, logs):
    os.environ.update(env)
    os.chdir(cwd)
    for number in (1, 2):
        os.dup2(os.open(Path(logs, str(number)), os.O_WRONLY | os.O_APPEND | os.O_CREAT), number)
    sys.argv = words
    if words[0].endswith(".py"):
        sys.path.insert(0, str(Path(words[0]).parent))
        runpy.run_path(words[0], run_name="__main__")
    else:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)


class Job:
    """One process, or ranks with the variables that torchrun would give them. `script` may be a module's name."""

    def __init__(self, script, *args, ranks=1, nodes=1, cwd=None):
        self.logs, size = tempfile.TemporaryDirectory(), ranks * nodes
        words = [str(ROOT / script) if str(script).endswith(".py") else script, *map(str, args)]
        with socket.create_server(("127.0.0.1", 0)) as free:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": size}
        self.processes = []
        for rank in range(size):
            own = group | {"RANK": rank, "LOCAL_RANK": rank % ranks, "LOCAL_WORLD_SIZE": ranks} if size > 1 else {}
            env = os.environ | {name: str(value) for name, value in own.items()}
            self.processes.append(CONTEXT.Process(target=run, args=(words, env, cwd or os.getcwd(), self.logs.name)))
            self.processes[-1].start()

    def is_running(self):
        return all(process.is_alive() for process in self.processes)

    def send_signal(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

    def wait(self):
        for process in self.processes:
            process.join(280)
            process.kill()
        status = next((process.exitcode for process in self.processes if process.exitcode != 0), 0)
        return CompletedProcess([], status, *(Path(self.logs.name, name).read_text() for name in "12"))


def forked(script, *args, **options):
    return Job(script, *args, **options).wait()
