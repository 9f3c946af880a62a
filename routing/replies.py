"""The replies that a switch is fitted to: each prompt's in both modes, from our own sampler or the user's server."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, partial

from routing import requests, saved, strangers
from routing.labels import FEWEST
from routing.saved import Store
from routing.server import Draw, Served
from routing.settings import Config, not_applied
from routing.source import SourceModel
from runtime import ranks
from runtime.log import require
from runtime.settings import Mode, Sampling
from sample import Sampler, sample
from text.prompts import Prompt, Sample
from text.rows import Row

DRY_RUN = 24  # prompts
REPEATS = 4  # a prompt that recurs is sampled up to this many times over, as its label weighs more


@dataclass(frozen=True)
class Asker:
    """Replies from the store where it has them, and else from a sampler or a server."""

    store: Store
    draw: Draw
    context: int
    served: Served | None = None

    def replies(self, prompts: list[Prompt], settings: Sampling) -> list[Sample | None]:
        if self.served:
            self.served.wanted = prompts
        return self.store.replies(self.draw, prompts, settings)

    def commonest_cause(self) -> str:
        return "".join(cause for cause, _ in self.store.unanswered.most_common(1))

    def nearly_all(self, prompts: list[Prompt], settings: Sampling) -> list[Sample | None]:
        """For replies that the guard or the gates cannot do without."""
        replies = self.replies(prompts, settings)
        missing = replies.count(None)
        require(
            missing <= max(1, len(replies) / 10),
            f"{missing} of {len(replies)} requests got no reply, and a rerun asks again: {self.commonest_cause()}",
        )
        return replies


def asker(source: SourceModel, store: Store, config: Config) -> Asker:
    """Our sampler is loaded when it is first needed, and its memory is free once the result is dropped."""
    if config.url:
        served = Served(config, config.served_name, source)
        return Asker(store, served.sample, served.context, served)
    require(
        source.is_ours, "these samples hold no replies to the trial chats, and we cannot run this model: give --url"
    )
    sampler = cache(partial(Sampler, source.checkpoint, config.dtype, config.compile))
    return Asker(store, lambda *job: sample(sampler(), *job), source.context)


def in_each_mode(ask: Asker, source: SourceModel, prompts: list[Prompt], config: Config) -> list[list[Row]]:
    """Sets of k replies to a prompt, of which only the first thinks, since thoughts are most of the cost."""
    switch, asked = source.chat.switch, []
    assert switch
    modes: list[Mode] = ["direct" if number else "think" for number in range(config.k)]
    for prompt in prompts:
        repeats = min(prompt.row["copies"], REPEATS)
        for row in (prompt.row | {"copies": (prompt.row["copies"] + n) // repeats} for n in range(repeats)):
            asked += [
                Prompt(row, mode, prompt.ids, switch.opening(mode), first_sample=n) for n, mode in enumerate(modes)
            ]
    replies = ask.replies(asked, config.sampling(1))
    sets = (replies[start : start + config.k] for start in range(0, len(replies), config.k))
    return [[reply.row for reply in some if reply] for some in sets if all(some)]


def to_log(ask: Asker, source: SourceModel, config: Config) -> list[Row]:
    """Replies to a sample of --data. The first row also says how much of the traffic they stand for."""
    count = min(config.prompts, DRY_RUN) if config.dry_run else config.prompts
    encode = requests.encoder(source.chat, source.context, config.reward)
    reservoir = partial(requests.Reservoir, count, config.seed, encode, ask.store.keyless)
    log = ranks.once(lambda: requests.read_log(str(config.data), reservoir()))
    sets = in_each_mode(ask, source, log.prompts, config)
    answered = len({rows[0]["prompt_number"] for rows in sets})
    require(
        answered >= FEWEST,
        f"only {answered} prompts got their replies, and a rerun asks again: {ask.commonest_cause()}",
    )

    wanted, used = sum(prompt.row["copies"] for prompt in log.prompts), sum(rows[0]["copies"] for rows in sets)
    skipped = Counter(log.skipped) + Counter({ask.commonest_cause(): wanted - used})
    traffic: Row = {"lines": log.lines, "used": used, "skipped": dict(skipped.most_common())}
    traffic["not_applied"] = not_applied(source.checkpoint, [prompt.row for prompt in log.prompts])
    origin = {"sampled_from": saved.model_fingerprint(source.checkpoint)}
    first, *rest = (row | origin for rows in sets for row in rows)
    return [first | {"traffic": traffic}, *rest]


def gather(source: SourceModel, store: Store, rows: list[Row], config: Config) -> list[Row]:
    """All that a fit needs sampled, beyond the `rows` of --samples."""
    if any("trials" in row for row in rows):
        return rows
    ask, settings = asker(source, store, config), config.sampling(1)
    rows = rows or to_log(ask, source, config)
    if not any("invented_prompts" in row for row in rows):
        rows = strangers.with_invented(ask.nearly_all, source.chat, rows, settings)
    return strangers.with_trials(ask.nearly_all, source.chat, ask.context, rows, settings)
