"""Writing files so that a crash leaves them whole, and telling whether a file has changed."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def files_in(path: Path) -> list[Path]:
    """A file itself, or every file below a folder."""
    return sorted(file for file in (path, *path.rglob("*")) if file.is_file())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(*paths: Path) -> None:
    """Wait until these files or folders are on the disk, as a rename that follows may get there first."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write a file or a new folder, which then becomes `path` whole or not at all.

    A symbolic link is written through, and a file that is replaced keeps its permissions.
    """
    path = path.resolve()
    draft = path.with_name(f".partial-{path.name}")
    remove(draft)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        sync(*files_in(draft))
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        remove(draft)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def digest(path: str | Path) -> str:
    """A file's SHA-256. A pipe cannot be read twice, so it counts as new every time."""
    if Path(path).is_fifo() or Path(path).is_char_device():
        return uuid.uuid4().hex
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
