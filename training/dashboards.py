"""TensorBoard and Weights & Biases. Each function opens one, and gives a way to write a log's line to it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from runtime.files import fingerprint

Write = Callable[[str, int, dict[str, float]], None]  # takes the log's name, the line's number, and its figures


def tensorboard(run: Any, lines: dict[str, int], stack: ExitStack) -> Write:
    from torch.utils.tensorboard import SummaryWriter

    folders = {"metrics": run.folder / "tensorboard", "updates": run.folder / "tensorboard/updates"}
    boards = {log: stack.enter_context(SummaryWriter(folders[log], purge_step=lines[log] + 1)) for log in lines}

    def write(log: str, line: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            boards[log].add_scalar(name, value, line)
        boards[log].flush()

    return write


def wandb(run: Any, lines: dict[str, int], stack: ExitStack) -> Write:
    import wandb

    names = {"project": os.environ.get("WANDB_PROJECT", "self-guided-thinking"), "name": run.folder.name}
    opened = wandb.init(**names, dir=run.folder, id=fingerprint(run.began), config=asdict(run.config), resume="allow")
    stack.enter_context(opened).define_metric("*", step_metric="round" if run.rounds else "step")
    opened.define_metric("updates/*", step_metric="updates/update")
    return lambda log, line, figures: opened.log({f"{log}/{k}".removeprefix("metrics/"): v for k, v in figures.items()})
