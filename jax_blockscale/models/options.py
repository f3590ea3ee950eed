"""Checks the options that `generate`, `chat` and `stream` share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from jax_blockscale.models.checks import checked_count
from jax_blockscale.models.sampling import Sampler


class Options(NamedTuple):
    """`Options` holds what one call asks of all its prompts."""

    max_tokens: int
    sampler: Sampler
    stop: tuple[str, ...]
    variables: Mapping[str, Any]  # for the chat template

    @classmethod
    def checked(
        cls,
        max_tokens: int,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        stop: str | Sequence[str] | None,
        seed: int,
        variables: Mapping[str, Any] | None = None,
    ) -> Self:
        stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
        if not all(isinstance(each, str) and each for each in stops):
            raise ValueError(f"stop must hold strings that are not empty, not {stop!r}")
        sampler = Sampler.checked(temperature, top_k, top_p, seed)
        return cls(checked_count(max_tokens, "max_tokens", 0), sampler, stops, variables or {})
