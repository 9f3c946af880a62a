"""Rule graders: a row and the model's answer in, right or wrong out."""

from collections.abc import Callable

from data.records import Row
from graders.maths import same_maths


def same_text(row: Row, answer: str) -> bool:
    return answer.strip() == str(row["answer"]).strip()


GRADERS: dict[str, Callable[[Row, str], bool]] = {"exact": same_text, "math": same_maths}
