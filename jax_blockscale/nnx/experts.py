"""Defines `Experts`, the NNX layer on `moe`."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import flax_common
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import Format
from jax_blockscale.nnx.fold import Fold
from jax_blockscale.nnx.layer import Layer
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.epilogue.activations import is_gated, swiglu
from jax_blockscale.ops.epilogue.api import Epilogue, apply_epilogue
from jax_blockscale.ops.matmul.prologue import PrologueFunction, after_prologue
from jax_blockscale.ops.matmul.recipe import Recipe
from jax_blockscale.ops.moe.api import moe
from jax_blockscale.ops.moe.router import Router

_EACH_LECUN_NORMAL = nnx.initializers.lecun_normal(batch_axis=0)
_NONE: Mapping[str, Any] = MappingProxyType({})


class Experts(Layer):
    """`Experts` is a layer of experts on `moe`. The caller supplies the router.

    Its kernels are `gate_up`, `[num_experts, in_features, 2 * hidden_features]` with gate and up interleaved, and
    `down`, `[num_experts, hidden_features, out_features]`.

    Args:
        out_features: the size of the result's last axis; by default `in_features`.
        activation: the function from gate and up to the hidden values. It is the first matmul's epilogue.
        gated: if False, `gate_up` has only `hidden_features` columns, and `activation` must keep that width.
        epilogue: a function of the weighted sum.
        kernel_init: initializes `gate_up`, and `down` too unless `out_kernel_init` is given.

    `out_kernel_init`, `out_bias_init` and the `out_` metadata belong to `down`. The other arguments are as in `Linear`.

    >>> layer = Experts(4, 32, 64, format="mxfp4", rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((3, 32)), jnp.array([[0, 1], [1, 2], [2, 3]]), jnp.full((3, 2), 0.5)).shape
    (3, 32)
    """

    gated: bool = True  # a pickle of a gated layer may lack the attribute

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Callable[[jax.Array], jax.Array] = swiglu,
        gated: bool = True,
        format: Format | str | None = None,
        input_format: Format | str | None = None,
        recipe: Recipe | str | None = None,
        epilogue: Epilogue | None = None,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Any = None,
        kernel_init: nnx.Initializer = _EACH_LECUN_NORMAL,
        out_kernel_init: nnx.Initializer | None = None,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        out_bias_init: nnx.Initializer | None = None,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = _NONE,
        out_kernel_metadata: Mapping[str, Any] = _NONE,
        bias_metadata: Mapping[str, Any] = _NONE,
        out_bias_metadata: Mapping[str, Any] = _NONE,
    ) -> None:
        formats = flax_common.Formats.checked(format, input_format, recipe)
        if not gated and is_gated(activation):
            raise ValueError(
                f"{activation.__name__} is for gated experts, whose gate_up is [E, K, 2H]; for [E, K, H], give an "
                "activation that keeps the width"
            )
        self.num_experts, self.in_features, self.hidden_features = num_experts, in_features, hidden_features
        self.out_features = in_features if out_features is None else out_features
        self.activation, self.gated, self.use_bias, self.precision = activation, gated, use_bias, precision
        self.dtype, self.param_dtype, self.promote_dtype = dtype, param_dtype, promote_dtype

        def param(init: nnx.Initializer, shape: tuple[int, ...], metadata: Mapping[str, Any]) -> nnx.Param:
            return nnx.Param(init(rngs.params(), shape, param_dtype), **metadata)

        first, second = (fold.shape for fold in self._folds().values())
        self.gate_up = param(kernel_init, first, kernel_metadata)
        self.down = param(out_kernel_init or kernel_init, second, out_kernel_metadata)
        self.gate_up_bias = param(bias_init, first[::2], bias_metadata) if use_bias else nnx.data(None)
        self.down_bias = (
            param(out_bias_init or bias_init, second[::2], out_bias_metadata) if use_bias else nnx.data(None)
        )
        self._configure(formats, epilogue, rngs)

    @classmethod
    def from_weights(
        cls,
        gate_up: jax.Array | QuantizedArray,
        down: jax.Array | QuantizedArray,
        gate_up_bias: jax.Array | None = None,
        down_bias: jax.Array | None = None,
        *,
        activation: Callable[[jax.Array], jax.Array] = swiglu,
        format: Format | str | None = None,
        input_format: Format | str | None = None,
        epilogue: Epilogue | None = None,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """Returns a layer that holds `[E, K, 2H]` and `[E, H, N]` weights, plain or quantized, sharded as they are.

        A `gate_up` of `[E, K, H]` makes it ungated. For a quantized weight from `load`, pass `weight.mT`.

        >>> layer = Experts.from_weights(jnp.ones((4, 32, 128)), jnp.ones((4, 64, 32)), format="mxfp4")
        >>> layer.num_experts, layer.hidden_features
        (4, 64)
        """
        gate_up, down = (
            arguments.operand(gate_up, "gate_up", contracted=-2),
            arguments.operand(down, "down", contracted=-2),
        )
        shapes = [(len(down), width * down.shape[1]) for width in (2, 1)] if down.ndim == 3 else []
        if gate_up.ndim != 3 or gate_up.shape[::2] not in shapes:
            raise ValueError(
                f"gate_up must be [E, K, 2H], or [E, K, H] if ungated, and down [E, H, N], not {gate_up.shape} and "
                f"{down.shape}"
            )
        if (gate_up_bias is None) != (down_bias is None):
            raise ValueError("give both gate_up_bias and down_bias, or neither")
        return cls(
            *gate_up.shape[:2],
            *down.shape[1:],
            activation=activation,
            gated=gate_up.shape[::2] == shapes[0],
            format=format,
            input_format=input_format,
            epilogue=epilogue,
            use_bias=down_bias is not None,
            dtype=dtype,
            param_dtype=down.dtype,
            kernel_init=flax_common.giving(gate_up),
            out_kernel_init=flax_common.giving(down),
            bias_init=flax_common.giving(gate_up_bias),
            out_bias_init=flax_common.giving(down_bias),
            rngs=nnx.Rngs(0),
        )

    def __call__(
        self,
        inputs: jax.Array,
        expert_ids: ArrayLike | None = None,
        expert_weights: ArrayLike | None = None,
        *,
        router: Router | None = None,
        prologue: PrologueFunction | None = None,
        epilogue: Epilogue | None = None,
        key: jax.Array | None = None,
    ) -> Any:
        """Returns the weighted sum of each token's experts, whose ids and weights are `[..., top_k]`.

        A `router` chooses them instead. `prologue`, `epilogue` and `key` are as in `Linear`.

        >>> layer, x = Experts(4, 32, 64, rngs=nnx.Rngs(0)), jnp.ones((1, 32))
        >>> layer(x, jnp.array([[0, 3]]), jnp.array([[0.75, 0.25]]), epilogue=lambda y: x + y).shape
        (1, 32)
        """
        variables = self.gate_up, self.down, self.gate_up_bias, self.down_bias
        options = {"router": router, "activation": self.activation, **self._matmul_options(key)}

        def run(inputs: jax.Array) -> Any:
            dtype, x, gate_up, down, gate_up_bias, down_bias = self._promoted(inputs, *variables)
            y = moe(
                x, gate_up, down, expert_ids, expert_weights, gate_up_bias=gate_up_bias, down_bias=down_bias, **options
            )
            after = flax_common.composed(self.epilogue, epilogue)
            return y.astype(dtype) if after is None else apply_epilogue(after, y, out_dtype=dtype)

        return after_prologue(prologue, inputs, run)

    def _folds(self) -> Mapping[str, Fold]:
        width = (2 if self.gated else 1) * self.hidden_features
        return {
            "gate_up": Fold((self.num_experts, self.in_features, width), (1,), (0,)),
            "down": Fold((self.num_experts, self.hidden_features, self.out_features), (1,), (0,)),
        }
