"""Checks that, whatever happens to the cache's folder, a kernel that is read from it is the one that was written."""

import concurrent.futures
import contextlib
import os
import resource
import shutil
import subprocess
import sys

import pytest

from jax_blockscale.backends.gpu import cache

KERNEL, OTHER = bytes(range(256)) * 40, b"another kernel"
# The writers load the module by its path, so that they need not import JAX.
WRITER = f"""
import runpy, sys
cache = runpy.run_path({cache.__file__!r})
kernel = sys.argv[1].encode() * 200_000
print(flush=True), sys.stdin.read()
for _ in range(40):
    cache["write"]("key", kernel)
    found = cache["read"]("key")
    assert found == found[:1] * 200_000
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_BLOCKSCALE_CACHE_DIR", str(tmp_path / "kernels"))
    cache.write("key", KERNEL)
    return tmp_path / "kernels"


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_any_cut_or_flipped_bit_is_a_miss(rng, folder):
    entry = (folder / "key").read_bytes()
    for at in [*range(40), *rng.integers(len(entry), size=40), len(entry) - 1]:
        flipped = entry[:at] + bytes([entry[at] ^ 1 << at % 8]) + entry[at + 1 :]
        for damaged in (entry[:at], flipped, entry[:at].ljust(len(entry) + 1, b"\0")):
            (folder / "key").write_bytes(damaged)
            assert cache.read("key") is None


@pytest.mark.parametrize(
    "put",
    [
        pytest.param(lambda path: shutil.copy(path.with_name("other"), path), id="another key's entry"),
        pytest.param(lambda path: path.symlink_to("other"), id="a link to one"),
        pytest.param(lambda path: path.symlink_to(path.name), id="a link to itself"),
        pytest.param(os.mkfifo, id="a pipe"),
    ],
)
def test_what_is_in_an_entrys_place_is_replaced(folder, put):
    cache.write("other", OTHER)
    (folder / "key").unlink()
    put(folder / "key")
    reader = concurrent.futures.ThreadPoolExecutor(1)
    try:
        assert reader.submit(cache.read, "key").result(timeout=60) is None
    finally:
        with contextlib.suppress(OSError):  # releases a reader that waits on the pipe
            os.close(os.open(folder / "key", os.O_WRONLY | os.O_NONBLOCK))
    cache.write("key", KERNEL)
    assert (cache.read("key"), cache.read("other")) == (KERNEL, OTHER)


def test_a_folder_in_an_entrys_place_only_warns(folder):
    (folder / "other").mkdir()
    with pytest.warns(RuntimeWarning, match="Is a directory"):
        cache.write("other", OTHER)
    assert cache.read("other") is None
    assert names(folder) == ["key", "other"]


def test_a_deleted_folder_comes_back(folder):
    shutil.rmtree(folder)
    assert cache.read("key") is None
    cache.write("key", KERNEL)
    assert cache.read("key") == KERNEL


def test_a_read_only_folder_is_still_read(folder):
    """Root may write anywhere, so the child gives that up."""
    program = f"""
import os, runpy
cache = runpy.run_path({cache.__file__!r})
import linecache, tokenize  # a warning would import them, from where only root may read
if os.geteuid() == 0:
    os.setuid(65534)
cache["write"]("other", b"1")
print(len(cache["read"]("key")), cache["read"]("other"))
"""
    (folder / "key").chmod(0o444), folder.chmod(0o555)
    options = {"cwd": folder, "env": os.environ | {"JAX_BLOCKSCALE_CACHE_DIR": "."}, "capture_output": True}
    child = subprocess.run([sys.executable, "-c", program], **options, text=True, timeout=120)
    folder.chmod(0o755)
    assert child.stdout == f"{len(KERNEL)} None\n", child.stderr
    assert "cannot keep compiled kernels in . (Permission denied)" in child.stderr
    assert names(folder) == ["key"]


def test_a_write_that_runs_out_of_room_leaves_nothing(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(RuntimeWarning, match="File too large"):  # noqa: PT031
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            cache.write("key", KERNEL[::-1]), cache.write("other", KERNEL)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cache.read("key") == KERNEL
    assert names(folder) == ["key"]


def test_threads_and_processes_that_write_at_once_see_whole_entries(folder):
    """Unlike real writers, each of these writes other contents, so that a mixture would show."""
    shutil.rmtree(folder)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def write(letter):
        for _ in range(40):
            cache.write("key", letter * 200_000)
            found = cache.read("key")
            assert found == found[:1] * 200_000

    with contextlib.ExitStack() as stack:
        commands = ([sys.executable, "-W", "error", "-c", WRITER, letter] for letter in "abc")
        children = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        for child in children:
            child.stdout.readline()
        for child in children:
            child.stdin.close()
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(write, [b"x", b"y", b"z"]))
    assert [child.returncode for child in children] == [0] * 3
    assert names(folder) == ["key"]
