"""Compiled layers, and the counts of graphs, launches and saved bytes in a training pass."""

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from benchmarks.launches import CountingBackend, count_launches, saved_bytes
from rlkern.models import policy as policies
from rlkern.models.batching import default_budget
from rlkern.models.compiling import Compiler, repays
from rlkern.models.policy import Policy
from rlkern.models.tuning import Tuning
from tests import tiny
from tests.test_forward import ROWS, Row, alone, logprobs, with_gradients, words

# A 32nd of Qwen3-0.6B's widths.
SIZES = {"num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 96}


def policy_with(monkeypatch, backend, tuning, *, layers=2, dtype=torch.float32, autocast=False):
    monkeypatch.setattr(policies, "Compiler", lambda: Compiler(backend))
    if autocast:
        monkeypatch.setattr(policies, "compute_dtype", lambda device: torch.bfloat16)
    model = tiny.model("qwen3", num_hidden_layers=layers, **SIZES).to(dtype)
    return Policy(model, tiny.tokenizer(), None, tuning)


def forward(policy, rows=ROWS):
    with policy.autocast():
        return policy.head_input(rows).hidden.float().sum()


def test_inductor_gives_the_models_results_for_any_lengths(monkeypatch):
    policy = policy_with(monkeypatch, "inductor", Tuning(compile=True))
    model = tiny.model("qwen3", **SIZES)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, policy.checkpointing in [(ROWS, False), (ROWS[1:2], False), (ROWS[:3], True)]:
            with policy.autocast():
                found = logprobs(policy, rows)
            torch.testing.assert_close(
                with_gradients(found, policy.model),
                with_gradients(alone(model, rows), model),
                rtol=1e-4,
                atol=1e-4,
            )
    assert policy.path.endswith("; compiled")


def test_one_graph_serves_28_layers_with_few_launches_and_saved_bytes(monkeypatch):
    backend = CountingBackend()
    policy = policy_with(monkeypatch, backend, Tuning(compile=True), layers=28, autocast=True)

    def step():
        policy.model.zero_grad()
        forward(policy).backward()

    assert count_launches(step).total() <= 2050
    compiled = saved_bytes(lambda: forward(policy, ROWS[:3]), policy.model)
    assert backend.graphs == 1
    reference = policy.frozen()
    with torch.no_grad(), policy.autocast():
        for rows in (ROWS, ROWS[:1]):
            reference.head_input(rows)
    assert backend.graphs == 2
    policy.packed.compiled = False
    assert compiled <= 0.85 * saved_bytes(lambda: forward(policy, ROWS[:3]), policy.model)


def test_saved_bytes_leave_out_gathered_keys_and_fall_with_checkpointing(monkeypatch):
    policy = policy_with(
        monkeypatch, None, Tuning(lora_rank=2), dtype=torch.bfloat16, autocast=True
    )

    def saved(rows):
        return saved_bytes(lambda: forward(policy, rows), policy.model)

    group = [Row(words(200, 0), (3 + i, 4)) for i in range(8)]
    assert saved(group) <= 1.1 * saved(group[:1])
    whole = saved(group)
    list(policy.micro_batches([], 100))
    assert saved(group) <= 0.1 * whole


def test_norms_keep_16_bits_under_autocast(monkeypatch):
    for dtype in (torch.bfloat16, torch.float32):
        policy = policy_with(monkeypatch, None, Tuning(), dtype=dtype, autocast=True)
        with policy.autocast():
            assert policy.model.model.norm(torch.ones(32, dtype=dtype)).dtype == torch.bfloat16


def test_a_checkpoint_around_a_compiled_layer_recomputes_it_as_it_ran(monkeypatch):
    policy = policy_with(monkeypatch, "eager", Tuning(compile=True))
    model, layers = tiny.model("qwen3", **SIZES), policy.model.model.layers
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer)
    two_passes = (logprobs(policy, ROWS) + logprobs(policy, ROWS)) / 2
    found, expected = (
        with_gradients(two_passes, policy.model),
        with_gradients(alone(model, ROWS), model),
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert policy.packed.compiled


def broken(graph, inputs):
    raise RuntimeError("no compiler")


def wrong(graph, inputs):
    return lambda *args: [1.5 * output for output in graph(*args)]


@pytest.mark.filterwarnings("ignore:rlkern stops compiling")
@pytest.mark.parametrize(("backend", "reason"), [(broken, "no compiler"), (wrong, "of eager ones")])
def test_a_compiler_that_fails_its_check_is_not_used(monkeypatch, backend, reason):
    policy = policy_with(monkeypatch, backend, Tuning(compile=True))
    assert "not compiled" in policy.path and reason in policy.path
    assert all(weight.grad is None for weight in policy.model.parameters())
    torch.testing.assert_close(logprobs(policy, ROWS), alone(tiny.model("qwen3", **SIZES), ROWS))


def test_only_a_long_run_compiles_unasked(monkeypatch):
    automatic, never = (policy_with(monkeypatch, "eager", Tuning(compile=c)) for c in (None, False))
    assert not automatic.plan_run(10**6) and "too short" in automatic.path
    assert not never.plan_run(10**12) and "turned off" in never.path
    assert automatic.plan_run(10**12) and automatic.replica().packed.compiled


def test_qwen3_4b_with_lora_checkpoints_16k_tokens_on_an_h100():
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    config = transformers.AutoConfig.for_model("qwen3", num_key_value_heads=8, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    assert 2048 < default_budget(model.requires_grad_(False), 80 << 30) < 16000
    assert repays(model, torch.device("cuda"), 10**7)
