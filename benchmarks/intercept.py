"""Checks and times Llama layers in plain JAX under `intercept`, beside the same layers written by hand.

It writes intercept.json and intercept.md.
"""

import concurrent.futures
import functools
import math
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from benchmarks.harness import report, timing
from benchmarks.workloads import llama_layers as llama
from benchmarks.workloads.llama_layers import Layer, Sizes, Weights

# The contenders round to bfloat16 in different places, in each of several layers.
MAX_RELATIVE_ERROR = 0.04
LOOPS: dict[str, Callable[..., jax.Array]] = {
    "list": llama.through_list,
    "scan": llama.through_scan,
    "indices": llama.through_indices,
}
# With few tokens, passing the weights can take the host longer than the layers take the GPU. So one launch goes
# through them several times.
FEW_TOKENS, PASSES = 64, 3


class Contender(NamedTuple):
    layer: Layer
    convert: Callable[[Weights, str], Weights]  # makes its weights in a format, from those of `random_layer`
    is_intercepted: bool
    formats: tuple[str, ...] = ("mxfp4",)  # joining would change the tensor scales of NVFP4, and so the result
    loops: tuple[str, ...] = ("list", "scan")


CONTENDERS = {
    "intercepted": Contender(
        llama.plain, functools.partial(llama.packed_by_tracing, llama.plain), True, (*llama.RULES,), (*LOOPS,)
    ),
    "by hand": Contender(llama.by_hand, llama.packed_by_hand, False, (*llama.RULES,)),
    "intercepted, joined": Contender(
        llama.plain_joined, lambda w, format: llama.packed_by_tracing(llama.plain_joined, llama.joined(w), format), True
    ),
    "by hand, joined": Contender(
        llama.by_hand_joined, lambda w, format: llama.packed_by_hand(llama.joined(w), format), False
    ),
    "bfloat16": Contender(
        llama.plain, lambda w, format: jbs.dequantize(llama.packed_by_tracing(llama.plain, w, format)), False
    ),
}


class Case(NamedTuple):
    contender: str
    format: str
    loop: str
    m: int


def make_layers(contender: Contender, format: str, plain: list[Weights]) -> list[Weights]:
    return [*map(jax.jit(lambda weights: contender.convert(weights, format)), plain)]


@jax.jit
def stacked(layers: list[Weights]) -> Weights:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)


def compile_case(case: Case, layers: list[Weights], stack: Weights, inputs: Any) -> tuple[timing.Graph, dict[str, Any]]:
    """Returns a case's graph, whose calls are layers, and what its compiled program does with memory."""
    contender, weights = CONTENDERS[case.contender], layers if case.loop == "list" else stack
    loop = functools.partial(LOOPS[case.loop], contender.layer)
    model = jax.jit(jbs.intercept(loop) if contender.is_intercepted else loop)

    def passes(results: list[jax.Array], weights: Any, inputs: Any) -> list[jax.Array]:
        outputs: list[jax.Array] = []
        for _ in results:
            # The barrier keeps XLA from sharing work between passes.
            weights, inputs, outputs = jax.lax.optimization_barrier((weights, inputs, outputs))
            outputs.append(model(weights, *inputs))
        return outputs

    # Donated results keep their addresses, so XLA replays the graph without updating it.
    results = [jnp.copy(inputs[0]) for _ in range(PASSES if case.m <= FEW_TOKENS else 1)]
    compiled = jax.jit(passes, donate_argnums=0, keep_unused=True).lower(results, weights, inputs).compile()

    def launch() -> None:
        results[:] = compiled(results, weights, inputs)

    matrices = [weight for weight in layers[0].values() if weight.ndim > 1]
    memory = {
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,  # type: ignore[union-attr]
        "smallest_weight_bytes": min(weight.nbytes for weight in matrices),
        "copies": [*weight_copies(compiled.as_text() or "", matrices, len(layers))],
    }
    graph = timing.Graph(len(results) * len(layers), launch, lambda: jax.block_until_ready(results), lambda: results[0])
    return graph, memory


_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?(\S+) = (.+?) ([a-z][\w-]*)\(", re.MULTILINE)
_WRITES_NOTHING = ("parameter", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "while", "call")


def weight_copies(hlo: str, matrices: list[Any], layers: int) -> Iterator[str]:
    """Yields the instructions that write as much as a weight's tiles or its bfloat16 values, or a stack of either.

    Those inside a fusion write nothing, as where a slice is only an offset for a kernel's operand.
    """
    tiles = {("u8", jax.tree.leaves(w)[0].size) for w in matrices if isinstance(w, jbs.QuantizedArray)}
    whole = tiles | {("bf16", math.prod(w.shape)) for w in matrices}
    whole |= {(dtype, layers * size) for dtype, size in whole}
    fused = set(re.findall(r" fusion\(.*calls=%?([\w.-]+)", hlo))
    for computation, body in re.findall(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL):
        for name, result, opcode in _INSTRUCTION.findall(body) if computation not in fused else ():
            arrays = re.findall(r"(\w+)\[([\d,]+)\]", result)
            sizes = {(dtype, math.prod(map(int, shape.split(",")))) for dtype, shape in arrays}
            if opcode not in _WRITES_NOTHING and sizes & whole:
                yield f"{name} = {result} {opcode}"


def host_microseconds(graph: timing.Graph) -> float:
    """Returns how long the host takes to launch a layer. It must be less than the device takes to run one."""

    def seconds() -> float:
        graph.wait()
        start = time.perf_counter()
        graph.launch()
        return time.perf_counter() - start

    best = min(seconds() for _ in range(5))
    graph.wait()
    return best / graph.calls * 1e6


def relative_error(graph: timing.Graph, expected: timing.Graph) -> float:
    got, exact = (np.asarray(each.first_output(), np.float32) for each in (graph, expected))
    return float(np.linalg.norm(got - exact) / np.linalg.norm(exact))


def measure(sizes: Sizes, count: int, m_values: list[int], rounds: int) -> Iterator[dict[str, Any]]:
    start, inputs = time.perf_counter(), {m: sizes.inputs(m) for m in m_values}
    plain = [llama.random_layer(sizes, index) for index in range(count)]
    kinds = [(name, format) for name, contender in CONTENDERS.items() for format in contender.formats]
    cases = [Case(*kind, loop, m) for kind in kinds for loop in CONTENDERS[kind[0]].loops for m in m_values]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        made = [*pool.map(lambda kind: make_layers(CONTENDERS[kind[0]], kind[1], plain), kinds)]
        weights = dict(zip(kinds, zip(made, pool.map(stacked, made), strict=True), strict=True))
        print(f"made the weights after {time.perf_counter() - start:.0f} s", flush=True)
        jobs = {case: pool.submit(compile_case, case, *weights[case[:2]], inputs[case.m]) for case in cases}
    print(f"compiled after {time.perf_counter() - start:.0f} s", flush=True)

    for m in m_values:
        graphs = {case: job.result()[0] for case, job in jobs.items() if case.m == m}
        host = {case: host_microseconds(graph) for case, graph in graphs.items()}
        for case, us in timing.microseconds(graphs, rounds, warms_up=m > FEW_TOKENS).items():
            error = relative_error(graphs[case], graphs[Case("by hand", case.format, "list", m)])
            cell = case._asdict() | {"us": round(us, 2), "host_us": round(host[case], 2), "error": round(error, 5)}
            print(cell, flush=True)
            yield cell | jobs[case].result()[1]


def page(results: dict[str, Any]) -> str:
    cells = {Case(*(cell[field] for field in Case._fields)): cell for cell in results["cells"]}

    def times(case: Case) -> list[str]:
        # Code by hand keeps its layers in a list where it does not scan them.
        hand = cells[case._replace(contender="by hand", loop="scan" if case.loop == "scan" else "list")]["us"]
        own, others = cells[case]["us"], (cells.get(case._replace(contender=name)) for name in [*CONTENDERS][2:])
        return [f"{own:.1f}", f"{hand:.1f}", f"{own / hand:.3f}", *(f"{c['us']:.1f}" if c else "" for c in others)]

    def memory(case: Case) -> list[str]:
        sizes = (f"{cells[case][key] / 1e6:.2f}" for key in ("temporary_bytes", "smallest_weight_bytes"))
        return [case.contender, *sizes, str(len(cells[case]["copies"]))]

    ordered = sorted(cells, key=lambda case: (case.format, case.m, [*LOOPS].index(case.loop)))
    head, labels = ["Weights", "M", "Loop"], {case: [case.format, str(case.m), case.loop] for case in cells}
    parts = [
        "# Intercepted layers",
        f"{results['device']}, jax {results['jax']}. {results['layers']} layers of {results['sizes']}'s shapes. "
        "Written by `python -m benchmarks.intercept`; see [the method](README.md#intercepted-layers).",
        "## Microseconds a layer",
        report.table(
            [*head, *[*CONTENDERS][:2], "ratio", *[*CONTENDERS][2:]],
            (labels[case] + times(case) for case in ordered if case.contender == "intercepted"),
        ),
        "## Memory",
        report.table(
            [*head, "Code", "Temporaries, MB", "Smallest weight, MB", "Copies or expansions of a weight"],
            (labels[case] + memory(case) for case in ordered if case.contender != "bfloat16"),
        ),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = report.argument_parser(__doc__)
    parser.add_argument("--sizes", choices=llama.SIZES, default="llama-3-8b", help="the layers' shapes")
    parser.add_argument("--layers", type=int, default=8, help="how many layers")
    parser.add_argument("--m", type=int, nargs="+", default=[1, 512], help="the numbers of tokens")
    parser.add_argument("--rounds", type=int, default=6, help="how many turns each contender takes")
    arguments = parser.parse_args()

    cells = [*measure(llama.SIZES[arguments.sizes], arguments.layers, arguments.m, arguments.rounds)]
    results = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "cells": cells}
    results |= {"sizes": arguments.sizes, "layers": arguments.layers}
    report.save(arguments.out, "intercept", results, page(results))
    if wrong := [cell for cell in cells if not cell["error"] < MAX_RELATIVE_ERROR]:
        raise SystemExit(f"wrong results: {wrong}")


if __name__ == "__main__":
    main()
