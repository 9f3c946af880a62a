"""What the frozen model's last block holds as it predicts a token: at the switch, and at a reply's other tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from model import Attend, Backbone
from ops.packing import Example, lay_out
from runtime.device import device
from text.chats import Demonstration, conversation, template_options
from text.rows import Row
from text.template import Chat

BATCH_TOKENS = 8192


@dataclass(frozen=True)
class States:
    n: Tensor  # [tokens, hidden_size], in fp32 on the CPU: the input of the last block's MLP
    x: Tensor  # the residual stream after that block
    scale: Tensor  # [tokens, 1]: what that MLP's output is multiplied by. It is 1, unless a shared expert has a gate

    def __len__(self) -> int:
        return len(self.n)

    def __getitem__(self, rows: Tensor | slice | list[int]) -> "States":
        return States(self.n[rows], self.x[rows], self.scale[rows])

    @staticmethod
    def joined(*parts: "States") -> "States":
        return States(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(States)))


Reader = Callable[[list[Example]], Iterator[States]]  # for each example, the states that predict its reply's tokens


@torch.no_grad()
def forward(backbone: Backbone, tokens: Tensor, positions: Tensor, attend: Attend, rows: Tensor) -> States:
    """One pass, and the states at these rows."""
    seen: dict[str, Tensor] = {}
    last_norm = backbone.get_submodule(f"layers.{len(backbone.layers) - 1}.post_attention_layernorm")
    with (
        last_norm.register_forward_hook(lambda module, inputs, output: seen.update(n=output)),
        backbone.norm.register_forward_pre_hook(lambda module, inputs: seen.update(x=inputs[0])),
    ):
        backbone(tokens, positions, attend)
    return States(seen["n"][rows].float().cpu(), seen["x"][rows].float().cpu(), torch.ones(len(rows), 1))


def read_states(backbone: Backbone, examples: list[Example]) -> Iterator[States]:
    batches = np.cumsum([len(example) for example in examples]) // BATCH_TOKENS
    for number in np.unique(batches):
        batch = [examples[index] for index in np.flatnonzero(batches == number)]
        layout = lay_out(batch, device())
        states = forward(backbone, layout.tokens, layout.positions, layout.attend, layout.scored)
        for rows in torch.arange(len(states)).split([example.reply_length for example in batch]):
            yield states[rows]


def example_of(chat: Chat, context: int, row: Row) -> Example:
    """A saved reply's tokens. The model wrote it, so a tag such as <tool_call> was a control token."""
    thought, answer = chat.marked(row["thought"]), chat.marked(row["response"])
    [(prompt, reply)] = chat.examples([Demonstration(conversation(row), thought, answer, template_options(row))])
    return Example(np.array(prompt + reply)[:context], len(prompt))


def breaks_in(chat: Chat, reply: list[int]) -> list[int]:
    """The places in a reply that follow a paragraph break of its thought, where an early </think> could stand."""
    end = [*reply, chat.end_think_id].index(chat.end_think_id)
    places = range(chat.switch_position + 3, end)
    pairs = chat.tokenizer.decode_batch([reply[place - 2 : place] for place in places])
    return [place for place, text in zip(places, pairs, strict=True) if text.endswith("\n\n")]


@dataclass(frozen=True)
class ReplyStates:
    """The states of some prompts and their replies."""

    at_switch: States  # a row for each prompt
    copies: Tensor  # how often each prompt occurs. 0 where its mode does not matter
    breaks: States  # at the paragraph breaks of thoughts
    others: States  # elsewhere in the replies

    def __add__(self, more: "ReplyStates") -> "ReplyStates":
        breaks, others = States.joined(self.breaks, more.breaks), States.joined(self.others, more.others)
        copies = torch.cat([self.copies, more.copies])
        return ReplyStates(States.joined(self.at_switch, more.at_switch), copies, breaks, others)

    @property
    def elsewhere(self) -> States:
        """All but those at the switch."""
        return States.joined(self.breaks, self.others)


def split_reply(chat: Chat, example: Example, states: States, most: int) -> tuple[States, States]:
    """A reply's states at its breaks, and at most about this many of the others that follow its switch."""
    breaks = breaks_in(chat, example.ids[example.prompt_length :].tolist())
    others = np.setdiff1d(np.arange(chat.switch_position + 1, len(states)), breaks)
    return states[breaks], states[others[:: 1 + len(others) // most].tolist()]


def reply_states(
    read: Reader, chat: Chat, prompts: list[Row], copies: list[int], replies: list[Example]
) -> ReplyStates:
    assert chat.switch
    lead = len(chat.lead)  # which a served model writes itself, so the gates must stay shut there too
    encoded = (chat.prompt(conversation(row), "auto", template_options(row))[0] for row in prompts)
    opening = [*chat.switch.shared, chat.switch.direct_id]
    starts = list(read([Example(np.array(ids + opening), len(ids) - lead) for ids in encoded]))
    bodies = [split_reply(chat, *both, 1024) for both in zip(replies, read(replies), strict=True)]
    breaks = States.joined(starts[0][:0], *(breaks for breaks, _ in bodies))
    others = States.joined(*(others for _, others in bodies), *(start[:-1] for start in starts))
    return ReplyStates(States.joined(*(start[-1:] for start in starts)), torch.tensor(copies), breaks, others)
