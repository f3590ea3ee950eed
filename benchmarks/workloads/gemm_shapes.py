"""Draws random matmul shapes of the kind that models run."""

import random
from typing import NamedTuple


class Model(NamedTuple):
    hidden_size: int
    intermediate_size: int
    queries: int
    keys: int
    vocabulary: int


MODELS = (
    Model(1600, 6400, 1600, 1600, 50257),
    Model(2048, 8192, 2048, 2048, 49152),
    Model(2304, 9216, 2048, 1024, 256000),
    Model(2880, 2880, 4096, 512, 201088),
    Model(3584, 18944, 3584, 512, 152064),
    Model(4096, 14336, 4096, 1024, 128256),
    Model(5120, 13824, 5120, 5120, 32000),
    Model(8192, 28672, 8192, 1024, 128256),
)
_MAX_M, _MAX_HEAD_M = 8192, 256


def draw(count: int, seed: int) -> list[tuple[int, int, int]]:
    """Returns the (M, N, K) of a layer or the head of each model in rotation, whole or sharded. M is log-uniform."""
    rng, sizes = random.Random(seed), []
    for index in range(count):
        hidden_size, intermediate_size, queries, keys, vocabulary = MODELS[index % len(MODELS)]
        shards = rng.choice((1, 1, 2, 4))
        column_parallel = [(n // shards, hidden_size) for n in (queries + 2 * keys, 2 * intermediate_size, vocabulary)]
        n, k = rng.choice([*column_parallel, *((hidden_size, k // shards) for k in (queries, intermediate_size))])
        max_m = _MAX_HEAD_M if n == vocabulary // shards else _MAX_M
        sizes.append((round(max_m ** rng.random()), n, k))
    return sizes
