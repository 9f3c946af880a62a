"""Rule graders: a row and the model's answer in, right or wrong out."""

from collections.abc import Callable

from data.records import Row
from graders.maths import same_maths


def same_text(row: Row, answer: str) -> bool:
    gold = row["answer"]
    if isinstance(gold, float) and answer.strip() == str(gold).removesuffix(".0"):  # tables export 12 as 12.0
        return True
    return answer.strip() == str(gold).strip()


GRADERS: dict[str, Callable[[Row, str], bool]] = {"exact": same_text, "math": same_maths}
