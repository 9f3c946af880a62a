"""The one rule for what a command may write.

An output's identity is the settings that shape it, the contents of its inputs and the code of its
command. A record keeps that identity, and a checksum of each file that was written. The same
identity resumes, or is finished. Another identity is refused, and so is a file that is not as we
left it.
"""

import json
import shutil
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from runtime import ranks
from runtime.files import code_digest, digest, files_in, fingerprint, move_into, remove, write_json
from runtime.flags import ROOT, input_paths
from runtime.log import require, say

FORMAT = 2
VERSION = "0.3.0"  # as in pyproject.toml. Raise it with any release that changes a command's file
ADVICE = "choose another --out, or give --overwrite"
# Settings that leave the result the same, beyond rounding.
INCIDENTAL = {"out", "preset", "overwrite", "accept_changes", "refresh", "rounds", "dry_run", "cache", "compile"}
INCIDENTAL |= {"max_batch", "cache_tokens", "micro_batch_tokens", "activation_checkpointing", "save_every"}
INCIDENTAL |= {"keep_every", "held_out", "held_out_size", "tensorboard", "workers", "key_variable"}
ADDED = ("think_budget",)  # settings that format 2 lacked. While unset, they leave its journals' names as they were
ACCEPTABLE = ("code", "reward", "task", "judge")  # what --accept-changes accepts


@dataclass
class Record:
    identity: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # each file that was written, with its SHA-256
    replaced: dict[str, str] = field(default_factory=dict)  # earlier files, which the new ones may replace
    complete: bool = False
    refresh: bool = False  # was it made with --refresh?
    rounds: int | None = None  # of the model that a training run last wrote
    history: list[dict[str, Any]] = field(default_factory=list)  # the commit at each start, and accepted changes
    format: int = FORMAT
    version: str = VERSION


class Output:
    """Some files in a folder that others may share. The record, the lock and the journals are in its .sgt/KEY."""

    watched = "*"  # the files whose checksums are kept
    made = "made"

    def __init__(
        self, config: Any, script: str, inputs: Mapping[str, object], folder: Path, key: str, names: Sequence[str]
    ) -> None:
        """`inputs` has the contents behind each flag that names one. `names` are the files known beforehand."""
        self.config, self.inputs, self.folder, self.names = config, inputs, folder, names
        self.script, self.path, self.scratch = Path(script).name, Path(config.out or folder), folder / ".sgt" / key
        self.record_file, self.lock_file = self.scratch / "record.json", self.scratch / "lock"
        settings = {name: value for name, value in asdict(config).items() if name not in INCIDENTAL}
        self.identity: dict[str, Any] = json.loads(json.dumps({**settings, **inputs, "code": code_digest(script)}))
        self.mendable: Collection[str] = ()  # what may change as long as the output is not complete
        self.repeats = False  # does it depend on something that no checksum covers?

    def read_record(self) -> Record:
        if not self.record_file.exists():
            return Record()
        try:
            saved = json.loads(self.record_file.read_bytes())["record"]
            require(saved["format"] <= FORMAT, f"{self.path} has format {saved['format']}, from a later version")
            return Record(**saved)
        except (ValueError, LookupError, TypeError):
            require(self.config.overwrite, f"{self.record_file} is damaged, or holds other work: {ADVICE}")
            return Record()

    def write_record(self, record: Record) -> None:
        write_json(self.record_file, asdict(self.config) | {"record": asdict(record)})

    def has_work(self, record: Record) -> bool:
        return any((self.folder / name).exists() for name in record.files) or any(self.scratch.glob("*/*.jsonl"))

    def changes(self, record: Record) -> dict[str, str]:
        """What differs from the identity under which the work so far was done, each in a few words."""
        found = {}
        for name, value in self.identity.items() if record.identity and self.has_work(record) else ():
            was, flag = record.identity.get(name, getattr(type(self.config), name, None)), name.replace("_", "-")
            if was == value or (name == "code" and record.version != VERSION):  # an upgrade is not an edit
                continue
            if name == "code":
                found[name] = f"other code in {self.script}"
            else:
                found[name] = f"other contents in --{flag}" if name in self.inputs else f"{name} {was}, not {value}"
        return found

    def afresh(self, record: Record) -> bool:
        stale = getattr(self.config, "refresh", False) and record.refresh and self.changes(record)
        return self.config.overwrite or bool(stale)

    def require_ours(self, name: str, record: Record, new: str | None = None) -> None:
        """A file may be replaced if it is as we left it, or empty, or the same as the `new` one."""
        path = self.folder / name
        require(not path.is_dir(), f"{path} is a folder, not a file")
        if not path.exists():
            return
        inputs = input_paths(self.config)
        if name not in record.files:  # an input's folder may hold our own files too
            inputs += [file for folder in inputs for file in (*folder.glob("*"), *folder.glob("model/*"))]
        require(not any(map(path.samefile, filter(Path.exists, inputs))), f"the output {path} is also an input")
        if path.stat().st_size and not self.config.overwrite:
            known = digest(path) in (record.files.get(name), record.replaced.get(name), new)
            cause = "has changed since it was written" if name in record.files else "already holds other data"
            require(known, f"{path} {cause}: {ADVICE}")

    def is_finished(self) -> bool:
        """Refuses an output that is someone else's."""
        record = self.read_record()
        for name in {*self.names, *record.files}:
            self.require_ours(name, record)
        if self.afresh(record):
            return False
        changes = self.changes(record)
        for name, difference in changes.items():
            accepted = self.config.accept_changes and name in ACCEPTABLE
            advice = "give --accept-changes to go on, " + ADVICE if name in ACCEPTABLE else ADVICE
            mended = name in self.mendable and not record.complete
            require(accepted or mended, f"{self.path} was made with {difference}: {advice}")
        whole = record.complete and all((self.folder / name).exists() for name in record.files)
        return whole and not changes and not self.repeats

    def says_finished(self) -> bool:
        """All ranks call this, and the other methods that a command uses: `claimed`, `writing` and `write`."""
        if finished := ranks.once(self.is_finished):
            say(f"{self.path} is already {self.made}, with these settings and inputs.")
        return finished

    def clear(self, record: Record) -> Record:
        """Start afresh. The old files stay until the new ones are ready."""
        for journal in self.scratch.glob("*/"):
            remove(journal)
        paths = {name: self.folder / name for name in {*self.names, *record.files, *record.replaced}}
        return Record(replaced={name: digest(path) for name, path in paths.items() if path.is_file()})

    def begin(self) -> None:
        require(not self.is_finished(), f"another job has just finished {self.path}")
        record = self.read_record()
        if self.afresh(record):
            record = self.clear(record)
        start = provenance() | {"accepted": list(self.changes(record).values())}
        if record.history[-1:] != [start]:
            record.history.append(start)
        record.identity, record.complete, record.format, record.version = self.identity, False, FORMAT, VERSION
        record.refresh = getattr(self.config, "refresh", False)
        self.write_record(record)
        if self.path.is_file() and not self.path.stat().st_mode & 0o044:  # its journals are as private as it is
            self.scratch.chmod(0o700)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the output against other jobs."""
        with ranks.exclusive(self.lock_file, self.path):
            ranks.once(self.begin)
            yield

    def journal(self, name: str, unused: Collection[str] = ()) -> Path:
        """A folder of partial results, which stay valid whatever becomes of the `unused` settings."""
        unset = [name for name in ADDED if not self.identity.get(name)]
        used = sorted((key, value) for key, value in self.identity.items() if key not in ("code", *unused, *unset))
        return self.scratch / f"{name}-{fingerprint(used)}"

    @contextmanager
    def writing(self, complete: bool = True) -> Iterator[Path]:
        """An empty folder, whose contents then become the output. If it is not `complete`, a rerun goes on."""
        draft = self.scratch / "draft"
        ranks.once(lambda: remove(draft))
        try:
            draft.mkdir(parents=True, exist_ok=True)
            yield draft
            ranks.once(lambda: self.publish(draft, complete))
        finally:
            if ranks.rank() == 0:
                remove(draft)

    def write(self, fill: Callable[[Path], object], complete: bool = True) -> None:
        with self.writing(complete) as draft:
            ranks.once(lambda: fill(draft))

    def publish(self, draft: Path, complete: bool) -> None:
        record = self.read_record()
        files = {str(file.relative_to(draft)): digest(file) for file in files_in(draft) if file.match(self.watched)}
        for name, checksum in files.items():
            self.require_ours(name, record, checksum)
        # The record goes first, and knows both versions of each file, so a crash here disowns neither.
        record.replaced, record.files = record.replaced | record.files, files
        self.write_record(record)
        move_into(draft, self.folder)
        for name, checksum in record.replaced.items():
            if name not in files and (self.folder / name).is_file() and digest(self.folder / name) == checksum:
                remove(self.folder / name)
        record.replaced = {}
        self.write_record(record)
        if complete:
            self.complete()

    def complete(self) -> None:
        self.write_record(replace(self.read_record(), complete=True))
        if not self.repeats:
            self.tidy()

    def tidy(self) -> None:
        for journal in self.scratch.glob("*-*/"):
            remove(journal)


class Stream(Output):
    """A device or a pipe. It is written to, and has no record, so nothing resumes."""

    def is_finished(self) -> bool:
        return False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        yield

    def journal(self, name: str, unused: Collection[str] = ()) -> None:  # type: ignore[override]
        return None

    @contextmanager
    def writing(self, complete: bool = True) -> Iterator[Path]:
        with TemporaryDirectory() as draft:
            yield Path(draft)
            for file in Path(draft).iterdir():
                with open(self.path, "ab") as stream, open(file, "rb") as rows:
                    stream.writelines(rows)


def file_output(config: Any, script: str, inputs: Mapping[str, object]) -> Output:
    """For a command whose --out is one file. Its name in a draft is `output.names[0]`."""
    path = Path(config.out)
    if path.is_fifo() or path.is_char_device() or str(path).startswith(("/dev/std", "/dev/fd/")):
        return Stream(config, script, inputs, path.parent, path.name, [path.name])
    is_table = Path(path.name.lower().removesuffix(".gz")).suffix in (".csv", ".tsv", ".parquet")
    require(not is_table, f"the output is JSON Lines, so {path} should end in .jsonl")
    path = path.resolve()
    return Output(config, script, inputs, path.parent, path.name, [path.name])


def provenance() -> dict[str, Any]:
    """The project's version and, in a checkout, its commit and whether any tracked file differs from that."""

    def git(*words: str) -> str:
        return subprocess.run(["git", "-C", ROOT, *words], capture_output=True, text=True).stdout.strip()

    commit = git("rev-parse", "HEAD") if (ROOT / ".git").exists() and shutil.which("git") else None
    return {"version": VERSION, "commit": commit, "clean": not git("status", "--porcelain", "-uno") if commit else None}
