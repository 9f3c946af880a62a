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
from typing import Any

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
INCIDENTAL |= {
    "keep_every",
    "held_out",
    "held_out_size",
    "tensorboard",
    "workers",
    "key_variable",
    "judge_key_variable",
}
ACCEPTABLE = ("code", "reward", "task", "judge", "anchor")  # what --accept-changes accepts


@dataclass
class Record:
    identity: dict[str, Any] = field(default_factory=dict)
    files: Collection[str] = ()  # those that the next result takes the place of
    complete: bool = False
    rounds: int | None = None  # of the model that a training run last wrote
    history: list[dict[str, Any]] = field(default_factory=list)  # the commit at each start, and accepted changes
    began: str | None = None  # the time that a chat template sees, however often the work resumes
    format: int = FORMAT
    version: str = VERSION


class Output:
    """Some files in a folder that others may share. The record, the lock and the journals are in its .sgt/KEY."""

    def __init__(
        self, config: Any, script: str, inputs: Mapping[str, object], folder: Path, key: str, names: Sequence[str]
    ) -> None:
        """`inputs` has the contents behind each flag that names one. `names` are the files known beforehand."""
        self.config, self.inputs, self.folder, self.names = config, inputs, folder, names
        self.script, self.path, self.scratch = Path(script).name, Path(config.out or folder), folder / ".sgt" / key
        self.record_file, self.lock_file = self.scratch / "record.json", self.scratch / "lock"
        settings = {name: value for name, value in asdict(config).items() if name not in INCIDENTAL}
        self.identity: dict[str, Any] = json.loads(json.dumps({**settings, **inputs, "code": code_of(Path(script))}))
        self.mendable: Collection[str] = ()  # what may change as long as the output is not complete
        self.raisable: Collection[str] = ()  # what may be raised at any time
        self.added: Collection[str] = ("think_budget", "answer_prefix")  # which earlier journals' names omit
        self.now = datetime.now()
        self.repeats = False  # does it depend on something that no checksum covers?
        self.overwrite = config.overwrite or (config.refresh and isinstance(config, Reporting))

    def read_record(self) -> Record:
        """An empty one if there is none, or if the file holds something else."""
        try:
            saved = json.loads(self.record_file.read_bytes())["record"]
            require(saved["format"] <= FORMAT, f"{self.path} has format {saved['format']}, from a later version")
            saved["files"] = [*saved["files"], *saved.get("replaced", ())]
            return Record(**{name: saved[name] for name in asdict(Record()) if name in saved})
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return Record()

    def write_record(self, record: Record) -> None:
        write_json(self.record_file, asdict(self.config) | {"record": asdict(record)})

    def existing(self, names: Iterable[str]) -> list[str]:
        return sorted({name for name in names if any(file.stat().st_size for file in files_in(self.folder / name))})

    def has_work(self, record: Record) -> bool:
        return bool(self.existing(record.files)) or any(self.scratch.glob("*/*.jsonl"))

    def changes(self, record: Record) -> dict[str, str]:
        """What differs from the identity under which the work so far was done, each in a few words."""
        found = {}
        # An upgrade is not an edit, though it is a reason to remake a finished report.
        upgraded = record.version != VERSION and not (self.overwrite and record.complete and self.is_report)
        for name, value in self.identity.items() if record.identity and self.has_work(record) else ():
            was, flag = record.identity.get(name, getattr(type(self.config), name, None)), name.replace("_", "-")
            if was != value and name == "code" and not upgraded:
                found[name] = "other code in " + ", ".join(file for file in value if value[file] not in str(was))
            elif was != value and name != "code":
                found[name] = f"other contents in --{flag}" if name in self.inputs else f"{name} {was}, not {value}"
        return found

    @property
    def is_report(self) -> bool:
        return isinstance(self.config, Reporting)

    def obstacle(self, record: Record) -> str | None:
        """Why the work cannot go on from what the folder holds."""
        if not record.identity and (others := self.existing(self.names)):
            return f"{self.folder / others[0]} already holds other data: {ADVICE}"
        for name, difference in self.changes(record).items():
            accepted = name in ACCEPTABLE and self.config.accept_changes
            raised = name in self.raisable and self.identity[name] > record.identity[name]
            if not (accepted or raised or (name in self.mendable and not record.complete)):
                advice = "give --accept-changes to go on, " + ADVICE if name in ACCEPTABLE else ADVICE
                return f"{self.path} was made with {difference}: {advice}"
        return None

    def require_not_inputs(self, names: Iterable[str], record: Record) -> None:
        inputs = [path.resolve() for given in input_paths(self.config) for path in (given, given / "model")]
        for name in self.existing(names):
            path = (self.folder / name).resolve()
            inside = path.parent in inputs and name not in record.files
            clash = inside or any(given.is_relative_to(path) for given in inputs if given.exists())
            require(not clash, f"the output {self.folder / name} is also an input: choose another --out")

    def is_finished(self) -> bool:
        """Refuses an output that is someone else's."""
        record = self.read_record()
        changes, whole = self.changes(record), record.complete and all((self.folder / n).exists() for n in record.files)
        only_library = changes.keys() == {"code"} and self.script not in changes["code"]
        if whole and only_library and self.config.refresh and not self.is_report:
            say(f"Keeping {self.path}, which was made with {changes['code']}.")
            return True
        if obstacle := self.obstacle(record):
            self.require_not_inputs([*self.names, *record.files], record)
            require(self.overwrite, obstacle)
        return whole and not changes and not self.repeats

    def says_finished(self) -> bool:
        """All ranks call this, and the other methods that a command uses: `claimed`, `writing` and `write`."""
        if finished := ranks.once(self.is_finished):
            say(f"{self.path} is already made.")
        return finished

    def began(self) -> datetime:
        record = self.read_record()
        goes_on = record.began and self.has_work(record) and not self.obstacle(record)
        return datetime.fromisoformat(str(record.began)) if goes_on else self.now

    def set_aside(self, names: Iterable[str]) -> None:
        if names := list(names):
            aside = next(path for n in count(1) if not (path := self.folder / f"replaced-{n}").exists())
            for name in names:
                os.renames(self.folder / name, aside / name)
            say(f"Moved {', '.join(names[:4])}{' and more' if names[4:] else ''} to {aside}")

    def start_afresh(self, record: Record) -> Record:
        """The old files stay where they are until the new ones are ready."""
        self.set_aside(str(journal.relative_to(self.folder)) for journal in self.scratch.glob("*-*/"))
        return Record(files=self.existing([*self.names, *record.files]))

    def begin(self) -> None:
        require(not self.is_finished(), f"another job has just finished {self.path}")
        record, began = self.read_record(), self.began().isoformat()
        if self.obstacle(record) or (record.complete and "code" in self.changes(record) and self.is_report):
            record = self.start_afresh(record)
        start = provenance() | {"accepted": list(self.changes(record).values())}
        history = record.history if record.history[-1:] == [start] else [*record.history, start]
        self.write_record(Record(self.identity, record.files, False, record.rounds, history, began))
        if self.path.is_file() and not self.path.stat().st_mode & 0o044:  # its journals are as private as it is
            self.scratch.chmod(0o700)

    def claimed(self) -> AbstractContextManager:
        """Hold the output against other jobs."""
        return ranks.exclusive(self.lock_file, self.path, self.begin)

    def journal(self, name: str, unused: Collection[str] = ()) -> Path:
        """A folder of partial results, which stay valid whatever becomes of the `unused` settings."""
        unset = [name for name in self.added if self.identity.get(name) == getattr(type(self.config), name, None)]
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
        for journal in () if self.repeats else self.scratch.glob("*-*/"):
            remove(journal)


class Stream(Output):
    """A device or a pipe. It is written to, and has no record, so nothing resumes."""

    def is_finished(self) -> bool:
        return False

    def claimed(self) -> AbstractContextManager:
        return nullcontext()

    def journal(self, name: str, unused: Collection[str] = ()) -> Any:
        return None

    def write(self, fill: Callable[[Path], object], complete: bool = True) -> None:
        if ranks.rank() == 0:
            with TemporaryDirectory() as draft, open(self.path, "ab") as stream:
                fill(Path(draft))
                stream.write(Path(draft, self.names[0]).read_bytes())


def file_output(config: Any, script: str, inputs: Mapping[str, object]) -> Output:
    """For a command whose --out is one file. Its name in a draft is `output.names[0]`."""
    path = Path(config.out)
    if path.is_fifo() or path.is_char_device() or str(path).startswith(("/dev/std", "/dev/fd/")):
        return Stream(config, script, inputs, path.parent, path.name, [path.name])
    is_table = Path(path.name.lower().removesuffix(".gz")).suffix in (".csv", ".tsv", ".parquet")
    require(not is_table, f"the output is JSON Lines, so {path} should end in .jsonl")
    require(not path.is_dir(), f"{path} is a folder, not a file")
    path = path.resolve()
    return Output(config, script, inputs, path.parent, path.name, [path.name])
