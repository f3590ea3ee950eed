"""Finds a source on disk, or fetches it from the Hugging Face hub."""

import contextlib
import glob
import logging
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jax_blockscale.checkpoints.files import folder
from jax_blockscale.checkpoints.files.safetensors_file import copy_header
from jax_blockscale.extras import require
from jax_blockscale.progress import is_terminal

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Source(NamedTuple):
    """A `Source` is a checkpoint as a user names it: a path or a hub id."""

    name: str | os.PathLike[str]
    revision: str | None = None
    subfolder: str | None = None

    def local_path(self, also: Callable[[str], bool] | None = None, progress: bool | None = None) -> Path:
        """Returns a file or a folder. From the hub come the weights, their configs and the files that `also` takes."""
        path, fetch_weights = self.locate(also, progress)
        fetch_weights()
        return path

    def locate(self, also: Callable[[str], bool] | None, progress: bool | None) -> tuple[Path, Callable[[], None]]:
        """Returns the path that `local_path` does, and a function that fetches the weights, which are not yet there."""
        if path := self._on_disk():
            return path, lambda: None
        repository = _Repository(self, progress)
        weights = repository.weights()
        repository.fetch(name for name in (repository.others(also) if also else ()) if name not in weights)
        return repository.folder, lambda: repository.fetch(weights)

    @contextlib.contextmanager
    def local_headers(self) -> Iterator[Path]:
        """Yields a path like `local_path`'s, but downloads only the headers of safetensors files."""
        if path := self._on_disk():
            yield path
            return
        repository = _Repository(self)
        names = repository.weights()
        repository.fetch(name for name in names if not name.endswith(".safetensors"))
        with tempfile.TemporaryDirectory() as scratch:
            for name in {*names, *folder.names_in(repository.folder, "*.json")}:
                cached, stand_in = repository.folder / name, Path(scratch, name)
                stand_in.parent.mkdir(parents=True, exist_ok=True)
                if cached.exists():
                    stand_in.symlink_to(cached)
                else:
                    repository.fetch_header(name, stand_in)
            yield Path(scratch)

    def _on_disk(self) -> Path | None:
        """Checks the arguments and returns the source's path, or None if it may be a hub id."""
        name = self.name
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"source must be a path or a hub id, not {type(name).__name__}")
        for argument, value in ("revision", self.revision), ("subfolder", self.subfolder):
            if not isinstance(value, str | None):
                raise TypeError(f"{argument} must be a string, not {type(value).__name__}")
        if not folder.is_inside(self.subfolder or ""):
            raise ValueError(f"subfolder {self.subfolder!r} is outside the model")
        if name != "" and (path := Path(name).expanduser()).exists():
            if self.revision is not None:
                raise ValueError(f"revision is for hub ids, but {os.fspath(name)!r} is a path on this machine")
            if (path := path / (self.subfolder or "")).exists():
                return path
            raise FileNotFoundError(f"there is no file or folder {os.fspath(path)!r}")
        if not isinstance(name, str) or not _HUB_ID.fullmatch(name) or name.endswith((".safetensors", ".gguf")):
            raise FileNotFoundError(f"there is no file or folder {os.fspath(name)!r}")
        return None


class _Repository:
    """A `_Repository` is one folder of one commit on the hub.

    Names are relative to `folder`, its place in the cache.
    """

    def __init__(self, source: Source, progress: bool | None = None) -> None:
        self._id, missing = str(source.name), f"there is no file or folder {source.name!r}"
        self._hub = require("huggingface_hub", f"{missing}, and looking for it on the hub")
        self._prefix = f"{posixpath.normpath(source.subfolder or '.')}/".removeprefix("./")
        self._bar = None if (is_terminal() if progress is None else progress) else _hidden_bar()
        self._unlisted: Exception | None = None
        try:
            listed = self._hub.list_repo_files(self._id, revision=source.revision)
        except Exception as error:  # the class depends on the hub's version and on its HTTP library
            self._unlisted, listed = error, []
        # Fetching one small file resolves the revision, from the cache if it must.
        config = self._prefix + folder.CONFIG
        small = ".gitattributes" if ".gitattributes" in listed and config not in listed else config
        with _failing_with(FileNotFoundError, f"{missing}, and the hub did not give a model of that name"):
            snapshot = self._download([small], source.revision)
        self.folder, self._commit = snapshot / self._prefix, snapshot.name
        listed = listed or [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        self._names = [name.removeprefix(self._prefix) for name in listed if name.startswith(self._prefix)]

    def weights(self) -> list[str]:
        """Fetches the configs and the index, and returns the names of the files of weights."""
        place = f"{self._id}/{self._prefix}".rstrip("/")
        if self._unlisted:
            place = f"the hub cannot be reached ({self._unlisted}), and the cache's copy of {place}"
        chosen = folder.choose([name for name in self._names if "/" not in name and name[0] != "."], place)
        is_index = folder.is_index(chosen[0])
        self.fetch([*(chosen if is_index else ()), *(name for name in folder.CONFIGS if name in self._names)])
        return sorted(set(folder.read_index(self.folder / chosen[0]).values())) if is_index else chosen

    def others(self, is_wanted: Callable[[str], bool]) -> list[str]:
        if self._unlisted:
            message = "the hub cannot be reached, so of %s only the files in the cache are used"
            logging.getLogger("jax_blockscale").warning(message, self._id)
        return list(filter(is_wanted, self._names))

    def fetch(self, names: Iterable[str]) -> None:
        if absent := [self._prefix + name for name in names if not (self.folder / name).exists()]:
            with _failing_with(OSError, f"cannot download {absent[0]} of {self._id}"):
                self._download(absent, self._commit)

    def fetch_header(self, name: str, path: Path) -> None:
        remote_path = f"{self._id}/{self._prefix}{name}"
        with (
            _failing_with(OSError, f"cannot read the header of {name} in {self._id}"),
            self._hub.HfFileSystem().open(remote_path, revision=self._commit, block_size=1 << 18) as remote,
        ):
            copy_header(remote, path)

    def _download(self, names: list[str], revision: str | None) -> Path:
        patterns = [glob.escape(name) for name in names]
        return Path(
            self._hub.snapshot_download(self._id, revision=revision, allow_patterns=patterns, tqdm_class=self._bar)
        )


@contextlib.contextmanager
def _failing_with(kind: type[OSError], message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the class depends on the hub's version and on its HTTP library
        raise kind(f"{message}: {error}") from error


def _hidden_bar() -> Any:
    """Returns a tqdm class that shows nothing."""
    from huggingface_hub.utils import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    return Hidden
