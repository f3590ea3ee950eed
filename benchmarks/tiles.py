"""Times the cost model's best guesses against each other, and reports how far its choice is from the fastest."""

import argparse
import concurrent.futures
import dataclasses
import json
import pathlib
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

import jax_blockscale as jbs
from benchmarks import timing
from jax_blockscale.backends.cuda.sm90 import cost
from jax_blockscale.backends.cuda.sm90.backend import Sm90
from jax_blockscale.backends.cuda.sm90.candidates import candidates
from jax_blockscale.backends.cuda.sm90.config import Config
from jax_blockscale.backends.interface import EpilogueProblem, MatmulOptions, MatmulProblem
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.ending import Ending
from jax_blockscale.ops.matmul import multiply

BFLOAT16 = np.dtype(jnp.bfloat16)
OPTIONS = MatmulOptions(implementation="sm90")
MAX_CALLS = 16


def best_guesses(problem: MatmulProblem, count: int) -> list[Config]:
    gpu = Sm90().gpu
    return sorted(candidates(problem, gpu), key=lambda config: cost.cycles(problem, config, gpu))[:count]


def kernel_microseconds(graphs: dict[Config, timing.Graph], rounds: int = 3) -> dict[Config, float]:
    """Median kernel times from CUPTI. The bursts are too short for the power limit to lower the clocks."""
    cupti = profiler.mosaic_gpu_lib._mosaic_gpu_ext
    turns = [*graphs] * rounds
    for graph in graphs.values():
        graph.seconds(2)
    cupti._cupti_init()
    for config in turns:
        graphs[config].seconds(2)
    times = (1e3 * ms for name, ms in cupti._cupti_get_timings(False) if name.startswith("jbs_matmul"))
    samples: dict[Config, list[float]] = {config: [] for config in graphs}
    for config in turns:
        samples[config] += [next(times) for _ in range(2 * graphs[config].calls)]
    return {config: statistics.median(values) for config, values in samples.items()}


def measure(problems: Sequence[MatmulProblem], guesses: int) -> Iterator[tuple[MatmulProblem, dict[Config, float]]]:
    def weight_of(p: MatmulProblem) -> tuple[Any, ...]:
        return p.format, p.channels, p.depth, p.x_type if isinstance(p.x_type, jbs.Format) else None

    def copies(*arguments: Any) -> list[jbs.QuantizedArray]:
        weight = timing.random_weight(*arguments)
        return [jax.tree.map(jnp.copy, weight) for _ in range(min(MAX_CALLS, timing.weight_copies(2 * weight.nbytes)))]

    def graph(problem: MatmulProblem, config: Config) -> timing.Graph:
        options = dataclasses.replace(OPTIONS, config=config)
        x: Any = jnp.asarray(noise[: problem.tokens * problem.depth].reshape(problem.tokens, problem.depth))
        x = jbs.quantize(x, problem.x_type) if isinstance(problem.x_type, jbs.Format) else x
        stack = weights[weight_of(problem)].result()[: 4 if len(x) > 1024 else None]
        return timing.jax_graph(lambda x, w: multiply(x, w, None, None, Ending(BFLOAT16), options), x, stack)

    noise = np.random.default_rng(0).standard_normal(max(p.tokens * p.depth for p in problems), np.float32)
    noise = noise.astype(jnp.bfloat16)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        weights = {key: pool.submit(copies, *key) for key in set(map(weight_of, problems))}
        jobs: dict[MatmulProblem, Any] = {
            p: {c: pool.submit(graph, p, c) for c in best_guesses(p, guesses)} for p in problems
        }
    for problem, graphs in jobs.items():
        yield problem, kernel_microseconds({config: job.result() for config, job in graphs.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", metavar="M,N,K", help="default: the standard shapes")
    parser.add_argument("--format", type=jbs.Format, default=jbs.Format.MXFP4)
    parser.add_argument("--input-format", type=jbs.Format, help="one that meets the weight on 8-bit tensor cores")
    parser.add_argument("--guesses", type=int, default=8, help="candidates to time for each size")
    parser.add_argument("--out", type=pathlib.Path, help="append every timing to this file, as lines of JSON")
    arguments = parser.parse_args()

    sizes = [tuple(map(int, size.split(","))) for size in arguments.sizes]
    sizes = sizes or [(m, n, k) for n, k in timing.STANDARD_SHAPES for m in timing.STANDARD_TOKENS]
    x_type = arguments.input_format or BFLOAT16
    problems = [
        MatmulProblem(
            x_type, arguments.format, k, False, None, EpilogueProblem(Program.cast(BFLOAT16), (m, n)), OPTIONS
        )
        for m, n, k in sizes
    ]
    for problem, times in measure(problems, arguments.guesses):
        size, chosen = (problem.tokens, problem.channels, problem.depth), next(iter(times.values()))
        print(f"{size}: chosen {chosen:.2f} us, {chosen / min(times.values()) - 1:.0%} over the fastest", flush=True)
        if arguments.out:
            case = {"x": str(x_type), "format": problem.format, "size": size}
            rows = ({**case, "us": us, **vars(config)} for config, us in times.items())
            with arguments.out.open("a") as out:
                out.writelines(json.dumps(row) + "\n" for row in rows)


if __name__ == "__main__":
    main()
