"""Where tensors live, in which precision they are multiplied, and a clock that waits for them."""

import os
import time

import torch

from runtime.log import require

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device() if torch.cuda.is_initialized() else 0))
    require(index < torch.cuda.device_count(), "torchrun started more processes than there are GPUs")
    is_recent = torch.cuda.get_device_capability(index) >= (8, 0)
    require(is_recent, "this GPU is too old for bf16 flash attention: set CUDA_VISIBLE_DEVICES= to use the CPU")
    return torch.device("cuda", index)


def has_native_bf16() -> bool:
    """Without these instructions a CPU is many times slower in bf16 than in fp32."""
    return torch.cuda.is_available() or (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def has_fp8() -> bool:
    """Triton cannot read FP8 on Ampere. A CPU only rounds to it."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device()) >= (8, 9)


def precision(flag: str) -> str:
    """What --dtype means on this machine: fp32 or bf16."""
    require(flag in ("auto", *DTYPES), f"dtype must be auto, fp32 or bf16, not {flag}")
    if flag == "auto":
        return "bf16" if has_native_bf16() else "fp32"
    return flag


def compute_dtype(flag: str) -> torch.dtype:
    return DTYPES[precision(flag)]


def now() -> float:
    """The time once the GPU has caught up."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
