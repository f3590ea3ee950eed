"""This package has Flax NNX layers on block-scaled weights, and `quantize_model`, which converts an existing model.

The names below are public, and every submodule is private. Start reading with linear.py, and its base in layer.py.
"""

from jax_blockscale import _pickles, serialization  # noqa: F401 (`serialization` registers our types with Flax)
from jax_blockscale.nnx.attention import MultiHeadAttention
from jax_blockscale.nnx.convert import quantize_model
from jax_blockscale.nnx.experts import Experts
from jax_blockscale.nnx.linear import Linear
from jax_blockscale.nnx.variables import QuantizedParam

__all__ = ["Experts", "Linear", "MultiHeadAttention", "QuantizedParam", "quantize_model"]

_pickles.publish(__name__, __all__)
