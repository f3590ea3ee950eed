"""This module folds the axes that `vmap` puts in front of attention's operands into their batch axis."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.problems.attention import AttentionOperands


def mapped_shape(operands: AttentionOperands, *others: Any) -> tuple[int, ...]:
    """Returns the shape of the axes that `vmap` has put in front."""
    leaves = jax.tree.leaves((operands, others))
    return tuple(jnp.broadcast_shapes(*(leaf.shape[: operands.query.ndim - 4] for leaf in leaves)))


def with_one_batch_axis(operands: AttentionOperands) -> AttentionOperands:
    """Folds the axes that `vmap` has added into the batch axis.

    Large operands that no `vmap` maps are not copied: they keep their shorter batch, which repeats.
    """
    mapped, batch = mapped_shape(operands), operands.query.shape[-4]
    rank = len(mapped)

    def is_shared(operand: Any) -> bool:
        return all(math.prod(leaf.shape[:rank]) == 1 for leaf in jax.tree.leaves(operand))

    def merged(operand: Any, entries: int = batch, may_repeat: bool = False) -> Any:
        def of_leaf(leaf: jax.Array) -> jax.Array:
            if may_repeat and is_shared(operand):
                return leaf.reshape(leaf.shape[rank:])
            return lax.collapse(jnp.broadcast_to(leaf, (*mapped, entries, *leaf.shape[rank + 1 :])), 0, rank + 1)

        return jax.tree.map(of_leaf, operand)

    pages, table = operands.key.shape[rank], merged(operands.page_table)
    if table is not None and not is_shared((operands.key, operands.value)):
        table = table.clip(0, pages - 1) + (jnp.arange(len(table), dtype=jnp.int32) // batch * pages)[:, None]
    key, value = merged((operands.key, operands.value), pages, may_repeat=True)
    repeating = {name: merged(getattr(operands, name), may_repeat=True) for name in ("bias", "mask", "sinks")}
    special = {"key": key, "value": value, "page_table": table, **repeating}
    return AttentionOperands(
        **{name: special[name] if name in special else merged(x) for name, x in operands._asdict().items()}
    )
