"""Checks operands past 2^31 and 2^32 elements against float64, in the rows on either side of those offsets."""

import dataclasses
import fcntl
import functools
import gc
import math

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jax_blockscale as jbs
from support.marks import NEEDS
from support.operands import normal
from support.oracles import oracle
from support.oracles.attention_oracle import Attention, precision

pytestmark = pytest.mark.large


@dataclasses.dataclass(frozen=True)
class Machine:
    implementation: str
    platform: str
    memory: float  # the most bytes that a test takes
    wide_elements: int  # the size that an array of 16 bits or more exceeds. All others exceed 2^32
    out_dtype: type  # the dtype that its kernel writes, so that no second result is needed

    def run(self, function, *arguments, **options):
        return function(*arguments, implementation=self.implementation, **options)


MACHINES = [
    pytest.param(Machine("cpu", "cpu", 12e9, 2**31, jnp.float32), marks=pytest.mark.thorough, id="cpu"),
    *(
        pytest.param(Machine(name, "gpu", 20e9, 2**32, jnp.bfloat16), marks=NEEDS[name], id=name)
        for name in ("sm90", "sm80")
    ),
]


@pytest.fixture(params=MACHINES)
def machine(request, tmp_path_factory):
    """Gives each machine, to one parallel worker at a time, since there may be room for only one."""
    machine = request.param
    device = jax.devices(machine.platform)[0]
    with (tmp_path_factory.getbasetemp().parent / "large.lock").open("w") as lock, jax.default_device(device):
        fcntl.flock(lock, fcntl.LOCK_EX)
        room = psutil.virtual_memory().available if device.platform == "cpu" else device.memory_stats()["bytes_limit"]
        if room < machine.memory:
            pytest.skip(f"needs {machine.memory / 1e9:.0f} GB of memory")
        yield machine
        gc.collect()


def rows_past(elements, width, multiple=1):
    """Returns a number of rows that reaches several tiles beyond so many `elements`."""
    return (elements // width + 333) // multiple * multiple


def rows_to_check(rng, rows, width):
    """Returns the first and last rows, some at random, and those where an offset may reach 2^31 or 2^32."""
    edges = [2**power // width + step for power in range(29, 34) for step in (-1, 0, 1)]
    chosen = np.unique([0, *edges, *rng.integers(rows, size=8), rows - 2, rows - 1])
    return chosen[chosen < rows]


@functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 2})
def _hashed(finish, rows, columns):
    return finish((rows[..., None] * columns[(None,) * rows.ndim] >> 24).astype(jnp.uint8))


def hashed_array(rng, shape, finish):
    """Returns `finish` of bytes that hash a random word of the row with one of the column, and so have no period."""
    rows, columns = (rng.integers(2**32, size=size, dtype=np.uint32) | 1 for size in (shape[:-1], shape[-1]))
    return _hashed(finish, rows, columns)


def hashed_floats(rng, *shape):
    return hashed_array(rng, shape, lambda byte: (byte.astype(jnp.bfloat16) - 128) / 64)


def hashed_weight(rng, format, *shape):
    """Returns a `[..., N, K]` weight, made on the device. 8-bit codes lose their lowest bit, so that none is NaN."""
    *rows, k = shape
    definition = oracle.FORMATS[format]
    mask, least_scale = 0xFE if definition.bits == 8 else 0xFF, 0x30 if format == "nvfp4" else 120
    data = hashed_array(rng, (*rows, k * definition.bits // 8), lambda byte: byte & mask)
    scales = hashed_array(rng, (*rows, k // definition.block), lambda byte: byte % 8 + least_scale)
    return jbs.from_packed(data, scales, format)


def taken(array, *index):
    """Copies some rows to the host, of a plain array or of a quantized one with its blocked axis last."""
    if not isinstance(array, jbs.QuantizedArray):
        return np.asarray(array[index])
    data, scales, tensor_scale = (None if leaf is None else taken(leaf, *index) for leaf in array.to_packed())
    return jbs.from_packed(data, scales, array.format, tensor_scale=tensor_scale)


@pytest.mark.parametrize(("format", "m", "multiple"), [("mxfp4", 1, 1), ("nvfp4", 130, 1), ("mxfp8_e4m3", 5, 64)])
def test_a_weight(rng, machine, format, m, multiple):
    """The largest weight is whole tiles, since padding it would take a third copy."""
    k = 4160
    n = rows_past(2**32, k, multiple)
    x, w, bias = normal(rng, m, k), hashed_weight(rng, format, n, k), normal(rng, n)
    chosen = rows_to_check(rng, n, k)
    expected = oracle.Product(x, taken(w, chosen).T, bias[chosen])
    w = jbs.prepare(w.T)
    expected.assert_is(machine.run(jbs.matmul, x, w, bias=bias, out_dtype=jnp.float32)[:, chosen])


def test_activations(rng, machine):
    k = 1088
    m = rows_past(machine.wide_elements, k)
    x, w = hashed_floats(rng, m, k), hashed_weight(rng, "mxfp4", 40, k).T
    chosen = rows_to_check(rng, m, k)
    oracle.assert_product(machine.run(jbs.matmul, x, w, out_dtype=jnp.float32)[chosen], taken(x, chosen), w)


def test_a_result(rng, machine):
    n = 50_008
    m = rows_past(machine.wide_elements, n)
    x, w = hashed_floats(rng, m, 64), hashed_weight(rng, "mxfp4", n, 64).T
    chosen = rows_to_check(rng, m, n)
    oracle.assert_product(machine.run(jbs.matmul, x, w, out_dtype=machine.out_dtype)[chosen], taken(x, chosen), w)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e4m3"])
def test_a_stack_of_experts(rng, machine, format):
    n, k = 320, 576
    experts = 2**32 // (n * k) + 3
    w, chosen = hashed_weight(rng, format, experts, n, k), rows_to_check(rng, experts, n * k)
    sizes = np.zeros(experts, np.int32)
    sizes[chosen] = rng.integers(1, 20, len(chosen))
    x = normal(rng, sizes.sum(), k)
    expected = oracle.RaggedProduct(x, oracle.values(taken(w, chosen).mT), sizes[chosen])
    w = jbs.prepare(w.mT)
    expected.assert_is(machine.run(jbs.ragged_dot, x, w, sizes, out_dtype=jnp.float32))


def test_prepare_and_back(rng, machine):
    k = 4160
    n = rows_past(2**32, k, multiple=64)
    w, chosen = hashed_weight(rng, "mxfp4", n, k), rows_to_check(rng, n, k)
    expected = taken(w, chosen)
    w = jax.block_until_ready(jbs.prepare(w.T, target=machine.implementation))
    oracle.assert_same_bytes(taken(jbs.unprepare(w).T, chosen), expected)


@pytest.mark.parametrize(("format", "axis"), [("mxfp8_e4m3", 1), ("mxfp4", 0), ("nvfp4", 1)])
def test_quantize_and_dequantize(rng, machine, format, axis):
    length = 4160
    rows = rows_past(machine.wide_elements, length)
    chosen, options = rows_to_check(rng, rows, length), {"tensor_scale": 0.01} if format == "nvfp4" else {}

    def rows_of(plain):
        return taken(plain, chosen) if axis == 1 else taken(plain, slice(None), chosen).T

    x = hashed_floats(rng, *((rows, length) if axis == 1 else (length, rows)))
    q, x = machine.run(jbs.quantize, x, format, axis=axis, **options), rows_of(x)
    part = taken(q, chosen)
    oracle.assert_same_bytes(part, jbs.quantize(x, format, implementation="reference", **options))
    scales = oracle.element_scales(part)
    expected = oracle.round_to_grid(oracle.values(x) / scales, oracle.FORMATS[format].grid) * scales
    np.testing.assert_array_equal(oracle.values(part), expected)
    # NVFP4's products have more bits than bfloat16.
    tolerance = 2.0**-8 if format == "nvfp4" else 0
    np.testing.assert_allclose(oracle.values(rows_of(machine.run(jbs.dequantize, q))), expected, rtol=tolerance)


@pytest.mark.parametrize(("format", "page_size"), [("mxfp8_e4m3", 16), ("mxfp4", None)])
def test_a_cache(rng, machine, format, page_size):
    """Pages and sequences are powers of two, so one whose offset wraps lands on another that is in use."""
    heads, size, prompt = 2, 128, 95
    if page_size:
        pages = rows_past(2**32, page := heads * page_size * size)
        used = rng.permutation(rows_to_check(rng, pages, page))
        table = np.append(used, np.arange(1, 1 + -len(used) % 6)).reshape(-1, 6)
        cache = jbs.KVCache.create(len(table), prompt + 1, heads, size, format, page_size=page_size, num_pages=pages)
        cache, chosen = cache.replace(page_table=table), np.arange(len(table))
    else:
        cache = jbs.KVCache.create(130, 2**17, heads, size, format)
        chosen = rows_to_check(rng, 130, heads * 2**17 * size)
    assert math.prod(cache._keys.shape) > 2**32
    batch = len(cache.lengths)
    is_used = np.isin(np.arange(batch), chosen).astype(np.int32)
    keys, values, queries = (normal(rng, batch, prompt + 1, count, size) for count in (heads, heads, 2 * heads))
    stored = [jbs.quantize(x[chosen], format, implementation="reference") for x in (keys, values)]

    append = jax.jit(functools.partial(machine.run, jbs.KVCache.append), donate_argnums=0)
    results = []
    for tokens, count in (slice(prompt), prompt), (slice(prompt, None), 1):
        cache = append(cache, keys[:, tokens], values[:, tokens], is_used * count)
        results.append(taken(machine.run(cache.attend, queries[:, tokens], query_lengths=is_used * count), chosen))
    expected = Attention.of(queries[chosen], *stored, is_causal=True)
    expected.check(np.concatenate(results, axis=1), precision(machine.implementation))
