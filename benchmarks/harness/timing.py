"""Measures the time per call inside a graph, for JAX and PyTorch alike.

A graph is a chain of calls that the host launches at once: one `jax.jit`, or one CUDA graph. A burst is a run of
launches that is timed as a whole.
"""

import dataclasses
import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

import jax_blockscale as jbs
from benchmarks.workloads.random_arrays import coarse_normal

Key = TypeVar("Key")

STANDARD_SHAPES = ((8192, 8192), (28672, 4096), (4096, 4096))  # (N, K)
STANDARD_M_VALUES = (1, 16, 64, 128, 256, 1024, 8192)

# Each graph cycles through this many bytes of weights. That is many times L2, so every call reads from memory.
_CYCLED_BYTES = 1.5e9
# JAX spends up to 2 us of host time on each array that it is passed, which can outlast the shortest kernels. So
# small weights stop at this many copies, still over eight times L2, and the graph goes through them several times.
MAX_COPIES, _PASSES = 48, 4


@dataclasses.dataclass
class Graph:
    """A `Graph` is several calls, cycling through copies of the weight, which the device runs one after another."""

    calls: int
    launch: Callable[[], None]
    wait: Callable[[], Any]
    first_output: Callable[[], Any]

    def seconds(self, launches: int) -> float:
        """Returns the time per call. Launches queue up, so the host's time is hidden."""
        start = time.perf_counter()
        for _ in range(launches):
            self.launch()
        self.wait()
        return (time.perf_counter() - start) / (launches * self.calls)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def random_weight(format: str, n: int, k: int, input_format: str | None = None) -> jbs.QuantizedArray:
    """Returns a prepared `[K, N]` weight."""
    weight = coarse_normal(0, (n, k)) * k**-0.5
    return jbs.prepare(jbs.quantize(weight, format), input_format=input_format).T


def weight_copies(weight_bytes: int, m: int = 1) -> int:
    """Returns how many copies of a weight to cycle through. A large M needs fewer: x and the results clear L2 too."""
    return min(max(math.ceil(_CYCLED_BYTES / weight_bytes / max(1, m // 256)), 4), MAX_COPIES)


def _passes(weights: Sequence[Any]) -> int:
    return _PASSES if len(weights) == MAX_COPIES else 1


@functools.cache  # so that graphs that differ only in their data are compiled once
def _chain(function: Callable[[Any, Any], Any]) -> Any:
    function = jax.jit(function)

    def chain(_: Any, inputs: Sequence[Any], weights: Sequence[Any]) -> tuple[Any, jax.Array]:
        outputs: list[Any] = []
        for x in inputs:
            # The barrier keeps a weight's uses a whole pass apart.
            x, outputs = jax.lax.optimization_barrier((x, outputs))
            # This one stops XLA from sharing between calls any work on x alone, such as quantizing it.
            outputs += [function(*jax.lax.optimization_barrier((x, w))) for w in weights]
        outputs = jax.lax.optimization_barrier(outputs)
        # One small kernel, which is timed too, keeps every call alive.
        return outputs[0], jnp.concatenate([jax.tree.leaves(output)[0][0, :1] for output in outputs[1:]])

    return jax.jit(chain, donate_argnums=0, keep_unused=True)


def jax_graph(function: Callable[[Any, Any], Any], x: Any, weights: Sequence[Any]) -> Graph:
    """Returns a graph of `function(x, w)` for each of the `weights`, in one `jax.jit`."""
    inputs = [jax.tree.map(jnp.copy, x) for _ in range(_passes(weights))]  # distinct, or XLA would merge the passes
    calls = len(inputs) * len(weights)
    # Donated results keep their addresses, so XLA replays the graph without updating it.
    first = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, x, weights[0]))
    results = (first, jnp.zeros(calls - 1, jax.tree.leaves(first)[0].dtype))
    compiled = _chain(function).lower(results, inputs, weights).compile()

    def launch() -> None:
        nonlocal results
        results = compiled(results, inputs, weights)

    return Graph(calls, launch, lambda: jax.block_until_ready(results), lambda: results[0])


def program_graph(compiled: Callable[..., Any], calls: int, *arguments: Any) -> Graph:
    """Returns the graph of a compiled program that makes that many calls itself."""
    outputs = [None]

    def launch() -> None:
        outputs[0] = compiled(*arguments)

    return Graph(calls, launch, lambda: jax.block_until_ready(outputs[0]), lambda: outputs[0])


def torch_graph(function: Callable[[Any, Any], Any], x: Any, weights: Sequence[Any]) -> Graph:
    """Returns a graph of `function(x, w)` for each of the `weights`, captured as a CUDA graph."""
    import torch

    function(x, weights[0])
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = [function(x, w) for _ in range(_passes(weights)) for w in weights]
    # The graph holds addresses only, so the closure keeps the operands alive.
    held = (outputs, x, weights)
    return Graph(len(outputs), graph.replay, torch.cuda.synchronize, lambda: held[0][0])


def microseconds(
    graphs: Mapping[Key, Graph], rounds: int = 6, burst_seconds: float = 0.1, warms_up: bool = False
) -> dict[Key, float]:
    """Returns each graph's median time per call, over rounds that interleave them under the same clocks and heat.

    Bursts are long, since starting and ending one can cost the host a millisecond. At the power limit the clock takes
    about a burst to follow the load; with `warms_up`, an untimed burst comes before each timed one.
    """
    launches = {}
    for key, graph in graphs.items():
        is_long = graph.seconds(2) * graph.calls > burst_seconds
        launches[key] = 1 if is_long else math.ceil(burst_seconds / (graph.seconds(10) * graph.calls))
    samples: dict[Key, list[float]] = {key: [] for key in graphs}
    order = random.Random(0)
    for _ in range(rounds):
        # Shuffling keeps any one from always following the hottest.
        for key in order.sample(list(graphs), len(graphs)):
            if warms_up:
                graphs[key].seconds(launches[key])
            samples[key].append(graphs[key].seconds(launches[key]))
    return {key: statistics.median(seconds) * 1e6 for key, seconds in samples.items()}


def kernel_microseconds(graph: Graph) -> float:
    """Returns CUPTI's time for all the kernels of a call. CUPTI slows later launches, so use this last."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.seconds(2)
    on_device = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return sum(event.device_time for event in on_device) / (2 * graph.calls)
