"""These rules carry weights into the jaxprs that an equation calls, by calling the same JAX function again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, Sharding

from jax_blockscale.array import arrangement, regroup
from jax_blockscale.fusion.graph import Equation, types_of
from jax_blockscale.ops.overlap.api import run_overlapped
from jax_blockscale.ops.placement import partition_specs, place
from jax_blockscale.transforms.context import Context
from jax_blockscale.transforms.equations import open_jaxpr, scan_inputs
from jax_blockscale.transforms.weight import is_packed


def _jit(context: Context, equation: Equation, inputs: Sequence[Any]) -> Any:
    params = equation.params
    # A sharding for a plain array does not suit a packed one's leaves, which keep their own.
    in_shardings = tuple(
        sharding if isinstance(sharding, Sharding) and not is_packed(value) else None
        for sharding, value in zip(params["in_shardings"], inputs, strict=True)
    )
    out_shardings = tuple(sharding if isinstance(sharding, Sharding) else None for sharding in params["out_shardings"])

    def make() -> Callable[..., Any]:
        def function(*inputs: Any) -> tuple[Any, ...]:
            if any(out_shardings):
                return tuple(_run_to_plain(context, equation, params["jaxpr"], inputs, "it is given an out_sharding"))
            return tuple(context.run(params["jaxpr"], inputs))

        function.__name__ = params["name"]
        return jax.jit(function, in_shardings=in_shardings, out_shardings=out_shardings)

    return context.call_shared((params["jaxpr"], in_shardings, out_shardings), make, inputs)


def _remat(context: Context, equation: Equation, inputs: Sequence[Any]) -> Any:
    jaxpr, policy, prevent_cse = (equation.params[name] for name in ("jaxpr", "policy", "prevent_cse"))
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    if equation.params["differentiated"] and prevent_cse:  # the recomputation itself, which XLA must not undo
        inputs = lax.optimization_barrier(list(inputs))

    def make() -> Callable[..., Any]:
        return jax.checkpoint(lambda *inputs: context.run(jaxpr, inputs), prevent_cse=prevent_cse, policy=policy)

    return context.call_shared((jaxpr, policy, prevent_cse), make, inputs)


def _overlap(context: Context, equation: Equation, inputs: Sequence[Any]) -> Any:
    return run_overlapped(lambda: context.run(equation.params["jaxpr"], inputs), equation.params["any_rows"])


def _scan(context: Context, equation: Equation, inputs: Sequence[Any]) -> Any:
    params, (first, carries) = equation.params, scan_inputs(equation.source)
    constants, end = inputs[:first], first + carries
    avals = [value.aval for value in equation.inputs]

    def body(carry: list[Any], layer: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = context.run(params["jaxpr"], [*constants, *carry, *layer])
        return context.plain(equation, outputs[:carries], avals[first:end], _CARRIED), outputs[carries:]

    def stacked(value: Any, aval: Any) -> Any:
        if not is_packed(value):
            return value
        if 0 in regroup.blocked_axes(value.array):
            return context.plain(equation, [value], [aval], "it is scanned along the axis that is blocked")[0]
        return value.with_array(arrangement.with_first_stacked(value.array, 0))

    initial = context.plain(equation, inputs[first:end], avals[first:end], _CARRIED)
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacks = lax.scan(body, initial, [*map(stacked, inputs[end:], avals[end:])], **options)
    return [*carry, *stacks]


def _while(context: Context, equation: Equation, inputs: Sequence[Any]) -> Any:
    params, avals = equation.params, [value.aval for value in equation.outputs]
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: context.run(params["cond_jaxpr"], [*inputs[:middle], *carry])[0],
        lambda carry: _run_to_plain(context, equation, params["body_jaxpr"], [*inputs[middle:end], *carry], _CARRIED),
        context.plain(equation, inputs[end:], avals, _CARRIED),
    )


def _cond(context: Context, equation: Equation, inputs: Sequence[Any]) -> Any:
    index, *operands = inputs
    branches = [
        functools.partial(_run_to_plain, context, equation, jaxpr, operands, "a branch returns it")
        for jaxpr in equation.params["branches"]
    ]
    if (platforms := equation.params.get("branches_platforms")) is None:
        return lax.switch(index, branches)
    named = {name: branch for names, branch in zip(platforms, branches, strict=True) for name in names or ["default"]}
    return lax.platform_dependent(**named)


def _shard_map(context: Context, equation: Equation, inputs: Sequence[Any]) -> Any:
    params = equation.params

    def divided(value: Any, aval: Any, spec: jax.P) -> tuple[Any, Any]:
        """Returns an input, stored so that it divides into the shards, and its specs."""
        if not is_packed(value):
            return value, spec
        if value.array.order is not None and any(
            spec[axis] for axis in regroup.blocked_axes(value.array) if axis < len(spec)
        ):
            return context.plain(equation, [value], [aval], "it has an order, and its blocked axis is cut")[0], spec
        try:
            q = place(value.array, NamedSharding(params["mesh"], spec), lambda q, _: q)
        except ValueError:
            return context.plain(equation, [value], [aval], "its shards would not hold whole blocks")[0], spec
        return value.with_array(q), value.with_array(partition_specs(q, spec))

    avals = (value.aval for value in equation.inputs)
    inputs, specs = zip(*map(divided, inputs, avals, params["in_specs"]), strict=True)
    return jax.shard_map(
        lambda *inputs: tuple(_run_to_plain(context, equation, params["jaxpr"], inputs, "each shard returns it")),
        mesh=params["mesh"],
        in_specs=specs,
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*inputs)


def _run_to_plain(context: Context, equation: Equation, jaxpr: Any, inputs: Sequence[Any], reason: str) -> list[Any]:
    """Runs a jaxpr, and expands any weight that it returns, for this `reason`."""
    return context.plain(equation, context.run(jaxpr, inputs), types_of(open_jaxpr(jaxpr).outvars), reason)


# JAX turns a carry that a loop returns unchanged into a constant, so such a weight stays packed.
_CARRIED = "a loop changes it"

RULES = {
    "jit": _jit,
    "remat2": _remat,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
    "jbs_overlap": _overlap,
}
