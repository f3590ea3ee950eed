"""Defines the linear layers, which run several of a checkpoint's matrices as one matmul, and their LoRA adapters."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.models.layers.columns import Columns
from jax_blockscale.models.sources import Tensor
from jax_blockscale.models.weights import Original, Weights, can_join, format_of, plain, values_of

Epilogue = Callable[[jax.Array], jax.Array]


def identity(y: jax.Array) -> jax.Array:
    return y


class Shard(NamedTuple):
    """A `Shard` says which axis of a `[K, N]` kernel a mesh cuts, and how many channels stay together, as in a head."""

    axis: int | None = None
    unit: int = 1


K, N = 0, 1
WHOLE = Shard()


class Adapter(nnx.Module):
    """An `Adapter` adds `x @ a @ b * alpha / rank` to the result of one of a checkpoint's linear layers."""

    def __init__(self, a: jax.Array, b: jax.Array, alpha: float) -> None:
        self.a, self.b, self.rank, self.alpha = nnx.LoRAParam(a), nnx.LoRAParam(b), len(b), alpha


class Linear(nnx.Module):
    """A `Linear` is one matmul for one or more of a checkpoint's layers that take the same input."""

    def __init__(
        self,
        weights: Weights,
        parts: Mapping[str, tuple[Tensor, jax.Array | None]],
        shard: Shard,
        interleaved: bool = False,
        paired_heads: int | None = None,
    ) -> None:
        matrices, biases = zip(*parts.values(), strict=True)
        self.names = tuple(weights.path + name for name in parts)
        self.columns = Columns(tuple(map(len, matrices)), interleaved, paired_heads)
        kernel = self.columns.join([matrix.mT for matrix in matrices])
        axis = weights.shard_axis(" and ".join(parts), kernel, *shard)
        self.kernel = weights.kernel(kernel, axis)
        bias = None if biases[0] is None else weights.placement.put(self.columns.join(biases), 0 if axis == N else None)
        self.bias = nnx.data(None if bias is None else nnx.Param(bias))
        self.adapters: dict[str, Adapter] = nnx.data({})  # by the names above
        self.dtype, self.input_format, self.precision = weights.dtype, weights.input_format, weights.precision

    def __call__(self, x: jax.Array, epilogue: Epilogue = identity, out_dtype: Any = jnp.float32) -> jax.Array:
        x, update = x.astype(self.dtype), None
        if self.adapters:
            a, b = (factor.astype(self.dtype) for factor in self._factors())
            update = jbs.matmul(jbs.matmul(x, a, precision=self.precision), b, precision=self.precision)
        return jbs.matmul(
            x,
            self.kernel.get_value(),
            bias=None if self.bias is None else self.bias[...],
            epilogue=epilogue if update is None else lambda y: epilogue(y + update.astype(y.dtype)),
            input_format=self.input_format,
            out_dtype=out_dtype,
            precision=self.precision,
        )

    def each(self, x: jax.Array, size: int, *options: Any) -> list[jax.Array]:
        """Returns the result of each of the checkpoint's layers, as `[..., heads, size]`.

        Splitting after the reshape lets XLA slice the values in the kernel that rotates the keys. `options` are a
        call's.
        """
        ends = list(itertools.accumulate(width // size for width in self.columns.widths))
        return jnp.split(self(x, *options).reshape(*x.shape[:-1], -1, size), ends[:-1], axis=-2)

    def plain_kernel(self) -> jax.Array:
        """Returns the `[K, N]` kernel in the layer's dtype, with the adapters added."""
        if not self.adapters:
            return values_of(self.kernel.get_value(), self.dtype)
        update = jnp.matmul(*self._factors(), precision="highest")
        return (values_of(self.kernel.get_value()) + update).astype(self.dtype)

    def tensors(self, fetch: Callable[[nnx.Variable], Any]) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights and biases as the checkpoint has them. `fetch` gives a variable's whole value."""
        for name, kernel in zip(self.names, self.columns.split(fetch(self.kernel)), strict=True):
            yield f"{name}.weight", kernel.mT
        if self.bias is not None:
            yield from zip((f"{name}.bias" for name in self.names), self.columns.split(fetch(self.bias)), strict=True)

    def originals(self, weights: Weights) -> Iterator[Original]:
        """Yields the kernel as it was, if loading has quantized it. `weights` must quantize nothing."""
        if any(weights.has_quantized(f"{name}.weight") for name in self.names):
            shapes = ((width, self.kernel.shape[0]) for width in self.columns.widths)
            matrices = weights.matrices({f"{name}.weight": x for name, x in zip(self.names, shapes, strict=True)})
            name = "+".join([weights.root + self.names[0], *(name.rpartition(".")[2] for name in self.names[1:])])
            yield name, self.kernel, self.columns.join([plain(matrix).mT for matrix in matrices])

    def _factors(self) -> tuple[jax.Array, jax.Array]:
        """Returns one pair of factors for all the adapters. Each has its own rows and columns of the second."""
        adapters = self.adapters.items()

        def columns_of(name: str, width: int) -> jax.Array:
            rows = [
                each.b[...] * (each.alpha / each.rank) if own == name else jnp.zeros((each.rank, width), each.b.dtype)
                for own, each in adapters
            ]
            return jnp.concatenate(rows)

        a = jnp.concatenate([each.a[...] for _, each in adapters], axis=1)
        return a, self.columns.join(list(map(columns_of, self.names, self.columns.widths)))


class Unjoined(nnx.Module):
    """`Unjoined` stands for a `Linear` whose matrices cannot be one, and has a matmul for each."""

    def __init__(self, layers: Sequence[Linear], columns: Columns) -> None:
        self.layers, self.columns = nnx.List(layers), columns

    def __call__(self, x: jax.Array, epilogue: Epilogue = identity, out_dtype: Any = jnp.float32) -> jax.Array:
        return epilogue(self.columns.join([layer(x) for layer in self.layers])).astype(out_dtype)

    def each(self, x: jax.Array, size: int) -> list[jax.Array]:
        return [layer(x).reshape(*x.shape[:-1], -1, size) for layer in self.layers]


def linear(weights: Weights, name: str, inputs: int, outputs: int, shard: Shard, has_bias: bool = False) -> Linear:
    """Reads one linear layer."""
    return Linear(weights, _read(weights, inputs, {name: outputs}, has_bias), shard)


def joined(
    weights: Weights,
    inputs: int,
    outputs: Mapping[str, int],
    shard: Shard,
    has_bias: bool = False,
    interleaved: bool = False,
    paired_heads: int | None = None,
) -> Linear | Unjoined:
    """Reads linear layers that take the same input, and joins them if their formats, orders and the mesh allow it."""
    parts = _read(weights, inputs, outputs, has_bias)
    # Side by side, one device would get the queries, and another the keys.
    splits_parts = shard.axis == N and weights.placement.shards > 1 and not interleaved
    if can_join(matrices := [matrix for matrix, _ in parts.values()]) and not splits_parts:
        has_square_blocks = any(format_of(matrix) == "fp8_128x128" for matrix in matrices)  # moving rows would cut them
        return Linear(weights, parts, shard, interleaved, None if has_square_blocks else paired_heads)
    layers = [Linear(weights, {name: part}, shard) for name, part in parts.items()]
    return Unjoined(layers, Columns(tuple(outputs.values()), interleaved))


def _read(
    weights: Weights, inputs: int, outputs: Mapping[str, int], has_bias: bool
) -> dict[str, tuple[Tensor, jax.Array | None]]:
    matrices = weights.matrices({f"{name}.weight": (width, inputs) for name, width in outputs.items()})
    biases = [weights.array(f"{name}.bias", width) if has_bias else None for name, width in outputs.items()]
    return dict(zip(outputs, zip(matrices, biases, strict=True), strict=True))
