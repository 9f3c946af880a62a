"""A paper's table: methods over their seeds, with intervals and paired differences.

The bootstrap draws both seeds and prompts (Sellam et al., arXiv 2106.16163). All methods share its draws, which is
what pairs their differences. A measure is an array here: its value, and then its value in each draw.
"""

import numpy as np
import pandas as pd

from report import draws, with_interval
from report.saved import methods_of
from report.summary import affordable_rate, all_tokens, random_router, resampled
from report.tables import Cells, show, spaced
from runtime.log import require
from text.chats import conversation
from text.overlap import prompt_key
from text.rows import Row, domain, read_rows

Methods = dict[str, pd.DataFrame]  # each one's graded replies, from all its seeds
Results = dict[str, dict[str, list[float]]]  # by method, then by measure: a value and its interval
MEASURES, RANDOM = ("score", "think_rate", "mean_tokens"), "random-router"
SUMS = ["points", "thinks", "tokens", "weight", "count"]  # the score is points / weight, and the others are over count


def graded(row: Row) -> Row:
    require({"reward", "mode", "tokens"} <= row.keys(), "is not a row from eval.py")
    turns, weight = conversation(row), row.get("judge_weight", 1)
    prompt = {"text": prompt_key(row), "length": sum(len(turn["content"]) for turn in turns), "domain": domain(row)}
    place = {"number": row.get("prompt_number", 0), "round": row.get("dpo_round") or 0, "asked": row.get("asked")}
    place["budgeted"] = bool(row.get("budgeted"))
    values = row["reward"] and row["reward"] * weight, row["mode"] == "think", all_tokens(row), weight, 1
    return prompt | place | dict(zip(SUMS, np.array(values, dtype=float), strict=True))


def read_replies(folder: str) -> pd.DataFrame:
    """A prompt is known by its text, since ids recur in other files. One that a file repeats counts each time."""
    rows = pd.DataFrame(read_rows(f"{folder}/rows.jsonl", graded))
    rows = rows[rows.points.notna() & (rows["round"] == rows["round"].max())]
    return rows.assign(seed=folder, prompt=rows.groupby("text").number.rank("dense").astype(str) + rows.text)


def read_methods(folders: list[str]) -> Methods:
    return {name: pd.concat(map(read_replies, seeds)) for name, seeds in methods_of(folders).items()}


def per_prompt(replies: pd.DataFrame, prompts: list[str]) -> np.ndarray:
    """[prompts, SUMS]: the means over each prompt's replies, or zeros where it has none."""
    return replies.groupby("prompt")[SUMS].mean(skipna=False).reindex(prompts, fill_value=0).to_numpy()


def measured(replies: pd.DataFrame, prompts: list[str]) -> np.ndarray:
    """[MEASURES, draws], on these prompts."""
    seeds = np.array([per_prompt(seed, prompts) for _, seed in replies.groupby("seed", sort=False)])
    both = zip(resampled(len(seeds), seed=1), draws(len(prompts)), strict=True)
    points, thinks, tokens, weight, count = np.array([shares @ (times @ seeds) for shares, times in both]).T
    return np.array([points / weight, thinks / count, tokens / count])


def by_length(never: pd.DataFrame, always: pd.DataFrame, prompts: list[str], budgets: np.ndarray) -> np.ndarray:
    """In each draw, the score of a router that thinks on the longest prompts until its mean tokens reach the budget."""
    longest_first = np.argsort(-never.groupby("prompt").length.first()[prompts].to_numpy(), kind="stable")
    direct, think = per_prompt(never, prompts), per_prompt(always, prompts)
    scores = []
    for times, budget in zip(draws(len(prompts)), budgets, strict=True):
        # Begin with every reply direct. Each further row lets one more prompt think.
        steps = np.vstack([times @ direct, (times[:, None] * (think - direct))[longest_first]])
        points, _, tokens, weight, count = steps.cumsum(axis=0).T
        spent = np.maximum.accumulate(tokens / count)  # a thinking reply can be the shorter one
        scores.append(np.interp(budget, spent, points / weight))
    return np.array(scores)


def by_budget(points: list[np.ndarray], tokens: np.ndarray) -> np.ndarray:
    """In each draw, the score at these tokens, on the line through the points: each is [MEASURES, draws]."""
    scores, _, spent = np.array(points).transpose(1, 2, 0)  # [draws, points]
    return np.array([np.interp(at, np.sort(x), y[x.argsort()]) for at, x, y in zip(tokens, spent, scores, strict=True)])


@np.errstate(invalid="ignore", divide="ignore")
def compare(methods: Methods, against: str, prompts: set[str]) -> Results:
    """Each method's measures. A difference is over the prompts that both sides have."""

    def shared(*names: str) -> list[str]:
        return sorted(prompts.intersection(*(methods[name].prompt for name in names)))

    def on_shared(*names: str) -> list[np.ndarray]:
        common = shared(*names)
        return [measured(methods[name], common) for name in names if common]

    forced = [[name for name in methods if set(methods[name].asked) == {mode}] for mode in ("direct", "think")]
    ends = [names[0] for names in forced] if all(forced) else []  # never and always thinking: of several, the first
    budgets = [name for name in forced[1][1:] if methods[name].budgeted.any()]
    results: dict[str, dict[str, np.ndarray]] = {}
    for name in methods:
        decides = not any(name in names for names in forced)
        if ends and decides and RANDOM not in results and (sides := on_shared(*ends)):
            results[RANDOM] = dict(zip(MEASURES, random_router(sides[0], sides[1], 0.5), strict=True))
        if not (alone := on_shared(name)):
            continue
        results[name] = row = dict(zip(MEASURES, alone[0], strict=True))
        if name != against and (sides := on_shared(name, against)):
            row["score_difference"], _, row["tokens_difference"] = sides[0] - sides[1]
        if ends and name not in ends and (sides := on_shared(name, *ends)):
            (score, thinks, tokens), (direct_score, _, direct_tokens), (think_score, _, think_tokens) = sides
            row["at_rate"] = score - random_router(direct_score, think_score, thinks)
            affordable = affordable_rate(direct_tokens, think_tokens, tokens)
            row["at_tokens"] = score - random_router(direct_score, think_score, affordable)
            row["over_length"] = score - by_length(methods[ends[0]], methods[ends[1]], shared(name, *ends), tokens)
        if ends and budgets and decides and (sides := on_shared(name, *ends, *budgets)):
            row["over_budget"] = sides[0][0] - by_budget(sides[1:], sides[0][2])
    return {name: {key: with_interval(values) for key, values in row.items()} for name, row in results.items()}


def by_part(methods: Methods, against: str) -> dict[str, Results]:
    """For all prompts, and for each domain if there are several."""
    replies = pd.concat(methods.values(), ignore_index=True)
    domains = replies.groupby(replies.domain.str.casefold(), sort=False)
    parts = {"all": replies} | {f"domain {rows.domain.iloc[0]}": rows for _, rows in domains if len(domains) > 1}
    return {name: compare(methods, against, set(rows.prompt)) for name, rows in parts.items()}


def cells_of(results: Results, measure: str, against: str) -> list[Cells]:
    """A table of the values, and one of the differences if there are any."""
    score = ".3g" if measure == "reward" else ".1%"
    values = {"score": (measure, score), "think_rate": ("think rate", ".0%"), "mean_tokens": ("tokens", ".1f")}
    differences = {
        "score_difference": (f"{measure} less {spaced(against)}", f"+{score}"),
        "tokens_difference": (f"tokens less {spaced(against)}", "+.1f"),
        "at_rate": ("over random, same think rate", f"+{score}"),
        "at_tokens": ("over random, same tokens", f"+{score}"),
        "over_length": ("over prompt length, same tokens", f"+{score}"),
        "over_budget": ("over a thinking budget, same tokens", f"+{score}"),
    }

    def cell(estimate: list[float], spec: str) -> str:
        value, low, high = (show(number, spec).removesuffix("%") for number in estimate)
        return value if low == high or value == "-" else f"{value} ({low}, {high})"

    tables: list[Cells] = [{}, {}]
    for name, row in results.items():
        for table, columns in zip(tables, (values, differences), strict=True):
            if cells := {title: cell(row[key], spec) for key, (title, spec) in columns.items() if key in row}:
                table[name] = cells
    return [table for table in tables if table]
