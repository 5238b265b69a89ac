"""NLIScorer beside transformers on length-sorted batches of 32, tokenising included.

    python -m benchmarks.nli --pairs nli-pairs.tsv                      speed
    python -m benchmarks.nli --pairs nli-pairs.tsv --agreement MODEL    decisions on every pair

Without --pairs it needs no network: a random DeBERTa-v3-small on made-up words.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from rlkern.cli.bench.measure import interleaved, machine
from rlkern.kernels import resolve_device
from rlkern.nli import NLIScorer
from rlkern.train.data import read_rows

MODEL = "cross-encoder/nli-deberta-v3-small"
Pairs = list[tuple[str, str]]
FLASH_LENGTHS = [32, 64, 128, 256, 512]
WORDS = [f"w{i}" for i in range(200)]


def word_tokenizer(limit: int = 512) -> Any:
    special = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"]
    words = Tokenizer(models.WordLevel({w: i for i, w in enumerate(special + WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 1), ("[SEP]", 2)]
    )
    names = dict(
        zip(
            ("pad_token", "cls_token", "sep_token", "unk_token", "mask_token"), special, strict=True
        )
    )
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_max_length=limit, model_input_names=inputs, **names
    )


def random_deberta(folder: str, **changes: Any) -> str:
    """Saves the architecture of DeBERTa-v3-small, with `changes`, on seeded random weights."""
    settings = {
        "vocab_size": 256,
        "hidden_size": 768,
        "num_hidden_layers": 6,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "relative_attention": True,
        "position_buckets": 256,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
        "id2label": {0: "contradiction", 1: "entailment", 2: "neutral"},
    } | changes
    config = transformers.DebertaV2Config(pooler_hidden_size=settings["hidden_size"], **settings)
    torch.manual_seed(0)
    transformers.DebertaV2ForSequenceClassification(config).save_pretrained(folder)
    word_tokenizer(config.max_position_embeddings).save_pretrained(folder)
    return folder


def made_up_pairs(count: int, seed: int = 0) -> Pairs:
    rng = random.Random(seed)

    def text(most: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(3, most)))

    return [(text(26), text(14)) for _ in range(count)]


def stock(
    name: str, device: torch.device, dtype: torch.dtype, *, flash: bool = False
) -> Callable[[Pairs], torch.Tensor]:
    """The baseline, which the tests also take as the reference."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype)
    model.to(device).eval()
    if flash:
        import_module("disentangled_flash").optimize_deberta(
            model.deberta, sequence_lengths=FLASH_LENGTHS
        )

    @torch.no_grad()
    def score(pairs: Pairs) -> torch.Tensor:
        limit = min(512, tokenizer.model_max_length)
        encoded = tokenizer(
            *map(list, zip(*pairs, strict=True)), truncation="only_first", max_length=limit
        )
        order = torch.tensor(list(map(len, encoded["input_ids"]))).argsort()
        parts = []
        for rows in order.split(32):
            batch = {key: [values[i] for i in rows.tolist()] for key, values in encoded.items()}
            width = max(map(len, batch["input_ids"]))
            if flash:  # it runs only the lengths that it was prepared for
                width = min(length for length in FLASH_LENGTHS if length >= width)
                model.deberta.encoder.activate_shape(width)
            padded = tokenizer.pad(batch, "max_length", width, return_tensors="pt")
            parts.append(model(**padded.to(device)).logits)
        return torch.cat(parts).float().softmax(1).cpu()[order.argsort()]

    return score


def _ours(scorer: NLIScorer, pairs: Pairs) -> torch.Tensor:
    return scorer.probabilities(*map(list, zip(*pairs, strict=True)))


def _lengthened(pairs: Pairs, count: int, joined: int) -> Pairs:
    """Each premise becomes from half to one and a half times `joined` premises."""
    rng, premises = random.Random(0), [premise for premise, _ in pairs]
    sizes = [rng.randint(joined // 2, joined * 3 // 2) for _ in range(count)]
    return [(" ".join(rng.sample(premises, size)), pairs[i][1]) for i, size in enumerate(sizes)]


def speed_rows(
    name: str, pairs: Pairs, device: torch.device, dtype: torch.dtype, count: int
) -> Iterator[dict[str, Any]]:
    scorer, baseline = NLIScorer(name, device=device, dtype=dtype), stock(name, device, dtype)
    exact = baseline if dtype == torch.float32 else stock(name, device, torch.float32)
    providers = {"rlkern": partial(_ours, scorer), "transformers": baseline}
    if device.type == "cuda" and find_spec("disentangled_flash"):
        providers["disentangled-flash"] = stock(name, device, dtype, flash=True)
    pairs = list(dict.fromkeys(pairs))
    random.Random(0).shuffle(pairs)
    for workload in (
        pairs[:8],
        pairs[:count],
        _lengthened(pairs, count // 2, 6),
        _lengthened(pairs, count // 4, 20),
    ):
        steps = {key: partial(score, workload) for key, score in providers.items()}
        outputs = {key: step() for key, step in steps.items()}
        reference = outputs["transformers"] if exact is baseline else exact(workload)
        lengths = [
            min(512, len(scorer.tokenizer(*pair, verbose=False)["input_ids"])) for pair in workload
        ]
        yield {
            "dtype": str(dtype),
            "pairs": len(workload),
            "mean_tokens": sum(lengths) / len(workload),
            "seconds": interleaved(steps, device, 3),
            "error": {key: (out - reference).abs().max().item() for key, out in outputs.items()},
        }


def offline_rows(device: torch.device) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        gpu = device.type == "cuda"
        dtype, count = (torch.float16, 2048) if gpu else (torch.float32, 32)
        yield from speed_rows(random_deberta(folder), made_up_pairs(2048), device, dtype, count)


def agreement(name: str, pairs: Pairs, device: torch.device) -> dict[str, Any]:
    ours, theirs = (
        _ours(NLIScorer(name, device=device), pairs),
        stock(name, device, torch.float32)(pairs),
    )
    equal = int((ours.argmax(1) == theirs.argmax(1)).sum())
    return {
        "model": name,
        "pairs": len(pairs),
        "equal": equal,
        "error": (ours - theirs).abs().max().item(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", help="a file with sentence1 and sentence2 columns")
    parser.add_argument("--agreement", nargs="+", metavar="MODEL")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--count", type=int, default=256)
    args = parser.parse_args()
    device = resolve_device()
    print(json.dumps(machine(device)))
    rows = offline_rows(device)
    if args.pairs:
        pairs = [(row.text("sentence1"), row.text("sentence2")) for row in read_rows(args.pairs)]
        rows = speed_rows(MODEL, pairs, device, getattr(torch, args.dtype), args.count)
        rows = (
            (agreement(name, pairs, device) for name in args.agreement) if args.agreement else rows
        )
    for row in rows:
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
