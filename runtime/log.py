"""What a command tells its user: errors, messages and progress bars."""

import importlib
import os
import signal
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from tqdm import tqdm


class UserError(Exception):
    """A mistake in a flag, file or model. It ends the command with one line and no traceback."""


class Stopped(UserError):
    """A signal ended the command at a point that it can go on from. The argument is the signal's number."""

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.args[0]).name}: run the same command to go on"


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def optional_import(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.split(".")[0].replace("_", "-")
        raise UserError(f"{purpose} needs {package}: pip install {package}") from error


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if is_main():
        tqdm.write(text)
        sys.stdout.flush()


def progress(name: str, total: int | None, unit: str, items: Iterable | None = None) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 30  # a log file keeps every redraw
    return tqdm(items, name, total, leave=False, mininterval=interval, disable=not is_main(), unit=f" {unit}")


def describe(metrics: dict[str, Any]) -> str:
    shown = {name: value for name, value in metrics.items() if value is not None}
    return "  ".join(f"{name} {value:{'.4g' if isinstance(value, float) else ''}}" for name, value in shown.items())
