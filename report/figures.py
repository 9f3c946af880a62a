"""Three kinds of figure, from tidy frames: panels of lines and points, heat maps, and a histogram."""

import re
import textwrap
from dataclasses import dataclass

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from report.saved import bounded, measure_of
from report.tables import spaced
from text.rows import Row

COLOURS = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000"  # Okabe and Ito's
MARKERS, DASHES = "osD^vP", ("-", "--", ":", "-.")  # lines often coincide at 0 and 100%
LABELS = {
    "mean_tokens": "Mean tokens a reply",
    "kl": "KL",
    "p_think": "P(think)",
}  # other columns are called by their names
SHARES = "think_rate", "p_think", "mixed_share", "ranked_rightly", "format_error_rate", "thinking_model_share"

# Mathtext is off, since a name may hold $. Journals refuse the default Type 3 fonts.
sns.set_theme("paper", "whitegrid", rc={"text.parse_math": False, "pdf.fonttype": 42, "grid.color": "0.92"})


@dataclass(frozen=True)
class Panel:
    """Two columns of some rows. The rows of one `name` make a line, or a point if there is one."""

    rows: pd.DataFrame
    x: str
    y: str
    title: str = ""


def label(name: str) -> str:
    words = re.sub(r"\balpha ?(?=\d)", "\N{GREEK SMALL LETTER ALPHA} = ", spaced(name))
    return textwrap.fill(" ".join(words.split()), 32)


def score_label(rows: pd.DataFrame) -> str:
    if (measure := measure_of(rows)) == "win rate":
        return textwrap.fill("Win rate against " + " or ".join(map(label, rows.baseline.unique())), 40)
    return "Accuracy" if measure == "accuracy" else "Mean reward"


def draw(axes: Axes, rows: pd.DataFrame, x: str, y: str, index: int) -> None:
    """One name's rows, with any intervals that they have. Domains are points, as they have no order."""
    values = rows.reindex(columns=[*bounded(x), *bounded(y)]).to_numpy(float)
    xs, x_low, x_high, ys, y_low, y_high = values.round(12).T  # else a flat line's axis zooms in on float error
    colour, marker, dashes = (styles[index % len(styles)] for styles in (COLOURS, MARKERS, DASHES))
    if len(rows) > 1 and y != "place":
        axes.fill_between(xs, y_low, y_high, color=colour, alpha=0.15, linewidth=0)
        axes.plot(xs, ys, color=colour, linestyle=dashes, linewidth=1.8, marker=marker if len(rows) <= 20 else "")
    else:  # hollow, since points often land on one spot
        axes.hlines(ys, x_low, x_high, color=colour)
        axes.vlines(xs, y_low, y_high, color=colour)
        axes.plot(xs, ys, marker, color=colour, fillstyle="none", markersize=6, markeredgewidth=1.3, zorder=3)


def scale(axes: Axes, side: str, column: str, rows: pd.DataFrame) -> None:
    """Name the x or y axis after its column. Shares are in percent, and rewards are as they are."""
    axis, measure = getattr(axes, f"{side}axis"), measure_of(rows) if column == "score" else None
    axis.set_label_text(score_label(rows) if measure else LABELS.get(column, column.replace("_", " ").capitalize()))
    axis.set_major_locator(
        MaxNLocator(6, steps=[1, 2, 5], integer=column in ("round", "step", "update"), min_n_ticks=1)
    )
    if measure == "win rate":  # mark a draw
        (axes.axvline if side == "x" else axes.axhline)(0.5, color="0.4", linewidth=0.8, zorder=1)
    if column in SHARES or measure in ("accuracy", "win rate"):
        low, high = axis.get_view_interval() if measure else (0, 1)
        limits = np.clip(low, 0, 0.8) - 0.03, np.clip(high, 0.2, 1) + 0.03  # so that no tick says 102%
        axes.set(**{f"{side}lim": limits})
        axis.set_major_formatter(PercentFormatter(1, decimals=0))


def chart(panels: list[Panel], height: float = 2.8) -> Figure:
    """The panels in a grid, under one legend."""
    columns = min(len(panels), 2 if len(panels) <= 6 else 4)
    lines = -(-len(panels) // columns)
    names = list(pd.concat(panel.rows.name for panel in panels).unique())
    size, handles = (9 if columns <= 2 else 13, lines * height + 0.4 + len(names) / 12), {}
    figure = Figure(size, layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, number, title=label(panel.title))
        for name, rows in panel.rows.groupby("name", sort=False):
            draw(axes, rows, panel.x, panel.y, names.index(name))
            handles[name] = axes.lines[-1]
        scale(axes, "x", panel.x, panel.rows)
        scale(axes, "y", panel.y, panel.rows)
    figure.legend(handles.values(), map(label, handles), loc="outside upper center", ncols=4, frameon=False)
    return figure


def by_domain(rows: pd.DataFrame) -> Figure:
    """Domains from the top down, with each one's runs a little apart."""
    (place, domains), (run, names) = rows.domain.factorize(), rows.name.factorize()
    rows, labels = rows.assign(place=place + (run + 1) / (len(names) + 1) - 0.5), list(map(label, domains))
    each = max(0.1 * (len(names) + 2), 0.17 * max(len(text.splitlines()) for text in labels))
    figure = chart([Panel(rows, x, "place") for x in ("score", "think_rate")], 0.7 + each * len(domains))
    for axes in figure.axes:
        axes.set(yticks=range(len(domains)), yticklabels=labels, ylabel="", ylim=(len(domains) - 0.5, -0.5))
        axes.yaxis.grid(False)
        axes.hlines(np.arange(1, len(domains)) - 0.5, 0, 1, "0.8", transform=axes.get_yaxis_transform())
        axes.label_outer()
    return figure


def tradeoff(parts: Row) -> Figure:
    """switch.py's curves of reward against tokens, with 95% intervals: for all prompts, and for each domain."""
    routers = {"never-thinking": "random router", "always-thinking": "random router", "switch": "chosen"}
    curves = {"curve": "the router at every price", "exit_curve": "with the exit", "budget_curve": "a thinking budget"}
    panels = []
    for title, part in parts.items():
        rows = [[name, *point] for key, name in curves.items() for point in part.get(key, [])]
        rows += [[name, part[router]["tokens"][0], *part[router]["reward"]] for router, name in routers.items()]
        frame = pd.DataFrame(rows, columns=["name", "mean_tokens", *bounded("mean_reward")])
        panels.append(Panel(frame, "mean_tokens", "mean_reward", title))
    return chart(panels)


def heatmap(rows: pd.DataFrame) -> Figure:
    """One run's score and think rate, by domain and round."""
    figure, measure = Figure((10, 1.8 + 0.4 * rows.domain.nunique()), layout="constrained"), measure_of(rows)
    for axes, column in zip(figure.subplots(1, 2), ("score", "think_rate"), strict=True):
        cells = rows.pivot(index="domain", columns="round", values=column).loc[rows.domain.unique()].rename(label)
        style: Row = {"cmap": "viridis", "vmin": 0, "vmax": 100, "fmt": ".0f"}
        title = score_label(rows) if column == "score" else "Think rate"
        if (column, measure) == ("score", "reward"):
            style |= {"vmin": None, "vmax": None, "fmt": ".2g"}
        else:
            cells, title = 100 * cells, f"{title}, %"
        if (column, measure) == ("score", "win rate"):  # centred on a draw
            reach = 10 * np.ceil(np.nanmax(abs(cells.to_numpy() - 50), initial=10) / 10)
            style |= {"cmap": "RdBu", "vmin": 50 - reach, "vmax": 50 + reach}
        sns.heatmap(cells, ax=axes, annot=cells.shape[1] <= 12, annot_kws={"size": 7}, yticklabels=True, **style)
        axes.set(title=title, xlabel="Round", ylabel="", facecolor="0.7")  # grey shows where a cell has no value
        axes.tick_params(labelrotation=0, labelleft=column == "score")
    figure.suptitle(label(rows.name.iloc[0]))
    return figure


def gap_histogram(gaps: list[float]) -> Figure:
    values = np.array(gaps)
    reach = abs(values).max() or 1
    width = np.diff(np.unique([-reach, 0, *values, reach])).min()
    if width >= reach / 64:  # a few distinct values, as from rewards of 0 and 1: a bar for each
        centres, width = values, min(width, reach / 4)
    else:  # bins meet at zero, so that none mixes wins with losses
        centres, width = np.sign(values) * (np.ceil(20 * (abs(values) / reach)) - 0.5) * reach / 20, reach / 20
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    for sign, outcome, colour in (-1, "loses", COLOURS[1]), (0, "ties", "0.55"), (1, "wins", COLOURS[0]):
        places, counts = np.unique(centres[np.sign(values) == sign], return_counts=True)
        shares = 100 * counts / len(values)
        axes.bar(places, shares, width * (0.9 if sign else 0.5), color=colour, linewidth=0, zorder=2 if sign else 3)
        axes.plot([], "s", color=colour, label=f"Thinking {outcome}: {shares.sum():.1f}%")
    axes.set(xlim=(-reach - width, reach + width), ylabel="Share of prompts, %")
    axes.set_xlabel("Mean reward with thinking \N{MINUS SIGN} mean reward without")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
