"""verl's fused path with rlkern's head, set up as verl's engine does, against the model's logits."""

import copy
from importlib import import_module

import pytest
import torch
import transformers

from tests import tiny
from tests.oracle import assert_near, logit_scores, with_grads

pytest.importorskip("verl")
HEADS = {
    "gemma2": {"final_logit_softcapping": 1.5},
    "granite": {"logits_scaling": 8.0},
    "cohere": {"logit_scale": 0.0625},
    "phi": {},  # a bias
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8},
}


@pytest.fixture
def fuse(monkeypatch):
    from verl.models.transformers.monkey_patch import apply_monkey_patch

    import_module("rlkern.integrations.verl_head")

    def apply(model, backend="torch"):
        monkeypatch.setattr(type(model), "forward", type(model).forward)  # verl patches the class
        options = {"use_fused_kernels": True, "fused_kernels_backend": backend}
        apply_monkey_patch(model, use_remove_padding=False, **options)
        return model

    return apply


@pytest.mark.parametrize("kind", HEADS)
def test_the_head_is_the_models_own(fuse, kind):
    model, ids = tiny.model(kind, **HEADS[kind]), torch.randint(3, 16, (2, 6))
    if model.lm_head.bias is not None:
        model.lm_head.bias.data.normal_()
    logits, head = model(ids).logits.double(), list(model.lm_head.parameters())
    exact = torch.stack(logit_scores(logits / 0.7, ids.roll(-1, 1)))
    truth = [exact, *with_grads(exact.square().sum(), head)]
    # Ranks but the first patch a model with no weights, and a reference is patched after its actor.
    empty = copy.deepcopy(model).to("meta")
    fuse(model), fuse(empty)
    empty.model, empty.lm_head = model.model, model.lm_head
    for patched in (model, empty):
        out = patched(input_ids=ids, temperature=0.7, return_dict=True)
        ours = torch.stack([out.log_probs, out.entropy])
        assert_near([ours, *with_grads(ours.square().sum(), head)], truth)


def test_a_head_that_cannot_be_fused_is_refused_at_the_start(fuse):
    class Rescaled(transformers.LlamaForCausalLM):
        def forward(self, input_ids, **_):
            return (self.lm_head(self.model(input_ids).last_hidden_state / 2),)

    with pytest.raises(ValueError, match=r"changes the hidden states.*use_fused_kernels=False"):
        fuse(Rescaled(tiny.config()))
    with pytest.raises(ValueError, match="impl_backend=torch"):
        fuse(tiny.model("granite", **HEADS["granite"]), "triton")


def test_lora_trains_on_the_body_and_is_refused_on_the_head(fuse):
    import peft

    def adapted(target):
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=[target])
        return peft.get_peft_model(fuse(tiny.model("gemma2", **HEADS["gemma2"])), config)

    ids = torch.randint(3, 16, (2, 6))
    exact = logit_scores(tiny.model("gemma2", **HEADS["gemma2"])(ids).logits, ids.roll(-1, 1))[0]
    assert_near([adapted("q_proj")(input_ids=ids, return_dict=True).log_probs], [exact])
    with pytest.raises(ValueError, match="more than a linear layer"):
        adapted("lm_head")(input_ids=ids, return_dict=True)
