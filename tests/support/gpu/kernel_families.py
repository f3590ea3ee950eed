"""Defines a small call for each family of kernels. Every axis ends inside a tile, and K wraps every pipeline.

A family is a function of a random generator and a back end's name, which returns a function and its arguments.
`python -m support.gpu.kernel_families BACKEND NAME...`, in tests/, runs some once, as compute-sanitizer does.
"""

import contextlib
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends import registry
from jax_blockscale.backends.cuda.device import local_gpu
from simulators.sm100 import sm100_simulator
from simulators.sm120 import sm120_simulator
from support import decoder_layers
from support.gpu import kernel_variants
from support.gpu.sm90_variants import Pair
from support.marks import NEEDS
from support.operands import normal
from support.segmented import segmented

_K, _N = 1160, 328
_GROUPS = np.array([70, 1, 0, 17, 131, 40], np.int32)
_BOUNDS = (128, 128, 256, 896, 1152)


def _operands(rng, backend, pair, x_shape, w_shape):
    w = jbs.quantize(normal(rng, *w_shape), pair.format, axis=-2)
    return pair.activations(normal(rng, *x_shape)), jbs.prepare(w, input_format=pair.x_format, target=backend)


def matmul(x_type, format, m, quantizes=False, **options):
    def make(rng, backend):
        x, w = _operands(rng, backend, Pair(x_type, format), (m, _K), (_K, _N))
        extra = {"input_format": x_type} if quantizes else {}
        x = jbs.dequantize(x) if quantizes else x
        return functools.partial(jbs.matmul, implementation=backend, **options, **extra), (x, w)

    return make


def hopper_tile(pair, is_wanted, epilogue=lambda y, residual: y, **options):
    """Returns the family of the first Hopper config that `is_wanted`. Persistent CTAs get more than one tile."""

    def make(rng, backend):
        config = next(filter(is_wanted, (config for shape in pair.shapes for config in pair.schedules(shape))))
        batch, m = 35 if config.persistent else 1, config.block_m + 10
        x, w = _operands(rng, backend, pair, (batch, m, _K), (batch, _K, _N))

        def run(x, w, residual):
            return kernel_variants.forced(config, x, w, None, lambda y: epilogue(y, residual), **options)

        return run, (x, w, normal(rng, batch, m, _N))

    return make


def ragged(x_type, format, **options):
    def make(rng, backend):
        shapes = (int(_GROUPS.sum()) + 5, _K), (len(_GROUPS), _K, _N)
        x, w = _operands(rng, backend, Pair(x_type, format), *shapes)
        return functools.partial(jbs.ragged_dot, implementation=backend, **options), (x, w, _GROUPS)

    return make


def dgrad(format, m, groups=None):
    """Returns the family of the gradient of x through a frozen weight, which is ragged if there are `groups`."""

    def make(rng, backend):
        experts = () if groups is None else (len(groups),)
        x, w = _operands(rng, backend, Pair("bfloat16", format), (m, _N), (*experts, _N, _K))
        multiply = jbs.matmul if groups is None else functools.partial(jbs.ragged_dot, group_sizes=groups)

        def run(x, w, cotangent):
            return jax.vjp(lambda x: multiply(x, w, implementation=backend), x)[1](cotangent)

        return run, (x, w, normal(rng, m, _K))

    return make


def weight_gradient(rng, backend):
    x, w = _operands(rng, backend, Pair("mxfp8_e4m3", "mxfp8_e4m3"), (130, _BOUNDS[-1]), (_BOUNDS[-1], _N))
    return functools.partial(segmented, implementation=backend), (x, w, np.array(_BOUNDS))


def training(recipe):
    """Returns the family of a ragged layer's three matmuls, under a `recipe` or on plain experts."""

    def make(rng, backend):
        def passes(x, w):
            layer = functools.partial(jbs.ragged_dot, group_sizes=_GROUPS, recipe=recipe, implementation=backend)
            y, pull_back = jax.vjp(layer, x, w)
            return y, *pull_back(y)

        return passes, (normal(rng, _GROUPS.sum() + 5, _K), normal(rng, len(_GROUPS), _K, _N))

    return make


def moe(rng, backend):
    x, gate_up = _operands(rng, backend, Pair("bfloat16", "mxfp4"), (77, 200), (5, 200, 264))
    _, down = _operands(rng, backend, Pair("bfloat16", "mxfp4"), (1, 1), (5, 132, 200))
    routing = rng.integers(-1, 6, (77, 2), np.int32), rng.random((77, 2), np.float32)
    return functools.partial(jbs.moe, implementation=backend), (x, gate_up, down, *routing)


def lone_epilogue(rng, backend):
    apply = functools.partial(jbs.apply_epilogue, jbs.swiglu, out_format="mxfp8", implementation=backend)
    return apply, (normal(rng, 131, 520),)


def round_trip(format, axis, **options):
    """Returns a family that quantizes, prepares and dequantizes.

    Every array is a result, since XLA keeps temporaries in one allocation, where memcheck sees no overrun.
    """

    def make(rng, backend):
        def run(x):
            q = jbs.quantize(x, format, axis=axis, implementation=backend, **options)
            prepared = jbs.prepare(q, target=backend)
            return q, prepared, jbs.dequantize(jax.lax.optimization_barrier(prepared), implementation=backend)

        return run, (normal(rng, 2, 136, 264),)

    return make


def deep_rows(x_type, format, m):
    """Returns a family in which one row of x and one column of w have a block far above their others."""

    def make(rng, backend):
        x = jbs.quantize(normal(rng, m, _K).at[-1, :32].multiply(2**20), x_type)
        w = jbs.quantize(normal(rng, _K, _N).at[:32, -1].multiply(2**20), format, axis=0)
        w = jbs.prepare(w, input_format=x_type, target=backend)
        return functools.partial(jbs.matmul, implementation=backend), (x, w)

    return make


def prefill(format=None, dtype=jnp.bfloat16, last_key=1, **options):
    def make(rng, backend):
        query, *key_value = (normal(rng, 2, 600, heads, 128).astype(dtype) for heads in (16, 2, 2))
        key_value[0] = key_value[0].at[:, -1].multiply(last_key)
        key_value = [jbs.quantize(x, format) if format else x for x in key_value]
        attend = functools.partial(jbs.dot_product_attention, is_causal=True, implementation=backend, **options)
        return functools.partial(attend, key_value_seq_lengths=np.array([600, 333])), (query, *key_value)

    return make


def prefill_gradient(rng, backend):
    attend, operands = prefill()(rng, backend)
    return jax.grad(lambda *x: (attend(*x).astype(jnp.float32) ** 2).sum(), (0, 1, 2)), operands


def decode(format, **options):
    def make(rng, backend):
        def run(cache, query, key, value):
            cache = cache.append(key, value, implementation=backend)
            return cache, cache.attend(query, implementation=backend)

        prompt = normal(rng, 3, 1400, 2, 128)
        cache = jbs.KVCache.create(3, 1536, 2, 128, format, **options).append(prompt, -prompt, np.array([1400, 0, 77]))
        return run, (cache, *(normal(rng, 3, 1, heads, 128) for heads in (8, 2, 2)))

    return make


def latent(format, queries):
    """Returns the family of attention to a latent cache."""

    def make(rng, backend):
        cache = jbs.KVCache.create(3, 704, 1, 576, format, value_dim=512, latent=True, page_size=16)
        cache = cache.append(normal(rng, 3, 700, 1, 576), None, np.array([700, 40, 77]))
        return functools.partial(jbs.KVCache.attend, implementation=backend), (cache, normal(rng, 3, queries, 5, 576))

    return make


def ragged_step(format):
    """Returns the family of a step with short, long, idle and invalid sequences, and padding."""

    def make(rng, backend):
        def run(pool, query, key, value, *indices):
            return jbs.ragged_paged_attention(query, key, value, pool, *indices, implementation=backend)

        pool, table = jbs.KVPool.create(200, 16, 2, 128, format), rng.permutation(200).reshape(5, 40).astype(np.int32)
        indices = np.int32([600, 333, 9, 641, 640]), table, np.int32([0, 1, 300, 300, 303, 308])
        return run, (pool, *(normal(rng, 320, heads, 128) for heads in (8, 2, 2)), *indices)

    return make


def layers(batch):
    """Returns the family of decoder layers in one call, whose kernels overlap."""

    def make(rng, backend):
        options = {"format": "nvfp4", "conditioning": jbs.KeyConditioning()}
        caches = [decoder_layers.filled_cache(rng, batch, 2048, **options) for _ in range(2)]
        h = normal(rng, batch, 1, decoder_layers.WIDTH, dtype=jnp.float32)
        return jbs.overlap(decoder_layers.step), (decoder_layers.random_layers(rng, 2, backend), h, caches)

    return make


def _gelu_and_residual(y, residual):
    return jax.nn.gelu(y) + residual


_FP4, _BLOCK_FP8 = Pair("bfloat16", "mxfp4"), Pair("fp8_1x128", "fp8_128x128")
_EVERYWHERE = {
    "one_row": matmul("bfloat16", "mxfp4", 1),
    "few_rows": matmul("bfloat16", "nvfp4", 19, split_k=3),
    "many_rows": matmul("bfloat16", "mxfp6_e2m3", 259, split_k=1),
    "float_scales": matmul("bfloat16", "fp8_128x128", 70),
    "quantized_result": matmul("bfloat16", "mxfp4", 70, epilogue=jbs.swiglu, out_format="mxfp8"),
    "ragged": ragged("bfloat16", "mxfp4", split_k=1),
    "ragged_split": ragged("bfloat16", "nvfp4", split_k=2),
    "weight_gradient": weight_gradient,
    "zero_points": matmul("float16", "uint4_g32", 19),
    "ragged_integers": ragged("float32", "int8_g32"),
    "moe": moe,
    "lone_epilogue": lone_epilogue,
    "mxfp4_along": round_trip("mxfp4", -1),
    "mxfp6_across": round_trip("mxfp6", -2, scale_rule="mse"),
    "nvfp4_across": round_trip("nvfp4", -2),
    "fp8_blocks": round_trip("fp8_128x128", -1),
    "fp8_rows": round_trip("fp8_row", -1),
    "prefill": prefill(),
    "prefill_fp8": prefill(compute="fp8", last_key=1000),
    "prefill_float32": prefill(dtype=jnp.float32),
    "prefill_packed": prefill("mxfp4"),
    "decode": decode("nvfp4"),
    "decode_paged": decode("mxfp8", page_size=64),
    "latent_decode": latent(None, 1),
    "latent_decode_packed": latent("mxfp8", 3),
    "latent_decode_staged": latent("nvfp4", 3),
    "latent_prefill": latent("mxfp4", 30),
}
_BLOCK_SCALED = {
    "mixed": matmul("mxfp8_e4m3", "mxfp4", 70, split_k=1),
    "nvfp4_split": matmul("nvfp4", "nvfp4", 19, split_k=3),
    "ragged": ragged("mxfp4", "mxfp4"),
}
_GRADIENTS = {
    "dgrad": dgrad("nvfp4", 251),
    "dgrad_float_scales": dgrad("fp8_1x128", 19),
    "dgrad_zero_points": dgrad("uint4_g128", 70),
    "ragged_dgrad": dgrad("mxfp4", int(_GROUPS.sum()) + 5, _GROUPS),
    "plain_experts": training(None),
}
_SERVING = {"ragged_step": ragged_step(None), "ragged_step_packed": ragged_step("nvfp4")}
FAMILIES = {
    "cpu": _EVERYWHERE | {"integers": matmul("mxint8", "mxfp4", 19, quantizes=True)},
    "sm90": {
        **_EVERYWHERE,
        **_GRADIENTS,
        "warpgroups_split": hopper_tile(_FP4, lambda c: c.warpgroups_k == 4 and c.block_m == 32 and c.split_k == 1),
        "staged": hopper_tile(_FP4, lambda c: c.tma_store and c.wg_n_tiles == 2, _gelu_and_residual),
        "transposed_result": hopper_tile(_FP4, lambda c: c.persistent, lambda y, _: y.mT),
        "folding": hopper_tile(Pair("fp8_1x128", "mxfp4"), lambda c: c.looks_ahead and c.tma_store),
        "multicast": hopper_tile(_BLOCK_FP8, lambda c: not c.swap_ab and c.cluster_blocks == 2),
        "integer_multicast": hopper_tile(Pair("bfloat16", "int4_g128"), lambda c: c.cluster_blocks == 2),
        "transposed_accumulators": hopper_tile(_BLOCK_FP8, lambda c: not c.swap_ab and c.tma_store, _gelu_and_residual),
        **_SERVING,
        "prefill_gradient": prefill_gradient,
        "joined_resident": layers(1),
        "joined": layers(5),
        "pdl": matmul("fp8_1x128", "fp8_1x128", 19, quantizes=True),
        "folded_rows": matmul("mxfp8_e4m3", "mxfp8_e4m3", 70),
        "dequant_to_fp8": matmul("fp8_1x128", "mxfp4", 2051),
        "deep_rows": deep_rows("mxfp8_e4m3", "mxfp8_e5m2", 70),
        "deep_dequant_to_fp8": deep_rows("mxfp8_e4m3", "mxfp4", 2051),
        "deep_fp8_blockwise": deep_rows("fp8_1x128", "mxfp4", 2051),
        "fp8_recipe": training("fp8"),
        "mxfp8_recipe": training("mxfp8"),
        "ragged_fp8": ragged("fp8_1x128", "mxfp4", split_k=1),
    },
    "sm80": _EVERYWHERE | _GRADIENTS | _SERVING | {"prefill_gradient": prefill_gradient},
    "sm100": _BLOCK_SCALED,
    "sm120": _BLOCK_SCALED,
}
# The markers of each GPU back end's families. Those of sm100 run on its simulator, which needs Hopper.
MARKS = NEEDS | {"sm100": NEEDS["sm90"]}


@contextlib.contextmanager
def running(backend):
    """Runs a back end whose card is missing on the simulator of its instructions."""
    is_missing = backend in ("sm100", "sm120") and registry.BACKENDS[backend].gpu_unsupported_reason(local_gpu())
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if is_missing and backend == "sm100":
            stack.enter_context(sm100_simulator.installed("sm90"))
        elif is_missing:
            sm120_simulator.simulate(patch, "sm_{}{}".format(*local_gpu().capability))
        yield


def compiled(backend, name, inputs=1):
    """Returns a family's program, and `inputs` sets of arguments. The CPU makes those, so a GPU runs nothing else."""
    with jax.default_device(jax.devices("cpu")[0]):
        functions, sets = zip(
            *(FAMILIES[backend][name](np.random.default_rng(seed), backend) for seed in range(inputs)), strict=True
        )
    sets = jax.device_put(sets, device := jax.devices("cpu" if backend == "cpu" else None)[0])
    with jax.default_device(device):
        return jax.jit(functions[0]).lower(*sets[0]).compile(), sets


if __name__ == "__main__":
    with running(sys.argv[1]):
        for name in sys.argv[2:]:
            program, (arguments,) = compiled(sys.argv[1], name)
            jax.block_until_ready(program(*arguments))
            print("ran", name, flush=True)
