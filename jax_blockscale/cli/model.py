"""Loads a language model for `generate`, `eval` and `--calibrate`, which alone need the `models` extra."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jax_blockscale.backends.gpu import cache
from jax_blockscale.extras import require

if TYPE_CHECKING:
    from jax_blockscale.models import Model


def load(
    source: str,
    lora: str | None = None,
    calibrate: Path | None = None,
    calibrate_tokens: int | None = None,
    **options: Any,
) -> "Model":
    from jax_blockscale import models

    if calibrate is not None:
        options["calibration"] = read_text(calibrate)
    if calibrate_tokens is not None:
        options["calibration_tokens"] = calibrate_tokens
    _keep_compiled_programs()
    model = models.load(source, **options)
    if lora is not None:
        model.load_lora(lora)
    return model


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 after its byte order mark, with any system's line ends."""
    webencodings = require("webencodings", "reading a text", "models")
    try:
        contents, _ = webencodings.decode(path.expanduser().read_bytes(), "utf-8", errors="strict")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}); save it in that encoding") from error
    if "\0" in contents:
        raise ValueError(f"{path} has zero bytes, so it is not text, or not UTF-8; save it in that encoding")
    return io.StringIO(contents, newline=None).read()


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache for a GPU, beside our kernels, unless the user has chosen its place."""
    if jax.default_backend() != "cpu" and jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache.folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
