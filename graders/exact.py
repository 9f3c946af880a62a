"""Is the answer the gold one, character for character?"""

import re
from unicodedata import normalize

from runtime.log import require
from text.rows import Row, whole

JSON_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")


def untagged(answer: str) -> str:
    """What stands in the last <answer> tags, or else the whole answer."""
    before, _, _ = answer.rpartition("</answer>")
    _, opened, content = before.rpartition("<answer>")
    return content.strip() if opened and content.strip() else answer.strip()


def check(row: Row) -> None:
    gold = row.get("answer")
    valid = isinstance(gold, str | int | float) and gold == gold and str(gold).strip()  # NaN != NaN
    require(valid, "needs a gold 'answer', as text or a number")


def grade(row: Row, answer: str) -> bool:
    gold, answer = (normalize("NFC", str(text).strip()) for text in (row["answer"], answer))
    given = {answer, untagged(answer)}
    # JSON's 2.50 and true come to us as 2.5 and True, so how the file spelt them is unknown.
    if isinstance(row["answer"], bool):
        return gold.lower() in map(str.lower, given)
    if isinstance(row["answer"], float):
        return row["answer"] in map(float, filter(JSON_NUMBER.fullmatch, given))
    return bool({gold, whole(gold)} & given)
