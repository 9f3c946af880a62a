"""Files of rows: JSON Lines, a JSON array, CSV or parquet in, and JSON Lines out. chats.py says what a row means."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NoReturn, TypeVar

from runtime.files import replacing
from runtime.flags import ROOT
from runtime.log import UserError, optional_import, require

Row = dict[str, Any]
T = TypeVar("T")
NEXT = object()

MAX_LINE = 512 << 20  # characters; those of LiveCodeBench are very long
SEPARATORS = {".csv": ",", ".tsv": "\t"}
UNREAD = {b"PK\3\4": "a workbook or a zip file", b"\xff\xfe": "UTF-16 text", b"\xfe\xff": "UTF-16 text"}


class Unparsed(str):
    """A line of JSON. Its fault, if it has one, is then that of one row and not of the file."""


def has_layouts() -> bool:
    return (ROOT / "layouts/__init__.py").exists()


def layouts(what: str) -> ModuleType:
    """The core's one hand-over to a part. Our own rows never need it, so a fork may delete that folder."""
    require(has_layouts(), f"only layouts/ can read {what}: give JSON Lines, with a 'prompt' or 'messages'")
    import layouts

    return layouts


def json_rows(file: IO[str]) -> Iterator[tuple[str, Any]]:
    """Files that were joined have a byte-order mark each."""
    numbered = enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1)
    lines: Iterator[tuple[int, str]] = ((number, line) for number, line in numbered if line.strip("\ufeff \t\n"))
    first = list(islice(lines, 1))
    if first and has_layouts():  # which reads a file that is one JSON value, or else gives back the lines that it took
        first = yield from layouts("JSON").json_values(first[0], numbered, file)
    for number, line in chain(first, lines):
        yield f"line {number}", NEXT
        require(len(line) <= MAX_LINE, f"a line or a JSON array may hold at most {MAX_LINE >> 20} MiB")
        yield f"line {number}", Unparsed(line.strip("\ufeff \t\n"))


def parquet_rows(file: IO[bytes]) -> Iterator[Row]:
    parquet = optional_import("pyarrow.parquet", "reading parquet")
    try:
        for batch in parquet.ParquetFile(file, buffer_size=1 << 20).iter_batches(256):
            yield from json.loads(json.dumps(batch.to_pylist(), default=str))  # dates and the like become text
    except (ValueError, OSError) as error:
        raise UserError(f"not a whole parquet file ({error})") from error


def placed_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row with its place in the file. NEXT in place of a row tells where the reading has got to."""
    with open(path, "rb") as raw:
        file: Any = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
        start, separator = file.peek(4), SEPARATORS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
        for mark, kind in UNREAD.items():
            require(not start.startswith(mark), f"this is {kind}: save it as CSV or JSON Lines, in UTF-8")
        text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")  # a bad byte then shows in its own row
        if not (separator or start.startswith(b"PAR1")):
            yield from json_rows(text)
            return
        rows = layouts("a table").csv_rows(text, separator, MAX_LINE) if separator else parquet_rows(file)
        for number, row in enumerate(rows, 1):
            yield f"data row {number}", row
            yield f"data row {number + 1}", NEXT


def read_rows(
    path: str | Path, convert: Callable[[Row], T], skip: Callable[[str, str], None] | None = None
) -> Iterator[T]:
    """Convert each row of a file. A row's UserError gains the file's name and the place, or else goes to `skip`."""
    where, empty = str(path), True
    try:
        for place, row in placed_rows(Path(path)):
            where = f"{path}, {place}"
            if row is not NEXT:
                empty = False
                try:
                    yield convert(checked(parse_json(row) if isinstance(row, Unparsed) else row))
                except (UserError, RecursionError) as error:
                    cause = str(error) if isinstance(error, UserError) else "it is nested too deeply"
                    if not skip:
                        raise UserError(cause) from error
                    skip(cause, place)
    except UnicodeError as error:
        raise UserError(f"{where}: not valid UTF-8 text") from error
    except UserError as error:
        raise UserError(f"{where}: {error}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path}: damaged gzip file ({error})") from error
    require(not empty, f"{path} has no rows")


def parse_json(text: str, expected: str = "one JSON object a line, or one array of them, or a .csv file") -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = error if "\n" in text else getattr(error, "msg", error)  # only an array has lines of its own
        raise UserError(f"expected {expected} ({cause})") from error


def checked(row: Any) -> Row:
    require(isinstance(row, dict), f"expected a JSON object, not a {type(row).__name__}")
    try:
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeError as error:  # a bad byte, or half a surrogate pair, which no tokenizer takes
        raise UserError("not valid UTF-8 text") from error
    return row


def refuse(path: str | None, index: int, cause: str) -> NoReturn:
    """Refuse a row that was read earlier. The file is read again to find its line."""
    if path and Path(path).is_file():
        numbers = count()
        for _ in read_rows(path, lambda row: require(next(numbers) < index, cause)):
            pass
    raise UserError(cause)


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Write all the rows or none."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with replacing(path) as draft, opener(draft, "wt", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def without_hidden_tests(row: Row) -> Row:
    """LiveCodeBench's hidden tests are gigabytes, too much to copy into every reply."""
    note = {"hidden_tests_left_out": True} if row.get("hidden_tests") else {}
    return {name: value for name, value in row.items() if name != "hidden_tests"} | note


def whole(value: object) -> str:
    """The value as text. Tables export 12 as 12.0, which is undone."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", str(value).strip())


def domain(row: Row) -> str:
    return "none" if row.get("domain") in (None, "") else str(row["domain"]).strip()


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
