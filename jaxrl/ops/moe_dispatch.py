"""Dropless token dispatch for expert parallelism.

Tokens move to their expert's device in all-to-all rounds of a fixed capacity, as many as the
routing needs. There they run in tiles that each belong to one expert. Tokens are only moved, never
added, so their results are independent of the routing and of the mesh.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrl.ops.arithmetic import ceil_div, round_up, scatter_unique


class ExpertTiles(NamedTuple):
    """Tokens sorted by expert, with each expert's padded by zeros to whole tiles of equal size."""

    expert_ids: Array  # [tiles] the number of experts for an unused tile
    starts: Array  # [experts + 1] each expert's first tile

    @property
    def used_count(self) -> Array:
        return self.starts[-1]

    def get_tile_size(self, x: Array) -> int:
        return len(x) // len(self.expert_ids)

    def slice_tile(self, x: Array, index: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, index * self.get_tile_size(x), self.get_tile_size(x))


# (tiles, each input in their order, carry) -> (the output in that order, carry)
type ExpertFunction[Carry] = Callable[[ExpertTiles, list[Array], Carry], tuple[Array, Carry]]


@dataclasses.dataclass(frozen=True)
class ExpertSharding:
    """The number of expert shards along each mesh axis."""

    expert_count: int
    fsdp: int = 1
    tensor: int = 1

    @property
    def local_expert_count(self) -> int:
        return self.expert_count // (self.fsdp * self.tensor)

    def get_mean_load(self, token_count: int) -> float:
        """Returns the tokens of one expert when each replica routes `token_count`."""
        return token_count * self.fsdp / self.expert_count

    def get_all_to_all_capacity(self, token_count: int) -> int:
        """Returns the tokens sent to one device in a round: twice the mean."""
        return min(token_count, round_up(ceil_div(2 * token_count, self.fsdp * self.tensor), 8))


def dispatch_tokens[Carry](
    sharding: ExpertSharding,
    apply_experts: ExpertFunction[Carry],
    tile_size: int,
    expert_ids: Array,
    inputs: list[Array],
    carry: Carry,
) -> tuple[Array, Carry]:
    """Runs `apply_experts` on `inputs`, each [tokens, hidden], at the devices of `expert_ids`.

    The output is zero for tokens whose expert id is out of range or on another `tensor` index.
    """
    local_count = sharding.local_expert_count
    shard, local_ids = divmod(expert_ids, local_count)
    fsdp_index, tensor_index = divmod(shard, sharding.tensor)
    # Devices along `tensor` have the same tokens, so each sends only those for its own index.
    is_sent = (expert_ids < sharding.expert_count) & (
        tensor_index == lax.axis_index("tensor") % sharding.tensor
    )
    if sharding.fsdp == 1:
        local_ids = jnp.where(is_sent, local_ids, local_count)
        return _run_local_experts(apply_experts, local_ids, local_count, tile_size, inputs, carry)

    ranks, counts = _rank_by_key(jnp.where(is_sent, fsdp_index, sharding.fsdp), sharding.fsdp)
    capacity = sharding.get_all_to_all_capacity(len(expert_ids))
    row_count = capacity * sharding.fsdp

    def exchange_tokens(x: Array) -> Array:
        return lax.all_to_all(x, "fsdp", 0, 0, tiled=True)

    def run_round(index: Array, state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        is_in_round = is_sent & (ranks // capacity == index)
        rows = jnp.where(is_in_round, fsdp_index * capacity + ranks % capacity, row_count)
        tokens = _invert_rows(rows, row_count)
        received = [exchange_tokens(_gather_tokens(x, tokens, 0)) for x in inputs]
        received_ids = exchange_tokens(_gather_tokens(local_ids, tokens, local_count))
        output, carry = _run_local_experts(
            apply_experts, received_ids, local_count, tile_size, received, state[1]
        )
        return scatter_unique(state[0], tokens, exchange_tokens(output)), carry

    round_count = lax.pmax(ceil_div(counts.max(), capacity), ("data", "fsdp", "tensor"))
    return lax.fori_loop(0, round_count, run_round, (jnp.zeros_like(inputs[0]), carry))


def sort_into_tiles(
    expert_ids: Array, expert_count: int, tile_size: int
) -> tuple[ExpertTiles, Array]:
    """Returns the tiles and each token's row in them, which is out of bounds for an invalid id."""
    token_count = len(expert_ids)
    tile_count = min(token_count, (token_count + expert_count * (tile_size - 1)) // tile_size)
    ranks, counts = _rank_by_key(expert_ids, expert_count)
    is_earlier = jnp.arange(expert_count) < jnp.arange(expert_count + 1)[:, None]
    starts = jnp.where(is_earlier, ceil_div(counts, tile_size), 0).sum(-1)
    tile_experts = (starts[1:] <= jnp.arange(tile_count)[:, None]).sum(-1)
    rows = starts.at[expert_ids].get(mode="clip") * tile_size + ranks
    rows = jnp.where(expert_ids < expert_count, rows, tile_count * tile_size)
    return ExpertTiles(tile_experts, starts), rows


def _run_local_experts[Carry](
    apply_experts: ExpertFunction[Carry],
    expert_ids: Array,
    expert_count: int,
    tile_size: int,
    inputs: list[Array],
    carry: Carry,
) -> tuple[Array, Carry]:
    tiles, rows = sort_into_tiles(expert_ids, expert_count, tile_size)
    tokens = _invert_rows(rows, len(tiles.expert_ids) * tile_size)
    output, carry = apply_experts(tiles, [_gather_tokens(x, tokens, 0) for x in inputs], carry)
    return _gather_tokens(output, rows, 0), carry


def _rank_by_key(keys: Array, key_count: int) -> tuple[Array, Array]:
    """A counting sort. Returns each element's rank among its key's, and each key's count."""
    is_key = keys[:, None] == jnp.arange(key_count)
    counts = is_key.cumsum(0, dtype=jnp.int32)
    return jnp.where(is_key, counts - 1, 0).sum(-1), counts[-1]


def _invert_rows(rows: Array, row_count: int) -> Array:
    """Returns the token in each row, or an index out of bounds."""
    return scatter_unique(jnp.full(row_count, len(rows)), rows, jnp.arange(len(rows)))


def _gather_tokens(x: Array, tokens: Array, fill_value: int) -> Array:
    return x.at[tokens].get(mode="fill", fill_value=fill_value)
