"""Defines `Weights`, which hands a model's layers their tensors, quantized and sharded as the user asked."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.models.placement import Placement
from jax_blockscale.models.sources import Shape, Source, Tensor
from jax_blockscale.nnx import QuantizedParam

FormatOf = Callable[[str, Tensor], jbs.Format | str | None]
Original = tuple[str, nnx.Variable, Tensor]  # a kernel's name, its variable, and its values before quantizing


@dataclasses.dataclass(frozen=True)
class Weights:
    """`Weights` reads the tensors under one prefix, each when a layer asks for it.

    A tensor's name is `root + path + name`. Layers remember only what follows the root, such as "self_attn.q_proj", so
    that the blocks of a model are equal but for their arrays, and share one compiled program.
    """

    source: Source
    format: Mapping[str, jbs.Format | None] | FormatOf  # by patterns, of which the first that matches holds
    scale_rule: str | None
    input_format: jbs.Format | None
    dtype: np.dtype  # of the matmuls' inputs, and of plain matrices
    placement: Placement
    root: str = ""
    path: str = ""
    unsharded: set[str] = dataclasses.field(default_factory=set)  # what the mesh does not divide
    quantized: set[str] = dataclasses.field(default_factory=set)  # the tensors that now differ from the stored ones

    @property
    def precision(self) -> str | None:
        """Returns "highest" for a float32 model, which a GPU would otherwise multiply in fewer bits."""
        return "highest" if self.dtype == jnp.float32 and self.input_format is None else None

    def at_root(self, root: str) -> Self:
        return dataclasses.replace(self, root=root, path="")

    def under(self, name: str) -> Self:
        return dataclasses.replace(self, path=f"{self.path}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.root + self.path + name in self.source

    def array(self, name: str, *shape: int) -> jax.Array:
        """Reads a tensor that stays plain, such as a bias."""
        tensor = self.source.read(self.root + self.path + name, shape)
        return jbs.dequantize(tensor) if isinstance(tensor, jbs.QuantizedArray) else tensor

    def param(self, name: str, *shape: int, axis: int | None = None, dtype: Any = None) -> nnx.Param:
        """Reads such a tensor as a variable that knows its name, sharded along `axis`."""
        array = self.array(name, *shape)
        return nnx.Param(self.placement.put(array.astype(dtype or array.dtype), axis), tensor=self.path + name)

    def matrices(
        self, shapes: Mapping[str, Shape], *, is_sensitive: bool = False, is_transposed: bool = False
    ) -> list[Tensor]:
        """Reads `[..., N, K]` matrices that take the same input, and quantizes each.

        In NVFP4 they share a tensor scale, as servers need. Only its own name selects one that is sensitive.
        """
        names = [self.root + self.path + name for name in shapes]
        stored = [self.source.read(*each, is_transposed) for each in zip(names, shapes.values(), strict=True)]
        stored = list(map(_blocked_along_k, stored))
        formats = [self._format_of(*each, is_sensitive) for each in zip(names, stored, strict=True)]

        in_nvfp4 = [matrix for matrix, format in zip(stored, formats, strict=True) if format == "nvfp4"]
        is_new = any(format_of(matrix) != "nvfp4" for matrix in in_nvfp4)
        shared = _tensor_scale(in_nvfp4) if is_new and len(in_nvfp4) > 1 else None

        def converted(name: str, matrix: Tensor, format: jbs.Format | None) -> Tensor:
            tensor_scale = shared if format == "nvfp4" else None
            if format is None or (format == format_of(matrix) and tensor_scale is None):
                return matrix
            self.quantized.add(name)
            rule = self.scale_rule or (None if format.startswith("fp8") else "mse")
            return _quantized(matrix, tensor_scale, format, rule)

        return list(map(converted, names, stored, formats))

    def has_quantized(self, prefix: str) -> bool:
        """Tells whether it has quantized any tensor whose name, after the root, begins so."""
        return any(name.startswith(self.root + prefix) for name in self.quantized)

    def shard_axis(self, name: str, x: Tensor, axis: int | None, unit: int = 1) -> int | None:
        """Returns `axis` if the mesh can shard it into whole `unit`s. If not, it notes `name` and returns None."""
        if axis is None or self.placement.can_shard(x, axis, unit):
            return axis
        self.unsharded.add(self.path + name)
        return None

    def kernel(self, kernel: Tensor, axis: int | None = None, **metadata: Any) -> nnx.Variable:
        """Returns a `[..., K, N]` weight as a variable, sharded along `axis`, and prepared if it is quantized."""
        kernel = self.placement.put(kernel, axis)
        if isinstance(kernel, jbs.QuantizedArray):
            return QuantizedParam(jbs.prepare(kernel, input_format=self.input_format), **metadata)
        return nnx.Param(kernel.astype(self.dtype), **metadata)

    def _format_of(self, name: str, matrix: Tensor, is_sensitive: bool) -> jbs.Format | None:
        if callable(self.format):
            return None if (format := self.format(name, matrix)) is None else jbs.Format(format)
        if is_sensitive:
            return self.format.get(name)
        return next((format for pattern, format in self.format.items() if fnmatch.fnmatchcase(name, pattern)), None)


def format_of(tensor: Tensor) -> jbs.Format | None:
    return tensor.format if isinstance(tensor, jbs.QuantizedArray) else None


def values_of(tensor: Tensor, dtype: Any = jnp.float32) -> jax.Array:
    return jbs.dequantize(tensor, dtype) if isinstance(tensor, jbs.QuantizedArray) else tensor.astype(dtype)


def plain(tensor: Tensor) -> jax.Array:
    """Returns a plain tensor as it is, and a quantized one's values in float32."""
    return values_of(tensor) if isinstance(tensor, jbs.QuantizedArray) else tensor


def can_stack(tensors: Sequence[Tensor]) -> bool:
    """Tells whether the tensors are all plain, or have formats that join exactly, with scales of one dtype."""
    formats = set(map(format_of, tensors))
    scale_dtypes = {each.to_packed().scales.dtype for each in tensors if isinstance(each, jbs.QuantizedArray)}
    return (len(formats) == 1 or formats == {"fp8_1x128", "fp8_128x128"}) and len(scale_dtypes) <= 1


def can_join(tensors: Sequence[Tensor]) -> bool:
    """Tells whether the rows of the tensors can be those of one."""
    return can_stack(tensors) and all(have_one_order(tensors[0], other) for other in tensors[1:])


def have_one_order(a: Tensor, b: Tensor) -> bool:
    """Tells whether two tensors of as many inputs store them in the same order. Having none is having the identity."""
    orders = [
        np.asarray(each.order) for each in (a, b) if isinstance(each, jbs.QuantizedArray) and each.order is not None
    ]
    if len(orders) == 2:
        return np.array_equal(orders[0], orders[1])
    return all((np.diff(order) == 1).all() for order in orders)


def _blocked_along_k(matrix: Tensor) -> Tensor:
    """Expands a matrix whose blocks run along N, as in ModelOpt's stacks of experts, since no matmul takes it."""
    is_along_n = isinstance(matrix, jbs.QuantizedArray) and matrix.axis != -1 and matrix.format != "fp8_128x128"
    return values_of(matrix, matrix.dtype) if is_along_n else matrix


@jax.jit
def _tensor_scale(matrices: list[Tensor]) -> jax.Array:
    """Returns the NVFP4 tensor scale that the matrices would have if they were one."""
    largest = jnp.stack([jnp.abs(values_of(matrix)).max() for matrix in matrices])
    return jnp.reshape(jnp.asarray(jbs.quantize(largest, "nvfp4").to_packed().tensor_scale), ())


@functools.partial(jax.jit, static_argnames=("format", "rule"))
def _quantized(matrix: Tensor, tensor_scale: jax.Array | None, format: jbs.Format, rule: str | None) -> Tensor:
    if matrix.ndim > 2:  # a stack of experts is too large to expand at once
        return jax.lax.map(lambda each: _quantized(each, tensor_scale, format, rule), matrix)
    packed = jbs.quantize(plain(matrix), format, scale_rule=rule, tensor_scale=tensor_scale).to_packed()
    return jbs.from_packed(**packed._asdict(), format=format, length=matrix.shape[-1], dtype=matrix.dtype)
