"""What switch.py's choice is worth: reward against tokens, beside each mode alone and a random router."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from report.summary import affordable_rate, all_tokens, random_router, with_interval
from report.tables import table
from routing.exits import THRESHOLDS
from routing.labels import Labels
from routing.rule import SIGNIFICANT, Rule
from runtime.files import write_json
from runtime.log import describe, say
from text.rows import Row, domain, grouped

ROUTERS = ("never-thinking", "always-thinking", "random-router", "switch")


def compare(labels: Labels, thinks: np.ndarray, changes: np.ndarray, members: list[int]) -> Row:
    """Each router's reward, tokens and think rate. The random one spends as many tokens as the switch.

    changes: [2, prompts], what the exit does to a thinking reply's reward and tokens.
    """
    weights, thinks = labels.weights(members), thinks[members]
    by_mode = np.array([labels.rewards, labels.tokens, np.broadcast_to([0, 1], labels.tokens.shape)])[:, members]
    never, always = (weights @ by_mode).transpose(2, 0, 1)  # each [reward, tokens and think rate; draws]
    thinking = np.array([labels.gain + changes[0], labels.cost + changes[1], np.ones(len(labels.gain))])[:, members]
    switch = never + (thinks * thinking) @ weights.T
    blind = random_router(never, always, affordable_rate(never[1], always[1], switch[1]))

    routers = {
        name: dict(zip(("reward", "tokens", "think_rate"), map(with_interval, values), strict=True))
        for name, values in zip(ROUTERS, (never, always, blind, switch), strict=True)
    }
    differences = {
        "gain": always[0] - never[0],
        "over_random": switch[0] - blind[0],
        "reward_change": switch[0] - always[0],
        "tokens_saved": 1 - switch[1] / always[1],
        "saved_by_exit": weights @ (thinks * -changes[1, members]) / always[1],
    }
    return routers | {name: with_interval(values) for name, values in differences.items()}


def curve(labels: Labels, thinks: np.ndarray, changes: np.ndarray, members: list[int]) -> list[list[float]]:
    """Each point's tokens, reward and its interval. thinks: [points, prompts], and changes: [2, points, prompts]."""
    weights = labels.weights(members)
    rewards = weights @ (labels.rewards[:, 0] + thinks * (labels.gain + changes[0]))[:, members].T
    tokens = (labels.tokens[:, 0] + thinks * (labels.cost + changes[1]))[:, members] @ weights[0]
    return [[mean, *with_interval(column)] for mean, column in zip(tokens.tolist(), rewards.T, strict=True)]


def summary_of(rule: Rule, budgets: np.ndarray | None) -> Row:
    """`budgets` has the changes that thinking budgets would make, if the thoughts were labelled."""
    curves, labels = rule.curves, rule.curves.labels
    lines = {"curve": (curves.thinks, curves.changes[:, :1])}
    if budgets is not None:
        gains, costs = curves.totals(curves.thinks).reshape(2, -1)  # of every price with every threshold
        order = np.lexsort((-gains, costs))
        best = order[np.unique(np.maximum.accumulate(gains[order]), return_index=True)[1]]  # none is cheaper and better
        prices, columns = np.divmod(best, curves.changes.shape[1])
        lines |= {
            "exit_curve": (curves.thinks[prices], curves.changes[:, columns]),
            "budget_curve": (np.ones(1), budgets),
        }

    everyone, guard = list(range(len(labels.groups))), curves.router.guard
    domains = grouped(everyone, lambda n: domain(labels.groups[n][0]).casefold())
    parts = {"all": everyone} | {f"domain {name}": domains[name] for name in sorted(domains) if len(domains) > 1}
    return {
        "prompts": len(everyone),
        "replies": len(labels.rows),
        "think_cut_off_rate": labels.share("think", "finish", "length"),
        "price": 1000 * rule.price,
        "exit_threshold": THRESHOLDS[rule.column] if rule.column else None,
        "chance": curves.chance,
        "guard": guard and float(labels.weights()[0] @ (guard.held_out > 0).numpy()),
        "parts": {
            name: compare(labels, rule.thinks, curves.changes[:, rule.column], members)
            | {line: curve(labels, *points, members) for line, points in lines.items()}
            for name, members in parts.items()
        },
    }


def write(folder: Path, summary: Row) -> None:
    write_json(folder / "summary.json", summary)
    if find_spec("seaborn"):
        from report import figures

        figures.tradeoff(summary["parts"]).savefig(folder / "frontier.png", dpi=150)


def signed(*interval: float) -> str:
    return "{:+.3g} ({:+.3g} to {:+.3g})".format(*interval)


def saving(part: Row) -> str:
    saved = "{:.0%} of tokens ({:.0%} to {:.0%})".format(*part["tokens_saved"])
    return f"saves {saved}, and the reward changes by {signed(*part['reward_change'])}"


def say_gain(gain: list[float], by_agreement: bool) -> None:
    verdict = "gains" if gain[1] > 0 else "LOSES" if gain[2] < 0 else "gains nothing that can be told from noise:"
    say(f"Over all prompts, thinking {verdict} {signed(*gain)}.")
    if by_agreement:
        say("With --reward agree, a thinking reply scores 1 by definition. Its gain is how often a direct one differs.")


def say_traffic(traffic: Row | None) -> None:
    """How much of the log the figures stand for."""
    if traffic and (skipped := traffic["skipped"]):
        for cause, count in skipped.items():
            say(f"{count} skipped: {cause}")
        drawn = traffic["used"] + sum(skipped.values())
        say(f"So the figures are of {traffic['used']} of the {drawn} requests drawn, and not of all the traffic.")
    if traffic and traffic["not_applied"]:
        say(f"NOT APPLIED to the replies here: {', '.join(traffic['not_applied'])}.")


def forecast(labels: Labels, prompts: int, seconds: dict[str, float], reward: str | None) -> None:
    """What a dry run says of a run on this many prompts."""
    say_traffic(labels.rows[0]["traffic"])
    scale, (direct, think) = prompts / labels.thoughts.sum(), labels.weights()[0] @ labels.tokens
    say(f"On {len(labels.groups)} prompts, a reply takes {think:.0f} tokens if it thinks, and {direct:.0f} if not.")
    say_gain(with_interval(labels.weights() @ labels.gain), reward == "agree")
    if fault := labels.fault():
        say(f"No model would be written: {fault}.")
    tokens, verdicts = (
        sum(all_tokens(row) or 0 for row in labels.rows),
        2 * sum(row["asked"] == "direct" for row in labels.rows),
    )
    judging = f", and ask for {scale * verdicts:,.0f} verdicts" if reward == "judge" else ""
    say(f"The run on {prompts:,} prompts would sample about {scale * tokens:,.0f} tokens{judging}.")
    for step, spent in seconds.items():
        say(f"At this pace the {step} takes {scale * spent / 60:,.0f} minutes, or less, in larger batches.")


def show(folder: Path) -> None:
    def cell(router: Row) -> str:
        reward, tokens, rate = (router[key] for key in ("reward", "tokens", "think_rate"))
        return "{:.3g} ({:.3g} to {:.3g})".format(*reward) + f" / {rate[0]:.0%} / {tokens[0]:.1f}"

    summary = json.loads((folder / "summary.json").read_bytes())
    parts, whole = summary["parts"], summary["parts"]["all"]
    say_traffic(summary.get("traffic"))
    for cause, count in summary.get("unanswered", {}).items():
        say(f"{count} requests are unanswered, and a rerun asks for them again: {cause}")
    say(f"By cross-validation on {summary['prompts']} distinct prompts, with 95% intervals:")
    cells = {name: {router.replace("-", " "): cell(part[router]) for router in ROUTERS} for name, part in parts.items()}
    say(table("reward / thinks / tokens", cells))
    say_gain(whole["gain"], summary.get("by_agreement", False))
    if cut_off := summary["think_cut_off_rate"]:
        say(f"{cut_off:.0%} of thoughts were cut off. They count as losses here, but are routed as if they were right.")
    if summary["check"]:
        say(f"On replies that it was not fitted to: {describe(summary['check'])}")
    if "chance" not in summary:  # version 0.2 wrote no more
        return
    verdict = "better" if summary["chance"] <= SIGNIFICANT else "NO BETTER"
    say(f"The probe finds where thinking gains {verdict} than a random router (p = {summary['chance']:.3f}).")
    if summary["guard"] is None:
        say("There is NO GUARD, as none could be fitted. Prompts unlike these may be answered directly.")
    else:
        say(f"The guard makes unfamiliar prompts think. It takes {summary['guard']:.0%} of yours, counted above.")
    price, lead = summary["price"], signed(*whole["over_random"])
    say(f"At a price of {price:.3g} a thousand tokens, the lead over a random router of equal cost is {lead}.")
    if not (folder / "frontier.png").exists():
        say("The figure needs seaborn: pip install seaborn")
    if left_out := summary.get("exit_left_out"):
        say(f"There is NO EXIT: {left_out}.")
    if real := summary.get("real_answers"):
        say(f"Forced answers chose the exit's point, where the switch {saving(whole)}.")
        closed = f"It closed {real['closed']} thoughts of {real['prompts']} prompts that it was not fitted to"
        say(f"{closed}. Of the answers that the model then wrote, {real['malformed']} are malformed. There:")
    say(f"Against always thinking, the switch {saving(real or whole)}.")
