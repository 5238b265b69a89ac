"""Trials of faulty kernels, for the tuner's child processes. A tile's `stages` picks the fault."""

import os
import time

import torch

from rlkern.kernels.head import fused, routes
from rlkern.kernels.head.native import NativeKernels
from rlkern.tuner import trial

SOUND, WRONG, CRASHES, HANGS, UNSTEADY, SPILLS = range(6)


def route(fault):
    return routes.Route("cpu", routes.DEFAULT_TILE._replace(stages=fault))


def score(self, rows, block, form, *, again):
    """Stands for `FusedHead.score`: the library's arithmetic, in fp32, with the fault."""
    fault = self.tile.stages
    if fault == CRASHES:
        os.abort()
    if fault == HANGS:
        time.sleep(600)
    chunk = fused.LibraryHead.score(self, rows, block, form, again=again)
    if fault == WRONG:  # only for a target in the last column
        chunk.stats[:, 0] += (rows.targets == self.vocab - 1) * 0.5
    if fault == UNSTEADY:
        chunk.stats[:, 0] += 1e-5 * torch.rand(len(block))
    if fault == SPILLS and block.storage_offset():
        block.as_strided([1], [1], block.storage_offset() - 1).zero_()
    return chunk


def init(self, inputs, transform, row_kernels, tile):
    fused.LibraryHead.__init__(self, inputs, torch.bfloat16, transform, NativeKernels("cpu"))
    self.tile = tile


def plant(put=setattr):
    put(fused.FusedHead, "__init__", init)
    put(fused.FusedHead, "score", score)


def objection(*arguments):
    plant()
    return trial.objection(*arguments)


def timings(device, shape, tried):
    """The real comparison, with made-up times."""
    plant()
    trial.TIMED_ROWS = 16
    speedups = [1.2 if values[1][4] == SOUND else 1.04 for values in tried]
    return [
        real and made
        for real, made in zip(trial.timings(device, shape, tried), speedups, strict=True)
    ]
