"""Making a base model ready for hybrid SFT."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from ops.draw import exact_logits
from runtime.log import say
from text.chats import END_THINK, THINK
from text.template import END, START
from weights.checkpoint import EMBEDDING, HEAD, Checkpoint, configured_stops
from weights.stepwise import hidden_states

PROBE = "<|im_start|>user\nWhat is 2+2?<|im_end|>\n<|im_start|>assistant\n<think>\nIt is 4.\n</think>\n\n4<|im_end|>"


def expected_tokens(base: Checkpoint) -> set[int]:
    """The tokens that the model itself finds likely to come next, anywhere in one short chat."""
    ids = base.chat.tokenizer.encode(PROBE).ids
    *_, (x, _) = hidden_states(base, base.weights.__getitem__, [ids], torch.device("cpu"))
    hidden = F.rms_norm(x, x.shape[1:], base.weights["model.norm.weight"].float(), base.config.rms_norm_eps)
    likely = exact_logits(hidden, base.weights.get(HEAD, base.weights[EMBEDDING])).softmax(1) > 0.2
    return {token for row, token in likely.nonzero().tolist() if token != ids[row]}  # an untrained model may echo


def untrained(base: Checkpoint) -> list[str]:
    """The control tokens that the tokenizer lacks, and those that a base model has and has never learned."""
    chat, template = base.chat, base.chat.template or ""
    ids = {token: chat.tokenizer.token_to_id(token) for token in (START, END, THINK, END_THINK)}
    doubtful = [pair for pair in ((START, END), (THINK, END_THINK)) if ids[pair[1]] is not None]
    if ids[END] in (configured_stops(chat.folder, base.settings) if chat.folder else chat.stop_ids):
        doubtful = []  # it chats in this format already
    elif END_THINK in template and END not in template:
        doubtful = [pair for pair in doubtful if THINK not in pair]  # it thinks in a format of its own
    expected = expected_tokens(base) if doubtful else set()
    # A model that thinks in this chat has learned all four.
    unused = [pair for pair in doubtful if expected.isdisjoint(map(ids.get, (*pair, THINK, END_THINK)))]
    return [token for token in ids if ids[token] is None or any(token in pair for pair in unused)]


def with_switch(base: Checkpoint, form: str = "auto") -> Checkpoint:
    """The base, ready for hybrid SFT: a template with a switch, and usable rows for its control tokens.

    Untrained rows can be all but equal, so that the model cannot tell the tokens apart. Each starts
    from the row of a trained token with a related meaning.
    """
    chat = base.chat.with_switch(form)
    fresh = [token for token in untrained(base) if token in str(chat.template)]
    sources = {START: chat.encode("\n"), END: chat.stop_ids[1:] or chat.encode(".")}
    sources |= {THINK: chat.encode("think"), END_THINK: chat.encode("answer")}
    if not fresh:
        return replace(base, chat=chat)

    say(f"Starting {' '.join(fresh)} from the rows of trained tokens.")
    ids = [chat.tokenizer.token_to_id(token) for token in fresh]
    vocab_size = max(base.config.vocab_size, chat.vocab_size)
    weights = dict(base.weights)
    for name in sorted(weights.keys() & {EMBEDDING, HEAD}):
        weights[name] = F.pad(weights[name], (0, 0, 0, vocab_size - base.config.vocab_size))
        old = weights[name][ids].float()
        if old.any():
            norms = ", ".join(f"{norm:.3g}" for norm in old.norm(dim=1))
            cosines = (F.normalize(old) @ F.normalize(old).T).triu(1)
            say(f"In {name} their old rows had norms {norms}, and cosines up to {cosines.max():.3f}.")
        weights[name][ids] = weights[name][[sources[token][0] for token in fresh]]
    settings = base.settings | {"vocab_size": vocab_size}
    return replace(base, settings=settings, chat=chat, weights=weights, has_new_rows=True)
