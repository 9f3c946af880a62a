"""A training run's folder: its record, its metrics, its saved state and, in the end, its model."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from model import LanguageModel
from ops.shards import gather
from runtime import journal, ranks
from runtime.device import precision
from runtime.files import remove, replacing, write_text
from runtime.flags import runs_folder
from runtime.log import Stopped, is_main, optional_import, say
from runtime.outputs import ADVICE, FORMAT, Output, Record
from text.rows import Row
from training import format1, sharding, state
from weights import export, lora
from weights.card import card
from weights.checkpoint import Checkpoint

NAMES = ("config.json", "model", "adapter", "resume", "metrics.jsonl", "samples", "held-out", "tensorboard")


def default_folder(preset: str | None, model: str, seed: int = 0) -> Path:
    """runs/NAME, where NAME is the preset's, or one that a base model and its SFT run share."""
    names = [part for part in Path(model).parts if part not in ("/", "..", "runs", "sft", "model")]
    return runs_folder(Path(preset).stem if preset else "-".join(names[-2:]), seed)


class Run(Output):
    """An output whose record is its config.json, and whose journals and state are in resume/."""

    def __init__(self, config: Any, script: str, name: str, inputs: Mapping[str, object]) -> None:
        """`name` is that of the folder under runs/NAME, where the config gives no --out."""
        folder = Path(config.out or default_folder(config.preset, config.model, config.seed) / name)
        names = [*NAMES, *(path.name for path in folder.glob("model-round-*"))]
        super().__init__(config, script, inputs, folder, "", names)
        self.record_file, self.lock_file, self.scratch = folder / "config.json", folder / ".lock", folder / "resume"
        self.rounds: int | None = getattr(config, "rounds", None)
        if config.tensorboard:
            optional_import("tensorboard", "--tensorboard")
        self.mendable = () if self.has_trained() else ("reward",)  # nothing has been learned from it yet

        # A setting left at auto stays what it was when the work began, if that work goes on.
        record, fresh = self.read_record(), self.identity | {"dtype": precision(config.dtype)}
        automatic = [name for name in ("dtype", "switch") if self.identity.get(name) == "auto"]
        self.identity = fresh | {name: record.identity[name] for name in automatic if name in record.identity}
        if not self.has_work(record) or (self.overwrite and self.obstacle(record)):
            self.identity = fresh
        self.dtype = self.identity["dtype"]

    def has_trained(self) -> bool:
        return bool(self.existing(["metrics.jsonl", "model"]) or state.latest(self.scratch))

    def has_work(self, record: Record) -> bool:
        return self.has_trained() or any(self.scratch.glob("round-*/*/*.jsonl"))

    def read_record(self) -> Record:
        return format1.record(self) if format1.wrote(self.record_file) else super().read_record()

    def obstacle(self, record: Record) -> str | None:
        if (obstacle := super().obstacle(record)) or not self.rounds or self.has_final_model(record):
            return obstacle
        if saved := state.latest(self.scratch):
            position = state.read(saved)["position"]
            begun = position["round"] if position.get("updates") else position["round"] - 1
            return f"{self.folder} has rounds {begun}, not {self.rounds}: {ADVICE}" if begun > self.rounds else None
        stuck = f"{self.folder} has no resume state, so its --rounds cannot change: {ADVICE}"
        return stuck if self.existing(["model"]) else None

    def has_final_model(self, record: Record) -> bool:
        return record.complete and record.rounds == self.rounds and (self.folder / "model/config.json").exists()

    def is_finished(self) -> bool:
        record, finished = self.read_record(), super().is_finished()
        if not finished and self.has_final_model(record) and not self.obstacle(record):
            changed, again = " and ".join(self.changes(record).values()), "--overwrite, without --accept-changes"
            say(f"Nothing is left to train, so the model stays as made with {changed}. To start again, give {again}.")
            return True
        return finished and self.has_final_model(record)

    def start_afresh(self, record: Record) -> Record:
        self.set_aside(self.existing(self.names))
        return Record()

    def begin(self) -> None:
        record = self.read_record()
        if record.format == 1 and not self.obstacle(record):
            format1.upgrade(self)
        if self.changes(record) and not self.obstacle(record):
            # Rounds after the saved one were sampled from weights that will now differ.
            saved = state.latest(self.scratch)
            current = state.read(saved)["position"].get("round", 1) if saved else 1
            for folder in self.scratch.glob("round-*[0-9]"):
                if int(folder.name.removeprefix("round-")) > current:
                    remove(folder)
        super().begin()

    def journals(self, round: int) -> tuple[Path, Path]:
        """For a round's replies, and for their rewards."""
        folder = self.scratch / f"round-{round}"
        return folder / "replies", folder / f"rewards-{self.identity['reward']}"

    @contextmanager
    def training(self, source: Checkpoint, model: LanguageModel, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Take the folder, and restore the last state if there is one. A signal ends the run with its state saved."""
        self.source, self.model = source, model
        self.state: Row = {"format": FORMAT, "number": 0, "lines": 0, "position": {}}
        with self.claimed(), journal.deferring_signals():
            if saved := ranks.once(lambda: state.latest(self.scratch)):
                ranks.everywhere(lambda: state.verify(saved))
                format1.check_weights(saved, source)
                state.restore(saved, model, optimizer)
                self.state |= {key: state.read(saved)[key] for key in ("number", "lines", "position")}
                say(f"Resuming from {saved}")
            say(f"Training {self.config.model} on {self.config.data}, into {self.folder}")
            ranks.once(self.open_logs)
            self.saver = state.Saver(self.scratch, model, optimizer)
            self.saved_at, self.saved_number = time.monotonic(), self.state["number"]
            with self.saver.thread:
                try:
                    yield
                except Stopped:
                    self.save_state()
                    self.saver.wait()
                    raise

    @property
    def position(self) -> Row:
        """Where the trainer was when it last called `reached`. Empty at the start."""
        return self.state["position"]

    def open_logs(self) -> None:
        """What was logged after the state was saved will be logged again."""
        metrics = self.folder / "metrics.jsonl"
        lines = metrics.read_text().splitlines(keepends=True) if metrics.exists() else []
        write_text(metrics, "".join(lines[: self.state["lines"]]))
        logs = (path for name in ("samples", "held-out") for path in self.folder.glob(f"{name}/round-*.jsonl"))
        later = [path for path in logs if path.stem[6:].isdecimal() and int(path.stem[6:]) > (self.rounds or 0)]
        self.set_aside(str(path.relative_to(self.folder)) for path in later)
        if self.config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(self.folder / "tensorboard", purge_step=self.state["lines"] + 1)

    def log(self, metrics: Row) -> None:
        with open(self.folder / "metrics.jsonl", "a") as file:
            print(json.dumps(metrics), file=file)
        if self.config.tensorboard:
            for name, value in metrics.items():
                if value is not None:
                    self.board.add_scalar(name, value, self.state["lines"])
            self.board.flush()

    def reached(self, position: Row, metrics: Row | None = None, ahead: float = 0) -> None:
        """The weights now stand at this position. Log, and save if the timer or a signal on any rank says so.

        `ahead` is the seconds until the next chance to save.
        """
        lines = self.state["lines"] + 1 if metrics else self.state["lines"]
        self.state = self.state | {"position": position, "number": self.state["number"] + 1, "lines": lines}

        def is_due() -> bool:
            if metrics and is_main():
                self.log(metrics)
            self.saver.check()
            journal.stop_if_asked()
            return time.monotonic() + ahead - self.saved_at >= self.config.save_every

        if any(ranks.everywhere(is_due)):
            self.save_state()

    def save_state(self) -> None:
        if self.state["number"] > self.saved_number:
            self.saver.save(self.state)
        self.saved_at, self.saved_number = time.monotonic(), self.state["number"]

    def save_model(self, name: str) -> None:
        """The folder appears whole. One that is there already gets the name of its round, or is moved aside."""
        trained = replace(self.source, weights=sharding.weights_to_save(self.model, self.source))
        generation = export.generation_settings(self.source, getattr(self.config, "temperature", 0.7))

        def write() -> None:
            with replacing(self.folder / name) as draft:
                export.write(draft, trained, generation, card(self.script, asdict(self.config), trained.chat))
                rounds = self.read_record().rounds
                if (
                    name == "model"
                    and rounds
                    and not self.existing([f"model-round-{rounds}"])
                    and self.existing([name])
                ):
                    (self.folder / name).rename(self.folder / f"model-round-{rounds}")
                self.set_aside(self.existing([name]))

        ranks.once(write)

    def save_adapter(self) -> None:
        """Exactly what was trained, which the merged model holds only as well as its dtype can."""
        tensors = {name: gather(tensor.detach()).cpu() for name, tensor in state.trained(self.model).items()}

        def write() -> None:
            with replacing(self.folder / "adapter") as draft:
                export.write_adapter(draft, self.source, tensors, lora.ALPHA)
                self.set_aside(self.existing(["adapter"]))

        ranks.once(write)

    def finish(self) -> None:
        if self.rounds:  # so that a higher --rounds can go on from here
            self.save_state()
        self.saver.wait()
        self.save_model("model")
        if self.config.lora:
            self.save_adapter()
        done = replace(self.read_record(), files=["model"], complete=True, rounds=self.rounds)
        ranks.once(lambda: self.write_record(done))
        if not self.rounds:  # SFT's schedule cannot be lengthened, so its state is of no more use
            ranks.once(lambda: remove(self.scratch))
        say(f"Saved {self.folder / 'model'}")
