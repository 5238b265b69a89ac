"""`rlkern.patch(sample=True)` against TRL's own `generate`."""

import os

import peft
import pytest
import torch
import transformers

import rlkern
from rlkern.rollout.local import Engine
from rlkern.rollout.slots import Slots
from tests import tiny, todays_models
from tests.integrations.trl_runs import (
    assert_same_logs,
    assert_same_training,
    history,
    trainer,
)

GREEDY = {"generation_kwargs": {"do_sample": False}}
DRAWS = 1500


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("model"), tiny.model(initializer_range=0.2))


def turn(subject, prompts):
    result = subject._generate_single_turn(prompts, None, 1)
    return result[0] if isinstance(result, tuple) else result


def by_place(completions, **_):
    """Gives advantages to rows that are all alike."""
    return [float(row % 3) for row in range(len(completions))]


def p_value(first, second):
    """Pearson's test that two equally long lists of completions have one distribution."""
    kinds = {kind: i for i, kind in enumerate({*map(tuple, first + second)})}
    counts = torch.zeros(2, len(kinds), dtype=torch.float64)
    for side, completions in enumerate((first, second)):
        counts[side] = torch.tensor([kinds[tuple(x)] for x in completions]).bincount(
            None, len(kinds)
        )
    rare = counts.sum(0) < 10
    a, b = torch.cat([counts[:, ~rare], counts[:, rare].sum(1, keepdim=True)], 1)
    statistic = ((a - b) ** 2 / (a + b).clamp(min=1)).sum()
    return torch.special.gammaincc(torch.tensor((len(a) - 1) / 2).double(), statistic / 2).item()


@pytest.mark.parametrize(
    ("kind", "options", "defaults"),
    [
        ("GRPO", {}, {}),
        ("RLOO", {"temperature": 1.5, "top_k": 5, "top_p": 0.8}, {}),
        ("GRPO", {"generation_kwargs": {"suppress_tokens": [3, 8, 9]}}, {"min_p": 0.3}),
    ],
    ids=str,
)
def test_the_distribution_is_generates(model, tmp_path, monkeypatch, kind, options, defaults):
    subject = trainer(kind, model, tmp_path, max_completion_length=2, **options)
    vars(subject.model.generation_config).update(defaults)
    prompts = [[8, 9, 3]] * DRAWS
    expected = turn(subject, prompts)
    rlkern.patch(subject)
    monkeypatch.setattr(transformers.GenerationMixin, "_sample", None)
    assert p_value(turn(subject, prompts), expected) > 1e-3
    subject.generation_config.temperature /= 2  # the test can tell
    assert p_value(turn(subject, prompts), expected) < 1e-3


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "qwen3_moe", "qwen3_5"])
def test_greedy_training_matches_as_the_weights_move(tmp_path, name):
    folder = todays_models.save(name, tmp_path / "model")
    options = GREEDY | {"learning_rate": 0.01, "gradient_checkpointing": True}
    extra = {"peft_config": peft.LoraConfig(target_modules="all-linear")} if name == "qwen3" else {}
    handle, _ = assert_same_training(
        lambda: trainer("GRPO", folder, tmp_path, by_place, extra, **options), sample=True
    )
    assert handle.off["sampler"] is None


def test_the_cache_is_sized_by_what_is_drawn_and_not_by_the_budget(model, tmp_path, monkeypatch):
    subject, sizes = trainer("GRPO", model, tmp_path, max_completion_length=4000), []
    rlkern.patch(subject)
    grow = Slots.grow
    monkeypatch.setattr(Slots, "grow", lambda slots, size: sizes.append(size) or grow(slots, size))
    assert all(completion[-1] == 2 for completion in turn(subject, [[8, 9]] * 16))
    assert 0 < max(sizes) < 16 * 4000 / 3


def test_a_change_of_adapter_reaches_the_engine(model, tmp_path):
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    subject, prompts = (
        trainer("GRPO", model, tmp_path, extra={"peft_config": lora}, **GREEDY),
        [[8, 9], [4]],
    )

    def with_and_without():
        adapted = turn(subject, prompts)
        with subject.model.disable_adapter():
            return adapted, turn(subject, prompts)

    expected = with_and_without()
    handle = rlkern.patch(subject)
    assert with_and_without() == expected and expected[0] != expected[1]
    assert handle.off["sampler"] is None


@pytest.mark.parametrize(
    ("options", "defaults", "named"),
    [
        ({"repetition_penalty": 1.2}, {}, "repetition_penalty=1.2"),
        ({"generation_kwargs": {"min_new_tokens": 3}}, {}, "min_new_tokens=3"),
        ({"generation_kwargs": {"eos_token_id": 5}}, {}, "stop at other tokens"),
        ({"generation_kwargs": {"guidance_scale": 0}}, {}, "guidance_scale=0"),
        ({}, {"no_repeat_ngram_size": 2}, "no_repeat_ngram_size=2"),
    ],
)
def test_other_settings_are_left_to_trl(model, tmp_path, options, defaults, named):
    subject = trainer("GRPO", model, tmp_path, **options)
    vars(subject.model.generation_config).update(defaults)
    torch.manual_seed(0)
    expected = turn(subject, [[8, 9], [4]])
    torch.manual_seed(0)
    assert named in str(rlkern.patch(subject))
    assert turn(subject, [[8, 9], [4]]) == expected


def test_vllm_and_images_stay_with_trl(model, tmp_path):
    subject = trainer("GRPO", model, tmp_path)
    rlkern.patch(subject)
    seen = []
    subject._get_image_inputs = lambda images, ids: seen.append(images) or {}
    subject._generate_single_turn([[8]], [["an image"]], 1)
    assert seen == [[["an image"]]]
    subject = trainer("GRPO", model, tmp_path)
    subject.use_vllm = True
    assert "no sampler, because use_vllm is set" in str(rlkern.patch(subject))


def test_a_tool_loop_matches_and_is_one_round(model, tmp_path, monkeypatch):
    def look_up() -> str:
        return "sun"

    def parse(tokenizer, ids, **_):
        """The tiny model calls the tool whenever it ends its turn."""
        call = {"type": "function", "function": {"name": "look_up", "arguments": {}}}
        calls = {"tool_calls": [call]} if ids[-1] in (2, end) else {}
        return {"role": "assistant", "content": tokenizer.decode(ids), **calls}

    def generated(subject):
        subject.tools, subject._sync_tool_dicts = [look_up], [{"look_up": look_up}] * 4
        subject._async_tool_dicts = [{}] * 4
        subject._tokenizer.response_template = {}
        subject._get_tool_suffix_ids = lambda messages: [14, 12]
        subject._tokenize_prompts = lambda prompts: ([[8, 9], [4], [5, 6, 7], [8, 9]], None)
        return subject._generate([[{"role": "user", "content": "a"}]] * 4)[:4]

    monkeypatch.setattr("trl.trainer.grpo_trainer.parse_response", parse)
    subject = trainer("GRPO", model, tmp_path, max_completion_length=24, **GREEDY)
    end = turn(subject, [[8, 9]])[0][2]
    subject.eos_token_ids = subject.generation_config.eos_token_id = [2, end]
    expected, rounds, loaded = generated(subject), [], Engine.loaded
    rlkern.patch(subject)
    monkeypatch.setattr(Engine, "loaded", lambda engine: rounds.append(1) or loaded(engine))
    monkeypatch.setattr(transformers.GenerationMixin, "_sample", None)
    assert generated(subject) == expected and len(rounds) == 1
    assert any(0 in mask[:-1] and mask[-1] for mask in expected[2])


def test_a_resumed_run_repeats_the_whole_one(model, tmp_path):
    def run(folder, checkpoint=None):
        options = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
        subject = trainer("GRPO", model, folder, max_steps=4, **options)
        assert rlkern.patch(subject).off["sampler"] is None
        subject.train(resume_from_checkpoint=checkpoint)
        return subject

    whole = run(tmp_path / "whole")
    resumed = run(tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-2"))
    assert_same_logs(history(resumed)[2:], history(whole)[2:])
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole" / "checkpoint-4")
    torch.testing.assert_close(saved.state_dict(), whole.model.state_dict())
    assert saved.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("base", [None, torch.float32, torch.bfloat16], ids=str)
def test_mixed_precision_trains_with_everything_on(model, tmp_path, monkeypatch, base):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the config sets accelerate's precision
    options = {"bf16": True, "beta": 0, "cast_lm_head_to_fp32": not base}
    if base:  # LoRA
        lora = peft.LoraConfig(task_type="CAUSAL_LM")
        options |= {"extra": {"peft_config": lora}, "model_init_kwargs": {"dtype": base}}
    handle = rlkern.patch(subject := trainer("GRPO", model, tmp_path, **options))
    subject.train()
    assert not any(handle.off.values()) and history(subject)[0]["grad_norm"] > 0


def test_qlora_matches(tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = tiny.saved(tmp_path / "model", tiny.model(hidden_size=64, intermediate_size=64))

    def make():
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=four_bits
        )
        adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
        subject = trainer(
            "GRPO", adapted, tmp_path, by_place, gradient_checkpointing=True, **GREEDY
        )
        for weight in adapted.parameters():  # TRL made them bf16, which would hide a small fault
            weight.data = weight.data.float() if weight.requires_grad else weight.data
        return subject

    handle, _ = assert_same_training(make, sample=True)
    assert handle.off["packing"] is None and handle.off["sampler"] is None
