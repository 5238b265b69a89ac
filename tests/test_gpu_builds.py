"""What can be known about the GPU code without a GPU: that it compiles, and compiles well."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
triton = pytest.importorskip("triton")
# The most KiB of shared memory for one block, from the CUDA programming guide.
SHARED = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.fixture(scope="module")
def reports():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.compile_triton"]
    running = {
        arch: subprocess.Popen([*command, str(arch)], cwd=ROOT, env=env, stdout=subprocess.PIPE)
        for arch in (80, 90)
    }
    return {arch: json.loads(process.communicate()[0]) for arch, process in running.items()}


@pytest.mark.parametrize("arch", [80, 90])
def test_every_triton_kernel_compiles_once_with_no_spills(reports, arch):
    sources = "".join(path.read_text() for path in ROOT.glob("rlkern/kernels/**/triton*.py"))
    compiled = reports[arch]["kernels"]
    unused = {"persistent_kernel"} if arch < 90 else set()
    wanted = set(re.findall(r"def (\w+_kernel)\(", sources)) - unused
    assert {entry["kernel"] for entry in compiled} == wanted
    assert [entry for entry in compiled if entry["stack"]] == []
    assert reports[arch]["recompiled"] == 0
    assert [entry for entry in compiled if entry["shared"] > SHARED[arch] * 1024] == []


@pytest.mark.parametrize(
    ("arch", "kernel", "features"),
    [
        (80, "_span_kernel", {"cp.async.cg"}),
        (90, "_span_kernel", {"cp.async.cg"}),
        (90, "matmul_kernel", {"wgmma", "cp.async.bulk.tensor"}),
        (90, "persistent_kernel", {"wgmma", "cp.async.bulk.tensor"}),
        (90, "divergence_kernel", {"ld.global.v4"}),
        (80, "matmul_kernel", {"cp.async.cg"}),
        (90, "score_kernel", {"ld.global.v4"}),
        (90, "gradient_kernel", {"ld.global.v4"}),
    ],
)
def test_kernels_use_the_wide_instructions(reports, arch, kernel, features):
    assert all(
        features <= set(entry["features"])
        for entry in reports[arch]["kernels"]
        if entry["kernel"] == kernel
    )


@pytest.mark.skipif(not os.environ.get("RLKERN_ALL_TARGETS"), reason="set RLKERN_ALL_TARGETS=1")
@pytest.mark.parametrize("arch", [86, 89, 100, 120])
def test_every_triton_kernel_fits_the_other_cards(arch):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.compile_triton", str(arch)]
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))
    compiled = report["kernels"]
    assert report["recompiled"] == 0
    assert [entry for entry in compiled if entry["shared"] > SHARED[arch] * 1024] == []
    # On sm_100 the row kernel spills four registers for fp32 logits with a softcap.
    allowed = {"score_kernel": 16} if arch == 100 else {}
    assert [entry for entry in compiled if entry["stack"] > allowed.get(entry["kernel"], 0)] == []
    assert any(entry["kernel"] == "persistent_kernel" for entry in compiled) == (arch >= 90)


def test_the_cuda_extension_is_built_for_both_generations_with_no_spills():
    wanted = os.environ.get("RLKERN_CUDA")
    if wanted == "0" or not (wanted or shutil.which("nvcc")):
        pytest.skip("the CUDA extension is not built here")
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", find_spec("rlkern._cuda").origin]
    usage = subprocess.check_output(command, text=True)
    assert {"sm_80", "sm_90"} <= set(re.findall(r"sm_\d+", usage))
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
