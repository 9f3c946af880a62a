"""The state that a run resumes from: the weights that train, Adam's moments, and a position in the run.

Nothing else is needed, because the order of the data and every random draw follow from the seed and that position.
"""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ops.shards import fill, local
from runtime import ranks
from runtime.files import digest, files_in, remove, replacing, sync, write_json
from runtime.log import UserError, require
from runtime.outputs import FORMAT
from text.rows import Row

MOMENTS = ("exp_avg", "exp_avg_sq")


def latest(folder: Path) -> Path | None:
    return max(folder.glob("state-*[0-9]"), key=lambda path: int(path.name.split("-")[1]), default=None)


def read(path: Path) -> Row:
    try:
        state = json.loads((path / "state.json").read_bytes())
        require(state["format"] <= FORMAT, f"{path} has format {state['format']}, and this version reads {FORMAT}")
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error!r}") from error
    return state


def verify(path: Path) -> None:
    """The ranks share the work."""
    for name, checksum in list(read(path).get("checksums", {}).items())[ranks.rank() :: ranks.size()]:
        require(digest(path / name) == checksum, f"{path} is damaged: {name} does not match its checksum")


def trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def restore(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Join the saved rows one tensor at a time and split them anew, so the number of ranks may have changed."""
    try:
        shards = [load_file(file) for file in sorted(path.glob("shard-*.safetensors"))]

        def filled(tensor: Tensor, key: str) -> Tensor:
            whole = torch.cat([shard[key] for shard in shards])
            require(whole.shape == tensor.shape, f"{path} is damaged: {key} has the wrong shape")
            return fill(tensor, whole)

        for name, parameter in trained(model).items():
            filled(parameter, f"{name}/weight")
            if f"{name}/step" in shards[0]:
                moments = {kind: filled(torch.empty_like(parameter), f"{name}/{kind}") for kind in MOMENTS}
                steps = shards[0][f"{name}/step"].to(parameter.device, copy=True)
                optimizer.state[parameter] = moments | {"step": steps}
    except (ValueError, LookupError, SafetensorError) as error:
        raise UserError(f"{path} is damaged: {error!r}") from error


class Saver:
    """Training waits only for a copy into host memory. A thread writes it, with a process group of its own."""

    def __init__(self, folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.folder, self.model, self.optimizer = folder, model, optimizer
        self.group = dist.new_group(backend="gloo", timeout=timedelta(hours=2)) if ranks.size() > 1 else None
        self.thread = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None

    def wait(self) -> None:
        """Until the last save is on the disk. If it failed, its error is raised here."""
        if self.writing:
            self.writing.result()

    def check(self) -> None:
        if self.writing and self.writing.done():
            self.wait()

    def save(self, state: Row) -> None:
        self.wait()
        tensors = {}
        if ranks.rank() < ranks.node_size():  # nodes hold copies of one another, so only the first one writes
            for name, parameter in trained(self.model).items():
                for kind, tensor in ({"weight": parameter} | self.optimizer.state.get(parameter, {})).items():
                    tensors[f"{name}/{kind}"] = local(tensor).detach().to("cpu", copy=True)
        self.writing = self.thread.submit(self.write, state, tensors)

    def write(self, state: Row, tensors: dict[str, Tensor]) -> None:
        """A state appears whole or not at all, and only then are older ones and their rounds' journals deleted."""
        final, stack = self.folder / f"state-{state['number']}", ExitStack()

        def write_shard() -> dict[str, str]:
            if not tensors:
                return {}
            path = draft / f"shard-{ranks.rank():04}-of-{ranks.node_size():04}.safetensors"
            draft.mkdir(exist_ok=True)
            try:
                save_file(tensors, path)
            except SafetensorError as error:
                raise UserError(f"cannot save {final}: {error}") from error
            sync(path)
            return {path.name: digest(path)}

        def publish() -> None:
            write_json(draft / "state.json", state | {"checksums": {k: v for part in sums for k, v in part.items()}})
            journals = (file for folder in self.folder.glob("round-*") for file in files_in(folder))
            sync(self.folder.parent / "metrics.jsonl", *journals)
            stack.close()  # the draft becomes the state
            for old in self.folder.iterdir():
                kind, _, number = old.name.rpartition("-")
                past = kind == "round" and number.isdecimal() and 0 < int(number) < state["position"]["round"]
                if past or (kind in ("state", ".partial-state") and old != final):
                    remove(old)

        with stack:
            draft = ranks.once(lambda: stack.enter_context(replacing(final)), self.group)
            sums = ranks.everywhere(write_shard, self.group)
            ranks.once(publish, self.group)
