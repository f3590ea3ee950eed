"""Exposes the interpreter at $PYTHON_BIN_PATH, or else python3, and the headers installed for it."""

_PROBE = """
import importlib.util, sysconfig
for name in ("jaxlib", "nanobind", "nvidia.cu13"):
    print(importlib.util.find_spec(name).submodule_search_locations[0])
print(sysconfig.get_path("include"))
"""

_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

exports_files(["python.sh"])

cc_library(name = "xla_ffi", hdrs = glob(["jaxlib/include/xla/ffi/api/*.h"]), includes = ["jaxlib/include"])

cc_library(name = "cuda_header", hdrs = ["cuda/include/cuda.h"], includes = ["cuda/include"])

cc_library(name = "python_headers", hdrs = glob(["include/**/*.h"]), includes = ["include"])

cc_library(
    name = "nanobind",
    srcs = ["nanobind/src/nb_combined.cpp"],
    copts = ["-fno-strict-aliasing", "-fvisibility=hidden"],
    includes = ["nanobind/include", "nanobind/ext/robin_map/include"],
    textual_hdrs = glob(["nanobind/include/**/*.h", "nanobind/ext/**/*.h", "nanobind/src/*"]),
    deps = [":python_headers"],
)
"""

def _python_environment(ctx):
    python = ctx.os.environ.get("PYTHON_BIN_PATH") or str(ctx.which("python3"))
    found = ctx.execute([python, "-c", _PROBE])
    if found.return_code:
        fail("%s needs jaxlib, nanobind and nvidia-cuda-runtime:\n%s" % (python, found.stderr))
    for name, path in zip(["jaxlib", "nanobind", "cuda", "include"], found.stdout.splitlines()):
        ctx.symlink(path, name)
    ctx.file("python.sh", "#!/bin/sh\nexec '%s' \"$@\"\n" % python.replace("'", "'\\''"))
    ctx.file("BUILD.bazel", _BUILD)

python_environment = repository_rule(_python_environment, environ = ["PYTHON_BIN_PATH", "PATH"], local = True)
