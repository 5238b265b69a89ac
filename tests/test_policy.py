"""Finding a model's head, sampling from it and scoring what it wrote."""

import pytest
import torch

import rlkern
from rlkern.models.policy import Policy
from rlkern.models.text import encode_prompt
from rlkern.rollout import Sampling, sample
from rlkern.rollout.sampler import draw
from tests import tiny

ARCHITECTURES = {
    "llama": {},
    "gpt2": {},  # its positions are absolute, so it shows a mistake in left padding
    "gemma2": {"final_logit_softcapping": 0.5, "sliding_window": 3},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.3},
    "phi": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
PROMPTS = [(3, 4, 5, 6, 7), (8, 9), (3, 4, 5, 6, 7), (10,)]
COMPLETIONS = [(5, 6, 2), (4, 4, 8, 9, 3), (2,), (7, 2)]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_logprobs_and_gradients_match_each_row_run_alone(kind):
    policy = tiny.policy(kind, **ARCHITECTURES[kind])
    hidden, weight, targets, mask = policy.head_input(PROMPTS, COMPLETIONS)
    ours = rlkern.linear_logprobs(
        hidden, weight, targets, mask=mask, **policy.head.options
    ).logprobs[mask]
    alone = []
    for prompt, completion in zip(PROMPTS, COMPLETIONS, strict=True):
        logits = policy.model(torch.tensor([prompt + completion]), use_cache=False).logits[
            0, len(prompt) - 1 : -1
        ]
        alone.append(logits.log_softmax(1)[range(len(completion)), completion])
    parameters = list(policy.model.parameters())
    torch.testing.assert_close(
        *(
            [values, *torch.autograd.grad(values.sum(), parameters)]
            for values in (ours, torch.cat(alone))
        ),
        rtol=1e-4,
        atol=1e-4,
    )
    assert policy.shares_prompts == (kind != "lfm2")


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_greedy_sampling_matches_each_row_run_alone(kind):
    policy = tiny.policy(kind, **ARCHITECTURES[kind], tie_word_embeddings=False)
    policy.eos_ids = [2, 5, 9]
    for prompt, own in zip(
        PROMPTS, sample(policy, PROMPTS, Sampling(8, 0, batch_size=3)), strict=True
    ):
        ids = list(prompt)
        while len(ids) < len(prompt) + 8 and (
            len(ids) == len(prompt) or ids[-1] not in policy.eos_ids
        ):
            ids.append(
                policy.model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item()
            )
        assert own.prompt + own.completion == tuple(ids)


def test_a_head_that_does_more_is_refused():
    model = tiny.model()
    model.register_forward_hook(lambda module, args, out: out.__setitem__("logits", out.logits + 1))
    with pytest.raises(ValueError, match="more than a scale and a softcap"):
        Policy(model, tiny.tokenizer())
    with pytest.raises(ValueError, match="before its head"):
        tiny.policy("roberta", is_decoder=True)


def scripted(monkeypatch, *steps):
    tokens = iter(steps)
    monkeypatch.setattr("rlkern.rollout.sampler.draw", lambda *args: torch.tensor(next(tokens)))


def test_the_end_token_is_scored_though_it_is_also_the_pad(monkeypatch):
    policy = tiny.policy()
    scripted(monkeypatch, [5, 5], [6, 6], [2, 7], [7])
    ended, cut = sample(policy, [(3,), (3,)], Sampling(4))
    assert (ended.completion, ended.finished, cut.finished) == ((5, 6, 2), True, False)
    mask = policy.head_input([(3,), (3,)], [ended.completion, cut.completion]).mask
    assert mask.int().tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]


def test_any_end_token_finishes_even_at_the_budget(monkeypatch):
    policy = tiny.policy(eos_token_id=[14, 15])
    scripted(monkeypatch, [15, 14, 2, 5], [15])
    assert [t.finished for t in sample(policy, [(3,)] * 4, Sampling(2))] == [True] * 4


def test_sampled_tokens_are_trained_as_sampled(monkeypatch):
    policy = tiny.policy()
    monkeypatch.setattr(policy.tokenizer, "decode", lambda *args, **options: "ab")
    scripted(monkeypatch, [8], [9])
    (own,) = sample(policy, [(3,)], Sampling(2))
    assert policy.tokenizer(own.text)["input_ids"] == [10]
    assert policy.head_input([own.prompt], [own.completion]).targets.tolist() == [[8, 9]]


def test_the_generation_config_does_not_leak_in():
    model = tiny.model()
    model.generation_config.update(do_sample=True, temperature=0.01, top_k=2)
    own = sample(Policy(model, tiny.tokenizer()), [(3, 4)] * 4000, Sampling(1, batch_size=4000))
    shares = torch.tensor([t.completion[0] for t in own]).bincount(minlength=16) / 4000
    torch.testing.assert_close(
        shares, model(torch.tensor([[3, 4]])).logits[0, -1].softmax(0), rtol=0, atol=0.025
    )


@pytest.mark.parametrize(
    ("top_p", "expected"),
    [(1, [0.15, 0.5, 0, 0.05, 0.3]), (0.7, [0, 0.625, 0, 0, 0.375]), (1e-9, [0, 1, 0, 0, 0])],
)
def test_temperature_and_nucleus(top_p, expected):
    logits = 2 * torch.tensor([0.15, 0.5, 0, 0.05, 0.3]).log().expand(20000, 5)
    shares = draw(logits, Sampling(1, 2.0, top_p), None).bincount(minlength=5) / 20000
    assert shares.tolist() == pytest.approx(expected, abs=0.015)
    assert (shares == 0).tolist() == [share == 0 for share in expected]


def test_text_cannot_end_its_own_turn():
    assert encode_prompt(tiny.tokenizer(), "a <end> assistant {{ 1 }}").count(2) == 1
