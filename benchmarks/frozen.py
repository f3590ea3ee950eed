"""Times the backward pass through frozen, packed weights: the dgrad alone, a gated layer, and a layer of experts.

It writes frozen.json and frozen.md.
"""

import concurrent.futures
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import jax_blockscale as jbs
from benchmarks.harness import report, timing
from benchmarks.workloads.random_arrays import normal

WIDTH, HIDDEN, M_VALUES = 4096, 14336, (512, 4096)  # Llama-3-8B's gated layer
FORMATS = ("mxfp4", "nvfp4", "mxfp6", "mxfp8", "fp8_128x128", "fp8_row", "fp8_1x128")
EXPERTS, EXPERT_WIDTH, TOP_K, TOKENS = 32, 2880, 4, 2048  # gpt-oss-20b's layer of experts

Call = tuple[Callable[..., Any], *tuple[Any, ...]]  # a function, and then its arguments


@functools.partial(jax.jit, static_argnums=(1, 2))
def weight(seed: int, shape: tuple[int, ...], format: str | None = None) -> Any:
    """Returns a `[..., K, N]` weight: prepared in `format`, or bfloat16 without one."""
    w = normal(seed, shape) * shape[-2] ** -0.5
    return jbs.prepare(jbs.quantize(w, format, axis=-2)) if format else w


@functools.partial(jax.jit, static_argnums=(0, 1))
def fused_nvfp4(shape: tuple[int, int], is_interleaved: bool) -> jbs.QuantizedArray:
    """Returns a prepared `[K, N]` weight whose two halves have tensor scales of their own."""
    halves = [jbs.quantize(weight(seed, (shape[0], shape[1] // 2)) / seed, "nvfp4", axis=0) for seed in (1, 3)]
    return jbs.prepare(jbs.interleave(*halves) if is_interleaved else jbs.concatenate(halves, axis=1))


def measure(calls: Mapping[str, Call]) -> dict[str, Any]:
    """Returns each call's microseconds, and the megabytes of scratch memory that XLA gives it."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = dict(
            zip(calls, pool.map(lambda c: jax.jit(c[0]).lower(*c[1:]).compile(), calls.values()), strict=True)
        )

    def graph(name: str) -> timing.Graph:
        result = None

        def launch() -> None:
            nonlocal result
            result = programs[name](*calls[name][1:])

        return timing.Graph(1, launch, lambda: jax.block_until_ready(result), lambda: result)

    times = timing.microseconds({name: graph(name) for name in calls}, rounds=5, burst_seconds=0.04, warms_up=True)
    scratch: dict[str, Any] = {name: program.memory_analysis() for name, program in programs.items()}
    return {name: {"us": round(times[name]), "mb": round(scratch[name].temp_size_in_bytes / 1e6)} for name in calls}


def squared(layer: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Returns a loss of `layer`, whose gradient needs the whole forward pass."""
    return lambda *arguments: (layer(*arguments).astype(jnp.float32) ** 2).sum()


def dgrad(cotangent: jax.Array, w: Any) -> Any:
    return jax.vjp(lambda x: x @ w, jnp.zeros((len(cotangent), w.shape[0]), cotangent.dtype))[1](cotangent)


def rounding_dgrad(cotangent: jax.Array, w: Any) -> Any:
    with jax.default_matmul_precision("BF16_BF16_F32"):
        return dgrad(cotangent, w)


def expanded_dgrad(cotangent: jax.Array, w: jbs.QuantizedArray) -> jax.Array:
    return cotangent @ jbs.dequantize(w, jnp.bfloat16).T


def dgrad_alone(m: int) -> dict[str, Any]:
    cotangent, shape = normal(0, (m, 2 * HIDDEN)), (WIDTH, 2 * HIDDEN)
    calls: dict[str, Call] = {name: (dgrad, cotangent, weight(1, shape, name)) for name in FORMATS}
    interleaved, wide = fused_nvfp4(shape, True), cotangent.astype(jnp.float32)
    return measure(
        {
            "XLA bf16": (dgrad, cotangent, weight(1, shape)),
            **calls,
            "nvfp4, two joined": (dgrad, cotangent, fused_nvfp4(shape, False)),
            "nvfp4, two interleaved": (dgrad, cotangent, interleaved),
            "nvfp4, two interleaved, `BF16_BF16_F32`": (rounding_dgrad, cotangent, interleaved),
            "fp8_row, `BF16_BF16_F32`": (rounding_dgrad, *calls["fp8_row"][1:]),
            "nvfp4, float32 cotangent": (dgrad, wide, calls["nvfp4"][2]),
            "mxfp4, dequantized first": (expanded_dgrad, *calls["mxfp4"][1:]),
        }
    )


def gated_layer(m: int) -> dict[str, Any]:
    def ours(x: jax.Array, gate_up: Any, down: Any) -> Any:
        return jbs.matmul(jbs.matmul(x, gate_up, epilogue=jbs.swiglu), down)

    def plain(x: jax.Array, gate_up: jax.Array, down: jax.Array) -> jax.Array:
        gate, up = jnp.split(x @ gate_up, 2, axis=-1)
        return (jax.nn.silu(gate) * up) @ down

    def call(layer: Callable[..., jax.Array], format: str | None) -> Call:
        weights = weight(1, (WIDTH, 2 * HIDDEN), format), weight(2, (HIDDEN, WIDTH), format)
        return (jax.grad(squared(layer)), normal(0, (m, WIDTH)), *weights)

    return measure({"XLA bf16": call(plain, None), "mxfp4": call(ours, "mxfp4"), "nvfp4": call(ours, "nvfp4")})


def experts() -> dict[str, Any]:
    logits, ids = jax.lax.top_k(normal(3, (TOKENS, EXPERTS), jnp.float32), TOP_K)
    weights = (weight(n, (EXPERTS, EXPERT_WIDTH, n * EXPERT_WIDTH), "mxfp4") for n in (2, 1))
    arguments = (normal(0, (TOKENS, EXPERT_WIDTH)), *weights, ids, jax.nn.softmax(logits))
    loss = squared(jbs.moe)
    return measure(
        {
            "forward": (loss, *arguments),
            "forward and backward": (jax.grad(loss), *arguments),
            "with the routing weights' gradient": (jax.grad(loss, (0, 4)), *arguments),
        }
    )


def page(results: dict[str, Any]) -> str:
    def against_xla(by_m: dict[str, Any]) -> str:
        def cell(run: dict[str, Any], name: str) -> str:
            return f"**{run['XLA bf16']['us'] / run[name]['us']:.2f}** ({run[name]['us']}; {run[name]['mb']})"

        rows = ([name, *(cell(run, name) for run in by_m.values())] for name in by_m[str(M_VALUES[0])])
        return report.table(("weights; M", *by_m), rows)

    forward = results["experts"]["forward"]["us"]
    passes = (
        [name, str(run["us"]), f"{run['us'] / forward:.2f}", str(run["mb"])] for name, run in results["experts"].items()
    )
    parts = [
        "# Frozen weights",
        f"{results['gpu']}, jax {results['jax']}. Written by `python -m benchmarks.frozen`; see "
        "[the method](README.md#frozen-weights). Activations are bfloat16. The first two tables give the "
        "speed-up over XLA on bfloat16 weights, and in brackets microseconds and megabytes of scratch memory.",
        f"## The dgrad of a {WIDTH} x {2 * HIDDEN} weight",
        against_xla(results["dgrad"]),
        f"## A gated layer of {WIDTH} by {HIDDEN}, forward and backward",
        against_xla(results["layer"]),
        f"## {EXPERTS} MXFP4 experts of {EXPERT_WIDTH} by {EXPERT_WIDTH}, for {TOKENS} tokens that choose {TOP_K}",
        report.table(("", "microseconds", "forward passes", "scratch, MB"), passes),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    results = {
        "gpu": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "dgrad": {str(m): dgrad_alone(m) for m in M_VALUES},
        "layer": {str(m): gated_layer(m) for m in M_VALUES},
        "experts": experts(),
    }
    report.save(out, "frozen", results, page(results))


if __name__ == "__main__":
    main()
