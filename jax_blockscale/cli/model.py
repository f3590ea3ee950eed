"""Loads a language model for `generate` and `eval`, which alone need the `models` extra."""

from typing import TYPE_CHECKING, Any

import jax

from jax_blockscale.backends.gpu import cache

if TYPE_CHECKING:
    from jax_blockscale.models import Model


def load(source: str, lora: str | None = None, **options: Any) -> "Model":
    from jax_blockscale import models

    _keep_compiled_programs()
    model = models.load(source, **options)
    if lora is not None:
        model.load_lora(lora)
    return model


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache for a GPU, beside our kernels, unless the user has chosen its place."""
    if jax.default_backend() != "cpu" and jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache.folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
