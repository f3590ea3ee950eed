"""Random products of the kind that models run."""

import random
from typing import NamedTuple


class Model(NamedTuple):
    width: int
    hidden: int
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
_MOST_TOKENS, _MOST_PREDICTED_TOKENS = 8192, 256


def draw(count: int, seed: int) -> list[tuple[int, int, int]]:
    """(M, N, K) of a layer or the head of each model in turn, whole or one device's share. M is log-uniform."""
    rng, sizes = random.Random(seed), []
    for turn in range(count):
        width, hidden, queries, keys, vocabulary = MODELS[turn % len(MODELS)]
        shards = rng.choice((1, 1, 2, 4))
        widening = [(n // shards, width) for n in (queries + 2 * keys, 2 * hidden, vocabulary)]
        n, k = rng.choice([*widening, *((width, k // shards) for k in (queries, hidden))])
        most = _MOST_PREDICTED_TOKENS if n == vocabulary // shards else _MOST_TOKENS
        sizes.append((round(most ** rng.random()), n, k))
    return sizes
