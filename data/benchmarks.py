"""Public benchmarks as prompts files. `question` is a row's problem without our instruction."""

import json
import random
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from data import public
from data.public import column
from data.sources import gsm8k_problem
from runtime.log import UserError, require
from text.rows import Row

BOX = "Solve the problem, and give the final answer in \\boxed{}."


def maths(question: str, gold: str, domain: str | None, note: str = "") -> Row:
    require(question and gold, "needs a problem and its answer")
    return {"prompt": f"{question}\n\n{BOX}{note}", "question": question, "answer": gold, "domain": domain}


def aime(row: Row) -> Row:
    gold = str(column(row, "answer", kind=str | int | float)).removesuffix(".0")
    require(gold.isdecimal(), f"an AIME answer is a whole number, not {gold}")
    return maths(column(row, "problem", "question"), str(int(gold)), None)


def math500(row: Row) -> Row:
    return maths(column(row, "problem"), str(column(row, "answer", kind=str | int | float)), row.get("subject"))


def gsm8k(row: Row) -> Row:
    problem = gsm8k_problem(row)
    return maths(problem.prompt, problem.answer, None)


def olympiad(row: Row) -> Row:
    gold = ",".join(map(str, column(row, "final_answer", kind=list))).replace("$", "").strip().rstrip(".")
    gold = "(0,4]" if gold == "t(0,4]" else gold  # a typo in the source
    gold = re.sub(r",\s*", ", ", gold) if row.get("is_multiple_answer") else gold  # 100,125 is not one number
    question = "\n\n".join(filter(None, [row.get("context"), column(row, "question")]))
    note = " Put all the answers in one box, with commas between them." if row.get("is_multiple_answer") else ""
    note += f" Its unit is {row['unit']}, which stays outside the box." if row.get("unit") else ""
    tolerances = [float(part) for part in str(row.get("error") or "").split(",") if part.strip()]
    return maths(question, gold, row.get("subfield"), note) | ({"tolerance": min(tolerances)} if tolerances else {})


def gpqa(seed: int, row: Row) -> Row:
    question = column(row, "question")
    options = [column(row, name) for name in ("correct answer", *(f"incorrect answer {n}" for n in (1, 2, 3)))]
    order = random.Random(f"{seed} {question}").sample(range(4), 4)
    listed = "\n".join(f"{letter}) {options[index]}" for letter, index in zip("ABCD", order, strict=True))
    prompt = f"{question}\n\n{listed}\n\nEnd your reply with 'Answer: X', where X is the letter of the right option."
    gold = "ABCD"[order.index(0)]
    return {"prompt": prompt, "question": question, "answer": gold, "domain": row.get("High-level domain")}


def ifeval(row: Row) -> Row:
    rules = {name: column(row, name, kind=list) for name in ("instruction_id_list", "kwargs")}
    return {"id": row.get("key"), "prompt": column(row, "prompt")} | rules


def livecodebench(row: Row) -> Row:
    question, starter = column(row, "question_content"), row.get("starter_code")
    how = f"Complete this code:\n```python\n{starter}\n```" if starter else "Read standard input and print the answer."
    ending = "End your reply with the whole program in one code block."
    try:
        tests, metadata = (json.loads(column(row, name)) for name in ("public_test_cases", "metadata"))
    except ValueError as error:
        raise UserError("needs JSON as 'public_test_cases' and 'metadata'") from error
    return {
        "id": column(row, "question_id", kind=str | int),
        "prompt": f"{question}\n\nSolve this in Python. {how}\n{ending}",
        "question": question,
        "domain": row.get("difficulty"),
        "contest_date": row.get("contest_date") and str(row["contest_date"]),
        "tests": tests,
        "hidden_tests": column(row, "private_test_cases"),
        "function": metadata.get("func_name"),
    }


def arena(row: Row) -> Row:
    named = {"id": column(row, "uid"), "prompt": column(row, "prompt"), "category": column(row, "category").lower()}
    return named | {"domain": row.get("subcategory")}


ARENA = ("lmarena-ai/arena-hard-auto", "data/arena-hard-v2.0/question.jsonl")
HUB = {
    "aime24": ("HuggingFaceH4/aime_2024", "data/*.parquet"),
    "aime25": ("math-ai/aime25", "test.jsonl"),
    "olympiadbench": ("Hothan/OlympiadBench", "*OE_TO_maths_en_COMP*.parquet"),
    "math500": ("HuggingFaceH4/MATH-500", "test.jsonl"),
    "gsm8k-test": ("openai/gsm8k", "main/test-*.parquet"),
    "gpqa": ("Idavidrein/gpqa", "gpqa_diamond.csv"),
    "ifeval": ("google/IFEval", "*.jsonl"),
    "livecodebench": ("livecodebench/code_generation_lite", "test*.jsonl"),
    "arena-hard": ARENA,
    "arena-creative": ARENA,
}
TASKS = dict.fromkeys(["aime24", "aime25", "olympiadbench", "math500", "gsm8k-test"], "math")
TASKS |= {"gpqa": "choice", "ifeval": "ifeval", "livecodebench": "code"}
TASKS |= dict.fromkeys(["tiny", "smol", "worded"], "exact")  # the generated tasks' test files
BASELINES = {
    "arena-hard": ("hard_prompt", "data/arena-hard-v2.0/model_answer/o3-mini-2025-01-31.jsonl"),
    "arena-creative": ("creative_writing", "data/arena-hard-v2.0/model_answer/gemini-2.0-flash-001.jsonl"),
}


def arena_answer(row: Row) -> tuple[str, str]:
    match row:
        case {"uid": uid, "messages": [*_, {"content": {"answer": str(answer)}}]}:
            return uid, answer
    raise UserError("is not a row of Arena-Hard's answer files")


def read_arena(name: str, path: str | None) -> list[Row]:
    """One category's questions. Each has its official baseline's reply, unless the path is the questions alone."""
    category, answers = BASELINES[name]
    rows = [row for row in public.read_files(public.files(*ARENA, path), arena) if row["category"] == category]
    require(rows, f"{path or ARENA[0]} has no question in the category {category}")
    if path and Path(path).is_file():
        return rows
    found = dict(public.read_files(public.files(ARENA[0], answers, path), arena_answer))
    missing = sum(row["id"] not in found for row in rows)
    require(not missing, f"{answers} has no reply to {missing} of the questions")
    return [row | {"baseline": found[row["id"]]} for row in rows]


def read_benchmark(name: str, path: str | None, seed: int) -> Iterator[Row]:
    converters: dict[str, Callable[[Row], Row]] = {"aime24": aime, "aime25": aime, "olympiadbench": olympiad}
    converters |= {"math500": math500, "gsm8k-test": gsm8k, "gpqa": partial(gpqa, seed)}
    converters |= {"ifeval": ifeval, "livecodebench": livecodebench}
    convert = converters.get(name)
    rows = public.read_files(public.files(*HUB[name], path), convert) if convert else read_arena(name, path)
    for number, row in enumerate(rows):
        given = {key: value for key, value in row.items() if value is not None}
        yield {"id": f"{name}-{number}", "domain": name} | given
