"""Tests `QuantizedArray`: its packed and prepared forms, indexing, padding, and its behaviour as a pytree."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale import formats
from jax_blockscale.array import storage
from support.cases import marked
from support.operands import random_weight
from support.oracles import oracle


def test_the_table_refuses_elements_that_no_kernel_decodes():
    with pytest.raises(NotImplementedError, match="no decoder for float8_e3m4"):
        formats.Spec(formats.Encoding.floating(jnp.float8_e3m4), formats.Scale.E8M0, 32)


def test_format_names():
    assert jbs.Format("MxFp8") is jbs.Format.MXFP8_E4M3
    assert jbs.Format("mxfp6") == "mxfp6_e2m3"
    assert set(jbs.Format) == {*oracle.FORMATS, *oracle.INTEGER_FORMATS}


def test_attributes_and_views(rng):
    q = oracle.random_quantized(rng, "mxfp4", (5, 64))
    assert (q.shape, q.ndim, q.size, q.axis, q.nbytes, len(q)) == ((5, 64), 2, 320, -1, 5 * 34, 5)
    assert repr(q) == "QuantizedArray(mxfp4, shape=(5, 64), axis=-1, dtype=bfloat16, nbytes=170)"
    assert (q.T.shape, q.T.axis, q.T.mT.axis) == ((64, 5), -2, -1)
    assert q.T.to_packed().data is q.to_packed().data
    assert "mxfp4" in repr(jax.tree.map(lambda _: "label", q))
    assert jax.eval_shape(jbs.prepare, q).nbytes == 64 * 34 + 64 * 4


def test_bit_order():
    one = np.full((1, 1), 127, np.uint8)
    assert jbs.dequantize(jbs.from_packed(np.full((1, 16), 0x21, np.uint8), one, "mxfp4"))[0, :2].tolist() == [0.5, 1]
    codes = np.frombuffer((1 | 2 << 6 | 3 << 12 | 0x24 << 18).to_bytes(24, "little"), np.uint8)
    assert jbs.dequantize(jbs.from_packed(codes[None], one, "mxfp6"))[0, :4].tolist() == [0.125, 0.25, 0.375, -0.5]


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_packed_round_trip(rng, format):
    q = jbs.quantize(rng.standard_normal((2, 3, 70)).astype(np.float16), format)
    data, scales, tensor_scale = q.to_packed()
    oracle.assert_same_bytes(
        jbs.from_packed(data, scales, format, tensor_scale=tensor_scale, length=70, dtype=q.dtype), q
    )


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    ("format", "element", "scale", "blocks"),
    [
        ("mxfp4", jnp.float4_e2m1fn, jnp.float8_e8m0fnu, 2),
        ("nvfp4", jnp.float4_e2m1fn, jnp.float8_e4m3fn, 3),
        ("mxfp8_e5m2", jnp.float8_e5m2, jnp.float8_e8m0fnu, 2),
        ("fp8_1x128", jnp.float8_e4m3fn, jnp.float8_e8m0fnu, 1),
    ],
)
def test_from_packed_takes_narrow_dtypes(rng, convert, format, element, scale, blocks):
    values = rng.choice([-6, -1.5, 0, 0.5, 3], (3, 37))
    q = jbs.from_packed(convert(values.astype(element)), convert(np.full((3, blocks), 0.25).astype(scale)), format)
    np.testing.assert_array_equal(oracle.values(q), values / 4)


def test_from_packed_clears_what_lies_past_the_length():
    q = jbs.from_packed(np.full((1, 32), 0xFF, np.uint8), np.full((1, 1), 127, np.uint8), "mxfp8", length=3)
    assert q.to_packed().data[0].tolist() == [0xFF] * 3 + [0] * 29


@pytest.mark.parametrize("given", [np.float32(2), np.full(3, 2.0), np.full((3, 5), 2.0), np.full((3, 1, 1), 2.0)])
def test_tensor_scale_is_a_multiplier_stored_per_row(given):
    q = jbs.from_packed(
        np.full((3, 5, 8), 0x77, np.uint8), np.full((3, 5, 1), 0x7E, np.uint8), "nvfp4", tensor_scale=given / 2688
    )
    assert q.to_packed().tensor_scale.shape == (3, 5)
    assert (jbs.dequantize(q) == 2).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "input_format"),
    [*((name, None) for name in oracle.FORMATS), *{w: x for x, w in oracle.FP8_PAIRS}.items()],
)
def test_prepare_keeps_any_bytes(rng, format, input_format):
    like = oracle.random_quantized(rng, format, (2, 131, 200)).to_packed()
    data, scales = (np.frombuffer(rng.bytes(leaf.nbytes), leaf.dtype).reshape(leaf.shape) for leaf in like[:2])
    q = jbs.from_packed(data, scales, format, tensor_scale=like.tensor_scale, length=200).mT
    prepare = functools.partial(jbs.prepare, input_format=input_format, target="sm90")
    prepared = prepare(q)
    oracle.assert_same_bytes(prepared, q)
    restored = jbs.unprepare({"w": prepared, "step": 3})
    assert jax.tree.structure(restored) == jax.tree.structure({"w": q, "step": 3})
    oracle.assert_same_bytes(restored["w"], q)
    assert all(a is b for a, b in zip(jax.tree.leaves(prepare(prepared)), jax.tree.leaves(prepared), strict=True))
    if input_format:
        for a, b in zip(jax.tree.leaves(jbs.prepare(prepared)), jax.tree.leaves(jbs.prepare(q)), strict=True):
            assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_prepare_adds_only_a_float_a_row(format):
    q = jax.eval_shape(lambda: jbs.quantize(jnp.zeros((4, 5760, 2880)), format))
    assert jax.eval_shape(jbs.prepare, q).nbytes == q.nbytes + 4 * 5760 * 4


@pytest.mark.parametrize(("input_format", "layout"), [(None, "bf16_v3"), ("mxfp8", "fp8_v3"), ("nvfp4", "bf16_v3")])
def test_prepared_leaves_name_their_layout(rng, input_format, layout):
    q = jbs.prepare(oracle.random_quantized(rng, "mxfp4", (4, 16)), input_format=input_format, target="sm90")
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(q)]
    assert names == [f".tiles_{layout}", f".row_scales_{layout}"]


def test_pickles_are_packed_and_copies_are_not(rng):
    q = random_weight(rng, "nvfp4", 40, 7)
    restored = pickle.loads(pickle.dumps(jbs.prepare(q)))
    assert jax.tree.structure(restored) == jax.tree.structure(q)
    oracle.assert_same_bytes(restored, q)
    assert "prepared" in repr(copy.deepcopy(jbs.prepare(q)))


IDS = np.array([2, 0, 2])
ALL = slice(None)


@pytest.mark.parametrize("format", marked(["nvfp4", "fp8_128x128"], slow=["fp8_128x128"]))
@pytest.mark.parametrize("form", [jbs.unprepare, jbs.prepare])
def test_indexing(rng, format, form):
    q = form(oracle.random_quantized(rng, format, (3, 260, 40)))
    by_row = [
        1,
        -1,
        IDS,
        None,
        (ALL, ALL, None),
        (1, IDS, None),
        (0, 5),
        (ALL, slice(3, 200, 2)),
        (IDS, IDS),
        (1, IDS[None]),
        (..., 7, ALL),
    ]
    by_column = [1, (..., 5), (ALL, ALL, slice(128, None)), (..., IDS), (2, ..., -1), (None, IDS > 0)]
    for array, indices in ((q, by_row), (q.mT, by_column)):
        for index in indices:
            np.testing.assert_array_equal(oracle.values(array[index]), oracle.values(array)[index], strict=True)
    assert [layer.shape for layer in q] == [(260, 40)] * 3


def test_unaligned_slices_of_square_blocks_become_row_blocks(rng):
    q = oracle.random_quantized(rng, "fp8_128x128", (300, 40))
    assert (q[128:].format, q[:256].format, q[1:].format, q[:100].format) == ("fp8_128x128",) * 2 + ("fp8_1x128",) * 2


def test_traced_row_lookup(rng):
    q = oracle.random_quantized(rng, "mxfp4", (9, 64))
    looked_up = jax.jit(lambda q, ids: jbs.dequantize(q[ids]))(q, IDS)
    np.testing.assert_array_equal(oracle.values(looked_up), oracle.values(q)[IDS])


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_pad(rng, format):
    q = random_weight(rng, format, 2, 37, 5)
    padded = jbs.pad(q, (3, 140, 130))
    np.testing.assert_array_equal(oracle.values(padded), np.pad(oracle.values(q), [(0, 1), (0, 103), (0, 125)]))


def test_pad_keeps_an_array_prepared(rng):
    q = oracle.random_quantized(rng, "nvfp4", (5, 37))
    padded = jbs.pad(jbs.prepare(q), (70, 70))
    assert "prepared" in repr(padded)
    oracle.assert_same_bytes(padded, jbs.pad(q, (70, 70)))


@pytest.mark.parametrize("format", marked(["mxfp4", "nvfp4", "fp8_128x128"], slow=["mxfp4", "fp8_128x128"]))
@pytest.mark.parametrize("spec", [jax.P(), jax.P("data", "model"), jax.P(None, "data", "model")], ids=str)
def test_unprepare_takes_abstract_arrays_and_keeps_their_shardings(rng, on_cpu, mesh, format, spec):
    def with_abstract_leaves(tree):
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), tree)

    shape = (2, 512, 512) if format == "fp8_128x128" else (2, 128, 40)
    q = jbs.device_put(random_weight(rng, format, *shape), jax.NamedSharding(mesh, spec))
    prepared = jbs.prepare(q)
    for packed in jbs.unprepare(with_abstract_leaves(prepared)), jbs.unprepare(prepared):
        assert jax.tree.structure(packed) == jax.tree.structure(q)
        for leaf, wanted in zip(jax.tree.leaves(packed), jax.tree.leaves(q), strict=True):
            assert (leaf.shape, leaf.dtype) == (wanted.shape, wanted.dtype)
            assert leaf.sharding.is_equivalent_to(wanted.sharding, leaf.ndim)


def test_unprepare_takes_abstract_arrays_without_a_mesh(rng):
    q = oracle.random_quantized(rng, "nvfp4", (5, 37))
    assert jbs.unprepare(jax.eval_shape(jbs.prepare, q)).to_packed() == jax.eval_shape(lambda: q).to_packed()


X = np.ones((2, 64), np.float32)
USES = {
    "matmul": lambda q: X @ q[0].T,
    "as x": lambda q: jbs.matmul(q, X.T),
    "under jit": lambda q: jax.jit(jbs.matmul)(X, q.mT),
    "ragged_dot": lambda q: jbs.ragged_dot(X, q.mT, [1, 1]),
    "moe": lambda q: jbs.moe(X, q.mT, jnp.ones((2, 2, 8)), [[0], [1]], X[:, :1]),
    "attention": lambda q: jbs.dot_product_attention(jnp.ones((1, 4, 64)), q, q),
    "dequantize": jbs.dequantize,
    "prepare": jbs.prepare,
    "unprepare": jbs.unprepare,
    "to_packed": lambda q: q.to_packed(),
    "stack": lambda q: jbs.stack([q, q]),
    "pad": lambda q: jbs.pad(q, (2, 8, 64)),
    "device_put": lambda q: jbs.device_put(q, jax.P()),
    "pickle": pickle.dumps,
}


def cast(tree, kind, dtype):
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, kind) else leaf, tree)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_leaves_that_were_cast_are_refused(rng, use):
    nvfp4, fp8 = (oracle.random_quantized(rng, format, (2, 4, 64)) for format in ("nvfp4", "fp8_row"))
    for q, kind, leaf in [
        (nvfp4, jnp.floating, "tensor_scale"),
        (fp8, jnp.floating, "scales"),
        (fp8, jnp.integer, "data"),
        (jbs.prepare(nvfp4), jnp.integer, "tiles"),
    ]:
        with pytest.raises(TypeError, match=f"the {leaf} of this .* not bfloat16.* is_leaf="):
            use(cast(q, kind, jnp.bfloat16))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_128x128"])
def test_casting_a_trees_floats_leaves_a_prepared_array_alone(rng, format):
    q = random_weight(rng, format, 64, 4)
    oracle.assert_same_bytes(cast(jbs.prepare(q), jnp.floating, jnp.bfloat16), q)


@pytest.mark.parametrize("form", [jbs.unprepare, jbs.prepare])
def test_tree_operations_may_put_anything_in_the_leaves(rng, form):
    q = form(random_weight(rng, "nvfp4", 64, 4))
    for other in None, True, jax.P(), np.ones(3, bool), storage.leaves(cast(q, jnp.number, jnp.bfloat16))[0]:
        replaced = jax.tree.map(lambda _, other=other: other, q)
        assert all(leaf is other for leaf in jax.tree.leaves(jax.tree.map(lambda leaf: leaf, replaced)))
        assert "nvfp4" in repr(replaced)
    tangent = jax.grad(lambda q: (X @ q).sum(), allow_int=True)(q)
    assert tangent.shape == q.shape


@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128"])
def test_an_explicit_mesh_of_one_device(rng, on_cpu, format):
    q = oracle.random_quantized(rng, format, (4, 40))
    with jax.set_mesh(
        jax.make_mesh((1, 1), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    ):
        placed = jbs.device_put(q, jax.P("data", "model"))
        restored, doubled = jbs.unprepare(jbs.prepare(placed)), jbs.interleave(placed, placed)
    oracle.assert_same_bytes(restored, q)
    np.testing.assert_array_equal(oracle.values(doubled), oracle.values(q).repeat(2, axis=0))
