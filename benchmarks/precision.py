"""Times what accuracy costs: float32 and float16 operands, and the exact paths that FP8 kernels take for outliers.

It writes precision.json and precision.md.
"""

import concurrent.futures
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_blockscale as jbs
from benchmarks.harness import report, timing
from benchmarks.workloads.random_arrays import normal

SIZE = 8192  # N and K, and the tokens of FP8 attention
M_VALUES = (1, 16, 256, 8192)
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
FAST = lax.DotAlgorithmPreset.BF16_BF16_F32

# Each contender has a function that makes its graph. The others are compared with the first.
Contenders = dict[str, Callable[[], timing.Graph]]


def matmul(m: int) -> Contenders:
    def ours(dtype: Any, precision: Any = None) -> timing.Graph:
        multiply = functools.partial(jbs.matmul, precision=precision)
        return _graph(multiply, normal(0, (m, SIZE), dtype), timing.random_weight("mxfp4", SIZE, SIZE))

    def xla(dtype: Any) -> timing.Graph:
        return _graph(jnp.matmul, normal(0, (m, SIZE), dtype), normal(1, (SIZE, SIZE), dtype))

    return {
        "bfloat16": lambda: ours(jnp.bfloat16),
        "float16": lambda: ours(jnp.float16),
        "float32": lambda: ours(jnp.float32),
        "float32, rounded": lambda: ours(jnp.float32, FAST),
        "XLA float16": lambda: xla(jnp.float16),
        "XLA float32": lambda: xla(jnp.float32),
    }


def attention(batch: int, queries: int, keys: int, format: str | None) -> Contenders:
    def graph(attend: Callable[..., jax.Array], dtype: Any, format: str | None, **options: Any) -> timing.Graph:
        kv: list[Any] = [normal(seed, (batch, keys, KV_HEADS, HEAD_SIZE), dtype) for seed in (1, 2)]
        query = normal(0, (batch, queries, HEADS, HEAD_SIZE), dtype)
        return _graph(
            lambda query, kv: attend(query, *kv, is_causal=queries > 1, **options).reshape(-1, HEAD_SIZE),
            query,
            [jbs.quantize(x, format) for x in kv] if format else kv,
            copies=2 if queries > 1 else 16,
        )

    ours = functools.partial(graph, jbs.dot_product_attention, format=format)
    return {
        "bfloat16": lambda: ours(jnp.bfloat16),
        "float16": lambda: ours(jnp.float16),
        "float32": lambda: ours(jnp.float32),
        "float32, rounded": lambda: ours(jnp.float32, precision=FAST),
        "float32, highest": lambda: ours(jnp.float32, precision="highest"),
        "XLA float32": lambda: graph(jax.nn.dot_product_attention, jnp.float32, None),
    }


def deep_rows(m: int) -> Contenders:
    """Returns MXFP8 matmuls in which none, one or all of x's rows are too wide in range to fold into one scale."""

    def ours(deep: slice) -> timing.Graph:
        x = jbs.quantize(normal(0, (m, SIZE)).at[deep, :32].multiply(2.0**14), "mxfp8")
        return _graph(jbs.matmul, x, timing.random_weight("mxfp8", SIZE, SIZE, "mxfp8"))

    return {"none": lambda: ours(slice(0)), "one": lambda: ours(slice(1)), "all": lambda: ours(slice(None))}


def outlier_heads() -> Contenders:
    """Returns FP8 attention in which none, one or all of the key heads have outliers, and bfloat16 attention."""

    def ours(heads: int, compute: str | None = "fp8") -> timing.Graph:
        key, value = (normal(seed, (1, SIZE, KV_HEADS, HEAD_SIZE)) for seed in (1, 2))
        attend = functools.partial(jbs.dot_product_attention, is_causal=True, compute=compute)
        query, kv = normal(0, (1, SIZE, HEADS, HEAD_SIZE)), (key.at[:, -256:, :heads].multiply(1000), value)
        return _graph(lambda query, kv: attend(query, *kv).reshape(-1, HEAD_SIZE), query, kv, copies=2)

    return {"none": lambda: ours(0), "one": lambda: ours(1), "all": lambda: ours(8), "bfloat16": lambda: ours(0, None)}


def cases() -> Iterator[tuple[str, str, Contenders]]:
    for m in M_VALUES:
        yield "Activations by MXFP4 weights", f"M = {m}", matmul(m)
    yield "Attention", "causal, 1 x 4096", attention(1, 4096, 4096, None)
    for format in None, "mxfp4":
        yield "Attention", f"decode, 16 x 8192, {format or 'plain'}", attention(16, 1, 8192, format)
    for m in M_VALUES[1:]:
        yield "MXFP8 by MXFP8, by the rows of x that take the exact loop", f"M = {m}", deep_rows(m)
    yield "FP8 attention, by the key heads that have outliers", "causal, 1 x 8192", outlier_heads()


def measure(contenders: Contenders) -> dict[str, float]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        graphs = dict(zip(contenders, pool.map(lambda make: make(), contenders.values()), strict=True))
    return {name: round(us, 1) for name, us in timing.microseconds(graphs, 3, 0.05, warms_up=True).items()}


def _graph(function: Callable[[Any, Any], Any], x: Any, operand: Any, copies: int | None = None) -> timing.Graph:
    copies = copies or timing.weight_copies(operand.nbytes, len(x))
    return timing.jax_graph(function, x, [jax.tree.map(jnp.copy, operand) for _ in range(copies)])


def page(results: dict[str, Any]) -> str:
    parts = [
        "# Precision",
        f"{results['gpu']}, jax {results['jax']}. Written by `python -m benchmarks.precision`; see "
        "[the method](README.md#precision).",
        "Time over that of the first column, and in brackets microseconds.",
    ]
    for title, rows in results["tables"].items():
        lines = (
            [case, *(f"**{us / next(iter(row.values())):.2f}** ({us})" for us in row.values())]
            for case, row in rows.items()
        )
        parts += [f"## {title}", report.table(["", *next(iter(rows.values()))], lines)]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    tables: dict[str, dict[str, dict[str, float]]] = {}
    for title, case, contenders in cases():
        tables.setdefault(title, {})[case] = measure(contenders)
    results = {"gpu": jax.devices()[0].device_kind, "jax": jax.__version__, "tables": tables}
    report.save(out, "precision", results, page(results))


if __name__ == "__main__":
    main()
