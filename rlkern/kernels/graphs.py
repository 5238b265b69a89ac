"""Turns a function of fixed GPU buffers into a CUDA graph."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor


class Graphs:
    """Its graphs share their memory, so a result lasts only until any of them runs again.

    If functions `may_wait` for the GPU, the first is tried under torch's sync check, which is
    process-wide: meanwhile, another thread that waits for the GPU gets an error.
    """

    def __init__(self, device: torch.device, *, may_wait: bool = True) -> None:
        self.enabled, self.may_wait = device.type == "cuda", may_wait
        self.stream = torch.cuda.Stream(device) if self.enabled else None
        self.latest: torch.cuda.CUDAGraph | None = None  # keeps the shared memory alive

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`function` itself on a CPU, or if it waits for the GPU, as some experts' routing does.

        It must give the same result when it is run twice.
        """
        if not (self.enabled and self.stream):
            return function
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(current)
        # Not torch.cuda.graph, which empties the allocator's cache for every capture.
        with torch.cuda.stream(self.stream):
            function()  # compiles and allocates what a capture may not
            self.enabled = not self.may_wait or self.latest is not None or _never_waits(function)
            if self.enabled:
                pool = self.latest.pool() if self.latest else None
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    result = function()
                finally:
                    graph.capture_end()
        current.wait_stream(self.stream)
        if not self.enabled:
            return function
        self.latest = graph

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def _never_waits(function: Callable[[], Tensor]) -> bool:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return True
