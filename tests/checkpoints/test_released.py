"""What version 0.1.0 stored through `save`, pickle and Orbax still opens, by the calls that it documented."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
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


def test_other_pickled_objects():
    objects = from_pickle()
    assert objects["recipe"] == jbs.Recipe.named("nvfp4")
    assert objects["format"] is jbs.Format.MXFP4
    assert objects["activation"] is jbs.swiglu
