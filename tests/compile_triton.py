"""Compiles every Triton kernel for a GPU without one, and prints each one's resources as JSON.

It runs the real launchers with the launch itself replaced, so that what is compiled is the
specialisation that a GPU would get. Run it without TRITON_INTERPRET, and give it an architecture, such as 90.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import rlkern
from rlkern.head import token_loss
from rlkern.kernels.attention import triton as decoding
from rlkern.kernels.attention import triton_split
from rlkern.kernels.attention.reference import KeyValues, Rows, Scoring
from rlkern.kernels.deberta import triton as deberta
from rlkern.kernels.deberta.reference import Norm, Packing, Positions
from rlkern.kernels.head import (
    matmuls,
    routes,
    triton_divergence,
    triton_matmul,
    triton_rows,
    triton_scaling,
)
from rlkern.kernels.head.contract import Transform
from rlkern.kernels.head.routes import DEFAULT_TILE, candidate_tiles
from rlkern.kernels.losses import triton_advantages, triton_policy, triton_preference
from rlkern.kernels.support import triton as support
from rlkern.objectives.policy import PolicyBatch
from rlkern.objectives.preference import PreferenceBatch
from rlkern.objectives.settings import PolicySettings, PreferenceSettings, Shaping

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
COMPILED = {}


def compile_instead(kernel, *args, grid, warmup, **keywords):
    backend = make_backend(TARGET)
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = binder(*args, **keywords)
    key = (kernel.__name__, str(specialization), str(options))
    if key in COMPILED:
        return
    options, signature, constants, attributes = kernel._pack_args(
        backend, keywords, bound, specialization, options
    )
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, target=TARGET, options=options.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    ptx = compiled.asm["ptx"]
    COMPILED[key] = {
        "kernel": kernel.__name__,
        "options": {**keywords, "dtype": str(args[0].dtype)},
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "features": [
            word
            for word in ("wgmma", "cp.async.bulk.tensor", "cp.async.cg", "ld.global.v4")
            if word in ptx
        ],
    }


@patch.object(routes, "choose", lambda *_: routes.Route("triton", tokens=True))
@patch.object(matmuls, "matmul_dtype", lambda dtype, device: dtype)
@patch.object(matmuls, "project", lambda *_: None)
@patch.object(matmuls, "multiply", lambda *_, add: None)
@patch.object(token_loss, "_counted", lambda args, *_: (*[args.targets.numel()] * 2, False))
def launch_token_losses(count, value):
    """Through the public functions, whose views and spans decide what is compiled."""
    hidden, weight = (
        torch.empty(shape, dtype=torch.bfloat16).requires_grad_()
        for shape in ((2, count, 1088), (64, 1088))
    )
    floats, bias = torch.zeros(2, count), weight.detach()[:, 0]
    given = {"old_logprobs": floats, "ref_logprobs": floats, "weights": floats, "bias": bias}
    batch = (hidden, weight, floats.long(), floats.bool())
    rlkern.sft_loss(*batch).loss.backward()
    options = {"loss_type": "grpo", "beta": value, "normalizer": value, **given}
    rlkern.grpo_loss(*batch, floats[:, 0], **options).loss.backward()


def launch_all(count, value):
    """`count` is a length and `value` a hyper-parameter. Neither may change what is compiled."""
    ids, floats = torch.zeros(count + 1, dtype=torch.long)[count % 2 :][:count], torch.zeros(count)
    plain, capped = Transform.of(1, None, value), Transform.of(1, 30, value)
    for dtype, transform in [
        (torch.bfloat16, plain),
        (torch.bfloat16, capped),
        (torch.float32, capped),
        (torch.float16, plain),
    ]:
        logits = torch.empty(count, 50304, dtype=dtype)[:, :50257]
        for store in (False, True)[: 1 + (dtype != torch.float16)]:
            stats = triton_rows.score(logits, ids, floats, transform, exponentiate=store)
        triton_rows.gradient(logits, ids, floats, transform, stats, floats, floats, logits)
    odd = torch.empty(count, 1031, dtype=torch.bfloat16)
    triton_rows.score(odd, ids, None, plain)

    hidden, weight = (torch.empty(size, 1024, dtype=torch.bfloat16) for size in (count, 50257))
    out = torch.empty(count, 50304, dtype=torch.bfloat16)[:, :50257]
    for bias, transform, form in [
        (None, plain, "none"),
        (None, plain, "logits"),
        (weight[:, 0].clone(), capped, "factored"),
    ]:
        block = out.view(torch.float16) if form == "logits" else out
        triton_matmul.score(hidden, weight, bias, ids, floats, transform, block, form, DEFAULT_TILE)
    triton_rows.gradient(out.view(torch.float16), ids, floats, plain, stats, floats, floats, out)
    for tile in candidate_tiles(TARGET.arch // 10):
        triton_matmul.score(hidden, weight, None, ids, floats, plain, out, "factored", tile)
        if os.environ.get("RLKERN_ALL_TARGETS"):  # the longest epilogue, which can spill or fail
            bias = weight[:, 0].clone()
            triton_matmul.score(hidden, weight, bias, ids, floats, capped, out, "factored", tile)
    triton_divergence.divergence(out, out, plain, capped, value / 2, value)
    triton_scaling.scale_into(torch.empty(count, 64), floats.sum(), hidden[:, :64].contiguous())
    support.dots(hidden, weight, torch.zeros(count, count, dtype=torch.long))
    support.bag_sums(weight, ids.clone(), floats, ids.clone(), torch.bfloat16)

    triton_advantages.advantages(floats, ids.clone(), by_std=False)
    triton_advantages.t2t_advantages(
        floats, floats, floats.bool(), ids.clone(), Shaping(count, 1, value / 4), by_std=True
    )
    triton_advantages.t2t_advantages(
        floats.bool(), ids.clone(), None, ids.int(), Shaping(count), by_std=True
    )
    tokens = torch.zeros(2 * count, count)
    for other in (None, tokens):
        batch = PolicyBatch(tokens.bool(), tokens, other, other, other, None)
        triton_policy.token_terms(tokens, batch, PolicySettings(beta=value, epsilon=value))
    launch_token_losses(count, value)
    for ref, margins in ((tokens, floats), (tokens[:, 0], None)):
        settings = PreferenceSettings(beta=value, length_normalize=margins is None, ld_alpha=value)
        triton_preference.pair_terms(
            tokens, PreferenceBatch(tokens.bool(), ref, margins, None, None), settings
        )

    for dtype in (torch.float16, torch.float32):
        q, k, v = torch.empty(count, 3, 12, 64, dtype=dtype).unbind(1)
        table, tiles = (
            torch.empty(12, 1025, 64, dtype=dtype),
            torch.zeros(count, 5, dtype=torch.long),
        )
        deberta.attend(
            q, k, v, Positions(table, table), Packing((), tiles, tiles), first_only=False
        )
        if dtype == torch.float16 and TARGET.arch in (90, 100):
            packing = Packing((), tiles, tiles)
            deberta.attend(q, k, v, Positions(table, table), packing, first_only=False, wide=True)
        norm = Norm(torch.empty(768), torch.empty(768), value)
        deberta.add_norm(torch.empty(count, 768), torch.empty(count, 768, dtype=dtype), norm)

    for dtype, depth in ((torch.bfloat16, 64), (torch.bfloat16, 128), (torch.bfloat16, 256)):
        q, k, pool = (
            torch.empty(count, 16, depth),
            torch.empty(count, 8, depth),
            torch.empty(count, 8, depth, dtype=dtype),
        )
        table = Rows(torch.empty(count, count, dtype=torch.int32), ids, ids)
        decoding.attend(q, k, k.to(dtype), KeyValues(pool, pool), table, Scoring(value))
        # Up to 512 positions are one span, with no merge.
        table = table._replace(table=torch.empty(count, count + 4 * depth, dtype=torch.int32))
        special = Scoring(value, 128, 0, value, torch.empty(16))
        scoring = special if depth == 64 else Scoring(value)
        triton_split.attend(q, k, k, KeyValues(pool, pool), table, scoring)


if __name__ == "__main__":
    JITFunction.run = compile_instead
    triton_matmul.uses_descriptors = lambda device: TARGET.arch >= 90
    launch_all(16, 1.0)
    first = len(COMPILED)
    for length in range(17, 81):
        launch_all(length, length / 100)
    print(json.dumps({"recompiled": len(COMPILED) - first, "kernels": list(COMPILED.values())}))
