"""What users wait for, timed as whole commands, and what must not grow: memory with the vocabulary, cost with rows."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import gettempdir, mkdtemp

from benchmarks.cpu import Bench
from benchmarks.timing import Contender, Rows, Turn, race
from data.sources import Problem
from prepare import problem_pair
from runtime.flags import ROOT, flags_of
from runtime.log import require
from text.rows import Row, write_rows
from weights import checkpoint, export

# A process starts with its parent's peak memory, so a small one stands between.
MEASURE = """import resource, subprocess, sys, time
began, code = time.perf_counter(), subprocess.run(sys.argv[1:], capture_output=True).returncode
print([time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024, code])"""
LOGPROBS = """import torch
from benchmarks.common import plain_logprobs
from ops.logprobs import token_logprobs
hidden, weight = (torch.empty(rows, 576).normal_(0, 0.2).requires_grad_() for rows in (4096, 151936))
"""


def python(*words: str, **flags: object) -> Contender:
    """`python WORDS FLAGS`, start-up included. A command that is given data writes to a new --out each turn."""

    def turn(seed: int) -> Turn:
        argv = [*words, *flags_of(flags), *([f"--out={mkdtemp()}/out"] if "data" in flags else [])]
        done = subprocess.run([sys.executable, "-c", MEASURE, sys.executable, *argv], cwd=ROOT, capture_output=True)
        seconds, peak, code = json.loads(done.stdout)
        require(code == 0, f"this failed: {' '.join(argv)}")
        return Turn(seconds, peak=peak)

    return turn


def rows_file(bench: Bench, count: int, rows: Callable[[Problem], Iterable[Row]]) -> Path:
    problems = (replace(problem, prompt=f"{n}. {problem.prompt}") for n, problem in enumerate(cycle(bench.problems)))
    path = Path(mkdtemp(), "rows.jsonl")
    write_rows(path, islice((row for problem in problems for row in rows(problem)), count))
    return path


def waits(bench: Bench) -> Rows:
    source, judge = checkpoint.read(bench.cpu_model), Path(mkdtemp(), "judge")
    weights = {name: weight for name, weight in source.weights.items() if name != checkpoint.HEAD}
    weights["score.weight"] = weights[checkpoint.EMBEDDING][:1]  # which makes it a reward model
    export.write(judge, replace(source, weights=weights), {}, "")
    long = rows_file(bench, 4, lambda problem: [{"prompt": (problem.prompt * 200)[:16_000]}])
    replies = rows_file(bench, 256, lambda problem: [{"prompt": problem.prompt, "response": problem.thought}])
    sample = partial(python, "sample.py", model=bench.cpu_model, dtype=bench.dtype, temperature=0)
    cases = {f"One reply of {n} tokens": sample(prompt="Write a long story.", max_new_tokens=n) for n in (1, 200)}
    cases["4 prompts of 16,000 characters, 64 tokens each"] = sample(data=long, max_new_tokens=64)
    cases["A reward model on 256 replies"] = python("reward.py", reward=judge, dtype=bench.dtype, data=replies)
    return race("Whole commands", cases, bench.repeats)


def logprobs(bench: Bench) -> Rows:
    lines = {"Only the inputs and the weight's gradient": "gradient = torch.ones_like(weight)"}
    for name in ("token_logprobs", "plain_logprobs"):
        lines[name] = f"{name}(hidden, weight, torch.randint(151936, (4096,))).sum().backward()"
    cases = {name: python("-c", LOGPROBS + line) for name, line in lines.items()}
    return race("Log-probs with backward, 4,096 tokens x 151,936, in fp32", cases, bench.repeats)


def scaling(bench: Bench) -> Rows:
    """Ten times the rows. On the toy model, so that a cost that grows too fast is not hidden behind matrix products."""
    files = {n: rows_file(bench, n, lambda problem: filter(None, problem_pair(problem))) for n in (10_000, 100_000)}
    cases = {f"{n} rows": python("sft.py", data=file, max_steps=1, val_share=0) for n, file in files.items()}
    yield from race("sft.py up to its first update", cases, bench.repeats)

    toy = next(Path(gettempdir()).glob("*/out/model"))
    sample = partial(python, "sample.py", preset="tiny", model=toy, max_new_tokens=16)
    files = {n: rows_file(bench, n, lambda problem: [{"prompt": problem.prompt}]) for n in (500, 5000)}
    yield from race("sample.py", {f"{n} rows": sample(data=file) for n, file in files.items()}, bench.repeats)

    row = {"prompt": "The same", "answer": "1", "response": "1"}
    files = {n: rows_file(bench, n, lambda _: [row]) for n in (5000, 50_000)}
    cases = {f"{n} rows": python("eval.py", task="exact", data=file, responses=file) for n, file in files.items()}
    yield from race("eval.py --responses", cases, bench.repeats)


PARTS = {"waits": waits, "logprobs": logprobs, "scaling": scaling}
