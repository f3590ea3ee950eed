"""What version 0.1.0 stored through `save`, pickle and Orbax still opens, and new pickles name only public paths."""

import inspect
import io
import pickle
import subprocess
import sys
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support import doc_pages
from support.oracles import oracle
from support.paths import FIXTURES

RELEASED = FIXTURES / "released"
EXPECTED = dict(np.load(RELEASED / "expected.npz"))

FORMATS = ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8_e4m3", "mxfp8_e5m2", "mxint8", "nvfp4")
FORMATS += ("fp8_1x128", "fp8_128x128", "fp8_row")
# The format and the blocked axis of each.
ARRAYS = {format: (format, -1) for format in FORMATS} | {"nvfp4_axis_0": ("nvfp4", -2), "experts": ("mxfp4", -1)}
CACHES = {
    "plain": {"capacity": 16, "format": None},
    "paged": {"capacity": 16, "format": "nvfp4", "page_size": 4},
    "ring": {"capacity": 12, "format": "mxfp4", "window": 4},
}
# The globals that a pickle of version 0.1.0 can hold, by module: the public names, and the types inside treedefs,
# layers, and the results of `to_packed` and `explain`.
OLD_GLOBALS = {
    "array.from_packed": "from_packed",
    "array.join": "concatenate interleave stack",
    "array.layouts": "Layout",
    "array.packed": "Packed",
    "array.pad": "pad",
    "array.parts": "Parts",
    "array.quantized": "QuantizedArray _Static _unpickle",
    "checkpoints.load": "load",
    "checkpoints.save": "save",
    "export": "export_checks",
    "formats": "Format",
    "linen.dense": "Dense",
    "nnx.attention": "MultiHeadAttention",
    "nnx.convert": "quantize_model",
    "nnx.experts": "Experts",
    "nnx.general": "Einsum LinearGeneral",
    "nnx.linear": "Linear",
    "nnx.variables": "QuantizedParam",
    "ops.activations": "geglu swiglu",
    "ops.attention": "dot_product_attention",
    "ops.attention_fn": "make_attention_fn",
    "ops.dot_general": "make_dot_general",
    "ops.epilogue": "apply_epilogue",
    "ops.explain": "explain",
    "ops.kv_cache": "KVCache",
    "ops.matmul": "matmul",
    "ops.moe": "moe",
    "ops.placement": "device_put partition_specs",
    "ops.prepare": "prepare unprepare",
    "ops.quantize": "dequantize fake_quantize quantize",
    "ops.ragged_dot": "ragged_dot",
    "ops.recipe": "Recipe",
    "ops.reduce_scatter": "matmul_reduce_scatter",
    "ops.report": "KernelReport Reports",
    "ops.scaled_matmul": "scaled_matmul",
}
# Version 0.1.0's pickle, in protocol 0, of the `_Static` in the treedef of an unpadded float32 mxfp4 array.
OLD_METADATA = (
    b"ccopy_reg\n_reconstructor\np0\n(cjax_blockscale.array.quantized\n_Static\nc__builtin__\nobject\nNtR(dVformat\n"
    b"cjax_blockscale.formats\nFormat\n(Vmxfp4\ntRsVaxis\nI-1\nsVdtype\ncnumpy\ndtype\n(Vf4\nI00\nI01\ntR(I3\nV<\n"
    b"NNNI-1\nI-1\nI0\ntbsVrow_parts\ng0\n(cjax_blockscale.array.parts\nParts\np1\nc__builtin__\ntuple\np2\n(I1\n"
    b"NttRsVlength_parts\ng0\n(g1\ng2\n(I32\nNttRsVlayout\nNsb."
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")  # its own uses of jax


def empty_cache(name):
    return jbs.KVCache.create(2, kv_heads=1, head_dim=32, **CACHES[name])


def from_pickle():
    return pickle.loads((RELEASED / "objects.pickle").read_bytes())


def from_orbax():
    import orbax.checkpoint as ocp  # slow to import

    arrays = {
        name: jbs.quantize(jnp.zeros(EXPECTED[name].shape, jnp.bfloat16), format, axis=axis)
        for name, (format, axis) in ARRAYS.items()
    }
    caches = {name: empty_cache(name) for name in CACHES}
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(RELEASED / "orbax", jbs.unprepare({"arrays": arrays, "caches": caches}))


@pytest.fixture(scope="module", params=[from_pickle, from_orbax])
def restored(request):
    with jax.default_device(jax.devices("cpu")[0]):
        return request.param()


def check_arrays(arrays):
    assert arrays.keys() == ARRAYS.keys()
    for name, array in arrays.items():
        assert (array.format, array.axis, array.dtype) == (*ARRAYS[name], jnp.bfloat16)
        np.testing.assert_array_equal(oracle.values(array).astype(np.float32), EXPECTED[name], name)
        np.testing.assert_array_equal(jbs.dequantize(array, jnp.float32), EXPECTED[name], name)


def test_saved_arrays():
    check_arrays(jbs.load(RELEASED / "saved"))


def test_restored_arrays(restored):
    check_arrays(restored["arrays"])


@pytest.mark.parametrize("name", CACHES)
def test_restored_caches_attend_and_take_more_tokens(restored, on_cpu, name):
    def check(cache):
        np.testing.assert_allclose(cache.attend(EXPECTED["query"]), EXPECTED[f"cache.{name}"], rtol=0, atol=2e-6)

    cache = restored["caches"][name]
    assert {option: getattr(cache, option) for option in CACHES[name]} == CACHES[name]
    assert cache.lengths.tolist() == [9, 9]
    assert jax.tree.structure(cache) == jax.tree.structure(empty_cache(name))
    check(cache)

    # The last key draws all of the query's attention.
    tokens = jnp.zeros((2, 4, 1, 32)).at[:, -1].set(6.0)
    longer = cache.append(tokens, tokens / 4)
    np.testing.assert_allclose(longer.attend(tokens[:, -1:]), np.full((2, 1, 1, 32), 1.5), rtol=1e-6)
    check(longer.replace(lengths=[9, 9]))


def test_stored_integer_arrays_open_and_keep_the_names_that_orbax_restores_by():
    stored = pickle.loads((FIXTURES / "integers.pickle").read_bytes())
    assert stored.keys() == {"int4_g32", "uint4_g128", "int8_g32"}
    for format, (array, values, leaf_names) in stored.items():
        assert array.format == format
        np.testing.assert_array_equal(jbs.dequantize(array, jnp.float32), values)
        assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(array)] == leaf_names


def test_other_pickled_objects():
    objects = from_pickle()
    assert objects["recipe"] == jbs.Recipe.named("nvfp4")
    assert objects["format"] is jbs.Format.MXFP4
    assert objects["activation"] is jbs.swiglu


def test_old_pickles_open_before_the_package_is_imported():
    # The first global names a module that exists only once the package has been imported.
    script = (
        "import pathlib, pickle, sys\n"
        "assert 'jax_blockscale' not in sys.modules\n"
        "geglu = pickle.loads(b'cjax_blockscale.ops.activations\\ngeglu\\n.')\n"
        "objects = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())\n"
        "print(geglu.__name__, objects['arrays']['nvfp4'].format, objects['caches']['ring'].window)"
    )
    command = [sys.executable, "-c", script, RELEASED / "objects.pickle"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert output.split() == ["geglu", "nvfp4", "4"]


@pytest.mark.parametrize("module", OLD_GLOBALS)
def test_old_globals_resolve(module):
    package = doc_pages.imported("jax_blockscale.nnx") if module.startswith("nnx.") else jbs
    for name in OLD_GLOBALS[module].split():
        found = pickle.loads(f"cjax_blockscale.{module}\n{name}\n.".encode())
        assert found is getattr(package, name) if name in package.__all__ else callable(found)


def test_old_treedefs_equal_new_ones():
    q = jbs.from_packed(np.zeros((1, 16), np.uint8), np.zeros((1, 1), np.uint8), "mxfp4", dtype=np.float32)
    restored = jbs.QuantizedArray.tree_unflatten(pickle.loads(OLD_METADATA), q.to_packed())
    assert jax.tree.structure(restored) == jax.tree.structure(q)


def round_trip(value, protocol=None):
    """Returns `value` by way of a pickle, and checks that each of our globals in that pickle is public."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("jax_blockscale"):
                assert module in ("jax_blockscale", "jax_blockscale.nnx", "jax_blockscale.linen"), f"{module}.{name}"
                assert name in sys.modules[module].__all__
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(pickle.dumps(value, protocol))).load()


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert np.asarray(one).tobytes() == np.asarray(other).tobytes()


@pytest.mark.parametrize("name", ARRAYS)
def test_new_pickles_of_arrays_are_public_and_exact(name):
    q = from_pickle()["arrays"][name]
    data, scales, tensor_scale = (None if leaf is None else np.array(leaf) for leaf in q.to_packed())
    if scales.dtype == np.float32:
        scales.view(np.uint32).flat[0] = 0xFFC01234  # a NaN with a sign and a payload
    else:
        scales.flat[0] = 0xFF  # NaN in both E8M0 and E4M3
    with_nan = jbs.from_packed(data, scales, q.format, tensor_scale=tensor_scale, length=q.shape[q.axis])
    with_nan = with_nan if q.axis == -1 else with_nan.mT

    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert_same_bits(round_trip(with_nan, protocol), with_nan)
    assert_same_bits(round_trip(jbs.prepare(with_nan)), with_nan)


@pytest.mark.parametrize("name", CACHES)
def test_new_pickles_of_caches_are_public_and_exact(name):
    cache = from_pickle()["caches"][name]
    assert_same_bits(round_trip(cache), cache)


def test_new_pickles_of_other_objects_are_public():
    (report,) = jbs.explain(jbs.dequantize, from_pickle()["arrays"]["mxfp4"])
    for value in (report, jbs.Recipe.named("nvfp4"), *jbs.Format):
        assert round_trip(value) == value


@pytest.mark.parametrize("name", jbs.__all__)
def test_public_names_pickle_by_their_public_path(name):
    assert round_trip(getattr(jbs, name)) is getattr(jbs, name)


@pytest.mark.parametrize("package", ["jax_blockscale.nnx", "jax_blockscale.linen"])
def test_flax_names_pickle_by_their_public_path(package):
    package = doc_pages.imported(package)
    for name in package.__all__:
        assert round_trip(getattr(package, name)) is getattr(package, name)


@pytest.mark.parametrize("name", jbs.__all__)
def test_public_names_keep_their_type_hints_and_source(name):
    public = getattr(jbs, name)
    assert typing.get_type_hints(public).keys() >= inspect.get_annotations(public).keys()
    if not isinstance(public, type):
        assert f"def {name}(" in inspect.getsource(public)
