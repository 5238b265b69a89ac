"""`model_logprobs` and the trainer's passes, against each causal LM that builds small.

    python -m benchmarks.architectures [MODEL_TYPE ...]

Every parameter is random, and the head's are large enough for a softcap to matter. Rows share a
prefix, and cross windows that are too wide for rlkern's own check to see.
"""

import copy
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import rlkern
from rlkern.models.padded_batch import packed_form
from rlkern.models.policy import Policy
from rlkern.options import InputError
from rlkern.rollout.local import Engine
from rlkern.rollout.sampler import Request, Sampling, generate
from rlkern.rollout.trajectory import Trajectory

VOCAB, WINDOW, MOST_PARAMETERS = 128, 6, 30_000_000
_NAMES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_dim embedding_size "
    "word_embed_proj_dim lru_width attention_hidden_size "
    "input_embedding_size output_embedding_size",
    32: "intermediate_size ffn_dim d_ff n_inner decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size dff d_inner "
    "moe_intermediate_size expert_ffn_hidden_size intermediate_size_mlp",
    16: "head_dim kv_lora_rank q_lora_rank v_head_dim d_head global_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size mamba_chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group",
}
SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
# Each is tried in turn, for the architectures that the common sizes do not fit.
ADJUSTMENTS: list[dict[str, int]] = [
    {},
    {"head_dim": 8},
    {
        "mamba_n_heads": 8,
        "mamba_num_heads": 8,
        "mamba_d_head": 16,
        "mamba_head_dim": 16,
        "mamba_d_ssm": 128,
        "num_heads": 8,
        "n_groups": 1,
    },
]


def _shrunk(config: Any, sizes: dict[str, int], keep_depth: bool) -> dict[str, Any]:
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = value.to_dict() | _shrunk(value, sizes, keep_depth)
        elif name in ("sliding_window", "attention_chunk_size") and isinstance(value, int):
            settings[name] = WINDOW
        elif name in sizes and not isinstance(value, (list, tuple)):
            if not (keep_depth and "layer" in name and "vocab" not in name):
                settings[name] = sizes[name]
        elif (
            name.endswith(("token_id", "token_index")) and isinstance(value, int) and value >= VOCAB
        ):
            # A placeholder for an image or a sound must not be a token that a row has.
            settings[name] = VOCAB - 1 if name.startswith(("image", "video", "audio")) else 1
    return settings | ({"is_decoder": True} if hasattr(config, "is_decoder") else {})


@lru_cache(1)
def build(kind: str) -> Any:
    """A tiny random model whose own forward and backward run, or None."""
    for keep_depth in (False, True):
        for adjustment in ADJUSTMENTS:
            with suppress(Exception):
                settings = _shrunk(
                    transformers.AutoConfig.for_model(kind), SIZES | adjustment, keep_depth
                )
                config = transformers.AutoConfig.for_model(kind, **settings)
                with torch.device("meta"):
                    if (
                        transformers.AutoModelForCausalLM.from_config(config).num_parameters()
                        > MOST_PARAMETERS
                    ):
                        continue
                torch.manual_seed(0)
                model = transformers.AutoModelForCausalLM.from_config(
                    config, dtype=torch.float32
                ).eval()
                with torch.no_grad():
                    for parameter in model.parameters():
                        parameter.add_(torch.randn_like(parameter), alpha=0.02)
                    for parameter in (
                        model.get_output_embeddings() or torch.nn.Identity()
                    ).parameters():
                        parameter.normal_()
                if all(
                    tensor.isfinite().all()
                    for tensor in _plain(model, torch.randint(3, 100, (2, 9)))
                ):
                    return model
    return None


def _with_gradient(model: Any, logprobs: torch.Tensor) -> list[torch.Tensor]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(logprobs.sum(), trained, materialize_grads=True)
    return [logprobs.detach(), torch.cat([grad.flatten() for grad in grads])]


def _plain(model: Any, ids: torch.Tensor) -> list[torch.Tensor]:
    torch.manual_seed(0)  # a few architectures draw random numbers even in eval mode
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1].double()
    return _with_gradient(model, logits.log_softmax(2).gather(2, ids[:, 1:, None])[..., 0])


def verdict(kind: str) -> str:
    """One of: packed (and fused), fused, fallen back, wrong, raised, not built."""
    if (model := build(kind)) is None:
        return "not built"
    ids = torch.randint(3, 100, (2, 9))
    ids[1, :4] = ids[0, :4]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.manual_seed(0)
        try:
            ours = _with_gradient(model, rlkern.model_logprobs(model, ids).logprobs)
        except Exception as error:
            print(f"{kind}: {type(error).__name__}: {error}"[:300], file=sys.stderr)
            return "raised"
    if not all(
        (a - b).norm() <= 1e-4 * b.norm() for a, b in zip(ours, _plain(model, ids), strict=True)
    ):
        return "wrong"
    if any("full logits" in str(warning.message) for warning in caught):
        return "fallen back"
    return "fused" if isinstance(packed_form(model, model.device), str) else "packed"


def trainer_verdict(kind: str) -> str:
    """One of: packed, plain, refused, wrong, raised, not built."""
    if (model := build(kind)) is None:
        return "not built"
    build.cache_clear()  # the model is changed below
    # A tied head this large would repeat one token, with a log-prob of 0 however it is computed.
    for parameter in (model.get_output_embeddings() or torch.nn.Identity()).parameters():
        parameter.data /= 8
    twin = type(model)(copy.deepcopy(model.config))
    twin.load_state_dict(model.state_dict())
    start = tuple(torch.randint(3, 100, (40,)).tolist())
    try:
        policy = Policy(twin, None)
        policy.eos_ids = [0]
        engine = Engine(policy)
        with engine.loaded():
            requests = [Request(p, 6, seed) for seed, p in enumerate([start, start, start[:9]])]
            completions = generate(engine, requests, Sampling())
        rows = [
            Trajectory(request.prompt).wrote(tokens, "", stop, logprobs)
            for request, (tokens, logprobs, stop) in zip(requests, completions, strict=True)
        ]
        hidden, weight, targets, mask = policy.head_input(rows)
        scores = rlkern.linear_logprobs(hidden, weight, targets, mask=mask, **policy.head.options)
    except InputError:
        return "refused"
    except Exception as error:
        print(f"{kind}: {type(error).__name__}: {error}"[:300], file=sys.stderr)
        return "raised"
    alone = [
        _plain(model, torch.tensor([row.prompt + row.completion]))[0][0, -row.length :]
        for row in rows
    ]
    exact, sampled = torch.cat(alone), torch.tensor([p for row in rows for p in row.logprobs])
    if not all(
        (found - exact).norm() <= 1e-3 * exact.norm() for found in (scores.logprobs[mask], sampled)
    ):
        return "wrong"
    return "packed" if policy.packed else "plain"


if __name__ == "__main__":
    transformers.logging.set_verbosity(50)
    warnings.simplefilter("ignore")
    judges = {"model_logprobs": verdict, "the trainer": trainer_verdict}
    kinds = defaultdict(list)
    for name in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        for door, judge in judges.items():
            kinds[door, judge(name)].append(name)
    print(f"transformers {transformers.__version__}")
    for (door, outcome), names in sorted(kinds.items()):
        print(f"{door}, {outcome}: {len(names)}\n  {' '.join(names)}")
    sys.exit(any(outcome in ("wrong", "raised") for _, outcome in kinds))
