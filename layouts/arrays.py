"""A file that is one JSON value: an array of rows, or an object that holds one."""

import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from runtime.log import UserError, require
from text import rows
from text.fields import KNOWN

WRAPPERS = ("data", "rows", "examples", "items", "records", "instances")  # as in {"data": [...]}
Line = tuple[int, str]


def json_values(first: Line, lines: Iterator[Line], file: IO[str]) -> Generator[tuple[str, Any], None, list[Line]]:
    """Its rows with their places. If it is JSON Lines after all, the lines that were read are returned instead."""
    head, (number, text) = [first], first
    if text.lstrip().startswith("[") or text.rstrip().endswith(("{", "[", ",")):
        head += islice(lines, 64)
        text = "".join(line for _, line in head)
        # No single value has two whole objects in a row. So this is a log that opens with a banner, or in mid-line.
        if re.search(r"(?m)^\{.*\}\s*^\{.*\}$", text):
            return [line for line in head if line[1].strip("\ufeff \t\n")]
        text += file.read(max(0, rows.MAX_LINE + 1 - len(text)))
    with suppress(UserError):  # it shows when the row is read
        require(len(text) <= rows.MAX_LINE, "too long")
        value = rows.parse_json(text.strip("\ufeff \t\n"))
        if isinstance(value, dict) and not KNOWN & set(map(str.casefold, value)):
            value = next((value[name] for name in WRAPPERS if isinstance(value.get(name), list)), value)
        if isinstance(value, list):
            yield from ((f"item {item}", row) for item, row in enumerate(value, 1))
            return []
    return [(number, text)]
