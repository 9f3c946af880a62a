"""Make a hybrid model decide when to think, and with --early-exit when to stop, by changing two or three neurons.

    python switch.py --model Qwen/Qwen3-4B --data prompts.jsonl --reward math --out runs/switch

Label: each prompt is sampled in both modes, which shows what thinking gains and costs.
Probe: the frozen model's state at the switch predicts both, so "think if gain > price * cost" is a linear rule.
Write: that rule goes into spare neurons of the last block, behind gates that open only at the switch.
Check: nothing else may change, so each mode's replies are as they were. Any engine can serve the result.

The exit is the same four steps at each paragraph break of a thought. routing/settings.py has the flags.
"""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from graders import default_reward, gradable
from report.summary import all_tokens
from reward import identify_reward
from routing import check, edit, exits, replies, requests, rewards, rule, saved, tradeoff
from routing.edit import Edit
from routing.labels import FEWEST, Labels, labelled
from routing.rewards import Scorer
from routing.settings import POINT, SCORING, Config, as_served
from routing.source import SourceModel, require_editable
from runtime import flags, ranks
from runtime.device import now
from runtime.files import digest
from runtime.log import UserError, require, say
from runtime.outputs import Output, Place, Rules
from sample import sample
from text.prompts import Prompt
from text.replies import penalised
from text.rows import Row, read_rows, without_hidden_tests, write_rows
from training.run import prepare_if_lacking
from weights import checkpoint
from weights.architecture import text_part


@dataclass(frozen=True)
class Fit:
    summary: Row
    thinks: np.ndarray  # each prompt's probability of thinking
    refusal: str | None  # why no model may be written
    edit: Edit | None = None
    closed: tuple[tuple[int, Prompt], ...] = ()  # the unseen thoughts that the exit closes, by their prompts' places


def fit(source: SourceModel, labels: Labels, config: Config, early_exit: bool) -> Fit:
    # Label the breaks of each thought, and read the frozen model's states.
    thoughts = exits.label(source, labels, config) if early_exit and not labels.fault() else []
    evidence = source.evidence(labels)

    # Probe those states, and choose a point on the curve of reward against tokens.
    chosen = rule.choose(rule.curves_of(labels, evidence, thoughts), config.aim)
    summary = tradeoff.summary_of(chosen, rule.budget_changes(labels, thoughts) if thoughts else None)
    if refusal := labels.fault() or (None if config.aim.named else rule.doubt(chosen)):
        return Fit(summary | {"check": {}}, chosen.thinks, refusal)

    # Write the rule into neurons, from four fifths of the prompts.
    unseen = [thought for thought in thoughts if thought.group >= labels.fitted]
    written = edit.write(source, chosen, evidence, thoughts[: len(thoughts) - len(unseen)])

    # Check them on the last fifth, as they will be stored.
    summary |= {"neurons": written.indices, "check": check.measure(source, written, chosen, evidence, unseen)}
    places = [(thought, check.closes(source, written, thought)) for thought in unseen if written.has_exit]
    closed = tuple((one.group, exits.closed_early(one, place, source.chat)) for one, place in places if place)
    return Fit(summary, chosen.thinks, check.failure(summary["check"]), written, closed)


def real_answers(source: SourceModel, labels: Labels, found: Fit, score: Scorer, config: Config) -> Row:
    """What the exit saves and loses on the unseen prompts, once the model writes its own answer after each close."""
    prompts, changes = [prompt for _, prompt in found.closed], np.zeros((2, len(labels.groups)))
    draw = replies.drawer(source, config) if config.url else partial(sample, source.sampler)
    drawn = draw(prompts, config.sampling(1), -3, None)
    pairs = [row for old, new in zip(prompts, drawn, strict=True) for row in (old.row, new.row | {"asked": "direct"})]
    scored = score(pairs, None)  # to agree or a judge, the shortened reply is the whole one's rival
    for (group, _), whole, short in zip(found.closed, scored[::2], scored[1::2], strict=True):
        measures = np.array([penalised([whole, short]), [all_tokens(whole), all_tokens(short)]])
        changes[:, group] += np.diff(measures)[:, 0] / labels.copies[group]
    unseen = list(range(labels.fitted, len(labels.groups)))
    counts = {
        "prompts": len(unseen),
        "closed": len(drawn),
        "malformed": sum(bool(r.row["format_error"]) for r in drawn),
    }
    return counts | tradeoff.compare(labels, found.thinks, changes, unseen)


def fit_with_exit(source: SourceModel, labels: Labels, score: Scorer, config: Config) -> Fit:
    """The exit stays only if it passes the check, and saves tokens with real answers."""
    found = ranks.once(lambda: fit(source, labels, config, early_exit=True))
    cause = "no thought can be closed at this point on the curve"
    if not (found.edit and found.edit.has_exit):
        return replace(found, summary=found.summary | {"exit_left_out": cause})
    if found.closed and not found.refusal:
        real = real_answers(source, labels, found, score, config)
        if real["saved_by_exit"][1] > 0:
            return replace(found, summary=found.summary | {"real_answers": real})
    cause = found.refusal or "on prompts that it was not fitted to, it saved nothing that can be told from noise"
    alone = ranks.once(lambda: fit(source, labels, config, early_exit=False))
    return replace(alone, summary=alone.summary | {"exit_left_out": cause})


def dry_run(source: SourceModel, rows: list[Row], score: Scorer, config: Config, output: Output) -> None:
    draw, began = replies.drawer(source, config), now()
    sampled, sampling = replies.to_prompts(draw, source, rows, config, output), now() - began
    del draw
    labels, began = Labels(score(sampled, None)), now()
    if config.early_exit:
        exits.label(source, labels, config)
    seconds = {"sampling": sampling} | ({"reading of the thoughts": now() - began} if config.early_exit else {})
    tradeoff.forecast(labels, min(config.prompts, len(rows)), seconds, config.reward)


def output_of(config: Config) -> Output:
    inputs: Row = {"model": checkpoint.identify(config.model, foreign=True), "url": bool(config.url) or None}
    inputs["samples"] = config.samples and digest(config.samples)
    inputs["data"] = None if config.samples else digest(str(config.data))
    inputs["reward"] = (
        config.reward if config.reward in (None, *rewards.RELATIVE) else identify_reward(str(config.reward))
    )
    rules = Rules(
        names=["samples.jsonl", "summary.json", "model", "adapter"],
        free_until_complete=(*SCORING, *POINT),
        may_rise=["prompts"] if Path(config.out, "samples.jsonl").exists() else [],
        added=("url", "served_name", "request", *SCORING[1:]),
    )
    return Output(config, __file__, inputs, Place.within(Path(config.out), "switch"), rules)


def read_input(config: Config) -> list[Row]:
    """The prompts of --data, or the replies of --samples."""
    if config.samples:
        rows = list(read_rows(config.samples, lambda row: gradable(config.reward, labelled(row))))
        require(len(Labels(rows).groups) >= FEWEST, f"{config.samples} needs {FEWEST} or more distinct prompts")
        return rows
    prepare_if_lacking(config)
    return requests.read_log(str(config.data), partial(gradable, config.reward))


def publish(source: SourceModel, labels: Labels, found: Fit, config: Config, draft: Path) -> None:
    write_rows(draft / "samples.jsonl", map(without_hidden_tests, labels.rows))
    tradeoff.write(draft, found.summary)
    if found.edit and not found.refusal:
        edit.save(source, found.edit, draft, config.public)


def run(config: Config) -> None:
    rows, settings = read_input(config), checkpoint.read_settings(config.model, foreign=True)
    require_editable(settings, bool(config.url or config.samples), config.early_exit)
    config = config if config.reward or config.samples else replace(config, reward=default_reward(rows))
    config = as_served(config, text_part(settings)["vocab_size"])
    output = ranks.once(lambda: output_of(config))
    if output.says_finished():
        return ranks.once(lambda: tradeoff.show(output.folder))
    source = SourceModel(checkpoint.read(config.model, output.began, foreign=True), config.dtype)
    require(source.chat.switch, "this model's template has no switch, so it is not a hybrid: run sft.py first")
    if config.samples:
        saved.require_own(rows, source.checkpoint, config.samples)

    with output.claimed():
        began, score = now(), rewards.scorer(config, output)
        if config.dry_run:
            return dry_run(source, rows, score, config, output)
        labels = Labels(score(replies.gather(source, rows, config, output), output.journal("rewards", POINT)))
        if config.early_exit:
            found = fit_with_exit(source, labels, score, config)
        else:
            found = ranks.once(lambda: fit(source, labels, config, early_exit=False))
        notes = {"began": output.began.isoformat(), "by_agreement": config.reward == "agree", "seconds": now() - began}
        found = replace(found, summary=notes | found.summary)
        output.write(partial(publish, source, labels, found, config), complete=not found.refusal)
    ranks.once(lambda: tradeoff.show(output.folder))
    if found.refusal:
        raise UserError(f"no model was written: {found.refusal}")
    say(f"Saved {output.folder / 'model'}, and the same edit as a LoRA in {output.folder / 'adapter'}")


def main(config: Config) -> None:
    if config.url:  # the server has the GPU's memory
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
    with ranks.joined(), TemporaryDirectory() as scratch:
        run(replace(config, out=scratch) if config.dry_run else config)


if __name__ == "__main__":
    flags.run(main, Config)
