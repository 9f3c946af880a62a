"""Make a hybrid model decide when to think, by changing two neurons.

    python switch.py --model Qwen/Qwen3-4B --data prompts.jsonl --reward math --out runs/switch

Label: each prompt is sampled in both modes, which shows what thinking gains and costs.
Probe: the frozen model's state at the switch predicts both, so "think if gain > price * cost" is a linear rule.
Write: that rule goes into spare neurons of the last block, behind gates that open only at the switch.
Check: nothing else may change, so each mode's replies are as they were. Any engine can serve the result.
"""

import math
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from graders import default_reward, gradable
from report import judging
from reward import identify_reward, load_reward, score
from routing import check, probe, replies, requests, rewards, tradeoff
from routing.labels import FEWEST, Labels, labelled
from routing.neurons import fit_neurons
from routing.original import Original, require_editable
from routing.probe import Ridge, Router
from routing.server import Served
from routing.states import Reading
from runtime import flags, ranks
from runtime.device import now
from runtime.files import digest
from runtime.log import UserError, optional_import, require, say
from runtime.outputs import Output
from runtime.settings import Preset, Sampling, Writing
from sample import Sampler, sample
from text.client import Server
from text.rows import Row, read_rows, without_hidden_tests, write_rows
from weights import checkpoint, export
from weights.architecture import is_ours, text_part
from weights.card import adapter_card, card

POINT = ("keep", "think_rate", "price")  # the flags that choose a point on the curve
SCORING = ("reward", "judge", "judge_url", "judge_key_variable", "judge_request")  # which leave the replies as they are
TRIAL = 24  # prompts of a dry run


@dataclass(frozen=True, kw_only=True)
class Config(Preset, Writing, Server, Sampling):
    """Write OUT/model and OUT/adapter, with the replies that they were fitted to and a report on the trade-off."""

    model: str
    """A hybrid model: a Hugging Face folder, a hub id or a training run's folder."""
    data: str | None = None
    """A prompts file, or a log of requests. Rows that cannot be used are counted and skipped."""
    reward: str | None = None
    """A reward model, exact, math, ifeval, code, choice, file.py:function, or a mix such as math,code,MODEL.
    With no gold answers, agree or judge compare each direct reply with the thinking one.
    Default: the scores in --samples, or if no row has a gold answer, Nexusflow/Athene-RM-8B."""
    url: str | None = None
    """Sample from a server of the same model, such as http://localhost:8000/v1. No GPU is then used here,
    unless CUDA_VISIBLE_DEVICES names one."""
    served_name: str | None = None
    """The model's name on that server. Default: the first that it lists."""
    judge: str | None = None
    """For --reward judge, a model's name at --judge-url."""
    judge_url: str | None = None
    """The judge's server. Default: --url."""
    judge_key_variable: str | None = None
    """As --key-variable is for --url."""
    judge_request: str = "{}"
    """As --request is for --url."""
    dry_run: bool = False
    """Sample a few prompts, write nothing, and say what thinking gains and what the whole run would cost."""
    samples: str | None = None
    """An earlier run's samples.jsonl, to fit to in place of new replies."""
    out: str
    """The folder to write to."""
    prompts: int = 1000
    """At most this many prompts are used. Raise it on a finished run, and only the new ones are sampled."""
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
        require(self.reward != "judge" or (self.judge and (self.judge_url or self.url)), "give --judge and --judge-url")
        require(not (self.url and self.answer_prefix), "--answer-prefix needs our own sampler, so it takes no --url")
        require(not (self.dry_run and self.samples), "--dry-run tries new replies, so it takes --data and no --samples")


def scorer(config: Config, output: Output) -> Callable[[list[Row]], list[Row]]:
    """Gives replies their rewards. A fault in the reward shows here, before any sampling."""
    if config.reward == "agree":
        optional_import("math_verify", "--reward agree")
        return rewards.agreement
    if config.reward == "judge":
        key = config.judge_key_variable or (None if config.judge_url else config.key_variable)
        name, url = str(config.judge), config.judge_url or config.url
        server = Server(url=url, key_variable=key, request=config.judge_request, workers=config.workers)
        try:
            ranks.once(lambda: judging.probe(name, server, None))
        except UserError as error:  # which names the flags of the other server
            raise UserError(re.sub("--(url|key-variable|request)", r"--judge-\1", str(error))) from error
        return partial(rewards.judged, judging.server_judge(name, server, None, output.folder / "verdicts.sqlite"))
    if not config.reward:
        return list  # which keeps the scores of --samples
    reward = load_reward(config.reward, config.dtype, output.began())
    return partial(score, reward, k=config.k, saved=output.journal("rewards", POINT))


def label(model: Original, rows: list[Row], output: Output, config: Config) -> tuple[Labels, float]:
    """Scored replies in both modes, and the seconds that sampling took. Those of --samples or an earlier fit stay."""
    source, chat, scored = model.source, model.source.chat, scorer(config, output)
    settings, ours = config.sampling(config.k), replies.model_fingerprint(source)
    journal = partial(output.journal, unused=[*SCORING, *POINT])
    sampler = cache(partial(Sampler, source, config.dtype, config.compile))
    served = Served(config, config.served_name, chat, source.context) if config.url else None
    draw: replies.Draw = served.sample if served else lambda *job: sample(sampler(), *job)
    seconds = 0.0
    if config.samples:
        same = all(row.get("sampled_from", ours) == ours for row in rows)
        require(same, f"{config.samples} holds another model's replies: give --data to sample this one")
    else:
        earlier, count = replies.so_far(output), min(config.prompts, TRIAL) if config.dry_run else config.prompts
        prompts = requests.choose(rows, earlier, count, config.seed, chat, source.context)
        if prompts and served:
            served.check(prompts, model.loaded[0], model.loaded[1].head)
        ranks.once(lambda: replies.join_journals(journal("think"), journal("direct"), journal("replies"), config.k))
        if prompts and not served:
            sampler()  # loaded here, so that a dry run times the sampling alone
        began, new = now(), replies.in_each_mode(draw, chat, prompts, settings, journal("replies")) if prompts else []
        seconds = now() - began
        rows = replies.with_hidden_tests(earlier, rows) + [row | {"sampled_from": ours} for row in new]
    can_invent = (served or is_ours(source.settings)) and not config.dry_run
    if can_invent and not any("invented_prompts" in row for row in rows):
        rows = replies.with_invented(draw, chat, rows, settings, journal("invented"))
    if sampler.cache_info().currsize:
        sampler().release()  # a reward model may need its room
    return Labels(list(map(without_hidden_tests, scored(rows)))), seconds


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
    model: Original, fitted: Reading, unseen: Reading, margin: Tensor, guard: Tensor, folder: Path, config: Config
) -> Row:
    """Put the router into two neurons, and save the model if they pass the check as they will be stored."""
    source, (_, block) = model.source, model.loaded
    assert source.chat.switch
    direct_id = source.chat.switch.direct_id
    earlier = block.written(fitted)
    fitted, unseen = (replace(part, at_switch=block.mlp[earlier].removed(part.at_switch)) for part in (fitted, unseen))
    block = block.with_neurons(earlier)

    indices = block.spare(fitted.others, 2 if guard.any() else 1)
    old = block.mlp[indices]
    new = fit_neurons(block.head, direct_id, replace(fitted, at_switch=old.removed(fitted.at_switch)), margin, guard)
    new = new[: len(indices)].to(old.gate.dtype)

    common = fitted.copies > 1
    unseen += Reading(fitted.at_switch[common], fitted.others[:0], fitted.copies[common])
    odds = probe.log_odds(unseen.at_switch.n @ margin, unseen.at_switch.n @ guard)
    measures = check.measure(block.head, direct_id, old, new, unseen, odds)
    if not check.failure(measures):
        block = block.with_neurons(indices, new)
        generation = checkpoint.read_json(Path(str(source.folder), "generation_config.json"))
        edited, settings = replace(source, weights=source.weights | block.weights()), public(config)
        export.write(folder / "model", edited, generation, card("switch.py", settings, source.chat))
        export.write_adapter(folder / "adapter", source, block.adapter(model.loaded[1]))
        (folder / "adapter/README.md").write_text(adapter_card(settings, source.chat), encoding="utf-8")
    return {"neurons": indices, "check": measures}


def public(config: Config) -> Row:
    """The settings that a card shows. A server's address is no one else's business."""
    return {
        name: value
        for name, value in asdict(config).items()
        if name not in ("url", "judge_url", "request", "judge_request")
    }


def fit(model: Original, labels: Labels, config: Config, draft: Path, began: float, notes: Row) -> str | None:
    """Write the report, and the model unless there is a reason not to, which is returned."""
    fitted, unseen, familiar, guard = model.readings(labels)

    # Probe the state at the switch for what thinking gains and costs, and choose a point on the curve.
    ridge = Ridge(familiar.n, labels.copies)
    router = Router(ridge.fit(labels.hoped_gain), ridge.fit(labels.cost), guard)
    curve, chance = np.stack([router.thinks(price) for price in router.prices()]), ridge.chance(labels.hoped_gain)
    price, named = choose_price(router, labels, config), any(getattr(config, flag) is not None for flag in POINT)
    notes = notes | {"price": 1000 * price, "chance": chance, "check": {}, "replies": len(labels.rows)}
    notes["guard"] = guard and float(labels.weights()[0] @ (guard.held_out > 0).numpy())

    if not (refusal := labels.fault() or (None if named else doubt(labels, curve, chance))):
        margin = router.margin(price).weights
        gate = guard.weights if guard else torch.zeros_like(margin)
        notes |= write(model, fitted, unseen, margin, gate, draft, config)
        refusal = check.failure(notes["check"])
    tradeoff.write(draft, labels, curve, router.thinks(price), notes | {"seconds": now() - began})
    return refusal


def as_served(config: Config, vocab_size: int) -> Config:
    """With the model's own settings for drawing tokens, where no flag gives them."""
    own = checkpoint.read_json(checkpoint.locate(config.model, ["*.json", "*.jinja"]) / "generation_config.json")
    own |= {"temperature": 0} if own.get("do_sample") is False else {}
    own |= {"top_k": 0} if not 0 < (own.get("top_k") or 0) < vocab_size else {}
    for name in ("temperature", "top_p", "top_k"):
        if getattr(config, name) is None:
            config = replace(config, **{name: getattr(Sampling, name) if own.get(name) is None else own[name]})
    return config


def output_of(config: Config) -> Output:
    inputs: Row = {"model": checkpoint.identify(config.model, foreign=True), "url": bool(config.url) or None}
    inputs["samples"] = config.samples and digest(config.samples)
    inputs["data"] = None if config.samples else digest(str(config.data))
    inputs["reward"] = (
        config.reward if config.reward in (None, *rewards.RELATIVE) else identify_reward(str(config.reward))
    )
    output = Output(
        config, __file__, inputs, Path(config.out), "switch", ["samples.jsonl", "summary.json", "model", "adapter"]
    )
    output.mendable, output.added = (*SCORING, *POINT), (*output.added, "url", "served_name", "request", *SCORING[1:])
    output.raisable = ["prompts"] if (output.folder / "samples.jsonl").exists() else []
    return output


def run(config: Config) -> None:
    if config.samples:
        rows = list(read_rows(config.samples, lambda row: gradable(config.reward, labelled(row))))
        require(len(Labels(rows).groups) >= FEWEST, f"{config.samples} needs {FEWEST} or more distinct prompts")
    else:
        if flags.lacks_preset_data(config):
            import_module("prepare").for_preset(config.preset, config.seed)
        rows = requests.read(str(config.data), partial(gradable, config.reward))
        config = replace(config, reward=config.reward or default_reward(rows))
    settings = checkpoint.read_settings(config.model, foreign=True)
    require_editable(settings, has_replies=bool(config.url or config.samples))
    config = as_served(config, text_part(settings)["vocab_size"])
    output = ranks.once(lambda: output_of(config))
    if output.says_finished():
        return ranks.once(lambda: tradeoff.show(output.folder))
    model = Original(checkpoint.read(config.model, output.began(), foreign=True), config.dtype)
    require(model.source.chat.switch, "this model's template has no switch, so it is not a hybrid: run sft.py first")

    with output.claimed():
        began, (labels, seconds) = now(), label(model, rows, output, config)
        if config.dry_run:
            return tradeoff.forecast(labels, min(config.prompts, len(rows)), seconds, config.reward)
        notes = {"began": output.began().isoformat(), "by_agreement": config.reward == "agree"}
        with output.writing(complete=False) as draft:
            ranks.once(lambda: write_rows(draft / "samples.jsonl", labels.rows))
            refusal = ranks.once(lambda: fit(model, labels, config, draft, began, notes))
        ranks.once(lambda: tradeoff.show(output.folder))
        if refusal:
            raise UserError(f"no model was written: {refusal}")
        ranks.once(output.complete)
    say(f"Saved {output.folder / 'model'}, and the same edit as a LoRA in {output.folder / 'adapter'}")


def main(config: Config) -> None:
    if config.url:  # the server has the GPU's memory
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
    with ranks.joined(), TemporaryDirectory() as scratch:
        run(replace(config, out=scratch) if config.dry_run else config)


if __name__ == "__main__":
    flags.run(main, Config)
