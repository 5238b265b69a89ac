"""The CUDA block's indexing, reductions and overflow path, run on OS threads."""

import importlib
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest
import torch

import rlkern
from rlkern.kernels.head import select_rows
from tests import oracle
from tests.oracle import assert_near, batch, doubles, with_grads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the build line is for Linux")


@pytest.fixture(scope="module", autouse=True)
def emulated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda_on_host")
    includes = [f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
    source, flags = (
        Path(__file__).with_name("cuda_on_host.cpp"),
        ["-std=c++20", "-shared", "-fPIC", "-pthread"],
    )
    subprocess.run(["c++", *flags, *includes, source, "-o", folder / "cuda_on_host.so"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        rows = select_rows("cpu", torch.device("cpu"), torch.float32)
        patch.setattr(rows, "module", importlib.import_module("cuda_on_host"))
        yield


@pytest.mark.parametrize("vocab", [5, 512, 2051])
@pytest.mark.parametrize(
    "head", [{}, {"softcap": 20.0, "temperature": 0.1}, {"temperature": 0.1}], ids=str
)
@pytest.mark.parametrize("entropy", [False, True])
def test_head(vocab, head, entropy):
    hidden, weight, targets, mask = batch(2, 4, vocab=vocab)
    exact, count = doubles(hidden, weight), 1 + entropy
    ours = rlkern.linear_logprobs(
        hidden, weight, targets, mask=mask, entropy=entropy, backend="cpu", **head
    )
    theirs = oracle.scores(*exact, targets, mask, **head)
    assert_near(
        with_grads(sum(ours[:count]).sum(), [hidden, weight]),
        with_grads(sum(theirs[:count]).sum(), exact),
    )


def test_unaligned_and_masked_rows():
    logits, targets = (
        torch.randn(2, 4, 1031, requires_grad=True),
        torch.tensor([[0, -100, 1030]] * 2),
    )
    ours, (exact,) = (
        rlkern.token_logprobs(logits[:, 1:], targets, backend="cpu").logprobs,
        doubles(logits),
    )
    assert_near(
        with_grads(ours.sum(), logits),
        with_grads(oracle.logit_scores(exact[:, 1:], targets)[0].sum(), exact),
    )
