"""Which prompt each reply of a file answers."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from runtime.log import require
from text.chats import first_of, ours
from text.fields import CHATS, PROMPTS
from text.overlap import prompt_key
from text.replies import reply_fields
from text.rows import Row, grouped, read_rows, whole


def from_arena(row: Row) -> Row:
    """Arena-Hard's answer files keep the text inside the last message."""
    match row:
        case {"uid": uid, "messages": [*_, {"content": {"answer": answer}}]}:
            return {"id": uid, "response": answer}
    return ours(row)


def id_of(row: Row) -> str | None:
    return None if row.get("id") in (None, "") else whole(row["id"])


def join(prompts: list[Row], paths: Iterable[str | Path]) -> tuple[list[list[Row]], int]:
    """Each prompt's replies, found by id or else by text, and the number of replies to other prompts."""
    numbers, ids, texts = range(len(prompts)), list(map(id_of, prompts)), list(map(prompt_key, prompts))
    fitting = grouped(numbers, lambda n: (ids[n], texts[n]))  # by what a reply gives: both, an id, or a text
    fitting |= grouped(numbers, lambda n: (ids[n], None)) | grouped(numbers, lambda n: (None, texts[n]))
    has_ids, served = any(name is not None for name in ids), Counter[tuple]()

    def match(row: Row) -> tuple[int | None, Row]:
        row = from_arena(row)
        name = id_of(row) if has_ids else None
        key = name, prompt_key(row) if name is None or first_of(row, (*CHATS, *PROMPTS)) else None
        if not (found := fitting.get(key)):
            require(name is None or (name, None) not in fitting, f"the id {name} belongs to another prompt in --data")
            return None, reply_fields(row)
        alike = served[key] or all(prompts[n] | {"id": None} == prompts[found[0]] | {"id": None} for n in found)
        require(alike, "this reply fits several different rows of --data: give each an 'id' of its own")
        served[key] += 1
        return found[(served[key] - 1) % len(found)], reply_fields(row)  # copies of a row take their replies in turn

    replies: list[list[Row]] = [[] for _ in prompts]
    strays = 0
    for path in paths:
        for found, reply in read_rows(path, match):
            if found is None:
                strays += 1
            else:
                replies[found].append(reply)
    return replies, strays
