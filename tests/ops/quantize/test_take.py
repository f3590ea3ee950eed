"""Tests `take`: its values in every format and layout, its edge rules, what it reads, and its transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_blockscale as jbs
from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.ops.quantize.prepare import repack
from jax_blockscale.ops.quantize.take import lookup
from support import meshes, operands
from support.oracles import oracle

SLOW = pytest.mark.slow
QUICK = {
    ("nvfp4", Layout.BF16),
    ("mxfp4", Layout.FP8),
    ("mxfp6_e2m3", Layout.LANES),
    ("fp8_128x128", Layout.FP8),
    ("fp8_128x128", None),
}
STORAGES = [
    pytest.param(format, layout, marks=() if (format, layout) in QUICK else SLOW)
    for format, definition in oracle.FORMATS.items()
    for layout in (None, *Layout)
    if layout is not Layout.SCALED_FP4 or definition.bits == 4
]


def expected_rows(table, indices):
    """Returns the float64 rows of a packed table by the rules of `jnp.take`."""
    values = oracle.values(table)
    rows = [values[i] if -len(values) <= i < len(values) else values[0] * np.nan for i in np.ravel(indices).tolist()]
    return np.reshape(rows, (*np.shape(indices), values.shape[-1]))


def assert_rows(result, table, indices):
    """Checks that each value is the exact one, rounded to float32 and then to the table's dtype."""
    expected = expected_rows(table, indices).astype(np.float32).astype(table.dtype)
    assert (result.shape, result.dtype) == (expected.shape, table.dtype)
    assert_same_bits(result, expected)


def assert_same_bits(result, expected):
    result, expected = oracle.values(result), oracle.values(expected)
    np.testing.assert_array_equal(result, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(result) | np.isnan(result), np.signbit(expected) | np.isnan(expected))


@pytest.mark.parametrize(("format", "layout"), STORAGES)
def test_every_row_has_its_values(rng, format, layout):
    table, indices = oracle.random_quantized(rng, format, (201, 150)), rng.permutation(410).reshape(10, 41) - 205
    assert_rows(jbs.take(repack(table, layout), indices), table, indices)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "layout"), [case.values for case in STORAGES])
def test_a_gpu_gives_every_row_its_values(rng, format, layout):
    test_every_row_has_its_values(rng, format, layout)


@SLOW
@pytest.mark.parametrize(("format", "layout"), STORAGES)
def test_separately_padded_shards_are_skipped(rng, format, layout):
    definition = oracle.FORMATS[format]
    shape = (3 * (128 if definition.block_rows > 1 else 37), 2 * 3 * (definition.block or 7))
    table, indices = oracle.random_quantized(rng, format, shape), np.arange(shape[0])
    assert_rows(jbs.take(repack(table, layout, num_shards=(3, 2) if layout else None), indices), table, indices)


@SLOW
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e5m2", "nvfp4", "fp8_row"])
def test_extreme_values_have_the_bits_of_dequantize(rng, format, dtype):
    limits, x = jnp.finfo(dtype), operands.host_normal(rng, 7, 64)
    x[0, 3], x[1, 40], x[2], x[3], x[4] = np.nan, np.inf, limits.max, -0.0, x[4] * float(limits.tiny)
    table = jbs.quantize(x.astype(dtype), format, tensor_scale="row" if format == "nvfp4" else None)
    widened = jax.jit(lambda table: jbs.take(table, jnp.arange(7)).astype(jnp.float32))
    for layout in (None, Layout.BF16, Layout.FP8):
        assert_same_bits(widened(repack(table, layout)), jbs.dequantize(table))


@pytest.fixture(scope="module")
def table():
    return oracle.random_quantized(np.random.default_rng(0), "mxfp4", (200, 64))


@pytest.mark.parametrize(
    "indices",
    [
        np.array([-128, -1, 127], np.int8),
        np.array([199, 200, 2**32 - 1], np.uint32),
        np.array([2**32, -(2**32), -200], np.int64),
        np.array([2**64 - 1, 2**32 + 1, 1], np.uint64),
        -3,
        np.zeros((2, 0), np.int32),
    ],
    ids=str,
)
def test_indices_of_any_integer_type_keep_their_values(table, indices):
    assert_rows(jbs.take(table, indices), table, indices)


@SLOW
def test_traced_64_bit_indices_keep_their_values(table):
    indices = np.array([2**32, -(2**32), -200, 5])
    with jax.enable_x64():
        assert_rows(jax.jit(jbs.take)(jbs.prepare(table), indices), table, indices)


def test_lookup_fills_or_clips_and_does_not_wrap(table):
    indices = np.array([-1, 7, 200])
    assert_rows(lookup(table, indices, None), table, [0, 7, 199])
    assert_same_bits(lookup(table, indices, -2.5), np.nan_to_num(expected_rows(table, [200, 7, 200]), nan=-2.5))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((70, 3, 16), (1, 2)),
        ((48, 70), 0),
        *(pytest.param(*case, marks=SLOW) for case in [((1, 48), 1), ((70, 1), 1), ((5, 1, 48), 2), ((5, 48, 1), 1)]),
        pytest.param((5, 0), 1, marks=SLOW),
    ],
)
def test_tables_of_other_shapes_give_rows_of_those(rng, shape, axis):
    table = jbs.prepare(jbs.quantize(operands.host_normal(rng, *shape), "nvfp4", axis=axis))
    table, indices = table.T if axis == 0 else table, np.array([[0, -1], [3, 70]])
    assert_same_bits(jbs.take(table, indices), jnp.take(jbs.dequantize(table), indices, axis=0))


@pytest.mark.parametrize(
    ("shape", "axis", "indices", "error", "message"),
    [
        ((64, 8), 0, [0], ValueError, r"quantize it with axis=1, or pass table\.T"),
        ((8, 2, 32), 2, [0], ValueError, r"quantize it with axis=\(1, 2\)"),
        ((64,), 0, [0], ValueError, "at least two axes"),
        ((8, 32), 1, [0.0], TypeError, "indices must hold integers"),
        ((0, 32), 1, [0], IndexError, "has no rows"),
    ],
)
def test_bad_arguments_are_refused(shape, axis, indices, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda table: jbs.take(table, indices), operands.abstract(*shape, format="mxfp4", axis=axis))


def test_a_plain_table_is_differentiated_and_a_quantized_one_is_a_constant(table):
    indices = np.array([1, 1, -1])
    gradient = jax.jit(jax.grad(lambda table: jbs.take(table, indices).sum()))(np.ones((3, 2), np.float32))
    np.testing.assert_array_equal(gradient, [[0, 0], [2, 2], [1, 1]])
    scaled = jax.grad(lambda gain, table: (gain * jbs.take(table, indices)).sum(), (0, 1), allow_int=True)
    assert_rows(jax.jit(scaled)(np.ones((3, 64), table.dtype), table)[0], table, indices)


@pytest.mark.parametrize("how", ["both", *(pytest.param(how, marks=SLOW) for how in ["indices", "tables", "scan"])])
@pytest.mark.parametrize("format", ["nvfp4", pytest.param("fp8_128x128", marks=SLOW)])
def test_stacked_tables_and_indices_are_mapped(rng, format, how):
    tables, indices = oracle.random_quantized(rng, format, (3, 130, 40)), rng.integers(-140, 140, (3, 5))
    function = {
        "both": jax.vmap(jbs.take),
        "indices": lambda tables, indices: jax.vmap(jbs.take, (None, 1))(tables[0], indices.T),
        "tables": lambda tables, indices: jax.vmap(jbs.take, (0, None))(tables, indices[0]),
        "scan": lambda *stacks: jax.lax.map(lambda pair: jbs.take(*pair), stacks),
    }[how]
    for i, result in enumerate(jax.jit(function)(jbs.prepare(tables), indices)):
        assert_rows(result, tables[i * (how != "indices")], indices[i * (how != "tables")])


def test_explain_shows_one_take():
    table = jax.eval_shape(lambda head: head.T, operands.abstract_weight("nvfp4", 64, 256, target="sm90"))
    (report,) = jbs.explain(jbs.take, table, operands.abstract(2, 3, dtype=jnp.int32), target="reference")
    assert (report.op, report.config) == ("take", {"x": "nvfp4[256,64]", "indices": "int32[2,3]"})


@pytest.mark.parametrize(
    ("format", "target", "mapped"),
    [
        ("nvfp4", "sm90", None),
        pytest.param("mxfp4", "sm90", None, marks=pytest.mark.gpu),
        pytest.param("nvfp4", "sm90", (0, 0), marks=pytest.mark.gpu),
        *(
            pytest.param(*case, marks=SLOW)
            for case in [
                ("nvfp4", None, None),
                ("mxfp6_e3m2", "cpu", None),
                ("fp8_128x128", "sm90", None),
                ("fp8_128x128", None, (0, 0)),
                ("mxfp4", "sm90", (None, 0)),
                ("nvfp4", "cpu", (0, None)),
            ]
        ),
    ],
)
def test_temporaries_do_not_grow_with_the_table(format, target, mapped):
    def temporaries(rows):
        head = operands.abstract_weight(
            format, *[2] * (mapped is not None and mapped[0] == 0), 1024, rows, target=target
        )
        take = jbs.take if mapped is None else jax.vmap(jbs.take, mapped)
        lowered = jax.jit(lambda head, indices: take(head.mT, indices)).lower(head, np.zeros((2, 4), np.int32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    most_rows = 16 if mapped == (0, None) else 8
    assert temporaries(2**12) == temporaries(2**17) <= 16 * most_rows * 1024


SHARDINGS = {
    "indices": (P(), P("data", "model"), P("data", "model", None), {}),
    "length": (P(None, "model"), P("data"), P("data", None, "model"), {}),
    "rows": (P("model"), P("data"), P("data", None, None), {"all-reduce": 1}),
    "rows and length": (P("model", "data"), P(), P(None, None, "data"), {"all-reduce": 1}),
    "rows as indices": (P("data"), P("data"), P("data", None, None), {"all-gather": 1, "all-reduce": 1}),
}


@pytest.mark.parametrize(
    ("kind", "name", "format"),
    [
        pytest.param(kind, name, format, marks=() if (kind, name, format) == ("explicit", "rows", "nvfp4") else SLOW)
        for kind in ("auto", "explicit", "mixed")
        for name in SHARDINGS
        for format in ("nvfp4", "fp8_row")
    ],
)
def test_a_sharded_table_is_not_gathered(rng, kind, name, format):
    *specs, result_spec, counts = SHARDINGS[name]
    table, indices = oracle.random_quantized(rng, format, (100, 192)), rng.integers(-110, 110, (6, 8), np.int32)
    run = meshes.run(meshes.make(kind), jbs.take, [jbs.prepare(table), indices], specs)
    assert_rows(run.result, table, indices)
    assert run.counts == counts
    assert set(run.collectives.get("all-gather", [])) <= {"s32"}
    assert kind != "explicit" or run.result.sharding.spec == result_spec


@SLOW
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_each_shard_takes_from_its_own_table_in_shard_map(rng, kind):
    mesh, specs = meshes.make(kind), [P(None, "model"), P("data")]
    table, indices = oracle.random_quantized(rng, "mxfp4", (100, 128)), rng.integers(-110, 110, 6, np.int32)

    def mapped(table, indices):
        in_specs = jbs.partition_specs(table, specs[0]), specs[1]
        return jax.shard_map(jbs.take, mesh=mesh, in_specs=in_specs, out_specs=P("data", "model"))(table, indices)

    run = meshes.run(mesh, mapped, [jbs.prepare(table), indices], specs)
    assert_rows(run.result, table, indices)
    assert not run.counts


@SLOW
def test_heads_stay_sharded(rng):
    table, indices = jbs.quantize(operands.host_normal(rng, 10, 8, 16), "nvfp4", axis=(1, 2)), np.arange(4)
    run = meshes.run(meshes.make("explicit"), jbs.take, [jbs.prepare(table), indices], [P(None, "model"), P("data")])
    assert_same_bits(run.result, jbs.dequantize(table)[:4])
    assert (run.counts, run.result.sharding.spec) == ({}, P("data", "model", None))
