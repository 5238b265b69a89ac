"""`--sampler vllm` against the real library. It is skipped where vLLM is not installed."""

from importlib.util import find_spec

import pytest
import torch

from rlkern.models.policy import Policy
from rlkern.models.tuning import Tuning
from rlkern.options import RunError
from rlkern.rollout.local import Engine
from rlkern.rollout.sampler import Request, Sampling, generate
from rlkern.rollout.vllm import VLLM
from tests import tiny
from tests.sampling import PROMPTS, assert_matches, converse, tokens_of

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")


@pytest.mark.parametrize("rank", [0, 4])
def test_vllm_follows_the_weights(rank, monkeypatch):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = tiny.model("qwen3", head_dim=64, hidden_size=128, tie_word_embeddings=True)
    model.get_input_embeddings().weight.data /= 4
    policy = Policy(model, tiny.tokenizer(), device, Tuning(rank))
    sampler = VLLM(policy, 4)
    for _ in range(3):
        rows = converse(sampler, PROMPTS, 6, Sampling(stop=("sun", "a b")), turns=3)
        assert_matches(policy.model, rows, 1e-4 if device.type == "cpu" else 0.2)
        assert {completion.stop for turns in rows for _, completion in turns} >= {"text", "length"}
        for weight in policy.trainable().values():
            weight.data += 0.03 * torch.randn_like(weight)
    assert 0 < sampler.metrics()["sampling/batch_fill"] <= 1
    if device.type == "cpu":
        for settings in (Sampling(0), Sampling(top_k=1), Sampling(min_p=1.0), Sampling(top_p=1e-6)):
            found, expected = (converse(s, PROMPTS, 5, settings) for s in (sampler, Engine(policy)))
            assert tokens_of(found) == tokens_of(expected)

    with pytest.raises(KeyboardInterrupt), sampler.loaded():
        sampler.advance({0: Request((3,), 1, 0), 1: Request((4,), 99, 1)}, Sampling(2.0))
        raise KeyboardInterrupt
    with sampler.loaded():
        assert len(generate(sampler, [Request((3,), 2, 0)], Sampling())) == 1
    monkeypatch.setattr(sampler.llm, "collective_rpc", lambda *_, **__: None)
    monkeypatch.setattr(sampler, "_write_adapter", lambda: None)
    for weight in policy.trainable().values():
        weight.data += 0.3 * torch.randn_like(weight)
    with pytest.raises(RunError, match="does not sample from the policy"), sampler.loaded():
        pass
