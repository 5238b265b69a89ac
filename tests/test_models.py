"""Today's models load, train and come back as they were; and a user's model stays ordinary."""

import copy
import json
import pickle
from functools import cache

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rlkern.models.policy import Policy
from rlkern.models.tuning import Tuning
from rlkern.options import InputError
from rlkern.rollout.sampler import Request, Sampling, generate, make_sampler
from tests import tiny, todays_models
from tests.model_steps import IDS, logits, step
from tests.ranks import on_two_ranks

CPU, FULL, LORA = torch.device("cpu"), Tuning(), Tuning(lora_rank=2)
both_tunings = pytest.mark.parametrize("tuning", [FULL, LORA], ids=["full", "lora"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: todays_models.save(name, tmp_path_factory.mktemp(name)))


def reloaded(folder, **options):
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, name).from_pretrained(folder, **options)


def tensors(folder):
    return load_file(f"{folder}/model.safetensors")


def save(policy, folder, *dtype):
    policy.save(policy.host_weights(True), folder, *dtype)
    return folder


def in_bf16(model):
    """As from_pretrained gives it: `model.bfloat16()` would also round RoPE's frequencies."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def plain_logits(model):
    return model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@both_tunings
@pytest.mark.parametrize("name", todays_models.MODELS)
def test_a_model_trains_and_comes_back_as_it_was(name, tuning, checkpoint, tmp_path):
    source = checkpoint(name)
    policy, original = Policy.load(source, CPU, tuning), reloaded(source)
    assert_same(logits(policy), plain_logits(original))
    assert step(policy) > step(policy)
    trained = logits(policy)

    engine, prompt = make_sampler(None, policy, None), IDS[:9]
    with engine.loaded():
        (sampled,) = generate(engine, [Request(prompt, 3, 0)], Sampling())
    scored = logits(policy, prompt + sampled.tokens)[len(prompt) - 1 : -1].log_softmax(1)
    assert_same(torch.tensor(sampled.logprobs), scored[range(len(scored)), sampled.tokens])

    model = reloaded(save(policy, tmp_path))
    assert type(model) is type(original)
    assert_same(plain_logits(model), trained)
    before, after = tensors(source), tensors(tmp_path)
    assert before.keys() == after.keys()
    if name in todays_models.MULTIMODAL:
        assert (tmp_path / "preprocessor_config.json").read_text() == "{}"
        towers = [key for key in before if "vis" in key or "projector" in key]
        assert towers and all(torch.equal(before[key], after[key]) for key in towers)
        assert not any("vis" in key for key, _ in policy.model.named_parameters())
    if tuning.lora_rank:
        adapted = peft.PeftModel.from_pretrained(original, tmp_path / "adapter")
        assert_same(plain_logits(adapted), trained)
        adapters = [key for key, _ in adapted.named_parameters() if "lora_" in key]
        assert len(adapters) == len(policy.trainable())


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "qwen3_5"])
def test_a_runs_checkpoints_name_weights_as_the_auto_class_does(name, checkpoint):
    policy = Policy.load(checkpoint(name), CPU)
    auto = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name))
    weights = dict(auto.named_parameters())
    assert all(torch.equal(weights[key], weight) for key, weight in policy.trainable().items())
    assert policy.fingerprint == Policy(auto, tiny.tokenizer()).fingerprint


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3"])
def test_an_adapter_folder_goes_on_training(name, checkpoint, tmp_path):
    first = Policy.load(checkpoint(name), CPU, LORA)
    step(first)
    adapter = save(first, tmp_path / "first") / "adapter"
    policy = Policy.load(adapter, CPU)
    assert policy.tuning.lora_rank == 2
    assert policy.trainable().keys() == first.trainable().keys()
    assert_same(logits(policy), logits(first))
    assert step(policy) > step(policy)
    folder = save(policy, tmp_path / "second")
    again = peft.PeftModel.from_pretrained(reloaded(checkpoint(name)), folder / "adapter")
    assert_same(plain_logits(again), logits(policy))
    assert_same(plain_logits(reloaded(folder)), logits(policy))
    with pytest.raises(InputError, match=r"has an adapter already \(rank 2"):
        Policy.load(adapter, CPU, Tuning(lora_rank=4))


def test_an_adapter_is_applied_or_refused(checkpoint, tmp_path):
    text_only = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("qwen3_5"))
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(text_only, config)
    adapted.save_pretrained(tmp_path)
    assert_same(logits(Policy.load(tmp_path, CPU)), plain_logits(adapted))
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=checkpoint("gemma3"))
    with pytest.raises(InputError, match="does not fit its base model"):
        Policy.load(tmp_path, CPU)


def test_lora_targets_name_layers_or_experts(checkpoint, tmp_path):
    tuning = Tuning(lora_rank=2, lora_targets=("q_proj", "gate_up_proj"))
    policy = Policy.load(checkpoint("gpt_oss"), CPU, tuning)
    assert {key.split(".lora_")[0].rpartition(".")[2] for key in policy.trainable()} == {
        "q_proj",
        "experts",
    }
    assert step(policy) > step(policy)
    assert_same(plain_logits(reloaded(save(policy, tmp_path))), logits(policy))
    for wrong in ("q_prj", "lm_head", "embed_tokens"):
        with pytest.raises(InputError, match=f"cannot target '{wrong}'.*it has .*q_proj"):
            Policy.load(
                checkpoint("qwen3"), CPU, Tuning(lora_rank=2, lora_targets=("v_proj", wrong))
            )


@pytest.mark.parametrize(
    "settings",
    [{"quant_method": "bitsandbytes", "load_in_4bit": True}, {"quant_method": "awq"}, {"bits": 4}],
)
def test_a_4_bit_checkpoint_is_refused_before_its_weights_are_read(settings, tmp_path):
    tiny.config(quantization_config=settings).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"^.* is quantised .*unquantised model.*$"):
        Policy.load(tmp_path, CPU)


def test_a_missing_folder_or_another_kind_of_model_gets_one_line(tmp_path):
    transformers.T5Config(vocab_size=len(tiny.WORDS)).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    for folder, cause in [(tmp_path / "typo", "no such folder"), (tmp_path, "T5Config")]:
        with pytest.raises(InputError, match=rf"^cannot load the model .*{cause}.*$"):
            Policy.load(folder, CPU)


def as_mxfp4(key, weight):
    """Random 4-bit codes in place of the experts' weights, and the values that they stand for."""
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {key: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    stored = {
        f"{key}_blocks": codes[..., ::2] | codes[..., 1::2] << 4,
        f"{key}_scales": torch.full(codes.shape[:-1], 127 - 5, dtype=torch.uint8),
    }
    return stored, (torch.cat([sizes, -sizes])[codes.long()] / 2**5).flatten(2).mT


def as_fp8(key, weight):
    if not key.endswith("_proj.weight"):
        return {key: weight}, weight
    stored, scales = (weight * 8).to(torch.float8_e4m3fn), [size // 16 for size in weight.shape]
    return {key: stored, f"{key}_scale_inv": torch.full(scales, 1 / 8)}, stored.float() / 8


@pytest.mark.parametrize(
    ("name", "quantise", "settings"),
    [
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}),
        ("qwen3", as_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
    ],
    ids=["mxfp4", "fp8"],
)
def test_a_model_published_in_mxfp4_or_fp8_trains_as_plain_weights(
    name, quantise, settings, tmp_path
):
    source, stored, values = tmp_path / "source", {}, {}
    for key, weight in tensors(todays_models.save(name, source)).items():
        parts, values[key] = quantise(key, weight)
        stored |= parts
    save_file(stored, source / "model.safetensors")
    edit_json(source / "config.json", quantization_config=settings)
    policy = Policy.load(source, CPU)
    torch.testing.assert_close(tensors(save(policy, tmp_path / "out")), values, rtol=0, atol=0)
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    assert step(policy) > step(policy)


def test_more_tokens_than_embeddings_are_refused_before_the_weights_are_read(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    tiny.config().save_pretrained(tmp_path)
    for model in (tmp_path, tiny.model()):
        with pytest.raises(InputError, match=r"has 17 tokens, but .* only 16 embeddings"):
            Policy.load(model, CPU, tokenizer=None if model is tmp_path else tokenizer)


def test_an_image_token_needs_no_embedding(tmp_path):
    """As in Gemma 3 1B."""
    folder = tiny.saved(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", extra_special_tokens={"image_token": "<image>"})
    assert len(Policy.load(folder, CPU).tokenizer) == len(tiny.WORDS) + 1


def test_a_generation_config_that_transformers_will_not_save_is_kept(tmp_path):
    source = tiny.saved(tmp_path / "source")
    edit_json(tmp_path / "source" / "generation_config.json", temperature=0.6, do_sample=False)
    policy = Policy.load(source, CPU)
    kept = transformers.GenerationConfig.from_pretrained(save(policy, tmp_path / "out"))
    assert (kept.temperature, kept.do_sample, kept.eos_token_id) == (0.6, False, 2)


def test_weights_that_transformers_skips_are_kept(tmp_path):
    source, key = todays_models.save("qwen3_5", tmp_path / "source"), "mtp.fc.weight"
    stored = tensors(source) | {key: torch.randn(4, 4)}
    save_file(stored, f"{source}/model.safetensors")
    torch.testing.assert_close(tensors(save(Policy.load(source, CPU), tmp_path / "out")), stored)


@pytest.mark.parametrize(
    ("asked", "dtype"),
    [("float32", torch.float32), ("float16", torch.float16), ("auto", torch.bfloat16)],
)
@both_tunings
def test_the_saved_dtype_is_the_one_asked_for(asked, dtype, tuning, tmp_path):
    source = tiny.saved(tmp_path / "source", todays_models.build("gemma3").bfloat16())
    policy = Policy.load(source, CPU, tuning)
    step(policy)
    before, wide = logits(policy), tensors(save(policy, tmp_path / "wide"))
    saved = tensors(save(policy, tmp_path / "out", asked))
    torch.testing.assert_close(
        saved, {key: weight.to(dtype) for key, weight in wide.items()}, rtol=0, atol=0
    )
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert config.dtype == config.text_config.dtype == dtype
    assert torch.equal(logits(policy), before)


@both_tunings
@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_a_loaded_model_is_trained_in_place_and_stays_ordinary(name, tuning, tmp_path):
    model = in_bf16(todays_models.build(name)).train()
    model.set_attn_implementation("eager")
    frozen = model.get_decoder().layers[0].requires_grad_(False)
    kept, keys = copy.deepcopy(frozen).float().state_dict(), list(model.state_dict())
    flags = [weight.requires_grad for weight in model.parameters()]
    for _ in range(2):
        before = plain_logits(copy.deepcopy(model).float())
        policy = Policy.load(model, CPU, tuning, tokenizer=tiny.tokenizer())
        assert_same(logits(policy), before)
        assert {weight.dtype for weight in policy.trainable().values()} == {torch.float32}
        assert step(policy) > step(policy)
        trained = logits(policy)
        policy.close()
        policy.close()
        assert_same(plain_logits(model), trained)
    torch.testing.assert_close(frozen.state_dict(), kept, rtol=0, atol=0)
    assert list(model.state_dict()) == keys
    assert [weight.requires_grad for weight in model.parameters()] == flags
    assert model.training and model.config.get_text_config()._attn_implementation == "eager"
    assert b"rlkern" not in pickle.dumps(model)
    assert model.generate(torch.tensor([IDS]), min_new_tokens=2, max_new_tokens=2).shape == (
        1,
        len(IDS) + 2,
    )
    model.save_pretrained(tmp_path)
    assert_same(plain_logits(reloaded(tmp_path)), trained)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True},
        {"use_rslora": True, "lora_dropout": 0.5},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=["plain", "dora", "rslora", "trained-head"],
)
def test_a_peft_model_keeps_its_adapter(settings, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **settings)
    model = peft.get_peft_model(in_bf16(tiny.model()), config)
    policy = Policy.load(model, CPU, tokenizer=tiny.tokenizer())
    assert step(policy) > step(policy)
    trained = logits(policy)
    assert_same(plain_logits(reloaded(save(policy, tmp_path))), trained)
    policy.close()
    assert_same(plain_logits(model.eval()), trained)
    with model.disable_adapter():
        assert_same(plain_logits(model), plain_logits(in_bf16(tiny.model()).float()))


def test_where_bf16_computes_lora_leaves_the_base_in_16_bits_until_it_is_merged(
    monkeypatch, tmp_path
):
    monkeypatch.setattr("rlkern.models.policy.compute_dtype", lambda device: torch.bfloat16)
    source = tiny.saved(tmp_path / "source", in_bf16(tiny.model()))
    model = reloaded(source)
    for given, tuning, frozen in [
        (source, FULL, set()),
        (source, LORA, {torch.bfloat16}),
        (model, LORA, {torch.bfloat16}),
    ]:
        policy = Policy.load(given, CPU, tuning)
        assert {weight.dtype for weight in policy.trainable().values()} == {torch.float32}
        assert {
            weight.dtype for weight in policy.model.parameters() if not weight.requires_grad
        } == frozen
    with policy.autocast():
        assert step(policy) > step(policy)
    folder = save(policy, tmp_path / "out")
    policy.close()
    torch.testing.assert_close(model.state_dict(), tensors(folder), rtol=0, atol=0)


def test_an_adapter_names_its_base_only_if_it_was_trained_on_that(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    model, bases = reloaded(tiny.saved("source")), []
    for _ in range(2):
        policy = Policy.load(model, CPU, LORA)
        adapter = save(policy, tmp_path / "out") / "adapter"
        bases.append(peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path)
        policy.close()
    assert bases == [str(tmp_path / "source"), ""]
    with pytest.raises(InputError, match="names no base_model_name_or_path"):
        Policy.load(adapter, CPU)


def test_a_loaded_model_gets_its_weights_back_from_two_ranks(tmp_path):
    assert "same weights" in on_two_ranks("-m", "tests.models_on_ranks", tmp_path, "gemma4")


def test_a_loaded_model_that_cannot_train_is_refused():
    injected = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2)).get_base_model()
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model, cause in [
        (torch.nn.Linear(2, 2), "must be a name, a transformers model or a PeftModel"),
        (tiny.model().requires_grad_(False), "every weight of the model is frozen"),
        (tiny.model().to("meta"), "offloaded"),
        (injected, "pass them as a peft.PeftModel"),
        (peft.get_peft_model(tiny.model(), prompt), "changes the prompt"),
    ]:
        with pytest.raises(InputError, match=cause):
            Policy.load(model, CPU, tokenizer=tiny.tokenizer())
    with pytest.raises(InputError, match="needs its tokenizer"):
        Policy.load(tiny.model(), CPU)


def test_describe_counts_the_whole_model_and_what_is_trained(checkpoint):
    policy, total = (
        Policy.load(checkpoint("gemma3"), CPU, LORA),
        reloaded(checkpoint("gemma3")).num_parameters(),
    )
    adapters = sum(weight.numel() for weight in policy.trainable().values())
    line = policy.describe()
    assert line.startswith(f"Gemma3ForConditionalGeneration, {total + adapters:,} parameters")
    assert line.endswith(f"{adapters:,} trained (LoRA rank 2), computing in float32")
