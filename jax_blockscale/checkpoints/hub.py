"""Finds a source on disk, or fetches it from the Hugging Face hub."""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jax_blockscale.checkpoints import files
from jax_blockscale.checkpoints.extras import require
from jax_blockscale.checkpoints.progress import is_terminal
from jax_blockscale.checkpoints.safetensors_file import copy_header

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def local_path(source: str | os.PathLike[str], also: Sequence[str] = (), progress: bool | None = None) -> Path:
    """Of a file or a folder. From the hub come the weights, their configs and the top-level files that match `also`."""
    if path := _on_disk(source):
        return path
    repository = _Repository(str(source), also, progress)
    repository.fetch(repository.weights())
    return repository.folder


@contextlib.contextmanager
def local_headers(source: str) -> Iterator[Path]:
    """As `local_path`, but safetensors files that would have to be downloaded are only their headers."""
    if path := _on_disk(source):
        yield path
        return
    repository = _Repository(source)
    names = repository.weights()
    repository.fetch([name for name in names if not name.endswith(".safetensors")])
    with tempfile.TemporaryDirectory() as scratch:
        for name in {*names, *files.names_in(repository.folder, "*.json")}:
            cached, stand_in = repository.folder / name, Path(scratch, name)
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            if cached.exists():
                stand_in.symlink_to(cached)
            else:
                repository.fetch_header(name, stand_in)
        yield Path(scratch)


def _on_disk(source: str | os.PathLike[str]) -> Path | None:
    """None for what may be a hub id."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path or a hub id, not {type(source).__name__}")
    if source != "" and (path := Path(source).expanduser()).exists():
        return path
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or source.endswith((".safetensors", ".gguf")):
        raise FileNotFoundError(f"there is no file or folder {os.fspath(source)!r}")
    return None


class _Repository:
    """One commit of a model, of which the configs and the index have been fetched into `folder`."""

    def __init__(self, id: str, also: Sequence[str] = (), progress: bool | None = None) -> None:
        missing = f"there is no file or folder {id!r}"
        self._id, self._hub = id, require("huggingface_hub", f"{missing}, and looking for it on the hub")
        is_shown = is_terminal() if progress is None else progress
        self._bar = None if is_shown else _hidden_bar()
        with _failing_with(FileNotFoundError, f"{missing}, and the hub did not give a model of that name"):
            patterns = [files.CONFIG, files.MODELOPT_CONFIG, files.INDEXES, *also]
            self.folder = self._download(allow_patterns=patterns, ignore_patterns="*/*")
        self._commit = self.folder.name

    def weights(self) -> list[str]:
        from huggingface_hub.constants import HF_HUB_OFFLINE

        if index := files.read_index(self.folder):
            return sorted(set(index.values()))
        if (self.folder / files.WEIGHTS).exists() or HF_HUB_OFFLINE:
            return files.choose(files.names_in(self.folder, "*"), self.folder)
        with _failing_with(OSError, f"cannot list the files of {self._id}"):
            names = self._hub.list_repo_files(self._id, revision=self._commit)
        return files.choose([name for name in names if "/" not in name], self._id)

    def fetch(self, names: Sequence[str]) -> None:
        if absent := [glob.escape(name) for name in names if not (self.folder / name).exists()]:
            with _failing_with(OSError, f"cannot download the weights of {self._id}"):
                self._download(allow_patterns=absent, revision=self._commit)

    def fetch_header(self, name: str, path: Path) -> None:
        with (
            _failing_with(OSError, f"cannot read the header of {name} in {self._id}"),
            self._hub.HfFileSystem().open(f"{self._id}/{name}", revision=self._commit, block_size=1 << 18) as remote,
        ):
            copy_header(remote, path)

    def _download(self, **options: Any) -> Path:
        return Path(self._hub.snapshot_download(self._id, tqdm_class=self._bar, **options))


@contextlib.contextmanager
def _failing_with(kind: type[OSError], message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the class depends on the hub's version and on its HTTP library
        raise kind(f"{message}: {error}") from error


def _hidden_bar() -> Any:
    from huggingface_hub.utils import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    return Hidden
