"""Checks an intercepted model against the same model in float64, and reads what it runs."""

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

import jax_blockscale as jbs
from support.oracles import oracle


def is_quantized(node):
    return isinstance(node, jbs.QuantizedArray)


def parameters(rng, **shapes):
    """Returns float32 parameters, small enough that a few layers keep their input's size."""
    return {name: rng.standard_normal(shape).astype(np.float32) / 8 for name, shape in shapes.items()}


def in_float64(model, *args):
    """Runs a model as it is written, on the float64 values of its arguments."""

    def widened(leaf):
        is_float = is_quantized(leaf) or jax.dtypes.issubdtype(getattr(leaf, "dtype", int), np.floating)
        return oracle.values(leaf) if is_float else leaf

    args = jax.tree.map(widened, args, is_leaf=is_quantized)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(model)(*args))


def assert_close(got, expected, tolerance=2.0**-13):
    """Compares each element, to a fraction of the largest. Float32 sums and a matmul's bound stay far below it."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for own, exact in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert own.shape == exact.shape
        largest = np.nanmax(np.abs(exact), initial=0)
        np.testing.assert_allclose(oracle.values(own), exact, rtol=0, atol=tolerance * largest)


def check(model, params, *args, format="nvfp4"):
    """Quantizes and runs a model, and checks its result. Returns the packed parameters and the reports."""
    packed = params if format is None else jbs.quantize_params(model, params, *args, format=format)
    intercepted = jax.jit(jbs.intercept(model))
    got = intercepted(packed, *args)
    assert_close(got, in_float64(model, packed, *args))
    plain = jax.eval_shape(lambda *args: model(*jbs.dequantize(args)), packed, *args)
    assert [leaf.dtype for leaf in jax.tree.leaves(got)] == [leaf.dtype for leaf in jax.tree.leaves(plain)]
    return packed, jbs.explain(intercepted, packed, *args)


def blocked_axes(tree):
    return {name: leaf.axis for name, leaf in tree.items() if is_quantized(leaf)}


def assert_packed(reports, *ops):
    """Checks that exactly these operations run, each product on a weight that it reads as it is."""
    assert [report.op for report in reports] == list(ops), reports
    for report in reports:
        assert report.op not in ("matmul", "ragged_dot") or report.config.get("prepared"), reports


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def epilogues(function, *args):
    """Returns the operations in each product's epilogue, without casts. It compiles nothing, unlike `explain`."""
    programs = (
        each.params["program"] for each in equations(jax.make_jaxpr(function)(*args).jaxpr) if "program" in each.params
    )
    return [{*program.names} - {"cast"} for program in programs]
