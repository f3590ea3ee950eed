"""This module keeps pickles independent of the package's private layout.

A pickle refers to a function or class by its module and name. `publish` makes new pickles use the public paths, and
`restore_old_names` keeps importable the private paths that the pickles of version 0.1.0 hold.
"""

import inspect
import sys
import types
from collections.abc import Iterable
from typing import Any

from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.array.padding import ShardPadding
from jax_blockscale.array.quantized import Metadata, QuantizedArray
from jax_blockscale.ops.core.report import Reports


def publish(package: str, names: Iterable[str]) -> None:
    """Sets the `__module__` of the named functions and classes to the `package` that exports them.

    `inspect.getsource` then no longer finds a class, though it finds functions and methods.
    """
    for name in names:
        public = getattr(sys.modules[package], name)
        if isinstance(public, type):
            # `typing.get_type_hints` would look the names in string annotations up in the new module.
            public.__annotations__ = inspect.get_annotations(public, eval_str=True)
        public.__module__ = package


def restore_old_names() -> None:
    """Makes each path of version 0.1.0 importable, by a stand-in module where the real one is gone."""
    package = sys.modules["jax_blockscale"]
    for path, names in _OLD_NAMES.items():
        module = sys.modules.setdefault(f"jax_blockscale.{path}", types.ModuleType(f"jax_blockscale.{path}"))
        vars(module).update({name: _PRIVATE.get(name) or getattr(package, name) for name in names})


def _unpickle(*values: Any) -> QuantizedArray:
    """Rebuilds an array from version 0.1.0's positional form of its state."""
    names = ("data", "scales", "tensor_scale", "format", "length", "axis", "dtype")
    q = QuantizedArray.__new__(QuantizedArray)
    q.__setstate__(dict(zip(names, values, strict=True)))
    return q


class _Static:
    """A `_Static` is version 0.1.0's `Metadata`, which pickled treedefs hold. It becomes a `Metadata` as it loads."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["row_padding"], state["length_padding"] = state.pop("row_parts"), state.pop("length_parts")
        vars(self).update(state)
        object.__setattr__(self, "__class__", Metadata)


_PRIVATE = {"_unpickle": _unpickle, "_Static": _Static, "Layout": Layout, "Parts": ShardPadding, "Reports": Reports}

# The names that have moved since version 0.1.0, by their module then. Those that are not in `_PRIVATE` are public.
_OLD_NAMES = {
    "array.layouts": ["Layout"],
    "array.parts": ["Parts"],
    "array.quantized": ["_Static", "_unpickle"],
    "ops.activations": ["geglu", "swiglu"],
    "ops.attention": ["dot_product_attention"],
    "ops.attention_fn": ["make_attention_fn"],
    "ops.dot_general": ["make_dot_general"],
    "ops.epilogue": ["apply_epilogue"],
    "ops.kv_cache": ["KVCache"],
    "ops.matmul": ["matmul"],
    "ops.moe": ["moe"],
    "ops.prepare": ["prepare", "unprepare"],
    "ops.quantize": ["dequantize", "fake_quantize", "quantize"],
    "ops.ragged_dot": ["ragged_dot"],
    "ops.recipe": ["Recipe"],
    "ops.reduce_scatter": ["matmul_reduce_scatter"],
    "ops.report": ["KernelReport", "Reports"],
    "ops.scaled_matmul": ["scaled_matmul"],
}
