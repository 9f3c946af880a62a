"""The early exit: close a thought at the first paragraph break where its answer is settled.

A break is settled as far as the model, made to stop there, would give the answer that the whole thought led to.
That probability needs no gold answer and no sampling. A probe learns to tell it from the state at the break.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ops.attention import packed_attention
from ops.logprobs import token_logprobs
from ops.packing import Example, joined
from routing.answers import final_answer
from routing.labels import Labels, is_cut_off
from routing.probe import Ridge
from routing.source import SourceModel
from routing.states import States, breaks_in, forward, split_reply
from runtime.device import device
from runtime.log import progress
from runtime.settings import Sampling
from text.prompts import Prompt
from text.rows import Row
from text.template import Chat

THRESHOLDS = np.array([np.inf, *np.linspace(1.1, 0.3, 41)])  # of the probe. The first closes no thought
OTHER_TOKENS = 32_000  # of all the thinking replies, kept to hold the gate shut on


@dataclass(frozen=True)
class Thought:
    """A thinking reply, as the exit sees it."""

    group: int  # its prompt's place in the labels
    row: Row
    example: Example
    length: int  # the place of its own </think> in the reply
    places: list[int]  # in the reply, where an early </think> would stand
    settled: Tensor  # [places]: the probability of its own final answer after a close there
    breaks: States  # at those places
    closer: States  # where the model closed it by itself, unless a budget did
    others: States


def answer_tokens(chat: Chat, row: Row, prefix: str | None) -> tuple[list[int], list[int]] | None:
    """What would follow an early close: the tokens that lead up to the final answer, and that answer's own."""
    if row.get("format_error") or not (answer := final_answer(row["response"])):
        return None
    lead = answer.lead or prefix or ""
    text = (answer.lead + answer.text).removeprefix(lead)
    ids = [*chat.encode(chat.marked(text + answer.rest[:16])), chat.stop_ids[0]]
    covering = next(count for count in range(len(ids) + 1) if len(chat.decode(ids[:count])) >= len(text))
    return chat.closing + chat.encode(lead), ids[:covering] if text.endswith("}") and answer.lead else ids


def with_branches(source: SourceModel, example: Example, places: list[int], branch: list[int]) -> tuple[States, States]:
    """The states of a reply, and of a copy of `branch` at each place, which sees only the reply up to there."""
    length, size, starts = len(example) - 1, len(branch), np.add(places, example.prompt_length).astype(int)
    tokens = joined([example.ids[:-1], *[branch] * len(places)], device())
    positions = joined([np.arange(length), *(start + np.arange(size) for start in starts)], device())
    owner = joined([np.full(length, -1), np.arange(len(places)).repeat(size)], device())
    causal = packed_attention([length], device())
    in_reply = (owner < 0) & (positions < joined([starts.repeat(size)], device())[:, None])
    visible = in_reply | ((owner == owner[length:, None]) & (positions <= positions[length:, None]))

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        a, b, c = (x.transpose(0, 1)[None] for x in (q[length:], k, v))  # [1, heads, tokens, head_dim]
        branches = F.scaled_dot_product_attention(a, b, c, visible, enable_gqa=True)[0].transpose(0, 1)
        return torch.cat([causal(layer, q[:length], k[:length], v[:length]), branches])

    rows = torch.arange(example.prompt_length - 1, len(tokens), device=device())
    states = forward(source.sampler.model.model, tokens, positions, attend, rows)
    return states[: example.reply_length], states[example.reply_length :]


def label(source: SourceModel, labels: Labels, settings: Sampling) -> list[Thought]:
    """Prose, and a reply that is cut off, have no final answer, so none of their breaks is settled."""
    chat, head, thoughts = source.chat, source.block.head, []
    rows = [(n, row) for n, group in enumerate(labels.groups) for row in group if row["asked"] == "think"]
    for group, row in progress("label", len(rows), "thoughts", rows):
        [example] = source.examples([row])
        reply = example.ids[example.prompt_length :].tolist()
        places, (lead, answer) = breaks_in(chat, reply), answer_tokens(chat, row, settings.answer_prefix) or ([], [])
        states, branches = with_branches(source, example, places, (lead + answer)[:-1])
        settled = torch.zeros(len(places))
        if answer and places:
            x = torch.cat([branch[-len(answer) :] for branch in branches.x.chunk(len(places))])
            hidden = x / head.size(x) / max(settings.temperature, 0.05)
            logprobs = token_logprobs(hidden, head.rows, torch.tensor(answer * len(places)))
            settled = logprobs.view(len(places), -1).sum(1).exp()
        length = [*reply, chat.end_think_id].index(chat.end_think_id)
        closer = states[[length] if length < len(reply) and not (row.get("budgeted") or is_cut_off(row)) else []]
        breaks, others = split_reply(chat, example, states, 1 + OTHER_TOKENS // len(rows))
        thoughts.append(Thought(group, row, example, length, places, settled, breaks, closer, others))
    return thoughts


def probe(thoughts: list[Thought], labels: Labels, strange: States) -> tuple[Tensor, list[Tensor]] | None:
    """Its weights, and its prediction at each thought's breaks from a fit that left that thought's prompt out.

    The `strange` breaks count as unsettled, so that unfamiliar thoughts go on. The weights never see the prompts that
    are kept for the check. None if there is too little to fit to.
    """
    fitted = [thought for thought in thoughts if thought.group < labels.fitted]
    runs = np.bincount([thought.group for thought in fitted for _ in thought.places]).tolist()
    if np.count_nonzero(runs) < 8 or not any(len(thought.closer) for thought in fitted):
        return None
    ridge = Ridge(torch.cat([*(thought.breaks.n for thought in fitted), strange.n]), runs=[*runs, len(strange)])
    found = ridge.fit(torch.cat([*(thought.settled for thought in fitted), torch.zeros(len(strange))]))
    *held_out, _ = found.held_out.split([*(len(thought.places) for thought in fitted), len(strange)])
    return found.weights, [*held_out, *(thought.breaks.n @ found.weights for thought in thoughts[len(fitted) :])]


def changes(thoughts: list[Thought], labels: Labels, scores: list[Tensor], thresholds: np.ndarray) -> np.ndarray:
    """[2, thresholds, prompts]: the change in reward and in tokens, if each thought closes at its first score over one.

    An answer that changes counts as wrong.
    """
    found = np.zeros((2, len(thresholds), len(labels.groups)))
    for thought, score in zip(thoughts, scores, strict=True):
        at_stake = thought.row["reward"] - min(0, *(row["reward"] for row in labels.groups[thought.group]))
        lost = np.append((1 - thought.settled.numpy()) * at_stake * (not thought.row.get("format_error")), 0)
        saved = np.append(thought.length - np.array(thought.places), 0)
        first = (np.maximum.accumulate(score.numpy()) <= thresholds[:, None]).sum(1)
        found[:, :, thought.group] -= np.array([lost[first], saved[first]]) / labels.thoughts[thought.group]
    return found


def closed_early(thought: Thought, place: int, chat: Chat) -> Prompt:
    """The thought up to this place and its </think>, from where the model can write a real answer.

    An answer may go on reasoning. It has only the room that the whole reply had, or it would count for too much.
    """
    assert chat.switch and chat.end_think_id is not None
    ids, start = thought.example.ids.tolist(), thought.example.prompt_length
    opening = [*ids[start : start + place], chat.end_think_id]
    return Prompt(thought.row, "auto", ids[:start], opening, spent=len(opening) - len(chat.switch.think))
