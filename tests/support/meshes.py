"""Runs a function on eight CPU devices, and reports which collectives XLA compiled for it."""

import collections
import contextlib
import re
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding

import jax_blockscale as jbs
from support.oracles import oracle

_COLLECTIVE = re.compile(
    r"= \(?(\w+)\[.* (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def make(kind):
    """Returns a 2 x 4 mesh with the axes "data" and "model". `kind` is "auto", "explicit" or "mixed"."""
    types = {"auto": "Auto Auto", "explicit": "Explicit Explicit", "mixed": "Explicit Auto"}[kind].split()
    return jax.make_mesh((2, 4), ("data", "model"), tuple(AxisType[type] for type in types), devices=jax.devices("cpu"))


def put(mesh, arrays, specs):
    return [jbs.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]


class Run(NamedTuple):
    result: Any
    collectives: dict[str, list[str]]  # for each kind of collective, the dtype that each instance moves

    @property
    def counts(self):
        return {name: len(dtypes) for name, dtypes in self.collectives.items()}


def run(mesh, function, arrays, specs, **options):
    placed = put(mesh, arrays, specs)
    with jax.set_mesh(mesh) if AxisType.Explicit in mesh.axis_types else contextlib.nullcontext():
        compiled = jax.jit(function, **options).lower(*placed).compile()
        result = compiled(*placed)
    collectives = collections.defaultdict(list)
    for dtype, name in _COLLECTIVE.findall(compiled.as_text()):
        collectives[name].append(dtype)
    return Run(result, dict(collectives))


def assert_as_on_one_device(result, function, arrays, tolerance=1e-5):
    """Checks `result` against `function` on unsharded arrays. Only the order of float32 sums may differ."""

    def leaves(tree):
        return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, jbs.QuantizedArray))

    for got, expected in zip(leaves(result), leaves(jax.jit(function)(*arrays)), strict=True):
        assert (type(got), got.shape, got.dtype) == (type(expected), expected.shape, expected.dtype)
        got, expected = oracle.values(got), oracle.values(expected)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def check(mesh, function, arrays, specs, counts, tolerance=1e-5, **options):
    """Runs `function` sharded, and checks its result and the `counts` of its collectives (None allows any)."""
    outcome = run(mesh, function, arrays, specs, **options)
    assert_as_on_one_device(outcome.result, function, arrays, tolerance)
    assert counts is None or outcome.counts == counts, outcome.collectives
    return outcome
