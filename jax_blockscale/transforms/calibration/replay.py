"""This module runs a jaxpr eagerly, on the quantized weights and on the originals side by side."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding

from jax_blockscale.fusion.graph import CALLS, Equation, Value, types_of
from jax_blockscale.ops.core.per_shard import jaxpr_of_whole
from jax_blockscale.sharding.types import gathered
from jax_blockscale.transforms import equations
from jax_blockscale.transforms.body import Body
from jax_blockscale.transforms.calibration import parts, shards
from jax_blockscale.transforms.calibration.inputs import NOT_ALONG_ROWS, inputs_of
from jax_blockscale.transforms.calibration.moments import REPEATABLE
from jax_blockscale.transforms.calibration.parts import Part
from jax_blockscale.transforms.calibration.runs import Pair, Position, Run, Stop, Values, on_both, together


class Replay:
    """A `Replay` runs jaxprs. Unless it `compares`, it saves the original's work, and both values of a pair are one."""

    def __init__(self, compares: bool, meshes: Iterable[Mesh]) -> None:
        self._meshes, self._is_per_shard = {mesh.abstract_mesh: mesh for mesh in meshes}, False
        self._body = functools.cache(lambda jaxpr: Body(jaxpr, [False] * len(equations.open_jaxpr(jaxpr).invars)))
        # All batches multiply by one weight in turn.
        self._values = functools.lru_cache(maxsize=2)(functools.partial(_expanded, compares))

    def weights_changed(self) -> None:
        self._values.cache_clear()

    def run(self, jaxpr: Any, inputs: Values, position: Position = ()) -> Run:
        body = self._body(jaxpr)
        known = dict(zip(body.inputs, inputs, strict=True))

        def read(value: Value) -> Pair | Part:
            return known[value] if value in known else Pair(body.constants[value], body.constants[value])

        for equation in body.equations:
            outputs = yield from self._apply(equation, [*map(read, equation.inputs)], (*position, equation.position))
            known.update(zip(equation.outputs, outputs, strict=True))
            # Every batch waits with its values in memory, so each is dropped after its last use.
            for value in (*equation.inputs, *equation.outputs):
                if body.users[value][:1] in ([], [equation]):
                    known.pop(value, None)
        return [*map(read, body.results)]

    def _apply(self, equation: Equation, inputs: Values, position: Position) -> Run:
        name, params = equation.name, equation.params
        if name in CALLS:
            return (yield from self.run(params[CALLS[name]], inputs, position))
        if not any(isinstance(value, Part) for value in inputs) and not self._is_per_shard:
            return self._bind(equation, inputs)
        if name in equations.IDENTITIES:
            return inputs
        if name in equations.ALL_PRODUCTS and any(isinstance(value, Part) for value in inputs):
            return (yield from self._product(equation, inputs, position))
        if name == "cond":
            branch = int(inputs[0].quantized)
            return (yield from self.run(params["branches"][branch], inputs[1:], (*position, branch)))
        if name == "scan" and params["length"]:
            return (yield from self._scan(equation, inputs, position))
        if name == "while":
            return (yield from self._while(equation, inputs, position))
        if name == "jbs_per_shard":
            return (yield from self._per_shard(equation, inputs, position))
        if name == "shard_map":
            return (yield from self._shard_map(equation, inputs, position))
        if outputs := self._move(equation, inputs):
            return outputs
        if name not in equations.ALL_GATHERS:
            inputs = self._plain(inputs, equation.inputs, f"is read by {name}")
        if not shards.collective_axes(equation):
            return self._bind(equation, inputs)
        yield Stop(position, [message := shards.Message(equation, inputs)])
        return message.values

    def _move(self, equation: Equation, inputs: Values) -> Values | None:
        if [isinstance(value, Part) for value in inputs] != [True, *[False] * (len(inputs) - 1)]:
            return None
        outputs = parts.moved(equation, inputs[0], [value.quantized for value in inputs[1:]])
        is_lookup = equation.name in equations.INDEXINGS and equations.is_lookup(equation.source)
        return self._plain(outputs, equation.outputs, "is looked up in") if outputs and is_lookup else outputs

    def _product(self, equation: Equation, inputs: Values, position: Position) -> Run:
        index = max(index for index, value in enumerate(inputs) if isinstance(value, Part))
        operands = [*self._plain(inputs[:index], equation.inputs[:index], "multiplies a weight"), *inputs[index:]]
        if (found := inputs_of(equation, operands, index)) is None:
            return self._bind(equation, self._plain(operands, equation.inputs, NOT_ALONG_ROWS))
        yield Stop(position, found)
        return self._bind(equation, self._plain(operands, equation.inputs, None))

    def _scan(self, equation: Equation, inputs: Values, position: Position) -> Run:
        (first, carries), jaxpr = equations.scan_inputs(equation.source), equation.params["jaxpr"]
        constants, carry, stacks = inputs[:first], inputs[first : first + carries], inputs[first + carries :]
        indices = range(equation.params["length"])

        def step(index: int, carry: Values, position: Position) -> Run:
            return self.run(jaxpr, [*constants, *carry, *(_at(stack, index) for stack in stacks)], position)

        layers: dict[int, Values] = {}
        if carries:
            for count, index in enumerate(indices[:: -1 if equation.params["reverse"] else 1]):
                outputs = yield from step(index, carry, (*position, count))
                carry, layers[index] = outputs[:carries], outputs[carries:]
        else:  # the steps are independent, as batches are
            layers = dict(enumerate((yield from together(step(index, [], position) for index in indices))))
        types = equations.open_jaxpr(jaxpr).outvars[carries:]
        plain = (self._plain(layers[index], types, "is returned by a scan") for index in indices)
        return [*carry, *(on_both(lambda *xs: jnp.stack(xs), each) for each in zip(*plain, strict=True))]

    def _while(self, equation: Equation, inputs: Values, position: Position) -> Run:
        params = equation.params
        middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = inputs[end:]
        for count in itertools.count():
            (goes_on,) = yield from self.run(params["cond_jaxpr"], [*inputs[:middle], *carry], (*position, count, 0))
            if not goes_on.quantized.any():
                break
            new = yield from self.run(params["body_jaxpr"], [*inputs[middle:end], *carry], (*position, count, 1))
            if goes_on.quantized.ndim:  # under `vmap`, some elements have finished
                new = [
                    on_both(_select, [Pair(*[goes_on.quantized] * 2), *each]) for each in zip(new, carry, strict=True)
                ]
            carry = new
        return carry

    def _per_shard(self, equation: Equation, inputs: Values, position: Position) -> Run:
        """Runs `moe` or attention on the whole operands, and not on each device's shards."""
        whole = [value if isinstance(value, Part) else on_both(gathered, [value]) for value in inputs]
        outputs = yield from self.run(_jaxpr_of_whole(equation.source), whole, position)
        return [*map(self._typed, outputs, equation.outputs)]

    def _shard_map(self, equation: Equation, inputs: Values, position: Position) -> Run:
        jaxpr, inner = equation.params["jaxpr"], copy.copy(self)
        inner._is_per_shard = True

        def body(own: Values) -> Run:
            outputs = yield from inner.run(jaxpr, own, position)
            return inner._plain(outputs, equations.open_jaxpr(jaxpr).outvars, "is returned by a shard_map")

        return [*map(self._typed, (yield from shards.run_shards(equation, inputs, body)), equation.outputs)]

    def _plain(self, values: Values, variables: Sequence[Any], other_use: str | None) -> list[Pair]:
        """Expands the weights among some values, and notes any `other_use` of them than in a product."""
        plain = list(values)
        for index, (value, variable) in enumerate(zip(values, variables, strict=True)):
            if isinstance(value, Part):
                value.weight.other_use = value.weight.other_use or other_use
                plain[index] = self._typed(self._values(value, variable.aval.dtype), variable)
        return plain

    def _typed(self, value: Pair, variable: Any) -> Pair:
        """Gives a value the explicit sharding that it was traced with."""
        sharding = variable.aval.sharding
        if self._is_per_shard or not sharding.mesh.explicit_axes:
            return value
        placed = sharding.update(mesh=self._meshes.get(sharding.mesh) or jax.sharding.get_mesh())
        return on_both(lambda x: jax.device_put(x, placed), [value])

    def _bind(self, equation: Equation, inputs: Sequence[Pair]) -> list[Pair]:
        """Runs an equation in both models. The original takes the other's integers, so both route each token alike."""
        params, context = equation.params, None if self._is_per_shard else equation.source.ctx
        if self._is_per_shard:  # here a shard is a whole array, on no mesh
            params = {name: None if isinstance(value, NamedSharding) else value for name, value in params.items()}
        outputs = on_both(_compiled(equation.source.primitive, tuple(params.items()), context), inputs)
        return [Pair(x, x if jnp.issubdtype(x.dtype, jnp.integer) else y) for x, y in zip(*outputs, strict=True)]


def _expanded(compares: bool, part: Part, dtype: Any) -> Pair:
    quantized = part.values(part.weight.values, dtype)
    return Pair(quantized, part.values(part.weight.original_values, dtype) if compares else quantized)


@functools.lru_cache(maxsize=4096)
def _compiled(primitive: Any, params: tuple[tuple[str, Any], ...], context: Any) -> Callable[..., Any]:
    def bind(*inputs: jax.Array) -> Any:
        with context.manager if context else contextlib.nullcontext():
            outputs = primitive.bind(*inputs, **primitive.get_bind_params(dict(params)))
        return outputs if primitive.multiple_results else [outputs]

    return jax.jit(bind, compiler_options=REPEATABLE)


def _at(stack: Pair | Part, index: int) -> Pair | Part:
    if isinstance(stack, Part):
        return stack.map(lambda x: x[index, ...])
    return on_both(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), [stack])


def _select(goes_on: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(lax.broadcast_in_dim(goes_on, new.shape, range(goes_on.ndim)), new, old)


@functools.lru_cache(maxsize=16)
def _jaxpr_of_whole(equation: Any) -> Any:
    return jaxpr_of_whole(equation.params["local"], types_of(equation.invars))
