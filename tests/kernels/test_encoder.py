"""The packed DeBERTa encoder against transformers, on random weights."""

from contextlib import nullcontext

import pytest
import torch

from benchmarks.nli import WORDS, made_up_pairs, random_deberta, stock
from rlkern.kernels import trials
from rlkern.kernels.deberta import trial, triton
from rlkern.nli import NLIScorer
from rlkern.nli.graphs import GraphedEncoder, bucket
from rlkern.nli.packing import Capacity

SMALL = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "position_buckets": 32,
    "max_position_embeddings": 160,
    "initializer_range": 0.2,
}
ARCHITECTURES = {
    "v3": {},
    "v2": {"conv_kernel_size": 3, "conv_act": "gelu", "share_att_key": False, "type_vocab_size": 2},
    "one layer and a convolution": {"conv_kernel_size": 5, "num_hidden_layers": 1},
    "grouped convolution": {"conv_kernel_size": 3, "conv_groups": 4},
    "no buckets": {"position_buckets": -1, "max_relative_positions": 20, "pos_att_type": ["c2p"]},
    "absolute": {"relative_attention": False, "position_biased_input": True, "embedding_size": 24},
}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PAIRS = [*made_up_pairs(2), ("w1", "w2"), ("w3", "w4"), (" ".join(WORDS[:70]), "w5 w6")]


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.param


def probabilities(scorer, pairs):
    return scorer.probabilities(*zip(*pairs, strict=True))


@pytest.mark.parametrize("changes", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_matches_transformers(tmp_path, backend, changes):
    name = random_deberta(str(tmp_path), **SMALL | changes)
    scorer = NLIScorer(name, device=DEVICE, dtype=torch.float32, backend=backend, batch_tokens=90)
    expected = stock(name, torch.device("cpu"), torch.float32)(PAIRS)
    assert expected.std(0).min() > 1e-2  # the inputs matter
    torch.testing.assert_close(probabilities(scorer, PAIRS), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("backend", "wide"), [("torch", False), ("triton", False), ("triton", True)]
)
def test_fp16_matmuls_on_a_long_pair(tmp_path, backend, wide, monkeypatch):
    monkeypatch.setattr(trial, "passes", lambda *_: wide)
    monkeypatch.setattr("rlkern.nli.scorer.matmul_dtype", lambda dtype, device: dtype)
    name, pairs = random_deberta(str(tmp_path), **SMALL), [*PAIRS, (" ".join(WORDS), "w1")]
    scorer = NLIScorer(name, device=DEVICE, dtype=torch.float16, backend=backend)
    expected = stock(name, torch.device("cpu"), torch.float32)(pairs)
    for _ in range(2):  # on a GPU, the capture and then a replay
        torch.testing.assert_close(probabilities(scorer, pairs), expected, rtol=0, atol=1e-2)


def test_wide_blocks_pass_their_trial_and_a_wrong_kernel_does_not(monkeypatch):
    monkeypatch.setattr(trials, "no_gain", lambda *_: None)
    assert trial.objection(DEVICE, 1, 24, 128) is None
    attend = triton.attend
    monkeypatch.setattr(triton, "attend", lambda q, k, v, *a, **o: attend(k, q, v, *a, **o))
    assert "wrong" in trial.objection(DEVICE, 1, 16, 20)


@torch.no_grad()
def test_a_graph_bucket_gives_the_batch_its_own_result(tmp_path, monkeypatch):
    if DEVICE.type == "cpu":  # the same buffers, with the encoder run again in place of a replay
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
    name = random_deberta(str(tmp_path), **SMALL | ARCHITECTURES["v2"])
    scorer = NLIScorer(name, device=DEVICE, dtype=torch.float32, backend="triton")
    encoder = getattr(scorer._encoder, "encoder", scorer._encoder)
    (batch,) = scorer._batches({pair: i for i, pair in enumerate(PAIRS[:4])})
    graphed = GraphedEncoder(encoder)
    results = [graphed(part) for part in (batch[:2], batch[2:])]
    assert len(graphed.captured) == 1
    torch.testing.assert_close(torch.cat(results), encoder(batch))


def test_buckets_are_few_and_hold_their_batch():
    needs = [
        Capacity(tokens, sequences)
        for tokens in range(3, 16385, 7)
        for sequences in (1, tokens // 16 + 1)
    ]
    assert all(
        b.tokens >= n.tokens and b.sequences >= n.sequences for n in needs for b in [bucket(n)]
    )
    assert len(set(map(bucket, needs))) <= 26
