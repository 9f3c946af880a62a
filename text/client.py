"""Replies from an OpenAI-compatible server, for the teacher, the judge and switch.py, and a store that keeps them.

Each reply is stored as it arrives, under a hash of what was asked, so a rerun asks only for the rest.
"""

import hashlib
import json
import os
import re
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import astuple, dataclass, field
from pathlib import Path
from threading import Lock
from unittest.mock import patch
from urllib.parse import urlsplit

from runtime.log import UserError, optional_import, progress, require
from text.chats import reply_text
from text.rows import Row, checked, parse_json

RETRIES = 5
OPENAI = "api.openai.com"
SENT_UNASKED = ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_CUSTOM_HEADERS")


@dataclass(frozen=True, kw_only=True)
class Server:
    url: str | None = None
    """An OpenAI-compatible server, such as https://api.openai.com/v1 or http://localhost:8000/v1."""
    key_variable: str | None = None
    """The environment variable that holds its key. Default: OPENAI_API_KEY for OpenAI, and else none."""
    request: str = "{}"
    """A JSON object of fields to add to each request. A null removes one of ours."""
    workers: int = 16
    """Requests in flight at once."""

    flag = "--"  # how its flags begin, for an error that names one

    def key(self) -> str:
        """Another host gets a key only if the user names one, so OpenAI's never goes to a third party."""
        address = re.match(r"(?i)https?://(?:[^/@?#\\]*@)?([\w.-]+|\[[\da-f:]+\])(:\d+)?(/|$)", str(self.url))
        require(address, f"{self.flag}url must look like http://HOST:PORT/v1")
        host = address[1].lower() if address else ""
        name = self.key_variable or ("OPENAI_API_KEY" if host == OPENAI else "")
        require(host != OPENAI or str(self.url).lower().startswith("https"), "OpenAI's key is sent only over https")
        key = os.environ.get(name, "").strip()
        require(key or not (self.key_variable or host == OPENAI), f"the server needs a key in {name}")
        require(key.isascii() and key.isprintable(), f"{name} does not hold a key")
        return key or "no-key"


@dataclass(frozen=True)
class Completion:
    thought: str = ""
    answer: str = ""
    error: str | None = None  # why it cannot be used
    status: int | None = 200  # any other, or None, means that the server wrote no reply
    usage: Row = field(default_factory=dict)  # its counts of tokens


def key_of(*question: object) -> str:
    return hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()


class Store:
    """Completions by key, in an SQLite file. A write is whole or absent, however the program ends."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, Lock()

    def _run(self, statement: str, rows: list[tuple]) -> list[tuple | None]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self.lock, closing(sqlite3.connect(self.path, timeout=600)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, thought, answer, error)")
                return [database.execute(statement, row).fetchone() for row in rows]
        except sqlite3.Error as error:
            raise UserError(f"{self.path}: {error}") from error

    def get(self, keys: list[str]) -> dict[str, Completion]:
        rows = self._run("SELECT thought, answer, error FROM replies WHERE key = ?", [(key,) for key in keys])
        return {key: Completion(*row) for key, row in zip(keys, rows, strict=True) if row}

    def put(self, completions: dict[str, Completion]) -> None:
        rows = [(key, *astuple(completion)[:3]) for key, completion in completions.items()]
        self._run("REPLACE INTO replies VALUES (?, ?, ?, ?)", rows)


def read_completion(body: Row) -> Completion:
    choice = body["choices"][0]
    reply = reply_text(checked(choice["message"]) | {"finish_reason": choice.get("finish_reason")})
    return Completion(reply.thought, reply.answer.strip(), reply.error)


class Client:
    def __init__(self, server: Server, model: str, store: Store) -> None:
        self.server, self.model, self.store = server, model, store
        require(server.workers > 0, "--workers must be positive")
        try:
            self.fields = checked(parse_json(server.request))
        except UserError as error:
            raise UserError(f"{server.flag}request must be a JSON object, not {server.request}") from error
        self.openai = optional_import("openai", "a server")
        self.key = server.key()
        with patch.dict(os.environ):  # the client sends what it finds there, which is meant for OpenAI alone
            for name in SENT_UNASKED if urlsplit(str(server.url)).hostname != OPENAI else ():
                os.environ.pop(name, None)
            self.api = self.openai.OpenAI(base_url=server.url, api_key=self.key, max_retries=RETRIES, timeout=3600)

    def body(self, **fields: object) -> Row:
        fields = {"model": self.model} | fields | self.fields
        return {name: value for name, value in fields.items() if value is not None}

    def post(
        self, body: Row, path: str = "/chat/completions", read: Callable[[Row], Completion] = read_completion
    ) -> Completion:
        """A fault of one request comes back as its error. One that all would share ends the command."""
        try:
            return read(self.api.post(path, body=body, cast_to=object))
        except self.openai.APIStatusError as error:
            status = error.status_code
            flag = self.server.flag + "key-variable"
            require(status not in (401, 403), f"the server refused the key ({status}): see {flag}")
            cause = " ".join(error.message.replace(self.key, "KEY").split())[:200]
            require(status not in (404, 405) and error.code != "insufficient_quota", f"the server said: {cause}")
            return Completion(error=cause, status=status)
        except self.openai.APITimeoutError:
            return Completion(error="timed out", status=None)
        except self.openai.APIConnectionError as error:
            raise UserError(f"cannot reach the server at {self.server.flag}url") from error
        except (LookupError, TypeError, AttributeError, ValueError, UserError):
            return Completion(error="not a chat completion" if "chat" in path else "not a completion", status=None)

    def probe(self, role: str, body: Row) -> None:
        """One request, so that a model that is gone or a broken server shows before any long work."""
        reply = self.post(body)
        require(reply.error in (None, "cut off"), f"the {role} {self.model} failed a trial request: {reply.error}")

    def ask(self, bodies: dict[str, Row], keep: Callable[[Completion], bool]) -> dict[str, Completion]:
        """Each key's completion. New ones that are worth keeping go to the store."""

        def fetch(key: str) -> Completion:
            completion = self.post(bodies[key])
            if completion.status == 200 and keep(completion):
                self.store.put({key: completion})
            return completion

        completions = {key: stored for key, stored in self.store.get(list(bodies)).items() if keep(stored)}
        missing = [key for key in bodies if key not in completions]
        with ThreadPoolExecutor(self.server.workers) as pool, progress(self.model, len(missing), "replies") as bar:
            for key, completion in zip(missing, pool.map(fetch, missing), strict=True):
                completions[key] = completion
                bar.update()
        return completions
