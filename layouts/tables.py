"""Rows from CSV and TSV files, as spreadsheets and pandas save them."""

import ast
import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice
from typing import IO, Any

from runtime.log import UserError, require
from text.fields import KNOWN

PRINTED_CHAT = re.compile(r"\[\{'(role|content|from|value)': .*\}\]$", re.DOTALL)  # NumPy prints one without commas


def cell_value(text: str) -> Any:
    """A cell stays text, unless it is empty or holds a chat, as JSON or as pandas writes one."""
    for parse in (json.loads, ast.literal_eval) if text.startswith("[") else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            match parse(text):
                case [{"role": _} | {"from": _}, *_] as chat:
                    return json.loads(json.dumps(chat))
    require(not PRINTED_CHAT.match(text), "a cell holds a chat that is neither JSON nor a Python list: save as JSON")
    return text or None


def from_header(file: IO[str]) -> Iterator[str]:
    """The lines from the header on. That is the first of the top few to name a known field, or else the first."""
    file.seek(0)
    lines = dropwhile(lambda line: not line.strip(",;\t \n") or line.startswith("sep="), file)
    top = list(islice(lines, 12))
    has_name = [bool(KNOWN & {cell.strip('" \n').casefold() for cell in re.split("[,;\t|]", line)}) for line in top]
    return chain(top[has_name.index(True) if any(has_name) else 0 :], lines)


def unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"[^"]*(?:""[^"]*)*"', cell) else cell


def csv_rows(file: IO[str], usual: str, cell_limit: int) -> Iterator[dict[str, Any]]:
    """The header shows the separator. With one column it is the `usual` one."""
    header, separator = next(from_header(file), ""), usual
    with suppress(csv.Error):
        separator = csv.Sniffer().sniff(header, ",;\t|").delimiter
    csv.field_size_limit(cell_limit)
    # Many programs write tabs with no quoting. If every line is a whole row, a stray quote is only text.
    tabs = header.count("\t") if separator == "\t" else 0
    if tabs and all(line.count("\t") == tabs for line in from_header(file) if line.strip()):
        reader: Iterator[list[str]] = (list(map(unquoted, line.rstrip("\n").split("\t"))) for line in from_header(file))
    else:
        spaced = f"{separator} " in header
        reader = csv.reader(from_header(file), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        names = [name.strip() for name in next(reader, [])]
        named = [name.casefold() for name in names if name]
        require(len(set(named)) == len(named), f"two columns have the same name: {', '.join(names)}")
        for cells in reader:
            filled = [cell.strip('\ufeff" ').casefold() for cell in cells if cell.strip()]
            if filled and filled != named:  # files that were joined have a header each
                fits = len(cells) >= len(named) and not any(cells[len(names) :])
                require(fits, f"{len(cells)} cells between {separator!r}, under a header of {len(names)}: {header}")
                yield {name: cell_value(cell) for name, cell in zip(names, cells, strict=False) if name}
    except csv.Error as error:
        raise UserError(f"not valid CSV ({error})") from error
