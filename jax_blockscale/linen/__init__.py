"""This package has `Dense`, a Flax Linen layer on block-scaled weights. Its submodules are private."""

from jax_blockscale import _pickles
from jax_blockscale.linen.dense import Dense

__all__ = ["Dense"]

_pickles.publish(__name__, __all__)
