"""Replies that an earlier run saved, and whether they are still of use."""

from pathlib import Path

from runtime import journal
from runtime.files import fingerprint, write_text
from runtime.log import require
from runtime.outputs import Output
from text.overlap import prompt_key
from text.rows import Row, read_rows
from weights.architecture import text_part
from weights.checkpoint import Checkpoint, read_json


def model_fingerprint(source: Checkpoint) -> str:
    """The same for a model and for any switch that was written into it, so the last block does not count."""
    last = f".layers.{text_part(source.settings)['num_hidden_layers'] - 1}."
    kept = (weight.flatten() for name, weight in sorted(source.weights.items()) if last not in name)
    return fingerprint([values[:: len(values) // 64 + 1].bfloat16().tolist() for values in kept])


def so_far(output: Output) -> list[Row]:
    """The replies that this very run has published, if it has got that far before."""
    if read_json(output.folder / "summary.json").get("began") != output.began.isoformat():
        return []
    return list(read_rows(output.folder / "samples.jsonl", dict))


def with_hidden_tests(saved: list[Row], prompts: list[Row]) -> list[Row]:
    """Saved replies leave out a code problem's hidden tests, which they need if they are scored again."""
    tests = {prompt_key(row): row["hidden_tests"] for row in prompts if row.get("hidden_tests")}
    restored = {"hidden_tests_left_out": False}
    return [
        row | restored | {"hidden_tests": tests[prompt_key(row)]} if prompt_key(row) in tests else row for row in saved
    ]


def join_journals(thoughts: Path, direct: Path, both: Path, k: int) -> None:
    """Version 0.2 kept a journal for each mode."""
    results = {job * k: result for job, result in journal.saved_results(thoughts).items()}
    results |= {job + job // (k - 1) + 1: result for job, result in journal.saved_results(direct).items()}
    if results:
        write_text(both / "upgraded.jsonl", "".join(journal.line(*item) for item in results.items()))


def require_own(rows: list[Row], source: Checkpoint, path: str) -> None:
    ours = model_fingerprint(source)
    same = all(row.get("sampled_from", ours) == ours for row in rows)
    require(same, f"{path} holds another model's replies: give --data to sample this one")
