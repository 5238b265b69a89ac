"""Packed and plain forward passes, replicas, and sampling, against each row run alone."""

import pytest
import torch
import transformers

import rlkern
from rlkern.messages import Prompt
from rlkern.models.chat import Chat
from rlkern.models.policy import Policy
from rlkern.models.tuning import Tuning
from rlkern.rollout.env import Env, Episode
from rlkern.rollout.local import Engine
from rlkern.rollout.runner import Runner
from rlkern.rollout.sampler import Sampling
from rlkern.rollout.trajectory import Trajectory
from tests import tiny
from tests.sampling import scripted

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


class Chatty(Env):
    inline = True

    def reply(self, message):
        return "sun rain"


def play(policy, sampler, envs, prompts, tokens, max_turns=8):
    for seed, (env, prompt) in enumerate(zip(envs, prompts, strict=True)):
        env.seed, env.chat = seed, policy.chat
        env.episode = Episode(Prompt.of("?"), Trajectory(prompt))
    with sampler.loaded():
        limits = {"max_turns": max_turns, "max_positions": policy.max_positions}
        Runner(policy.chat, sampler, Sampling(), tokens, **limits).play(envs)
    return [env.episode.trajectory for env in envs]


def sample(policy, prompts, tokens, env=Env):
    return play(policy, Engine(policy), [env({}) for _ in prompts], prompts, tokens)


def test_a_trajectory_ends_with_the_positions():
    policy = tiny.policy("gpt2", max_position_embeddings=12)
    policy.eos_ids = []
    (own,) = sample(policy, [(3, 4)], 4, Chatty)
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


def test_the_end_token_is_scored_though_it_is_also_the_pad(monkeypatch):
    policy = tiny.policy()
    scripted(monkeypatch, [5, 6, 2], [5, 6, 7, 7])
    ended, cut = sample(policy, [(3,), (3,)], 4)
    assert (ended.completion, ended.finished, cut.finished) == ((5, 6, 2), True, False)
    assert policy.head_input([ended, cut]).mask.int().tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]


def test_sampled_tokens_are_trained_as_sampled(monkeypatch):
    policy = tiny.policy()
    monkeypatch.setattr(policy.chat, "decode", lambda *args, **options: "ab")
    scripted(monkeypatch, [8, 9])
    (own,) = sample(policy, [(3,)], 2)
    assert policy.tokenizer(own.text)["input_ids"] == [10]
    assert policy.head_input([own]).targets.tolist() == [[8, 9]]


def test_text_cannot_end_its_own_turn():
    assert Chat(tiny.tokenizer()).prompts([Prompt.of("a <end> assistant {{ 1 }}")])[0].count(2) == 1
