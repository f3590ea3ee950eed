"""Times the cost model's kernel beside every other legal one, and beside dequantizing, on random model-like matmuls.

It writes tiles.json and tiles.md.
"""

import concurrent.futures
import dataclasses
import json
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from benchmarks.harness import report, timing
from benchmarks.workloads import gemm_shapes
from jax_blockscale.array import prepared
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.sm90.backend import Sm90
from jax_blockscale.backends.cuda.sm90.matmul import cost
from jax_blockscale.backends.cuda.sm90.matmul.candidates import candidates
from jax_blockscale.backends.cuda.sm90.matmul.config import Config
from jax_blockscale.backends.gpu.backend import GpuMatmul
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.backends.gpu.launch import CompiledKernel
from jax_blockscale.backends.interface import EpilogueProblem, MatmulArrays, MatmulOptions, MatmulProblem
from jax_blockscale.formats import SPECS
from jax_blockscale.fusion.program import Program

Size = tuple[int, int, int]  # M, N, K

BFLOAT16 = np.dtype(jnp.bfloat16)
TOLERANCE = 0.1
MAX_DIFFERENCE = 0.01
_MAX_COPIES = 24


def problem(size: Size, format: jbs.Format, x_format: jbs.Format | None, config: Config | None = None) -> MatmulProblem:
    m, n, k = size
    epilogue, options = EpilogueProblem(Program.cast(BFLOAT16), (m, n)), MatmulOptions(implementation="sm90")
    return MatmulProblem(
        x_format or BFLOAT16, format, k, False, None, epilogue, dataclasses.replace(options, config=config)
    )


def launches(size: Size, format: jbs.Format, x_format: jbs.Format | None) -> dict[Config, CompiledKernel]:
    """Compiles the matmul kernel of every candidate config. The cost model's choice comes first."""
    backend, unforced = Sm90(), problem(size, format, x_format)
    configs = dict.fromkeys([cost.choose(unforced, backend.gpu), *candidates(unforced, backend.gpu)])
    (m, n, k), kernels = size, dict[Config, Kernel]()

    def plan() -> None:
        x = jnp.zeros((1, m, k), BFLOAT16)
        packed = jbs.quantize(jnp.zeros((1, n, k), BFLOAT16), format).to_packed()
        weight = prepared.prepare_leaves(packed, SPECS[format], backend.layout(x_format, format))
        arrays = MatmulArrays(x if x_format is None else jbs.quantize(x, x_format), weight, None, None, ())
        for config in configs:
            matmul = backend.plan_matmul(problem(size, format, x_format, config))
            assert isinstance(matmul, GpuMatmul)
            kernels[config] = matmul.kernels(arrays)[-1]

    jax.eval_shape(plan)
    return {
        config: CompiledKernel(each, compiler.cubin(each.source, backend.architecture))
        for config, each in kernels.items()
    }


def jax_graphs(size: Size, format: jbs.Format, x_format: jbs.Format | None) -> dict[str, timing.Graph]:
    """Returns the graphs of `matmul` and of its baseline, which is given the layout that dequantizes fastest."""
    m, n, k = size
    x = jnp.asarray(np.random.default_rng(0).standard_normal((m, k), np.float32).astype(BFLOAT16))
    prepared = timing.random_weight(format, n, k, x_format)
    count = min(timing.weight_copies(prepared.nbytes, m), _MAX_COPIES)

    def graph(matmul: Any, weight: jbs.QuantizedArray) -> timing.Graph:
        return timing.jax_graph(matmul, x, [jax.tree.map(jnp.copy, weight) for _ in range(count)])

    return {
        "ours": graph(lambda x, w: jbs.matmul(x, w, input_format=x_format, implementation="sm90"), prepared),
        "baseline": graph(lambda x, w: x @ jbs.dequantize(w, BFLOAT16).T, jax.jit(jbs.unprepare)(prepared.T)),
    }


def against_baseline(size: Size, graphs: dict[str, timing.Graph], is_exact: bool) -> dict[str, float]:
    times = timing.microseconds(graphs, rounds=3, burst_seconds=0.04, warms_up=True)
    difference = _difference(*(graph.first_output() for graph in graphs.values()))
    if not difference < MAX_DIFFERENCE * (1 if is_exact else 10):
        raise SystemExit(f"the results at {size} differ by {difference}")
    return {f"{name}_us": round(us, 2) for name, us in times.items()}


@jax.jit
def _difference(ours: jax.Array, theirs: jax.Array) -> jax.Array:
    return jnp.linalg.norm(ours.astype(jnp.float32) - theirs) / jnp.linalg.norm(theirs.astype(jnp.float32))


def page(results: dict[str, Any]) -> str:
    rows = sorted(results["rows"], key=lambda row: row["size"])
    excesses = [row["chosen_us"] / row["fastest_us"] - 1 for row in rows]
    speedups = [row["baseline_us"] / row["ours_us"] for row in rows]
    cells = (
        [*map(str, [*row["size"], row["kernels"]]), f"{row['ours_us']:.1f}", f"{excess:.0%}", f"{speedup:.2f}"]
        for row, excess, speedup in zip(rows, excesses, speedups, strict=True)
    )
    head = ["M", "N", "K", "legal kernels", "µs", "over the fastest", "speed-up over dequantizing"]
    return f"""\
# Random layers, {results["operands"]}

{results["gpu"]}, jax {results["jax"]}. Written by `python -m benchmarks.tuning.tiles`; see
[the method](README.md#other-shapes).

The cost model's kernel is within {TOLERANCE:.0%} of the fastest on {sum(e <= TOLERANCE for e in excesses)} of \
{len(rows)} shapes, and {np.mean(excesses):.1%} over it on average. The
least speed-up over `dequantize` and XLA's matmul is {min(speedups):.2f}.

{report.table(head, cells)}
"""


def main() -> None:
    from benchmarks.tuning.sweep import Sweep  # it needs a GPU

    parser = report.argument_parser(__doc__)
    parser.add_argument("sizes", nargs="*", metavar="M,N,K", help="the sizes to time; by default random ones")
    parser.add_argument("--count", type=int, default=40, help="how many random sizes to draw")
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes; fit the cost model on another seed")
    parser.add_argument("--format", type=jbs.Format, default=jbs.Format.MXFP4)
    parser.add_argument("--input-format", type=jbs.Format, help="a format of x for the FP8 tensor cores")
    parser.add_argument("--log", type=pathlib.Path, help="append every kernel's time to this file, as lines of JSON")
    arguments = parser.parse_args()

    formats = arguments.format, arguments.input_format
    operands = f"{arguments.input_format or BFLOAT16} by {arguments.format}"
    sizes: list[Any] = [tuple(map(int, size.split(","))) for size in arguments.sizes]
    sizes = sizes or gemm_shapes.draw(arguments.count, arguments.seed)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        graphs = pool.map(lambda size: jax_graphs(size, *formats), sizes)
        cases = list(zip(sizes, pool.map(lambda size: launches(size, *formats), sizes), graphs, strict=True))

    sweep, rows = Sweep(*formats), []
    for size, kernels, pair in cases:
        times = sweep.microseconds(list(kernels.values()))
        row = {"size": size, "kernels": len(times), "chosen_us": round(times[0], 2), "fastest_us": round(min(times), 2)}
        rows.append(row | against_baseline(size, pair, is_exact=arguments.input_format is None))
        print(rows[-1], flush=True)
        if arguments.log:
            with arguments.log.open("a") as log:
                for config, us in zip(kernels, times, strict=True):
                    print(json.dumps({"operands": operands, "size": size, "us": us, **vars(config)}), file=log)
    results = {"gpu": jax.devices()[0].device_kind, "jax": jax.__version__, "operands": operands, "rows": rows}
    report.save(arguments.out, "tiles", results, page(results))


if __name__ == "__main__":
    main()
