"""Runs decoding steps for a batch of rows, several for each wait on the device."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rlkern.kernels.graphs import Graphs
from rlkern.kernels.tapes import Tapes
from rlkern.models.padding import on_device
from rlkern.models.paged import PagedDecoder
from rlkern.rollout.draw import draw
from rlkern.rollout.row import Row
from rlkern.rollout.sampler import Sampling

_SMALLEST_GRAPH = 64  # fewer rows than this take as long on a GPU
_CPU_LANES = 8  # its matmul takes as long for one row as for this many


def _padded(rows: int, device: torch.device) -> int:
    """Few sizes mean few captures."""
    if device.type == "cpu":
        return rows + -rows % _CPU_LANES
    return max(_SMALLEST_GRAPH, 1 << (rows - 1).bit_length())


def _draw_next(buffer: Tensor, logits: Tensor, settings: Sampling) -> Tensor:
    """Leaves the tokens in the buffer, for the next step, and returns their probabilities."""
    tokens, probs = draw(logits, buffer[3:].view(torch.float64), settings)
    buffer[0] = tokens
    return probs


def _whole_step(decoder: PagedDecoder, buffer: Tensor, settings: Sampling) -> Tensor:
    return _draw_next(buffer, decoder.step(*buffer[:3]), settings)


class Steps:
    """A step is captured for each size of batch: as a CUDA graph, or on a CPU as a tape.

    A step reads one buffer of [5, rows]: tokens, lines, positions, and two random numbers as their
    bits. It leaves the next tokens there, so the host can queue many steps and then wait once.
    """

    def __init__(self, decoder: PagedDecoder, graphs: Graphs | Tapes, draws_in_graph: bool) -> None:
        self.decoder, self.graphs, self.draws_in_graph = decoder, graphs, draws_in_graph
        self.captured: dict[tuple[int, Sampling], tuple[Tensor, Callable[[], Tensor]]] = {}

    def run(
        self, rows: Sequence[Row], count: int, settings: Sampling
    ) -> tuple[list[list[int]], list[list[float]]]:
        """The next `count` tokens of each row, and their log-probs."""
        size = real = len(rows)
        if self.graphs.enabled:
            size = min(len(self.decoder.table) - 1, _padded(real, self.decoder.device))
        if (size, settings) not in self.captured:
            self.captured[size, settings] = self._capture(size, settings)
        buffer, step = self.captured[size, settings]

        plan = np.zeros((count, 5, size), np.int64)
        plan[0, 0, :real] = [row.newest for row in rows]
        plan[:, 1, :real] = [row.line for row in rows]
        plan[:, 2, :real] = np.arange(count)[:, None] + [row.length - 1 for row in rows]
        uniforms = np.array([row.uniforms(count) for row in rows]).reshape(real, count, 2)
        plan[:, 3:, :real] = uniforms.transpose(1, 2, 0).view(np.int64)
        tokens, probs = [], []
        for index, inputs in enumerate(on_device(plan, buffer.device)):
            given = slice(1 if index else 0, None)
            buffer[given] = inputs[given]
            probs.append(step()[:real].clone())
            tokens.append(buffer[0, :real].clone())
        return torch.stack(tokens, 1).tolist(), torch.stack(probs, 1).double().log().tolist()

    def _capture(self, size: int, settings: Sampling) -> tuple[Tensor, Callable[[], Tensor]]:
        # A capture runs the step for real, which harms nothing while every row is on line 0.
        buffer = torch.zeros(5, size, dtype=torch.long, device=self.decoder.device)
        if self.draws_in_graph:
            return buffer, self.graphs.capture(partial(_whole_step, self.decoder, buffer, settings))
        logits = self.graphs.capture(partial(self.decoder.step, *buffer[:3]))
        return buffer, lambda: _draw_next(buffer, logits(), settings)
