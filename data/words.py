"""Real word problems: MAWPS to train on, with its equations' steps as the thought, and SVAMP as a test beyond it."""

import operator
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen

from data import public
from data.public import column
from data.sources import Problem, Splits
from runtime.log import UserError, require
from text.overlap import loose_key
from text.rows import Row, whole

SOURCE = "https://raw.githubusercontent.com/arkilpatel/SVAMP/689d7cc"
MAWPS, SVAMP = ["data/cv_mawps/fold0/train.csv", "data/cv_mawps/fold0/dev.csv"], ["SVAMP.json"]
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def evaluate(words: Iterator[str], steps: list[tuple[Fraction, str, Fraction, Fraction]]) -> Fraction:
    """An equation in prefix form. Each operation is added to `steps`."""
    if (word := next(words)) not in OPERATIONS:
        return Fraction(word)
    left, right = evaluate(words, steps), evaluate(words, steps)
    steps.append((left, word, right, OPERATIONS[word](left, right)))
    return steps[-1][-1]


def mawps_problem(row: Row) -> Problem | None:
    """None unless every step is in whole numbers and the last gives the stated answer."""
    steps: list[tuple[Fraction, str, Fraction, Fraction]] = []
    try:
        numbers = [whole(number) for number in str(column(row, "numbers", kind=object)).split()]
        texts = column(row, "question"), column(row, "equation")
        question, equation = (re.sub(r"number(\d+)", lambda slot: numbers[int(slot[1])], text) for text in texts)
        answer, stated = evaluate(iter(equation.split()), steps), Fraction(str(column(row, "answer", kind=object)))
    except ZeroDivisionError:
        return None
    except (ValueError, IndexError, StopIteration) as error:
        raise UserError(f"not a row of MAWPS, with Question, Numbers, Equation and Answer ({error!r})") from error
    values = [value for left, _, right, result in steps for value in (left, right, result)]
    if not steps or answer != stated or any(value.denominator != 1 or value < 0 for value in values):
        return None
    thought = "\n".join("{} {} {} = {}".format(*step) for step in steps)
    return Problem(re.sub(r" (?=[.,?!;:%]|'s|n't)|(?<=\$) ", "", question), thought, str(answer), str(answer), "mawps")


def svamp_problem(row: Row) -> Problem:
    answer = whole(column(row, "answer", kind=str | int | float))
    return Problem(f"{column(row, 'body')} {column(row, 'question')}", "", answer, answer, "svamp")


def files(names: list[str], path: str | None, scratch: str, source: str = SOURCE) -> list[Path]:
    if path:
        return public.files("", "", path)
    for name in names:
        with urlopen(f"{source}/{name}", timeout=60) as response:
            Path(scratch, Path(name).name).write_bytes(response.read())
    return [Path(scratch, Path(name).name) for name in names]


def read_problems(path: str | None, test_path: str | None = None, with_svamp: bool = True) -> Splits:
    """Of MAWPS, a sixth each for the test and for DPO-tr, a tenth for validation, and the rest for SFT.

    The split is the same for every seed, so that no seed is tested on what another's settings were chosen by.
    """
    rng = random.Random(0)
    with TemporaryDirectory() as scratch:
        found = {loose_key(p.prompt): p for p in public.read_files(files(MAWPS, path, scratch), mawps_problem) if p}
        beyond = files(SVAMP, test_path, scratch) if with_svamp else []
        svamp = {loose_key(p.prompt): p for p in public.read_files(beyond, svamp_problem)}
    problems = [found[name] for name in sorted(found.keys() - svamp.keys())]
    rng.shuffle(problems)
    sixth, tenth = len(problems) // 6, len(problems) // 10
    require(tenth, f"only {len(problems)} of MAWPS's problems are in whole numbers, which is too few to split")
    test = problems[:sixth] + rng.sample(list(svamp.values()), min(sixth, len(svamp)))
    return Splits(problems[2 * sixth + tenth :], problems[sixth : 2 * sixth], test, problems[2 * sixth :][:tenth])
