"""Public training sets and benchmarks: where each one lies, and how its rows become ours.

Files are fetched to the hub's cache, or found under a path, and read a row at a time.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub

from runtime.log import UserError, require
from text.chats import Message, Unusable, exchange, prompt_row
from text.fields import CHATS, REPLIES, THOUGHTS
from text.rows import Row, parse_json, read_rows

T = TypeVar("T")


def is_data(file: Path) -> bool:
    return bool(re.search(r"(?i)^[^.].*\.((jsonl?|csv|tsv)(\.gz)?|parquet)$", file.name))


def files(repo: str, pattern: str, path: str | None) -> list[Path]:
    """A path is one file, a copy of the hub's repository, or a folder of files under the hub's names."""
    if path and not Path(path).is_dir():
        return [Path(path)]
    folder = Path(path or huggingface_hub.snapshot_download(repo, repo_type="dataset", allow_patterns=pattern))
    loose = list(filter(is_data, folder.iterdir()))
    found = [file for file in folder.absolute().rglob("*") if file.match(pattern)] if pattern else loose
    found = found or [file for file in loose if fnmatch(file.name, Path(pattern).name)]
    require(found, f"{path or repo} has no file like {pattern or '*.jsonl, *.json, *.csv or *.parquet'}")
    return sorted(found)


def read_files(paths: list[Path], convert: Callable[[Row], T]) -> Iterator[T]:
    return chain.from_iterable(read_rows(path, convert) for path in paths)


def column(row: Row, *names: str, kind: Any = str) -> Any:
    """The first of these columns that has a value, in any letter case. Copies of a set name them differently."""
    values = {name.strip().casefold(): value for name, value in row.items()}
    value = next((values[name] for name in names if values.get(name) is not None), None)
    if kind is list and isinstance(value, str):  # a table's cell
        value = parse_json(value)
    wanted = "a list" if kind is list else "a value"
    require(isinstance(value, kind), f"needs {wanted} as '{names[0]}'. Found {', '.join(row)}")
    return value.replace("\r\n", "\n").strip() if isinstance(value, str) else value


# Training sets


@dataclass(frozen=True)
class Trace:
    """A prompt, with whatever reply its source has."""

    messages: list[Message]
    fields: Row  # these pass through to our files
    thought: str = ""
    answer: str = ""
    fault: str | None = None  # why the reply cannot be used


def trace(row: Row, fields: Row) -> Trace:
    try:
        messages, reply = exchange(row)
    except Unusable as error:
        return Trace([], fields, fault=str(error))
    return Trace(messages, fields, reply.thought, reply.answer, reply.error) if reply else Trace(messages, fields)


def published(messages: list[Any], fields: Row) -> Trace:
    """Users cannot mend a public set, so its odd rows are counted and not refused."""
    try:
        result = trace({"messages": messages}, fields)
    except UserError as error:
        return Trace([], fields, fault=str(error))
    return result if result.thought or result.fault else Trace(result.messages, fields, fault="no thought")


def user_chat(row: Row) -> Trace:
    result = trace(row, {})
    if result.fault:
        return result
    fields = {name: value for name, value in prompt_row(row).items() if name not in (*CHATS, *REPLIES, *THOUGHTS)}
    return replace(result, fields=fields)


def open_thoughts(row: Row) -> Trace:
    return published(column(row, "conversations", kind=list), {"domain": column(row, "domain")})


def r1_distill(row: Row) -> Trace:
    """Its v1 files hold chats, and its v0 files a problem and a reply."""
    messages = row.get("reannotated_messages") or [
        {"role": "user", "content": column(row, "problem")},
        {"role": "assistant", "content": column(row, "reannotated_assistant_content")},
    ]
    origin = " ".join(str(row[name]) for name in ("source_dataset", "source") if row.get(name))
    require(origin, "needs a value as 'source'")
    return published(messages, {"domain": "general", "source": origin})


def ultrafeedback(row: Row) -> Trace:
    prompt = {"role": "user", "content": column(row, "instruction", "prompt")}
    return Trace([prompt], {"domain": row.get("source") or "ultrafeedback"})


TRAINING: dict[str, tuple[str, str, Callable[[Row], Trace]]] = {
    "openthoughts3": ("open-thoughts/OpenThoughts3-1.2M", "data/train-*.parquet", open_thoughts),
    "r1-distill": ("ServiceNow-AI/R1-Distill-SFT", "v1/train-*.parquet", r1_distill),
    "ultrafeedback": ("openbmb/UltraFeedback", "*.jsonl", ultrafeedback),
    "chats": ("", "", user_chat),
}
