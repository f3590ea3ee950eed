"""Everything that the package takes from JAX's private modules."""

from jax._src.core import NamedAxisEffect
from jax._src.core import auto_insert_reshard as match_varying_axes

__all__ = ["NamedAxisEffect", "match_varying_axes"]
