"""Replies against a baseline's: by a model behind a server, in both orders, or by a reward."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from report import style, verdicts
from reward import load_reward, score
from runtime import ranks
from runtime.log import UserError, require, say
from text.client import Client, Completion, Server, Store, key_of
from text.replies import tied
from text.rows import Row

Judge = Callable[[list[Row], list[Row]], list[Row]]  # replies and their rivals in, fields for each reply out


def reward_judge(name: str, dtype: str, saved: Path | None) -> Judge:
    """The higher reward wins. A reply with no answer, such as an unfinished thought, loses to any other."""
    reward = load_reward(name, dtype)

    def compare(rows: list[Row], rivals: list[Row]) -> list[Row]:
        scored = score(reward, [reply for pair in zip(rows, rivals, strict=True) for reply in pair], 2, saved)
        merits = [(reply["reward"] if reply["response"].strip() else float("-inf")) for reply in scored]
        pairs = zip(rows, (tied(merits[start : start + 2]) for start in range(0, len(merits), 2)), strict=True)
        return [verdicts.outcome(row, [(ours > theirs) - (ours < theirs)]) for row, (ours, theirs) in pairs]

    return compare


def read_prompt(file: str | None) -> str:
    try:
        return verdicts.check_prompt(Path(file).read_text("utf-8-sig") if file else verdicts.PROMPT)
    except UnicodeError as error:
        raise UserError(f"{file} is not UTF-8 text") from error


def request(client: Client, template: str, row: Row, a: str, b: str) -> Row:
    return client.body(messages=verdicts.messages(template, row, a, b), temperature=0, max_tokens=16000)


def probe(name: str, server: Server, prompt_file: str | None) -> None:
    client = Client(server, name, Store(Path()))
    client.probe("judge", request(client, read_prompt(prompt_file), {"prompt": "What is 2 + 2?"}, "4", "5"))


def server_judge(name: str, server: Server, prompt_file: str | None, store: Path) -> Judge:
    template, client = read_prompt(prompt_file), Client(server, name, Store(store))

    def margin(completion: Completion) -> int | None:
        return None if completion.error else verdicts.margin(completion.answer)

    def compare(rows: list[Row], rivals: list[Row]) -> list[Row]:
        bodies = [
            request(client, template, row, *order)
            for row, rival in zip(rows, rivals, strict=True)
            for order in ((rival["response"], row["response"]), (row["response"], rival["response"]))
        ]
        keys = [key_of(server.url, body) for body in bodies]
        answered = client.ask(dict(zip(keys, bodies, strict=True)), keep=lambda reply: margin(reply) is not None)
        games = [answered[key] for key in keys]
        if causes := Counter(game.error or "no verdict in the reply" for game in games if margin(game) is None):
            worst = "; ".join(f"{cause} ({count})" for cause, count in causes.most_common(3))
            require(any(game.status == 200 for game in games), f"every request to the judge failed: {worst}")
            say(f"{causes.total()} of {len(games)} verdicts are missing, and a rerun asks for them again: {worst}")

        results = []
        for row, rival, as_b, as_a in zip(rows, rivals, games[::2], games[1::2], strict=True):
            behind, ahead = margin(as_b), margin(as_a)
            missing = {"reward": None, "judge_weight": 0}
            outcome = missing if behind is None or ahead is None else verdicts.outcome(row, [-behind, ahead])
            styles = {"style": style.features(row["response"]), "baseline_style": style.features(rival["response"])}
            results.append(outcome | styles | {"judgments": [as_b.answer, as_a.answer]})
        return results

    return lambda rows, rivals: ranks.once(lambda: compare(rows, rivals))
