"""A paper's table: evaluations grouped by seed, with intervals and paired differences.

Folders whose paths differ only in "seedN" are one method's seeds. The bootstrap draws both seeds and prompts
(Sellam et al., arXiv 2106.16163). All methods share its draws, which is what pairs their differences.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from report.saved import names_of
from report.summary import all_tokens, resampled, with_interval
from report.tables import Cells, spaced
from runtime.log import require
from text.chats import conversation
from text.rows import Row, domain, grouped, read_rows

SEED = re.compile(r"[-_]?(?<![a-z])seed[-_]?(\d+)", re.IGNORECASE)
MEASURES, RANDOM = ("score", "thinks", "tokens"), "random-router"
Results = dict[str, dict[str, list[float]]]  # by method, then by measure: a value and its interval


@dataclass(frozen=True)
class Method:
    seeds: dict[int, dict[str, list[Row]]]  # each seed's replies, by prompt
    forced: str | None  # the mode, if all of its replies were forced into one

    @property
    def prompts(self) -> set[str]:
        return {prompt for replies in self.seeds.values() for prompt in replies}


def graded(row: Row) -> Row:
    require({"reward", "mode", "tokens"} <= row.keys(), "is not a row from eval.py")
    kept = {name: row.get(name) for name in ("reward", "asked", "dpo_round", "prompt_number")} | {
        "weight": row.get("judge_weight", 1)
    }
    return kept | {
        "length": sum(len(turn["content"]) for turn in conversation(row)),
        "text": str(conversation(row)),
        "domain": domain(row),
        "thinks": row["mode"] == "think",
        "tokens": all_tokens(row),
    }


def by_prompt(rows: list[Row]) -> dict[str, list[Row]]:
    """A prompt is known by its text, since ids recur in other files. One that a file repeats counts each time."""
    prompts = grouped(rows, lambda row: row["prompt_number"]).values()
    alike = grouped(prompts, lambda replies: replies[0]["text"])
    return {f"{n} {text}": replies for text in alike for n, replies in enumerate(alike[text])}


def read_methods(folders: list[str]) -> dict[str, Method]:
    found: dict[Path, dict[int, list[Row]]] = defaultdict(dict)
    for folder in folders:
        path = str(Path(folder).resolve())
        method, seed = Path(SEED.sub("", path)), int([0, *SEED.findall(path)][-1])
        require(seed not in found[method], f"{folder} repeats seed {seed} of {method.name}")
        rows = list(read_rows(f"{folder}/rows.jsonl", graded))
        last = max(row["dpo_round"] or 0 for row in rows)
        found[method][seed] = [row for row in rows if row["reward"] is not None and (row["dpo_round"] or 0) == last]
    methods = {}
    for name, seeds in zip(names_of(list(found)), found.values(), strict=True):
        asked = {row["asked"] for rows in seeds.values() for row in rows}
        forced = asked.pop() if len(asked) == 1 else None
        methods[name] = Method({seed: by_prompt(seeds[seed]) for seed in sorted(seeds)}, forced)
    return methods


@np.errstate(invalid="ignore")
def draws(method: Method, prompts: list[str]) -> np.ndarray:
    """[3, 1 + RESAMPLES]: the score, think rate and tokens on these prompts, and then in each draw."""
    sums = np.zeros((len(method.seeds), len(prompts), 5))
    for s, replies in enumerate(method.seeds.values()):
        for p, rows in enumerate(map(replies.get, prompts)):
            values = [(r["reward"] * r["weight"], r["thinks"], r["tokens"], r["weight"], 1) for r in rows or ()]
            sums[s, p] = np.array(values, dtype=float).mean(0) if values else 0
    totals = np.einsum("ds,sdm->md", resampled(len(sums), seed=1), resampled(len(prompts)) @ sums)
    return totals[:3] / totals[[3, 4, 4]]


def by_length(never: Method, always: Method, prompts: list[str], tokens: np.ndarray) -> np.ndarray:
    """In each draw, the score of a router that thinks on the longest prompts until it has spent these tokens."""

    def means(method: Method, prompt: str) -> np.ndarray:
        rows = [row for replies in method.seeds.values() for row in replies.get(prompt, [])]
        return np.array([(row["reward"], row["tokens"], row["length"]) for row in rows], dtype=float).mean(0)

    direct, think = (np.array([means(method, prompt) for prompt in prompts]) for method in (never, always))
    weights, order = resampled(len(prompts)), np.argsort(-direct[:, 2], kind="stable")
    gains, costs = (
        (weights @ direct[:, n])[:, None]
        + np.pad(weights * (think - direct)[:, n], ((0, 0), (1, 0)))[:, [0, *order + 1]].cumsum(1)
        for n in (0, 1)
    )
    return np.array([np.interp(*draw) for draw in zip(tokens, np.maximum.accumulate(costs, 1), gains, strict=True)])


@np.errstate(invalid="ignore", divide="ignore")
def compare(methods: dict[str, Method], against: str, prompts: set[str]) -> Results:
    """A difference is over the prompts that both sides have."""

    def on_shared(*sides: Method) -> list[np.ndarray]:
        shared = sorted(prompts.intersection(*(side.prompts for side in sides)))
        return [draws(side, shared) for side in sides] if shared else []

    ends = [[method for method in methods.values() if method.forced == mode] for mode in ("direct", "think")]
    forced = [end[0] for end in ends] if all(ends) else []  # of several, the first
    results: dict[str, dict[str, np.ndarray]] = {}
    for name, method in methods.items():
        if forced and not method.forced and RANDOM not in results and (sides := on_shared(*forced)):
            results[RANDOM] = dict(zip(MEASURES, (sides[0] + sides[1]) / 2, strict=True))
        if not (alone := on_shared(method)):
            continue
        results[name] = row = dict(zip(MEASURES, alone[0], strict=True))
        if name != against and (sides := on_shared(method, methods[against])):
            row["score_difference"], _, row["tokens_difference"] = sides[0] - sides[1]
        if forced and method not in forced and (sides := on_shared(method, *forced)):
            (score, thinks, tokens), never, always = sides
            shares = {"at_rate": thinks, "at_tokens": ((tokens - never[2]) / (always[2] - never[2])).clip(0, 1)}
            row |= {key: score - never[0] - share * (always[0] - never[0]) for key, share in shares.items()}
            shared = sorted(prompts.intersection(method.prompts, *(end.prompts for end in forced)))
            row["over_length"] = score - by_length(forced[0], forced[1], shared, tokens)
    return {name: {key: with_interval(values) for key, values in row.items()} for name, row in results.items()}


def by_part(methods: dict[str, Method], against: str) -> dict[str, Results]:
    """For all prompts, and for each domain if there are several."""
    seeds = [seed for method in methods.values() for seed in method.seeds.values()]
    domains = {prompt: rows[0]["domain"] for seed in seeds for prompt, rows in seed.items()}
    groups = grouped(domains, lambda prompt: domains[prompt].casefold()).values()
    parts = {"all": list(domains)} | {f"domain {domains[group[0]]}": group for group in groups if len(groups) > 1}
    return {name: compare(methods, against, set(prompts)) for name, prompts in parts.items()}


def cells_of(results: Results, measure: str, against: str) -> list[Cells]:
    """A table of the values, and one of the differences if there are any."""
    scale = 1 if measure == "reward" else 100
    digits = ".1f" if scale == 100 else ".3g"
    values = {"score": (measure, scale, digits), "thinks": ("think rate", 100, ".0f"), "tokens": ("tokens", 1, ".1f")}
    differences = {
        "score_difference": (f"{measure} less {spaced(against)}", scale, f"+{digits}"),
        "tokens_difference": (f"tokens less {spaced(against)}", 1, "+.1f"),
        "at_rate": ("over random, same think rate", scale, f"+{digits}"),
        "at_tokens": ("over random, same tokens", scale, f"+{digits}"),
        "over_length": ("over prompt length, same tokens", scale, f"+{digits}"),
    }

    def cell(estimate: list[float], factor: int, spec: str) -> str:
        value, low, high = (format(factor * number, spec) for number in estimate)
        return "-" if "nan" in value else value if low == high or "nan" in low else f"{value} ({low}, {high})"

    def cells(columns: dict[str, tuple[str, int, str]]) -> Cells:
        rows = {
            name: {title: cell(row[key], factor, spec) for key, (title, factor, spec) in columns.items() if key in row}
            for name, row in results.items()
        }
        return {name: row for name, row in rows.items() if row}

    return [found for columns in (values, differences) if (found := cells(columns))]
