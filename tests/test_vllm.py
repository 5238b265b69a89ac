"""`--sampler vllm` against a stand-in, for what the real library cannot show without a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch

from rlkern.models.policy import Policy
from rlkern.models.tuning import Tuning
from rlkern.options import InputError, RunError
from rlkern.rollout import vllm
from rlkern.rollout.sampler import Sampling, make_sampler
from tests import tiny
from tests.sampling import PROMPTS, assert_matches, converse


class GreedyLLM:
    """The calls of `vllm.LLM` and its engine that rlkern makes. Deep sleep loses the weights."""

    def __init__(self, folder, **options):
        self.llm_engine, self.model, self.options = self, tiny.model(), options
        self.engine_core, self.requests, self.asleep, self.calls = self, {}, set(), []

    def shutdown(self):
        self.calls.append("shutdown")
        torch.distributed.destroy_process_group()

    def sleep(self, level):
        assert not self.requests
        self.calls.append(f"sleep {level}")
        self.asleep = {"weights", "kv_cache"}
        for weight in self.model.parameters() if level == 2 else ():
            weight.data.normal_()

    def wake_up(self, tags=("weights", "kv_cache")):
        self.asleep -= set(tags)

    def is_sleeping(self):
        return bool(self.asleep)

    def collective_rpc(self, method, kwargs):
        assert self.asleep == {"kv_cache"}  # the weights must be there, and the cache need not be
        self.calls.append(method)
        self.model.load_state_dict(dict(kwargs["weights_iterator"]))

    def apply_model(self, function): ...
    def remove_lora(self, number): ...

    def reset_prefix_cache(self):
        self.calls.append("reset")

    def add_request(self, name, prompt, parameters, lora_request):
        self.requests[name] = prompt["prompt_token_ids"], parameters.max_tokens

    def abort_request(self, names):
        self.requests = {name: rest for name, rest in self.requests.items() if name not in names}

    @torch.no_grad()
    def step(self):
        assert not self.asleep
        for name, (context, left) in list(self.requests.items()):
            best = self.model(torch.tensor([context])).logits[0, -1].log_softmax(0).max(0)
            token, logprob = best.indices.item(), SimpleNamespace(logprob=best.values.item())
            self.requests[name] = [*context, token], left - 1
            self.abort_request([name] if left == 1 else [])
            new = SimpleNamespace(token_ids=[token], logprobs=[{token: logprob}])
            yield SimpleNamespace(request_id=name, outputs=[new], finished=left == 1)


@pytest.fixture
def stand_in(monkeypatch):
    library = SimpleNamespace(
        __version__="0",
        LLM=GreedyLLM,
        SamplingParams=SimpleNamespace,
        sampling_params=SimpleNamespace(RequestOutputKind=SimpleNamespace(DELTA=1, FINAL_ONLY=2)),
        lora=SimpleNamespace(request=SimpleNamespace(LoRARequest=lambda *_: None)),
    )
    monkeypatch.setattr(vllm, "_import_vllm", lambda: library)


def test_it_sleeps_between_rounds_and_stops_if_a_sync_is_lost(stand_in):
    policy = tiny.policy()
    sampler = vllm.VLLM(policy, enable_sleep_mode=True)
    for _ in range(2):
        assert_matches(policy.model, converse(sampler, PROMPTS, 3, Sampling(stop=("a",)), turns=2))
        policy.model.lm_head.weight.data.normal_(0, 0.1)
    assert sampler.llm.calls == ["sleep 2", *["reload_weights", "reset", "sleep 2"] * 2]
    sampler.llm.collective_rpc = lambda *_, **__: None
    with pytest.raises(RunError, match="does not sample from the policy"), sampler.loaded():
        pass
    assert sampler.llm.is_sleeping() and not sampler.exact


def test_under_lora_the_base_is_sent_once_and_kept(stand_in):
    policy = Policy(tiny.model(), tiny.tokenizer(), None, Tuning(lora_rank=12))
    sampler = vllm.VLLM(policy, enable_sleep_mode=True)
    for _ in range(2):
        converse(sampler, PROMPTS[:1], 1)
    assert sampler.llm.calls == ["sleep 2", "reload_weights", *["reset", "sleep 1"] * 2]
    assert sampler.llm.options["max_lora_rank"] == 16
    policy.model.lm_head.requires_grad_()
    with pytest.raises(InputError, match="plain LoRA"):
        vllm.VLLM(policy)


def test_closing_it_shuts_vllm_down_and_keeps_the_ranks_group(stand_in):
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        (sampler := vllm.VLLM(tiny.policy())).close()
        assert sampler.llm.calls == ["shutdown"] and distributed.is_initialized()
    finally:
        distributed.destroy_process_group()


def test_without_the_library_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(InputError, match="`vllm` extra"):
        make_sampler("vllm", None, None)
