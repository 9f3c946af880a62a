"""HC-SMoE (arXiv 2410.08589) across models: match experts by what they compute, not by their number.

Each layer pools the experts of all the models, clusters them back to the original count, and
averages each cluster. The models run a block at a time, so only one block is ever in memory.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Block, Experts
from runtime.device import device
from runtime.log import progress, say
from text.chats import Demonstration, exchange
from text.rows import Row, read_rows
from text.template import Chat
from weights.checkpoint import Checkpoint
from weights.stepwise import hidden_states

Read = Callable[[str], Tensor]  # one model's tensor of that name

TOKENS, ROW_TOKENS = 16384, 1024  # of calibration text: in all, and from one row
POOLED = re.compile(r"model\.layers\.(?P<layer>\d+)\.mlp\.(gate|experts\.(?P<expert>\d+)\.\w+)\.weight")


def encode(chat: Chat, row: Row) -> list[int]:
    """A prompt row, or an SFT row with its reply."""
    messages, reply = exchange(row)
    if not reply:
        return chat.render(messages, add_generation_prompt=True)
    shown = Demonstration(messages, reply.thought, reply.answer)
    if not chat.switch:
        return chat.render(shown.messages, add_generation_prompt=True) + chat.encode(shown.thought + shown.answer)
    prompt, ids = next(chat.examples([shown]))
    return prompt + ids


def calibration_texts(data: str, source: Checkpoint) -> list[list[int]]:
    texts, room = [], TOKENS
    for ids in read_rows(data, lambda row: encode(source.chat, row)):
        texts.append(ids[: min(room, ROW_TOKENS, source.config.context)])
        room -= len(texts[-1])
        if not room:
            break
    say(f"Calibrating on {TOKENS - room} tokens from the first {len(texts)} rows of {data}.")
    return texts


def mean_outputs(experts: Experts, x: Tensor) -> Tensor:
    """[experts, hidden_size]. Every expert sees every token, wherever the router would send it."""
    means = []
    for gate_up, down in zip(experts.gate_up_proj, experts.down_proj, strict=True):
        gate, up = F.linear(x, gate_up).chunk(2, dim=1)
        means.append(down.float() @ (F.silu(gate) * up).mean(0, dtype=torch.float32))
    return torch.stack(means).cpu()


def calibrate(outline: Checkpoint, read: Read, texts: list[list[int]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Layer by layer, each expert's mean output and the number of tokens routed to it."""
    outputs: list[Tensor] = []

    def watch(block: Block) -> None:
        block.mlp.register_forward_pre_hook(lambda mlp, inputs: outputs.append(mean_outputs(mlp.experts, *inputs)))

    for x, load in hidden_states(outline, read, texts, device(), watch):
        assert load is not None
        yield outputs.pop(), load[0].cpu() * len(x)


def average_linkage(points: Tensor, count: int) -> list[list[int]]:
    """Join the two clusters with the least mean distance between their points, until `count` are left."""
    distances = torch.cdist(points.double(), points.double()).fill_diagonal_(math.inf)
    clusters = {index: [index] for index in range(len(points))}
    while len(clusters) > count:
        kept, gone = sorted(divmod(int(distances.argmin()), len(points)))
        a, b = len(clusters[kept]), len(clusters[gone])
        distances[kept] = distances[:, kept] = (a * distances[kept] + b * distances[gone]) / (a + b)
        distances[gone] = distances[:, gone] = math.inf
        clusters[kept] += clusters.pop(gone)
    return list(clusters.values())


def mixing(outputs: Tensor, picks: Tensor, weights: list[float]) -> Tensor:
    """[experts, models * experts]: the share that each pooled expert has in each merged one.

    outputs: [models, experts, hidden_size]. picks: [models, experts].
    """
    votes = (torch.tensor(weights)[:, None] * (picks + 1)).flatten()  # + 1, as a whole cluster may be unused
    shares = torch.zeros(picks.shape[1], len(votes))
    for row, members in zip(shares, average_linkage(outputs.flatten(0, 1), len(shares)), strict=True):
        row[members] = votes[members] / votes[members].sum()
    return shares


@dataclass(frozen=True)
class Pool:
    reads: list[Read]
    shares: list[Tensor]  # each layer's `mixing`

    def merged(self, name: re.Match[str]) -> Tensor:
        """A router or one of an expert's matrices, in fp32. A router's rows mix as their experts do."""
        shares = self.shares[int(name["layer"])]
        if name["expert"] is None:
            return shares @ torch.cat([read(name[0]).float() for read in self.reads])
        row = shares[int(name["expert"])].view(len(self.reads), -1)  # [models, experts]
        total = torch.tensor(0.0)
        for model, expert in row.nonzero().tolist():
            member = name[0].replace(f"experts.{name['expert']}.", f"experts.{expert}.")
            total = total + row[model, expert] * self.reads[model](member).float()
        return total


def pool(outline: Checkpoint, reads: list[Read], weights: list[float], data: str) -> Pool:
    """Calibrate and cluster. A model of weight 0 stays out, or its experts would take clusters from the others."""
    reads, weights = [read for read, weight in zip(reads, weights, strict=True) if weight], list(filter(None, weights))
    texts, shares = calibration_texts(data, outline), []
    with progress("calibrate", outline.config.num_hidden_layers, "layers") as bar:
        for layer in zip(*(calibrate(outline, read, texts) for read in reads), strict=True):
            outputs, picks = map(torch.stack, zip(*layer, strict=True))
            shares.append(mixing(outputs, picks, weights))
            bar.update()
    return Pool(reads, shares)
