"""Grade a model's replies to test prompts, or replies that exist already, and summarise them.

    torchrun eval.py --model M --data test.jsonl --task math --k 8 --out D
    python eval.py --responses F --data test.jsonl --task judge --judge J --baseline F --out D

The think rate stands beside every score, since either one alone says little.
"""

import json
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import runtime.threads  # noqa: F401

from graders import gradable, ifeval, is_function
from report.frontier import FRONTIER_FIELDS, frontier
from report.judging import Judge, probe, reward_judge, server_judge
from report.matching import join
from report.summary import summarise
from reward import identify_reward, load_reward, score
from runtime import flags, ranks
from runtime.files import digest, write_json
from runtime.log import describe, require, say
from runtime.outputs import Output, Place, Rules
from runtime.settings import Mode, Preset, Reporting, Sampling
from sample import Sampler, sample, with_dial
from text.client import Server
from text.dial import Dial
from text.prompts import encode_prompts, in_both_modes
from text.replies import reply_fields
from text.rows import Row, read_rows, without_hidden_tests, write_rows
from weights import checkpoint

GRADING = ("task", "judge", "judge_prompt", "baseline", "url", "request")  # settings that leave the replies alone


@dataclass(frozen=True, kw_only=True)
class Config(Preset, Reporting, Server, Dial, Sampling):
    """Write rows.jsonl and summary.json for one model on one test file."""

    model: str | None = None
    """A Hugging Face folder, a hub id or a training run's folder."""
    responses: tuple[str, ...] = ()
    """Files of replies, to grade in place of a model's."""
    data: str
    """A prompts file, with what the task needs in each row."""
    task: str
    """How a reply is graded: exact, math, ifeval, code, choice, judge, or a reward such as file.py:function."""
    out: str
    """The folder to write to."""
    mode: Mode = "auto"
    """In auto the model decides whether to think."""
    frontier: bool = False
    """Force k replies, and at least 2, in each mode, and find the score at every think rate."""
    judge: str | None = None
    """With --url, a model's name on that server. Without, a reward: a reward model, a rule or file.py:function."""
    judge_prompt: str | None = None
    """A text file to use in place of our prompt to the judge."""
    baseline: str | None = None
    """A file of the replies to beat. Default: each row's `baseline`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.model or self.responses, "give --model or --responses")
        require(self.preset or not (self.model and self.responses), "give --model or --responses, not both")
        self.check_dial(self.mode)
        chosen = self.dialled or self.mode != "auto"
        require(not (self.frontier and chosen), "--frontier covers every think rate, so it takes no mode or dial")
        require(not (self.responses and self.dialled), "existing --responses cannot be dialled")
        require(self.judge or self.task != "judge", "--task judge needs --judge")
        require(self.url or not self.judge_prompt, "--judge-prompt is for a judge behind --url")

    @property
    def reward(self) -> str:
        """What grades the replies, unless a server does."""
        if self.task != "judge":
            return self.task
        return "" if self.url else str(self.judge)


def generate(prompts: list[Row], config: Config, output: Output) -> list[list[Row]]:
    """Each prompt's replies."""
    source, saved = checkpoint.read(str(config.model), output.began), output.journal("replies", GRADING)
    switch = source.chat.switch
    encoded = encode_prompts(prompts, source.chat, source.config.context, config.mode, config.data)
    require(switch or not config.frontier, "--frontier needs a hybrid model, and this one's template has no switch")
    sampler = Sampler(source, config.dtype, config.compile)
    if switch and config.frontier:
        config = replace(config, k=max(2, config.k))
        encoded = in_both_modes(encoded, switch, config.k)
    rows = [reply.row for reply in sample(sampler, with_dial(sampler, encoded, config, config), config, 0, saved)]
    each = len(rows) // len(prompts)
    return [rows[start : start + each] for start in range(0, len(rows), each)]


def read_baseline(prompts: list[Row], path: str | None) -> list[list[Row]]:
    if path:
        return join(prompts, [path])[0]
    texts = [row.get("baseline") for row in prompts]
    return [[reply_fields({"response": text})] if isinstance(text, str) else [] for text in texts]


def load_judge(config: Config, saved: Path | None) -> Judge:
    if config.url:
        return server_judge(str(config.judge), config, config.judge_prompt, Path(config.out, "verdicts.sqlite"))
    return reward_judge(config.reward, config.dtype, saved)


def judged(rows: list[Row], baseline: list[list[Row]], judge: Judge) -> list[Row]:
    """A prompt's replies meet the baseline's in turn."""
    turns: Counter[tuple] = Counter()
    rivals = []
    for row in rows:
        candidates, key = baseline[row["prompt_number"] - 1], (row["prompt_number"], row.get("dpo_round"))
        rivals.append(row | candidates[turns[key] % len(candidates)])
        turns[key] += 1
    return [row | fields for row, fields in zip(rows, judge(rows, rivals), strict=True)]


def report(folder: Path, rows: list[Row], notes: Row, config: Config) -> None:
    if config.task == "ifeval":
        rows = [row | ifeval.details(row, "" if row["finish"] == "length" else row["response"]) for row in rows]
    summary = notes | summarise(rows, config.task) | ({"frontier": frontier(rows)} if config.frontier else {})
    write_rows(folder / "rows.jsonl", map(without_hidden_tests, rows))
    write_json(folder / "summary.json", summary)


def show(folder: str) -> None:
    summary = json.loads(Path(folder, "summary.json").read_bytes())
    for name, part in [*summary["by_domain"].items(), ("all", summary)]:
        say(f"{name}: " + describe({key: value for key, value in part.items() if isinstance(value, int | float)}))
    for mode, kinds in summary["format_errors"].items():
        if kinds:
            say(f"Format errors in {mode} mode: " + ", ".join(f"{kind} {share:.1%}" for kind, share in kinds.items()))
    for router in ("dial", "random", "oracle") if "frontier" in summary else ():
        kept = summary["frontier"][router]["gain_kept"]
        shares = ", ".join(f"{share:.0%} at {float(rate):.0%}" for rate, share in kept.items() if share is not None)
        say(f"{router} keeps this share of thinking's gain, by think rate: {shares or 'thinking gains nothing'}")


def output_of(config: Config) -> Output:
    files = {"data": config.data, "baseline": config.baseline, "judge_prompt": config.judge_prompt}
    inputs: Row = {name: digest(path) for name, path in files.items() if path}
    inputs["responses"] = [digest(path) for path in config.responses]
    inputs["model"] = None if config.responses else checkpoint.identify(str(config.model))
    if config.task != "judge":
        inputs |= {"task": identify_reward(config.task), "judge": None}
    elif not config.url:
        inputs["judge"] = identify_reward(config.reward)
    rules = Rules(["rows.jsonl", "summary.json"], GRADING, repeats=is_function(config.reward))
    return Output(config, __file__, inputs, Place.within(Path(config.out), "eval"), rules)


@ranks.joined()
def main(config: Config) -> None:
    judging, prompts = config.task == "judge", list(read_rows(config.data, partial(gradable, config.reward)))
    output = ranks.once(lambda: output_of(config))
    if output.says_finished():
        return ranks.once(lambda: show(config.out))
    saved = None if output.rules.repeats else output.journal("rewards")
    notes: Row = {"task": config.task}
    answers: list[list[Row]] = []
    if config.responses:
        answers, strays = join(prompts, config.responses)
        require(any(answers), f"none of the replies is to a prompt in {config.data}")
        forced = all(row.get(name) is not None for group in answers for row in group for name in FRONTIER_FIELDS)
        require(forced or not config.frontier, "--frontier needs --model, or the replies of an earlier --frontier")
        notes |= {"prompts_without_replies": answers.count([]), "replies_without_prompts": strays}

    if judging:
        baseline = read_baseline(prompts, config.baseline)
        for number, rivals in enumerate(baseline):
            unasked = answers and not answers[number]
            require(rivals or unasked, f"prompt {number + 1} has no reply in --baseline, and no 'baseline' of its own")
        path = Path(config.baseline or "baseline").resolve()
        notes |= {"judge": config.judge, "baseline": path.parent.name if path.name == "rows.jsonl" else path.stem}
        judge = load_judge(config, saved)
        if config.url and not config.responses:
            ranks.once(lambda: probe(str(config.judge), config, config.judge_prompt))
    else:
        reward = load_reward(config.task, config.dtype, output.began)

    with output.claimed():
        answers = answers or generate(prompts, config, output)
        groups = enumerate(zip(prompts, answers, strict=True), 1)
        rows = [prompt | reply | {"prompt_number": number} for number, (prompt, group) in groups for reply in group]
        rows = judged(rows, baseline, judge) if judging else score(reward, rows, saved=saved)
        complete = all(row["reward"] is not None for row in rows)  # else a rerun asks for the missing verdicts
        output.write(lambda draft: report(draft, rows, notes, config), complete)
    ranks.once(lambda: show(config.out))


if __name__ == "__main__":
    flags.run(main, Config)
