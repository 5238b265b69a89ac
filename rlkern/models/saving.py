"""Writes a trained model as the checkpoint that it came from: class, keys and processor files."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import cached_file

from rlkern.models.loading import checkpoint_file
from rlkern.models.text_model import is_multimodal
from rlkern.options import InputError

# Copied as they are: loading a processor would need its libraries, such as torchvision.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


@dataclass
class Origin:
    """What a checkpoint has that a loaded model forgets, and that serving it needs."""

    dtype: torch.dtype | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    unused_weights: dict[str, Tensor] = field(default_factory=dict)

    def keep_processor_files(self, name: str, config: Any) -> None:
        for file in _PROCESSOR_FILES if name and is_multimodal(config) else ():
            if path := checkpoint_file(name, file):
                self.files[file] = path.read_bytes()

    def keep_unused_weights(self, name: str, model: Any) -> None:
        """Those that transformers skips on purpose, such as a head for speculative decoding."""
        skipped = model._keys_to_ignore_on_load_unexpected
        if not skipped:
            return
        pattern, loaded = re.compile("|".join(skipped)), model.state_dict()
        folder = Path(cached_file(name, "config.json", local_files_only=True)).parent
        for path in sorted(folder.glob("model*.safetensors")):
            with safe_open(path, "pt") as file:
                for key in filter(pattern.search, file.keys()):
                    if key not in loaded:
                        self.unused_weights[key] = file.get_tensor(key).clone()


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Leaves in fp32 what the architecture always loads in fp32, such as a router's bias."""
    wide = model._keep_in_fp32_modules_strict or ()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not any(re.search(part, name) for part in wide):
            tensor.data = tensor.data.to(dtype)
            if dtype == torch.float16 and tensor.isinf().any():
                raise InputError(f"{name} is too large for float16: save in bfloat16 or float32")
    for key in model.config.sub_configs:
        if part := getattr(model.config, key, None):
            part.dtype = dtype


def _forget_quantization(model: Any) -> None:
    """transformers 5.17 runs a dequantisation backwards as it saves, which garbles weights."""
    conversions = getattr(model, "_weight_conversions", None) or ()
    steps = [step for conversion in conversions for step in getattr(conversion, "operations", ())]
    if any("Dequantize" in type(step).__name__ for step in steps):
        del model._weight_conversions


def write(model: Any, origin: Origin, folder: Path, dtype: str) -> None:
    """`model` is a copy that is made for this, and is changed."""
    _cast(model, origin.dtype or torch.float32 if dtype == "auto" else getattr(torch, dtype))
    _forget_quantization(model)
    # transformers loads generation configs that it will not save, such as a temperature without
    # sampling. Published models have them, so theirs is written without that check.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    model.save_pretrained(folder, state_dict=model.state_dict() | origin.unused_weights)
    generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    for file, content in origin.files.items():
        (folder / file).write_bytes(content)
