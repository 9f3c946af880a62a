"""Saved evaluations, training runs and scored replies, read and checked for plot.py.

Summaries become one DataFrame. Its `by` column says what a row is of: a whole evaluation ("all"), a "domain", a
"round", a "round and domain", or a point on a router's curve. The interval of `score` is `score_low` to `score_high`.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations, islice, zip_longest
from math import isfinite, nan
from pathlib import Path

import pandas as pd

from graders import GRADERS
from report.matching import id_of
from runtime.log import UserError, require
from text.chats import ours
from text.overlap import prompt_key
from text.rows import Row, read_rows

KEYS = ["name", "task", "baseline", "measure", "by", "round", "domain", "point"]
MEASURES = "score", "think_rate", "mean_tokens", "format_error_rate"
SEED = re.compile(r"[-_]?(?<![a-z])seed[-_]?(\d+)", re.IGNORECASE)
MAY_DIFFER = {"seed", "code", "model", "data", "responses", "baseline", "samples", "url"}  # between a method's seeds


def bounded(name: str) -> list[str]:
    return [name, f"{name}_low", f"{name}_high"]


@contextmanager
def reading(path: Path, kind: str) -> Iterator[Row]:
    try:
        yield json.loads(path.read_bytes())
    except (UserError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not {kind}: {error!r}") from error


def measures(part: Row, is_share: bool) -> Row:
    kinds = {kind: share for errors in part.get("format_errors", {}).values() for kind, share in errors.items()}
    row: Row = {"commonest_error": max(kinds, key=kinds.__getitem__, default="")}
    part = {"format_error_rate": None} | part
    for name in MEASURES:
        values = part[name], *((part.get("intervals") or {}).get(name) or (None, None))
        known = [value for value in values if value is not None]
        require(all(map(isfinite, known)), f"'{name}' must be a number")
        if name.endswith("rate") or (name == "score" and is_share):
            require(all(0 <= value <= 1 for value in known), f"'{name}' must lie between 0 and 1")
        row |= dict(zip(bounded(name), (nan if value is None else value for value in values), strict=True))
    return row


def parts_of(summary: Row, is_share: bool) -> Iterator[Row]:
    if frontier := summary.get("frontier"):  # its own score mixes both modes, and means nothing
        for router in "dial", "oracle", "random":
            curve = zip(frontier["think_rate"], frontier[router]["mean_tokens"], frontier[router]["score"], strict=True)
            for point, (rate, tokens, score) in enumerate(curve):
                yield {"by": router, "point": point, "think_rate": rate, "mean_tokens": tokens, "score": score}
        return
    for number, whole in [(None, summary), *summary.get("by_round", {}).items()]:
        require(whole.get("by_domain"), "it has no 'by_domain'")
        total, each = ("round", "round and domain") if number else ("all", "domain")
        yield measures(whole, is_share) | {"by": total, "round": int(number or 0)}
        for domain, part in whole["by_domain"].items():
            yield measures(part, is_share) | {"by": each, "round": int(number or 0), "domain": domain}


def read_runs(folders: Sequence[str]) -> pd.DataFrame:
    rows = []
    for name, folder in zip(names_of(folders), folders, strict=True):
        with reading(Path(folder, "summary.json"), "a summary from eval.py") as summary:
            task = summary.get("task", "exact")
            measure = "win rate" if task == "judge" else "accuracy" if task in GRADERS else "reward"
            baseline = str(summary.get("baseline") or "the baseline") if task == "judge" else ""
            run = {"name": name, "folder": folder, "task": task, "baseline": baseline, "measure": measure}
            rows += [run | part for part in parts_of(summary, measure != "reward")]
    numbers = [column for name in MEASURES for column in bounded(name)]
    return pd.DataFrame(rows, columns=[*KEYS, *numbers, "folder", "commonest_error"])


def measure_of(runs: pd.DataFrame) -> str:
    """What to call scores that are shown together."""
    found = set(runs.measure)
    require("win rate" not in found or len(found) == 1, f"cannot compare win rates with accuracies: {set(runs.name)}")
    return found.pop() if len(found) == 1 else "reward"


def names_of(folders: Sequence[str]) -> list[str]:
    """Each folder's name. Namesakes also get the parts in which their paths differ, as in seed1/SGT."""
    names, paths = [], [Path(folder).resolve() for folder in folders]
    for path in paths:
        require(paths.count(path) == 1, f"{path} is given twice")
        levels = zip_longest(*(other.parent.parts for other in paths if other.name == path.name))
        own = [part for part, level in zip(path.parent.parts, levels, strict=False) if len(set(level)) > 1]
        names.append("/".join([*own, path.name]))
    return names


def recorded(folder: str) -> Iterator[Row]:
    """An evaluation's settings, then those of the run that made its model, and so on, as far as there are records."""
    files, seen = [Path(folder, ".sgt/eval/record.json")], set()
    while file := next((file for file in files if file.is_file() and file not in seen), None):
        seen.add(file)
        with reading(file, "a record of settings") as saved:
            if "record" not in saved:  # a model's own config.json
                continue
            settings = saved["record"]["identity"] | {"rounds": saved["record"].get("rounds")}
            source = Path((saved.get("responses") or [saved["model"]])[0])  # RUN, RUN/model or RUN/held-out/FILE
        yield {name: value for name, value in settings.items() if name not in MAY_DIFFER}
        runs = (source, *source.parents[:2]) if source.exists() else ()
        files = [run / name for run in runs for name in ("config.json", ".sgt/switch/record.json")]


def methods_of(folders: Sequence[str]) -> dict[str, list[str]]:
    """Folders whose paths differ only in "seedN" are one method's seeds. Their recorded settings must agree."""
    methods: dict[str, dict[int, str]] = {}
    for folder in folders:
        path = str(Path(folder).resolve())
        seeds, seed = methods.setdefault(SEED.sub("", path), {}), int([0, *SEED.findall(path)][-1])
        require(seed not in seeds, f"{folder} repeats seed {seed} of {seeds.get(seed)}")
        seeds[seed] = folder
    groups = [[seeds[seed] for seed in sorted(seeds)] for seeds in methods.values()]
    for one, other in (pair for group in groups for pair in combinations(group, 2)):
        for first, second in zip(recorded(one), recorded(other), strict=False):
            unlike = ", ".join(name for name in first | second if first.get(name) != second.get(name))
            require(not unlike, f"{one} and {other} are named as seeds, but differ in {unlike}: rename one")
    return dict(zip(names_of(list(methods)), groups, strict=True))


def over_seeds(runs: pd.DataFrame) -> pd.DataFrame:
    """Each method's means over its seeds. An interval spans those of all the seeds."""
    for name, folders in methods_of(list(runs.folder.unique())).items():
        seeds = runs.folder.isin(folders)
        require(len(runs[seeds].value_counts(["task", "baseline"])) == 1, f"{name}'s seeds differ in task or baseline")
        if len(folders) > 1:
            runs = runs.assign(name=runs.name.mask(seeds, name))
    how = {column: how for name in MEASURES for column, how in zip(bounded(name), ("mean", "min", "max"), strict=True)}
    return runs.groupby(KEYS, sort=False, dropna=False, as_index=False).agg(how)


def read_metrics(log: Path) -> pd.DataFrame:
    """The numbers of a training run's log. It may be empty yet, and its last line half written."""
    lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []

    def numbers(row: Row) -> Row:
        require("round" in row or "step" in row, "has neither a 'round' nor a 'step'")
        return {name: value for name, value in row.items() if isinstance(value, int | float)}

    return pd.DataFrame(islice(read_rows(log, numbers), sum(bool(line.strip()) for line in lines)))


def read_gaps(think: str, direct: str) -> list[float]:
    """For each prompt, its mean reward with thinking less that without."""

    def scored(row: Row) -> Row:
        row = ours(row)
        reward = row.get("reward", nan)
        require(isinstance(reward, int | float) and isfinite(reward), "needs a number as 'reward'")
        return {"prompt": id_of(row) or prompt_key(row), "reward": float(reward)}

    means = [pd.DataFrame(read_rows(path, scored)).groupby("prompt").reward.mean() for path in (think, direct)]
    gaps = means[0] - means[1]
    lone = gaps.isna()
    require(not lone.any(), f"{think} and {direct} need the same prompts, but only one has {lone.idxmax():.80}")
    return gaps.round(9).tolist()  # float error must not break a tie
