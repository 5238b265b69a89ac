"""A tape gives what its function gives, or is not used."""

import pytest
import torch

from rlkern.kernels.attention import cpu
from rlkern.kernels.tapes import Tapes


def follows(function, patience=1):
    """Runs it on changing inputs, and returns the tapes and the times that its Python ran."""
    tapes, runs = Tapes(patience, {}), []
    with torch.inference_mode():
        x, state, expected_state = torch.empty(4, 6), torch.zeros(4), torch.zeros(4)
        captured = tapes.capture(lambda: runs.append(1) or function(x, state))
        for _ in range(5):
            x.normal_()
            assert torch.equal(captured(), function(x.clone(), expected_state))
            assert torch.equal(state, expected_state)
    return tapes, len(runs)


def test_a_replay_keeps_views_mutations_constants_and_compiled_code():
    weight = torch.randn(6, 6)

    def function(x, state):
        kept = x.exp()[:, 1]  # a view that must outlive later temporaries of its size
        y = cpu.linear(x.T.reshape(4, 6).sin().cos().tanh(), weight, weight[0])
        y[:, ::2] += torch.tensor([1.0, 2.0, 3.0]).mul_(x[0, 0]) + torch.zeros(3).add_(x[1, 1])
        values, places = y.topk(2)
        state += values[:, 1] * kept
        return x[torch.arange(4), places[:, 0]].double()[1:] + kept[1:]

    tapes, runs = follows(function)
    assert tapes.enabled and runs == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: x + 1 if x.sum() > 0 else x - 1,
        lambda x, _: x * x.tolist()[0][0],
        lambda x, _: x * float(x.numpy().max()),
        lambda x, _: x[x > 0],
        lambda x, _: torch.where(x > 0)[0],
        lambda x, _: (x + 1).unsqueeze_(0),
    ],
)
def test_a_function_that_a_replay_would_get_wrong_runs_as_it_is(function):
    tapes, runs = follows(function, patience=0)
    assert not tapes.enabled and runs == 5
