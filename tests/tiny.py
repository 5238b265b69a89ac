"""Small random language models with a word tokeniser, which need no download."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from rlkern.models.policy import Policy

WORDS = [
    "<pad>",
    "<unk>",
    "<end>",
    *"12345",
    "a",
    "b",
    "ab",
    "user",
    "assistant",
    "Rating:",
    "sun",
    "rain",
]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<end>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=TEMPLATE, **special
    )


def config(kind="llama", **changes):
    sizes = {
        "vocab_size": len(WORDS),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    sizes |= {
        "num_key_value_heads": 2,
        "intermediate_size": 32,
        "head_dim": 16,
        "max_position_embeddings": 128,
    }
    tokens = {"eos_token_id": 2, "pad_token_id": 2, "bos_token_id": 2, "initializer_range": 0.1}
    return transformers.AutoConfig.for_model(kind, **sizes | tokens | changes)


def model(kind="llama", **changes):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config(kind, **changes)).eval()


def policy(kind="llama", **changes):
    return Policy(model(kind, **changes), tokenizer())


def saved(folder, network=None):
    (network or model()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
