"""The trainer's later micro-batches add the head's gradient straight into `.grad`."""

import rlkern
from rlkern.head import loop
from tests.trainer.common import QUICK, ROWS, fit


def test_each_micro_batch_after_the_first_finds_the_grad(monkeypatch):
    found, stock = [], loop.open_grad
    monkeypatch.setattr(loop, "open_grad", lambda weight: found.append(stock(weight)) or found[-1])
    fit(rlkern.DPO(ROWS, **QUICK), micro_batch_tokens=1)
    assert [grad is not None for grad in found] == [False, True] * 2  # two steps of two pairs
