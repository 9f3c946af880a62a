"""Runs commands one after another, as a person would type them."""

import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from runtime.flags import ROOT, flags_of
from runtime.log import say

ALONE = ("merge", "plot")  # commands that take no preset, and run in one process


def launch(script: str, argv: list[str]) -> int:
    """On every GPU there is. The command saves on a signal, and must not outlive us."""
    gpus, stops = 1 if script in ALONE else torch.cuda.device_count(), []
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}"] if gpus > 1 else []
    with subprocess.Popen([sys.executable, *torchrun, ROOT / f"{script}.py", *argv]) as process:

        def stop(number: int, frame: object) -> None:
            stops.append(number)
            process.terminate()

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
    if stops:
        sys.exit(128 + stops[0])
    return process.returncode


@dataclass(frozen=True)
class Pipeline:
    preset: str
    seed: int | None = None
    plan: bool = False  # only print each command

    def attempt(self, script: str, out: Path, **given: object) -> int:
        """Print a command and run it, with the preset and the seed. A flag that is None is left out."""
        shared = {} if script in ALONE else {"preset": self.preset, "seed": None if script == "reward" else self.seed}
        settings = shared | given | {"out": out, "refresh": True}
        argv = flags_of({name: value for name, value in settings.items() if value not in (None, [])})
        say(f"== {script}.py {shlex.join(argv)}")
        return 0 if self.plan else launch(script, argv)

    def run(self, script: str, out: Path, **given: object) -> Path:
        if status := self.attempt(script, out, **given):
            sys.exit(status)
        return out

    def fit_switch(self, out: Path, **given: object) -> bool:
        """Is there a model? If switch.py reports and writes none, the recipe goes on without it."""
        status = self.attempt("switch", out, **given)
        if status and ((out / "model").exists() or not (out / "summary.json").exists()):
            sys.exit(status)
        return not status
