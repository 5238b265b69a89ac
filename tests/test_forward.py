"""The trainer's packed and plain forward passes, against each row run alone by the model itself."""

from random import Random
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlkern
from rlkern.models.batching import packed_batches, padded_batches
from rlkern.models.mixers import Attention, Recurrence
from rlkern.models.policy import Policy
from rlkern.models.prefixes import Prefixes
from rlkern.models.probing import probe_packing
from rlkern.models.tuning import Tuning
from tests import tiny, todays_models

LONG_ROPE = {
    "max_position_embeddings": 64,
    "original_max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
}  # fmt: skip
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
OLDER = {
    "gpt2": {},  # its positions are absolute, so it shows a mistake in them
    "mistral": {"sliding_window": 7},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.7},
    "deepseek_v3": LATENT | {"v_head_dim": 8, "head_dim": 8},
    "phi3": LONG_ROPE,
    "bloom": {},  # not packed
}
# So that a short test reaches Llama 4's chunks and the growth of its queries.
CHANGES = {"llama4": {"attention_chunk_size": 6, "floor_scale": 7, "attn_scale": 1.0}}


class Row(NamedTuple):
    prompt: tuple
    completion: tuple

    @property
    def actions(self):
        return [True] * len(self.completion)


def words(count, seed):
    return tuple(Random(seed).choices(range(3, 16), k=count))


# A group, a branch inside a completion, a duplicate, a row inside another, and rows on their own.
# The lengths lie on both sides of LongRoPE's limit, and on it.
ROWS = [
    Row(words(11, 0), words(4, 1)),
    Row(words(11, 0), words(14, 2)),
    Row(words(11, 0), words(7, 2) + words(5, 3)),
    Row(words(11, 0), words(4, 1)),
    Row(words(11, 0), words(5, 2)),
    Row(words(11, 0), words(6, 2)),
    Row(words(1, 4), words(1, 5)),
    Row(words(3, 6), words(9, 7)),
]


def build(kind):
    if kind in OLDER:
        return tiny.model(kind, **OLDER[kind])
    return todays_models.build(kind, **CHANGES.get(kind, {}))


def logprobs(network, rows):
    hidden, weight, targets, mask = network.head_input(rows)
    scores = rlkern.linear_logprobs(hidden, weight, targets, mask=mask, **network.head.options)
    return scores.logprobs[mask]


def alone(model, rows):
    found = []
    for row in rows:
        ids = torch.tensor([row.prompt + row.completion])
        logits = model(input_ids=ids, use_cache=False).logits[0, len(row.prompt) - 1 : -1]
        found.append(logits.log_softmax(1)[range(len(logits)), row.completion])
    return torch.cat(found)


def with_gradients(values, model):
    trained = [p for p in model.get_decoder().parameters() if p.requires_grad]
    return [values, *torch.autograd.grad(values.mean(), trained, materialize_grads=True)]


def tokens_run(model):
    """A list that gets the number of tokens of each pass."""
    counts = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: counts.append(ids[0].numel())
    )
    return counts


@pytest.mark.parametrize("kind", [*todays_models.MODELS, *OLDER])
def test_logprobs_and_gradients_match_each_row_run_alone(kind):
    policy, model = Policy(build(kind), tiny.tokenizer()), build(kind)
    assert policy.path.startswith("plain" if kind in todays_models.PLAIN else "packed"), policy.path
    expected, counts = with_gradients(alone(model, ROWS), model), tokens_run(policy.model)
    for policy.checkpointing in (False, True):
        found = with_gradients(logprobs(policy, ROWS), policy.model)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    inputs = [(row.prompt + row.completion)[:-1] for row in ROWS]
    prefixes = {tokens[: n + 1] for tokens in inputs for n in range(len(tokens))}
    if kind not in (*todays_models.PLAIN, "phi3"):
        assert counts == [len(prefixes)] * 2


def test_probing_reads_each_layer_off_the_model():
    def layers(kind):
        return Policy(build(kind), tiny.tokenizer()).packed.layers

    assert layers("gpt_oss")[:2] == tuple(
        Attention(2, 1, 16, 0.25, window=window, sinks=True) for window in (8, None)
    )
    assert [layer.source for layer in layers("gemma4")] == [None] * 4 + [2, 3]
    assert layers("nemotron_h") == (Recurrence(0), Attention(2, 1, 16, 0.25), Recurrence(2))


def test_a_model_that_mixes_tokens_elsewhere_is_not_packed():
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, out: out + 0.1 * out.cumsum(1))
    reason = probe_packing(model, model.device)
    assert reason == "a packed pass does not give its own logits"


def test_long_rope_goes_by_row_without_packing_too():
    policy = Policy(build("phi3"), tiny.tokenizer())
    policy.packed = None
    torch.testing.assert_close(logprobs(policy, ROWS), alone(build("phi3"), ROWS))


SEQUENCES = st.lists(
    st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1, max_size=12
)


@given(SEQUENCES)
def test_tokens_share_a_number_exactly_when_they_share_a_prefix(sequences):
    prefixes = Prefixes()
    paths = [prefixes.add(tokens) for tokens in sequences]
    pairs = {
        (tokens[: i + 1], n)
        for tokens, path in zip(sequences, paths, strict=True)
        for i, n in enumerate(path)
    }
    assert len({prefix for prefix, _ in pairs}) == len(pairs) == prefixes.count
    assert {n for _, n in pairs} == set(range(prefixes.count))


@given(SEQUENCES, st.integers(1, 20))
def test_micro_batches_keep_to_the_budget(sequences, budget):
    units = [[tokens] for tokens in sequences]
    packed, padded = list(packed_batches(units, budget, ())), list(padded_batches(units, budget))
    for parts in (packed, padded):
        assert sorted(index for part in parts for index in part) == list(range(len(units)))
    for part in packed:
        distinct = {sequences[i][: n + 1] for i in part for n in range(len(sequences[i]))}
        first = len(sequences[part[0]])
        assert len(distinct) <= (budget if first <= budget else 2 * first)
    for part in padded:
        assert len(part) == 1 or len(part) * max(len(sequences[i]) for i in part) <= budget


def test_the_budget_counts_gathered_keys_and_keeps_a_long_prompt_shared():
    group = [[(0,) * 200 + (i,)] for i in range(40)]
    assert [len(part) for part in packed_batches(group[:8], 64, ())] == [8]
    assert [len(part) for part in packed_batches(group, 256, ())] == [20, 20]
    assert [len(part) for part in packed_batches(group[:8], 512, [Recurrence(0)])] == [5, 3]


def test_a_pass_over_the_budget_recomputes_its_layers():
    policy, calls = Policy(tiny.model(), tiny.tokenizer(), None, Tuning(lora_rank=2)), []
    policy.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    for budget, expected in [(None, 1), (24, 1), (23, 2)]:
        calls.clear()
        assert list(policy.micro_batches([[(1,) * 24]], budget)) == [[0]]
        logprobs(policy, ROWS[1:2]).sum().backward()
        assert len(calls) == expected
