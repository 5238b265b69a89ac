"""Tiny random models with the classes and layer kinds of those that people train today.

The settings are model-written. Windows are 8 tokens, so that a short test crosses them, and the
tokeniser is tiny.py's, so nothing is downloaded.
"""

import copy
import inspect
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv

from tests import tiny

# fmt: off
TEXT = {
    "vocab_size": len(tiny.WORDS), "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4,
    "num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 2, "eos_token_id": 2,
    "pad_token_id": 0, "initializer_range": 0.1,
}
WIDE = TEXT | {"head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
PATCHES = VISION | {"image_size": 28, "patch_size": 14}

MODELS = {
    "qwen3": WIDE | {"tie_word_embeddings": True},
    "qwen3_moe": WIDE | EXPERTS | {"num_experts": 4},
    "qwen3_next": WIDE | EXPERTS | DELTA | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_5": {
        "text_config": WIDE | DELTA | {"rope_parameters": QWEN_ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}},
        "vision_config": QWEN_VISION,
    },
    "qwen3_vl": {
        "text_config": WIDE | {"rope_parameters": QWEN_ROPE | {"mrope_section": [4, 2, 2]}},
        "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]},
    },
    "gemma2": WIDE | {"sliding_window": 8, "attn_logit_softcapping": 2.0},
    "gemma3": {
        "text_config": WIDE | {"num_hidden_layers": 6, "sliding_window": 8},
        "vision_config": PATCHES,
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": WIDE | {
            "num_hidden_layers": 6, "global_head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 30.0,
            "vocab_size_per_layer_input": len(tiny.WORDS), "hidden_size_per_layer_input": 4,
            "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 3,
        },
        "vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        "audio_config": None,
    },
    "gpt_oss": WIDE | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "llama4": {
        "text_config": WIDE | {"num_local_experts": 2, "intermediate_size_mlp": 32},
        "vision_config": PATCHES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
    "olmo3": TEXT | {"sliding_window": 8},
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"] * 2},
    "mistral3": {
        "text_config": WIDE | {"model_type": "ministral3"},
        "vision_config": PATCHES | {"model_type": "pixtral", "head_dim": 8},
    },
    "nemotron_h": {key: value for key, value in WIDE.items() if key != "num_hidden_layers"} | EXPERTS | {
        "layers_block_type": ["mamba", "attention", "mamba", "moe"], "mamba_num_heads": 4, "mamba_head_dim": 8,
        "n_groups": 1, "ssm_state_size": 8, "chunk_size": 16, "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 16,
    },
}
# fmt: on
MULTIMODAL = [name for name, settings in MODELS.items() if "vision_config" in settings]
# In transformers 5.17 LFM2's convolution gets no extra keywords, so the plain path is right for it.
_KEYWORDS = "kwargs" in inspect.signature(Lfm2ShortConv.forward).parameters
PLAIN = ["bloom"] if _KEYWORDS else ["bloom", "lfm2"]
PAGED_LFM2 = pytest.mark.skipif("lfm2" in PLAIN, reason="this LFM2 has no paged cache")


def build(name, **changes):
    """The model, in the class of its published checkpoints. `changes` go to its text config."""
    settings = copy.deepcopy(MODELS[name])
    settings.get("text_config", settings).update(changes)
    auto = AutoModelForImageTextToText if name in MULTIMODAL else AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(AutoConfig.for_model(name, **settings)).eval()
    model.generation_config.eos_token_id = 2
    return model


def save(name, folder, template=None, **changes):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template or tokenizer.chat_template
    build(name, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if name in MULTIMODAL:  # stands for the processor files, which a saved model must keep
        Path(folder, "preprocessor_config.json").write_text("{}")
    return str(folder)
