"""A Flax Linen layer on block-scaled weights. The name below is public, and every submodule is private."""

from jax_blockscale.linen.dense import Dense

__all__ = ["Dense"]
