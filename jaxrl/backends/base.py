"""The backend interface.

Implementations are frozen dataclasses, so a `Backend` can be a static argument of `jit`. Only
forward passes must be batch-invariant. Backward passes only have to be deterministic.

Activations are float32 at this interface. Where a kernel writes bf16 and the next one reads it, XLA
removes the two conversions between them.
"""

import abc
import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from jaxrl.backends.precision import Precision
from jaxrl.ops.arithmetic import (
    apply_rms_norm,
    apply_rope,
    apply_swiglu,
    round_up,
    scatter_unique,
)
from jaxrl.ops.attention_metadata import AttentionPasses
from jaxrl.ops.moe_dispatch import ExpertTiles


class CheckCase(Hashable, Protocol):
    """One batch-invariance check. See `backends/invariance.py`."""

    @property
    def uses_pallas(self) -> bool: ...

    def find_error(self) -> str | None: ...


class KVCache(NamedTuple):
    """Keys and values, each [layers, kv_heads, slots, head_dim] in the storage dtype."""

    keys: Array
    values: Array


class StackedWeight(NamedTuple):
    """`stack[layer_index]`, which a kernel reads in place. XLA would copy it."""

    stack: Array
    layer_index: Array | int

    @classmethod
    def from_weight(cls, weight: Any) -> StackedWeight:
        return weight if isinstance(weight, cls) else cls(weight[None], 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    @property
    def dtype(self) -> Any:
        return self.stack.dtype


class RopeInputs(NamedTuple):
    qkv: Array  # [tokens, query heads + 2 * kv_heads, head_dim]
    cos: Array  # [tokens, 1, head_dim / 2]
    sin: Array
    norm_scales: tuple[Any, ...]  # [head_dim] for the queries and for the keys, or none


class AttentionShape(NamedTuple):
    """The attention heads of one device, and the calls that a run makes with them."""

    kv_head_count: int
    group_size: int  # query heads for each KV head
    head_dim: int
    causal_calls: Sequence[tuple[int, int]]  # each (token count, tile size)
    prefix_calls: Sequence[tuple[int, int]]  # the same for non-causal passes, decode first


@dataclasses.dataclass(frozen=True)
class MatmulBackend(abc.ABC):
    precision: Precision
    uses_pallas: ClassVar[bool] = False  # If so, the platform may reject the kernel.
    fuses_in_training: ClassVar[bool] = True  # matrices that share an input, as the sampler does
    token_multiple: ClassVar[int] = 1  # Decode pads its tokens to this once, for all matmuls.

    def prepare_weight(self, stacked_weight: Array, layer_index: Array, token_count: int) -> Any:
        """Selects one layer's matrix for inference. The result has a `shape` and a `dtype`."""
        return lax.dynamic_index_in_dim(stacked_weight, layer_index, keepdims=False)

    @abc.abstractmethod
    def compute_matmul(self, x: Array, weight: Any, is_transposed: bool = False) -> Array:
        """Returns `x[..., m, k] @ weight[..., n, k].T` in float32, batch-invariantly.

        If `is_transposed`, `weight` is [..., k, n]. Only attention uses that and batch axes.
        """

    def compute_activation(self, x: Array, weight: Any) -> Array:
        """Like `compute_matmul`, but the result may be rounded to the compute dtype."""
        return self.compute_matmul(x, weight)

    def compute_input_gradient(self, output_grad: Array, weight: Array) -> Array:
        return self.precision.compute_fast_matmul(output_grad, weight, is_transposed=True)

    def fuses_swiglu(self, weight: Any) -> bool:
        """Whether `compute_swiglu_matmul` supports `weight`."""
        return False

    def compute_swiglu_matmul(self, x: Array, weight: Any) -> Array:
        """Equals `TokenwiseBackend.compute_swiglu` of the rounded matmul. It has no gradient."""
        raise NotImplementedError

    def get_expert_tile_size(self, mean_token_count: float) -> int:
        """Returns the rows in a tile of `ExpertTiles`, given an expert's mean load."""
        return min(512, round_up(math.ceil(1.25 * mean_token_count), 8))

    def compute_grouped_matmul(
        self, x: Array, weights: StackedWeight, tiles: ExpertTiles, is_backward: bool = False
    ) -> Array:
        """Applies `compute_activation` to each tile of `x`, with its expert of `weights`.

        If `is_backward`, it applies `compute_input_gradient`. Unused tiles are undefined.
        """
        multiply = self.compute_input_gradient if is_backward else self.compute_activation

        def run_tile(index: Array, output: Array) -> Array:
            weight = _slice_expert(*weights, tiles.expert_ids[index])
            tile = multiply(tiles.slice_tile(x, index), self.precision.from_storage_dtype(weight))
            return lax.dynamic_update_slice_in_dim(output, tile, index * len(tile), 0)

        zeros = jnp.zeros((len(x), weights.shape[2 if is_backward else 1]))
        return lax.fori_loop(0, tiles.used_count, run_tile, zeros)

    def add_grouped_weight_gradient(
        self, sums: StackedWeight, output_grad: Array, x: Array, tiles: ExpertTiles
    ) -> Array:
        """Returns `sums.stack`, with each tile's `output_grad.T @ x` added for its expert."""

        def run_tile(index: Array, stack: Array) -> Array:
            start = sums.layer_index, tiles.expert_ids[index]
            total = _slice_expert(stack, *start) + self.precision.compute_weight_gradient(
                tiles.slice_tile(output_grad, index), tiles.slice_tile(x, index)
            )
            return lax.dynamic_update_slice(stack, total[None, None], (*start, 0, 0))

        return lax.fori_loop(0, tiles.used_count, run_tile, sums.stack)


def _slice_expert(stack: Array, layer_index: Array | int, expert_index: Array) -> Array:
    return lax.dynamic_slice(stack, (layer_index, expert_index, 0, 0), (1, 1, *stack.shape[2:]))[
        0, 0
    ]


@dataclasses.dataclass(frozen=True)
class AttentionBackend(abc.ABC):
    """Attention over fixed blocks of keys, accumulated in order.

    A page is `page_size` consecutive slots of a `KVCache`. In training the packed tokens are the
    cache, so a page can start at any slot. The shared prefix and the completion each start a new
    block, so block boundaries depend only on the episode, and not on the batch.
    """

    precision: Precision
    page_size: int
    uses_pallas: ClassVar[bool] = False

    def build_metadata(self, passes: AttentionPasses, token_count: int) -> Any:
        """Converts `passes` to this backend's metadata, once for all layers."""
        return passes

    @abc.abstractmethod
    def compute_forward(
        self, q: Array, cache: KVCache, layer_index: Array | int, metadata: Any, is_aligned: bool
    ) -> tuple[Array, Array]:
        """Returns the output and logsumexp of scaled `q` [tokens, kv_heads, group, head_dim].

        Padding tokens get zeros. If `is_aligned`, every page starts at a multiple of `page_size`.
        """

    @abc.abstractmethod
    def compute_backward(
        self,
        qkv: Sequence[Array],
        metadata: Any,
        output_grad: Array,
        logsumexp: Array,
        delta: Array,
    ) -> tuple[Array, Array, Array]:
        """Returns the gradients of packed `qkv`. `delta` is `sum(output * output_grad, -1)`."""

    @abc.abstractmethod
    def list_check_cases(self, shape: AttentionShape) -> list[CheckCase]:
        """Returns the checks that this backend must pass before it is used at `shape`."""

    def write_cache(
        self, cache: KVCache, layer_index: Array | int, slot_mapping: Array, k: Array, v: Array
    ) -> KVCache:
        """Stores `k` and `v` [tokens, kv_heads, head_dim]. Out-of-range slots are dropped."""
        indices = (layer_index, jnp.arange(k.shape[1]), slot_mapping[:, None])
        return KVCache(
            scatter_unique(cache.keys, indices, self.precision.to_storage_dtype(k)),
            scatter_unique(cache.values, indices, self.precision.to_storage_dtype(v)),
        )

    def pack_cache(self, k: Array, v: Array) -> KVCache:
        """Returns packed tokens as a one-layer cache, padded so that any token can start a page."""
        padding = ((0, 0), (0, -len(k) % self.page_size + self.page_size), (0, 0))
        stored = (self.precision.to_storage_dtype(x).swapaxes(0, 1) for x in (k, v))
        return KVCache(*(jnp.pad(x, padding)[None] for x in stored))


@dataclasses.dataclass(frozen=True)
class TokenwiseBackend:
    """The operations between matmuls, compiled by XLA. A subclass fuses each into one kernel.

    All but `compute_rope_into_cache` are differentiable. Only matmuls and attention read the
    results, so a subclass may round them to the compute dtype.
    """

    uses_pallas: ClassVar[bool] = False

    def prepare_scale(self, stacked_scale: Array, layer_index: Array) -> Any:
        """Selects one layer's norm weight for inference."""
        return lax.dynamic_index_in_dim(stacked_scale, layer_index, keepdims=False)

    def compute_rms_norm(
        self, epsilon: float, x: Array, addend: Array | None, scale: Any
    ) -> tuple[Array, Array]:
        """Returns the norm of `x + addend` [tokens, hidden], and that sum without rounding."""
        x = x if addend is None else x + addend
        return apply_rms_norm(x, scale, epsilon), x

    def compute_swiglu(self, gate_up: Array) -> Array:
        """Maps [tokens, 2 * size] to [tokens, size]."""
        return apply_swiglu(*jnp.split(gate_up, 2, -1))

    def compute_rope(
        self, kv_head_count: int, epsilon: float, inputs: RopeInputs
    ) -> tuple[Array, Array, Array]:
        """Returns q, k and v, each [tokens, heads, head_dim], after the norms, scaling and RoPE."""
        qkv, cos, sin, scales = inputs
        q, k, v = lax.split(qkv, (qkv.shape[1] - 2 * kv_head_count, *[kv_head_count] * 2), 1)
        if scales:
            q, k = apply_rms_norm(q, scales[0], epsilon), apply_rms_norm(k, scales[1], epsilon)
        return apply_rope(q * q.shape[-1] ** -0.5, cos, sin), apply_rope(k, cos, sin), v

    def compute_rope_into_cache(
        self,
        attention: AttentionBackend,
        epsilon: float,
        inputs: RopeInputs,
        cache: KVCache,
        layer_index: Array | int,
        slot_mapping: Array,
    ) -> tuple[Array, KVCache]:
        """Returns the q of `compute_rope`, and `cache` with its k and v."""
        q, k, v = self.compute_rope(cache.keys.shape[1], epsilon, inputs)
        return q, attention.write_cache(cache, layer_index, slot_mapping, k, v)


@dataclasses.dataclass(frozen=True)
class Backend:
    """The sampler and the learner are bitwise equal only if they use the same backend."""

    name: str  # a value of `model.kernels`
    matmul: MatmulBackend
    attention: AttentionBackend
    tokenwise: TokenwiseBackend = TokenwiseBackend()
    # On a GPU the host steps a loop, and a loop copies each activation that it saves.
    unrolls_layers: bool = False

    @property
    def precision(self) -> Precision:
        return self.matmul.precision

    @property
    def page_size(self) -> int:
        return self.attention.page_size
