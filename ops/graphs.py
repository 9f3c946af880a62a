"""CUDA graphs for decoding: a step's thousand small kernels become one launch."""

from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Graphs:
    """`step(state, uniforms)`, captured for each batch size when it is first needed."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.state = torch.zeros(rows, width, dtype=torch.long, device=device)  # a graph always reads the same memory
        self.uniforms = torch.ones(rows, device=device)
        self.captured: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, Tensor]]] = {}
        self.pool = torch.cuda.graph_pool_handle()

    def replay(self, step: Step, state: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        size, width = state.shape
        self.state[:size, :width], self.uniforms[:size] = state, uniforms
        if size not in self.captured:
            step(self.state[:size], self.uniforms[:size])  # compiles the kernels; to cache a token twice does no harm
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):  # NCCL has threads
                self.captured[size] = graph, step(self.state[:size], self.uniforms[:size])
        graph, outputs = self.captured[size]
        graph.replay()
        return outputs
