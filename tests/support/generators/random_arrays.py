"""Draws seeded cases of quantizing, and of what is done to a quantized array."""

import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from support.generators.random_operands import DTYPES
from support.generators.random_transformations import Case, Stack
from support.oracles import oracle


def round_trip(draw, implementation):
    """Draws a quantization. Under the chosen scales, each element must be the nearest of its format, and none far."""
    format, dtype, axis = draw.format(), draw.one(*DTYPES), draw.one(-1, -2)
    shape, definition = (*draw.batch(), draw.size(140), draw.size(300)), oracle.FORMATS[format]
    rules = ("rceil", "floor", "even", "mse") if format in oracle.MX else ("nearest", "mse")[: 1 + (format == "nvfp4")]
    options = {"axis": axis, "scale_rule": draw.one(None, *rules)}
    options["tensor_scale"] = draw.one(None, "row") if format == "nvfp4" else None
    stack = Stack(draw, ["x"], is_differentiable=False)
    whole = (*stack.leading("x"), *shape)
    x = draw.rng.standard_normal(whole) * 2.0 ** draw.rng.integers(-5, 6, draw.broadcasting_to(whole))
    arrays = {"x": (x * (draw.rng.random(draw.broadcasting_to(whole)) < 0.9)).astype(dtype)}
    target, is_prepared = draw.one(None, implementation), draw.chance(0.5)

    def function(x):
        q = jbs.quantize(x, format, **options, implementation=implementation)
        q = jbs.prepare(q, target=target) if is_prepared else q
        return q, jbs.dequantize(q, jnp.float32, implementation=implementation)

    def check(results, x):
        q, decoded = results
        assert (q.format, q.shape, q.axis, q.dtype) == (format, shape, axis, dtype)
        oracle.assert_same_bytes(q, jbs.quantize(x, format, **options, implementation="reference"))
        np.testing.assert_allclose(decoded, oracle.values(q), rtol=2.0**-23)
        x, values = (np.moveaxis(oracle.values(each), axis, -1) for each in (x, q))
        scales = oracle.element_scales(q)
        scales = np.where(scales == 0, 1, scales)
        np.testing.assert_array_equal(values, oracle.round_to_grid(x / scales, definition.grid) * scales)
        # A block's largest element is in the format's highest binades, whatever the rule.
        assert (np.abs(values - x) <= np.abs(x).max((-2, -1), keepdims=True, initial=0) / 2).all()

    return Case(
        (stack, format, shape, dtype, options), stack.around(function), arrays, stack.checking_each(check, arrays)
    )


def edits(draw, implementation):
    """Draws a few views, slices, joins and paddings, each of which NumPy follows, and then a matmul of the result."""
    shape = (*draw.batch(), draw.size(270), draw.size(270))
    q = draw.array(shape, draw.format())
    values, steps = oracle.values(q), []
    for _ in range(draw.between(2, 5)):
        steps.append(edit := draw.one(*_EDITS))
        q, values = edit(draw, q, values)
        assert q.shape == values.shape, (shape, steps)
    w, values = (q, values) if q.axis == -2 else (q.mT, values.mT)
    arrays = {"x": draw.array((draw.size(9), w.shape[-2]), jnp.bfloat16), "w": w}

    def function(arrays):
        return jbs.matmul(**arrays, out_dtype=jnp.float32, implementation=implementation)

    def check(result):
        np.testing.assert_array_equal(oracle.values(w), values)
        oracle.assert_product(result, arrays["x"], values)

    return Case((shape, w, [step.__name__ for step in steps]), function, arrays, check)


def _free_axis(draw, q):
    return draw.one(*(axis for axis in range(-q.ndim, 0) if axis != q.axis))


def _transposed(draw, q, values):
    return q.mT, values.mT


def _prepared(draw, q, values):
    return draw.prepared(q), values


def _indexed(draw, q, values):
    axis = _free_axis(draw, q)
    size = q.shape[axis]
    start, stop = (draw.one(None, 0, 128, draw.between(-size - 1, size + 1)) for _ in range(2))
    choices = [slice(start, stop, draw.one(None, None, 2, -1)), draw.rng.random(size) < 0.5]
    choices += [draw.rng.integers(-size, size, draw.between(0, 5))] if size else []
    choices += [draw.between(-size, size - 1)] if size and axis < -2 else []
    index = (..., draw.one(*choices), *[slice(None)] * (-1 - axis))
    return q[index], values[index]


def _padded(draw, q, values):
    more = [draw.one(0, 1 if axis < -2 else draw.size(70)) for axis in range(-q.ndim, 0)]
    values = np.pad(values, [(0, each) for each in more])
    return jbs.pad(q, values.shape), values


def _another(draw, q, shape):
    other = draw.array(shape, q.format, q.axis)
    return draw.rearranged(other), oracle.values(other)


def _concatenated(draw, q, values):
    axis, shape = _free_axis(draw, q), list(q.shape)
    shape[axis] = draw.size(140 if axis >= -2 else 3)
    other, its_values = _another(draw, q, tuple(shape))
    return jbs.concatenate([q, other], axis), np.concatenate([values, its_values], axis)


def _repeated_along_the_blocks(draw, q, values):
    more = [(0, 0)] * q.ndim
    more[q.axis] = 0, -q.shape[q.axis] % (oracle.FORMATS[q.format].block or 1)
    whole = np.pad(values, more)
    return jbs.concatenate([jbs.pad(q, whole.shape), q], q.axis), np.concatenate([whole, values], q.axis)


def _stacked(draw, q, values):
    other, its_values = _another(draw, q, q.shape)
    return jbs.stack([other, q]), np.stack([its_values, values])


def _interleaved(draw, q, values):
    (other, its_values), rows = _another(draw, q, q.shape), -3 - q.axis
    both = np.repeat(values, 2, rows)
    np.moveaxis(both, rows, 0)[1::2] = np.moveaxis(its_values, rows, 0)
    return jbs.interleave(q, other), both


_EDITS = [_transposed, _prepared, _prepared, _indexed, _indexed, _padded, _concatenated, _stacked, _interleaved]
_EDITS += [_repeated_along_the_blocks]
