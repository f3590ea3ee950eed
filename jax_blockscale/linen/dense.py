"""Defines `Dense`, the Linen layer on `matmul`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen
from flax.linen import dtypes

from jax_blockscale import checks, flax_common, serialization
from jax_blockscale.array import storage, trees
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.formats import Format
from jax_blockscale.ops.epilogue.api import Epilogue
from jax_blockscale.ops.matmul.api import matmul
from jax_blockscale.ops.matmul.prologue import PrologueFunction, after_prologue, check_prologue
from jax_blockscale.ops.matmul.recipe import Recipe


class Dense(linen.Dense):
    """`Dense` is `flax.linen.Dense` on `matmul`, with its bias and an epilogue fused. It takes no `dot_general`.

    Attributes:
        format: for serving: the kernel is a prepared `QuantizedArray` in the collection "quantized", where optimizers
            and `jax.grad` of "params" do not see it. A kernel that is given in "params" is quantized and used instead,
            and is stored in "quantized" if that is mutable.
        input_format: quantizes the inputs too, as in `matmul`.
        recipe: for training: the kernel stays plain. A recipe that rounds stochastically draws its keys from the
            stream "rounding", or else from "params".
        epilogue: a function of the float32 `inputs @ kernel + bias`, as in `matmul`.

    >>> import jax.numpy as jnp
    >>> variables = Dense(8, format="mxfp4").init(jax.random.key(0), jnp.ones((2, 64)))
    >>> variables["quantized"]["kernel"].shape, list(variables["params"])
    ((64, 8), ['bias'])
    """

    format: Format | str | None = None
    input_format: Format | str | None = None
    recipe: Recipe | str | None = None
    epilogue: Epilogue | None = None

    @linen.compact
    def __call__(
        self, inputs: jax.Array, *, prologue: PrologueFunction | None = None, epilogue: Epilogue | None = None
    ) -> Any:
        """Applies the layer. `epilogue` runs after the layer's own, and may close over arrays such as a residual.

        `prologue`, such as a norm, is `matmul`'s. It may be another module.

        >>> import jax.numpy as jnp
        >>> layer, trained = Dense(2, use_bias=False, format="mxfp4"), {"params": {"kernel": jnp.ones((64, 2))}}
        >>> layer.apply(trained, jnp.ones((1, 64)), epilogue=lambda y: y + 1)
        Array([[65., 65.]], dtype=float32)
        """
        format, input_format, recipe = flax_common.Formats.checked(self.format, self.input_format, self.recipe)
        if self.dot_general is not None or self.dot_general_cls is not None:
            raise TypeError(flax_common.NO_DOT_GENERAL)
        check_prologue(prologue)
        if prologue is not None and self.is_initializing():  # a module cannot make its variables in another trace
            inputs, prologue = prologue(inputs), None
        x = checks.array(inputs, "inputs") if prologue is None else jax.eval_shape(lambda: prologue(inputs))
        shape = (x.shape[-1], self.features)
        if format is None:
            kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        else:
            kernel = self._frozen_kernel(shape, format, input_format)
        bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype) if self.use_bias else None

        only_casts = self.promote_dtype is dtypes.promote_dtype
        if format is not None and not only_casts:
            flax_common.check_only_casts(self._promote, [False, True, False])
        is_frozen = format is not None, False
        key = self.make_rng(flax_common.ROUNDING) if flax_common.needs_key(recipe) else None

        def run(inputs: jax.Array) -> Any:
            x = checks.array(inputs, "inputs")
            dtype, x, w, offsets = flax_common.promoted(self._promote, x, (kernel, bias), is_frozen, only_casts)
            return matmul(
                x,
                w,
                bias=offsets,
                epilogue=flax_common.composed(self.epilogue, epilogue),
                input_format=input_format,
                out_dtype=dtype,
                recipe=recipe,
                key=key,
                precision=self.precision,
            )

        return after_prologue(prologue, inputs, run)

    @linen.nowrap
    def _promote(self, arrays: tuple[Any, ...]) -> Any:
        return self.promote_dtype(*arrays, dtype=self.dtype)

    @linen.nowrap
    def _frozen_kernel(self, shape: tuple[int, int], format: Format, input_format: Format | None) -> Operand:
        """Returns the quantized kernel, or under `intercept` the plain array that stands in for it.

        A trained kernel in "params" takes precedence over the one in "quantized", which may be random, from `init`.
        """

        def initial() -> Any:
            return _quantized(self.kernel_init(self.make_rng("params"), shape, self.param_dtype), format, input_format)

        if self.has_variable("params", "kernel"):
            boxed = _quantized(self.get_variable("params", "kernel"), format, input_format)
            if self.is_mutable_collection("quantized"):
                self.put_variable("quantized", "kernel", boxed)
            kernel = linen.unbox(boxed)
        else:
            kernel = self.variable("quantized", "kernel", initial).value
        if isinstance(kernel, Mapping):  # from `msgpack_restore`
            kernel = serialization.array_from_state(kernel)
        has_format = kernel.format == format if isinstance(kernel, QuantizedArray) else trees.may_stand_in(kernel)
        if not has_format or kernel.shape != shape:
            raise ValueError(f"the kernel of {'/'.join(self.path) or 'Dense'} must be {format} {shape}, not {kernel}")
        return kernel


def _quantized(kernel: Any, format: Format, input_format: Format | None) -> Any:
    """Quantizes and prepares a kernel that may be in a box, which holds its sharding annotation."""
    q = flax_common.stored(linen.unbox(kernel), format, input_format)
    if not isinstance(kernel, linen.Partitioned):
        return q
    assert isinstance(q, QuantizedArray)
    # The leaves have axes of their own, so each gets its own annotation.
    leaves, tree = jax.tree.flatten(q)
    names = storage.labels_by_leaf(q, (*kernel.names, *[None] * q.ndim)[: q.ndim])
    boxes = (dataclasses.replace(kernel, value=x, names=own) for x, own in zip(leaves, names, strict=True))
    return jax.tree.unflatten(tree, boxes)
