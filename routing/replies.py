"""The replies that a switch is fitted to: each prompt's in both modes, from our own sampler or the user's server."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from routing import requests, saved, strangers
from routing.server import Served
from routing.settings import POINT, SCORING, Config
from routing.source import SourceModel
from runtime import ranks
from runtime.log import require
from runtime.outputs import Output
from runtime.settings import Mode
from sample import Sampler, sample
from text.prompts import Draw, Prompt
from text.rows import Row

DRY_RUN = 24  # prompts


def journal(output: Output, name: str) -> Path:
    return output.journal(name, [*SCORING, *POINT])


def drawer(source: SourceModel, config: Config) -> Draw:
    """Our sampler is loaded when it is first needed, and its memory is free once the result is dropped."""
    if config.url:
        return Served(config, config.served_name, source).sample
    require(
        source.is_ours, "these samples hold no replies to the trial chats, and we cannot run this model: give --url"
    )
    sampler = cache(partial(Sampler, source.checkpoint, config.dtype, config.compile))
    return lambda *job: sample(sampler(), *job)


def in_each_mode(draw: Draw, source: SourceModel, prompts: list[Prompt], config: Config, output: Output) -> list[Row]:
    """k replies to each prompt. Only the first one thinks, since thoughts are most of the cost."""
    switch, folders = source.chat.switch, [journal(output, name) for name in ("think", "direct", "replies")]
    assert switch
    ranks.once(lambda: saved.join_journals(folders[0], folders[1], folders[2], config.k))
    modes: list[Mode] = ["direct" if number else "think" for number in range(config.k)]
    asked = [
        replace(prompt, mode=mode, opening=switch.opening(mode), first_sample=number)
        for prompt in prompts
        for number, mode in enumerate(modes)
    ]
    rows = [reply.row for reply in draw(asked, config.sampling(1), 0, folders[-1])] if asked else []
    refused = {row["prompt_number"]: row["refused"] for row in rows if "asked" not in row}
    requests.report([(cause, "") for cause in refused.values()])
    origin = {"sampled_from": saved.model_fingerprint(source.checkpoint)}
    return [row | origin for row in rows if row["prompt_number"] not in refused]


def to_prompts(draw: Draw, source: SourceModel, rows: list[Row], config: Config, output: Output) -> list[Row]:
    """Replies to as many of these prompts as are wanted. Those that this run has published before stay."""
    earlier, count = saved.so_far(output), min(config.prompts, DRY_RUN) if config.dry_run else config.prompts
    prompts = requests.choose(rows, earlier, count, config.seed, source.chat, source.context)
    return saved.with_hidden_tests(earlier, rows) + in_each_mode(draw, source, prompts, config, output)


def gather(source: SourceModel, rows: list[Row], config: Config, output: Output) -> list[Row]:
    """All that a fit needs sampled. `rows` are the prompts, or the replies of --samples."""
    if config.samples and any("trials" in row for row in rows):
        return rows
    draw, settings = drawer(source, config), config.sampling(1)
    rows = rows if config.samples else to_prompts(draw, source, rows, config, output)
    if not any("invented_prompts" in row for row in rows):
        rows = strangers.with_invented(draw, source.chat, rows, settings, journal(output, "invented"))
    if not any("trials" in row for row in rows):
        rows = strangers.with_trials(draw, source.chat, source.context, rows, settings, journal(output, "trials"))
    return rows
