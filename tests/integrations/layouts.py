"""Under torchrun: each distributed layout against one process. It prints what passed."""

import contextlib
import functools
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import rlkern
from rlkern.head import accumulation
from tests import oracle, tiny, tuner_on_ranks
from tests.test_forward import tokens_run

warnings.filterwarnings("error", "rlkern uses the full logits")
MESH = dist.device_mesh.init_device_mesh("cpu", (2,))
RANK = dist.get_rank()
IDS = torch.randint(3, 16, (4, 6), generator=torch.Generator().manual_seed(0))
IDS[:, :2] = torch.tensor([3, 3, 4, 4])[:, None]  # each rank's rows share a prefix


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def fsdp(units, **options):
    def wrap(model):
        for unit in (*model.model.layers, *units(model), model):
            fully_shard(unit, mesh=MESH, reshard_after_forward=True, **options)
        return model

    return wrap


def colwise(**options):
    return lambda model: parallelize_module(model, MESH, {"lm_head": ColwiseParallel(**options)})


def by_logprobs(model, ids):
    return rlkern.model_logprobs(model, ids, entropy=True, memory_budget=1000)


def by_head(model, ids):
    head = rlkern.model_head(model, ids)
    return rlkern.linear_logprobs(
        head.hidden, head.weight, head.targets, mask=head.mask, entropy=True, **head.options
    )


def check_model(wrap, *, same_batch=False, frozen=False, tolerance=1e-4):
    plain, model = (
        tiny.model("gemma2", final_logit_softcapping=2.0, tie_word_embeddings=False) for _ in "ab"
    )
    for network in (plain, model):
        network.lm_head.requires_grad_(not frozen)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    counts, wrapped = tokens_run(model), wrap(model)
    for score in (by_logprobs, by_head, by_logprobs):  # the first call probes; the gradients add up
        ids = IDS if same_batch else IDS[2 * RANK : 2 * RANK + 2]
        scores = score(wrapped, ids)
        assert counts[-1] == 5 * len(ids) - 2 * (len(ids) // 2)
        (scores.logprobs + scores.entropy).mean().backward()
        sum(oracle.logit_scores(plain(IDS).logits[:, :-1], IDS[:, 1:])).mean().backward()
    ours, expected = (
        [whole(p.grad) for p in network.parameters() if p.requires_grad]
        for network in (model, plain)
    )
    oracle.assert_near(ours, [grad.double() for grad in expected], tolerance)


def check_sharded_head():
    torch.manual_seed(0)
    hidden, weight, targets, mask = oracle.batch(spread=6)
    bias, advantages = torch.randn(131, requires_grad=True), torch.randn(4)
    for backend in ("torch", "cpu"):
        for rows, frozen, head in [
            (100, False, {}),
            (3, False, {"softcap": 9.0}),
            (3, True, {"temperature": 0.05}),
        ]:
            exact = oracle.doubles(hidden, weight, bias)
            shards = [
                distribute_tensor(t.detach(), MESH, [Shard(0)]).requires_grad_(not frozen)
                for t in (weight, bias)
            ]
            options = {"bias": shards[1], "memory_budget": rows * 600, "backend": backend, **head}
            with oracle.Watch() as watch:
                ours = rlkern.grpo_loss(
                    hidden, shards[0], targets, mask, advantages, entropy_coef=0.3, **options
                )
            assert weight.numel() * 4 not in watch.sizes
            logprobs, entropy = oracle.scores(*exact[:2], targets, mask, exact[2], **head)
            theirs, count = (
                oracle.grpo(logprobs, entropy, mask, advantages.double(), entropy_coef=0.3),
                1 if frozen else 3,
            )
            found = [
                ours.logprobs,
                *map(whole, oracle.with_grads(ours.loss, [hidden, *shards][:count])),
            ]
            oracle.assert_near(found, [logprobs, *oracle.with_grads(theirs, exact[:count])])
    sure = distribute_tensor(torch.tensor([[0.0], [0.0], [20.0]]), MESH, [Shard(0)])
    logprob = rlkern.linear_logprobs(torch.ones(1, 1), sure, torch.tensor([2])).logprobs.item()
    assert logprob == pytest.approx(-4.122307e-9, rel=1e-4, abs=0)


class Tied(torch.nn.Module):
    def __init__(self, tied):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids, rows):
        options = {"memory_budget": oracle.budget(rows, self.head.weight), "accumulate_grad": True}
        return rlkern.sft_loss(
            self.embedding(ids), self.head.weight, ids.flip(1), None, **options
        ).loss


def check_accumulation(wrap, unsynced):
    """Two micro-batches without a reduction and two with one, in one chunk and in several."""
    for tied, rows in itertools.product((False, True), (100, 5)):
        plain, model = Tied(tied), Tied(tied)
        wrapped = wrap(model)
        with mock.patch.object(accumulation, "_hooked", wraps=accumulation._hooked) as reached:
            for step in range(4):
                with unsynced(wrapped) if step < 2 else contextlib.nullcontext():
                    wrapped((IDS[2 * RANK : 2 * RANK + 2] + step) % 16, rows).backward()
                ids = (IDS + step) % 16
                logits = plain.head(plain.embedding(ids)).transpose(1, 2)
                torch.nn.functional.cross_entropy(logits, ids.flip(1)).backward()
        assert reached.called
        ours, expected = ([whole(p.grad) for p in each.parameters()] for each in (model, plain))
        torch.testing.assert_close(ours, expected)


@contextlib.contextmanager
def fsdp_unsynced(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def check_accumulation_in_each_layout():
    ddp = torch.nn.parallel.DistributedDataParallel
    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):
        check_accumulation(functools.partial(ddp, **options), ddp.no_sync)
    check_accumulation(functools.partial(fully_shard, mesh=MESH), fsdp_unsynced)


def check_refusals():
    torch.manual_seed(0)
    hidden, weight, targets, _ = oracle.batch()
    with pytest.raises(ValueError, match="the same on every rank"):
        rlkern.linear_logprobs(
            hidden + RANK, distribute_tensor(weight.detach(), MESH, [Shard(0)]), targets
        )
    for place in (Shard(1), Replicate()):
        with pytest.raises(ValueError, match=r"Shard\(0\)"):
            rlkern.linear_logprobs(
                hidden, distribute_tensor(weight.detach(), MESH, [place]), targets
            )
    with (
        pytest.raises(ValueError, match="one rank's shard"),
        pytest.warns(UserWarning, match="full logits"),
    ):
        rlkern.model_logprobs(colwise()(tiny.model()), IDS)


BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
CHECKS = {
    "ddp": lambda: check_model(torch.nn.parallel.DistributedDataParallel),
    "ddp finding unused parameters": lambda: check_model(
        lambda m: torch.nn.parallel.DistributedDataParallel(m, find_unused_parameters=True)
    ),
    "fsdp root": lambda: check_model(fsdp(lambda m: [])),
    "fsdp with the norm": lambda: check_model(fsdp(lambda m: [[m.model.norm, m.lm_head]])),
    "fsdp own unit": lambda: check_model(fsdp(lambda m: [m.lm_head])),
    "fsdp own unit, frozen": lambda: check_model(fsdp(lambda m: [m.lm_head]), frozen=True),
    "fsdp own unit, bf16": lambda: check_model(
        fsdp(lambda m: [m.lm_head], mp_policy=BF16), tolerance=0.1
    ),
    "tensor parallel": lambda: check_model(colwise(output_layouts=Replicate()), same_batch=True),
    "sharded head": check_sharded_head,
    "accumulate_grad": check_accumulation_in_each_layout,
    "refusals": check_refusals,
    "the tuner's choice": tuner_on_ranks.check,
}
for name, check in CHECKS.items():
    check()
    if RANK == 0:
        print(f"passed: {name}", flush=True)
dist.destroy_process_group()
