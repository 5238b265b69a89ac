"""The packed pass inside verl's FSDP engine, against each sequence run alone."""

import copy
from importlib import import_module

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from tests import tiny
from tests.oracle import logit_scores

pytest.importorskip("verl")
PROMPT = [3, 4, 5, 6, 7, 8]
ROWS = [[*PROMPT, 9, 10, 11], [8, 9], [*PROMPT, 12], [*PROMPT, 9, 13, 14, 15]]
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8},
}


@pytest.fixture
def engine_of(monkeypatch):
    from verl.models.transformers import dense_common
    from verl.models.transformers.monkey_patch import apply_monkey_patch
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

    plugin = import_module("rlkern.integrations.verl_packed")
    monkeypatch.setattr(dense_common, "forward_base_model", plugin._body)

    def build(model):
        monkeypatch.setattr(type(model), "forward", type(model).forward)  # verl patches the class
        options = {"use_fused_kernels": True, "fused_kernels_backend": "torch"}
        apply_monkey_patch(model, use_remove_padding=False, **options)
        engine = object.__new__(FSDPEngineWithLMHead)  # its constructor needs a GPU
        vars(engine).update(module=model, use_ulysses_sp=False, pad_to_length=False)
        return engine

    yield build
    monkeypatch.undo()
    dense_common.forward_base_model = plugin._verl_body  # for the other tests


def scores_of(engine, remove_padding):
    from verl.utils import tensordict_utils

    def nested(rows):
        return torch.nested.as_nested_tensor(list(map(torch.tensor, rows)), layout=torch.jagged)

    tensors = {"input_ids": nested(ROWS), "position_ids": nested([range(len(x)) for x in ROWS])}
    settings = {"temperature": 0.7, "use_fused_kernels": True, "calculate_entropy": True}
    batch = tensordict_utils.get_tensordict(
        tensors, settings | {"use_remove_padding": remove_padding}
    )
    inputs, extra = engine.prepare_model_inputs(batch)
    output = engine.prepare_model_outputs(
        engine.module(**inputs, use_cache=False), extra, batch, None
    )
    rows = zip(output["log_probs"].unbind(), output["entropy"].unbind(), strict=True)
    return torch.cat([torch.stack(row)[:, :-1] for row in rows], 1)


def exact_scores(model):
    rows = [torch.tensor([row]) for row in ROWS]
    pairs = [logit_scores(model(ids).logits[:, :-1] / 0.7, ids[:, 1:]) for ids in rows]
    return torch.cat([torch.cat(pair) for pair in pairs], 1).float()


def assert_matches(model, engine_of, remove_padding=True, prepare=lambda model: None):
    """Returns the number of tokens that the model ran."""
    expected, sizes = exact_scores(alone := copy.deepcopy(model)), []
    expected.square().sum().backward()
    engine = engine_of(model)
    prepare(model)
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: sizes.append(out.shape))
    (found := scores_of(engine, remove_padding)).square().sum().backward()
    torch.testing.assert_close(found, expected)
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        grad = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
        assert (grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm() + 1e-6
    return sizes[-1][:2].numel()


@pytest.mark.parametrize("remove_padding", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_a_shared_prompt_runs_once(engine_of, kind, remove_padding):
    model = tiny.model(kind, **MODELS[kind]).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert assert_matches(model, engine_of, remove_padding) == 15


def test_under_verls_fsdp2(engine_of, tmp_path, monkeypatch):
    from verl.utils.fsdp_utils import apply_fsdp2

    def shard(model):
        apply_fsdp2(model, {"mesh": init_device_mesh("cpu", (1,))}, {})

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = tiny.model(tie_word_embeddings=True).train()
        assert assert_matches(model, engine_of, prepare=shard) == 15
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_with_dropout_keeps_verls_pass(engine_of):
    engine = engine_of(tiny.model(attention_dropout=0.1).train())
    with pytest.warns(UserWarning, match="does not pack this model.*dropout"):
        assert scores_of(engine, True).isfinite().all()
