"""The one rule for what a command may write.

An output's identity is the settings that shape it, the contents of its inputs and the code that makes it. The same
identity resumes, or is finished. Any other is refused, unless --overwrite moves the old files aside.
Nothing is deleted, so no command has to prove which files are its own.
"""

import filecmp
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from runtime import ranks
from runtime.code import VERSION, code_of, provenance
from runtime.files import files_in, fingerprint, remove, replacing, write_json
from runtime.flags import input_paths
from runtime.log import require, say
from runtime.settings import Reporting

FORMAT = 2
ADVICE = "choose another --out, or give --overwrite"
# Settings that leave the result the same, beyond rounding.
INCIDENTAL = {"out", "preset", "overwrite", "accept_changes", "refresh", "rounds", "dry_run", "cache", "compile"}
INCIDENTAL |= {"max_batch", "cache_tokens", "micro_batch_tokens", "activation_checkpointing", "save_every"}
INCIDENTAL |= {"keep_every", "held_out", "held_out_size", "tensorboard", "wandb", "workers"}
INCIDENTAL |= {"key_variable", "judge_key_variable"}
ACCEPTABLE = ("code", "reward", "task", "judge", "anchor")  # what --accept-changes accepts
ADDED = ("think_budget", "answer_prefix")  # see Rules.added
Identity = dict[str, Any]


@dataclass
class Record:
    identity: Identity = field(default_factory=dict)
    files: Collection[str] = ()  # those that the next result takes the place of
    complete: bool = False
    rounds: int | None = None  # of the model that a training run last wrote
    history: list[dict[str, Any]] = field(default_factory=list)  # the commit at each start, and accepted changes
    began: str | None = None  # the time that a chat template sees, however often the work resumes
    format: int = FORMAT
    version: str = VERSION


@dataclass(frozen=True)
class Rules:
    """What a command says of its output."""

    names: Sequence[str]  # the files that are known beforehand
    free_until_complete: Collection[str] = ()  # settings that may change while it is unfinished
    may_rise: Collection[str] = ()  # settings that may be raised at any time
    live: Collection[str] = ()  # inputs that are expected to change, and then it is simply made again
    added: Collection[str] = ()  # settings that an earlier release lacked, so that its journals' names omit them
    keeps_journals: bool = False  # once it is complete
    repeats: bool = False  # does it depend on something that no checksum covers?


@dataclass(frozen=True)
class Place:
    folder: Path  # which other outputs may share
    scratch: Path  # for its journals
    record: Path
    lock: Path

    @staticmethod
    def within(folder: Path, key: str) -> "Place":
        scratch = folder / ".sgt" / key
        return Place(folder, scratch, scratch / "record.json", scratch / "lock")


@dataclass(frozen=True)
class Fate:
    """What will become of an output. It is decided once, from one reading of its folder."""

    kind: Literal["new", "goes on", "finished", "replaces"]
    record: Record  # as it was read
    identity: Identity  # under which the work is done
    changes: dict[str, str] = field(default_factory=dict)  # from the record's identity, each in a few words
    note: str = ""  # for the user


class Output:
    """Rank 0 makes one and hands it to the others. It is refused then and there if its place holds other work."""

    def __init__(self, config: Any, script: str, inputs: Mapping[str, object], place: Place, rules: Rules) -> None:
        """`inputs` has the contents behind each flag that names one."""
        self.config, self.inputs, self.place, self.rules = config, inputs, place, rules
        self.folder, self.scratch = place.folder, place.scratch
        self.script, self.path = Path(script).name, Path(config.out or place.folder)
        self.is_report = isinstance(config, Reporting)
        self.overwrite = config.overwrite or (config.refresh and self.is_report)
        settings = {name: value for name, value in asdict(config).items() if name not in INCIDENTAL}
        self.asked: Identity = json.loads(json.dumps({**settings, **inputs, "code": code_of(Path(script))}))
        self.fate = self.decide(self.asked, self.read_record())
        self.identity, began = self.fate.identity, self.fate.kind == "goes on" and self.fate.record.began
        self.began = datetime.fromisoformat(began) if began else datetime.now()  # the time that a template sees

    def read_record(self) -> Record:
        """An empty one if there is none, or if the file holds something else."""
        try:
            saved = json.loads(self.place.record.read_bytes())["record"]
            require(saved["format"] <= FORMAT, f"{self.path} has format {saved['format']}, from a later version")
            saved["files"] = [*saved["files"], *saved.get("replaced", ())]
            return Record(**{name: saved[name] for name in asdict(Record()) if name in saved})
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return Record()

    def write_record(self, record: Record) -> None:
        write_json(self.place.record, asdict(self.config) | {"record": asdict(record)})

    def existing(self, names: Iterable[str]) -> list[str]:
        return sorted({name for name in names if any(file.stat().st_size for file in files_in(self.folder / name))})

    def has_work(self, record: Record) -> bool:
        return bool(self.existing(record.files)) or any(self.scratch.glob("*/*.jsonl"))

    def is_whole(self, record: Record) -> bool:
        return record.complete and all((self.folder / name).exists() for name in record.files)

    def edited(self, identity: Identity, record: Record) -> list[str]:
        """The files whose code has changed. An upgrade is not an edit, though it is a reason to remake a report."""
        if record.version != VERSION and not (self.overwrite and record.complete and self.is_report):
            return []
        return [file for file, checksum in identity["code"].items() if checksum not in str(record.identity.get("code"))]

    def changes(self, identity: Identity, record: Record) -> dict[str, str]:
        found = {"code": "other code in " + ", ".join(files)} if (files := self.edited(identity, record)) else {}
        for name, value in identity.items():
            was, flag = record.identity.get(name, getattr(type(self.config), name, None)), name.replace("_", "-")
            if was != value and name != "code":
                found[name] = f"other contents in --{flag}" if name in self.inputs else f"{name} {was}, not {value}"
        return found

    def obstacle(self, fate: Fate) -> str | None:
        """Why the work cannot go on from what the folder holds."""
        rules, record = self.rules, fate.record
        if not record.identity and (others := self.existing(rules.names)):
            return f"{self.folder / others[0]} already holds other data: {ADVICE}"
        for name, difference in fate.changes.items():
            accepted = name in rules.live or (name in ACCEPTABLE and self.config.accept_changes)
            raised = name in rules.may_rise and fate.identity[name] > record.identity[name]
            if not (accepted or raised or (name in rules.free_until_complete and not record.complete)):
                advice = "give --accept-changes to go on, " + ADVICE if name in ACCEPTABLE else ADVICE
                return f"{self.path} was made with {difference}: {advice}"
        return None

    def decide(self, identity: Identity, record: Record) -> Fate:
        if getattr(self.config, "dry_run", False):
            return Fate("new", record, identity)
        has_work, whole = bool(record.identity) and self.has_work(record), self.is_whole(record)
        changes = self.changes(identity, record) if has_work else {}
        fate = Fate("goes on" if has_work else "new", record, identity, changes)
        only_library = changes.keys() == {"code"} and self.script not in self.edited(identity, record)
        if whole and only_library and self.config.refresh and not self.is_report:
            return replace(fate, kind="finished", note=f"Keeping {self.path}, which was made with {changes['code']}.")
        if obstacle := self.obstacle(fate):
            self.require_not_inputs([*self.rules.names, *record.files], record)
            require(self.overwrite, obstacle)
            return replace(fate, kind="replaces", changes={})
        if whole and not changes and not self.rules.repeats:
            return replace(fate, kind="finished")
        return replace(fate, kind="replaces") if record.complete and "code" in changes and self.is_report else fate

    def require_not_inputs(self, names: Iterable[str], record: Record) -> None:
        inputs = [path.resolve() for given in input_paths(self.config) for path in (given, given / "model")]
        for name in self.existing(names):
            path = (self.folder / name).resolve()
            inside = path.parent in inputs and name not in record.files
            clash = inside or any(given.is_relative_to(path) for given in inputs if given.exists())
            require(not clash, f"the output {self.folder / name} is also an input: choose another --out")

    def says_finished(self) -> bool:
        if self.fate.kind == "finished":
            say(f"{self.fate.note}\n{self.path} is already made.".strip())
        return self.fate.kind == "finished"

    def set_aside(self, names: Iterable[str]) -> None:
        if names := list(names):
            aside = next(path for n in count(1) if not (path := self.folder / f"replaced-{n}").exists())
            aside.mkdir(0o700)  # since a journal is private only by its folder
            for name in names:
                os.renames(self.folder / name, aside / name)
            say(f"Moved {', '.join(names[:4])}{' and more' if names[4:] else ''} to {aside}")

    def start_afresh(self) -> Record:
        """The old files stay where they are until the new ones are ready."""
        self.set_aside(str(journal.relative_to(self.folder)) for journal in self.scratch.glob("*-*/"))
        return Record(files=self.existing([*self.rules.names, *self.fate.record.files]))

    def go_on(self) -> Record:
        return self.fate.record

    def begin(self) -> None:
        require(self.read_record() == self.fate.record, f"another job has just written {self.path}: run this again")
        record = self.start_afresh() if self.fate.kind == "replaces" else self.go_on()
        start = provenance() | {"accepted": [] if self.fate.kind == "replaces" else list(self.fate.changes.values())}
        history = record.history if record.history[-1:] == [start] else [*record.history, start]
        self.write_record(Record(self.identity, record.files, False, record.rounds, history, self.began.isoformat()))
        if self.path.is_file() and not self.path.stat().st_mode & 0o044:  # its journals are as private as it is
            self.scratch.chmod(0o700)

    def claimed(self) -> AbstractContextManager:
        """Hold the output against other jobs. All ranks call this, and `writing` and `write` too."""
        return ranks.exclusive(self.place.lock, self.path, self.begin)

    def journal(self, name: str, unused: Collection[str] = ()) -> Path:
        """A folder of partial results, which stay valid whatever becomes of the `unused` settings."""
        added = (*ADDED, *self.rules.added)
        unset = [name for name in added if self.identity.get(name) == getattr(type(self.config), name, None)]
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
        record, new = self.read_record(), [str(file.relative_to(draft)) for file in files_in(draft)]
        same = filecmp.cmpfiles(draft, self.folder, self.existing(new), shallow=False)[0]
        old = [name for name in self.existing([*record.files, *new]) if name not in same]
        self.require_not_inputs(old, record)
        for name in old:
            ours = any(Path(name).is_relative_to(known) for known in record.files)
            require(ours or self.overwrite, f"{self.folder / name} already holds other data: {ADVICE}")
        self.write_record(replace(record, files=[*old, *new]))  # first, so that a crash here disowns nothing
        for name in (name for name in new if (self.folder / name).is_file()):
            shutil.copymode(self.folder / name, draft / name)  # a private file stays private
        self.set_aside(name for name in old if str(Path(name).parent) not in old)
        for name in new:
            with replacing(self.folder / name) as place:
                shutil.move(draft / name, place)
        self.write_record(replace(record, files=new))
        if complete:
            self.complete()

    def complete(self) -> None:
        self.write_record(replace(self.read_record(), complete=True))
        for journal in () if self.rules.repeats or self.rules.keeps_journals else self.scratch.glob("*-*/"):
            remove(journal)


class Stream(Output):
    """A device or a pipe. It is written to, and has no record, so nothing resumes."""

    def decide(self, identity: Identity, record: Record) -> Fate:
        return Fate("new", record, identity)

    def claimed(self) -> AbstractContextManager:
        return nullcontext()

    def journal(self, name: str, unused: Collection[str] = ()) -> Any:
        return None

    def write(self, fill: Callable[[Path], object], complete: bool = True) -> None:
        if ranks.rank() == 0:
            with TemporaryDirectory() as draft, open(self.path, "ab") as stream:
                fill(Path(draft))
                stream.write(Path(draft, self.rules.names[0]).read_bytes())


def file_output(config: Any, script: str, inputs: Mapping[str, object], **rules: Any) -> Output:
    """For a command whose --out is one file. Its name in a draft is `output.rules.names[0]`."""
    path = Path(config.out)
    if path.is_fifo() or path.is_char_device() or str(path).startswith(("/dev/std", "/dev/fd/")):
        return Stream(config, script, inputs, Place.within(path.parent, path.name), Rules([path.name], **rules))
    is_table = Path(path.name.lower().removesuffix(".gz")).suffix in (".csv", ".tsv", ".parquet")
    require(not is_table, f"the output is JSON Lines, so {path} should end in .jsonl")
    require(not path.is_dir(), f"{path} is a folder, not a file")
    path = path.resolve()
    return Output(config, script, inputs, Place.within(path.parent, path.name), Rules([path.name], **rules))
