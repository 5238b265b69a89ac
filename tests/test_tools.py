"""Installing, importing, `doctor`, `bench` and the GPU check's runner."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rlkern.cli import main
from tests import tiny


def python(code):
    root = Path(__file__).parents[1]
    return subprocess.run(
        [sys.executable, "-c", code], cwd=root, text=True, capture_output=True, check=True
    ).stdout


def test_the_core_loads_nothing_heavier_than_torch():
    code = """
import sys, rlkern, rlkern.cli, rlkern.rewards
assert "torch" not in sys.modules
import torch
x = torch.ones(2, 3, requires_grad=True)
rlkern.grpo_loss(x, x, torch.tensor([0, 1]), None, torch.ones(2)).loss.backward()
print(sorted({"transformers", "triton", "torch._dynamo", "accelerate", "sympy"} & set(sys.modules)))
"""
    assert python(code) == "[]\n"


def test_it_works_with_no_extension_and_no_triton():
    code = """
import sys
sys.modules.update({"rlkern._cpu": None, "rlkern._cuda": None, "triton": None})
import torch, rlkern, rlkern.cli
inputs = torch.zeros(1, 2), torch.tensor([0])
print(f"{rlkern.token_logprobs(*inputs).logprobs.item():.4f}")
try:
    rlkern.token_logprobs(*inputs, backend="cpu")
except ValueError as error:
    print(error)
rlkern.cli.main(["doctor"])
"""
    lines = python(code).splitlines()
    assert lines[0] == "-0.6931"
    assert "backend='cpu' cannot run: it is not installed" in lines[1]
    assert [line.split()[:2] for line in lines[3:6]] == [
        ["torch", "live"],
        ["cpu", "off:"],
        ["triton", "off:"],
    ]


@pytest.mark.parametrize(
    "options",
    [[], ["--loss=dpo", "--masked=0.5", "--frozen"], ["--support=4", "--zero-advantage=0.5"]],
)
def test_bench_takes_a_models_head_and_compares_like_with_like(tmp_path, capsys, options):
    tiny.config("gemma2", final_logit_softcapping=3.0).save_pretrained(tmp_path)
    providers = "--providers=bare,rlkern,eager,rlkern:torch"
    main(
        [
            "bench",
            f"--model={tmp_path}",
            "--tokens=32",
            "--dtype=float32",
            providers,
            "--json",
            *options,
        ]
    )
    report = json.loads(capsys.readouterr().out)
    assert [report["case"][name] for name in ("hidden", "vocab", "softcap")] == [32, 16, 3.0]
    for name in ("rlkern", "eager", "rlkern:torch"):
        assert (
            report["results"][name]["grad_error"] < 1e-4
            and report["results"][name]["logprob_error"] < 1e-4
        )


def test_bench_table_says_why_a_provider_is_missing(capsys):
    main(
        [
            "bench",
            "--tokens=8",
            "--hidden=8",
            "--vocab=9",
            "--device=cpu",
            "--providers=rlkern,rlkern:cuda",
        ]
    )
    assert "needs cuda tensors" in capsys.readouterr().out.splitlines()[-1]
