"""These functions follow a model's parameters through its jaxpr, to find which are weights and how to store them."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from jax_blockscale.array.view import View
from jax_blockscale.fusion.graph import CALLS, ranges_taken, types_of
from jax_blockscale.ops.core.per_shard import jaxpr_of_whole
from jax_blockscale.ops.matmul.contraction import Contraction
from jax_blockscale.transforms import equations
from jax_blockscale.transforms.equations import open_jaxpr
from jax_blockscale.transforms.origin import Origin

_TOP_K = ("top_k", "approx_top_k")

# A value is a parameter or a view of one; or else it is known by the weights whose products it was made from, with no
# other product in between.
Flow = Origin | frozenset[int]


@dataclasses.dataclass
class Uses:
    """`Uses` tells what a model does with its parameters, each known by its position among the jaxpr's inputs."""

    matrices: dict[int, View] = dataclasses.field(default_factory=dict)  # each as `[..., N, K]`, by its first use
    tables: set[int] = dataclasses.field(default_factory=set)  # those that are gathered from
    routers: set[int] = dataclasses.field(default_factory=set)  # those whose product feeds a `top_k`

    @classmethod
    def of(cls, jaxpr: Any, are_parameters: Sequence[bool]) -> "Uses":
        uses, avals = cls(), types_of(open_jaxpr(jaxpr).invars)
        uses._follow(jaxpr, [Origin.of(i, aval.shape) if are_parameters[i] else _NONE for i, aval in enumerate(avals)])
        return uses

    def _follow(self, jaxpr: Any, inputs: Sequence[Flow]) -> list[Flow]:
        jaxpr = open_jaxpr(jaxpr)
        flows = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Flow:
            return _NONE if isinstance(atom, Literal) else flows.get(atom, _NONE)

        for equation in jaxpr.eqns:
            if any(inputs := [*map(read, equation.invars)]):
                flows.update(zip(equation.outvars, self._outputs(equation, inputs), strict=True))
        return [*map(read, jaxpr.outvars)]

    def _outputs(self, equation: JaxprEqn, inputs: list[Flow]) -> Sequence[Flow]:
        name, params, count = equation.primitive.name, equation.params, len(equation.outvars)
        if name in equations.ALL_PRODUCTS:
            return [self._product(equation, inputs)] * count
        if name in CALLS:
            return self._follow(params[CALLS[name]], inputs)
        if name == "jbs_per_shard":
            return self._follow(jaxpr_of_whole(params["local"], types_of(equation.invars)), inputs)
        if name == "cond":
            by_branch = [self._follow(branch, inputs[1:]) for branch in params["branches"]]
            return [*map(_merged, zip(*by_branch, strict=True))]
        if name == "shard_map":
            shards = zip(inputs, types_of(open_jaxpr(params["jaxpr"]).invars), strict=True)
            inputs = [(x.resized(aval.shape) or _NONE) if isinstance(x, Origin) else x for x, aval in shards]
            return [_merged([flow]) for flow in self._follow(params["jaxpr"], inputs)]
        if name == "scan":
            first, carries = equations.scan_inputs(equation)
            layer = [x.indexed(0) if isinstance(x, Origin) else x for x in inputs[first + carries :]]
            return self._loop(params["jaxpr"], inputs[:first], inputs[first : first + carries], layer)
        if name == "while":
            middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry = self._loop(params["body_jaxpr"], inputs[middle:end], inputs[end:], [])
            self._follow(params["cond_jaxpr"], [*inputs[:middle], *carry])
            return carry
        if name in equations.IDENTITIES:
            return inputs
        if name in equations.MOVES and isinstance(inputs[0], Origin):
            return [origin or _NONE for origin in self._moved(equation, inputs[0])]
        if name in _TOP_K:
            self.routers |= _merged(inputs)
        return [_merged(inputs)] * count

    def _loop(self, body: Any, constants: list[Flow], initial: list[Flow], layer: list[Flow]) -> list[Flow]:
        """Follows a loop's body until its carry gains nothing more."""
        carry: list[Flow] = [_merged([flow]) for flow in initial]
        while True:
            outputs = self._follow(body, [*constants, *carry, *layer])
            previous, carry = carry, [*map(_merged, zip(carry, outputs, strict=False))]
            if carry == previous:
                return [*carry, *(_merged([flow]) for flow in outputs[len(carry) :])]

    def _moved(self, equation: JaxprEqn, origin: Origin) -> Sequence[Origin | None]:
        name, shape = equation.primitive.name, types_of(equation.outvars)[0].shape
        if name == equations.CAST:
            return [origin if equations.is_float_cast(equation) else None]
        if name in equations.RESHAPES:
            return [origin.viewed(equations.view_after(equation, origin.view))]
        if name == "unstack":
            return [origin.indexed(equation.params["axis"])] * len(equation.outvars)
        if name in equations.SLICES:
            return [*map(origin.sliced, ranges_taken(equation))]
        if name in equations.ALL_GATHERS:
            return [origin.resized(shape) if equation.params["tiled"] else None]
        indexing = equations.indexing_of(equation)
        if indexing is None or equations.is_lookup(equation):
            self.tables.add(origin.leaf)
            return [None]
        return [origin.taken(*indexing)]

    def _product(self, equation: JaxprEqn, inputs: list[Flow]) -> frozenset[int]:
        """Notes the weight of a product, which is its one operand that is a parameter, and returns it."""
        name, ranks = equation.primitive.name, [aval.ndim for aval in types_of(equation.invars)]
        labels: Contraction | None
        if name == "dot_general":
            (x, w), labels = inputs, equations.contraction_of(equation)
            x, w, labels = (w, x, labels.swapped()) if isinstance(x, Origin) else (x, w, labels)
        elif name == "ragged_dot_general":
            (x, w, _), axes = inputs, equations.ragged_axes(equation)
            labels = axes and Contraction(axes[:2], range(3), (axes[0], axes[2]))
        else:
            operands, *_ = equation.params["tree"].unflatten(range(len(inputs)))
            is_quantized = not isinstance(operands.x, int) or not isinstance(operands.w, int)
            if is_quantized or operands.options.weight_format:
                return _NONE
            x, w, (*batch, k, n) = inputs[operands.x], inputs[operands.w], range(ranks[operands.w])
            labels = Contraction((*batch, k), (*batch, k, n), (*batch, n))

        if isinstance(x, Origin) or not isinstance(w, Origin) or labels is None or not equations.is_matmul(labels):
            return _NONE
        if (matrices := w.matrices(labels)) is not None:
            self.matrices.setdefault(w.leaf, matrices)
        return frozenset([w.leaf])


_NONE: frozenset[int] = frozenset()


def _merged(flows: Iterable[Flow]) -> frozenset[int]:
    """Returns the flow of a value that is computed from these, and so is no view of a parameter."""
    return _NONE.union(*(flow for flow in flows if not isinstance(flow, Origin)))
