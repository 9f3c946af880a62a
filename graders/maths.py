"""Is an answer mathematically equal to the gold one?

We find the boxes that make up the final answer. math-verify compares, with its blind spots covered here.
"""

import re
from decimal import Decimal
from typing import Any

from graders import exact, prose
from runtime.log import optional_import, require
from text.rows import Row

MAX_DIGITS = 50_000
MARKUP = re.compile(r"\\(?:text[a-z]*|mathrm|q?quad|[()[\], ;])|[${}*]")
# What may stand between two boxes: words that withdraw the first, or that offer both.
CORRECTION = re.compile(r"(?i)\b(?:wait|rather|actually|correction|mistake)\b")
JOINED = re.compile(r"(?i)[ ,;/]*(?:and *)?|\W*or\b[^.]{0,40}|[^.]{0,40}\bor(?: maybe| perhaps)?\W*(?:\w *= *)?")
WORDS = re.compile(r"(?=.*[aeiouA-Z])[A-Za-z]{2,}(?: [A-Za-z]+)*")  # with no vowel or capital, xy is a product
PROSE = re.compile(r"(?<!\S)(?!(?:or|and)\b)[A-Za-z]{2,}(?![^\s.,:])")
NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]\d{2,3})?")  # 2e-1 holds Euler's number
# Between a number's groups of three digits: LaTeX's spaces and commas, or a plain, thin or unbreakable space.
GROUPING = re.compile(r"(?<=\d)(?<!\d{4})(?:\\[,;: ]|\{,\}|,\\!|[ ~\u2009\u202f\xa0])(?=\d{3}(?!\d))")
TIMES_TEN = re.compile(r" ?\\(?:times|cdot) ?10\^\{?(-?\d{1,3})\}?$")


def boxes(text: str) -> list[tuple[str, str]]:
    r"""For each \boxed{...} that closes and is not empty: the text since the box before it, and its content."""
    opened: list[re.Match[str]] = []
    found, end = [], 0
    for token in re.finditer(r"\\boxed\s*\{|\\.|[{}]", text):
        if token[0] == "{" or token[0].startswith("\\boxed"):
            opened.append(token)
        elif token[0] == "}" and opened:
            start = opened.pop()
            if start[0] != "{" and (content := text[start.end() : token.start()].strip()):
                found.append((text[end : start.start()], content))
                end = token.end()
    return found


def final_boxes(text: str) -> tuple[list[str], list[str]]:
    """The distinct boxes since the last correction, and those of them that are offered together at the end."""
    standing: list[str] = []
    offered: list[str] = []
    for gap, content in boxes(text):
        if CORRECTION.search(gap):
            standing, offered = [], []
        if not JOINED.fullmatch(MARKUP.sub("", gap)):
            offered = []
        standing = [*(box for box in standing if box != content), content]
        offered = [*(box for box in offered if box != content), content]
    return standing, offered


def ungrouped(text: str) -> str:
    return GROUPING.sub("", text).replace("\N{MINUS SIGN}", "-")


def plain(latex: str) -> str:
    """A lone number in plain digits, so that a whole one is exact. Anything else loses the max of m_{max}."""
    number = TIMES_TEN.sub(lambda power: f"e{int(power[1]):+03}", latex)
    if NUMBER.fullmatch(number):
        return re.sub(r"\.0+$", "", f"{Decimal(number.replace(',', '')):f}")
    return re.sub(r"_\{(?:\\text\{|\\)?(?:max|min) *\}+", "", latex)  # math-verify cannot parse it


def loosened(latex: str) -> str:
    """With each plus-or-minus written out, and without percent signs, degree signs or a closing "for all"."""
    if 0 < len(re.findall(r"\\pm(?![a-z])", latex)) <= 4:
        return ", ".join(loosened(latex.replace(r"\pm", sign, 1)) for sign in "+-")
    return re.sub(r"\\?%|°|,? ?(?:\\q?quad ?)?(?:\\forall|\\text\{ ?for all)[^=]*$", "", latex)


def parsed(latex: str, algebra: bool = False) -> list[Any]:
    from math_verify import parse

    guard = r"\," if algebra and latex[-1:].isalpha() else ""  # or the last letters of \frac12 ab are taken for a unit
    return parse(rf"\boxed{{{latex}{guard}}}")


def verified(gold: list[Any], given: list[Any]) -> bool:
    """math-verify ignores a difference below a fixed number of digits, so that number must follow the values' size."""
    from math_verify import verify
    from sympy import Float, Integer, Pow, Tuple, exp, factorial

    both = Tuple(*(one for one in gold + given if not isinstance(one, str)))
    decimals = both.atoms(Float)
    places = max([6, *(3 - Decimal(str(number)).adjusted() for number in decimals)])  # at least 4 significant digits
    exponents = Tuple(*(power.args[-1] for power in both.atoms(Pow, exp, factorial))).atoms(Integer)
    largest = max(map(abs, map(int, exponents)), default=0)
    digits = places + 9 if decimals and largest < 10 else 300 + 10 * largest  # a decimal holds only 15 digits
    return verify(gold, given, min(places, MAX_DIGITS), min(digits, MAX_DIGITS), allow_set_relation_comp=True)


def as_words(text: str) -> str:
    return " ".join(MARKUP.sub("", text).split()).rstrip(".")


def equal(gold: str, given: str) -> bool:
    words = [as_words(gold), as_words(given)]
    if all(map(WORDS.fullmatch, words)):  # as products of letters, "on" would equal "no"
        return words[0].lower() == words[1].lower()
    (name, *value), (given_name, *given_value) = gold.split("="), given.split("=")
    if len(value) == len(given_value) == 1 and name.split() == given_name.split():  # math-verify takes N=n for N=n+1
        gold, given = value[0], given_value[0]
    values = parsed(gold.split("=")[-1]) + parsed(given.split("=")[-1])
    algebra = any(getattr(one, "free_symbols", None) for one in values)
    readings = dict.fromkeys([(gold, given), (loosened(gold), loosened(given))])
    return any(verified(parsed(ours, algebra), parsed(theirs, algebra)) for ours, theirs in readings)


def within(tolerance: float, gold: str, given: str) -> bool:
    """For decimals and fractions only, since evaluating anything else may take for ever."""
    found = parsed(loosened(gold)) + parsed(loosened(given))
    numbers = [Decimal(str(one.evalf())) for one in found if getattr(one, "is_Number", False) and one.is_finite]
    return len(numbers) == 2 and abs(numbers[0] - numbers[1]) <= Decimal(str(tolerance))


def check(row: Row) -> None:
    optional_import("math_verify", "grading maths")
    exact.check(row)
    require(isinstance(row.get("tolerance"), int | float | None), "'tolerance' must be a number")


def grade(row: Row, answer: str) -> bool:
    from math_verify import parse

    def right(given: str) -> bool:
        given = plain(given)
        return equal(gold, given) or bool(row.get("tolerance") and within(row["tolerance"], gold, given))

    gold, text = plain(ungrouped(str(row["answer"]).strip())), ungrouped(exact.untagged(answer))
    if exact.grade(row, answer):  # math-verify finds no expression in LaTeX without delimiters
        return True
    standing, offered = final_boxes(text)
    if not offered:
        formula_in_tags = exact.untagged(answer) != answer.strip() and not PROSE.search(text)
        if formula_in_tags or NUMBER.fullmatch(text.rstrip(" \\%")):
            return right(text.strip("*").rstrip("."))
        in_words = bool(WORDS.fullmatch(as_words(gold)))
        if given := prose.answer_in(text, str(row.get("prompt") or row.get("messages")), in_words):
            return right(given)
        return verified(parsed(gold), parse(text))
    # A gold with commas may have been given one part to a box.
    counts = range(max(2, len(offered)), min(len(standing), gold.count(",") + 1) + 1)
    return all(map(right, offered)) or any(right(", ".join(standing[-count:])) for count in counts)
