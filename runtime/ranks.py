"""Ranks: the processes that torchrun starts, and how they share work.

Every rank computes the same plan from the same seed, and takes its own share of it. A lone process
needs no process group, nor even torch, to call these functions.
"""

import atexit
import ctypes
import os
import platform
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from runtime.log import UserError, is_main, require

T = TypeVar("T")
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
PR_SET_PDEATHSIG = 1  # from prctl.h


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def node_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", size()))


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def joined() -> Iterator[None]:
    """Set this process up as a rank, alone or among torchrun's. Also a decorator."""
    import torch
    import torch.distributed as dist

    from runtime.device import device

    if dist.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
    elif GLIBC:  # keep freed memory: to fault it back in for every tensor is slow
        GLIBC.mallopt(M_MMAP_MAX, 0)
        GLIBC.mallopt(M_TRIM_THRESHOLD, -1)
    if "TORCHELASTIC_RUN_ID" in os.environ and platform.system() == "Linux":
        end_with_parent()  # else ranks outlive a torchrun that is killed
    alone: dict[str, Any] = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    # This group carries Python objects, and ranks can end their rollouts hours apart. Tensors have their own.
    dist.init_process_group("gloo", timeout=timedelta(hours=24), **alone)
    # FSDP keeps gloo's threads alive. They need the GIL to free a tensor, and abort if Python exits first.
    atexit.register(time.sleep, 0.2)
    try:
        yield
        dist.barrier()  # wait for rank 0 to write its files
        dist.destroy_process_group()
    except RuntimeError as error:
        require(not isinstance(error, dist.DistError) and "gloo/transport" not in str(error), f"lost a rank: {error}")
        raise


def everywhere(action: Callable[[], T], group: Any = None) -> list[T]:
    """Run on each rank, and give all of them every result. If one fails, all stop with its error."""
    if size() == 1:
        return [action()]
    import torch.distributed as dist

    mine: T | Exception
    try:
        mine = action()
    except (UserError, OSError) as error:
        mine = error
    results: list[Any] = [None] * size()
    dist.all_gather_object(results, mine, group)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def once(action: Callable[[], T], group: Any = None) -> T:
    """Run on rank 0 while the others wait, and give all of them the result."""
    return everywhere(lambda: [action()] if is_main() else [], group)[0][0]


@contextmanager
def exclusive(lock_file: Path, output: Path, begin: Callable[[], None]) -> Iterator[None]:
    """Rank 0 takes a lock and calls `begin`. The lock ends with its process, so a killed job leaves none behind."""
    lock = FileLock(lock_file, timeout=0)

    def acquire() -> None:
        try:
            lock.acquire()
        except Timeout as error:
            raise UserError(f"another job is writing {output}") from error

    once(acquire)
    try:
        once(begin)
        yield
    finally:
        lock.release()
