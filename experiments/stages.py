"""A command as one stage of a longer job: run on every GPU there is, and skipped once it is finished."""

import importlib
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from runtime.flags import ROOT, flags_of, parse
from runtime.log import say

FORCED = {"always-thinking": "think", "never-thinking": "direct"}


@dataclass(frozen=True)
class Stage:
    script: str
    flags: list[str]
    config: Any

    def launch(self) -> None:
        ranks = torch.cuda.device_count() if self.script not in ("merge", "plot") else 1
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
        with subprocess.Popen([sys.executable, *torchrun, ROOT / f"{self.script}.py", *self.flags]) as process:
            # The command saves on either signal, and must not outlive us. A terminal's Ctrl-C reaches it by itself.
            handlers = {signal.SIGTERM: lambda *_: process.terminate(), signal.SIGINT: lambda *_: None}
            previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        for number, handler in previous.items():
            signal.signal(number, handler)
        refused = self.script == "switch" and Path(self.config.out, "summary.json").exists()
        if process.returncode and not refused:
            sys.exit(process.returncode)

    def run(self) -> None:
        """A report always runs, to print its table."""
        if self.script != "plot" and importlib.import_module(self.script).output_of(self.config).is_finished():
            return say(f"== {self.config.out} is finished")
        say(f"== {self.script}.py {shlex.join(self.flags)}")
        self.launch()


@dataclass(frozen=True)
class Stages:
    """The stages of one job share a preset and a seed."""

    preset: str
    seed: int | None

    def make(self, script: str, out: Path, **given: object) -> Stage:
        """Checks the flags, and runs nothing. Only commands that write no model or data have --refresh."""
        cls = importlib.import_module(script).Config
        usual = {"preset": self.preset, "seed": self.seed, "refresh": True}
        shared = {name: value for name, value in usual.items() if hasattr(cls, name)}
        flags = flags_of({name: value for name, value in (shared | given | {"out": out}).items() if value is not None})
        return Stage(script, flags, parse(cls, script, flags))

    def run(self, script: str, out: Path, **given: object) -> None:
        self.make(script, out, **given).run()


def set_aside_format_1(report: Path) -> None:
    """Its files have no checksums, so we cannot tell whether they were edited. They are kept, and made anew."""
    if (report / ".finished").exists():
        say(f"{report} is from an earlier version: moving it to {report.rename(report.with_name('report-format-1'))}")
