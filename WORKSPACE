workspace(name = "jax_blockscale")

load("//:tools/bazel/python_environment.bzl", "python_environment")

python_environment(name = "python")
