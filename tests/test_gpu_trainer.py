"""The trainer's GPU paths: flash attention, the paged cache in CUDA graphs, and bf16 replicas."""

from functools import partial

import pytest
import torch

from rlkern.kernels.packed_attention import selection
from rlkern.models.policy import Policy
from rlkern.models.tuning import Tuning
from rlkern.models.weights import whole
from rlkern.rollout.env import Env
from rlkern.rollout.local import Engine
from tests import tiny
from tests.oracle import error
from tests.test_forward import ROWS, build, with_gradients
from tests.test_policy import (
    ARCHITECTURES,
    PROMPTS,
    Chatty,
    alone,
    logprobs,
    play,
    trajectories,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
KINDS = ["llama", "gpt2", "qwen3", "qwen3_moe", "gemma2"]


def models(kind, **tuning):
    own, plain = (tiny.model(kind, **ARCHITECTURES[kind][0]) for _ in range(2))
    return Policy(own, tiny.tokenizer(), torch.device("cuda"), Tuning(**tuning)), plain.cuda()


@pytest.mark.parametrize("window", [False, True])
@pytest.mark.parametrize("shape", [(16, 8, 128), (9, 3, 64), (4, 1, 256)])
@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.bfloat16, "flash"), (torch.float32, "efficient")]
)
def test_the_attention_kernel_passes_its_check(caplog, dtype, name, shape, window):
    """`select` compares each kernel with matmul and softmax, forward and backward."""
    caplog.set_level("INFO", selection.__name__)
    kernel = selection.select.__wrapped__(torch.device("cuda"), dtype, shape, window)
    assert name in kernel.name, caplog.text


@pytest.mark.parametrize("compile", [False, True])
def test_the_sampler_takes_its_fastest_route(compile):
    model = tiny.model("qwen3", num_key_value_heads=1, head_dim=128)
    policy = Policy(model, tiny.tokenizer(), torch.device("cuda"), Tuning(compile=compile))
    route = "split attention in bursts" + " and compiled layers" * compile
    assert Engine(policy).path == f"rlkern's engine, with {route}"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_packed_gradients_are_as_exact_as_plain_autocast(kind, checkpointing):
    (policy, plain), rows = models(kind, gradient_checkpointing=checkpointing), trajectories()

    def flat(values, model):
        return torch.cat([grad.flatten() for grad in with_gradients(values, model)[1:]])

    exact = flat(alone(plain, rows), plain)
    with policy.autocast():
        ours, theirs = logprobs(policy, rows), alone(plain, rows)
    assert error(flat(ours, policy.model), exact) <= 2 * error(flat(theirs, plain), exact)


@pytest.mark.parametrize(
    ("kind", "tuning"), [*((kind, {}) for kind in KINDS), ("qwen3", {"lora_rank": 4})]
)
def test_graphed_sampling_follows_the_weights(kind, tuning):
    policy, _ = models(kind, **tuning)
    engine, prompts = Engine(policy), PROMPTS * 30  # enough rows for the graph to shrink twice
    for _ in range(2):
        envs = [(Chatty if i % 3 else Env)({}) for i in range(len(prompts))]
        found = play(policy, engine, envs, prompts, 24, max_turns=2)
        recorded = torch.tensor([value for own in found for value in own.logprobs], device="cuda")
        with torch.no_grad():
            assert (recorded - logprobs(policy, found)).abs().mean() < 0.02  # against fp32
            for parameter in policy.trainable().values():
                parameter.add_(0.05 * torch.randn_like(parameter))
    assert engine.graphs.latest is not None or kind not in ("llama", "qwen3")


def test_a_reference_starts_at_the_policy():
    (policy, _), rows = models("qwen3"), trajectories()
    with policy.autocast():
        assert torch.equal(logprobs(policy, rows), logprobs(policy.frozen(), rows))


@pytest.mark.parametrize("rank", [0, 4])
def test_fsdp_with_16_bit_layers(rank, tmp_path):
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        grads = []
        for fsdp in (False, True):
            model = tiny.model("qwen3").to(torch.bfloat16 if rank else torch.float32)
            policy = Policy(
                model, tiny.tokenizer(), torch.device("cuda", 0), Tuning(rank, fsdp=fsdp)
            )
            with policy.autocast():
                loss = policy.root(partial(logprobs, policy, trajectories())).sum()
            loss.backward()
            grads.append(torch.cat([whole(p.grad).flatten() for p in policy.trainable().values()]))
            policy.save(policy.host_weights(True), tmp_path / str(fsdp))
        assert error(*grads) < 2**-5
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("kind", "compiled"),
    [
        *((kind, False) for kind in ("gemma3", "gpt_oss", "llama4", "qwen3_5")),
        pytest.param("qwen3", True, id="compiled"),
    ],
)
def test_todays_layers_run_packed_with_flash_attention(kind, compiled):
    policy = Policy(build(kind), tiny.tokenizer(), torch.device("cuda"), Tuning(compile=compiled))
    assert "flash" in policy.path and policy.packed.compiled == compiled, policy.path
    plain = build(kind).cuda()

    def flat(values, model):
        return torch.cat([grad.flatten() for grad in with_gradients(values, model)[1:]])

    exact = flat(alone(plain, ROWS), plain)
    with policy.autocast():
        ours, theirs = logprobs(policy, ROWS), alone(plain, ROWS)
    assert error(flat(ours, policy.model), exact) <= 2 * error(flat(theirs, plain), exact)
