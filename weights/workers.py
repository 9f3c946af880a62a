"""Sampling on a CPU's cores. A small model's step is mostly operations too short to share between threads.

So each core gets a forked process, a worker, with some of the prompts. All read one copy of the weights.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing import connection, get_context
from typing import Any, cast

import numpy as np
import torch

from model import LanguageModel
from runtime.journal import stop_if_asked
from runtime.log import require
from runtime.ranks import end_with_parent
from runtime.settings import Sampling
from weights.frozen import CPU_CACHE_BYTES, token_bytes

Work = Callable[[Sampling, list[int]], Iterator[Any]]
# Each worker reads every weight at every step. With a wider model, or fewer sequences each, threads are faster.
WIDEST, FEWEST = 1024, 8


def serve(work: Work, settings: Sampling, jobs: list[int], pipe: connection.Connection, parent: int) -> None:
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which may save first
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    for result in work(settings, jobs) if os.getppid() == parent else ():  # it may have died before we asked
        pipe.send(result)


def on_cores(work: Work, settings: Sampling, jobs: list[int], per_row: int, model: LanguageModel) -> Iterator[Any]:
    """What `work` yields for the jobs, as it comes. The workers divide the batch and the cache between them."""
    count, (rows, row_of) = torch.get_num_threads(), np.unique(np.array(jobs) // per_row, return_inverse=True)
    is_enough = len(rows) >= count and min(len(jobs), settings.max_batch) >= FEWEST * count
    if sys.platform != "linux" or model.config.hidden_size > WIDEST or not is_enough:
        yield from work(settings, jobs)
        return
    tokens = settings.cache_tokens or CPU_CACHE_BYTES // token_bytes(model)
    own = replace(settings.sampling(1), max_batch=settings.max_batch // count, cache_tokens=1 + tokens // count)
    context = get_context("fork")
    workers: dict[Any, Any] = {}  # by the pipe that brings their results
    try:
        for number in range(count):
            (reader, writer), share = context.Pipe(duplex=False), np.array(jobs)[row_of % count == number].tolist()
            with writer:
                worker = context.Process(target=serve, args=(work, own, share, writer, os.getpid()), daemon=True)
                worker.start()
                workers[reader] = worker
        while workers:
            for ready in connection.wait(workers):
                try:
                    yield cast(connection.Connection, ready).recv()
                except EOFError:
                    workers[ready].join()
                    stop_if_asked()  # a scheduler signals every process
                    require(not workers.pop(ready).exitcode, "a worker died, perhaps for lack of memory: run again")
    finally:
        for worker in workers.values():
            worker.kill()
