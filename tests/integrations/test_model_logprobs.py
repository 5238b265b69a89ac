import copy
import warnings

import peft
import pytest
import torch
from accelerate import cpu_offload
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import rlkern
from benchmarks.architectures import verdict
from tests import oracle, tiny, todays_models
from tests.oracle import Watch
from tests.test_forward import ROWS, alone, build, tokens_run, with_gradients

IDS = torch.tensor([[3, 4, 5, 6, 7, 8], [9, 8, 7, 3, 3, 4]])
pytestmark = pytest.mark.filterwarnings("error:rlkern uses the full logits")


def results(model, scores):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    total = (scores[0] * torch.arange(5)).sum() + scores[1].sum()
    return [*scores[:2], *torch.autograd.grad(total, trained, materialize_grads=True)]


def assert_right(model, *, fused=True):
    expected = oracle.logit_scores(model(input_ids=IDS).logits[:, -6:-1] / 0.7, IDS[:, 1:])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = [rlkern.model_logprobs(model, IDS, entropy=True, temperature=0.7) for _ in range(2)]
    assert sum("full logits" in str(warning.message) for warning in caught) == (not fused)
    torch.testing.assert_close(
        results(model, ours[1]), results(model, expected), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    "kind",
    [
        "gemma2",
        "cohere",
        "granite",
        "phi",
        "recurrent_gemma",
        "modernbert-decoder",
        "mamba",
        "mixtral",
        "roberta",
    ],
)
def test_heads_that_other_libraries_get_wrong(kind):
    assert verdict(kind) in ("packed", "fused")


def test_no_logits_are_made_and_the_model_is_left_as_it_was():
    model = tiny.model(vocab_size=4096)
    before = dict(vars(model.lm_head))
    rlkern.model_logprobs(model, IDS)
    with Watch() as watch, torch.no_grad():
        rlkern.model_logprobs(model, IDS, memory_budget=1)
    assert max(watch.sizes) <= len(IDS) * 4096 * 4  # one position's stand-in
    assert vars(model.lm_head) == before


def lora(**options):
    return peft.LoraConfig(
        init_lora_weights=False, task_type="CAUSAL_LM", **{"target_modules": ["q_proj"]} | options
    )


@pytest.mark.parametrize(
    ("config", "fused"),
    [
        (lora(), True),
        (lora(modules_to_save=["lm_head"]), True),
        (lora(target_modules=["q_proj", "lm_head"]), False),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), True),
    ],
    ids=["lora", "trained copy of the head", "lora on the head", "prompt tuning"],
)
def test_peft(config, fused):
    assert_right(peft.get_peft_model(tiny.model(), config), fused=fused)


class Int8Linear(torch.nn.Linear):
    """Like the quantised layers of bitsandbytes, a Linear whose weight is not its matrix."""

    def forward(self, hidden):
        return hidden @ (self.weight * 0.01).T


def test_quantised_head():
    model, head = tiny.model(), Int8Linear(32, 16, bias=False)
    head.weight = torch.nn.Parameter(torch.randint(-99, 99, (16, 32), dtype=torch.int8), False)
    rlkern.model_logprobs(model, IDS)  # a new head is probed again
    model.lm_head = head
    assert_right(model, fused=False)


def test_a_parameter_after_the_head_is_seen_even_while_it_is_zero():
    model = tiny.model()
    model.late_bias = torch.nn.Parameter(torch.zeros(16))
    model.lm_head.register_forward_hook(lambda module, args, out: out + model.late_bias)
    assert_right(model, fused=False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_and_tied_weights(reentrant):
    model, grads = tiny.model(tie_word_embeddings=True).train(), []
    for _ in range(2):
        model.zero_grad()
        rlkern.model_logprobs(model, IDS).logprobs.sum().backward()
        grads.append([parameter.grad for parameter in model.parameters()])
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(*grads)
    assert_right(model.eval())


def test_a_deep_copy_uses_its_own_weights():
    model = tiny.model()
    rlkern.model_logprobs(model, IDS)
    other = copy.deepcopy(model)
    other.lm_head.weight.data.mul_(3)
    assert_right(other)


def test_offloaded_compiled_and_bf16_models():
    expected = rlkern.model_logprobs(tiny.model(), IDS).logprobs
    for model in (cpu_offload(tiny.model(), "cpu"), torch.compile(tiny.model(), backend="eager")):
        with torch.inference_mode():
            torch.testing.assert_close(rlkern.model_logprobs(model, IDS).logprobs, expected)
    narrow = rlkern.model_logprobs(tiny.model().bfloat16(), IDS).logprobs
    torch.testing.assert_close(narrow, expected, rtol=2**-6, atol=0)


def test_the_auxiliary_loss_of_a_mixture():
    model, grads = tiny.model("mixtral", num_local_experts=4), []
    for out in (
        rlkern.model_logprobs(model, IDS, output_router_logits=True),
        model(IDS, output_router_logits=True),
    ):
        grads.append(
            [
                out.aux_loss,
                *torch.autograd.grad(
                    out.aux_loss, list(model.parameters()), materialize_grads=True
                ),
            ]
        )
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("kind", ["gpt2", "mamba"])
def test_padding_on_either_side_changes_nothing(kind):
    model = tiny.model(kind)
    padded = torch.tensor([[2, 2, 2, 3, 4, 5], [9, 8, 7, 3, 2, 2]])
    ours = rlkern.model_logprobs(model, padded, attention_mask=(padded != 2).long()).logprobs
    first, second = (
        rlkern.model_logprobs(model, row[None]).logprobs[0] for row in (IDS[0, :3], IDS[1, :4])
    )
    zeros = torch.zeros(3)
    torch.testing.assert_close(
        ours, torch.stack([torch.cat([zeros, first]), torch.cat([second, zeros[:2]])])
    )


def test_masks_of_either_width_and_bad_arguments():
    model, mask = tiny.model(), IDS > 5
    expected = rlkern.model_logprobs(model, IDS).logprobs * mask[:, 1:]
    for given in (mask, mask[:, 1:].long()):
        torch.testing.assert_close(rlkern.model_logprobs(model, IDS, mask=given).logprobs, expected)
    for name, value in [
        ("mask", mask[:, 2:]),
        ("attention_mask", IDS),
        ("labels", IDS),
        ("temperature", 0),
    ]:
        with pytest.raises(ValueError, match=name):
            rlkern.model_logprobs(model, IDS, **{name: value})
    with pytest.raises(TypeError, match="causal LM"):
        rlkern.model_logprobs(torch.nn.Linear(2, 2), IDS)


def padded(rows):
    """Prompts padded on the left and completions on the right, as TRL lays them out."""
    left, right = (max(len(row[side]) for row in rows) for side in (0, 1))
    ids = torch.zeros(len(rows), left + right, dtype=torch.long)
    for line, (prompt, completion) in zip(ids, rows, strict=True):
        line[left - len(prompt) : left + len(completion)] = torch.tensor(prompt + completion)
    real = ids > 0
    return ids, {"attention_mask": real.long(), "mask": real & (torch.arange(left + right) >= left)}


def scored(model, rows=ROWS, **options):
    ids, masks = padded(rows)
    return rlkern.model_logprobs(model, ids, **masks, **options).logprobs[masks["mask"][:, 1:]]


def state(model):
    """What a call might leave behind on the modules and their configs."""
    return [
        (
            set(vars(m)),
            m.training,
            dict(m._forward_hooks),
            hasattr(m, "config") and m.config._attn_implementation,
        )
        for m in model.modules()
    ]


@pytest.mark.parametrize("kind", todays_models.MODELS)
def test_todays_models_pack_under_their_own_checkpointing(kind):
    model = build(kind)
    expected = with_gradients(alone(model, ROWS[:2]), model)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    counts, before = tokens_run(model), state(model)
    found = with_gradients(scored(model, ROWS[:2]), model)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert counts[-1] == (2 * 25 if kind in todays_models.PLAIN else 11 + 3 + 13)
    assert state(model) == before


@pytest.mark.parametrize("pack", [False, True])
def test_a_long_rope_row_does_not_depend_on_its_neighbours(pack):
    model = build("phi3")
    torch.testing.assert_close(scored(model, pack=pack), alone(model, ROWS))


def test_one_backward_recomputes_packed_and_plain_passes_and_may_fail():
    model = build("lfm2")
    expected = with_gradients(alone(model, ROWS), model)
    layers = model.model.layers
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer)
    before = state(model)
    both = (scored(model) + scored(model, pack=False) + scored(model)) / 3
    torch.testing.assert_close(with_gradients(both, model), expected, rtol=1e-4, atol=1e-4)
    model.get_input_embeddings().weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        scored(model).sum().backward()
    assert state(model) == before


def test_what_packing_would_change_runs_as_it_is():
    ids, masks = padded(ROWS)
    dropping = tiny.model(attention_dropout=0.5)
    activated = peft.get_peft_model(tiny.model(), lora(alora_invocation_tokens=[5]))
    positions = {"position_ids": 2 * torch.arange(ids.shape[1])[None]}
    for model, inputs, packs in [
        (dropping, {}, True),
        (copy.deepcopy(dropping).train(), {}, False),
        (activated, {}, False),
        (tiny.model(), positions, False),
        (tiny.model(), {"pack": False}, False),
    ]:
        counts = tokens_run(model)
        rlkern.model_logprobs(model, ids, **masks, **inputs)
        assert (counts[-1] < ids.numel()) == packs


def test_the_auxiliary_loss_counts_a_shared_prefix_in_every_row():
    model, (ids, masks) = build("qwen3_moe"), padded(ROWS)
    model.config.output_router_logits = True
    expected = model(ids, attention_mask=masks["attention_mask"]).aux_loss
    counts = tokens_run(model)
    found = rlkern.model_head(model, ids, **masks).aux_loss
    torch.testing.assert_close(with_gradients(found, model), with_gradients(expected, model))
    assert counts[-1] == masks["attention_mask"].sum()


def test_a_batch_with_nothing_to_score_has_zero_gradients():
    model = tiny.model()
    scores = rlkern.model_logprobs(model, IDS, mask=IDS < 0).logprobs
    assert not any(tensor.any() for tensor in with_gradients(scores, model))
    assert rlkern.model_logprobs(model, IDS[:, :1]).logprobs.shape == (2, 0)


@pytest.mark.parametrize("pack", [False, True])
def test_model_head_feeds_the_losses(pack):
    model = tiny.model("gemma2", final_logit_softcapping=0.5, tie_word_embeddings=True)
    (ids, masks), advantages = padded(ROWS[:2]), torch.tensor([1.0, -2.0])
    first, second = (alone(model, [row]).sum() for row in ROWS[:2])
    head = rlkern.model_head(model, ids, pack=pack, **masks)
    grpo = rlkern.grpo_loss(*head, advantages, **head.options).loss
    torch.testing.assert_close(
        torch.autograd.grad(grpo, list(model.parameters())),
        torch.autograd.grad((2 * second - first) / 18, list(model.parameters()), retain_graph=True),
    )
    head = rlkern.model_head(model, ids, pack=pack, **masks)
    dpo = rlkern.dpo_loss(*head, torch.zeros(2), beta=0.1, **head.options).loss
    expected = -torch.nn.functional.logsigmoid(0.1 * (first - second))
    torch.testing.assert_close(with_gradients(dpo, model), with_gradients(expected, model))


def test_model_head_keeps_a_frozen_head_frozen_and_refuses_an_adapted_one():
    head = rlkern.model_head(peft.get_peft_model(tiny.model(), lora()), IDS)
    assert head.hidden.requires_grad and not head.weight.requires_grad
    adapted = peft.get_peft_model(tiny.model(), lora(target_modules=["lm_head"]))
    with pytest.raises(ValueError, match="use model_logprobs"), pytest.warns(UserWarning):
        rlkern.model_head(adapted, IDS)
