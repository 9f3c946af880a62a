"""A user's own reward, named as file.py:function."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime.code import checksums
from runtime.files import fingerprint
from runtime.log import UserError, require
from text.rows import Row


@contextmanager
def reporting(failure: str) -> Iterator[None]:
    """Show the user's own traceback. A call of sys.exit is a failure too, or it would end the run as a success."""
    try:
        yield
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        ours = (__file__, runpy.run_path.__code__.co_filename, contextmanager.__code__.co_filename)
        report.stack[:] = [frame for frame in report.stack if frame.filename not in ours]
        if report.stack:
            report.print()
        raise UserError(f"{failure}: {error!r}") from error


class Function:
    """`function(row, answer)` gives one number. `function(rows, answers)` takes a batch, and gives one for each."""

    def __init__(self, name: str) -> None:
        path, _, attribute = name.rpartition(":")
        sys.path.append(str(Path(path).resolve().parent))  # so that the file can import its neighbours
        with reporting(f"cannot load {name}"):
            self.name, self.function = name, runpy.run_path(path)[attribute]
            self.takes_batch = list(inspect.signature(self.function).parameters)[:1] == ["rows"]

    def __call__(self, rows: list[Row]) -> Iterator[Row]:
        if self.takes_batch:
            with reporting(f"the reward {self.name} failed on a batch of {len(rows)} rows"):
                values = [float(value) for value in self.function(rows, [row["response"] for row in rows])]
            require(len(values) == len(rows), f"the reward {self.name} gave {len(values)} values for {len(rows)} rows")
            yield from ({"reward": value} for value in values)
            return
        for row in rows:
            shown = {name: row[name] for name in ("id", "prompt", "messages", "response") if name in row}
            with reporting(f"the reward {self.name} failed on the row {shown!r:.300}"):
                value = float(self.function(row, row["response"]))
            yield {"reward": value}


def identify(name: str) -> str:
    """Of the function's name, its file, and the modules that it imports from beside it or from PYTHONPATH."""
    path, _, attribute = name.rpartition(":")
    with reporting(f"cannot load {name}"):
        return fingerprint(attribute, *checksums(Path(path)).values())
