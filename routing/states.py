"""What the frozen model's last block holds as it predicts a token: at the switch, and at a reply's other tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from model import Backbone
from ops.packing import Example, lay_out
from runtime.device import device
from text.chats import Demonstration, Message, conversation, template_options
from text.rows import Row
from text.template import Chat

BATCH_TOKENS = 16384
EXCERPT = 400  # characters of a thought or an answer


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
    def joined(parts: list["States"]) -> "States":
        return States(*(torch.cat([getattr(part, name) for part in parts]) for name in ("n", "x", "scale")))


Reader = Callable[[list[Example]], Iterator[States]]  # for each example, the states that predict its reply's tokens


@torch.no_grad()
def read_states(backbone: Backbone, examples: list[Example]) -> Iterator[States]:
    seen: dict[str, Tensor] = {}
    last_norm = backbone.get_submodule(f"layers.{len(backbone.layers) - 1}.post_attention_layernorm")
    batches = np.cumsum([len(example) for example in examples]) // BATCH_TOKENS
    with (
        last_norm.register_forward_hook(lambda module, inputs, output: seen.update(n=output)),
        backbone.norm.register_forward_pre_hook(lambda module, inputs: seen.update(x=inputs[0])),
    ):
        for number in np.unique(batches):
            batch = [examples[index] for index in np.flatnonzero(batches == number)]
            layout = lay_out(batch, device())
            backbone(layout.tokens, layout.positions, layout.attend)
            for rows in layout.scored.split([example.reply_length for example in batch]):
                yield States(seen["n"][rows].float().cpu(), seen["x"][rows].float().cpu(), torch.ones(len(rows), 1))


@dataclass(frozen=True)
class Reading:
    """The states of some prompts and their replies."""

    at_switch: States  # a row for each prompt
    others: States  # elsewhere in the replies
    copies: Tensor  # how often each prompt occurs

    def __add__(self, more: "Reading") -> "Reading":
        at_switch, others = States.joined([self.at_switch, more.at_switch]), States.joined([self.others, more.others])
        return Reading(at_switch, others, torch.cat([self.copies, more.copies]))


def reading(read: Reader, chat: Chat, context: int, groups: list[list[Demonstration]], tokens: int) -> Reading:
    """For groups of replies to one prompt each, with about this many other tokens.

    The longest reply runs whole. The rest are excerpts, so that the tokens come from many prompts.
    """
    assert chat.switch
    lead = len(chat.lead)  # which a served model writes itself, so the gates must stay shut there too
    prompts = (chat.prompt(group[0].messages, "auto", group[0].options)[0] for group in groups)
    opening = [*chat.switch.shared, chat.switch.direct_id]
    starts = list(read([Example(np.array(ids + opening), len(ids) - lead) for ids in prompts]))

    shown = [reply for group in groups for reply in {(one.thought, one.answer): one for one in group}.values()]
    excerpts = [replace(reply, thought=reply.thought[:EXCERPT], answer=reply.answer[:EXCERPT]) for reply in shown]
    texts = chat.examples([max(shown, key=lambda reply: len(reply.thought)), *excerpts])
    longest, *examples = (Example(np.array(prompt + reply)[:context], len(prompt)) for prompt, reply in texts)
    count = np.searchsorted(np.cumsum([example.reply_length for example in examples]), tokens)
    bodies = (states[chat.switch_position + 1 :] for states in read([longest, *examples[:count]]))
    others = States.joined(
        [*(part[:: 1 + 4 * len(part) // tokens] for part in bodies), *(part[:-1] for part in starts)]
    )
    copies = torch.tensor([max(1, sum(bool(reply.thought) for reply in group)) for group in groups])
    return Reading(States.joined([states[-1:] for states in starts]), others, copies)


def sampled_replies(groups: list[list[Row]]) -> list[list[Demonstration]]:
    def shown(row: Row) -> Demonstration:
        return Demonstration(conversation(row), row["thought"], row["response"], template_options(row))

    return [list(map(shown, group)) for group in groups]


def before_last_request(row: Row) -> list[Message]:
    messages = conversation(row)
    return messages[: max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)]


def invented_replies(rows: list[Row]) -> list[list[Demonstration]]:
    """For each invented prompt, two others stand in for a reply. They show the gates text on any subject."""
    invented, groups = [(row, text) for row in rows for text in row.get("invented_prompts", [])], []
    for n, (row, text) in enumerate(invented):
        chat = [*before_last_request(row), {"role": "user", "content": text}]
        thought, answer = invented[n - 1][1] if n % 2 else "", invented[n // 2][1]
        groups.append([Demonstration(chat, thought, answer, template_options(row))])
    return groups


def fitted_and_unseen(
    read: Reader, chat: Chat, context: int, groups: list[list[Demonstration]], tokens: int
) -> tuple[Reading, Reading]:
    """The first four fifths of the groups, to fit neurons to, and the last, to check them on."""
    cut = len(groups) * 4 // 5
    return reading(read, chat, context, groups[:cut], tokens), reading(read, chat, context, groups[cut:], tokens // 4)
