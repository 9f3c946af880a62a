"""Is an answer mathematically equal to the gold one? math-verify decides."""

import re
from decimal import Decimal

from data.records import Row
from runlog import UserError


def last_boxed(text: str) -> str | None:
    r"""The content of the last \boxed{...} that closes."""
    starts: list[int | None] = []  # for each open brace, where its content starts if it is a box
    content = None
    for token in re.finditer(r"\\boxed\s*\{|\\.|[{}]", text):
        if token[0] == "{":
            starts.append(None)
        elif token[0].startswith("\\boxed"):
            starts.append(token.end())
        elif token[0] == "}" and starts and (start := starts.pop()):
            content = slice(start, token.start())
    return text[content] if content else None


def same_maths(row: Row, answer: str) -> bool:
    try:
        from math_verify import parse, verify
    except ModuleNotFoundError as error:
        raise UserError("grading maths needs math-verify: pip install math-verify") from error

    gold = row["answer"]
    if isinstance(gold, float):
        gold = f"{Decimal(str(gold)):f}"  # LaTeX would read the e of 1e-05 as Euler's number
    if answer.strip() == str(gold).strip():  # math-verify finds no expression in LaTeX without delimiters
        return True
    boxed = last_boxed(answer)
    return verify(parse(rf"\boxed{{{gold}}}"), parse(answer if boxed is None else rf"\boxed{{{boxed}}}"))
