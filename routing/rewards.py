"""A reward for each reply. With no gold answer, a direct reply is measured against its prompt's thinking reply."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from report.judging import Judge, probe, server_judge
from reward import load_reward, score
from routing.answers import agree, final_answer
from routing.saved import keep_private
from routing.settings import Config
from runtime import ranks
from runtime.log import optional_import, require
from runtime.outputs import Output
from text.client import Server
from text.overlap import prompt_key
from text.rows import Row

RELATIVE = ("agree", "judge")
Scorer = Callable[[list[Row], Path | None], list[Row]]  # replies and a journal in, and the replies with rewards out


class JudgeServer(Server):
    flag = "--judge-"


def thinking_replies(rows: list[Row]) -> list[Row]:
    """For each row, the thinking reply that was sampled with it: its prompt's latest, or else its first."""
    keys = [(row.get("prompt_number"), prompt_key(row)) for row in rows]
    latest = {key: row for key, row in zip(keys[::-1], rows[::-1], strict=True) if row["asked"] == "think"}
    require(latest.keys() == set(keys), "every prompt needs a thinking reply")
    found = []
    for key, row in zip(keys, rows, strict=True):
        latest[key] = row if row["asked"] == "think" else latest[key]
        found.append(latest[key])
    return found


def agreement(rows: list[Row]) -> list[Row]:
    """1 or 0. Two replies in prose all but never agree, so such prompts go on thinking."""
    sound = [row for row in rows if row["asked"] == "think" and not row.get("format_error")]
    prose = fmean([not final_answer(row["response"]) for row in sound] or [0])
    require(prose <= 0.5, f"{prose:.0%} of the replies are prose, with no final answer: give --reward judge")

    def agrees(row: Row, rival: Row) -> bool:
        return row["asked"] == "think" or (not rival.get("format_error") and agree(rival["response"], row["response"]))

    return [
        row | {"reward": float(agrees(row, rival)), "scored_by": "agree"}
        for row, rival in zip(rows, thinking_replies(rows), strict=True)
    ]


def judged(judge: Judge, rows: list[Row]) -> list[Row]:
    """The share of its games that a reply wins. A thinking reply ties with itself. A rare missing verdict is a loss."""
    pairs = [pair for pair in zip(rows, thinking_replies(rows), strict=True) if pair[0]["asked"] == "direct"]
    scores = [verdict["reward"] for verdict in judge([row for row, _ in pairs], [rival for _, rival in pairs])]
    missing = (
        f"the judge gave no verdict on {scores.count(None)} of {len(scores)} replies: a rerun asks for those again"
    )
    require(scores.count(None) <= 0.05 * len(scores), missing)
    direct = iter(
        {"reward": score or 0.0} | ({"unanswered": "no verdict"} if score is None else {}) for score in scores
    )
    return [row | (next(direct) if row["asked"] == "direct" else {"reward": 0.5}) for row in rows]


def scorer(config: Config, output: Output) -> Scorer:
    """A fault in the reward shows here, before any sampling."""
    if config.reward == "agree":
        optional_import("math_verify", "--reward agree")
        return lambda rows, saved: agreement(rows)
    if config.reward == "judge":
        key = config.judge_key_variable or (None if config.judge_url else config.key_variable)
        name, url = str(config.judge), config.judge_url or config.url
        server = JudgeServer(url=url, key_variable=key, request=config.judge_request, workers=config.workers)
        ranks.once(lambda: probe(name, server, None))
        store = output.folder / "verdicts.sqlite"
        store.touch()
        keep_private(config.source, store)
        judge = server_judge(name, server, None, store)
        return lambda rows, saved: judged(judge, rows)
    if not config.reward:
        return lambda rows, saved: rows  # which keeps the scores of --samples
    reward = load_reward(config.reward, config.dtype, output.began)
    return lambda rows, saved: score(reward, rows, config.k, saved)
