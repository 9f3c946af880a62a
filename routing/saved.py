"""Replies that are already sampled, and what of them is published.

A reply is saved under a key made from its prompt's tokens, which also seeds it. So however a run is stopped, extended
or refused, it asks only for what it lacks, and ends with the same replies.
"""

import stat
import uuid
from collections import Counter
from dataclasses import replace
from pathlib import Path

from graders import FIELDS
from routing.requests import OURS
from routing.server import UNANSWERED, Draw
from runtime import journal, ranks
from runtime.files import fingerprint, write_text
from runtime.log import require
from runtime.outputs import Output
from runtime.settings import Sampling
from text.chats import conversation, template_options
from text.fields import ALIASES
from text.prompts import Prompt, Sample
from text.rows import Row, read_rows, without_hidden_tests
from text.template import Chat
from weights.architecture import text_part
from weights.checkpoint import Checkpoint, read_json

REPLY = ["asked", "mode", "thought", "response", "finish", "format_error", "budgeted", "think_logit", "p_think"]
REPLY += ["tokens", "opening_tokens", "thought_tokens"]
PUBLISHED = {"id", "domain", "prompt", "messages", "system", "tools", "chat_template_kwargs", *REPLY, *OURS}
PUBLISHED |= {"answer", "ground_truth", *ALIASES, "tolerance", *FIELDS["code"], *FIELDS["ifeval"]}
PUBLISHED |= {"hidden_tests_left_out", "sample", "sampled_from", "reward", "shortened"}
BESIDE = {"kwargs": FIELDS["ifeval"], "function": FIELDS["code"]}  # names that mean something else in a log
Result = tuple[Row, list[int]]  # a reply's fields, and its ids


def published(row: Row) -> Row:
    """Only what shapes the prompt or grades it. A log's other fields, such as its users, are no one else's business."""
    names = PUBLISHED | {name for name, golds in BESIDE.items() if row.keys() & set(golds)}
    return {name: value for name, value in without_hidden_tests(row).items() if name in names}


def keep_private(source: str, *paths: Path) -> None:
    """Unless anyone may read the source, only its owner may read what is made from it."""
    file = Path(source).resolve()
    if not (
        file.is_file()
        and file.stat().st_mode & stat.S_IROTH
        and all(up.stat().st_mode & stat.S_IXOTH for up in file.parents)
    ):
        for path in filter(Path.exists, paths):
            path.chmod(path.stat().st_mode & stat.S_IRWXU)


def model_fingerprint(source: Checkpoint) -> str:
    """The same for a model and for any switch that was written into it, so the last block does not count."""
    last = f".layers.{text_part(source.settings)['num_hidden_layers'] - 1}."
    kept = (weight.flatten() for name, weight in sorted(source.weights.items()) if last not in name)
    return fingerprint([values[:: len(values) // 64 + 1].bfloat16().tolist() for values in kept])


def require_own(rows: list[Row], source: Checkpoint, path: str) -> None:
    ours = model_fingerprint(source)
    same = all(row.get("sampled_from", ours) == ours for row in rows)
    require(same, f"{path} holds another model's replies: give --data to sample this one")


def keyless(output: Output, chat: Chat, results: list[Result]) -> dict[tuple, list[Row]]:
    """The replies of a run that a release before 0.4 began or finished, by their prompt's ids."""
    found: dict[tuple, list[Row]] = {}
    for fields, ids in results:
        if "key" not in fields and "asked" in fields:
            found.setdefault(tuple(ids[: -fields["tokens"] - fields["opening_tokens"]]), []).append(fields)
    summary = read_json(output.folder / "summary.json")
    if summary.get("began") == output.began.isoformat() and not output.config.samples:
        earlier: dict[tuple, list[Row]] = {}
        for row in read_rows(output.folder / "samples.jsonl", dict):
            earlier.setdefault(tuple(chat.prompt(conversation(row), "auto", template_options(row))[0]), []).append(row)
        found |= earlier
    return found


class Store:
    """This run's replies. Only a finished one is ever kept."""

    def __init__(self, output: Output, chat: Chat) -> None:
        def load() -> list[Result]:
            folders = sorted(
                folder for name in ("replies", "think", "direct") for folder in output.scratch.glob(f"{name}-*")
            )
            return [result for folder in folders for result in journal.saved_results(folder).values()]

        results, self.scratch = ranks.once(load), output.scratch
        self.results = {fields["key"]: (fields, ids) for fields, ids in results if "key" in fields}
        self.keyless = keyless(output, chat, results)
        self.unanswered: Counter[str] = Counter()  # by cause
        self.new = 0  # replies that this start has brought

    def new_journal(self) -> Path:
        return self.scratch / f"replies-{ranks.once(lambda: uuid.uuid4().hex)}"

    def adopt(self, prompts: list[Prompt]) -> None:
        """Give keys to the replies that had none, and save them so."""
        adopted = {}
        for prompt in prompts:
            replies = self.keyless.get(tuple(prompt.ids), [])
            if fields := next((fields for fields in replies if fields["asked"] == prompt.mode), None):
                replies.remove(fields)
                adopted[prompt.key] = (
                    {name: fields[name] for name in REPLY if name in fields} | {"key": prompt.key},
                    prompt.ids,
                )
        if adopted := {key: result for key, result in adopted.items() if key not in self.results}:
            path, lines = (
                self.new_journal() / "adopted.jsonl",
                (journal.line(*item) for item in enumerate(adopted.values())),
            )
            ranks.once(lambda: write_text(path, "".join(lines)))
            self.results |= adopted

    def replies(self, draw: Draw, prompts: list[Prompt], settings: Sampling) -> list[Sample | None]:
        """A reply to each prompt, or None where a server gave none. A prompt that is listed twice gets two."""
        seen, keyed = Counter[tuple](), []
        for prompt in prompts:
            seen[asked := (*prompt.ids, prompt.mode, *prompt.opening)] += 1
            keyed.append(replace(prompt, key=fingerprint(asked, seen[asked])))
        self.adopt(keyed)
        if lacking := [prompt for prompt in keyed if prompt.key not in self.results]:
            for prompt, reply in zip(lacking, draw(lacking, settings, 0, self.new_journal()), strict=True):
                if cause := reply.row.get(UNANSWERED):
                    self.unanswered[cause] += 1
                else:
                    self.results[prompt.key] = (
                        {name: reply.row[name] for name in (*REPLY, "key")},
                        reply.example.ids.tolist(),
                    )
                    self.new += 1
        found = (self.results.get(prompt.key) for prompt in keyed)
        return [result and Sample.of(prompt, 0, *result, range(0)) for prompt, result in zip(keyed, found, strict=True)]
