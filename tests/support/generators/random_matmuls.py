"""Draws seeded cases of `matmul`, `ragged_dot` and `moe`."""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support import meshes
from support.generators import epilogue_cases
from support.generators.random_epilogues import RandomEpilogue
from support.generators.random_operands import DTYPES, as_multiplied, on_host
from support.generators.random_transformations import Case, Stack
from support.oracles import oracle
from support.oracles.moe_oracle import Layer


def _kinds(draw):
    """Returns the types of x and of w, and an `input_format`. Pairs that have tensor cores of their own come often."""
    x, w = draw.one(draw.one(*oracle.FP8_PAIRS), draw.one(*oracle.SCALED_PAIRS), (draw.format(), draw.format()))
    plain = draw.one(jnp.bfloat16, *DTYPES)
    return draw.one((plain, w, None), (plain, w, None), (plain, w, x), (x, w, None))


def _options(draw, input_format):
    return {
        "input_format": input_format,
        "out_dtype": draw.one(jnp.float32, jnp.float32, jnp.float32, jnp.bfloat16),
        "precision": draw.one(None, None, "highest"),
        "split_k": draw.one(None, None, draw.between(1, 8)),
    }


def _is_tight(x_kind, options):
    return options["precision"] == "highest" or (x_kind in DTYPES and options["input_format"] is None)


def _shapes(draw, has_vectors=False):
    """Returns the shapes of x, of w and of `x @ w`."""
    batch, m, k, n = draw.batch(), draw.size(140), draw.size(600), draw.size(270)
    x, w = (*draw.broadcasting_to(batch), m, k), (*draw.broadcasting_to(batch), k, n)
    x, w = ((k,) if has_vectors and draw.chance(0.1) else shape for shape in (x, w))
    return x, w, (np.zeros(x, np.float32) @ np.zeros(w, np.float32)).shape


def _arrays(draw, stack, **types):
    """Returns an array for each of `types`, which is a shape, a dtype or format, and perhaps the blocked axis."""
    return {name: draw.array((*stack.leading(name), *shape), *rest) for name, (shape, *rest) in types.items()}


def _rearranged(draw, arrays, input_format=None):
    return {name: draw.rearranged(value, input_format if name != "x" else None) for name, value in arrays.items()}


def matmul(draw, implementation):
    x_kind, w_kind, input_format = _kinds(draw)
    if (x_kind in oracle.FORMATS or input_format) and draw.chance(0.15):
        w_kind = draw.one(*DTYPES)
    x_shape, w_shape, shape = _shapes(draw, has_vectors="fp8_128x128" not in (x_kind, w_kind, input_format))
    types = {"x": (x_shape, x_kind), "w": (w_shape, w_kind, -min(2, len(w_shape)))}
    if draw.chance(0.6):
        types["bias"] = draw.one(shape[-1:], draw.broadcasting_to(shape)), draw.one(*DTYPES)
    options, stack = _options(draw, input_format), Stack(draw, [*types], is_differentiable=x_kind in DTYPES)
    arrays = _arrays(draw, stack, **types)
    # Tiles hold rows together, so a prepared stack of vectors cannot be mapped over.
    given = arrays | _rearranged(draw, {name: arrays[name] for name in "xw" if len(types[name][0]) > 1}, input_format)

    def check(result, x, w, bias=None):
        assert result.dtype == options["out_dtype"]
        x = as_multiplied(x, input_format)
        oracle.assert_product(result, x, w, bias, is_tight=_is_tight(x_kind, options))

    function = stack.around(lambda **operands: jbs.matmul(**operands, **options, implementation=implementation))
    return Case((stack, types, options), function, given, stack.checking_each(check, arrays))


def _exact_operands(draw, stack, x_shape, w_shape):
    """Returns operands whose matmul has the same bits on every back end."""
    format, k = draw.one(*oracle.FP4), x_shape[-1]
    x, _, _ = epilogue_cases.operands(draw.rng, (*stack.leading("x"), *x_shape), (k, 1), format)
    _, w, _ = epilogue_cases.operands(draw.rng, (1, k), (*stack.leading("w"), *w_shape), format)
    return {"x": x, "w": jbs.unprepare(w)}


def _with_residual(draw, stack, x_shape, w_shape, shape):
    shapes = {"bias": shape[-1:], "residual": draw.broadcasting_to(shape)}
    added = {name: epilogue_cases.eighths(draw.rng, *stack.leading(name), *own) for name, own in shapes.items()}
    return on_host(_exact_operands(draw, stack, x_shape, w_shape) | added)


def _plus(y, residual):
    return y + jax.lax.broadcast_to_rank(residual, y.ndim)


def epilogue(draw, implementation):
    (x_shape, w_shape, shape), stack = _shapes(draw), Stack(draw, ["x", "w", "bias", "residual"])
    drawn, out_dtype = RandomEpilogue(draw.between(0, 2**32), shape), draw.one(jnp.float32, jnp.bfloat16)
    arrays, unfused = _with_residual(draw, stack, x_shape, w_shape, shape), jax.jit(drawn.bounded)

    def function(residual, **operands):
        options = {"out_dtype": out_dtype, "implementation": implementation}
        return jbs.matmul(**operands, epilogue=lambda y: drawn(_plus(y, residual)), **options)

    def check(results, residual, **operands):
        y = (oracle.Product(**operands).exact + residual).astype(np.float32)
        for result, (expected, error) in zip(results, unfused(y), strict=True):
            epilogue_cases.assert_close(result, expected, 0.0 if error is None else error)

    description = stack, x_shape, w_shape, out_dtype
    return Case(description, stack.around(function), _rearranged(draw, arrays), stack.checking_each(check, arrays))


def quantized_result(draw, implementation):
    (x_shape, w_shape, shape), out_format = _shapes(draw), draw.format()
    stack = Stack(draw, ["x", "w", "bias", "residual"], is_differentiable=False)
    tensor_scale = draw.one(None, "row", 0.03) if out_format == "nvfp4" else None
    view = draw.one(lambda y: y, lambda y: y.mT, lambda y: y[..., ::2], lambda y: y[..., ::-1])
    arrays = _with_residual(draw, stack, x_shape, w_shape, shape)

    def function(residual, **operands):
        options = {"out_format": out_format, "out_tensor_scale": tensor_scale, "implementation": implementation}
        return jbs.matmul(**operands, epilogue=lambda y: view(_plus(y, residual)), out_dtype=jnp.float32, **options)

    def check(result, residual, **operands):
        y = view(oracle.Product(**operands).exact + residual).astype(np.float32)
        expected = jbs.quantize(y, out_format, tensor_scale=tensor_scale, implementation="reference")
        oracle.assert_same_bytes(result, expected)

    description = stack, x_shape, w_shape, out_format, tensor_scale
    return Case(description, stack.around(function), _rearranged(draw, arrays), stack.checking_each(check, arrays))


def tangent(draw, implementation):
    """Draws a JVP, whose tangent passes straight through `input_format`."""
    (x_shape, w_shape, _), dtype, input_format = _shapes(draw), draw.one(*DTYPES), draw.one(None, draw.format())
    types = {"x": (x_shape, dtype), "dx": (x_shape, dtype), "w": (w_shape, draw.format(), -2)}
    options, stack = _options(draw, input_format), Stack(draw, [*types], "jvp", together=("x", "dx"))
    arrays = _arrays(draw, stack, **types)

    def check(result, x, dx, w):
        oracle.assert_product(result, dx, w, is_tight=_is_tight(dtype, options))

    function = stack.around(lambda x, dx, w: jbs.matmul(x, w, **options, implementation=implementation))
    return Case((stack, types, options), function, _rearranged(draw, arrays), stack.checking_each(check, arrays))


def gradient(draw, implementation):
    (x_shape, w_shape, shape), input_format = _shapes(draw), draw.one(None, draw.format())
    types = {"x": (x_shape, jnp.float32), "w": (w_shape, draw.format(), -2), "cotangent": (shape, jnp.float32)}
    options = _options(draw, input_format) | {"precision": "highest", "out_dtype": jnp.float32}
    stack = Stack(draw, [*types], "grad")
    arrays = _arrays(draw, stack, **types)

    def function(x, w, cotangent):
        return (jbs.matmul(x, w, **options, implementation=implementation) * cotangent).sum()

    def check(result):
        exact, bound = np.zeros((2, *result.shape))
        assert result.shape == (*(i + 1 for i in stack.place_in_gradient(max(stack.indices()))), *x_shape)
        for index in stack.indices():
            each = stack.take(arrays, index)
            product = oracle.Product(each["cotangent"], each["w"].mT)
            exact[stack.place_in_gradient(index)] += _summed_to(product.exact, x_shape)
            bound[stack.place_in_gradient(index)] += _summed_to(product.bound, x_shape)
        epilogue_cases.assert_close(result, exact, bound)

    return Case((stack, types, options), stack.around(function), _rearranged(draw, arrays), check)


def _summed_to(array, shape):
    """Sums `array` over the axes along which `shape` broadcasts to it."""
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _group_sizes(draw, shape, rows):
    """Returns group sizes, of which some are zero or negative. They may sum to more or less than `rows`."""
    sizes = draw.rng.integers(0, 3 * rows // max(shape[-1], 1) + 2, shape)
    return (sizes * draw.rng.choice([1, 0, -1], shape, p=[0.75, 0.2, 0.05])).astype(np.int32)


def ragged_dot(draw, implementation):
    (x_kind, w_kind, input_format), others = _kinds(draw), draw.one(0, draw.between(1, 4))
    m, k, n, experts = draw.size(200), draw.size(300), draw.size(140), draw.size(6)
    types = {"x": ((m, k), x_kind), "w": ((experts, k, n), w_kind, -2)}
    if draw.chance(0.6):
        types["bias"] = draw.broadcasting_to((experts, n)), draw.one(*DTYPES)
    options = _options(draw, input_format)
    stack = Stack(draw, [*types, "sizes", "offset"], is_differentiable=x_kind in DTYPES)
    arrays = _arrays(draw, stack, **types)
    arrays["sizes"] = _group_sizes(draw, (*stack.leading("sizes"), experts + others), m)
    arrays["offset"] = np.asarray(draw.rng.integers(-1, others + 2, stack.leading("offset")), np.int32)

    def function(x, w, sizes, offset, bias=None):
        return jbs.ragged_dot(x, w, sizes, group_offset=offset, bias=bias, **options, implementation=implementation)

    def check(result, x, **rest):
        x = as_multiplied(x, input_format, is_ragged=True)
        oracle.RaggedProduct(x, **rest, is_tight=_is_tight(x_kind, options)).assert_is(result)

    given = _rearranged(draw, arrays, input_format)
    return Case((stack, types, options), stack.around(function), given, stack.checking_each(check, arrays))


def moe(draw, implementation):
    tokens, top_k, experts = (*draw.batch()[:1], draw.size(20)), draw.size(4), draw.size(9, least=1)
    k, hidden, n, dtype = draw.size(140), draw.size(70), draw.size(70), draw.one(jnp.bfloat16, jnp.float32)
    types = {
        "x": ((*tokens, k), dtype),
        "gate_up": ((experts, k, 2 * hidden), draw.format(), -2),
        "down": ((experts, hidden, n), draw.format(), -2),
        "expert_weights": ((*tokens, top_k), dtype),
        "gate_up_bias": ((experts, 2 * hidden), dtype),
        "down_bias": ((experts, n), dtype),
    }
    stack, offset = Stack(draw, [*types, "expert_ids"]), draw.between(-1, 2)
    arrays = _arrays(draw, stack, **types)
    arrays["x"] = (arrays["x"] / 32).astype(dtype)  # or the activation would clip nearly all
    ids_shape = (*stack.leading("expert_ids"), *tokens, top_k)
    arrays["expert_ids"] = draw.rng.integers(-1, experts + 2, ids_shape, np.int32)

    function = stack.around(lambda **each: Layer(**each).run(group_offset=offset, implementation=implementation))
    check = stack.checking_each(lambda result, **each: Layer(**each).assert_gives(result, offset), arrays)
    return Case((stack, types, offset), function, _rearranged(draw, arrays), check)


def sharded_matmul(draw, implementation):
    """Draws a matmul whose operands are each sharded over eight CPU devices in their own way."""
    mesh, is_ragged = meshes.make(draw.one("auto", "explicit")), draw.chance(0.4)
    x_kind, w_kind, input_format = _kinds(draw)
    definitions = [oracle.FORMATS[kind] for kind in (x_kind, w_kind) if kind in oracle.FORMATS]
    rows = [oracle.FORMATS[kind].block_rows if kind in oracle.FORMATS else 1 for kind in (x_kind, w_kind)]
    multiples = {"e": 1, "m": rows[0], "k": math.lcm(*(each.block or 1 for each in definitions)), "n": rows[1]}
    axes = {"x": "mk", "w": "ekn"[not is_ragged :], "bias": "en"[not is_ragged :]}
    mesh_axes = {name: _mesh_axes(draw, own) for name, own in axes.items()}
    sizes = {}
    for axis, multiple in multiples.items():
        shards = max(math.prod(mesh.shape[each] for each in own.get(axis, ())) for own in mesh_axes.values())
        sizes[axis] = (
            multiple * shards * draw.between(1, max(1, 40 // multiple // shards)) if shards > 1 else draw.size(70, 1)
        )
    kinds = {"x": (x_kind,), "w": (w_kind, -2), "bias": (jnp.float32,)}
    arrays = {name: draw.array(tuple(sizes[axis] for axis in own), *kinds[name]) for name, own in axes.items()}
    groups, options = _group_sizes(draw, (sizes["e"],), sizes["m"]), _options(draw, input_format)
    specs = [P(*(names or None for names in own.values())) for own in mesh_axes.values()]
    x, w, bias = meshes.put(mesh, _rearranged(draw, arrays, input_format).values(), specs)

    def multiply(x, w, bias):
        keywords = {"bias": bias, "implementation": implementation, **options}
        return jbs.ragged_dot(x, w, groups, **keywords) if is_ragged else jbs.matmul(x, w, **keywords)

    def function(operands):
        with jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext():
            return jax.jit(multiply)(*operands)

    def check(result):
        (x, w, bias), is_tight = arrays.values(), _is_tight(x_kind, options)
        operands = as_multiplied(x, input_format, is_ragged), w, *[groups] * is_ragged, bias
        (oracle.RaggedProduct if is_ragged else oracle.Product)(*operands, is_tight=is_tight).assert_is(result)

    operands = x, jbs.prepare(w, input_format=input_format) if draw.chance(0.5) else w, bias
    return Case((mesh, mesh_axes, sizes, kinds, options), function, operands, check)


def _mesh_axes(draw, axes):
    """Returns, for each of an operand's `axes`, the mesh axes that shard it."""
    chosen = {name: draw.one(None, *axes) for name in ("data", "model")}
    return {axis: tuple(name for name in chosen if chosen[name] == axis) for axis in axes}
