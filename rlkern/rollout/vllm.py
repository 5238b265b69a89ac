"""`--sampler vllm`: an engine in each rank's process, asleep while the policy trains."""

import copy
import json
import os
import tempfile
import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from rlkern.models.policy import Policy, bind
from rlkern.options import InputError, RunError
from rlkern.rollout.agreement import disagreement, sample_turns
from rlkern.rollout.local import cache_bytes
from rlkern.rollout.row import Row
from rlkern.rollout.sampler import Completion, Meter, Request, Sampling, generate

_ROWS = 256
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM can be built for


def _import_vllm() -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # weights are handed over in this process
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # it warns at every sync
    try:
        import vllm
        import vllm.exceptions
        import vllm.lora.request
    except ImportError as error:
        raise InputError(f"--sampler vllm needs rlkern's `vllm` extra ({error})") from None
    return vllm


def _adapters(model: nn.Module) -> dict[str, Any]:
    return {path: layer for path, layer in model.named_modules() if hasattr(layer, "lora_A")}


def _lora_options(policy: Policy) -> dict[str, Any]:
    """vLLM keeps the adapters apart, since merging them into 16 bits would lose small updates."""
    if not policy.tuning.lora_rank:
        return {}
    layers = _adapters(policy.model).values()
    rank = max((layer.r["default"] for layer in layers), default=_LORA_RANKS[-1] + 1)
    names = (".lora_A.default.weight", ".lora_B.default.weight")
    plain = all(isinstance(layer.base_layer, nn.Linear) for layer in layers)
    if rank > _LORA_RANKS[-1] or not (plain and all(n.endswith(names) for n in policy.trainable())):
        raise InputError(
            f"--sampler vllm takes plain LoRA on linear layers, up to rank {_LORA_RANKS[-1]}; "
            "leave it out to sample with this adapter"
        )
    return {"enable_lora": True, "max_lora_rank": min(r for r in _LORA_RANKS if r >= rank)}


def _device_options(policy: Policy) -> dict[str, Any]:
    """vLLM fixes its memory at the start, before the optimiser has taken its own."""
    memory = cache_bytes(policy.device)
    if policy.device.type != "cuda":
        # Its CPU back end fails on a request with a seed whose prefill is cut into chunks.
        eager = {"enforce_eager": True, "enable_chunked_prefill": False}
        return {"kv_cache_memory_bytes": memory, **eager}
    shards = torch.distributed.get_world_size() if policy.tuning.fsdp else 1
    trained = sum(weight.numel() for weight in policy.trainable().values())
    whole = sum(weight.numel() for weight in policy.model.parameters())
    # Adam's two moments, and the weights that are cast or gathered for a sync.
    memory -= 8 * trained // shards + policy.dtype.itemsize * (whole if shards > 1 else trained)
    if memory <= policy.dtype.itemsize * whole:
        raise InputError("this GPU has no room for vLLM beside training; leave out --sampler vllm")
    torch.cuda.empty_cache()
    share = memory / torch.cuda.mem_get_info(policy.device)[1]
    return {"gpu_memory_utilization": share, "enable_sleep_mode": True}


def _repack_head(model: Any) -> None:
    """On a CPU a tied head has a packed copy of its weight, which a reload leaves stale."""
    for name, module in model.named_modules():
        if name.endswith("lm_head") and module.weight.is_cpu and module.weight.numel():
            module.quant_method.process_weights_after_loading(module)


def _shut_down(llm: Any, borrowed_group: bool) -> None:
    """Left to itself, vLLM would destroy the ranks' process group at some garbage collection."""
    destroy = torch.distributed.destroy_process_group

    def destroy_if_its_own(group: Any = None) -> None:
        if torch.distributed.is_initialized() and not (group is None and borrowed_group):
            destroy(group)

    with mock.patch.object(torch.distributed, "destroy_process_group", destroy_if_its_own):
        llm.llm_engine.engine_core.shutdown()


class VLLM:
    """Tokens in and out of vLLM, with the policy's weights synced for each round.

    A sync can fail in silence, so each is followed by a check against the policy's own forward
    pass. `options` go to `vllm.LLM`, and `close()` shuts it down.
    """

    exact = False

    def __init__(self, policy: Policy, rows: int | None = None, **options: Any) -> None:
        self.vllm, self.policy, self.network = _import_vllm(), policy, policy.replica()
        self.meter, self.running = Meter(), dict[str, Row]()
        self._folder = tempfile.TemporaryDirectory(prefix="rlkern-vllm-")
        self._ids, self._adapter, self._has_base = count(1), None, False
        config = copy.deepcopy(policy.model.config)
        config.architectures = [type(policy.model).__name__]
        config.save_pretrained(self._folder.name)
        defaults: dict[str, Any] = {
            "load_format": "dummy",  # a weight that no sync reaches stays random, and is noticed
            "dtype": str(policy.dtype).removeprefix("torch."),
            "language_model_only": True,
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",
            "max_model_len": -1,  # as much as fits
            "max_num_seqs": rows or _ROWS,
        }
        has_group = torch.distributed.is_initialized()
        if has_group and "LOCAL_RANK" in os.environ:
            defaults["distributed_executor_backend"] = "external_launcher"
        options = defaults | _lora_options(policy) | _device_options(policy) | options
        self.llm = self.vllm.LLM(self._folder.name, **options)
        self.close = weakref.finalize(self, _shut_down, self.llm, has_group)
        self.rows, self._sleeps = options["max_num_seqs"], options.get("enable_sleep_mode", False)
        self.path = f"vLLM {self.vllm.__version__}, in process"
        self._sleep()

    @contextmanager
    def loaded(self) -> Iterator[None]:
        try:
            self._sync()
            yield
        finally:
            self.llm.llm_engine.abort_request(list(self.running))
            self.running.clear()
            self._sleep()

    def advance(
        self, requests: Mapping[Hashable, Request], settings: Sampling
    ) -> dict[Hashable, Completion]:
        engine, ended = self.llm.llm_engine, dict[Hashable, Completion]()
        with self.meter.timing():
            for key, request in requests.items():
                try:
                    self._add(Row(key, request, settings), request)
                except self.vllm.exceptions.VLLMValidationError as error:
                    raise InputError(f"vLLM refuses a request: {error}") from error
            while self.running and not ended:
                self.meter.places += self.rows
                for output in engine.step():
                    if row := self._take(output):
                        ended[row.key] = row.completion
        return ended

    def metrics(self) -> dict[str, float]:
        figures = self.meter.read()
        figures.pop("sampling/dropped_rows", None)  # vLLM does not tell
        return figures

    def _add(self, row: Row, request: Request) -> None:
        settings, kinds = row.settings, self.vllm.sampling_params.RequestOutputKind
        parameters = self.vllm.SamplingParams(
            **{
                name: getattr(settings, name) for name in ("temperature", "top_p", "top_k", "min_p")
            },
            max_tokens=request.max_tokens,
            seed=request.seed,
            stop_token_ids=list(self.policy.eos_ids),
            ignore_eos=True,
            logprobs=0,
            detokenize=False,
            output_kind=kinds.DELTA if settings.stop else kinds.FINAL_ONLY,
        )
        name, prompt = str(next(self._ids)), {"prompt_token_ids": list(row.prompt)}
        self.llm.llm_engine.add_request(name, prompt, parameters, lora_request=self._adapter)
        self.running[name] = row

    def _take(self, output: Any) -> Row | None:
        """Adds the new tokens to their row, and returns the row if it has ended."""
        if not (row := self.running.get(output.request_id)):
            return None
        tokens, ranked = output.outputs[0].token_ids, output.outputs[0].logprobs or []
        logprobs = [among[token].logprob for token, among in zip(tokens, ranked, strict=True)]
        self.meter.tokens += row.extend(tokens, logprobs, self.policy)
        if output.finished and not row.stop:
            raise RunError(
                f"vLLM ended a row after {row.length} of {row.end} tokens "
                f"({output.outputs[0].finish_reason}); its cache may be too small for one so long"
            )
        if row.stop and not output.finished:
            self.llm.llm_engine.abort_request([output.request_id])
        return self.running.pop(output.request_id) if row.stop else None

    def _sleep(self) -> None:
        if self._sleeps and not self.llm.llm_engine.is_sleeping():
            # Level 1 keeps the weights in host memory, and level 2 drops them.
            self.llm.sleep(level=1 if self._has_base else 2)

    def _sync(self) -> None:
        bind(self.network.model, dict(self.policy.weights()))
        try:
            if self._sleeps:
                torch.cuda.empty_cache()
                self.llm.wake_up(["weights"])
            if not self._has_base:
                self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self._base()})
                self.llm.apply_model(_repack_head)
            if self.policy.tuning.lora_rank:
                self._has_base = True
                self._write_adapter()
            if self._sleeps:
                torch.cuda.empty_cache()
                self.llm.wake_up()
            self.llm.reset_prefix_cache()
            self._check()
        finally:
            bind(self.network.model, None)

    def _base(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.network.model.state_dict().items():
            if ".lora_" not in name:
                yield name.replace(".base_layer.", "."), weight

    def _write_adapter(self) -> None:
        """As PEFT saves one, with each layer's scale in its B. A new id makes vLLM read it."""
        weights, layers = {}, _adapters(self.network.model)
        for path, layer in layers.items():
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            weights[f"base_model.model.{path}.lora_A.weight"] = down
            weights[f"base_model.model.{path}.lora_B.weight"] = up * layer.scaling["default"]
        folder, number = Path(self._folder.name, "adapter"), next(self._ids)
        folder.mkdir(exist_ok=True)
        if self._adapter:
            self.llm.llm_engine.remove_lora(self._adapter.lora_int_id)
        save_file(weights, folder / "adapter_model.safetensors")
        rank = max(layer.r["default"] for layer in layers.values())
        targets = sorted({path.rpartition(".")[2] for path in layers})
        config = {"r": rank, "lora_alpha": rank, "target_modules": targets}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        self._adapter = self.vllm.lora.request.LoRARequest(str(number), number, str(folder))

    def _check(self) -> None:
        meter, self.meter, dtype = self.meter, Meter(), self.policy.dtype
        try:
            sampled = sample_turns(
                partial(generate, self, settings=Sampling()), self.network, dtype
            )
        finally:
            self.meter = meter
        with torch.inference_mode(), self.policy.autocast():
            if reason := disagreement(sampled, self.network, dtype):
                raise RunError(
                    f"vLLM does not sample from the policy after a sync: {reason}. "
                    "Leave out --sampler vllm to use the built-in engine"
                )
