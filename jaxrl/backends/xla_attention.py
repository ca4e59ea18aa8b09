"""The reference attention backend: XLA loops over batches of query tiles and blocks of keys."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.backends.base import AttentionBackend, AttentionShape, CheckCase, KVCache
from jaxrl.backends.invariance import MatmulCase
from jaxrl.backends.xla_matmul import TiledMatmul, XlaMatmul
from jaxrl.ops.arithmetic import (
    ceil_div,
    pad_to_multiple,
    prevent_fma,
    scatter_unique,
    sum_fixed_order,
)
from jaxrl.ops.attention_metadata import AttentionPasses, QueryTiles
from jaxrl.ops.online_softmax import (
    INITIAL_ROW_MAX,
    SoftmaxPrimitives,
    SoftmaxState,
    compute_score_gradients,
    update_online_softmax,
)

type Gradients = tuple[Array, Array, Array]  # of the queries, the keys and the values


class KVBlock(NamedTuple):
    keys: Array  # [..., keys, head_dim]
    values: Array  # [..., keys, head_dim]
    mask: Array  # [..., queries, keys]


class TileBatch:
    """Query tiles that are computed together, in the layout [tiles, kv_heads, queries, ...]."""

    def __init__(self, attention: XlaAttention, tiles: QueryTiles, q_shape: Sequence[int]) -> None:
        self.tiles, self._precision = tiles, attention.precision
        self._page_size = attention.page_size
        self._block_size = attention.get_block_size(tiles.is_causal)
        token_count, self._kv_head_count, self._group_size = q_shape[:3]
        offset = jnp.arange(tiles.tile_size)
        is_valid = offset < tiles.query_length[:, None]
        self._token_index = jnp.where(is_valid, tiles.query_start[:, None] + offset, token_count)
        kv_lengths = jnp.where(is_valid, tiles.kv_length[:, None] + offset * tiles.is_causal, 0)
        self.kv_lengths = jnp.repeat(kv_lengths, self._group_size, axis=1)  # [tiles, queries]
        self.block_count = ceil_div(kv_lengths.max(), self._block_size)

    def gather_queries(self, x: Array) -> Array:
        """Selects this batch from `x` [tokens, kv_heads, group, features]."""
        x = x.at[self._token_index].get(mode="fill", fill_value=0).swapaxes(1, 2)
        return x.reshape(*x.shape[:2], -1, x.shape[-1])

    def scatter_queries(self, target: Array, x: Array) -> Array:
        """The inverse of `gather_queries`."""
        x = x.reshape(*x.shape[:2], self.tiles.tile_size, self._group_size, -1).swapaxes(1, 2)
        return scatter_unique(target, self._token_index, x)

    def gather_block(self, cache: KVCache, layer_index: Array | int, block_index: Array) -> KVBlock:
        """Returns each tile's block, with keys and values [tiles, kv_heads, keys, head_dim]."""
        dimensions = lax.GatherDimensionNumbers((3, 4), (0, 1), (0, 1, 2))
        starts = self._get_page_starts(layer_index, block_index)
        page_shape = (1, 1, self._page_size, cache.keys.shape[-1])
        pages = (lax.gather(x, starts, dimensions, page_shape, mode="clip") for x in cache)
        keys, values = (
            self._precision.from_storage_dtype(x.reshape(*x.shape[:2], self._block_size, -1))
            for x in pages
        )
        key_index = block_index * self._block_size + jnp.arange(self._block_size)
        return KVBlock(keys, values, key_index < self.kv_lengths[:, None, :, None])

    def scatter_add_block(self, target: Array, block_index: Array, x: Array) -> Array:
        """The transpose of `gather_block`, for the keys or values of a one-layer cache."""
        dimensions = lax.ScatterDimensionNumbers((3, 4), (0, 1), (0, 1, 2))
        pages = x.reshape(*x.shape[:2], -1, self._page_size, x.shape[-1])
        starts = self._get_page_starts(0, block_index)
        return lax.scatter_add(target, starts, pages, dimensions, mode="clip")

    def _get_page_starts(self, layer_index: Array | int, block_index: Array) -> Array:
        """Returns [tiles, kv_heads, pages, 3]: the layer, head and slot of the block's pages."""
        page_count = self._block_size // self._page_size
        page_index = block_index * page_count + jnp.arange(page_count)
        slots = self.tiles.block_table.at[:, page_index].get(mode="clip")
        heads = jnp.arange(self._kv_head_count)[:, None]
        return jnp.stack(jnp.broadcast_arrays(layer_index, heads, slots[:, None]), -1)


@dataclasses.dataclass(frozen=True)
class XlaAttention(AttentionBackend):
    matmul: XlaMatmul
    tiles_per_batch: int
    prefix_pages_per_block: int = 1  # for prompts and images, which many queries read at once

    def get_block_size(self, is_causal: bool) -> int:
        return self.page_size * (1 if is_causal else self.prefix_pages_per_block)

    def get_batch_size(self, token_count: int, tile_size: int) -> int:
        """Returns the tiles in a batch. A tiled matmul needs the same batch size in every call."""
        if isinstance(self.matmul, TiledMatmul):
            return self.tiles_per_batch
        return min(self.tiles_per_batch, ceil_div(token_count, tile_size))

    def list_check_cases(self, shape: AttentionShape) -> list[CheckCase]:
        cases: list[CheckCase] = []
        for is_causal, calls in ((True, shape.causal_calls), (False, shape.prefix_calls)):
            block_size = self.get_block_size(is_causal)
            query_shapes = {
                (self.get_batch_size(count, size), shape.kv_head_count, shape.group_size * size)
                for count, size in calls
            }
            score_shapes = tuple((*each, block_size) for each in sorted(query_shapes))
            output_shapes = tuple((*each, shape.head_dim) for each in sorted(query_shapes))
            if calls:
                cases.append(MatmulCase(self.matmul, shape.head_dim, score_shapes))
                cases.append(MatmulCase(self.matmul, block_size, output_shapes, is_transposed=True))
        return cases

    def compute_forward(
        self,
        q: Array,
        cache: KVCache,
        layer_index: Array | int,
        metadata: AttentionPasses,
        is_aligned: bool,
    ) -> tuple[Array, Array]:
        def run_batch(batch: TileBatch, state: SoftmaxState) -> SoftmaxState:
            queries = self.precision.to_compute_dtype(batch.gather_queries(q))
            local_state = jax.tree.map(batch.gather_queries, state)
            local_state = self._run_forward_blocks(
                batch, queries, cache, layer_index, is_aligned, local_state
            )
            return jax.tree.map(batch.scatter_queries, state, local_state)

        state = SoftmaxState(
            jnp.full((*q.shape[:-1], 1), INITIAL_ROW_MAX, jnp.float32),
            jnp.zeros((*q.shape[:-1], self.page_size)),
            jnp.zeros(q.shape),
        )
        for tiles in metadata:
            state = self._loop_over_batches(tiles, q.shape, run_batch, state)
        # row_sum >= 1 for unmasked queries, so the clamp only affects padding.
        row_sum = jnp.maximum(sum_fixed_order(state.row_sum), 1)[..., None]
        return state.accumulator / row_sum, state.row_max + jnp.log(row_sum)

    def compute_backward(
        self,
        qkv: Sequence[Array],
        metadata: AttentionPasses,
        output_grad: Array,
        logsumexp: Array,
        delta: Array,
    ) -> Gradients:
        q, k, v = qkv
        cache = self.pack_cache(k, v)

        def run_batch(batch: TileBatch, grads: Gradients) -> Gradients:
            query_inputs = [batch.gather_queries(x) for x in (q, output_grad, logsumexp, delta)]
            query_inputs[:2] = map(self.precision.to_compute_dtype, query_inputs[:2])
            q_grad, k_grad, v_grad = self._run_backward_blocks(
                batch, query_inputs, cache, (batch.gather_queries(grads[0]), *grads[1:])
            )
            return batch.scatter_queries(grads[0], q_grad), k_grad, v_grad

        # A shared prefix accumulates the gradients of all its samples in float32.
        cache_grad = jnp.zeros(cache.keys.shape)
        grads = (jnp.zeros(q.shape), cache_grad, cache_grad)
        for tiles in metadata:
            grads = self._loop_over_batches(tiles, q.shape, run_batch, grads)
        k_grad, v_grad = (x[0, :, : len(k)].swapaxes(0, 1) for x in grads[1:])
        return grads[0], k_grad, v_grad

    def add_block(
        self, matmul: Callable[..., Array], queries: Array, block: KVBlock, state: SoftmaxState
    ) -> SoftmaxState:
        """Adds `block` to `state`, whose `row_sum` has one partial sum for each slot of a page."""

        def add_row_sum(row_sum: Array, probabilities: Array) -> Array:
            starts = range(0, probabilities.shape[-1], self.page_size)
            pages = (probabilities[..., start : start + self.page_size] for start in starts)
            return sum(pages, prevent_fma(row_sum))

        primitives = SoftmaxPrimitives(
            exp=jnp.exp,
            reduce_max=lambda scores: scores.max(-1, keepdims=True),
            broadcast_rows=lambda x, _shape: x,
            round_probabilities=self.precision.to_compute_dtype,
            add_row_sum=add_row_sum,
            add_matmul=lambda total, x, values: prevent_fma(total) + matmul(x, values, True),
        )
        scores = matmul(queries, block.keys)
        return update_online_softmax(primitives, state, scores, block.mask, block.values)

    def compute_block_gradients(self, query_inputs: Sequence[Array], block: KVBlock) -> Gradients:
        """`query_inputs` are the queries, the output gradient, the logsumexp and the delta."""
        queries, output_grad, logsumexp, delta = query_inputs
        matmul = self.precision.compute_fast_matmul
        scores, probability_grad = matmul(queries, block.keys), matmul(output_grad, block.values)
        probabilities, score_grad = compute_score_gradients(
            jnp.exp, scores, block.mask, probability_grad, logsumexp, delta
        )
        return (
            matmul(score_grad, block.keys, is_transposed=True),
            self.precision.compute_weight_gradient(score_grad, queries),
            self.precision.compute_weight_gradient(probabilities, output_grad),
        )

    def _run_forward_blocks(
        self,
        batch: TileBatch,
        queries: Array,
        cache: KVCache,
        layer_index: Array | int,
        is_aligned: bool,
        state: SoftmaxState,
    ) -> SoftmaxState:
        def run_block(index: Array, state: SoftmaxState) -> SoftmaxState:
            block = batch.gather_block(cache, layer_index, index)
            return self.add_block(self.matmul.compute_matmul, queries, block, state)

        return lax.fori_loop(0, batch.block_count, run_block, state)

    def _run_backward_blocks(
        self, batch: TileBatch, query_inputs: Sequence[Array], cache: KVCache, grads: Gradients
    ) -> Gradients:
        def run_block(index: Array, grads: Gradients) -> Gradients:
            block = batch.gather_block(cache, 0, index)
            q_grad, k_grad, v_grad = self.compute_block_gradients(query_inputs, block)
            return (
                grads[0] + q_grad,
                batch.scatter_add_block(grads[1], index, k_grad),
                batch.scatter_add_block(grads[2], index, v_grad),
            )

        return lax.fori_loop(0, batch.block_count, run_block, grads)

    def _loop_over_batches[Carry](
        self,
        tiles: QueryTiles,
        q_shape: Sequence[int],
        run_batch: Callable[[TileBatch, Carry], Carry],
        carry: Carry,
    ) -> Carry:
        """Folds `run_batch` over the tile batches. Trailing padding tiles are skipped."""
        batch_size = self.get_batch_size(q_shape[0], tiles.tile_size)
        tiles = jax.tree.map(functools.partial(pad_to_multiple, multiple=batch_size, axis=0), tiles)

        def run_step(index: Array, carry: Carry) -> Carry:
            start = index * batch_size
            batch = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, batch_size), tiles)
            return run_batch(TileBatch(self, batch, q_shape), carry)

        tile_ends = jnp.arange(len(tiles.query_length)) + 1
        tile_count = jnp.where(tiles.query_length > 0, tile_ends, 0).max()
        return lax.fori_loop(0, ceil_div(tile_count, batch_size), run_step, carry)
