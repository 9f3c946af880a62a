"""A reward for each reply. With no gold answer, a direct reply is measured against its prompt's thinking reply."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from report.judging import Judge, probe, server_judge
from reward import load_reward, score
from routing.answers import agree, final_answer
from routing.settings import Config
from runtime import ranks
from runtime.log import optional_import, require
from runtime.outputs import Output
from text.client import Server
from text.overlap import prompt_key
from text.rows import Row, grouped

RELATIVE = ("agree", "judge")
Scorer = Callable[[list[Row], Path | None], list[Row]]  # replies and a journal in, and the replies with rewards out


class JudgeServer(Server):
    flag = "--judge-"


def thinking_replies(rows: list[Row]) -> list[Row]:
    """For each row, the thinking reply that was sampled with it."""
    keys = [(row.get("prompt_number"), prompt_key(row)) for row in rows]
    thinking = grouped((n for n, row in enumerate(rows) if row["asked"] == "think"), keys.__getitem__)
    require(thinking.keys() == set(keys), "every prompt needs a thinking reply")
    return [rows[thinking[key][0]] for key in keys]


def agreement(rows: list[Row]) -> list[Row]:
    """1 or 0. Two replies in prose all but never agree, so such prompts go on thinking."""
    sound = [row for row in rows if row["asked"] == "think" and not row.get("format_error")]
    prose = fmean([not final_answer(row["response"]) for row in sound] or [0])
    require(prose <= 0.5, f"{prose:.0%} of the replies are prose, with no final answer: give --reward judge")

    def agrees(row: Row, rival: Row) -> bool:
        return row["asked"] == "think" or (not rival.get("format_error") and agree(rival["response"], row["response"]))

    return [
        row | {"reward": float(agrees(row, rival))} for row, rival in zip(rows, thinking_replies(rows), strict=True)
    ]


def judged(judge: Judge, rows: list[Row]) -> list[Row]:
    """The share of its games that a reply wins. A thinking reply ties with itself. A rare missing verdict is a loss."""
    pairs = [pair for pair in zip(rows, thinking_replies(rows), strict=True) if pair[0]["asked"] == "direct"]
    scores = [verdict["reward"] for verdict in judge([row for row, _ in pairs], [rival for _, rival in pairs])]
    missing = (
        f"the judge gave no verdict on {scores.count(None)} of {len(scores)} replies: a rerun asks for those again"
    )
    require(scores.count(None) <= 0.05 * len(scores), missing)
    direct = iter(scores)
    return [row | {"reward": (next(direct) or 0.0) if row["asked"] == "direct" else 0.5} for row in rows]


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
        judge = server_judge(name, server, None, output.folder / "verdicts.sqlite")
        return lambda rows, saved: judged(judge, rows)
    if not config.reward:
        return lambda rows, saved: rows  # which keeps the scores of --samples
    reward = load_reward(config.reward, config.dtype, output.began)
    return lambda rows, saved: score(reward, rows, config.k, saved)
