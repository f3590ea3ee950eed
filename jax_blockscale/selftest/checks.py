"""Defines the checks. Each runs one operation on a back end, and returns its result and the expected one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.selftest import oracle
from jax_blockscale.selftest.oracle import Expected

Outcome = tuple[Any, Expected]
Check = Callable[[str], Outcome]

# These are (activation, weight) formats, most of which some tensor cores take natively. Every pair is checked at two
# sizes, and the main pairs on every path too.
_MAIN_PAIRS = (("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"), (None, "mxfp4"))
_OTHER_PAIRS = (("mxfp8", "mxfp4"), ("mxfp6", "mxfp6"), ("mxfp8_e5m2", "mxfp6_e3m2"), ("fp8_1x128", "fp8_128x128"))


def _random(*shape: int, format: str | None = None, spread: int = 3) -> Any:
    """Returns bfloat16 or quantized values whose magnitude changes every 16, so that a misplaced scale shows."""
    rng = np.random.default_rng(shape)
    sizes = 2.0 ** rng.integers(-spread, spread + 1, (*shape[:-1], shape[-1] // 16 + 1))
    x = jnp.asarray((rng.standard_normal(shape) * sizes.repeat(16, -1)[..., : shape[-1]]).astype(jnp.bfloat16))
    return x if format is None else jbs.quantize(x, format, implementation="reference")


def _quantize(format: Format, implementation: str) -> Outcome:
    correct = oracle.values(_random(131, 300, format=format))
    return jbs.quantize(_random(131, 300), format, implementation=implementation), Expected(correct)


def _dequantize(format: Format, implementation: str) -> Outcome:
    correct = oracle.values(q := _random(131, 300, format=format))
    return jbs.dequantize(q, jnp.float32, implementation=implementation), Expected(correct, 2.0**-23 * np.abs(correct))


class _MatmulChecks:
    """`_MatmulChecks` has a method for each check of matmul on one pair of formats."""

    def __init__(self, x_format: str | None, format: str) -> None:
        self.name, self._formats = f"{x_format or 'bfloat16'} x {format}", (x_format, format)

    def plain(self, size: tuple[int, ...], implementation: str, **options: Any) -> Outcome:
        x, w = self._operands(*size)
        return jbs.matmul(x, w, out_dtype=jnp.float32, implementation=implementation, **options), oracle.matmul(x, w)

    def epilogue(self, implementation: str) -> Outcome:
        (x, w), bias, residual = self._operands(70, 264, 300), _random(264), _random(70, 264)
        options: dict[str, Any] = {"bias": bias, "out_dtype": jnp.float32, "implementation": implementation}
        result = jbs.matmul(x, w, epilogue=lambda y: jax.nn.relu(y) + residual, **options)
        y, bound = oracle.matmul(x, w)
        correct = np.maximum(y + oracle.values(bias), 0) + oracle.values(residual)
        return result, Expected(correct, bound + 2.0**-22 * np.abs(correct))

    def quantized_result(self, implementation: str) -> Outcome:
        x, w = self._operands(70, 256, 300)
        y, bound = oracle.matmul(x, w)
        rounding = 2.0**-4 * (np.abs(y) + bound) + 2.0**-16 * np.abs(y).max()
        return jbs.matmul(x, w, out_format="mxfp8", implementation=implementation), Expected(y, bound + rounding)

    def ragged(self, implementation: str) -> Outcome:
        sizes, (x_format, format) = np.array([7, 0, 290, 30], np.int32), self._formats
        x, w = _random(327, 300, format=x_format), _random(4, 136, 300, format=format).mT
        own = np.arange(4).repeat(sizes), np.arange(327)
        expected = Expected(*(np.asarray(part)[own] for part in oracle.matmul(x, w)))
        return jbs.ragged_dot(x, w, sizes, out_dtype=jnp.float32, implementation=implementation), expected

    def repeat(self, implementation: str) -> Outcome:
        """Checks that repeated runs give the same bits."""
        run = partial(jbs.matmul, *self._operands(300, 520, 2880), implementation=implementation)
        return np.stack([run() for _ in range(10)]), Expected(np.stack([oracle.values(run())] * 10))

    def _operands(self, *size: int) -> tuple[Any, Any]:
        (*batch, m, n, k), (x_format, format) = size, self._formats
        return _random(*batch, m, k, format=x_format), _random(*batch, n, k, format=format).mT


def _attention(queries: int, format: str | None, compute: Any, implementation: str) -> Outcome:
    query = _random(2, queries, 4, 128, spread=0) / 2
    key, value = jnp.unstack(_random(2, 2, 300, 2, 128, spread=0))
    k, v = (x if format is None else jbs.quantize(x, format, implementation="reference") for x in (key, value))
    result = jbs.dot_product_attention(
        query, k, v, is_causal=queries > 1, compute=compute, implementation=implementation
    )
    return result, oracle.causal_attention(query, k, v, 2.0**-2 if compute else 2.0**-6)


def _checks() -> Iterator[tuple[str, Check]]:
    for format in SPECS:
        yield f"quantize {format}", partial(_quantize, format)
        yield f"dequantize {format}", partial(_dequantize, format)
    for pair in dict.fromkeys((*_MAIN_PAIRS, *_OTHER_PAIRS, *((None, str(format)) for format in SPECS))):
        checks = _MatmulChecks(*pair)
        for size in (1, 65, 33), (300, 520, 2880):
            yield f"{checks.name}, M N K = {size[0]} {size[1]} {size[2]}", partial(checks.plain, size)
        if pair in _MAIN_PAIRS:
            yield f"{checks.name}, batched", partial(checks.plain, (3, 17, 130, 200))
            yield f"{checks.name}, split K", partial(checks.plain, (17, 130, 1100), split_k=2)
            yield f"{checks.name}, epilogue", checks.epilogue
            yield f"{checks.name}, quantized result", checks.quantized_result
            yield f"{checks.name}, ragged", checks.ragged
            yield f"{checks.name}, repeated", checks.repeat
    yield "attention", partial(_attention, 300, None, None)
    yield "attention in FP8", partial(_attention, 300, None, "fp8")
    yield "attention of one query to mxfp4", partial(_attention, 1, "mxfp4", None)


CHECKS = dict(_checks())


def run(name: str, implementation: str) -> str:
    """Runs a check and says how close it came to its error bound. It raises unless every element is within it."""
    result, expected = CHECKS[name](implementation)
    fraction = expected.fraction_of_bound(result)
    return f"{fraction:.2g} of the bound" if fraction else "exact"
