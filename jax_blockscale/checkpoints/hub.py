"""Finds a source on disk, or fetches it from the Hugging Face hub."""

import functools
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jax_blockscale.checkpoints import files
from jax_blockscale.checkpoints.extras import require

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def local_path(source: str | os.PathLike[str], also: Sequence[str] = ()) -> Path:
    """Of a file or a folder. From the hub come the weights, their configs and the top-level files that match `also`."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path or a hub id, not {type(source).__name__}")
    if source != "" and (path := Path(source).expanduser()).exists():
        return path
    missing = f"there is no file or folder {os.fspath(source)!r}"
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or source.endswith((".safetensors", ".gguf")):
        raise FileNotFoundError(f"{missing}, and that is not a hub id such as 'openai/gpt-oss-20b'")

    hub = require("huggingface_hub", f"{missing}, and looking for it on the hub")
    download = functools.partial(hub.snapshot_download, source)
    try:
        patterns = [files.CONFIG, files.MODELOPT_CONFIG, files.INDEXES, *also]
        folder = Path(download(allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the class depends on the hub's version and on its HTTP library
        raise FileNotFoundError(f"{missing}, and the hub did not give a model of that name: {error}") from error

    revision = folder.name  # a commit, so that all files are of one version
    download = functools.partial(download, revision=revision)
    if index := files.read_index(folder):
        download(allow_patterns=[glob.escape(name) for name in set(index.values())])
        return folder
    download(allow_patterns=files.WEIGHTS)  # the usual case needs no listing, so it works offline once cached
    if not (folder / files.WEIGHTS).exists():
        names = os.listdir(folder) if hub.constants.HF_HUB_OFFLINE else hub.list_repo_files(source, revision=revision)
        chosen = files.choose([name for name in names if "/" not in name], source)
        download(allow_patterns=[glob.escape(name) for name in chosen])
    return folder
