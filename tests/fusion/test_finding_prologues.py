"""The steps that `find` makes of a function compute that function, even where rows could be mistaken for K."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_blockscale.fusion import prologue
from jax_blockscale.fusion.operations import ELEMENTWISE
from jax_blockscale.fusion.program import ONE_COLUMN
from jax_blockscale.ops.overlap.region import Region

REDUCTIONS = {"reduce_sum": np.sum, "reduce_max": np.max, "reduce_min": np.min}


def along(function, axis):
    return lambda h: h - function(h, axis=axis, keepdims=True)


def viewed(function, *shape):
    return lambda h: function(h.reshape(shape)).reshape(h.shape)


PARTS = [
    along(jnp.sum, -1),
    along(jnp.max, 0),
    along(jnp.min, None),
    viewed(along(jnp.sum, -1), -1, 4),
    viewed(along(jnp.max, (1, 2)), -1, 2, 4),
    viewed(along(jnp.sum, 0), 8, -1),
    viewed(along(jnp.min, 1), -1, 2, 4),
    viewed(lambda h: h + jnp.arange(4.0), -1, 4),
    viewed(lambda h: h + h.sum(axis=1)[:, None] + h.max(axis=1).sum(), -1, 8),
    lambda h: h + h.sum(axis=-1).reshape(-1)[: h.shape[-1]].max(),
    lambda h: h + h.sum(axis=-1).reshape(-1) if h.size == 64 else -h,
    lambda h: h + jnp.broadcast_to(h.max(axis=-1, keepdims=True), h.shape).sum(axis=-1, keepdims=True),
    lambda h: jnp.where(h > 0, h, h[..., :1]) + jnp.arange(8.0),
    lambda h: h.T.reshape(h.shape),
]


def evaluate(found, operands):
    values = []
    for step in found.steps:
        inputs = [values[index] for index in step.inputs]
        if step.op == "operand":
            shape = found.rows if found.by_row[step.parameter] else 1, found.k if step.span == ONE_COLUMN else 1
            value = np.reshape(operands[step.parameter], shape)
        elif step.op == "constant":
            value = np.full((1, 1), step.parameter, np.int32).view(np.float32)
        elif step.op in REDUCTIONS:
            assert inputs[0].shape[1] == found.k
            value = REDUCTIONS[step.op](inputs[0], axis=1, keepdims=True)
        else:
            value = inputs[0] if step.op == "cast" else ELEMENTWISE[step.op].function(*np.broadcast_arrays(*inputs))
        values.append(np.broadcast_to(value, (len(value), found.k if step.span == ONE_COLUMN else 1)))
    return np.broadcast_to(values[found.results[0]], (found.rows, found.k)).reshape(found.shape)


@pytest.mark.parametrize("shape", [(1, 8), (8, 8), (2, 4, 8)], ids=str)
@pytest.mark.parametrize("index", range(len(PARTS)))
def test_the_steps_give_the_functions_values(rng, shape, index):
    before = PARTS[index - shape[0]]

    def function(h):
        return 2 * PARTS[index](before(h))

    h = rng.integers(-9, 10, shape).astype(np.float32)  # so that every sum is exact
    with jax.numpy_rank_promotion("allow"):
        region, expected = Region(jax.make_jaxpr(function)(h), any_rows=True), jax.jit(function)(h)
    found, _ = prologue.find(region.results[0], [None], region.users, region.constants, lambda _: False)

    @jax.jit
    def operands(h):
        arrays = {region.inputs[0]: h, **region.constants}
        for equation in region.equations:
            arrays.update(zip(equation.outputs, equation.bind([arrays[x] for x in equation.inputs]), strict=True))
        return [arrays[value] for value in found.operands]

    np.testing.assert_array_equal(evaluate(found, operands(h)), expected)
