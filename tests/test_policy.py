"""Packed and plain forward passes, replicas, and sampling, against each row run alone."""

from random import Random

import pytest
import torch
import transformers

import rlkern
from rlkern.models.policy import Policy
from rlkern.models.text import encode_prompt
from rlkern.models.tuning import Tuning
from rlkern.rollout.draw import draw
from rlkern.rollout.local import Engine
from rlkern.rollout.rollouts import Rollouts
from rlkern.rollout.sampler import Sampling
from rlkern.rollout.trajectory import Trajectory
from tests import tiny

INF = float("inf")
# Each architecture's changes, and the longest sequence that it can pack.
ARCHITECTURES = {
    "llama": ({"num_key_value_heads": 1}, INF),
    "gpt2": ({}, INF),  # its positions are absolute, so it shows a mistake in them
    "qwen3": ({}, INF),
    "qwen3_moe": ({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, INF),
    "mistral": ({"sliding_window": 7}, 7),
    "gemma2": ({"final_logit_softcapping": 0.5, "sliding_window": 3}, 0),
    "granite": ({"logits_scaling": 4.0, "attention_multiplier": 0.7}, INF),
    "cohere": ({"logit_scale": 0.3}, INF),
    "phi": ({}, INF),
    "bloom": ({}, 0),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, 0),
}
PROMPTS = [(3, 4, 5, 6, 7), (8, 9), (3, 4, 5, 6, 7), (10,), (3, 4, 9), (8, 9), (3, 4, 5, 6, 7)]
COMPLETIONS = [(5, 6, 2), (4, 4, 8, 9, 3, 5, 5, 6, 7), (2,), (7, 2), (5, 6), (4, 4, 7), (5, 6, 2)]


def trajectories(count=None):
    rows = zip(PROMPTS[:count], COMPLETIONS, strict=False)
    return [Trajectory(prompt).wrote(own, "", "eos") for prompt, own in rows]


def logprobs(network, rows):
    hidden, weight, targets, mask = network.head_input(rows)
    return rlkern.linear_logprobs(
        hidden, weight, targets, mask=mask, **network.head.options
    ).logprobs[mask]


def alone(model, rows):
    found = []
    for row in rows:
        ids = torch.tensor([row.prompt + row.completion], device=model.device)
        logits = model(ids, use_cache=False).logits[0, len(row.prompt) - 1 : -1]
        found.append(logits.log_softmax(1)[range(len(logits)), row.completion][list(row.actions)])
    return torch.cat(found)


def sample(policy, prompts, tokens, settings=Sampling(), batch_size=64, **options):  # noqa: B008
    engine = Engine(policy)
    with engine.loaded():
        rollouts = Rollouts(policy, engine, settings, batch_size)
        return rollouts.sample(prompts, range(len(prompts)), tokens, **options)


def tokens_run(module):
    """A list that gets the number of tokens of each call."""
    counts = []
    module.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: counts.append(ids[0].numel())
    )
    return counts


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_sampling_over_turns_matches_each_row_run_alone(kind):
    changes = ARCHITECTURES[kind][0] | {"tie_word_embeddings": False}
    policy, model = tiny.policy(kind, **changes), tiny.model(kind, **changes)
    policy.eos_ids = [2, 5, 9]

    def respond(turn, going):
        return {i: "sun " * (1 + i % 2) for i in going if turn < i % 3}

    found = sample(policy, PROMPTS, 2, batch_size=4, respond=respond)
    assert [len(own.turns) for own in found] == [1 + i % 3 for i in range(len(PROMPTS))]
    recorded = torch.tensor([value for own in found for value in own.logprobs])
    torch.testing.assert_close(recorded, alone(model, found), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(recorded, logprobs(policy, found), rtol=1e-4, atol=1e-4)
    for own in sample(policy, PROMPTS, 8, Sampling(0)):
        logits = model(torch.tensor([own.prompt + own.completion]), use_cache=False).logits[0]
        assert tuple(logits[len(own.prompt) - 1 : -1].argmax(1).tolist()) == own.completion


def test_a_group_has_one_prefill_and_a_later_turn_keeps_its_cache():
    policy = tiny.policy()
    policy.eos_ids, engine = [], Engine(policy)
    counts = tokens_run(engine.replica.model)
    with engine.loaded():
        Rollouts(policy, engine, Sampling(), 64).sample(
            [(3, 4, 5, 6, 7)] * 3,
            range(3),
            2,
            respond=lambda turn, going: {} if turn else {0: "sun rain a"},
        )
    assert counts == [4, 3, 3, 3, 1, 1]
    assert not any(p.numel() for p in engine.replica.model.parameters())


def test_a_row_does_not_depend_on_its_batch():
    together, apart = (
        sample(tiny.policy(), PROMPTS, 9, Sampling(1.3, 0.8), size) for size in (64, 1)
    )
    assert [own.completion for own in together] == [own.completion for own in apart]
    assert together[0].completion != together[2].completion


def test_a_trajectory_ends_with_the_positions():
    policy = tiny.policy("gpt2", max_position_embeddings=12)
    policy.eos_ids = []
    (own,) = sample(policy, [(3, 4)], 4, respond=lambda turn, going: {0: "sun rain"})
    assert (len(own.prompt + own.completion), own.finished) == (12, False)


def test_lora_shares_the_base_with_its_reference_and_saves_merged(tmp_path):
    from peft import PeftModel

    policy, rows = Policy(tiny.model(), tiny.tokenizer(), None, Tuning(lora_rank=2)), trajectories()
    reference = policy.frozen()
    for parameter in policy.trainable().values():
        parameter.data.normal_(0, 0.3)
    assert all("lora_" in name for name in policy.trainable())
    pairs = zip(policy.model.parameters(), reference.model.parameters(), strict=True)
    assert all((a.data_ptr() == b.data_ptr()) != a.requires_grad for a, b in pairs)
    torch.testing.assert_close(logprobs(reference, rows), alone(tiny.model(), rows))
    expected = logprobs(policy, rows)
    policy.save(policy.host_weights(True), tmp_path)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for own in (
        alone(merged, rows),
        alone(PeftModel.from_pretrained(tiny.model(), tmp_path / "adapter"), rows),
        logprobs(policy, rows),
    ):
        torch.testing.assert_close(own, expected, rtol=1e-4, atol=1e-4)
    found = sample(policy, PROMPTS, 4)
    torch.testing.assert_close(
        torch.tensor([v for own in found for v in own.logprobs]),
        alone(merged, found),
        rtol=1e-4,
        atol=1e-4,
    )


def test_a_head_that_does_more_is_refused():
    model = tiny.model()
    model.register_forward_hook(lambda module, args, out: out.__setitem__("logits", out.logits + 1))
    with pytest.raises(ValueError, match="more than a scale and a softcap"):
        Policy(model, tiny.tokenizer())
    with pytest.raises(ValueError, match="before its head"):
        tiny.policy("roberta", is_decoder=True)


def scripted(monkeypatch, *steps):
    tokens = iter(steps)
    monkeypatch.setattr(
        "rlkern.rollout.local.draw", lambda *args: (next(tokens), [0.0] * len(args[-1]))
    )


def test_the_end_token_is_scored_though_it_is_also_the_pad(monkeypatch):
    policy = tiny.policy()
    scripted(monkeypatch, [5, 5], [6, 6], [2, 7], [7])
    ended, cut = sample(policy, [(3,), (3,)], 4)
    assert (ended.completion, ended.finished, cut.finished) == ((5, 6, 2), True, False)
    assert policy.head_input([ended, cut]).mask.int().tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]


def test_any_end_token_finishes_even_at_the_budget(monkeypatch):
    policy = tiny.policy(eos_token_id=[14, 15])
    scripted(monkeypatch, [15, 14, 2, 5], [15])
    assert [t.finished for t in sample(policy, [(3,)] * 4, 2)] == [True] * 4


def test_a_stop_text_may_span_tokens(monkeypatch):
    scripted(monkeypatch, [14, 15], [15, 14], [15])
    found = sample(tiny.policy(), [(3,)] * 2, 9, stop=("sun rain",))
    assert [(own.text, own.stop) for own in found] == [
        ("sun rain", "text"),
        ("rain sun rain", "text"),
    ]


def test_sampled_tokens_are_trained_as_sampled(monkeypatch):
    policy = tiny.policy()
    monkeypatch.setattr(policy.tokenizer, "decode", lambda *args, **options: "ab")
    scripted(monkeypatch, [8], [9])
    (own,) = sample(policy, [(3,)], 2)
    assert policy.tokenizer(own.text)["input_ids"] == [10]
    assert policy.head_input([own]).targets.tolist() == [[8, 9]]


def test_the_generation_config_does_not_leak_in():
    model = tiny.model()
    model.generation_config.update(do_sample=True, temperature=0.01, top_k=2)
    own = sample(Policy(model, tiny.tokenizer()), [(3, 4)] * 4000, 1, batch_size=4000)
    shares = torch.tensor([t.completion[0] for t in own]).bincount(minlength=16) / 4000
    expected = tiny.model()(torch.tensor([[3, 4]])).logits[0, -1].softmax(0)
    torch.testing.assert_close(shares, expected, rtol=0, atol=0.025)


@pytest.mark.parametrize(
    ("top_p", "expected"),
    [(1, [0.15, 0.5, 0, 0.05, 0.3]), (0.7, [0, 0.625, 0, 0, 0.375]), (1e-9, [0, 1, 0, 0, 0])],
)
def test_temperature_and_nucleus(top_p, expected):
    probs, places = torch.zeros(300), [0, 127, 128, 200, 299]  # in three blocks
    probs[places] = torch.tensor([0.15, 0.5, 0, 0.05, 0.3])
    tokens, found = draw(
        2 * probs.log().expand(20000, -1), 2.0, top_p, [Random(i) for i in range(20000)]
    )
    shares = torch.tensor(tokens).bincount(minlength=300)[places] / 20000
    assert shares.tolist() == pytest.approx(expected, abs=0.015)
    assert (shares == 0).tolist() == [share == 0 for share in expected]
    torch.testing.assert_close(torch.tensor(found), probs[tokens].log())


def test_text_cannot_end_its_own_turn():
    assert encode_prompt(tiny.tokenizer(), "a <end> assistant {{ 1 }}").count(2) == 1
