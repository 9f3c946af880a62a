"""Where problems come from: three generated tasks, GSM8K and MAWPS. Each gives a thought and a gold answer."""

import math
import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, cycle, islice

from data import public
from runtime.log import require
from text.overlap import loose_key
from text.rows import Row


@dataclass(frozen=True)
class Problem:
    prompt: str
    thought: str
    reply: str  # the answer as the model should write it
    answer: str  # the gold answer
    domain: str


@dataclass(frozen=True)
class Splits:
    sft: list[Problem]
    prompts: list[Problem]
    test: list[Problem]
    validation: list[Problem] = field(default_factory=list)


@dataclass(frozen=True)
class Task:
    """Arithmetic on digits. The more there are, the less a model can do without writing down its steps."""

    base: int  # digits are below this
    kinds: list[tuple[str, int, Callable[[list[int], str], Problem]]]  # domain, digits, how to pose them


def remainder(divisor: int, digits: list[int], domain: str) -> Problem:
    """Long division: the thought is the remainder after each digit. Modulo 5 the last digit is a shortcut."""
    steps = "".join(map(str, accumulate(digits, lambda rest, digit: (10 * rest + digit) % divisor)))
    return Problem("".join(map(str, digits)) + f"%{divisor}", steps, steps[-1], steps[-1], domain)


def plain_sum(digits: list[int], domain: str) -> Problem:
    sums = list(accumulate(digits))
    steps = [f"{before}+{digit}={before + digit}" for before, digit in zip(sums, digits[1:], strict=False)]
    return Problem("+".join(map(str, digits)), ", ".join(steps), str(sums[-1]), str(sums[-1]), domain)


def worded_sum(digits: list[int], domain: str) -> Problem:
    return replace(plain_sum(digits, domain), prompt=f"What is {' plus '.join(map(str, digits))}?")


mod5, mod7 = partial(remainder, 5), partial(remainder, 7)
TASKS = {
    "tiny": Task(4, [("easy", 2, mod7), ("medium", 6, mod5), ("medium", 6, mod7), ("hard", 12, mod7)]),
    "smol": Task(10, [("easy", 2, plain_sum), ("medium", 3, plain_sum), ("hard", 5, plain_sum)]),
    "worded": Task(10, [("easy", 2, worded_sum), ("medium", 3, worded_sum), ("hard", 5, worded_sum)]),
}


def generate(task: Task, sft_size: int, prompts_size: int, test_size: int, rng: random.Random) -> Splits:
    """Equal shares of each domain. The splits share only easy problems, where there are too few to spare a test set."""
    splits = Splits([], [], [])
    domains = Counter(domain for domain, _, _ in task.kinds)
    for domain, length, pose in task.kinds:
        parts = len(domains) * domains[domain]
        sizes = [math.ceil(size / parts) for size in (sft_size, prompts_size, test_size)]
        space = task.base**length
        codes = rng.sample(range(space), min(space, sum(sizes)))
        problems = [pose([code // task.base**i % task.base for i in range(length)], domain) for code in codes]
        pools = [problems] * 3
        if space >= 2 * sizes[2] + 2 or domain != "easy":
            tested = min(sizes[2], space // 2)
            rest = problems[tested:]
            cut = min(max(1, len(rest) * sizes[0] // (sizes[0] + sizes[1])), len(rest) - 1)
            pools = [rest[:cut], rest[cut:], problems[:tested]]
        for split, pool, size in zip((splits.sft, splits.prompts, splits.test), pools, sizes, strict=True):
            split += islice(cycle(pool), size)
    return splits


def gsm8k_problem(row: Row) -> Problem:
    row = {name.strip().casefold(): value for name, value in row.items()}
    needs = "a GSM8K row needs text as 'question', and steps then '#### gold' as its 'answer'"
    require(isinstance(row.get("question"), str) and isinstance(row.get("answer"), str), needs)
    steps, _, gold = (part.strip() for part in row["answer"].replace("\r\n", "\n").rpartition("####"))
    require(row["question"].strip() and steps and gold, needs)
    gold = gold.replace(",", "")
    thought = re.sub("<<.*?>>", "", steps)  # notes for a calculator
    return Problem(row["question"].strip(), thought, rf"The answer is \boxed{{{gold}}}.", gold, "gsm8k")


def read_gsm8k(path: str | None, split: str) -> list[Problem]:
    """A split's distinct problems, from a JSON Lines or parquet file, or else from the hub."""
    problems = public.read_files(public.files("openai/gsm8k", f"main/{split}-*.parquet", path), gsm8k_problem)
    return list({problem.prompt: problem for problem in problems}.values())


def gsm8k(path: str | None, test_path: str | None, rng: random.Random) -> Splits:
    """Half the training problems for SFT and half for DPO-tr. A lone file gives up a tenth as the test set."""
    train = read_gsm8k(path, "train")
    rng.shuffle(train)
    test = read_gsm8k(test_path, "test") if test_path or not path else train[: math.ceil(len(train) / 10)]
    held = {loose_key(problem.prompt) for problem in test}
    train = [problem for problem in train if loose_key(problem.prompt) not in held]
    require(len(train) >= 2, "too few GSM8K problems are left for training once the test set is taken out")
    return Splits(train[: len(train) // 2], train[len(train) // 2 :], test)
