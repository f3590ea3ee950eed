"""Tests arrays that are blocked along any axes, and so are views of their stored matrices.

`JBS_TEST_SEEDS=100:400` draws other random views.
"""

import operator
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.array import storage
from support.cases import marked
from support.generators.random_views import PATTERNS, assert_same, assert_values, random_pattern, viewed
from support.operands import host_normal
from support.oracles import oracle

FORMATS = ["mxfp4", "nvfp4", "mxfp6_e2m3", "fp8_128x128", "fp8_row"]
CHOSEN = os.environ.get("JBS_TEST_SEEDS")
SEEDS = range(*map(int, CHOSEN.split(":"))) if CHOSEN else marked(range(12), slow=range(1, 12))


class Drawn:
    """A `Drawn` is a random kind of view: a format, a pattern, and the sizes of the pattern's letters."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.blocked, others = "KJ"[: rng.integers(1, 3)], "ABC"[: rng.integers(1, 4)]
        self.sizes = {letter: int(rng.choice([1, 2, 3, 3, 4])) for letter in self.blocked + others}
        self.sizes[rng.choice([*self.blocked])] = int(rng.choice([1, 5, 32, 128]))
        self.sizes[rng.choice([*others])] = int(rng.choice([1, 5, 64, 128]))
        if rng.random() < 0.1:
            self.sizes[rng.choice([*self.sizes])] = 0
        self.axes = [*rng.permutation([*self.sizes])]
        if len(self.axes) > 2 and rng.random() < 0.3:
            self.axes[:2] = ["".join(self.axes[:2])]
        self.stored = random_pattern(rng, self.blocked, others)
        self.format, self.is_prepared = str(rng.choice(FORMATS)), rng.random() < 0.4
        self.free = [axis for axis, letters in enumerate(self.axes) if not {*letters} & {*self.blocked}]

    def make(self, **changes):
        q, values = viewed(self.rng, self.format, f"{self.stored} -> {' '.join(self.axes)}", **self.sizes | changes)
        return jbs.prepare(q) if self.is_prepared else q, values

    def index(self, shape):
        entries, rng = [], self.rng
        for axis, size in enumerate(shape):
            choices = [slice(None), slice(1, None), slice(None, None, -2), slice(0, 64)]
            if size:
                choices += [int(rng.integers(-size, size)), rng.integers(size, size=2), rng.integers(size, size=(3, 1))]
            entries += [None] * (rng.random() < 0.1)
            entries.append(choices[rng.integers(len(choices))] if axis in self.free else slice(None))
        return tuple(entries)

    def check(self, q, expected):
        assert_values(q, expected)
        assert storage.is_prepared(q) == self.is_prepared


@pytest.mark.parametrize("pattern", marked(PATTERNS.values(), slow=[*PATTERNS.values()][3:]))
def test_values_and_transposes(rng, pattern):
    q, values = viewed(rng, "mxfp4", pattern)
    assert (len(q), q.ndim, q.size) == (len(values), values.ndim, values.size)
    assert_values(q, values)
    expanded = jbs.dequantize(jbs.prepare({"w": q, "step": 3}), jnp.float32)
    assert expanded["step"] == 3
    assert_values(expanded["w"], values)
    if q.ndim > 1:
        assert_values(q.mT, values.mT)
    if q.ndim <= 2:
        assert_values(q.T, values.T)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_indices(seed):
    drawn = Drawn(seed)
    q, values = drawn.make()
    for _ in range(3 * storage.has_view(q)):
        index = drawn.index(q.shape)
        assert_values(q[index], values[index])
    assert_values(jbs.dequantize(q, jnp.float32), values.astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_random_joins_and_pads(seed):
    drawn = Drawn(seed)
    (a, a_values), (b, b_values) = drawn.make(), drawn.make()
    drawn.check(jbs.stack([a, b]), np.stack([a_values, b_values]))
    for axis in drawn.free:
        other, values = drawn.make(**{drawn.axes[axis][0]: int(drawn.rng.integers(1, 4))})
        drawn.check(jbs.concatenate([a, other], axis), np.concatenate([a_values, values], axis))
    widths = [(0, drawn.rng.integers(3) * (axis in drawn.free)) for axis in range(a.ndim)]
    padded = np.pad(a_values, widths)
    drawn.check(jbs.pad(a, padded.shape), padded)
    if drawn.free:
        last = drawn.free[-1]
        shape = [size * (1 + (axis == last)) for axis, size in enumerate(a.shape)]
        drawn.check(jbs.interleave(a, b), np.stack([a_values, b_values], last + 1).reshape(shape))


def test_layers_stay_prepared_and_move_nothing(rng):
    q, values = viewed(rng, "nvfp4", PATTERNS["layers of heads"])
    q = jbs.prepare(q)
    for layer, expected in zip(q, values, strict=True):
        assert storage.is_prepared(layer)
        assert_values(layer, expected)
    assert {eqn.primitive.name for eqn in jax.make_jaxpr(lambda q: q[1])(q).eqns} <= {"slice", "squeeze"}
    assert storage.is_prepared(jbs.prepare(viewed(rng, "nvfp4", PATTERNS["stacked inside"])[0])[:, 1])


def test_one_row_of_a_view_is_a_vector(rng):
    q, values = viewed(rng, "mxfp4", PATTERNS["heads"])
    x = host_normal(rng, 2, len(q))
    oracle.assert_product(jax.jit(lambda q, head: x @ q[:, head, 2])(q, 1), x, values[:, 1, 2])
    row, values = viewed(rng, "mxfp4", "_ D -> D")
    oracle.assert_product(x @ row, x, values)


def test_joined_heads_are_one_matmul(rng):
    made = [viewed(rng, "nvfp4", PATTERNS["heads"], H=heads) for heads in (4, 1, 1)]
    qkv = jbs.concatenate([jbs.prepare(q) for q, _ in made], axis=1)
    assert_values(qkv, np.concatenate([values for _, values in made], axis=1))
    (report,) = jbs.explain(lambda x, w: jbs.einsum("td,dhs->ths", x, w), jnp.ones((2, 40)), qkv)
    assert (report.op, report.config["w"], report.config["prepared"]) == ("matmul", "nvfp4[40,48]", True)


def test_arrays_that_are_stored_differently_join(rng):
    (a, a_values), (b, b_values) = (viewed(rng, "mxfp4", f"{stored} D -> D H S") for stored in ("HS", "S H"))
    assert_values(jbs.stack([a, b]), np.stack([a_values, b_values]))
    assert_values(jbs.concatenate([b, a], 2), np.concatenate([b_values, a_values], 2))


@pytest.mark.parametrize("pattern", marked(["output", "spanning"], slow=["spanning"]))
def test_the_outermost_blocked_axis_joins_and_pads(rng, pattern):
    q, values = viewed(rng, "mxfp4", PATTERNS[pattern], H=4)
    assert_values(jbs.concatenate([q, q], 0), np.concatenate([values, values]))
    assert_values(jbs.pad(q, (2 * len(q), *q.shape[1:])), np.concatenate([values, np.zeros_like(values)]))


def test_to_packed_gives_the_stored_matrices(rng):
    x = host_normal(rng, 32, 3, 8)
    data, scales, _ = jbs.quantize(x, "mxfp4", axis=0).to_packed()
    oracle.assert_same_bytes(
        jbs.from_packed(data, scales, "mxfp4", dtype=x.dtype), jbs.quantize(x.reshape(32, 24).T, "mxfp4")
    )


@pytest.mark.parametrize(
    ("given", "of_matrices"),
    [(None, None), ("row", "row"), ((2,), (2, 1)), ((2, 3, 8), (2, 24)), ((1, 3, 1), None)],
    ids=["default", "row", "each matrix", "each row", "each head"],
)
def test_tensor_scales_and_keys_are_those_of_the_matrices(rng, given, of_matrices):
    x, key = host_normal(rng, 2, 32, 3, 8), jax.random.key(0)
    if isinstance(given, tuple):
        given = rng.uniform(0.01, 0.1, given).astype(np.float32)
        of_matrices = given.reshape(of_matrices) if of_matrices else np.broadcast_to(given, (2, 3, 8)).reshape(2, 24)
    q = jbs.quantize(x, "nvfp4", axis=1, tensor_scale=given, key=key)
    matrices = jbs.quantize(x.reshape(2, 32, 24), "nvfp4", axis=1, tensor_scale=of_matrices, key=key)
    assert_values(q, oracle.values(matrices).reshape(x.shape))


def test_fake_quantize(rng):
    x = host_normal(rng, 3, 16, 5)
    value, pull = jax.vjp(lambda x: jbs.fake_quantize(x, "mxfp4", axis=(0, 1)), x)
    assert_values(value, oracle.values(jbs.quantize(x.reshape(48, 5), "mxfp4", axis=0)).reshape(x.shape))
    np.testing.assert_array_equal(pull(x)[0], x)


def test_vmap_makes_and_takes_only_the_first_axes_of_the_leaves(rng):
    x = host_normal(rng, 2, 32, 3, 8)
    assert_same(jax.vmap(lambda x: jbs.quantize(x, "nvfp4", axis=0))(x), jbs.quantize(x, "nvfp4", axis=1))
    with pytest.raises(ValueError, match="only the first axes"):
        jax.vmap(jbs.dequantize)(viewed(rng, "mxfp4", PATTERNS["stacked inside"])[0])


def test_prepare_and_dequantize_leave_the_rest_of_a_tree_alone(rng):
    q, values = viewed(rng, "mxfp4", PATTERNS["heads"])
    tree = {"layers": [q], "norm": jnp.ones(3), "cache": jbs.KVCache.create(1, 4, 1, 32, "mxfp4"), "bias": None}
    prepared, expanded = jbs.prepare(tree), jbs.dequantize(tree, jnp.float32)
    assert storage.is_prepared(prepared["layers"][0])
    assert_values(expanded["layers"][0], values)
    assert all(result[name] is tree[name] for result in (prepared, expanded) for name in ("norm", "cache", "bias"))


@pytest.mark.parametrize("pattern", marked(["EF D -> E D F", "F E D -> E D F"], slow=["F E D -> E D F"]))
def test_matmul_and_ragged_dot_take_any_view_that_is_blocked_along_k(rng, pattern):
    w, values = viewed(rng, "nvfp4", pattern)
    x = host_normal(rng, 6, 40)
    product, ragged = jax.jit(lambda w: (x @ w, jbs.ragged_dot(x, w, [2, 4])))(jbs.prepare(w))
    oracle.assert_product(product, x, values)
    oracle.RaggedProduct(x, values, [2, 4]).assert_is(ragged)


@pytest.mark.slow
def test_moe_and_attention_take_views(rng):
    def plain(q):
        return jbs.quantize(oracle.values(q).astype(np.float32), "mxfp8", axis=q.axis)  # which is exact for FP4

    x, (gate_up, _), (down, _) = (
        host_normal(rng, 4, 40),
        *(viewed(rng, "mxfp4", "FE D -> E D F", D=k, F=n) for k, n in ((40, 16), (8, 5))),
    )
    routing = np.array([[0], [1], [1], [0]]), np.ones((4, 1), np.float32)
    expected = jbs.moe(x, plain(gate_up), plain(down), *routing)
    np.testing.assert_allclose(jbs.moe(x, gate_up, down, *routing), expected, rtol=1e-4)

    query, (kv, _) = host_normal(rng, 2, 5, 3, 32) / 8, viewed(rng, "mxfp4", "H LS D -> L S H D", D=32)
    expected = jbs.dot_product_attention(query, plain(kv), plain(kv))
    np.testing.assert_allclose(jbs.dot_product_attention(query, kv, kv), expected, rtol=1e-4, atol=1e-4)


def ones(pattern, **sizes):
    return viewed(np.random.default_rng(0), "mxfp4", PATTERNS.get(pattern, pattern), **sizes)[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ones("heads")[0], IndexError, "axis -3 .* is blocked"),
        (lambda: ones("output")[:, :4], IndexError, "axis -2 .* is blocked"),
        (lambda: [*ones("flat")], IndexError, "is blocked"),
        (lambda: ones("heads").T, ValueError, "mT swaps"),
        (lambda: jbs.concatenate([ones("output")] * 2, 1), ValueError, "would mix their blocks"),
        (lambda: jbs.concatenate([ones("output")] * 2, 0), ValueError, "would cut blocks"),
        (lambda: jbs.stack([ones("output"), ones("D SH -> H S D")]), ValueError, "quantize them alike"),
        (lambda: jbs.stack([ones("spanning"), ones("spanning", E=4, D=20)]), ValueError, "quantize them alike"),
        (lambda: jbs.interleave(ones("one row"), ones("one row")), ValueError, "an axis that is not blocked"),
        (lambda: jbs.pad(ones("output"), (3, 9, 40)), ValueError, "pad it before quantizing"),
        (lambda: jbs.pad(ones("spanning"), (81, 5)), ValueError, "pad it before quantizing"),
        (lambda: jnp.ones((2, 3)) @ ones("heads"), ValueError, "axis -3, but .* use einsum"),
        (lambda: jnp.ones((2, 80)) @ ones("spanning"), ValueError, "only a part of axis -2.*quantize it"),
        (lambda: jnp.ones(200) @ ones("flat"), ValueError, "only a part of axis -1.*with axis=-1"),
        (lambda: jbs.ragged_dot(jnp.ones((2, 8)), ones("output"), [1, 1, 0]), ValueError, "quantize it with axis=-2"),
        (lambda: jbs.dot_product_attention(jnp.ones((1, 3, 8)), *[ones("heads")] * 2), ValueError, "axis=-1"),
        (lambda: jbs.KVCache.create(1, 64, 3, 8, None).append(*[ones("heads")[None]] * 2), TypeError, "dequantize"),
    ],
)
def test_what_cannot_be_done_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_uses_as_a_plain_array_say_what_to_call():
    q, x, advice = ones("F D -> D F"), jnp.ones((40, 5)), "intercept.*einsum.*dequantize"
    for name in ("astype", "reshape", "transpose", "sum", "at"):
        assert not hasattr(q, name)
        with pytest.raises(AttributeError, match=f"no attribute '{name}'.*{advice}"):
            getattr(q, name)
    for use in (operator.neg, abs, np.asarray, jnp.asarray, lambda q: jbs.quantize(q, "nvfp4")):
        with pytest.raises(TypeError, match=advice):
            use(q)
    for use in (operator.add, operator.sub, operator.mul, operator.truediv, operator.lt):
        for operands in ((q, 2), (2, q), (x, q), (np.asarray(x), q), (q, q)):
            with pytest.raises(TypeError, match=advice):
                use(*operands)
    with pytest.raises(AttributeError, match=r"no attribute 'fromat'$"):
        _ = q.fromat
