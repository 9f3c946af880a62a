"""A training run's folder, and the ways in which it differs from any other output."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from runtime.device import precision
from runtime.files import files_in, remove, write_text
from runtime.flags import lacks_preset_data, runs_folder
from runtime.log import optional_import
from runtime.outputs import ADVICE, Fate, Identity, Output, Place, Record, Rules
from training import state

NAMES: tuple[str, ...] = ("config.json", "model", "adapter", "resume", "samples", "held-out")
NAMES += ("metrics.jsonl", "updates.jsonl", "tensorboard", "wandb")


def default_folder(preset: str | None, model: str, seed: int = 0) -> Path:
    """runs/NAME, where NAME is the preset's, or one that a base model and its SFT run share."""
    names = [part for part in Path(model).parts if part not in ("/", "..", "runs", "sft", "model")]
    return runs_folder(Path(preset).stem if preset else "-".join(names[-2:]), seed)


def prepare_if_lacking(config: Any) -> None:
    """So that a bare `torchrun sft.py` works: make --data, if it is a file of the preset's [prepare]."""
    if lacks_preset_data(config):
        import prepare  # which most runs never need

        prepare.for_preset(config.preset, config.seed)


def has_trained(folder: Path) -> bool:
    logged = (file for name in ("metrics.jsonl", "model") for file in files_in(folder / name))
    return any(file.stat().st_size for file in logged) or bool(state.latest(folder / "resume"))


class Run(Output):
    """An output whose record is its config.json, and whose journals and state are in resume/."""

    def __init__(self, config: Any, script: str, name: str, inputs: Mapping[str, object]) -> None:
        """`name` is that of the folder under runs/NAME, where the config gives no --out."""
        folder = Path(config.out or default_folder(config.preset, config.model, config.seed) / name)
        names = [*NAMES, *(path.name for path in folder.glob("model-round-*"))]
        rules = Rules(names, free_until_complete=() if has_trained(folder) else ("reward",))
        self.rounds: int | None = getattr(config, "rounds", None)
        self.dashboards = [name for name in ("tensorboard", "wandb") if getattr(config, name)]
        for dashboard in self.dashboards:
            optional_import(dashboard, f"--{dashboard}")
        place = Place(folder, folder / "resume", folder / "config.json", folder / ".lock")
        super().__init__(config, script, inputs, place, rules)
        self.dtype = self.identity["dtype"]

    def has_work(self, record: Record) -> bool:
        return has_trained(self.folder) or any(self.scratch.glob("round-*/*/*.jsonl"))

    def is_whole(self, record: Record) -> bool:
        return record.complete and record.rounds == self.rounds and (self.folder / "model/config.json").exists()

    def read_record(self) -> Record:
        if not (self.place.record.is_file() and b'"data_sha256":' in self.place.record.read_bytes()):
            return super().read_record()
        from training import format1

        return format1.record(self)

    def obstacle(self, fate: Fate) -> str | None:
        if (obstacle := super().obstacle(fate)) or not self.rounds or self.is_whole(fate.record):
            return obstacle
        if saved := state.latest(self.scratch):
            position = state.header(saved)["position"]
            begun = position["round"] if position.get("updates") else position["round"] - 1
            return f"{self.folder} has rounds {begun}, not {self.rounds}: {ADVICE}" if begun > self.rounds else None
        stuck = f"{self.folder} has no resume state, so its --rounds cannot change: {ADVICE}"
        return stuck if self.existing(["model"]) else None

    def decide(self, identity: Identity, record: Record) -> Fate:
        """A setting left at auto stays what it was when the work began, if that work goes on."""
        fresh = identity | {"dtype": precision(self.config.dtype)}
        automatic = [name for name in ("dtype", "switch") if identity.get(name) == "auto" and name in record.identity]
        fate = super().decide(fresh | {name: record.identity[name] for name in automatic}, record)
        if fate.kind == "goes on" and self.is_whole(record):
            changed, again = " and ".join(fate.changes.values()), "--overwrite, without --accept-changes"
            note = f"Nothing is left to train, so the model stays as made with {changed}. To start again, give {again}."
            return replace(fate, kind="finished", note=note)
        return replace(fate, identity=fresh) if fate.kind in ("new", "replaces") else fate

    def start_afresh(self) -> Record:
        self.set_aside(self.existing(self.rules.names))
        return Record()

    def go_on(self) -> Record:
        if self.fate.record.format == 1:
            from training import format1

            format1.upgrade(self)
        if self.fate.changes:  # rounds after the saved one were sampled from weights that will now differ
            saved = state.latest(self.scratch)
            current = state.header(saved)["position"].get("round", 1) if saved else 1
            for folder in self.scratch.glob("round-*[0-9]"):
                if int(folder.name.removeprefix("round-")) > current:
                    remove(folder)
        return self.fate.record

    def rewind(self, lines: dict[str, int]) -> None:
        """Drop what was logged after the state was saved, as it will be logged again."""
        for path, count in ((self.folder / f"{log}.jsonl", count) for log, count in lines.items()):
            write_text(path, "".join(path.read_text().splitlines(True)[:count]) if path.exists() else "")
        replies = (path for name in ("samples", "held-out") for path in self.folder.glob(f"{name}/round-*.jsonl"))
        later = [path for path in replies if path.stem[6:].isdecimal() and int(path.stem[6:]) > (self.rounds or 0)]
        self.set_aside(str(path.relative_to(self.folder)) for path in later)

    def journals(self, round: int) -> tuple[Path, Path]:
        """For a round's replies, and for their rewards."""
        folder = self.scratch / f"round-{round}"
        return folder / "replies", folder / f"rewards-{self.identity['reward']}"
