"""A run while it trains: where it stands, when its state is saved, and in the end its model."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace

import torch

from model import LanguageModel
from ops.shards import gather
from runtime import journal, ranks
from runtime.files import remove, replacing
from runtime.log import Stopped, is_main, say
from runtime.outputs import FORMAT
from text.rows import Row
from training import sharding, state
from training.run import Run
from weights import export, lora
from weights.card import card
from weights.checkpoint import Checkpoint


@contextmanager
def training(
    run: Run, source: Checkpoint, model: LanguageModel, optimizer: torch.optim.Optimizer, kept: Row | None = None
) -> Iterator["Progress"]:
    """Take the run's folder, and restore its last state. A signal ends the run with its state saved.

    `kept` is whatever else must outlive a stop, by name: plain values, tensors and modules. It is filled in place.
    """
    trainee = state.Trainee(model, optimizer, {} if kept is None else kept)
    trainee.plain_values()  # so that one which cannot be saved shows now
    header: Row = {"format": FORMAT, "number": 0, "lines": 0, "update_lines": 0, "position": {}}
    with run.claimed(), journal.deferring_signals(), ExitStack() as stack:
        if saved := ranks.once(lambda: state.latest(run.scratch)):
            ranks.everywhere(lambda: state.verify(saved))
            state.check_base(saved, source.weights)
            state.restore(saved, trainee)
            header |= {key: value for key, value in state.header(saved).items() if key in header and key != "format"}
            say(f"Resuming from {saved}")
        say(f"Training {run.config.model} on {run.config.data}, into {run.folder}")
        lines = {"metrics": header["lines"]} | ({"updates": header["update_lines"]} if run.rounds else {})
        ranks.once(lambda: run.rewind(lines))
        boards = []
        for name in run.dashboards if is_main() else ():
            from training import dashboards

            boards.append(getattr(dashboards, name)(run, lines, stack))
        progress = Progress(run, source, trainee, header, boards)
        stack.enter_context(progress.saver.thread)
        try:
            yield progress
        except Stopped:
            progress.save_state()
            progress.saver.wait()
            raise


class Progress:
    def __init__(self, run: Run, source: Checkpoint, trainee: state.Trainee, header: Row, boards: list) -> None:
        self.run, self.source, self.trainee, self.header, self.boards = run, source, trainee, header, boards
        self.model, self.saver = trainee.model, state.Saver(run.scratch, trainee)
        self.saved_at, self.saved_number = time.monotonic(), header["number"]

    @property
    def position(self) -> Row:
        """Where the trainer was when it last called `reached`. Empty at the start."""
        return self.header["position"]

    def log(self, log: str, row: Row, line: int) -> None:
        with open(self.run.folder / f"{log}.jsonl", "a") as file:
            print(json.dumps(row), file=file)
        for write in self.boards:
            write(log, line, {name: value for name, value in row.items() if isinstance(value, int | float)})

    def reached(self, position: Row, metrics: Row | None = None, update: Row | None = None, ahead: float = 0) -> None:
        """The weights now stand at this position. Log, and save if the timer or a signal on any rank says so.

        `metrics` and `update` are the next lines of the two logs. `ahead` is the seconds until the next chance to save.
        """
        steps = {"number": 1, "lines": bool(metrics), "update_lines": bool(update)}
        self.header = self.header | {name: self.header[name] + step for name, step in steps.items()}
        self.header["position"] = position

        def is_due() -> bool:
            for log, row, line in ("updates", update, "update_lines"), ("metrics", metrics, "lines"):
                if row and is_main():
                    self.log(log, row, self.header[line])
            self.saver.check()
            journal.stop_if_asked()
            return time.monotonic() + ahead - self.saved_at >= self.run.config.save_every

        if any(ranks.everywhere(is_due)):
            self.save_state()

    def save_state(self) -> None:
        if self.header["number"] > self.saved_number:
            self.saver.save(self.header)
        self.saved_at, self.saved_number = time.monotonic(), self.header["number"]

    def save_model(self, name: str) -> None:
        """The folder appears whole. One that is there already gets the name of its round, or is moved aside."""
        run, trained = self.run, replace(self.source, weights=sharding.weights_to_save(self.model, self.source))
        generation = export.generation_settings(self.source, getattr(run.config, "temperature", 0.7))

        def write() -> None:
            with replacing(run.folder / name) as draft:
                export.write(draft, trained, generation, card(run.script, asdict(run.config), trained.chat))
                rounds = run.read_record().rounds
                if name == "model" and rounds and run.existing([name, f"model-round-{rounds}"]) == [name]:
                    (run.folder / name).rename(run.folder / f"model-round-{rounds}")
                run.set_aside(run.existing([name]))

        ranks.once(write)

    def save_adapter(self) -> None:
        """Exactly what was trained, which the merged model holds only as well as its dtype can."""
        run = self.run
        tensors = {name: gather(tensor.detach()).cpu() for name, tensor in state.trained(self.model).items()}

        def write() -> None:
            with replacing(run.folder / "adapter") as draft:
                export.write_adapter(draft, self.source, tensors, lora.ALPHA)
                run.set_aside(run.existing(["adapter"]))

        ranks.once(write)

    def finish(self) -> None:
        run = self.run
        if run.rounds:  # so that a higher --rounds can go on from here
            self.save_state()
        self.saver.wait()
        self.save_model("model")
        if run.config.lora:
            self.save_adapter()
        done = replace(run.read_record(), files=["model"], complete=True, rounds=run.rounds)
        ranks.once(lambda: run.write_record(done))
        if not run.rounds:  # SFT's schedule cannot be lengthened, so its state is of no more use
            ranks.once(lambda: remove(run.scratch))
        say(f"Saved {run.folder / 'model'}")
