"""Make a hybrid model decide when to think, and with --early-exit when to stop, by changing two or three neurons.

    python switch.py --model Qwen/Qwen3-4B --data prompts.jsonl --reward math --out runs/switch

Label: each prompt is sampled in both modes, which shows what thinking gains and costs.
Probe: the frozen model's state at the switch predicts both, so "think if gain > price * cost" is a linear rule.
Write: that rule goes into spare neurons of the last block, behind gates that open only at the switch.
Check: nothing else may change, so each mode's replies are as they were. Any engine can serve the result.

The exit is the same four steps at each paragraph break of a thought. routing/settings.py has the flags.
"""

import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import runtime.threads  # noqa: F401

import numpy as np

from graders import default_reward, gradable
from report.summary import all_tokens
from reward import identify_reward
from routing import check, edit, exits, replies, requests, rewards, rule, saved, tradeoff
from routing.edit import Edit
from routing.labels import FEWEST, Labels, labelled
from routing.replies import Asker
from routing.rewards import Scorer
from routing.saved import Store
from routing.settings import POINT, SCORING, Config, as_served
from routing.source import SourceModel, require_editable, require_hybrid
from runtime import flags, ranks
from runtime.device import now
from runtime.files import digest, fingerprint
from runtime.log import require, say
from runtime.outputs import Output, Place, Rules
from sample import sample
from text.overlap import prompt_key
from text.prompts import Prompt
from text.replies import penalised
from text.rows import Row, grouped, read_rows, write_rows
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


def real_answers(source: SourceModel, labels: Labels, found: Fit, store: Store, score: Scorer, config: Config) -> Row:
    """What the exit saves and loses on the unseen prompts, once the model writes its own answer after each close."""
    own = Asker(store, partial(sample, source.sampler), source.context)
    ask, changes = replies.asker(source, store, config) if config.url else own, np.zeros((2, len(labels.groups)))
    room = max(config.max_new_tokens, *(row["tokens"] for row in labels.rows))  # --samples may have had more
    settings = replace(config.sampling(1), max_new_tokens=room)
    drawn = zip(found.closed, ask.nearly_all([prompt for _, prompt in found.closed], settings), strict=True)
    closed = [(group, prompt.row, reply.row | {"asked": "direct"}) for (group, prompt), reply in drawn if reply]
    scored = score([row for _, *pair in closed for row in pair], None)  # to agree or a judge, the two are rivals
    for (group, _, _), whole, short in zip(closed, scored[::2], scored[1::2], strict=True):
        measures = np.array([penalised([whole, short]), [all_tokens(whole), all_tokens(short)]])
        changes[:, group] += np.diff(measures)[:, 0] / labels.thoughts[group]
    unseen, malformed = (
        list(range(labels.fitted, len(labels.groups))),
        sum(bool(row["format_error"]) for row in scored[1::2]),
    )
    counts = {"prompts": len(unseen), "closed": len(closed), "malformed": malformed}
    return counts | tradeoff.compare(labels, found.thinks, changes, unseen)


def fit_with_exit(source: SourceModel, labels: Labels, store: Store, score: Scorer, config: Config) -> Fit:
    """The exit stays only if it passes the check, and saves tokens with real answers."""
    found = ranks.once(lambda: fit(source, labels, config, early_exit=True))
    cause = "no thought can be closed at this point on the curve"
    if not (found.edit and found.edit.has_exit):
        return replace(found, summary=found.summary | {"exit_left_out": cause})
    if found.closed and not found.refusal:
        real = real_answers(source, labels, found, store, score, config)
        if real["saved_by_exit"][1] > 0:
            return replace(found, summary=found.summary | {"real_answers": real})
    cause = found.refusal or "on prompts that it was not fitted to, it saved nothing that can be told from noise"
    alone = ranks.once(lambda: fit(source, labels, config, early_exit=False))
    return replace(alone, summary=alone.summary | {"exit_left_out": cause})


def dry_run(source: SourceModel, store: Store, score: Scorer, config: Config) -> None:
    began, rows = now(), replies.to_log(replies.asker(source, store, config), source, config)
    seconds, labels = {"sampling": now() - began}, Labels(score(rows, None))
    if config.early_exit:
        began, _ = now(), exits.label(source, labels, config)
        seconds["reading of the thoughts"] = now() - began
    tradeoff.forecast(labels, min(config.prompts, rows[0]["traffic"]["lines"]), seconds, config.reward)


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
        may_rise=["prompts"],
        keeps_journals=True,
        added=("url", "served_name", "request", *SCORING[1:]),
    )
    return Output(config, __file__, inputs, Place.within(Path(config.out), "switch"), rules)


def read_samples(config: Config) -> list[Row]:
    """The replies of --samples to as many prompts as are wanted. A --reward will score them anew."""
    rows = list(read_rows(str(config.samples), lambda row: gradable(config.reward, labelled(row))))
    wanted = set(list(grouped(rows, prompt_key))[: config.prompts or None])
    stale = ["unanswered", "scored_by"] if config.reward else ["unanswered"]
    rows = [{name: row[name] for name in row if name not in stale} for row in rows if prompt_key(row) in wanted]
    require(len(Labels(rows).groups) >= FEWEST, f"{config.samples} needs {FEWEST} or more distinct prompts")
    return rows


def settled(config: Config, samples: list[Row]) -> Config:
    """With its defaults filled in from the model and the data. A fault in either shows here, before any download."""
    if not samples:
        prepare_if_lacking(config)
        require(config.reward or Path(config.source).is_file(), f"{config.source} is not a file")
        first = requests.first_rows(config.source, config.reward) if Path(config.source).is_file() else []  # or a pipe
        config = replace(config, reward=config.reward or default_reward(first))
    settings = checkpoint.read_settings(config.model, foreign=True)
    require_editable(settings, bool(config.url or config.samples), config.early_exit)
    config = replace(config, prompts=config.prompts or max(1000, len(grouped(samples, prompt_key))))
    return as_served(config, text_part(settings)["vocab_size"])


def publish(source: SourceModel, labels: Labels, found: Fit, config: Config, draft: Path) -> None:
    write_rows(draft / "samples.jsonl", map(saved.published, labels.rows))
    tradeoff.write(draft, found.summary)
    saved.keep_private(config.source, *draft.iterdir(), *(Path(config.out, file.name) for file in draft.iterdir()))
    if found.edit and not found.refusal:
        edit.save(source, found.edit, draft, config.public)


def label_and_fit(source: SourceModel, samples: list[Row], config: Config, output: Output) -> str | None:
    """Write the report, and the model unless there is a reason not to, which is returned."""
    began, store, score = now(), Store(output, source.chat), rewards.scorer(config, output)
    rows = replies.gather(source, store, samples, config)
    labels = Labels(score(rows, output.journal(f"rewards{fingerprint([row.get('key') for row in rows])}", POINT)))

    def unanswered() -> Counter[str]:
        return store.unanswered + Counter(row["unanswered"] for row in labels.rows if "unanswered" in row)

    last, made_from = checkpoint.read_json(output.folder / "summary.json"), fingerprint(output.identity)
    is_as_it_was = last.get("made_from") == made_from and last["unanswered"] == unanswered() and not store.new
    if is_as_it_was and last["unanswered"] and (output.folder / "model").exists():
        return None  # the rerun has brought nothing new
    if config.early_exit:
        found = fit_with_exit(source, labels, store, score, config)
    else:
        found = ranks.once(lambda: fit(source, labels, config, early_exit=False))
    notes = {"by_agreement": labels.rows[0].get("scored_by") == "agree", "traffic": labels.rows[0].get("traffic")}
    notes |= {"unanswered": unanswered(), "made_from": made_from, "seconds": now() - began}
    found = replace(found, summary=found.summary | notes)
    output.write(partial(publish, source, labels, found, config), complete=not (found.refusal or unanswered()))
    return found.refusal


def run(config: Config) -> None:
    samples = read_samples(config) if config.samples else []
    config = settled(config, samples)
    output = ranks.once(lambda: output_of(config))
    if output.says_finished():
        return ranks.once(lambda: tradeoff.show(output.folder))
    source = SourceModel(checkpoint.read(config.model, output.began, foreign=True), config.dtype)
    require_hybrid(source.chat)
    saved.require_own(samples, source.checkpoint, config.source)

    with output.claimed():
        saved.keep_private(config.source, output.scratch)
        if config.dry_run:
            return dry_run(source, Store(output, source.chat), rewards.scorer(config, output), config)
        refusal = label_and_fit(source, samples, config, output)
    ranks.once(lambda: tradeoff.show(output.folder))
    require(not refusal, f"no model was written: {refusal}")
    say(f"Saved {output.folder / 'model'}, and the same edit as a LoRA in {output.folder / 'adapter'}")


def main(config: Config) -> None:
    if config.url:  # the server has the GPU's memory
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
    with ranks.joined(), TemporaryDirectory() as scratch:
        run(replace(config, out=scratch) if config.dry_run else config)


if __name__ == "__main__":
    flags.run(main, Config)
