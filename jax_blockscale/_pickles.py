"""Keeps importable the private names that the pickles of version 0.1.0 hold."""

import sys
import types

from jax_blockscale.ops.epilogue.activations import geglu, swiglu
from jax_blockscale.ops.kv_cache.cache import KVCache
from jax_blockscale.ops.matmul.recipe import Recipe

_OLD_NAMES: dict[str, dict[str, object]] = {
    "jax_blockscale.ops.activations": {"geglu": geglu, "swiglu": swiglu},
    "jax_blockscale.ops.kv_cache": {"KVCache": KVCache},
    "jax_blockscale.ops.recipe": {"Recipe": Recipe},
}

for _module, _names in _OLD_NAMES.items():
    vars(sys.modules.setdefault(_module, types.ModuleType(_module))).update(_names)
