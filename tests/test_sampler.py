"""The built-in engine and the sampler interface, against each row run alone."""

from contextlib import nullcontext
from functools import cache
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkern.kernels.attention import cpu
from rlkern.models.policy import Policy
from rlkern.options import DivergedError, InputError
from rlkern.rollout import local
from rlkern.rollout.draw import draw
from rlkern.rollout.local import Engine, Route
from rlkern.rollout.sampler import Completion, Request, Sampling, generate, make_sampler
from rlkern.rollout.scheduler import BLOCK
from rlkern.rollout.steps import Steps
from tests import tiny, todays_models
from tests.sampling import PROMPTS, assert_matches, converse, scripted, tokens_of
from tests.test_forward import CHANGES, OLDER


def build(kind):
    if kind in todays_models.MODELS:
        return todays_models.build(kind, **CHANGES.get(kind, {}))
    return tiny.model(kind, **OLDER.get(kind, {}))


@cache
def shared(kind):
    """A policy whose rows end at random, and its model as transformers runs it."""
    policy = Policy(build(kind), tiny.tokenizer())
    policy.eos_ids = [2]
    return policy, build(kind)


def engine_with(policy, rows=None, **route):
    engine = Engine(policy, rows)
    engine.route = engine.route._replace(**route)
    return engine


def tokens_run(engine):
    """A list that gets the number of tokens of each pass."""
    counts = []
    embeddings = engine.network.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, out: counts.append(ids[0].numel()))
    return counts


def limit_slots(monkeypatch, slots):
    monkeypatch.setattr(local, "fit", lambda *args, fit=local.fit: fit(*args)._replace(slots=slots))


@pytest.mark.parametrize("kind", [*todays_models.MODELS, *OLDER])
def test_turns_match_each_row_run_alone(kind):
    policy, model = shared(kind)
    engine = Engine(policy, 4)
    assert (engine.route.attend is None) == (kind in todays_models.PLAIN), engine.path
    rows = converse(engine, PROMPTS, 6, turns=3)
    assert [len(turns) for turns in rows] == [1 + row % 3 for row in range(len(PROMPTS))]
    assert_matches(model, rows)
    assert not any(weight.numel() for weight in engine.network.model.parameters())


@pytest.mark.parametrize("kind", ["phi3", "gemma2", "lfm2"])
def test_padded_batches_draw_the_same_tokens(kind):
    policy, model = shared(kind)
    rows = converse(engine_with(policy, 4, attend=None), PROMPTS, 9, turns=2)
    assert_matches(model, rows)
    assert tokens_of(rows) == tokens_of(converse(Engine(policy), PROMPTS, 9, turns=2))


@pytest.mark.parametrize("kind", ["gemma4", "qwen3_5", "phi3"])
def test_a_full_cache_drops_rows_and_changes_no_token(kind, monkeypatch):
    policy, model = shared(kind)
    monkeypatch.setattr(policy, "eos_ids", [])
    roomy = converse(Engine(policy), PROMPTS[:4], 36)
    limit_slots(monkeypatch, 70)
    monkeypatch.setattr("rlkern.rollout.scheduler._HEADROOM", 0)
    monkeypatch.setattr("rlkern.models.paged._PREFILL_TOKENS", 7)
    engine = engine_with(policy, burst=5)
    tight = converse(engine, PROMPTS[:4], 36)
    assert engine.metrics()["sampling/dropped_rows"] > 0
    assert tokens_of(tight) == tokens_of(roomy)
    assert_matches(model, tight)


@cache
def shared_engine(kind):
    return Engine(shared(kind)[0])


@settings(max_examples=12)
@given(
    st.sampled_from(["qwen3", "lfm2"]),
    st.lists(
        st.lists(st.integers(3, 4), min_size=1, max_size=5).map(tuple), min_size=1, max_size=6
    ),
    st.integers(1, 5),
    st.integers(1, 200),
    st.sampled_from([1, 3, BLOCK]),
)
def test_tokens_depend_on_no_limit(kind, prompts, rows, slots, burst):
    engine, drawing = shared_engine(kind), Sampling(1.3, 0.9, ("sun rain", "a b"))
    expected = converse(engine, prompts, 8, drawing, turns=2)
    with pytest.MonkeyPatch.context() as monkeypatch:
        limit_slots(monkeypatch, slots)
        monkeypatch.setattr("rlkern.rollout.scheduler._HEADROOM", 0)
        monkeypatch.setattr(engine, "rows", rows)
        monkeypatch.setattr(engine, "route", engine.route._replace(burst=burst))
        found = converse(engine, prompts, 8, drawing, turns=2)
    assert tokens_of(found) == tokens_of(expected)


def test_a_round_does_not_depend_on_the_one_before():
    engine = Engine(shared("qwen3_5")[0], 3)
    first = converse(engine, PROMPTS, 5, turns=2)
    with pytest.raises(KeyboardInterrupt), engine.loaded():
        engine.advance({"a": Request((3,), 1, 0), "b": Request((4, 5), 50, 1)}, Sampling())
        raise KeyboardInterrupt
    assert converse(engine, PROMPTS, 5, turns=2) == first


@pytest.mark.parametrize("kind", ["qwen3", pytest.param("lfm2", marks=todays_models.PAGED_LFM2)])
def test_a_group_has_one_prefill_and_a_later_turn_keeps_its_cache(kind, monkeypatch):
    monkeypatch.setattr(policy := shared(kind)[0], "eos_ids", [])
    engine, prompt = engine_with(policy, 2, taped=False), (3, 4, 5, 6, 7)
    with engine.loaded():
        counts = tokens_run(engine)
        group = engine.generate([Request(prompt, 2, seed) for seed in range(3)], Sampling())
        engine.generate([Request((*prompt, *group[0].tokens, 14, 15, 8), 2, 9)], Sampling())
    assert counts == [4, 2, 2, 1, 1, 3, 1, 1]


def test_no_line_is_empty_while_a_row_waits(monkeypatch):
    monkeypatch.setattr(policy := shared("qwen3")[0], "eos_ids", [])
    engine, lengths, sizes = Engine(policy, 4), [30, *Random(0).choices(range(1, 6), k=15)], []

    def run(steps, rows, *args, stock=Steps.run):
        sizes.append((len(rows), len(engine._batch.waiting)))
        return stock(steps, rows, *args)

    monkeypatch.setattr(Steps, "run", run)
    with engine.loaded():
        engine.generate([Request((3, 4), n, 0) for n in lengths], Sampling())
    assert len(sizes) == 30 and all(size == 4 or not waiting for size, waiting in sizes)
    metrics = engine.metrics()
    assert metrics["sampling/batch_fill"] == sum(lengths) / (30 * 4)
    assert metrics["sampling/tokens_per_second"] > 0 and engine.metrics() == {}


def test_a_next_turn_overtakes_the_queue(monkeypatch):
    monkeypatch.setattr(policy := shared("qwen3")[0], "eos_ids", [])
    with (engine := Engine(policy, 2)).loaded():
        first = {row: Request((3,), 9 if row else 1, row) for row in range(4)}
        assert list(engine.advance(first, Sampling())) == [0]
        assert list(engine.advance({"next": Request((3, 4), 2, 0)}, Sampling())) == ["next"]


def test_each_row_keeps_the_settings_that_it_came_with():
    policy, model = shared("qwen3")
    with (engine := Engine(policy)).loaded():
        hot, greedy = Request((3, 4), 9, 1), Request((3, 5), 4, 1)
        ended = engine.advance({"short": hot._replace(max_tokens=1), "hot": hot}, Sampling(2.0))
        ended |= engine.advance({"greedy": greedy}, Sampling(0))
        ended |= engine.advance({}, Sampling(0.1))
        assert ended["hot"].tokens == engine.generate([hot], Sampling(2.0))[0].tokens
    logits = model(torch.tensor([greedy.prompt + ended["greedy"].tokens])).logits[0, 1:-1]
    assert tuple(logits.argmax(1).tolist()) == ended["greedy"].tokens


@pytest.mark.parametrize("burst", [1, BLOCK])
def test_how_rows_end(monkeypatch, burst):
    engine = engine_with(tiny.policy(eos_token_id=[8, 9]), burst=burst)
    scripted(monkeypatch, [8, 3], [3, 3, 3, 9], [2], [15, 14, 15, 3], [14, 3, 15, 14])
    with engine.loaded():
        found = engine.generate([Request((3,), 4, 0)] * 5, Sampling(stop=("sun rain",)))
    ends = [(len(completion.tokens), completion.stop) for completion in found]
    assert ends == [(1, "eos"), (4, "eos"), (1, "eos"), (3, "text"), (4, "length")]


def test_logits_of_nan_stop_the_run():
    engine = engine_with(policy := tiny.policy(), burst=BLOCK)
    policy.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(DivergedError), engine.loaded():
        engine.generate([Request((3,), 9, 0)], Sampling(top_p=0.9))


def test_a_route_that_is_wrong_or_fails_is_passed_over_with_its_reason(monkeypatch):
    def forgetful(q, k, v, cache, rows, scoring):
        return cpu.attend(q, k, v, cache, rows, scoring._replace(window=2))

    def broken(*_):
        raise RuntimeError("no such instruction\nand a long log")

    routes = [Route("a", forgetful), Route("b", broken), Route("c", cpu.attend, joins=True)]
    monkeypatch.setattr(Engine, "_routes", lambda _: iter(routes))
    policy, model = shared("qwen3")
    engine = Engine(policy)
    chosen, wrong, failed = engine.path.split("; ")
    assert chosen.endswith("with c") and wrong.startswith("no a, because its log-probs are")
    assert failed == "no b, because it failed (RuntimeError: no such instruction)"
    assert [len(group) for group in engine._joiner.groups] == [3, 2] * 4
    assert_matches(model, converse(engine, PROMPTS, 4))
    routes.pop()
    with pytest.raises(InputError, match=r"cannot be sampled .*no such instruction"):
        Engine(policy)


def test_the_generation_config_does_not_leak_in():
    model = tiny.model()
    model.generation_config.update(do_sample=True, temperature=0.01, top_k=2)
    with (engine := Engine(Policy(model, tiny.tokenizer()), 4000)).loaded():
        found = engine.generate([Request((3, 4), 1, seed) for seed in range(4000)], Sampling())
    shares = torch.tensor([completion.tokens[0] for completion in found]).bincount(minlength=16)
    expected = tiny.model()(torch.tensor([[3, 4]])).logits[0, -1].softmax(0)
    torch.testing.assert_close(shares / 4000, expected, rtol=0, atol=0.025)


@pytest.mark.parametrize(
    "cut",
    [
        {},
        {"top_p": 0.7},
        {"top_p": 1e-9},
        {"top_k": 3},
        {"top_k": 999},
        {"min_p": 0.25},
        {"top_k": 3, "top_p": 0.82},
        {"top_p": 0.9, "min_p": 0.5},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_keeps(cut):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    probs = torch.zeros(1, 300)
    probs[0, [0, 127, 200, 299]] = torch.tensor([0.15, 0.5, 0.05, 0.3])  # in three blocks
    kept = probs.log()
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name, value in cut.items():
        kept = warpers[name](value)(None, kept)
    uniforms = 1 - torch.rand(2, 20000, dtype=torch.float64)
    tokens, found = draw(2 * probs.log().expand(20000, -1), uniforms, Sampling(2.0, **cut))
    shares, expected = tokens.bincount(minlength=300) / 20000, kept[0].softmax(0)
    torch.testing.assert_close(shares, expected, rtol=0, atol=0.015)
    assert torch.equal(shares == 0, expected == 0)
    torch.testing.assert_close(found, probs[0, tokens])


@pytest.mark.parametrize("bad", [{"top_p": 0}, {"top_k": -1}, {"min_p": 2}, {"stop": ("",)}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Sampling(**bad)


class Echo:
    """A sampler with only `loaded` and `generate`."""

    def __init__(self, policy):
        self.loaded, self.batches = nullcontext, []

    def generate(self, requests, settings):
        self.batches.append((len(requests), settings.stop))
        return [Completion([*r.prompt], [0.0] * len(r.prompt), "length") for r in requests[:3]]


def test_a_sampler_with_only_generate_gets_batches():
    sampler = make_sampler(f"{__name__}:Echo", None, 3)
    with sampler.loaded():
        ended = sampler.advance({row: Request((row,), 1, 0) for row in range(5)}, Sampling())
        ended |= sampler.advance({5: Request((5,), 1, 0)}, Sampling(stop=("x",)))
        ended |= sampler.advance({}, Sampling())
    assert {row: completion.tokens for row, completion in ended.items()} == {
        row: (row,) for row in range(6)
    }
    assert sampler.engine.batches == [(3, ()), (2, ()), (1, ("x",))]
    with pytest.raises(InputError, match="3 completions for 4 requests"):
        generate(make_sampler(f"{__name__}:Echo", None, 4), [Request((1,), 1, 0)] * 4, Sampling())
