"""Does a program pass all of a problem's tests, by LiveCodeBench's rules?

Each test runs in a fresh sandbox that is given only the input. The comparison happens out here.
"""

import base64
import json
import pickletools
import re
import sys
import textwrap
import zlib
from decimal import Decimal, InvalidOperation
from typing import Any

from graders import sandbox
from runtime.log import UserError, require
from text.rows import Row

UNPACKED_BYTES = 1 << 30
PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}
BLOCK = re.compile(r"(?s)```[ \t]*+(\w*+)[^`\n]*\n((?:(?!```).)*+)```(?!`*\w)")  # its label and its body
PYTHON_LABELS = ("python", "python3", "py", "")
SHELL_PROMPTS = (">>>", "$")


def unpack(packed: str) -> Any:
    """Plain JSON, or base64 of zlib of a pickled JSON string. The pickle is only read: loading one can run code."""
    try:
        if packed.lstrip().startswith("["):
            return json.loads(packed)
        inflater = zlib.decompressobj()
        pickled = inflater.decompress(base64.b64decode(packed), UNPACKED_BYTES)
        require(inflater.eof, f"hidden_tests is cut short, or unpacks to more than {UNPACKED_BYTES:,} bytes")
        found = [(op.name, value) for op, value, _ in pickletools.genops(pickled) if op.name not in PICKLE_FRAMING]
        require(len(found) == 1 and "UNICODE" in found[0][0], "the pickle in hidden_tests must hold only one string")
        return json.loads(str(found[0][1]))
    except (ValueError, zlib.error) as error:
        raise UserError(f"hidden_tests is not in LiveCodeBench's encoding ({error})") from error


def checked_tests(row: Row, field: str) -> list[dict[str, str]]:
    if not row.get(field):
        return []
    tests = unpack(row[field]) if field == "hidden_tests" else row[field]
    shape = f'{field} must be a list of {{"input": text, "output": text}}'
    require(isinstance(tests, list), shape)
    for test in tests:
        require(isinstance(test, dict) and all(isinstance(test.get(key), str) for key in ("input", "output")), shape)
        if row.get("function"):
            try:
                for text in (*test["input"].strip().split("\n"), test["output"]):
                    json.loads(text)
            except ValueError as error:
                raise UserError(f"{field} of a function need JSON on each input line and as output") from error
    return tests


def check(row: Row) -> None:
    require(not row.get("hidden_tests_left_out"), "its hidden tests were left out: grade it with eval.py --responses")
    for field in ("hidden_tests", "function"):
        require(isinstance(row.get(field), str | None), f"{field} must be text")
    require((row.get("function") or "absent").isidentifier(), "function must be a method's name")
    require(checked_tests(row, "tests") or unpack(row.get("hidden_tests") or "[]"), "a code problem needs tests")
    sandbox.probe()


def same_line(line: str, expected: str) -> bool:
    try:
        return line == expected or [*map(Decimal, line.split())] == [*map(Decimal, expected.split())]
    except InvalidOperation:
        return False


def passes(program: str, test: dict[str, str], function: str) -> bool:
    output = sandbox.run(program, test["input"], function)
    if output is None:
        return False
    if function:
        try:
            return json.loads(output) == json.loads(test["output"])
        except (ValueError, RecursionError):
            return False
    lines, expected = (text.strip().split("\n") for text in (output, test["output"]))
    return len(lines) == len(expected) and all(map(same_line, map(str.strip, lines), map(str.strip, expected)))


def program_in(answer: str, function: str) -> str | None:
    """The last Python block that defines the function, or prints if there is none. Failing that, the last block."""
    blocks = BLOCK.findall(answer.replace("\r\n", "\n"))
    sign = rf"\bdef {function}\b" if function else r"\bprint ?\(|\bstdout\b|\bwrite\("
    python = [(label, body) for label, body in blocks if label.lower() in PYTHON_LABELS and re.search(sign, body)]
    programs = [(label, body) for label, body in python if not body.lstrip().startswith(SHELL_PROMPTS)]
    return textwrap.dedent((programs or blocks)[-1][1]).rstrip() if blocks else None


def grade(row: Row, answer: str) -> bool:
    function = row.get("function") or ""
    program = program_in(answer, function)
    if program is None or not all(passes(program, test, function) for test in checked_tests(row, "tests")):
        return False
    try:  # only now, because hidden tests can be large
        hidden = checked_tests(row, "hidden_tests")
    except UserError as error:
        print(f"Problem {row.get('id', 'without an id')} counts as failed: {error}", file=sys.stderr)
        return False
    return all(passes(program, test, function) for test in hidden)
