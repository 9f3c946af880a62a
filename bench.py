"""Speed and memory, beside peers. docs/performance.md has the figures, and benchmarks/ the code.

python bench.py --peer-python ENV/bin/python    on a CPU, beside OpenVINO, transformers and TRL
python bench.py --gpu                           checks and speed on one GPU, with no network
python bench.py --fit                           does training fit in a GPU's memory? Needs no GPU
"""

import gc
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import commands, cpu, fit, gpu
from data.sources import read_gsm8k
from runtime import flags, ranks
from runtime.device import precision
from runtime.log import require, say
from runtime.settings import Computing


@dataclass(frozen=True, kw_only=True)
class Config(Computing):
    """Run the CPU benchmarks, unless --gpu or --fit is given."""

    gpu: bool = False
    """The GPU's checks and benchmarks, at toy sizes if there is no GPU."""
    fit: bool = False
    """Peak memory in each phase of the 1gpu, stock and paper presets. --only takes one of these, or moe."""
    model: str | None = None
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
    only: tuple[str, ...] = ()
    """CPU: sample, sft, dpo, waits, logprobs, scaling.
    GPU: checks, toy, attention, packed, logprobs, sft, batch, queue."""
    cpu_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The chat model of the CPU benchmarks."""
    data: str | None = None
    """GSM8K problems. Default: from the hub."""
    peer_python: str = sys.executable
    """The interpreter of an environment with trl==1.10.0 and requests. TRL dropped online DPO later."""
    gguf: str | None = None
    """--cpu-model as an f16 GGUF file. With it, sampling is timed beside openvino-genai in that environment too."""
    repeats: int = 3
    """Each CPU figure is the median of this many runs."""

    def __post_init__(self) -> None:
        flags.require_positive(self, "repeats", "gpu_gb", "gpus", "max_new_tokens")
        require(not (self.fit and self.gpu), "--fit runs on fake tensors, and takes no --gpu")
        require(self.fit or not self.model, "--model is for --fit. The CPU benchmarks take --cpu-model")


CPU = {"sample": cpu.sampling, "sft": cpu.training, "dpo": cpu.dpo_round}
CPU |= {"waits": commands.waits, "logprobs": commands.logprobs, "scaling": commands.scaling}


def chosen(known: Iterable[str], names: tuple[str, ...]) -> list[str]:
    require(set(names) <= set(known), f"--only takes {', '.join(known)}")
    return list(names or known)


@ranks.joined()
def on_cpu(config: Config) -> None:
    names, dtype = chosen(CPU, config.only), precision(config.dtype)
    require(not torch.cuda.is_available(), "these are the CPU benchmarks: give --gpu, or set CUDA_VISIBLE_DEVICES=")
    problems = read_gsm8k(config.data, "train")
    say(f"{config.cpu_model} in {dtype} on {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in names:
        with TemporaryDirectory() as folder:
            CPU[name](
                cpu.Bench(
                    config.cpu_model, dtype, problems, config.peer_python, config.gguf, config.repeats, Path(folder)
                )
            )


def main(config: Config) -> None:
    if not config.fit:
        return gpu.report(chosen(gpu.PARTS, config.only), config.compile) if config.gpu else on_cpu(config)
    if config.model:
        given = tuple(flags.flags_of({"lora": config.lora, "max_new_tokens": config.max_new_tokens}))
        setup = fit.Setup(None, config.model, config.reward, config.gpus, config.gpu_gb, sft=False, dpo_flags=given)
        return fit.report(setup)
    for name in chosen(fit.SETUPS, config.only or ("1gpu", "stock", "paper")):
        fit.report(fit.SETUPS[name])
        gc.collect()


if __name__ == "__main__":
    flags.run(main, Config)
