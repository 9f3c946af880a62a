"""The replies that a switch is fitted to: each prompt's in both modes, and some prompts that the model makes up."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from routing.requests import report
from routing.states import before_last_request
from runtime import journal
from runtime.files import fingerprint, write_text
from runtime.outputs import Output
from runtime.settings import Mode, Sampling
from text.chats import template_options
from text.prompts import Prompt, Sample
from text.replies import text_of
from text.rows import Row, read_rows
from text.template import Chat
from weights.architecture import text_part
from weights.checkpoint import Checkpoint, read_json

INVENTED, INVENTED_TOKENS = 128, 28  # how many prompts the model makes up, and how long they are
Draw = Callable[[list[Prompt], Sampling, int, Path | None], list[Sample]]  # our own sampler, or the user's server


def model_fingerprint(source: Checkpoint) -> str:
    """The same for a model and for any switch that was written into it, so the last block does not count."""
    last = f".layers.{text_part(source.settings)['num_hidden_layers'] - 1}."
    kept = (weight.flatten() for name, weight in sorted(source.weights.items()) if last not in name)
    return fingerprint([values[:: len(values) // 64 + 1].bfloat16().tolist() for values in kept])


def so_far(output: Output) -> list[Row]:
    """The replies that this very run has published, if it has got that far before."""
    if read_json(output.folder / "summary.json").get("began") != output.began().isoformat():
        return []
    return list(read_rows(output.folder / "samples.jsonl", dict))


def with_hidden_tests(saved: list[Row], prompts: list[Row]) -> list[Row]:
    """Saved replies leave out a code problem's hidden tests, which they need if they are scored again."""
    tests = {text_of(row): row["hidden_tests"] for row in prompts if row.get("hidden_tests")}
    restored = {"hidden_tests_left_out": False}
    return [row | restored | {"hidden_tests": tests[text_of(row)]} if text_of(row) in tests else row for row in saved]


def in_each_mode(draw: Draw, chat: Chat, prompts: list[Prompt], settings: Sampling, saved: Path | None) -> list[Row]:
    """k replies to each prompt. Only the first one thinks, since thoughts are most of the cost."""
    switch = chat.switch
    assert switch
    modes: list[Mode] = ["direct" if number else "think" for number in range(settings.k)]
    requests = [
        replace(prompt, mode=mode, opening=switch.opening(mode), first_sample=number)
        for prompt in prompts
        for number, mode in enumerate(modes)
    ]
    rows = [reply.row for reply in draw(requests, settings.sampling(1), 0, saved)]
    refused = {row["prompt_number"]: row["refused"] for row in rows if "asked" not in row}
    report([(cause, "") for cause in refused.values()])
    return [row for row in rows if row["prompt_number"] not in refused]


def join_journals(thoughts: Path, direct: Path, both: Path, k: int) -> None:
    """Version 0.2 kept a journal for each mode."""
    results = {job * k: result for job, result in journal.read(thoughts).items()}
    results |= {job + job // (k - 1) + 1: result for job, result in journal.read(direct).items()}
    if results:
        write_text(both / "upgraded.jsonl", "".join(journal.line(*item) for item in results.items()))


def with_invented(draw: Draw, chat: Chat, rows: list[Row], settings: Sampling, saved: Path | None) -> list[Row]:
    """The rows, some of them with `invented_prompts`: what the model itself writes in place of the user's last turn.

    These stand for all that the user has not asked. They follow the user's own system prompts and earlier turns,
    or the guard would tell them apart by those.
    """
    thinking = [n for n, row in enumerate(rows) if row["asked"] == "think"]
    owners = [thinking[n % len(thinking)] for n in range(INVENTED)]
    headers = [
        Prompt({}, "auto", chat.user_turn(before_last_request(rows[n]), template_options(rows[n])), []) for n in owners
    ]
    freely = replace(settings, k=1, temperature=1, top_p=1, top_k=0, think_budget=None)
    freely = replace(freely, max_new_tokens=INVENTED_TOKENS, answer_prefix=None)
    rows = list(rows)
    for n, reply in zip(owners, draw(headers, freely, -1, saved), strict=True):
        ids = reply.example.ids[reply.example.prompt_length :].tolist()
        text = chat.decode([id for id in ids if id not in chat.tags]).strip()
        rows[n] = rows[n] | {"invented_prompts": [*rows[n].get("invented_prompts", []), *filter(None, [text])]}
    return rows
