"""Linear and TIES merges. Each tensor is read, merged and dropped before the next, so memory stays small."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import reduce

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from runtime.log import require
from weights import checkpoint, hybrid
from weights.architecture import Json
from weights.checkpoint import EMBEDDING, HEAD, per_expert

CHUNK = 2**20  # entries of a tensor that are in fp32 at once


class Source:
    """A model whose tensors are mapped one at a time. Pages of a lasting map would stay resident once read."""

    def __init__(self, name: str, form: str | None = None) -> None:
        stored = checkpoint.read(name)
        whole = hybrid.with_switch(stored, form) if form else stored
        self.changed = {key: tensor for key, tensor in whole.weights.items() if tensor is not stored.weights[key]}
        self.outline = replace(whole, weights={key: tensor.to("meta") for key, tensor in whole.weights.items()})
        self.name, self.chat, self.folder = name, whole.chat, checkpoint.fetch(name)
        self.places: dict[str, tuple[str, str]] = {}  # a tensor's shard and its key there; stacked experts share one
        for shard in checkpoint.weight_files(self.folder):
            for key, tensor in load_file(self.folder / shard).items():
                self.places |= dict.fromkeys(per_expert({key: tensor}), (shard, key))

    def tensor(self, name: str) -> Tensor:
        rows = len(self.outline.weights[name])
        if name in self.changed:
            return self.changed[name][:rows]
        shard, key = self.places.get(name) or self.places[HEAD]  # a tied model may store only its head
        with safe_open(self.folder / shard, "pt") as file:
            tensor = file.get_tensor(key)
            return per_expert({key: tensor}).get(name, tensor)[:rows]

    def keep_rows(self, count: int) -> None:
        """Vocabulary rows past the tokenizer's end stand for no text, so models may differ in how many they have."""
        weights, stated = self.outline.weights, self.outline.config.vocab_size
        require(len(weights[EMBEDDING]) == stated, f"{self.name}: its vocab_size {stated} is not that of its weights")
        shorter = {name: weights[name][:count] for name in weights.keys() & {EMBEDDING, HEAD}}
        settings = self.outline.settings | {"vocab_size": count}
        self.outline = replace(self.outline, settings=settings, weights=weights | shorter)

    def traits(self) -> Json:
        """All that models must share for the mean of their weights to have a meaning."""
        config = asdict(self.outline.config)
        del config["context"], config["router_aux_loss_coef"]  # neither changes the logits
        if config["rope"]["rope_type"] == "default":
            del config["rope"]["original_max_position_embeddings"]
        shapes = {f"the shape of {name}": list(tensor.shape) for name, tensor in self.outline.weights.items()}
        ids = {f"the id of the token {token}": id for token, id in self.chat.tokenizer.get_vocab().items()}
        return config.pop("rope") | config | shapes | ids


def chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.flatten().split(CHUNK) for tensor in tensors), strict=True)


def linear(tensors: list[Tensor], weights: list[float], out: Tensor) -> Tensor:
    for result, *parts in chunks(out, *tensors):
        terms = (weight * part.float() for weight, part in zip(weights, parts, strict=True))
        result.copy_(reduce(torch.add, terms))
    return out


def smallest_kept(tensor: Tensor, base: Tensor, density: float) -> float:
    """The size of the smallest change from the base that is among the largest `density` of them."""
    sizes = torch.empty(tensor.numel())
    for result, part, origin in chunks(sizes, tensor, base):
        result.copy_((part.float() - origin.float()).abs())
    dropped = len(sizes) - max(1, round(density * len(sizes)))
    sizes.numpy().partition(dropped)  # in place; kthvalue would take three times the memory again
    return sizes[dropped].item()


def ties(tensors: list[Tensor], weights: list[float], base: Tensor, density: float, out: Tensor) -> Tensor:
    """Trim the small changes, elect a sign for each entry, and average the changes that have it (arXiv 2306.01708)."""
    floors = torch.tensor([smallest_kept(tensor, base, density) for tensor in tensors])[:, None]
    shares = torch.tensor(weights)[:, None]
    for result, origin, *parts in chunks(out, base, *tensors):
        changes = torch.stack([part.float() - origin.float() for part in parts])  # [models, entries]
        changes *= changes.abs() >= floors
        elected = (shares * changes).sum(0).sign()
        votes = shares * (changes * elected > 0)
        total = votes.sum(0)
        result.copy_(origin.float() + (votes * changes).sum(0) / total.where(total > 0, 1))
    return out


def check_alike(first: Source, *others: Source) -> None:
    rows = min(len(source.outline.weights[EMBEDDING]) for source in (first, *others))
    for source in (first, *others):
        source.keep_rows(rows)
    ours = first.traits()
    for other in others:
        theirs = other.traits()
        for trait in ours | theirs:
            mine, found = ours.get(trait), theirs.get(trait)
            require(mine == found, f"{first.name} and {other.name} differ in {trait}: {mine} and {found}")
