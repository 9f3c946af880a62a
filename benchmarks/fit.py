"""Does training fit in a GPU? One rank's real code runs on fake tensors, which have a size and no data.

The other ranks are faked too. Each phase gets its worst case: a pair is two replies of the longest length
behind a prompt a quarter as long. Attention and log-probs take their torch forms, which need no less.
"""

import gc
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import dpo_tr
import reward
import sft
from benchmarks.common import SHAPES, random_examples, random_source
from benchmarks.timing import Rows
from ops.cache import PAGE
from runtime import flags
from runtime.log import require
from sample import Engine, Sampler
from text.prompts import Prompt, Sample
from training import sharding
from training.pairs import Pair
from training.variants import Variants
from weights import checkpoint, frozen
from weights.architecture import Json, version_4
from weights.checkpoint import Checkpoint

GIB = 2**30
TITLE = "Peak memory on one rank, calculated from fake tensors"


@dataclass(frozen=True, kw_only=True)
class Setup:
    model: str = ""
    """With --fit: DPO-tr on this model in place of a preset. Only its config.json is read."""
    reward: str = "Skywork/Skywork-Reward-V2-Qwen3-0.6B"
    """With --model: the reward model."""
    gpu_gb: float = 80
    """With --model: one GPU's memory."""
    gpus: int = 1
    """With --model: how many there are."""
    lora: int = 0
    """With --model: the adapters' rank."""
    max_new_tokens: int = 16384
    """With --model: the longest reply."""

    @property
    def capacity(self) -> int:
        return int(self.gpu_gb * 1e9) - GIB  # CUDA and NCCL take some


def shape_of(model: str) -> Json:
    """One that we know by heart, or else a folder's or the hub's. No weights are fetched."""
    known = SHAPES.get(model.removeprefix("Qwen/").removeprefix("Skywork/Skywork-Reward-V2-").removesuffix("-Base"))
    return known or version_4(checkpoint.read_json(checkpoint.locate(model, ["config.json"]) / "config.json"))


class Memory(TorchDispatchMode):
    """Watches every operation, and keeps the most that the living tensors held at once."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    @property
    def held(self) -> int:
        return sum(storage.nbytes() for storage in self.storages)  # asked anew, as FSDP resizes them

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on this rank's shard
        if function is torch.ops.aten._local_scalar_dense.default:
            return 1.0  # .item() has no data to read
        result = function(*args, **kwargs or {})
        tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and not leaf.is_meta)
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.nbytes >= 1 << 18]
        if any(storage not in self.storages for storage in storages):
            self.storages.update(storages)
            self.peak = max(self.peak, self.held)
        return result


def sft_phase(setup: Setup, source: Checkpoint, config: sft.Config) -> Iterator[str]:
    policy = sharding.load_policy(source, "bf16", config)
    optimizer, longest = sharding.adamw(policy, config.lr), max(config.max_length, config.micro_batch_tokens)
    for count in (1, 2):  # the worst micro-batch has both Adam's state and an earlier one's gradients beside it
        for terms in sft.losses(policy, random_examples(source, [longest] * setup.gpus * count), config):
            sharding.backward(sft.objective(terms, policy, config))
        sharding.step(policy, optimizer, config.clip)
    yield f"SFT, with {longest} tokens a pass"


def dpo_phases(setup: Setup, source: Checkpoint, config: dpo_tr.Config, memory: Memory) -> Iterator[str]:
    """Run each phase with all that a real run would hold at that time, then yield its name."""
    policy, longest = sharding.load_policy(source, "bf16", config), config.max_new_tokens * 5 // 4
    reference, optimizer = sharding.load_reference(policy, source, "bf16", config), sharding.adamw(policy, config.lr)
    for parameter in optimizer.param_groups[0]["params"]:  # so that Adam has its state
        parameter.grad = torch.zeros_like(parameter)
    sharding.step(policy, optimizer, config.clip)

    halves = random_examples(source, [max(longest, config.micro_batch_tokens // 2)] * 2)
    chosen, rejected = (Sample({"mode": "think", "thought_tokens": 0}, half) for half in halves)
    pairs = [Pair(chosen, rejected, 1.0)] * 2 * setup.gpus
    for terms in dpo_tr.losses(policy, reference, pairs, config.alpha, config, Variants(config)):
        sharding.backward(terms["loss"])
    sharding.step(policy, optimizer, config.clip)
    yield f"update, with {sum(map(len, halves))} tokens a pass"

    judge = reward.RewardModel(random_source(shape_of(setup.reward), "score"), "bf16")
    list(judge([{"prompt": "?", "response": letter * longest} for letter in "abcd"]))
    yield "reward"

    sampler = Sampler(source, "bf16")
    sharding.copy_weights(policy, sampler)
    room = setup.capacity - memory.held - frozen.working_bytes(sampler.model, longest, config.max_batch)
    tokens = max(1, room // frozen.token_bytes(sampler.model))
    settings = replace(config, top_p=0.9, cache_tokens=tokens)
    examples = random_examples(source, [min(frozen.PREFILL_TOKENS, longest) - 1, *[longest - 1] * config.max_batch])
    prompts = [Prompt({}, "auto", example.ids.tolist(), []) for example in examples]
    engine = Engine(sampler, [sampler.start(prompt, "", settings) for prompt in prompts], settings)
    tokens = len(engine.cache.free) * PAGE
    with torch.no_grad():
        hidden = engine.prefill(engine.admit())[0][[0] * config.max_batch].nan_to_num()
        engine.draw(sampler.model.logits(hidden), hidden.new_ones(len(hidden), dtype=torch.float32))
    yield f"rollout, with a cache of {tokens} tokens"


@contextmanager
def faking(ranks: int) -> Iterator[Memory]:
    """Fake CPU tensors of the types that a GPU would use."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("shard",))  # its own small tensors must be real
    infer_shapes = ShardingPropagator._propagate_tensor_meta_non_cached

    def unwatched(*args: Any) -> Any:  # DTensor tries each operation on whole tensors, which no rank ever holds
        with _disable_current_modes():
            return infer_shapes(*args)

    with (
        patch("training.sharding.mesh", lambda: mesh),
        patch("training.sharding.require"),  # the faked ranks' gradients are not numbers
        patch("runtime.ranks.size", lambda: ranks),
        patch("torch.backends.mkldnn.is_available", lambda: False),
        patch("ops.cache.is_gpu_layout", lambda _: True),
        patch("ops.draw.candidates", lambda masses, _: masses.sort(descending=True)),  # a GPU sorts every token
        patch("torch.cuda.is_available", lambda: False),
        patch("weakref.getweakrefs", lambda _: []),  # else Module.to refuses fake weights
        patch.object(ShardingPropagator, infer_shapes.__name__, unwatched),
        FakeTensorMode(allow_non_fake_inputs=True),
        Memory() as memory,
    ):
        yield memory


def phases(setup: Setup, preset: str, changes: Sequence[str], memory: Memory) -> Iterator[str]:
    source = random_source(shape_of(setup.model))
    own = {"model": "-", "data": "-", "lora": setup.lora, "max_new_tokens": setup.max_new_tokens}
    argv = [f"--preset={preset}", *changes] if preset else flags.flags_of(own)
    if preset and "sft" in flags.read_preset(preset):
        yield from sft_phase(setup, source, flags.parse(sft.Config, "sft", argv))
        gc.collect()  # FSDP holds cycles
        memory.peak = memory.held
    if setup.reward:
        yield from dpo_phases(setup, source, flags.parse(dpo_tr.Config, "dpo_tr", argv), memory)


def rows(setup: Setup, preset: str = "", changes: Sequence[str] = ()) -> Rows:
    name, most = " ".join([preset, *changes]) or f"--lora={setup.lora} --max-new-tokens={setup.max_new_tokens}", 0
    work = f"{name}: {setup.model} on {setup.gpus} x {setup.gpu_gb:g} GB, reward {setup.reward or 'none'}"
    with faking(setup.gpus) as memory:
        for phase in phases(setup, preset, changes, memory):
            yield work, phase, f"{memory.peak / GIB:.1f} GiB"
            most, memory.peak = max(most, memory.peak), memory.held
    free = f"{setup.capacity / GIB:.1f} GiB"
    require(most <= setup.capacity, f"{setup.model} needs more than the {free} that are free: try --lora")


SHORTER = ("--max-length=16384", "--micro-batch-tokens=16384")
PARTS = {
    "1gpu": partial(rows, Setup(model="Qwen3-0.6B", reward="Qwen3-0.6B"), "1gpu"),
    "stock": partial(rows, Setup(model="Qwen3-4B", reward="Qwen3-0.6B", gpu_gb=24), "stock"),
    "paper": partial(rows, Setup(model="Qwen3-4B", reward="Llama-3-8B", gpus=8), "paper"),
    "moe": partial(rows, Setup(model="Qwen3-30B-A3B", reward="", gpus=8), "paper", SHORTER),  # so only SFT runs
}
