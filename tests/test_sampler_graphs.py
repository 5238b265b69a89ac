"""The GPU's way of sampling, without a GPU: recorded graphs, the Triton routes and their trial."""

import os
from functools import partial

import pytest
import torch

from rlkern.kernels import attention
from rlkern.kernels.attention import reference, trial, triton_split
from rlkern.kernels.tapes import Tapes
from rlkern.kernels.trials import TrialError, run_trial
from rlkern.models.compiling import Compiler
from rlkern.rollout import draw, local
from rlkern.rollout.local import Engine, Route
from rlkern.rollout.sampler import Sampling
from rlkern.rollout.scheduler import BLOCK
from tests.kernels.test_decoding import needs_range
from tests.sampling import PROMPTS, assert_matches, converse, tokens_of
from tests.test_sampler import shared
from tests.todays_models import PAGED_LFM2

CPU = torch.device("cpu")


class RecordedGraphs(Tapes):
    """As a CUDA graph, a tape runs no Python, and reads a tensor that has moved where it was."""

    def __init__(self, device):
        super().__init__(0, {})
        self.captures = 0

    def capture(self, function):
        self.captures += 1
        replay = super().capture(function)
        replay()
        assert self.enabled, "the step waits for the device"
        return replay


@pytest.fixture
def graphed(monkeypatch):
    monkeypatch.setattr(local, "Graphs", RecordedGraphs)
    monkeypatch.setattr("rlkern.rollout.steps._CPU_LANES", 2)
    monkeypatch.setattr(attention, "select", lambda *_: reference)
    monkeypatch.setattr(draw, "_descending", lambda probs: probs.sort(1, descending=True).values)

    def engine(policy, rows, burst):
        route = Route("graphs", reference.attend, burst=burst, joins=burst > 1)
        monkeypatch.setattr(Engine, "_routes", lambda _: iter([route]))
        return Engine(policy, rows)

    return engine


@pytest.mark.parametrize(
    ("kind", "burst"), [("llama", BLOCK), ("llama", 1), pytest.param("lfm2", 4, marks=PAGED_LFM2)]
)
def test_recorded_steps_follow_the_rows_and_the_growing_cache(graphed, kind, burst):
    policy, model = shared(kind)
    settings = Sampling(top_p=0.9, top_k=12 * (kind == "lfm2"), min_p=0.01)
    expected = converse(Engine(policy), PROMPTS, 6, settings, turns=3)
    rows = converse(graphed(policy, 5, burst), PROMPTS, 6, settings, turns=3)
    assert tokens_of(rows) == tokens_of(expected)
    assert_matches(model, rows)


def test_graphs_last_between_turns_and_the_host_waits_once_a_burst(graphed, monkeypatch):
    monkeypatch.setattr(policy := shared("qwen3")[0], "eos_ids", [])
    engine, waits, stock = graphed(policy, 2, BLOCK), [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: waits.append(t.shape) or stock(t))
    with engine.loaded():
        engine.graphs.captures = 0
        for tokens in (2 * BLOCK, 3):
            engine.generate([local.Request((3,), tokens, 0)] * 2, Sampling())
    assert engine.graphs.captures == 1
    assert waits == [(2, BLOCK)] * 4 + [(2, 3)] * 2  # tokens, and then their log-probs


@needs_range
@pytest.mark.skipif(torch.cuda.is_available(), reason="for the interpreter")
@pytest.mark.parametrize(
    ("kind", "verdict", "chosen"),
    [
        ("gemma2", None, "split attention in bursts"),
        ("llama", "it is slow", "unsplit attention in bursts"),
        ("gemma2", "it is slow", "padded batches"),
    ],
)
def test_the_trial_decides_between_the_triton_kernels(monkeypatch, kind, verdict, chosen):
    monkeypatch.setattr(attention, "select", partial(lambda stock, _, *a: stock("triton", *a), attention.select))  # fmt: skip
    monkeypatch.setattr(attention, "verdict", lambda *_: verdict)
    engine = Engine(shared(kind)[0])
    assert engine.route.name == chosen, engine.path
    assert ("no split attention, because it is slow" in engine.path) == bool(verdict)


def test_joined_and_compiled_layers_share_a_graph_between_layers_and_rounds(monkeypatch):
    graphs = []
    compiler = Compiler(lambda graph, _: graphs.append(graph) or graph)
    route = Route("compiled", reference.attend, burst=4, joins=True, compiler=compiler)
    monkeypatch.setattr(attention, "select", lambda *_: reference)
    monkeypatch.setattr(Engine, "_routes", lambda _: iter([route]))
    policy, model = shared("qwen3")
    assert_matches(model, converse(Engine(policy), PROMPTS, 4))
    assert len(graphs) == 1 and not compiler.failure
    assert sum("linear" in str(node.target) for node in graphs[0].graph.nodes if node.op == "call_function") == 4  # fmt: skip


def planted(q, k, v, cache, rows, scoring, fault, stock=triton_split.attend):
    out = stock(q, k, v, cache, rows, scoring._replace(window=8 * (fault == "wrong")))
    if fault == "writes":
        cache.keys[-1] = 0
    return out + 1e-6 * torch.rand(()) * (fault == "vary")


@needs_range
@pytest.mark.parametrize("fault", [None, "wrong", "vary", "writes"])
def test_the_trial_finds_a_planted_fault(monkeypatch, fault):
    monkeypatch.setattr(trial, "_POSITIONS", [(0, 20)])
    monkeypatch.setattr(triton_split, "attend", partial(planted, fault=fault))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    objection = trial.objection(device, "float32", [[2, 1, 16, 0, 0, 5.0, True]])
    assert fault in objection if fault else objection is None


def test_a_trial_runs_once_in_a_child_and_may_crash_or_hang(tmp_path, monkeypatch):
    (tmp_path / "planted_trial.py").write_text(
        "import os, time\n"
        "def act(device, how):\n"
        "    {'crash': lambda: os._exit(9), 'hang': lambda: time.sleep(99)}.get(how, print)()\n"
        "    return os.getpid()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    from planted_trial import act

    assert run_trial(act, CPU, "answer") == run_trial(act, CPU, "answer") != os.getpid()
    with pytest.raises(TrialError, match="exit status 9"):
        run_trial(act, CPU, "crash")
    with pytest.raises(TrialError, match="did not end"):
        run_trial(act, CPU, "hang", seconds=0.2)
    assert len(list(tmp_path.glob("rlkern/trials/*"))) == 1
