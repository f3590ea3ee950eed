"""Implements `jax-blockscale info`, which prints versions, devices, the kernels in use and what to install."""

import collections
import importlib.metadata
import platform
import shutil
from collections.abc import Iterator

import jax

from jax_blockscale.backends import native, registry
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.gpu import cache
from jax_blockscale.cli.text import print_table

_EXTRAS = {
    "checkpoints": ("hub ids, GGUF files and progress bars", ("gguf", "huggingface_hub", "rich")),
    "flax": ("the Flax layers", ("flax",)),
    "models": ("generate, eval and jax_blockscale.models", ("jinja2", "tokenizers", "webencodings")),
}


def run() -> None:
    optional = [package for _, packages in _EXTRAS.values() for package in packages]
    versions = {name: _version(name) for name in ("jax-blockscale", "jax", "jaxlib", "numpy", *optional)}
    devices = collections.Counter(device.device_kind for device in jax.devices())
    default = registry.platform_of(None)
    backend, reason = registry.choose(None, default, None)
    kernels = backend.name if backend else f"{registry.REFERENCE}, which expands weights in memory"
    rows = [
        ("python", platform.python_version()),
        *((name, version or "not installed") for name, version in versions.items()),
        ("devices", ", ".join(f"{count} x {kind}" for kind, count in devices.items())),
        ("kernels", f"{kernels}: {reason}" if reason else kernels),
        ("CPU level", f"{native.cpu_isa()}, of {', '.join(native.CPU_ISAS)}"),
        *([("kernel cache", str(cache.folder()))] if default == "cuda" else []),
        *(("to install", f"pip install 'jax-blockscale[{extra}]' for {use}") for extra, use in _missing(default)),
    ]
    print_table(rows, "<<")


def _missing(platform: str) -> Iterator[tuple[str, str]]:
    """Yields each extra that is not installed and would be of use, with what it is for."""
    if compiler.unavailable() if platform == "cuda" else shutil.which("nvidia-smi"):
        yield "cuda", "the NVIDIA GPU's kernels"
    for extra, (use, packages) in _EXTRAS.items():
        if not all(map(_version, packages)):
            yield extra, use


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
