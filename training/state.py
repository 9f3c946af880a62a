"""The state that a run resumes from: the weights that train, Adam's moments, a position, and what a fork keeps.

Nothing else is needed, because the order of the data and every random draw follow from the seed and that position.
"""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from model import LanguageModel
from ops.shards import fill, is_sharded, local
from runtime import ranks
from runtime.files import digest, files_in, fingerprint, remove, replacing, sync, write_json
from runtime.log import UserError, is_main, require
from runtime.outputs import FORMAT
from text.rows import Row

MOMENTS = ("exp_avg", "exp_avg_sq")


def latest(folder: Path) -> Path | None:
    return max(folder.glob("state-*[0-9]"), key=lambda path: int(path.name.split("-")[1]), default=None)


def header(path: Path) -> Row:
    try:
        state = json.loads((path / "state.json").read_bytes())
        require(state["format"] <= FORMAT, f"{path} has format {state['format']}, and this version reads {FORMAT}")
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error!r}") from error
    return state


def verify(path: Path) -> None:
    """The ranks share the work."""
    for name, checksum in list(header(path).get("checksums", {}).items())[ranks.rank() :: ranks.size()]:
        require(digest(path / name) == checksum, f"{path} is damaged: {name} does not match its checksum")


def check_base(path: Path, weights: dict[str, Tensor]) -> None:
    """A state of format 1 knew the starting model by the first values of each weight."""
    if base := header(path).get("base"):
        starts = [(name, weight.flatten()[:64].tolist()) for name, weight in sorted(weights.items())]
        require(base == fingerprint(starts), f"the starting model's weights have changed since {path} was saved")


def trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@dataclass(frozen=True)
class Trainee:
    """All that training changes."""

    model: LanguageModel
    optimizer: torch.optim.Optimizer
    kept: Row  # a fork's own

    def kept_tensors(self) -> dict[str, Tensor]:
        tensors = {name: value for name, value in self.kept.items() if isinstance(value, Tensor)}
        for name, module in self.kept.items():
            tensors |= module.state_dict(prefix=f"{name}.") if isinstance(module, nn.Module) else {}
        return {f"kept/{name}": tensor for name, tensor in tensors.items()}

    def plain_values(self) -> Row:
        """A copy of the other kept values, which must come back from JSON as they were."""
        values = {name: value for name, value in self.kept.items() if not isinstance(value, Tensor | nn.Module)}
        copy = json.loads(json.dumps(values, default=repr, skipkeys=True))
        for name, value in values.items():
            kinds = "a lone tensor or module, or what JSON holds: no tensor in a list or dict, and texts as keys"
            require(copy[name] == value, f"a run cannot keep '{name}', as it keeps only {kinds}: {value!r:.60}")
        return copy

    def marks(self) -> object:
        """These differ once anything that is kept has changed."""
        versions = [(tensor._version, local(tensor).data_ptr()) for tensor in self.kept_tensors().values()]
        return self.plain_values(), versions


def restore(path: Path, trainee: Trainee) -> None:
    """Join the saved rows one tensor at a time and split them anew, so the number of ranks may have changed."""
    try:
        shards = [load_file(file) for file in sorted(path.glob("shard-*.safetensors"))]

        def filled(tensor: Tensor, key: str) -> Tensor:
            parts = [shard[key] for shard in shards if key in shard]
            whole = torch.cat(parts) if parts[1:] else parts[0]
            require(whole.shape == tensor.shape, f"{path} is damaged: {key} has the wrong shape")
            return fill(tensor, whole)

        for name, parameter in trained(trainee.model).items():
            filled(parameter, f"{name}/weight")
            if f"{name}/step" in shards[0]:
                moments = {kind: filled(torch.empty_like(parameter), f"{name}/{kind}") for kind in MOMENTS}
                steps = shards[0][f"{name}/step"].to(parameter.device, copy=True)
                trainee.optimizer.state[parameter] = moments | {"step": steps}
        tensors = trainee.kept_tensors()
        lost = min((key for key in shards[0] if key.startswith("kept/") and key not in tensors), default=None)
        require(not lost, f"{path} holds {lost}: put it among the kept values before training starts")
        for key in tensors.keys() & shards[0].keys():
            filled(tensors[key], key)
        trainee.kept.update(header(path).get("kept", {}))
    except (ValueError, LookupError, SafetensorError) as error:
        raise UserError(f"{path} is damaged: {error!r}") from error


class Saver:
    """Training waits only for a copy into host memory. A thread writes it, with a process group of its own."""

    def __init__(self, folder: Path, trainee: Trainee) -> None:
        self.folder, self.trainee = folder, trainee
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
        trainee = self.trainee
        tensors = {key: tensor for key, tensor in trainee.kept_tensors().items() if is_sharded(tensor) or is_main()}
        for name, parameter in trained(trainee.model).items():
            for kind, tensor in ({"weight": parameter} | trainee.optimizer.state.get(parameter, {})).items():
                tensors[f"{name}/{kind}"] = tensor
        writes = ranks.rank() < ranks.node_size()  # nodes hold copies of one another, so only the first one does
        copies = {key: local(tensor).detach().to("cpu", copy=True) for key, tensor in tensors.items() if writes}
        self.writing = self.thread.submit(self.write, state | {"kept": trainee.plain_values()}, copies)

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
            sync(*self.folder.parent.glob("*.jsonl"), *journals)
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
