"""The SFT sets that KRAFTON's post compares with paired data. In each, a prompt is in one mode only."""

from collections.abc import Callable, Iterable, Iterator
from itertools import cycle

from runtime.log import describe, require, say
from text.chats import demonstration
from text.overlap import user_keys
from text.rows import Row
from weights import checkpoint, toy

MODES = ("think", "direct")
Pairs = Callable[[], Iterable[Row]]  # a pass over {"think": row or None, "direct": row}


def key(pair: Row) -> tuple[bytes, ...]:
    return user_keys(pair["direct"]["messages"])


def own_mode(pair: Row) -> str:
    return "think" if pair["think"] else "direct"


def mode_of(row: Row) -> str:
    return "think" if "reasoning_content" in row["messages"][-1] else "direct"


def one_mode_each(pairs: Pairs, modes: tuple[str, ...] = MODES) -> Iterator[Row]:
    """Deal the prompts between the modes. Where the source has rows of both kinds, a prompt keeps its own."""
    own: dict[tuple[bytes, ...], set[str]] = {}
    for pair in pairs():
        own.setdefault(key(pair), set()).add(own_mode(pair))
    dealt = dict(zip(sorted(own), cycle(modes)))
    if modes == MODES and set().union(*own.values()) == set(MODES):
        dealt |= {prompt: min(found) for prompt, found in own.items() if len(found) == 1}

    made = set()
    for pair in pairs():
        mode = dealt[key(pair)]
        # A thought is removed only where the prompt has no direct reply of its own.
        if mode == own_mode(pair) or (mode == "direct" and mode not in own[key(pair)]):
            made.add(mode)
            yield pair[mode]
    require(made == set(modes), "too few rows with a thought for this recipe")


def in_ratio(pairs: Pairs, ratio: float, tokenizer: str | None) -> Iterator[Row]:
    """The combined set, with the mode that has too many reply tokens thinned evenly."""
    folder = checkpoint.locate(tokenizer, ["*.json", "*.jinja"]) if tokenizer else None
    chat = checkpoint.read_chat(folder, {}) if folder else toy.random_checkpoint(0).chat
    chat = chat.with_switch("bare")  # as the study trains
    lengths, total, seen, kept = [], dict.fromkeys(MODES, 0), dict.fromkeys(MODES, 0), dict.fromkeys(MODES, 0)
    for row in one_mode_each(pairs):
        [(_, reply)] = chat.examples([demonstration(row)])
        lengths.append(len(reply))
        total[mode_of(row)] += len(reply)
    excess = total["think"] / total["direct"] / ratio
    share = {"think": min(1, 1 / excess), "direct": min(1, excess)}
    for row, length in zip(one_mode_each(pairs), lengths, strict=True):
        mode = mode_of(row)
        seen[mode] += length
        if kept[mode] + length / 2 <= share[mode] * seen[mode]:
            kept[mode] += length
            yield row
    require(all(kept.values()), "too few rows for this --ratio")
    unit = f"Tokens of {tokenizer}" if tokenizer else "Byte tokens (--tokenizer counts a model's own)"
    say(f"{unit}: kept {describe(kept)}, of {describe(total)}")


def files(recipe: str, pairs: Pairs, ratio: float, tokenizer: str | None) -> dict[str, Iterable[Row]]:
    def part(mode: str) -> Iterator[Row]:
        return (row for row in one_mode_each(pairs) if mode_of(row) == mode)

    if recipe == "sequential":
        return {"sft": part("think"), "sft-2": part("direct")}
    if recipe == "ratio":
        return {"sft": in_ratio(pairs, ratio, tokenizer)}
    return {"sft": one_mode_each(pairs, MODES if recipe == "combined" else (recipe,))}
