"""Continuous batching: which rows run, and in which slots of the cache."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from rlkern.models.paged import Prefill, State
from rlkern.models.prefixes import Segment, Tokens
from rlkern.rollout.row import Row
from rlkern.rollout.sampler import Completion, Meter, Request, Sampling, Source
from rlkern.rollout.slots import Cached, Slots
from rlkern.rollout.steps import Steps

BLOCK = 16  # a row takes this many slots at a time
_HEADROOM = 4 * BLOCK  # a row joins only if every row could then grow by this much


class Limits(NamedTuple):
    rows: int  # at a time
    slots: int  # in the cache, unless one request alone needs more
    burst: int  # steps for each wait on the device; at most BLOCK


class Scheduler:
    """One round of sampling: a queue, the running rows, and the cache that they share.

    A row joins as soon as there is a line and room for it, and takes slots as it grows. When none
    is left, the row that joined last goes back to the queue, to be prefilled again.
    """

    def __init__(self, source: Source, steps: Steps, limits: Limits, meter: Meter) -> None:
        self.source, self.steps, self.limits, self.meter = source, steps, limits, meter
        self.decoder = steps.decoder
        self.slots = Slots(2 * limits.rows if self.decoder.state_bytes else None)
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []  # in the order that they joined
        self.free_lines = list(range(limits.rows, 0, -1))
        self.settings = Sampling()  # by which the running rows draw
        self._rope_limit = self.decoder.packed.rope_limit

    def advance(
        self, requests: Mapping[Hashable, Request], settings: Sampling
    ) -> dict[Hashable, Completion]:
        rows = [Row(key, request, settings) for key, request in requests.items()]
        # Later requests are mostly next turns, so they go first, while their prefixes are cached.
        self.waiting.extendleft(reversed(rows))
        if rows:
            self._reserve()
        ended: dict[Hashable, Completion] = {}
        with self.meter.timing():
            while (self.running or self.waiting) and not ended:
                self._extend()
                self._admit()
                ended = self._decode()
        return ended

    def close(self) -> None:
        """Frees the cache now, though a traceback may still hold this object."""
        self.steps.captured.clear()
        self.decoder.close()
        self._trade_memory()
        self.slots = Slots(None)

    def _trade_memory(self) -> None:
        """The allocator's blocks from training do not suit a large cache, nor the reverse."""
        if 2 * self.slots.capacity > self.limits.slots:
            torch.cuda.empty_cache()

    def _reserve(self) -> None:
        """Grows the cache for the rows: by leaps, since graphs must be captured again."""

        def leap(now: int, needed: int, most: int) -> int:
            return now if needed <= now else max(now, min(most, max(needed, 2 * now)))

        ends = sorted((row.end for row in (*self.running, *self.waiting)), reverse=True)
        # Twice what the running rows can fill leaves enough for the prefixes of next turns.
        useful = sum(end + _HEADROOM for end in ends[: 2 * self.limits.rows])
        longest, live, (lines, width) = ends[0], len(ends), self.decoder.table.shape
        before = self.slots.capacity, lines, width
        after = (
            leap(self.slots.capacity, useful, max(self.limits.slots, longest)),
            leap(lines, live + 1, self.limits.rows + 1),
            leap(width, longest - 1, 2 * longest),
        )
        if after != before:
            self.steps.captured.clear()
            self.slots.grow(after[0])
            self._trade_memory()
            self.decoder.reserve(*after)

    def _held(self, *more: np.ndarray) -> Iterator[np.ndarray]:
        yield from more
        yield from (row.path for row in self.running)

    def _extend(self) -> None:
        """Gives each running row slots for the next burst, and drops rows if there are none."""
        runs = []
        for row in list(self.running):
            held = len(row.path)
            if row.line and held < min(row.length + self.limits.burst, row.end) - 1:
                count = min(BLOCK, row.end - 1 - held)
                while row.line and not self.slots.make_room(count, self._held()):
                    self.meter.dropped += 1
                    self.waiting.appendleft(self._leave(self.running[-1]))
                if row.line:
                    row.path = np.concatenate([row.path, self.slots.take(count)])
                    runs.append((row.line, held, row.path[held:]))
        self.decoder.assign(runs)

    def _admit(self) -> None:
        """Seats waiting rows, and prefills what the cache lacks of all but their newest token."""
        prefills: list[Prefill] = []
        seated: list[tuple[Row, State]] = []
        while self.waiting and self.free_lines:
            row = self.waiting[0]
            settings = replace(row.settings, stop=())
            if self.running and settings != self.settings:
                break
            prefix, long = row.context[:-1], self._is_long(row.length)
            key = _cache_key(prefix, long)
            path, state = self.slots.longest(key)
            known, count = len(path), min(len(prefix) + BLOCK, row.end - 1) - len(path)
            headroom = _HEADROOM * len(self.running)
            if not self.slots.make_room(count + headroom, self._held(path)):
                break
            row.path = np.concatenate([path, self.slots.take(count)])
            if known < len(prefix):
                segment = Segment(prefix[known:], row.path[: len(prefix)])
                prefills.append(Prefill(segment, state, {}, long))
                state = prefills[-1].result
            if prefix:
                self.slots.remember(key, Cached(row.path[: len(prefix)], state))
            row.line, self.settings = self.free_lines.pop(), settings
            self.running.append(self.waiting.popleft())
            seated.append((row, state))
        self.decoder.assign([(row.line, 0, row.path) for row, _ in seated])
        self.decoder.prefill(prefills)
        for row, state in seated:
            self.decoder.load_state(row.line, state)

    def _decode(self) -> dict[Hashable, Completion]:
        """Runs one burst of steps. What a row draws after its end is thrown away."""
        rows, ended = list(self.running), {}
        count = min(self.limits.burst, *map(self._steps_left, rows))
        tokens, logprobs = self.steps.run(rows, count, self.settings)
        self.meter.places += count * self.limits.rows
        for row, new, new_logprobs in zip(rows, tokens, logprobs, strict=True):
            taken = row.extend(new, new_logprobs, self.source)
            self.meter.tokens += taken
            if row.stop:
                ended[row.key] = row.completion
                if taken == count or not self.decoder.state_bytes:  # else its state has run on
                    key = _cache_key(row.context[:-1], self._is_long(row.length - 1))
                    cached = Cached(row.path[: len(key)], self.decoder.copy_state(row.line))
                    self.slots.remember(key, cached)
                self._leave(row)
            elif row.length - 1 == self._rope_limit:  # all of its keys now need another rotation
                self.waiting.appendleft(self._leave(row))
        return ended

    def _steps_left(self, row: Row) -> int:
        if self._rope_limit and row.length <= self._rope_limit:
            return min(row.end, self._rope_limit + 1) - row.length
        return row.end - row.length

    def _is_long(self, length: int) -> bool:
        return self._rope_limit is not None and length > self._rope_limit

    def _leave(self, row: Row) -> Row:
        self.running.remove(row)
        self.free_lines.append(row.line)
        row.line, row.path = 0, np.empty(0, np.int32)
        return row


def _cache_key(tokens: Tokens, long: bool) -> Tokens:
    """Under LongRoPE a long row shares no prefix with a short one."""
    return tuple(~token for token in tokens) if long else tokens
