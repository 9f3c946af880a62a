"""Make a hybrid model decide when to think, by changing two neurons.

    python switch.py --model Qwen/Qwen3-4B --data prompts.jsonl --reward math --out runs/switch

Label: each prompt is sampled in both modes, which shows what thinking gains and costs.
Probe: the frozen model's state at the switch predicts both, so "think if gain > price * cost" is a linear rule.
Write: that rule goes into spare neurons of the last block, behind gates that open only at the switch.
Check: nothing else may change, so each mode's replies are as they were. Any engine can serve the result.
"""

import math
import random
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from graders import default_reward, gradable
from reward import identify_reward, load_reward, score
from routing import check, probe, replies, states, tradeoff
from routing.block import LastBlock
from routing.labels import Labels, labelled
from routing.neurons import fit_guard, fit_neurons
from routing.probe import Probe, Ridge, Router
from routing.states import Reading, States
from runtime import flags, ranks
from runtime.device import now
from runtime.files import digest
from runtime.log import UserError, require, say
from runtime.outputs import Output
from runtime.settings import Preset, Sampling, Writing
from sample import Sampler
from text.prompts import encode_prompts
from text.replies import text_of
from text.rows import Row, read_rows, without_hidden_tests, write_rows
from weights import checkpoint, export
from weights.card import card
from weights.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Config(Preset, Writing, Sampling):
    """Write OUT/model, with the replies that it was fitted to and a report on the trade-off."""

    model: str
    """A dense hybrid model: a Hugging Face folder, a hub id or a training run's folder."""
    data: str | None = None
    """A prompts file."""
    reward: str | None = None
    """A reward model, exact, math, ifeval, code, choice, file.py:function, or a mix such as math,code,MODEL.
    Default: the scores in --samples, or if no row has a gold answer, Nexusflow/Athene-RM-8B."""
    samples: str | None = None
    """An earlier run's samples.jsonl, to fit to in place of new replies."""
    out: str
    """The folder to write to."""
    prompts: int = 1000
    """At most this many of the file's prompts are used."""
    k: int = 3
    """Replies to each prompt. One thinks, since thoughts are most of the cost, and the others are direct."""
    keep: float | None = None
    """Spend the fewest tokens that keep this share of the best gain on the curve. Default: 0.95.
    Any of these three flags also writes a model whose gain could be noise."""
    think_rate: float | None = None
    """Or think on this share of the prompts."""
    price: float | None = None
    """Or think where that gains more than this reward for each thousand tokens."""
    temperature: float | None = None  # type: ignore[assignment]
    """0 is greedy. Default: the model's own, from its generation_config.json, or else 0.7."""
    top_p: float | None = None  # type: ignore[assignment]
    """Draw from the fewest tokens that hold this much probability. Default: the model's own, or else 1."""
    top_k: int | None = None  # type: ignore[assignment]
    """Draw from this many of the likeliest tokens; 0 means all. Default: the model's own, or else 0."""

    def __post_init__(self) -> None:
        if None not in (self.temperature, self.top_p, self.top_k):
            super().__post_init__()
        given = [value for value in (self.keep, self.think_rate, self.price) if value is not None]
        require(len(given) <= 1 and all(map(math.isfinite, given)), "give one number: --keep, --think-rate or --price")
        require(0 <= (self.keep or self.think_rate or 0) <= 1, "--keep and --think-rate lie from 0 to 1")
        require(self.data or self.samples, "give --data, or the --samples of an earlier run")
        require(self.k >= 2 and self.prompts >= FEWEST, f"--k must be at least 2, and --prompts at least {FEWEST}")


FEWEST = 20  # prompts


POINT = ("keep", "think_rate", "price")  # the flags that choose a point on the curve


def label(source: Checkpoint, rows: list[Row], output: Output, config: Config) -> list[Row]:
    """Scored replies in both modes. Whatever --samples holds already is not made again."""
    reward = load_reward(config.reward, config.dtype, source.chat.now) if config.reward else None
    settings, ours = config.sampling(config.k), replies.model_fingerprint(source)
    journal = partial(output.journal, unused=["reward", *POINT])
    sampler = cache(partial(Sampler, source, config.dtype, config.compile))
    if config.samples:
        same = all(row.get("sampled_from", ours) == ours for row in rows)
        require(same, f"{config.samples} holds another model's replies: give --data to sample this one")
    else:
        prompts = encode_prompts(rows, source.chat, source.config.context, "auto", config.data)
        prompts = random.Random(config.seed).sample(prompts, min(len(prompts), config.prompts))
        prompts = [replace(p, row=p.row | {"prompt_number": n, "sampled_from": ours}) for n, p in enumerate(prompts, 1)]
        ranks.once(lambda: replies.join_journals(journal("think"), journal("direct"), journal("replies"), config.k))
        rows = replies.in_each_mode(sampler(), prompts, settings, journal("replies"))
    if not any("invented_prompts" in row for row in rows):
        rows = replies.with_invented(sampler(), rows, settings, journal("invented"))
    sampler.cache_clear()  # a reward model may need its room
    if reward:
        rows = score(reward, rows, config.k, output.journal("rewards", POINT))
    return list(map(without_hidden_tests, rows))


def choose_price(router: Router, labels: Labels, config: Config) -> float:
    if config.price is not None:
        return config.price / 1000
    if config.think_rate is not None:
        return probe.price_for_rate(router, labels, config.think_rate)
    return probe.price_that_keeps(router, labels, 0.95 if config.keep is None else config.keep)


def doubt(labels: Labels, curve: np.ndarray, chance: float) -> str | None:
    """Why the switch should not be trusted, unless the user has chosen a point."""
    gains = labels.weights() @ (curve * labels.hoped_gain).T  # [draws, prices]
    anyway = "To write one all the same, give --keep, --think-rate or --price"
    if np.quantile(gains[1:, gains[0].argmax()], 0.025) <= 1e-6:
        return f"no point on the curve gains over never thinking, so turn thinking off for such prompts. {anyway}"
    if chance > tradeoff.SIGNIFICANT:
        return f"the probe finds where thinking gains no better than random, though more prompts may help. {anyway}"
    return None


def write(
    source: Checkpoint, fitted: Reading, unseen: Reading, margin: Tensor, guard: Tensor, folder: Path, config: Config
) -> Row:
    """Put the router into two neurons, and save the model if they pass the check as they will be stored."""
    assert source.chat.switch
    block, direct_id = LastBlock.of(source), source.chat.switch.direct_id
    earlier = block.written(fitted)
    fitted, unseen = (replace(part, at_switch=block.mlp[earlier].removed(part.at_switch)) for part in (fitted, unseen))
    block = block.with_neurons(earlier)

    indices = block.spare(fitted.others, 2 if guard.any() else 1)
    old = block.mlp[indices]
    new = fit_neurons(block.head, direct_id, old.removed(fitted.at_switch), fitted.others, margin, guard)
    new = new[: len(indices)].to(old.gate.dtype)

    odds = probe.log_odds(unseen.at_switch.n @ margin, unseen.at_switch.n @ guard)
    measures = check.measure(block.head, direct_id, old, new, unseen, odds)
    if not check.failure(measures):
        edited = replace(source, weights=source.weights | block.with_neurons(indices, new).weights())
        generation = checkpoint.read_json(Path(str(source.folder), "generation_config.json"))
        export.write(folder, edited, generation, card("switch.py", asdict(config), source.chat))
    return {"neurons": indices, "check": measures}


def read_model(source: Checkpoint, labels: Labels, config: Config) -> tuple[Reading, Reading, States, Probe | None]:
    """The states to fit to, those to check on, the switch of each of the user's prompts, and the guard."""
    reader = partial(states.read_states, Sampler(source, config.dtype).model.model)
    read = partial(states.fitted_and_unseen, reader, source.chat, source.config.context)
    fitted, unseen = read(states.sampled_replies(labels.groups), 3500)
    familiar = (fitted + unseen).at_switch
    if len(invented := states.invented_replies(labels.rows)) >= FEWEST:
        foreign, unseen_foreign = read(invented, 1500)
        if guard := fit_guard(familiar, (foreign + unseen_foreign).at_switch, (fitted + foreign).others):
            return fitted + foreign, unseen + unseen_foreign, familiar, guard
    return fitted, unseen, familiar, None


def fit(source: Checkpoint, labels: Labels, config: Config, draft: Path, began: float) -> str | None:
    """Write the report, and the model unless there is a reason not to, which is returned."""
    fitted, unseen, familiar, guard = read_model(source, labels, config)

    # Probe the state at the switch for what thinking gains and costs, and choose a point on the curve.
    ridge = Ridge(familiar.n, labels.copies)
    router = Router(ridge.fit(labels.hoped_gain), ridge.fit(labels.cost), guard)
    curve, chance = np.stack([router.thinks(price) for price in router.prices()]), ridge.chance(labels.hoped_gain)
    price, named = choose_price(router, labels, config), any(getattr(config, flag) is not None for flag in POINT)
    notes: Row = {"price": 1000 * price, "chance": chance, "check": {}, "replies": len(labels.rows)}
    notes["guard"] = guard and float(labels.weights()[0] @ (guard.held_out > 0).numpy())

    if not (refusal := labels.fault() or (None if named else doubt(labels, curve, chance))):
        margin = router.margin(price).weights
        gate = guard.weights if guard else torch.zeros_like(margin)
        notes |= write(source, fitted, unseen, margin, gate, draft / "model", config)
        refusal = check.failure(notes["check"])
    tradeoff.write(draft, labels, curve, router.thinks(price), notes | {"seconds": now() - began})
    return refusal


def as_served(config: Config) -> Config:
    """With the model's own settings for drawing tokens, where no flag gives them."""
    own = checkpoint.read_json(checkpoint.locate(config.model, ["*.json", "*.jinja"]) / "generation_config.json")
    own |= {"temperature": 0} if own.get("do_sample") is False else {}
    own |= {"top_k": 0} if not 0 < (own.get("top_k") or 0) < checkpoint.read_config(config.model).vocab_size else {}
    for name in ("temperature", "top_p", "top_k"):
        if getattr(config, name) is None:
            config = replace(config, **{name: getattr(Sampling, name) if own.get(name) is None else own[name]})
    return config


def output_of(config: Config) -> Output:
    inputs: Row = {"model": checkpoint.identify(config.model), "samples": config.samples and digest(config.samples)}
    inputs["data"] = None if config.samples else digest(str(config.data))
    inputs["reward"] = config.reward and identify_reward(config.reward)
    names = ["samples.jsonl", "summary.json", "model"]
    output = Output(config, __file__, inputs, Path(config.out), "switch", names)
    output.mendable = ("reward", *POINT)
    return output


@ranks.joined()
def main(config: Config) -> None:
    if config.samples:
        rows = list(read_rows(config.samples, lambda row: gradable(config.reward, labelled(row))))
    else:
        if flags.lacks_preset_data(config):
            import_module("prepare").for_preset(config.preset, config.seed)
        rows = list(read_rows(str(config.data), partial(gradable, config.reward)))
        config = replace(config, reward=config.reward or default_reward(rows))
    count = len(Labels(rows).groups if config.samples else set(map(text_of, rows)))
    require(count >= FEWEST, f"{config.samples or config.data} has {count} distinct prompts: give {FEWEST} or more")
    architecture, config = checkpoint.read_config(config.model), as_served(config)  # before its weights are fetched
    require(not architecture.num_experts, "a mixture of experts has no neuron that every token passes: use dpo_tr.py")
    require("mlp" not in architecture.biased, "an MLP with biases is not supported: use dpo_tr.py")
    output = ranks.once(lambda: output_of(config))
    if output.says_finished():
        return ranks.once(lambda: tradeoff.show(output.folder))
    source = checkpoint.read(config.model, output.began())
    require(source.chat.switch, "this model's template has no switch, so it is not a hybrid: run sft.py first")

    with output.claimed():
        began = now()
        labels = Labels(label(source, rows, output, config))
        with output.writing(complete=False) as draft:
            ranks.once(lambda: write_rows(draft / "samples.jsonl", labels.rows))
            refusal = ranks.once(lambda: fit(source, labels, config, draft, began))
        ranks.once(lambda: tradeoff.show(output.folder))
        if refusal:
            raise UserError(f"no model was written: {refusal}")
        ranks.once(output.complete)
    say(f"Saved {output.folder / 'model'}")


if __name__ == "__main__":
    flags.run(main, Config)
