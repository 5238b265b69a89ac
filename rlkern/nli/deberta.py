"""DeBERTa-v2 and -v3 sequence classification on packed sequences, from a checkpoint's weights.

The residual stream and the norms are fp32 whatever the matmuls' dtype. Position projections do
not depend on the input, so they are computed once. The classifier reads only the first token, so
the last layer computes queries and the feed-forward block for that token alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.activations import ACT2FN
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from rlkern.kernels import deberta
from rlkern.kernels.deberta import reference, trial
from rlkern.kernels.deberta.reference import Norm, Positions
from rlkern.nli.packing import Capacity, Encoded, Packed, pack, unpack

Linear = tuple[Tensor, Tensor]


class _Layer(NamedTuple):
    qkv: Linear
    positions: Positions
    attended: Linear
    attention_norm: Norm
    up: Linear
    activation: Callable[[Tensor], Tensor]
    down: Linear
    output_norm: Norm


def _position_tables(attention: Any, encoder: Any, reach: int, scale: float) -> list[Tensor]:
    """Pk by j - i and Pq by i - j, for distances from -reach to reach."""
    heads, depth = attention.num_attention_heads, attention.attention_head_size
    tables = [torch.zeros(2 * reach + 1, heads * depth) for _ in range(2)]
    if attention.relative_attention:
        span, buckets = attention.pos_ebd_size, torch.arange(-reach, reach + 1)  # i - j
        if attention.position_buckets > 0:
            sizes = attention.position_buckets, attention.max_relative_positions
            buckets = make_log_bucket_position(buckets, *sizes).long()
        rows = encoder.get_rel_embedding()[: 2 * span]
        index = (buckets + span).clamp(0, 2 * span - 1)
        shared = attention.share_att_key
        if "c2p" in attention.pos_att_type:
            project = attention.key_proj if shared else attention.pos_key_proj
            tables[0] = project(rows)[index.flip(0)]
        if "p2c" in attention.pos_att_type:
            project = attention.query_proj if shared else attention.pos_query_proj
            tables[1] = project(rows)[index] * scale
    return [table.view(-1, heads, depth).transpose(0, 1).contiguous() for table in tables]


class PackedDeberta:
    @torch.no_grad()
    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, reach: int, backend: str
    ) -> None:
        """`model` is an fp32 DebertaV2ForSequenceClassification on the CPU; it is taken apart."""
        self.device, self.dtype = device, dtype
        self.kernels = deberta.select(backend, device, dtype)
        encoder, self.heads = model.deberta.encoder, model.config.num_attention_heads
        self.layers = [self._layer(layer, encoder, reach) for layer in encoder.layer]
        self.attend, depth = self.kernels.attend, self.layers[0].positions.keys.shape[2]
        tried = self.kernels is not reference and dtype == torch.float16
        if tried and trial.passes(device, self.heads, depth, reach):
            self.attend = partial(self.attend, wide=True)
        self.embeddings = model.deberta.embeddings.to(device)
        self.conv = None if encoder.conv is None else encoder.conv.to(device)
        self.pooler, self.classifier = model.pooler.to(device), model.classifier.to(device)

    def _layer(self, layer: Any, encoder: Any, reach: int) -> _Layer:
        def cast(*tensors: Tensor) -> Any:
            return tuple(tensor.detach().to(self.device, self.dtype) for tensor in tensors)

        def norm(module: nn.LayerNorm) -> Norm:
            return Norm(module.weight.to(self.device), module.bias.to(self.device), module.eps)

        attention, after = layer.attention.self, layer.attention.output
        terms = 1 + sum(kind in attention.pos_att_type for kind in ("c2p", "p2c"))
        scale = (attention.attention_head_size * terms) ** -0.5
        q, k, v = attention.query_proj, attention.key_proj, attention.value_proj
        weights, biases = [q.weight * scale, k.weight, v.weight], [q.bias * scale, k.bias, v.bias]
        return _Layer(
            cast(torch.cat(weights), torch.cat(biases)),
            Positions(*cast(*_position_tables(attention, encoder, reach, scale))),
            cast(after.dense.weight, after.dense.bias),
            norm(after.LayerNorm),
            cast(layer.intermediate.dense.weight, layer.intermediate.dense.bias),
            layer.intermediate.intermediate_act_fn,
            cast(layer.output.dense.weight, layer.output.dense.bias),
            norm(layer.output.LayerNorm),
        )

    def __call__(self, batch: Sequence[Encoded]) -> Tensor:
        capacity = Capacity.of(batch)
        buffer = pack(batch, capacity).to(self.device)
        return self.logits(unpack(buffer, capacity, [len(encoded.ids) for encoded in batch]))

    def logits(self, packed: Packed) -> Tensor:
        """One row for each of `packed.starts`. It reads no value on the host."""
        hidden = embedded = self._embed(packed)
        narrow = hidden.to(self.dtype)
        for i, layer in enumerate(self.layers):
            convolved = i == 0 and self.conv is not None
            first_only = i == len(self.layers) - 1 and not convolved
            hidden, narrow = self._run_layer(layer, hidden, narrow, packed, first_only)
            if convolved:
                hidden = self._convolve(embedded, hidden, packed.positions)
                narrow = hidden.to(self.dtype)
        first = hidden if first_only else hidden[packed.starts]
        return self.classifier(self.pooler(first[:, None]))

    def _embed(self, packed: Packed) -> Tensor:
        tables = self.embeddings
        hidden = tables.word_embeddings(packed.ids)
        if tables.position_biased_input:
            hidden = hidden + tables.position_embeddings(packed.positions)
        if tables.token_type_embeddings is not None:
            hidden = hidden + tables.token_type_embeddings(packed.types)
        return tables.LayerNorm(hidden if tables.embed_proj is None else tables.embed_proj(hidden))

    def _run_layer(
        self, layer: _Layer, hidden: Tensor, narrow: Tensor, packed: Packed, first_only: bool
    ) -> tuple[Tensor, Tensor]:
        if first_only:
            (weight, bias), width = layer.qkv, len(layer.qkv[0]) // 3
            q = linear(narrow[packed.starts], weight[:width], bias[:width])
            k, v = linear(narrow, weight[width:], bias[width:]).chunk(2, 1)
            hidden = hidden[packed.starts]
        else:
            q, k, v = linear(narrow, *layer.qkv).chunk(3, 1)
        by_head = (part.unflatten(1, (self.heads, -1)) for part in (q, k, v))
        mixed = self.attend(*by_head, layer.positions, packed.packing, first_only=first_only)
        update = linear(mixed.flatten(1), *layer.attended)
        hidden, narrow = self.kernels.add_norm(hidden, update, layer.attention_norm)
        update = linear(layer.activation(linear(narrow, *layer.up)), *layer.down)
        return self.kernels.add_norm(hidden, update, layer.output_norm)

    def _convolve(self, embedded: Tensor, hidden: Tensor, positions: Tensor) -> Tensor:
        """DeBERTa-v2's convolution beside the first layer, with zeros between sequences."""
        assert self.conv is not None
        gap, count = self.conv.conv.padding[0], len(positions)
        rows = torch.arange(count, device=self.device) + gap * (positions == 0).cumsum(0)
        spaced = embedded.new_zeros(count * (gap + 1) + gap, embedded.shape[1])
        spaced.index_copy_(0, rows, embedded)
        # As a matmul, since a GPU runs an fp32 convolution in TF32 by default.
        conv, taps = self.conv.conv, torch.arange(-gap, gap + 1, device=self.device)
        windows = spaced[rows[:, None] + taps].mT.reshape(count, conv.groups, -1)
        weight = conv.weight.view(conv.groups, -1, windows.shape[2])
        convolved = torch.einsum("ngi,goi->ngo", windows, weight).flatten(1) + conv.bias
        return self.conv.LayerNorm(hidden + ACT2FN[self.conv.conv_act](convolved))
