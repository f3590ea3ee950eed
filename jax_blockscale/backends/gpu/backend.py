"""What every NVIDIA back end has in common: all operations but the products."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import prepared as tiling
from jax_blockscale.array.bit_layouts import Shuffle
from jax_blockscale.array.packed import Packed, pad_to
from jax_blockscale.backends.gpu import moe as routing
from jax_blockscale.backends.gpu import quantize as conversions
from jax_blockscale.backends.gpu.attention import append
from jax_blockscale.backends.gpu.epilogue import apply
from jax_blockscale.backends.gpu.launch import Kernel
from jax_blockscale.backends.interface import Conversion, EpilogueProblem
from jax_blockscale.problems.kv_store import Store
from jax_blockscale.reference import exact
from jax_blockscale.reference.quantize import check_shared_scales, choose_tensor_scale
from jax_blockscale.reference.routing import Dispatched


class Portable(abc.ABC):
    has_epilogues = True

    @abc.abstractmethod
    def launch(self, kernel: Kernel, *operands: jax.Array) -> Sequence[jax.Array]: ...

    def apply_epilogue(self, problem: EpilogueProblem, y: jax.Array, operands: Sequence[jax.Array]) -> Any:
        return problem.unflatten(self.launch(apply.kernel(problem, y), y, *operands))

    def dispatch(self, x: jax.Array, ids: jax.Array, offsets: jax.Array, experts: int) -> Dispatched:
        return Dispatched(*self.launch(routing.dispatch(x, ids, offsets, experts), x, ids, offsets))

    def combine(self, rows: jax.Array, places: jax.Array, weights: jax.Array, dtype: np.dtype) -> jax.Array:
        return self.launch(routing.combine(rows, places, weights, dtype), rows, places, weights)[0]

    def append(self, store: Store, tokens: tuple[jax.Array, jax.Array], counts: jax.Array | None) -> Store | None:
        if not append.suits(store, tokens[0]):
            return None
        key, value = (pad_to(x, append.width(store.keys)) for x in tokens)
        results = self.launch(append.kernel(store, key, value, counts), *jax.tree.leaves((store, key, value, counts)))
        return jax.tree.unflatten(jax.tree.structure(store), (*results, *jax.tree.leaves(store.page_table)))

    def quantize(
        self,
        conversion: Conversion,
        rule: str,
        x: jax.Array,
        tensor_scale: jax.Array | str | None,
        seeds: jax.Array | None,
    ) -> Packed:
        def tops() -> jax.Array:
            return exact.to_bits(self.launch(conversions.tops(conversion), x)[0])

        check_shared_scales(conversion.spec, rule, tensor_scale)
        if conversion.spec.has_tensor_scale and not isinstance(tensor_scale, jax.Array):
            tensor_scale = choose_tensor_scale(tops().mT, conversion.spec.element, tensor_scale)
        assert not isinstance(tensor_scale, str)
        row_values = (
            exact.from_bits((tops() & exact.MAGNITUDE).max(axis=1))
            if conversions.needs_row_amax(conversion)
            else tensor_scale
        )
        kernel = conversions.quantize(conversion, rule, row_values, seeds)
        data, scales = self.launch(kernel, *jax.tree.leaves((x, row_values, seeds)))
        return Packed(data[..., : conversion.packed_types.data.shape[-1]], scales, tensor_scale)

    def dequantize(self, conversion: Conversion, packed: Packed, limit: float) -> jax.Array:
        data = pad_to(packed.data, conversions.capacity(conversion) * conversion.spec.element.bits // 8)
        return self.launch(conversions.dequantize(conversion, data, limit), data, *jax.tree.leaves(packed[1:]))[0]

    def to_tiles(self, data: jax.Array, stored: jax.Array, shuffle: Shuffle) -> jax.Array:
        tiles = jax.ShapeDtypeStruct(tiling.tiles_shape(data, stored, shuffle), jnp.uint8)
        kernel = conversions.shuffle(shuffle, data, stored, tiles, to_tiles=True)
        return self.launch(kernel, data, *([stored] if stored.size else []))[0]

    def from_tiles(self, tiles: jax.Array, shuffle: Shuffle) -> tuple[jax.Array, jax.Array]:
        types = [jax.ShapeDtypeStruct(shape, jnp.uint8) for shape in tiling.rows_shapes(tiles, shuffle)]
        data, *stored = self.launch(conversions.shuffle(shuffle, types[0], types[1], tiles, to_tiles=False), tiles)
        return data, stored[0] if stored else data[..., :0]
