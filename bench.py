"""Speed and memory, beside peers. docs/performance.md has the figures, and benchmarks/ the code.

python bench.py --peer-python ENV/bin/python    on a CPU, beside OpenVINO, transformers and TRL
python bench.py --gpu                           checks and speed on one GPU, with no network
python bench.py --fit                           does training fit in a GPU's memory? Needs no GPU
"""

from dataclasses import dataclass

import runtime.threads  # noqa: F401

import torch

from benchmarks import commands, cpu, fit, gpu
from benchmarks.timing import report
from runtime import flags
from runtime.device import precision
from runtime.log import require


@dataclass(frozen=True, kw_only=True)
class Config(cpu.Bench, fit.Setup):
    """Run the CPU benchmarks, unless --gpu or --fit is given."""

    gpu: bool = False
    """The GPU's checks and benchmarks, at toy sizes if there is no GPU."""
    fit: bool = False
    """Peak memory in each phase of the 1gpu, stock and paper presets. --only takes one of these, or moe."""
    only: tuple[str, ...] = ()
    """CPU: sample, one, system, 3b, sft, sft-long, dpo, dpo-lora, waits, logprobs, scaling.
    GPU: checks, tests, toy, attention, queue, sft, logprobs, batch, packed."""

    def __post_init__(self) -> None:
        flags.require_positive(self, "repeats", "gpu_gb", "gpus", "max_new_tokens")
        require(not (self.fit and self.gpu), "--fit runs on fake tensors, and takes no --gpu")
        require(self.fit or not self.model, "--model is for --fit. The CPU benchmarks take --cpu-model")


def main(config: Config) -> None:
    has_gpu, version = torch.cuda.is_available(), f"torch {torch.__version__}"
    if config.model:  # --fit fakes its own ranks
        report(fit.TITLE, {config.model: fit.rows}, (), config, as_rank=False)
    elif config.fit:
        report(fit.TITLE, fit.PARTS, config.only or ("1gpu", "stock", "paper"), as_rank=False)
    elif config.gpu and has_gpu:
        report(f"{torch.cuda.get_device_name()}, {version}", gpu.PARTS, config.only, gpu.Sizes(config.compile))
    elif config.gpu:
        toy = gpu.Sizes(config.compile, "toy", "toy", requests=16, prompt=16, reply=32, tokens=256)
        report("No GPU: toy sizes, not measured.", gpu.PARTS, config.only, toy)
    else:
        require(not has_gpu, "these are the CPU benchmarks: give --gpu, or set CUDA_VISIBLE_DEVICES=")
        title = f"{config.cpu_model} in {precision(config.dtype)} on {torch.get_num_threads()} threads, {version}"
        report(f"{title}, {len(config.problems)} problems", cpu.PARTS | commands.PARTS, config.only, config)


if __name__ == "__main__":
    flags.run(main, Config)
