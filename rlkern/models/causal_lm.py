"""Gets the language model to train, from a name or from the user, and refuses what cannot train."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import find_adapter_config_file

from rlkern.models.loading import checkpoint_file, loading_errors, pretrained, pretrained_model
from rlkern.models.lora import load_adapter, unwrap
from rlkern.models.saving import Origin
from rlkern.models.text_model import is_multimodal
from rlkern.options import InputError

# The formats in which some models are published, such as gpt-oss and Ministral 3. They widen
# exactly, so such a checkpoint trains as its plain form would.
_WIDENED = {"mxfp4": transformers.Mxfp4Config, "fp8": transformers.FineGrainedFP8Config}
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def _quantization(config: Any) -> str | None:
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            settings = settings if isinstance(settings, dict) else settings.to_dict()
            method = settings.get("quant_method", "an unnamed method")
            return getattr(method, "value", method)
    return None


def _quantized(name: str, method: str) -> InputError:
    return InputError(
        f"{name} is quantised ({method}), and rlkern's trainer needs plain weights: use the "
        "unquantised model, or TRL with rlkern.patch"
    )


def _check_vocabulary(name: str, tokenizer: Any, config: Any, embeddings: int | None) -> None:
    # Gemma 3 1B has a token for images and no embedding for it. Text never holds that token.
    unused = {getattr(part, key, None) for part in (tokenizer, config) for key in _PLACEHOLDERS}
    tokens = 1 + max(set(tokenizer.get_vocab().values()) - unused, default=0)
    if embeddings and tokens > embeddings:
        raise InputError(
            f"the tokeniser has {tokens:,} tokens, but {name} has only {embeddings:,} embeddings: "
            "use the model's own tokeniser, or call resize_token_embeddings on the model"
        )


def _tokenizer(given: Any, name: str, origin: Origin) -> Any:
    if given is None and not name:
        raise InputError("a model that was not loaded from a checkpoint needs its tokenizer")
    if given is None or isinstance(given, str | Path):
        given = pretrained(AutoTokenizer, str(given or name))
    elif isinstance(given, transformers.ProcessorMixin):
        given.tokenizer.chat_template = given.tokenizer.chat_template or given.chat_template
        given = given.tokenizer
    if not given.chat_template and "chat_template.json" in origin.files:  # the processor's
        given.chat_template = json.loads(origin.files["chat_template.json"])["chat_template"]
    return given


def _class_of(config: Any) -> Any:
    """The checkpoint's own class. The auto class may give only a multimodal model's text part."""
    named = getattr(transformers, (config.architectures or [""])[0], None)
    multimodal = is_multimodal(config) and not config.is_encoder_decoder
    generates = isinstance(named, type) and issubclass(named, transformers.GenerationMixin)
    fits = generates and isinstance(config, named.config_class)  # type: ignore[union-attr]
    return named if multimodal and fits else AutoModelForCausalLM


def _adapter(name: str) -> tuple[Any, bool]:
    """The adapter's config, if `name` is one; and whether it was made for a text-only class."""
    with loading_errors(name):
        if not find_adapter_config_file(name):
            return None, False
        from peft import PeftConfig, load_peft_weights

        config, keys = PeftConfig.from_pretrained(name), load_peft_weights(name, device="cpu")
    if any(Path(name).glob("model*.safetensors")):
        raise InputError(f"{name!r} holds both a model and an adapter: give each its own folder")
    if not config.base_model_name_or_path:
        raise InputError(f"the adapter {name!r} names no base_model_name_or_path in its config")
    return config, any(key.startswith("base_model.model.model.layers.") for key in keys)


def load(name: str, tokenizer: Any, *, frozen: bool, keep_frozen: bool) -> tuple[Any, Any, Origin]:
    """The model of a checkpoint, or the PeftModel of an adapter. Checks come before the weights.

    They load in fp32; or with `keep_frozen`, as they were saved if they will all be `frozen`.
    """
    adapter, text_only = _adapter(name)
    base = adapter.base_model_name_or_path if adapter else name
    config, options = pretrained(AutoConfig, base), {}
    if method := _quantization(config):
        if method not in _WIDENED:
            raise _quantized(repr(base), method)
        options["quantization_config"] = _WIDENED[method](dequantize=True)
    origin = Origin(config.dtype or config.get_text_config().dtype)
    origin.keep_processor_files(base, config)
    has_tokenizer = adapter and checkpoint_file(name, "tokenizer_config.json")
    tokenizer = _tokenizer(tokenizer, name if has_tokenizer else base, origin)
    embeddings = getattr(config.get_text_config(), "vocab_size", None)
    _check_vocabulary(repr(base), tokenizer, config, embeddings)

    model_class = AutoModelForCausalLM if text_only else _class_of(config)
    dtype = "auto" if keep_frozen and (frozen or adapter) else torch.float32
    model = pretrained_model(model_class, base, dtype=dtype, **options)
    if not method and config.architectures == [type(model).__name__]:
        origin.keep_unused_weights(base, model)
    return load_adapter(model, adapter, name) if adapter else model, tokenizer, origin


def accept(given: Any, tokenizer: Any) -> tuple[Any, Origin]:
    """The tokeniser and the origin of a model that the user has loaded."""
    model = unwrap(given)
    kind = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"the model must be a name, a transformers model or a PeftModel: {kind}")
    if model is given and hasattr(model, "peft_config"):
        raise InputError(f"this {kind} has adapters: pass them as a peft.PeftModel")
    if method := _quantization(model.config):
        raise _quantized(f"this {kind}", method)
    devices = {weight.device for weight in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise InputError(
            f"this {kind} is offloaded or spread over devices: load it without device_map, and "
            "use fsdp if it needs several GPUs"
        )
    origin = Origin(model.dtype)
    try:
        origin.keep_processor_files(model.name_or_path, model.config)
    except InputError as error:  # its folder may be gone, and training needs nothing from there
        warnings.warn(f"the saved model will have no processor files: {error}", stacklevel=2)
    tokenizer = _tokenizer(tokenizer, model.name_or_path, origin)
    embeddings = len(model.get_input_embeddings().weight)
    _check_vocabulary(f"this {kind}", tokenizer, model.config, embeddings)
    return tokenizer, origin


def widen(model: Any, *, keep_frozen: bool) -> None:
    """Makes trained weights fp32, in place: 16 bits lose updates of the size that RL makes.

    Frozen weights follow, so that the model runs without autocast. With `keep_frozen` they stay as
    they are if only adapters are trained, since PEFT's layers cast for themselves.
    """
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if keep_frozen and all(".lora_" in name for name in trained):
        for weight in trained.values():
            weight.data = weight.data.float()
    else:
        model.float()
