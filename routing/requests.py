"""From a request log to the prompts to sample. A log has rows that cannot be used, which are counted and skipped."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from routing.labels import FEWEST
from runtime.log import UserError, require, say
from text.overlap import prompt_key
from text.prompts import Prompt, encode_prompt
from text.rows import Row, grouped, read_rows
from text.template import Chat


def report(skipped: list[tuple[str, str]]) -> None:
    """Each is a cause and a place. Causes that differ only in their numbers are one."""
    groups = grouped(skipped, lambda item: "".join(filter(str.isalpha, item[0]))[:60]).values()
    for group in sorted(groups, key=len, reverse=True)[:20]:
        cause, place = group[0]
        say(f"{len(group)} skipped: {cause}" + (f" (first at {place})" if place else ""))


def read_log(path: str, convert: Callable[[Row], Row]) -> list[Row]:
    skipped: list[tuple[str, str]] = []
    rows = list(read_rows(path, convert, lambda *fault: skipped.append(fault)))
    report(skipped)
    count = len(set(map(prompt_key, rows)))
    cause = ". At {1}: {0}".format(*skipped[0]) if skipped else ""
    require(count >= FEWEST, f"{path} has {count} distinct prompts that can be used: give {FEWEST} or more{cause}")
    return rows


def choose(rows: list[Row], earlier: list[Row], count: int, seed: int, chat: Chat, context: int) -> list[Prompt]:
    """Random prompts that bring those of the `earlier` replies up to `count`, each with its `prompt_number`."""
    asked = [row for row in earlier if row["asked"] == "think"]
    taken, fresh = Counter(map(prompt_key, asked)), []
    for row in rows:
        if taken and taken[text := prompt_key(row)] > 0:
            taken[text] -= 1
        else:
            fresh.append(row)
    rng, count = random.Random(seed), max(0, count - len(asked))
    first = rng.sample(range(len(fresh)), min(len(fresh), count))
    order = dict.fromkeys(chain(first, rng.sample(range(len(fresh)), len(fresh))))  # the rest replace any skipped

    exported = Chat(chat.tokenizer, chat.exported_template(), chat.names, chat.stop_ids)
    exported.now, last = chat.now, max((row["prompt_number"] for row in asked), default=0)
    prompts: list[Prompt] = []
    skipped = []
    for row in (fresh[index] for index in order if len(prompts) < count):
        try:
            prompt = encode_prompt(row, exported, context - len(chat.switch.direct if chat.switch else []), "auto")
            require(len(prompt.opening) <= chat.switch_position, "the request sets its own mode")
            prompts.append(replace(prompt, row=row | {"prompt_number": last + len(prompts) + 1}))
        except UserError as error:
            skipped.append((str(error), ""))
    report(skipped)
    require(len(asked) + len(prompts) >= FEWEST, f"fewer than {FEWEST} prompts are left: see why the rest were skipped")
    return prompts
