"""What each of plot.py's flags makes. The think rate stands beside every score, since either alone says little."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import isnan
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from report import comparison, figures, saved
from report.figures import Panel, chart
from report.tables import Cells, latex, show, table
from runtime.log import require, say
from text.rows import grouped

FIRST = ["reward", "think_rate", "p_think", "mixed_share", "loss"]  # of a run's curves. Any other metric follows
UNDRAWN = re.compile(r"name|round|step|update|replies|updates|.*seconds|.*_per_s|mfu|.*/.*")  # counts, speeds, domains
SPANS = "Seeds are averaged, and the 95% interval shown spans all of theirs."


@dataclass(frozen=True)
class Page:
    """A table or a figure. One with no caption is left out of report.md."""

    file: str
    content: str | Figure
    caption: str = ""
    brief: str = ""  # to print in place of all the tables


def cells_of(rows: pd.DataFrame, column: str, cell: Callable[[Any], str]) -> Cells:
    """A row for each name, and a column for each value of `column`."""
    groups = rows.groupby("name", sort=False)
    return {name: {getattr(row, column): cell(row) for row in group.itertuples()} for name, group in groups}


def shown(score: float, measure: str) -> str:
    return show(score, ".3g") if measure == "reward" else show(100 * score, ".1f")


def totals(folders: Sequence[str]) -> pd.DataFrame:
    runs = saved.read_runs(folders)
    dials = ", ".join(runs.folder[runs.by == "dial"].unique())
    require(not dials, f"{dials} is from --frontier, which has no one score: use --runs")
    return runs[runs.by == "all"]


def of_benchmarks(folders: Sequence[str], out: str) -> Iterator[Page]:
    def benchmark(folder: str) -> str:
        parent = Path(folder).resolve().parent
        return "test" if parent == Path(out).resolve() else parent.name

    def cell(row: Any) -> str:
        score, low, high = (shown(value, row.measure) for value in (row.score, row.score_low, row.score_high))
        interval = f" ({low} to {high})" if row.measure == "reward" else f" ({low}-{high})"
        return f"{score} / {show(100 * row.think_rate, '.0f')}" + ("" if isnan(row.score_low) else interval)

    groups = [totals(group).assign(benchmark=name) for name, group in grouped(folders, benchmark).items()]
    for group in groups:
        saved.measure_of(group)  # which refuses win rates beside accuracies
    text = table("score / think % (score's 95% interval)", cells_of(pd.concat(groups), "benchmark", cell))
    yield Page("results.md", text, "Score and think rate by benchmark. All but rewards are in percent.")


def of_modes(folders: Sequence[str]) -> Iterator[Page]:
    def cell(row: Any) -> str:
        kind = f" ({row.commonest_error})" if row.commonest_error else ""
        return f"{shown(row.score, row.measure)} / {show(100 * row.format_error_rate, '.1f')}{kind}"

    paths = [Path(folder).resolve() for folder in folders]
    runs = totals(folders).assign(name=[p.parent.name for p in paths], mode=[f"mode: {p.name}" for p in paths])
    require(not runs.duplicated(["name", "mode"]).any(), "--modes has the same MODEL/MODE twice")
    caption = "Score and format errors in each forced mode, with the commonest error. All but rewards are in percent."
    yield Page("modes.md", table("score / format errors", cells_of(runs, "mode", cell)), caption)
    merges = runs.name.str.extract(r"^(?P<method>linear|ties|hc-smoe)-(?P<share>[01](?:\.\d+)?)$")
    if merges.method.nunique() == 1 and merges.share.nunique() > 1:  # one curve cannot hold two methods
        runs = runs.assign(name=runs["mode"], thinking_model_share=merges.share.astype(float))
        runs = runs[merges.share.notna()].sort_values("thinking_model_share", kind="stable")
        figure = chart([Panel(runs, "thinking_model_share", y) for y in ("score", "format_error_rate")])
        yield Page("merges.png", figure, "Score and format errors of the merges in each mode, with 95% intervals.")


def of_evaluations(folders: Sequence[str], against: str | None) -> Iterator[Page]:
    def cell(row: Any) -> str:
        return f"{show(row.score, '.2f')} / {show(row.think_rate, '.0%')} / {show(row.mean_tokens, '.1f')}"

    runs = saved.read_runs(folders)
    means, single = saved.over_seeds(runs), runs[runs.by == "all"]
    if len(dials := means[means.by == "dial"]):
        routers = means[means.by.isin(["oracle", "random"]) & (means.name == dials.name.iloc[0])]
        curves = dials.assign(name=dials.name + ", dialled"), routers.assign(name=routers.by + " router")
        rows = pd.concat([*curves, means[means.by == "all"]])
        caption = "Score as the dial turns. The oracle and the random router use the first curve's replies."
        yield Page("frontier.png", chart([Panel(rows, x, "score") for x in ("think_rate", "mean_tokens")]), caption)
    if len(domains := means[means.by == "domain"]):
        text = table(f"{saved.measure_of(single)} / thinks / tokens", cells_of(domains, "domain", cell))
        yield Page("table.md", text, "Score, think rate and mean tokens a reply, by domain. Seeds are averaged.")
        yield Page("domains.png", figures.by_domain(domains), f"Score and think rate by domain. {SPANS}")
    if len(single.value_counts(["task", "baseline"])) > 1:
        say("No comparison.md, as these evaluations differ in their task or baseline.")
    elif paired := [folder for folder in single.folder if Path(folder, "rows.jsonl").exists()]:
        yield from of_comparison(paired, against, single)


def of_comparison(folders: list[str], against: str | None, runs: pd.DataFrame) -> Iterator[Page]:
    methods, measure = comparison.read_methods(folders), saved.measure_of(runs)
    against = against or next(iter(methods))
    require(against in methods, f"--against must be one of {', '.join(methods)}")
    parts = comparison.by_part(methods, against)
    tables = [(part, cells) for part in parts for cells in comparison.cells_of(parts[part], measure, against)]
    caption = "Means over seeds, with 95% intervals. A random router chooses between the two forced modes."
    brief = "\n\n".join(table(part, cells) for part, cells in tables if part == "all" and len(folders) > len(methods))
    yield Page("comparison.md", "\n\n".join(table(*each) for each in tables), caption, brief)
    yield Page("comparison.tex", "\n\n".join(latex(*each) for each in tables))
    panels = []
    for part, results in parts.items():
        points = [(name, row) for name, row in results.items() if name != comparison.RANDOM]
        if comparison.RANDOM in results:  # a line from never to always thinking, which have no lead over it
            points += [(comparison.RANDOM, row) for _, row in points if "at_rate" not in row]
        values = [[name, row["think_rate"][0], row["mean_tokens"][0], *row["score"]] for name, row in points]
        rows = pd.DataFrame(values, columns=["name", "think_rate", "mean_tokens", *saved.bounded("score")])
        rows = rows.assign(measure=measure, baseline=runs.baseline.iloc[0])
        panels += [Panel(rows, x, "score", part) for x in ("think_rate", "mean_tokens")]
    if parts["all"]:
        yield Page("comparison.png", chart(panels), "Score against cost, with 95% intervals over seeds and prompts.")


def of_rounds(folders: Sequence[str]) -> Iterator[Page]:
    runs, taken = saved.read_runs(folders), set()
    for folder in folders:
        found = "round" in set(runs.by[runs.folder == folder])
        require(found, f"{folder} has no rounds: --rounds takes evaluations of a run's held-out replies")
    means = saved.over_seeds(runs[runs.by == "round"]).sort_values("round", kind="stable")
    figure = chart([Panel(means, "round", y) for y in ("score", "think_rate")])
    yield Page("rounds.png", figure, f"Score and think rate by round. {SPANS}")
    for name, rows in runs[runs.by == "round and domain"].groupby("name", sort=False):
        stem = re.sub(r"[^\w.-]+", "-", name)[-60:]
        while stem.casefold() in taken:  # some file systems ignore case
            stem += "-2"
        taken.add(stem.casefold())
        yield Page(f"heatmap-{stem}.png", figures.heatmap(rows), f"Score and think rate of {name} by domain and round.")


def of_gap(files: Sequence[str]) -> Iterator[Page]:
    gaps = saved.read_gaps(*files)
    caption = f"The reward that thinking gains over a direct reply, on each of {len(gaps):,} prompts."
    yield Page("gap.png", figures.gap_histogram(gaps), caption)


def curves(rows: pd.DataFrame, x: str) -> Figure:
    drawn = [y for y in dict.fromkeys([*FIRST, *rows]) if y in rows and not UNDRAWN.fullmatch(y)]
    return chart([Panel(rows.dropna(subset=y), x, y) for y in drawn if rows[y].notna().any()], height=2.2)


def by_domain(rows: pd.DataFrame, x: str) -> Figure | None:
    """A panel for each metric named like reward/maths. Seeds of one name are averaged."""
    if x == "replies":
        rows = rows.assign(replies=rows.groupby("name").replies.cumsum())
    rows = rows.assign(name=rows.name.str.replace(saved.SEED, "", regex=True).str.strip("/"))
    means, panels = rows.groupby(["name", x], sort=False, as_index=False).mean(), []
    for column in sorted((column for column in means if "/" in column), key=lambda column: column.partition("/")[0]):
        y, _, domain = column.partition("/")
        panels.append(Panel(means.assign(**{y: means[column]}).dropna(subset=y), x, y, domain))
    return chart(panels[:96], height=2.4) if panels else None


def of_training(folders: Sequence[str]) -> Iterator[Page]:
    names = dict(zip(folders, saved.names_of(folders), strict=True))
    for log, x, file in (
        ("metrics", "round", "curves"),
        ("metrics", "step", "sft-curves"),
        ("updates", "update", "updates"),
    ):
        runs = (saved.read_metrics(Path(folder, f"{log}.jsonl")).assign(name=name) for folder, name in names.items())
        if alike := [run for run in runs if x in run and run[x].notna().all()]:
            rows = pd.concat(alike, ignore_index=True)
            yield Page(f"{file}.png", curves(rows, x), f"What the training runs logged, by {x}.")
            if figure := by_domain(rows, "replies" if "replies" in rows else x):
                yield Page(f"{file}-by-domain.png", figure, "The same for each domain of the training prompts.")
