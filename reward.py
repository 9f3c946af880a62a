"""Score replies with a reward model, a rule or a Python function.

    torchrun reward.py --reward R --data samples.jsonl --out scored.jsonl

A reward sees the prompt and the answer, never the thought. Otherwise it would pay for the
thought's length and style rather than for what the thought achieved.
"""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean

import runtime.threads  # noqa: F401

import numpy as np
import torch
from torch import nn

from graders import GRADERS, default_reward, gradable, grader, is_function, part_for, parts
from model import Backbone
from ops.layers import Linear
from ops.packing import Example, lay_out
from runtime import flags, journal, ranks
from runtime.device import compute_dtype, device
from runtime.files import digest, fingerprint
from runtime.log import progress, require, say
from runtime.outputs import Output, file_output
from runtime.settings import Precision, Preset, Reporting
from text.chats import conversation, ours
from text.fields import ALIASES, REPLIES
from text.replies import reply_fields, without_thought
from text.rows import Row, grouped, read_rows, write_rows
from weights import checkpoint


@dataclass(frozen=True, kw_only=True)
class Config(Preset, Reporting):
    """Add a `reward` to each row of a file of replies."""

    reward: str | None = None
    """A reward model, exact, math, ifeval, code, choice, file.py:function, or a mix such as math,code,MODEL.
    Default, if no row has a gold answer: the paper's reward model, Nexusflow/Athene-RM-8B."""
    data: str
    """Prompt rows with a `response`, as sample.py writes them."""
    out: str
    """The scored file to write."""
    dtype: Precision = "auto"
    """A reward model's precision. auto is bf16 where the hardware has it, and else fp32."""


Reward = Callable[[list[Row]], Iterator[Row]]  # prompt rows with a `response` in; for each, its `reward` out

ATHENE_CLS = 128003
MAX_TOKENS = {"v_head": 4096, "score": 16384}  # by head: the limits that Athene and Skywork publish
BATCH_TOKENS = 16384
CHUNK = 256  # rows whose scores are packed, and so given out, together


def without_middle(ids: list[int], length: int) -> list[int]:
    return ids if len(ids) <= length else ids[: length // 2] + ids[len(ids) - (length - length // 2) :]


class RewardModel:
    """A backbone with a scalar head, read at the last token, behind its own tokenizer and template.

    The head's name tells the two kinds apart. Athene's `v_head` reads a CLS token that follows the
    chat. The usual `score` reads the chat's last token that is not padding.
    """

    def __init__(self, source: checkpoint.Checkpoint, dtype: str = "auto") -> None:
        heads = [head for head in MAX_TOKENS if f"{head}.weight" in source.weights]
        require(heads, f"{source.name} is not a reward model: it has no score.weight or v_head.weight")
        self.head, self.chat, config = heads[0], source.chat, source.config
        require(self.head == "score" or config.vocab_size > ATHENE_CLS, f"{source.name} has a v_head but no CLS token")
        require(self.chat.template, f"{source.name} has no chat template")
        self.source, self.dtype, self.pad_id = source, compute_dtype(dtype), source.settings.get("pad_token_id")
        self.limit = min(MAX_TOKENS[self.head], config.context)
        checkpoint.reader(source, self.outline())  # a wrong tensor should show now, not after the rollouts

    def outline(self) -> nn.ModuleDict:
        config = self.source.config
        with torch.device("meta"):
            return nn.ModuleDict({"model": Backbone(config), self.head: Linear(config.hidden_size, 1)}).to(self.dtype)

    def encode(self, row: Row) -> list[int]:
        ids = self.chat.render([*conversation(row), {"role": "assistant", "content": row["response"]}])
        bos = self.chat.bos_ids
        if self.head == "v_head":
            return [*bos, *ids, ATHENE_CLS]  # as in Athene's model card, even if the template wrote a BOS too
        while ids[-1] == self.pad_id:
            ids.pop()
        return ids if ids[: len(bos)] == bos else bos + ids

    def shortened(self, row: Row, ids: list[int]) -> list[int]:
        """A chat past the limit loses the middle of its answer, and a prompt past 3/4 of the limit its own middle."""
        if len(ids) <= self.limit:
            return ids
        unanswered = self.encode(row | {"response": ""})
        cut = next((n for n, id in enumerate(unanswered) if id != ids[n]), len(unanswered))  # where the answer begins
        prompt = without_middle(ids[:cut], max(self.limit * 3 // 4, self.limit - len(ids[cut:])))
        return prompt + without_middle(ids[cut:], self.limit - len(prompt))

    @torch.no_grad()
    def __call__(self, rows: list[Row]) -> Iterator[Row]:
        # The weights are on the device only for this call, so that the sampler's cache can have their room.
        modules = checkpoint.load(self.outline(), self.source, device())
        head = modules.get_parameter(f"{self.head}.weight")[0].float()
        scores: dict[bytes, float] = {}  # equal texts are scored once: rounding by batch would break their tie
        for chunk in (rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK)):
            whole = [self.encode(row) for row in chunk]
            texts = [np.array(self.shortened(row, ids), dtype=np.int32) for row, ids in zip(chunk, whole, strict=True)]
            new = list({ids.tobytes(): ids for ids in texts if ids.tobytes() not in scores}.values())
            batches = np.cumsum([len(ids) for ids in new]) // BATCH_TOKENS  # neighbours often share a prompt
            for number in np.unique(batches):
                batch = [new[index] for index in np.flatnonzero(batches == number)]
                # Laid out as prompts, chats compute the tokens that they begin with once.
                layout = lay_out([Example(np.append(ids, 0), len(ids)) for ids in batch], head.device)
                hidden = modules["model"](layout.tokens, layout.positions, layout.attend)[layout.scored]
                scores.update(zip(map(np.ndarray.tobytes, batch), (hidden.float() @ head).tolist(), strict=True))
            for ids, text in zip(whole, texts, strict=True):
                yield {"reward": scores[text.tobytes()]} | ({"shortened": True} if len(ids) > self.limit else {})


def rule_reward(name: str) -> Reward:
    """1 or 0. An answer that was cut off is wrong, however it began."""

    def grade(row: Row) -> Row:
        others = (gold for key in ALIASES if isinstance(row.get(key), list) for gold in row[key])
        rows = [row, *(row | {"answer": gold} for gold in others if isinstance(gold, str | int | float))]
        right = row.get("finish") != "length" and any(grader(name).grade(one, row["response"]) for one in rows)
        return {"reward": float(right)}

    def in_parallel(rows: list[Row]) -> Iterator[Row]:
        """Programs have a time limit, so no more run at once than there are cores."""
        cores = len(os.sched_getaffinity(0)) // ranks.node_size()
        with ThreadPoolExecutor(max(1, min(cores, 8))) as pool:
            yield from pool.map(grade, rows)

    return in_parallel if name == "code" else partial(map, grade)


def mixed_reward(name: str, dtype: str, now: datetime | None) -> Reward:
    """Each row goes to one part. Replies are compared only within a prompt, so the parts' scales need not agree."""
    rewards = {part: load_reward(part, dtype, now) for part in parts(name)}

    def reward(rows: list[Row]) -> Iterator[Row]:
        shares = grouped(rows, partial(part_for, name))
        results = {part: rewards[part](share) for part, share in shares.items()}
        return (next(results[part_for(name, row)]) for row in rows)

    return reward


def is_model(name: str) -> bool:
    if name in GRADERS or is_function(name):
        return False
    kinds = f"{', '.join(GRADERS)}, file.py:function or a model"
    require("/" in name or Path(name).is_dir(), f"no reward {name}: give {kinds}")
    return True


def load_reward(name: str, dtype: str = "auto", now: datetime | None = None) -> Reward:
    if len(parts(name)) > 1:
        return mixed_reward(name, dtype, now)
    if is_model(name):
        return RewardModel(checkpoint.read(name, now), dtype)
    return rule_reward(name) if name in GRADERS else grader("function").Function(name)


def identify_reward(name: str) -> str:
    """The same for the same rules, code and weights, wherever they lie."""
    *rules, last = parts(name)
    if last in GRADERS:
        return fingerprint(rules, last)
    return fingerprint(rules, checkpoint.identify(last) if is_model(last) else grader("function").identify(last))


def score(reward: Reward, rows: list[Row], k: int = 1, saved: Path | None = None) -> list[Row]:
    """The rows, each with its `reward`. Ranks share the work in groups of k, so a prompt's ties stay exact."""
    groups = [rows[start : start + k] for start in range(0, len(rows), k)]

    def work(jobs: list[int]) -> Iterator[tuple[int, list[Row]]]:
        results = reward([without_thought(row) for job in jobs for row in groups[job]])
        with progress("score", len(jobs), "prompts") as bar:
            for job in jobs:
                group = [next(results) for _ in groups[job]]
                require(all(math.isfinite(one["reward"]) for one in group), "a reward was not a finite number")
                bar.update()
                yield job, group

    results = list(chain.from_iterable(journal.share(work, list(range(len(groups))), saved)))
    if long := sum("shortened" in result for result in results):
        say(f"{long} of {len(rows)} chats were too long for the reward model. Their rows are marked `shortened`.")
    unscored = ({name: value for name, value in row.items() if name != "shortened"} for row in rows)
    return [row | result for row, result in zip(unscored, results, strict=True)]


def output_of(config: Config, reward: str) -> Output:
    inputs = {"data": digest(config.data), "reward": identify_reward(reward)}
    repeats = is_function(reward)  # a function may read anything
    return file_output(config, __file__, inputs, free_until_complete=["reward"], repeats=repeats)


@ranks.joined()
def main(config: Config) -> None:
    def reply_row(row: Row) -> Row:
        reply, prompt = reply_fields(ours(row)), gradable(config.reward, row)
        if isinstance(prompt.get("response"), str):
            return prompt
        unread = {name: value for name, value in prompt.items() if name not in REPLIES}
        return unread | {name: reply[name] for name in ("thought", "response", "mode", "finish", "format_error")}

    rows = list(read_rows(config.data, reply_row))
    name = config.reward or default_reward(rows)
    output = ranks.once(lambda: output_of(config, name))
    if output.says_finished():
        return
    reward = load_reward(name, config.dtype, output.began)
    with output.claimed():
        rows = score(reward, rows, saved=None if output.rules.repeats else output.journal("rewards"))
        output.write(lambda draft: write_rows(draft / output.rules.names[0], rows))
    say(f"Wrote {len(rows)} rows to {config.out}\nMean reward {fmean(row['reward'] for row in rows):.4g}")


if __name__ == "__main__":
    flags.run(main, Config)
